"""Assign patients to the train, validation and test splits, and to five folds (Section 2.4)."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from itertools import compress
from pathlib import Path

import numpy as np

from cohort.labels import WINDOWS
from cohort.timeline import Cohort
from utils.cli import InputError
from utils.tables import Table, encode_ids, read_table, to_snake_case
from utils.times import NUMERIC, reduce_by_group

FOLDS = 5
SPLIT_ALIASES = {"": "", "train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_ALIASES |= dict.fromkeys(["val", "valid", "validate", "validation"], "val")
LABEL_NAME = re.compile(r"(^|_)(\d+h|ever|icu|intubat|mortality|death|dead|died|deceased|surviv|outcome|label)")


def read_splits(table: Table) -> list[str]:
    table.reject_cells("split", lambda cell: cell.lower() not in SPLIT_ALIASES, "must be train, val or test")
    return [SPLIT_ALIASES[cell.lower()] for cell in table["split"]]


def group_by_patient(patients: Sequence[str], values: Sequence[str], column: str, source: object) -> dict[str, str]:
    """Map each patient to their split or fold, ignoring blanks. Two different values would leak, and are rejected."""
    grouped: dict[str, str] = {}
    for patient, value in zip(patients, values, strict=True):
        if value and grouped.setdefault(patient, value) != value:
            hint = f"keep all of a patient's scans in one {column}"
            raise InputError(f"{source}: patient {patient} is in two {column}s, {grouped[patient]} and {value}; {hint}")
    return grouped


def read_folds(table: Table) -> list[str]:
    return ["" if np.isnan(number) else f"{number:g}" for number in table.read_numbers("fold")]


def split_by_date(cohort: Cohort, last_day: date) -> dict[str, str]:
    """Assign the patients whose first scan is after `last_day` to test."""
    if cohort.splits:
        raise InputError("--test-after and a split column both choose the test split; give one of them")
    if cohort.times.kind == NUMERIC or np.isnan(cohort.times.ms).all():
        raise InputError("--test-after needs scans with calendar times")
    is_late = cohort.times.day > last_day.toordinal()
    before, after = (set(compress(cohort.patients, mask)) for mask in (~is_late, is_late))
    if not before or not after - before:
        raise InputError(f"--test-after {last_day}: {'no' if before else 'every'} patient's first scan is after it")
    print(f"{len(before & after):,} patients have scans on both sides of {last_day}, and are not in test")
    return dict.fromkeys(after - before, "test")


def assign_splits(cohort: Cohort, labels: dict[str, np.ndarray], seed: int, out: Path) -> tuple[list[str], list[str]]:
    """Return each scan's split and fold. The patients of an existing manifest at `out` keep both."""
    previous = _read_previous_assignments(out)
    split, fold = assign_stratified(cohort.patients, _rank_outcomes(cohort, labels), cohort.splits, seed, previous)
    if cohort.folds:  # they replace the drawn folds; unless splits are given, the lowest is `val`
        lowest = None if "val" in cohort.splits.values() else min(cohort.folds.values(), key=float)
        for row, patient in enumerate(cohort.patients):
            if split[row] != "test":
                if patient not in cohort.folds:
                    raise InputError(f"patient {patient} has no fold; give one to all outside test, or to none")
                fold[row] = cohort.folds[patient]
                split[row] = cohort.splits.get(patient, "val" if fold[row] == lowest else "train")

    assignments = {patient: number or "test" for patient, number in zip(cohort.patients, fold, strict=True)}
    if kept := [previous[patient] == value for patient, value in assignments.items() if patient in previous]:
        new_count = len(assignments) - len(kept)
        print(f"{sum(kept):,} patients keep the split and fold that they have in {out}, whatever the --seed.")
        print(f"{new_count:,} are new, and {kept.count(False):,} moved as requested. To redraw, delete that file.")
    return split, fold


def _rank_outcomes(cohort: Cohort, labels: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a stratum number for each scan, highest for the most important outcomes."""
    if labels:  # first how soon an adverse event follows an eligible scan, then whether it is eligible, then oxygen
        windows_with_event = np.nansum([labels[f"any_{window}"] for window in WINDOWS], 0)
        return (4 * windows_with_event + 2) * labels["mip"] + (labels["oxygen_ever"] == 1)
    if cohort.findings:  # how rare the scan's rarest finding is
        return np.max([(y == 1) / max(1, np.nansum(y)) for y in cohort.findings.values()], 0)

    # Otherwise use the yes/no columns: first those named like a label, then the rarest.
    table = Table(Path(), cohort.columns, range(len(cohort.paths)))
    positive = {}
    for name in table.columns:
        with suppress(InputError):  # any other kind of column
            positive[name] = table.read_flags(name) == 1
    names = sorted(positive, key=lambda name: (not LABEL_NAME.search(to_snake_case(name)), positive[name].sum()))
    flags = np.column_stack([np.zeros(len(cohort.paths), bool), *(positive[name] for name in names)])
    return np.unique(flags, axis=0, return_inverse=True)[1].ravel()


def _read_previous_assignments(manifest: Path) -> dict[str, str]:
    """Return each patient's assignment, 'test' or a fold, in the manifest that is about to be replaced."""
    if not manifest.is_file() or not manifest.stat().st_size:
        return {}
    try:
        table = read_table(manifest, ["patient_id", "path", "split", "fold"])
        pairs = zip(read_splits(table), read_folds(table), strict=True)
    except InputError as error:
        raise InputError(f"--out is not a manifest that can be replaced; move it or choose another ({error})") from None
    names = ["test" if split == "test" else fold for split, fold in pairs]
    return group_by_patient(table["patient_id"], names, "fold", manifest)


def assign_stratified(
    patients: Sequence[str], outcome: np.ndarray, given: dict[str, str], seed: int, previous: Mapping[str, str] = {}
) -> tuple[list[str], list[str]]:
    """Return the split and fold of each scan, stratified by each patient's highest `outcome`.

    Sort patients by `outcome`, then by SHA-256 of `(seed, patient_id)`, and assign them round-robin. Patients in
    `previous` keep their assignment where `given` allows, and the round-robin index continues from their count.
    """
    max_outcome = dict(zip(patients, reduce_by_group(np.fmax, outcome, encode_ids(patients)), strict=True))
    digests = {patient: hashlib.sha256(ascii((seed, patient)).encode()).digest() for patient in max_outcome}
    sorted_patients = sorted(max_outcome, key=lambda patient: (-max_outcome[patient], digests[patient]))

    split = dict(given)
    if "test" not in given.values():
        unassigned = [patient for patient in sorted_patients if patient not in given]
        new = [patient for patient in unassigned if patient not in previous]
        split |= {patient: "test" for patient in unassigned if previous.get(patient) == "test"}
        split |= {patient: "test" for index, patient in enumerate(new, len(unassigned) - len(new)) if index % 5 == 2}

    folds = [str(number) for number in range(1, FOLDS)] + ([] if "val" in given.values() else ["0"])
    training_patients = [patient for patient in sorted_patients if split.get(patient) not in ("val", "test")]
    fold = {patient: previous[patient] for patient in training_patients if previous.get(patient) in folds}
    new = [patient for patient in training_patients if patient not in fold]
    fold |= {patient: folds[index % len(folds)] for index, patient in enumerate(new, len(fold))}
    fold |= {patient: "0" for patient, name in given.items() if name == "val"}
    split = {patient: "val" if fold[patient] == "0" else "train" for patient in training_patients} | split
    return [split[patient] for patient in patients], [fold.get(patient, "") for patient in patients]
