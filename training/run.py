"""Track the progress of one training run: its step counters, its log, and the checkpoints from which it resumes."""

import io
import json
import math
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

import models
from models import Encoder
from pretrained.sources import translate_errors
from training import distributed
from training.distributed import run_on_rank_zero
from utils.files import write_text

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
OPTIONAL_KEYS = ("head.is_shorter", "head.implies_any", "head.covers_any", "head.calibration", "skip.", "standardize.")


class TrainingRun(AbstractContextManager):
    """Once an epoch has begun in this context, a signal stops the run at the next checkpoint.

    `components` have a state dict each, by their keys in checkpoint.pt. A frozen `encoder` is not saved.
    """

    def __init__(
        self,
        directory: Path,
        model: nn.Module,
        encoder: Encoder,
        components: dict[str, Any],
        index_checksum: int,
        checkpoint_minutes: float,
    ) -> None:
        self.directory = directory
        self.model = model
        self.encoder = encoder
        self.components = components
        self.index_checksum = index_checksum
        self.checkpoint_seconds = 60 * checkpoint_minutes
        self.epoch = self.step = self.step_count = 0
        self.log: list[dict[str, Any]] = []
        self.totals = [0.0] * 4  # this epoch's sums of loss, accuracy, images and seconds, over all ranks
        # This rank's sums of loss, accuracy and images since the last all-reduce.
        self.reduce_buffer = torch.zeros(3, dtype=torch.float64, device=encoder.device)
        self.progress_bar = tqdm(disable=True)
        self.previous_handlers: dict[int, Any] = {}
        self.received_signal = 0  # by this process
        self.stop_signal = 0  # agreed by all ranks
        self.is_checkpoint_due = False  # agreed by all ranks
        self.launcher_pid = os.getppid()
        self.last_save_time = self.last_sync_time = time.monotonic()

    def __exit__(self, error_type: type | None, *_: object) -> None:
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)
        if self.received_signal and not error_type:  # it came too late to interrupt this run, but a sweep must stop
            raise SystemExit(128 + self.received_signal)

    def resume(self, is_label_kept: Sequence[bool] = ()) -> bool:
        """Load checkpoint.pt, and return whether there is one.

        One of an earlier release may lack OPTIONAL_KEYS, and may have rows for labels that are no longer kept.
        """
        file = self.directory / "checkpoint.pt"
        if not (content := run_on_rank_zero(lambda: file.read_bytes() if file.exists() else None)):
            return False

        def select_kept_labels(value: Tensor, expected: Tensor) -> Tensor:
            for axis in range(value.ndim):
                if len(is_label_kept) == value.shape[axis] != expected.shape[axis]:
                    value = value.index_select(axis, torch.tensor(is_label_kept).nonzero()[:, 0])
            return value

        with translate_errors(file):
            saved = models.read_checkpoint(io.BytesIO(content))
            expected = self.get_trainable_state()
            for state in filter(None, [saved["state_dict"], saved.get("best", {}).get("weights")]):
                if missing := [key for key in expected if key not in state and not key.startswith(OPTIONAL_KEYS)]:
                    raise ValueError(f"it lacks the weight {missing[0]}; it is damaged, or models.py has other layers")
                for key, value in expected.items():
                    state[key] = select_kept_labels(state.get(key, value.clone()), value)
            models.load_weights(self.model, self.model.state_dict() | saved["state_dict"])
            optimizer = self.components["optimizer"]
            moments = optimizer.state_dict()["state"]
            for i, state in saved["optimizer"]["state"].items():
                parameter = optimizer.param_groups[0]["params"][i]
                moments[i] = {key: select_kept_labels(value, parameter) for key, value in state.items()}
            saved["optimizer"] = optimizer.state_dict() | {"state": moments}
            for key, component in self.components.items():
                if saved.get(key):  # a loss scaler has no state unless the run was in fp16
                    component.load_state_dict(saved[key])
        self.epoch, self.step = saved["epoch"], saved["step"]
        self.log = saved["log"]
        self.totals = saved["totals"]
        write_log(self.directory, self.log)
        print(f"Resuming {self.directory} after {self.epoch} epochs and {self.step} steps")
        return True

    def _record_signal(self, number: int, _: object) -> None:
        if number == self.received_signal == signal.SIGINT and distributed.get_world_size() == 1:  # a second Ctrl-C
            raise KeyboardInterrupt
        self.received_signal = number

    def get_trainable_state(self) -> dict[str, Tensor]:
        """Return the model's state dict, without the encoder if all of it is frozen."""
        if any(parameter.requires_grad for parameter in self.encoder.parameters()):
            return self.model.state_dict()
        children = {name: child for name, child in self.model.named_children() if child is not self.encoder}
        return nn.ModuleDict(children).state_dict()

    def begin_epoch(self, step_count: int) -> None:
        if not self.previous_handlers and threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                    self.previous_handlers[number] = signal.signal(number, self._record_signal)
        self.step_count = step_count
        self.last_sync_time = time.monotonic()
        disable = True if distributed.get_rank() > 0 else None  # None disables it unless there is a terminal
        self.progress_bar = tqdm(None, f"epoch {self.epoch + 1}", step_count, False, initial=self.step, disable=disable)

    def record_step(self, batch_size: int, loss: Tensor, accuracy: Tensor | float = 0.0) -> None:
        """Count a step of `batch_size` images over all ranks, with this rank's loss."""
        local_batch_size = batch_size / distributed.get_world_size()
        self.reduce_buffer[0] += loss.detach() * local_batch_size
        self.reduce_buffer[1] += accuracy * local_batch_size
        self.reduce_buffer[2] += local_batch_size
        self.step += 1
        self.progress_bar.update()
        if not self.reduce_buffer.is_cuda or self.step % 20 == 0 or self.step == self.step_count:  # it stalls a GPU
            self._synchronize_metrics()

    def _synchronize_metrics(self) -> None:
        """All-reduce the recorded steps into `totals`, agree on whether to save or stop, and exit on divergence."""
        if distributed.get_world_size() > 1 and os.getppid() != self.launcher_pid:  # torchrun was killed
            self.received_signal = signal.SIGTERM
        is_due = time.monotonic() - self.last_save_time >= self.checkpoint_seconds
        values = torch.cat([self.reduce_buffer, self.reduce_buffer.new_tensor([bool(self.received_signal), is_due])])
        if distributed.get_world_size() > 1:
            dist.all_reduce(values)
        *sums, signalled_ranks, due_ranks = values.tolist()
        self.reduce_buffer.zero_()
        now = time.monotonic()
        self.totals = [total + new for total, new in zip(self.totals, [*sums, now - self.last_sync_time], strict=True)]
        self.last_sync_time = now
        self.is_checkpoint_due = bool(due_ranks or signalled_ranks)
        if signalled_ranks:
            self.stop_signal = self.received_signal or signal.SIGTERM
        distributed.exit_unless_finite(math.isfinite(self.totals[0]))
        self.progress_bar.set_postfix_str(f"loss {self.totals[0] / self.totals[2]:.4f}", refresh=False)

    @property
    def mean_accuracy(self) -> float:
        return self.totals[1] / self.totals[2]

    def end_epoch(self, **metrics: Any) -> None:
        self.progress_bar.close()
        loss, _, images, seconds = self.totals
        self.log.append(
            {"epoch": self.epoch + 1, "loss": loss / images, "images_per_second": images / seconds, **metrics}
        )
        self.epoch += 1
        self.step = 0
        self.totals = [0.0] * 4
        print_log_line(self.log[-1])

    def save_checkpoint(self) -> None:
        """Write checkpoint.pt. Then exit with status 128 + signal, if any rank has received a stop signal."""
        state = self.get_trainable_state()
        is_finite = torch.stack([value.sum().float() for value in state.values()]).isfinite().all().item()
        distributed.exit_unless_finite(all(distributed.gather_objects(is_finite)))
        content = models.build_header(self.encoder, self.encoder.input_size)
        content |= {"state_dict": state, "index_checksum": self.index_checksum}
        content |= {key: component.state_dict() for key, component in self.components.items()}
        content |= {"epoch": self.epoch, "step": self.step, "log": self.log, "totals": self.totals}
        run_on_rank_zero(lambda: models.write_checkpoint(content, self.directory / "checkpoint.pt"))
        if self.step == 0:
            write_log(self.directory, self.log)
        self.last_save_time = time.monotonic()
        self.is_checkpoint_due = False
        if self.stop_signal:
            with suppress(OSError):
                print(f"Stopped with a checkpoint in {self.directory}; the same command resumes")
            raise SystemExit(128 + self.stop_signal)


def print_log_line(line: dict[str, Any]) -> None:
    numbers = [f"{key} {value:.4g}" for key, value in line.items() if isinstance(value, int | float)]
    with suppress(OSError):  # a closed terminal must not prevent the checkpoint that follows
        print("  ".join(numbers))


def write_log(directory: Path, log: list[dict[str, Any]]) -> None:
    run_on_rank_zero(lambda: write_text(directory / "log.jsonl", "".join(json.dumps(line) + "\n" for line in log)))
