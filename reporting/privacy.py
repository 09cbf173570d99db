"""Suppress the values of a user's column that could identify a patient in a shared report."""

import re
from collections import Counter

import numpy as np

from cohort.clinical import MIN_PATIENTS
from cohort.follow_up import HOURS_SUFFIX
from utils.tables import to_snake_case

IDENTIFIER_TOKENS = (
    "mrn|uid|ssn|accession|path|file|filename|dob|birth|birthdate|date|datetime|surname|phone|email|address"
)
ENTITY_TOKENS = "patient|pt|subject|person|scan|image|dicom|study|stay|hadm|encounter|visit|case|record|first|last|full"
IDENTIFYING_NAME = re.compile(rf"^(id|name)$|(^|_)({IDENTIFIER_TOKENS}|({ENTITY_TOKENS})_?(id|name|no|number))(_|$)")
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
DATE = rf"\d([-/.])\d\d?\1\d|\d\d?\W?({MONTHS})[a-z]*\W?\d\d|({MONTHS})[a-z]* \d\d?,? \d{{4}}"
SERIAL_NUMBER = r"(?<![\d.,])\d{5,}"


def is_identifying_name(column: str) -> bool:
    is_outcome_time = to_snake_case(column).replace("_", "").endswith(HOURS_SUFFIX.replace("_", ""))
    return is_outcome_time or bool(IDENTIFYING_NAME.search(to_snake_case(column)))


def is_identifying_column(column: str, cells: np.ndarray) -> bool:
    """Return whether the name is identifying, or over a third of the distinct values hold a date or a long number."""
    values = set(cells.tolist()) - {""}
    matching = [value for value in values if re.search(f"{DATE}|{SERIAL_NUMBER}", value, re.I)]
    return is_identifying_name(column) or len(matching) > len(values) / 3


def pool_rare_values(column: str, cells: np.ndarray, patients: np.ndarray, max_values: int) -> np.ndarray | None:
    """Replace values of fewer than MIN_PATIENTS patients with "(other)". Return None if the column is identifying."""
    patient_counts = Counter(value for value, _ in set(zip(cells.tolist(), patients.tolist(), strict=True)))
    rare = np.array([value != "" and patient_counts[value] < MIN_PATIENTS for value in cells.tolist()], bool)
    pooled = np.where(rare, "(other)", cells)
    mostly_rare = rare.sum() > (cells != "").sum() / 2  # as ids and names are
    return None if mostly_rare or len(set(pooled)) > max_values or is_identifying_column(column, cells) else pooled
