"""Which images a run trains on and scores: splits, unreadable files, and every route of leakage."""

import hashlib
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import (
    RESNET_RUN_FLAGS,
    TRAINING_SCRIPTS,
    get_error_message,
    have_same_weights,
    read_rows,
    read_summary,
    run_prediction,
    run_script,
    write_rows,
)
from PIL import Image

import models
from cohort import synthetic
from imaging.cache import CachedImages

pytestmark = pytest.mark.usefixtures("tiny_resnet")


def test_pretraining_excludes_the_test_patients_of_every_manifest(manifest, tmp_path, monkeypatch):
    read_paths, read_entry = set(), CachedImages.read_entry
    monkeypatch.setattr(
        CachedImages, "read_entry", lambda self, i: read_paths.add(self.paths[i]) or read_entry(self, i)
    )
    rows = read_rows(manifest)
    shared_row = next(row for row in rows if row["split"] == "train")
    other = write_rows(tmp_path / "other.csv", [dict(path=shared_row["path"], patient_id="x", split="test")])
    flags = [*RESNET_RUN_FLAGS, "--batch-size", 500]  # one short batch
    run_script("moco_pretrain", "--data", manifest, other, *flags, "--out", tmp_path / "run")
    expected_rows = [row for row in rows if row["split"] != "test" and row["patient_id"] != shared_row["patient_id"]]
    assert read_paths == {row["path"] for row in expected_rows}


@pytest.mark.parametrize("script", TRAINING_SCRIPTS)
def test_patient_in_two_splits_is_rejected(script, manifest, tmp_path):
    first, second, *rest = read_rows(manifest)
    table = write_rows(tmp_path / "m.csv", [first | {"split": "train"}, second | {"split": "test"}, *rest])
    assert "in two splits" in get_error_message(script, "--data", table, *RESNET_RUN_FLAGS, "--out", tmp_path / "run")


@pytest.mark.parametrize("script", TRAINING_SCRIPTS)
def test_unreadable_images_stop_the_run_or_are_recorded(script, small_manifest, tmp_path):
    rows = read_rows(small_manifest)
    rows[0]["path"], rows[1]["path"] = tmp_path / "gone.png", small_manifest
    flags = ["--data", write_rows(tmp_path / "m.csv", rows), *RESNET_RUN_FLAGS, "--out", tmp_path / "run"]
    message = get_error_message(script, *flags)
    assert "gone.png" in message and str(small_manifest) in message and not (tmp_path / "run").exists()
    run_script(script, *flags, "--skip-unreadable")
    assert len(read_rows(tmp_path / "run/skipped.csv")) == 2 and (tmp_path / "run/model.pt").exists()


# Leakage

FROZEN_FLAGS = [*RESNET_RUN_FLAGS, "--mode", "cl", "--labels", "any_ever"]
HELD_OUT_PATIENTS = {f"p{patient}" for patient in range(10)}


def train_classifier(table, run, *flags):
    run_script("finetune_single", "--data", table, *FROZEN_FLAGS, *flags, "--out", run)
    return run


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Forty patients with two scans each, the second after the event. The images are independent of the labels."""
    directory, rng, rows = tmp_path_factory.mktemp("cohort"), np.random.default_rng(0), []
    for patient in range(40):
        common = dict(patient_id=f"p{patient}", split="test" if patient < 10 else "train", any_ever=patient // 5 % 2)
        for visit in range(2):
            path = directory / f"{patient}-{visit}.png"
            Image.fromarray(synthetic.draw_chest(rng.random(), rng.normal(size=3), rng, 128)).save(path)
            rows.append(dict(scan_id=path.stem, path=path, **common, fold=patient % 5, sip=1 - visit))
    return write_rows(directory / "m.csv", rows)


@pytest.fixture(scope="module")
def run(cohort):
    """Trained on every patient but HELD_OUT_PATIENTS."""
    return train_classifier(cohort, cohort.with_name("run"), "--fold", "none")


def read_labelled_patients(file):
    return {row["patient_id"] for row in read_rows(file) if row["any_ever"]}


def save_resized_jpeg(row, directory):
    path = directory / f"copy-{row['scan_id']}.jpg"
    Image.open(row["path"]).resize((112, 112), Image.Resampling.LANCZOS).save(path, quality=92)
    return path


def test_all_scans_get_risks_but_only_held_out_task_scans_get_ground_truth(cohort, run, tmp_path, capsys):
    rows = read_rows(run_prediction(run, cohort, tmp_path / "risks.csv"))
    assert len(rows) == 80 and all(row["any_ever_score"] for row in rows)
    assert {row["scan_id"] for row in rows if row["any_ever"]} == {f"{patient}-0" for patient in range(10)}
    assert Counter(row["leakage"] for row in rows) == {"": 10, "overlap": 30, "outside_task": 40}
    assert {row["model_id"] for row in rows} == {hashlib.sha256((run / "model.pt").read_bytes()).hexdigest()[:16]}
    assert "30 of 80 scans cannot be evaluated: an image of the patient" in capsys.readouterr().out


def test_reencoded_training_images_in_a_new_test_split_are_excluded(cohort, run, tmp_path):
    rows = [
        row | {"path": save_resized_jpeg(row, tmp_path), "split": "test" if i < 40 else "train"}
        for i, row in enumerate(read_rows(cohort))
    ]
    table = write_rows(tmp_path / "m.csv", rows)
    risks = run_prediction(run, table, tmp_path / "risks.csv", "--split", "test")
    assert read_labelled_patients(risks) == HELD_OUT_PATIENTS
    run_script("moco_pretrain", "--data", table, *RESNET_RUN_FLAGS, "--init", run, "--out", tmp_path / "moco")
    for i, init in enumerate([run / "model.pt", tmp_path / "moco"]):
        finetuned = train_classifier(table, tmp_path / f"run{i}", "--init", init)
        assert read_labelled_patients(finetuned / "test.csv") == HELD_OUT_PATIENTS


def test_patient_is_excluded_through_an_image_outside_the_task(cohort, run, tmp_path):
    rows = [row | {"sip": 1 - int(row["sip"]), "split": "test"} for row in read_rows(cohort)[:40]]
    table = write_rows(tmp_path / "m.csv", rows + read_rows(cohort)[40:])
    risks = run_prediction(run, table, tmp_path / "risks.csv", "--split", "test", "--task", "sip")
    assert read_labelled_patients(risks) == HELD_OUT_PATIENTS
    finetuned = train_classifier(table, tmp_path / "run", "--init", run)
    assert read_labelled_patients(finetuned / "test.csv") == HELD_OUT_PATIENTS


def test_training_image_under_a_second_patient_id_is_excluded(cohort, tmp_path):
    rows = read_rows(cohort)
    rows[0]["path"] = save_resized_jpeg(rows[-2], tmp_path)  # a test patient
    rows[20]["path"] = tmp_path / "cropped.png"  # a patient of fold 0
    Image.open(rows[-4]["path"]).crop((0, 6, 128, 128)).save(rows[20]["path"])
    run = train_classifier(write_rows(tmp_path / "m.csv", rows), tmp_path / "run")
    assert read_labelled_patients(run / "test.csv") == HELD_OUT_PATIENTS - {"p0"}
    assert read_labelled_patients(run / "val.csv") == {"p15", "p20", "p25", "p30", "p35"}
    assert read_summary(run)["left_out"] == {"val": 1, "test": 1}
    assert [list(row.values()) for row in read_rows(run / "excluded.csv")] == [
        ["0-0", "p0", "test", "overlap"],
        ["10-0", "p10", "val", "overlap"],
    ]


def test_sweep_does_not_rank_an_init_that_was_trained_on_its_folds(cohort, run, tmp_path):
    out, script_argv = tmp_path / "sweep", ["--", "finetune_single", "--data", cohort, *FROZEN_FLAGS]
    run_script("sweep", "--out", out, "--grid", f"init={run},scratch", *script_argv)
    ranking = [(row["init"], row["status"]) for row in read_rows(out / "sweep.csv")]
    assert ranking == [("scratch", "done"), (str(run), "no validation AUC")]
    risks = run_prediction(list(out.glob("folds/*")), cohort, tmp_path / "risks.csv")
    assert read_labelled_patients(risks) == HELD_OUT_PATIENTS


def test_test_images_used_in_pretraining_are_counted_and_reported(cohort, tmp_path):
    (images := tmp_path / "images").mkdir()
    for row in read_rows(cohort)[:6] + read_rows(cohort)[-6:]:
        shutil.copy(row["path"], images)
    run_script("moco_pretrain", "--data", images, *RESNET_RUN_FLAGS, "--out", tmp_path / "moco")
    run = train_classifier(cohort, tmp_path / "run", "--init", tmp_path / "moco")
    assert read_summary(run)["pretrained_on"]["test"] == 3
    run_script("evaluate", run, "--out", tmp_path / "report")
    assert "pretraining" in (tmp_path / "report/report.md").read_text()


@pytest.mark.parametrize("index", ["missing", "of moved files"])
def test_unchecked_scans_get_ground_truth_only_by_declaration(index, cohort, run, tmp_path):
    model = shutil.copy(run / "model.pt", tmp_path)
    if index == "of moved files":
        np.save(tmp_path / "trained_on.npy", np.array(["0" * 24], "S24"))
    flags = ["--task", "sip", "--split", "test"]
    risks = run_prediction(model, cohort, tmp_path / "risks.csv", *flags)
    assert not read_labelled_patients(risks) and read_leakage(risks) == {"unchecked": 10}
    run_prediction(model, cohort, risks, *flags, "--disjoint-patients")
    assert read_labelled_patients(risks) == HELD_OUT_PATIENTS and read_leakage(risks) == {"declared": 10}


def read_leakage(file):
    return Counter(row["leakage"] for row in read_rows(file))


def test_scans_without_labels_are_checked_too_but_not_cleared_without_patient_ids(cohort, run, tmp_path):
    table = write_rows(tmp_path / "scans.csv", [dict(path=row["path"]) for row in read_rows(cohort)])
    assert read_leakage(run_prediction(run, table, tmp_path / "risks.csv")) == {"unchecked": 50, "overlap": 30}


def test_index_of_another_model_clears_no_scan(cohort, run, tmp_path):
    rows = [row | {"split": "train" if row["split"] == "test" else "test"} for row in read_rows(cohort)]
    other = train_classifier(write_rows(tmp_path / "m.csv", rows), tmp_path / "other", "--fold", "none")
    shutil.copy(run / "model.pt", other)
    assert read_leakage(run_prediction(other, cohort, tmp_path / "risks.csv", "--task", "sip")) == {"unchecked": 40}
    argv = ["finetune_single", "--data", cohort, *FROZEN_FLAGS, "--init", other, "--out", tmp_path / "run"]
    assert "--disjoint-patients" in get_error_message(*argv)


@pytest.mark.parametrize("change, expected", [(0, {"": 10}), (1, {"unchecked": 10})])
def test_model_that_was_trained_further_in_python_loses_its_index(change, expected, cohort, run, tmp_path):
    model = models.load(copy := shutil.copytree(run, tmp_path / "copy"))
    model.head.linear.bias.data += change
    models.save(model, copy)
    risks = run_prediction(copy, cohort, tmp_path / "risks.csv", "--task", "sip", "--split", "test")
    assert read_leakage(risks) == expected


def test_declaration_for_another_site_does_not_clear_later_images_of_training_patients(cohort, run, tmp_path):
    later_rows = [row | {"sip": 1} for row in read_rows(cohort)[1::2]]
    site_rows = [row | {"split": "train" if i < 10 else "test"} for i, row in enumerate(later_rows)]
    flags = ["--init", run, "--disjoint-patients", "--fold", "none"]
    adapted = train_classifier(write_rows(tmp_path / "site.csv", site_rows), tmp_path / "adapted", *flags)
    risks = run_prediction(adapted, write_rows(tmp_path / "later.csv", later_rows[10:]), tmp_path / "risks.csv")
    assert read_leakage(risks) == {"same_id": 30}


@pytest.mark.parametrize("route", ["model.pt", "renamed.pt", "moco", "moco/model.pt"])
def test_supervised_weights_without_their_index_need_a_declaration(route, cohort, run, tmp_path):
    init = shutil.copy(run / "model.pt", tmp_path / (route if "moco" not in route else "model.pt"))
    if "moco" in route:
        run_script("moco_pretrain", "--data", cohort, *RESNET_RUN_FLAGS, "--init", init, "--out", tmp_path / "moco")
        init = shutil.copy(tmp_path / route, tmp_path / "copy.pt") if route.endswith(".pt") else tmp_path / "moco"
    argv = ["finetune_single", "--data", cohort, *FROZEN_FLAGS, "--init", init, "--out", tmp_path / "run"]
    assert "--disjoint-patients" in get_error_message(*argv)
    run_script(*argv, "--disjoint-patients")
    assert read_summary(tmp_path / "run")["disjoint_patients"]

    # The declaration covers the patients that it was made for, and no others.
    rows = [row | {"patient_id": row["patient_id"].replace("p0", "new")} for row in read_rows(cohort)[:20:2]]
    risks = run_prediction(tmp_path / "run", write_rows(tmp_path / "m.csv", rows), tmp_path / "risks.csv")
    assert read_leakage(risks) == {"declared": 9, "unchecked": 1}


def test_equal_ids_with_other_images_are_one_patient_unless_declared(cohort, run, tmp_path):
    rows = [row | {"sip": 1, "split": "test" if i < 20 else "train"} for i, row in enumerate(read_rows(cohort)[1::2])]
    table = write_rows(tmp_path / "m.csv", rows)
    assert read_leakage(run_prediction(run, table, tmp_path / "risks.csv")) == {"": 10, "same_id": 30}
    declared = run_prediction(run, table, tmp_path / "risks.csv", "--disjoint-patients")
    assert read_leakage(declared) == {"": 10, "declared": 30}
    finetuned = train_classifier(table, tmp_path / "run", "--init", run)
    assert read_labelled_patients(finetuned / "test.csv") == HELD_OUT_PATIENTS
    assert read_summary(finetuned)["exclusions"]["test"] == {"same_id": 10}


def test_declaration_does_not_clear_a_training_image(cohort, run, tmp_path):
    risks = run_prediction(run, cohort, tmp_path / "risks.csv", "--task", "sip", "--disjoint-patients")
    assert read_leakage(risks) == {"": 10, "overlap": 30}


def test_calibration_is_not_fitted_on_the_training_patients_of_its_model(cohort, run, tmp_path):
    flags = ["--init", run, *"--mode calibrate --fold none --workers 0".split()]
    assert "none to calibrate on" in get_error_message(
        "finetune_single", "--data", cohort, *flags, "--out", tmp_path / "a"
    )
    rows = [row | {"split": "train"} for row in read_rows(cohort)]
    for name, table_rows in {"all": rows, "held-out": rows[:20]}.items():
        run_script(
            "finetune_single", "--data", write_rows(tmp_path / "m.csv", table_rows), *flags, "--out", tmp_path / name
        )
    assert have_same_weights(tmp_path / "all/model.pt", tmp_path / "held-out/model.pt")
    assert read_summary(tmp_path / "all")["exclusions"]["train"] == {"overlap": 30}
