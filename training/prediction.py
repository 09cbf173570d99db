"""Load the models and scans of predict.py, encode the images, and check them for leakage."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import data
from cohort import held_out, image_files, manifest
from models import Encoder, MultiImageModel, RiskModel
from training import checkpoint, features, leakage
from training.fingerprints import compute_fingerprints, match_fingerprints
from training.image_cache import ImageReader, get_cache_side
from utils.cli import InputError
from utils.tables import Table, read_table

STATUS_PRIORITY = [held_out.OVERLAP, held_out.SAME_ID, held_out.UNCHECKED, held_out.DECLARED, held_out.CLEARED]


def load_models(files: Sequence[Path], device: torch.device, needs_risks: bool) -> list[RiskModel]:
    load = checkpoint.load_risk_model if needs_risks else checkpoint.load_model
    ensemble = [load(file).to(device).requires_grad_(False) for file in files]
    signatures = [(model.labels, model.image_size, get_cache_side(model.encoder)) for model in ensemble]
    encoders: dict[tuple[str, bool], Encoder] = {}
    for file, model, signature in zip(files, ensemble, signatures, strict=True):
        if signature != signatures[0]:
            raise InputError(f"--model: cannot average {file} and {files[0]}; they differ in labels or image size")
        if len(ensemble) > 1:  # the folds of a sweep may share a frozen encoder, which then runs only once
            identity = (checkpoint.compute_encoder_digest(model.encoder), model.encoder.equalised)
            model.encoder = encoders.setdefault(identity, model.encoder)
    return ensemble


def read_scans_table(source: Path, models: Sequence[RiskModel], skip_unreadable: bool) -> tuple[Table, list[str]]:
    """Return a scans table for one image, a directory or a table, and the messages of the files that it skips."""
    needs_history = any(isinstance(model, MultiImageModel) for model in models)
    columns = [column["name"] for model in models for column in model.clinical_columns]
    source.stat()  # reports a missing file
    if source.is_file() and not image_files.is_radiograph(str(source)):
        return read_table(source, ["path", "patient_id"] if needs_history else ["path"]), []
    if source.is_file() and columns and data.is_dicom(source):
        return image_files.read_dicom_table(source, columns)
    if source.is_file():
        return Table(source, {"scan_id": [source.name], "path": [str(source.resolve())]}), []
    paths, skipped_counts = image_files.find_images(source)
    if (needs_history or columns) and any(map(data.is_dicom, paths)):
        return image_files.read_dicom_table(source, columns, skip_unreadable)
    print(f"{len(paths):,} images; {image_files.describe_skipped_files(skipped_counts)}")
    if needs_history:
        print("Each is scored alone. To score with history, give a table of path, patient_id and time.")
    names = [os.path.relpath(path, source) for path in paths]
    return Table(source, {"scan_id": names, "path": [os.path.abspath(path) for path in paths]}), []


def select_rows(table: Table, split: str | None, task: str | None) -> np.ndarray:
    mask = np.ones(len(table), bool)
    if split:
        mask &= manifest.read_split(table) == split
    if task:
        mask &= table.read_flags(task) == 1
    if not mask.any():
        raise InputError(f"{table.path}: no scans to score")
    return np.flatnonzero(mask)


def read_ground_truth(
    table: Table, models: Sequence[RiskModel], requested_task: str | None
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the table's columns for the models' labels, and a mask of the scans in the task of every model."""
    labels = [label for model in models[:1] for label in model.labels if label in table]
    in_task = np.ones(len(table), bool)
    for task in {model.task or "sip" for model in models if labels}:
        precedes_events = {task, requested_task} <= {"sip", "mip"}  # a model of either task is valid on the other
        in_task &= manifest.get_task_mask(table, str(requested_task) if precedes_events else task)
    return {label: table.read_flags(label, uncertain=np.nan) for label in labels}, in_task


def encode_files(
    reader: ImageReader, encoders: Sequence[Encoder], paths: list[str], precision: torch.dtype, with_fingerprints: bool
) -> tuple[list[np.ndarray], dict[int, np.ndarray], dict[int, str]]:
    """Return each encoder's features; and by index into `paths`, the fingerprints and the read errors."""
    fingerprints: dict[int, np.ndarray] = {}
    read_errors: dict[int, str] = {}

    def iterate_readable() -> Iterator[data.DecodedImage]:
        for i, image in enumerate(reader.iterate_images(paths)):
            if isinstance(image, str):
                read_errors[i] = image
            elif reader.skip_unreadable or not read_errors:  # else continue only to report every error
                if with_fingerprints:
                    [fingerprints[i]] = compute_fingerprints([image])
                yield image

    all_features = features.encode_images(encoders, iterate_readable(), len(paths), encoders[0].input_size, precision)
    reader.check_read_errors(list(read_errors.values()), len(paths))
    readable = np.delete(np.arange(len(paths)), list(read_errors))
    for values in all_features:
        values[readable] = values[: len(readable)].copy()
    return all_features, fingerprints, read_errors


def check_leakage(
    model_files: Sequence[Path],
    rows: np.ndarray,
    patients: Sequence[str],
    paths: Sequence[str],
    fingerprints: dict[int, np.ndarray],
    reader: ImageReader,
    is_declared: bool,
) -> np.ndarray:
    """Return the worst leakage status of each of `rows` under any model. `fingerprints` are by row of the table."""
    records = [leakage.read_record(file, is_supervised=True) for file in model_files]

    # A patient may have been trained on through an image that is not among those scored.
    scored_patients = {patients[row] for row in rows} if any(len(record.labelled) for record in records) else set()
    other_rows = [row for row, patient in enumerate(patients) if patient in scored_patients and row not in fingerprints]
    for row, image in zip(other_rows, reader.iterate_images([paths[row] for row in other_rows]), strict=True):
        if not isinstance(image, str):
            [fingerprints[row]] = compute_fingerprints([image])

    checked_rows, stacked = np.array(list(fingerprints)), np.array(list(fingerprints.values()))
    is_pretrained_on = np.any([match_fingerprints(stacked, record.unlabelled) for record in records], 0)
    if count := np.isin(checked_rows[is_pretrained_on], rows).sum():
        print(f"{count:,} of these images were used in pretraining, without labels")
    statuses = [record.classify_scans(patients, paths, checked_rows, stacked, is_declared)[rows] for record in records]
    return np.array([min(values, key=STATUS_PRIORITY.index) for values in zip(*statuses, strict=True)], object)
