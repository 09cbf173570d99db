"""Read the public data sets, in the layouts in which they are downloaded."""

import hashlib
import os
import re
from collections import defaultdict
from datetime import date
from itertools import compress
from pathlib import Path

import numpy as np

from cohort import splits
from cohort.labels import CHEXPERT_FINDINGS, NIH_FINDINGS, is_lateral
from cohort.timeline import EventRecords, ScanRecords, extract_events, get_scan_times
from utils.cli import InputError
from utils.tables import Table, encode_ids, read_table, to_snake_case
from utils.times import CALENDAR, DAY, HOUR, Times, convert_days, read_times, reduce_by_group

MIMIC_RENAMES = [("patient_id", "subject_id"), ("stay_id", "hadm_id")]  # MIMIC's stay_id column is an ICU stay
RALO_RENAMES, RALO_EXTENT, SEVERE_EXTENT = [("patient_id", "Subject_ID")], "Total GEOGRAPHIC", 6
INTUBATION, VENTILATION = "224385", "225792"  # procedure items; the first alone misses most intubations
RALO_ROW_COUNT = 2373
RALO_DIGEST = "4500aa8166794a28"  # of the ids and times, in order


def _find_file(root: Path, *patterns: str) -> Path:
    """Return the first match in `root`, or else in the only subdirectory that has one, as an archive unpacks."""
    for pattern in patterns:
        matches = sorted(root.glob(pattern)) or sorted(root.glob(f"*/{pattern}"))
        if len({match.parent for match in matches}) == 1:
            return matches[0]
    raise InputError(f"{root}: no {' or '.join(patterns)} here; name the directory that holds it")


def read_hannover(root: Path) -> tuple[ScanRecords, dict[str, EventRecords]]:
    """Read Hannover's cohort. Offsets are whole days from the scan to the event, so admission is day 0."""
    table = read_table(_find_file(root, "data.csv"), ["patient_id", "image_id", "admission_offset"])
    ids, patients = table.read_ids("image_id", unique=True), table.read_ids("patient_id")
    day = -table.read_numbers("admission_offset", required=True)
    events = {}
    for name, column in (("icu", "icu_admission_offset"), ("mortality", "death_offset")):
        event_day = day + table.read_numbers(column)
        rows = np.flatnonzero(~np.isnan(event_day))
        if len(rows):
            events[name] = extract_events(table, rows, convert_days(event_day), by_stay=False)
    columns: dict[str, object] = {name: table[name] for name in ("sex", "age", "size", "weight") if name in table}
    columns["view"] = [view.upper() for view in table["projection"]]
    for name in (name for name in table.columns if name.endswith("_val")):
        known = table.read_numbers(name.replace("_val", "_offset")) <= 0  # a later value would leak the future
        out_of_range = {"-inf": np.nan, "inf": np.nan}
        columns[name] = np.where(known, table.read_numbers(name, out_of_range), np.nan)
    paths = [f"{table.path.parent}/png/{name}.png" for name in ids]
    return ScanRecords(ids, patients, paths, convert_days(day), columns=columns), events


def read_ralo(root: Path) -> tuple[ScanRecords, dict[str, EventRecords]]:
    """Read RALO. `severe` is a patient's first scan with a mean extent of 6 or more; the last scan ends follow-up."""
    table = read_table(_find_file(root, "ralo-dataset-metadata.csv*"), ["patient_id", "Exam_DateTime"], RALO_RENAMES)
    ids, patients = [f"{row}.jpg" for row in range(len(table))], table.read_join_ids("patient_id")
    table.read_ids("Exam_DateTime")  # a row without a time, such as a total, is not a scan
    times = read_times(table, "Exam_DateTime")
    _check_ralo_rows(table, times)
    totals = [table.replace_columns({name: table.columns[name]}) for name in table.find_columns(RALO_EXTENT)]
    if len(totals) != 2:
        raise InputError(f"{table.path}: expected two columns '{RALO_EXTENT}', one for each radiologist")
    extent_a, extent_b = (total.read_numbers(RALO_EXTENT, required=True) for total in totals)
    extent = (extent_a + extent_b) / 2
    scans = ScanRecords(ids, patients, [f"{table.path.parent}/CXR_images_scored/{name}" for name in ids], times)
    scans.columns = dict(view=["AP"] * len(ids), extent=extent, extent_a=extent_a, extent_b=extent_b)
    scans.findings = {"severe_now": extent >= SEVERE_EXTENT}
    patient_indices = encode_ids(patients)
    event_ms = {
        "severe": reduce_by_group(np.fmin, np.where(extent >= SEVERE_EXTENT, times.ms, np.nan), patient_indices),
        "censored": reduce_by_group(np.fmax, times.ms, patient_indices),
    }
    rows = {name: np.flatnonzero(times.ms == ms) for name, ms in event_ms.items()}
    return scans, {name: extract_events(table, rows[name], times, by_stay=False) for name in rows}


def _check_ralo_rows(table: Table, times: Times) -> None:
    """Reject a table whose rows were deleted, added or reordered: only its index links a row to an image."""
    hint = "row N describes N.jpg, so use the table as downloaded"
    if (table.path.parent / f"CXR_images_scored/{len(table)}.jpg").exists():
        raise InputError(f"{table.path}: fewer rows than images; {hint}")
    rows = (f"{patient.upper()},{ms // 1000:.0f}\n" for patient, ms in zip(table["patient_id"], times.ms, strict=True))
    if len(table) >= RALO_ROW_COUNT and hashlib.sha256("".join(rows).encode()).hexdigest()[:16] != RALO_DIGEST:
        raise InputError(
            f"{table.path}: its ids and times are not RALO's, as rows were sorted, added or edited; {hint}"
        )


def read_nih(root: Path) -> ScanRecords:
    """Read ChestX-ray14. It gives the order of scans but not their times, so the manifest has no `hours`."""
    file = _find_file(root, "Data_Entry_2017_v2020.csv*", "Data_Entry_2017*.csv*")
    table = read_table(file, ["Image Index", "Patient ID"])
    ids, patients = table.read_ids("Image Index", unique=True), table.read_ids("Patient ID")
    directories = [file.parent / "images", *file.parent.glob("images_*/images")]
    locations = {name: directory for directory in directories if directory.is_dir() for name in os.listdir(directory)}
    findings = table.convert_column("Finding Labels", lambda cell: {to_snake_case(name) for name in cell.split("|")})
    scans = ScanRecords(ids, patients, [f"{locations.get(name, directories[0])}/{name}" for name in ids])
    scans.findings = {name: np.array([name in names for names in findings], np.float32) for name in NIH_FINDINGS}
    sex = table["Patient Sex" if "Patient Sex" in table else "Patient Gender"]
    scans.columns = dict(follow_up=table["Follow-up #"], age=table["Patient Age"], sex=sex, view=table["View Position"])
    if (test_list := file.parent / "test_list.txt").exists():
        test = {Path(name).stem for name in test_list.read_text().split()}
        scans.splits = {patient: "test" for patient, name in zip(patients, ids, strict=True) if Path(name).stem in test}
    return scans


def _read_chexpert_labels(table: Table, uncertain: float) -> dict[str, np.ndarray]:
    """Return the 14 findings. A finding that the report does not mention is absent."""
    mentioned = {name: [cell != "" for cell in table[name]] for name in CHEXPERT_FINDINGS}
    return {
        name: np.where(mentioned[name], table.read_flags(name, uncertain=uncertain), 0) for name in CHEXPERT_FINDINGS
    }


def read_chexpert(root: Path, uncertain: float) -> ScanRecords:
    """Read CheXpert. `valid.csv`, which radiologists labelled, is the test split."""
    scans = ScanRecords([], [], [], columns={"age": [], "sex": [], "view": []})
    findings = []
    # Stanford ships the tables in the first of four batch directories, and the training patients in the other three.
    root = _find_file(root, "train.csv*").parent
    base = root.parent if re.search(r"batch \d", root.name) else root
    patterns = ["train/patient*", "valid/patient*", "*batch */patient*", "*batch */*/patient*"]
    directories = {directory.name: directory for pattern in patterns for directory in base.glob(pattern)}

    def parse_path(cell: str) -> re.Match[str]:  # without the top-level directory, which users rename
        if not (match := re.search(r"(?:train|valid)/(patient\d+)/(.+)", cell.replace("\\", "/"))):
            raise ValueError("does not look like .../train/patient00001/study1/view1_frontal.jpg")
        return match

    for name in ("train.csv", "valid.csv"):
        table = read_table(_find_file(root, f"{name}*"), ["Path", "Frontal/Lateral"])
        table.read_ids("Path", unique=True)
        matches = table.convert_column("Path", parse_path)
        scans.ids += [match[0] for match in matches]
        scans.patients += [match[1] for match in matches]
        scans.paths += [f"{directories[m[1]]}/{m[2]}" if m[1] in directories else f"{root}/{m[0]}" for m in matches]
        scans.columns["age"] += table["Age"]
        scans.columns["sex"] += table["Sex"]
        views = zip(table["Frontal/Lateral"], table["AP/PA"], strict=True)
        scans.columns["view"] += ["LATERAL" if side.lower() == "lateral" else view for side, view in views]
        if name == "valid.csv":
            scans.splits = {match[1]: "test" for match in matches}
        findings.append(_read_chexpert_labels(table, uncertain))
    if absent := set(scans.patients) - set(directories):
        print(f"{len(absent):,} patients have no image directory under {base}; unpack every batch there")
    scans.findings = {name: np.concatenate([part[name] for part in findings]) for name in CHEXPERT_FINDINGS}
    return scans


def read_mimic(root: Path, uncertain: float) -> ScanRecords:
    metadata = read_table(_find_file(root, "mimic-cxr-*-metadata.csv*"), ["dicom_id", "subject_id", "study_id"])
    root = metadata.path.parent
    split_table = read_table(_find_file(root, "mimic-cxr-*-split.csv*"), ["dicom_id", "split"])
    reports = read_table(_find_file(root, "mimic-cxr-*-chexpert.csv*"), ["study_id"])
    ids = metadata.read_ids("dicom_id", unique=True)
    patients, studies = metadata.read_ids("subject_id"), metadata.read_ids("study_id")
    paths = [f"{root}/files/p{p[:2]}/p{p}/s{s}/{name}.jpg" for p, s, name in zip(patients, studies, ids, strict=True)]

    day = np.array(metadata.convert_column("StudyDate", lambda cell: date.fromisoformat(cell).toordinal()))
    clock = metadata.read_numbers("StudyTime", required=True)  # 80556.875 is 08:05:56.875
    seconds = clock // 10000 * 3600 + clock // 100 % 100 * 60 + clock % 100
    ms = np.rint(seconds * 1000)
    times = Times(day * DAY + ms, day, ms, CALENDAR)

    views = metadata["ViewPosition"]
    if "ViewCodeSequence_CodeMeaning" in metadata:
        lateral = is_lateral(metadata["ViewCodeSequence_CodeMeaning"]) & ~is_lateral(views)
        views = ["LATERAL" if is_lateral_view else view for view, is_lateral_view in zip(views, lateral, strict=True)]
    scans = ScanRecords(ids, patients, paths, times, columns={"view": views})
    split = dict(zip(split_table["dicom_id"], splits.read_splits(split_table), strict=True))
    scans.splits = splits.group_by_patient(patients, [split.get(name, "") for name in ids], "split", split_table.path)
    report = {study: row for row, study in enumerate(reports["study_id"])}
    rows = [report.get(study, -1) for study in studies]  # a study without a report takes the NaN appended below
    scans.findings = {name: np.append(y, np.nan)[rows] for name, y in _read_chexpert_labels(reports, uncertain).items()}
    return scans


def join_mimic_iv(root: Path, scans: ScanRecords) -> dict[str, EventRecords]:
    """Set each scan's stay and `ed`, and return the events."""
    scans.splits = {}  # the official test split has 293 patients, selected for their findings
    admissions, transfers = _read_mimic_table(root, "hosp/admissions"), _read_mimic_table(root, "hosp/transfers")
    if set(admissions["patient_id"]).isdisjoint(scans.patients):
        raise InputError(f"no subject_id of {admissions.path} has a scan; --mimic-iv must match --root")

    # An admission begins at registration in the emergency department, if that came first.
    admitted = _read_milliseconds(admissions, "admittime")
    start = np.fmin(_read_milliseconds(admissions, "edregtime"), admitted)
    end = _read_milliseconds(admissions, "dischtime")
    admission = _find_spanning_rows(scans, admissions, np.argsort(admitted), start, end)
    in_ed = np.flatnonzero([kind == "ED" for kind in transfers["eventtype"]])
    start, end = _read_milliseconds(transfers, "intime"), _read_milliseconds(transfers, "outtime")
    visit = _find_spanning_rows(scans, transfers, in_ed, start, end)

    # A visit that led to no admission is a separate stay, with no events. Row -1 takes the blank at the end.
    visits = zip(transfers["stay_id"], transfers["transfer_id"], strict=True)
    stay_of_visit = [stay or f"ed{transfer}" for stay, transfer in visits] + [""]
    stay_of_admission = admissions["stay_id"] + [""]
    scans.stays = [stay_of_admission[i] or stay_of_visit[j] for i, j in zip(admission, visit, strict=True)]
    scans.ed = np.array(visit) >= 0

    died = admissions.read_flags("hospital_expire_flag", required=True) == 1
    icu = _read_mimic_table(root, "icu/icustays")
    events = {
        "icu": _extract_mimic_events(icu, "intime", np.ones(len(icu), bool)),
        "intubation": _read_intubations(_read_mimic_table(root, "icu/procedureevents"), icu, transfers, scans),
        "mortality": _read_deaths(admissions, died, _read_mimic_table(root, "hosp/patients")),
        "discharge": _extract_mimic_events(admissions, "dischtime", ~died),
    }
    return {name: records for name, records in events.items() if records.patients}


def _read_intubations(procedures: Table, icu: Table, transfers: Table, scans: ScanRecords) -> EventRecords:
    """Return the intubations. Procedures are charted only in intensive care, so one that precedes it is charted late.

    A scan may follow such an intubation, unless the patient went to a ward or PACU after the scan.
    """
    procedures = procedures.filter_rows([item in (INTUBATION, VENTILATION) for item in procedures["itemid"]])
    is_unit = [kind in ("admit", "transfer") for kind in transfers["eventtype"]]
    arrivals, unit_arrivals = _group_times(icu, "intime"), _group_times(transfers.filter_rows(is_unit), "intime")
    is_intubation = [item == INTUBATION for item in procedures["itemid"]]
    intubations = _group_times(procedures.filter_rows(is_intubation), "starttime")

    unordered_from = {}  # by admission
    for admission, starts in _group_times(procedures, "starttime").items():
        start, icu_times = min(starts), arrivals[admission]
        is_at_arrival = start < min(icu_times, default=-np.inf) or any(abs(start - ms) <= HOUR for ms in icu_times)
        if is_at_arrival and min(intubations[admission], default=np.inf) > start + HOUR:
            ward_times = [ms for ms in unit_arrivals[admission] if ms < start and ms not in icu_times]
            unordered_from[admission] = max(ward_times, default=-np.inf)
    records = _extract_mimic_events(procedures, "starttime", np.ones(len(procedures), bool))
    records.may_precede = get_scan_times(scans).ms >= [unordered_from.get(stay, np.inf) for stay in scans.stays or []]
    return records


def _group_times(table: Table, column: str) -> dict[str, list[float]]:
    """Return the times in `column` for each admission, in milliseconds."""
    times = defaultdict(list)
    for admission, ms in zip(table["stay_id"], _read_milliseconds(table, column), strict=True):
        times[admission].append(ms)
    return times


def _read_deaths(admissions: Table, died: np.ndarray, patients: Table) -> EventRecords:
    """Return the deaths, at `deathtime` or else on `patients.dod`, which also covers deaths outside the hospital."""
    dates = read_times(patients, "dod")
    has_time = died & ~np.isnan(_read_milliseconds(admissions, "deathtime"))
    timed_patients = list(compress(admissions["patient_id"], has_time))
    use_date = ~np.isnan(dates.ms) & ~np.isin(patients["patient_id"], timed_patients)
    dated = extract_events(patients, np.flatnonzero(use_date), dates, by_stay=False)
    last_stays = dict(compress(zip(admissions["patient_id"], admissions["stay_id"], strict=True), died))
    dated.stays = [last_stays.get(patient, "") for patient in dated.patients]

    has_no_date = ~np.isin(admissions["patient_id"], dated.patients)
    records = _extract_mimic_events(admissions, "deathtime", died & has_no_date)
    records.extend(dated)
    return records


def _extract_mimic_events(table: Table, column: str, mask: np.ndarray) -> EventRecords:
    return extract_events(table, np.flatnonzero(mask), read_times(table, column), by_stay=True)


def _read_mimic_table(root: Path, name: str) -> Table:
    return read_table(_find_file(root, f"{name}.csv*"), ["patient_id"], MIMIC_RENAMES)


def _read_milliseconds(table: Table, column: str) -> np.ndarray:
    return read_times(table, column).ms


def _find_spanning_rows(
    scans: ScanRecords, table: Table, rows: np.ndarray, start: np.ndarray, end: np.ndarray
) -> list[int]:
    """Return for each scan the first of `rows` that belongs to its patient and spans its time, or -1."""
    patient_rows, patients = defaultdict(list), table["patient_id"]
    for row in rows:
        patient_rows[patients[row]].append(row)
    scan_times = zip(scans.patients, get_scan_times(scans).ms, strict=True)
    return [
        next((row for row in patient_rows[patient] if start[row] <= ms <= end[row]), -1) for patient, ms in scan_times
    ]
