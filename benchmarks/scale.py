"""Measure time and memory for large cohorts and long histories, on generated tables and tiny images.

python -m benchmarks.scale
"""

import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import Measurement, measure_command, measure_prepare
from utils.tables import write_table

# Runs a training script until it requests its first batch.
FIRST_STEP = """
import importlib, sys
from training.run import TrainingRun
TrainingRun.begin_epoch = lambda *_: sys.exit()
importlib.import_module(sys.argv[1]).main(sys.argv[2:])
"""


def prepare_cohort(directory: Path, patient: np.ndarray, minutes: np.ndarray, with_images: bool = True) -> Measurement:
    rng, paths = np.random.default_rng(0), [f"{i // 1000}/{i}.png" for i in range(len(patient))]
    for path in paths if with_images else ():
        (directory / path).parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(directory / path, compress_level=0)

    def format_times(values: np.ndarray) -> list[str]:
        return [f"{datetime(2020, 3, 14) + timedelta(minutes=m):%d/%m/%Y %H:%M}" for m in values.tolist()]

    event_patients = np.unique(patient)[::3]
    event_names = rng.choice(["icu", "intubation", "death", "oxygen"], len(event_patients))
    events = {"patient_id": event_patients, "event": event_names}
    write_table(directory / "scans.csv", {"path": paths, "patient_id": patient, "time": format_times(minutes)})
    write_table(directory / "events.csv", events | {"time": format_times(5 * event_patients + 22000)})
    return measure_prepare(directory)


def print_row(name: str, result: Measurement) -> None:
    print(f"| {name} | {result.seconds:.1f} s | {result.gigabytes:.2f} GB |", flush=True)


def benchmark_large_cohorts() -> None:
    rng = np.random.default_rng(0)
    for scan_count, with_images in ((600_000, False), (30_000, True)):
        with tempfile.TemporaryDirectory() as name:
            directory, patient = Path(name), rng.integers(scan_count // 6, size=scan_count)
            minutes = 5 * patient + rng.integers(21600, size=scan_count)
            print_row(f"prepare, {scan_count:,} scans", prepare_cohort(directory, patient, minutes, with_images))
            flags = ["--data", directory / "manifest.csv", "--image-size", 32, "--out", directory / "run"]
            if with_images:
                cold_start = measure_command("-c", FIRST_STEP, "finetune_single", *flags)
                print_row("filling the cache, with fingerprints", cold_start)
                for script in ("moco_pretrain", "finetune_single", "train_mip"):
                    print_row(f"{script} to its first step", measure_command("-c", FIRST_STEP, script, *flags))


def benchmark_long_histories() -> None:
    cohorts = {"ordinary patients": np.arange(330) // 6, "a patient with 300 scans": np.arange(330).clip(299) - 299}
    for title, patient in cohorts.items():
        with tempfile.TemporaryDirectory() as name:
            prepare_cohort(Path(name), patient, np.arange(330) * 60)
            manifest = Path(name, "manifest.csv")
            manifest.write_text(manifest.read_text().replace(",test,", ",train,").replace(",val,0,", ",train,1,"))
            flags = ["--data", manifest, "--image-size", 128, "--epochs", 1, "--out", Path(name, "run")]
            print_row(f"a MIP epoch at 128 px, {title}", measure_command("train_mip.py", *flags))


if __name__ == "__main__":
    benchmark_large_cohorts()
    benchmark_long_histories()
