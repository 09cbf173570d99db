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

    Without a validation loss, best is last.
    """

    def __init__(self, keep_epoch: str | int) -> None:
        self.keep_epoch = keep_epoch
        self.max_epochs_without_improvement = 10
        self.min_gain = 0.0  # the fraction by which a loss must be lower to replace epoch 0
        self.lowest_loss, self.lowest_loss_epoch = math.inf, 0  # decide when to stop
        self.best_loss, self.best_epoch = math.inf, 0  # the same, with `min_gain`
        self.best_weights: dict[str, Tensor] = {}  # empty while the latest epoch is the one to keep

    def set_min_improvement(self, val_patient_count: int) -> None:
        """A residual on a solved classifier overfits within a few epochs, and can lower the loss by chance."""
        self.max_epochs_without_improvement = 2
        self.min_gain = 0.3 / math.sqrt(max(1, val_patient_count))

    def update_best_weights(self, epoch: int, val_loss: float | None, weights: dict[str, Tensor]) -> None:
        loss = val_loss if self.keep_epoch == "best" and val_loss is not None else math.inf
        if loss < self.lowest_loss:
            self.lowest_loss, self.lowest_loss_epoch = loss, epoch
        if loss < self.best_loss or self.keep_epoch == epoch == 0:
            self.best_loss, self.best_epoch = loss * (1 - self.min_gain) if epoch == 0 else loss, epoch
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
        return {"epoch": self.best_epoch, "loss": self.best_loss, "weights": self.best_weights, "lowest": lowest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_epoch, self.best_loss, self.best_weights = state["epoch"], state["loss"], state["weights"]
        self.lowest_loss, self.lowest_loss_epoch = state.get("lowest", [self.best_loss, self.best_epoch])
