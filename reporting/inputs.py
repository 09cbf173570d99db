"""Read what the arguments of evaluate.py name: predictions, readers' scores, and the records of runs and sweeps."""

import itertools
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from cohort.manifest import read_scan_ids
from cohort.predictions import SCORE_COLUMN, PredictionTable, parse_predictions, read_predictions, read_score_column
from cohort.splits import FOLDS
from utils.cli import InputError
from utils.files import read_json
from utils.tables import MISSING_TOKENS, Table, read_table


class FileArgument(NamedTuple):
    name: str
    path: Path
    columns: list[str]  # each is a score column, or STANDARD_NAME=COLUMN


class RunRecord(NamedTuple):
    """A record describes one trained model. A nested sweep has one for each outer fold."""

    directory: Path | None = None  # None for a predictions file without --origin
    validation_files: Sequence[Path] = ()  # the val.csv of the run, or of each fold of its sweep
    config: dict[str, Any] = {}  # what was requested
    summary: dict[str, Any] = {}  # what ran
    sweep_config: dict[str, Any] = {}  # empty unless a sweep selected the run
    sweep_summary: dict[str, Any] = {}
    outer_fold: int = 0
    is_external: bool = True  # False if the predictions are the run's own test.csv
    verified_model_count: int = 0  # how many of the run's model.pt files the external predictions name in model_id


class ScoreSource(NamedTuple):
    """A source is a model or a reader, with one predictions file for each outer fold. A reader has no runs."""

    name: str
    runs: list[RunRecord]
    files: list[PredictionTable]


def read_manifest(path: Path) -> Table:
    try:
        return read_table(path, ["path"])
    except InputError:  # a table of subgroups needs no paths
        return read_table(path, ["scan_id"])


def read_sources(
    models: Sequence[str], readers: Sequence[str], manifest: Table | None, default_labels: Sequence[str]
) -> list[ScoreSource]:
    """Read the arguments `models` and `readers`, in order."""
    arguments = [_parse_argument(text) for text in [*models, *readers]]
    standard = {i: _read_model(argument) for i, argument in enumerate(arguments[: len(models)]) if not argument.columns}

    # The other files take their labels and scan ids from the standard ones, or else from --labels and --data.
    files = [file for source in standard.values() for file in source.files]
    labels = [label for file in files for label in file.labels] or list(default_labels)
    scans = {scan for file in files for scan in file.scans} or set(read_scan_ids(manifest) if manifest else ())
    sources = []
    for index, argument in enumerate(arguments):
        if index in standard:
            sources.append(standard[index])
            continue
        table = _resolve_file_names(_read_score_table(argument), scans, manifest)
        for name, file in _split_scores(argument, table, labels).items():
            sources.append(ScoreSource(name, [RunRecord()] if index < len(models) else [], [file]))
            labels += file.labels if index < len(models) else []
    [(name, count)] = Counter(source.name for source in sources).most_common(1)
    if count > 1:
        raise InputError(f"two files or readers are named '{name}'; name them with NAME=FILE")
    return sources


def _parse_argument(argument: str) -> FileArgument:
    """Split [NAME=]PATH[:COLUMN,...] so that PATH exists, since any part may contain '=' or ':'."""
    starts = [0, *(index + 1 for index, char in enumerate(argument) if char == "=")]
    ends = [len(argument), *(index for index, char in enumerate(argument) if char == ":")]
    for end, start in itertools.product(ends, starts):
        if os.path.exists(argument[start:end]):
            columns = [column.strip() for column in argument[end + 1 :].split(",") if column.strip()]
            return FileArgument(argument[:start].removesuffix("="), Path(argument[start:end]), columns)
    raise InputError(f"{argument}: No such file or directory")


def _read_model(argument: FileArgument) -> ScoreSource:
    """Read the directory of a run or a sweep, its test.csv, or a predictions file without a run."""
    path = argument.path
    directory = path.resolve() if path.is_dir() else path.resolve().parent
    name = argument.name or (directory.name if path.is_dir() or path.stem in ("test", "val") else path.stem)
    is_in_run = (directory / "config.json").exists() or (directory / "val.csv").exists()
    if not (path.is_dir() or (path.resolve().name == "test.csv" and is_in_run)):
        return ScoreSource(name, [RunRecord()], [read_predictions(path)])
    runs = read_runs(directory)
    files = [run.directory / "test.csv" for run in runs if run.directory]
    if missing := [file for file in files if not file.exists()]:
        raise InputError(f"{missing[0]} is missing: {path} is not a finished run or sweep")
    return ScoreSource(name, runs, list(map(read_predictions, files)))


def read_runs(directory: Path) -> list[RunRecord]:
    """Read a run, a sweep, a sweep's `best`, or the outer folds that a nested sweep did not skip."""
    root = directory.parent if directory.name == "best" else directory
    config = read_json(root / "config.json")
    if "grid" not in config:
        return [_read_run(directory, directory.glob("val.csv"))]
    summary = read_json(root / "summary.json")
    sweeps = {0: root}
    if config.get("nested"):
        folds = range(len(config.get("outer_values") or range(FOLDS)))
        sweeps = {k: root / f"outer-{k}" for k in folds if str(k) not in summary.get("skipped_folds", {})}
    runs = {k: _read_run(path / "best", path.glob("folds/*/val.csv")) for k, path in sweeps.items()}
    return [run._replace(sweep_config=config, sweep_summary=summary, outer_fold=k) for k, run in runs.items()]


def _read_run(directory: Path, validation_files: Iterable[Path]) -> RunRecord:
    config, summary = read_json(directory / "config.json"), read_json(directory / "summary.json")
    return RunRecord(directory, sorted(validation_files), config, summary, is_external=False)


def _read_score_table(argument: FileArgument) -> Table:
    """Read the file with its columns renamed. If the user names score columns, it contributes no other results."""
    pairs = [column.partition("=") for column in argument.columns]
    renames = [(name.strip(), source.strip()) for name, _, source in pairs if source]
    names = [name.strip() for name, _, _ in pairs]
    table = read_table(argument.path, list(dict.fromkeys(["scan_id", *names])), renames)
    if len(renames) == len(names):
        return table
    kept_names = [name for name in ("scan_id", "patient_id", "reader", "leakage", "model_id") if name in table]
    return table.replace_columns({name: table[name] for name in [*kept_names, *names]})


def _resolve_file_names(table: Table, scans: set[str], manifest: Table | None) -> Table:
    """If no id of `table` is among `scans`, match its ids as file names: those of one scan's id or `path`."""
    if not scans.isdisjoint(table["scan_id"]):
        return table
    paths = {scan: scan for scan in scans}
    if manifest is not None and "path" in manifest:
        paths |= dict(zip(read_scan_ids(manifest), manifest["path"], strict=True))
    names = {scan: PureWindowsPath(path).name for scan, path in paths.items()}
    counts = Counter(names.values())
    scan_by_name = {name: scan for scan, name in names.items() if counts[name] == 1}
    ids = [scan_by_name.get(PureWindowsPath(cell).name, cell) for cell in table["scan_id"]]
    return table.replace_columns(table.drop_columns("scan_id") | {"scan_id": ids})


def _split_scores(argument: FileArgument, table: Table, labels: Sequence[str]) -> dict[str, PredictionTable]:
    """Return the predictions of each score column that the user named and each value of `reader`, by name.

    A named column, or one called `score`, applies to each of `labels` that has no column X_score.
    """
    named_columns = [column for column in argument.columns if "=" not in column]
    others = table.replace_columns(table.drop_columns(*named_columns))
    parts = {}
    for column in named_columns or [""]:
        shared_scores = {}
        if (source := column or "score") in table:
            read_score_column(table, source, required=False)  # so that an error names this column, not its copies
            shared_scores = {f"{label}_score": table[source] for label in labels if f"{label}_score" not in others}
        for reader, part in _split_by_reader(others.replace_columns(others.columns | shared_scores)).items():
            parts[" ".join(filter(None, [argument.name, reader, column])) or argument.path.stem] = part
    names = [argument.name] if argument.name and len(parts) == 1 else list(parts)
    return dict(zip(names, map(parse_predictions, parts.values()), strict=True))


def _split_by_reader(table: Table) -> dict[str, Table]:
    """Return each reader's rows that have a score. Names that differ only in case or spacing are one reader."""
    score_columns = [cells for column, cells in table.columns.items() if SCORE_COLUMN.fullmatch(column)]
    has_score = [any(cell.lower() not in MISSING_TOKENS for cell in row) for row in zip(*score_columns, strict=True)]
    if not any(has_score):
        raise InputError(
            f"{table.path}: no scores for the models' labels. It needs a column `score`, X_score for each label X, "
            "or columns named as FILE:COLUMN,COLUMN. If no file has a column X_score, name the labels with --labels"
        )
    table = table.filter_rows(has_score)
    if "reader" not in table:
        return {"": table}
    names = [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in table.read_ids("reader")]
    keys = ["".join(char for char in name.casefold() if char.isprintable() and char != " ") for name in names]
    return {names[keys.index(key)]: table.filter_rows([other == key for other in keys]) for key in dict.fromkeys(keys)}
