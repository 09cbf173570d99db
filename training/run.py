"""Track the progress of one training run: its step counters, its log, and the checkpoints from which it resumes."""

import io
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from models import Encoder, build_header
from training import checkpoint, run_directory, runtime
from training.runtime import print_on_rank_zero, run_on_rank_zero


class TrainingRun:
    """A run resumes from the checkpoint in `directory`, if there is one. Only rank 0 accesses that directory.

    `components` have a state dict each, by their keys in checkpoint.pt. A frozen `encoder` is not saved.
    """

    def __init__(
        self, directory: Path, model: nn.Module, encoder: Encoder, components: dict[str, Any], checkpoint_minutes: float
    ) -> None:
        self.directory, self.model, self.encoder, self.components = directory, model, encoder, components
        self.epoch, self.step, self.step_count = 0, 0, 0
        self.log: list[dict[str, Any]] = []
        self.initialization: dict[str, Any] = {}  # what happened before the first step, for summary.json
        self.totals = [0.0] * 4  # this epoch's sums of loss, accuracy, images and seconds, over all ranks
        # This rank's sums of loss, accuracy and images since the last all-reduce.
        self.reduce_buffer = torch.zeros(3, dtype=torch.float64, device=encoder.device)
        self.progress_bar = tqdm(disable=True)
        self.received_signal = 0  # by this process
        self.stop_signal = 0  # agreed by all ranks
        self.is_checkpoint_due = False  # agreed by all ranks
        self.launcher_pid = os.getppid()
        self._load_checkpoint()
        self.checkpoint_seconds = 60 * checkpoint_minutes
        self.last_save_time = self.last_sync_time = time.monotonic()

    def _load_checkpoint(self) -> None:
        file = self.directory / "checkpoint.pt"
        if not (content := run_on_rank_zero(lambda: file.read_bytes() if file.exists() else None)):
            return
        saved = checkpoint.load_checkpoint(io.BytesIO(content), file)
        with checkpoint.translate_errors(file):
            checkpoint.check_trained_weights(saved, self.get_trainable_state())
            self.model.load_state_dict(self.model.state_dict() | saved["state_dict"])
            for key, component in self.components.items():
                if saved.get(key):  # a loss scaler has no state unless the run was in fp16
                    component.load_state_dict(saved[key])
        self.epoch, self.step, self.log, self.totals = saved["epoch"], saved["step"], saved["log"], saved["totals"]
        self.initialization = saved.get("initialization", {})
        run_directory.write_log(self.directory, self.log)
        print_on_rank_zero(f"Resuming {self.directory} after {self.epoch} epochs and {self.step} steps")

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Within this context, a signal stops the run at the next checkpoint."""
        with ExitStack() as cleanup:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                    cleanup.callback(signal.signal, number, signal.signal(number, self._record_signal))
            yield
        if self.received_signal:  # it came too late to interrupt this run, but a sweep must still stop
            raise SystemExit(128 + self.received_signal)

    def _record_signal(self, number: int, _: object) -> None:
        if number == self.received_signal == signal.SIGINT and runtime.get_world_size() == 1:  # a second Ctrl-C
            raise KeyboardInterrupt
        self.received_signal = number

    def get_trainable_state(self) -> dict[str, Tensor]:
        """Return the model's state dict, without the encoder if all of it is frozen."""
        if any(parameter.requires_grad for parameter in self.encoder.parameters()):
            return self.model.state_dict()
        children = {name: child for name, child in self.model.named_children() if child is not self.encoder}
        return nn.ModuleDict(children).state_dict()

    def begin_epoch(self, step_count: int) -> None:
        self.step_count, self.last_sync_time = step_count, time.monotonic()
        disable = True if runtime.get_rank() > 0 else None  # None disables it unless there is a terminal
        self.progress_bar = tqdm(None, f"epoch {self.epoch + 1}", step_count, False, initial=self.step, disable=disable)

    def record_step(self, batch_size: int, loss: Tensor, accuracy: Tensor | float = 0.0) -> None:
        """Count a step of `batch_size` images over all ranks, with this rank's loss."""
        local_batch_size = batch_size / runtime.get_world_size()
        self.reduce_buffer[0] += loss.detach() * local_batch_size
        self.reduce_buffer[1] += accuracy * local_batch_size
        self.reduce_buffer[2] += local_batch_size
        self.step += 1
        self.progress_bar.update()
        if not self.reduce_buffer.is_cuda or self.step % 20 == 0 or self.step == self.step_count:  # it stalls a GPU
            self._synchronize_metrics()

    def _synchronize_metrics(self) -> None:
        """All-reduce the recorded steps into `totals`, agree on whether to save or stop, and exit on divergence."""
        if runtime.get_world_size() > 1 and os.getppid() != self.launcher_pid:  # torchrun was killed
            self.received_signal = signal.SIGTERM
        is_due = time.monotonic() - self.last_save_time >= self.checkpoint_seconds
        values = torch.cat([self.reduce_buffer, self.reduce_buffer.new_tensor([bool(self.received_signal), is_due])])
        if runtime.get_world_size() > 1:
            dist.all_reduce(values)
        *sums, signalled_ranks, due_ranks = values.tolist()
        self.reduce_buffer.zero_()
        now = time.monotonic()
        self.totals = [total + new for total, new in zip(self.totals, [*sums, now - self.last_sync_time], strict=True)]
        self.last_sync_time, self.is_checkpoint_due = now, bool(due_ranks or signalled_ranks)
        if signalled_ranks:
            self.stop_signal = self.received_signal or signal.SIGTERM
        runtime.exit_unless_finite(math.isfinite(self.totals[0]))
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
        self.epoch, self.step, self.totals = self.epoch + 1, 0, [0.0] * 4
        run_directory.print_log_line(self.log[-1])

    def save_checkpoint(self) -> None:
        """Write checkpoint.pt. Then exit with status 128 + signal, if any rank has received a stop signal."""
        state = self.get_trainable_state()
        is_finite = torch.stack([value.sum().float() for value in state.values()]).isfinite().all().item()
        runtime.exit_unless_finite(all(runtime.gather_objects(is_finite)))
        content = build_header(self.encoder, self.encoder.input_size) | {"state_dict": state}
        content |= {key: component.state_dict() for key, component in self.components.items()}
        content |= {"epoch": self.epoch, "step": self.step, "log": self.log, "totals": self.totals}
        content["initialization"] = self.initialization
        run_on_rank_zero(lambda: checkpoint.write_checkpoint(content, self.directory / "checkpoint.pt"))
        if self.step == 0:
            run_directory.write_log(self.directory, self.log)
        self.last_save_time, self.is_checkpoint_due = time.monotonic(), False
        if self.stop_signal:
            with suppress(OSError):
                print_on_rank_zero(f"Stopped with a checkpoint in {self.directory}; the same command resumes")
            raise SystemExit(128 + self.stop_signal)
