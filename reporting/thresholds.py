"""Choose each model's thresholds for --sensitivity, on validation patients whom it does not score."""

import numpy as np

import metrics
from cohort import follow_up
from cohort.predictions import PredictionTable, read_predictions
from reporting import leakage
from reporting.study import Study, find_manifest_rows, get_membership_mask
from utils.cli import InputError
from utils.tables import Table


def select_thresholds(study: Study, sensitivity: float) -> None:
    """Set `study.thresholds`, with one threshold for each run and label."""
    for model, runs in study.models.items():
        study.thresholds[model] = {label: study.make_nan_array() for label in study.get_labels(model)}
        for run_index, run in enumerate(runs):
            scored = study.get_scored_mask(model) & (study.run_indices[model] == run_index)
            is_declared = leakage.has_declaration(study, model, run)
            anonymous = set() if is_declared else set(study.scan_ids[scored & (study.patient_ids == "")])
            manifest = study.origin_manifest if run.has_external_predictions else study.manifest
            events = {label: [np.empty((2, 0))] for label in study.thresholds[model]}
            for directory in run.validation_directories:
                file = read_predictions(directory / "val.csv")
                usable = leakage.get_unscored_mask(study, scored, file.patients or file.scans, is_declared)
                usable &= ~get_membership_mask(file.scans, anonymous)
                rows = find_manifest_rows(manifest, file.scans)
                for label in events:
                    events[label].append(_weight_events(file, label, usable, manifest, rows))
            for label, thresholds in study.thresholds[model].items():
                thresholds[scored] = metrics.find_threshold(sensitivity, *np.hstack(events[label]))
    if all(np.isnan(values).all() for by_label in study.thresholds.values() for values in by_label.values()):
        raise InputError(
            "--sensitivity needs validation predictions with an event, and there are none among the patients "
            "who are not scored. Pass a sweep, or a run with a validation split; or for predictions "
            "made later or at another site, name the run and its manifest with --origin"
        )


def _weight_events(
    file: PredictionTable, label: str, usable: np.ndarray, manifest: Table | None, manifest_rows: np.ndarray
) -> np.ndarray:
    """Return [2, events]: the score and the censoring weight of each `usable` scan of `file` that is positive."""
    y, scores = file.read_ground_truth(label), file.read_scores(label)
    if y is None or scores is None:
        return np.empty((2, 0))
    hours = follow_up.read_observed_hours(file.table, label)
    are_midpoints = not follow_up.has_exact_times(file.table, label)
    if are_midpoints and manifest and follow_up.has_exact_times(manifest, label) and (manifest_rows >= 0).all():
        hours = follow_up.read_observed_hours(manifest, label)[manifest_rows]
        are_midpoints = False
    weights = metrics.compute_censoring_weights(y[usable], hours[usable], scores[usable], are_midpoints)
    return np.array([scores[usable], weights])[:, y[usable] == 1]
