"""Decode each image once, and compute each array of it once, in a directory that all epochs, runs and ranks share."""

import hashlib
import multiprocessing
import os
import shutil
import signal
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import data
from data import DataError, DecodedImage, decode_image, is_dicom, stored_side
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
        size_mb = len(paths) * self.side**2 / 1e6
        if size_mb > (free_mb := shutil.disk_usage(self.directory).free / 1e6):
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


def decode_images(paths: Sequence[str], side: int, worker_count: int) -> Iterator[DecodedImage | str]:
    """Yield the image or the error message of each file, in order.

    Worker processes take the files round-robin. A damaged file can make a DICOM decoder abort its process;
    that file is then reported, and a new worker continues from the next. Running out of memory raises MemoryError.
    """
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork":  # each worker then spends seconds and 300 MB on imports
        worker_count = min(worker_count, 4, 1 + len(paths) // 250)
    elif not worker_count and any(os.path.isfile(p) and os.access(p, os.R_OK) and is_dicom(p) for p in paths):
        worker_count = 1  # a fork costs little, and isolates a decoder that aborts
    if not worker_count:
        yield from (_try_read_image(path, side) for path in paths)
        return

    def start_worker(first_index: int) -> tuple[multiprocessing.Process, Connection]:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        arguments = (paths[first_index::worker_count], side, receiver, sender)
        worker = multiprocessing.Process(target=_run_decode_worker, args=arguments, daemon=True)
        worker.start()
        sender.close()
        return worker, receiver

    pool = [start_worker(i) for i in range(min(worker_count, len(paths)))]
    try:
        for i, path in enumerate(paths):
            worker, receiver = pool[i % worker_count]
            try:
                result = receiver.recv()
            except (EOFError, OSError):  # the worker has died, before or during its message
                worker.join()
                if worker.exitcode == -signal.SIGKILL:  # what the kernel's OOM killer sends
                    raise MemoryError(f"out of memory while decoding {path}: its worker was killed") from None
                result = f"{path}: damaged; its decoder crashed"
                pool[i % worker_count] = start_worker(i + worker_count)
            if isinstance(result, MemoryError):
                raise result
            yield result
    finally:
        for worker, _ in pool:
            worker.kill()
            worker.join()


def _run_decode_worker(paths: Sequence[str], side: int, receiver: Connection, sender: Connection) -> None:
    receiver.close()  # so that `send` fails, and the worker exits, if the parent is killed
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # C decoders write warnings even for valid files
    with suppress(BrokenPipeError, KeyboardInterrupt):
        try:
            for path in paths:
                sender.send(_try_read_image(path, side))
        except MemoryError as error:
            sender.send(error)


def _try_read_image(path: str, side: int) -> DecodedImage | str:
    try:
        return decode_image(path, side)
    except DataError as error:
        return str(error)


def get_or_compute_rows(
    directory: Path, keys: np.ndarray, compute_rows: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return a row of values for each key. `compute_rows` gets the positions in `keys` of those not cached."""
    positions = {key: position for position, key in enumerate(keys.tolist())}
    rows: dict[bytes, np.ndarray] = {}
    _read_blocks(directory, positions, rows)
    if len(rows) < len(positions):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        with hold_lock(directory / ".array-cache.lock", should_wait=True):
            _read_blocks(directory, positions, rows)  # another job may have held the lock
            missing = np.array([position for key, position in positions.items() if key not in rows])
            for start in range(0, len(missing), BLOCK_SIZE):
                block = missing[start : start + BLOCK_SIZE]
                values = compute_rows(block)
                with open_atomic(directory / f"{os.urandom(8).hex()}.npz", "wb") as file:
                    np.savez(file, keys=keys[block], values=values)
                rows.update(zip(keys[block].tolist(), values, strict=True))
    return np.array([rows[key] for key in keys.tolist()])


def _read_blocks(directory: Path, keys: Collection[bytes], rows: dict[bytes, np.ndarray]) -> None:
    """Add to `rows` those of `keys` that the blocks in `directory` hold. A corrupt block is deleted."""
    for file in sorted(directory.glob(BLOCK_PATTERN)):
        try:
            with open(file, "rb") as stream, np.load(stream) as block:
                if indices := {
                    key: i for i, key in enumerate(block["keys"].tolist()) if key in keys and key not in rows
                }:
                    rows.update(zip(indices, block["values"][list(indices.values())], strict=True))
        except MemoryError:
            raise
        except Exception:  # a corrupt zip raises many exception types
            file.unlink(missing_ok=True)
