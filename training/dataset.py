"""Select the images of a run: those that are readable and, for validation and testing, held out."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
from cohort import held_out, image_files, manifest
from cohort.manifest import TaskScans
from imaging.cache import CachedImages, ImageReader
from imaging.fingerprints import get_cached_fingerprints, match_fingerprints
from imaging.record import INDEX_FILE, TRAINED, TrainingRecord
from inference.features import FeatureCache
from training import distributed
from utils import devices
from utils.cli import InputError
from utils.files import compute_digest
from utils.tables import Table, read_table

SPLITS = {"train": "training", "val": "validation", "test": "test"}  # with their titles


class LabelledDataset(NamedTuple):
    """The three splits are rows of `scans`, `images`, `sequences` and `weights`."""

    scans: TaskScans
    images: CachedImages
    sequences: data.Sequences | None
    split: np.ndarray  # blank for a scan that is excluded, or that is only history
    train_rows: np.ndarray  # those with a known label
    val_rows: np.ndarray
    test_rows: np.ndarray
    weights: np.ndarray  # [scans, labels], of each label's loss
    is_label_kept: list[bool]  # for each label that has a known training value
    digest: str  # of all the data that training depends on
    record: TrainingRecord  # of the weights, once they are trained
    tables: dict[str, list[dict]]  # the rows of skipped.csv and excluded.csv
    summary: dict[str, Any]  # for summary.json

    def add_history_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the sorted rows of the images that scoring `rows` needs."""
        return self.sequences.get_member_rows(rows) if self.sequences else np.sort(rows)

    def count_known_labels(self, rows: np.ndarray) -> int:
        return int((~np.isnan(self.scans.y[rows])).sum())

    def has_pretraining_overlap(self, record: TrainingRecord) -> bool:
        """Return whether `record` has most of the training images as labelled ones, judged by a sample."""
        if not len(record.labelled):
            return False
        sample = self.train_rows[:: 1 + len(self.train_rows) // 100]
        return match_fingerprints(get_cached_fingerprints(self.images)[sample], record.labelled).mean() > 0.5

    def iterate_shards(
        self,
        batches: Sequence[Sequence[np.ndarray]],
        rank: int,
        device: torch.device,
        features: FeatureCache | None,
        has_equal_image_counts: bool = False,
    ) -> Iterator[list[Tensor]]:
        """Yield this rank's images or `features`, for MIP `index` and `t`, the clinical values, labels and weights.

        Each of `batches` has the rows of every rank's shard. SyncBatchNorm needs `has_equal_image_counts`.
        """

        def load_shard(shards: Sequence[np.ndarray]) -> list[Tensor]:
            # A rank with an empty shard must still take part in the step, so it gets one scan with a weight of zero.
            is_empty = not len(shards[rank])
            shards = [shard if len(shard) else self.train_rows[:1] for shard in shards]
            rows = shards[rank]
            image_rows, *history = self.sequences.batch(rows) if self.sequences else (rows,)
            if has_equal_image_counts:
                image_rows = np.resize(image_rows, max(len(self.add_history_rows(shard)) for shard in shards))
            is_pinned = device.type == "cuda"
            x = features.read_features(image_rows) if features else self.images.read_batch(image_rows, is_pinned)
            weights = self.weights[rows] * (not is_empty)
            return devices.move_to_device([x, *history, self.scans.clinical[rows], self.scans.y[rows], weights], device)

        if features and batches:
            features.load_features(self.add_history_rows(self.train_rows))
        return devices.prefetch_batches(load_shard, batches, device)


def load_images(
    reader: ImageReader, paths: Sequence[str], is_required: bool = True
) -> tuple[CachedImages, np.ndarray, list[str]]:
    """Return the images that every rank can read, their indices in `paths`, and the errors of the others."""
    images = reader.fill_cache(paths)
    for read_errors in distributed.gather_objects(images.read_errors):
        images.read_errors |= read_errors
    messages = list(images.read_errors.values())
    if is_required:
        reader.check_read_errors(messages, len(paths))
    return images, images.drop_unreadable(), messages


def load_labelled_dataset(
    all_scans: TaskScans,
    reader: ImageReader,
    inherited: TrainingRecord,
    is_declared: bool,
    is_calibration: bool,
    has_censoring_weights: bool,
) -> LabelledDataset:
    """Load the task's scans and their histories. `inherited` is the record of --init.

    Calibration fits the model of --init, so its training split must be held out from that model too.
    """
    task_rows = np.flatnonzero(all_scans.in_task)
    if all_scans.hours is not None:
        histories = data.Sequences(all_scans.patient_ids.tolist(), all_scans.hours, np.flatnonzero(all_scans.lateral))
        task_rows = histories.get_member_rows(task_rows)
    images, readable, read_errors = load_images(reader, all_scans.paths[task_rows].tolist())
    rows = task_rows[readable]
    scans = all_scans.select_rows(rows)
    task_split = np.where(scans.in_task, scans.split, "")
    known_scans = scans.select_labels(~np.isnan(scans.y[task_split == "train"]).all(0) | is_calibration)
    is_label_kept = (known_scans.get_trainable_mask() | is_calibration).tolist()
    if not any(is_label_kept):
        raise InputError("no label has both a positive and a negative scan in the training split")
    scans = known_scans.select_labels(is_label_kept)
    if omitted := [label for label in all_scans.labels if label not in scans.labels]:
        print(f"Not trained, since the training scans do not have both classes: {', '.join(omitted)}")
    sequences = None if scans.hours is None else data.Sequences(scans.patient_ids.tolist(), scans.hours)

    # A held-out patient is excluded if any of their images, or a copy, was or will be used in supervised training.
    checked_splits = ["val", "test"] + ["train"] * is_calibration
    status = _check_against_init(all_scans, reader, inherited, is_declared, checked_splits)
    status[np.delete(task_rows, readable)] = held_out.UNREADABLE
    fingerprints = get_cached_fingerprints(images)
    for split, earlier_splits in (("val", ["train"]), ("test", ["train", "val"])):
        split_rows = np.flatnonzero(scans.split == split)
        earlier_fingerprints = fingerprints[np.isin(scans.split, earlier_splits)]
        is_copy = match_fingerprints(get_cached_fingerprints(images, split_rows), earlier_fingerprints)
        is_overlap = held_out.classify_leakage(scans.patient_ids[split_rows], is_copy) == held_out.OVERLAP
        status[rows[split_rows[is_overlap]]] = held_out.OVERLAP
    usable_split = np.where(held_out.is_held_out(status[rows]), task_split, "")
    train_rows = np.flatnonzero((usable_split == "train") & ~np.isnan(scans.y).all(1))
    val_rows, test_rows = (np.flatnonzero(usable_split == split) for split in ("val", "test"))

    excluded_scans = _list_excluded_scans(all_scans, status)
    is_pretrained_on = match_fingerprints(get_cached_fingerprints(images, test_rows), inherited.unlabelled)
    counts = {split: Counter(row["reason"] for row in excluded_scans if row["split"] == split) for split in SPLITS}
    summary = {
        "exclusions": counts,
        "left_out": {split: counts[split].total() - counts[split][held_out.UNREADABLE] for split in ("val", "test")},
        "scans": {"train": len(train_rows), "val": len(val_rows), "test": len(test_rows)},
        "pretrained_on": {"test": int(is_pretrained_on.sum())},
        "disjoint_patients": is_declared or held_out.DECLARED in status,
    }
    _print_counts(summary)
    if not len(train_rows):
        raise InputError("no labelled training scan is held out from --init, so there is none to calibrate on")

    is_trained = scans.split == "train"
    record = inherited.add_fingerprints(fingerprints[is_trained], labelled=True)
    record = record.add_patients(all_scans.patient_ids[status == held_out.DECLARED], held_out.DECLARED)
    record = record.add_patients(scans.patient_ids[is_trained], TRAINED)
    ids = {"scan_id": scans.scan_ids.tolist(), "patient_id": scans.patient_ids.tolist()}
    scan_times = sequences.ms if sequences else None
    labels = known_scans.labels  # as earlier releases had them, so that their runs resume
    digest = compute_digest(ids, labels, task_split, known_scans.y, scans.clinical, scan_times, images.checksums)
    weights = _compute_loss_weights(scans, usable_split) if has_censoring_weights else np.ones_like(scans.y)
    summary["censoring_weights"] = bool((weights != 1).any())
    tables = {"skipped.csv": [{"problem": text} for text in read_errors], "excluded.csv": excluded_scans}
    splits = usable_split, train_rows, val_rows, test_rows
    return LabelledDataset(scans, images, sequences, *splits, weights, is_label_kept, digest, record, tables, summary)


def _compute_loss_weights(scans: TaskScans, split: np.ndarray) -> np.ndarray:
    """Weight each known label for the censored ones among all scans of its split. A label's weights average 1."""
    weights = np.ones_like(scans.y)
    for rows in (np.flatnonzero(split == "train"), np.flatnonzero(split == "val")):
        split_scans = scans.select_rows(rows)
        for index in np.flatnonzero(~np.isnan(split_scans.y).all(0)).tolist():
            is_known = ~np.isnan(split_scans.y[:, index])
            known_weights = split_scans.compute_censoring_weights(index)[is_known]
            weights[rows[is_known], index] = known_weights / known_weights.mean()
    return weights


def _check_against_init(
    scans: TaskScans, reader: ImageReader, record: TrainingRecord, is_declared: bool, splits: Sequence[str]
) -> np.ndarray:
    """Return the leakage status of the scans in `splits`, from all images of their patients, also outside the task."""
    is_checked = np.isin(scans.split, splits)
    rows = np.flatnonzero(np.isin(scans.split, [*splits, ""]) & (len(record.labelled) > 0))
    images, readable, _ = load_images(reader, scans.paths[rows].tolist(), is_required=False)
    rows = rows[readable]
    fingerprints = get_cached_fingerprints(images, np.arange(len(rows)))
    status = record.classify_scans(scans.patient_ids.tolist(), scans.paths.tolist(), rows, fingerprints, is_declared)
    if held_out.UNCHECKED in status[is_checked]:
        cause = f"--init was trained with labels, but its {INDEX_FILE} is missing, incomplete or another model's"
        raise InputError(f"{cause}. Pass its run directory, if that has the file. {held_out.DECLARATION_HINT}")
    return np.where(is_checked, status, held_out.CLEARED)


def _list_excluded_scans(scans: TaskScans, status: np.ndarray) -> list[dict[str, str]]:
    rows = np.flatnonzero(scans.in_task & (scans.split != "") & ~held_out.is_held_out(status))
    return [
        dict(scan_id=scans.scan_ids[i], patient_id=scans.patient_ids[i], split=str(scans.split[i]), reason=status[i])
        for i in rows
    ]


def _print_counts(summary: dict[str, Any]) -> None:
    print("{train:,} training, {val:,} validation and {test:,} test scans".format(**summary["scans"]))
    for split, counts in summary["exclusions"].items():
        for reason, count in counts.items():
            description = held_out.EXCLUSION_DESCRIPTIONS[reason]
            print(f"Excluded {count:,} {SPLITS[split]} scans: {description}")
    if any(held_out.SAME_ID in counts for counts in summary["exclusions"].values()):
        print(held_out.DECLARATION_HINT)
    if count := summary["pretrained_on"]["test"]:
        print(f"{count:,} test images were used in pretraining, without labels")


def load_unlabelled_dataset(
    locations: Sequence[Path], reader: ImageReader
) -> tuple[CachedImages, dict[str, list[dict]], list[tuple[Table, np.ndarray]]]:
    """Load the images of manifests and directories, except those of a patient with a file in any test split.

    Also return the rows of skipped.csv, and each table with a mask of its rows that were loaded.
    """
    tables = [_read_image_table(location) for location in locations]
    resolve_directory = functools.cache(os.path.realpath)
    table_paths = [table.read_paths() for table in tables]
    table_files = [
        [(resolve_directory(head), name) for head, name in map(os.path.split, paths)] for paths in table_paths
    ]
    test_files: set[tuple[str, str]] = set()
    for table, files in zip(tables, table_files, strict=True):
        test_files |= set(itertools.compress(files, manifest.read_split(table) == "test" if "split" in table else []))
    used_paths = []
    for table, paths, files in zip(tables, table_paths, table_files, strict=True):
        patients = table["patient_id" if "patient_id" in table else "path"]
        excluded = {patient for patient, file in zip(patients, files, strict=True) if file in test_files}
        used_paths += [path for patient, path in zip(patients, paths, strict=True) if patient not in excluded]
    if not used_paths:
        raise InputError("--data has no images outside its test split")
    images, _, read_errors = load_images(reader, list(dict.fromkeys(used_paths)))
    loaded_paths = set(images.paths)
    masks = [np.array([path in loaded_paths for path in paths], bool) for paths in table_paths]
    return images, {"skipped.csv": [{"problem": text} for text in read_errors]}, list(zip(tables, masks, strict=True))


def _read_image_table(location: Path) -> Table:
    if not location.is_dir():
        return read_table(location, ["path"])
    paths, skipped_counts = image_files.find_images(location.resolve())
    print(f"{location}: {len(paths):,} images; {image_files.describe_skipped_files(skipped_counts)}")
    return Table(location, {"path": paths})
