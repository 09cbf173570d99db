"""Freeze the early stages of a DenseNet, ResNet or ConvNeXt, and train the rest. This is not in the paper."""

import copy

import torch
from torch import Tensor, nn

from models import Encoder
from training import densenet

MAX_FROZEN_STAGES = 3  # of four; --mode cl freezes all
CPU_CHUNK_PIXELS = 8 * 224**2  # so many keep a frozen layer's feature maps in the CPU's cache


def count_frozen_layers(encoder: Encoder, stage_count: int) -> int:
    """Return how many children of `encoder.features` the stem and the first `stage_count` stages have."""
    if not stage_count:
        return 0
    if encoder.arch_name.startswith("densenet"):
        return 4 + 2 * stage_count  # a stage is a dense block and the transition that follows it
    return 2 * stage_count if encoder.arch_name.startswith("convnext") else 4 + stage_count


def freeze_stages(encoder: Encoder, stage_count: int) -> None:
    """Exclude those stages from the optimiser. `training_pass.install_pass` then runs them in evaluation mode."""
    for layer in list(encoder.features.children())[: count_frozen_layers(encoder, stage_count)]:
        layer.requires_grad_(False)


class TrainingNetwork(nn.Module):
    """This is `encoder` in training, with a fixed copy of its first `stage_count` stages in evaluation mode."""

    def __init__(self, encoder: Encoder, stage_count: int, precision: torch.dtype) -> None:
        super().__init__()
        self.encoder, self.frozen = encoder, nn.Sequential()
        if layer_count := count_frozen_layers(encoder, stage_count):
            layers = copy.deepcopy(encoder.features).eval().requires_grad_(False)
            if precision == torch.float32 and densenet.is_foldable(encoder):
                layers = densenet.fold_batchnorm(layers)
            self.frozen = layers[:layer_count]

    def forward(self, images: Tensor) -> Tensor:
        if not self.frozen:
            return self.encoder.encode_images(images)
        is_chunked = images.is_cpu and not torch.compiler.is_compiling()
        chunks = images.split(max(1, CPU_CHUNK_PIXELS // images.shape[-1] ** 2)) if is_chunked else [images]
        with torch.no_grad():
            x = torch.cat([self.frozen(self.encoder.scale_input(chunk)) for chunk in chunks])
        for layer in list(self.encoder.features)[len(self.frozen) :]:
            x = layer(x)
        return self.encoder.pool(x).float()
