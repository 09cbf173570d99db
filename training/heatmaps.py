"""Class activation maps, which show whether a model uses the lungs, or tubes and markers (4.6)."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import augment
import data
from models import Encoder
from training.image_cache import get_cache_side
from training.inference import FeatureClassifier
from utils.cli import InputError


def compute_maps(
    classifiers: Sequence[FeatureClassifier], rows: np.ndarray, paths: Sequence[str], label: str
) -> list[np.ndarray]:
    """Return for each of `rows` the contribution of each cell to the logit of `label`, averaged over the models.

    The cells of a map sum to the scan's logit, less the logit with the average training image in its place.
    """
    references = [_get_reference_features(classifier, rows) for classifier in classifiers]
    encoders = list(dict.fromkeys(classifier.model.encoder for classifier in classifiers))
    maps = []
    for row in tqdm(rows.tolist(), "heatmaps", leave=False, disable=None):
        pixels = data.read_image(paths[row], get_cache_side(encoders[0]))[None, None]
        gradients, excess_logit = dict.fromkeys(encoders, torch.tensor(0.0)), 0.0
        for classifier, reference in zip(classifiers, references, strict=True):
            gradient, excess = classifier.explain_log_odds(row, label, reference)
            gradients[classifier.model.encoder] = gradients[classifier.model.encoder] + gradient / len(classifiers)
            excess_logit += excess / len(classifiers)

        grids = []
        for encoder, gradient in gradients.items():
            x = augment.plain_view(pixels, encoder.input_size, encoder.equalised).to(encoder.device)
            if encoder.arch_name == "gmic":  # it outputs a map for each label
                logits = encoder.features.compute_saliency_logits(encoder.scale_input(x)).detach()
                grids.append(logits[0, classifiers[0].model.labels.index(label)] / logits[0, 0].numel() / len(encoders))
            else:
                grids.append(compute_contributions(encoder, x, gradient))
        cells = torch.stack([_resample_cells(grid.cpu(), len(grids[0])) for grid in grids]).sum(0)
        maps.append((cells - cells.mean() + excess_logit / cells.numel()).numpy())
    return maps


def _get_reference_features(classifier: FeatureClassifier, rows: np.ndarray) -> Tensor:
    """Return the mean features of the training images or, for a model that does not store them, of the scored ones."""
    if classifier.model.feature_mean is not None:
        return torch.tensor(classifier.model.feature_mean)
    print("This model does not store its average training image, so its maps are relative to the average scored image")
    return torch.from_numpy(classifier.features[np.searchsorted(classifier.feature_rows, rows)].mean(0))


def _resample_cells(cells: Tensor, side: int) -> Tensor:
    return F.adaptive_avg_pool2d(cells[None], side)[0] * (len(cells) / side) ** 2


def compute_contributions(encoder: Encoder, x: Tensor, feature_gradient: Tensor) -> Tensor:
    """Return activation x gradient for each cell of one image. `feature_gradient` is d logit / d features.

    After average pooling and a linear classifier, this is the map of Zhou et al. (2016).
    """
    h, activations = _record_activations(encoder, x)
    if not activations:
        raise InputError(f"--heatmaps: a {encoder.arch_name} encoder has no feature map or patch tokens to draw")
    for activation in reversed(activations):  # in a ViT, patches reach the features only through the last attention
        [gradient] = torch.autograd.grad(h, activation, feature_gradient, retain_graph=True, materialize_grads=True)
        product = (activation.detach() * gradient)[0]
        cells = product.sum(0) if product.ndim == 3 else _arrange_patches(product.sum(1), encoder, x.shape[-1])
        if cells.any():
            break
    return cells


def _record_activations(encoder: Encoder, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the features, and their last feature map [1, C, h, w] or the normalised tokens [1, T, C]."""
    activations: list[Tensor] = []

    def record_tokens(_: object, __: object, output: Tensor) -> None:
        if output.ndim == 3 and len(output) == 1 and output.shape[1] > 1:
            activations.append(output)

    def record_feature_map(_: object, __: object, output: Tensor) -> None:
        maps = getattr(output, "last_hidden_state", output)
        if maps.ndim == 4:
            activations[:] = [maps]

    with ExitStack() as hooks:
        hooks.enter_context(encoder.features.register_forward_hook(record_feature_map))
        for module in encoder.features.modules():
            if type(module).__name__.endswith(("LayerNorm", "RMSNorm")):
                hooks.enter_context(module.register_forward_hook(record_tokens))
        h = encoder(x.detach().requires_grad_())[0]
    return h, activations


def _arrange_patches(tokens: Tensor, encoder: Encoder, image_size: int) -> Tensor:
    """Return [T] as a square grid, without the class and register tokens that come first. Swin merges its patches."""
    patch_size = getattr(encoder.features.config, "patch_size", 1)
    grid_side = min(math.isqrt(len(tokens)), image_size // int(np.max(patch_size)))
    return tokens[-(grid_side**2) :].view(grid_side, grid_side)
