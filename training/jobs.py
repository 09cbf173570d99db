"""Run the jobs of a sweep, in this process or in one process for each device."""

import contextlib
import io
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TextIO

from tqdm import tqdm

from training.pretrained import Pretrained
from utils.cli import DivergenceExit


class Job(NamedTuple):
    directory: Path
    argv: list[str]  # of the training script, without --out
    preloaded: Pretrained | None  # weights that the job leaves unchanged, so that all jobs can share them

    def run_script(self, script: ModuleType) -> None:
        script.main([*self.argv, "--out", str(self.directory)], self.preloaded)


class UniqueLineWriter(io.StringIO):
    """This stream passes each line on to `stream` only the first time that it is written."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream, self.written_lines, self.partial_line = stream, set[str](), ""

    def write(self, text: str) -> int:
        *lines, self.partial_line = (self.partial_line + text).split("\n")
        for line in lines:
            if line not in self.written_lines:
                self.written_lines.add(line)
                print(line, file=self.stream, flush=True)
        return len(text)


def run_jobs(script: ModuleType, jobs: Sequence[Job], devices: Sequence[str]) -> None:
    """A job that diverges leaves a file named `diverged` beside its directory, and its other folds are skipped."""
    pending = (job for job in jobs if not (job.directory.parent / "diverged").exists())
    finished = _run_in_parallel(script, pending, devices) if devices else _run_in_process(script, pending)
    for directory, status in tqdm(finished, "folds", len(jobs), leave=False, disable=None):
        if status == DivergenceExit.STATUS:
            (directory.parent / "diverged").touch()
        elif status:
            raise SystemExit(status)


def _run_in_process(script: ModuleType, jobs: Iterator[Job]) -> Iterator[tuple[Path, int]]:
    """Importing torch takes longer than training a linear classifier."""
    for job in jobs:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                job.run_script(script)
            yield job.directory, 0
        except DivergenceExit:
            yield job.directory, DivergenceExit.STATUS


def _run_in_parallel(script: ModuleType, jobs: Iterator[Job], devices: Sequence[str]) -> Iterator[tuple[Path, int]]:
    running: dict[int, tuple[Path, subprocess.Popen]] = {}
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        while True:
            for slot, device in enumerate(devices):
                if slot not in running and (job := next(jobs, None)):
                    directory, argv, _ = job
                    command = [sys.executable, str(script.__file__), *argv, "--out", str(directory), "--device", device]
                    running[slot] = directory, subprocess.Popen(command, stdout=subprocess.DEVNULL)
            if not running:
                return
            time.sleep(0.1)
            for slot, (directory, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    yield directory, process.returncode
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        for _, process in running.values():
            process.terminate()  # it saves a checkpoint first
            process.wait()
