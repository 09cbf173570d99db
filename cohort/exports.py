"""Read a hospital's export: a scans table or a DICOM directory, an events table, and a patients table."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from cohort import conditions, outcomes, splits, timeline
from cohort.labels import ADVERSE, OTHER_EVENTS, OTHER_MODALITIES, is_radiograph_modality, normalize_event_name
from cohort.manifest import ID_COLUMNS, read_scan_ids
from cohort.outcomes import ColumnFormats
from cohort.timeline import EventRecords, ScanRecords
from utils.cli import InputError
from utils.tables import MISSING_TOKENS, REDCAP_COLUMN, SENTINELS, Table, read_table, to_snake_case
from utils.times import Times, join_date_and_time

PARSED_COLUMNS = ("scan_id", "patient_id", "path", "time", "split", "fold", "ed", "stay_id", "view")
SCAN_COLUMNS = ("scan_id", "path", "time", "hours", "ed")  # in a patients table, these get the prefix patient_
VIEW_COLUMNS = ("view", "view_position", "projection")
END_EVENTS = ("discharge", "mortality", "censored")
SCAN_TIME_SENTINELS = [code for code in SENTINELS if code not in (-1, -9, 99)]  # those are ordinary scan offsets


@dataclass
class Export:
    """An export consists of these files, and of the flags of prepare.py that describe them."""

    scans: Path
    events: Path | None = None
    patients: Path | None = None
    image_root: Path | None = None
    columns: Sequence[str] = ()
    where: Sequence[str] = ()
    na_values: Sequence[str] = ()
    time_format: str | None = None


def read_export(export: Export, adverse: Sequence[str]) -> tuple[ScanRecords, dict[str, EventRecords]]:
    event_names = list(dict.fromkeys([*adverse, *ADVERSE, *OTHER_EVENTS, "admission"]))
    renames, formats = _parse_columns(export.columns, event_names, export.time_format)
    tables, excluded = _open_tables(export, renames)
    _check_renames(tables, renames, event_names)
    _apply_na_values(list(tables.values()), export.na_values, renames, event_names)
    scan_table, patient_table = tables["scans"], tables.get("patients")
    if patient_table is not None and export.scans.samefile(patient_table.path):  # its outcomes are read once
        outcome_columns = outcomes.list_outcome_columns(scan_table, event_names)
        scan_table = scan_table.replace_columns(scan_table.drop_columns(*outcome_columns))

    # An excluded row, such as a CT's, can still record an outcome, or that the event has happened by its time.
    kept = _select_scans(scan_table, patient_table, export, renames, excluded)
    scan_table = _copy_outcomes_to_kept_rows(scan_table, kept, event_names) if not all(kept) else scan_table
    order_columns = outcomes.list_order_columns(scan_table, event_names)
    order_rows = _find_order_rows(scan_table, kept, order_columns.values()) if not all(kept) else kept
    order_table = join_date_and_time(scan_table.filter_rows(order_rows), export.time_format)
    times, kept = _read_scan_times(order_table, export, formats), list(compress(kept, order_rows))
    scan_table = order_table.filter_rows(kept)
    scans = _read_scans(scan_table, export, times.select_rows(np.flatnonzero(kept)))
    scans.excluded = excluded

    sources = [outcomes.read_outcomes(scan_table, scans, bool(scans.stays), event_names, formats)]
    renamed_outcomes = formats.sources.keys() & outcomes.list_outcome_columns(scan_table, event_names)
    scans.columns = Table(export.scans, scans.columns).drop_columns(*renamed_outcomes, *order_columns.values())
    if "events" in tables:
        sources.append(_read_events(tables["events"], scans, scan_table, event_names, formats))
    if patient_table is not None:
        sources.append(_join_patients(patient_table, scans, scan_table, event_names, formats))
    events = _combine_sources(sources)
    for name, column in order_columns.items():
        events[name] = outcomes.apply_order_column(order_table, column, times.ms, kept, events.get(name))

    has_times = "time" in scan_table or any(np.isfinite(records.times.ms).any() for records in events.values())
    if export.time_format and not has_times:
        raise InputError(f"--time-format: {export.scans} has no column time; name it with --columns time=COLUMN")
    return scans, events


def _combine_sources(sources: Sequence[dict[str, EventRecords]]) -> dict[str, EventRecords]:
    events: dict[str, EventRecords] = {}
    for source in sources:
        if name := next((name for name in source if name in events), None):
            files = f"{events[name].source} and {source[name].source}"
            raise InputError(f"both {files} give {name}; rename one of the columns with --columns")
        events |= source
    return events


def _parse_columns(
    pairs: Sequence[str], event_names: Sequence[str], time_format: str | None
) -> tuple[list[tuple[str, str]], ColumnFormats]:
    """Parse --columns into (canonical name, source name) pairs, and the formats that follow a colon."""
    sources: dict[str, str] = {}  # by canonical name; a second column of an event is named EVENT=COLUMN
    renames, tokens, time_columns, event_sources = [], {}, {}, set[str]()
    for pair in dict.fromkeys(pairs):
        name, _, source = pair.partition("=")
        if not name or not source:
            raise InputError(f"--columns {pair}: expected NAME=COLUMN, as in patient_id=mrn")
        is_outcome = normalize_event_name(name) in event_names
        match = re.fullmatch(r"(.+):(time|[^:/]+(?=/))(?:/([^:]*))?", source) if is_outcome or name == "time" else None
        source, yes_text, no_text = match.groups() if match else (source, None, None)
        if is_outcome and not match and source in event_sources:
            raise InputError(f"--columns {pair}: '{source}' can have only one event, unless each has :YES/NO or :time")
        if is_outcome and name in sources:
            name = f"{name}={source}"
        event_sources |= {source} if is_outcome else set()
        sources[name] = source
        renames.append((name, source))
        yes, no = ([token.strip() for token in (text or "").casefold().split(",")] for text in (yes_text, no_text))
        if yes_text == "time":
            time_columns[name] = no
        elif yes_text and is_outcome:
            tokens[name] = dict.fromkeys(yes, 1.0) | dict.fromkeys(no, 0.0)
    return renames, ColumnFormats(sources, tokens, time_columns, time_format)


def _open_tables(export: Export, renames: Sequence[tuple[str, str]]) -> tuple[dict[str, Table], Counter[str]]:
    """Return the tables by flag name, and the number of skipped files by reason if --scans is a directory."""
    tables, skipped = {}, Counter[str]()
    if export.scans.is_dir():
        from cohort.image_files import index_dicom_directory  # imported here because it imports torch

        tables["scans"], skipped, _ = index_dicom_directory(export.scans)
    else:
        tables["scans"] = read_table(export.scans, ["path", "patient_id"], renames)
    if export.events:
        tables["events"] = read_table(export.events, ["patient_id", "event", "time"], renames)
    if export.patients:
        tables["patients"] = read_table(export.patients, ["patient_id"], renames)
    return tables, skipped


def _check_renames(tables: dict[str, Table], renames: Sequence[tuple[str, str]], event_names: Sequence[str]) -> None:
    for name, source in renames:
        flags = {flag for flag, table in tables.items() if (name, source) in table.renamed}
        if outcomes.get_event_name(name) in event_names:
            flags.discard("events")
        elif name.startswith("after_") and normalize_event_name(name.removeprefix("after_")) in event_names:
            flags &= {"scans"}
        if not flags:
            raise InputError(f"--columns: no table that can hold {name.partition('=')[0]} has a column '{source}'")


def _find_column(table: Table, name: str, renames: Sequence[tuple[str, str]]) -> str | None:
    """Return the table's column that a flag refers to, by its name in the file or its canonical name."""
    names = [canonical for canonical, source in renames if to_snake_case(source) == to_snake_case(name)] + [name]
    return next((name for name in names if name in table), None)


def _apply_na_values(
    tables: Sequence[Table], na_values: Sequence[str], renames: Sequence[tuple[str, str]], event_names: Sequence[str]
) -> None:
    """Blank the cells that --na-values lists. In an outcome column a blank means no event, so they become unknown."""
    for declaration in na_values:
        name, _, value = declaration.rpartition("=")
        if name:
            targets = [(table, key) for table in tables if (key := _find_column(table, name, renames))]
        else:  # 99 or 999 may well be an id
            exempt = ID_COLUMNS if value.isdigit() else ()
            targets = [(table, column) for table in tables for column in table.drop_columns(*exempt)]
        if not targets:
            raise InputError(f"--na-values {declaration}: no table has a column '{name}'")
        for table, column in targets:
            cells = table[column] if name else table.columns[column]
            if any(mask := conditions.find_matching_cells(cells, [value])):
                print(f"{table.path}: {sum(mask):,} cells of {column} are {value}, and are read as missing")
                missing = "unknown" if outcomes.get_event_name(column) in event_names else ""
                cells[:] = [missing if matches else cell for cell, matches in zip(cells, mask, strict=True)]


def _select_scans(
    table: Table,
    patient_table: Table | None,
    export: Export,
    renames: Sequence[tuple[str, str]],
    excluded: Counter[str],
) -> list[bool]:
    """Return the mask of radiographs that meet every --where condition. Each other row is added to `excluded` once."""
    if not len(table):
        raise InputError(f"{table.path}: a header, but no scans")
    masks = []
    for condition in export.where:
        name, operator, text = match.groups() if (match := conditions.CONDITION.fullmatch(condition)) else [""] * 3
        source = table if patient_table is None or _find_column(table, name, renames) else patient_table
        if not (column := _find_column(source, name, renames)):
            raise InputError(f"--where {condition}: expected COLUMN=VALUE, with a column of --scans or --patients")
        if operator in conditions.COMPARISONS:
            mask = conditions.compare_values(source, column, operator, text.strip(), export.time_format)
        else:
            mask = conditions.match_values(source, column, text)
        if source is not table:
            keys, scan_keys = _get_join_keys(source, table)
            selected = set(compress(keys, mask))
            mask = [key in selected for key in scan_keys]
        masks.append((f"not selected by --where {name.strip()}", np.array(mask) ^ (operator == "!=")))
    if "modality" in table:
        masks.append((OTHER_MODALITIES, np.array(table.convert_column("modality", is_radiograph_modality))))

    kept = np.ones(len(table), bool)
    for reason, is_selected in masks:
        if count := int((kept & ~is_selected).sum()):
            excluded[reason] += count
        kept &= is_selected
    if not kept.any():
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in excluded.items())
        raise InputError(f"{table.path}: every row is excluded ({reasons})")
    return kept.tolist()


def _copy_outcomes_to_kept_rows(table: Table, kept: Sequence[bool], event_names: Sequence[str]) -> Table:
    """Copy an outcome that only a patient's excluded rows record, such as a CT's row, to the rows that are kept."""
    keys = timeline.read_stay_keys(table, by_stay="stay_id" in table)
    columns = dict(table.columns)
    for name in outcomes.list_outcome_columns(table, event_names):
        filled = [row for row, cell in enumerate(table[name]) if cell.lower() not in MISSING_TOKENS]
        recorded = {keys[row] for row in filled if kept[row]}
        copied = {keys[row]: table[name][row] for row in filled if keys[row] not in recorded}
        columns[name] = [copied.get(key, cell) for key, cell in zip(keys, table[name], strict=True)]
    return table.replace_columns(columns)


def _find_order_rows(table: Table, kept: Sequence[bool], order_columns: Iterable[str]) -> list[bool]:
    """Return the mask of the `kept` rows, and of their patients' other rows that have an after_EVENT value."""
    patients = set(compress(table["patient_id"], kept))
    has_value = [[cell.lower() not in MISSING_TOKENS for cell in table[column]] for column in order_columns]
    return (np.any([kept, *has_value], 0) & [patient in patients for patient in table["patient_id"]]).tolist()


def _read_scan_times(table: Table, export: Export, formats: ColumnFormats) -> Times:
    if "time" not in table:
        return timeline.make_missing_times(len(table))
    formats = formats._replace(time_format=None) if export.scans.is_dir() else formats
    return outcomes.read_time_column(table, "time", formats, SCAN_TIME_SENTINELS)


def _read_scans(table: Table, export: Export, times: Times) -> ScanRecords:
    scans = ScanRecords(read_scan_ids(table), table.read_join_ids("patient_id"), table.read_paths(export.image_root))
    scans.from_dicom = export.scans.is_dir()
    scans.times = None if np.isnan(times.ms).all() else times
    _add_splits_and_folds(scans, table)
    if "stay_id" in table:
        scans.stays = table.read_join_ids("stay_id")
    if "ed" in table:
        scans.ed = table.read_flags("ed", required=True) == 1
    scans.columns = table.drop_columns(*PARSED_COLUMNS)
    if views := [name for name in VIEW_COLUMNS if name in table]:
        scans.columns["view"] = table[views[0]]
    return scans


def _add_splits_and_folds(scans: ScanRecords, table: Table) -> None:
    """Add the splits and folds that `table` assigns to its patients. Reject conflicts with earlier assignments."""
    for name, read, assigned in (("split", splits.read_splits, scans.splits), ("fold", splits.read_folds, scans.folds)):
        if name in table:
            patients, values = [*assigned, *table["patient_id"]], [*assigned.values(), *read(table)]
            given = splits.group_by_patient(patients, values, name, table.path)
            assigned |= {patient: given[patient] for patient in scans.patients if patient in given}


def _get_join_keys(table: Table, scan_table: Table) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Return the keys of the table's rows and of the scans, after checking that both write their ids alike."""
    by_stay = "stay_id" in table and "stay_id" in scan_table
    names = ["patient_id", "stay_id"] if by_stay else ["patient_id"]
    for name in names:
        table.read_join_ids(name)
        table.check_id_spelling(name, scan_table[name], "the scans")
        _check_id_encoding(table, scan_table, name)
    keys, scan_keys = timeline.read_stay_keys(table, by_stay), timeline.read_stay_keys(scan_table, by_stay)
    if set(scan_keys).isdisjoint(keys):
        raise InputError(
            f"no row of {table.path} matches a scan's {' and '.join(names)}: the ids differ, or it has no rows"
        )
    return keys, scan_keys


def _check_id_encoding(table: Table, scan_table: Table, name: str) -> None:
    """Reject an id that fails to join because a legacy encoding was read as Windows-1252, or saved it with '?'."""

    def find_unmatched(ids: list[str], other_ids: list[str]) -> list[str]:
        return sorted(text for text in set(ids) - set(other_ids) if "?" in text or not text.isascii())

    ids, scan_ids = find_unmatched(table[name], scan_table[name]), find_unmatched(scan_table[name], table[name])
    has_one_legacy_file = [table.encoding, scan_table.encoding].count("cp1252") == 1
    if ids and scan_ids and (has_one_legacy_file or "?" in "".join(ids + scan_ids)):
        message = f"matches no scan, and '{scan_ids[0]}' no row: the files' encodings differ; save both as UTF-8"
        raise table.make_error(table[name].index(ids[0]), name, message)


def _print_unmatched_rows(table: Table, keys: Sequence[tuple[str, str]], scan_keys: set[tuple[str, str]]) -> None:
    if unmatched := sum(key not in scan_keys for key in keys):
        print(f"{table.path}: {unmatched:,} of {len(keys):,} rows belong to patients or stays without a scan")


def _read_events(
    table: Table, scans: ScanRecords, scan_table: Table, event_names: Sequence[str], formats: ColumnFormats
) -> dict[str, EventRecords]:
    def parse_event(cell: str) -> str:
        if normalize_event_name(cell) not in event_names:
            raise ValueError(f"is unknown; the events are {', '.join(event_names)} (or name others with --adverse)")
        return normalize_event_name(cell)

    names = np.array(table.convert_column("event", parse_event))
    if "time" not in scan_table:
        raise InputError(
            f"the scans have no column time to compare with {table.path}; name it with --columns time=NAME"
        )
    by_stay = "stay_id" in table
    if by_stay != bool(scans.stays):
        raise InputError(f"only one of the scans and {table.path} has stay_id; give it in both or in neither")
    keys, scan_keys = _get_join_keys(table, scan_table)
    _print_unmatched_rows(table, keys, set(scan_keys))
    sentinels = [code for code in SENTINELS if code != 99]
    times = outcomes.read_time_column(join_date_and_time(table, formats.time_format), "time", formats, sentinels)
    if untimed := np.isnan(times.ms).sum():
        print(f"{table.path}: {untimed:,} events have no time; labels that depend on it are blank")

    # Where nearly every stay has an end event, a patient without rows is missing from the export, and not event-free.
    listed = set(keys)
    ended_keys = {key for key, name in zip(keys, names, strict=True) if name in END_EVENTS}
    is_exhaustive = bool("discharge" in names and 10 * len(ended_keys) >= 9 * len(listed))
    unlisted = np.array([key not in listed for key in scan_keys])
    meaning = "their labels are blank, as nearly all others have an end event" if is_exhaustive else "they had no event"
    unit = "stays" if by_stay else "patients"
    print(f"{table.path}: {len(set(scan_keys) - listed):,} of {len(set(scan_keys)):,} {unit} have no row; {meaning}")

    events = {}
    for name in filter(names.__contains__, event_names):
        records = events[name] = timeline.extract_events(table, np.flatnonzero(names == name), times, by_stay)
        records.unknown, records.exhaustive = unlisted & is_exhaustive, is_exhaustive
    return events


def _join_patients(
    table: Table, scans: ScanRecords, scan_table: Table, event_names: Sequence[str], formats: ColumnFormats
) -> dict[str, EventRecords]:
    """Add the table's other columns to `scans`, and return its events."""
    keys, scan_keys = _get_join_keys(table, scan_table)
    _print_unmatched_rows(table, keys, set(scan_keys))
    if absent := set(scan_keys) - set(keys):
        print(f"{table.path}: {len(absent):,} patients or stays with scans have no row; its columns are blank for them")
    _add_splits_and_folds(scans, table)

    scan_columns, reserved = Table(table.path, scans.columns), Table(table.path, dict.fromkeys(SCAN_COLUMNS, []))
    outcome_columns = outcomes.list_outcome_columns(table, event_names)
    for name, cells in table.drop_columns("patient_id", "stay_id", "split", "fold", *outcome_columns).items():
        values = _merge_column(table.replace_columns({"patient_id": table["patient_id"], name: cells}), name, keys)
        joined = [values.get(key, "") for key in scan_keys]
        if all(scan_columns.columns[key] != joined for key in scan_columns.find_columns(name)):
            scans.columns[f"patient_{name}" if name in scan_columns or name in reserved else name] = joined
    return outcomes.read_outcomes(table, scans, "stay_id" in table and bool(scans.stays), event_names, formats)


def _merge_column(table: Table, name: str, keys: Sequence[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Return each key's value in a column. Missing values are skipped, and two different values are rejected."""
    cells, rows = table[name], dict[tuple[str, str], int]()
    for row, key in enumerate(keys):
        first = rows.setdefault(key, row)
        if cells[row] == cells[first] or cells[row].lower() in MISSING_TOKENS or REDCAP_COLUMN.fullmatch(name):
            continue
        if cells[first].lower() not in MISSING_TOKENS:
            raise outcomes.make_conflict_error(table, name, row, first)
        rows[key] = row
    return {key: cells[row] for key, row in rows.items()}
