"""Read the public data sets, in the layouts in which they are downloaded."""

import hashlib
import os
import re
from datetime import date
from itertools import compress
from pathlib import Path

import numpy as np

from cohort import splits
from cohort.labels import is_lateral
from cohort.manifest import CHEXPERT_FINDINGS, NIH_FINDINGS
from cohort.timeline import Cohort, EventRecords, extract_events
from utils.cli import InputError
from utils.tables import Table, encode_ids, group_values, match_names, read_table, to_snake_case
from utils.times import CALENDAR, DAY, HOUR, Times, convert_days, make_missing_times, read_times, reduce_by_group

MIMIC_RENAMES = [("patient_id", "subject_id"), ("stay_id", "hadm_id")]  # MIMIC's stay_id column is an ICU stay
INTUBATION = "224385"  # a MIMIC-IV procedure item, which alone misses most intubations
VENTILATION = "225792"
CHEXPERT_PATH = re.compile(r"(?:train|valid)/(patient\d+)/(.+)")  # without the top-level directory, which users rename
RALO_EXTENT = "Total GEOGRAPHIC"
SEVERE_EXTENT = 6
RALO_ROW_COUNT = 2373
RALO_DIGEST = "4500aa8166794a28"  # of the ids and times, in order


def _find_file(root: Path, *patterns: str) -> Path:
    """Return the first match in `root`, or else in the only subdirectory that has one, as an archive unpacks."""
    for pattern in patterns:
        matches = sorted(root.glob(pattern)) or sorted(root.glob(f"*/{pattern}"))
        if len({match.parent for match in matches}) == 1:
            return matches[0]
    raise InputError(f"{root}: no {' or '.join(patterns)} here; name the directory that holds it")


def read_hannover(root: Path) -> Cohort:
    """Read Hannover's cohort. Offsets are whole days from the scan to the event, so admission is day 0."""
    table = read_table(_find_file(root, "data.csv"), ["patient_id", "image_id", "admission_offset"])
    ids = table.read_ids("image_id", unique=True)
    day = -table.read_numbers("admission_offset", required=True)
    events = {}
    for name, column in (("icu", "icu_admission_offset"), ("mortality", "death_offset")):
        event_day = day + table.read_numbers(column)
        if (mask := ~np.isnan(event_day)).any():
            events[name] = extract_events(table, convert_days(event_day), mask, by_stay=False)
    columns: dict[str, object] = {name: table[name] for name in ("sex", "age", "size", "weight") if name in table}
    columns["view"] = [view.upper() for view in table["projection"]]
    for name in (name for name in table.columns if name.endswith("_val")):
        known = table.read_numbers(name.replace("_val", "_offset")) <= 0  # a later value would leak the future
        columns[name] = np.where(known, table.read_numbers(name, {"-inf": np.nan, "inf": np.nan}), np.nan)
    paths = [f"{table.path.parent}/png/{name}.png" for name in ids]
    return Cohort(ids, table.read_ids("patient_id"), paths, convert_days(day), columns, events)


def read_ralo(root: Path) -> Cohort:
    """Read RALO. `severe` is a patient's first scan with a mean extent of 6 or more; the last scan ends follow-up."""
    file = _find_file(root, "ralo-dataset-metadata.csv*")
    table = read_table(file, ["patient_id", "Exam_DateTime"], [("patient_id", "Subject_ID")])
    patients = table.read_join_ids("patient_id")
    table.read_ids("Exam_DateTime")  # a row without a time, such as a total, is not a scan
    times = read_times(table, "Exam_DateTime")
    hint = "row N describes N.jpg, so use the table as downloaded"
    if (file.parent / f"CXR_images_scored/{len(table)}.jpg").exists():
        raise InputError(f"{file}: fewer rows than images; {hint}")
    rows = "".join(f"{patient.upper()},{ms // 1000:.0f}\n" for patient, ms in zip(patients, times.ms, strict=True))
    if len(table) >= RALO_ROW_COUNT and hashlib.sha256(rows.encode()).hexdigest()[:16] != RALO_DIGEST:
        raise InputError(f"{file}: its ids and times are not RALO's, as rows were sorted, added or edited; {hint}")

    totals = [table.replace_columns({name: table.columns[name]}) for name in match_names(RALO_EXTENT, table.columns)]
    if len(totals) != 2:
        raise InputError(f"{file}: expected two columns '{RALO_EXTENT}', one for each radiologist")
    extent_a, extent_b = (total.read_numbers(RALO_EXTENT, required=True) for total in totals)
    extent = (extent_a + extent_b) / 2
    event_ms = {
        "severe": reduce_by_group(np.fmin, np.where(extent >= SEVERE_EXTENT, times.ms, np.nan), encode_ids(patients)),
        "censored": reduce_by_group(np.fmax, times.ms, encode_ids(patients)),
    }
    events = {name: extract_events(table, times, times.ms == ms, by_stay=False) for name, ms in event_ms.items()}
    ids = [f"{row}.jpg" for row in range(len(table))]
    paths = [f"{file.parent}/CXR_images_scored/{name}" for name in ids]
    columns = dict(view=["AP"] * len(ids), extent=extent, extent_a=extent_a, extent_b=extent_b)
    return Cohort(ids, patients, paths, times, columns, events, findings={"severe_now": extent >= SEVERE_EXTENT})


def read_nih(root: Path) -> Cohort:
    """Read ChestX-ray14. It gives the order of scans but not their times, so the manifest has no `hours`."""
    file = _find_file(root, "Data_Entry_2017_v2020.csv*", "Data_Entry_2017*.csv*")
    table = read_table(file, ["Image Index", "Patient ID"])
    ids = table.read_ids("Image Index", unique=True)
    directories = [file.parent / "images", *file.parent.glob("images_*/images")]
    locations = {name: directory for directory in directories if directory.is_dir() for name in os.listdir(directory)}
    paths = [f"{locations.get(name, directories[0])}/{name}" for name in ids]
    sex = table["Patient Sex" if "Patient Sex" in table else "Patient Gender"]
    columns = dict(follow_up=table["Follow-up #"], age=table["Patient Age"], sex=sex, view=table["View Position"])
    cohort = Cohort(ids, table.read_ids("Patient ID"), paths, make_missing_times(len(ids)), columns)
    findings = table.convert_column("Finding Labels", lambda cell: {to_snake_case(name) for name in cell.split("|")})
    cohort.findings = {name: np.array([name in names for names in findings], np.float32) for name in NIH_FINDINGS}
    if (test_list := file.parent / "test_list.txt").exists():
        test = {Path(name).stem for name in test_list.read_text().split()}
        cohort.splits = dict.fromkeys(compress(cohort.patients, (Path(name).stem in test for name in ids)), "test")
    return cohort


def _read_finding(table: Table, name: str, uncertain: float) -> np.ndarray:
    """Return one of CheXpert's findings. A finding that the report does not mention is absent."""
    return np.where([cell != "" for cell in table[name]], table.read_flags(name, uncertain=uncertain), 0)


def read_chexpert(root: Path, uncertain: float) -> Cohort:
    """Read CheXpert. `valid.csv`, which radiologists labelled, is the test split."""
    root = _find_file(root, "train.csv*").parent
    parts = [read_table(_find_file(root, f"{name}.csv*"), ["Path", "Frontal/Lateral"]) for name in ("train", "valid")]
    # Stanford ships the tables in the first of four batch directories, and the training patients in the other three.
    base = root.parent if re.search(r"batch \d", root.name) else root
    patterns = ["train/patient*", "valid/patient*", "*batch */patient*", "*batch */*/patient*"]
    directories = {directory.name: directory for pattern in patterns for directory in base.glob(pattern)}
    matches: list[re.Match[str]] = []
    for table in parts:
        found = [CHEXPERT_PATH.search(cell.replace("\\", "/")) for cell in table.read_ids("Path", unique=True)]
        message = "does not look like .../train/patient00001/study1/view1_frontal.jpg"
        table.reject_rows([match is None for match in found], "Path", message)
        matches += filter(None, found)
    patients = [match[1] for match in matches]
    paths = [f"{directories[m[1]]}/{m[2]}" if m[1] in directories else f"{root}/{m[0]}" for m in matches]
    if absent := set(patients) - set(directories):
        print(f"{len(absent):,} patients have no image directory under {base}; unpack every batch there")
    age, sex, sides, views = (parts[0][name] + parts[1][name] for name in ("Age", "Sex", "Frontal/Lateral", "AP/PA"))
    columns = dict(age=age, sex=sex, view=np.where(is_lateral(sides), "LATERAL", views).tolist())
    cohort = Cohort([match[0] for match in matches], patients, paths, make_missing_times(len(paths)), columns)
    cohort.splits = dict.fromkeys(patients[len(parts[0]) :], "test")
    for name in CHEXPERT_FINDINGS:
        cohort.findings[name] = np.concatenate([_read_finding(table, name, uncertain) for table in parts])
    return cohort


def read_mimic(root: Path, uncertain: float, mimic_iv_root: Path | None) -> Cohort:
    metadata = read_table(_find_file(root, "mimic-cxr-*-metadata.csv*"), ["dicom_id", "subject_id", "study_id"])
    root = metadata.path.parent
    split_table = read_table(_find_file(root, "mimic-cxr-*-split.csv*"), ["dicom_id", "split"])
    reports = read_table(_find_file(root, "mimic-cxr-*-chexpert.csv*"), ["study_id"])
    ids = metadata.read_ids("dicom_id", unique=True)
    patients = metadata.read_ids("subject_id")
    studies = metadata.read_ids("study_id")
    paths = [f"{root}/files/p{p[:2]}/p{p}/s{s}/{name}.jpg" for p, s, name in zip(patients, studies, ids, strict=True)]
    day = np.array(metadata.convert_column("StudyDate", lambda cell: date.fromisoformat(cell).toordinal()))
    clock = metadata.read_numbers("StudyTime", required=True)  # 80556.875 is 08:05:56.875
    ms = np.rint(1000 * (clock // 10000 * 3600 + clock // 100 % 100 * 60 + clock % 100))
    views = metadata["ViewPosition"]
    if "ViewCodeSequence_CodeMeaning" in metadata:
        lateral = is_lateral(metadata["ViewCodeSequence_CodeMeaning"]) & ~is_lateral(views)
        views = np.where(lateral, "LATERAL", views).tolist()
    cohort = Cohort(ids, patients, paths, Times(day * DAY + ms, day, ms, CALENDAR), {"view": views})

    report = {study: row for row, study in enumerate(reports["study_id"])}
    rows = [report.get(study, -1) for study in studies]  # a study without a report takes the NaN appended below
    for name in CHEXPERT_FINDINGS:
        cohort.findings[name] = np.append(_read_finding(reports, name, uncertain), np.nan)[rows]
    if mimic_iv_root:  # splits are then drawn: the official test split has 293 patients, selected for their findings
        _join_mimic_iv(mimic_iv_root, cohort)
    else:
        split = dict(zip(split_table["dicom_id"], splits.read_splits(split_table), strict=True))
        cohort.splits = splits.group_by_patient(patients, [split.get(i, "") for i in ids], "split", split_table.path)
    return cohort


def _join_mimic_iv(root: Path, cohort: Cohort) -> None:
    """Set each scan's stay and `ed`, and add the events."""
    names = ["hosp/admissions", "hosp/transfers", "hosp/patients", "icu/icustays", "icu/procedureevents"]
    tables = (read_table(_find_file(root, f"{name}.csv*"), ["patient_id"], MIMIC_RENAMES) for name in names)
    admissions, transfers, patients, icu, procedures = tables
    if set(admissions["patient_id"]).isdisjoint(cohort.patients):
        raise InputError(f"no subject_id of {admissions.path} has a scan; --mimic-iv must match --root")

    # An admission begins at registration in the emergency department, if that came first.
    admitted = read_times(admissions, "admittime").ms
    start = np.fmin(read_times(admissions, "edregtime").ms, admitted)
    discharged = read_times(admissions, "dischtime")
    admission = _find_spans(cohort, admissions, np.argsort(admitted), start, discharged.ms)
    in_ed = np.flatnonzero([kind == "ED" for kind in transfers["eventtype"]])
    start, end = (read_times(transfers, name).ms for name in ("intime", "outtime"))
    visit = _find_spans(cohort, transfers, in_ed, start, end)

    # A visit that led to no admission is a separate stay, with no events. Row -1 takes the blank at the end.
    visits = zip(transfers["stay_id"], transfers["transfer_id"], strict=True)
    stay_of_visit = [stay or f"ed{transfer}" for stay, transfer in visits] + [""]
    stay_of_admission = admissions["stay_id"] + [""]
    cohort.stays = [stay_of_admission[i] or stay_of_visit[j] for i, j in zip(admission, visit, strict=True)]
    cohort.ed = np.array(visit) >= 0

    died = admissions.read_flags("hospital_expire_flag", required=True) == 1
    events = {
        "icu": extract_events(icu, read_times(icu, "intime"), np.ones(len(icu), bool), by_stay=True),
        "intubation": _read_intubations(procedures, icu, transfers, cohort),
        "mortality": _read_deaths(admissions, died, patients),
        "discharge": extract_events(admissions, discharged, ~died, by_stay=True),
    }
    cohort.events = {name: records for name, records in events.items() if records.keys}


def _read_intubations(procedures: Table, icu: Table, transfers: Table, cohort: Cohort) -> EventRecords:
    """Return the intubations. Procedures are charted only in intensive care, so one that precedes it is charted late.

    A scan may follow such an intubation, unless the patient went to a ward or PACU after the scan.
    """
    procedures = procedures.filter_rows([item in (INTUBATION, VENTILATION) for item in procedures["itemid"]])
    intubations = _group_times(procedures.filter_rows([i == INTUBATION for i in procedures["itemid"]]), "starttime")
    is_unit = [kind in ("admit", "transfer") for kind in transfers["eventtype"]]
    unit_arrivals = _group_times(transfers.filter_rows(is_unit), "intime")
    icu_arrivals = _group_times(icu, "intime")

    unordered_from = {}  # by admission
    for admission, starts in _group_times(procedures, "starttime").items():
        start = min(starts)
        icu_times = icu_arrivals[admission]
        is_at_arrival = start < min(icu_times, default=-np.inf) or any(abs(start - ms) <= HOUR for ms in icu_times)
        if is_at_arrival and min(intubations[admission], default=np.inf) > start + HOUR:
            ward_times = [ms for ms in unit_arrivals[admission] if ms < start and ms not in icu_times]
            unordered_from[admission] = max(ward_times, default=-np.inf)
    times = read_times(procedures, "starttime")
    records = extract_events(procedures, times, np.ones(len(procedures), bool), by_stay=True)
    records.may_precede = cohort.times.ms >= [unordered_from.get(stay, np.inf) for stay in cohort.stays or []]
    return records


def _group_times(table: Table, column: str) -> dict[str, list[float]]:
    """Return the times in `column` for each admission, in milliseconds."""
    return group_values(zip(table["stay_id"], read_times(table, column).ms, strict=True))


def _read_deaths(admissions: Table, died: np.ndarray, patients: Table) -> EventRecords:
    """Return the deaths, at `deathtime` or else on `patients.dod`, which also covers deaths outside the hospital."""
    times = read_times(admissions, "deathtime")
    dates = read_times(patients, "dod")
    timed_patients = list(compress(admissions["patient_id"], died & ~np.isnan(times.ms)))
    use_date = ~np.isnan(dates.ms) & ~np.isin(patients["patient_id"], timed_patients)
    dated = extract_events(patients, dates, use_date, by_stay=False)
    last_stays = dict(compress(zip(admissions["patient_id"], admissions["stay_id"], strict=True), died))
    dated.keys = [(patient, last_stays.get(patient, "")) for patient, _ in dated.keys]
    has_no_date = ~np.isin(admissions["patient_id"], [patient for patient, _ in dated.keys])
    return extract_events(admissions, times, died & has_no_date, by_stay=True).concatenate(dated)


def _find_spans(cohort: Cohort, table: Table, rows: np.ndarray, start: np.ndarray, end: np.ndarray) -> list[int]:
    """Return for each scan the first of `rows` that belongs to its patient and spans its time, or -1."""
    patient_rows = group_values(zip(np.array(table["patient_id"], object)[rows], rows, strict=True))
    scans = zip(cohort.patients, cohort.times.ms, strict=True)
    return [next((row for row in patient_rows[patient] if start[row] <= ms <= end[row]), -1) for patient, ms in scans]
