"""A study's statistics, as the rows of the report's CSV files."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

import metrics
from cohort.manifest import FINDINGS
from cohort.predictions import read_predictions
from metrics import Bootstrap, Sample
from reporting import privacy, readers
from reporting.study import RunsByModel, Study, get_membership_mask
from utils.cli import InputError
from utils.tables import to_snake_case

Row = dict[str, Any]  # the CSV columns, plus the `mask` of its scans with known labels, its `sample` and `bootstrap`

METRIC_COLUMNS = (
    "model label scans patients positives auc low high delong_low delong_high brier calibration_intercept "
    "calibration_slope undefined_resamples note auprc event_patients brier_low brier_high calibration_intercept_low "
    "calibration_intercept_high calibration_slope_low calibration_slope_high pooled_auc censored p_chance "
    "p_chance_holm observed_expected observed_expected_low observed_expected_high first_scan_auc first_scan_auc_low "
    "first_scan_auc_high"
).split()
CSV_COLUMNS = {
    "metrics.csv": METRIC_COLUMNS,
    "comparisons.csv": (
        "a b label scans difference low high p_bootstrap z_delong p_delong detectable_difference p_value p_holm"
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
CENSORING_NOTE = "no AUC: in part of the score's range nearly all scans are censored, so they cannot be weighted"


def flatten_interval(name: str, interval: Sequence[float]) -> Row:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))


@dataclass
class Analysis:
    study: Study
    unit: str  # the resampling unit: patient or scan
    replicate_count: int
    seed: int
    with_mean: bool
    _cache: dict[tuple[str, str, bytes, float], tuple[Sample, Bootstrap]] = field(default_factory=dict)

    def get_groups(self, mask: np.ndarray) -> np.ndarray:
        return self.study.patient_indices[mask] if self.unit == "patient" else np.flatnonzero(mask)

    def get_se_factor(self, mask: np.ndarray, *models: str) -> float:
        """The largest correction for cross-validation that any of `models` needs on the scans in `mask`."""
        fold_counts = [len(np.unique(self.study.run_indices[model][mask])) for model in models]
        return max(map(metrics.compute_cv_se_factor, fold_counts))

    def _estimate_auc(self, model: str, label: str, mask: np.ndarray, se_factor: float) -> tuple[Sample, Bootstrap]:
        """The sample of the scans in `mask` with a known label, weighted for the censored ones, and its bootstrap.

        The sample is empty if the weights cannot be estimated. Cached, since most comparisons reuse a model's scans.
        """
        key = (model, label, mask.tobytes(), se_factor)
        if key not in self._cache:
            y, scores = self.study.y_true[label], self.study.scores[model][label]
            hours, are_midpoints = self.study.observed_hours[label]
            weights = metrics.compute_censoring_weights(y[mask], hours[mask], scores[mask], are_midpoints)
            known = mask & ~np.isnan(y)
            if not metrics.has_enough_follow_up(weights, hours[mask]):
                known[:] = False
            groups, folds = self.get_groups(known), self.study.get_folds(known)
            sample = Sample(y[known], scores[known], groups, folds, weights[known[mask]], se_factor)
            bootstrap = metrics.bootstrap_auc(sample, self.replicate_count, self.seed)
            self._cache[key] = sample, bootstrap
        return self._cache[key]

    def compute_metrics(self, subset: np.ndarray | bool = True) -> list[Row]:
        """A row for each model and label, on all scans in `subset` that the model scored."""
        metric_rows = []
        for model in self.study.scores:
            rows = [self._compute_label_metrics(model, label, subset) for label in self.study.get_labels(model)]
            for row, adjusted in zip(rows, metrics.adjust_holm([row["p_chance"] for row in rows]), strict=True):
                row["p_chance_holm"] = adjusted
            if mean := self._average_labels(rows):
                mean["auc"] = mean["bootstrap"].value
                mean["low"], mean["high"] = metrics.compute_interval(mean["bootstrap"], minimum=0)
                rows.append(mean)
            for row in rows:
                if len(row["bootstrap"].defined):
                    row["undefined_resamples"] = self.replicate_count - len(row["bootstrap"].defined)
                metric_rows.append(row | {"model": model})
        return metric_rows

    def _compute_label_metrics(self, model: str, label: str, subset: np.ndarray | bool) -> Row:
        study = self.study
        scored = study.get_label_mask(label, model) & subset
        se_factor = self.get_se_factor(scored, model)
        sample, bootstrap = self._estimate_auc(model, label, scored, se_factor)
        known = scored & ~np.isnan(study.y_true[label])
        y, patients = study.y_true[label][known], study.patient_indices[known]

        row: Row = dict(label=label, mask=known, sample=sample, bootstrap=bootstrap)
        row["scans"], row["positives"] = len(y), int(y.sum())
        if len(y) and to_snake_case(label) not in FINDINGS:
            row["censored"] = int(scored.sum()) - len(y)
        if study.has_patient_ids:
            row["patients"], row["event_patients"] = len(np.unique(patients)), len(np.unique(patients[y == 1]))
        row["auc"], row["pooled_auc"] = sample.auc, Sample(sample.y, sample.scores, weights=sample.weights).auc
        row["low"], row["high"] = metrics.compute_auc_interval(sample, bootstrap)
        row["delong_low"], row["delong_high"] = metrics.compute_delong_interval(sample)
        row["p_chance"], row["auprc"] = metrics.compute_chance_p(sample, bootstrap), metrics.compute_auprc(sample)
        names = ["brier", "observed_expected", "calibration_intercept", "calibration_slope"]
        for name, interval in zip(names, metrics.compute_calibration(sample), strict=True):
            row |= flatten_interval(name, interval)

        # With a yes/no outcome, a patient's later scans may follow the event.
        if to_snake_case(label) not in FINDINGS and study.is_untimed(label) and len(set(patients)) < len(patients):
            first, first_bootstrap = self._estimate_auc(model, label, study.select_first_scans(scored), se_factor)
            limits = metrics.compute_auc_interval(first, first_bootstrap)
            row |= flatten_interval("first_scan_auc", [first.auc, *limits])
        if note := self._explain_undefined_metrics(y, sample):
            row["note"] = note
        return row

    def _explain_undefined_metrics(self, y: np.ndarray, sample: Sample) -> str | None:
        if not len(y):
            return "no AUC: no ground truth"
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
        """A row for each pair of models and each label, on the scans that both scored."""
        comparisons = []
        for a, b in itertools.combinations(self.study.scores, 2):
            rows = [self._compare_on_label(a, b, label) for label in self.study.get_labels(a, b)]
            adjusted = metrics.adjust_holm([metrics.compute_t_test_p(row["bootstrap"]) for row in rows]).tolist()
            if mean := self._average_labels(rows):
                rows.append(mean)
                adjusted.append(metrics.compute_t_test_p(mean["bootstrap"]))  # a single test
            for row, p_holm in zip(rows, adjusted, strict=True):
                difference = row["bootstrap"]
                row["low"], row["high"] = metrics.compute_interval(difference)
                row["p_bootstrap"] = metrics.compute_percentile_p(difference)
                row["p_value"], row["p_holm"] = metrics.compute_t_test_p(difference), p_holm
                row["detectable_difference"] = metrics.compute_detectable_difference(difference)
                comparisons.append(row | {"a": a, "b": b, "difference": difference.value})
        return comparisons

    def _compare_on_label(self, a: str, b: str, label: str) -> Row:
        scored = self.study.get_label_mask(label, a, b)
        se_factor = self.get_se_factor(scored, a, b)
        sample_a, bootstrap_a = self._estimate_auc(a, label, scored, se_factor)
        sample_b, bootstrap_b = self._estimate_auc(b, label, scored, se_factor)
        known = scored & ~np.isnan(self.study.y_true[label])
        difference = bootstrap_a.subtract_replicates(bootstrap_b)
        row: Row = dict(label=label, mask=known, scans=int(known.sum()), bootstrap=difference)
        row["z_delong"], row["p_delong"] = metrics.run_delong_test(sample_a, sample_b)
        return row

    def _average_labels(self, label_rows: Sequence[Row]) -> Row | None:
        """The mean over the labels that have an interval, if `with_mean` is set."""
        usable = [row for row in label_rows if len(row["bootstrap"].defined)]
        if not (self.with_mean and usable):
            return None
        values, replicates, sizes = zip(*(row["bootstrap"] for row in usable), strict=True)
        mean: Row = dict(label="mean", scans=int(np.any([row["mask"] for row in usable], 0).sum()))
        mean_replicates = np.mean(replicates, 0)
        # The labels' replicates are paired only if every label resampled the same patients.
        if len({np.unique(self.get_groups(row["mask"])).tobytes() for row in usable}) > 1:
            mean["note"] = f"no interval: the labels are known for different {self.unit}s"
            mean_replicates[:] = np.nan
        return mean | {"bootstrap": Bootstrap(float(np.mean(values)), mean_replicates, float(np.median(sizes)))}

    def compute_subgroup_metrics(self, column: str) -> list[Row]:
        cells = self.study.read_column(column)
        if (cells == "").all():
            raise InputError(f"--by {column}: no file has that column for these scans; pass the manifest as --data")
        # Without patient ids, one patient's scans could form a subgroup.
        max_values = MAX_SUBGROUPS if self.study.has_patient_ids else 10
        values = privacy.pool_rare_values(column, cells, self.study.patient_indices, max_values)
        if values is None:
            raise InputError(
                f"--by {column}: its values are ids or dates, mostly belong to very few patients, or number over "
                f"{max_values}. The report contains no ids, so use a column of broad groups"
            )
        return self._compute_metrics_by_value(column, values, set(values))

    def compute_site_metrics(self, models: RunsByModel) -> list[Row]:
        """Subgroup rows for the outer folds of sweeps with --outer-column."""
        rows_by_column: dict[str, list[Row]] = {}
        for model, [run, *_] in models.items():
            column, sites = run.sweep_config.get("outer_column"), run.sweep_config.get("outer_values")
            if column and sites and column not in rows_by_column:
                run_indices = self.study.run_indices[model]  # -1, for a scan in no fold, selects the final ""
                cells = np.array([*map(str, sites), ""], object)[run_indices]
                values = privacy.pool_rare_values(column, cells, self.study.patient_indices, MAX_SUBGROUPS + 1)
                if values is None:
                    values = np.array([*(f"outer-{k}" for k in range(len(sites))), ""], object)[run_indices]
                rows_by_column[column] = self._compute_metrics_by_value(column, values, set(values) - {""})
        return list(itertools.chain(*rows_by_column.values()))

    def _compute_metrics_by_value(self, column: str, cells: np.ndarray, values: set[str]) -> list[Row]:
        rows = []
        for value in sorted(values):
            subset = get_membership_mask(cells, {value})
            rows += [row | {"column": column, "value": value} for row in self.compute_metrics(subset)]
        return rows

    def compute_operating_points(self, metric_rows: Sequence[Row]) -> list[Row]:
        """A scan is flagged where its score is at or above its threshold."""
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

    def compute_agreement(self, reader_names: Sequence[str]) -> list[Row]:
        """The readers' ICC for each label; one row named "all" if their scores are the same for every label."""
        labels = self.study.get_labels(*reader_names) if len(reader_names) > 1 else []
        ratings_by_label = {label: readers.get_ratings(self.study, reader_names, label) for label in labels}
        if len(labels) > 1 and len({ratings.tobytes() for _, ratings in ratings_by_label.values()}) == 1:
            ratings_by_label = {"all": ratings_by_label[labels[0]]}
        rows = []
        for label, (mask, ratings) in ratings_by_label.items():
            row: Row = dict(label=label, scans=len(ratings), readers=len(reader_names))
            for name, values in dict(icc=ratings, rank_icc=stats.rankdata(ratings, axis=0)).items():
                interval = metrics.estimate_icc(values, self.get_groups(mask), self.replicate_count, self.seed)
                row |= flatten_interval(name, interval)
            rows.append(row)
        return rows


def select_thresholds(study: Study, models: RunsByModel, sensitivity: float) -> None:
    """Set `study.thresholds` from each run's validation scans, excluding the patients that it is evaluated on."""
    for model, runs in models.items():
        study.thresholds[model] = {label: study.make_nan_array() for label in study.get_labels(model)}
        for run_index, run in enumerate(runs):
            scored = study.get_scored_mask(model) & (study.run_indices[model] == run_index)
            held_out = study.get_held_out_patients(run, scored)
            anonymous = set(study.scan_ids[scored & (study.patient_ids == "")])  # matched by scan_id instead
            event_scores: dict[str, list[float]] = {label: [] for label in study.thresholds[model]}
            for directory in run.validation_directories:
                file = read_predictions(directory / "val.csv")
                excluded = get_membership_mask(file.patients or file.scans, held_out)
                excluded |= get_membership_mask(file.scans, anonymous)
                for label in event_scores:
                    y, scores = file.read_ground_truth(label), file.read_scores(label)
                    if y is not None and scores is not None:
                        event_scores[label].extend(scores[~excluded & (y == 1)])
            for label, thresholds in study.thresholds[model].items():
                thresholds[scored] = metrics.find_threshold(sensitivity, np.array(event_scores[label]))
    if all(np.isnan(values).all() for by_label in study.thresholds.values() for values in by_label.values()):
        raise InputError(
            "--sensitivity needs validation predictions with an event, and there are none among the patients "
            "who are not scored. Pass a sweep, or a run with a validation split; or for predictions "
            "made later or at another site, name the run and its manifest with --origin"
        )
