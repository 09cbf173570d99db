"""Set a model's classifier before any gradient step."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import metrics
from cohort.manifest import TaskScans
from models import HazardHead, LinearHead, MultiImageModel, RiskModel, parse_label
from training import regression, runtime
from training.datasets import LabelledDataset
from training.features import FrozenFeatureCache
from training.pretrained import Pretrained
from training.stored_classifier import CopyResult, copy_classifier, get_image_weight
from training.validation import Evaluator
from utils.cli import InputError

MIN_NONZERO_SCANS = 10  # a feature that is zero in all but fewer training scans has no reliable scale
MIN_HELD_OUT_SCANS = 4000  # so many choose the penalty well enough, and further folds would only take time


class InitializationOptions(NamedTuple):
    initialization: str  # regression, zero or random
    is_frozen: bool
    sorts_risks: bool
    may_be_kept: bool  # whether --keep-epoch can select epoch 0
    has_untrained_layers: bool  # in the encoder, so that epoch 0 must not be kept


@torch.no_grad()
def initialize_classifier(
    model: RiskModel,
    dataset: LabelledDataset,
    feature_cache: FrozenFeatureCache,
    pretrained: Pretrained,
    options: InitializationOptions,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Set the classifier of epoch 0. Return what was done, and the weights that training starts from instead, if any.

    When the encoder trains, the regression only competes as epoch 0: the features that it fits change as soon as
    BatchNorm uses the statistics of the batch.
    """
    head, train = model.head, dataset.scans.select_rows(dataset.train_rows)
    _set_head_buffers(head, train, options.sorts_risks)
    if options.initialization != "random":
        y = torch.from_numpy(train.y).to(model.encoder.device)
        head.linear.bias.copy_(head.get_targets(y).nanmean(0).nan_to_num(0).logit(1e-3))  # the base rates
        head.linear.weight.zero_()  # random weights would be noise that a short run does not remove
        get_image_weight(model).zero_()
    copied = _copy_stored_classifier(pretrained.model, model, options)

    is_start = options.is_frozen or options.has_untrained_layers  # training then starts from the regression
    is_stored = copied.labels == model.labels and not copied.note
    is_solved = options.initialization == "regression" and (is_start or (options.may_be_kept and not is_stored))
    unfitted_state, start_state = _clone_classifier_state(model), {}
    if train.columns and options.initialization != "random" and not copied.labels and not (is_solved and is_start):
        _add_regression(model, dataset)
    if is_solved and not is_start:
        start_state = _clone_classifier_state(model)
        model.load_state_dict(unfitted_state, strict=False)
    if is_solved and options.is_frozen and isinstance(model, MultiImageModel) and not copied.has_transformer:
        mean, std = _compute_feature_statistics(torch.from_numpy(feature_cache.get_features(dataset.train_rows)))
        model.standardize.load_state_dict({"mean": mean, "std": std})
    if is_solved:
        _add_regression(model, dataset, feature_cache, is_encoder_fitted=dataset.is_mostly_in(pretrained.record))
    runtime.wait_for_ranks()

    start = "stored" if copied.labels else "random" if options.initialization == "random" else "zero"
    summary = {"initialization": "regression" if is_solved and is_start else start, "regression_solved": is_solved}
    return summary | {"stored_labels": copied.labels, "stored_classifier_note": copied.note}, start_state


def _copy_stored_classifier(source: RiskModel | None, target: RiskModel, options: InitializationOptions) -> CopyResult:
    if source is None:
        return CopyResult([])
    if options.has_untrained_layers:
        copied = CopyResult([], "It was trained on other features than those of this GMIC.")
    elif options.initialization != "regression":
        copied = CopyResult([], f"The initialization '{options.initialization}' does not use it.")
    else:
        copied = copy_classifier(source, target)
    outcome = f"is kept for {len(copied.labels)} of {len(target.labels)} labels" if copied.labels else "is not kept"
    runtime.print_on_rank_zero(f"The classifier of --init {outcome}. {copied.note or ''}".strip())
    return copied


def _set_head_buffers(head: LinearHead, train: TaskScans, sorts_risks: bool) -> None:
    """Set the order of the head's labels, and the scale of its clinical inputs."""
    if isinstance(head, HazardHead) and any(math.isnan(parse_label(label)[1]) for label in train.labels):
        raise InputError("--head hazard needs labels that name their window, such as icu_24h or any_ever")
    _clear_contradicted_relations(head, torch.from_numpy(train.y).to(head.is_shorter.device))
    if not sorts_risks and not isinstance(head, HazardHead):
        head.is_shorter[:] = head.implies_any[:] = False
    if train.columns:
        _print_clinical_aucs(train)
        values = torch.from_numpy(train.clinical)
        std = _compute_std(values)
        head.clinical_mean.copy_(values.nanmean(0).nan_to_num(0))
        head.clinical_std.copy_(std.where(std > 0, 1))


def _clone_classifier_state(model: RiskModel) -> dict[str, Tensor]:
    return {key: value.clone() for key, value in model.state_dict().items() if not key.startswith("encoder.")}


def _clear_contradicted_relations(head: LinearHead, y: Tensor) -> None:
    """Names can mislead, as in event_free_24h or home_ever. Keep only the implications that the labels `y` obey."""
    is_contradicted = (y == 0).T.float() @ (y == 1).float() > 0  # [i, j]: some scan has label j and not label i
    is_unordered = (head.is_shorter & is_contradicted).any(1)
    head.is_shorter[(head.is_same_event & is_unordered).any(1)] = False  # all windows of such an event
    head.implies_any[is_contradicted] = False


def _compute_std(x: Tensor) -> Tensor:
    """Return the standard deviation of each column of `x`, ignoring NaN."""
    return (x - x.nanmean(0)).square().nanmean(0).sqrt()


def _compute_feature_statistics(h: Tensor) -> tuple[Tensor, Tensor]:
    """Return each feature's mean and standard deviation. A huge one standardises an unusable feature to zero."""
    mean, blocks = h.mean(0), h.split(1024)  # blocks keep the temporary arrays small
    std = (torch.stack([(block - mean).square().sum(0) for block in blocks]).sum(0) / len(h)).sqrt()
    nonzero_counts = torch.stack([block.count_nonzero(0) for block in blocks]).sum(0)
    is_usable = (std > 1e-5 * mean.abs()) & (nonzero_counts >= min(MIN_NONZERO_SCANS, len(h) / 2))
    return mean, std.where(is_usable, 1e30)


def _add_regression(
    model: RiskModel,
    dataset: LabelledDataset,
    feature_cache: FrozenFeatureCache | None = None,
    is_encoder_fitted: bool = False,
) -> None:
    """Add to the classifier a regression on the clinical values and, with a `feature_cache`, on the final image."""
    head, scans, rows = model.head, dataset.scans, dataset.train_rows
    folds = np.unique(scans.folds[rows])
    is_held_out = np.empty((0, len(rows)), bool)  # [folds, rows]
    if feature_cache and len(folds) > 1:
        is_held_out = folds[: math.ceil(len(folds) * MIN_HELD_OUT_SCANS / len(rows)), None] == scans.folds[rows]
    if is_encoder_fitted and len(dataset.val_rows):
        rows = np.concatenate([rows, dataset.val_rows])  # cross-validation would score features fitted to those labels
        is_held_out = scans.split[None, rows] == "val"
    h = feature_cache.get_features(rows) if feature_cache else np.empty((len(rows), 0), np.float32)
    arrays = [h, scans.clinical[rows], scans.y[rows], dataset.weights[rows], scans.split[rows] == "train", is_held_out]
    features, clinical, y, weights, is_train, held_out_mask = runtime.move_to_device(arrays, model.encoder.device)

    feature_mean, feature_std = _compute_feature_statistics(features[: len(dataset.train_rows)])
    clinical = head.encode_clinical(clinical)
    clinical_mean = clinical[is_train].mean(0)
    clinical_std = _compute_std(clinical[is_train]).clamp(min=0.1)  # a rare missing value keeps its weight
    offset = head.linear.bias.expand_as(y)
    if feature_cache and (head.linear.weight.any() or get_image_weight(model).any()):
        offset = Evaluator(model, dataset, feature_cache, torch.float32).compute_logits(rows, torch.float32).float()
    standardized = features.sub_(feature_mean).div_(feature_std), (clinical - clinical_mean) / clinical_std
    inputs = regression.RegressionInputs(*standardized, offset, head.get_targets(y), weights, head.is_same_event)
    solution, penalty = regression.solve_regression(head, inputs, is_train, held_out_mask)

    # Fold the standardisation into the weights.
    feature_weight = solution.feature_weight[0].T / feature_std
    clinical_weight = solution.clinical_weight[0].T / clinical_std
    head.linear.bias.add_(solution.bias[0, 0] - feature_weight @ feature_mean - clinical_weight @ clinical_mean)
    head.linear.weight[:, head.linear.in_features - len(clinical_mean) :] += clinical_weight
    if feature_cache:
        get_image_weight(model).add_(feature_weight)
        penalties = "/".join(f"{value:.2g}" for value in penalty.unique().tolist())
        runtime.print_on_rank_zero(f"Solved the logistic regression on frozen features, with L2 penalty {penalties}")


def _print_clinical_aucs(train: TaskScans) -> None:
    """A column that was recorded after the outcome has a conspicuous AUC, whatever its name."""
    inputs = iter(train.clinical.T)
    labels = metrics.select_common_labels(train.y)
    if not len(labels):
        return
    runtime.print_on_rank_zero(
        "AUC of each clinical column alone, on the training scans. Near 1, it may have followed the outcome:"
    )
    for column in train.columns:
        results = []
        for values in itertools.islice(inputs, len(column.get("categories", [None]))):
            filled = np.nan_to_num(values, nan=np.nanmedian(values))
            for scores, i in itertools.product((filled, np.isnan(values)), labels):
                known = ~np.isnan(train.y[:, i])
                auc = metrics.compute_auc(train.y[known, i], scores[known])
                results.append((max(auc, 1 - auc), train.labels[i]))
        auc, label = max(results)
        runtime.print_on_rank_zero(f"  {auc:.3f}  {column['name']}, for {label}")
