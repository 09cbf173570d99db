import re

import pytest
from export_tables import EVENTS, SCANS, join_cells, run_prepare
from helpers import get_error_message, read_rows, run_script, write_rows

from cohort import manifest
from utils.tables import read_table

UNTIMED_SCANS = "path,patient_id|a,1|b,2|c,3|d,4"
TIMED_SCANS = SCANS + "a,1,2020-03-14 08:00|b,1,2020-03-16 08:00|c,2,2020-03-14 08:00|d,3,2020-03-14 08:00"


def test_columns_are_renamed_in_every_table(tmp_path):
    rows = run_prepare(
        tmp_path,
        "File,MRN,Study DT|a.png,007,2020-03-14 08:00",
        "mrn,kind,event_dt|007,icu,2020-03-15 20:00",
        *"--columns path=file patient_id=mrn patient_id=id time=study_dt time=event_dt event=kind age=years".split(),
        patients="id,years|007,61",
    )
    assert join_cells(rows, "path", "patient_id", "icu_24h", "icu_48h", "age") == ["a.png 007 0 1 61"]


def test_yes_and_no_give_only_ever_labels(tmp_path):
    patients = "patient_id,to_icu,status,age|1,Yes,home,50|2,No,Deceased,60|3,NA,rehab,70"
    columns = ["--columns", "icu=to_icu", "death=status:deceased/home,rehab"]
    rows = run_prepare(tmp_path, UNTIMED_SCANS, None, *columns, patients=patients)
    expected = ["1 0 1 1 1 50", "0 1 1 0 1 60", "? 0 ? 0 1 70", "? ? ? 0 1 ?"]
    assert join_cells(rows, "icu_ever", "mortality_ever", "any_ever", "order_unknown", "sip", "age") == expected
    assert set(join_cells(rows, "icu_96h", "mortality_24h", "any_96h")) == {"? ? ?"}
    assert not {"hours", "icu", "to_icu", "status", "death"} & set(rows[0])


def test_outcome_time_column_equals_events_table(tmp_path):
    from_events = run_prepare(tmp_path, TIMED_SCANS, EVENTS + "1,icu,2020-03-15 20:00|2,death,2020-03-20|3,icu,")
    patients = "patient_id,icu,death|1,2020-03-15 20:00,|2,no,2020-03-20|3,yes,"
    assert run_prepare(tmp_path, TIMED_SCANS, None, patients=patients) == from_events
    assert join_cells(from_events, "sip", "any_48h", "any_ever") == ["1 1 1", "0 0 0", "1 0 1", "0 ? ?"]


def test_yes_no_outcome_combines_with_timed_events(tmp_path):
    patients = "patient_id,died|1,Y|2,Y|3,"
    events = EVENTS + "1,icu,2020-03-15 20:00"
    rows = run_prepare(tmp_path, TIMED_SCANS, events, "--columns", "mortality=died:Y/", patients=patients)
    assert join_cells(rows, "any_48h", "any_ever", "mortality_48h") == ["1 1 ?", "? 1 ?", "? 1 ?", "0 0 ?"]


def test_outcome_times_become_flags_without_scan_times(tmp_path):
    rows = run_prepare(tmp_path, UNTIMED_SCANS, None, patients="patient_id,icu|1,2020-03-15|2,|3,|4,")
    assert join_cells(rows, "icu_96h", "icu_ever", "order_unknown")[:2] == ["? 1 1", "? 0 0"]


def test_one_row_for_each_stay(tmp_path):
    scans = "path,patient_id,stay_id|a,1,x|b,1,y"
    rows = run_prepare(tmp_path, scans, None, patients="patient_id,stay_id,icu,age|1,y,1,61|1,y,,|1,x,0,60")
    assert join_cells(rows, "icu_ever", "age") == ["0 60", "1 61"]


def test_conflicting_patient_columns_get_a_prefix(tmp_path):
    scans = "path,patient_id,age,sex|a,1,50,F"
    (row,) = run_prepare(tmp_path, scans, None, patients="patient_id,age,sex,time,split|1,49,F,2020-03-14,test")
    assert join_cells([row], "age", "patient_age", "patient_time", "split") == ["50 49 2020-03-14 test"]
    assert not {"time", "patient_sex"} & set(row)


@pytest.mark.parametrize(
    "patients, columns, message",
    [
        ("patient_id,status|1,deceased", ["death=status"], "line 2: death 'deceased' is not a time, a yes or a no"),
        ("patient_id,status|1,dead|2,moved", ["death=status:dead/alive"], "line 3: death 'moved'"),
        ("patient_id,icu|1,Y|2,", [], "may mean no or unknown"),
        ("patient_id,icu|1,0|2,5", [], "line 3: icu '5' is not yes or no"),
        ("patient_id,icu|1,Y|1,N", [], "line 3: icu 'N' contradicts line 2"),
        ("patient_id,age|1,61|2,50|1,62", [], "line 4: age '62' contradicts line 2"),
        ("patient_id,icu|1,Y|2,N|3,F", [], "line 4: icu 'F' is not a time, a yes or a no"),
        ("patient_id,icu|1,Y|NULL,N", [], "line 3: patient_id 'NULL' marks a missing value"),
        ("patient_id,icu|01,Y|2,N", [], "is written '1'"),
        ("patient_id,icu,any_ever|1,Y,1|2,N,0", [], "generates the column 'any_ever'"),
        ("patient_id,death,mortality|1,Y,Y|2,N,Y", [], "line 3: death 'N' contradicts"),
        ("patient_id,age|1,50", ["icu=to_icu"], "no table that can hold icu has a column 'to_icu'"),
        ("patient_id,age|1,50", ["time=when"], "has a column 'when'"),
        ("patient_id,bad|1,Y", ["icu=bad", "death=bad"], "can have only one"),
        ("patient_id,icu,ICU|1,Y,N|2,N,N", [], "two columns are named 'icu' and 'ICU'"),
        ("patient_id,age|1,50", ["age"], "expected NAME=COLUMN"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, patients, columns, message):
    flags = ["--columns", *columns] if columns else []
    assert message in run_prepare(tmp_path, UNTIMED_SCANS, None, *flags, patients=patients, runner=get_error_message)


def test_one_outcome_in_two_tables_is_rejected(tmp_path):
    events, patients = EVENTS + "1,icu,2020-03-15 20:00", "patient_id,icu|1,Y|2,N"
    assert "give icu" in run_prepare(tmp_path, TIMED_SCANS, events, patients=patients, runner=get_error_message)


def test_stony_brook_labels_match_the_export(real_data, tmp_path):
    export = real_data / "stony_brook/clinical.csv"
    source_rows = read_rows(export)
    scans = write_rows(
        tmp_path / "s.csv", [dict(path=i, patient_id=row["to_patient_id"]) for i, row in enumerate(source_rows)]
    )
    columns = "patient_id=to_patient_id icu=is_icu intubation=was_ventilated mortality=last.status:deceased/discharged"
    run_script(
        "prepare", "--scans", scans, "--patients", export, "--columns", *columns.split(), "--out", tmp_path / "m.csv"
    )
    for actual, row in zip(read_rows(tmp_path / "m.csv"), source_rows, strict=True):
        expected = [row["is_icu"] == "TRUE", row["was_ventilated"] == "Yes", row["last.status"] == "deceased"]
        labels = [actual[f"{event}_ever"] for event in ("icu", "intubation", "mortality", "any")]
        assert labels == [str(int(happened)) for happened in [*expected, any(expected)]]
        assert actual["age.splits"] == row["age.splits"]


ONE_TABLE = """patientid,offset,finding,survival,went_icu,in_icu,view,modality,date,filename,
2,0,Pneumonia/Viral/COVID-19,Y,N,N,PA,X-ray,"January 22, 2020",a.jpg,
3,4,Pneumonia/Viral/SARS,N,?,,AP,X-ray,2004,b.jpg,
5,1,Pneumonia/Viral/COVID-19,Y,Y,N,AP,X-ray,,c.jpg,
5,11,Pneumonia/Viral/COVID-19,,Y,Y,AP Supine,X-ray,,d.jpg,
5,28,Pneumonia/Viral/COVID-19,Y,Y,N,AP,X-ray,,e.jpg,
6,,Pneumonia/Viral/COVID-19,,Y,,PA,X-ray,2020,f.jpg,
6,,Pneumonia/Viral/COVID-19,N,,,Axial,CT,2020,g.jpg,
7,2,Pneumonia/Viral/COVID-19,,,,L,X-ray,2020,h.jpg,"""


def test_one_table_with_outcomes_filters_and_an_image_root(tmp_path):
    (tmp_path / "images").mkdir()
    flags = "--where finding=Pneumonia/Viral/COVID-19 --time-format days --columns path=filename patient_id=patientid"
    flags += " time=offset icu=went_icu after_icu=in_icu mortality=survival:N/Y"
    rows = run_prepare(tmp_path, ONE_TABLE, None, "--image-root", tmp_path / "images", *flags.split())
    assert join_cells(rows, "path", "hours", "sip", "icu_ever", "mortality_ever", "order_unknown") == [
        "images/a.jpg 0 1 0 0 0",
        "images/c.jpg 0 1 1 0 0",
        "images/d.jpg 240 0 ? 0 0",
        "images/e.jpg 648 0 ? 0 0",  # after leaving intensive care
        "images/f.jpg ? 1 1 1 1",  # the death is recorded only in the CT's row
        "images/h.jpg 0 0 ? ? 0",
    ]
    assert not {"icu", "after_icu", "mortality"} & set(rows[0])
    counts = manifest.count_exclusions(read_table(write_rows(tmp_path / "copy.csv", rows[::-1]), ["path"]))
    assert list(counts.items()) == [("not selected by --where finding", 1), ("of other modalities", 1)]


def test_where_takes_several_conditions_from_either_table(tmp_path):
    scans = "path,patient_id,projection|a,1,AP|b,1,LL|c,2,pa|d,3,PA"
    flags = ["--columns", "covid=pcr", "--where", "projection=AP,PA", "pcr=positive"]
    rows = run_prepare(tmp_path, scans, None, *flags, patients="patient_id,pcr|1,positive|2,Positive.|3,negative")
    assert join_cells(rows, "path") == ["a", "c"]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--where site=north", "with a column of --scans or --patients"),
        ("--where patient_id=9", "its values include '1', '2'"),
        ("--where patient_id=1,9", "matches patient_id '9'"),
        ("--where patient_id!=9", "matches patient_id '9'"),
        ("--where patient_id>a", "expected a number"),
        ("--where path>1", "line 2: path 'a' is not a plain number"),
        ("--where path", "expected COLUMN=VALUE"),
        ("--na-values ph=-1", "no table has a column 'ph'"),
        ("--time-format days", "--columns time=COLUMN"),
        ("--same-day event-after", "need events"),
    ],
)
def test_a_flag_that_cannot_apply_is_rejected(tmp_path, flags, message):
    assert message in run_prepare(tmp_path, UNTIMED_SCANS, None, *flags.split(), runner=get_error_message)


WHERE_SCANS = (
    'path,patient_id,view,age,site,BMI>30,taken|a,1,AP,64,"General Hospital, Bonn",Y,2020-03-14 08:00'
    "|b,2,L,65,Italy,N,2020-03-15 09:00|c,3,,70.5,Bonn,N,2020-03-16 10:00|d,4,PA,,Italy,Y,"
)


@pytest.mark.parametrize(
    "condition, expected",
    [
        ("view!=L", "acd"),
        ("view != l,AP", "cd"),
        ("view=", "c"),
        ("age>=65", "bc"),
        ("age>65", "c"),
        ("age <= 65", "ab"),
        ("age<65", "a"),
        ("BMI>30=Y", "ad"),
        ("taken<=2020-03-15", "ab"),
        ("taken>2020-03-15 08:30", "bc"),
        ("site=General Hospital, Bonn", "a"),
        ('site="General Hospital, Bonn",Italy', "abd"),
        ("crp>5", "b"),
        ("pcr!=negative", "acd"),
    ],
)
def test_where_operators(tmp_path, condition, expected):
    patients = "patient_id,crp,pcr|1,4,positive|2,40,negative|2,,|3,,"
    rows = run_prepare(tmp_path, WHERE_SCANS, None, "--where", condition, patients=patients)
    assert "".join(join_cells(rows, "path")) == expected


@pytest.mark.parametrize(
    "condition, message",
    [("site=General Hospital, Bonn,Italy", "'General Hospital'.*double quotes"), ("age>=65", "missing-value code")],
)
def test_an_ambiguous_condition_is_rejected(tmp_path, condition, message):
    scans = WHERE_SCANS + "|e,5,AP,999,Italy,N,"
    assert re.search(message, run_prepare(tmp_path, scans, None, "--where", condition, runner=get_error_message))


def test_one_column_can_have_two_names(tmp_path):
    flags = "--columns path=file patient_id=file icu=status:icu/home,dead death=status:dead/home,icu".split()
    rows = run_prepare(tmp_path, "file,status|a.png,icu|b.png,dead", None, *flags)
    assert join_cells(rows, "path", "patient_id", "icu_ever", "mortality_ever") == [
        "a.png a.png 1 0",
        "b.png b.png 0 1",
    ]


def test_unused_columns_with_one_name_pass_through(tmp_path):
    scans, patients = "path,mrn,Patient ID,PatientID,note,note|a,1,x,y,p,n.d.", "mrn,note,lab,lab|1,q,5,6"
    run_prepare(tmp_path, scans, None, "--columns", "patient_id=mrn", "--na-values", "n.d.", patients=patients)
    table = read_table(tmp_path / "m.csv", ["path", "patient_id"])
    assert [cells[0] for cells in table.columns.values()][-7:] == ["x", "y", "p", "", "q", "5", "6"]


def test_na_values_are_blanked_in_the_manifest(tmp_path):
    scans = "path,patient_id,ph,age,spo2|a,99,-1.0,99,99|b,2,7.4,61,n.d."
    rows = run_prepare(tmp_path, scans, None, "--na-values", "-1", "age=99", "N.D.")
    assert join_cells(rows, "patient_id", "ph", "age", "spo2") == ["99 ? ? 99", "2 7.4 61 ?"]


def test_date_and_time_columns_are_joined_in_scans_and_events(tmp_path):
    scans = "path,patient_id,study_date,study_time|a,1,2020-03-14,08:30|b,1,2020-03-14,10:00"
    events = "patient_id,event,date,time|1,icu,2020-03-15,09:00"
    rows = run_prepare(tmp_path, scans, events, "--columns", "date=study_date", "time=study_time")
    assert join_cells(rows, "hours", "icu_24h") == ["0 0", "1.5 1"] and "date" not in rows[0]


@pytest.mark.parametrize("name, encoding", [("张三", "gbk"), ("Łukasz", "cp1250"), ("张三", "ascii")])
def test_an_id_in_a_legacy_encoding_is_rejected(tmp_path, name, encoding):
    events = tmp_path / "e.csv"
    events.write_text(f"patient_id,event,time\n{name},icu,5\nB,icu,5\n", encoding, errors="replace")
    message = run_prepare(tmp_path, SCANS + f"a,{name},0|b,B,0", None, "--events", events, runner=get_error_message)
    assert "line 2" in message and "encodings differ" in message
