"""Record the images and patients behind a run's weights, and check other scans against that record."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cohort import held_out
from imaging.cache import KEY_DTYPE, compute_file_key
from imaging.fingerprints import BYTE_COUNT, match_fingerprints, sort_unique_fingerprints
from utils.cli import InputError
from utils.files import open_atomic
from utils.tables import read_table, write_table

INDEX_FILE = "trained_on.npy"  # it has no ids, so that it can be shared with the model
PATIENTS_FILE = "training_patients.csv"
TRAINED = "trained"  # a status in PATIENTS_FILE; the other is held_out.DECLARED


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """The record holds the fingerprints of the training images and the ids of the supervised training patients."""

    labelled: np.ndarray = field(default_factory=lambda: np.empty((0, BYTE_COUNT), np.uint8))
    unlabelled: np.ndarray = field(default_factory=lambda: np.empty((0, BYTE_COUNT), np.uint8))
    file_keys: np.ndarray = field(default_factory=lambda: np.empty(0, KEY_DTYPE))  # from format version 1
    is_incomplete: bool = False  # an earlier supervised model had no record, so only a declaration can clear a scan
    patients: dict[str, str] = field(default_factory=dict)  # the status of each patient_id

    def get_index_fields(self) -> dict[str, np.ndarray]:
        """Return the fields of INDEX_FILE. Their names and order are part of its format."""
        fields = {"labelled": self.labelled, "unlabelled": self.unlabelled, "file_keys": self.file_keys}
        if self.is_incomplete:
            fields["needs_disjoint_patients"] = np.array(True)
        checksum = zlib.crc32(b"".join(array.tobytes() for array in fields.values()))
        return fields | {"checksum": np.array(checksum, np.uint32)}

    @property
    def checksum(self) -> int:
        return int(self.get_index_fields()["checksum"])

    @property
    def is_supervised(self) -> bool:
        return self.is_incomplete or len(self.labelled) + len(self.file_keys) > 0

    def add_fingerprints(self, fingerprints: np.ndarray, labelled: bool) -> "TrainingRecord":
        fingerprints = fingerprints[:, :BYTE_COUNT]
        if labelled:
            return replace(self, labelled=sort_unique_fingerprints(np.concatenate([self.labelled, fingerprints])))
        return replace(self, unlabelled=sort_unique_fingerprints(np.concatenate([self.unlabelled, fingerprints])))

    def add_patients(self, patient_ids: np.ndarray, status: str) -> "TrainingRecord":
        """Record the patients. A declaration never replaces TRAINED, since both patients keep that id."""
        new_ids = [patient for patient in patient_ids.tolist() if self.patients.get(patient) != TRAINED]
        return replace(self, patients=self.patients | dict.fromkeys(new_ids, status))

    def classify_scans(
        self,
        patient_ids: Sequence[str] | None,
        paths: Sequence[str],
        fingerprint_rows: np.ndarray,
        fingerprints: np.ndarray,
        is_declared: bool,
    ) -> np.ndarray:
        """Return the leakage status of each scan of a table, given the `fingerprints` of the relevant rows.

        Without `patient_ids`, a new image of a training patient could not match, so no scan is cleared.
        """
        is_unchecked = self.is_incomplete or patient_ids is None
        patient_ids = paths if patient_ids is None else patient_ids
        is_image_match = np.zeros(len(paths), bool)
        is_image_match[fingerprint_rows] = match_fingerprints(fingerprints, self.labelled)
        if len(self.file_keys):  # such a key is void once its file has moved
            file_keys = np.array([compute_file_key(path) for path in paths], KEY_DTYPE)
            is_image_match |= np.isin(file_keys, self.file_keys)
            is_unchecked |= not np.isin(self.file_keys, file_keys).all()
        status = np.array([self.patients.get(patient, "") for patient in patient_ids], object)
        has_declaration = (status == held_out.DECLARED) | is_declared
        return held_out.classify_leakage(patient_ids, is_image_match, status != "", is_unchecked, has_declaration)


def read_record(weights_file: Path, index_checksum: int | None, is_supervised: bool) -> TrainingRecord:
    """Return the record beside a model.pt or checkpoint.pt, which stores the `index_checksum` of its own record.

    Supervised weights get an incomplete record if the index file is missing, or if it is another model's.
    """
    index_file, patients_file = weights_file.with_name(INDEX_FILE), weights_file.with_name(PATIENTS_FILE)
    has_index = weights_file.name in ("model.pt", "checkpoint.pt") and index_file.exists()
    if not has_index or index_checksum not in (None, (record := _read_index(index_file)).checksum):
        return TrainingRecord(is_incomplete=is_supervised)
    if not patients_file.exists():
        return record
    table = read_table(patients_file, ["patient_id", "status"])
    return replace(record, patients=dict(zip(table["patient_id"], table["status"], strict=True)))


def _read_index(file: Path) -> TrainingRecord:
    with open(file, "rb") as stream:
        try:
            stored = np.load(stream)
            if stored.dtype == KEY_DTYPE and 0 not in stored.tobytes():  # format version 1
                return TrainingRecord(file_keys=stored)
            is_incomplete = "needs_disjoint_patients" in stored.dtype.names
            record = TrainingRecord(stored["labelled"], stored["unlabelled"], stored["file_keys"], is_incomplete)
            if record.checksum == stored["checksum"]:
                return record
        except Exception:  # a corrupt header raises many exception types
            pass
    raise InputError(f"{file} is damaged, so the leakage check cannot run; restore it from a backup")


def write_record(record: TrainingRecord, run_directory: Path) -> None:
    fields = record.get_index_fields()
    dtype = [(name, array.dtype, array.shape) for name, array in fields.items()]
    with open_atomic(run_directory / INDEX_FILE, "wb") as file:
        np.save(file, np.array(tuple(fields.values()), dtype))
    if record.patients:
        write_table(run_directory / PATIENTS_FILE, {"patient_id": record.patients, "status": record.patients.values()})
