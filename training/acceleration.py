"""Make a training step faster or smaller, with the same results: CUDA graphs, compilation and recomputation."""

import gc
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

    if batch_sizes and can_capture_graphs(encoder):
        gc.collect()  # frees the graphs of a sweep's earlier runs
        stream = torch.cuda.current_stream() if encoder.mean.is_cuda else None
        try:
            with torch.cuda.stream(stream):  # a failed capture would leave its own stream current
                graphs = _capture_graphs(encoder, run_without_graph, [max(2, size) for size in batch_sizes], precision)
        except RuntimeError as error:
            print(f"Training without CUDA graphs: {str(error).splitlines()[0]}")
    if graphs or is_compiled:
        features.forward = lambda x: graphs.get(len(x), run_without_graph)(x) if features.training else eager(x)


def can_capture_graphs(encoder: Encoder) -> bool:
    return encoder.device.type == "cuda" and distributed.get_world_size() == 1 and isinstance(encoder.arch, str)


def _capture_graphs(encoder: Encoder, forward: Any, batch_sizes: list[int], precision: torch.dtype) -> dict[int, Any]:
    """Return `forward` as a graph for each size. Raise a RuntimeError if one differs from an eager step."""
    modules: Any = tuple(nn.ModuleList([encoder.features]) for _ in batch_sizes)  # for their parameters
    for module in modules:
        module.forward = forward
    parameters = [parameter for parameter in encoder.features.parameters() if parameter.requires_grad]

    def sample_input(size: int) -> Tensor:
        shape = (size, 1, encoder.input_size, encoder.input_size)
        return encoder.scale_input(255 * torch.rand(shape, device=encoder.device))

    def run_step(network: Callable[[Tensor], Tensor], size: int) -> list[Tensor]:
        devices.seed_generators(0, 1)  # for equal inputs and stochastic depth
        output = network(sample_input(size)).float()
        loss = (output * torch.randn_like(output)).sum() / size
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True) if parameters else [output]
        return [output.detach().clone(), torch.cat([gradient.flatten() for gradient in gradients])]

    autocast = devices.autocast(encoder.device, precision)
    with preserve_buffers(encoder), autocast, torch.set_grad_enabled(bool(parameters)):
        samples = tuple((sample_input(size),) for size in batch_sizes)
        graphs: Any = torch.cuda.make_graphed_callables(modules, samples, allow_unused_input=True)
        for graph, size in zip(graphs, batch_sizes, strict=True):
            for actual, expected in zip(run_step(graph, size), run_step(forward, size), strict=True):
                if not (actual - expected).norm() <= MAX_GRAPH_ERROR * expected.norm():
                    raise RuntimeError("a graph's outputs or gradients differ from those of an eager step")
    return dict(zip(batch_sizes, graphs, strict=True))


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
