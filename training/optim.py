"""Build the paper's optimisers and learning-rate schedules, and decide when to stop early."""

import math
from typing import Any

import torch
from torch import Tensor, nn


def build_optimizer(model: nn.Module, name: str, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name == "adam":
        return torch.optim.Adam(parameters, lr, weight_decay=weight_decay, fused=True)
    optimizer = torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=weight_decay, fused=True)
    # Fused SGD leaves its momentum uninitialised when fp16's loss scaler skips the first step.
    for parameter in parameters:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def set_lr(optimizer: torch.optim.Optimizer, lr: float, epoch: float, epochs: int, schedule: str = "cosine") -> None:
    """Apply cosine decay to zero, or 4.1's tenfold drop each epoch. `epoch` is fractional."""
    factor = (1 + math.cos(math.pi * epoch / epochs)) / 2 if schedule == "cosine" else 0.1 ** int(epoch)
    for group in optimizer.param_groups:
        group["lr"] = lr * factor


class EarlyStopping:
    """This tracks the weights that become model.pt. `keep_epoch` is best, last or a number.

    Without a validation loss, best is last. A later epoch replaces epoch 0 only if its loss is lower by the fraction
    `min_gain`; a smaller gain still counts as an improvement, so training goes on.
    """

    def __init__(self, keep_epoch: str | int, max_epochs_without_improvement: int, min_gain: float = 0) -> None:
        self.keep_epoch = keep_epoch
        self.max_epochs_without_improvement = max_epochs_without_improvement
        self.min_gain = min_gain
        self.lowest_loss = self.loss_to_beat = math.inf
        self.lowest_loss_epoch = self.best_epoch = 0
        self.best_weights: dict[str, Tensor] = {}  # empty while the latest epoch is the one to keep

    def update_best_weights(self, epoch: int, val_loss: float | None, weights: dict[str, Tensor]) -> None:
        if self.keep_epoch != "best" or val_loss is None:
            return
        if val_loss < self.lowest_loss:
            self.lowest_loss = val_loss
            self.lowest_loss_epoch = epoch
        if val_loss < self.loss_to_beat:
            self.loss_to_beat = val_loss * (1 - self.min_gain) if epoch == 0 else val_loss
            self.best_epoch = epoch
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in weights.items()}

    def should_stop_training(self, epoch: int) -> bool:
        if isinstance(self.keep_epoch, int):
            return epoch >= self.keep_epoch
        return bool(self.best_weights) and epoch - self.lowest_loss_epoch >= self.max_epochs_without_improvement

    def restore_best_weights(self, model: nn.Module, last_epoch: int) -> int:
        """Load the kept weights into `model`, and return their epoch."""
        model.load_state_dict(self.best_weights, strict=False)
        return self.best_epoch if self.best_weights else last_epoch

    def state_dict(self) -> dict[str, Any]:
        lowest = [self.lowest_loss, self.lowest_loss_epoch]
        return {"epoch": self.best_epoch, "loss": self.loss_to_beat, "weights": self.best_weights, "lowest": lowest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_epoch = state["epoch"]
        self.best_weights = state["weights"]
        self.loss_to_beat = state["loss"]
        self.lowest_loss, self.lowest_loss_epoch = state.get("lowest", [self.loss_to_beat, self.best_epoch])
