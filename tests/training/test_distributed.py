"""The scripts as several processes, and killed. One test uses torchrun itself, and the others fork their ranks.

CXR_KILLS=20 runs the long form of the kill test, for each script with one process and with two.
"""

import itertools
import os
import random
import signal
import subprocess
import time

import pytest
import torch
from helpers import (
    RESNET_RUN_FLAGS,
    TRAINING_SCRIPTS,
    build_command,
    compute_max_score_difference,
    get_error_message,
    have_same_weights,
    read_log,
    read_rows,
    read_state_dict,
    run_prediction,
    run_ranks,
    run_script,
    start_ranks,
    write_rows,
)
from PIL import Image, ImageChops, ImageOps

import models
from training import distributed

pytestmark = pytest.mark.usefixtures("tiny_resnet")

KILL_COUNT = int(os.environ.get("CXR_KILLS", 1))
KILLED_JOBS = [("moco_pretrain", 2), ("finetune_single", 1), ("train_mip", 2)]
if KILL_COUNT > 1:
    KILLED_JOBS = list(itertools.product(TRAINING_SCRIPTS, [1, 2]))


def list_children(pid):
    return [int(child) for child in subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()]


def wait_for_checkpoint(run):
    def get_mtime():
        return (run / "checkpoint.pt").exists() and (run / "checkpoint.pt").stat().st_mtime_ns

    before, deadline = get_mtime(), time.monotonic() + 120
    while get_mtime() == before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("script, processes", KILLED_JOBS)
def test_killed_run_resumes_to_the_weights_of_an_uninterrupted_run(script, processes, small_manifest, tmp_path):
    epochs = 2 + KILL_COUNT // 2
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, "--batch-size", 8, "--epochs", epochs, "--lr", 1e-3]
    flags += ["--queue-size", 20] if script == "moco_pretrain" else []
    reference, resumed, rng = tmp_path / "reference", tmp_path / "resumed", random.Random(0)
    assert run_ranks(script, *flags, "--out", reference, processes=processes) == [0] * processes
    flags += ["--out", resumed, "--checkpoint-minutes", 0]
    for kill_index in range(KILL_COUNT):
        with start_ranks(script, *flags, processes=processes) as ranks:
            if kill_index % 5 != 4:  # in a step, in validation or while saving; else while starting or resuming
                wait_for_checkpoint(resumed)
            time.sleep(rng.uniform(0, 0.1))
        assert ranks[0].exitcode == -signal.SIGKILL
    assert run_ranks(script, *flags, processes=processes) == [0] * processes
    assert not list(resumed.glob(".*.partial"))
    assert have_same_weights(reference / "model.pt", resumed / "model.pt")
    assert [line["loss"] for line in read_log(reference)] == [line["loss"] for line in read_log(resumed)]

    if script != "moco_pretrain":
        risks = run_prediction(reference, small_manifest, tmp_path / "risks.csv")
        for name, scan_count in {"val.csv": 5, "test.csv": 1}.items():
            assert len(read_rows(reference / name)) == scan_count
            assert compute_max_score_difference(reference / name, risks) < 1e-5


def test_torchrun_trains_without_warnings_and_exits_when_one_rank_is_killed(small_manifest, tmp_path):
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, "--epochs", 999, "--out", tmp_path / "a"]
    with open(tmp_path / "stderr", "w") as stderr:
        job = subprocess.Popen(build_command("moco_pretrain", *flags, processes=2), stderr=stderr)
    try:
        wait_for_checkpoint(tmp_path / "a")
        assert "Warning" not in (tmp_path / "stderr").read_text()
        os.kill(list_children(job.pid)[-1], signal.SIGKILL)
        assert job.wait(90) != 0
    finally:
        job.terminate()


@pytest.mark.parametrize("variables", [{"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, {"WORLD_SIZE": "2"}])
@pytest.mark.parametrize("script", TRAINING_SCRIPTS)
def test_other_launchers_are_rejected(script, variables, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "torchrun" in get_error_message(script, "--data", "m.csv", "--out", tmp_path / "run")


def test_batch_script_with_several_tasks_is_one_process(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert not distributed.is_launched_by_torchrun()


def test_two_ranks_match_one_when_a_shard_is_empty(small_manifest, tmp_path):
    """With a batch of one the second rank never has a scan. Symmetric images make its flips irrelevant."""
    rows = read_rows(small_manifest)
    for i, row in enumerate(rows):
        image = Image.open(row["path"])
        image = ImageChops.lighter(image, ImageOps.mirror(image))
        row["path"] = tmp_path / f"{i}.png"
        ImageChops.lighter(image, ImageOps.flip(image)).save(row["path"])
    flags = ["--data", write_rows(tmp_path / "m.csv", rows), *RESNET_RUN_FLAGS]
    flags += "--mode cl --optimizer sgd --batch-size 1 --lr 0.01".split()
    run_script("finetune_single", *flags, "--out", tmp_path / "one")
    assert run_ranks("finetune_single", *flags, "--out", tmp_path / "two") == [0, 0]
    torch.testing.assert_close(read_state_dict(tmp_path / "one/model.pt"), read_state_dict(tmp_path / "two/model.pt"))


def test_divergence_stops_every_rank(small_manifest, tmp_path, capfd):
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, "--batch-size", 8, "--lr", 1e38, "--out", tmp_path / "a"]
    assert run_ranks("train_mip", *flags) == [3, 3]
    assert "diverged" in capfd.readouterr().err and not list(tmp_path.glob("a/*.pt"))


def test_two_nodes_hold_the_same_queue(small_manifest, tmp_path, monkeypatch):
    """Each has a cache and a run directory, as without a shared file system."""
    forward, local_ids = models.MoCo.forward, []

    def record_forward(self, x_q, x_k, ids):
        result = forward(self, x_q, x_k, ids)
        local_ids.extend(ids.tolist())
        torch.save((self.queue, self.queue_ids, local_ids), tmp_path / f"rank{os.environ['RANK']}")
        return result

    monkeypatch.setattr(models.MoCo, "forward", record_forward)
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, "--batch-size", 10, "--queue-size", 30]
    assert run_ranks("moco_pretrain", *flags, "--out", tmp_path / "node{rank}/run") == [0, 0]
    queue, ids, rank_0_ids = torch.load(tmp_path / "rank0", weights_only=True)
    other_queue, other_ids, rank_1_ids = torch.load(tmp_path / "rank1", weights_only=True)
    assert torch.equal(queue, other_queue) and torch.equal(ids, other_ids)
    assert sorted(ids.tolist()) == sorted(rank_0_ids + rank_1_ids) == list(range(30))
