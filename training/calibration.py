"""Fit a slope and an intercept to the log odds of each label of a stored model, for --mode calibrate."""

from typing import Any

import numpy as np
import torch

import metrics
from training.validation import Evaluator

MIN_PATIENTS_FOR_SLOPE = 20  # in each class


@torch.no_grad()
def fit_calibration(evaluator: Evaluator) -> dict[str, Any]:
    """Fit the training split, and return what was done. Scans without a label still count in the censoring weights."""
    head = evaluator.model.head
    rows = np.flatnonzero(evaluator.dataset.split == "train")
    train = evaluator.dataset.scans.select_rows(rows)
    log_odds = head.compute_bounded_log_odds(evaluator.compute_logits(rows)).cpu().numpy()
    for i, label in enumerate(train.labels):
        is_known = ~np.isnan(train.y[:, i])
        if not is_known.any():
            print(f"{label:>28}  unchanged: no training scan has this label")
            continue
        weights = train.compute_censoring_weights(i, log_odds[:, i])
        y, patients = train.y[is_known, i], train.patient_ids[is_known]
        has_slope = all(len(set(patients[y == value])) >= MIN_PATIENTS_FOR_SLOPE for value in (0, 1))
        slope, intercept = metrics.fit_recalibration(log_odds[is_known, i], y, weights[is_known], has_slope)
        head.calibration_slope[i], head.calibration_intercept[i] = slope, intercept
        print(f"{label:>28}  slope {slope:.2f}  intercept {intercept:+.2f}")
    summary = {"initialization": "calibration", "regression_solved": False}
    return summary | {"stored_labels": train.labels, "stored_classifier_note": None}
