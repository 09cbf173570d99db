"""The real commands as separate processes: under torchrun, and killed.

CXR_KILLS=20 runs the long form of the kill test, for each script with one process and with two.
"""

import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from helpers import (
    RESNET_RUN_FLAGS,
    ROOT,
    TRAINING_SCRIPTS,
    build_command,
    compute_max_score_difference,
    have_same_weights,
    read_log,
    read_rows,
    read_state_dict,
    run_prediction,
    run_script,
    write_rows,
)
from PIL import Image, ImageChops, ImageOps

KILL_COUNT = int(os.environ.get("CXR_KILLS", 1))
KILLED_JOBS = [("moco_pretrain", 2), ("finetune_single", 1), ("train_mip", 2)]
if KILL_COUNT > 1:
    KILLED_JOBS = list(itertools.product(TRAINING_SCRIPTS, [1, 2]))


def list_descendants(pid):
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()
    return [descendant for child in map(int, children) for descendant in (child, *list_descendants(child))]


@contextlib.contextmanager
def start_job(command):
    """A running job, whose process tree is killed on exit."""
    job = subprocess.Popen(command)
    try:
        yield job
    finally:
        for pid in [job.pid, *list_descendants(job.pid)] if job.poll() is None else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.wait()


def wait_for_checkpoint(job, run):
    def get_mtime():
        return (run / "checkpoint.pt").exists() and (run / "checkpoint.pt").stat().st_mtime_ns

    before, deadline = get_mtime(), time.monotonic() + 300
    while get_mtime() == before:
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("script, processes", KILLED_JOBS)
def test_killed_run_resumes_to_the_weights_of_an_uninterrupted_run(script, processes, small_manifest, tmp_path):
    epochs = 2 + KILL_COUNT // 2
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, "--batch-size", 8, "--epochs", epochs, "--lr", 1e-3]
    flags += ["--queue-size", 20] if script == "moco_pretrain" else []
    reference, resumed, rng = tmp_path / "reference", tmp_path / "resumed", random.Random(0)
    command = build_command(script, *flags, "--out", reference, processes=processes)
    job = subprocess.run(command, capture_output=True, text=True)
    assert job.returncode == 0 and "Warning" not in job.stderr, job.stderr
    resume_command = build_command(script, *flags, "--out", resumed, "--checkpoint-minutes", 0, processes=processes)
    for kill_index in range(KILL_COUNT):
        with start_job(resume_command) as job:
            if kill_index % 5 == 4:  # while starting or resuming
                time.sleep(rng.uniform(0, 4))
            else:  # in a step, in validation or while saving
                wait_for_checkpoint(job, resumed)
                time.sleep(rng.uniform(0, 0.6))
        assert job.returncode == -signal.SIGKILL
    subprocess.run(resume_command, check=True)
    assert have_same_weights(reference / "model.pt", resumed / "model.pt")
    assert [line["loss"] for line in read_log(reference)] == [line["loss"] for line in read_log(resumed)]

    if script != "moco_pretrain":
        risks = run_prediction(reference, small_manifest, tmp_path / "risks.csv")
        for name, scan_count in {"val.csv": 5, "test.csv": 1}.items():
            assert len(read_rows(reference / name)) == scan_count
            assert compute_max_score_difference(reference / name, risks) < 1e-5


def test_job_exits_when_one_rank_is_killed(small_manifest, tmp_path):
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, "--epochs", 999, "--out", tmp_path / "a"]
    with start_job(build_command("moco_pretrain", *flags, processes=2)) as job:
        wait_for_checkpoint(job, tmp_path / "a")
        os.kill(list_descendants(job.pid)[-1], signal.SIGKILL)
        assert job.wait(90) != 0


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
    subprocess.run(build_command("finetune_single", *flags, "--out", tmp_path / "two", processes=2), check=True)
    torch.testing.assert_close(read_state_dict(tmp_path / "one/model.pt"), read_state_dict(tmp_path / "two/model.pt"))


def test_divergence_stops_every_rank(small_manifest, tmp_path):
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, "--batch-size", 8, "--lr", 1e38, "--out", tmp_path / "a"]
    job = subprocess.run(build_command("train_mip", *flags, processes=2), capture_output=True, timeout=200)
    assert job.returncode and b"diverged" in job.stderr and not list(tmp_path.glob("a/*.pt"))


SPY = """
import os, sys, torch
sys.path.insert(0, {root!r})
import models, moco_pretrain
forward, local_ids = models.MoCo.forward, []
def record_forward(self, x_q, x_k, ids):
    result = forward(self, x_q, x_k, ids)
    local_ids.extend(ids.tolist())
    torch.save((self.queue, self.queue_ids, local_ids), {directory!r} + "/rank" + os.environ["RANK"])
    return result
models.MoCo.forward = record_forward
moco_pretrain.main()
"""


def test_two_nodes_hold_the_same_queue(small_manifest, tmp_path):
    (spy := tmp_path / "spy.py").write_text(SPY.format(root=str(ROOT), directory=str(tmp_path)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def start_node(rank):  # each with a cache and a run directory, as without a shared file system
        launch = [*f"--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}".split(), spy]
        flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, "--batch-size", 10, "--queue-size", 30]
        flags += ["--out", tmp_path / f"node{rank}/run"]
        return start_job([sys.executable, "-m", "torch.distributed.run", *map(str, launch + flags)])

    with start_node(0) as first, start_node(1) as second:
        assert [first.wait(200), second.wait(200)] == [0, 0]
    queue, ids, rank_0_ids = torch.load(tmp_path / "rank0", weights_only=True)
    other_queue, other_ids, rank_1_ids = torch.load(tmp_path / "rank1", weights_only=True)
    assert torch.equal(queue, other_queue) and torch.equal(ids, other_ids)
    assert sorted(ids.tolist()) == sorted(rank_0_ids + rank_1_ids) == list(range(30))
