"""Make a training step faster or smaller, with the same results: CUDA graphs, compilation and recomputation."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models import Encoder
from training import distributed
from utils import devices

GPU_BYTES_PER_PIXEL = 8000  # of a GPU's memory, for each pixel in one pass; DenseNet-121 in bf16 needs a quarter
CPU_PIXELS_PER_SEQUENCE = 224**2  # in one pass, so that it takes the memory of a single-image step
MAX_GRAPH_ERROR = 0.02  # relative to the norm of an eager step's output or gradient


def accelerate_features(
    encoder: Encoder, batch_sizes: Collection[int], precision: torch.dtype, is_compiled: bool
) -> None:
    """Run `encoder.features` in training as a CUDA graph for each of `batch_sizes`, and compiled if `is_compiled`."""
    features = encoder.train().features
    eager = features.forward
    compiled = torch.compile(eager, dynamic=False) if is_compiled else eager
    graphs: dict[int, Callable[[Tensor], Tensor]] = {}

    def run_without_graph(x: Tensor) -> Tensor:
        if is_compiled and len(batch_sizes) != 1:  # with every axis dynamic, tracing would take five times as long
            torch._dynamo.maybe_mark_dynamic(x, 0)
        return compiled(x)

    if can_capture_graphs(encoder):
        try:
            graphs = {size: _capture_graph(encoder, run_without_graph, size, precision) for size in batch_sizes}
        except RuntimeError as error:
            print(f"Training without CUDA graphs: {str(error).splitlines()[0]}")
    if graphs or is_compiled:
        features.forward = lambda x: graphs.get(len(x), run_without_graph)(x) if features.training else eager(x)


def can_capture_graphs(encoder: Encoder) -> bool:
    return encoder.device.type == "cuda" and distributed.get_world_size() == 1 and isinstance(encoder.arch, str)


def _capture_graph(
    encoder: Encoder, forward: Callable[[Tensor], Tensor], batch_size: int, precision: torch.dtype
) -> Any:
    """Return `forward` as a CUDA graph. Raise a RuntimeError if it differs from an eager step on another input."""
    module: Any = nn.ModuleList([encoder.features])  # it gives the graph its parameters
    module.forward = forward
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    shape = (2, batch_size, 1, encoder.input_size, encoder.input_size)
    sample, x = map(encoder.scale_input, 255 * torch.rand(shape, device=encoder.device))

    def run_step(network: Callable[[Tensor], Tensor]) -> list[Tensor]:
        devices.seed_generators(0)  # for stochastic depth
        output = network(x).float()
        loss = (output * torch.randn_like(output)).sum()
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True) if parameters else [output]
        return [output.detach().clone(), torch.cat([gradient.flatten() for gradient in gradients])]

    with preserve_buffers(encoder), devices.autocast(x.device, precision), torch.set_grad_enabled(bool(parameters)):
        graph: Any = torch.cuda.make_graphed_callables(module, (sample,), allow_unused_input=True)
        for actual, expected in zip(run_step(graph), run_step(forward), strict=True):
            if not (actual - expected).norm() <= MAX_GRAPH_ERROR * expected.norm():
                raise RuntimeError("a graph's outputs or gradients differ from those of an eager step")
    return graph


def select_max_images(encoder: Encoder, batch_size: int, frozen_stage_count: int, precision: torch.dtype) -> int:
    """Return how many images of `batch_size` sequences one pass may hold, from a budget of pixels."""
    if encoder.device.type == "cuda":
        pixel_count = torch.cuda.get_device_properties(encoder.device).total_memory // GPU_BYTES_PER_PIXEL
    else:  # two frozen stages leave a third of the activations, and 16 bits halve them
        factor = (3 if frozen_stage_count >= 2 else 1) * 4 // precision.itemsize
        pixel_count = max(8, batch_size) * CPU_PIXELS_PER_SEQUENCE * factor
    return max(2, batch_size, pixel_count // encoder.input_size**2)


def encode_in_parts(encoder: Encoder, images: Tensor, max_images: int) -> Tensor:
    """Return `encoder(images)`. Above `max_images`, earlier parts' activations are recomputed in the backward pass."""
    *parts, last_part = images.tensor_split(math.ceil(len(images) / max_images))
    options: dict = dict(use_reentrant=False, context_fn=lambda: (nullcontext(), preserve_buffers(encoder)))
    return torch.cat([*(checkpoint(encoder, part, **options) for part in parts), encoder(last_part)])


@contextmanager
def preserve_buffers(module: nn.Module) -> Iterator[None]:
    """Undo the updates of BatchNorm's statistics by passes that are not training steps."""
    saved_buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved_buffers:
            buffer.data.copy_(value)
