"""Read and validate a manifest: leakage-free splits, labels and clinical columns."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import metrics
from cohort import clinical, splits, timeline
from cohort.labels import ADVERSE, HOURS_SUFFIX, WINDOWS, has_exact_times, is_lateral, parse_label, read_observed_hours
from utils import times
from utils.cli import InputError
from utils.tables import MISSING_ID_TOKENS, Table, encode_ids, match_names, read_table, to_snake_case

NIH_FINDINGS = (
    "atelectasis cardiomegaly effusion infiltration mass nodule pneumonia pneumothorax consolidation edema "
    "emphysema fibrosis pleural_thickening hernia"
).split()
CHEXPERT_FINDINGS = (
    "no_finding enlarged_cardiomediastinum cardiomegaly lung_opacity lung_lesion edema consolidation pneumonia "
    "atelectasis pneumothorax pleural_effusion pleural_other fracture support_devices"
).split()
FINDINGS = list(dict.fromkeys(NIH_FINDINGS + CHEXPERT_FINDINGS))
ID_COLUMNS = ("scan_id", "patient_id", "stay_id", "path")
EXCLUSIONS_COLUMN = "excluded_source_rows"  # one cell holds a JSON object of counts by reason
RESERVED_COLUMNS = (*ID_COLUMNS, *"split fold sip orp mip oxygen any left_out order_unknown".split(), EXCLUSIONS_COLUMN)
MAX_OUTER_VALUES = 50
NO_TEST_SPLIT = {"": "test"}  # if any test patient is given, `splits.assign_stratified` draws no others
OUTCOME_PATTERN = (
    "icu|intubat|mortality|death|died|deceased|surviv|discharge|censor|outcome|event|label|length_of_stay|los$"
    "|observed_hours"
)


class SplitOptions(NamedTuple):
    fold: str | None = None  # to validate on, or 'none'; by default the val split
    outer_fold: int | None = None  # to test on, in place of the test split
    must_validate: bool = False  # where a manifest has neither a val split nor folds, draw them
    outer_column: str | None = None  # if given, `outer_fold` indexes `list_outer_values` of this column


class TaskScans(NamedTuple):
    """This holds a manifest's scans, labelled and split for one task. Each array has a row for each scan."""

    labels: list[str]
    columns: list[clinical.Column]
    scan_ids: np.ndarray
    patient_ids: np.ndarray
    paths: np.ndarray
    split: np.ndarray  # train, val or test, for this run; blank for a test patient's scans at other sites
    folds: np.ndarray  # the value of --fold that validates on the scan, or -1
    in_task: np.ndarray  # other scans can only be history
    lateral: np.ndarray
    y: np.ndarray
    clinical: np.ndarray
    hours: np.ndarray | None  # NaN for a scan without a time
    observed_hours: np.ndarray  # [scans, labels], from `read_observed_hours`
    midpoint_labels: list[str]  # the labels whose `observed_hours` are known only by their window
    follow_up: dict[str, np.ndarray]  # from `read_follow_up`

    def compute_censoring_weights(self, index: int, scores: np.ndarray | None = None) -> np.ndarray:
        """Return each scan's weight for the label at `index`."""
        y, hours = self.y[:, index], self.observed_hours[:, index]
        return metrics.compute_censoring_weights(y, hours, scores, self.labels[index] in self.midpoint_labels)

    def select_rows(self, rows: np.ndarray) -> "TaskScans":
        arrays = {name: value[rows] for name, value in self._asdict().items() if isinstance(value, np.ndarray)}
        follow_up = {name: hours[rows] for name, hours in self.follow_up.items()}
        return self._replace(**arrays, follow_up=follow_up)  # type: ignore[arg-type]

    def select_labels(self, mask: Sequence[bool] | np.ndarray) -> "TaskScans":
        labels = list(compress(self.labels, mask))
        return self._replace(labels=labels, y=self.y[:, mask], observed_hours=self.observed_hours[:, mask])

    def get_trainable_mask(self) -> np.ndarray:
        """Return the mask of the labels that have both classes in the training split."""
        y = self.y[self.in_task & (self.split == "train")]
        return (y == 0).any(0) & (y == 1).any(0)


def read_task(
    path: Path,
    task: str,
    labels: Sequence[str] | None,
    clinical_names: Sequence[str],
    options: SplitOptions,
    history: bool = False,
    allow_missing_labels: bool = False,
) -> TaskScans:
    """Read and check every column that a run needs. With `allow_missing_labels`, a label without a column is NaN."""
    table = read_table(path, ["path", "patient_id", "split"])
    labels = list(dict.fromkeys(labels or get_label_names(table, task)))
    if not labels or not len(table):
        raise InputError(f"{path}: no {task} labels; make them with prepare.py, or name yours with --labels")
    if history and "hours" not in table:
        raise InputError(f"{path}: no column hours, so scans have no order; give prepare.py the time of each scan")
    check_clinical_names(table, clinical_names, labels)

    observed_hours = np.stack([read_observed_hours(table, name) for name in labels], 1, dtype=np.float32)
    if allow_missing_labels:
        table = table.replace_columns(table.columns | {name: [""] * len(table) for name in labels if name not in table})
    y = read_labels(table, labels, task)
    split, folds = _resolve_splits(table, options, y)
    in_task = get_task_mask(table, task)
    columns = clinical.describe_columns(table, clinical_names, np.flatnonzero(in_task & (split == "train")))
    if options.outer_column is not None:
        clinical.compare_sites(table, columns, options.outer_column, np.flatnonzero(in_task))
    return TaskScans(
        labels,
        columns,
        scan_ids=np.array(read_scan_ids(table), object),
        patient_ids=np.array(table.read_ids("patient_id"), object),
        paths=np.array(table.read_paths(), object),
        split=split,
        folds=folds,
        in_task=in_task,
        lateral=get_lateral_mask(table),
        y=y,
        clinical=clinical.encode_columns(table, columns),
        hours=table.read_numbers("hours") if history else None,
        observed_hours=observed_hours,
        midpoint_labels=[label for label in labels if not has_exact_times(table, label)],
        follow_up=read_follow_up(table, labels),
    )


def read_follow_up(table: Table, labels: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the table's EVENT_observed_hours columns for the events of `labels`, which predictions carry too."""
    names = [parsed[0] + HOURS_SUFFIX for parsed in map(parse_label, labels) if parsed]
    return {name: table.read_numbers(name, {"inf": np.inf}) for name in dict.fromkeys(names) if name in table}


def read_scan_ids(table: Table) -> list[str]:
    """Return each scan's id. Without a scan_id column, it is the path as written."""
    return table.read_ids("scan_id" if "scan_id" in table else "path", unique=True)


def read_hours(table: Table, time_format: str | None) -> np.ndarray:
    """Return each scan's time in hours, from a manifest's `hours` or a scans table's `time`; NaN where it is blank."""
    if "patient_id" not in table:
        return np.zeros(len(table))
    if "hours" in table and "time" not in table:
        if time_format not in (None, "hours"):
            raise InputError(f"--time-format {time_format}: {table.path} has hours and no column time; omit the flag")
        return table.read_numbers("hours")
    patients = table.read_join_ids("patient_id")
    scan_times = times.read_times(times.join_date_and_time(table, time_format), "time", time_format)
    if "stay_id" in table:
        timeline.check_stay_overlap(timeline.read_stay_keys(table, by_stay=True), scan_times, {})
    return times.compute_elapsed_hours(patients, scan_times)


def count_exclusions(table: Table) -> dict[str, int]:
    """Return the number of source rows that prepare.py excluded from this manifest, by reason."""
    counts = Counter[str]()
    for row, cell in enumerate(table[EXCLUSIONS_COLUMN] if EXCLUSIONS_COLUMN in table else ()):
        try:
            counts.update({reason: int(count) for reason, count in json.loads(cell).items()} if cell else {})
        except (ValueError, TypeError, AttributeError, OverflowError):
            message = "is not a JSON object of counts; run prepare.py again"
            raise table.make_error(row, EXCLUSIONS_COLUMN, message) from None
    return dict(counts)


def get_lateral_mask(table: Table) -> np.ndarray:
    return is_lateral(table["view"]) if "view" in table else np.zeros(len(table), bool)


def get_task_mask(table: Table, task: str) -> np.ndarray:
    """Return the mask of scans in `task`: all, if it has no column. Prognosis takes frontal scans only."""
    in_task = table.read_flags(task) == 1 if task in table else np.ones(len(table), bool)
    return in_task if task == "findings" else in_task & ~get_lateral_mask(table)


def read_split(table: Table) -> np.ndarray:
    """Return each scan's split. A patient in two splits is rejected."""
    patients = table.read_ids("patient_id" if "patient_id" in table else "path")
    given = splits.group_by_patient(patients, splits.read_splits(table), "split", table.path)
    return np.array([given.get(patient, "") for patient in patients], "U5")


def list_outer_values(table: Table, column: str) -> list[str]:
    """Return the sorted distinct values of `column`, such as sites. Each is the test split of one outer fold."""
    message = "is missing; --outer-column needs a value for every scan"
    table.reject_cells(column, lambda cell: cell.lower() in MISSING_ID_TOKENS, message)
    values = sorted(set(table[column]))
    prefix = f"--outer-column {column}: {table.path}"
    has_one_patient_per_value = len(set(zip(table[column], table["patient_id"], strict=True))) == len(values)
    if to_snake_case(column) in ID_COLUMNS or has_one_patient_per_value:
        raise InputError(f"{prefix} has ids in this column; name one that groups patients, such as the site")
    if not 2 <= len(values) <= MAX_OUTER_VALUES:
        raise InputError(f"{prefix} has {len(values):,} distinct values; expected 2 to {MAX_OUTER_VALUES}")
    return values


def _resolve_splits(table: Table, options: SplitOptions, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each scan's split for this run, and its fold."""
    patients = table["patient_id"]
    if options.outer_column is not None:
        value_count = len(list_outer_values(table, options.outer_column))
        if options.outer_fold not in range(value_count):
            raise InputError(f"--outer-column {options.outer_column} needs an --outer-fold in 0..{value_count - 1}")
        is_test = encode_ids(table[options.outer_column]) == options.outer_fold
        folds = draw_folds(patients, _compute_nested_strata(table, y), compress(patients, is_test))
        split = np.select([is_test, folds < 0], ["test", ""], "train")
        default_fold = 0
    elif options.outer_fold is not None:
        folds = draw_folds(patients, _compute_nested_strata(table, y))
        split = np.where(folds == options.outer_fold, "test", "train")
        folds[split == "test"] = -1
        default_fold = (options.outer_fold + 1) % splits.FOLDS
    else:
        split = read_split(table)
        table.reject_rows(split == "", "split", "is blank; it must be train, val or test")
        keep_split = options.fold is None and ("val" in split or not ("fold" in table or options.must_validate))
        folds = np.full(len(table), -1)
        with suppress(InputError) if keep_split or options.fold == "none" else nullcontext():  # `fold` is not needed
            folds = _read_folds(table, split) if "fold" in table else folds
        if len(np.unique(folds[folds >= 0])) < 2:
            folds = draw_folds(patients, _compute_strata(y), compress(patients, split == "test"))
        if keep_split:
            return split, folds
        split[split == "val"] = "train"
        default_fold = folds[folds >= 0].min(initial=splits.FOLDS)
    if options.fold != "none":
        split[folds == int(options.fold or default_fold)] = "val"
    return split, folds


def _read_folds(table: Table, split: np.ndarray) -> np.ndarray:
    """Return each scan's fold in the manifest, or -1. Folds with numbers outside 0..4 are renumbered from 0."""
    numbers = np.where(split == "test", np.nan, table.read_numbers("fold"))
    used = np.unique(numbers[~np.isnan(numbers)])
    if len(used) > splits.FOLDS:
        raise InputError(f"{table.path}: {len(used)} folds, where {splits.FOLDS} are used; merge them, or drop 'fold'")
    if not np.isin(used, range(splits.FOLDS)).all():
        numbers = np.where(np.isnan(numbers), np.nan, np.searchsorted(used, numbers))
    names = ["" if np.isnan(number) else f"{number:g}" for number in numbers]
    patient_folds = splits.group_by_patient(table["patient_id"], names, "fold", table.path)
    return np.array([int(patient_folds.get(patient, -1)) for patient in table["patient_id"]])


def draw_folds(patient_ids: Sequence[str], strata: np.ndarray, excluded: Iterable[str] = ()) -> np.ndarray:
    """Return each scan's fold, of five that are stratified by patient. The `excluded` patients get -1."""
    given = dict.fromkeys(excluded, "test") | NO_TEST_SPLIT
    _, folds = splits.assign_stratified(patient_ids, strata, given, seed=0)
    return np.array([int(fold or -1) for fold in folds])


def _compute_nested_strata(table: Table, y: np.ndarray) -> np.ndarray:
    """Return strata from the manifest's outcomes where it has them, so that all models of a study share folds."""
    if names := get_label_names(table, "sip"):
        y = np.where(get_task_mask(table, "mip")[:, None], read_labels(table, names, "sip"), np.nan)
    patient = encode_ids(table["patient_id"])
    labelled_count = np.bincount(patient, ~np.isnan(y).all(1))[patient]  # balances fold sizes within a stratum
    return _compute_strata(y) + labelled_count / (len(y) + 1)


def _compute_strata(y: np.ndarray) -> np.ndarray:
    """Return the sum of each scan's positive labels, each weighted by its inverse frequency."""
    return (y == 1) @ (len(y) / np.maximum((y == 1).sum(0), 1))


def _list_events(table: Table) -> list[str]:
    """Return the events with label columns: the paper's, and any other that has all five windows."""
    stems = dict.fromkeys(to_snake_case(name).rpartition("_")[0] for name in table.columns)
    custom = [stem for stem in stems if stem and all(f"{stem}_{window}" in table for window in WINDOWS)]
    return list(dict.fromkeys([*ADVERSE, *custom, "any", "oxygen"]))


def get_label_names(table: Table, task: str) -> list[str]:
    if task == "findings":
        return [name for name in FINDINGS if name in table]
    events = ["oxygen"] if task == "orp" else [event for event in _list_events(table) if event != "oxygen"]
    return [f"{event}_{window}" for event in events for window in WINDOWS if f"{event}_{window}" in table]


def read_labels(table: Table, names: Sequence[str], task: str) -> np.ndarray:
    """Return [scans, labels] of 1, 0 and NaN. An uncertain finding (-1) is unknown."""
    uncertain = np.nan if task == "findings" else None
    return np.column_stack([table.read_flags(name, uncertain=uncertain).astype(np.float32) for name in names])


def check_clinical_names(table: Table, names: Sequence[str], labels: Sequence[str]) -> None:
    """Reject input columns whose names indicate that they leak the outcome."""
    events = _list_events(table)
    suffixes = ["", HOURS_SUFFIX, *(f"_{window}" for window in WINDOWS)]
    outcomes = [event + suffix for event in events for suffix in suffixes]
    stems = "|".join([OUTCOME_PATTERN, *(re.escape(event) for event in events if event not in ("any", "oxygen"))])
    outcome_name = re.compile(rf"(^|_)({stems})|^(any|oxygen)_(\d+h|ever|time|date|offset)")
    for name in names:
        if match_names(name, [*labels, *RESERVED_COLUMNS, *outcomes]):
            raise InputError(f"'{name}' is a label, outcome or id column, and cannot be an input")
        if outcome_name.search(to_snake_case(name)):
            hint = "If its value was known at the time of the scan, rename the column"
            raise InputError(f"'{name}' is named like an outcome, and cannot be an input. {hint}")
