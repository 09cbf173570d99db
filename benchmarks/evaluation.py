"""Measure the time and memory of evaluate.py, on generated predictions of two models for 20 labels.

python -m benchmarks.evaluation
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.intervals import simulate_test_set
from benchmarks.timing import measure_command
from cohort.labels import ADVERSE, WINDOWS
from utils.tables import write_table

LABELS = [f"{event}_{window}" for event in (*ADVERSE, "any") for window in WINDOWS]


def write_prediction_files(directory: Path, scans: int, patients: int) -> list[str]:
    rng, files = np.random.default_rng(0), [directory / "a.csv", directory / "b.csv"]
    draws = [simulate_test_set(rng, scans, patients) for _ in LABELS]
    for model, file in enumerate(files):
        columns = {"scan_id": np.arange(scans), "patient_id": draws[0][0]}
        for label, (_, y, *scores) in zip(LABELS, draws, strict=True):
            columns |= {label: y, f"{label}_score": 1 / (1 + np.exp(2 - scores[model]))}
        write_table(file, columns)
    return [*map(str, files), "--out", str(directory / "report")]


def main() -> None:
    for scan_count, patient_count in ((2205, 438), (100_000, 20_000)):
        with tempfile.TemporaryDirectory() as directory:
            result = measure_command("evaluate.py", *write_prediction_files(Path(directory), scan_count, patient_count))
        print(f"{scan_count:,} scans: {result.seconds:.1f} s, {result.gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
