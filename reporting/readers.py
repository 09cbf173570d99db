"""The reader study (4.6): read radiologists' scores, and average them."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from scipy import stats

import metrics
from cohort.predictions import SCORE_COLUMN, PredictionTable
from reporting.study import Study, split_name
from utils.cli import InputError
from utils.tables import MISSING_TOKENS, Table, read_table, to_snake_case


def read_readers(
    arguments: Sequence[str], models: Collection[str], labels: Collection[str]
) -> dict[str, PredictionTable]:
    """Each [NAME=]FILE has one reader's scores, or several readers' in a long table with the column `reader`.

    A column `score` applies to each of `labels` that has no column X_score. Rows without any score are skipped.
    """
    readers: dict[str, PredictionTable] = {}
    for argument in arguments:
        file_name, path = split_name(argument)
        table = read_table(path, ["scan_id"])
        if "score" in table:
            table.read_numbers("score")  # so that an error names this column, not its copies
            shared_scores = {f"{label}_score": table["score"] for label in labels if f"{label}_score" not in table}
            table = table.replace_columns(table.columns | shared_scores)
        rows_by_reader = _group_rows_by_reader(table)
        for reader, rows in rows_by_reader.items():
            name = f"{file_name} {reader}".strip() if len(rows_by_reader) > 1 else file_name or reader or path.stem
            if name in readers or name in models:
                raise InputError(f"two files or readers are named '{name}'; name them with NAME=FILE")
            columns = {column: [cells[row] for row in rows] for column, cells in table.columns.items()}
            readers[name] = _to_predictions(Table(path, columns, [table.lines[row] for row in rows]), labels)
    return readers


def _group_rows_by_reader(table: Table) -> dict[str, list[int]]:
    score_columns = [cells for column, cells in table.columns.items() if SCORE_COLUMN.fullmatch(column)]
    rows_by_reader = defaultdict(list)
    for row in range(len(table)):
        if any(cells[row].lower() not in MISSING_TOKENS for cells in score_columns):
            reader = table["reader"][row] if "reader" in table else ""
            if "reader" in table and not reader:
                raise table.make_error(row, "reader", "is blank; fill it in or remove the row")
            rows_by_reader[reader].append(row)
    if not rows_by_reader:
        raise InputError(f"{table.path}: no scores. A reader needs a column `score`, or X_score for each label X")
    return rows_by_reader


def _to_predictions(table: Table, labels: Collection[str]) -> PredictionTable:
    patients = table.read_ids("patient_id") if "patient_id" in table else None
    scored_labels = [label for label in labels if f"{to_snake_case(label)}_score" in table]
    return PredictionTable(table, table.read_ids("scan_id", unique=True), patients, scored_labels)


def get_ratings(study: Study, readers: Sequence[str], label: str) -> tuple[np.ndarray, np.ndarray]:
    """The mask of scans that all `readers` scored for `label`, and their scores as [scans, readers]."""
    mask = study.get_label_mask(label, *readers)
    return mask, np.column_stack([study.scores[reader][label][mask] for reader in readers])


def add_average(study: Study, readers: Sequence[str]) -> None:
    """Add the paper's "A + B": the mean of probabilities, or else of ranks, since readers' scales may differ."""
    name = " + ".join(readers)
    study.run_indices[name] = np.min([study.run_indices[reader] for reader in readers], 0)
    study.scores[name] = {label: study.make_nan_array() for label in study.get_labels(*readers)}
    for label, average in study.scores[name].items():
        mask, ratings = get_ratings(study, readers, label)
        average[mask] = (ratings if metrics.are_probabilities(ratings) else stats.rankdata(ratings, axis=0)).mean(1)
