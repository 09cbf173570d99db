"""The scripts on a GPU, compared with a CPU. Each test also runs on a CPU, so that its own faults show anywhere."""

import copy
import functools
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    FINETUNING_SCRIPTS,
    ROOT,
    SMALL_RUN_FLAGS,
    TRAINING_SCRIPTS,
    build_command,
    compute_max_score_difference,
    read_log,
    read_rows,
    read_state_dict,
    read_summary,
    run_script,
)
from PIL import Image

import augment
from models import Encoder
from training import acceleration
from training.run import TrainingRun
from utils import devices

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture
def flags(device, request):
    """Return the flags of a short run. On a CPU, the cohort and the network are small."""
    request.getfixturevalue("tiny_densenet" if device == "cpu" else "full_densenet")
    manifest = request.getfixturevalue("small_manifest" if device == "cpu" else "manifest")
    return ["--data", manifest, *SMALL_RUN_FLAGS, "--device", device, "--precision", "auto", "--lr", 1e-3]


# NCCL rejects two processes on one GPU, and gloo does not.
GLOO_WRAPPER = """
import sys, torch.distributed as dist
sys.path.insert(0, {root!r})
init_process_group = dist.init_process_group
dist.init_process_group = lambda backend: init_process_group("gloo")
import {script}
{script}.main()
"""


def assert_matches_cpu(run, flags, tolerance=1e-3):
    """Assert that the run has trained on its device, and that a CPU gives the risks that it wrote."""
    assert read_log(run)[-1]["loss"] > 0
    assert all(value.isfinite().all() for value in read_state_dict(run / "model.pt").values())
    assert read_summary(run)["device"] == flags[-5]
    if (run / "test.csv").exists():
        on_cpu = ["--device", "cpu", "--precision", "fp32", "--workers", 0, "--split", "test"]
        run_script("predict", "--model", run, "--data", flags[1], *on_cpu, "--out", run / "cpu.csv")
        assert compute_max_score_difference(run / "cpu.csv", run / "test.csv") < tolerance


def test_fp32_is_not_rounded_to_tf32(device):
    devices.select_device(device)
    x, weight = torch.randn(8, 256, 16, 16), torch.randn(256, 256, 3, 3)
    actual, expected = F.conv2d(x.to(device), weight.to(device)).cpu(), F.conv2d(x.double(), weight.double())
    assert (actual - expected).norm() / expected.norm() < 1e-5  # TF32 gives 3e-4


@pytest.mark.parametrize("frozen_stage_count", [0, 2])
def test_accelerated_step_matches_a_plain_step_on_the_cpu(frozen_stage_count, device, capsys):
    devices.select_device(device)
    reference = Encoder(arch="resnet18")
    reference.input_size = 64
    reference.freeze_stages(frozen_stage_count)
    encoder = copy.deepcopy(reference).to(device)
    acceleration.accelerate_features(encoder, [8], torch.float32, is_compiled=False)
    assert "without CUDA graphs" not in capsys.readouterr().out
    for image_count in (8, 7, 8):
        x, direction = 255 * torch.rand(image_count, 1, 64, 64), torch.randn(image_count, 512)
        for network in (reference, encoder):
            network.zero_grad()
            (network(x.to(network.device)) * direction.to(network.device)).sum().backward()
        expected, actual = (
            torch.cat([p.grad.flatten().cpu() for p in network.parameters() if p.requires_grad])
            for network in (reference, encoder)
        )
        assert (actual - expected).norm() / expected.norm() < 0.02  # a ReLU near zero may differ
        torch.testing.assert_close(encoder.state_dict(), reference.state_dict(), check_device=False, atol=1e-4, rtol=0)


@pytest.mark.parametrize("view", [augment.moco_view, lambda x, size: augment.finetune_view(x, size, True)])
def test_views_match_the_cpu(view, device, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.randn(x.shape).to(x.device))
    images, views = torch.randint(256, (16, 1, 512, 512), dtype=torch.uint8), []
    for name in ("cpu", device):
        devices.seed_generators(0)
        views.append(view(images.to(name), 224).cpu())
    assert (views[0] - views[1]).abs().mean() < 0.01


@pytest.mark.parametrize("precision", ["fp16", "auto"])
@pytest.mark.parametrize("script", TRAINING_SCRIPTS)
def test_training(script, precision, flags, tmp_path, capsys):
    run_script(script, *flags, "--precision", precision, "--out", tmp_path / "run")
    assert "without CUDA graphs" not in capsys.readouterr().out
    assert_matches_cpu(tmp_path / "run", flags)


@pytest.mark.parametrize("mode", ["cl", "ft-ra"])
@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_hazard_head_and_clinical_columns(script, mode, device, flags, tmp_path):
    other_flags = ["--mode", mode, "--head", "hazard", "--clinical", "age", "--keep-epoch", "last"]
    other_flags += ["--image-size", 224 if device == "cuda" else 32]
    run_script(script, *flags, *other_flags, "--out", tmp_path / "run")
    assert_matches_cpu(tmp_path / "run", flags, tolerance=0.01)


@pytest.mark.parametrize("script", TRAINING_SCRIPTS)
def test_run_resumes_on_another_device(script, device, flags, tmp_path, monkeypatch):
    argv = [script, *flags, "--epochs", 3, "--freeze-stages", 1, "--out", tmp_path / "run"]
    save = TrainingRun.save_checkpoint

    def save_and_exit(run):
        save(run)
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(TrainingRun, "save_checkpoint", save_and_exit)
        for name in (device, "cpu"):
            with pytest.raises(SystemExit):
                run_script(*argv, "--device", name, "--precision", "fp32")
    run_script(*argv, "--precision", "fp16")
    assert [line["epoch"] for line in read_log(tmp_path / "run")] == [1, 2, 3]
    assert_matches_cpu(tmp_path / "run", flags)


@pytest.mark.parametrize("name", ["sip", "mip"])
def test_risks_and_heatmaps_match_the_cpu(name, device, trained_run_directory, small_manifest, tmp_path):
    for out, device_name in ((tmp_path / "expected", "cpu"), (tmp_path / "actual", device)):
        flags = ["--data", small_manifest, "--split", "val", "--device", device_name, "--heatmaps", out]
        run_script("predict", "--model", trained_run_directory / name, *flags, "--out", out / "risks.csv")
    assert compute_max_score_difference(tmp_path / "expected/risks.csv", tmp_path / "actual/risks.csv") < 1e-4
    file = read_rows(tmp_path / "actual/index.csv")[0]["file"]
    expected, actual = (np.asarray(Image.open(tmp_path / out / file), float) for out in ("expected", "actual"))
    assert np.abs(actual - expected).mean() < 1


@pytest.mark.parametrize("batch_size", [16, 32])
@pytest.mark.parametrize("script", TRAINING_SCRIPTS)
def test_two_processes(script, batch_size, device, flags, tmp_path):
    """On GPUs, shards of 8 make fine-tuning synchronise BatchNorm, and shards of 16 do not."""
    if device == "cpu":
        pytest.skip("test_distributed.py covers two processes on a CPU")
    other_flags = ["--batch-size", batch_size, "--arch", "resnet18", "--out", tmp_path / "run"]
    if torch.cuda.device_count() < 2:
        (tmp_path / "shared.py").write_text(GLOO_WRAPPER.format(root=str(ROOT), script=script))
        script, other_flags = tmp_path / "shared", [*other_flags, "--device", f"{device}:0"]
    subprocess.run(build_command(script, *flags, *other_flags, processes=2), check=True)
    assert_matches_cpu(tmp_path / "run", flags)


@pytest.mark.parametrize("script", TRAINING_SCRIPTS)
def test_compiled_loss_matches_eager_loss(script, device, flags, tmp_path, monkeypatch):
    other_flags = "--precision fp32 --image-size 64 --epochs 2 --batch-size 16 --lr 1e-5".split()
    if device == "cpu" and script != "finetune_single":
        pytest.skip("test_devices.py compiles this script on a CPU")
    if device == "cpu":  # generating C++ would take minutes
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    else:
        other_flags += ["--arch", "resnet18"]
    torch.compiler.reset()
    run_script(script, *flags, *other_flags, "--out", tmp_path / "eager")
    run_script(script, *flags, *other_flags, "--compile", "--out", tmp_path / "run")
    assert_matches_cpu(tmp_path / "run", flags)
    assert read_log(tmp_path / "run")[-1]["loss"] == pytest.approx(read_log(tmp_path / "eager")[-1]["loss"], rel=0.02)
