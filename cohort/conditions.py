"""Match a table's cells against the values and the conditions that --where and --na-values give."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cohort import clinical, timeline
from utils.cli import InputError
from utils.tables import NUMBER, Table
from utils.times import TIMESTAMP, UNITS, read_times

CONDITION = re.compile(r"([^=]+?)(!=|<=|>=|=|[<>](?!.*=))(.*)")  # in 'BMI>30=Y', the column's name holds the >
COMPARISONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


def _normalize_value(text: str) -> str:
    """Return the form in which -1 equals -1.0, and 'COVID.' equals 'covid'."""
    return re.sub(r"(?<=\w)([.,]0+|\.)$", "", unicodedata.normalize("NFKC", text).strip().casefold())


def find_matching_cells(cells: list[str], values: Sequence[str]) -> list[bool]:
    normalized = set(map(_normalize_value, values))
    matches = {cell for cell in set(cells) if _normalize_value(cell) in normalized}
    return [cell in matches for cell in cells]


def match_values(table: Table, column: str, text: str) -> list[bool]:
    """Return the mask of cells that equal one of the comma-separated values in `text`, or else the whole of it."""
    cells = table[column]
    present = set(map(_normalize_value, set(cells)))
    values = next(csv.reader([text], skipinitialspace=True)) or [""]
    absent = [value for value in values if _normalize_value(value) not in present]
    if absent and _normalize_value(text) not in present:
        examples = ", ".join(repr(cell[:40]) for cell, _ in Counter(cells).most_common(5))
        hint = f"its values include {examples}. Put a value that has a comma in double quotes"
        raise InputError(f"--where: no row of {table.path} matches {column} '{absent[0]}'; {hint}")
    return find_matching_cells(cells, [text] if absent else values)


def compare_values(table: Table, column: str, operator: str, text: str, time_format: str | None) -> list[bool]:
    """Return the mask of cells that compare with the number or time in `text`. A missing value never does."""
    limit = Table(Path("--where"), {column: [text]}, [1])
    if NUMBER.fullmatch(text):
        difference = table.read_numbers(column) - limit.read_numbers(column)
        clinical.check_measurements(table, column)
    elif TIMESTAMP.fullmatch(text) and time_format not in UNITS:
        pair = [read_times(source, column, time_format) for source in (limit, table)]
        pair = pair if pair[0].kind == pair[1].kind else [times.drop_utc_offsets() for times in pair]
        difference = timeline.compute_hours_between(*pair)
    else:
        raise InputError(f"--where {column}{operator}{text}: expected a number, or a date for calendar times")
    return COMPARISONS[operator](difference, 0).tolist()
