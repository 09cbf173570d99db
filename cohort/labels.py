"""Apply the label rules, and assign scans to the SIP, ORP and MIP tasks (Section 2)."""

import re
from collections.abc import Sequence
from itertools import compress

import numpy as np

from cohort import timeline
from cohort.follow_up import HOURS_SUFFIX
from cohort.timeline import NO_EVENTS, Cohort, EventTiming
from utils.cli import InputError
from utils.tables import MISSING_TOKENS, to_snake_case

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
NIH_FINDINGS = (
    "atelectasis cardiomegaly effusion infiltration mass nodule pneumonia pneumothorax consolidation edema "
    "emphysema fibrosis pleural_thickening hernia"
).split()
CHEXPERT_FINDINGS = (
    "no_finding enlarged_cardiomediastinum cardiomegaly lung_opacity lung_lesion edema consolidation pneumonia "
    "atelectasis pneumothorax pleural_effusion pleural_other fracture support_devices"
).split()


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
