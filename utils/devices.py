"""Set up a script's device, precision, threads and seeds, and load its batches ahead of time."""

import ctypes
import functools
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from utils.cli import InputError

T = TypeVar("T")
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
UNUSABLE_GPU_MESSAGE = (
    f"this machine has a GPU, but torch {torch.__version__} cannot use it. For an older card or driver, install torch "
    "with --index-url https://download.pytorch.org/whl/cu126; to run on the CPU, pass --device cpu"
)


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
        print(f"Running on {device} ({name}) in {precision_name}")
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
        raise InputError(UNUSABLE_GPU_MESSAGE)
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
        raise InputError(UNUSABLE_GPU_MESSAGE) from None
    # By default cuDNN rounds fp32 to TF32. torch raises unless its older and newer flags agree.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    torch.backends.cudnn.rnn.fp32_precision = "ieee"  # type: ignore[attr-defined]
    return device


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
    """Return autocast without its cache of cast weights, which a CUDA graph cannot use."""
    enabled = precision != torch.float32
    return torch.autocast(device.type, precision if enabled else None, enabled, cache_enabled=False)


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
