"""Compute a study's statistics, as the rows of the report's CSV files."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import metrics
from cohort.manifest import FINDINGS
from metrics import Bootstrap, Sample
from reporting import privacy
from reporting.study import Study, get_membership_mask
from utils.cli import InputError
from utils.tables import to_snake_case

Row = dict[str, Any]  # the CSV columns, plus the `mask` of its scans with known labels, `sample` and `bootstraps`

METRIC_COLUMNS = (
    "model label scans patients positives auc low high delong_low delong_high brier calibration_intercept "
    "calibration_slope undefined_resamples note auprc event_patients brier_low brier_high calibration_intercept_low "
    "calibration_intercept_high calibration_slope_low calibration_slope_high pooled_auc censored p_chance "
    "p_chance_holm observed_expected observed_expected_low observed_expected_high first_scan_auc first_scan_auc_low "
    "first_scan_auc_high unknown sites unweighted_auc"
).split()
CSV_COLUMNS = {
    "metrics.csv": METRIC_COLUMNS,
    "comparisons.csv": (
        "a b label scans difference low high p_bootstrap z_delong p_delong detectable_difference p_value p_holm sites"
    ).split(),
    "subgroups.csv": ["column", "value", *METRIC_COLUMNS],
    "operating_points.csv": (
        "model label threshold sensitivity specificity ppv npv sensitivity_low sensitivity_high specificity_low "
        "specificity_high ppv_low ppv_high npv_low npv_high note"
    ).split(),
    "agreement.csv": "label scans readers icc icc_low icc_high rank_icc rank_icc_low rank_icc_high".split(),
}
SIGNIFICANCE_LEVEL = 0.05
MAX_SUBGROUPS = 50
MIN_REPRESENTED_FRACTION = 0.75  # of the scans that the censoring weights must stand for
CENSORING_NOTE = "no AUC: over much of the score's range, nearly all scans are censored before the window ends"
NO_GROUND_TRUTH_NOTE = "no AUC: no ground truth"


class Estimate(NamedTuple):
    sample: Sample
    bootstraps: list[Bootstrap]  # of the whole sample, and then of each held-out site if it has several
    represented: float  # the fraction of the scans that the censoring weights stand for


def flatten_interval(name: str, interval: Sequence[float]) -> Row:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))


def _replace_with_site_summary(row: Row, value_column: str, p_column: str) -> None:
    """Where `row` covers several held-out sites, report their random-effects mean, and blank the pooled tests."""
    if summary := metrics.summarize_sites(row["bootstraps"][1:], are_aucs=value_column == "auc"):
        row |= dict.fromkeys("delong_low delong_high z_delong p_delong p_bootstrap detectable_difference".split())
        row[value_column], row["low"], row["high"] = summary.interval
        row[p_column], row["sites"] = summary.p_value, summary.site_count


def _adjust_over_labels(rows: Sequence[Row], p_column: str, adjusted_column: str) -> None:
    """Apply Holm's adjustment to the labels' p-values. That of their mean is a single test."""
    adjusted = metrics.adjust_holm([np.nan if row["label"] == "mean" else row[p_column] for row in rows])
    for row, p_value in zip(rows, adjusted.tolist(), strict=True):
        row[adjusted_column] = row.get(p_column, np.nan) if row["label"] == "mean" else p_value


@dataclass
class Analysis:
    study: Study
    unit: str  # the resampling unit: patient or scan
    replicate_count: int
    seed: int
    with_mean: bool
    _cache: dict[tuple[object, ...], Estimate] = field(default_factory=dict)

    def __post_init__(self) -> None:
        evaluated = np.any([self.study.get_evaluated_mask(model) for model in self.study.models], 0)
        anonymous = self.study.scan_ids[evaluated & (self.study.patient_ids == "")]
        if self.unit == "patient" and len(anonymous):
            raise InputError(
                f"{len(anonymous):,} scans, such as {anonymous[0]}, have no patient_id, and intervals resample "
                "patients. Add that column or pass the manifest as --data; if each patient has one scan, pass "
                "--resample scan"
            )

    def get_groups(self, mask: np.ndarray) -> np.ndarray:
        return self.study.patient_indices[mask] if self.unit == "patient" else np.flatnonzero(mask)

    def build_sample(self, model: str, label: str, mask: np.ndarray, models: Sequence[str]) -> tuple[Sample, float]:
        """Return the known scans in `mask`, in the folds of `models`, and the fraction that their weights stand for."""
        y, scores = self.study.y_true[label], self.study.scores[model][label]
        hours = self.study.observed_hours[label][mask]
        are_midpoints = not self.study.has_exact_hours[label][mask].any()
        weights = metrics.compute_censoring_weights(y[mask], hours, scores[mask], are_midpoints)
        represented = metrics.compute_represented_fraction(weights, hours)
        known = mask & ~np.isnan(y) & (represented >= MIN_REPRESENTED_FRACTION)
        se_factor = metrics.compute_cv_se_factor(self._count_folds(mask, models))
        groups, folds = self.get_groups(known), self.study.get_folds(known, models)
        return Sample(y[known], scores[known], groups, folds, weights[known[mask]], se_factor), represented

    def _count_folds(self, mask: np.ndarray, models: Sequence[str]) -> int:
        """Return the smallest number of outer folds, which needs the largest correction; 1 without cross-validation."""
        counts = {len(np.unique(self.study.run_indices[model][mask])) for model in models}
        return min(counts - {1}, default=1)

    def _estimate_auc(
        self, model: str, label: str, mask: np.ndarray, population: np.ndarray, models: Sequence[str]
    ) -> Estimate:
        """Bootstrap the AUC of `model` on `mask`, within the outer folds of `models`.

        Resamples are drawn from the groups in `population`, so that they are paired between labels and between models.
        """
        folds = self.study.get_folds(mask, models).tobytes(), self._count_folds(mask, models)
        key = model, label, np.packbits([mask, population]).tobytes(), folds
        if key not in self._cache:  # most comparisons reuse a model's scans
            sample, represented = self.build_sample(model, label, mask, models)
            groups = np.unique(self.get_groups(population))
            bootstrap = metrics.bootstrap_auc(sample, self.replicate_count, self.seed, groups)
            self._cache[key] = Estimate(sample, [bootstrap], represented)
        bootstraps = list(self._cache[key].bootstraps)
        for site in self.study.split_by_site(population, models):
            bootstraps += self._estimate_auc(model, label, mask & site, site, models).bootstraps[:1]
        return self._cache[key]._replace(bootstraps=bootstraps)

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
        scored = study.get_label_mask(label, model) & population
        sample, bootstraps, represented = self._estimate_auc(model, label, scored, population, [model])
        known = scored & ~np.isnan(study.y_true[label])
        y, patients = study.y_true[label][known], study.patient_indices[known]

        row: Row = dict(label=label, mask=known, sample=sample, bootstraps=bootstraps, represented=represented)
        row["scans"], row["positives"] = len(y), int(y.sum())
        is_finding = to_snake_case(label) in FINDINGS
        if len(y):
            row["unknown"] = int(np.isnan(study.observed_hours[label][scored & ~known]).sum())
            row["censored"] = None if is_finding else int(scored.sum()) - len(y) - row["unknown"]
        if study.has_patient_ids:
            row["patients"], row["event_patients"] = len(np.unique(patients)), len(np.unique(patients[y == 1]))
        pooled = Sample(sample.y, sample.scores, weights=sample.weights) if sample.folds.any() else sample
        row["auc"], row["pooled_auc"], row["auprc"] = sample.auc, pooled.auc, metrics.compute_auprc(sample)
        row["unweighted_auc"] = metrics.compute_auc(
            y, study.scores[model][label][known], study.get_folds(known, [model])
        )
        row["low"], row["high"] = metrics.compute_auc_interval(sample, bootstraps[0])
        row["delong_low"], row["delong_high"] = metrics.compute_delong_interval(sample)
        row["p_chance"] = metrics.compute_chance_p(sample, bootstraps[0])
        names = ["brier", "observed_expected", "calibration_intercept", "calibration_slope"]
        for name, interval in zip(names, metrics.compute_calibration(sample), strict=True):
            row |= flatten_interval(name, interval)

        # With a yes/no outcome, a patient's later scans may follow the event.
        if not is_finding and study.is_untimed(label) and row.get("patients", len(y)) < len(y):
            mask = study.select_first_scans(scored)
            first, first_bootstraps, _ = self._estimate_auc(model, label, mask, mask, [model])
            interval = metrics.Interval(first.auc, *metrics.compute_auc_interval(first, first_bootstraps[0]))
            summary = metrics.summarize_sites(first_bootstraps[1:], are_aucs=True)
            row |= flatten_interval("first_scan_auc", summary.interval if summary else interval)
        if note := self._explain_undefined_metrics(y, sample):
            row["note"] = note
        return row

    def _explain_undefined_metrics(self, y: np.ndarray, sample: Sample) -> str | None:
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
                row["difference"], row["p_value"] = difference.value, metrics.compute_t_test_p(difference)
                row["low"], row["high"] = metrics.compute_interval(difference)
                row["p_bootstrap"] = metrics.compute_percentile_p(difference)
                row["detectable_difference"] = metrics.compute_detectable_difference(difference)
                _replace_with_site_summary(row, "difference", "p_value")
            _adjust_over_labels(rows, "p_value", "p_holm")
            comparisons += [row | {"a": a, "b": b} for row in rows]
        return comparisons

    def _compare_on_label(self, a: str, b: str, label: str, population: np.ndarray) -> Row:
        scored = self.study.get_label_mask(label, a, b)
        sample_a, bootstraps_a, _ = self._estimate_auc(a, label, scored, population, [a, b])
        sample_b, bootstraps_b, _ = self._estimate_auc(b, label, scored, population, [a, b])
        known = scored & ~np.isnan(self.study.y_true[label])
        differences = list(map(Bootstrap.subtract_replicates, bootstraps_a, bootstraps_b))
        row: Row = dict(label=label, mask=known, scans=int(known.sum()), bootstraps=differences)
        row["z_delong"], row["p_delong"] = metrics.run_delong_test(sample_a, sample_b)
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

    def compute_subgroup_metrics(self, column: str) -> list[Row]:
        cells = self.study.read_column(column)
        if (cells == "").all():
            raise InputError(f"--by {column}: no file has that column for these scans; pass the manifest as --data")
        # Without patient ids, one patient's scans could form a subgroup.
        max_values = MAX_SUBGROUPS if self.study.has_patient_ids else 10
        values = privacy.pool_rare_values(column, cells, self.study.patient_indices, max_values)
        if values is None:
            raise InputError(
                f"--by {column}: its values are ids or times, mostly belong to very few patients, or number over "
                f"{max_values}. The report contains no ids, so use a column of broad groups"
            )
        return self._compute_metrics_by_value(column, values, set(values))

    def compute_site_metrics(self) -> list[Row]:
        """Return subgroup rows for the outer folds of sweeps with --outer-column."""
        rows_by_column: dict[str, list[Row]] = {}
        for model, runs in self.study.models.items():
            column, sites = runs[0].sweep_config.get("outer_column"), runs[0].sweep_config.get("outer_values")
            if column and sites and column not in rows_by_column:
                run_indices = self.study.run_indices[model]  # -1, for a scan in no fold, selects the final ""
                cells = np.array([*(str(sites[run.outer_fold]) for run in runs), ""], object)[run_indices]
                values = privacy.pool_rare_values(column, cells, self.study.patient_indices, MAX_SUBGROUPS + 1)
                if values is None:
                    values = np.array([*(f"outer-{run.outer_fold}" for run in runs), ""], object)[run_indices]
                rows_by_column[column] = self._compute_metrics_by_value(column, values, set(values) - {""})
        return list(itertools.chain(*rows_by_column.values()))

    def _compute_metrics_by_value(self, column: str, cells: np.ndarray, values: set[str]) -> list[Row]:
        rows = []
        for value in sorted(values):
            subset = get_membership_mask(cells, {value})
            rows += [row | {"column": column, "value": value} for row in self.compute_metrics(subset)]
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
            sample, thresholds = metric_row["sample"], self.study.thresholds[model][label][metric_row["mask"]]
            if not len(sample.y):
                row["note"] = "no operating point: no ground truth, or censoring that cannot be weighted"
            elif np.isnan(thresholds).any():
                row["note"] = "no threshold: no validation predictions with an event"
            else:
                row["threshold"] = np.median(np.unique(thresholds))
                flagged = sample.scores >= thresholds
                denominators = dict(sensitivity=sample.y, specificity=~sample.y, ppv=flagged, npv=~flagged)
                for name, mask in denominators.items():
                    row |= flatten_interval(name, metrics.estimate_proportion(sample, flagged == sample.y, mask))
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
                interval = metrics.estimate_icc(values, self.get_groups(mask), self.replicate_count, self.seed)
                row |= flatten_interval(name, interval)
            rows.append(row)
        return rows
