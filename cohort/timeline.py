"""Validate scan and event records, and compute the intervals between them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from utils import times
from utils.cli import InputError
from utils.tables import Table, encode_ids
from utils.times import CALENDAR, HOUR, NUMERIC, ZONED, Times, compute_hours_between

Key = tuple[str, str]  # joins scans to events: the patient, and the stay or a blank
MAX_YEARS = 40  # between two times of one patient; placeholders such as 1970-01-01 and 2099-12-31 lie beyond
LONGEST_WINDOW = 96  # hours; an event this soon after a scan counts even if it is in a later stay
ADMISSION_MARGIN = 24  # hours; an emergency-department scan precedes the admission


@dataclass
class EventRecords:
    """This holds all events of one type, such as `icu`."""

    source: str  # the file, for messages
    lines: list[int]
    keys: list[Key]
    by_stay: bool
    times: Times  # NaN for an event with no time
    unknown: np.ndarray | bool = False  # for each scan: the source does not record whether such an event follows
    after: np.ndarray | float = np.nan  # for each scan: 1 or 0 where the source states whether it followed the event
    may_precede: np.ndarray | bool = False  # for each scan: the event was charted late, and may precede the scan
    yes_no: bool = False  # the source is a yes/no column, so an event without a time is assumed to follow the scan
    exhaustive: bool = False  # the source records the end of every stay that has ended
    is_wide_format: bool = False  # the source is a column with a cell for each patient or stay

    def concatenate(self, other: "EventRecords") -> "EventRecords":
        ms, day, clock = map(np.append, self.times[:3], other.times[:3])
        all_times = Times(ms, day, clock, self.times.kind)
        return replace(self, lines=self.lines + other.lines, keys=self.keys + other.keys, times=all_times)


NO_EVENTS = EventRecords("", [], [], False, times.make_missing_times(0))


@dataclass
class Cohort:
    """This holds the scans and events of an export or a public data set, before they are labelled and split."""

    scan_ids: list[str]
    patients: list[str]
    paths: list[str]
    times: Times
    columns: dict[str, Any]  # passed through to the manifest
    events: dict[str, EventRecords] = field(default_factory=dict)  # 'EVENT censored' ends the follow-up of one event
    stays: list[str] | None = None  # blank for a scan that is known to belong to no stay
    ed: np.ndarray | None = None
    splits: dict[str, str] = field(default_factory=dict)  # by patient, where the source gives them
    folds: dict[str, str] = field(default_factory=dict)  # likewise
    findings: dict[str, np.ndarray] = field(default_factory=dict)
    excluded: Counter[str] = field(default_factory=Counter)  # source rows or files that are not scans, by reason

    def get_scan_keys(self, by_stay: bool = True) -> list[Key]:
        return list(zip(self.patients, self.stays if by_stay and self.stays else [""] * len(self.paths), strict=True))


class EventTiming(NamedTuple):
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
    hours_since_event: np.ndarray  # inf where there is no such event
    following: Times
    hours_until_event: np.ndarray
    untimed: np.ndarray  # there is an event, and either it or the scan has no time


def read_stay_keys(table: Table, by_stay: bool) -> list[Key]:
    return list(zip(table["patient_id"], table["stay_id"] if by_stay else [""] * len(table), strict=True))


def extract_events(table: Table, event_times: Times, mask: np.ndarray, by_stay: bool) -> EventRecords:
    """Return the events in the rows of `mask`. The table has `patient_id`, and `stay_id` if `by_stay`."""
    lines = list(compress(table.lines, mask))
    keys = list(compress(read_stay_keys(table, by_stay), mask))
    return EventRecords(str(table.path), lines, keys, by_stay, event_times.select_rows(np.flatnonzero(mask)))


def normalize_times(cohort: Cohort, from_dicom: bool) -> None:
    """Make the times of the scans and the events comparable, in place. Reject impossible or ambiguous times."""
    if np.isnan(cohort.times.ms).all():
        return
    timed = {name: records for name, records in cohort.events.items() if not np.isnan(records.times.ms).all()}
    clock_kinds = {records.times.kind for records in timed.values() if np.isfinite(records.times.clock).any()}
    if from_dicom and cohort.times.kind == ZONED and clock_kinds == {CALENDAR}:  # both are local to the hospital
        cohort.times = cohort.times.drop_utc_offsets()

    latest_days = times.reduce_by_group(np.fmax, cohort.times.day, encode_ids(cohort.patients))
    latest_day = dict(zip(cohort.patients, latest_days, strict=True))
    message = f"is over {MAX_YEARS} years from the patient's latest scan; one of the two times may be a placeholder"
    for scan_id in compress(cohort.scan_ids, latest_days - cohort.times.day > 365.25 * MAX_YEARS):
        raise InputError(f"scan {scan_id} {message}")
    for name, records in timed.items():
        kinds = {cohort.times.kind, records.times.kind}
        has_only_dates = np.isnan(cohort.times.clock).all() or np.isnan(records.times.clock).all()
        if len(kinds) > 1 and (NUMERIC in kinds or not has_only_dates):
            both = f"the scans have {cohort.times.kind}, but {name} in {records.source} has {records.times.kind}"
            raise InputError(f"{both}; write both the same way")
        days_apart = np.abs(records.times.day - [latest_day.get(patient, np.nan) for patient, _ in records.keys])
        for line in compress(records.lines, days_apart > 365.25 * MAX_YEARS):
            raise InputError(f"{records.source}, line {line}: this {name} event {message}")
        records.times = times.drop_placeholder_clocks(records.times, f"{records.source}: {name}")
    if cohort.stays:
        check_stay_overlap(cohort.get_scan_keys(), cohort.times, timed)


def check_stay_overlap(keys: list[Key], scan_times: Times, events: Mapping[str, EventRecords]) -> None:
    """Reject numeric times at which two stays of one patient overlap: the offsets may restart with each stay."""
    if scan_times.kind != NUMERIC:
        return
    stay_times = defaultdict(list)
    sources = [(name, records.keys, records.times.ms) for name, records in events.items() if records.by_stay]
    for name, source_keys, ms in [("scan", keys, scan_times.ms), *sources]:
        ended = set(events.get("discharge", NO_EVENTS).keys if name == "mortality" else ())
        for key, time in zip(source_keys, ms, strict=True):
            if not (np.isnan(time) or key in ended or "censored" in name.split()):  # those may follow the stay
                stay_times[key].append(time)
    spans = sorted((patient, min(values), max(values), stay) for (patient, stay), values in stay_times.items())
    for (patient, start, end, stay), (next_patient, next_start, _, next_stay) in pairwise(spans):
        if patient == next_patient and (next_start < end or next_start == start):
            raise InputError(
                f"patient {patient}: stays {stay} and {next_stay} overlap, so the times may restart with each stay; "
                "count all of a patient's times from one origin, or write dates"
            )


def compute_event_timings(cohort: Cohort, names: Sequence[str]) -> dict[str, EventTiming]:
    """Return the timing of each event type in `names`."""
    # A scan at the exact time of a discharge still belongs to the stay that ends.
    discharge = _find_adjacent_events(cohort, cohort.events.get("discharge", NO_EVENTS), ties_follow=True)
    censoring = _find_adjacent_events(cohort, cohort.events.get("censored", NO_EVENTS)).following
    return {name: _compute_timing(cohort, name, discharge, censoring) for name in dict.fromkeys(names)}


def _compute_timing(cohort: Cohort, name: str, discharge: _AdjacentEvents, censoring: Times) -> EventTiming:
    records = cohort.events.get(name, NO_EVENTS)
    adjacent = discharge if name == "discharge" else _find_adjacent_events(cohort, records)
    hours_since = adjacent.hours_since_event.copy()
    hours_until = adjacent.hours_until_event.copy()
    is_death = name == "mortality"  # a death follows every scan, and ends all of a patient's stays

    # Where the event or the scan has no time, their order is stated, assumed or unknown.
    is_after, is_before = (np.broadcast_to(records.after, len(hours_since)) == value for value in (1, 0))
    has_no_time = adjacent.untimed & ~is_after
    assumed = has_no_time & (np.isnan(cohort.times.ms) | records.yes_no) & ~(is_before | is_death)
    untimed_later = has_no_time & (assumed | is_before | is_death)
    untimed = (has_no_time & ~untimed_later) | records.may_precede
    unknown = records.unknown | (adjacent.untimed & is_after)

    after_censoring = compute_hours_between(censoring, adjacent.following) > 0
    if not records.by_stay:  # without stay_id, each discharge ends a stay
        in_later_stay = compute_hours_between(discharge.following, adjacent.following) > 0
        hours_until[in_later_stay & (hours_until > LONGEST_WINDOW)] = np.inf
        if not is_death:
            hours_since[compute_hours_between(adjacent.last, discharge.last) > 0] = np.inf
        elif not records.yes_no:  # a death without a time may have come years after the discharge
            unknown |= untimed_later & np.isfinite(discharge.hours_until_event)
            untimed_later &= np.isinf(discharge.hours_until_event)
    elif name != "discharge" and "censored" not in name.split():
        patient_keys = [(patient, "") for patient, _ in records.keys]
        any_stay = _find_adjacent_events(cohort, replace(records, keys=patient_keys, by_stay=False))
        is_near = any_stay.hours_until_event <= LONGEST_WINDOW
        hours_until[is_near] = any_stay.hours_until_event[is_near]
        after_censoring[is_near] = compute_hours_between(censoring, any_stay.following)[is_near] > 0
        hours_since = any_stay.hours_since_event if is_death else hours_since

    hours_since[is_after] = 0
    hours_until[is_before & (hours_until == 0)] = np.finfo(float).tiny  # on the scan's day, but known to be later
    return EventTiming(hours_since, hours_until, untimed, untimed_later, assumed, unknown, after_censoring)


def find_scans_outside_stays(cohort: Cohort, admissions: EventRecords) -> np.ndarray:
    """Return the mask of scans that have a blank stay, or that admissions and discharges put outside every stay."""
    outside = np.array([not stay for stay in cohort.stays]) if cohort.stays else np.zeros(len(cohort.paths), bool)
    discharges = cohort.events.get("discharge", NO_EVENTS)
    if admissions is NO_EVENTS and not discharges.is_wide_format:
        return outside
    _, since_admission, _, until_admission, _ = _find_adjacent_events(cohort, admissions)
    _, since_discharge, _, until_discharge, _ = _find_adjacent_events(cohort, discharges, ties_follow=True)
    before_admission = np.isfinite(until_admission) & (np.isinf(since_admission) | (since_admission > since_discharge))
    readmitted = np.isfinite(until_discharge) | (since_admission < since_discharge)
    after_last_discharge = np.isfinite(since_discharge) & ~readmitted
    return outside | ((before_admission | after_last_discharge) & (until_admission > ADMISSION_MARGIN))


def compute_hours_to_last_record(cohort: Cohort) -> np.ndarray:
    """Return the hours from each scan to the last scan or event of its stay; 0 for a scan without a time."""
    last = times.reduce_by_group(np.fmax, cohort.times.ms, encode_ids(cohort.get_scan_keys()))
    for records in cohort.events.values():
        last_ms = times.reduce_by_group(np.fmax, records.times.ms, encode_ids(records.keys))
        last_event = dict(zip(records.keys, last_ms, strict=True))
        last = np.fmax(last, [last_event.get(key, np.nan) for key in cohort.get_scan_keys(records.by_stay)])
    return np.nan_to_num((last - cohort.times.ms) / HOUR)


def _find_adjacent_events(cohort: Cohort, events: EventRecords, ties_follow: bool = False) -> _AdjacentEvents:
    """Return the events around each scan. One on the scan's day, where either has only a date, follows the scan."""
    if not events.keys:
        absent = times.make_missing_times(len(cohort.paths)), np.full(len(cohort.paths), np.inf)
        return _AdjacentEvents(*absent, *absent, np.zeros(len(cohort.paths), bool))
    indices = {key: index for index, key in enumerate(dict.fromkeys(events.keys))}
    event_group = np.array([indices[key] for key in events.keys], int)
    scan_group = np.array([indices.get(key, -1) for key in cohort.get_scan_keys(events.by_stay)])

    def search_rows(mask: np.ndarray, event_time: np.ndarray, scan_time: np.ndarray, ties_follow: bool) -> np.ndarray:
        """Return [2, scans]: the rows in `mask` of the group's events just before and just after each scan, or -1."""
        rows = np.flatnonzero(mask)
        rows = rows[np.lexsort((event_time[rows], event_group[rows]))]
        # Times become ranks, so that one integer orders the events and the scans by group and then by time.
        ranks = np.unique(np.append(event_time[rows], scan_time), return_inverse=True)[1]
        sort_keys = np.append(event_group[rows], scan_group) * len(ranks) + ranks
        index = np.searchsorted(sort_keys[: len(rows)], sort_keys[len(rows) :], "left" if ties_follow else "right")
        adjacent = np.concatenate([[-1], rows, [-1]])[np.stack([index, index + 1])]
        return np.where(np.append(event_group, -1)[adjacent] == scan_group, adjacent, -1)

    # Times compare by the clock and dates by the day, so search in each of those orders.
    has_clock = np.isfinite(events.times.clock)
    by_clock = search_rows(has_clock, events.times.ms, cohort.times.ms, ties_follow)
    by_day = [search_rows(m, events.times.day, cohort.times.day, True) for m in (has_clock, events.times.date_only)]
    candidates = np.concatenate([by_clock, *by_day])  # [6, scans]
    candidate_times = events.times.select_rows(candidates)
    gap = compute_hours_between(cohort.times, candidate_times)
    follows = (gap > 0) | ((gap == 0) & (cohort.times.date_only | candidate_times.date_only | ties_follow))

    def select_closest(mask: np.ndarray) -> tuple[Times, np.ndarray]:
        distance = np.where(mask, np.abs(gap), np.inf)
        rows = np.where(mask.any(0), np.choose(distance.argmin(0), candidates), -1)
        return events.times.select_rows(rows), distance.min(0)

    untimed_groups = event_group[np.isnan(events.times.ms)]
    untimed = np.isin(scan_group, untimed_groups) | (np.isnan(cohort.times.ms) & (scan_group >= 0))
    return _AdjacentEvents(*select_closest((gap <= 0) & ~follows), *select_closest(follows), untimed)
