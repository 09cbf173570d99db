"""Join the predictions of models and readers by scan_id, to each other and to the manifest."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
from scipy import stats

import metrics
from cohort import follow_up, held_out
from cohort.labels import TASKS
from cohort.manifest import get_task_mask, read_scan_ids
from cohort.predictions import PredictionTable
from reporting.runs import RunResults, RunsByModel
from utils.cli import InputError
from utils.tables import Table, encode_ids, to_snake_case

LEAKAGE_VALUES = (held_out.DECLARED, held_out.OVERLAP, held_out.SAME_ID, held_out.UNCHECKED, held_out.OUTSIDE_TASK)
NO_GROUND_TRUTH = "no ground truth in the predictions"
UNMATCHED = "the scan_id matches no scan in --data or in a file with ground truth"
NOT_SHARED = "not scored by every model and reader"


def get_membership_mask(values: Iterable[object], members: Container[object]) -> np.ndarray:
    """Return np.isin for text. NumPy would pad every string to the longest one."""
    return np.array([value in members for value in values], bool)


def find_manifest_rows(manifest: Table | None, scans: Iterable[str]) -> np.ndarray:
    """Return the row of each scan in `manifest`, or -1."""
    row_by_id = {} if manifest is None else {scan: row for row, scan in enumerate(read_scan_ids(manifest))}
    return np.array([row_by_id.get(scan, -1) for scan in scans], int)


def find_first_scans(patients: np.ndarray, hours: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the index of each patient's earliest scan within `mask`. Without times, it is the first listed."""
    rows = np.flatnonzero(mask)[hours[mask].argsort(kind="stable")]
    return rows[np.unique(patients[rows], return_index=True)[1]]


def get_event(label: str) -> str:
    """Return the event of a label such as icu_24h, or "" for a label without a window."""
    return (follow_up.parse_label(label) or [""])[0]


def find_windows(label: str, columns: Iterable[str]) -> list[str]:
    """Return the labels among `columns` that have the same event as `label`."""
    return [to_snake_case(column) for column in columns if get_event(column) == get_event(label) != ""]


class Study:
    """A study has arrays with one element for each scan in any file, by scan_id. NaN means unknown or not scored."""

    def __init__(
        self,
        models: RunsByModel,
        files: Mapping[str, Sequence[PredictionTable]],
        manifest: Table | None,
        origin_manifest: Table | None,
        is_declared: bool,
    ) -> None:
        """Join `files`: the predictions of each model and reader, with one file for each outer fold."""
        for earlier, later in itertools.combinations(files.values(), 2):
            later[0].table.check_id_spelling("scan_id", earlier[0].scans, earlier[0].table.path)
        all_files = list(itertools.chain(*files.values()))
        self.models, self.readers = models, [name for name in files if name not in models]
        self.manifest, self.origin_manifest, self.is_declared = manifest, origin_manifest, is_declared
        self.origin_links: set[tuple[int, str]] = set()  # (patient index, id in origin_manifest) that share an image
        self.scan_ids = np.array(sorted({scan for file in all_files for scan in file.scans}), object)
        self._scan_indices = {scan: index for index, scan in enumerate(self.scan_ids)}
        self.manifest_rows = find_manifest_rows(manifest, self.scan_ids)
        self.tables = [file.table for file in all_files]

        # Ground truth covers the scored labels and their other windows, which tell when a scan was censored.
        scored_labels = [label for model in models for file in files[model] for label in file.labels]
        self.labels = list({to_snake_case(label): label for label in scored_labels}.values())
        columns = sorted({name for table in [*self.tables, manifest] if table is not None for name in table.columns})
        windows = [window for label in self.labels for window in find_windows(label, columns)]
        self.y_true = {label: self.make_nan_array() for label in [*self.labels, *windows]}

        self.scores: dict[str, dict[str, np.ndarray]] = {name: {} for name in files}  # by model, then label
        self.thresholds: dict[str, dict[str, np.ndarray]] = {}  # likewise
        self.exclusions: dict[str, dict[str, np.ndarray]] = defaultdict(dict)  # masks by model, then reason
        self.leakage_cells = {name: np.full(len(self.scan_ids), "", object) for name in files}
        self.checked_models = {name for name in files if "leakage" in files[name][0].table}
        self.run_indices = {name: np.full(len(self.scan_ids), -1) for name in files}  # the run that scored it, or -1
        self.site_models = {name for name, runs in models.items() if runs[0].sweep_config.get("outer_column")}
        self.observed_hours = {label: self.make_nan_array() for label in self.y_true}
        self.has_exact_hours = {label: np.zeros(len(self.scan_ids), bool) for label in self.y_true}
        self._has_cell = {label: np.zeros(len(self.scan_ids), bool) for label in self.y_true}  # it may be blank
        self._is_matched = self.manifest_rows >= 0
        for name, model_files in files.items():
            for run_index, file in enumerate(model_files):
                self._add_file(name, run_index, file)
        if manifest is not None:
            self._join_manifest(manifest)
        self.labels = [
            label
            for label in self.labels
            if any(label in file.table for file in all_files) or not np.isnan(self.y_true[label]).all()
        ]

        self.patient_ids = self.read_column("patient_id")
        self.has_patient_ids = bool((self.patient_ids != "").any())
        unique_negatives = -1 - np.arange(len(self.scan_ids))  # a scan without a patient_id is a separate group
        self.patient_indices = np.where(self.patient_ids == "", unique_negatives, encode_ids(self.patient_ids.tolist()))
        for label in self.labels:
            needs_midpoint = self._has_cell[label] & ~self.has_exact_hours[label]
            self.observed_hours[label][needs_midpoint] = follow_up.infer_observed_hours(self.y_true, label)[
                needs_midpoint
            ]

    def _add_file(self, model: str, run_index: int, file: PredictionTable) -> None:
        rows = np.array([self._scan_indices[scan] for scan in file.scans], int)
        repeated = self.run_indices[model][rows] >= 0
        if repeated.any():
            raise file.table.make_error(int(repeated.argmax()), "scan_id", "is scored by an earlier outer fold too")
        self.run_indices[model][rows] = run_index
        self.leakage_cells[model][rows] = cells = _read_leakage_cells(file.table)
        is_held_out = held_out.is_held_out(cells)  # predict.py blanks the labels of the other scans
        for label, y_true in self.y_true.items():
            if (y := file.read_ground_truth(label)) is not None:
                differs = np.abs(y - y_true[rows]) == 1
                if differs.any():
                    message = "differs from the ground truth in an earlier file"
                    raise file.table.make_error(int(differs.argmax()), label, message)
                y_true[rows] = np.fmax(y, y_true[rows])  # fmax ignores NaN
                self._is_matched[rows] = True
                has_cell = is_held_out | ~np.isnan(y)
                self._has_cell[label][rows] |= has_cell
                if follow_up.has_exact_times(file.table, label):
                    hours = self.observed_hours[label]
                    hours[rows] = np.fmax(hours[rows], follow_up.read_observed_hours(file.table, label))
                    self.has_exact_hours[label][rows] |= has_cell
        for label in self.labels:
            if (scores := file.read_scores(label)) is not None:
                self.scores[model].setdefault(label, self.make_nan_array())[rows] = scores

    def _join_manifest(self, manifest: Table) -> None:
        """Check the manifest's ground truth, and copy it to the checked or declared scans for which no file has any."""
        for table in self.tables:
            table.check_id_spelling("scan_id", read_scan_ids(manifest), manifest.path)
        if len(self.scan_ids) and (self.manifest_rows < 0).all():
            raise InputError(f"--data {manifest.path}: it has none of the scored scans; pass their manifest")
        may_copy = np.full(len(self.scan_ids), self.is_declared)
        for model in self.checked_models:
            may_copy |= (self.run_indices[model] >= 0) & held_out.is_held_out(self.leakage_cells[model])
        may_copy &= ~np.any(list(self._has_cell.values()), 0) & (self.manifest_rows >= 0)
        for label in [label for label in self.y_true if label in manifest]:
            y, y_true = self._read_manifest_label(label), self.y_true[label]
            differs = (self.manifest_rows >= 0) & ~np.isnan(y_true) & (y != y_true)
            if differs.any():
                message = "differs from the predictions' ground truth; pass the manifest that they were made from"
                raise manifest.make_error(self.manifest_rows[differs][0], label, message)
            task = {"": "findings", "oxygen": "orp"}.get(get_event(label), "mip" if "mip" in manifest else "sip")
            is_copied = may_copy & get_task_mask(manifest, task)[self.manifest_rows] if may_copy.any() else may_copy
            self._has_cell[label] |= is_copied
            is_only_in_manifest = label not in self.labels and not any(label in table for table in self.tables)
            np.copyto(y_true, y, where=is_copied | is_only_in_manifest)
            if follow_up.has_exact_times(manifest, label):
                lacks_hours = self._has_cell[label] & ~self.has_exact_hours[label] & (self.manifest_rows >= 0)
                hours = follow_up.read_observed_hours(manifest, label)[self.manifest_rows]
                np.copyto(self.observed_hours[label], hours, where=lacks_hours & (np.isnan(y) == np.isnan(y_true)))
                self.has_exact_hours[label] |= lacks_hours
        self.tables.append(manifest)

    def _read_manifest_label(self, label: str) -> np.ndarray:
        if self.manifest is None or label not in self.manifest:
            return self.make_nan_array()
        y = self.manifest.read_flags(label, uncertain=np.nan)
        return np.where(self.manifest_rows >= 0, y[self.manifest_rows], np.nan)

    def exclude_withheld_scans(self) -> None:
        """Exclude scans with only blank labels, if no file has label cells for them or the manifest knows a label."""
        unlabelled = ~self.get_labelled_mask()
        lacks_cells = ~np.any(list(self._has_cell.values()), 0)
        known = [self._has_cell[label] & ~np.isnan(self._read_manifest_label(label)) for label in self.labels]
        for model in self.scores:
            withheld = self.get_scored_mask(model) & unlabelled & np.any(known, 0)
            has_withheld_scan = np.isin(self.patient_indices, self.patient_indices[withheld])
            self.exclude_scans(model, ~self._is_matched, UNMATCHED)
            self.exclude_scans(model, unlabelled & (has_withheld_scan | lacks_cells), NO_GROUND_TRUTH)

    def exclude_scans(self, model: str, mask: np.ndarray, reason: str) -> None:
        """Remove the model's scores for the scans in `mask`, and record the reason."""
        mask = mask & self.get_scored_mask(model)
        if mask.any():
            self.exclusions[model][reason] = mask | self.exclusions[model].get(reason, False)
            for scores in self.scores[model].values():
                scores[mask] = np.nan

    def add_reader_average(self) -> None:
        """Add the paper's "A + B": the mean of probabilities, or else of ranks, since readers' scales may differ."""
        name = " + ".join(self.readers)
        self.run_indices[name] = np.min([self.run_indices[reader] for reader in self.readers], 0)
        self.scores[name] = {label: self.make_nan_array() for label in self.get_labels(*self.readers)}
        for label, average in self.scores[name].items():
            mask, ratings = self.get_ratings(label)
            average[mask] = (ratings if metrics.are_probabilities(ratings) else stats.rankdata(ratings, axis=0)).mean(1)

    def get_ratings(self, label: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of the scans that all readers scored for `label`, and their scores as [scans, readers]."""
        mask = self.get_label_mask(label, *self.readers)
        return mask, np.column_stack([self.scores[reader][label][mask] for reader in self.readers])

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
        """Return the reported labels that all of `models` score."""
        return [label for label in self.labels if all(label in self.scores[model] for model in models)]

    def get_labelled_mask(self) -> np.ndarray:
        """Return the mask of the scans with ground truth for at least one reported label."""
        return self._get_any_known([self.y_true[label] for label in self.labels])

    def get_scored_mask(self, model: str) -> np.ndarray:
        """Return the mask of the scans that `model` scored and that are not excluded, censored ones included."""
        return self._get_any_known(self.scores[model].values())

    def get_evaluated_mask(self, model: str) -> np.ndarray:
        """Return the mask of the scored scans with ground truth for at least one of the model's labels."""
        return self.get_scored_mask(model) & self._get_any_known(self.y_true[label] for label in self.get_labels(model))

    def _get_any_known(self, columns: Iterable[np.ndarray]) -> np.ndarray:
        return ~functools.reduce(np.logical_and, map(np.isnan, columns), np.ones(len(self.scan_ids), bool))

    def get_label_mask(self, label: str, *models: str) -> np.ndarray:
        """Return the mask of the scans with a score for `label` from each of `models`, censored ones included."""
        return np.logical_and.reduce(~np.isnan([self.scores[model][label] for model in models]))

    def get_folds(self, mask: np.ndarray, models: Sequence[str]) -> np.ndarray:
        """Return an index for each scan in `mask`, which is equal for scans that share a fold in each of `models`."""
        folds = np.zeros(mask.sum(), int)
        for run_indices in (self.run_indices[model] for model in models):
            folds = np.unique(folds * (run_indices.max() + 1) + run_indices[mask], return_inverse=True)[1]
        return folds.astype(np.int16)  # each label's sample keeps a copy

    def split_by_site(self, mask: np.ndarray, models: Sequence[str]) -> list[np.ndarray]:
        """Return the part of `mask` at each site, if one of `models` held out several sites in turn."""
        for sites in (self.run_indices[model] for model in models if model in self.site_models):
            if len(values := np.unique(sites[mask])) > 1:
                return [mask & (sites == site) for site in values]
        return []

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
        """Return the mask of the scans that may follow their event, because a yes/no outcome has no time."""
        return get_membership_mask(self.read_column("order_unknown"), {"1", "1.0"})

    def is_untimed(self, label: str) -> bool:
        """Return whether `label` is a yes/no outcome: nothing shows that its events follow the scans."""
        if get_event(label) and not label.endswith("_ever"):
            return False
        is_positive = self.y_true[label] == 1
        has_times = np.isfinite(self.observed_hours[label][is_positive]).any()
        return bool(self.order_unknown.any() or (is_positive.any() and not has_times))

    def lacks_follow_up_times(self, model: str, label: str) -> bool:
        """Return whether a scan that `model` scored has a blank `label` of an event, and no EVENT_observed_hours."""
        is_blank = self.get_label_mask(label, model) & self._has_cell[label] & np.isnan(self.y_true[label])
        return bool(get_event(label)) and not self.has_exact_hours[label][is_blank].all()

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
        """Return the run's task or, for a file without a run, the narrowest task with its evaluated scans, or ""."""
        if run.config.get("script") in ("finetune_single", "train_mip"):
            return run.config.get("task") or "mip"
        assert self.manifest is not None
        evaluated = self.to_manifest_mask(self.get_evaluated_mask(model))
        is_oxygen = all(label.startswith("oxygen_") for label in self.get_labels(model))
        candidates = [task for task in TASKS if task in self.manifest and (task == "orp") == is_oxygen]
        return next((task for task in candidates if get_task_mask(self.manifest, task)[evaluated].all()), "")


def _read_leakage_cells(table: Table) -> np.ndarray:
    """Return each scan's leakage status. Version 0.3.0 of predict.py wrote model_id alone where it made no check."""
    if "leakage" not in table:
        return np.full(len(table), held_out.UNCHECKED if "model_id" in table else held_out.CLEARED, object)
    cells = np.array([held_out.CLEARED if cell.lower() == "na" else cell.lower() for cell in table["leakage"]], object)
    invalid = ~get_membership_mask(cells, {held_out.CLEARED, *LEAKAGE_VALUES})
    if invalid.any():
        raise table.make_error(int(invalid.argmax()), "leakage", f"must be blank or one of {', '.join(LEAKAGE_VALUES)}")
    return cells
