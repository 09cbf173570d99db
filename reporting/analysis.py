"""Compute a study's statistics, as the rows of the report's CSV files. No subgroup's name identifies a patient."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

import metrics
from cohort.clinical import MIN_PATIENTS
from cohort.labels import HOURS_SUFFIX
from cohort.manifest import FINDINGS
from metrics import Bootstrap, Sample
from reporting.study import Study, find_first_scans
from utils.cli import InputError
from utils.tables import to_snake_case

Row = dict[str, Any]  # the CSV columns, plus the keys of `Analysis.estimate_auc`
Results = dict[str, list[Row]]  # the rows of each file in CSV_COLUMNS

METRIC_COLUMNS = (
    "model label scans patients positives auc low high delong_low delong_high brier calibration_intercept "
    "calibration_slope undefined_resamples note auprc event_patients brier_low brier_high calibration_intercept_low "
    "calibration_intercept_high calibration_slope_low calibration_slope_high pooled_auc censored p_chance "
    "p_chance_holm observed_expected observed_expected_low observed_expected_high first_scan_auc first_scan_auc_low "
    "first_scan_auc_high unknown sites unweighted_auc"
).split()
CSV_COLUMNS = {
    "metrics": METRIC_COLUMNS,
    "comparisons": (
        "a b label scans difference low high p_bootstrap z_delong p_delong detectable_difference p_value p_holm sites"
    ).split(),
    "subgroups": ["column", "value", *METRIC_COLUMNS],
    "operating_points": (
        "model label threshold sensitivity specificity ppv npv sensitivity_low sensitivity_high specificity_low "
        "specificity_high ppv_low ppv_high npv_low npv_high note"
    ).split(),
    "agreement": "label scans readers icc icc_low icc_high rank_icc rank_icc_low rank_icc_high".split(),
}
SIGNIFICANCE_LEVEL = 0.05
MAX_SUBGROUPS = 50
MIN_REPRESENTED_FRACTION = 0.75  # of the scans that the censoring weights must stand for
CENSORING_NOTE = "no AUC: over much of the score's range, nearly all scans are censored before the window ends"
NO_GROUND_TRUTH_NOTE = "no AUC: no ground truth"

IDENTIFIER_TOKENS = (
    "mrn|uid|ssn|accession|path|file|filename|dob|birth|birthdate|date|datetime|surname|phone|email|address"
)
ENTITY_TOKENS = "patient|pt|subject|person|scan|image|dicom|study|stay|hadm|encounter|visit|case|record|first|last|full"
IDENTIFYING_NAME = re.compile(rf"^(id|name)$|(^|_)({IDENTIFIER_TOKENS}|({ENTITY_TOKENS})_?(id|name|no|number))(_|$)")
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
DATE = rf"\d([-/.])\d\d?\1\d|\d\d?\W?({MONTHS})[a-z]*\W?\d\d|({MONTHS})[a-z]* \d\d?,? \d{{4}}"
SERIAL_NUMBER = r"(?<![\d.,])\d{5,}"


def _flatten_interval(name: str, interval: Sequence[float]) -> Row:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))


def _replace_with_site_summary(row: Row, value_column: str, p_column: str) -> None:
    """Where `row` covers several held-out sites, report their random-effects mean, and blank the pooled tests."""
    if summary := metrics.summarize_sites(row["bootstraps"][1:], are_aucs=value_column == "auc"):
        row |= dict.fromkeys("delong_low delong_high z_delong p_delong p_bootstrap detectable_difference".split())
        row[value_column], row["low"], row["high"] = summary.interval
        row |= {p_column: summary.p_value, "sites": summary.site_count}


def _adjust_over_labels(rows: Sequence[Row], p_column: str, adjusted_column: str) -> None:
    """Apply Holm's adjustment to the labels' p-values. That of their mean is a single test."""
    adjusted = metrics.adjust_holm([np.nan if row["label"] == "mean" else row[p_column] for row in rows])
    for row, p_value in zip(rows, adjusted.tolist(), strict=True):
        row[adjusted_column] = row.get(p_column, np.nan) if row["label"] == "mean" else p_value


class Analysis:
    def __init__(self, study: Study, unit: str, replicate_count: int, seed: int, with_mean: bool) -> None:
        self.study = study
        self.unit = unit  # of resampling: patient or scan
        self.groups = study.patient_indices if unit == "patient" else np.arange(len(study.scan_ids))
        self.replicate_count = replicate_count
        self.seed = seed
        self.with_mean = with_mean
        self._cache: dict[tuple[object, ...], tuple[Sample, Bootstrap, float]] = {}
        anonymous = study.scan_ids[study.get_evaluated_mask(*study.models) & (study.patient_ids == "")]
        if self.unit == "patient" and len(anonymous):
            raise InputError(
                f"{len(anonymous):,} scans, such as {anonymous[0]}, have no patient_id, which intervals need. Add that "
                "column or pass the manifest as --data; if each patient has one scan, pass --resample scan"
            )

    def estimate_auc(self, model: str, label: str, population: np.ndarray, models: Sequence[str]) -> Row:
        """Bootstrap the AUC of `model` on the scans of `population` that all `models` scored, within their outer folds.

        Resamples are drawn from the groups in `population`, so that they are paired between labels and between models.
        Return the `mask` of the known labels, their `sample`, the fraction of the scans that its weights have
        `represented`, and `bootstraps`: that of the sample, followed by that of each held-out site.
        """
        study = self.study
        groups = self.groups
        mask = population & study.get_label_mask(label, *models)
        known = mask & ~np.isnan(study.y_true[label])
        folds = study.get_folds(known, models)
        fold_counts = [len(np.unique(study.run_indices[name][mask])) for name in models]
        se_factor = max(map(metrics.compute_cv_se_factor, fold_counts))
        key = model, label, np.packbits([mask, population]).tobytes(), folds.tobytes(), se_factor
        if key not in self._cache:  # most comparisons reuse a model's scans
            y, scores, hours = study.y_true[label], study.scores[model][label], study.observed_hours[label]
            are_midpoints = not study.has_exact_hours[label][mask].any()
            weights = metrics.compute_censoring_weights(y[mask], hours[mask], scores[mask], are_midpoints)
            represented = metrics.compute_represented_fraction(weights, hours[mask])
            used = known & (represented >= MIN_REPRESENTED_FRACTION)
            sample = Sample(y[used], scores[used], groups[used], folds[used[known]], weights[used[mask]], se_factor)
            bootstrap = metrics.bootstrap_auc(sample, self.replicate_count, self.seed, np.unique(groups[population]))
            self._cache[key] = sample, bootstrap, represented
        sample, bootstrap, represented = self._cache[key]
        sites = [self.estimate_auc(model, label, site, models) for site in study.split_by_site(population, models)]
        bootstraps = [bootstrap, *(site["bootstraps"][0] for site in sites)]
        return dict(label=label, mask=known, sample=sample, bootstraps=bootstraps, represented=represented)

    def compute_metrics(self, subset: np.ndarray | bool = True) -> list[Row]:
        """Return a row for each model and label, on all scans in `subset` that the model scored."""
        metric_rows = []
        for model in self.study.scores:
            population = self.study.get_scored_mask(model) & subset
            rows = [self._compute_label_metrics(model, label, population) for label in self.study.get_labels(model)]
            for mean in self._average_labels(rows):
                mean["auc"] = mean["bootstraps"][0].value
                mean["low"], mean["high"] = metrics.compute_interval(mean["bootstraps"][0], minimum=0.0)
                rows.append(mean)
            for row in rows:
                if defined_count := len(row["bootstraps"][0].defined):
                    row["undefined_resamples"] = self.replicate_count - defined_count
                _replace_with_site_summary(row, "auc", "p_chance")
            _adjust_over_labels(rows, "p_chance", "p_chance_holm")
            metric_rows += [row | {"model": model} for row in rows]
        return metric_rows

    def _compute_label_metrics(self, model: str, label: str, population: np.ndarray) -> Row:
        study = self.study
        row = self.estimate_auc(model, label, population, [model])
        sample, bootstraps, known = row["sample"], row["bootstraps"], row["mask"]
        scored = study.get_label_mask(label, model) & population
        y, scores = study.y_true[label][known], study.scores[model][label][known]
        patients = study.patient_indices[known]
        row |= dict(scans=len(y), positives=int(y.sum()))
        is_finding = to_snake_case(label) in FINDINGS
        if len(y):
            row["unknown"] = int(np.isnan(study.observed_hours[label][scored & ~known]).sum())
            row["censored"] = None if is_finding else int(scored.sum()) - len(y) - row["unknown"]
        if study.has_patient_ids:
            row["patients"], row["event_patients"] = len(np.unique(patients)), len(np.unique(patients[y == 1]))
        pooled = Sample(sample.y, sample.scores, weights=sample.weights) if sample.folds.any() else sample
        row |= dict(auc=sample.auc, pooled_auc=pooled.auc, auprc=metrics.compute_auprc(sample))
        row["unweighted_auc"] = metrics.compute_auc(y, scores, study.get_folds(known, [model]))
        row["low"], row["high"] = metrics.compute_auc_interval(sample, bootstraps[0])
        row["delong_low"], row["delong_high"] = metrics.compute_delong_interval(sample)
        row["p_chance"] = metrics.compute_chance_p(sample, bootstraps[0])
        names = ["brier", "observed_expected", "calibration_intercept", "calibration_slope"]
        for name, interval in zip(names, metrics.compute_calibration(sample), strict=True):
            row |= _flatten_interval(name, interval)

        # With a yes/no outcome, a patient's later scans may follow the event.
        if not is_finding and study.is_untimed(label) and row.get("patients", len(y)) < len(y):
            mask = study.make_array(False)
            mask[find_first_scans(study.patient_indices, study.scan_order, scored)] = True
            first = self.estimate_auc(model, label, mask, [model])
            limits = metrics.compute_auc_interval(first["sample"], first["bootstraps"][0])
            summary = metrics.summarize_sites(first["bootstraps"][1:], are_aucs=True)
            row |= _flatten_interval("first_scan_auc", summary.interval if summary else (first["sample"].auc, *limits))
        row["note"] = self._explain_undefined_metrics(y, sample)
        return row

    def _explain_undefined_metrics(self, y: np.ndarray, sample: Sample) -> str:
        if not len(y):
            return NO_GROUND_TRUTH_NOTE
        if y.all() or not y.any():
            return f"no AUC: one class only, no {'negatives' if y.any() else 'positives'}"
        if not len(sample.y):
            return CENSORING_NOTE
        if np.isnan(sample.auc):
            return "no AUC: no outer fold has both classes"
        notes = [] if sample.has_variance else [f"no interval: one class has only one {self.unit}"]
        if metrics.has_infinite_log_loss(sample):
            notes.append("no calibration slope or intercept: an event has a risk of 0, or a non-event a risk of 1")
        return "; ".join(notes)

    def compare_models(self) -> list[Row]:
        """Return a row for each pair of models and each label, on the scans that both scored."""
        comparisons = []
        for a, b in itertools.combinations(self.study.scores, 2):
            population = self.study.get_scored_mask(a) & self.study.get_scored_mask(b)
            rows = [self._compare_on_label(a, b, label, population) for label in self.study.get_labels(a, b)]
            rows += self._average_labels(rows)
            for row in rows:
                difference = row["bootstraps"][0]
                row |= dict(difference=difference.value, p_value=metrics.compute_t_test_p(difference))
                row["low"], row["high"] = metrics.compute_interval(difference)
                row["p_bootstrap"] = metrics.compute_percentile_p(difference)
                row["detectable_difference"] = metrics.compute_detectable_difference(difference)
                _replace_with_site_summary(row, "difference", "p_value")
            _adjust_over_labels(rows, "p_value", "p_holm")
            comparisons += [row | {"a": a, "b": b} for row in rows]
        return comparisons

    def _compare_on_label(self, a: str, b: str, label: str, population: np.ndarray) -> Row:
        row_a, row_b = (self.estimate_auc(model, label, population, [a, b]) for model in (a, b))
        differences = list(map(Bootstrap.subtract_replicates, row_a["bootstraps"], row_b["bootstraps"]))
        row: Row = dict(label=label, mask=row_a["mask"], scans=int(row_a["mask"].sum()), bootstraps=differences)
        row["z_delong"], row["p_delong"] = metrics.run_delong_test(row_a["sample"], row_b["sample"])
        return row

    def _average_labels(self, label_rows: Sequence[Row]) -> list[Row]:
        """Return the row of the mean over the labels that have an interval; none without `with_mean`."""
        usable = [row for row in label_rows if len(row["bootstraps"][0].defined)]
        if not (self.with_mean and usable):
            return []
        means = []
        for bootstraps in zip(*(row["bootstraps"] for row in usable), strict=True):
            values, replicates, sizes = zip(*bootstraps, strict=True)
            means.append(Bootstrap(float(np.mean(values)), np.mean(replicates, 0), float(np.median(sizes))))
        return [dict(label="mean", scans=int(np.any([row["mask"] for row in usable], 0).sum()), bootstraps=means)]

    def compute_subgroup_metrics(self, columns: Sequence[str]) -> list[Row]:
        """Return the rows of each held-out site, and of each value of `columns`."""
        study = self.study
        subgroups = {}  # the column, each scan's value and the values to report, by normalized column name
        for model, runs in study.models.items():
            column, sites = runs[0].sweep_config.get("outer_column"), runs[0].sweep_config.get("outer_values", [])
            if column and to_snake_case(column) not in subgroups:
                run_indices = study.run_indices[model]  # -1, for a scan in no fold, selects the final ""
                cells = np.array([*(sites[run.outer_fold] for run in runs), ""], object)[run_indices]
                values = pool_rare_values(column, cells, study.patient_indices, MAX_SUBGROUPS + 1)
                if values is None:
                    values = np.array([*(f"outer-{run.outer_fold}" for run in runs), ""], object)[run_indices]
                subgroups[to_snake_case(column)] = column, values, set(values) - {""}
        for column in [column for column in columns if to_snake_case(column) not in subgroups]:
            cells = study.read_column(column)
            if (cells == "").all():
                raise InputError(f"--by {column}: no file has that column for these scans; pass the manifest as --data")
            max_values = MAX_SUBGROUPS if study.has_patient_ids else 10  # else one patient could form a subgroup
            if (values := pool_rare_values(column, cells, study.patient_indices, max_values)) is None:
                raise InputError(
                    f"--by {column}: its values are ids or times, mostly belong to very few patients, or number over "
                    f"{max_values}. The report contains no ids, so use a column of broad groups"
                )
            subgroups[to_snake_case(column)] = column, values, set(values)
        rows = []
        for column, values, names in subgroups.values():
            for name in sorted(names):
                rows += [row | {"column": column, "value": name} for row in self.compute_metrics(values == name)]
        return rows

    def compute_operating_points(self, metric_rows: Sequence[Row]) -> list[Row]:
        """Return a row for each model and label with a threshold, which flags the scores at or above it."""
        points = []
        for metric_row in metric_rows:
            model, label = metric_row["model"], metric_row["label"]
            if label not in self.study.thresholds.get(model, {}):
                continue
            row: Row = dict(model=model, label=label)
            points.append(row)
            thresholds = self.study.thresholds[model][label][metric_row["mask"]]
            sample = metric_row["sample"]
            if not len(sample.y):
                row["note"] = "no operating point: no ground truth, or censoring that cannot be weighted"
            elif np.isnan(thresholds).any():
                row["note"] = "no threshold: no validation predictions with an event"
            else:
                row["threshold"] = np.median(np.unique(thresholds))
                flagged = sample.scores >= thresholds
                denominators = dict(sensitivity=sample.y, specificity=~sample.y, ppv=flagged, npv=~flagged)
                for name, mask in denominators.items():
                    row |= _flatten_interval(name, metrics.estimate_proportion(sample, flagged == sample.y, mask))
        return points

    def compute_agreement(self) -> list[Row]:
        """Return the readers' ICC for each label; one row named "all" if their scores are the same for every label."""
        labels = self.study.get_labels(*self.study.readers) if len(self.study.readers) > 1 else []
        ratings_by_label = {label: self.study.get_ratings(label) for label in labels}
        if len(labels) > 1 and len({ratings.tobytes() for _, ratings in ratings_by_label.values()}) == 1:
            ratings_by_label = {"all": ratings_by_label[labels[0]]}
        rows = []
        for label, (mask, ratings) in ratings_by_label.items():
            row: Row = dict(label=label, scans=len(ratings), readers=len(self.study.readers))
            for name, values in dict(icc=ratings, rank_icc=stats.rankdata(ratings, axis=0)).items():
                interval = metrics.estimate_icc(values, self.groups[mask], self.replicate_count, self.seed)
                row |= _flatten_interval(name, interval)
            rows.append(row)
        return rows


def is_identifying_name(column: str) -> bool:
    is_outcome_time = to_snake_case(column).replace("_", "").endswith(HOURS_SUFFIX.replace("_", ""))
    return is_outcome_time or bool(IDENTIFYING_NAME.search(to_snake_case(column)))


def is_identifying_column(column: str, cells: np.ndarray) -> bool:
    """Return whether the name is identifying, or over a third of the distinct values hold a date or a long number."""
    values = set(cells.tolist()) - {""}
    matching = [value for value in values if re.search(f"{DATE}|{SERIAL_NUMBER}", value, re.I)]
    return is_identifying_name(column) or len(matching) > len(values) / 3


def pool_rare_values(column: str, cells: np.ndarray, patients: np.ndarray, max_values: int) -> np.ndarray | None:
    """Replace values of fewer than MIN_PATIENTS patients with "(other)". Return None if the column is identifying."""
    patient_counts = Counter(value for value, _ in set(zip(cells.tolist(), patients.tolist(), strict=True)))
    rare = np.array([value != "" and patient_counts[value] < MIN_PATIENTS for value in cells.tolist()], bool)
    pooled = np.where(rare, "(other)", cells)
    mostly_rare = rare.sum() > (cells != "").sum() / 2  # as ids and names are
    return None if mostly_rare or len(set(pooled)) > max_values or is_identifying_column(column, cells) else pooled
