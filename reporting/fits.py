"""Fit the models' thresholds and the no-image baseline, each on patients whom it does not score."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import metrics
from cohort import clinical
from cohort.labels import has_exact_times, read_observed_hours
from cohort.manifest import check_clinical_names, draw_folds, get_lateral_mask
from cohort.predictions import PredictionTable, read_predictions
from reporting import origin
from reporting.analysis import is_identifying_name
from reporting.study import BASELINE, Study, find_rows
from utils.cli import InputError
from utils.tables import Table, get_membership_mask, group_values, to_snake_case


def select_thresholds(study: Study, sensitivity: float) -> None:
    """Set `study.thresholds`, with one threshold for each run and label."""
    study.sensitivity = sensitivity
    for model, runs in study.models.items():
        study.thresholds[model] = {label: study.make_array() for label in study.get_labels(model)}
        is_declared = origin.has_declaration(study, model)
        manifest = study.origin_manifest if runs[0].is_external else study.manifest
        for run_index, run in enumerate(runs):
            scored = study.get_scored_mask(model) & (study.run_indices[model] == run_index)
            anonymous = set() if is_declared else set(study.scan_ids[scored & (study.patient_ids == "")])
            events = {label: [np.empty((2, 0))] for label in study.thresholds[model]}
            for file in map(read_predictions, run.validation_files):
                usable = origin.get_unscored_mask(study, scored, file.patients or file.scans, is_declared)
                usable &= ~get_membership_mask(file.scans, anonymous)
                for label in [label for label in events if label in file.table]:
                    events[label].append(_weight_events(file, label, usable, manifest))
            for label, thresholds in study.thresholds[model].items():
                thresholds[scored] = metrics.find_threshold(sensitivity, *np.hstack(events[label]))
    if all(np.isnan(values).all() for by_label in study.thresholds.values() for values in by_label.values()):
        raise InputError(
            "--sensitivity needs validation predictions with an event, of patients who are not scored. Pass a sweep "
            "or a run with a validation split; for a predictions file, name its run and manifest with --origin"
        )


def _weight_events(file: PredictionTable, label: str, usable: np.ndarray, manifest: Table | None) -> np.ndarray:
    """Return [2, events]: the score and the censoring weight of each `usable` scan of `file` that is positive."""
    y, scores = file.table.read_flags(label)[usable], file.read_scores(label)[usable]
    source = file.table  # of the follow-up times
    if manifest and has_exact_times(manifest, label) and not has_exact_times(source, label):
        source = manifest if (find_rows(manifest, file.scans) >= 0).all() else source
    hours = read_observed_hours(source, label)[find_rows(source, file.scans)][usable]
    weights = metrics.compute_censoring_weights(y, hours, scores, not has_exact_times(source, label))
    return np.array([scores, weights])[:, y == 1]


def add_baseline(study: Study, columns: Sequence[str]) -> None:
    """For each label, mirror the splits of the model that scores the most scans, with one fit for each of its runs."""
    assert study.manifest is not None
    if BASELINE in study.scores:
        raise InputError(f"--baseline adds a model named '{BASELINE}'; give yours another name with NAME=FILE")
    check_clinical_names(study.manifest, columns, [*study.y_true, *filter(is_identifying_name, columns)])
    if len(absent := study.scan_ids[(study.manifest_rows < 0) & study.get_scored_mask(*study.models)]):
        raise InputError(f"--baseline: {study.manifest.path} lacks {len(absent):,} scored scans, such as {absent[0]}")
    manifest = _add_earlier_scan_counts(study.manifest, columns)
    study.baseline_columns = columns
    scores = study.scores[BASELINE] = defaultdict(study.make_array)
    thresholds = study.thresholds[BASELINE] = defaultdict(study.make_array)
    study.run_indices[BASELINE] = study.make_array(-1)

    models = sorted(study.models, key=lambda name: study.models[name][0].directory is None)  # a run wins a tie
    for model in sorted(models, key=lambda name: -study.get_evaluated_mask(name).sum()):
        source = manifest  # of the training scans
        if study.models[model][0].is_external and study.origin_manifest is not None:
            source = _add_earlier_scan_counts(study.origin_manifest, columns)
        labels = [label for label in study.get_labels(model) if label in source and label not in scores]
        if not labels:
            continue
        study.run_indices[BASELINE] = np.maximum(study.run_indices[BASELINE], study.run_indices[model])
        if model in study.site_models:
            study.site_models.add(BASELINE)
        is_declared = source is not manifest and origin.has_declaration(study, model)
        for run_index in np.unique(study.run_indices[model][study.get_scored_mask(model)]):
            scored = study.get_scored_mask(model) & (study.run_indices[model] == run_index)
            train = origin.get_training_mask(source, study.models[model][run_index], study.infer_task(model))
            train &= origin.get_unscored_mask(study, scored, source["patient_id"], is_declared)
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
            x_train = clinical.encode_columns(source, inputs)[train].astype(float)
            x_scored = clinical.encode_columns(manifest, inputs)[rows].astype(float)
            for label in [label for label in labels if f"{label}_score" in study.files[model][run_index].table]:
                if fit := _fit_label(source, label, train, x_train, x_scored, study.sensitivity):
                    scores[label][scored], thresholds[label][scored] = fit
    if not scores:
        raise InputError(f"--baseline: no training scan in the manifest has a known {' or '.join(study.labels)}")


def _fit_label(
    source: Table, label: str, train: np.ndarray, x_train: np.ndarray, x_scored: np.ndarray, sensitivity: float | None
) -> tuple[np.ndarray, float] | None:
    """Fit to the rows `train` of `source`. Return the risks of `x_scored` and a threshold; None without labels."""
    y = source.read_flags(label, uncertain=np.nan)[train]
    known = ~np.isnan(y)
    if not known.any():
        return None
    pipeline = make_pipeline(SimpleImputer(add_indicator=True, keep_empty_features=True), StandardScaler())
    x = pipeline.fit_transform(x_train[known])
    weights = np.ones(len(x))
    hours = read_observed_hours(source, label)[train]
    if not np.isnan(hours[~known]).all():  # censoring may depend on the risk
        risks = _fit_and_predict(x, y[known], weights, pipeline.transform(x_train))
        are_midpoints = not has_exact_times(source, label)
        weights = metrics.compute_censoring_weights(y, hours, risks, are_midpoints)[known]
    y = y[known]
    risks = _fit_and_predict(x, y, weights, pipeline.transform(x_scored))
    patients = np.array(source["patient_id"], object)[train][known].tolist()
    if not (sensitivity and len(set(patients)) > 1 and y.any()):
        return risks, np.nan

    folds = draw_folds(patients, y)
    fold_risks = np.empty(len(y))
    for k in np.unique(folds):
        fold_risks[folds == k] = _fit_and_predict(x[folds != k], y[folds != k], weights[folds != k], x[folds == k])
    # A category's risk differs a little from fit to fit, so the folds' threshold could lie just above a whole category
    # of the final fit. Transfer the number of unflagged scans instead.
    unflagged_count = np.sum(fold_risks < metrics.find_threshold(sensitivity, fold_risks[y == 1], weights[y == 1]))
    return risks, float(np.sort(_fit_and_predict(x, y, weights, x))[unflagged_count])


def _add_earlier_scan_counts(manifest: Table, columns: Sequence[str]) -> Table:
    """Add the column `earlier_films`: the patient's number of strictly earlier frontal scans, a proxy for severity."""
    if "earlier_films" in manifest or "earlier_films" not in map(to_snake_case, columns):
        return manifest
    hours = manifest.read_numbers("hours") if "hours" in manifest else np.full(len(manifest), np.nan)
    patients = manifest["patient_id"]
    ordered = np.argsort(hours)
    frontal_rows = ordered[~(get_lateral_mask(manifest) | np.isnan(hours))[ordered]]
    frontal_hours = group_values((patients[row], hours[row]) for row in frontal_rows)  # sorted, for each patient
    # No time is below NaN, so a scan without a time counts 0.
    counts = [bisect.bisect_left(frontal_hours[patient], hour) for patient, hour in zip(patients, hours, strict=True)]
    return manifest.replace_columns(manifest.columns | {"earlier_films": list(map(str, counts))})


def _fit_and_predict(x: np.ndarray, y: np.ndarray, weights: np.ndarray, x_new: np.ndarray) -> np.ndarray:
    """Fit to `x` and `y`, and return the risks of `x_new`."""
    if len(np.unique(y)) < 2:
        return np.full(len(x_new), y.mean())
    risks = LogisticRegression(max_iter=1000).fit(x, y, weights).predict_proba(x_new)[:, 1]
    return risks.round(12)  # equal inputs must tie, regardless of floating-point summation order
