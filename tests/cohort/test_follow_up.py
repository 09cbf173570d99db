import numpy as np
import pytest
from export_tables import EVENTS, SCANS, join_cells, run_prepare
from helpers import get_error_message
from numpy import inf, nan
from numpy.testing import assert_array_equal

from cohort import manifest
from cohort.labels import infer_observed_hours, parse_label, read_observed_hours
from utils.cli import InputError
from utils.tables import read_table

LABELS = ["icu_24h", "icu_48h", "icu_ever"]
# In order: an event, censoring, a discharge, a death, no recorded end, an unknown outcome, an event without a time.
PATIENTS = (
    "patient_id,icu,censored,discharge,death|A,30,,90,|B,,40.5,,|C,,,10,|D,,,,60|E,,,yes,|F,unknown,5,,|G,yes,,70,"
)
PATIENT_SCANS = SCANS + "|".join(f"{patient}.png,{patient},0" for patient in "ABCDEFG")


@pytest.fixture
def manifest_path(tmp_path):
    run_prepare(tmp_path, PATIENT_SCANS, None, patients=PATIENTS)
    return tmp_path / "m.csv"


def parse_labels(*rows):
    """Return the labels of rows such as '01?', where ? is blank."""
    y = np.array([[nan if cell == "?" else int(cell) for cell in row] for row in rows])
    return dict(zip(LABELS, y.T, strict=True))


@pytest.mark.parametrize(
    "label, expected",
    [
        ("icu_24h", ("icu", 24)),
        ("Any Ever", ("any", inf)),
        ("new_effusion_168h", ("new_effusion", 168)),
        ("mass", None),
    ],
)
def test_parse_label(label, expected):
    assert parse_label(label) == expected


@pytest.mark.parametrize(
    "label, expected",
    [
        ("icu_24h", [24, 24, 10, 24, 24, nan, nan]),
        ("icu_96h", [30, 40.5, 10, 60, 96, nan, nan]),
        ("icu_ever", [30, 40.5, 10, 60, inf, nan, nan]),
        ("mortality_72h", [72, 40.5, 10, 60, 72, 5, 70]),
        ("oxygen_24h", [nan] * 7),
        ("sip", [nan] * 7),
    ],
)
def test_observed_hours_separate_censored_known_and_unknown_outcomes(manifest_path, label, expected):
    assert_array_equal(read_observed_hours(read_table(manifest_path, ["path"]), label), expected)


def test_a_yes_no_outcome_has_no_time_with_or_without_time_columns(tmp_path):
    rows = run_prepare(tmp_path, SCANS + "a,A,0|b,B,0|c,C,0", None, patients="patient_id,icu|A,yes|B,no|C,")
    assert join_cells(rows, "icu_ever", "icu_observed_hours") == ["1 ?", "0 ?", "? ?"]
    table = read_table(tmp_path / "m.csv", ["path"])
    older_table = table.replace_columns(table.drop_columns("icu_observed_hours"))
    assert_array_equal(read_observed_hours(older_table, "icu_ever"), [nan] * 3)


def test_a_table_without_time_columns_uses_its_windows(manifest_path):
    table = read_table(manifest_path, ["path"])
    older_table = table.replace_columns(table.drop_columns("icu_observed_hours"))
    assert_array_equal(read_observed_hours(older_table, "icu_96h"), [36, 36, 96, 96, 96, 12, 12])


@pytest.mark.parametrize(
    "label, expected",
    [
        ("icu_24h", [12, 24, 24, 24, 12, 24, 24, nan, nan]),
        ("icu_48h", [12, 36, 48, 48, 12, 36, 48, nan, nan]),
        ("icu_ever", [12, 36, 60, inf, 12, 36, 48, nan, nan]),
    ],
)
def test_inferred_hours_are_in_the_middle_of_the_window(label, expected):
    y_by_label = parse_labels("111", "011", "001", "000", "???", "0??", "00?", "??1", "??0")
    assert_array_equal(infer_observed_hours(y_by_label | {"any_12h": np.zeros(9)}, label), expected)


@pytest.mark.parametrize("label", ["icu_ever", "died"])
def test_a_label_without_a_timed_window_is_unknown(label):
    assert np.isnan(infer_observed_hours({label: np.array([1, 0, nan])}, label)).all()


def test_read_task_has_hours_for_each_label_and_allows_a_missing_one(manifest_path):
    arguments = manifest_path, "sip", ["icu_96h", "icu_12h"], [], manifest.SplitOptions()
    with pytest.raises(InputError, match="no column 'icu_12h'"):
        manifest.read_task(*arguments)
    scans = manifest.read_task(*arguments, allow_missing_labels=True)
    assert scans.observed_hours.dtype == np.float32
    assert_array_equal(scans.select_rows(np.arange(3)).observed_hours, [[30, nan], [40.5, nan], [10, nan]])
    assert np.isnan(scans.y[:, 1]).all()


@pytest.mark.parametrize("name", ["any_observed_hours", "OxygenObservedHours", "stroke_observed_hours", "any96h"])
def test_a_time_column_is_not_an_input(manifest_path, name):
    with pytest.raises(InputError, match="cannot be an input"):
        manifest.check_clinical_names(read_table(manifest_path, ["path"]), [name], [])


def test_a_renamed_column_cannot_replace_a_time_column(tmp_path):
    flags = ["--columns", "any_observed_hours=stay"]
    scans = "path,patient_id,time,stay|a,1,0,5"
    message = run_prepare(tmp_path, scans, EVENTS + "1,icu,5", *flags, runner=get_error_message)
    assert "generates the column 'any_observed_hours'" in message


def test_an_event_after_censoring_is_not_observed(tmp_path):
    events = EVENTS + "1,censored,10|1,death,60|2,censored,10|3,censored,60|3,death,60"
    rows = run_prepare(tmp_path, SCANS + "a,1,0|b,1,20|c,2,0|d,3,0", events)
    assert join_cells(rows, "mortality_24h", "mortality_72h", "any_ever") == ["? ? ?"] * 3 + ["0 1 1"]
    assert join_cells(rows, "any_observed_hours") == ["10", "0", "10", "60"]


def prepare_last_known_alive(directory, early_count, **options):
    """Prepare 30 deaths, of which the first `early_count` come a day after the date that is given as `censored`."""
    scans = SCANS + "|".join(f"{p}-{day}.png,{p},2020-03-0{day}" for p in range(30) for day in (1, 2))
    rows = [f"{p},2020-03-05,2020-03-0{4 if p < early_count else 5}" for p in range(30)]
    patients = "|".join(["patient_id,death,Date last known alive", *rows])
    flags = ["--columns", "censored=Date last known alive"]
    return run_prepare(directory, scans, None, *flags, patients=patients, **options)


def test_events_after_censoring_are_counted(tmp_path, capsys):
    assert join_cells(prepare_last_known_alive(tmp_path, 15), "mortality_ever") == ["?"] * 30 + ["1"] * 30
    assert "15 of 30 patients with mortality have it after their censored time" in capsys.readouterr().out


def test_censoring_that_discards_most_events_is_rejected(tmp_path):
    message = prepare_last_known_alive(tmp_path, 24, runner=get_error_message)
    assert "24 of 30 patients with mortality" in message and "last known alive" in message
    events = EVENTS + "1,censored,10|1,icu,30|2,censored,10|2,icu,30|3,icu,30|3,death,50"
    message = run_prepare(tmp_path, SCANS + "a,1,0|b,2,0|c,3,0", events, runner=get_error_message)
    assert "2 of 3 patients with icu" in message


def test_an_event_on_the_date_of_censoring_is_observed(tmp_path):
    events = EVENTS + "1,censored,2020-03-16|1,icu,2020-03-16 20:00|2,censored,2020-03-16|2,icu,2020-03-17 01:00"
    rows = run_prepare(tmp_path, SCANS + "a,1,2020-03-14 08:00|b,2,2020-03-14 08:00", events)
    assert join_cells(rows, "icu_48h", "icu_72h", "icu_observed_hours") == ["0 1 60", "0 ? 48"]


def test_only_scans_that_lose_a_label_are_counted_as_censored(tmp_path, capsys):
    run_prepare(tmp_path, SCANS + "a,1,0|b,1,40|c,2,0", EVENTS + "1,icu,30|1,censored,40|2,censored,50")
    assert " 1 scans censored" in capsys.readouterr().out


def test_known_events_with_a_blank_any_label_are_counted(tmp_path, capsys):
    patients = "patient_id,icu,death|A,yes,|B,yes,no|C,no,|D,no,yes"
    run_prepare(tmp_path, SCANS + "a,A,0|b,B,0|c,C,0|d,D,0", None, patients=patients)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "--adverse" in line]
    assert line.split()[0] == "1"
