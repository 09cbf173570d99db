"""Solve the L2 logistic regression that a classifier starts from, with its penalty chosen by cross-validation.

All labels and all folds are one L-BFGS problem. It is solved in the principal axes of the inputs, scaled by their
curvature, where a few steps converge.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models import HazardHead, LinearHead, convert_hazard_to_logit

PENALTIES = np.geomspace(1e6, 1e-1, 15)  # on standardised features, strongest first; scikit-learn's C is the inverse
DEFAULT_PENALTY = 1e3  # where there are too few patients to cross-validate
CLINICAL_PENALTY = 5.0  # a few columns, which must not be shrunk like a thousand features
BIAS_PENALTY = 0.01  # keeps the solution finite for a label with one class


class RegressionInputs(NamedTuple):
    """For N scans, logits = offset + features @ feature weights + clinical @ clinical weights + bias."""

    features: Tensor  # [N, width], standardised
    clinical: Tensor  # [N, inputs], standardised
    offset: Tensor  # [N, labels]: the logits of the classifier that the solution is shrunk toward
    targets: Tensor  # [N, labels], NaN where unknown
    weights: Tensor  # [N, labels]
    is_same_event: Tensor  # [labels, labels]; the windows of one event share a penalty
    base_hazard: Tensor | None = None  # [N, labels], to which the hazard of each logit is added

    def select_labels(self, mask: Tensor) -> "RegressionInputs":
        columns = (values[:, mask] for values in (self.offset, self.targets, self.weights, self.is_same_event[mask]))
        return RegressionInputs(self.features, self.clinical, *columns)


class Solution(NamedTuple):
    """A solution has one classifier for each of F folds."""

    feature_weight: Tensor  # [F, width, labels]
    clinical_weight: Tensor  # [F, inputs, labels]
    bias: Tensor  # [F, 1, labels]


def solve_regression(
    head: LinearHead, inputs: RegressionInputs, is_train: Tensor, is_held_out: Tensor
) -> tuple[Solution, Tensor]:
    """Fit the rows `is_train` [N] for `head`, and return each label's penalty too. This overwrites the features.

    The penalty is that of least loss on the rows `is_held_out` [F, N], each scored by a fit that excludes its fold.
    """
    axes, variances = _compute_principal_axes(inputs.features)
    for block in inputs.features.split(1024):  # in place, since the features may take gigabytes
        block[:, : axes.shape[1]] = block @ axes
    inputs = inputs._replace(features=inputs.features[:, : axes.shape[1]])
    label_count, widths = inputs.targets.shape[1], (axes.shape[1], inputs.clinical.shape[1], 1)
    solution = Solution(*(axes.new_zeros(1, width, label_count) for width in widths))
    penalty = axes.new_zeros(label_count)

    def fit_labels(mask: Tensor, base_hazard: Tensor | None = None) -> None:
        part = inputs.select_labels(mask)._replace(base_hazard=base_hazard)
        penalty[mask] = _select_penalty(part, variances, is_train & ~is_held_out, is_held_out)
        fitted = _minimize_loss(part, variances, is_train[None], penalty[mask], tolerance=1e-3)
        for values, fitted_values in zip(solution, fitted, strict=True):
            values[..., mask] = fitted_values

    # The hazard of `any` includes a maximum over its events, which is not smooth. With those events fixed, it is.
    is_composite = (head.is_same_event & head.implies_any.any(1)).any(1) & isinstance(head, HazardHead)
    fit_labels(~is_composite)
    if isinstance(head, HazardHead) and is_composite.any():
        event_logits = _compute_logits(inputs, solution)[0].masked_fill(is_composite, -torch.inf)
        fit_labels(is_composite, head.compute_window_hazard(event_logits)[:, is_composite])
    return solution._replace(feature_weight=axes @ solution.feature_weight), penalty


def _compute_principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return orthonormal axes [width, rank], and the sum of squares along each. An SVD would be slower."""
    is_wide = len(x) < x.shape[1]
    gram = (x @ x.T if is_wide else x.T @ x).double()  # in fp32, unusable features can stop it from converging
    variances, vectors = (values.float() for values in torch.linalg.eigh(gram))
    is_kept = variances > 1e-6 * variances[-1:]
    variances, vectors = variances[is_kept], vectors[:, is_kept]
    return x.T @ vectors / variances.sqrt() if is_wide else vectors, variances


def _select_penalty(inputs: RegressionInputs, variances: Tensor, is_train: Tensor, is_held_out: Tensor) -> Tensor:
    """Weaken each event's penalty until its held-out loss has clearly risen. Its windows share one penalty."""
    best_penalty = torch.full_like(inputs.targets[0], DEFAULT_PENALTY)
    best_loss, penalty = torch.full_like(best_penalty, torch.inf), best_penalty.clone()
    is_searching, solution = torch.full_like(best_penalty, len(is_held_out) > 0, dtype=torch.bool), None
    held_out_weights = _mask_weights(inputs, is_held_out)
    for value in PENALTIES.tolist():
        if not is_searching.any():
            break
        penalty[is_searching] = value
        solution = _minimize_loss(inputs, variances, is_train, penalty, tolerance=3e-2, start=solution)
        loss = _compute_label_losses(inputs, solution, held_out_weights) @ inputs.is_same_event.float()
        is_better = is_searching & (loss < best_loss - 0.01)
        best_penalty[is_better], best_loss[is_better] = value, loss[is_better]
        is_searching &= is_better | (value > DEFAULT_PENALTY) & (loss < best_loss + 1)
    return best_penalty


def _compute_logits(inputs: RegressionInputs, solution: Solution) -> Tensor:
    logits = inputs.offset + solution.bias + inputs.clinical @ solution.clinical_weight
    return logits + torch.einsum("nd,fdl->fnl", inputs.features, solution.feature_weight)


def _compute_label_losses(inputs: RegressionInputs, solution: Solution, weights: Tensor) -> Tensor:
    """Return the loss of each label, summed over all folds with the `weights` [F, N, labels]."""
    logits = _compute_logits(inputs, solution)
    if inputs.base_hazard is not None:
        logits = convert_hazard_to_logit(F.softplus(logits) + inputs.base_hazard)
    targets = inputs.targets.nan_to_num(0).expand_as(logits)
    return F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="none").flatten(0, 1).sum(0)


def _mask_weights(inputs: RegressionInputs, mask: Tensor) -> Tensor:
    return inputs.weights * (mask[..., None] & ~inputs.targets.isnan())


@torch.enable_grad()
def _minimize_loss(
    inputs: RegressionInputs,
    variances: Tensor,
    is_train: Tensor,
    penalty: Tensor,
    tolerance: float,
    start: Solution | None = None,
) -> Solution:
    """Fit each row of `is_train` [F, N], until no entry of the scaled gradient exceeds `tolerance`."""
    targets, weights = inputs.targets, _mask_weights(inputs, is_train)
    rate = (targets.nansum(0) + 0.5) / (targets.isfinite().sum(0) + 1)
    curvature = rate * (1 - rate) * targets.isfinite().float().mean(0).clamp(min=1e-6)  # of one scan's loss
    scales = [
        (curvature * variances[:, None] + penalty).rsqrt(),
        (curvature * inputs.clinical.square().sum(0)[:, None] + CLINICAL_PENALTY).rsqrt(),
        (curvature * len(targets) + BIAS_PENALTY).rsqrt()[None],
    ]
    start = start or Solution(*(scale.new_zeros(len(is_train), *scale.shape) for scale in scales))
    parameters = [(value / scale).requires_grad_() for value, scale in zip(start, scales, strict=True)]
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=500, tolerance_grad=tolerance, history_size=10, line_search_fn="strong_wolfe"
    )

    def get_solution() -> Solution:
        return Solution(*(parameter * scale for parameter, scale in zip(parameters, scales, strict=True)))

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        solution = get_solution()
        objective = _compute_label_losses(inputs, solution, weights).double().sum()
        objective = objective + (penalty * solution.feature_weight.square()).double().sum() / 2
        objective = objective + CLINICAL_PENALTY * solution.clinical_weight.square().sum() / 2
        objective = objective + BIAS_PENALTY * solution.bias.square().sum() / 2
        objective.backward()
        return objective

    optimizer.step(compute_objective)
    with torch.no_grad():
        return get_solution()
