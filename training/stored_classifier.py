"""Copy the classifier of --init into a new model, for each label that the two share."""

from typing import NamedTuple

import torch
from torch import Tensor

from models import MultiImageModel, RiskModel

LAYER_OPTIONS = ("dim", "pooling", "cpe_dim")
TRANSFORMER_KEYS = ("projection.", "transformer.", "standardize.")


class CopyResult(NamedTuple):
    labels: list[str]  # whose classifier was copied
    note: str | None = None  # says what was not copied, and why
    has_transformer: bool = False  # whether MIP's other layers were copied too


def get_image_weight(model: RiskModel) -> Tensor:
    """Return a view [labels, width] of the linear classifier's weights on the final image; empty if MIP has none."""
    if isinstance(model, MultiImageModel):
        return model.skip.weight if model.skip else torch.empty(len(model.labels), 0)
    return model.head.linear.weight[:, : model.encoder.width]


def copy_classifier(source: RiskModel, target: RiskModel) -> CopyResult:
    """Copy as much as the layers and the clinical columns of the two models allow."""
    labels = [label for label in target.labels if label in source.labels]
    source_rows, rows = ([model.labels.index(label) for label in labels] for model in (source, target))
    has_same_columns = source.clinical_columns == target.clinical_columns
    has_same_layers = all(source.options.get(key) == target.options.get(key) for key in LAYER_OPTIONS)
    is_mip = isinstance(source, MultiImageModel)
    if not labels:
        return CopyResult([], "It has none of this run's labels.")
    if source.options["head"] != target.options["head"]:
        return CopyResult(
            [], f"It has a {source.options['head']} head, and this run has a {target.options['head']} one."
        )
    if not has_same_layers and not get_image_weight(source).numel():
        return CopyResult([], "It has other layers, and no linear classifier on the final image.")

    linear, source_linear = target.head.linear, source.head.linear
    linear.bias[rows] = source_linear.bias[source_rows]
    if get_image_weight(source).numel():
        get_image_weight(target)[rows] = get_image_weight(source)[source_rows]
    if is_mip and has_same_layers:
        layers = {name: value for name, value in source.state_dict().items() if name.startswith(TRANSFORMER_KEYS)}
        target.load_state_dict(layers, strict=False)
        linear.weight[rows, : target.options["dim"]] = source_linear.weight[source_rows, : target.options["dim"]]
    if has_same_columns and (count := 2 * len(source.head.clinical_mean)):
        linear.weight[rows, -count:] = source_linear.weight[source_rows, -count:]
        target.head.clinical_mean.copy_(source.head.clinical_mean)
        target.head.clinical_std.copy_(source.head.clinical_std)

    note = None
    if is_mip and not has_same_layers:
        note = "Its transformer is not kept, because this run has other layers."
    elif not has_same_columns:
        note = "Only its weights on the images are kept, because this run has other clinical columns."
    return CopyResult(labels, note, is_mip and has_same_layers)
