"""Devices, precision and compilation, as far as a CPU can test them. test_cuda.py needs a GPU."""

import functools

import pytest
import torch
from helpers import SMALL_RUN_FLAGS, build_linear_probe_argv, get_error_message, get_prediction_error, run_script
from torch._dynamo.testing import CompileCounter

from models import Encoder, RiskModel
from training import distributed
from utils.cli import InputError

pytestmark = pytest.mark.usefixtures("tiny_resnet")


def test_unusable_gpu_is_an_error(manifest, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    message = get_error_message(*build_linear_probe_argv(manifest, tmp_path / "run"), "--device", "auto")
    assert "cu126" in message and "--device cpu" in message


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError


def allocate_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("fail", [raise_out_of_memory, allocate_too_much])
def test_failed_allocation_in_training_names_the_batch_size(fail, small_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(RiskModel, "compute_loss", fail)
    message = get_error_message(*build_linear_probe_argv(small_manifest, tmp_path / "run"))
    assert "out of memory; lower --batch-size" in message


def test_failed_allocation_is_not_reported_as_a_damaged_file(trained_run_directory, manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", allocate_too_much)
    assert "out of memory" in get_prediction_error(trained_run_directory / "sip", manifest, tmp_path / "risks.csv")


def test_batchnorm_is_synchronised_only_for_small_batches_on_gpus(monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 8)
    encoder = Encoder()
    with pytest.raises(InputError, match="--compile .* --batch-size 128"):
        distributed.needs_sync_batchnorm(encoder, 32, torch.device("cuda"), is_compiled=True)
    for batch_size, device, expected in [(32, "cuda", True), (1024, "cuda", False), (32, "cpu", False)]:
        assert (
            distributed.needs_sync_batchnorm(encoder, batch_size, torch.device(device), is_compiled=False) == expected
        )
    names = list(encoder.state_dict())
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(encoder)
    assert list(encoder.state_dict()) == names
    assert not any(type(module) is torch.nn.BatchNorm2d for module in encoder.modules())


@pytest.mark.parametrize("script, max_count", [("moco_pretrain", 2), ("finetune_single", 1), ("train_mip", 1)])
def test_compilation_count(script, max_count, tiny_densenet, small_manifest, tmp_path, monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter, fullgraph=True))
    torch.compiler.reset()
    flags = ["--data", small_manifest, *SMALL_RUN_FLAGS, "--image-size", 64, "--batch-size", 12]
    run_script(script, *flags, "--compile", "--out", tmp_path / "run")
    assert 0 < counter.frame_count <= max_count
