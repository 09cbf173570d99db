"""Compute and draw class activation maps, which show whether a model uses the lungs, or tubes and markers (4.6)."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor
from tqdm import tqdm

import augment
import data
from imaging.cache import CachedImages, get_cache_side
from inference.features import FeatureCache, encode_cached_images
from inference.scoring import FeatureClassifier
from models import Encoder
from utils.cli import InputError
from utils.files import OutputDirectory
from utils.tables import group_values, write_table

FEATURE_SAMPLE_SIZE, MAP_SAMPLE_SIZE = 128, 32  # training images that are encoded once more
SIDE, CAPTION_HEIGHT, LEGEND_HEIGHT = 384, 36, 48  # pixels
COLUMN_COUNT, PANELS_PER_FILE = 4, 24
INDEX_FILE = "index.csv"
RAISING_COLOUR, LOWERING_COLOUR = np.array([255, 40, 0]), np.array([0, 110, 255])
MAX_OPACITY = 0.6


def compute_average_image(
    encoder: Encoder, images: CachedImages, rows: np.ndarray, cache: FeatureCache | None, with_map: bool
) -> dict[str, list]:
    """Return the mean `features` of the images at `rows` and, for torchvision's networks, their mean `feature_map`."""
    sample = rows[:: math.ceil(len(rows) / FEATURE_SAMPLE_SIZE)]
    h = cache.read_features(rows) if cache else encode_cached_images(encoder, images, sample)
    average = {"features": h.mean(0).tolist()}
    if with_map and isinstance(encoder.arch, str):
        pixels = images.read_batch(rows[:: math.ceil(len(rows) / MAP_SAMPLE_SIZE)]).to(encoder.device)
        with torch.no_grad():
            views = augment.plain_view(pixels, encoder.input_size, encoder.equalised).split(4)
            maps = torch.cat([_record_activations(encoder.eval(), x)[1][0] for x in views])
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
        gradients = dict.fromkeys(encoders, torch.tensor(0.0))
        grids = []
        excess_logit = 0.0
        for classifier, reference in zip(classifiers, references, strict=True):
            encoder = classifier.model.encoder
            gradient, excess = classifier.explain_log_odds(row, label, reference["features"])
            gradients[encoder] = gradients[encoder] + gradient
            excess_logit += excess
            if "feature_map" in reference:  # what every image contributes at each position, such as its corners
                average_map = reference["feature_map"].requires_grad_()
                [map_gradient] = torch.autograd.grad(encoder.pool(average_map[None])[0], average_map, gradient)
                grids.append(-(average_map.detach() * map_gradient).sum(0))

        pixels = data.read_image(paths[row], get_cache_side(encoders[0]))[None, None]
        for encoder, gradient in gradients.items():
            x = augment.plain_view(pixels, encoder.input_size, encoder.equalised).to(encoder.device)
            if encoder.arch_name == "gmic":  # it outputs a map for each label
                logits = encoder.features.compute_saliency_logits(encoder.scale_input(x)).detach()
                labels = next(other.model.labels for other in classifiers if other.model.encoder is encoder)
                grids.append(logits[0, labels.index(label)] / logits[0, 0].numel())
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


# Drawing the maps over their images, all on one diverging scale


class ScoredScan(NamedTuple):
    row: int
    path: str
    risk: float
    cells: np.ndarray  # each one's contribution to the logit


def blend_heatmap(grey: np.ndarray, strength: np.ndarray) -> Image.Image:
    """Tint `grey` [H, W] red where `strength` is positive and blue where it is negative, fully at 1 and -1."""
    opacity = MAX_OPACITY * np.abs(strength).clip(max=1)[..., None]
    colour = np.where(strength[..., None] > 0, RAISING_COLOUR, LOWERING_COLOUR)
    return Image.fromarray((grey[..., None] * (1 - opacity) + colour * opacity).round().astype(np.uint8))


def draw_panel(scan: ScoredScan, limit: float, caption: str) -> Image.Image:
    grey = ImageOps.contain(Image.fromarray(data.read_image(scan.path).numpy()), (SIDE, SIDE))
    strength = Image.fromarray(scan.cells / np.float32(limit)).resize(grey.size, Image.Resampling.BICUBIC)
    result = Image.new("RGB", (SIDE, SIDE + CAPTION_HEIGHT))
    corner = ((SIDE - grey.width) // 2, (SIDE - grey.height) // 2)
    result.paste(blend_heatmap(np.asarray(grey), np.asarray(strength)), corner)
    caption_centre = (SIDE / 2, SIDE + CAPTION_HEIGHT / 2)
    ImageDraw.Draw(result).text(caption_centre, caption, "white", ImageFont.load_default(18), "mm")
    return result


def draw_colour_bar(limit: float) -> Image.Image:
    result = Image.new("RGB", (SIDE, LEGEND_HEIGHT))
    strength = np.tile(np.linspace(-1, 1, SIDE - 32), (14, 1))
    result.paste(blend_heatmap(np.full(strength.shape, 128), strength), (16, 4))
    draw = ImageDraw.Draw(result)
    font = ImageFont.load_default(13)
    draw.text((16, 32), f"{-limit:.2g}", "white", font, "lm")
    draw.text((SIDE / 2, 32), "What a cell adds to the logit", "white", font, "mm")
    draw.text((SIDE - 16, 32), f"{limit:+.2g}", "white", font, "rm")
    return result


def draw_sheet(panels: list[Image.Image], limit: float) -> Image.Image:
    width, height = panels[0].size
    rows = math.ceil(len(panels) / COLUMN_COUNT)
    result = Image.new("RGB", (width * min(len(panels), COLUMN_COUNT), height * rows + LEGEND_HEIGHT))
    for i, image in enumerate(panels):
        result.paste(image, (width * (i % COLUMN_COUNT), height * (i // COLUMN_COUNT)))
    result.paste(draw_colour_bar(limit), ((result.width - SIDE) // 2, height * rows))
    return result


def make_file_name(name: str, used_stems: set[str]) -> str:
    """An id is not a safe file name. This keeps its letters, in any script, and avoids `used_stems`."""
    base = re.sub(r"[^\w-]+", "_", name).encode()[-150:].decode(errors="ignore")
    stem = base
    number = 1
    while stem.casefold() in used_stems:
        number += 1
        stem = f"{base}.{number}"
    used_stems.add(stem.casefold())
    return f"{stem}.png"


def plan_files(names: Iterable[str]) -> dict[str, tuple[str, int]]:
    """Return for each file name whose scans it shows and the index of the first, given each scan's name."""
    used_stems: set[str] = set()
    return {
        make_file_name(name, used_stems): (name, start)
        for name, scan_count in sorted(Counter(names).items())
        for start in range(0, scan_count, PANELS_PER_FILE)
    }


def check_outputs(output_directory: Path, names: Iterable[str], protected_paths: Iterable[str | Path | None]) -> None:
    """Reject heatmaps for these `names` if they would replace a protected path, or anything but earlier heatmaps."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"--heatmaps {output_directory} is a file; choose a directory")
    file_names = [*plan_files(names), INDEX_FILE]
    files = {os.path.realpath(output_directory / name) for name in file_names}
    if conflicts := files.intersection(map(os.path.realpath, filter(None, protected_paths))):
        raise InputError(f"--heatmaps would replace {min(conflicts)}, which this command uses; choose another path")
    OutputDirectory(output_directory, "heatmap").check_replaceable(file_names)


def write_heatmaps(
    output_directory: Path, scans: Iterable[ScoredScan], names: Sequence[str], hours: np.ndarray | None, label: str
) -> None:
    """Write a PNG for each name: one scan, or a patient's scans in order with the risk after each (Figure 4)."""
    scans = sorted(scans, key=lambda scan: 0 if hours is None else np.nan_to_num(hours[scan.row], nan=np.inf))
    limit = float(np.percentile(np.abs([scan.cells for scan in scans]), 99)) or 1
    groups = group_values((names[scan.row], scan) for scan in scans)
    files = plan_files(names[scan.row] for scan in scans)
    with OutputDirectory(output_directory, "heatmap").replace_files(delete_stale=False) as staging:
        for file_name, (name, start) in files.items():
            panels = []
            for scan in groups[name][start : start + PANELS_PER_FILE]:
                time_text = "" if hours is None or np.isnan(hours[scan.row]) else f"{hours[scan.row]:,.0f} h     "
                panels.append(draw_panel(scan, limit, f"{time_text}{label}: {scan.risk:.1%}"))
            draw_sheet(panels, limit).save(staging / file_name, compress_level=1)
        write_table(staging / INDEX_FILE, {"file": list(files), "id": [name for name, _ in files.values()]})
