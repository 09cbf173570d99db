"""Validate scan and event records, and compute the intervals between them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from utils import times
from utils.cli import InputError
from utils.tables import Table, encode_ids
from utils.times import CALENDAR, DAY, HOUR, NUMERIC, ZONED, Times

Side = Literal["left", "right"]  # np.searchsorted's side, for events at the scan's time
MAX_YEARS = 40  # between two times of one patient; placeholders such as 1970-01-01 and 2099-12-31 lie beyond
LONGEST_WINDOW = 96  # hours; an event this soon after a scan counts even if it is in a later stay
ADMISSION_MARGIN = 24  # hours; an emergency-department scan precedes the admission


@dataclass
class ScanRecords:
    """This holds the scans of an export or a public data set, before they are labelled and split."""

    ids: list[str]
    patients: list[str]
    paths: list[str]
    times: Times | None = None
    stays: list[str] | None = None  # blank for a scan that is known to belong to no stay
    ed: np.ndarray | None = None
    splits: dict[str, str] = field(default_factory=dict)  # by patient, where the source gives them
    folds: dict[str, str] = field(default_factory=dict)  # likewise
    findings: dict[str, np.ndarray] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # passed through to the manifest
    excluded: Counter[str] = field(default_factory=Counter)  # source rows or files that are not scans, by reason
    from_dicom: bool = False


@dataclass
class EventRecords:
    """This holds all events of one type, such as `icu`."""

    source: str  # the file, for messages
    lines: Sequence[int]
    patients: list[str]
    stays: list[str] | None
    times: Times  # NaN for an event with no time
    unknown: np.ndarray | bool = False  # for each scan: the source does not record whether such an event follows
    after: np.ndarray | float = np.nan  # for each scan: 1 or 0 where the source states whether it followed the event
    may_precede: np.ndarray | bool = False  # for each scan: the event was charted late, and may precede the scan
    yes_no: bool = False  # the source is a yes/no column, so an event without a time is assumed to follow the scan
    exhaustive: bool = False  # the source records the end of every stay that has ended
    is_wide_format: bool = False  # the source is a column with a cell for each patient or stay

    def extend(self, other: "EventRecords") -> None:
        self.lines, self.patients = [*self.lines, *other.lines], self.patients + other.patients
        self.stays = None if self.stays is None else self.stays + (other.stays or [""] * len(other.patients))
        ms, day, clock = (np.concatenate(pair) for pair in zip(self.times[:3], other.times[:3], strict=True))
        self.times = Times(ms, day, clock, self.times.kind)


@dataclass
class EventTiming:
    """This relates one type of event to each scan."""

    hours_since_event: np.ndarray  # from the last event at or before the scan; inf if there is none
    hours_until_event: np.ndarray  # to the next event; inf if there is none, and 0 if a date cannot order the two
    untimed: np.ndarray  # an event has no time, and may precede the scan
    untimed_later: np.ndarray  # an event has no time, but is known or assumed to follow the scan
    assumed: np.ndarray  # of those, the scans that may in fact follow the event
    unknown: np.ndarray  # whether an event follows is not recorded
    after_censoring: np.ndarray  # the next event follows the next `censored` event


class _AdjacentEvents(NamedTuple):
    last: Times  # the last event at or before each scan
    following: Times
    hours_since_event: np.ndarray  # inf where there is no such event
    hours_until_event: np.ndarray
    untimed: np.ndarray  # there is an event, and either it or the scan has no time


def get_stay_keys(patients: Sequence[str], stays: Sequence[str] | None) -> list[tuple[str, str]]:
    """Return the keys that join scans to events: the patient, and the stay where it is given."""
    return list(zip(patients, stays or [""] * len(patients), strict=True))


def read_stay_keys(table: Table, by_stay: bool) -> list[tuple[str, str]]:
    return get_stay_keys(table["patient_id"], table["stay_id"] if by_stay else None)


def extract_events(table: Table, rows: np.ndarray, event_times: Times, by_stay: bool) -> EventRecords:
    """Return the events in `rows` of a table that has `patient_id`, and `stay_id` if `by_stay`."""
    patients = table["patient_id"]
    stays = table["stay_id"] if by_stay else None
    return EventRecords(
        source=str(table.path),
        lines=[table.lines[row] for row in rows],
        patients=[patients[row] for row in rows],
        stays=None if stays is None else [stays[row] for row in rows],
        times=event_times.select_rows(rows),
    )


def validate_timeline(
    scans: ScanRecords, events: Mapping[str, EventRecords]
) -> tuple[ScanRecords, dict[str, EventRecords]]:
    """Reject impossible or ambiguous times. Return the scans and events with comparable times."""
    if scans.times is None:
        return scans, dict(events)
    timed = {name: records for name, records in events.items() if not np.isnan(records.times.ms).all()}
    clock_kinds = {records.times.kind for records in timed.values() if np.isfinite(records.times.clock).any()}
    # An export's wall-clock times are local to the hospital, like those of its DICOM files.
    use_local_clock = scans.from_dicom and scans.times.kind == ZONED and clock_kinds == {CALENDAR}
    scan_times = scans.times.drop_utc_offsets() if use_local_clock else scans.times

    latest_days = times.reduce_by_group(np.fmax, scan_times.day, encode_ids(scans.patients))
    latest_day = dict(zip(scans.patients, latest_days.tolist(), strict=True))
    message = f"is over {MAX_YEARS} years from the patient's latest scan; one of the two times may be a placeholder"
    if (row := _find_implausible_time(latest_day, scans.patients, scan_times)) is not None:
        raise InputError(f"scan {scans.ids[row]} {message}")
    for name, records in timed.items():
        if not _are_comparable(scan_times, records.times):
            kinds = f"the scans have {scan_times.kind}, but {name} in {records.source} has {records.times.kind}"
            raise InputError(f"{kinds}; write both the same way")
        if (row := _find_implausible_time(latest_day, records.patients, records.times)) is not None:
            raise InputError(f"{records.source}, line {records.lines[row]}: this {name} event {message}")
    if scans.stays:
        check_stay_overlap(get_stay_keys(scans.patients, scans.stays), scan_times, timed)

    return replace(scans, times=scan_times), {
        name: replace(records, times=times.drop_placeholder_clocks(records.times, f"{records.source}: {name}"))
        for name, records in events.items()
    }


def _are_comparable(first: Times, second: Times) -> bool:
    """Return whether two columns can be compared. Dates alone compare with calendar times of either kind."""
    has_only_dates = np.isnan(first.clock).all() or np.isnan(second.clock).all()
    return first.kind == second.kind or (bool(has_only_dates) and NUMERIC not in (first.kind, second.kind))


def check_stay_overlap(keys: list[tuple[str, str]], scan_times: Times, events: Mapping[str, EventRecords]) -> None:
    """Reject numeric times at which two stays of one patient overlap: the offsets may restart with each stay."""
    if scan_times.kind != NUMERIC:
        return
    points = list(zip(keys, scan_times.ms.tolist(), strict=True))
    discharged = set(get_event_keys(events["discharge"])) if "discharge" in events else set()
    for name, records in events.items():
        for key, ms in zip(get_event_keys(records), records.times.ms.tolist(), strict=True):
            if records.stays and not name.endswith("censored") and not (name == "mortality" and key in discharged):
                points.append((key, ms))
    stay_times = defaultdict(list)
    for key, ms in points:
        if not math.isnan(ms):
            stay_times[key].append(ms)
    spans = sorted((patient, min(values), max(values), stay) for (patient, stay), values in stay_times.items())
    for (patient, start, end, stay), (next_patient, next_start, _, next_stay) in pairwise(spans):
        if patient == next_patient and (next_start < end or next_start == start):
            raise InputError(
                f"patient {patient}: stays {stay} and {next_stay} overlap, so the times may restart with each stay; "
                "count all of a patient's times from one origin, or write dates"
            )


def get_event_keys(records: EventRecords) -> list[tuple[str, str]]:
    return get_stay_keys(records.patients, records.stays)


def get_scan_keys(scans: ScanRecords, records: EventRecords) -> list[tuple[str, str]]:
    return get_stay_keys(scans.patients, scans.stays if records.stays else None)


def _find_implausible_time(latest_day: Mapping[str, float], patients: Sequence[str], row_times: Times) -> int | None:
    days_apart = np.abs(row_times.day - [latest_day.get(patient, np.nan) for patient in patients])
    rows = np.flatnonzero(days_apart > 365.25 * MAX_YEARS)
    return int(rows[0]) if len(rows) else None


def compute_event_timings(
    scans: ScanRecords, events: Mapping[str, EventRecords], names: Sequence[str]
) -> dict[str, EventTiming]:
    """Return the timing of each event type in `names`."""
    # A scan at the exact time of a discharge still belongs to the stay that ends.
    discharge = _find_adjacent_events(scans, events.get("discharge", make_empty_events()), ties_follow=True)
    censoring = _find_adjacent_events(scans, events.get("censored", make_empty_events())).following
    records = {name: events.get(name, make_empty_events()) for name in names}
    return {name: _compute_timing(scans, name, records[name], discharge, censoring) for name in names}


def _compute_timing(
    scans: ScanRecords, name: str, records: EventRecords, discharge: _AdjacentEvents, censoring: Times
) -> EventTiming:
    adjacent = discharge if name == "discharge" else _find_adjacent_events(scans, records)
    hours_since, hours_until = adjacent.hours_since_event.copy(), adjacent.hours_until_event.copy()
    is_death = name == "mortality"  # a death follows every scan, and ends all of a patient's stays

    # Where the event or the scan has no time, their order is stated, assumed or unknown.
    is_after, is_before = (np.broadcast_to(records.after, len(hours_since)) == value for value in (1, 0))
    has_no_time = adjacent.untimed & ~is_after
    assumed = has_no_time & (np.isnan(get_scan_times(scans).ms) | records.yes_no) & ~(is_before | is_death)
    untimed_later = has_no_time & (assumed | is_before | is_death)
    untimed = (has_no_time & ~untimed_later) | records.may_precede
    unknown = records.unknown | (adjacent.untimed & is_after)

    after_censoring = compute_hours_between(censoring, adjacent.following) > 0
    if records.stays is None:  # without stay_id, each discharge ends a stay
        in_later_stay = compute_hours_between(discharge.following, adjacent.following) > 0
        hours_until[in_later_stay & (hours_until > LONGEST_WINDOW)] = np.inf
        if not is_death:
            hours_since[compute_hours_between(adjacent.last, discharge.last) > 0] = np.inf
        elif not records.yes_no:  # a death without a time may have come years after the discharge
            unknown |= untimed_later & np.isfinite(discharge.hours_until_event)
            untimed_later &= np.isinf(discharge.hours_until_event)
    elif name not in ("discharge", "censored"):
        any_stay = _find_adjacent_events(scans, replace(records, stays=None))
        is_near = any_stay.hours_until_event <= LONGEST_WINDOW
        hours_until = np.where(is_near, any_stay.hours_until_event, hours_until)
        after_censoring = np.where(is_near, compute_hours_between(censoring, any_stay.following) > 0, after_censoring)
        hours_since = any_stay.hours_since_event if is_death else hours_since

    hours_since = np.where(is_after, 0, hours_since)
    hours_until[is_before & (hours_until == 0)] = np.finfo(float).tiny  # on the scan's day, but known to be later
    return EventTiming(hours_since, hours_until, untimed, untimed_later, assumed, unknown, after_censoring)


def find_scans_outside_stays(
    scans: ScanRecords, admissions: EventRecords | None, discharges: EventRecords | None
) -> np.ndarray:
    """Return the mask of scans that have a blank stay, or that admissions and discharges put outside every stay."""
    outside = np.array([not stay for stay in scans.stays]) if scans.stays else np.zeros(len(scans.ids), bool)
    if admissions is None and not (discharges and discharges.is_wide_format):
        return outside
    admission = _find_adjacent_events(scans, admissions or make_empty_events())
    discharge = _find_adjacent_events(scans, discharges or make_empty_events(), ties_follow=True)
    since_admission, since_discharge = admission.hours_since_event, discharge.hours_since_event
    is_not_admitted = np.isinf(since_admission) | (since_admission > since_discharge)
    before_admission = np.isfinite(admission.hours_until_event) & is_not_admitted
    readmitted = np.isfinite(discharge.hours_until_event) | (since_admission < since_discharge)
    after_last_discharge = np.isfinite(since_discharge) & ~readmitted
    return outside | ((before_admission | after_last_discharge) & (admission.hours_until_event > ADMISSION_MARGIN))


def compute_hours_to_censoring(scans: ScanRecords, records: EventRecords | None) -> np.ndarray:
    """Return the hours to each scan's censoring in `records`: negative if it is past, and 0 if it has no time."""
    adjacent = _find_adjacent_events(scans, records or make_empty_events())
    hours = np.where(np.isinf(adjacent.hours_since_event), adjacent.hours_until_event, -adjacent.hours_since_event)
    return np.where(adjacent.untimed, 0, hours)


def compute_hours_to_last_record(scans: ScanRecords, events: Mapping[str, EventRecords]) -> np.ndarray:
    """Return the hours from each scan to the last scan or event of its stay; 0 for a scan without a time."""
    ms = get_scan_times(scans).ms
    last = times.reduce_by_group(np.fmax, ms, encode_ids(get_stay_keys(scans.patients, scans.stays)))
    for records in events.values():
        keys = get_event_keys(records)
        last_event = dict(zip(keys, times.reduce_by_group(np.fmax, records.times.ms, encode_ids(keys)), strict=True))
        last = np.fmax(last, [last_event.get(key, np.nan) for key in get_scan_keys(scans, records)])
    return np.nan_to_num((last - ms) / HOUR)


def compute_hours_between(start: Times, end: Times) -> np.ndarray:
    """Return `end` - `start` in hours: by whole days where either has only a date, and NaN where either is missing."""
    by_day = start.date_only | end.date_only
    return np.where(by_day, (end.day - start.day) * DAY, end.ms - start.ms) / HOUR


def make_missing_times(count: int) -> Times:
    return times.convert_days(np.full(count, np.nan))


def make_empty_events() -> EventRecords:
    return EventRecords("", [], [], None, make_missing_times(0))


def get_scan_times(scans: ScanRecords) -> Times:
    return scans.times or make_missing_times(len(scans.ids))


def _find_adjacent_events(scans: ScanRecords, events: EventRecords, ties_follow: bool = False) -> _AdjacentEvents:
    """Return the events around each scan. One on the scan's day, where either has only a date, follows the scan."""
    scan_times = get_scan_times(scans)
    if not events.patients:
        missing, infinite_hours = make_missing_times(len(scans.ids)), np.full(len(scans.ids), np.inf)
        return _AdjacentEvents(missing, missing, infinite_hours, infinite_hours, np.zeros(len(scans.ids), bool))
    key_indices: dict[tuple[str, str], int] = {}
    event_key = np.array([key_indices.setdefault(key, len(key_indices)) for key in get_event_keys(events)], int)
    scan_key = np.array([key_indices.get(key, -1) for key in get_scan_keys(scans, events)], int)
    untimed = np.isnan(events.times.ms)
    is_date = events.times.date_only
    timed = ~untimed & ~is_date

    # Times compare by the clock and dates by the day, so search in each of those orders.
    side: Side = "left" if ties_follow else "right"
    candidates = np.concatenate(
        [
            _search_adjacent_rows(scan_key, scan_times.ms, event_key, events.times.ms, timed, side),
            _search_adjacent_rows(scan_key, scan_times.day, event_key, events.times.day, timed, "left"),
            _search_adjacent_rows(scan_key, scan_times.day, event_key, events.times.day, is_date, "left"),
        ]
    )
    candidate_times = events.times.select_rows(candidates)  # [6, scans]
    gap = compute_hours_between(scan_times, candidate_times)
    follows = (gap > 0) | ((gap == 0) & (scan_times.date_only | candidate_times.date_only | ties_follow))

    def select_closest(mask: np.ndarray) -> tuple[Times, np.ndarray]:
        distance = np.where(mask, np.abs(gap), np.inf)
        rows = np.where(mask.any(0), np.choose(distance.argmin(0), candidates), -1)
        return events.times.select_rows(rows), distance.min(0)

    (last, hours_since), (following, hours_until) = select_closest((gap <= 0) & ~follows), select_closest(follows)
    has_untimed = np.isin(scan_key, event_key[untimed]) | (np.isnan(scan_times.ms) & (scan_key >= 0))
    return _AdjacentEvents(last, following, hours_since, hours_until, has_untimed)


def _search_adjacent_rows(
    scan_key: np.ndarray, scan_time: np.ndarray, event_key: np.ndarray, time: np.ndarray, mask: np.ndarray, side: Side
) -> np.ndarray:
    """Return [2, scans]: the rows of the same key's events just before and just after each scan, or -1."""
    rows = np.flatnonzero(mask)
    rows = rows[np.lexsort((time[rows], event_key[rows]))]
    # NumPy orders complex numbers by real part and then by imaginary part: here, by key and then by time.
    index = np.searchsorted(event_key[rows] + 1j * time[rows], scan_key + 1j * scan_time, side)
    adjacent = np.concatenate([[-1], rows, [-1]])[np.stack([index, index + 1])]
    return np.where(np.append(event_key, -1)[adjacent] == scan_key, adjacent, -1)
