"""Files that earlier releases wrote still open, and the strings that identify stored values do not change."""

import json
import shlex
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures.generate import build_argv
from helpers import ROOT, compute_max_score_difference, get_error_message, read_log, read_rows, run_script, write_rows

import models
from cohort.manifest import TaskScans
from imaging.cache import compute_file_key
from training.run import TrainingRun

EXACT = ["--precision", "fp32", "--device", "cpu", "--workers", 0]


@pytest.fixture(scope="module", params=[1, 2, 3, 4])
def release_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ROOT / f"tests/fixtures/version_{request.param}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory, request.param


@pytest.fixture
def release(release_directory, full_densenet, monkeypatch):
    """Change to the files of a release, and return its format version."""
    directory, version = release_directory
    monkeypatch.chdir(directory)
    return version


def read_config(run):
    return json.loads(Path(run, "config.json").read_text())


@pytest.mark.parametrize("name", ["single", "mip"])
def test_model_gives_its_original_risks(release, name):
    run_script("predict", "--model", name, "--data", "scans.csv", *EXACT, "--out", "risks.csv")
    assert compute_max_score_difference(f"{name}/risks.csv", "risks.csv") < 1e-5
    assert np.std([float(row["any_96h_score"]) for row in read_rows("risks.csv")]) > 1e-4


def add_recorded_flags(argv):
    """Follow the error message, which names the defaults that have changed since the run began."""
    argv = [*argv, *([] if "--scaling" in argv else ["--scaling", "unit"])]
    return [*argv, *shlex.split(get_error_message(*argv).rpartition(" add ")[2])]


@pytest.mark.parametrize("name", ["single", "mip"])
def test_unfinished_run_resumes_to_the_original_result(release, name):
    run = Path(f"unfinished-{name}")
    [first_epoch] = read_log(run)
    argv = build_argv(name, run, release)
    assert "not 0.5" in get_error_message(*argv, "--scaling", "imagenet", "--lr", 0.5)
    run_script(*(add_recorded_flags(argv) if release <= 2 else argv))
    assert [read_log(run)[0], read_log(run)[1]["epoch"]] == [first_epoch, 2]
    # Versions 1 and 2 trained a frozen encoder's classifier on flips, and version 1 scaled its clinical inputs by 10.
    tolerance = 0.03 if release <= 2 else 1e-4
    assert compute_max_score_difference(f"{name}/test.csv", run / "test.csv") < tolerance


def test_checkpoint_with_a_label_that_is_now_omitted_resumes(tiny_densenet, manifest, tmp_path, monkeypatch):
    """Earlier releases also trained a label with one class."""
    table = write_rows(tmp_path / "m.csv", [row | {"constant": 1} for row in read_rows(manifest)])
    argv = ["finetune_single", "--data", table, *EXACT, "--image-size", 32, "--epochs", 2, "--out", tmp_path / "run"]
    argv += "--mode cl --initialization zero --keep-epoch last --labels any_96h constant any_ever".split()
    save_checkpoint = TrainingRun.save_checkpoint
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TaskScans, "get_trainable_mask", lambda scans: np.ones(len(scans.labels), bool))
        patch.setattr(TrainingRun, "save_checkpoint", lambda run: save_checkpoint(run) or sys.exit())
        run_script(*argv)
    before = torch.load(tmp_path / "run/checkpoint.pt", weights_only=True)["state_dict"]["head.linear.bias"]
    run_script(*argv)
    model = models.load(tmp_path / "run")
    assert model.labels == ["any_96h", "any_ever"]
    torch.testing.assert_close(model.head.linear.bias.data, before[[0, 2]], atol=0.01, rtol=0)


def test_unfinished_sweep_is_not_mixed_with_new_results(release):
    argv = build_argv("sweep", "unfinished-sweep", release)
    assert "other code began the sweep" in get_error_message(*(add_recorded_flags(argv) if release <= 2 else argv))


def test_manifest_keeps_its_splits_and_labels_when_prepared_again(release):
    Path("again.csv").write_bytes(Path("manifest.csv").read_bytes())
    run_script("prepare", "--scans", "scans.csv", "--events", "events.csv", "--seed", 7, "--out", "again.csv")
    for expected, actual in zip(read_rows("manifest.csv"), read_rows("again.csv"), strict=True):
        assert expected.items() <= actual.items()


def test_image_index_masks_the_labels_of_training_patients(release):
    rows = [row for row in read_rows("manifest.csv") if row["sip"] == "1"]
    training_rows = [row for row in rows if row["split"] == "train"]
    if np.load("single/trained_on.npy").dtype == "S24":  # extraction changes file keys; test_image_cache.py pins them
        np.save("single/trained_on.npy", np.array([compute_file_key(row["path"]) for row in training_rows], "S24"))
    run_script("predict", "--model", "single", "--data", "manifest.csv", "--task", "sip", *EXACT, "--out", "risks.csv")
    masked = {row["scan_id"] for row in read_rows("risks.csv") if not row["any_96h"]}
    assert masked == {row["scan_id"] for row in training_rows}


def test_stored_keys(trained_run_directory):
    model = torch.load(trained_run_directory / "mip/model.pt", weights_only=True)
    assert {"kind", "arch", "task", "labels", "clinical", "clinical_columns", "state_dict"} <= model.keys()
    assert model["format_version"] == models.FORMAT_VERSION
    assert model["preprocessing"].keys() == {"image_size", "mean", "std", "equalised"}
    assert {"head", "dim", "p_drop", "pooling", "dropout"} <= model["options"].keys()
    for key in ("encoder.features.conv0.weight", "head.linear.bias", "head.clinical_mean", "projection.weight"):
        assert key in model["state_dict"]

    checkpoint = torch.load(trained_run_directory / "mip/checkpoint.pt", weights_only=True)
    assert {"state_dict", "optimizer", "scaler", "best", "epoch", "step", "log", "totals"} <= checkpoint.keys()
    assert checkpoint["best"].keys() >= {"epoch", "loss", "weights"}
    moco_state = torch.load(trained_run_directory / "moco/checkpoint.pt", weights_only=True)["state_dict"]
    assert {key.split(".")[0] for key in moco_state} == {"encoder_q", "encoder_k", "queue", "queue_ids"}

    assert np.load(trained_run_directory / "mip/trained_on.npy").dtype.names == (
        "labelled",
        "unlabelled",
        "file_keys",
        "checksum",
    )
    config = read_config(trained_run_directory / "mip")
    assert {"script", "out", "keep_epoch", "batching", "data_digest", "init_digest"} <= config.keys()
    summary = json.loads((trained_run_directory / "mip/summary.json").read_text())
    assert {"kept_epoch", "left_out", "pretrained_on", "scans", "val_aucs"} <= summary.keys()
