"""Parse evaluate.py's file arguments, and read the records of the runs and sweeps that they name."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cohort.splits import FOLDS
from utils.cli import InputError
from utils.files import read_json


class FileArgument(NamedTuple):
    name: str
    path: Path
    columns: list[str]  # each is a score column, or STANDARD_NAME=COLUMN


@dataclass
class RunResults:
    """This holds one trained model's predictions and training records. A nested sweep has one for each outer fold."""

    predictions_path: Path
    directory: Path | None = None  # None for a predictions file without --origin
    validation_directories: list[Path] = field(default_factory=list)  # with a val.csv: the run, or its sweep's folds
    config: dict[str, Any] = field(default_factory=dict)  # what was requested
    summary: dict[str, Any] = field(default_factory=dict)  # what ran
    sweep_config: dict[str, Any] = field(default_factory=dict)  # empty unless a sweep selected the run
    sweep_summary: dict[str, Any] = field(default_factory=dict)
    outer_fold: int = 0
    has_external_predictions: bool = True  # False if predictions_path is the run's test.csv
    verified_model_count: int = 0  # how many of the run's model.pt files the external predictions name in model_id


RunsByModel = Mapping[str, Sequence[RunResults]]


def parse_file_argument(argument: str) -> FileArgument:
    """Split [NAME=]PATH[:COLUMN,...] so that PATH exists, since any part may contain '=' or ':'."""
    starts = [0, *(index + 1 for index, char in enumerate(argument) if char == "=")]
    ends = [len(argument), *(index for index, char in enumerate(argument) if char == ":")]
    candidates = [(start, end) for end, start in itertools.product(ends, starts) if start < end]
    existing = (bounds for bounds in candidates if os.path.exists(argument[slice(*bounds)]))
    if not (bounds := next(existing, None)):
        raise InputError(f"{argument}: No such file or directory")
    start, end = bounds
    columns = [column.strip() for column in argument[end + 1 :].split(",") if column.strip()]
    return FileArgument(argument[:start].removesuffix("="), Path(argument[start:end]), columns)


def find_runs(argument: FileArgument) -> list[RunResults]:
    """Return the runs of a directory or of its test.csv; none for any other file."""
    path = argument.path.resolve()
    if path.is_dir() and argument.columns:
        raise InputError(f"{argument.path} is a directory, so it has no column {argument.columns[0]}; name a file")
    if not path.is_dir():
        is_in_run = (path.parent / "config.json").exists() or (path.parent / "val.csv").exists()
        return read_runs(path.parent) if path.name == "test.csv" and is_in_run and not argument.columns else []
    runs = read_runs(path)
    for run in runs:
        if not run.predictions_path.exists():
            raise InputError(f"{run.predictions_path} is missing: {argument.path} is not a finished run or sweep")
    return runs


def read_runs(directory: Path) -> list[RunResults]:
    """Read a run, a sweep, a sweep's `best`, or the outer folds that a nested sweep did not skip."""
    root = directory.parent if directory.name == "best" else directory
    config = read_json(root / "config.json")
    if "grid" not in config:
        return [_read_run(directory, {}, {})]
    summary = read_json(root / "summary.json")
    if not config.get("nested"):
        return [_read_run(root / "best", config, summary)]
    all_folds = range(len(config.get("outer_values") or range(FOLDS)))
    folds = [k for k in all_folds if str(k) not in summary.get("skipped_folds", {})] or all_folds
    return [_read_run(root / f"outer-{k}/best", config, summary, k) for k in folds]


def _read_run(
    directory: Path, sweep_config: dict[str, Any], sweep_summary: dict[str, Any], outer_fold: int = 0
) -> RunResults:
    files = directory.parent.glob("folds/*/val.csv") if sweep_config else directory.glob("val.csv")
    config, summary = read_json(directory / "config.json"), read_json(directory / "summary.json")
    records = config, summary, sweep_config, sweep_summary, outer_fold
    validation_directories = sorted(file.parent for file in files)
    return RunResults(directory / "test.csv", directory, validation_directories, *records, False)
