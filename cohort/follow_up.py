"""Find the hours for which each outcome was observed. A censored outcome has a time; an unknown one has none."""

import re
from collections.abc import Mapping

import numpy as np

from utils.tables import Table, to_snake_case

HOURS_SUFFIX = "_observed_hours"  # EVENT_observed_hours is the time to the event, or else to the end of follow-up


def parse_label(label: str) -> tuple[str, float] | None:
    """Return the event and the window in hours of a name such as icu_24h; inf for icu_ever; None for other names."""
    match = re.fullmatch(r"(.+)_(?:(\d+)h|ever)", to_snake_case(label))
    return (match[1], float(match[2] or np.inf)) if match else None


def has_exact_times(table: Table, label: str) -> bool:
    parsed = parse_label(label)
    return parsed is not None and label in table and parsed[0] + HOURS_SUFFIX in table


def read_observed_hours(table: Table, label: str) -> np.ndarray:
    """Return for each row the hours until `label` became known or was censored; NaN if it is unknown or has no time."""
    if not (parsed := parse_label(label)) or label not in table:
        return np.full(len(table), np.nan)
    event, window = parsed
    if not has_exact_times(table, label):
        names = [name for name in table.columns if (other := parse_label(name)) and other[0] == event]
        return infer_observed_hours({name: table.read_flags(name) for name in [*names, label]}, label)
    hours = table.read_numbers(event + HOURS_SUFFIX, {"inf": np.inf})
    is_unknown = np.isnan(table.read_flags(label)) & (hours >= window)  # censoring does not explain the blank
    return np.where(is_unknown, np.nan, hours.clip(0, window))


def infer_observed_hours(y_by_label: Mapping[str, np.ndarray], label: str) -> np.ndarray:
    """Return `read_observed_hours` from the labels alone, with events and censoring in the middle of their window.

    After the last finite window, censoring is placed at its end and an event half a window later, so that censoring
    has the same weight on late events and on scans without an event.
    """
    y = y_by_label[label]
    event, window = parse_label(label) or (None, np.nan)
    last_negative, first_positive = np.zeros(len(y)), np.full(len(y), np.nan)
    edges = {0.0}
    has_window_label = np.zeros(len(y), bool)
    for name, values in y_by_label.items():
        if (other := parse_label(name)) and other[0] == event and not np.isnan(values).all():
            last_negative = np.fmax(last_negative, np.where(values == 0, other[1], np.nan))
            first_positive = np.fmin(first_positive, np.where(values == 1, other[1], np.nan))
            if other[1] < np.inf:
                edges.add(other[1])
                has_window_label |= ~np.isnan(values)
    if len(edges) == 1:
        return np.full(len(y), np.nan)

    *_, previous_edge, last_edge = sorted_edges = sorted(edges)
    next_edge = np.array([*sorted_edges, last_edge])[np.searchsorted(sorted_edges, last_negative, "right")]
    late_event = np.where(last_negative == last_edge, last_edge + (last_edge - previous_edge) / 2, np.nan)
    event_hours = np.where(np.isinf(first_positive), late_event, (last_negative + first_positive) / 2)
    is_censored = np.isnan(y) & np.isnan(first_positive) & (last_negative < window)
    conditions = [y == 1, (y == 0) & has_window_label, is_censored]
    return np.select(conditions, [np.minimum(event_hours, window), window, (last_negative + next_edge) / 2], np.nan)
