"""Join the predictions of models and readers by scan_id, to each other and to the manifest."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import stats

import metrics
from cohort import held_out
from cohort.labels import TASKS, has_exact_times, infer_observed_hours, parse_label, read_observed_hours
from cohort.manifest import get_task_mask, read_scan_ids
from cohort.predictions import PredictionTable
from reporting.inputs import ScoreSource
from utils.cli import InputError
from utils.tables import Table, encode_ids, get_membership_mask, group_values, to_snake_case

BASELINE = "baseline"  # the name of the model that --baseline adds
UNMATCHED = "the scan_id matches no scan in --data or in a file with ground truth"
NO_GROUND_TRUTH = "no ground truth in the predictions"
NOT_SHARED = "not scored by every model and reader"


def find_rows(table: Table | None, scans: Iterable[str]) -> np.ndarray:
    """Return the row of each scan in `table`, or -1."""
    row_by_id = {} if table is None else {scan: row for row, scan in enumerate(read_scan_ids(table))}
    return np.array([row_by_id.get(scan, -1) for scan in scans], int)


def take_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `values[rows]`, with NaN for a row of -1."""
    return np.append(values, np.nan)[rows]


def find_first_scans(patients: np.ndarray, order: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the index of each patient's first scan within `mask`. `order` has the indices of all scans, sorted."""
    rows = order[mask[order]]
    return rows[np.unique(patients[rows], return_index=True)[1]]


def get_event(label: str) -> str:
    """Return the event of a label such as icu_24h, or "" for a label without a window."""
    return (parse_label(label) or [""])[0]


class Study:
    """A study has arrays with one element for each scan in any file, by scan_id. NaN means unknown or not scored."""

    def __init__(
        self, sources: Sequence[ScoreSource], manifest: Table | None, origin_manifest: Table | None, is_declared: bool
    ) -> None:
        for earlier, later in itertools.combinations(sources, 2):
            later.files[0].table.check_id_spelling("scan_id", earlier.files[0].scans, earlier.files[0].table.path)
        files = [file for source in sources for file in source.files]
        self.models = {source.name: source.runs for source in sources if source.runs}
        self.files = {source.name: source.files for source in sources}
        self.readers = [source.name for source in sources if not source.runs]
        self.site_models = {name for name, runs in self.models.items() if runs[0].sweep_config.get("outer_column")}
        self.checked_models = {source.name for source in sources if "leakage" in source.files[0].table}
        self.manifest = manifest
        self.origin_manifest = origin_manifest
        self.origin_links: set[tuple[int, str]] = set()  # (patient index, id in origin_manifest) that share an image
        self.is_declared = is_declared  # by --disjoint-patients
        if is_declared and not any(runs[0].is_external for runs in self.models.values()):
            raise InputError("--disjoint-patients is for predictions files; for a run, pass it to the training script")
        self.tables = [file.table for file in files] + ([] if manifest is None else [manifest])
        self.scan_ids = np.array(sorted({scan for file in files for scan in file.scans}), object)
        self.manifest_rows = find_rows(manifest, self.scan_ids)
        self._is_matched = self.manifest_rows >= 0

        # Ground truth covers the scored labels and their other windows, which tell when a scan was censored.
        # An outer fold may omit a label, so the file with the most labels sets a model's order.
        model_files = [file for name in self.models for file in sorted(self.files[name], key=lambda f: -len(f.labels))]
        scored_labels = [label for file in model_files for label in file.labels]
        self.labels = list({to_snake_case(label): label for label in scored_labels}.values())
        if "mean" in self.labels:
            raise InputError("no label may be named 'mean', which denotes the mean over labels; rename its columns")
        events = set(map(get_event, self.labels)) - {""}
        windows = {to_snake_case(name) for table in self.tables for name in table.columns if get_event(name) in events}
        self.y_true = {label: self.make_array() for label in [*self.labels, *sorted(windows)]}
        self.observed_hours = {label: self.make_array() for label in self.y_true}
        self.has_exact_hours = {label: self.make_array(False) for label in self.y_true}
        self.has_cell = {label: self.make_array(False) for label in self.y_true}  # a cell may be blank

        self.scores: dict[str, dict[str, np.ndarray]] = {source.name: {} for source in sources}  # by model and label
        self.thresholds: dict[str, dict[str, np.ndarray]] = {}  # by model and label
        self.sensitivity: float | None = None  # the target of `thresholds`
        self.baseline_columns: Sequence[str] = ()  # the inputs of the model BASELINE
        self.exclusions: dict[str, dict[str, np.ndarray]] = defaultdict(dict)  # masks by model and reason
        self.leakage_cells = {name: self.make_array("").astype(object) for name in self.scores}
        self.run_indices = {name: self.make_array(-1) for name in self.scores}  # the run that scored a scan, or -1
        for source in sources:
            for run_index, file in enumerate(source.files):
                self._add_file(source.name, run_index, file)
        if manifest is not None:
            self._join_manifest(manifest)
        has_ground_truth = {label for label, y in self.y_true.items() if not np.isnan(y).all()}
        self.labels = [name for name in self.labels if name in has_ground_truth or any(name in f.table for f in files)]
        for label in self.labels:
            midpoints = infer_observed_hours(self.y_true, label)
            np.copyto(self.observed_hours[label], midpoints, where=self.has_cell[label] & ~self.has_exact_hours[label])

        self.patient_ids = self.read_column("patient_id")
        self.has_patient_ids = bool((self.patient_ids != "").any())
        unique_negatives = -1 - np.arange(len(self.scan_ids))  # a scan without a patient_id is a separate group
        self.patient_indices = np.where(self.patient_ids == "", unique_negatives, encode_ids(self.patient_ids.tolist()))
        self.order_unknown = get_membership_mask(self.read_column("order_unknown"), {"1", "1.0"})

    def _add_file(self, model: str, run_index: int, file: PredictionTable) -> None:
        rows = np.searchsorted(self.scan_ids, np.array(file.scans, object))
        file.table.reject_rows(self.run_indices[model][rows] >= 0, "scan_id", "is scored by an earlier outer fold too")
        self.run_indices[model][rows] = run_index
        self.leakage_cells[model][rows] = cells = file.read_leakage()
        is_held_out = held_out.is_held_out(cells)  # predict.py blanks the labels of the other scans
        for label in [label for label in self.y_true if label in file.table]:
            y = file.table.read_flags(label)
            file.table.reject_rows(y == 1 - self.y_true[label][rows], label, "differs from that in an earlier file")
            self.y_true[label][rows] = np.fmax(y, self.y_true[label][rows])  # fmax ignores NaN
            self._is_matched[rows] = True
            self.has_cell[label][rows] |= is_held_out | ~np.isnan(y)
            if has_exact_times(file.table, label):
                hours = read_observed_hours(file.table, label)
                self.observed_hours[label][rows] = np.fmax(hours, self.observed_hours[label][rows])
                self.has_exact_hours[label][rows] |= is_held_out | ~np.isnan(y)
        for label in [label for label in self.labels if f"{label}_score" in file.table]:
            self.scores[model].setdefault(label, self.make_array())[rows] = file.read_scores(label)

    def _join_manifest(self, manifest: Table) -> None:
        """Check the manifest's ground truth, and copy it to the checked or declared scans for which no file has any."""
        *files, _ = self.tables
        rows = self.manifest_rows
        for table in files:
            table.check_id_spelling("scan_id", read_scan_ids(manifest), manifest.path)
        if len(rows) and (rows < 0).all():
            raise InputError(f"--data {manifest.path}: it has none of the scored scans; pass their manifest")
        may_copy = self.make_array(self.is_declared)
        for model in self.checked_models:
            may_copy |= (self.run_indices[model] >= 0) & held_out.is_held_out(self.leakage_cells[model])
        may_copy &= ~np.any(list(self.has_cell.values()), 0) & (rows >= 0)
        for label in [label for label in self.y_true if label in manifest]:
            y, y_true = self._read_manifest_label(label), self.y_true[label]
            if (differs := (rows >= 0) & ~np.isnan(y_true) & (y != y_true)).any():
                message = "differs from the predictions' ground truth; pass the manifest that they were made from"
                raise manifest.make_error(rows[differs][0], label, message)
            task = {"": "findings", "oxygen": "orp"}.get(get_event(label), "mip" if "mip" in manifest else "sip")
            is_copied = may_copy & get_task_mask(manifest, task)[rows] if may_copy.any() else may_copy
            self.has_cell[label] |= is_copied
            is_only_in_manifest = label not in self.labels and not any(label in table for table in files)
            np.copyto(y_true, y, where=is_copied | is_only_in_manifest)
            if has_exact_times(manifest, label):
                lacks_hours = self.has_cell[label] & ~self.has_exact_hours[label] & (rows >= 0)
                hours = read_observed_hours(manifest, label)[rows]
                np.copyto(self.observed_hours[label], hours, where=lacks_hours & (np.isnan(y) == np.isnan(y_true)))
                self.has_exact_hours[label] |= lacks_hours

    def _read_manifest_label(self, label: str) -> np.ndarray:
        if self.manifest is None or label not in self.manifest:
            return self.make_array()
        return take_rows(self.manifest.read_flags(label, uncertain=np.nan), self.manifest_rows)

    def exclude_unlabelled_scans(self) -> None:
        """Exclude scans with only blank labels, if no file has cells for them or a file withheld a known label."""
        unlabelled = ~self._get_any_known(self.y_true[label] for label in self.labels)
        lacks_cells = ~np.any(list(self.has_cell.values()), 0)
        known = [self.has_cell[label] & ~np.isnan(self._read_manifest_label(label)) for label in self.labels]
        for model in self.scores:
            withheld = self.get_scored_mask(model) & unlabelled & np.any(known, 0)
            has_withheld_scan = np.isin(self.patient_indices, self.patient_indices[withheld])
            self.exclude_scans(model, ~self._is_matched, UNMATCHED)
            self.exclude_scans(model, unlabelled & (has_withheld_scan | lacks_cells), NO_GROUND_TRUTH)

    def exclude_scans(self, model: str, mask: np.ndarray, reason: str) -> None:
        """Remove the model's scores for the scans in `mask`, and record the reason."""
        if (mask := mask & self.get_scored_mask(model)).any():
            self.exclusions[model][reason] = mask
            for scores in self.scores[model].values():
                scores[mask] = np.nan

    def add_reader_average(self) -> None:
        """Add the paper's "A + B": the mean of probabilities, or else of ranks, since readers' scales may differ."""
        name = " + ".join(self.readers)
        self.run_indices[name] = self.make_array(0)
        self.scores[name] = {label: self.make_array() for label in self.get_labels(*self.readers)}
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
        models_by_label = group_values((label, model) for model in self.scores for label in self.get_labels(model))
        shared = {label: self.get_label_mask(label, *models) for label, models in models_by_label.items()}
        for model, by_label in self.scores.items():
            self.exclude_scans(model, ~np.any([shared[label] for label in self.get_labels(model)], 0), NOT_SHARED)
            for label in self.get_labels(model):
                by_label[label][~shared[label]] = np.nan
        if not self.get_evaluated_mask(*self.scores).any():
            raise InputError(f"the models and readers share no scan_id with ground truth; of the scans, {counts}")

    def make_array(self, value: object = np.nan) -> np.ndarray:
        return np.full(len(self.scan_ids), value)

    def get_labels(self, *models: str) -> list[str]:
        """Return the reported labels that all of `models` score."""
        return [label for label in self.labels if all(label in self.scores[model] for model in models)]

    def get_scored_mask(self, *models: str) -> np.ndarray:
        """Return the mask of the scans that any of `models` scored and did not exclude, censored ones included."""
        return self._get_any_known(scores for model in models for scores in self.scores[model].values())

    def get_evaluated_mask(self, *models: str) -> np.ndarray:
        """Return the mask of the scans with both a score from one of `models` and ground truth for its label."""
        pairs = [(model, label) for model in models for label in self.get_labels(model)]
        return self._get_any_known(self.scores[model][label] + self.y_true[label] for model, label in pairs)

    def _get_any_known(self, columns: Iterable[np.ndarray]) -> np.ndarray:
        return ~functools.reduce(np.logical_and, map(np.isnan, columns), self.make_array(True))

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

    @functools.cached_property
    def scan_order(self) -> np.ndarray:
        """Return the indices of all scans, sorted by `hours` and then as the manifest or the files list them."""
        listed = [find_rows(table, self.scan_ids) for table in self.tables]
        hours = self.make_array()
        for table, rows in zip(self.tables, listed, strict=True):
            if "hours" in table:
                hours = np.fmax(hours, take_rows(table.read_numbers("hours"), rows))
        return np.lexsort([*(np.where(rows < 0, np.inf, rows) for rows in listed), hours])  # the last key is primary

    def is_untimed(self, label: str) -> bool:
        """Return whether `label` is a yes/no outcome: nothing shows that its events follow the scans."""
        if get_event(label) and not label.endswith("_ever"):
            return False
        event_hours = self.observed_hours[label][self.y_true[label] == 1]
        return bool(self.order_unknown.any() or (len(event_hours) and not np.isfinite(event_hours).any()))

    def lacks_follow_up_times(self, model: str, label: str) -> bool:
        """Return whether a scan that `model` scored has a blank `label` of an event, and no EVENT_observed_hours."""
        is_blank = self.get_label_mask(label, model) & self.has_cell[label] & np.isnan(self.y_true[label])
        return bool(get_event(label)) and not self.has_exact_hours[label][is_blank].all()

    def read_column(self, name: str) -> np.ndarray:
        """Merge a text column from all tables that have it; "" where none has a value."""
        values: dict[str, str] = {}
        for table in (table for table in self.tables if name in table):
            for row, (scan, value) in enumerate(zip(read_scan_ids(table), table[name], strict=True)):
                if value and values.setdefault(scan, value) != value:
                    raise table.make_error(row, name, f"is '{values[scan]}' for scan {scan} in an earlier file")
        return np.array([values.get(scan, "") for scan in self.scan_ids], object)

    def to_manifest_mask(self, mask: np.ndarray) -> np.ndarray:
        """Convert a mask of the study's scans to a mask of the manifest's rows."""
        return np.isin(np.arange(len(self.manifest or ())), self.manifest_rows[mask])

    def infer_task(self, model: str) -> str:
        """Return the task of the model's run, or else the narrowest task that has its evaluated scans, or ""."""
        config = self.models[model][0].config
        if config.get("script") in ("finetune_single", "train_mip"):
            return config.get("task") or "mip"
        assert self.manifest is not None
        evaluated = self.to_manifest_mask(self.get_evaluated_mask(model))
        is_oxygen = all(label.startswith("oxygen_") for label in self.get_labels(model))
        candidates = [task for task in TASKS if task in self.manifest and (task == "orp") == is_oxygen]
        return next((task for task in candidates if get_task_mask(self.manifest, task)[evaluated].all()), "")
