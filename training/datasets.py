"""Select the scans of a fine-tuning run: those that are readable and, for validation and testing, held out."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import data
from cohort import held_out
from cohort.manifest import TaskScans
from training import checkpoint, leakage
from training.fingerprints import get_cached_fingerprints, match_cached_images, match_fingerprints
from training.image_cache import CachedImages, ImageReader
from training.leakage import TrainingRecord
from training.runtime import print_on_rank_zero
from utils.cli import InputError

SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}


class LabelledDataset(NamedTuple):
    """The three splits are rows of `scans`, `images`, `sequences` and `weights`."""

    scans: TaskScans
    images: CachedImages
    sequences: data.Sequences | None
    train_rows: np.ndarray
    val_rows: np.ndarray
    test_rows: np.ndarray
    weights: np.ndarray  # [scans, labels], of each label's loss
    digest: str  # of all the data that training depends on
    record: TrainingRecord  # of the weights, once they are trained
    read_errors: list[str]
    excluded_scans: list[dict[str, str]]  # the rows of excluded.csv
    summary: dict[str, Any]  # for summary.json

    def add_history_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the sorted rows of the images that scoring `rows` needs."""
        return self.sequences.get_member_rows(rows) if self.sequences else np.sort(rows)

    def count_known_labels(self, rows: np.ndarray) -> int:
        return int((~np.isnan(self.scans.y[rows])).sum())

    def is_mostly_in(self, record: TrainingRecord) -> bool:
        """Return whether `record` has most of the training images as labelled ones, judged by a sample."""
        if not len(record.labelled):
            return False
        sample = self.train_rows[:: 1 + len(self.train_rows) // 100]
        return match_fingerprints(get_cached_fingerprints(self.images)[sample], record.labelled).mean() > 0.5

    def add_censoring_weights(self) -> "LabelledDataset":
        """Weight each known label for the censored ones of its split. A label's weights have a mean of 1."""
        weights = self.weights.copy()
        for rows in (self.train_rows, self.val_rows):
            scans = self.scans.select_rows(rows)
            for index in np.flatnonzero(~np.isnan(scans.y).all(0)).tolist():
                is_known, label_weights = ~np.isnan(scans.y[:, index]), scans.compute_censoring_weights(index)
                weights[rows[is_known], index] = label_weights[is_known] / label_weights[is_known].mean()
        return self._replace(weights=weights)


def load_labelled_dataset(
    all_scans: TaskScans,
    reader: ImageReader,
    inherited: TrainingRecord,
    is_declared: bool,
    is_calibration: bool = False,
) -> LabelledDataset:
    """Load the task's scans and their histories. `inherited` is the record of --init.

    Calibration fits the model of --init, so its training split must be held out from that model too.
    """
    rows = np.flatnonzero(all_scans.in_task)
    if all_scans.hours is not None:
        lateral_rows = np.flatnonzero(all_scans.lateral)
        rows = data.Sequences(all_scans.patient_ids.tolist(), all_scans.hours, lateral_rows).get_member_rows(rows)
    images = reader.load_images(all_scans.paths[rows].tolist())
    read_errors, unreadable_rows = list(images.read_errors.values()), rows[list(images.read_errors)]
    rows = rows[images.drop_unreadable()]
    scans = all_scans.select_rows(rows) if is_calibration else _drop_unknown_labels(all_scans.select_rows(rows))
    sequences = None if scans.hours is None else data.Sequences(scans.patient_ids.tolist(), scans.hours)

    # A held-out patient is excluded if any of their images, or a copy, was or will be used in supervised training.
    status = _check_against_init(
        all_scans, reader, inherited, is_declared, ["val", "test"] + ["train"] * is_calibration
    )
    status[unreadable_rows] = held_out.UNREADABLE
    fingerprints = get_cached_fingerprints(images)
    for split, earlier_splits in (("val", ["train"]), ("test", ["train", "val"])):
        split_rows = np.flatnonzero(scans.split == split)
        earlier_fingerprints = fingerprints[np.isin(scans.split, earlier_splits)]
        is_copy = match_cached_images(images, split_rows, earlier_fingerprints)
        is_overlap = held_out.classify_leakage(scans.patient_ids[split_rows], is_copy) == held_out.OVERLAP
        status[rows[split_rows[is_overlap]]] = held_out.OVERLAP
    task_split = np.where(scans.in_task, scans.split, "")
    usable_split = np.where(held_out.is_held_out(status[rows]), task_split, "")
    train_rows = np.flatnonzero((usable_split == "train") & ~np.isnan(scans.y).all(1))
    val_rows, test_rows = np.flatnonzero(usable_split == "val"), np.flatnonzero(usable_split == "test")

    excluded_scans = _list_excluded_scans(all_scans, status)
    is_pretrained_on = match_cached_images(images, test_rows, inherited.unlabelled)
    summary = _count_exclusions(excluded_scans) | {
        "scans": {"train": len(train_rows), "val": len(val_rows), "test": len(test_rows)},
        "pretrained_on": {"test": int(is_pretrained_on.sum())},
        "disjoint_patients": is_declared or held_out.DECLARED in status,
    }
    _print_counts(summary)
    if not len(train_rows):
        raise InputError("no scan of the training split is held out from --init, so there is none to calibrate on")

    is_trained = scans.split == "train"
    record = inherited.add_fingerprints(fingerprints[is_trained], labelled=True)
    record = record.add_patients(all_scans.patient_ids[status == held_out.DECLARED], held_out.DECLARED)
    record = record.add_patients(scans.patient_ids[is_trained], leakage.TRAINED)
    ids = {"scan_id": scans.scan_ids.tolist(), "patient_id": scans.patient_ids.tolist()}
    scan_times = sequences.ms if sequences else None
    digest = checkpoint.compute_digest(
        ids, scans.labels, task_split, scans.y, scans.clinical, scan_times, images.checksums
    )
    splits, weights = (train_rows, val_rows, test_rows), np.ones_like(scans.y)
    return LabelledDataset(
        scans, images, sequences, *splits, weights, digest, record, read_errors, excluded_scans, summary
    )


def _drop_unknown_labels(scans: TaskScans) -> TaskScans:
    """An output that was never trained would still look like a risk."""
    is_known = ~np.isnan(scans.y[scans.in_task & (scans.split == "train")]).all(0)
    if not is_known.any():
        raise InputError("no readable scan in the training split has a known label")
    names = np.array(scans.labels)
    if not is_known.all():
        print_on_rank_zero(f"Not trained, since no training scan has them: {', '.join(names[~is_known])}")
    return scans._replace(
        labels=names[is_known].tolist(), y=scans.y[:, is_known], observed_hours=scans.observed_hours[:, is_known]
    )


def _check_against_init(
    scans: TaskScans, reader: ImageReader, record: TrainingRecord, is_declared: bool, splits: Sequence[str]
) -> np.ndarray:
    """Return the leakage status of the scans in `splits`, from all images of their patients, also outside the task."""
    is_checked = np.isin(scans.split, splits)
    rows = np.flatnonzero(np.isin(scans.split, [*splits, ""]) & (len(record.labelled) > 0))
    images = reader.fill_cache(scans.paths[rows].tolist())
    rows = rows[images.drop_unreadable()]
    fingerprints = get_cached_fingerprints(images, np.arange(len(rows)))
    status = record.classify_scans(scans.patient_ids.tolist(), scans.paths.tolist(), rows, fingerprints, is_declared)
    if held_out.UNCHECKED in status[is_checked]:
        raise InputError(
            f"--init was trained with labels, but its {leakage.INDEX_FILE} is missing or incomplete, so no scan can be "
            f"shown to be held out. Pass its run directory, if that has the file. {held_out.DECLARATION_HINT}"
        )
    return np.where(is_checked, status, held_out.CLEARED)


def _list_excluded_scans(scans: TaskScans, status: np.ndarray) -> list[dict[str, str]]:
    rows = np.flatnonzero(scans.in_task & (scans.split != "") & ~held_out.is_held_out(status))
    return [
        dict(scan_id=scans.scan_ids[i], patient_id=scans.patient_ids[i], split=str(scans.split[i]), reason=status[i])
        for i in rows
    ]


def _count_exclusions(excluded_scans: list[dict[str, str]]) -> dict[str, Any]:
    counts = {
        split: Counter(row["reason"] for row in excluded_scans if row["split"] == split) for split in SPLIT_TITLES
    }
    leaked_counts = {split: counts[split].total() - counts[split][held_out.UNREADABLE] for split in ("val", "test")}
    return {"exclusions": counts, "left_out": leaked_counts}


def _print_counts(summary: dict[str, Any]) -> None:
    print_on_rank_zero("{train:,} training, {val:,} validation and {test:,} test scans".format(**summary["scans"]))
    for split, counts in summary["exclusions"].items():
        for reason, count in counts.items():
            description = held_out.EXCLUSION_DESCRIPTIONS[reason]
            print_on_rank_zero(f"Excluded {count:,} {SPLIT_TITLES[split]} scans: {description}")
    if any(held_out.SAME_ID in counts for counts in summary["exclusions"].values()):
        print_on_rank_zero(held_out.DECLARATION_HINT)
    if count := summary["pretrained_on"]["test"]:
        print_on_rank_zero(f"{count:,} test images were used in pretraining, without labels")
