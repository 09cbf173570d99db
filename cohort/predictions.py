"""Write and read the predictions CSV: each scan's ids, and each label's ground truth `X` and risk `X_score`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cohort import held_out
from cohort.labels import HOURS_SUFFIX, parse_label
from utils.files import hash_file
from utils.tables import Table, find_sentinel, read_table, to_snake_case, write_table

SCORE_COLUMN = re.compile(r"(.*?\w.*?)[ _.-]score", re.I)
LEAKAGE_VALUES = (held_out.DECLARED, held_out.OVERLAP, held_out.SAME_ID, held_out.UNCHECKED, held_out.OUTSIDE_TASK)


def write_predictions(
    path: Path,
    ids: Mapping[str, Sequence[str]],
    labels: Sequence[str],
    scores: np.ndarray,
    ground_truth: Mapping[str, np.ndarray],
    provenance: Mapping[str, Sequence[str]] = {},
) -> None:
    """Write `scores`, which is [scans, labels], after `ids`: scan_id and perhaps patient_id.

    `ground_truth` may lack labels. Its keys EVENT_observed_hours follow the scores, and `provenance` comes last.
    """
    columns: dict[str, Sequence[str] | np.ndarray] = dict(ids)
    for label, score in zip(labels, scores.T, strict=True):
        if label in ground_truth:
            columns[label] = ground_truth[label]
        columns[f"{label}_score"] = score
    columns |= {name: hours for name, hours in ground_truth.items() if name.endswith(HOURS_SUFFIX)}
    write_table(path, columns | dict(provenance))


def compute_model_id(model_file: Path) -> str:
    """Return the value of the column `model_id`, by which evaluate.py checks --origin."""
    return hash_file(model_file)[:16]


class PredictionTable(NamedTuple):
    """This holds the file of a model or a reader, which needs only scan_id and scores."""

    table: Table
    scans: list[str]
    patients: list[str] | None
    labels: list[str]  # those with a score column

    def read_scores(self, label: str) -> np.ndarray:
        return read_score_column(self.table, f"{label}_score")

    def read_leakage(self) -> np.ndarray:
        """Return each scan's leakage status. An older predict.py wrote model_id alone where it made no check."""
        if "leakage" not in self.table:
            return np.full(len(self.table), held_out.UNCHECKED if "model_id" in self.table else "", object)
        cells = np.array(["" if cell.lower() == "na" else cell.lower() for cell in self.table["leakage"]], object)
        message = f"must be blank or one of {', '.join(LEAKAGE_VALUES)}"
        self.table.reject_rows(~np.isin(cells, ["", *LEAKAGE_VALUES]), "leakage", message)
        return cells


def read_predictions(path: Path) -> PredictionTable:
    return parse_predictions(read_table(path, ["scan_id"]))


def parse_predictions(table: Table) -> PredictionTable:
    patients = table.read_ids("patient_id") if "patient_id" in table else None
    names = [match[1] for match in map(SCORE_COLUMN.fullmatch, table.columns) if match]
    labels = [to_snake_case(name) if parse_label(name) else name for name in names]  # others keep their spelling
    return PredictionTable(table, table.read_ids("scan_id", unique=True), patients, labels)


def read_score_column(table: Table, column: str, required: bool = True) -> np.ndarray:
    """Return scores on any scale. Reject a likely missing-value code, which would be ranked as a score."""
    scores = np.array([np.nan])
    with suppress(ValueError):  # NumPy parses plain numbers ten times faster, but it also accepts 1_0 and inf
        scores = np.array(table[column], np.float64)
    if not np.isfinite(scores).all() or "_" in "".join(table[column]):
        scores = table.read_numbers(column, required=required)
    if (code := find_sentinel(scores)) is not None and not np.isin(scores[~np.isnan(scores)], (-1, 0, 1)).all():
        message = "looks like a missing-value code; remove the row, or blank the cell of a reader"
        table.reject_rows(scores == code, column, message)
    return scores
