"""Communicate with the other ranks outside the training step. All of it also works without a process group."""

import functools
import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

import data
from utils import cli
from utils.cli import DivergenceExit, InputError

T = TypeVar("T")
MIN_BATCHNORM_BATCH = 16  # images on one GPU; batch statistics of fewer are noisy
FAILED_ALLOCATION_PATTERN = "DefaultCPUAllocator|bad_alloc|could not (create|execute) a primitive$"
TORCHRUN_VARIABLES = {"WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT"}
_control_group: Any = None


class AlreadyFinishedError(Exception):
    """The run directory holds this run's results, so the command ends successfully."""


def handle_torch_errors(main: Callable[..., None]) -> Callable[..., None]:
    """Extend `cli.handle_errors` to the errors of torch and `data`, and close the process group."""

    @functools.wraps(main)
    def run_main(*arguments: Any) -> None:
        try:
            main(*arguments)
        except AlreadyFinishedError as error:
            print(error)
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


def is_launched_by_torchrun() -> bool:
    """Reject several processes that another launcher started, since each would train alone."""
    if os.environ.keys() >= TORCHRUN_VARIABLES:
        return True
    is_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ  # one process, without srun
    names = ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"] + ["SLURM_NTASKS"] * (not is_batch_script)
    if any(os.environ.get(name, "1") != "1" for name in names):
        raise InputError("this job has several processes; start them with torchrun, as in docs/training.md")
    return False


def init_control_group() -> None:
    """Create a gloo group for Python objects, and silence all ranks but the first."""
    global _control_group
    _control_group = dist.new_group(backend="gloo", timeout=timedelta(days=7))  # one node may be filling its cache
    if get_rank() > 0:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather_objects(value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value, _control_group)
    return values


def run_on_rank_zero(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` on rank 0, and broadcast its result or its InputError, so that no rank blocks."""
    outcome: list[Any] = [None]
    if get_rank() == 0:
        try:
            outcome[0] = function(*arguments)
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
            print(f"error: {message}. Any earlier checkpoint is kept. Lower --lr.", file=sys.stderr)
        raise DivergenceExit(DivergenceExit.STATUS)
