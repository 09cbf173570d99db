"""Run an encoder in a training step: with frozen stages, in bounded memory, and compiled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models import Encoder, MoCo
from training.stages import TrainingNetwork

GPU_BYTES_PER_PIXEL = 8000  # of a GPU's memory, for each pixel in one pass; DenseNet-121 in bf16 needs a quarter


def install_pass(
    encoder: Encoder,
    frozen_stage_count: int,
    batch_size: int,
    precision: torch.dtype,
    is_compiled: bool,
    is_mip: bool = False,
    batch_size_varies: bool = True,
) -> None:
    """Set `encoder.training_pass`, for shards of `batch_size` images or, if `is_mip`, sequences.

    Call it after the weights are loaded and before DistributedDataParallel wraps the model.
    """
    network = TrainingNetwork(encoder.train(), frozen_stage_count, precision)
    if is_compiled:
        network.compile(dynamic=False)  # with every axis dynamic, tracing would take five times as long
    max_images = _select_max_images(encoder, frozen_stage_count, batch_size, precision) if is_mip else batch_size
    encoder.training_pass = TrainingPass(network, max_images, is_dynamic=is_compiled and batch_size_varies)


def install_moco_passes(
    model: MoCo, frozen_stage_count: int, batch_size: int, precision: torch.dtype, is_compiled: bool
) -> None:
    torch.backends.cudnn.benchmark = True  # every step has the same shapes
    for network in (model.encoder_q, model.encoder_k):
        encoder = cast(Encoder, network[0])
        install_pass(encoder, frozen_stage_count, batch_size, precision, is_compiled, batch_size_varies=False)


def _select_max_images(encoder: Encoder, frozen_stage_count: int, batch_size: int, precision: torch.dtype) -> int:
    if encoder.device.type == "cuda":
        memory = torch.cuda.get_device_properties(encoder.device).total_memory
        return max(batch_size, memory // (GPU_BYTES_PER_PIXEL * encoder.input_size**2))
    # Two frozen stages leave a third of the activations, and 16 bits halve them.
    return max(8, batch_size) * (3 if frozen_stage_count >= 2 else 1) * (1 if precision == torch.float32 else 2)


def has_sync_batchnorm(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())


class TrainingPass:
    """A batch above `max_images` is encoded in parts, whose activations are computed again in the backward pass."""

    def __init__(self, network: TrainingNetwork, max_images: int, is_dynamic: bool) -> None:
        self.network, self.max_images, self.is_dynamic = network, max(2, max_images), is_dynamic

    def __call__(self, images: Tensor) -> Tensor:
        *parts, last_part = images.tensor_split(math.ceil(len(images) / self.max_images))
        options: dict = dict(use_reentrant=False, context_fn=lambda: (nullcontext(), preserve_buffers(self.network)))
        features = [checkpoint(self.run_network, part, **options) for part in parts]
        return torch.cat([*features, self.run_network(last_part)])

    def run_network(self, images: Tensor) -> Tensor:
        if self.is_dynamic:
            torch._dynamo.maybe_mark_dynamic(images, 0)
        return self.network(images)


@contextmanager
def preserve_buffers(module: nn.Module) -> Iterator[None]:
    """Undo the updates of BatchNorm's statistics by passes that are not training steps."""
    saved_buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved_buffers:
            buffer.data.copy_(value)
