"""Select the images of a pretraining run: all that --data lists, except those of test patients."""

import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cohort import image_files, manifest
from training.image_cache import CachedImages, ImageReader
from training.runtime import print_on_rank_zero
from utils.cli import InputError
from utils.tables import Table, read_table


class PretrainingSource(NamedTuple):
    """A source is one value of --data: a manifest, or a directory, where each image counts as a patient."""

    paths: list[str]
    patients: list[str]
    is_test: np.ndarray
    table: Table | None = None


class UnlabelledDataset(NamedTuple):
    images: CachedImages
    read_errors: list[str]
    manifests: list[tuple[Table, np.ndarray]]  # each with a mask of the rows that are in `images`


def load_unlabelled_dataset(locations: Sequence[Path], reader: ImageReader) -> UnlabelledDataset:
    sources = [_read_source(location) for location in locations]
    masks = _mask_test_patients(sources)
    paths: list[str] = []
    for source, mask in zip(sources, masks, strict=True):
        paths += itertools.compress(source.paths, mask)
    if not paths:
        raise InputError("--data has no images outside its test split")
    images = reader.load_images(list(dict.fromkeys(paths)))
    read_errors = list(images.read_errors.values())
    images.drop_unreadable()

    manifests, readable_paths = [], set(images.paths)
    for source, mask in zip(sources, masks, strict=True):
        if source.table:
            manifests.append((source.table, mask & [path in readable_paths for path in source.paths]))
    return UnlabelledDataset(images, read_errors, manifests)


def _read_source(location: Path) -> PretrainingSource:
    if location.is_dir():
        paths, skipped_counts = image_files.find_images(location.resolve())
        print_on_rank_zero(f"{location}: {len(paths):,} images; {image_files.describe_skipped_files(skipped_counts)}")
        return PretrainingSource(paths, paths, np.zeros(len(paths), bool))
    table = read_table(location, ["path"])
    is_test = manifest.read_split(table) == "test" if "split" in table else np.zeros(len(table), bool)
    patients = table["patient_id" if "patient_id" in table else "path"]
    return PretrainingSource(table.read_paths(), patients, is_test, table)


def _mask_test_patients(sources: list[PretrainingSource]) -> list[np.ndarray]:
    """Return for each source the mask of the scans whose patients have no file in any source's test split."""
    resolve_directory = functools.cache(os.path.realpath)
    source_files = [
        [(resolve_directory(directory), name) for directory, name in map(os.path.split, source.paths)]
        for source in sources
    ]
    test_files: set[tuple[str, str]] = set()
    for source, files in zip(sources, source_files, strict=True):
        test_files.update(itertools.compress(files, source.is_test))
    masks = []
    for source, files in zip(sources, source_files, strict=True):
        excluded = {patient for patient, file in zip(source.patients, files, strict=True) if file in test_files}
        masks.append(np.array([patient not in excluded for patient in source.patients], bool))
    return masks
