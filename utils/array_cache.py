"""Cache one array row for each key on disk, such as the frozen features of each image's content hash.

The cache is a directory of blocks. Each is an .npz of keys and values, written atomically, with its checksums.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from utils.files import open_atomic

BLOCK_SIZE = 1024  # rows; a killed job resumes from its last complete block
BLOCK_PATTERN = "[0-9a-f]" * 16 + ".npz"  # no other file is read, or deleted as corrupt


def get_or_compute_rows(
    directory: Path, keys: np.ndarray, compute_rows: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """A row of values for each key. `compute_rows` is given positions in `keys`, and only those not cached."""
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
    """Indices into the sorted `keys`, with their values, until every key has been yielded."""
    missing = np.ones(len(keys), bool)
    files = set(directory.glob(BLOCK_PATTERN))
    yield from _read_blocks(files, keys, missing)
    if not missing.any():
        return
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(directory / ".array-cache.lock"):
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
    """The rows of these blocks whose keys are `missing`. Clears those keys in `missing`."""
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
