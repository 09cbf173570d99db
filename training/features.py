"""Encode images: directly, or once for each frozen encoder and image through a cache."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import augment
import data
from models import Encoder
from training import checkpoint, densenet, runtime
from training.image_cache import CachedImages
from utils.array_cache import get_or_compute_rows

FLIPS = ((), (2,), (3,), (2, 3))  # the axes that each flip reverses


def encode_images(
    encoders: Sequence[Encoder],
    images: Iterable[data.DecodedImage],
    image_count: int,
    size: int,
    precision: torch.dtype = torch.float32,
    flip: tuple[int, ...] = (),
) -> list[np.ndarray]:
    """Return the features [image_count, width] of the images from each encoder, in evaluation mode."""
    device = encoders[0].device
    batch_size_at_224 = 4 if device.type == "cpu" else 128
    batch_size = max(1, min(256, batch_size_at_224 * 224**2 // size**2))
    stream = iter(tqdm(images, "encode", image_count, leave=False, disable=True if runtime.get_rank() > 0 else None))
    batches = iter(lambda: [image.pixels for image in itertools.islice(stream, batch_size)], [])
    forwards = [_build_forward(encoder.eval(), size, precision, for_training=bool(flip)) for encoder in encoders]

    @torch.no_grad()
    def encode_batch(batch: list[np.ndarray]) -> list[np.ndarray]:
        pixels = torch.from_numpy(np.stack(batch)[:, None]).to(device)
        views = [augment.plain_view(pixels, size, encoder.equalised).flip(flip) for encoder in encoders]
        return [forward(x).cpu().numpy() for forward, x in zip(forwards, views, strict=True)]

    results = [np.empty((image_count, encoder.width), np.float32) for encoder in encoders]
    max_threads = image_count // batch_size if device.type == "cpu" else 0
    with runtime.split_cpu_threads(max_threads) as thread_count:
        for i, batch_features in enumerate(runtime.prefetch(encode_batch, batches, thread_count)):
            for result, h in zip(results, batch_features, strict=True):
                result[i * batch_size : i * batch_size + len(h)] = h
    return results


@torch.no_grad()
def _build_forward(encoder: Encoder, size: int, precision: torch.dtype, for_training: bool) -> Callable[..., Tensor]:
    """Low precision is for training, and for where it was measured to change no risk by 0.01.

    That is DenseNet-121 after its first transition, on an image with enough pixels to average the rounding out.
    """
    fp32_layers = densenet.fold_batchnorm(encoder.features) if densenet.is_foldable(encoder) else encoder.features

    def run_in_fp32(x: Tensor) -> Tensor:
        return encoder.pool(fp32_layers(encoder.scale_input(x)))

    def run_in_low_precision(x: Tensor) -> Tensor:
        with runtime.autocast(x.device, precision):
            return encoder(x)

    def run_in_mixed_precision(x: Tensor) -> Tensor:
        maps = fp32_layers[:6](encoder.scale_input(x))
        with runtime.autocast(x.device, precision):
            maps = encoder.features[6:-1](maps.to(precision))
        return encoder.pool(encoder.features.norm5(maps.float()))

    if precision == torch.float32:
        return run_in_fp32
    if for_training:
        return run_in_low_precision
    return run_in_mixed_precision if encoder.arch == "densenet121" and size >= 224 else run_in_fp32


def encode_cached_images(
    encoder: Encoder,
    images: CachedImages,
    rows: np.ndarray,
    precision: torch.dtype = torch.float32,
    flip: tuple[int, ...] = (),
) -> np.ndarray:
    decoded = runtime.prefetch_batches(images.read_entry, rows.tolist(), encoder.device)
    return encode_images([encoder], decoded, len(rows), encoder.input_size, precision, flip)[0]


class FrozenFeatureCache:
    """In CL (4.3), a frozen encoder's input is an image or one of its three flips, so each is encoded once.

    Features are stored in the image cache by content hash. Unflipped images are the ones scored, so they use fp32.
    """

    def __init__(self, encoder: Encoder, encoder_digest: str, images: CachedImages) -> None:
        self.encoder, self.images = encoder, images
        self.identity = (encoder_digest, encoder.arch, encoder.equalised, encoder.input_size)
        self.is_loaded = np.zeros(len(images), bool)
        self.values = np.empty((len(FLIPS), len(images), encoder.width), np.float32)  # unused pages take no memory
        self.view_count = 1

    def _load_features(self, rows: np.ndarray, precision: torch.dtype, flip: tuple[int, ...]) -> np.ndarray:
        def compute_rows(positions: np.ndarray) -> np.ndarray:
            return encode_cached_images(self.encoder, self.images, rows[positions], precision, flip)

        directory = self.images.directory / f"features-{checkpoint.compute_digest(self.identity, precision, flip)}"
        return get_or_compute_rows(directory, self.images.content_hashes[rows], compute_rows)

    def _load_missing(self, rows: np.ndarray) -> None:
        if len(missing := rows[~self.is_loaded[rows]]):
            self.values[0, missing] = self._load_features(missing, torch.float32, ())
            self.is_loaded[missing] = True

    def get_features(self, rows: np.ndarray) -> np.ndarray:
        """Return the features [rows, width] of the unflipped images."""
        if self.is_loaded[rows].all():
            return self.values[0, rows]
        return self._load_features(rows, torch.float32, ())  # only training keeps them in memory

    def load_flips(self, rows: np.ndarray, precision: torch.dtype) -> None:
        """Add the three flips of these training rows to what `get_views` returns."""
        self._load_missing(rows)
        for i, flip in enumerate(FLIPS[1:], 1):
            self.values[i, rows] = self._load_features(rows, precision, flip)
        self.view_count = len(FLIPS)
        runtime.wait_for_ranks()

    def get_views(self, rows: np.ndarray) -> np.ndarray:
        """Return the features [1 or 4, rows, width] of each view, for training."""
        self._load_missing(rows)
        return self.values[: self.view_count, rows]


def sample_view(views: Tensor) -> Tensor:
    """Draw [N, width] from [views, N, width]. With all flips, that equals encoding `augment.finetune_view`."""
    image_count, device = views.shape[1], views.device
    return views[torch.randint(len(views), (image_count,), device=device), torch.arange(image_count, device=device)]
