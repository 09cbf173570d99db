"""Apply the label rules, and assign scans to the SIP, ORP and MIP tasks (Section 2)."""

import re
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from cohort import timeline
from cohort.timeline import NO_EVENTS, Cohort, EventTiming
from utils.cli import InputError
from utils.tables import MISSING_TOKENS, Table, to_snake_case

HOURS_SUFFIX = "_observed_hours"  # EVENT_observed_hours is the time to the event, or else to the end of follow-up
ADVERSE = ("icu", "intubation", "mortality")
OTHER_EVENTS = ("oxygen", "discharge", "censored")
WINDOWS = {"24h": 24, "48h": 48, "72h": 72, "96h": 96, "ever": np.inf}
LATERAL_WORD = r"(chest)?(left|right|[lr]t?)?lat(l|eral)?(left|right|chest)?|ll|rl|swimmers?|(x|cross).?table(lateral)?"
LATERAL = re.compile(rf"^l$|(?<![a-z])({LATERAL_WORD})(?![a-z])", re.I)
FRONTAL = re.compile(r"(?<![a-z])(ap|pa|frontal|antero.?posterior|postero.?anterior)(?![a-z])", re.I)
RADIOGRAPH = re.compile(r"\b(CR|DX|DR|RG|XR|OT|SC|RX|CXR|X.?RAYS?|RADIOGRA\w+)\b", re.I)  # DICOM codes, and words
OTHER_MODALITIES = "of other modalities"
TASKS = ("sip", "orp", "mip")
EXCLUSION_REASONS = (  # why a scan is not in SIP, in the order in which the rules apply
    "lateral view",
    "outside any hospital stay",
    "after death",
    "at or after the first adverse event",
    "on the same day as an adverse event, in unknown order",
    "an adverse event has no time",
    "not from the emergency department",
    "arrived in intensive care ventilated, so may have been intubated before the scan",  # a case of the sixth
)


def normalize_event_name(text: str) -> str:
    return "mortality" if to_snake_case(text) == "death" else to_snake_case(text)


def is_lateral(views: Sequence[str]) -> np.ndarray:
    """Return the mask of views that are known to be lateral. A blank is not, nor is 'PA and lateral'."""
    lateral_views = {view for view in set(views) if LATERAL.search(view) and not FRONTAL.search(view)}
    return np.array([view in lateral_views for view in views], bool)


def is_radiograph_modality(modality: str) -> bool:
    return modality.lower() in MISSING_TOKENS or bool(RADIOGRAPH.search(modality))


def label_scans(
    cohort: Cohort, adverse: Sequence[str], event_after: bool
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Apply the rules of docs/formats.md, and print their counts. Return the task and label columns, and the times.

    A label is 1, 0, or NaN if it is censored or unknown. `event_after` orders an event on the scan's date after it.
    """
    events = cohort.events
    timings = timeline.compute_event_timings(cohort, [*adverse, "mortality", *OTHER_EVENTS, *events])
    timings["any"] = _combine_timings([timings[name] for name in adverse])
    unordered = {name: (timing.hours_until_event == 0) & (not event_after) for name, timing in timings.items()}
    has_no_time = np.isnan(cohort.times.ms)
    admissions = NO_EVENTS if "admission" in adverse else events.get("admission", NO_EVENTS)
    outside_stay = timeline.find_scans_outside_stays(cohort, admissions)
    stay_end = np.minimum(timings["discharge"].hours_until_event, timings["mortality"].hours_until_event)

    labels = {}
    observed_hours = {}
    is_censored = {}
    for name in (*adverse, "any", "oxygen"):
        timing = timings[name]
        source_names = adverse if name == "any" else [name]
        sources = [events[event] for event in source_names if event in events]
        blank = unordered[name] | timing.untimed | outside_stay | (not sources)
        for source in sources:  # even where another source has an event: else `any` would be known only where it is 1
            blank |= source.unknown
        has_no_windows = has_no_time | all(source.yes_no and np.isnan(source.times.ms).all() for source in sources)
        own_ends = [timings[f"{event} censored"] for event in source_names if f"{event} censored" in events]
        end = _combine_timings([timings["censored"], *own_ends])  # a survival table censors each event separately
        censoring = _compute_censoring_hours(cohort, timings, end, stay_end)
        after_own_end = np.any([timing.hours_until_event > own.hours_until_event for own in own_ends], 0)
        is_past_end = timing.after_censoring | after_own_end | np.isfinite(end.hours_since_event)
        is_unobserved = np.isfinite(censoring) & is_past_end
        if name != "any":
            _check_discarded_events(cohort, name, np.isfinite(timing.hours_until_event), is_unobserved)

        event_hours = np.where(is_unobserved, np.inf, timing.hours_until_event)
        has_unknown_time = timing.untimed_later | timing.unknown
        for window, hours in WINDOWS.items():
            positive = np.isfinite(event_hours) | timing.untimed_later if window == "ever" else event_hours <= hours
            label = np.select([positive, (censoring < hours) | has_unknown_time], [1, np.nan], 0).astype(np.float32)
            label[blank if window == "ever" else blank | has_no_windows] = np.nan
            labels[f"{name}_{window}"] = label
        is_censored[name] = np.isnan(labels[f"{name}_ever"]) & ~blank & ~timing.unknown
        end_hours = np.where(np.isfinite(event_hours), event_hours, np.minimum(stay_end, censoring))
        end_hours[blank | has_no_windows | has_unknown_time] = np.nan
        observed_hours[name + HOURS_SUFFIX] = np.maximum(end_hours, 0).round(7)  # finer than a millisecond

    lateral = is_lateral(cohort.columns.get("view", [""] * len(cohort.paths)))
    ed = np.ones(len(cohort.paths), bool) if cohort.ed is None else cohort.ed
    untimed = timings["any"].untimed
    ventilated = untimed & events.get("intubation", NO_EVENTS).may_precede
    no_task_rules = [lateral, outside_stay, np.isfinite(timings["mortality"].hours_since_event)]
    order_rules = [np.isfinite(timings["any"].hours_since_event), unordered["any"], untimed & ~ventilated]
    rules = [*no_task_rules, *order_rules, ~ed & ~untimed, ventilated]
    exclusion_reason = np.select(rules, [np.array(reason, object) for reason in EXCLUSION_REASONS], "")
    mip = ~np.any([*no_task_rules, *order_rules, ventilated], 0)
    oxygen = timings["oxygen"]
    oxygen_unordered = unordered["oxygen"] | oxygen.untimed
    orp = ed & ~np.any([*no_task_rules, oxygen_unordered], 0)
    columns = {"sip": mip & ed, "orp": orp, "mip": mip, **labels, "left_out": exclusion_reason}

    after_last_oxygen = np.isfinite(oxygen.hours_since_event) & np.isinf(oxygen.hours_until_event)
    loses_label = (orp & is_censored.pop("oxygen")) | (mip & np.any(list(is_censored.values()), 0))
    loses_any = mip & np.any([labels[f"{name}_ever"] == 1 for name in adverse], 0) & np.isnan(labels["any_ever"])
    rule_masks = {f"out of SIP: {reason}": exclusion_reason == reason for reason in EXCLUSION_REASONS} | {
        "out of ORP: an oxygen event is on the same day or has no time, so their order is unknown": oxygen_unordered,
        "after the patient's last oxygen event: they stay in ORP, as negatives": after_last_oxygen & orp,
        "censored or not yet discharged: they are in a task, and lose at least one label": loses_label,
        "have a known event, but `any` is blank since another is unknown: --adverse selects the events": loses_any,
        "on the day of an event: --same-day event-after orders the event last": unordered["any"] | unordered["oxygen"],
        "have no time, so they have no window labels and no history": has_no_time,
    }
    if has_no_time.any() or any(events[name].yes_no for name in (*adverse, "oxygen") if name in events):
        columns["order_unknown"] = timings["any"].assumed | oxygen.assumed
        rule_masks["may have been taken after their event: they are marked in order_unknown"] = columns["order_unknown"]
    for rule, mask in rule_masks.items():
        if mask.any():
            print(f"{mask.sum():>7,} scans {rule}")
    return columns, observed_hours


def _compute_censoring_hours(
    cohort: Cohort, timings: dict[str, EventTiming], end: EventTiming, stay_end: np.ndarray
) -> np.ndarray:
    """Return the hours to the `end` of follow-up, or inf if the stay ends first. A stay with no end is censored too."""
    discharge, death = timings["discharge"], timings["mortality"]
    has_untimed_end = discharge.untimed | discharge.untimed_later | death.untimed_later
    censoring = np.where(np.isinf(end.hours_since_event), end.hours_until_event, -end.hours_since_event)
    censoring[end.untimed | (end.untimed_later & ~has_untimed_end)] = 0
    is_open = np.isinf(stay_end) & np.isinf(censoring) & np.isinf(death.hours_since_event) & ~has_untimed_end
    if cohort.events.get("discharge", NO_EVENTS).exhaustive and is_open.any():
        censoring[is_open] = timeline.compute_hours_to_last_record(cohort)[is_open]
    return np.where(stay_end <= censoring, np.inf, censoring)


def _check_discarded_events(cohort: Cohort, name: str, has_event: np.ndarray, is_unobserved: np.ndarray) -> None:
    """Print the number of patients whose event follows their censoring. Reject the records if most events do."""
    event_count = len(set(compress(cohort.patients, has_event)))
    discarded_count = event_count - len(set(compress(cohort.patients, has_event & ~is_unobserved)))
    message = f"{discarded_count:,} of {event_count:,} patients with {name} have it after their censored time"
    if 2 * discarded_count > event_count:
        raise InputError(
            f"{message}, so most {name} events would be discarded. If censored is a date such as 'last known alive', "
            "blank it for the patients with an event; if follow-up did end then, remove the later events"
        )
    if discarded_count:
        print(f"{message}, so those events are discarded")


def _combine_timings(timings: Sequence[EventTiming]) -> EventTiming:
    """Return the timing of the nearest event of any of these types."""
    since, until, untimed, untimed_later, assumed, unknown, after_censoring = map(np.array, zip(*timings, strict=True))
    masks = [mask.any(0) for mask in (untimed, untimed_later, assumed, unknown)]
    return EventTiming._make([since.min(0), until.min(0), *masks, (after_censoring | np.isinf(until)).all(0)])


# The hours for which each label was observed. A censored label has a time; an unknown one has none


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
