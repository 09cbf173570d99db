"""Encode clinical columns: measurements as numbers, and categories as one-hot inputs."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from utils import tables
from utils.cli import InputError
from utils.tables import BOOLEAN_TOKENS, MISSING_TOKENS, NUMBER, Table

Column = dict[str, Any]  # plain values, so that model.pt can hold it: `name`, and `categories` or `range`
SEX_TOKENS = {"m": 1.0, "male": 1.0, "f": 0.0, "female": 0.0}
BOUND = re.compile(rf"(?:[<>]=?|[≤≥]) *(?={NUMBER.pattern}$)|(?<=\d)\+$", re.I)  # the sign in '> 89', '<0.1' or '90+'
MAX_CATEGORIES = 50
MIN_PATIENTS = 3  # a rarer category cannot be fitted, and could identify a patient


def describe_columns(table: Table, names: Sequence[str], train: np.ndarray) -> list[Column]:
    """Infer each column's encoding, and record its range or categories in the `train` rows."""
    columns = []
    for name in names:
        column: Column = {"name": name}
        if _is_categorical(table[name]):
            column["categories"] = _list_categories(table, name, train)
        else:
            check_measurements(table, name)
        values = encode_columns(table, [column])[train]
        if np.isnan(values).all():
            raise InputError(f"{table.path}: no training scan has a usable value for '{name}'; omit that column")
        if "categories" not in column:
            column["range"] = [float(f"{value:.3g}") for value in np.nanpercentile(values, [1, 99])]
        columns.append(column | {"missing": round(float(np.isnan(values).mean()), 2)})
    return columns


def _is_categorical(cells: list[str]) -> bool:
    """Return whether `cells` are categories. Text among measurements, such as 'not done', does not make them so."""
    known = [cell for cell in map(str.lower, cells) if cell not in MISSING_TOKENS]
    texts = {cell for cell in set(known) if not NUMBER.fullmatch(cell)}
    if tables.has_boolean_tokens(texts) or texts <= SEX_TOKENS.keys():
        return False
    if all(len(cell) == 1 for cell in set(known) - texts):  # such as 0, 1, 2+
        return True
    words = {cell for cell in texts if not NUMBER.fullmatch(BOUND.sub("", cell))}
    return 2 * sum(cell in words for cell in known) > len(known) and 2 * len(words) >= len(set(known))


def _read_measurements(table: Table, name: str) -> np.ndarray:
    """Return a column's numbers. A value that is given as a bound, such as '> 89', is read as that bound."""
    numbers = table.replace_columns({name: table.convert_column(name, lambda cell: BOUND.sub("", cell))})
    hint = "; if it marks a missing value, blank it or list it in --na-values of prepare.py"
    return numbers.read_numbers(name, BOOLEAN_TOKENS | SEX_TOKENS, hint=hint)


def check_measurements(table: Table, name: str, training_range: Sequence[float] = ()) -> None:
    """Reject a likely missing-value code, unless it is in `training_range`. Print the number of bounds."""
    values = _read_measurements(table, name)
    code = tables.find_sentinel(np.append(values, training_range))
    is_ordinal_scale = code == -1 and 0 in values and np.isin(values[~np.isnan(values)], range(-1, 6)).all()
    if code is not None and not is_ordinal_scale and code not in training_range:
        hint = f"blank those cells, or run prepare.py with --na-values '{name}={code}'"
        table.reject_rows(values == code, name, f"looks like a missing-value code; {hint}")
    if count := sum(map(bool, table.convert_column(name, BOUND.search))):
        print(f"{table.path}: {count:,} values of {name} are bounds, and are read as the number in the bound")


def _list_categories(table: Table, name: str, train: np.ndarray) -> list[str]:
    cells, patients = (np.array(table[column], object)[train] for column in (name, "patient_id"))
    pairs = set(zip(map(str.casefold, cells), patients, strict=True))
    counts = Counter(category for category, _ in pairs if category not in tables.BLANK_TOKENS - {"none"})
    if len(counts) > MAX_CATEGORIES:
        hint = f"above the limit of {MAX_CATEGORIES}; group them, or write the column as plain numbers"
        raise InputError(f"{table.path}: '{name}' has {len(counts):,} categories, {hint}")
    return sorted(category for category, count in counts.items() if count >= MIN_PATIENTS)


def encode_columns(table: Table, columns: Sequence[Column]) -> np.ndarray:
    """Return [scans, inputs]. NaN is a missing value, or a category that training did not have."""
    parts = [np.empty((len(table), 0))]
    for column in columns:
        if "categories" in column:
            cells = np.array([cell.casefold() for cell in table[column["name"]]], object)
            matches = cells[:, None] == np.array(column["categories"], object)
            parts.append(np.where(matches.any(1, keepdims=True), matches, np.nan))
        else:
            parts.append(_read_measurements(table, column["name"])[:, None])
    return np.hstack(parts).astype(np.float32)


def check_training_ranges(
    table: Table, columns: Sequence[Column], rows: np.ndarray, patient_count: int, subject: str = "the model"
) -> None:
    """Reject a column that is blank throughout `rows`, or is in other units than those that `subject` was fitted to."""
    for column in columns:
        values = encode_columns(table, [column])[rows, 0]
        known = values[~np.isnan(values)]
        training_range = ", ".join(column.get("categories", [])) or "{:g} to {:g}".format(*column["range"])
        prefix = f"{table.path}: {subject} was trained with '{column['name']}' in the range {training_range}, but here"
        if not len(known) and _is_unlikely_blank(column.get("missing", 0), patient_count):
            raise InputError(f"{prefix} no scan has such a value; export that column, or omit it from {subject}")
        if "range" in column:
            check_measurements(table, column["name"], column["range"])
            if set(known) - {0, 1} and _is_rescaled(known, column["range"], patient_count):
                raise InputError(f"{prefix} its median is {np.median(known):g}; check the units")


def compare_sites(table: Table, columns: Sequence[Column], site_column: str, rows: np.ndarray) -> None:
    """Reject a column that one site lacks in `rows`, or has in other units than another site or all the others."""
    patients = tables.encode_ids(table["patient_id"])[rows]
    sites, site_indices = np.unique(np.array(table[site_column], object)[rows], return_inverse=True)
    for column in columns:
        values = encode_columns(table, [column])[rows, 0]
        known = ~np.isnan(values)
        masks = {f"{site_column} '{site}'": site_indices == index for index, site in enumerate(sites)}
        samples = {site: (values[mask & known], len(set(patients[mask & known]))) for site, mask in masks.items()}
        for site, mask in masks.items():
            sample, patient_count = samples[site]
            prefix = f"{table.path}: at {site}, '{column['name']}' has"
            if not patient_count and _is_unlikely_blank(column["missing"], len(set(patients[mask]))):
                raise InputError(f"{prefix} no value that the training sites have; export that column, or omit it")
            references = {"the others": (values[~mask & known], len(set(patients[~mask & known])))} | samples
            for name, (other, other_count) in references.items() if set(sample) - {0, 1} else ():
                if other_count < 10 or not _are_separated(sample, other):  # fewer patients give no range
                    continue
                if _is_rescaled(sample, np.percentile(other, [1, 99]).tolist(), patient_count):
                    medians = f"a median of {np.median(sample):g}, against {np.median(other):g} at {name}"
                    raise InputError(f"{prefix} {medians}; check the units")


def _are_separated(values: np.ndarray, other: np.ndarray) -> bool:
    """Return whether the AUC between two samples exceeds 0.87 (1.6 standard deviations), which is rare by chance."""
    ranks = [np.searchsorted(np.sort(other), values, side) for side in ("left", "right")]
    return bool(abs(np.mean(ranks) / len(other) - 0.5) > 0.37)


def _is_unlikely_blank(missing_fraction: float, patient_count: int) -> bool:
    """Return whether chance alone would rarely leave a column blank for all of `patient_count` patients."""
    return max(missing_fraction, 0.2) ** patient_count < 0.01


def _is_rescaled(values: np.ndarray, training_range: Sequence[float], patient_count: int) -> bool:
    """Return whether `values` are in other units than `training_range`, the 1st and 99th percentiles in training."""
    low, high = training_range
    median = np.median(values)
    margin = (high - low) * (0.1 if patient_count >= 10 else 5)  # a few patients may well be extreme
    if not low - margin <= median <= high + margin:
        return True
    if low <= 0:
        return False

    # Laboratory values are skewed, so `low - margin` is often negative. Compare them on a log scale too.
    log_width = np.log(high / low)
    if median < (low * np.exp(-0.15 * log_width) if patient_count >= 10 else low / 20):
        return True
    if min(patient_count, len(values)) < 30:
        return False
    # A conversion factor moves both percentiles, even where the median stays inside the training range.
    logs = np.log(values.clip(1e-30))
    lower, upper = np.percentile(logs, [25, 75])
    inliers = logs[(logs >= lower - 2 * (upper - lower)) & (logs <= upper + 2 * (upper - lower))]  # Tukey's fences
    shifts = np.percentile(inliers, [1, 99]) - np.log([low, high])
    limit = np.clip(log_width / 4, np.log(2), np.log(5))  # about 1.2 standard deviations of a log-normal column
    return bool(abs(shifts.mean()) > limit and (shifts * np.sign(shifts.mean()) > 0.75 * limit).all())
