"""Decode each image once, and compute each array of it once, in a directory that all epochs, runs and ranks share."""

import hashlib
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import data
from data import DataError, DecodedImage, decode_image, stored_side
from imaging.decoding import decode_images
from models import Encoder
from utils.cli import InputError
from utils.files import hash_file, hold_lock, open_atomic

DECODER_DIGEST = bytes.fromhex(hash_file(Path(data.__file__)))[:16]  # in each key, so an edit to data.py takes effect
KEY_DTYPE = "S24"  # the dtype of an array of 96-bit hashes, in hexadecimal
BLOCK_SIZE = 1024  # rows of arrays in one file; a killed job resumes from its last complete block
BLOCK_PATTERN = "[0-9a-f]" * 16 + ".npz"  # no other file is read, or deleted as corrupt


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

    An entry is raw pixels in a file named `{file key}_{checksum}_{content hash}_{aspect}`, and is verified when read.
    `content_hashes` are equal for equal images. `read_errors` maps each unreadable image's index to its message.
    """

    def __init__(self, paths: Sequence[str], directory: str | Path, side: int, workers: int = 0) -> None:
        self.paths = paths
        self.side = side
        self.directory = Path(directory) / f"{side}px"
        Path(directory).mkdir(0o700, parents=True, exist_ok=True)  # patient images: readable by the owner only
        self.directory.mkdir(0o700, exist_ok=True)
        keys = [compute_file_key(path, DECODER_DIGEST) for path in paths]
        entries = self._list_entries()
        errors = {}
        if not all(key in entries for key in keys):
            (Path(directory) / ".image-cache").touch()  # marks the cache for directory searches
            with hold_lock(Path(directory) / ".image-cache.lock", should_wait=True):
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
        for key, image in zip(tqdm(paths, "decode", leave=False, disable=None), images, strict=True):
            if isinstance(image, str):
                errors[key] = image
            else:
                self._write_entry(key, image)
        return errors

    def _write_entry(self, key: str, image: DecodedImage) -> None:
        pixels = image.pixels.tobytes()
        content_hash = hashlib.sha256(pixels + f"{image.aspect:f}".encode()).hexdigest()[:24]
        file = self.directory / key[:2] / f"{key}_{zlib.crc32(pixels):08x}_{content_hash}_{image.aspect:f}"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(pixels)

    def drop_unreadable(self) -> np.ndarray:
        """Remove the images in `read_errors`, and return the former indices of the rest."""
        kept = np.delete(np.arange(len(self)), list(self.read_errors))
        self.paths = [self.paths[i] for i in kept.tolist()]
        self.entries = [self.entries[i] for i in kept.tolist()]
        self.checksums = self.checksums[kept]
        self.content_hashes = self.content_hashes[kept]
        self.read_errors = {}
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
        self._write_entry(key, image)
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
        return CachedImages(paths, self.cache_directory, self.side, self.worker_count)

    def check_read_errors(self, messages: list[str], image_count: int) -> None:
        if messages and (not self.skip_unreadable or len(messages) == image_count):
            hint = "fix them, or pass --skip-unreadable" if len(messages) < image_count else "check the paths"
            summary = f"{len(messages):,} of {image_count:,} images cannot be read; {hint}:"
            raise InputError("\n  ".join([summary, *messages]))
        if messages:
            print(f"Skipping {len(messages):,} unreadable images")


def get_or_compute_rows(
    directory: Path, keys: np.ndarray, compute_rows: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return a row of values for each key. `compute_rows` gets the positions in `keys` of those not cached."""
    result = np.empty((0, 0), np.float32)  # for no keys; else the first block gives a row's shape and dtype
    unique_keys, first_positions, inverse = np.unique(keys, return_index=True, return_inverse=True)
    for key_indices, values in _iterate_blocks(directory, unique_keys, first_positions, compute_rows):
        if not len(result):
            result = np.empty((len(keys), *values.shape[1:]), values.dtype)
        result[first_positions[key_indices]] = values
    repeats = np.flatnonzero(first_positions[inverse] != np.arange(len(keys)))
    result[repeats] = result[first_positions[inverse[repeats]]]
    return result


def _iterate_blocks(
    directory: Path, keys: np.ndarray, positions: np.ndarray, compute_rows: Callable[[np.ndarray], np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield indices into the sorted `keys`, with their values, until every key has been yielded."""
    missing = np.ones(len(keys), bool)
    files = set(directory.glob(BLOCK_PATTERN))
    yield from _read_blocks(files, keys, missing)
    if not missing.any():
        return
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with hold_lock(directory / ".array-cache.lock", should_wait=True):
        yield from _read_blocks(set(directory.glob(BLOCK_PATTERN)) - files, keys, missing)  # from another job
        missing_indices = np.flatnonzero(missing)
        missing_indices = missing_indices[positions[missing_indices].argsort()]  # in the caller's order
        for start in range(0, len(missing_indices), BLOCK_SIZE):
            key_indices = missing_indices[start : start + BLOCK_SIZE]
            values = compute_rows(positions[key_indices])
            with open_atomic(directory / f"{os.urandom(8).hex()}.npz", "wb") as file:
                np.savez(file, keys=keys[key_indices], values=values)
            yield key_indices, values


def _read_blocks(
    files: Iterable[Path], keys: np.ndarray, missing: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of these blocks whose keys are `missing`, and clear those keys in `missing`."""
    for file in sorted(files):
        if not missing.any():
            return
        try:
            with open(file, "rb") as stream, np.load(stream) as block:
                stored = block["keys"]
                key_indices = np.searchsorted(keys, stored).clip(max=len(keys) - 1)
                is_requested = (keys[key_indices] == stored) & missing[key_indices]
                if not is_requested.any():
                    continue
                values = block["values"][is_requested]
        except MemoryError:
            raise
        except Exception:  # a corrupt zip raises many exception types
            file.unlink(missing_ok=True)
            continue
        missing[key_indices[is_requested]] = False
        yield key_indices[is_requested], values
