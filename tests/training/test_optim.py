"""Optimisers and early stopping."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    FINETUNING_SCRIPTS,
    RESNET_RUN_FLAGS,
    have_same_weights,
    read_log,
    read_summary,
    run_script,
)

from models import Encoder
from training import optim

pytestmark = pytest.mark.usefixtures("tiny_resnet")


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_fused_optimizers_match_unfused_ones_on_channels_last_weights(name):
    torch.manual_seed(0)
    network = Encoder().double().features.denseblock1
    reference = copy.deepcopy(network)
    optimizer_class, options = (torch.optim.SGD, {"momentum": 0.9}) if name == "sgd" else (torch.optim.Adam, {})
    optimizers = {
        network: optim.build_optimizer(network, name, 1e-3, 0.1),
        reference: optimizer_class(reference.parameters(), 1e-3, weight_decay=0.1, **options),
    }
    for x in torch.randn(3, 4, 64, 6, 6).double():
        for module, optimizer in optimizers.items():
            optimizer.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close([*network.parameters()], [*reference.parameters()], atol=1e-4, rtol=0)


def test_sgd_momentum_is_zero_when_the_loss_scaler_skips_the_first_step():
    layer = torch.nn.Linear(300, 300)
    initial_weight = layer.weight.detach().clone()
    optimizer, scaler = optim.build_optimizer(layer, "sgd", 0.1, 0), torch.amp.GradScaler("cpu")
    for factor in (float("inf"), 1):
        [torch.full((300, 300), 1e30) for _ in range(4)]  # leaves freed memory that is far from zero
        optimizer.zero_grad()
        scaler.scale(layer.weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(layer.weight, initial_weight - 0.1)


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_model_is_the_epoch_of_least_validation_loss(script, manifest, tmp_path):
    argv = [script, "--data", manifest, *RESNET_RUN_FLAGS, "--mode", "cl", "--initialization", "zero"]
    argv += ["--epochs", 60, "--lr", 0.01]
    run_script(*argv, "--out", tmp_path / "best")
    losses = [line["val_loss"] for line in read_log(tmp_path / "best")]
    best_epoch = 1 + int(np.argmin(losses))
    assert read_summary(tmp_path / "best")["kept_epoch"] == best_epoch and len(losses) == best_epoch + 10 < 60
    run_script(*argv, "--keep-epoch", best_epoch, "--out", tmp_path / "stopped")
    assert have_same_weights(tmp_path / "best/model.pt", tmp_path / "stopped/model.pt")

    (tmp_path / "best/model.pt").unlink()  # as if killed after the last checkpoint
    run_script(*argv, "--out", tmp_path / "best")
    assert have_same_weights(tmp_path / "best/model.pt", tmp_path / "stopped/model.pt")
    run_script(*argv, "--keep-epoch", "last", "--out", tmp_path / "last")
    assert read_summary(tmp_path / "last")["kept_epoch"] == len(read_log(tmp_path / "last")) == 60


@pytest.mark.parametrize("losses, kept_epoch", [([1, 0.995, 0.99, 0.99, 1], 0), ([1, 0.995, 0.99, 0.97, 1, 1], 3)])
def test_epoch_0_is_replaced_only_by_a_clear_gain(losses, kept_epoch):
    early_stopping = optim.EarlyStopping("best", 2, min_gain=0.02)
    for epoch, loss in enumerate(losses):
        early_stopping.update_best_weights(epoch, loss, {"weight": torch.tensor(epoch)})
        assert early_stopping.should_stop_training(epoch) == (epoch == len(losses) - 1)
    assert early_stopping.best_weights["weight"] == kept_epoch
