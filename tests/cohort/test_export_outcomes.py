import re

import pytest
from export_tables import EVENTS, SCANS, join_cells, run_prepare
from helpers import get_error_message

OFFSET_SCANS = SCANS + "a,A,0|b,B,0|c,C,0"
DATED_SCANS = SCANS + "|".join(f"{patient}.png,{patient},2020-03-14 08:00" for patient in "ABC")


@pytest.mark.parametrize(
    "cells, message",
    [
        ("1 2 NA", "may be a status code"),
        ("2 3 3", "may be a status code"),
        ("0 36 50", "may be a status code"),
        ("36 -1 50", "--na-values 'mortality=-1'"),
        ("36 999 50", "--na-values 'mortality=999'"),
    ],
)
def test_codes_are_not_read_as_times(tmp_path, cells, message):
    patients = "patient_id,mortality|A,{}|B,{}|C,{}".format(*cells.split())
    assert message in run_prepare(tmp_path, OFFSET_SCANS, None, patients=patients, runner=get_error_message)


@pytest.mark.parametrize(
    "cells, flags, expected",
    [
        ("1 2 NA", "--columns mortality=mortality:time", ["1 1", "1 1", "0 0"]),
        ("1 2 NA", "--columns mortality=mortality:2/1", ["? 0", "? 1", "? ?"]),
        ("36 -1 20", "--na-values -1", ["0 1", "? ?", "1 1"]),
        ("36 missing NA", "--na-values missing", ["0 1", "? ?", "0 0"]),
        ("36 -1.0 20", "--columns mortality=mortality:time/-1", ["0 1", "0 0", "1 1"]),
        ("Y missing NA", "--columns mortality=mortality:Y/ --na-values mortality=missing", ["? 1", "? ?", "? ?"]),
        ("5 UNK NA", "", ["1 1", "? ?", "0 0"]),
        ("yes no UNK", "", ["? 1", "? 0", "? ?"]),
    ],
)
def test_declared_codes_and_missing_data_codes(tmp_path, cells, flags, expected):
    patients = "patient_id,mortality|A,{}|B,{}|C,{}".format(*cells.split())
    rows = run_prepare(tmp_path, OFFSET_SCANS, None, *flags.split(), patients=patients)
    assert join_cells(rows, "mortality_24h", "mortality_ever") == expected


@pytest.mark.parametrize("event", ["mortality", "icu"])
def test_a_flag_combines_with_a_date(tmp_path, event):
    patients = "patient_id,flag,day|A,1,2020-03-15|B,1,|C,0,"
    rows = run_prepare(tmp_path, DATED_SCANS, None, "--columns", f"{event}=flag", f"{event}=day", patients=patients)
    assert join_cells(rows, "sip", f"{event}_24h", f"{event}_ever") == ["1 1 1", "1 ? 1", "1 0 0"]


def test_redcap_rows_are_merged_and_each_time_is_an_event(tmp_path):
    patients = "patient_id,redcap_event_name,age,icu|A,baseline,61,|A,day_1,,2020-03-14 20:00|B,baseline,48,"
    patients += "|C,day_1,,2020-03-13 10:00|C,day_3,70,2020-03-16 10:00"
    rows = run_prepare(tmp_path, DATED_SCANS, None, patients=patients)
    assert join_cells(rows, "age", "sip", "icu_24h", "icu_72h") == ["61 1 1 1", "48 1 0 0", "70 0 0 1"]


def test_any_is_blank_wherever_one_of_its_events_is_unrecorded(tmp_path):
    rows = run_prepare(tmp_path, DATED_SCANS, None, patients="patient_id,icu,death|A,,yes|B,,no|C,no,yes")
    assert join_cells(rows, "mortality_ever", "any_ever") == ["1 ?", "0 ?", "1 1"]


def test_outcome_times_in_the_scans_table_equal_those_in_a_patients_table(tmp_path):
    expected = run_prepare(tmp_path, SCANS + "a,A,0|b,A,30|c,B,0", None, patients="patient_id,icu|A,20|B,")
    scans = "path,patient_id,time,icu_at|a,A,0,20|b,A,30,|c,B,0,"
    assert run_prepare(tmp_path, scans, None, "--columns", "icu=icu_at") == expected


@pytest.mark.parametrize(
    "rows, message",
    [
        ("a,A,0,yes,|b,B,0,no,|c,A,5,no,", "line 4: icu 'no' contradicts line 2"),
        ("a,A,0,20,|b,A,5,30,", "line 3: icu '30' contradicts line 2"),
        ("a,A,0,yes,no|b,B,0,no,yes", "line 3: after_icu 'yes' contradicts"),
    ],
)
def test_contradictory_rows_of_one_patient_are_rejected(tmp_path, rows, message):
    assert message in run_prepare(
        tmp_path, f"path,patient_id,time,icu,after_icu|{rows}", None, runner=get_error_message
    )


def test_after_column_implies_the_event_and_orders_other_scans(tmp_path):
    scans = "path,patient_id,time,after_icu|a,A,0,|b,A,10,no|c,A,20,|d,A,30,yes|e,A,40,|f,B,0,no"
    rows = run_prepare(tmp_path, scans, None)
    expected = ["1 1 0", "1 1 0", "1 1 1", "0 ? 0", "0 ? 0", "1 ? 0"]
    assert join_cells(rows, "sip", "icu_ever", "order_unknown") == expected


def test_after_column_orders_a_scan_on_the_day_of_its_event(tmp_path):
    scans = "path,patient_id,time,after_icu|a,A,2020-03-14,no|b,A,2020-03-14,yes|c,A,2020-03-14,"
    rows = run_prepare(tmp_path, scans, EVENTS + "A,icu,2020-03-14")
    assert join_cells(rows, "sip") == ["1", "0", "0"] and rows[0]["icu_24h"] == "1"
    assert "at or after" in rows[1]["left_out"] and "unknown order" in rows[2]["left_out"]


@pytest.mark.parametrize("modality, flags", [("CT", []), ("DX", ["--where", "view=PA"])])
@pytest.mark.parametrize("has_outcome_column", [True, False])
def test_an_excluded_row_still_orders_the_other_scans(tmp_path, modality, flags, has_outcome_column):
    scans = f"path,patient_id,time,view,modality,in_icu,{'icu' if has_outcome_column else 'note'}"
    scans += f"|a,A,0,PA,DX,,Y|b,A,24,AP,{modality},Y,Y|c,A,200,PA,DX,N,Y|d,B,0,PA,DX,N,N|e,C,never,AP,{modality},?,N"
    rows = run_prepare(tmp_path, scans, None, "--columns", "after_icu=in_icu", *flags)
    assert join_cells(rows, "path", "sip", "icu_ever")[:2] == ["a 1 1", "c 0 ?"]


def test_a_death_at_discharge_has_the_time_of_discharge(tmp_path):
    patients = "patient_id,end_time,disposition|A,,expired|A,2020-03-15 20:00,|B,2020-03-15 10:00,home|C,,expired"
    columns = ["--columns", "discharge=end_time", "mortality=disposition:expired/home"]
    rows = run_prepare(tmp_path, DATED_SCANS, None, *columns, patients=patients)
    names = ["mortality_24h", "mortality_48h", "mortality_ever", "any_96h", "mortality_observed_hours"]
    assert join_cells(rows, *names) == ["0 1 1 1 36", "0 0 0 0 26", "? ? 1 ? ?"]


@pytest.mark.parametrize(
    "columns, expected",
    [
        ("mortality=died_30d discharge=left_at", ["2 deaths"]),
        ("mortality=died_30d", []),
        ("mortality=died_30d mortality=left_at", []),
    ],
)
def test_deaths_that_take_the_time_of_discharge_are_counted(tmp_path, capsys, columns, expected):
    patients = "patient_id,died_30d,left_at|A,1,2020-03-16|A,1,2020-03-16|B,1,2020-03-17|C,0,2020-03-18|D,1,"
    run_prepare(tmp_path, DATED_SCANS, None, "--columns", *columns.split(), patients=patients)
    assert re.findall(r"(\d+ deaths).*assumed to be at discharge", capsys.readouterr().out) == expected


@pytest.mark.parametrize(
    "columns, statuses",
    [
        ("icu=duration icu=status", "1,0,0"),
        ("icu=status icu=duration", "yes,no,no"),
        ("icu=duration icu=status:2/1", "2,1,1"),
        ("icu=duration icu=status:x/", "x,,"),
    ],
)
def test_a_survival_table_equals_an_events_table(tmp_path, capsys, columns, statuses):
    scans = OFFSET_SCANS + "|d,B,20|e,B,60"
    expected = run_prepare(tmp_path, scans, EVENTS + "A,icu,36|B,censored,50|C,censored,200")
    patients = "patient_id,duration,status|A,36,{}|B,50,{}|C,200,{}".format(*statuses.split(","))
    rows = run_prepare(tmp_path, scans, None, "--columns", *columns.split(), patients=patients)
    assert join_cells(rows, *expected[0]) == join_cells(expected, *expected[0])
    assert join_cells(rows, "icu_48h", "icu_72h", "icu_observed_hours")[:3] == ["1 1 36", "0 ? 50", "0 0 200"]
    assert "2 patients or stays have no icu, and are censored" in capsys.readouterr().out


def test_a_survival_table_censors_each_event_at_its_own_time(tmp_path):
    patients = "patient_id,icu_time,icu_status,os_time,os_status|A,30,1,80,0|B,30,0,30,1|C,30,0,80,1"
    columns = "icu=icu_time icu=icu_status mortality=os_time mortality=os_status".split()
    rows = run_prepare(tmp_path, OFFSET_SCANS, None, "--columns", *columns, patients=patients)
    names = ["icu_48h", "mortality_72h", "mortality_96h", "any_96h", "any_observed_hours"]
    assert join_cells(rows, *names) == ["1 0 ? 1 30", "0 1 1 1 30", "? 0 1 ? 30"]


@pytest.mark.parametrize(
    "rows, expected",
    [
        ("A,36,|B,,0|C,50,0|D,70,0", ["? ?", "? ?", "0 ?"]),  # durations: A has no status, and B no follow-up
        ("A,36,|B,,0|C,50,0|D,,0", ["1 1", "0 0", "0 ?"]),  # event times: A's implies the event
    ],
)
def test_a_blank_beside_a_time_or_a_no_depends_on_the_kind_of_table(tmp_path, rows, expected):
    flags = ["--columns", "icu=hours_to", "icu=status"]
    rows = run_prepare(tmp_path, OFFSET_SCANS, None, *flags, patients=f"patient_id,hours_to,status|{rows}")
    assert join_cells(rows, "icu_48h", "icu_ever") == expected


def test_durations_beside_an_empty_status_column_are_rejected(tmp_path):
    patients = "patient_id,duration,status|A,36,|B,50,|C,200,"
    flags = ["--columns", "icu=duration", "icu=status"]
    message = run_prepare(tmp_path, OFFSET_SCANS, None, *flags, patients=patients, runner=get_error_message)
    assert "icu=status has no values" in message


def test_a_row_of_totals_in_a_survival_table_is_named_in_the_error(tmp_path):
    patients = "patient_id,duration,status|A,36,1|B,50,1|C,200,0|Total,286,2"
    flags = ["--columns", "icu=duration", "icu=status"]
    message = run_prepare(tmp_path, OFFSET_SCANS, None, *flags, patients=patients, runner=get_error_message)
    assert "line 5: patient_id 'Total' marks a row of totals" in message
