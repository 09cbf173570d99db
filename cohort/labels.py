"""Apply the label rules, and assign scans to the SIP, ORP and MIP tasks (Section 2)."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from cohort import timeline
from cohort.follow_up import HOURS_SUFFIX
from cohort.timeline import EventRecords, EventTiming, ScanRecords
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
    scans: ScanRecords, events: Mapping[str, EventRecords], adverse: Sequence[str], event_after: bool
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], dict[str, int]]:
    """Apply the rules of docs/formats.md. Return the task and label columns, the time columns, and each rule's count.

    A label is 1, 0, or NaN if it is censored or unknown. `event_after` orders an event on the scan's date after it.
    """
    names = list(dict.fromkeys([*adverse, "mortality", *OTHER_EVENTS]))
    timings = timeline.compute_event_timings(scans, events, names)
    timings["any"] = _combine_timings([timings[name] for name in adverse])
    unordered = {name: (timing.hours_until_event == 0) & (not event_after) for name, timing in timings.items()}
    stay_end, common_censoring = _compute_follow_up_hours(scans, events, timings)
    scan_follows_censoring = np.isfinite(timings["censored"].hours_since_event)
    has_no_time = np.isnan(timeline.get_scan_times(scans).ms)
    admissions = None if "admission" in adverse else events.get("admission")
    outside_stay = timeline.find_scans_outside_stays(scans, admissions, events.get("discharge"))

    labels, observed_hours, is_censored = {}, {}, {}
    for name in (*adverse, "any", "oxygen"):
        timing = timings[name]
        source_names = adverse if name == "any" else [name]
        sources = [events[event] for event in source_names if event in events]
        blank = unordered[name] | timing.untimed | outside_stay | (not sources)
        for source in sources:  # even where another source has an event: else `any` would be known only where it is 1
            blank |= source.unknown
        has_no_windows = has_no_time | all(source.yes_no and np.isnan(source.times.ms).all() for source in sources)
        is_unobserved = np.isfinite(common_censoring) & (timing.after_censoring | scan_follows_censoring)
        if name != "any":
            _check_discarded_events(scans, name, np.isfinite(timing.hours_until_event), is_unobserved)

        # A survival table censors each event at a time of its own.
        ends = [timeline.compute_hours_to_censoring(scans, events.get(f"{event} censored")) for event in source_names]
        own_censoring = np.where(stay_end <= np.min(ends, 0), np.inf, np.min(ends, 0))
        is_unobserved |= timing.hours_until_event > own_censoring
        censoring = np.minimum(common_censoring, own_censoring)
        event_hours = np.where(is_unobserved, np.inf, timing.hours_until_event)
        for window, hours in WINDOWS.items():
            label = _compute_label(timing, event_hours, hours, censoring)
            label[blank if window == "ever" else blank | has_no_windows] = np.nan
            labels[f"{name}_{window}"] = label
        is_censored[name] = np.isnan(labels[f"{name}_ever"]) & ~blank & ~timing.unknown
        end_hours = np.where(np.isfinite(event_hours), event_hours, np.minimum(stay_end, censoring))
        end_hours[blank | has_no_windows | timing.untimed_later | timing.unknown] = np.nan
        observed_hours[name + HOURS_SUFFIX] = np.maximum(end_hours, 0).round(7)  # finer than a millisecond

    lateral = is_lateral(scans.columns.get("view", [""] * len(scans.ids)))
    after_death = np.isfinite(timings["mortality"].hours_since_event)
    after_adverse_event = np.isfinite(timings["any"].hours_since_event)
    ed = np.ones(len(scans.ids), bool) if scans.ed is None else scans.ed
    untimed = timings["any"].untimed
    ventilated = untimed & events.get("intubation", timeline.make_empty_events()).may_precede
    rules = [
        lateral,
        outside_stay,
        after_death,
        after_adverse_event,
        unordered["any"],
        untimed & ~ventilated,
        ~ed & ~untimed,
        ventilated,
    ]
    exclusion_reason = np.select(rules, [np.array(reason, object) for reason in EXCLUSION_REASONS], "")
    eligible = ~lateral & ~outside_stay & ~after_death
    mip = eligible & ~after_adverse_event & ~unordered["any"] & ~untimed
    oxygen = timings["oxygen"]
    oxygen_unordered = unordered["oxygen"] | oxygen.untimed
    orp = eligible & ed & ~oxygen_unordered
    columns = {"sip": mip & ed, "orp": orp, "mip": mip, **labels, "left_out": exclusion_reason}

    after_last_oxygen = np.isfinite(oxygen.hours_since_event) & np.isinf(oxygen.hours_until_event)
    loses_label = (orp & is_censored.pop("oxygen")) | (mip & np.any(list(is_censored.values()), 0))
    has_event = np.any([labels[f"{name}_ever"] == 1 for name in adverse], 0)
    rule_masks = {f"out of SIP: {reason}": exclusion_reason == reason for reason in EXCLUSION_REASONS} | {
        "out of ORP: an oxygen event is on the same day or has no time, so their order is unknown": oxygen_unordered,
        "after the patient's last oxygen event: they stay in ORP, as negatives": after_last_oxygen & orp,
        "censored or not yet discharged: they are in a task, and lose at least one label": loses_label,
        "have a known event, but `any` is blank since another event is unknown: --adverse selects the events": (
            mip & has_event & np.isnan(labels["any_ever"])
        ),
        "on the day of an event: --same-day event-after orders the event last": unordered["any"] | unordered["oxygen"],
        "have no time, so they have no window labels and no history": has_no_time,
    }
    if has_no_time.any() or any(events[name].yes_no for name in (*adverse, "oxygen") if name in events):
        columns["order_unknown"] = timings["any"].assumed | oxygen.assumed
        rule_masks["may have been taken after their event: they are marked in order_unknown"] = columns["order_unknown"]
    return columns, observed_hours, {rule: int(mask.sum()) for rule, mask in rule_masks.items() if mask.any()}


def _check_discarded_events(scans: ScanRecords, name: str, has_event: np.ndarray, is_unobserved: np.ndarray) -> None:
    """Print the number of patients whose event follows their censoring. Reject the records if most events do."""
    patients = np.array(scans.patients, object)
    event_count = len(set(patients[has_event]))
    discarded_count = event_count - len(set(patients[has_event & ~is_unobserved]))
    message = f"{discarded_count:,} of {event_count:,} patients with {name} have it after their censored time"
    if 2 * discarded_count > event_count:
        raise InputError(
            f"{message}, so most {name} events would be discarded. If censored is a date such as 'last known alive', "
            "blank it for the patients with an event; if follow-up did end then, remove the later events"
        )
    if discarded_count:
        print(f"{message}, so those events are discarded")


def _combine_timings(timings: Sequence[EventTiming]) -> EventTiming:
    return EventTiming(
        hours_since_event=np.min([timing.hours_since_event for timing in timings], 0),
        hours_until_event=np.min([timing.hours_until_event for timing in timings], 0),
        untimed=np.any([timing.untimed for timing in timings], 0),
        untimed_later=np.any([timing.untimed_later for timing in timings], 0),
        assumed=np.any([timing.assumed for timing in timings], 0),
        unknown=np.any([timing.unknown for timing in timings], 0),
        after_censoring=np.all([timing.after_censoring | np.isinf(timing.hours_until_event) for timing in timings], 0),
    )


def _compute_follow_up_hours(
    scans: ScanRecords, events: Mapping[str, EventRecords], timings: Mapping[str, EventTiming]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hours to the discharge or death, and to any earlier censoring. A stay with no end is censored too."""
    censored, discharge, death = timings["censored"], timings["discharge"], timings["mortality"]
    stay_end = np.minimum(discharge.hours_until_event, death.hours_until_event)
    has_untimed_end = discharge.untimed | discharge.untimed_later | death.untimed_later
    censoring = np.where(np.isinf(censored.hours_since_event), censored.hours_until_event, -censored.hours_since_event)
    censoring[censored.untimed | (censored.untimed_later & ~has_untimed_end)] = 0
    is_open = np.isinf(stay_end) & np.isinf(censoring) & np.isinf(death.hours_since_event) & ~has_untimed_end
    if "discharge" in events and events["discharge"].exhaustive and is_open.any():
        censoring[is_open] = timeline.compute_hours_to_last_record(scans, events)[is_open]
    return stay_end, np.where(stay_end <= censoring, np.inf, censoring)


def _compute_label(timing: EventTiming, event_hours: np.ndarray, window: float, censoring: np.ndarray) -> np.ndarray:
    """Return 1 where the event falls within `window` hours after the scan, 0 where it is known not to, else NaN."""
    positive = np.isfinite(event_hours) & (event_hours <= window)
    if window == np.inf:
        positive |= timing.untimed_later
    unobserved = (censoring < window) | timing.untimed_later | timing.unknown
    return np.where(positive, 1, np.where(unobserved, np.nan, 0)).astype(np.float32)
