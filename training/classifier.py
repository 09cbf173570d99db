"""Set where a model's classifier starts. Nothing here fits it."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

import metrics
import models
from cohort.manifest import TaskScans
from models import HazardHead, LinearHead, MultiImageModel, RiskModel
from utils.cli import InputError

LAYER_OPTIONS = ("dim", "pooling", "cpe_dim")


@torch.no_grad()
def initialize_classifier(
    model: RiskModel, train: TaskScans, initialization: str, source: RiskModel | None, sorts_risks: bool
) -> dict[str, Any]:
    """Start at random, or at the base rates with the classifier of `source` copied over them. Return what was done."""
    head = model.head
    y = torch.from_numpy(train.y).to(model.encoder.device)
    if isinstance(head, HazardHead) and any(math.isnan(models.split_label(label)[1]) for label in train.labels):
        raise InputError("--head hazard needs labels that name their window, such as icu_24h or any_ever")
    if sorts_risks or isinstance(head, HazardHead):
        _set_label_order(head, train.labels, y)
    model.clinical_columns = train.columns
    if train.columns:
        _print_clinical_aucs(train)
        values = torch.from_numpy(train.clinical)
        std = (values - values.nanmean(0)).square().nanmean(0).sqrt()
        head.clinical_mean.copy_(values.nanmean(0).nan_to_num(0))
        head.clinical_std.copy_(std.where(std > 0, 1))
    if initialization != "random":
        head.linear.bias.copy_(head.get_targets(y).nanmean(0).nan_to_num(0).logit(1e-3))
        head.linear.weight.zero_()  # random weights would be noise that a short run does not remove
    if initialization != "random" or isinstance(model, MultiImageModel):
        model.get_image_weight().zero_()

    labels: list[str] = []
    note = None
    if source:
        labels, note = _copy_classifier(source, model, initialization)
        outcome = f"is kept for {len(labels)} of {len(model.labels)} labels" if labels else "is not kept"
        print(f"The classifier of --init {outcome}. {note or ''}".strip())
    start = "zero" if initialization == "stored" and not labels else initialization
    summary = {"initialization": start, "regression_solved": start == "regression"}
    return summary | {"stored_labels": labels, "stored_classifier_note": note}


def _set_label_order(head: LinearHead, labels: list[str], y: Tensor) -> None:
    """Keep the relations that the names imply and the labels `y` obey. Names can mislead, as event_free_24h does."""
    head.is_shorter[:], head.implies_any[:] = models.build_label_order_masks(labels)
    is_contradicted = (y == 0).T.float() @ (y == 1).float() > 0  # [i, j]: some scan has label j and not label i
    is_unordered = (head.is_shorter & is_contradicted).any(1)
    head.is_shorter[(head.is_same_event & is_unordered).any(1)] = False  # all windows of such an event
    head.implies_any[is_contradicted] = False

    hours = y.new_tensor([models.split_label(label)[1] for label in labels])
    events = head.implies_any & (hours == hours[:, None])  # [i, j]: j is an event in exactly the window of `any` i
    has_no_event = (y == 1).float() @ events.T.float() == 0  # [scans, i]
    head.covers_any[:] = events & ~((y == 1) & has_no_event).any(0)[:, None]


def _copy_classifier(source: RiskModel, target: RiskModel, initialization: str) -> tuple[list[str], str | None]:
    """Copy as much as the two models' layers allow. Return the labels copied, and what was not copied and why."""
    labels = [label for label in target.labels if label in source.labels]
    has_same_layers = all(source.options.get(key) == target.options.get(key) for key in LAYER_OPTIONS)
    if target.encoder.arch_name == "gmic" and (source.encoder.arch_name != "gmic" or source.labels != target.labels):
        return [], "It was trained on other features than those of this GMIC."
    if initialization in ("zero", "random"):
        return [], f"The initialization '{initialization}' does not use it."
    if not labels:
        return [], "It has none of this run's labels."
    if source.options["head"] != target.options["head"]:
        return [], f"It has a {source.options['head']} head, and this run has a {target.options['head']} one."
    if source.get_image_weight().numel() and not target.get_image_weight().numel():
        return [], "It has a linear classifier on the final image, and this run has none."
    if not has_same_layers and not source.get_image_weight().numel():
        return [], "It has other layers, and no linear classifier on the final image."

    source_rows, rows = ([model.labels.index(label) for label in labels] for model in (source, target))
    linear, source_linear = target.head.linear, source.head.linear
    linear.bias[rows] = source_linear.bias[source_rows].to(linear.bias)
    if source.get_image_weight().numel():
        target.get_image_weight()[rows] = source.get_image_weight()[source_rows].to(linear.bias)
    note = None
    if source.clinical_columns != target.clinical_columns:
        note = "Only its weights on the images are kept, because this run has other clinical columns."
    elif count := 2 * len(source.head.clinical_mean):
        linear.weight[rows, -count:] = source_linear.weight[source_rows, -count:].to(linear.bias)
        target.head.clinical_mean.copy_(source.head.clinical_mean)
        target.head.clinical_std.copy_(source.head.clinical_std)
    if isinstance(source, MultiImageModel) and not has_same_layers:
        note = "Its transformer is not kept, because this run has other layers."
    elif isinstance(source, MultiImageModel):
        state = source.state_dict()
        names = [name for name in state if not name.startswith(("encoder.", "head.", "skip."))]
        target.load_state_dict({name: state[name] for name in names}, strict=False)
        dim = target.options["dim"]
        linear.weight[rows, :dim] = source_linear.weight[source_rows, :dim].to(linear.bias)
    return labels, note


def _print_clinical_aucs(train: TaskScans) -> None:
    """A column that was recorded after the outcome has a conspicuous AUC, whatever its name."""
    inputs = iter(train.clinical.T)
    labels = metrics.select_common_labels(train.y)
    if not len(labels):
        return
    print("AUC of each clinical column alone, on the training scans. Near 1, it may have followed the outcome:")
    for column in train.columns:
        results = []
        for values in itertools.islice(inputs, len(column.get("categories", [None]))):
            filled = np.nan_to_num(values, nan=np.nanmedian(values))
            for scores, i in itertools.product((filled, np.isnan(values)), labels):
                known = ~np.isnan(train.y[:, i])
                auc = metrics.compute_auc(train.y[known, i], scores[known])
                results.append((max(auc, 1 - auc), train.labels[i]))
        auc, label = max(results)
        print(f"  {auc:.3f}  {column['name']}, for {label}")
