"""Score scans from their features, and load and check what predict.py scores."""

import csv
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import models
from cohort import held_out, image_files, manifest
from cohort.labels import HOURS_SUFFIX
from imaging.cache import ImageReader, get_cache_side
from imaging.fingerprints import compute_fingerprints, match_fingerprints
from imaging.record import TrainingRecord
from inference import features
from models import Encoder, MultiImageModel, RiskModel
from pretrained import sources
from utils import devices
from utils.cli import InputError
from utils.tables import Table, read_table

STATUS_PRIORITY = [held_out.OVERLAP, held_out.SAME_ID, held_out.UNCHECKED, held_out.DECLARED, held_out.CLEARED]


class FeatureClassifier(NamedTuple):
    """The model gets precomputed features, so its encoder does not run. Rows index `sequences` and `clinical`."""

    model: RiskModel
    feature_rows: np.ndarray  # sorted
    features: np.ndarray  # [feature_rows, width]
    sequences: data.Sequences | None
    clinical: np.ndarray

    def _build_inputs(self, rows: np.ndarray) -> tuple[np.ndarray, list[Tensor]]:
        """Return the rows of the images involved, and the model's arguments, which begin with their features."""
        image_rows = rows
        history: list[Tensor] = []
        if self.sequences and isinstance(self.model, MultiImageModel):
            image_rows, *history = self.sequences.batch(rows)
        h = self.features[np.searchsorted(self.feature_rows, image_rows)]
        return image_rows, devices.move_to_device([h, *history, self.clinical[rows]], self.model.encoder.device)

    @torch.no_grad()
    def compute_logits(self, rows: np.ndarray) -> Tensor:
        """Return the logits [rows, labels], in float64."""
        self.model.eval()
        batch_size = 64 if self.sequences else 1024
        logits = [torch.empty(0, len(self.model.labels), device=self.model.encoder.device)]
        for start in range(0, len(rows), batch_size):
            _, inputs = self._build_inputs(rows[start : start + batch_size])
            logits.append(self.model(*inputs))
        return torch.cat(logits).double()

    def compute_risks(self, rows: np.ndarray, labels: Sequence[str]) -> np.ndarray:
        risks = self.model.head.compute_risks(self.compute_logits(rows)).cpu().numpy()
        return risks[:, [self.model.labels.index(label) for label in labels]]

    def explain_log_odds(self, row: int, label: str, reference: Tensor) -> tuple[Tensor, float]:
        """Return the gradient of the log odds of `label` at `row` with respect to that scan's features.

        Also return by how much the log odds exceed those of the same scan with the `reference` features.
        """
        image_rows, (h, *other_inputs) = self._build_inputs(np.array([row]))
        position = int(np.searchsorted(image_rows, row))
        label_index = self.model.labels.index(label)
        reference_h = h.clone()
        reference_h[position] = reference
        log_odds, reference_log_odds = (
            self.model.head.compute_log_odds(self.model.eval()(features, *other_inputs).double())[0, label_index]
            for features in (h.requires_grad_(), reference_h)
        )
        [gradient] = torch.autograd.grad(log_odds, h)
        return gradient[position], (log_odds - reference_log_odds).item()


def load_ensemble(files: Sequence[Path], device: torch.device, needs_risks: bool) -> tuple[list[RiskModel], list[str]]:
    """Return the models, and the labels that all of them have. A fold lacks a label that had one class in it."""
    ensemble: list[RiskModel] = []
    encoders: dict[tuple[str, bool], Encoder] = {}
    for file in files:
        with sources.translate_errors(file):
            model = models.load(file).requires_grad_(False)
        ensemble.append(model.to(device, memory_format=torch.channels_last))  # type: ignore[call-overload]
        labels = [label for label in ensemble[0].labels if all(label in other.labels for other in ensemble)]
        sizes = {(other.image_size, get_cache_side(other.encoder)) for other in ensemble}
        if needs_risks and not model.labels:
            raise InputError(f"{file} is only pretrained (MoCo) and gives no risks; fine-tune it first, as --init")
        if len(sizes) > 1 or (needs_risks and not labels):
            raise InputError(f"--model: cannot average {file} and {files[0]}; they differ in labels or image size")
        if len(files) > 1:  # the folds of a sweep may share a frozen encoder, which then runs only once
            identity = (sources.compute_encoder_digest(model.encoder), model.encoder.equalised)
            model.encoder = encoders.setdefault(identity, model.encoder)
    if omitted := sorted({label for model in ensemble for label in model.labels} - set(labels)):
        print(f"Omitted, since not every model has them: {', '.join(omitted)}")
    return ensemble, labels


def read_scans_table(source: Path, ensemble: Sequence[RiskModel], skip_unreadable: bool) -> tuple[Table, list[str]]:
    """Return a scans table for one image, a directory or a table, and the messages of the files that it skips."""
    needs_history = any(isinstance(model, MultiImageModel) for model in ensemble)
    columns = [column["name"] for model in ensemble for column in model.clinical_columns]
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
    table: Table, ensemble: Sequence[RiskModel], labels: Sequence[str], requested_task: str | None
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the table's columns for `labels` and their follow-up, and a mask of the scans in every model's task."""
    labels = [label for label in labels if label in table]
    in_task = np.ones(len(table), bool)
    for task in {model.task or "sip" for model in ensemble if labels}:
        precedes_events = {task, requested_task} <= {"sip", "mip"}  # a model of either task is valid on the other
        in_task &= manifest.get_task_mask(table, str(requested_task) if precedes_events else task)
    ground_truth = {label: table.read_flags(label, uncertain=np.nan) for label in labels}
    return ground_truth | manifest.read_follow_up(table, labels), in_task


def encode_files(
    reader: ImageReader, encoders: Sequence[Encoder], paths: list[str], with_fingerprints: bool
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

    all_features = features.encode_images(encoders, iterate_readable(), len(paths))
    reader.check_read_errors(list(read_errors.values()), len(paths))
    readable = np.delete(np.arange(len(paths)), list(read_errors))
    for values in all_features:
        values[readable] = values[: len(readable)].copy()
    return all_features, fingerprints, read_errors


def check_leakage(
    records: Sequence[TrainingRecord],
    rows: np.ndarray,
    patient_ids: Sequence[str] | None,
    paths: Sequence[str],
    fingerprints: dict[int, np.ndarray],
    reader: ImageReader,
    is_declared: bool,
) -> np.ndarray:
    """Return the worst leakage status of each of `rows` under any model. `fingerprints` are by row of the table."""
    # A patient may have been trained on through an image that is not among those scored.
    patients = patient_ids or paths
    scored_patients = {patients[row] for row in rows} if any(len(record.labelled) for record in records) else set()
    other_rows = [row for row, patient in enumerate(patients) if patient in scored_patients and row not in fingerprints]
    for row, image in zip(other_rows, reader.iterate_images([paths[row] for row in other_rows]), strict=True):
        if not isinstance(image, str):
            [fingerprints[row]] = compute_fingerprints([image])

    checked_rows = np.array(list(fingerprints))
    stacked = np.array(list(fingerprints.values()))
    is_pretrained_on = np.any([match_fingerprints(stacked, record.unlabelled) for record in records], 0)
    if count := np.isin(checked_rows[is_pretrained_on], rows).sum():
        print(f"{count:,} of these images were used in pretraining, without labels")
    statuses = [record.classify_scans(patient_ids, paths, checked_rows, stacked, is_declared) for record in records]
    return np.array([min(values, key=STATUS_PRIORITY.index) for values in zip(*statuses, strict=True)], object)[rows]


def check_replaceable(file: Path) -> None:
    """Reject an existing file unless it has the arrays or the columns that predict.py writes."""
    if not file.is_file() or not file.stat().st_size:
        return
    if zipfile.is_zipfile(file):
        is_output = set(np.load(file).files) == {"scan_id", "features"}
    else:
        with open(file, encoding="utf-8-sig", errors="replace") as stream:
            names = next(csv.reader([stream.readline(2**16)]))
        scores = [name for name in names if name.endswith("_score")]
        labels = [name.removesuffix("_score") for name in scores]
        other_names = set(names) - {"scan_id", "patient_id", "model_id", "leakage", *scores, *labels}
        is_predictions = "scan_id" in names and all(name.endswith(HOURS_SUFFIX) for name in other_names)
        is_output = names == ["problem"] or (is_predictions and len(scores) > 0)
    if not is_output:
        raise InputError(f"{file} exists, and predict.py did not write it; choose another path")
