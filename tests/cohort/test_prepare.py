import pytest
from dicom_files import make_pixels, save_dicom
from export_tables import EVENTS, SCANS, run_prepare
from helpers import SMALL_RUN_FLAGS, get_error_message, read_rows, run_script, write_rows


def test_three_patients_and_an_unrecorded_event(tmp_path, capsys):
    rows = run_prepare(tmp_path, SCANS + "a,007,0|b,7,0|sub\\c,NA,0", EVENTS + "7,Death,24")
    assert [(row["patient_id"], row["any_24h"], row["icu_24h"]) for row in rows] == [
        ("007", "0", ""),
        ("7", "1", ""),
        ("NA", "0", ""),
    ]
    assert rows[2]["path"] == "sub/c"
    assert "labels are blank: icu, intubation, oxygen" in capsys.readouterr().out


@pytest.mark.parametrize(
    "scans, events, message",
    [
        (SCANS + "a,007,0|b,12,0", EVENTS + "7,icu,5|12,icu,5", "'7' is written '007'"),
        (SCANS + "a,100000,0|b,12,0", EVENTS + "1e+05,icu,5|12,icu,5", "'1e+05' is written '100000'"),
        (SCANS + "a,300000,0|b,12,0", EVENTS + "3e5,icu,5|12,icu,5", "'3e5' is written '300000'"),
        (SCANS + "a,NULL,0|b,NULL,5|c,1,0", EVENTS + "1,icu,5", "line 2: patient_id 'NULL' marks a missing value"),
        (SCANS + "a,1,0|b,2,0", EVENTS + "1,icu,30|2,icu,-99", "--na-values 'time=-99'"),
        (SCANS + "a,1,0|b,1,9999", EVENTS + "1,icu,30", "--na-values 'time=9999'"),
        (SCANS + "a,007,0", EVENTS + "007,oxygen,5|7,icu,5", "line 3: patient_id '7' is written '007'"),
        (SCANS + "a,12345,0|b,12,0", EVENTS + '"12,345",icu,5|12,icu,5', "is written '12345'"),
        ("path,patient_id|a,1", EVENTS + "1,icu,2020-03-14", "--columns time="),
        (SCANS + "a,1,0", EVENTS + "x1,icu,5", "the ids differ"),
        (SCANS + "a,1,0", EVENTS + "1,stroke,5", "icu, intubation, mortality, oxygen"),
        (SCANS + "a,1,0|a,1,5", EVENTS + "1,icu,5", "duplicate"),
        (SCANS + "a,,0", EVENTS + "1,icu,5", "line 2: patient_id '' is blank"),
        (SCANS + "a,1,0", EVENTS + "1,icu,2020-03-14", "line 2: time '2020-03-14' is not a plain number"),
        (SCANS + "a,1,2020-03-14 10:00Z", EVENTS + "1,icu,2020-03-14 11:00", "UTC offset"),
        ("path,patient_id,time,stay_id|a,1,0,s", EVENTS + "1,icu,5", "stay_id"),
        ("path,patient_id,time,split|a,1,0,train|b,1,1,test", EVENTS + "1,icu,5", "patient 1 is in two splits"),
        ("path,patient_id,time,any_24h|a,1,0,1", EVENTS + "1,icu,5.5", "generates the column 'any_24h'"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, scans, events, message):
    assert message in run_prepare(tmp_path, scans, events, runner=get_error_message)
    assert not (tmp_path / "m.csv").exists()


def test_an_input_is_never_overwritten(tmp_path):
    assert "also an input" in run_prepare(
        tmp_path, SCANS + "a,1,0", EVENTS + "1,icu,5", "--out", tmp_path / "scans.csv", runner=get_error_message
    )


def test_only_patient_time_and_view_are_read_from_dicom(tiny_densenet, tmp_path, capfd):
    (tmp_path / "pacs").mkdir()
    private = dict(PatientName="Secret^Name", PatientBirthDate="19470102", InstitutionName="Secret Clinic")
    for i in range(12):
        when = (
            dict(AcquisitionDate="20200314", AcquisitionTime="083000.5")
            if i % 2
            else dict(StudyDate="20200313", StudyTime="0830")
        )
        save_dicom(
            tmp_path / "pacs" / f"IM{i:02}",
            make_pixels(i),
            PatientID=f"00{i // 2}",
            ViewPosition="AP",
            **when,
            **private,
        )
    save_dicom(tmp_path / "pacs" / "report", None, **private)
    events = write_rows(tmp_path / "e.csv", [dict(patient_id="000", event="icu", time="2020-03-15 08:00")])
    out = tmp_path / "out"
    run_script("prepare", "--scans", tmp_path / "pacs", "--events", events, "--out", out / "m.csv")
    first, second = read_rows(out / "m.csv")[:2]
    assert (first["patient_id"], first["view"], first["any_24h"], second["any_24h"]) == ("000", "AP", "0", "1")
    assert float(second["hours"]) == pytest.approx(24 + 0.5 / 3600)

    run_script("train_mip", "--data", out / "m.csv", *SMALL_RUN_FLAGS, "--out", out / "mip")
    run_script("predict", "--model", out / "mip", "--data", tmp_path / "pacs", "--out", out / "risks.csv")
    assert read_rows(out / "risks.csv")[1]["patient_id"] == "000"
    for content in ["".join(capfd.readouterr()).encode(), *(f.read_bytes() for f in out.rglob("*") if f.is_file())]:
        assert b"Secret" not in content and b"19470102" not in content
