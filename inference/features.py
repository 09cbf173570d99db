"""Encode the plain views of images, in fp32: directly, or once for each frozen encoder through a cache."""

import copy
import functools
import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.densenet import _DenseBlock, _DenseLayer
from tqdm import tqdm

import augment
from data import DecodedImage
from imaging.cache import CachedImages, get_or_compute_rows
from models import Encoder
from utils import devices
from utils.files import compute_digest, open_atomic

DENSE_BLOCK_TYPES = {_DenseBlock, _DenseLayer, nn.BatchNorm2d, nn.ReLU, nn.Conv2d}


def encode_images(encoders: Sequence[Encoder], images: Iterable[DecodedImage], image_count: int) -> list[np.ndarray]:
    """Return the features [image_count, width] of the images from each encoder, in evaluation mode."""
    device = encoders[0].device
    size = encoders[0].input_size
    batch_size_at_224 = 4 if device.type == "cpu" else 128
    batch_size = max(1, min(256, batch_size_at_224 * 224**2 // size**2))
    stream = iter(tqdm(images, "encode", image_count, leave=False, disable=None))
    batches = iter(lambda: [image.pixels for image in itertools.islice(stream, batch_size)], [])
    networks = [fold_dense_blocks(encoder.eval()) if device.type == "cpu" else encoder.eval() for encoder in encoders]

    @torch.no_grad()
    def encode_batch(batch: list[np.ndarray]) -> list[np.ndarray]:
        pixels = torch.from_numpy(np.stack(batch)[:, None]).to(device)
        return [network(augment.plain_view(pixels, size, network.equalised)).cpu().numpy() for network in networks]

    results = [np.empty((image_count, encoder.width), np.float32) for encoder in encoders]
    max_threads = image_count // batch_size if device.type == "cpu" else 0
    with devices.split_cpu_threads(max_threads) as thread_count:
        for i, batch_features in enumerate(devices.prefetch(encode_batch, batches, thread_count)):
            for result, h in zip(results, batch_features, strict=True):
                result[i * batch_size : i * batch_size + len(h)] = h
    return results


def encode_cached_images(encoder: Encoder, images: CachedImages, rows: np.ndarray) -> np.ndarray:
    decoded = devices.prefetch_batches(images.read_entry, rows.tolist(), encoder.device)
    return encode_images([encoder], decoded, len(rows))[0]


class FeatureCache:
    """This stores the features of a frozen encoder beside the cached images, by content hash."""

    def __init__(self, encoder: Encoder, encoder_digest: str, images: CachedImages) -> None:
        self.encoder = encoder
        self.images = images
        identity = compute_digest(encoder_digest, encoder.arch, encoder.equalised, encoder.input_size)
        self.directory = _find_directory(images.directory, identity, _encode_test_image(encoder, images.side))
        self.is_loaded = np.zeros(len(images), bool)
        self.values = np.empty((len(images), encoder.width), np.float32)  # unused pages take no memory

    def read_features(self, rows: np.ndarray) -> np.ndarray:
        """Return the features [rows, width], without keeping them in memory."""
        if self.is_loaded[rows].all():
            return self.values[rows]
        return get_or_compute_rows(
            self.directory,
            self.images.content_hashes[rows],
            lambda positions: encode_cached_images(self.encoder, self.images, rows[positions]),
        )

    def load_features(self, rows: np.ndarray) -> None:
        """Keep the features of `rows` in memory, for training."""
        if not self.is_loaded[rows].all():
            self.values[rows] = self.read_features(rows)
            self.is_loaded[rows] = True


@functools.lru_cache(1)  # the runs of a sweep share one frozen encoder
def _encode_test_image(encoder: Encoder, side: int) -> np.ndarray:
    """Return the features of a fixed image, which has noise on a gradient and every grey level."""
    noise = np.random.default_rng(0).random((side, side))
    pixels = (256 * (0.5 * noise + 0.6 * np.linspace(0, 1, side) ** 2)).clip(max=255).astype(np.uint8)
    return encode_images([encoder], [DecodedImage(pixels, 1)], 1)[0]


def _find_directory(parent: Path, identity: str, test_features: np.ndarray) -> Path:
    """Return a directory whose features came from code that gives these `test_features`, so that none is stale."""
    for file in sorted(parent.glob(f"features-{identity}-*/test-image.npy")):
        with suppress(ValueError, EOFError):  # a damaged file, or another width
            if np.abs(np.load(file) - test_features).max() <= 2e-5 * np.abs(test_features).max():
                return file.parent
    directory = parent / f"features-{identity}-{compute_digest(test_features)[:8]}"
    with open_atomic(directory / "test-image.npy", "wb") as stream:
        np.save(stream, test_features)
    return directory


# A faster form of torchvision's dense blocks, for inference on a CPU


@torch.no_grad()
def fold_dense_blocks(encoder: Encoder) -> Encoder:
    """Return a shallow copy of `encoder`, in which each unmodified dense block is replaced by an equivalent one."""
    folded = copy.copy(encoder)
    features = copy.copy(encoder.features)
    folded._modules = encoder._modules | {"features": features}
    features._modules = dict(features._modules)
    for name, block in encoder.features.named_children():
        if set(map(type, block.modules())) == DENSE_BLOCK_TYPES:
            features.add_module(name, FoldedDenseBlock(block))
    return folded


class FoldedDenseBlock(nn.Module):
    """BatchNorm is folded into the convolutions, and layers append to one buffer, so nothing is concatenated."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.added_width = sum(layer.conv2.out_channels for layer in block.values())
        self.layers = []
        for layer in block.values():
            scale = layer.norm1.weight * (layer.norm1.running_var + layer.norm1.eps).rsqrt()
            shift = layer.norm1.bias - scale * layer.norm1.running_mean
            bottleneck = fuse_conv_bn_eval(layer.conv1, layer.norm2)
            bottleneck.dilation = (2, 2)  # no effect on a 1x1 kernel, but torch then uses oneDNN on one thread too
            rest = nn.Sequential(layer.relu1, bottleneck, layer.relu2, layer.conv2)
            self.layers.append((scale[:, None, None], shift[:, None, None], rest))

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[1]
        maps = x.new_empty(len(x), *x.shape[2:], width + self.added_width).permute(0, 3, 1, 2)  # channels last
        maps[:, :width] = x
        for scale, shift, rest in self.layers:
            x = rest(torch.addcmul(shift, maps[:, :width], scale))
            maps[:, width : width + x.shape[1]] = x
            width += x.shape[1]
        return maps
