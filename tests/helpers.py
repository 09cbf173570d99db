import contextlib
import csv
import importlib
import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pretrained.sources import load_pretrained

ROOT = Path(__file__).parent.parent
SMALL_RUN_FLAGS = ["--image-size", 32, "--epochs", 1, "--precision", "fp32", "--workers", 0, "--device", "cpu"]
RESNET_RUN_FLAGS = [*SMALL_RUN_FLAGS, "--arch", "resnet18"]  # quicker than the default DenseNet-121
TRAINING_SCRIPTS = ["moco_pretrain", "finetune_single", "train_mip"]
FINETUNING_SCRIPTS = TRAINING_SCRIPTS[1:]
SHALLOW_DENSENET = """
import torchvision

def build_densenet(growth_rate, blocks, *arguments, **options):
    blocks = (1, 1, 1, 1) if blocks == (6, 12, 24, 16) else blocks
    return torchvision.models.DenseNet(growth_rate, blocks, *arguments, **options)

torchvision.models.densenet.DenseNet = build_densenet
"""  # as text, so that other processes can run it too


def run_script(script, *flags):
    importlib.import_module(script).main([str(flag) for flag in flags])


def get_error_message(script, *flags):
    """The message with which the script exits."""
    with pytest.raises(SystemExit) as exit_info:
        run_script(script, *flags)
    assert str(exit_info.value.code).startswith("error: ")
    return exit_info.value.code


def build_command(script, *flags, processes=1):
    torchrun = f"-m torch.distributed.run --nproc-per-node {processes} --standalone --local-addr 127.0.0.1".split()
    launcher = torchrun if processes > 1 else []
    return [str(token) for token in (sys.executable, *launcher, ROOT / f"{script}.py", *flags)]


@contextlib.contextmanager
def start_ranks(script, *flags, processes=1):
    """Yield forked processes that run the script as torchrun's ranks would, without importing torch again.

    `{rank}` in a flag is replaced. Processes that are still running on exit are killed.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def run_rank(rank):
        if processes > 1:
            variables = dict(
                RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=processes, MASTER_ADDR="127.0.0.1", MASTER_PORT=port
            )
            os.environ |= {name: str(value) for name, value in variables.items()}
        run_script(script, *(str(flag).replace("{rank}", str(rank)) for flag in flags))

    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=[rank]) for rank in range(processes)]
    try:
        for process in ranks:
            process.start()
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.join()


def run_ranks(script, *flags, processes=2):
    """Return the exit status of each rank."""
    with start_ranks(script, *flags, processes=processes) as ranks:
        return [process.join(200) or process.exitcode for process in ranks]


def load_encoder(source, *arguments, **options):
    return load_pretrained(str(source), *arguments, **options).encoder


def run_prediction(model, table, out, *flags):
    """Run predict.py in fp32, with one model or a list of them. Returns `out`."""
    members = model if isinstance(model, list) else [model]
    runtime_flags = ["--precision", "fp32", "--workers", 0]
    run_script("predict", "--model", *members, "--data", table, *runtime_flags, "--out", out, *flags)
    return out


def get_prediction_error(model, table, out, *flags):
    return get_error_message("predict", "--model", model, "--data", table, "--workers", 0, "--out", out, *flags)


def read_rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def read_summary(run):
    return json.loads((run / "summary.json").read_text())


def read_state_dict(file):
    return torch.load(file, weights_only=True)["state_dict"]


def have_same_weights(a, b):
    a, b = read_state_dict(a), read_state_dict(b)
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def read_scores(path):
    return {
        row["scan_id"]: np.array([float(v) for k, v in row.items() if k.endswith("_score")]) for row in read_rows(path)
    }


def compute_max_score_difference(path, other):
    """Between two predictions files, over the scans of the first."""
    a, b = read_scores(path), read_scores(other)
    return max(np.abs(a[scan] - b[scan]).max() for scan in a)


def build_linear_probe_argv(manifest, out):
    """The quickest training command."""
    return ["finetune_single", "--data", manifest, *RESNET_RUN_FLAGS, "--mode", "cl", "--epochs", 3, "--out", out]
