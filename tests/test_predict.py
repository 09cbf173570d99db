import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SHALLOW_DENSENET,
    compute_max_score_difference,
    get_error_message,
    get_prediction_error,
    read_rows,
    read_scores,
    run_prediction,
    run_script,
    write_rows,
)

import augment
import data
import models


@pytest.fixture
def predict_rows(tmp_path):
    def run_on_rows(model, rows, name, *flags):
        table = write_rows(tmp_path / f"{name}-scans.csv", rows)
        return run_prediction(model, table, tmp_path / f"{name}.csv", *flags)

    return run_on_rows


@pytest.mark.parametrize("name", ["sip", "mip"])
def test_risks_match_training_without_labels_and_with_a_cache(name, trained_run_directory, manifest, tmp_path):
    run = trained_run_directory / name
    direct = run_prediction(run, manifest.parent / "scans.csv", tmp_path / "direct.csv", "--workers", 2)
    assert compute_max_score_difference(run / "test.csv", direct) < 1e-5
    assert "any_96h" not in read_rows(direct)[0]
    flags = ["--cache", tmp_path / "cache", "--split", "test", "--task", name]
    cached = run_prediction(run, manifest, tmp_path / "cached.csv", *flags)
    assert compute_max_score_difference(cached, direct) < 1e-5
    assert [row["any_96h"] for row in read_rows(cached)] == [row["any_96h"] for row in read_rows(run / "test.csv")]


def test_single_image_and_directory_inputs_agree(trained_run_directory, manifest, tmp_path):
    out, rows = tmp_path / "risks.csv", read_rows(manifest)
    directory_risks = read_scores(run_prediction(trained_run_directory / "sip", manifest.parent / "images", out))
    [(name, risks)] = read_scores(run_prediction(trained_run_directory / "sip/model.pt", rows[3]["path"], out)).items()
    np.testing.assert_allclose(risks, directory_risks[name], atol=1e-5)
    assert len(directory_risks) == len(rows)


def test_risk_depends_on_earlier_scans_only(trained_run_directory, manifest, predict_rows):
    rows = read_rows(manifest)[:40]
    expected = predict_rows(trained_run_directory / "mip", rows, "all")
    early_rows = [row for row in rows if float(row["hours"]) < 35]
    random.Random(0).shuffle(early_rows)
    assert (
        compute_max_score_difference(predict_rows(trained_run_directory / "mip", early_rows, "early"), expected) < 1e-5
    )
    last_rows = list({row["patient_id"]: row for row in rows}.values())
    assert compute_max_score_difference(predict_rows(trained_run_directory / "mip", last_rows, "last"), expected) > 1e-4


def test_ensemble_gives_the_mean_risk(trained_run_directory, manifest, predict_rows):
    members, rows = [trained_run_directory / "sip", trained_run_directory / "mip"], read_rows(manifest)[:10]
    sip, mip, ensemble = (read_scores(predict_rows(model, rows, "risks")) for model in (*members, members))
    np.testing.assert_allclose(list(ensemble.values()), [(sip[scan] + mip[scan]) / 2 for scan in ensemble], atol=1e-6)


def test_invalid_inputs_are_rejected(trained_run_directory, manifest, tmp_path):
    out = tmp_path / "risks.csv"
    assert "only pretrained" in get_prediction_error(trained_run_directory / "moco", manifest, out)
    assert "fine-tuned" in get_prediction_error(trained_run_directory / "moco/checkpoint.pt", manifest, out)
    assert "No such file" in get_prediction_error(trained_run_directory / "sip", tmp_path / "typo.png", out)
    table = write_rows(tmp_path / "scans.csv", [dict(path=read_rows(manifest)[0]["path"], patient_id="a")])
    assert "no column 'time'" in get_prediction_error(trained_run_directory / "mip", table, out)
    assert "also an input" in get_prediction_error(trained_run_directory / "sip", table, table)


def test_unreadable_image_is_in_no_history(trained_run_directory, manifest, predict_rows, tmp_path):
    first, *rest = read_rows(manifest)[:8]
    table, out = write_rows(tmp_path / "scans.csv", [first | {"path": "gone.png"}, *rest]), tmp_path / "risks.csv"
    assert "gone.png" in get_prediction_error(trained_run_directory / "mip", table, out)
    run_prediction(trained_run_directory / "mip", table, out, "--skip-unreadable")
    assert compute_max_score_difference(out, predict_rows(trained_run_directory / "mip", rest, "readable")) < 1e-5
    assert "gone.png" in read_rows(tmp_path / "risks.skipped.csv")[0]["problem"]


def test_lateral_scan_is_in_no_history_and_has_no_ground_truth(trained_run_directory, manifest, predict_rows):
    first, *rest = [row | {"view": "PA"} for row in read_rows(manifest) if row["split"] == "test"]
    with_lateral = predict_rows(trained_run_directory / "mip", [first | {"view": "LATERAL"}, *rest], "all")
    assert (
        compute_max_score_difference(predict_rows(trained_run_directory / "mip", rest, "frontal"), with_lateral) < 1e-5
    )
    assert [row["any_96h"] != "" for row in read_rows(with_lateral)] == [False] + [True] * len(rest)


def test_documented_python_gives_the_risks_of_the_script(trained_run_directory, manifest, predict_rows, tmp_path):
    """With the three modules copied alone."""
    for module in ("models", "data", "augment"):
        shutil.copy(ROOT / f"{module}.py", tmp_path)
    (tmp_path / "runs").symlink_to(trained_run_directory)
    rows = [row | {"hours": hours} for row, hours in zip(read_rows(manifest)[:3], (0, 30, 50), strict=True)]
    for i, row in enumerate(rows):
        shutil.copy(row["path"], tmp_path / f"day{i + 1}.png")
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    code.append("import numpy; numpy.savez('out', sip=risks, mip=history_risks, shape=embeddings.shape)")
    subprocess.run([sys.executable, "-E", "-c", "\n".join([SHALLOW_DENSENET, *code])], cwd=tmp_path, check=True)
    actual = np.load(tmp_path / "out.npz")
    for name in ("sip", "mip"):
        expected = read_scores(predict_rows(trained_run_directory / name, rows, name))
        np.testing.assert_allclose(actual[name], list(expected.values()), atol=1e-5)
    assert actual["shape"].tolist() == [3, models.Encoder().width]
    initial, trained_model = models.load(trained_run_directory / "moco"), models.load(tmp_path / "my_model.pt")
    assert models.load(tmp_path / "my_encoder.pt").encoder.features.norm0.num_batches_tracked == 2
    assert trained_model.labels == ["any_24h", "any_96h"]
    assert 0 < (trained_model.encoder.features.conv0.weight - initial.encoder.features.conv0.weight).abs().max() < 1e-2


@pytest.mark.parametrize("name", ["moco", "mip"])
def test_embeddings_are_the_encoders_features(name, trained_run_directory, small_manifest, tmp_path):
    flags = ["--split", "val", "--precision", "fp32", "--embeddings", tmp_path / "h.npz"]
    run_script("predict", "--model", trained_run_directory / name, "--data", small_manifest, *flags)
    rows, model = (
        [row for row in read_rows(small_manifest) if row["split"] == "val"],
        models.load(trained_run_directory / name),
    )
    images = torch.stack([data.read_image(row["path"], data.stored_side(32)) for row in rows])[:, None]
    saved = np.load(tmp_path / "h.npz")
    assert saved["scan_id"].tolist() == [row["scan_id"] for row in rows]
    np.testing.assert_allclose(
        saved["features"], model.encoder(augment.plain_view(images, 32)).detach(), atol=1e-3, rtol=1e-3
    )


def test_output_never_replaces_an_image(trained_run_directory, manifest, tmp_path):
    image = shutil.copy(read_rows(manifest)[0]["path"], tmp_path / "a.png")
    table = write_rows(tmp_path / "scans.csv", [{"path": "a.png"}])
    assert "also an input" in get_prediction_error(trained_run_directory / "sip", table, image)


def test_risks_and_embeddings_need_different_files(trained_run_directory, small_manifest, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_prediction(
            trained_run_directory / "sip", small_manifest, tmp_path / "out", "--embeddings", tmp_path / "out"
        )
    assert "different files" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_output_replaces_only_predictions(trained_run_directory, manifest, tmp_path):
    table = write_rows(tmp_path / "scans.csv", read_rows(manifest)[:1])
    events = write_rows(tmp_path / "events.csv", [{"scan_id": "a", "event": "icu", "news_score": "3"}])
    assert "did not write it" in get_prediction_error(trained_run_directory / "sip", table, events)
    argv = ["predict", "--model", trained_run_directory / "sip", "--data", table, "--embeddings"]
    assert "did not write it" in get_error_message(*argv, events)
    for _ in range(2):
        run_script(*argv, tmp_path / "features.npz")
    assert read_rows(events) == [{"scan_id": "a", "event": "icu", "news_score": "3"}]
