import csv
import gzip
import re
from collections import Counter
from datetime import date, datetime, timedelta

import public_layouts
import pytest
from export_tables import join_cells
from helpers import get_error_message, read_rows, run_script, write_rows

from cohort import manifest
from cohort.labels import EXCLUSION_REASONS
from utils.cli import InputError


def prepare_dataset(tmp_path, name, root, *flags):
    run_script("prepare", "--dataset", name, "--root", root, "--out", tmp_path / "m.csv", *flags)
    return read_rows(tmp_path / "m.csv")


def test_mimic(tmp_path):
    rows = prepare_dataset(tmp_path, "mimic", public_layouts.write_mimic_layout(tmp_path / "mimic"))
    assert all((tmp_path / row["path"]).exists() for row in rows)
    assert [row["edema"] for row in rows[:5]] == ["1", "0", "", "0", ""]
    assert [row["split"] for row in rows[11:15]] == ["train", "val", "val", "test"]
    assert (rows[1]["hours"], rows[1]["view"]) == ("16", "LATERAL")


def test_chexpert_in_a_renamed_directory(tmp_path):
    rows = prepare_dataset(
        tmp_path, "chexpert", public_layouts.write_chexpert_layout(tmp_path / "renamed"), "--uncertain", "positive"
    )
    assert all((tmp_path / row["path"]).exists() for row in rows)
    assert [row["edema"] + row["no_finding"] for row in rows[:4]] == ["10", "00", "10", "00"]
    assert [row["patient_id"] for row in rows if row["split"] == "test"] == ["patient00010", "patient00011"]
    assert rows[1]["view"] == "LATERAL"


@pytest.mark.parametrize("root", ["", "CheXpert-v1.0 batch 1 (validate & csv)"])
def test_chexpert_in_stanfords_batches(tmp_path, root):
    first = public_layouts.write_chexpert_layout(tmp_path / "CheXpert-v1.0 batch 1 (validate & csv)")
    for i, patient in enumerate(sorted((first / "train").iterdir())):
        batch = tmp_path / f"CheXpert-v1.0 batch {i // 4 + 2} (train {i // 4 + 1})"
        batch.mkdir(exist_ok=True)
        patient.rename(batch / patient.name)
    rows = prepare_dataset(tmp_path, "chexpert", tmp_path / root)
    assert [(tmp_path / row["path"]).exists() for row in rows] == [True] * 12


def test_nih_gzipped_in_twelve_directories_with_test_list(tmp_path):
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Sex,"
    header += "View Position,OriginalImage[Width,Height],"
    lines = [f"{i}.png,{['Mass|Pleural_Thickening', 'No Finding'][i % 2]},0,{i},50,F,PA,1,1" for i in range(12)]
    (tmp_path / "Data_Entry_2017.csv.gz").write_bytes(gzip.compress("\n".join([header, *lines]).encode()))
    (tmp_path / "test_list.txt").write_text("3.png\n")
    for i in range(12):
        public_layouts.write_image(tmp_path / f"images_{i + 1:03}/images/{i}.png", i)
    rows = prepare_dataset(tmp_path, "nih", tmp_path)
    assert all((tmp_path / row["path"]).exists() for row in rows)
    assert [row["mass"] + row["pleural_thickening"] + row["edema"] for row in rows[:2]] == ["110", "000"]
    assert [row["scan_id"] for row in rows if row["split"] == "test"] == ["3.png"]


@pytest.mark.parametrize("same_day, counts", [("exclude", (64, 48, 4, 10)), ("event-after", (92, 67, 32, 38))])
def test_hannover(real_data, tmp_path, same_day, counts):
    all_rows = prepare_dataset(tmp_path, "hannover", real_data / "hannover", "--same-day", same_day)
    for task in ("sip", "mip"):
        rows = [row for row in all_rows if row[task] == "1"]
        positives = [sum(row[label] == "1" for row in rows) for label in ("any_96h", "any_ever")]
        assert (len(rows), len({row["patient_id"] for row in rows}), *positives) == counts
    assert {row["intubation_96h"] + row["oxygen_24h"] for row in all_rows} == {""}
    pairs = zip(all_rows, read_rows(real_data / "hannover/data.csv"), strict=True)
    assert {actual["d-dimer_val"] for actual, source in pairs if float(source["d-dimer_offset"] or 0) > 0} == {""}


def test_ralo_counts(real_data, tmp_path, capsys):
    all_rows = prepare_dataset(tmp_path, "ralo", real_data / "ralo")
    assert (len(all_rows), len({row["patient_id"] for row in all_rows})) == (2373, 522)
    rows = [row for row in all_rows if row["mip"] == "1"]
    assert (len(rows), len({row["patient_id"] for row in rows})) == (921, 396)
    for event in ("severe", "any"):
        columns = [[row[f"{event}_{hours}h"] for row in rows] for hours in (24, 48, 72, 96)]
        assert [column.count("1") for column in columns] == [29, 65, 112, 143]
        assert [len(column) - column.count("") for column in columns] == [604, 556, 525, 501]
    assert all((tmp_path / row["path"]).exists() for row in all_rows)
    assert f" {sum(row['any_ever'] == '' for row in rows)} scans censored" in capsys.readouterr().out


def test_ralo_event_is_the_first_severe_scan_and_the_last_scan_censors(tmp_path):
    rows = prepare_dataset(tmp_path, "ralo", public_layouts.write_ralo_layout(tmp_path / "ralo", patient_count=2))
    assert join_cells(rows, "scan_id", "hours", "extent_a", "extent_b", "extent", "severe_now", "mip") == [
        "0.jpg 0 1 2 1.5 0 1",
        "1.jpg 30 5 6 5.5 0 1",
        "2.jpg 60 5 7 6 1 0",
        "3.jpg 0 1 2 1.5 0 1",
        "4.jpg 30 3 3 3 0 1",
        "5.jpg 60 2 1 1.5 0 1",
    ]
    expected = ["0 1 60", "1 1 30", "? ? 0", "0 ? 60", "? ? 30", "? ? 0"]
    assert join_cells(rows, "severe_48h", "any_ever", "severe_observed_hours") == expected
    assert all((tmp_path / row["path"]).exists() for row in rows)
    with pytest.raises(InputError, match="cannot be an input"):
        manifest.read_task(tmp_path / "m.csv", "sip", None, ["severe_now"], manifest.SplitOptions())


def test_ralo_with_a_deleted_row_is_rejected(tmp_path):
    table = public_layouts.write_ralo_layout(tmp_path, patient_count=2) / "ralo-dataset-metadata.csv"
    lines = table.read_text().splitlines()
    table.write_text("\n".join(lines[:3] + lines[4:]))
    flags = ["--dataset", "ralo", "--root", tmp_path, "--out", tmp_path / "m.csv"]
    assert "fewer rows than images" in get_error_message("prepare", *flags)


def test_ralo_with_a_total_row_is_rejected(tmp_path):
    table = public_layouts.write_ralo_layout(tmp_path, patient_count=2) / "ralo-dataset-metadata.csv"
    table.write_text(table.read_text() + "\nTotal,,17,6,,21,6,")
    flags = ["--dataset", "ralo", "--root", tmp_path, "--out", tmp_path / "m.csv"]
    assert re.search("line 9: .*remove the row", get_error_message("prepare", *flags))


def write_edited_ralo_table(real_data, directory, edit_rows, encoding="utf-8", **dialect):
    with open(real_data / "ralo/ralo-dataset-metadata.csv", newline="") as file:
        _, header, *rows = csv.reader(file)
    with open(directory / "ralo-dataset-metadata.csv", "w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *edit_rows(rows)])


@pytest.mark.parametrize(
    "edit_rows", [sorted, reversed, lambda rows: [["Total", *rows[0][1:]], *rows]], ids=["sorted", "reversed", "total"]
)
def test_ralo_with_moved_rows_is_rejected(real_data, tmp_path, edit_rows):
    write_edited_ralo_table(real_data, tmp_path, edit_rows)
    flags = ["--dataset", "ralo", "--root", tmp_path, "--out", tmp_path / "m.csv"]
    assert "sorted, added or edited" in get_error_message("prepare", *flags)


def test_ralo_is_accepted_as_a_spreadsheet_saves_it(real_data, tmp_path):
    write_edited_ralo_table(real_data, tmp_path, list)
    expected = prepare_dataset(tmp_path, "ralo", tmp_path)
    write_edited_ralo_table(real_data, tmp_path, list, "utf-16", delimiter=";", quoting=csv.QUOTE_ALL)
    assert prepare_dataset(tmp_path, "ralo", tmp_path) == expected


@pytest.mark.parametrize("name", ["ralo", "mimic", "chexpert"])
def test_a_data_set_is_found_in_the_directory_that_its_archive_creates(tmp_path, name):
    write_layout = getattr(public_layouts, f"write_{name}_layout")
    write_layout(tmp_path / "download/RALO-Dataset")
    rows = prepare_dataset(tmp_path, name, tmp_path / "download")
    assert {(tmp_path / row["path"]).exists() for row in rows} == {True}
    write_layout(tmp_path / "download/copy")
    flags = ["--dataset", name, "--root", tmp_path / "download", "--out", tmp_path / "m.csv"]
    assert "name the directory that holds it" in get_error_message("prepare", *flags)


def test_nih_first_effusion(real_data, tmp_path):
    nih = real_data / "nih"
    tables = ["--scans", nih / "scans.csv", "--events", nih / "events.csv"]
    run_script("prepare", *tables, "--adverse", "effusion", "--time-format", "hours", "--out", tmp_path / "m.csv")
    labels = [row["any_96h"] for row in read_rows(tmp_path / "m.csv") if row["mip"] == "1"]
    assert (len(labels), labels.count("1")) == (5348, 607)


def prepare_mimic_iv(directory, mimic_iv, scans):
    """Return the manifest's rows for `scans`, which are pairs of a subject and a time."""
    ids = [dict(dicom_id=f"d{i}", subject_id=subject, study_id=i) for i, (subject, _) in enumerate(scans)]
    acquisitions = [dict(ViewPosition="AP", StudyDate=f"{t:%Y%m%d}", StudyTime=int(f"{t:%H%M%S}")) for _, t in scans]
    write_rows(directory / "mimic-cxr-2.0.0-metadata.csv", [a | b for a, b in zip(ids, acquisitions, strict=True)])
    write_rows(directory / "mimic-cxr-2.0.0-split.csv", [row | {"split": "train"} for row in ids])
    write_rows(directory / "mimic-cxr-2.0.0-chexpert.csv", [row | public_layouts.make_findings(0) for row in ids])
    run_script(
        "prepare", "--dataset", "mimic", "--root", directory, "--mimic-iv", mimic_iv, "--out", directory / "out/m.csv"
    )
    return read_rows(directory / "out/m.csv")


def prepare_mimic_iv_tables(directory, scans, admissions, transfers="", icu="", procedures="", patients=""):
    """Return the manifest's rows for tables given as text, with | before each row, and scans with ISO times."""
    tables = {
        "hosp/admissions": "subject_id,hadm_id,edregtime,admittime,dischtime,deathtime,hospital_expire_flag"
        + admissions,
        "hosp/transfers": "subject_id,hadm_id,transfer_id,eventtype,intime,outtime" + transfers,
        "hosp/patients": "subject_id,dod" + patients,
        "icu/icustays": "subject_id,hadm_id,intime" + icu,
        "icu/procedureevents": "subject_id,hadm_id,itemid,starttime" + procedures,
    }
    for name, text in tables.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / f"{name}.csv").write_text(text.replace("|", "\n"))
    return prepare_mimic_iv(directory, directory, [(subject, datetime.fromisoformat(time)) for subject, time in scans])


def test_mimic_iv_assigns_scans_to_admissions_and_ed_visits(tmp_path):
    times = ["2179-06-01 09:00", "2179-09-01 09:00", "2180-01-01 09:00", "2180-01-02 09:00", "2180-01-02 13:00"]
    rows = prepare_mimic_iv_tables(
        tmp_path,
        [(1, time) for time in times],
        admissions="|1,20,2180-01-01 08:00,2180-01-01 14:00,2180-01-04 00:01,2180-01-04 23:00,1",
        transfers="|1,20,5,ED,2180-01-01 08:00,2180-01-01 15:00|1,,4,ED,2179-06-01 08:00,2179-06-01 15:00",
        icu="|1,20,2180-01-02 12:00",
        procedures="|1,20,225792,2180-01-03 12:00",
        patients="|1,2180-01-04",
    )
    assert join_cells(rows, "stay_id", "sip", "mip", "icu_48h", "intubation_48h", "mortality_72h", "edema") == [
        "ed4 1 1 0 0 0 1",
        "? 0 0 ? ? ? 1",
        "20 1 1 1 0 0 1",
        "20 0 1 1 1 1 1",
        "20 0 0 0 1 1 1",
    ]


def test_mimic_iv_patient_who_arrives_ventilated_has_no_intubation_time(tmp_path):
    subjects = range(1, 5)
    rows = prepare_mimic_iv_tables(
        tmp_path,
        [(i, "2180-01-01 06:55") for i in subjects],
        admissions="".join(f"|{i},2{i},,2180-01-01 06:00,2180-01-20 12:00,,0" for i in subjects),
        icu="".join(f"|{i},2{i},2180-01-01 09:33" for i in subjects),
        procedures="|1,21,225792,2180-01-01 09:35"
        "|2,22,225792,2180-01-01 09:35|2,22,224385,2180-01-09 10:00"  # intubated again after a week
        "|3,23,225792,2180-01-01 09:35|3,23,224385,2180-01-01 09:40"
        "|4,24,225792,2180-01-01 15:00",
    )
    assert join_cells(rows, "mip", "intubation_24h") == ["0 ?", "0 ?", "1 1", "1 1"]
    assert rows[0]["left_out"] == EXCLUSION_REASONS[-1] and "ventilated" in rows[0]["left_out"]


def test_mimic_iv_scan_before_a_ward_transfer_precedes_the_intubation(tmp_path):
    rows = prepare_mimic_iv_tables(
        tmp_path,
        [(1, "2180-01-01 06:55"), (1, "2180-01-02 12:05")],
        admissions="|1,21,2180-01-01 06:00,2180-01-01 14:00,2180-01-20 12:00,,0",
        transfers="|1,21,1,ED,2180-01-01 06:00,2180-01-01 14:10|1,21,2,admit,2180-01-01 14:10,2180-01-02 11:20"
        "|1,21,3,transfer,2180-01-02 11:20,2180-01-02 12:55|1,21,4,transfer,2180-01-02 12:55,2180-01-09 10:00",
        icu="|1,21,2180-01-02 12:55",
        procedures="|1,21,225792,2180-01-02 13:00",
    )
    assert join_cells(rows, "sip", "mip", "any_24h", "intubation_48h") == ["1 1 0 1", "0 0 ? ?"]
    assert rows[1]["left_out"] == EXCLUSION_REASONS[-1]


def test_mimic_iv_reads_deaths_outside_admissions(tmp_path):
    rows = prepare_mimic_iv_tables(
        tmp_path,
        [(i, "2134-10-26 09:00") for i in (1, 2, 3, 4)],
        admissions="|4,24,,2134-10-26 06:00,2134-11-20 12:00,,1",
        transfers="".join(f"|{i},,{i},ED,2134-10-26 08:00,2134-10-26 15:00" for i in (1, 2, 3)),
        patients="|1,2134-10-28|2,2134-10-26|3,2135-03-01|4,2134-11-20",
    )
    assert join_cells(rows, "mip", "mortality_96h", "mortality_ever") == ["1 1 1", "0 ? ?", "1 0 0", "1 0 1"]


def test_mimic_iv_draws_a_stratified_test_split(tmp_path):
    admissions = "".join(f"|{i},2{i},,2180-01-01 06:00,2180-01-20 12:00,,0" for i in range(50))
    icu = "".join(f"|{i},2{i},2180-01-02 06:00" for i in range(10))
    rows = prepare_mimic_iv_tables(tmp_path, [(i, "2180-01-01 09:00") for i in range(50)], admissions, icu=icu)
    assert Counter(row["any_ever"] for row in rows if row["split"] == "test") == {"0": 8, "1": 2}


def test_mimic_takes_a_lateral_view_from_the_view_code(tmp_path):
    metadata = public_layouts.write_mimic_layout(tmp_path) / "mimic-cxr-2.0.0-metadata.csv.gz"
    with gzip.open(metadata, "rt") as file:
        rows = list(csv.DictReader(file))[:3]
    meanings = zip(rows, ["left lateral", "", "antero-posterior"], strict=True)
    write_rows(metadata, [row | {"ViewPosition": "", "ViewCodeSequence_CodeMeaning": text} for row, text in meanings])
    assert join_cells(prepare_dataset(tmp_path, "mimic", tmp_path), "view") == ["LATERAL", "?", "?"]


def test_mimic_iv_demo_matches_reference_implementation(real_data, tmp_path):
    def read_demo_table(name):
        with gzip.open(real_data / f"mimic-iv-demo/{name}.csv.gz", "rt") as file:
            return list(csv.DictReader(file))

    admissions = sorted(read_demo_table("hosp/admissions"), key=lambda row: row["admittime"])
    transfers = read_demo_table("hosp/transfers")
    visits = [row for row in transfers if row["eventtype"] == "ED"]
    wards = [row for row in transfers if re.match("PACU|Med/Surg|Medicine|Hematology", row["careunit"])]
    procedures = read_demo_table("icu/procedureevents")
    parse_time = datetime.fromisoformat
    stays, intubations = read_demo_table("icu/icustays"), [p for p in procedures if p["itemid"] in ("224385", "225792")]
    sources = {
        "icu": (stays, "intime"),
        "intubation": (intubations, "starttime"),
        "mortality": (admissions, "deathtime"),
    }
    events = {
        name: [(row["subject_id"], row["hadm_id"], parse_time(row[column])) for row in rows if row[column]]
        for name, (rows, column) in sources.items()
    }
    events["any"] = [event for kind in events.values() for event in kind]
    died_in_hospital = {subject for subject, _, _ in events["mortality"]}
    death_dates = {
        row["subject_id"]: parse_time(row["dod"]).date()
        for row in read_demo_table("hosp/patients")
        if row["dod"] and row["subject_id"] not in died_in_hospital
    }
    arrivals, hour = {row["stay_id"]: parse_time(row["intime"]) for row in stays}, timedelta(hours=1)
    arrived_ventilated = {}
    for admission in {row["hadm_id"] for row in intubations}:
        charted = sorted(
            (parse_time(p["starttime"]), p["itemid"], p["stay_id"]) for p in intubations if p["hadm_id"] == admission
        )
        start, _, stay = charted[0]
        if start <= arrivals[stay] + hour and not any(item == "224385" and t <= start + hour for t, item, _ in charted):
            arrived_ventilated[admission] = start
    assert len(arrived_ventilated) == 24

    scans = [
        (row["subject_id"], parse_time(row["starttime"])) for row in procedures if row["itemid"] in ("225459", "229581")
    ]
    scans += [(row["subject_id"], parse_time(row["intime"]) + timedelta(minutes=30)) for row in visits]
    scans += [
        (row["subject_id"], parse_time(row["admittime"]) + timedelta(hours=h)) for row in admissions for h in (-90, 20)
    ]

    rows = prepare_mimic_iv(tmp_path, real_data / "mimic-iv-demo", scans)
    for row, (subject, time) in zip(rows, scans, strict=True):
        in_ed = [v for v in visits if v["subject_id"] == subject and v["intime"] <= str(time) <= v["outtime"]]
        subject_admissions = [a for a in admissions if a["subject_id"] == subject]
        stays = [
            a for a in subject_admissions if min(a["edregtime"] or "9", a["admittime"]) <= str(time) <= a["dischtime"]
        ] + in_ed
        if not stays:
            assert join_cells([row], "sip", "orp", "mip", "any_ever") == ["0 0 0 ?"]
            continue
        stay = stays[0]["hadm_id"]
        ward_times = [parse_time(ward["intime"]) for ward in wards if ward["hadm_id"] == stay]
        is_unordered = stay in arrived_ventilated and not any(time < t < arrived_ventilated[stay] for t in ward_times)
        days_to_death = (death_dates.get(subject, date.max) - time.date()).days
        for name, kind in events.items():
            gaps = [((t - time) / hour, admission) for patient, admission, t in kind if patient == subject]
            gaps = [gap for gap, admission in gaps if gap > 0 and (admission == stay or gap <= 96)]
            is_blank = is_unordered and name in ("intubation", "any")
            if name in ("mortality", "any") and 0 <= days_to_death <= 4:
                gaps, is_blank = [*gaps, 24 * days_to_death], is_blank or days_to_death == 0
            for window, hours in {"24h": 24, "48h": 48, "72h": 72, "96h": 96, "ever": 1e9}.items():
                assert row[f"{name}_{window}"] == ("" if is_blank else str(int(any(gap <= hours for gap in gaps))))
        eligible = all(t > time for _, admission, t in events["any"] if admission == stay)
        eligible &= not is_unordered and days_to_death > 0
        assert (row["mip"] == "1", row["sip"] == "1", row["oxygen_ever"]) == (eligible, eligible and bool(in_ed), "")
    kinds = Counter(join_cells(rows, "sip", "any_96h"))
    assert min(kinds[kind] for kind in ("1 1", "1 0", "0 1", "0 0", "0 ?")) > 10
