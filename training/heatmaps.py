"""Compute class activation maps, which show whether a model uses the lungs, or tubes and markers (4.6)."""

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
from training.validation import Evaluator
from utils.cli import InputError

FEATURE_SAMPLE_SIZE, MAP_SAMPLE_SIZE = 512, 32  # training images that are encoded once more


@torch.no_grad()
def compute_average_image(evaluator: Evaluator, with_map: bool) -> dict[str, list]:
    """Return the mean `features` of the training images and, for torchvision's networks, their mean `feature_map`."""
    encoder, images, rows = evaluator.model.encoder.eval(), evaluator.dataset.images, evaluator.dataset.train_rows
    sample = rows if evaluator.frozen_features else rows[:: math.ceil(len(rows) / FEATURE_SAMPLE_SIZE)]
    average = {"features": evaluator.compute_features(sample, torch.float32).mean(0).tolist()}
    if with_map and isinstance(encoder.arch, str):
        pixels = images.read_batch(rows[:: math.ceil(len(rows) / MAP_SAMPLE_SIZE)]).to(encoder.device)
        x = encoder.scale_input(augment.plain_view(pixels, encoder.input_size, encoder.equalised))
        maps = torch.cat([encoder.features(part) for part in x.split(4)])
        average["feature_map"] = (maps.relu() if encoder.arch.startswith("densenet") else maps).mean(0).tolist()
    return average


def compute_maps(
    classifiers: Sequence[FeatureClassifier], rows: np.ndarray, paths: Sequence[str], label: str
) -> list[np.ndarray]:
    """Return for each of `rows` the contribution of each cell to the logit of `label`, averaged over the models.

    The cells of a map sum to the scan's logit, less the logit with the average training image in its place.
    """
    references = [_get_reference(classifier, rows) for classifier in classifiers]
    encoders = list(dict.fromkeys(classifier.model.encoder for classifier in classifiers))
    maps = []
    for row in tqdm(rows.tolist(), "heatmaps", leave=False, disable=None):
        gradients, grids, excess_logit = dict.fromkeys(encoders, torch.tensor(0.0)), [], 0.0
        for classifier, reference in zip(classifiers, references, strict=True):
            encoder = classifier.model.encoder
            gradient, excess = classifier.explain_log_odds(row, label, reference["features"])
            gradients[encoder], excess_logit = gradients[encoder] + gradient, excess_logit + excess
            if "feature_map" in reference:  # what every image contributes at each position, such as its corners
                average_map = reference["feature_map"].requires_grad_()
                [map_gradient] = torch.autograd.grad(encoder.pool(average_map[None])[0], average_map, gradient)
                grids.append(-(average_map.detach() * map_gradient).sum(0))

        pixels = data.read_image(paths[row], get_cache_side(encoders[0]))[None, None]
        for encoder, gradient in gradients.items():
            x = augment.plain_view(pixels, encoder.input_size, encoder.equalised).to(encoder.device)
            if encoder.arch_name == "gmic":  # it outputs a map for each label
                logits = encoder.features.compute_saliency_logits(encoder.scale_input(x)).detach()
                grids.append(logits[0, classifiers[0].model.labels.index(label)] / logits[0, 0].numel())
            else:
                grids.append(compute_contributions(encoder, x, gradient))
        cells = torch.stack([_resample_cells(grid.cpu(), len(grids[0])) for grid in grids]).sum(0)
        maps.append((cells - cells.mean() + excess_logit / cells.numel()).numpy() / len(classifiers))
    return maps


def _get_reference(classifier: FeatureClassifier, rows: np.ndarray) -> dict[str, Tensor]:
    """Return the model's average training image or, if it stores none, the mean features of the scored images."""
    average = classifier.model.average_image
    if not average:
        print("This model stores no average training image, so its maps are relative to the average scored image")
        average = {"features": classifier.features[np.searchsorted(classifier.feature_rows, rows)].mean(0).tolist()}
    return {name: torch.tensor(values, device=classifier.model.encoder.device) for name, values in average.items()}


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
