import random
from datetime import datetime, timedelta

import pytest
from export_tables import EVENTS, SCANS, join_cells, run_prepare
from helpers import get_error_message

WINDOWS = {"24h": 24, "48h": 48, "72h": 72, "96h": 96, "ever": float("inf")}
ADVERSE = ["icu", "intubation", "mortality"]


def compute_gap(start, end):
    """Return the hours between two times, each a pair of hours and whether only its date is written."""
    return 24 * (end[0] // 24 - start[0] // 24) if start[1] or end[1] else end[0] - start[0]


def compute_expected_row(scan, ed, events, patient_events, by_stay, event_after):
    """Apply the label rules to one scan."""

    def is_unordered(t):
        return (scan[1] or t[1]) and compute_gap(scan, t) == 0

    discharges = [t for name, t in events if name == "discharge"]
    earlier, later = (
        [t for t in discharges if compute_gap(scan, t) < 0],
        [t for t in discharges if compute_gap(scan, t) >= 0],
    )

    def list_past_gaps(*names):
        times = [t for name, t in events if name in names and compute_gap(scan, t) <= 0 and not is_unordered(t)]
        return [compute_gap(scan, t) for t in times if by_stay or not any(compute_gap(t, d) > 0 for d in earlier)]

    def list_future_gaps(*names):
        nearby = [(name, t) for name, t in patient_events if name != "censored" and compute_gap(scan, t) <= 96]
        times = [t for name, t in events + nearby if name in names and (compute_gap(scan, t) > 0 or is_unordered(t))]
        return [
            compute_gap(scan, t)
            for t in times
            if by_stay or compute_gap(scan, t) <= 96 or not any(compute_gap(d, t) > 0 for d in later)
        ]

    def is_ambiguous(*names):
        return 0 in list_future_gaps(*names) and not event_after

    end = min(list_past_gaps("censored") + list_future_gaps("censored"), default=None)
    if end is not None and any(t <= end for t in list_future_gaps("mortality") + [compute_gap(scan, d) for d in later]):
        end = None
    censoring_times = [t for name, t in events if name == "censored" and compute_gap(scan, t) == end]

    def list_observed_gaps(*names):
        """Return the hours to the later events that do not follow the censoring."""
        if end is not None and list_past_gaps("censored"):
            return []
        first = min(censoring_times, default=None)
        observed = [t for name, t in patient_events if name in names and not (first and compute_gap(first, t) > 0)]
        return [gap for gap in list_future_gaps(*names) if gap in [compute_gap(scan, t) for t in observed]]

    row = {}
    for label, names in {**{name: [name] for name in [*ADVERSE, "oxygen"]}, "any": ADVERSE}.items():
        for window, hours in WINDOWS.items():
            hit = any(t <= hours for t in list_observed_gaps(*names))
            unobserved = end is not None and hours > end
            row[f"{label}_{window}"] = "" if is_ambiguous(*names) else "1" if hit else "" if unobserved else "0"
    deaths = [t for name, t in patient_events if name == "mortality"]
    alive = not any(compute_gap(scan, t) <= 0 and not is_unordered(t) for t in deaths)
    eligible = alive and not list_past_gaps(*ADVERSE) and not is_ambiguous(*ADVERSE)
    tasks = {"mip": eligible, "sip": eligible and ed, "orp": alive and ed and not is_ambiguous("oxygen")}
    return row | {task: str(int(member)) for task, member in tasks.items()}


@pytest.mark.parametrize("by_stay", [True, False])
@pytest.mark.parametrize("notation", ["hours", "times", "dates", "dates, event after", "dated deaths", "dated scans"])
def test_labels_match_brute_force_on_random_timelines(tmp_path, notation, by_stay):
    rng = random.Random(0)
    by_stay &= notation != "hours"  # these stays overlap, which numeric times may not

    def draw_time(kind):
        dated = notation.startswith("dates") or notation == {"mortality": "dated deaths", "scan": "dated scans"}.get(
            kind
        )
        return rng.randrange(12) * 24 + (0 if dated else rng.choice([1, 1, 2, 23])), dated

    def format_time(hours, dated):
        stamp = datetime(2020, 2, 25) + timedelta(hours=hours)
        return hours if notation == "hours" else stamp.date() if dated else stamp

    stays = [(f"p{i}", stay) for i in range(200) for stay in ("ab" if by_stay else "a")]
    scans = [(*stay, draw_time("scan"), rng.random() < 0.7) for stay in stays for _ in range(rng.randint(1, 3))]
    names = [*ADVERSE, "oxygen", "discharge", "discharge", "censored"]
    events = {stay: [(name, draw_time(name)) for name in rng.choices(names, k=rng.randint(0, 5))] for stay in stays}
    stay_id = "stay_id" if by_stay else "ward"
    scan_rows = [f"{i}.png,{p},{s},{format_time(*t)},{ed}" for i, (p, s, t, ed) in enumerate(scans)]
    event_rows = [
        f"{p},{s},{name},{format_time(*t)}" for (p, s), stay_events in events.items() for name, t in stay_events
    ]
    rows = run_prepare(
        tmp_path,
        "|".join([f"path,patient_id,{stay_id},time,ed", *scan_rows]),
        "|".join([f"patient_id,{stay_id},event,time", *event_rows]),
        *(["--same-day", "event-after"] if "after" in notation else []),
        *(["--time-format", "hours"] if notation == "hours" else []),
    )
    for row, (patient, stay, time, ed) in zip(rows, scans, strict=True):
        patient_events = [event for other in "ab" for event in events.get((patient, other), [])]
        expected = compute_expected_row(time, ed, events[patient, stay], patient_events, by_stay, "after" in notation)
        assert {name: row[name] for name in expected} == expected
        assert (row["left_out"] == "") == (row["sip"] == "1")
        assert float(row["hours"]) == time[0] - min(t[0] for p, _, t, _ in scans if p == patient)


def test_midnight_scan_on_the_event_date_has_unknown_order(tmp_path):
    rows = run_prepare(
        tmp_path, SCANS + "a,1,2020-03-13 00:00:00|b,1,2020-03-14 00:00:00", EVENTS + "1,icu,2020-03-14 09:00"
    )
    assert join_cells(rows, "sip", "icu_24h") == ["1 1", "0 ?"]
    assert "unknown order" in rows[1]["left_out"]


def test_midnights_are_detected_per_event_type(tmp_path, capsys):
    readings = "|".join(f"2,oxygen,2020-03-14 1{hour}:00" for hour in range(9))
    rows = run_prepare(tmp_path, SCANS + "a,1,2020-03-14 08:00", EVENTS + "1,death,2020-03-14 00:00:00|" + readings)
    assert "unknown order" in rows[0]["left_out"]
    assert "mortality: 1 of 1 times are at 00:00" in capsys.readouterr().out


@pytest.mark.parametrize("unit, per_day", [("seconds", 86400), ("minutes", 1440), ("hours", 24), ("days", 1)])
def test_numeric_times_need_a_declared_unit(tmp_path, unit, per_day):
    scans = f"patient_id,path,time|1,a,{0.25 * per_day}|2,b,{0.25 * per_day}"
    events = EVENTS + f"1,icu,{1.25 * per_day}|2,icu,{3.5 * per_day}"
    message = run_prepare(tmp_path, scans, events, runner=get_error_message)
    assert "line 2" in message and "--time-format seconds, minutes, hours, days" in message
    rows = run_prepare(tmp_path, scans, events, "--time-format", unit)
    assert join_cells(rows, "icu_24h", "icu_72h", "icu_96h") == ["1 1 1", "0 0 1"]


@pytest.mark.parametrize("day", ["9999-12-31", "1900-01-01", "1970-01-01", "2099-12-31", "1753-01-01"])
def test_placeholder_dates_are_rejected(tmp_path, day):
    message = run_prepare(
        tmp_path, SCANS + "a,1,2020-03-14", EVENTS + f"1,icu,2020-03-15|1,death,{day}", runner=get_error_message
    )
    assert "line 3" in message and "placeholder" in message
    assert "placeholder" in run_prepare(tmp_path, SCANS + f"a,1,2020-03-14|b,1,{day}", None, runner=get_error_message)


def test_a_discharge_ends_a_stay(tmp_path):
    scans = SCANS + "readmitted,1,2020-03-14 08:00|well,2,2015-01-01 08:00|back,3,2015-01-01 08:00"
    events = "1,icu,2015-01-02 10:00|1,discharge,2015-01-09 10:00|1,icu,2020-03-14 20:00"
    events += "|2,discharge,2015-01-02 10:00|2,icu,2018-01-02 10:00|3,discharge,2015-01-02 10:00|3,icu,2015-01-04 10:00"
    assert join_cells(run_prepare(tmp_path, scans, EVENTS + events), "sip", "any_24h", "any_ever") == [
        "1 1 1",
        "1 0 0",
        "1 0 1",
    ]


def test_an_event_on_the_date_of_discharge_is_in_that_stay(tmp_path):
    events = EVENTS + "1,discharge,2020-03-20|1,death,2020-03-20 23:00"
    assert join_cells(run_prepare(tmp_path, SCANS + "a,1,2020-03-14 01:00", events), "mortality_ever") == ["1"]


def test_events_with_no_time(tmp_path, capsys):
    events = EVENTS + "1,death,|2,icu,NA|3,icu,30|4,death,|4,discharge,200"
    rows = run_prepare(tmp_path, SCANS + "a,1,0|b,2,0|c,3,0|d,4,0", events)
    expected = ["1 ? 1 0", "0 ? ? ?", "1 1 1 1", "1 ? ? 0"]
    assert join_cells(rows, "sip", "any_96h", "any_ever", "icu_ever") == expected
    assert "3 events have no time" in capsys.readouterr().out


@pytest.mark.parametrize("event, label", [("discharge", "?"), ("icu", "0")])
def test_unlisted_patients_are_unknown_if_the_events_table_is_exhaustive(tmp_path, capsys, event, label):
    scans = SCANS + "|".join(f"{p}.png,{p},0" for p in range(20))
    events = EVENTS + "0,icu,30|1,death,50|2,discharge,50|" + "|".join(f"{p},{event},100" for p in range(3, 10))
    assert join_cells(run_prepare(tmp_path, scans, events), "any_ever")[10:] == [label] * 10
    assert "10 of 20 patients have no row" in capsys.readouterr().out


def test_excluded_scan_records_its_first_reason(tmp_path, capsys):
    scans = "path,patient_id,time,ed,ViewPosition|a,1,0,1,PA and lateral|b,1,0,0,LL|c,1,20,0,|d,1,40,1,AP|e,1,99,1,AP"
    rows = run_prepare(tmp_path, scans, EVENTS + "1,oxygen,10.5|1,icu,30|1,death,90")
    assert join_cells(rows, "sip", "orp", "mip", "left_out") == [
        "1 1 1 ?",
        "0 0 0 lateral view",
        "0 0 1 not from the emergency department",
        "0 1 0 at or after the first adverse event",
        "0 0 0 after death",
    ]
    printed = capsys.readouterr().out
    assert "1 scans out of SIP: after death" in printed and "1 scans after the patient's last oxygen" in printed


def test_one_patient_with_very_many_events(tmp_path):
    scans = SCANS + "|".join(f"{i}.png,1,{i * 50.5}" for i in range(2000))
    events = EVENTS + "|".join(f"1,oxygen,{hour}" for hour in range(100_000))
    rows = run_prepare(tmp_path, scans, events, "--time-format", "hours")
    assert [row["oxygen_24h"] == "1" for row in rows] == [i * 50.5 < 99_999 for i in range(2000)]


def test_a_date_stored_as_the_end_of_its_day(tmp_path):
    scans = SCANS + "|".join(f"{p}.png,{p},2020-03-14 08:00" for p in range(6))
    rows = run_prepare(tmp_path, scans, EVENTS + "|".join(f"{p},icu,2020-03-{14 + p} 23:59:59" for p in range(6)))
    assert join_cells(rows, "sip", "icu_24h")[:3] == ["0 ?", "1 1", "1 0"]


def test_offsets_that_restart_with_each_stay_are_rejected(tmp_path):
    scans, events = "path,patient_id,time,stay_id|a,1,2,x|b,1,50,x|c,1,{},y", "patient_id,stay_id,event,time"
    events += "|1,x,discharge,100|1,y,death,{}"
    assert "stays x and y overlap" in run_prepare(
        tmp_path, scans.format(5), events.format(20), runner=get_error_message
    )
    assert join_cells(run_prepare(tmp_path, scans.format(205), events.format(220)), "mortality_ever") == ["0", "0", "1"]


def test_an_event_after_readmission_counts_within_the_windows(tmp_path):
    events = "patient_id,stay_id,event,time|1,x,discharge,10|1,y,icu,36|1,y,death,60|2,x,discharge,10|2,y,icu,200"
    rows = run_prepare(tmp_path, "path,patient_id,time,stay_id|a,1,0,x|b,2,0,x", events)
    assert join_cells(rows, "icu_24h", "icu_48h", "mortality_72h", "any_ever") == ["0 1 1 1", "0 0 0 0"]


@pytest.mark.parametrize("wide", [True, False])
def test_scans_outside_the_stay_are_in_no_task(tmp_path, wide):
    times = ["2019-01-01 08:00", "2020-03-12 22:00", "2020-03-20 09:00", "2020-09-01 10:00"]
    scans = SCANS + "|".join(f"{i}.png,1,{time}" for i, time in enumerate(times))
    patients = "patient_id,admission,discharge,icu|1,2020-03-13,2020-03-20,no"
    events = EVENTS + "1,admission,2020-03-13|1,discharge,2020-03-20|2,icu,2020-03-14|2,death,2020-03-15"
    rows = run_prepare(tmp_path, scans, None if wide else events, patients=patients if wide else None)
    assert join_cells(rows, "sip", "orp", "mip", "icu_ever") == ["0 0 0 ?", "1 1 1 0", "1 1 1 0", "0 0 0 ?"]
    assert rows[0]["left_out"] == rows[3]["left_out"] == "outside any hospital stay"


def test_follow_up_of_a_patient_who_is_still_admitted_ends_at_the_last_record(tmp_path):
    scans = SCANS + "a,A,0|b,B,0|c,C,0|d,C,30|e,D,0"
    rows = run_prepare(tmp_path, scans, None, patients="patient_id,icu,discharge|A,,120|B,,|C,,|D,40,")
    assert join_cells(rows, "icu_24h", "icu_48h", "icu_ever") == ["0 0 0", "? ? ?", "0 ? ?", "? ? ?", "0 1 1"]


def test_a_scan_with_a_blank_time_keeps_its_ever_labels(tmp_path):
    rows = run_prepare(tmp_path, SCANS + "a,1,0|b,1,|c,2,NA", EVENTS + "1,icu,20")
    expected = ["0 1 1 1 0", "? 1 ? 1 1", "? 1 ? 0 0"]
    assert join_cells(rows, "hours", "sip", "icu_24h", "icu_ever", "order_unknown") == expected


@pytest.mark.parametrize(
    "view", ["LLAT", "RLAT", "SWIMMERS", "XTABLE", "cross-table", "LEFTLATERAL", "RightLat", "LATERALLEFT"]
)
def test_lateral_view_codes(tmp_path, view):
    rows = run_prepare(tmp_path, f"path,patient_id,time,view|a,1,0,{view}|b,1,0,AP Supine", EVENTS + "1,icu,20")
    assert join_cells(rows, "sip", "left_out") == ["0 lateral view", "1 ?"]
