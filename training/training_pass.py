"""Run an encoder in a training step: with frozen stages, in bounded memory, compiled, and in CUDA graphs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models import Encoder, MoCo, count_key_parts
from training import runtime
from training.stages import TrainingNetwork

GPU_BYTES_PER_PIXEL = 8000  # of a GPU's memory, for each pixel in one pass; DenseNet-121 in bf16 needs a quarter
SEQUENCE_BATCH_FACTORS = (1, 1.5, 2, 3, 4, 6)  # images for each sequence, at which MIP's batches get a graph


def install_pass(
    encoder: Encoder,
    frozen_stage_count: int,
    batch_size: int,
    precision: torch.dtype,
    is_compiled: bool,
    is_mip: bool = False,
) -> None:
    """Set `encoder.training_pass`, for shards of `batch_size` images or, if `is_mip`, sequences.

    Call it after the weights are loaded and before DistributedDataParallel wraps the model.
    """
    network = TrainingNetwork(encoder.train(), frozen_stage_count, precision)
    if is_compiled:
        network.compile(dynamic=False)  # with every axis dynamic, tracing would take five times as long
    max_images, image_counts = batch_size, [batch_size]
    if is_mip:
        max_images = _select_max_images(encoder, frozen_stage_count, batch_size, precision)
        image_counts = sorted({min(max_images, math.ceil(factor * batch_size)) for factor in SEQUENCE_BATCH_FACTORS})
    has_graphs = encoder.device.type == "cuda" and isinstance(encoder.arch, str) and not has_sync_batchnorm(encoder)
    is_dynamic = is_compiled and (is_mip or not has_graphs)
    encoder.training_pass = TrainingPass(network, max_images, image_counts if has_graphs else [], precision, is_dynamic)


def install_moco_passes(
    model: MoCo, frozen_stage_count: int, batch_size: int, precision: torch.dtype, is_compiled: bool
) -> None:
    torch.backends.cudnn.benchmark = True  # every step has the same shapes
    key_batch_size = math.ceil(batch_size / count_key_parts(batch_size))
    for network, image_count in ((model.encoder_q, batch_size), (model.encoder_k, key_batch_size)):
        install_pass(cast(Encoder, network[0]), frozen_stage_count, image_count, precision, is_compiled)


def _select_max_images(encoder: Encoder, frozen_stage_count: int, batch_size: int, precision: torch.dtype) -> int:
    if encoder.device.type == "cuda":
        memory = torch.cuda.get_device_properties(encoder.device).total_memory
        return max(batch_size, memory // (GPU_BYTES_PER_PIXEL * encoder.input_size**2))
    # Two frozen stages leave a third of the activations, and 16 bits halve them.
    return max(8, batch_size) * (3 if frozen_stage_count >= 2 else 1) * (1 if precision == torch.float32 else 2)


def has_sync_batchnorm(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())


class TrainingPass:
    """A batch is padded with its own images to the next of `graph_image_counts`, and replayed as a CUDA graph.

    A batch above `max_images` is encoded in parts, whose activations are computed again in the backward pass.
    """

    def __init__(
        self,
        network: TrainingNetwork,
        max_images: int,
        graph_image_counts: Sequence[int],
        precision: torch.dtype,
        is_dynamic: bool,
    ) -> None:
        self.network, self.max_images, self.is_dynamic = network, max(2, max_images), is_dynamic
        pool = torch.cuda.graph_pool_handle() if graph_image_counts else None  # one graph runs at a time
        counts = sorted({max(2, count) for count in graph_image_counts}, reverse=True)
        self.graphs = {count: self._capture_graph(count, precision, pool) for count in counts}

    def __call__(self, images: Tensor) -> Tensor:
        image_count = len(images)
        if padded_count := min((count for count in self.graphs if count >= image_count), default=0):
            if padded_count > image_count:
                images = images[torch.arange(padded_count, device=images.device) % image_count]
            return self.graphs[padded_count](images)[:image_count]
        *parts, last_part = images.tensor_split(math.ceil(image_count / self.max_images))
        options: dict = dict(use_reentrant=False, context_fn=lambda: (nullcontext(), preserve_buffers(self.network)))
        features = [checkpoint(self.run_network, part, **options) for part in parts]
        return torch.cat([*features, self.run_network(last_part)])

    def run_network(self, images: Tensor) -> Tensor:
        if self.is_dynamic:
            torch._dynamo.maybe_mark_dynamic(images, 0)
        return self.network(images)

    def _capture_graph(self, image_count: int, precision: torch.dtype, pool: Any) -> Any:
        encoder = self.network.encoder
        images = 255 * torch.rand(image_count, 1, encoder.input_size, encoder.input_size, device=encoder.device)
        if self.is_dynamic:
            torch._dynamo.maybe_mark_dynamic(images, 0)
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)  # capture needs a stream of its own
        is_trained = any(parameter.requires_grad for parameter in encoder.parameters())
        with preserve_buffers(encoder), runtime.autocast(encoder.device, precision), torch.set_grad_enabled(is_trained):
            return torch.cuda.make_graphed_callables(nn.Sequential(self.network), (images,), pool=pool)


@contextmanager
def preserve_buffers(module: nn.Module) -> Iterator[None]:
    """Undo the updates of BatchNorm's statistics by passes that are not training steps."""
    saved_buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved_buffers:
            buffer.data.copy_(value)
