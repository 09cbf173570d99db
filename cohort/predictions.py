"""The predictions CSV: each scan's ids and, for each label, the ground truth `X` and the risk `X_score`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from utils.files import hash_file
from utils.tables import Table, read_table, to_snake_case, write_table

SCORE_COLUMN = re.compile(r"(.*?\w.*?)[ _.-]score", re.I)


def write_predictions(
    path: Path,
    ids: Mapping[str, Sequence[str]],
    labels: Sequence[str],
    scores: np.ndarray,
    ground_truth: Mapping[str, np.ndarray],
    provenance: Mapping[str, Sequence[str]] = {},
) -> None:
    """`ids` has scan_id and perhaps patient_id; `scores` is [scans, labels]. `ground_truth` may lack labels.

    `provenance` holds further text columns, which are written last.
    """
    columns: dict[str, Sequence[str] | np.ndarray] = dict(ids)
    for label, score in zip(labels, scores.T, strict=True):
        if label in ground_truth:
            columns[label] = ground_truth[label]
        columns[f"{label}_score"] = score
    write_table(path, columns | dict(provenance))


def compute_model_id(model_file: Path) -> str:
    """The value of the column `model_id`, by which evaluate.py checks --origin."""
    return hash_file(model_file)[:16]


class PredictionTable(NamedTuple):
    """A model's file or a radiologist's, which needs only scan_id and scores."""

    table: Table
    scans: list[str]
    patients: list[str] | None
    labels: list[str]  # those with a score column

    def read_scores(self, label: str) -> np.ndarray | None:
        column = f"{label}_score"
        return self.table.read_numbers(column, required=True) if column in self.table else None

    def read_ground_truth(self, label: str) -> np.ndarray | None:
        """1, 0, or NaN for unknown. A file may hold the ground truth of a label that only another file scores."""
        return self.table.read_flags(label) if label in self.table else None


def read_predictions(path: Path) -> PredictionTable:
    table = read_table(path, ["scan_id"])
    patients = table.read_ids("patient_id") if "patient_id" in table else None
    matches = [SCORE_COLUMN.fullmatch(column) for column in table.columns]
    labels = [_normalize_label(match[1]) for match in matches if match]
    return PredictionTable(table, table.read_ids("scan_id", unique=True), patients, labels)


def _normalize_label(label: str) -> str:
    """Convert a label that names a window to snake case. Other labels keep their spelling."""
    return to_snake_case(label) if re.search(r"_(\d+h|ever)$", to_snake_case(label)) else label
