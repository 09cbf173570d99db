"""Test leakage in evaluate.py: the column `leakage`, the manifest of --origin, and --disjoint-patients."""

import json
from pathlib import Path

import mock_runs
import pytest
from helpers import get_error_message, read_rows, write_rows
from mock_runs import write_predictions
from report_checks import ROWS, TEST_ROWS, read_report, run_evaluate

FLAG = "--disjoint-patients"
OVERLAP = "an image of the patient, or a copy of it, was used in supervised training"
SAME_ID = "a training patient has the same patient_id"


def select_columns(rows, *names):
    return [{name: row[name] for name in names} for row in rows]


@pytest.mark.parametrize("flags", [[], [FLAG]])
@pytest.mark.parametrize("value, reason", [("overlap", OVERLAP), ("outside_task", "outside the model's task")])
def test_no_other_file_or_flag_restores_an_overlap_or_a_scan_outside_the_task(value, reason, flags):
    rows = [row | dict(leakage="") for row in mock_runs.make_predictions(ROWS[:40])]
    write_rows("a.csv", [row | dict(any_ever="", leakage=value) for row in rows[:10]] + rows[10:])
    metric_rows = run_evaluate("a.csv", write_rows("b.csv", rows), "--data", "m.csv", *flags)
    assert (metric_rows["a"]["scans"], metric_rows["b"]["scans"]) == ("30", "40")
    assert f"For a, 10 scans are excluded: {reason}" in read_report()


@pytest.mark.parametrize("value", ["overlap", "same_id", "unchecked"])
def test_evidence_about_a_scan_extends_to_its_patient(value):
    rows = [row | dict(leakage="") for row in mock_runs.make_predictions(ROWS[:40])]
    rows[0] |= dict(any_ever="", leakage=value)
    write_rows("a.csv", select_columns(rows, "scan_id", "any_ever", "any_ever_score", "leakage"))
    assert run_evaluate("a.csv", "--data", "m.csv")["a"]["scans"] == "38"


@pytest.mark.parametrize("columns", [dict(leakage="unchecked"), dict(leakage="same_id"), dict(model_id="0123")])
@pytest.mark.parametrize("source", [["b.csv"], ["--data", "m.csv"]])
def test_scans_that_are_not_cleared_need_the_declaration(columns, source):
    rows = mock_runs.make_predictions(TEST_ROWS)
    write_rows("a.csv", [row | columns for row in select_columns(rows, "scan_id", "patient_id", "any_ever_score")])
    expected = run_evaluate(write_rows("b.csv", rows))["b"]["auc"]
    assert FLAG not in read_report()
    assert FLAG in get_error_message("evaluate", "a.csv", *source, "--out", "report")
    assert run_evaluate("a.csv", *source, FLAG)["a"]["auc"] == expected
    assert FLAG in read_report()


def test_ground_truth_from_the_manifest_covers_only_the_task():
    write_rows("m.csv", [row | dict(mip=int(row["hours"] == 0)) for row in ROWS])
    write_predictions("a.csv", ROWS, any_ever="", leakage="unchecked")
    row = run_evaluate("a.csv", "--data", "m.csv", FLAG)["a"]
    assert (row["scans"], row["unknown"], row["censored"]) == ("200", "0", "0")


def test_the_declaration_does_not_restore_labels_that_an_older_file_withheld():
    rows = mock_runs.make_predictions(ROWS)
    write_rows("a.csv", [row | dict(any_ever="") for row in rows[:100]] + rows[100:])
    assert run_evaluate("a.csv", "--data", "m.csv", FLAG)["a"]["scans"] == "300"


def test_declarations_of_predict_and_of_training_are_repeated(tmp_path):
    run_evaluate(write_predictions("a.csv", TEST_ROWS, leakage="declared"))
    assert FLAG in read_report()
    run_evaluate(mock_runs.write_split_run(tmp_path / "run", ROWS, summary=dict(disjoint_patients=True)))
    assert FLAG in read_report()
    assert "training script" in get_error_message("evaluate", "run", FLAG, "--out", "report")


@pytest.mark.parametrize("has_same_image", [False, True])
def test_an_id_of_a_training_patient_is_that_patient_unless_declared(tmp_path, has_same_image):
    """The scored scans are other views of the same patients, so no scan id or image matches, but for one copy."""
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    rows = [row | dict(scan_id=f"ap-{row['scan_id']}", path=f"ap-{row['path']}") for row in ROWS[:100]]
    for row in ROWS + rows:
        Path(row["path"]).write_text(row["path"])
    if has_same_image:  # a test patient's id, with the image of a training patient
        Path(rows[0]["path"]).write_text(ROWS[-1]["path"])
    flags = [write_predictions("a.csv", rows), "--data", write_rows("ap.csv", rows), "--origin", "run", "m.csv"]
    assert run_evaluate(*flags)["a"]["patients"] == str(20 - has_same_image)
    assert f"For a, 60 scans are excluded: {SAME_ID}" in read_report()
    assert f"| Excluded: {SAME_ID} |" in read_report()
    assert run_evaluate(*flags, FLAG)["a"]["patients"] == str(50 - has_same_image)
    assert (f"2 scans are excluded: {OVERLAP}" in read_report()) == has_same_image


def test_the_declaration_does_not_clear_the_training_manifest_itself(tmp_path):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    write_predictions("a.csv", [row for row in ROWS if row["split"] == "train"])
    flags = ["--data", "m.csv", "--origin", "run", "m.csv", FLAG, "--out", "report"]
    assert OVERLAP in get_error_message("evaluate", "a.csv", *flags)


def test_cohort_flow_separates_copies_from_unreadable_images(tmp_path):
    statuses = ["overlap", "overlap", "unreadable"]
    run = mock_runs.write_run(tmp_path / "run", TEST_ROWS[3:], [])
    (run / "summary.json").write_text(json.dumps(dict(exclusions=dict(test=dict(overlap=2, unreadable=1)))))
    excluded = select_columns(TEST_ROWS[:3], "scan_id", "patient_id", "split")
    write_rows(
        run / "excluded.csv", [row | dict(reason=status) for row, status in zip(excluded, statuses, strict=True)]
    )
    run_evaluate(run, "--data", "m.csv")
    assert (
        f"| Excluded: {OVERLAP} | 64 | 39 | 2 |\n| Excluded: the image is unreadable | 63 | 38 | 1 |" in read_report()
    )
    assert "no prediction" not in read_report() and "1 scan is excluded: the image is unreadable" in read_report()


def test_a_run_that_excluded_all_of_its_test_scans_says_why(tmp_path):
    mock_runs.write_run(tmp_path / "run", [], [], summary=dict(exclusions=dict(test=dict(same_id=9))))
    message = get_error_message("evaluate", "run", "--data", "m.csv", "--out", "report")
    assert f"9 scans are excluded: {SAME_ID}" in message and f"{FLAG} to the training script" in message


def write_training_patients(run, rows):
    return write_rows(
        run / "training_patients.csv", [dict(patient_id=row["patient_id"], status="trained") for row in rows]
    )


def test_cleared_predictions_without_an_origin_say_what_was_not_checked():
    run_evaluate(write_predictions("a.csv", TEST_ROWS, leakage=""), "--data", "m.csv")
    [line] = [line for line in read_report().splitlines() if "could not be checked" in line]
    assert all(word in line for word in ("--origin", "training_patients.csv", "validation", "pretrain"))


def test_ids_are_checked_against_the_origin_run_or_reported_as_unchecked(tmp_path):
    """The column `leakage` is blank throughout, as if predict.py had only model.pt and trained_on.npy."""
    run, train = mock_runs.write_split_run(tmp_path / "run", ROWS), [row for row in ROWS if row["split"] == "train"]
    later = [row | dict(scan_id=f"later-{row['scan_id']}") for row in TEST_ROWS + train[:10]]
    flags = [write_predictions("a.csv", later, leakage=""), "--origin", run]
    assert run_evaluate(*flags)["a"]["scans"] == str(len(later))
    assert "patient ids could not be checked" in read_report()
    write_training_patients(run, train)
    assert run_evaluate(*flags)["a"]["scans"] == str(len(TEST_ROWS))
    assert f"10 scans are excluded: {SAME_ID}" in read_report() and "checked" not in read_report()


@pytest.mark.parametrize("manifest_flags", [[], ["m.csv", "--data", "m.csv"]])
def test_scans_of_validation_patients_are_counted(tmp_path, manifest_flags):
    run = mock_runs.write_split_run(tmp_path / "run", ROWS)
    write_training_patients(run, [row for row in ROWS if row["split"] == "train"])
    write_rows("a.csv", [row | dict(leakage="") for row in read_rows("run/test.csv") + read_rows("run/val.csv")[:12]])
    run_evaluate("a.csv", "--origin", run, *manifest_flags)
    assert "a validation patient's id is on 12 of the scans" in read_report()


@pytest.mark.parametrize("source", ["scratch", "imagenet", "chexpert", "hub", "file", "moco", "supervised"])
@pytest.mark.parametrize("arguments", [["run"], ["a.csv", "--origin", "run"]])
def test_pretraining_patients_without_a_record_are_a_limitation(tmp_path, source, arguments):
    mock_runs.write_split_run(tmp_path / "run", ROWS, summary=dict(encoder_source=source))
    write_rows("a.csv", [row | dict(leakage="") for row in read_rows("run/test.csv")])
    run_evaluate(*arguments)
    assert (", overlap " in read_report()) == (source not in ("scratch", "imagenet"))
    assert ("trained on CheXpert, could not be checked" in read_report()) == (source == "chexpert")
