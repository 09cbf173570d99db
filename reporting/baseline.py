"""Fit the no-image baseline: a logistic regression on manifest columns, for the models' training patients."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import metrics
from cohort import clinical, follow_up
from cohort.manifest import check_clinical_names, get_lateral_mask
from cohort.splits import FOLDS
from reporting import leakage, origin, privacy
from reporting.study import Study
from utils.cli import InputError
from utils.tables import Table, encode_ids, to_snake_case

NAME = "baseline"


def add_baseline(study: Study, columns: Sequence[str], sensitivity: float | None) -> None:
    """For each label, mirror the splits of the model that scores the most scans, with one fit for each of its runs."""
    assert study.manifest is not None
    if NAME in study.scores:
        raise InputError(f"--baseline adds a model named '{NAME}'; give yours another name with NAME=FILE")
    check_clinical_names(study.manifest, columns, [*study.y_true, *filter(privacy.is_identifying_name, columns)])
    absent = study.scan_ids[(study.manifest_rows < 0) & study.get_labelled_mask()]
    if len(absent):
        raise InputError(f"--baseline: {study.manifest.path} lacks {len(absent):,} scored scans, such as {absent[0]}")
    manifest = _add_earlier_scan_counts(study.manifest, columns)
    scores: dict[str, np.ndarray] = defaultdict(study.make_nan_array)
    thresholds: dict[str, np.ndarray] = defaultdict(study.make_nan_array)
    models, run_indices = study.models, []
    scan_counts = {model: study.get_evaluated_mask(model).sum() for model in models}

    for model in sorted(models, key=lambda name: (-scan_counts[name], models[name][0].directory is None)):
        runs, source = models[model], manifest
        if runs[0].has_external_predictions and study.origin_manifest is not None:
            source = _add_earlier_scan_counts(study.origin_manifest, columns)
        labels = [label for label in study.get_labels(model) if label in source and label not in scores]
        if not labels:
            continue
        run_indices.append(study.run_indices[model])
        if model in study.site_models:
            study.site_models.add(NAME)
        y_by_label = {label: source.read_flags(label, uncertain=np.nan) for label in labels}
        hours_by_label = {label: follow_up.read_observed_hours(source, label) for label in labels}
        patients = encode_ids(source["patient_id"])
        for run_index, run in enumerate(runs):
            scored = study.get_scored_mask(model) & (study.run_indices[model] == run_index) & (study.manifest_rows >= 0)
            if not scored.any():
                continue
            train = origin.get_training_mask(source, run, study.infer_task(model, run))
            is_declared = source is not manifest and leakage.has_declaration(study, model, run)
            train &= leakage.get_unscored_mask(study, scored, source["patient_id"], is_declared)
            if not train.any():
                raise InputError(
                    f"--baseline: every patient of {source.path} is scored or held out, so none is left to train on. "
                    "For a model from another site, name its run and that site's manifest with --origin"
                )
            inputs = clinical.describe_columns(source, columns, np.flatnonzero(train))
            rows = study.manifest_rows[scored]
            if source is not manifest:
                patient_count = len(set(study.patient_indices[scored]))
                clinical.check_training_ranges(manifest, inputs, rows, patient_count, subject="the baseline")
            source_values = clinical.encode_columns(source, inputs).astype(float)
            scored_values = clinical.encode_columns(manifest, inputs)[rows].astype(float)
            for label, y in y_by_label.items():
                known = train & ~np.isnan(y)
                if not known.any():
                    continue
                pipeline = make_pipeline(SimpleImputer(add_indicator=True, keep_empty_features=True), StandardScaler())
                x = pipeline.fit_transform(source_values[known])
                weights = np.ones(len(x))
                if not np.isnan(hours_by_label[label][train & ~known]).all():  # censoring may depend on the risk
                    risks = _fit_and_predict(x, y[known], weights, pipeline.transform(source_values[train]))
                    hours, are_midpoints = hours_by_label[label][train], not follow_up.has_exact_times(source, label)
                    weights = metrics.compute_censoring_weights(y[train], hours, risks, are_midpoints)[known[train]]
                risks = _fit_and_predict(x, y[known], weights, np.vstack([x, pipeline.transform(scored_values)]))
                training_risks, scores[label][scored] = np.split(risks, [len(x)])
                if sensitivity:
                    # A category's risk differs a little from fit to fit, so a fold's threshold could lie just above a
                    # whole category of the final fit. Transfer the number of unflagged scans instead.
                    count = _count_unflagged_scans(sensitivity, x, y[known], weights, patients[known])
                    thresholds[label][scored] = np.nan if count is None else np.sort(training_risks)[count]
    if not scores:
        raise InputError(f"--baseline: no training scan in the manifest has a known {' or '.join(study.labels)}")
    study.scores[NAME], study.thresholds[NAME] = dict(scores), dict(thresholds)
    study.run_indices[NAME] = np.max(run_indices, 0)


def _add_earlier_scan_counts(manifest: Table, columns: Sequence[str]) -> Table:
    """Add the column `earlier_films`: the patient's number of strictly earlier frontal scans, a proxy for severity."""
    if "earlier_films" in manifest or "earlier_films" not in map(to_snake_case, columns):
        return manifest
    hours = manifest.read_numbers("hours") if "hours" in manifest else np.full(len(manifest), np.nan)
    patients = manifest["patient_id"]
    frontal_hours = defaultdict(list)  # sorted, for each patient
    ordered = np.argsort(hours)
    for row in ordered[~(get_lateral_mask(manifest) | np.isnan(hours))[ordered]]:
        frontal_hours[patients[row]].append(hours[row])
    # No time is below NaN, so a scan without a time counts 0.
    counts = [bisect.bisect_left(frontal_hours[patient], hour) for patient, hour in zip(patients, hours, strict=True)]
    return manifest.replace_columns(manifest.columns | {"earlier_films": list(map(str, counts))})


def _fit_and_predict(x: np.ndarray, y: np.ndarray, weights: np.ndarray, x_new: np.ndarray) -> np.ndarray:
    """Fit to `x` and `y`, and return the risks of `x_new`."""
    if len(np.unique(y)) < 2:
        return np.full(len(x_new), y.mean())
    risks = LogisticRegression(max_iter=1000).fit(x, y, weights).predict_proba(x_new)[:, 1]
    return risks.round(12)  # equal inputs must tie, regardless of floating-point summation order


def _count_unflagged_scans(
    sensitivity: float, x: np.ndarray, y: np.ndarray, weights: np.ndarray, patients: np.ndarray
) -> int | None:
    """Return the number of training scans below the threshold that reaches `sensitivity` in cross-validation."""
    patients = np.unique(patients, return_inverse=True)[1]
    if patients.max() == 0 or not y.any():
        return None
    by_outcome = np.argsort(np.bincount(patients, y) > 0, kind="stable")
    folds = (np.argsort(by_outcome) % FOLDS)[patients]  # round-robin assignment stratifies the folds
    risks = np.empty(len(y))
    for k in np.unique(folds):
        risks[folds == k] = _fit_and_predict(x[folds != k], y[folds != k], weights[folds != k], x[folds == k])
    return int(np.sum(risks < metrics.find_threshold(sensitivity, risks[y == 1], weights[y == 1])))
