import math
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest
import torch
from helpers import (
    RESNET_RUN_FLAGS,
    SMALL_RUN_FLAGS,
    build_linear_probe_argv,
    get_error_message,
    have_same_weights,
    read_log,
    read_rows,
    read_state_dict,
    read_summary,
    run_script,
    write_rows,
)

from models import RiskModel
from training import run_directory
from training.run import TrainingRun
from training.run_directory import lock_directory
from utils import devices
from utils.cli import DivergenceExit

pytestmark = pytest.mark.usefixtures("tiny_resnet")


def interrupt_first_step(argv, signal_number):
    """Run a fine-tuning script, which receives the signal in its first step. Returns its exit status."""
    record_step = TrainingRun.record_step
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(TrainingRun, "record_step", lambda *a: signal.raise_signal(signal_number) or record_step(*a))
        run_script(*argv)
    return exit_info.value.code


@pytest.fixture(scope="module")
def uninterrupted_run(manifest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted") / "run"
    run_script(*build_linear_probe_argv(manifest, directory))
    return directory


def test_run_directory_holds_its_log_and_predictions(trained_run_directory, manifest):
    for name in ("sip", "mip"):
        assert {"epoch", "loss", "images_per_second", "val_auc"} <= read_log(trained_run_directory / name)[0].keys()
        for split in ("val", "test"):
            expected = [row["scan_id"] for row in read_rows(manifest) if row["split"] == split and row[name] == "1"]
            assert [row["scan_id"] for row in read_rows(trained_run_directory / name / f"{split}.csv")] == expected
    assert read_log(trained_run_directory / "moco")[0].keys() >= {"top1", "chance", "probe_auc"}


def test_changed_flags_data_or_script_are_rejected(trained_run_directory, manifest, tmp_path):
    run = shutil.copytree(trained_run_directory / "sip", tmp_path / "sip")
    argv = [
        "finetune_single",
        "--data",
        manifest,
        *SMALL_RUN_FLAGS,
        "--init",
        trained_run_directory / "moco",
        "--out",
        run,
    ]
    argv += ["--keep-epoch", "last"]
    relabelled = write_rows(tmp_path / "m.csv", [row | {"icu_24h": 1} for row in read_rows(manifest)])
    assert ", not 0.5" in get_error_message(*argv, "--lr", 0.5)
    assert "--data" in get_error_message(*argv, "--data", relabelled)
    assert "--init" in get_error_message(*argv, "--init", trained_run_directory / "mip")
    assert "a run of moco_pretrain" in get_error_message(*argv, "--out", trained_run_directory / "moco")
    run_script(*argv, "--workers", 1)
    assert all(
        file.read_bytes() == (run / file.name).read_bytes() for file in (trained_run_directory / "sip").iterdir()
    )
    (run / "config.json").unlink()
    assert "not a run of cxr-prognosis" in get_error_message(*argv)


def test_locked_directory_is_rejected_and_left_unchanged(small_manifest, tmp_path):
    with lock_directory(tmp_path / "run"):
        (partial := tmp_path / "run/.0123456789abcdef.partial").touch()
        message = get_error_message(*build_linear_probe_argv(small_manifest, tmp_path / "run"))
    assert "another job is writing" in message and f"delete {tmp_path}/run/.lock" in message and partial.exists()


def test_file_system_without_locks_is_named(small_manifest, tmp_path, monkeypatch):
    def fail_to_lock(*_, **__):
        raise OSError(37, os.strerror(37))

    monkeypatch.setattr(filelock.FileLock, "acquire", fail_to_lock)
    assert re.search(
        f"cannot lock {tmp_path}.*lock", get_error_message(*build_linear_probe_argv(small_manifest, tmp_path / "a"))
    )


def test_script_trains_in_a_thread(uninterrupted_run, manifest):
    run = uninterrupted_run.with_name("thread")
    ThreadPoolExecutor().submit(run_script, *build_linear_probe_argv(manifest, run)).result()
    assert have_same_weights(uninterrupted_run / "model.pt", run / "model.pt")


def test_non_finite_loss_exits_and_keeps_the_last_checkpoint(small_manifest, tmp_path, monkeypatch):
    compute_loss, run = RiskModel.compute_loss, tmp_path / "run"

    def diverge_after_first_epoch(*arguments):
        return compute_loss(*arguments) * (math.nan if (run / "log.jsonl").exists() else 1)

    monkeypatch.setattr(RiskModel, "compute_loss", diverge_after_first_epoch)
    with pytest.raises(DivergenceExit):
        run_script(*build_linear_probe_argv(small_manifest, run))
    assert len(read_log(run)) == 1 and not (run / "model.pt").exists()
    assert all(value.isfinite().all() for value in read_state_dict(run / "checkpoint.pt").values())


def test_run_resumes_after_a_full_disk(uninterrupted_run, manifest, monkeypatch):
    run = uninterrupted_run.with_name("full-disk")

    def fail_after_first_epoch(_):
        if (run / "log.jsonl").exists():
            raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_after_first_epoch)
        assert "No space left" in get_error_message(*build_linear_probe_argv(manifest, run))
    run_script(*build_linear_probe_argv(manifest, run))
    assert have_same_weights(uninterrupted_run / "model.pt", run / "model.pt")


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
)
def test_signal_saves_a_checkpoint_within_the_epoch(signal_number, uninterrupted_run, manifest):
    run = uninterrupted_run.with_name(signal_number.name)
    previous_handler = signal.signal(signal_number, signal.SIG_DFL)
    assert interrupt_first_step(build_linear_probe_argv(manifest, run), signal_number) == 128 + signal_number
    assert signal.signal(signal_number, previous_handler) == signal.SIG_DFL
    assert torch.load(run / "checkpoint.pt", weights_only=True)["step"] == 1
    run_script(*build_linear_probe_argv(manifest, run))
    assert have_same_weights(uninterrupted_run / "model.pt", run / "model.pt")


def test_frozen_run_is_rejected_if_its_random_encoder_changed(uninterrupted_run, manifest, monkeypatch):
    argv = build_linear_probe_argv(manifest, uninterrupted_run.with_name("other-draws"))
    seed_generators = devices.seed_generators
    with monkeypatch.context() as patch:  # as another version of torch would draw
        patch.setattr(devices, "seed_generators", lambda *position: seed_generators(7, *position))
        interrupt_first_step(argv, signal.SIGTERM)
    assert "other contents of --init" in get_error_message(*argv)


def test_run_resumes_in_fp16_within_an_epoch(small_manifest, tmp_path):
    run = tmp_path / "run"
    argv = ["finetune_single", "--data", small_manifest, *RESNET_RUN_FLAGS, "--batch-size", 9, "--out", run]
    interrupt_first_step(argv, signal.SIGTERM)
    before = torch.load(run / "checkpoint.pt", weights_only=True)
    assert (before["step"], before["scaler"]) == (1, {})

    moved_manifest = shutil.copy(small_manifest, tmp_path)
    run_script(*argv, "--data", moved_manifest, "--precision", "fp16")
    after = torch.load(run / "checkpoint.pt", weights_only=True)
    assert read_summary(run)["precision"] == "fp16"
    assert after["scaler"]["_growth_tracker"] == 2  # both remaining steps had finite scaled gradients
    stem = "encoder.features.conv1.weight"
    assert 1e-5 < (after["state_dict"][stem] - before["state_dict"][stem]).abs().max() < 1e-2


def test_error_gives_the_flags_that_resume_moco(small_manifest, tmp_path, capsys):
    argv = ["moco_pretrain", "--data", small_manifest, *RESNET_RUN_FLAGS, "--out", tmp_path / "run"]
    run_script(*argv, "--batch-size", 12, "--no-mlp")
    assert (
        "encoder_q.1.weight" in (state := read_state_dict(tmp_path / "run/checkpoint.pt"))
        and "encoder_q.2.weight" not in state
    )
    (tmp_path / "run/model.pt").unlink()
    assert get_error_message(*argv).endswith("add --batch-size 12 --no-mlp")
    run_script(*argv, "--batch-size", 12, "--no-mlp")
    assert "Resuming" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--clinical age", "--no-test", "--disjoint-patients", "--fold 2"])
def test_no_flag_is_inherited(flags, manifest, tmp_path):
    argv = build_linear_probe_argv(manifest, tmp_path / "run")
    interrupt_first_step([*argv, *flags.split()], signal.SIGTERM)
    assert get_error_message(*argv).endswith(f"add {flags}")
    run_script(*argv, *flags.split())
    assert get_error_message(*argv).endswith(f"add {flags}")
    assert get_error_message(*argv, *flags.split(), "--labels", "any_ever").endswith("omit --labels")


def test_digest_covers_the_classifier_of_init(manifest, tmp_path):
    for name, weight_decay in (("a", 0), ("b", 1)):
        run_script(
            *build_linear_probe_argv(manifest, tmp_path / name), "--weight-decay", weight_decay, "--keep-epoch", 1
        )
    rows = [row | {"split": "train"} for row in read_rows(manifest) if row["split"] != "train"]
    argv = [
        "finetune_single",
        "--data",
        write_rows(tmp_path / "m.csv", rows),
        "--mode",
        "calibrate",
        "--out",
        tmp_path / "c",
    ]
    run_script(*argv, "--init", tmp_path / "a")
    assert "other contents of --init" in get_error_message(*argv, "--init", tmp_path / "b")


def test_run_says_when_other_code_made_it(manifest, tmp_path, monkeypatch, capsys):
    argv = build_linear_probe_argv(manifest, tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(run_directory, "SOURCE_DIGEST", "edited")
        interrupt_first_step(argv, signal.SIGTERM)
    for expected in ("Other code began the run", "already finished. Other code made that run"):
        run_script(*argv)
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--optimizer adam", "--lr 0.1", "--keep-epoch last"])
def test_unused_optimizer_flag_is_rejected(flags, manifest, tmp_path):
    argv = ["--data", manifest, "--arch", "resnet18", "--mode", "cl", *flags.split(), "--out", tmp_path / "run"]
    assert f"omit {flags.split()[0]}, or pass --epochs" in get_error_message("finetune_single", *argv)


@pytest.mark.parametrize("key", ["state_dict", "best"])
def test_checkpoint_without_a_trained_weight_is_rejected(key, manifest, tmp_path):
    argv = build_linear_probe_argv(manifest, tmp_path / "run")
    interrupt_first_step(argv, signal.SIGTERM)
    saved = torch.load(tmp_path / "run/checkpoint.pt", weights_only=True)
    del saved[key].get("weights", saved[key])["head.linear.weight"]
    torch.save(saved, tmp_path / "run/checkpoint.pt")
    assert "lacks the weight head.linear.weight" in get_error_message(*argv)
