"""Apply the input scaling that pretrained weights expect, as --scaling names it."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models import Encoder
from utils.cli import InputError

SCALINGS = {  # the mean and standard deviation on 0..255, and whether histograms were equalised
    "imagenet": ([255 * m for m in (0.485, 0.456, 0.406)], [255 * s for s in (0.229, 0.224, 0.225)], False),
    "torchxrayvision": ([127.5] * 3, [127.5 / 1024] * 3, False),
    "unit": ([0.0] * 3, [255.0] * 3, False),
    "authors": ([0.0] * 3, [1.0] * 3, True),
    "moco-cxr": ([255 * 0.5020] * 3, [255 * 0.085585] * 3, True),
}
SCALING_HINT = (
    f"one of {', '.join(SCALINGS)}, or a mean and a standard deviation on 0..255; "
    "add equalised if its histograms were normalised"
)


def apply_scaling(encoder: Encoder, scaling: Sequence[str]) -> None:
    """Apply a value of --scaling. `equalised` alone leaves the mean and standard deviation unchanged."""
    tokens = [token for token in scaling if token != "equalised"]
    encoder.equalised = "equalised" in scaling
    if not tokens:
        return
    if len(tokens) == 1 and tokens[0] in SCALINGS:
        mean, std, equalised = SCALINGS[tokens[0]]
        encoder.equalised |= equalised
    elif len(tokens) == 2 and all(re.fullmatch(r"-?\d*\.?\d+", token) for token in tokens) and float(tokens[1]) > 0:
        mean, std = [float(tokens[0])] * 3, [float(tokens[1])] * 3
    else:
        raise InputError(f"--scaling takes {SCALING_HINT}")
    encoder.mean.copy_(torch.tensor(mean).view(3, 1, 1))
    encoder.std.copy_(torch.tensor(std).view(3, 1, 1))


def format_scaling(preprocessing: dict[str, Any]) -> list[str]:
    """Return the value of --scaling for a stored `preprocessing`, without the statistics if no value can give them."""
    mean, std = preprocessing["mean"], preprocessing["std"]
    tokens = []
    if np.allclose([mean, std], SCALINGS["imagenet"][:2]):
        tokens = ["imagenet"]
    elif len(set(mean)) == len(set(std)) == 1:
        tokens = [str(mean[0]), str(std[0])]
    return tokens + ["equalised"] * preprocessing["equalised"]


def describe_scaling(encoder: Encoder) -> str:
    def format_channels(values: Tensor) -> str:
        return "/".join(dict.fromkeys(f"{value:.4g}" for value in values.flatten().tolist()))

    histogram = "equalised" if encoder.equalised else "not equalised"
    return f"0..255, {histogram}, mean {format_channels(encoder.mean)}, std {format_channels(encoder.std)}"
