"""Load the predictions of runs and sweeps, and join them by scan_id to each other and to the manifest."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cohort import follow_up
from cohort.labels import TASKS
from cohort.manifest import get_task_mask, read_scan_ids
from cohort.predictions import PredictionTable
from cohort.splits import FOLDS
from utils.cli import InputError
from utils.run_files import read_json
from utils.tables import Table, encode_ids, read_table, to_snake_case

WINDOWED_LABEL = re.compile(r"(?P<event>.+)_((?P<hours>\d+)h|ever)")

# Reasons to exclude a scan from a model's evaluation
OVERLAP = "overlap with training"
OUTSIDE_TASK = "outside the model's task"
UNCHECKED = "leakage not checked"
NO_GROUND_TRUTH = "no ground truth in the predictions"
NOT_SHARED = "not scored by every model and reader"


@dataclass
class RunResults:
    """One trained model's predictions and training records. A nested sweep has one for each outer fold."""

    predictions_path: Path
    directory: Path | None = None  # None for a predictions file without --origin
    validation_directories: list[Path] = field(default_factory=list)  # with a val.csv: the run, or its sweep's folds
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    sweep_config: dict[str, Any] = field(default_factory=dict)  # empty unless a sweep selected the run
    has_external_predictions: bool = False  # True unless predictions_path is the run's test.csv
    verified_model_count: int = 0  # how many of the run's model.pt files the external predictions name in model_id


RunsByModel = Mapping[str, Sequence[RunResults]]


def find_runs(arguments: Sequence[str]) -> dict[str, list[RunResults]]:
    """Resolve each [NAME=]PATH to its runs. The default NAME is that of the file or directory."""
    models = {}
    for argument in arguments:
        name, path = split_name(argument)
        directory = path.resolve() if path.is_dir() else path.resolve().parent
        name = name or (directory.name if path.is_dir() or path.stem in ("test", "val") else path.stem)
        if name in models:
            raise InputError(f"two files are named '{name}'; name them with NAME=FILE")
        is_run_directory = (directory / "config.json").exists() or (directory / "val.csv").exists()
        if path.is_dir() or (path.resolve().name == "test.csv" and is_run_directory):
            models[name] = read_runs(directory)
        else:
            models[name] = [RunResults(path, has_external_predictions=True)]
        for run in models[name]:
            if path.is_dir() and not run.predictions_path.exists():
                raise InputError(f"{run.predictions_path} is missing: {path} is not a finished run or sweep")
    return models


def split_name(argument: str) -> tuple[str, Path]:
    """Split [NAME=]PATH at the first '=' that an existing path follows, since either part may contain '='."""
    candidates = [("", Path(argument))]
    candidates += [(argument[:i], Path(argument[i + 1 :])) for i, char in enumerate(argument) if char == "="]
    return next(((name, path) for name, path in candidates if path.exists()), candidates[-1])


def read_runs(directory: Path) -> list[RunResults]:
    """`directory` is a run, a sweep, a sweep's `best`, or a nested sweep."""
    root = directory.parent if directory.name == "best" else directory
    config = read_json(root / "config.json")
    if "grid" not in config:
        return [_read_run(directory, sweep_config={})]
    fold_count = len(config.get("outer_values") or range(FOLDS))
    sweeps = [root / f"outer-{k}" for k in range(fold_count)] if config.get("nested") else [root]
    return [_read_run(sweep / "best", config) for sweep in sweeps]


def _read_run(directory: Path, sweep_config: dict[str, Any]) -> RunResults:
    files = directory.parent.glob("folds/*/val.csv") if sweep_config else directory.glob("val.csv")
    config, summary = read_json(directory / "config.json"), read_json(directory / "summary.json")
    validation_directories = sorted(file.parent for file in files)
    return RunResults(directory / "test.csv", directory, validation_directories, config, summary, sweep_config)


def read_manifest(path: Path) -> Table:
    try:
        return read_table(path, ["path"])
    except InputError:  # a table of subgroups needs no paths
        return read_table(path, ["scan_id"])


def get_membership_mask(values: Iterable[str], members: Container[str]) -> np.ndarray:
    """np.isin for text. NumPy would pad every string to the longest one."""
    return np.array([value in members for value in values], bool)


def find_first_scans(patients: np.ndarray, hours: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the index of each patient's earliest scan within `mask`. Without times, it is the first listed."""
    rows = np.flatnonzero(mask)[hours[mask].argsort(kind="stable")]
    return rows[np.unique(patients[rows], return_index=True)[1]]


def has_exact_times(manifest: Table, label: str) -> bool:
    parsed = follow_up.parse_label(label)
    return parsed is not None and label in manifest and parsed[0] + follow_up.HOURS_SUFFIX in manifest


def find_windows(label: str, columns: Iterable[str]) -> list[str]:
    """The labels of the same event among `columns`, from the shortest window up to and including `label`."""
    target = WINDOWED_LABEL.fullmatch(label)
    if not target:
        return [label]
    matches = filter(None, (WINDOWED_LABEL.fullmatch(to_snake_case(column)) for column in columns))
    hours = {match[0]: float(match["hours"] or math.inf) for match in matches if match["event"] == target["event"]}
    shorter = [name for name in hours if hours[name] < float(target["hours"] or math.inf)]
    return [*sorted(shorter, key=lambda name: hours[name]), label]


class Study:
    """Arrays with one element for each scan in any file, sorted by scan_id. NaN means unknown or not scored."""

    def __init__(self, files: Mapping[str, Sequence[PredictionTable]], manifest: Table | None = None) -> None:
        """`files` has each model's predictions: one file, or one for each outer fold."""
        for earlier, later in itertools.combinations(files.values(), 2):
            later[0].table.check_id_spelling("scan_id", earlier[0].scans, earlier[0].table.path)
        all_files = list(itertools.chain(*files.values()))
        self.scan_ids = np.array(sorted({scan for file in all_files for scan in file.scans}), object)
        self._scan_indices = {scan: index for index, scan in enumerate(self.scan_ids)}
        self.manifest = manifest
        self.origin_manifest: Table | None = None  # of the site where external predictions' models were trained
        self.origin_patients: set[str] = set()  # the ids that denote the same patient in both manifests
        self.tables = [file.table for file in all_files]

        # Ground truth covers the reported labels and their shorter windows, which tell when a scan was censored.
        scored_labels = {to_snake_case(label): label for file in all_files for label in file.labels}.values()
        self.labels = [label for label in scored_labels if any(label in table for table in self.tables)]
        columns = {column for table in [*self.tables, manifest] if table is not None for column in table.columns}
        self.windows = {label: find_windows(label, columns) for label in self.labels}
        self.y_true = {window: self.make_nan_array() for windows in self.windows.values() for window in windows}

        self.scores: dict[str, dict[str, np.ndarray]] = {name: {} for name in files}  # by model, then label
        self.thresholds: dict[str, dict[str, np.ndarray]] = {}  # likewise
        self.exclusions: dict[str, dict[str, np.ndarray]] = defaultdict(dict)  # masks by model, then reason
        self.unchecked_models: set[str] = set()  # those for which predict.py could not check leakage
        self.run_indices = {name: np.full(len(self.scan_ids), -1) for name in files}  # the run that scored it, or -1
        self._has_label_cells = np.zeros(len(self.scan_ids), bool)
        for name, model_files in files.items():
            for run_index, file in enumerate(model_files):
                self._add_file(name, run_index, file)

        self.manifest_rows = np.full(len(self.scan_ids), -1)
        if manifest is not None:
            self._join_manifest(manifest)
        self.patient_ids = self.read_column("patient_id")
        self.has_patient_ids = bool((self.patient_ids != "").any())
        unique_negatives = -1 - np.arange(len(self.scan_ids))  # a scan without a patient_id is a separate group
        self.patient_indices = np.where(self.patient_ids == "", unique_negatives, encode_ids(self.patient_ids.tolist()))
        self._exclude_withheld_scans()
        self.observed_hours = {label: self._read_observed_hours(label) for label in self.labels}

    def _read_observed_hours(self, label: str) -> tuple[np.ndarray, bool]:
        """Return the hours until `label` became known or was censored, and whether they are midpoints of windows."""
        hours = follow_up.infer_observed_hours({window: self.y_true[window] for window in self.windows[label]}, label)
        if self.manifest is None or not has_exact_times(self.manifest, label):
            return hours, True
        exact_hours = follow_up.read_observed_hours(self.manifest, label)[self.manifest_rows]
        return np.where(self.manifest_rows >= 0, exact_hours, hours), False

    def _add_file(self, model: str, run_index: int, file: PredictionTable) -> None:
        rows = np.array([self._scan_indices[scan] for scan in file.scans], int)
        repeated = self.run_indices[model][rows] >= 0
        if repeated.any():
            raise file.table.make_error(int(repeated.argmax()), "scan_id", "is scored by an earlier outer fold too")
        self.run_indices[model][rows] = run_index
        has_ground_truth = False
        for label, y_true in self.y_true.items():
            if (y := file.read_ground_truth(label)) is not None:
                differs = np.abs(y - y_true[rows]) == 1
                if differs.any():
                    message = "differs from the ground truth in an earlier file"
                    raise file.table.make_error(int(differs.argmax()), label, message)
                y_true[rows] = np.fmax(y, y_true[rows])  # fmax ignores NaN
                self._has_label_cells[rows] = True
                has_ground_truth |= not np.isnan(y).all()
        for label in self.labels:
            if (scores := file.read_scores(label)) is not None:
                self.scores[model].setdefault(label, self.make_nan_array())[rows] = scores
        if "leakage" in file.table:
            self._apply_leakage_column(model, file, has_ground_truth)

    def _apply_leakage_column(self, model: str, file: PredictionTable, has_ground_truth: bool) -> None:
        """Exclude the scans whose ground truth predict.py withheld, since another file could supply it."""
        reasons = {"overlap": OVERLAP, "outside_task": OUTSIDE_TASK, "unchecked": UNCHECKED}
        cells = np.array([cell.lower() for cell in file.table["leakage"]], object)
        invalid = ~get_membership_mask(cells, {"", "na", *reasons})
        if invalid.any():
            message = f"must be blank or one of {', '.join(reasons)}"
            raise file.table.make_error(int(invalid.argmax()), "leakage", message)
        if "unchecked" in cells:
            self.unchecked_models.add(model)
        if has_ground_truth:  # for unchecked scans, predict.py writes it only under --split test
            del reasons["unchecked"]
        for value, reason in reasons.items():
            scans = set(itertools.compress(file.scans, cells == value))
            self.exclude_scans(model, get_membership_mask(self.scan_ids, scans), reason)

    def _join_manifest(self, manifest: Table) -> None:
        row_by_id = {scan: row for row, scan in enumerate(read_scan_ids(manifest))}
        for table in self.tables:
            table.check_id_spelling("scan_id", row_by_id, manifest.path)
        self.manifest_rows = np.array([row_by_id.get(scan, -1) for scan in self.scan_ids], int)
        if (self.manifest_rows < 0).all():
            raise InputError(f"--data {manifest.path}: it has none of the scored scans; pass their manifest")
        for label, y_true in self.y_true.items():
            if label in manifest:
                y = self._read_manifest_label(label)
                differs = (self.manifest_rows >= 0) & ~np.isnan(y_true) & (y != y_true)
                if differs.any():
                    message = "differs from the predictions' ground truth; pass the manifest that they were made from"
                    raise manifest.make_error(self.manifest_rows[differs][0], label, message)
                if not any(label in table for table in self.tables):
                    y_true[:] = y
        self.tables.append(manifest)

    def _read_manifest_label(self, label: str) -> np.ndarray:
        if self.manifest is None or label not in self.manifest:
            return self.make_nan_array()
        y = self.manifest.read_flags(label, uncertain=np.nan)
        return np.where(self.manifest_rows >= 0, y[self.manifest_rows], np.nan)

    def _exclude_withheld_scans(self) -> None:
        """A blank label counts as censored, unless no file has label cells for the scan or the manifest knows it."""
        unlabelled = ~self.get_labelled_mask()
        known_in_manifest = np.any([~np.isnan(self._read_manifest_label(label)) for label in self.labels], 0)
        for model in self.scores:
            withheld = self.get_scored_mask(model) & unlabelled & known_in_manifest
            has_withheld_scan = np.isin(self.patient_indices, self.patient_indices[withheld])
            self.exclude_scans(model, unlabelled & (has_withheld_scan | ~self._has_label_cells), NO_GROUND_TRUTH)

    def exclude_scans(self, model: str, mask: np.ndarray, reason: str) -> None:
        """Remove the model's scores for the scans in `mask`, and record the reason."""
        mask = mask & self.get_scored_mask(model)
        if mask.any():
            self.exclusions[model][reason] = mask | self.exclusions[model].get(reason, False)
            for scores in self.scores[model].values():
                scores[mask] = np.nan

    def restrict_to_shared_scans(self) -> None:
        """For each label, keep the scans that every model of that label scored."""
        counts = ", ".join(f"{model} has {self.get_scored_mask(model).sum():,}" for model in self.scores)
        shared = {}
        for label in self.labels:
            shared[label] = self.get_label_mask(label, *(model for model in self.scores if label in self.scores[model]))
        for model, by_label in self.scores.items():
            labels = self.get_labels(model)
            self.exclude_scans(model, ~np.any([shared[label] for label in labels], 0), NOT_SHARED)
            for label in labels:
                by_label[label][~shared[label]] = np.nan
        if not any(self.get_evaluated_mask(model).any() for model in self.scores):
            raise InputError(f"the models and readers share no scan_id with ground truth; of the scans, {counts}")

    def make_nan_array(self) -> np.ndarray:
        return np.full(len(self.scan_ids), np.nan)

    def get_labels(self, *models: str) -> list[str]:
        """The reported labels that all of `models` score."""
        return [label for label in self.labels if all(label in self.scores[model] for model in models)]

    def get_labelled_mask(self) -> np.ndarray:
        """Scans with ground truth for at least one reported label."""
        return self._get_any_known([self.y_true[label] for label in self.labels])

    def get_scored_mask(self, model: str) -> np.ndarray:
        """Scans that `model` scored and that are not excluded, censored ones included."""
        return self._get_any_known(self.scores[model].values())

    def get_evaluated_mask(self, model: str) -> np.ndarray:
        """Scored scans that have ground truth for at least one of the model's labels."""
        return self.get_scored_mask(model) & self._get_any_known(self.y_true[label] for label in self.get_labels(model))

    def _get_any_known(self, columns: Iterable[np.ndarray]) -> np.ndarray:
        return np.logical_or.reduce(~np.isnan([self.make_nan_array(), *columns]))

    def get_label_mask(self, label: str, *models: str) -> np.ndarray:
        """Scans with a score for `label` from each of `models`, censored ones included."""
        return np.logical_and.reduce(~np.isnan([self.scores[model][label] for model in models]))

    def get_folds(self, mask: np.ndarray) -> np.ndarray:
        """A fold index for each scan in `mask`, from the outer folds of every nested sweep that scored all of them.

        It depends only on the scans, so the AUCs of any two models on the same scans use the same pairs.
        """
        folds = np.zeros(mask.sum(), int)
        for run_indices in self.run_indices.values():
            if run_indices.max() > 0 and (run_indices[mask] >= 0).all():
                folds = np.unique(folds * (run_indices.max() + 1) + run_indices[mask], return_inverse=True)[1]
        return folds.astype(np.int16)  # each label's sample keeps a copy

    def select_first_scans(self, mask: np.ndarray) -> np.ndarray:
        """Restrict `mask` to each patient's earliest scan; without times, to the one that is listed first."""
        rows, hours = self._listed_scans
        first = rows[find_first_scans(self.patient_indices[rows], hours[rows], mask[rows])]
        return np.isin(np.arange(len(mask)), first)

    @functools.cached_property
    def _listed_scans(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of all scans in the order of the manifest or the files, and each scan's `hours`."""
        listed = dict.fromkeys(scan for table in reversed(self.tables) for scan in read_scan_ids(table))
        rows = np.array([self._scan_indices[scan] for scan in listed if scan in self._scan_indices], int)
        hours = self.make_nan_array()
        for table in self.tables:
            if "hours" in table:
                hours_by_id = dict(zip(read_scan_ids(table), table.read_numbers("hours"), strict=True))
                hours = np.fmax(hours, [hours_by_id.get(scan, np.nan) for scan in self.scan_ids])
        return rows, hours

    @functools.cached_property
    def order_unknown(self) -> np.ndarray:
        """Scans that may have been taken after their event, because a yes/no outcome has no time."""
        return get_membership_mask(self.read_column("order_unknown"), {"1", "1.0"})

    def is_untimed(self, label: str) -> bool:
        """Whether `label` is a yes/no outcome: it has no window, and nothing places its events after the scans."""
        match = WINDOWED_LABEL.fullmatch(label)
        if match and match["hours"]:
            return False
        is_positive = self.y_true[label] == 1
        has_times = any(np.isfinite(self.y_true[window][is_positive]).any() for window in self.windows[label][:-1])
        return bool(self.order_unknown.any() or (is_positive.any() and not has_times))

    def read_column(self, name: str) -> np.ndarray:
        """Merge a text column from all tables that have it; "" where none has a value."""
        values: dict[str, str] = {}
        for table in self.tables:
            if name in table:
                for row, (scan, value) in enumerate(zip(read_scan_ids(table), table[name], strict=True)):
                    if value and values.setdefault(scan, value) != value:
                        raise table.make_error(row, name, f"is '{values[scan]}' for scan {scan} in an earlier file")
        return np.array([values.get(scan, "") for scan in self.scan_ids], object)

    def to_manifest_mask(self, mask: np.ndarray) -> np.ndarray:
        """Convert a mask of the study's scans to a mask of the manifest's rows."""
        assert self.manifest is not None
        return np.isin(np.arange(len(self.manifest)), self.manifest_rows[mask])

    def infer_task(self, model: str, run: RunResults) -> str:
        """The run's task. For a file without a run, the narrowest task that contains its evaluated scans, or ""."""
        if run.config.get("script") in ("finetune_single", "train_mip"):
            return run.config.get("task") or "mip"
        assert self.manifest is not None
        evaluated = self.to_manifest_mask(self.get_evaluated_mask(model))
        is_oxygen = all(label.startswith("oxygen_") for label in self.get_labels(model))
        candidates = [task for task in TASKS if task in self.manifest and (task == "orp") == is_oxygen]
        return next((task for task in candidates if get_task_mask(self.manifest, task)[evaluated].all()), "")

    def get_held_out_patients(self, run: RunResults, mask: np.ndarray) -> set[str]:
        """The patients of the scans in `mask`, by their ids at the training site. No fit or threshold may use them."""
        patients = set(self.patient_ids[mask])
        is_other_manifest = run.has_external_predictions and self.origin_manifest is not None
        return patients & self.origin_patients if is_other_manifest else patients
