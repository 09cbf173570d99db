"""Decode each image once, into a directory that all epochs, runs and ranks share."""

import hashlib
import os
import shutil
import sys
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from data import DataError, DecodedImage, decode_image, stored_side
from models import Encoder
from training import runtime
from training.decoding import decode_images
from utils.cli import InputError
from utils.files import create_staging_directory

DECODER_VERSION = b"2"  # part of each cache key; change it whenever a file comes to decode to other pixels
KEY_DTYPE = "S24"  # the dtype of an array of 96-bit hashes, in hexadecimal


def get_cache_side(encoder: Encoder) -> int:
    """Return the side at which the images of `encoder` are read. GMIC is never given a crop, so it states its own."""
    side = stored_side(encoder.input_size)
    return encoder.arch.get("cache_side", side) if isinstance(encoder.arch, dict) else side


def compute_file_key(path: str, salt: bytes = b"") -> str:
    """Return a hash of the file's path, size and change times, so that a replaced file has a new key."""
    try:
        stat = os.stat(path)
        identity = (os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    except (OSError, ValueError):
        identity = (path, 0, 0, 0)  # decoding reports the error
    return hashlib.blake2b(ascii(identity).encode(), digest_size=12, salt=salt).hexdigest()


class CachedImages:
    """These are the images at `paths`, each resized to a square of `side` pixels.

    An entry is raw pixels in a file named `{file key}_{checksum}_{content hash}_{aspect}`, written atomically.
    `content_hashes` are equal for equal images. `read_errors` maps each unreadable image's index to its message.
    """

    def __init__(self, paths: Sequence[str], directory: str | Path, side: int, workers: int = 0) -> None:
        self.paths, self.side, self.directory = paths, side, Path(directory) / f"{side}px"
        Path(directory).mkdir(0o700, parents=True, exist_ok=True)  # patient images: readable by the owner only
        self.directory.mkdir(0o700, exist_ok=True)
        keys = [compute_file_key(path, DECODER_VERSION) for path in paths]
        entries, errors = self._list_entries(), {}
        if not all(key in entries for key in keys):
            (Path(directory) / ".image-cache").touch()  # marks the cache for directory searches
            with FileLock(Path(directory) / ".image-cache.lock"):
                entries = self._list_entries()  # another job may have filled it before the lock was acquired
                missing = {key: path for key, path in zip(keys, paths, strict=True) if key not in entries}
                errors = self._fill_entries(missing, workers) if missing else {}
            entries = self._list_entries()
        self.read_errors = {i: errors[key] for i, key in enumerate(keys) if key in errors}
        self.entries = [entries.get(key, f"{key}_0_unreadable_1") for key in keys]
        self.checksums = np.array([int(entry.split("_")[1], 16) for entry in self.entries], np.uint32)
        self.content_hashes = np.array([entry.split("_")[2] for entry in self.entries], KEY_DTYPE)

    def _list_entries(self) -> dict[str, str]:
        shards = filter(Path.is_dir, self.directory.glob("[0-9a-f][0-9a-f]"))
        names = (name for shard in shards for name in os.listdir(shard))
        return {name.partition("_")[0]: name for name in names if name.count("_") == 3}

    def _fill_entries(self, paths: dict[str, str], worker_count: int) -> dict[str, str]:
        """Decode and store `paths`, given by file key. Return the error messages of the unreadable ones."""
        size_mb, free_mb = len(paths) * self.side**2 / 1e6, shutil.disk_usage(self.directory).free / 1e6
        if size_mb > free_mb:
            message = f"the cache needs {size_mb:,.0f} MB, but {free_mb:,.0f} are free; use --cache"
            raise DataError(f"{self.directory}: {message}")
        print(f"Caching {len(paths):,} images ({size_mb:,.1f} MB of patient data) in {self.directory}", file=sys.stderr)
        images = decode_images(list(paths.values()), self.side, worker_count)
        errors = {}
        with create_staging_directory(self.directory) as staging:
            for key, image in zip(tqdm(paths, "decode", leave=False, disable=None), images, strict=True):
                if isinstance(image, str):
                    errors[key] = image
                else:
                    self._write_entry(key, image, staging)
        return errors

    def _write_entry(self, key: str, image: DecodedImage, staging: Path) -> None:
        pixels, aspect = image.pixels.tobytes(), f"{image.aspect:f}"
        content_hash = hashlib.sha256(pixels + aspect.encode()).hexdigest()[:24]
        file = self.directory / key[:2] / f"{key}_{zlib.crc32(pixels):08x}_{content_hash}_{aspect}"
        file.parent.mkdir(exist_ok=True)
        (staging / key).write_bytes(pixels)
        (staging / key).replace(file)

    def drop_unreadable(self) -> np.ndarray:
        """Remove the images in `read_errors`, and return the former indices of the rest."""
        kept = np.delete(np.arange(len(self)), list(self.read_errors))
        self.paths = [self.paths[i] for i in kept.tolist()]
        self.entries = [self.entries[i] for i in kept.tolist()]
        self.checksums, self.content_hashes, self.read_errors = self.checksums[kept], self.content_hashes[kept], {}
        return kept

    def __len__(self) -> int:
        return len(self.paths)

    def read_batch(self, rows: Sequence[int] | np.ndarray, pin_memory: bool = False) -> Tensor:
        """Return the images at `rows` as uint8 [N, 1, side, side]."""
        images = torch.empty(len(rows), 1, self.side, self.side, dtype=torch.uint8, pin_memory=pin_memory)
        for index, image in zip(rows, images.numpy(), strict=True):
            image[0] = self.read_entry(index).pixels
        return images

    def read_entry(self, index: int) -> DecodedImage:
        if index in self.read_errors:
            raise DataError(self.read_errors[index])
        entry = self.entries[index]
        key, _, _, aspect = entry.split("_")
        pixels = np.empty((self.side, self.side), np.uint8)
        with suppress(FileNotFoundError), open(f"{self.directory}/{key[:2]}/{entry}", "rb", buffering=0) as file:
            if file.readinto(pixels.data) == pixels.size and zlib.crc32(pixels.data) == self.checksums[index]:
                return DecodedImage(pixels, float(aspect))
        image = decode_image(self.paths[index], self.side)  # the entry is missing or corrupt
        if zlib.crc32(image.pixels.data) != self.checksums[index]:
            raise DataError(f"{self.paths[index]}: changed while this job was using it; run the command again")
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        with create_staging_directory(self.directory) as staging:
            self._write_entry(key, image, staging)
        return image


class ImageReader(NamedTuple):
    """The reader gets images through the cache, and reports every unreadable one before any slow work."""

    cache_directory: Path | None  # training always has one
    side: int
    worker_count: int
    skip_unreadable: bool

    def iterate_images(self, paths: Sequence[str]) -> Iterable[DecodedImage | str]:
        """Yield each image, or its error message. Without a cache directory, no copy is written."""
        if not self.cache_directory:
            return decode_images(paths, self.side, self.worker_count)
        images = self.fill_cache(paths)
        return (images.read_errors.get(i) or images.read_entry(i) for i in range(len(paths)))

    def fill_cache(self, paths: Sequence[str]) -> CachedImages:
        assert self.cache_directory
        images = CachedImages(paths, self.cache_directory, self.side, self.worker_count)
        for read_errors in runtime.gather_objects(
            images.read_errors
        ):  # nodes may differ, and must skip the same images
            images.read_errors |= read_errors
        return images

    def load_images(self, paths: Sequence[str]) -> CachedImages:
        images = self.fill_cache(paths)
        self.check_read_errors(list(images.read_errors.values()), len(paths))
        return images

    def check_read_errors(self, messages: list[str], image_count: int) -> None:
        if messages and (not self.skip_unreadable or len(messages) == image_count):
            hint = "fix them, or pass --skip-unreadable" if len(messages) < image_count else "check the paths"
            summary = f"{len(messages):,} of {image_count:,} images cannot be read; {hint}:"
            raise InputError("\n  ".join([summary, *messages]))
        if messages:
            runtime.print_on_rank_zero(f"Skipping {len(messages):,} unreadable images")
