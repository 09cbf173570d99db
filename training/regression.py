"""Fit a classifier without gradient steps: by an L2 regression on the model's own loss, or by recalibration.

All labels and all folds of a regression are one L-BFGS problem. It is solved in the principal axes of the features,
scaled by their curvature, where a few steps converge.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import metrics
from models import HazardHead, RiskModel
from training import distributed
from training.dataset import LabelledDataset
from training.validation import Evaluator
from utils import devices
from utils.cli import InputError

PENALTIES = np.geomspace(1e6, 1e-1, 15)  # on standardised features, strongest first; scikit-learn's C is the inverse
DEFAULT_PENALTY = 1e3  # where there are too few patients to cross-validate
CLINICAL_PENALTY = 5.0  # a few columns, which must not be shrunk like a thousand features
BIAS_PENALTY = 0.01  # keeps the solution finite in a fold with one class
MIN_NONZERO_SCANS = 10  # a feature that is zero in all but fewer training scans has no reliable scale
MIN_PATIENTS_FOR_SLOPE = 20  # in each class, for --mode calibrate
MIN_HELD_OUT_SCANS = 4000  # so many choose the penalty well enough, and further folds would only take time


class Problem(NamedTuple):
    """For N scans, logits = offset + x @ coefficients. The last columns of x have the `fixed_penalties`."""

    model: RiskModel  # for its loss
    x: Tensor  # [N, inputs]: the features, the clinical inputs and a constant
    fixed_penalties: Tensor
    offset: Tensor  # [N, labels]: the logits of the classifier that the solution is shrunk toward
    y: Tensor  # [N, labels], NaN where unknown
    weights: Tensor  # [N, labels], zero for a label that is not to be fitted

    def compute_loss(self, coefficients: Tensor, weights: Tensor) -> Tensor:
        """Return the summed loss of F classifiers [F, inputs, labels], under `weights` [F, N, labels]."""
        logits = self.offset + torch.einsum("nd,fdl->fnl", self.x, coefficients)
        y = self.y.repeat(len(coefficients), 1)
        return self.model.compute_loss(logits.flatten(0, 1), y, 1, weights.flatten(0, 1))


@torch.no_grad()
def fit_classifier(evaluator: Evaluator, with_features: bool, is_encoder_fitted: bool = False) -> None:
    """Add to the classifier a regression on the clinical values and, `with_features`, on the final image."""
    model, dataset = evaluator.model, evaluator.dataset
    rows, is_held_out = _select_folds(dataset, with_features, is_encoder_fitted)
    train_count = len(dataset.train_rows)  # they come first
    h = evaluator.compute_features(rows) if with_features else np.empty((len(rows), 0), np.float32)
    arrays = [h, dataset.scans.clinical[rows], dataset.scans.y[rows], dataset.weights[rows], is_held_out]
    features, clinical, y, weights, held_out_mask = devices.move_to_device(arrays, model.encoder.device)
    clinical = model.head.encode_clinical(clinical)
    feature_mean, feature_std = compute_feature_statistics(features[:train_count])
    clinical_mean = clinical[:train_count].mean(0)
    clinical_std = (clinical[:train_count] - clinical_mean).square().mean(0).sqrt().clamp(min=0.1)  # for rare blanks
    features = features.sub_(feature_mean).div_(feature_std)
    axes = _compute_principal_axes(features)
    x = torch.cat([features @ axes, (clinical - clinical_mean) / clinical_std, torch.ones_like(y[:, :1])], 1)

    linear = model.head.linear
    has_weights = linear.weight.any() or model.get_image_weight().any()
    offset = evaluator.compute_logits(rows).float() if has_weights else linear.bias.expand_as(y).clone()
    fixed_penalties = x.new_tensor([CLINICAL_PENALTY] * clinical.shape[1] + [BIAS_PENALTY])
    problem = Problem(model, x, fixed_penalties, offset, y, weights.double())
    is_train = torch.arange(len(rows), device=x.device) < train_count
    coefficients, penalty = solve_problem(problem, is_train, held_out_mask)

    # Fold the rotation and the standardisation into the weights.
    feature_weight = (axes @ coefficients[: axes.shape[1]]).T / feature_std
    clinical_weight = coefficients[axes.shape[1] : -1].T / clinical_std
    linear.bias.add_(coefficients[-1] - feature_weight @ feature_mean - clinical_weight @ clinical_mean)
    linear.weight[:, linear.in_features - len(clinical_mean) :] += clinical_weight
    if with_features:
        model.get_image_weight().add_(feature_weight)
        tolerance = 0.05 + 1e-6 * feature_weight.abs() @ feature_mean.abs()  # of rounding in fp32
        if ((evaluator.compute_logits(rows[:16]) - (offset + x @ coefficients)[:16]).abs() > tolerance).any():
            raise InputError("the classifier is not linear, so it cannot be solved; pass --initialization zero")
        penalties = "/".join(f"{value:.2g}" for value in penalty.unique().tolist())
        print(f"Solved the regression on frozen features, with L2 penalty {penalties}")
    distributed.gather_objects(None)  # waits for the other ranks, with a long timeout


def _select_folds(
    dataset: LabelledDataset, with_features: bool, is_encoder_fitted: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to use, and the masks [F, rows] of those on which the penalty is chosen."""
    rows = dataset.train_rows
    if is_encoder_fitted and len(dataset.val_rows):  # cross-validation would score features fitted to those labels
        rows = np.concatenate([rows, dataset.val_rows])
        return rows, dataset.split[None, rows] == "val"
    folds = np.unique(dataset.scans.folds[rows])
    fold_count = math.ceil(len(folds) * MIN_HELD_OUT_SCANS / len(rows)) if with_features and len(folds) > 1 else 0
    return rows, folds[:fold_count, None] == dataset.scans.folds[rows]


def compute_feature_statistics(h: Tensor) -> tuple[Tensor, Tensor]:
    """Return each feature's mean and standard deviation. A huge one standardises an unusable feature to zero."""
    mean = h.mean(0)
    std = (h - mean).square_().mean(0).sqrt()
    is_usable = (std > 1e-5 * mean.abs()) & (h.count_nonzero(0) >= min(MIN_NONZERO_SCANS, len(h) / 2))
    return mean, std.where(is_usable, 1e30)


def _compute_principal_axes(x: Tensor) -> Tensor:
    """Return orthonormal axes [width, rank]. An SVD would be slower."""
    is_wide = len(x) < x.shape[1]
    gram = (x @ x.T if is_wide else x.T @ x).double()  # in fp32, unusable features can stop it from converging
    variances, vectors = (values.float() for values in torch.linalg.eigh(gram))
    is_kept = variances > 1e-6 * variances[-1:]
    return x.T @ vectors[:, is_kept] / variances[is_kept].sqrt() if is_wide else vectors[:, is_kept]


def solve_problem(problem: Problem, is_train: Tensor, is_held_out: Tensor) -> tuple[Tensor, Tensor]:
    """Fit the rows `is_train` [N], and return the coefficients [inputs, labels] and each label's penalty.

    The penalty is that of least loss on the rows `is_held_out` [F, N], each scored by a fit that excludes its fold.
    """
    head = problem.model.head
    coefficients = problem.x.new_zeros(problem.x.shape[1], problem.y.shape[1])
    penalty = torch.zeros_like(coefficients[0])
    # The hazard of `any` includes a maximum over its events, which is not smooth. With those events fixed, it is.
    is_composite = (head.is_same_event & head.implies_any.any(1)).any(1) & isinstance(head, HazardHead)
    for mask in filter(Tensor.any, [~is_composite, is_composite]):
        part = problem._replace(offset=problem.offset + problem.x @ coefficients, weights=problem.weights * mask)
        part_penalty = _select_penalty(part, is_train & ~is_held_out, is_held_out)
        coefficients += _minimize_loss(part, is_train[None], part_penalty, tolerance=1e-3)[0]
        penalty[mask] = part_penalty[mask]
    return coefficients, penalty


def _select_penalty(problem: Problem, is_train: Tensor, is_held_out: Tensor) -> Tensor:
    """Weaken each event's penalty until its held-out loss has clearly risen. Its windows share one penalty."""
    events, event_indices = problem.model.head.is_same_event.unique(dim=0, return_inverse=True)
    best_penalty = torch.full_like(problem.y[0], DEFAULT_PENALTY)
    best_loss = torch.full_like(best_penalty, torch.inf)
    penalty = best_penalty.clone()
    is_searching = problem.weights.any(0) & (len(is_held_out) > 0)
    held_out_weights = problem.weights * is_held_out[..., None]
    solution = None
    for value in PENALTIES.tolist():
        if not is_searching.any():
            break
        penalty[is_searching] = value
        solution = _minimize_loss(problem, is_train, penalty, tolerance=3e-2, start=solution)
        event_losses = [problem.compute_loss(solution, held_out_weights * event) for event in events]
        loss = torch.stack(event_losses).float()[event_indices]
        is_better = is_searching & (loss < best_loss - 0.01)
        best_penalty[is_better] = value
        best_loss[is_better] = loss[is_better]
        is_searching &= is_better | (value > DEFAULT_PENALTY) & (loss < best_loss + 1)
    return best_penalty


@torch.enable_grad()
def _minimize_loss(
    problem: Problem, is_train: Tensor, penalty: Tensor, tolerance: float, start: Tensor | None = None
) -> Tensor:
    """Fit each row of `is_train` [F, N], until no entry of the scaled gradient exceeds `tolerance`."""
    feature_count = problem.x.shape[1] - len(problem.fixed_penalties)
    fixed_penalties = problem.fixed_penalties[:, None].expand(-1, len(penalty))
    penalties = torch.cat([penalty.expand(feature_count, -1), fixed_penalties])
    targets = problem.model.head.get_targets(problem.y)
    rate = (targets.nansum(0) + 0.5) / (targets.isfinite().sum(0) + 1)
    curvature = rate * (1 - rate) * targets.isfinite().float().mean(0).clamp(min=1e-6)  # of one scan's cross entropy
    scale = (curvature * problem.x.norm(dim=0)[:, None] ** 2 + penalties).rsqrt()
    parameter = (scale.new_zeros(len(is_train), *scale.shape) if start is None else start / scale).requires_grad_()
    scale *= problem.weights.any(0)  # the other labels stay at their offset
    weights = problem.weights * is_train[..., None]
    optimizer = torch.optim.LBFGS(
        [parameter], max_iter=500, tolerance_grad=tolerance, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        coefficients = parameter * scale
        objective = problem.compute_loss(coefficients, weights) + (penalties * coefficients**2).double().sum() / 2
        objective.backward(inputs=parameter)
        return objective

    optimizer.step(compute_objective)
    return parameter.detach() * scale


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
        y = train.y[is_known, i]
        patient_counts = [len(set(train.patient_ids[train.y[:, i] == value])) for value in (0, 1)]
        has_slope = min(patient_counts) >= MIN_PATIENTS_FOR_SLOPE
        slope, intercept = metrics.fit_recalibration(log_odds[is_known, i], y, weights[is_known], has_slope)
        head.calibration_slope[i], head.calibration_intercept[i] = slope, intercept
        print(f"{label:>28}  slope {slope:.2f}  intercept {intercept:+.2f}")
    summary = {"initialization": "calibration", "regression_solved": False}
    return summary | {"stored_labels": train.labels, "stored_classifier_note": None}
