"""Set up a script's device, precision, threads and seeds, and communicate with the other ranks."""

import ctypes
import functools
import os
import platform
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import data
from utils import cli
from utils.cli import DivergenceExit, InputError

T = TypeVar("T")
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
UNUSABLE_GPU_MESSAGE = (
    "this machine has a GPU, but torch {version} cannot use it. For an older card or driver, install torch with "
    "--index-url https://download.pytorch.org/whl/cu126; to run on the CPU, pass --device cpu"
)
MIN_BATCHNORM_BATCH = 16  # images on one GPU; batch statistics of fewer are noisy
FAILED_ALLOCATION_PATTERN = "DefaultCPUAllocator|bad_alloc|could not (create|execute) a primitive$"
_control_group: Any = None


class AlreadyFinishedError(Exception):
    """The run directory holds this run's results, so the command ends successfully."""


def handle_errors(main: Callable[..., None]) -> Callable[..., None]:
    """Extend `cli.handle_errors` to the errors of torch and `data`, and close the process group."""

    @functools.wraps(main)
    def run_main(*arguments: Any) -> None:
        try:
            main(*arguments)
        except AlreadyFinishedError as error:
            print_on_rank_zero(str(error))
        except Exception as error:
            if memory_error := _find_memory_error(error):
                raise InputError(memory_error) from None
            if isinstance(error, data.DataError):
                raise InputError(error) from None
            raise
        if dist.is_initialized():
            dist.destroy_process_group()

    return cli.handle_errors(run_main)


def _find_memory_error(error: BaseException | None) -> str | None:
    """Return a message if `error`, or one that it replaced, is a failed allocation."""
    if error is None:
        return None
    if isinstance(error, MemoryError) and "while decoding" in str(error):
        return f"{error}; lower --workers, or give the job more memory"
    is_cpu_allocation = isinstance(error, RuntimeError) and re.search(FAILED_ALLOCATION_PATTERN, str(error))
    if is_cpu_allocation or isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "out of memory; lower --batch-size, or give the job more memory"
    return _find_memory_error(error.__context__)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def configure_memory() -> None:
    """Stop glibc from returning freed memory to the OS: the page faults would cost a third of a step on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


def configure_device(device_name: str, precision_name: str) -> tuple[torch.device, torch.dtype]:
    """Resolve --device and --precision for this process, and print them."""
    configure_memory()
    device = select_device(device_name)
    if precision_name == "auto":
        precision_name = select_precision(device)
    if os.environ.get("RANK", "0") == "0":
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"threads: {torch.get_num_threads()}"
        print(f"Running on {device} ({name}) in {precision_name}", flush=True)
    return device, PRECISIONS[precision_name]


def is_gpu_present() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return torch.cuda.device_count() > 0 or any(Path("/dev").glob("nvidia[0-9]*"))


def select_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind == "cpu" or (kind == "auto" and not is_gpu_present()):
        return torch.device("cpu")
    if is_gpu_present() and not torch.cuda.is_available():
        raise InputError(UNUSABLE_GPU_MESSAGE.format(version=torch.__version__))
    index = index or os.environ.get("LOCAL_RANK", "0")
    if kind not in ("auto", "cuda") or not index.isdigit() or int(index) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: no such device for this process, among {torch.cuda.device_count()} GPUs")
    device = torch.device("cuda", int(index))
    torch.cuda.set_device(device)
    try:
        torch.ones(1, device=device).add(1).item()  # fails if this build has no kernels for the card
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        raise InputError(UNUSABLE_GPU_MESSAGE.format(version=torch.__version__)) from None
    disable_tf32()
    return device


def disable_tf32() -> None:
    """By default cuDNN rounds fp32 to TF32. torch raises unless its older and newer flags agree."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    torch.backends.cudnn.rnn.fp32_precision = "ieee"  # type: ignore[attr-defined]


def select_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major_version = torch.cuda.get_device_capability(device)[0]
        if major_version >= 8:
            return "bf16"
        return "fp16" if major_version == 7 else "fp32"
    cpuinfo = Path("/proc/cpuinfo")
    has_bf16 = cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()
    return "bf16" if has_bf16 and torch.backends.cpu.get_cpu_capability() == "AVX512" else "fp32"


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    enabled = precision != torch.float32
    return torch.autocast(device.type, precision if enabled else None, enabled=enabled)


@contextmanager
def split_cpu_threads(max_count: int) -> Iterator[int]:
    """Divide torch's threads among up to `max_count` Python threads, and yield their number; 0 if only one would run.

    Independent batches never wait for each other, as the threads of one operation do whenever a decoder takes a core.
    """
    total = torch.get_num_threads()
    count = max(divisor for divisor in (1, 2, 3, 4) if total % divisor == 0 and divisor <= max(1, max_count))
    torch.set_num_threads(total // count)
    try:
        yield count if count > 1 else 0
    finally:
        torch.set_num_threads(total)


def move_to_device(values: Iterable[Tensor | np.ndarray], device: torch.device) -> list[Tensor]:
    return [torch.as_tensor(value).to(device, non_blocking=True) for value in values]


def prefetch(load: Callable[[Any], T], items: Iterable[Any], thread_count: int) -> Iterator[T]:
    """Yield map(load, items), computed ahead by threads, which suffice for reading cached pixels."""
    if not thread_count:
        yield from map(load, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetch_batches(load: Callable[[Any], T], batches: Iterable[Any], device: torch.device) -> Iterator[T]:
    """Yield map(load, batches), ahead of a GPU. On a CPU, prefetching would only take cores from the step."""
    return prefetch(load, batches, min(count_cores(), 4) if device.type == "cuda" else 0)


def seed_generators(*position: int) -> None:
    """Make torch's next draws a function of `position` alone, such as (seed, epoch, rank, step)."""
    value = int(np.random.SeedSequence(position).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)


# Communication between ranks, outside the training step. All of it also works without a process group.


def init_control_group() -> None:
    """Create a gloo group for Python objects. Its timeout is days: ranks wait while one node fills its cache."""
    global _control_group
    _control_group = dist.new_group(backend="gloo", timeout=timedelta(days=7))


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def print_on_rank_zero(message: str) -> None:
    if get_rank() == 0:
        print(message, flush=True)


def gather_objects(value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value, _control_group)
    return values


def wait_for_ranks() -> None:
    """Block until all ranks arrive, with the control group's long timeout."""
    gather_objects(None)


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0, and broadcast its result or its InputError, so that no rank blocks."""
    outcome: list[Any] = [None]
    if get_rank() == 0:
        try:
            outcome[0] = function()
        except (InputError, OSError, AlreadyFinishedError) as error:
            outcome[0] = error
    if get_world_size() > 1:
        dist.broadcast_object_list(outcome, 0, _control_group)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def get_ddp_options(device: torch.device) -> dict[str, Any]:
    """Each rank keeps its BatchNorm statistics, and gradients are summed in a fixed order.

    `find_unused_parameters` stops DDP from rebuilding its buckets after the first step. That would reorder
    a sum over three or more ranks, and change the last bits of a resumed run on CPUs.
    """
    sync_buffers = "forward_sync_buffers" if torch.__version__ >= (2, 14) else "broadcast_buffers"  # type: ignore[operator]
    return {sync_buffers: False, "find_unused_parameters": device.type == "cpu" and get_world_size() > 2}


def needs_sync_batchnorm(model: nn.Module, batch_size: int, device: torch.device, is_compiled: bool) -> bool:
    """Return whether each GPU's shard is so small that BatchNorm should take its statistics over all GPUs."""
    min_batch_size = MIN_BATCHNORM_BATCH * get_world_size()
    has_batchnorm = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    is_needed = has_batchnorm and device.type == "cuda" and get_world_size() > 1 and batch_size < min_batch_size
    if is_needed and is_compiled:
        raise InputError(
            f"--compile cannot trace SyncBatchNorm; omit it, or pass --batch-size {min_batch_size} or more"
        )
    return is_needed


def broadcast_buffers(model: nn.Module) -> None:
    """Give all ranks the BatchNorm statistics of rank 0, which are the ones saved."""
    if get_world_size() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)


def exit_unless_finite(is_finite: bool) -> None:
    """Exit with the status for divergence unless `is_finite`, which must be equal on all ranks."""
    if not is_finite:
        if get_rank() == 0:
            message = "training diverged: the loss or the weights are not finite"
            print(f"error: {message}. Any earlier checkpoint is kept. Lower --lr.", file=sys.stderr, flush=True)
        raise DivergenceExit(DivergenceExit.STATUS)
