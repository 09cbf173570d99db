"""Run torchvision's DenseNet for inference on a CPU, with the same outputs and less memory traffic."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval


def is_foldable(encoder: Any) -> bool:
    return encoder.device.type == "cpu" and encoder.arch_name.startswith("densenet")


def fold_batchnorm(features: Any) -> nn.Sequential:
    """Return the stages of `features` in evaluation mode, at the same indices. Fold again after training."""
    stem = [fuse_conv_bn_eval(features.conv0, features.norm0), nn.Identity(), features.pool0, features.relu0]
    stages: list[nn.Module] = []
    for stage in features[len(stem) : -1]:
        if isinstance(stage, nn.ModuleDict):
            stages.append(DenseBlock(stage))
        else:  # a transition
            stages.append(nn.Sequential(Affine(stage.norm), stage.relu, stage.pool, stage.conv))
    return nn.Sequential(*stem, *stages, features.norm5)


class Affine(nn.Module):
    """This is a BatchNorm with fixed statistics, which reads a slice of channels without copying it."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.scale, self.shift = scale[:, None, None], (norm.bias - scale * norm.running_mean)[:, None, None]

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)


class DenseBlock(nn.Module):
    """Layers append to one buffer, so nothing is concatenated."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.added_width = sum(layer.conv2.out_channels for layer in block.values())
        self.layers = nn.ModuleList()
        for layer in block.values():
            bottleneck = fuse_conv_bn_eval(layer.conv1, layer.norm2)
            bottleneck.dilation = (2, 2)  # no effect on a 1x1 kernel, but torch then uses oneDNN on one thread too
            self.layers.append(nn.Sequential(Affine(layer.norm1), layer.relu1, bottleneck, layer.relu2, layer.conv2))

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[1]
        maps = x.new_empty(len(x), *x.shape[2:], width + self.added_width).permute(0, 3, 1, 2)  # channels last
        maps[:, :width] = x
        for layer in self.layers:
            x = layer(maps[:, :width])
            maps[:, width : width + x.shape[1]] = x
            width += x.shape[1]
        return maps
