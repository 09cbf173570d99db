"""Run a command as a user would, and measure it."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Measurement(NamedTuple):
    seconds: float
    gigabytes: float  # peak resident memory of the largest process
    output: str
    line_times: list[float]  # the seconds after which each line of the output arrived


def measure_command(*argv: object) -> Measurement:
    """Measure `python ARGV` from start to exit."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, argv)], cwd=ROOT, stdout=subprocess.PIPE, text=True) as job:
        lines = [(line, time.perf_counter() - start) for line in job.stdout or ()]
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit(f"failed: python {' '.join(map(str, argv))}")
    output, line_times = "".join(line for line, _ in lines), [arrival for _, arrival in lines]
    return Measurement(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output, line_times)


def measure_epochs(commands: Sequence[Sequence[object]], start_together: bool) -> list[Measurement]:
    """Return the mean time of each training command's epochs after its first, with whatever is saved after each.

    With `start_together`, the commands compile side by side. Each is then suspended, and they are timed in turn.
    """

    def start_job(argv: Sequence[object]) -> subprocess.Popen:
        job = subprocess.Popen([sys.executable, *map(str, argv)], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        next((line for line in job.stdout or () if line.startswith("epoch 1 ")), None)
        os.kill(job.pid, signal.SIGSTOP)
        return job

    def finish_job(job: subprocess.Popen) -> Measurement:
        os.kill(job.pid, signal.SIGCONT)
        times = [time.perf_counter()]
        times += [time.perf_counter() for line in job.stdout or () if re.match(r"epoch \d+ ", line)]
        _, status, usage = os.wait4(job.pid, 0)
        seconds = (times[-1] - times[0]) / (len(times) - 1) if not status else float("nan")
        return Measurement(seconds, usage.ru_maxrss * 1024 / 1e9, "", times)

    jobs = (
        list(ThreadPoolExecutor(len(commands)).map(start_job, commands)) if start_together else map(start_job, commands)
    )
    return [finish_job(job) for job in jobs]


def measure_prepare(directory: Path) -> Measurement:
    """Run prepare.py on the scans.csv and events.csv in `directory`, which gives its manifest.csv."""
    tables = ["--scans", directory / "scans.csv", "--events", directory / "events.csv"]
    return measure_command("prepare.py", *tables, "--out", directory / "manifest.csv")
