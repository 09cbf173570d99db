"""Read a hospital's export: a scans table or a DICOM directory, an events table, and a patients table."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from cohort import clinical, splits, timeline
from cohort.labels import ADVERSE, OTHER_EVENTS, OTHER_MODALITIES, is_radiograph_modality, normalize_event_name
from cohort.manifest import ID_COLUMNS, read_scan_ids
from cohort.timeline import Cohort, EventRecords, Key
from utils import tables, times
from utils.cli import InputError
from utils.tables import BOOLEAN_TOKENS, MISSING_TOKENS, NUMBER, SENTINELS, Table, match_names, to_snake_case
from utils.times import Times, reduce_by_group

REQUIRED_COLUMNS = dict(scans=["path", "patient_id"], events=["patient_id", "event", "time"], patients=["patient_id"])
PARSED_COLUMNS = ("scan_id", "patient_id", "path", "time", "split", "fold", "ed", "stay_id", "view")
SCAN_COLUMNS = ("scan_id", "path", "time", "hours", "ed")  # in a patients table, these get the prefix patient_
VIEW_COLUMNS = ("view", "view_position", "projection")
END_EVENTS = ("discharge", "mortality", "censored")
STAY_EVENTS = ("admission", "discharge", "censored")  # every patient may have one, at any offset
FLAG_TOKENS = BOOLEAN_TOKENS | {"1": 1.0, "1.0": 1.0, "0": 0.0, "0.0": 0.0}
CONDITION = re.compile(r"([^=]+?)(!=|<=|>=|=|[<>](?!.*=))(.*)")  # in 'BMI>30=Y', the column's name holds the >
TOTAL_ROW = re.compile(r"(grand |sub)?totals?:?", re.I)  # the sum of a 0/1 column would be parsed as a time
COMPARISONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


class Schema:
    """This holds what --columns, --adverse and --time-format declare. Columns are keyed by their canonical names."""

    def __init__(self, pairs: Sequence[str], adverse: Sequence[str], time_format: str | None) -> None:
        self.event_names = list(dict.fromkeys([*adverse, *ADVERSE, *OTHER_EVENTS, "admission"]))
        self.time_format = time_format
        self.renames: list[tuple[str, str]] = []  # a second column of one event is named EVENT=COLUMN
        self.tokens: dict[str, dict[str, float]] = {}  # from NAME=COLUMN:YES/NO: lower-case tokens to 1 and 0
        self.time_columns: dict[str, list[str]] = {}  # from NAME=COLUMN:time[/NO]: the values for no
        for pair in dict.fromkeys(pairs):
            name, _, source = pair.partition("=")
            if not name or not source:
                raise InputError(f"--columns {pair}: expected NAME=COLUMN, as in patient_id=mrn")
            is_outcome = bool(self.find_event(name))
            match = (is_outcome or name == "time") and re.fullmatch(r"(.+):(time|[^:/]+(?=/))(?:/([^:]*))?", source)
            source, yes_text, no_text = match.groups("") if match else (source, "", "")
            if is_outcome and not match and any(self.find_event(new) and old == source for new, old in self.renames):
                raise InputError(f"--columns {pair}: '{source}' can have only one event, unless with :YES/NO or :time")
            name = f"{name}={source}" if is_outcome and name in dict(self.renames) else name
            self.renames.append((name, source))
            yes, no = ([token.strip() for token in text.casefold().split(",")] for text in (yes_text, no_text))
            if yes_text == "time":
                self.time_columns[name] = no
            elif yes_text:
                self.tokens[name] = dict.fromkeys(yes, 1.0) | dict.fromkeys(no, 0.0)

    def find_event(self, column: str, prefix: str = "") -> str:
        """Return the event of an outcome column, or with `prefix` 'after_' of an order column; '' for other columns."""
        name = to_snake_case(column.partition("=")[0])
        event = normalize_event_name(name.removeprefix(prefix))
        return event if name.startswith(prefix) and event in self.event_names else ""

    def find_column(self, table: Table, name: str) -> str | None:
        """Return the table's column that a flag refers to, by its name in the file or its canonical name."""
        names = [new for new, old in self.renames if to_snake_case(old) == to_snake_case(name)] + [name]
        return next((name for name in names if name in table), None)

    def format_flag(self, column: str, suffix: str) -> str:
        return f"--columns '{column.partition('=')[0]}={dict(self.renames).get(column, column)}:{suffix}'"


def read_export(
    paths: Mapping[str, Path], schema: Schema, where: Sequence[str], na_values: Sequence[str], image_root: Path | None
) -> Cohort:
    """Read the files of --scans and of the optional --events and --patients. `paths` is keyed by those names."""
    sources = _open_tables(paths, schema)
    _apply_na_values(list(sources.values()), na_values, schema)
    table = sources["scans"]
    if "patients" in paths and paths["scans"].samefile(paths["patients"]):  # its outcomes are read once
        table = table.replace_columns(table.drop_columns(*filter(schema.find_event, table.columns)))
    kept = _select_scans(table, sources.get("patients", table), where, schema)

    # An excluded row, such as a CT's, can still record an outcome, or that the event has happened by its time.
    table = _copy_outcomes_to_kept_rows(table, kept, schema)
    order_columns = {event: column for column in table.columns if (event := schema.find_event(column, "after_"))}
    patient = tables.encode_ids(table["patient_id"])
    is_used = np.any([kept, *(_find_filled_cells(table[column]) for column in order_columns.values())], 0)
    is_used &= np.isin(patient, patient[kept])
    order_table = times.join_date_and_time(table.filter_rows(is_used), schema.time_format)
    if paths["scans"].is_dir():
        row_times = times.read_times(order_table)
    elif "time" in table:
        row_times = _read_time_column(order_table, "time", schema, ordinary_values=(-1, -9, 99))
    else:
        row_times = times.make_missing_times(len(order_table))
    kept = kept[is_used]
    table = order_table.filter_rows(kept)

    renamed_outcomes = filter(schema.find_event, table.columns.keys() & dict(schema.renames).keys())
    columns = table.drop_columns(*PARSED_COLUMNS, *renamed_outcomes, *order_columns.values())
    if views := [name for name in VIEW_COLUMNS if name in table]:
        columns["view"] = table[views[0]]
    patients = table.read_join_ids("patient_id")
    scan_times = row_times.select_rows(np.flatnonzero(kept))
    cohort = Cohort(read_scan_ids(table), patients, table.read_paths(image_root), scan_times, columns)
    cohort.excluded = table.excluded
    cohort.stays = table.read_join_ids("stay_id") if "stay_id" in table else None
    cohort.ed = table.read_flags("ed", required=True) == 1 if "ed" in table else None
    _add_splits_and_folds(cohort, table)
    _add_outcomes(cohort, table, schema)
    if "events" in paths and "time" not in table:
        raise InputError(f"--events needs a column time in {table.path}; name it with --columns time=NAME")
    for flag, join in (("events", _join_events), ("patients", _join_patients)):
        if flag in sources:
            keys, scan_keys = _get_join_keys(sources[flag], table)
            if count := len(keys) - sum(map(set(scan_keys).__contains__, keys)):
                print(f"{paths[flag]}: {count:,} of {len(keys):,} rows belong to patients or stays without a scan")
            join(cohort, sources[flag], keys, scan_keys, schema)
    for name, column in order_columns.items():
        cohort.events[name] = _apply_order_column(order_table, column, row_times.ms, kept, cohort.events.get(name))

    has_times = "time" in table or any(np.isfinite(records.times.ms).any() for records in cohort.events.values())
    if schema.time_format and not has_times:
        raise InputError(f"--time-format: {table.path} has no column time; name it with --columns time=COLUMN")
    return cohort


def _open_tables(paths: Mapping[str, Path], schema: Schema) -> dict[str, Table]:
    sources = {}
    for flag, path in paths.items():
        if flag == "scans" and path.is_dir():
            from cohort.image_files import read_dicom_table  # imported here because it imports torch

            sources[flag], _ = read_dicom_table(path)
        else:
            sources[flag] = tables.read_table(path, REQUIRED_COLUMNS[flag], schema.renames)
    for name, source in schema.renames:
        flags = {flag for flag, table in sources.items() if (name, source) in table.renamed}
        flags -= {"events"} if schema.find_event(name) else set()
        if not flags or (schema.find_event(name, "after_") and "scans" not in flags):
            raise InputError(f"--columns: no table that can hold {name.partition('=')[0]} has a column '{source}'")
    return sources


def _find_filled_cells(cells: Sequence[str]) -> np.ndarray:
    return np.array([cell.lower() not in MISSING_TOKENS for cell in cells], bool)


def _find_matching_cells(cells: Sequence[str], values: Sequence[str]) -> np.ndarray:
    """Return the mask of `cells` that equal one of `values`, where -1 equals -1.0 and 'COVID.' equals 'covid'."""
    folded = {text: unicodedata.normalize("NFKC", text).strip().casefold() for text in {*cells, *values}}
    forms = {text: re.sub(r"(?<=\w)([.,]0+|\.)$", "", form) for text, form in folded.items()}
    expected = {forms[value] for value in values}
    return np.array([forms[cell] in expected for cell in cells], bool)


def _apply_na_values(sources: Sequence[Table], na_values: Sequence[str], schema: Schema) -> None:
    """Blank the cells that --na-values lists. In an outcome column a blank means no event, so they become unknown."""
    for declaration in na_values:
        name, _, value = declaration.rpartition("=")
        if name:
            targets = [(table, key) for table in sources if (key := schema.find_column(table, name))]
        else:
            exempt = ID_COLUMNS if value.isdigit() else ()  # 99 or 999 may well be an id
            targets = [(table, column) for table in sources for column in table.drop_columns(*exempt)]
        if not targets:
            raise InputError(f"--na-values {declaration}: no table has a column '{name}'")
        for table, column in targets:
            cells = table[column] if name else table.columns[column]
            if (mask := _find_matching_cells(cells, [value])).any():
                print(f"{table.path}: {mask.sum():,} cells of {column} are {value}, and are read as missing")
                cells[:] = np.where(mask, "unknown" if schema.find_event(column) else "", np.array(cells, object))


def _select_scans(table: Table, patient_table: Table, where: Sequence[str], schema: Schema) -> np.ndarray:
    """Return the mask of radiographs that meet every --where condition. Count the other rows in `table.excluded`."""
    if not len(table):
        raise InputError(f"{table.path}: a header, but no scans")
    masks = []
    for condition in where:
        name, operator, text = match.groups() if (match := CONDITION.fullmatch(condition)) else [""] * 3
        source = table if schema.find_column(table, name) else patient_table
        if not (column := schema.find_column(source, name)):
            raise InputError(f"--where {condition}: expected COLUMN=VALUE, with a column of --scans or --patients")
        if operator in COMPARISONS:
            mask = COMPARISONS[operator](_subtract_limit(source, column, text.strip(), schema.time_format), 0)
        else:
            mask = _match_listed_values(source, column, text)
        if source is not table:
            keys, scan_keys = _get_join_keys(source, table)
            mask = tables.get_membership_mask(scan_keys, set(compress(keys, mask)))
        masks.append((f"not selected by --where {name.strip()}", mask ^ (operator == "!=")))
    if "modality" in table:
        masks.append((OTHER_MODALITIES, np.array(table.convert_column("modality", is_radiograph_modality))))

    kept = np.ones(len(table), bool)
    for reason, is_selected in masks:
        table.excluded += Counter({reason: int((kept & ~is_selected).sum())})
        kept &= is_selected
    if not kept.any():
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in table.excluded.items())
        raise InputError(f"{table.path}: every row is excluded ({reasons})")
    return kept


def _match_listed_values(table: Table, column: str, text: str) -> np.ndarray:
    """Return the mask of cells that equal one of the comma-separated values in `text`, or else the whole of it."""
    values = next(csv.reader([text], skipinitialspace=True)) or [""]
    absent = list(compress(values, ~_find_matching_cells(values, table[column])))
    mask = _find_matching_cells(table[column], [text] if absent else values)
    if not mask.any():
        examples = ", ".join(repr(cell[:40]) for cell, _ in Counter(table[column]).most_common(5))
        hint = f"its values include {examples}. Put a value that has a comma in double quotes"
        raise InputError(f"--where: no row of {table.path} matches {column} '{absent[0]}'; {hint}")
    return mask


def _subtract_limit(table: Table, column: str, text: str, time_format: str | None) -> np.ndarray:
    """Return each cell minus the number or time in `text`; NaN for a missing value."""
    limit = Table(Path("--where"), {column: [text]}, [1])
    if NUMBER.fullmatch(text):
        difference = table.read_numbers(column) - limit.read_numbers(column)
        clinical.check_measurements(table, column)
        return difference
    if not times.TIMESTAMP.fullmatch(text) or time_format in times.UNITS:
        raise InputError(f"--where compares {column} with '{text}'; expected a number, or a date for calendar times")
    pair = [times.read_times(source, column, time_format) for source in (limit, table)]
    return times.compute_hours_between(*(pair if pair[0].kind == pair[1].kind else map(Times.drop_utc_offsets, pair)))


def _copy_outcomes_to_kept_rows(table: Table, kept: np.ndarray, schema: Schema) -> Table:
    """Copy an outcome that only a patient's excluded rows record, such as a CT's row, to the rows that are kept."""
    keys = timeline.read_stay_keys(table, by_stay="stay_id" in table)
    columns = dict(table.columns)
    for name in filter(schema.find_event, table.columns):
        cells = list(zip(keys, table[name], strict=True))
        filled = _find_filled_cells(table[name])
        recorded = set(compress(keys, filled & kept))
        copied = {key: cell for key, cell in compress(cells, filled) if key not in recorded}
        columns[name] = [copied.get(key, cell) for key, cell in cells]
    return table.replace_columns(columns)


def _read_time_column(table: Table, column: str, schema: Schema, ordinary_values: Sequence[int] = ()) -> Times:
    """Parse times. Reject a number that looks like a missing-value code, unless it is declared to be a time."""
    row_times = times.read_times(table, column, schema.time_format)
    if row_times.kind == times.NUMERIC and column not in schema.time_columns:
        values = table.read_numbers(column)
        if code := tables.find_sentinel(values, [code for code in SENTINELS if code not in ordinary_values]):
            source = dict(schema.renames).get(column, column)
            hint = f"pass --na-values '{source}={code}', or {schema.format_flag(column, 'time')} if it is a time"
            hint += "" if column == "time" else f", or {schema.format_flag(column, f'time/{code}')} for no event"
            table.reject_rows(values == code, column, f"looks like a missing-value code; {hint}")
    return row_times


def _add_splits_and_folds(cohort: Cohort, table: Table) -> None:
    """Add the splits and folds that `table` assigns to its patients. Reject conflicts with earlier assignments."""
    for name, read, known in (("split", splits.read_splits, cohort.splits), ("fold", splits.read_folds, cohort.folds)):
        if name in table:
            patients = [*known, *table["patient_id"]]
            given = splits.group_by_patient(patients, [*known.values(), *read(table)], name, table.path)
            known |= {patient: given[patient] for patient in cohort.patients if patient in given}


def _add_events(cohort: Cohort, name: str, records: EventRecords) -> None:
    if (other := cohort.events.setdefault(name, records)) is not records:
        raise InputError(f"both {other.source} and {records.source} give {name}; rename one column with --columns")


def _get_join_keys(table: Table, scan_table: Table) -> tuple[list[Key], list[Key]]:
    """Return the keys of the table's rows and of the scans, after checking that both write their ids alike."""
    by_stay = "stay_id" in table and "stay_id" in scan_table
    names = ["patient_id", "stay_id"] if by_stay else ["patient_id"]
    for name in names:
        ids = set(table.read_join_ids(name))
        table.check_id_spelling(name, scan_table[name], "the scans")
        # An id fails to join if a legacy encoding was read as Windows-1252, or saved it with '?'.
        unmatched = {text for text in ids ^ set(scan_table[name]) if "?" in text or not text.isascii()}
        has_one_legacy_file = [table.encoding, scan_table.encoding].count("cp1252") == 1
        if unmatched - ids and (has_one_legacy_file or "?" in "".join(unmatched)):
            message = f"matches no scan, and '{min(unmatched - ids)}' no row: the encodings differ; save both as UTF-8"
            table.reject_cells(name, unmatched.__contains__, message)
    keys, scan_keys = (timeline.read_stay_keys(source, by_stay) for source in (table, scan_table))
    if set(scan_keys).isdisjoint(keys):
        raise InputError(f"no row of {table.path} has a scan's {' and '.join(names)}: the ids differ, or it is empty")
    return keys, scan_keys


def _join_events(cohort: Cohort, table: Table, keys: list[Key], scan_keys: list[Key], schema: Schema) -> None:
    message = f"is unknown; the events are {', '.join(schema.event_names)} (or name others with --adverse)"
    table.reject_cells("event", lambda cell: normalize_event_name(cell) not in schema.event_names, message)
    names = np.array(table.convert_column("event", normalize_event_name))
    by_stay = "stay_id" in table
    if by_stay != bool(cohort.stays):
        raise InputError(f"only one of the scans and {table.path} has stay_id; give it in both or in neither")
    row_times = _read_time_column(times.join_date_and_time(table, schema.time_format), "time", schema, [99])
    if untimed := np.isnan(row_times.ms).sum():
        print(f"{table.path}: {untimed:,} events have no time; labels that depend on it are blank")

    # Where nearly every stay has an end event, a patient without rows is missing from the export, and not event-free.
    listed = set(keys)
    exhaustive = "discharge" in names and 10 * len(set(compress(keys, np.isin(names, END_EVENTS)))) >= 9 * len(listed)
    unknown = np.array([exhaustive and key not in listed for key in scan_keys])
    meaning = "their labels are blank, as nearly all others have an end event" if exhaustive else "they had no event"
    unit = "stays" if by_stay else "patients"
    print(f"{table.path}: {len(set(scan_keys) - listed):,} of {len(set(scan_keys)):,} {unit} have no row; {meaning}")
    for name in filter(names.__contains__, schema.event_names):
        records = timeline.extract_events(table, row_times, names == name, by_stay)
        _add_events(cohort, name, replace(records, unknown=unknown, exhaustive=exhaustive))


def _join_patients(cohort: Cohort, table: Table, keys: list[Key], scan_keys: list[Key], schema: Schema) -> None:
    """Add the table's outcomes and other columns to `cohort`."""
    if absent := set(scan_keys) - set(keys):
        print(f"{table.path}: {len(absent):,} patients or stays with scans have no row; its columns are blank for them")
    _add_splits_and_folds(cohort, table)

    group = tables.encode_ids(keys)
    scan_columns = dict(cohort.columns)
    outcome_columns = filter(schema.find_event, table.columns)
    for name, cells in table.drop_columns("patient_id", "stay_id", "split", "fold", *outcome_columns).items():
        # Each key takes its first filled cell, or else its first cell.
        filled = _find_filled_cells(cells) & (not tables.REDCAP_COLUMN.fullmatch(name))
        values = {keys[row]: cells[row] for row in np.argsort(~filled, kind="stable")[::-1]}
        differs = np.array([values[key] != cell for key, cell in zip(keys, cells, strict=True)])
        column = table.replace_columns({"patient_id": table["patient_id"], name: cells})  # `name` may be ambiguous
        _reject_conflicts(column, name, group, filled & differs, filled)
        joined = [values.get(key, "") for key in scan_keys]
        if all(scan_columns[other] != joined for other in match_names(name, scan_columns)):
            cohort.columns[f"patient_{name}" if match_names(name, [*scan_columns, *SCAN_COLUMNS]) else name] = joined
    _add_outcomes(cohort, table, schema)


def _reject_conflicts(table: Table, column: str, group: np.ndarray, conflicts: np.ndarray, others: np.ndarray) -> None:
    """Raise the error for the first row in the mask `conflicts`. It cites its group's first row in `others`."""
    if conflicts.any():
        row = int(conflicts.argmax())
        line = table.lines[(others & (group == group[row])).argmax()]
        hint = "correct one of them, or give each stay a stay_id"
        raise table.make_error(row, column, f"contradicts line {line} for patient {table['patient_id'][row]}; {hint}")


def _add_outcomes(cohort: Cohort, table: Table, schema: Schema) -> None:
    """Add the events in the table's outcome columns to `cohort`. The cells of one patient or stay are merged."""
    by_stay = "stay_id" in table and bool(cohort.stays)
    keys = timeline.read_stay_keys(table, by_stay)
    group = tables.encode_ids(keys)
    merged = {}
    for name in schema.event_names:
        columns = [column for column in table.columns if schema.find_event(column) == name]
        if any(_find_filled_cells(table[column]).any() for column in columns):
            merged[name] = _merge_outcome_columns(table, columns, group, schema, np.isfinite(cohort.times.ms).any())

    for name, (status, row_times, yes_no) in merged.items():
        if name == "mortality" and "discharge" in merged and np.isnan(row_times.ms).all():
            discharge_times = merged["discharge"][1]
            rows = np.argsort(np.nan_to_num(discharge_times.ms, nan=-np.inf))
            latest_rows = dict(zip(group[rows], rows, strict=True))
            row_times = discharge_times.select_rows(np.array([latest_rows[index] for index in group]))
            if count := len(set(group[(status == "yes") & ~np.isnan(row_times.ms)])):
                hint = "if some came later, as in 30-day mortality, give the times of death or omit discharge"
                print(f"{table.path}: {count:,} deaths have no time, and are assumed to be at discharge; {hint}")
        # A blank beside another row's time is not a second record.
        is_record = ~np.isnan(row_times.ms) | np.isnan(reduce_by_group(np.fmin, row_times.ms, group))
        records = timeline.extract_events(table, row_times, is_record & (status == "yes"), by_stay)
        unknown = ~tables.get_membership_mask(cohort.get_scan_keys(by_stay), set(compress(keys, status != "unknown")))
        records = replace(records, unknown=unknown, yes_no=yes_no, exhaustive=True, is_wide_format=True)
        _add_events(cohort, name, records)
        if (censored := is_record & (status == "censored")).any():
            count = len(set(group[censored]))
            print(f"{table.path}: {count:,} patients or stays have no {name}, and are censored at the time beside it")
            _add_events(cohort, f"{name} censored", timeline.extract_events(table, row_times, censored, by_stay))


def _merge_outcome_columns(
    table: Table, columns: Sequence[str], group: np.ndarray, schema: Schema, has_scan_times: bool
) -> tuple[np.ndarray, Times, bool]:
    """Merge one event's cells by `group`.

    Return each row's status (yes, no, censored or unknown), each row's time, and `EventRecords.yes_no`.
    """
    statuses = {}
    time_columns = {}
    for column in columns:
        tokens = {cell.casefold() for cell in table[column]} - MISSING_TOKENS
        has_digits = re.search(r"\d", "".join(tokens)) and not tables.has_boolean_tokens(tokens)  # other than 0 and 1
        if tokens and (column in schema.time_columns or (has_digits and column not in schema.tokens)):
            statuses[column], time_columns[column] = _parse_times(table, column, schema, has_scan_times)
        elif tokens:
            statuses[column] = _parse_flags(table, column, tokens, schema)
    if len(time_columns) > 1:
        raise InputError(f"{table.path}: {' and '.join(time_columns)} hold times of the same event; rename one")
    time_column, row_times = next(iter(time_columns.items()), ("", times.make_missing_times(len(table))))
    has_flags = len(statuses) > len(time_columns)
    if not has_flags and (empty := set(columns) - statuses.keys()):
        raise InputError(f"{table.path}: {min(empty)} has no values, so no time can be told from a censoring; omit it")

    def find_rows(*values: str) -> np.ndarray:
        return np.asarray(np.isin(list(statuses.values()), values).any(0))

    def broadcast_to_group(mask: np.ndarray) -> np.ndarray:
        return np.isin(group, group[mask])

    is_timed = ~np.isnan(row_times.ms)
    yes = broadcast_to_group(find_rows("yes"))
    no = find_rows("no", "blank") & ~yes
    censored = broadcast_to_group(no & is_timed)
    if 2 * censored.sum() > broadcast_to_group(no).sum():  # a survival table: a duration alone implies no event
        censored = broadcast_to_group(no)
        has_flags = bool(yes.any())  # without any event, the durations still give window labels
    else:
        yes |= broadcast_to_group(is_timed) & ~censored

    is_event_row = find_rows("yes") | (is_timed & ~find_rows("no"))
    for column, status in statuses.items():
        _reject_conflicts(table, column, group, (status == "no") & yes, is_event_row)
    # In a REDCap export, each of a patient's rows is a visit or a repeated form, and may hold another event.
    is_redcap = any(name.startswith("redcap_") for name in table.columns)
    may_repeat = is_redcap and schema.find_event(time_column) != "mortality"
    first = reduce_by_group(np.fmin, row_times.ms, group)
    is_second_time = (row_times.ms > first) & (censored | (not may_repeat))
    _reject_conflicts(table, time_column, group, is_second_time, row_times.ms == first)
    unknown = broadcast_to_group(find_rows("unknown")) & ~broadcast_to_group(find_rows("no"))
    return np.select([yes, unknown, censored], ["yes", "unknown", "censored"], "no"), row_times, has_flags


def _parse_flags(table: Table, column: str, tokens: set[str], schema: Schema) -> np.ndarray:
    """Return each cell's status: yes, no, unknown, or a blank that means no unless another cell says yes."""
    values = schema.tokens.get(column, FLAG_TOKENS)
    invalid = tokens - values.keys()
    if column not in schema.tokens and not tables.has_boolean_tokens(tokens):
        invalid = invalid or tokens & {"t", "f"}
    hint = f"list the values for yes and no, as in {schema.format_flag(column, 'deceased/discharged,transferred')}"
    message = f"is not a time, a yes or a no; {hint}, or add it to --na-values"
    table.reject_cells(column, lambda cell: cell.casefold() in invalid, message)

    flags = np.array([values.get(cell.casefold(), np.nan) for cell in table[column]])
    blank = np.array([cell.casefold() in tables.BLANK_TOKENS for cell in table[column]])
    if column not in schema.tokens and 0 not in flags:
        hint = f"pass {schema.format_flag(column, ','.join(sorted(tokens)) + '/')} for no, or end it in /no for unknown"
        table.reject_rows(blank, column, f"may mean no or unknown, as no cell is a no; {hint}")
    return np.select([flags == 1, np.isnan(flags), blank], ["yes", "unknown", "blank"], "no")


def _parse_times(table: Table, column: str, schema: Schema, has_scan_times: bool) -> tuple[np.ndarray, Times]:
    """Return each cell's status and time. The status is yes, no or unknown for such a word, and '' for other cells."""
    flags = np.array([BOOLEAN_TOKENS.get(cell.casefold(), np.nan) for cell in table[column]])
    unknown = [cell.casefold() in tables.UNKNOWN_TOKENS for cell in table[column]]
    status = np.select([flags == 1, flags == 0, unknown], ["yes", "no", "unknown"], "")
    is_time = (status == "") & ~_find_matching_cells(table[column], schema.time_columns.get(column, []))
    time_cells = np.where(is_time, np.array(table[column], object), "").tolist()
    table = table.replace_columns({"patient_id": table["patient_id"], column: time_cells})

    cells = set(compress(time_cells, _find_filled_cells(time_cells)))
    is_numeric = cells and all(NUMBER.fullmatch(cell) and len(cell) < 8 for cell in cells)  # 20200314 is a date
    if is_numeric and column not in schema.time_columns:
        table.reject_cells("patient_id", TOTAL_ROW.fullmatch, "marks a row of totals, not a patient; remove the row")
        values = table.read_numbers(column)
        is_largest = values == np.nanmax(values)
        hint = f"pass {schema.format_flag(column, 'YES/NO')} with the codes for yes and no, or use --na-values"
        if not has_scan_times:
            table.reject_rows(is_largest, column, f"is not yes or no, and the scans have no times; {hint}")
        if schema.find_event(column) not in STAY_EVENTS and _is_status_code_column(values):
            message = f"may be a status code; {hint}. If it is a time, pass {schema.format_flag(column, 'time')}"
            table.reject_rows(is_largest, column, message)
    return status, _read_time_column(table, column, schema)


def _is_status_code_column(values: np.ndarray) -> bool:
    """Return whether `values` are a few digits, such as 1 for alive and 2 for dead, or use 0 for no event."""
    distinct = set(values[~np.isnan(values)].tolist()) - set(SENTINELS)
    has_no_blank = not np.isnan(values).any()
    are_few_digits = len(distinct) <= 5 and distinct <= set(range(10))
    is_numbering = {0, 1} <= distinct or {1, 2} <= distinct or (has_no_blank and len(set(values)) < len(values))
    return (has_no_blank and 0 in distinct) or (are_few_digits and is_numbering)


def _apply_order_column(
    table: Table, column: str, ms: np.ndarray, is_scan: np.ndarray, records: EventRecords | None
) -> EventRecords:
    """Add an after_EVENT column to the event's records. A yes also implies that the event happened.

    `ms` is each row's time. The rows outside `is_scan` are excluded from the manifest, but still order the others.
    """
    by_stay = "stay_id" in table
    records = records or replace(timeline.NO_EVENTS, by_stay=by_stay, unknown=True, yes_no=True)
    group = tables.encode_ids(timeline.read_stay_keys(table, by_stay))
    after = table.read_flags(column)
    is_after = after == 1
    after[ms > reduce_by_group(np.fmin, np.where(is_after, ms, np.nan), group)] = 1  # in_icu is no again afterwards
    after[np.isnan(after) & (ms < reduce_by_group(np.fmax, np.where(after == 0, ms, np.nan), group))] = 0

    event_keys = set(records.keys)
    unrecorded = is_after & [key not in event_keys for key in timeline.read_stay_keys(table, records.by_stay)]
    is_known = np.isin(group, group[is_scan][~np.broadcast_to(records.unknown, is_scan.sum())])
    table.reject_rows(unrecorded & is_known, column, f"contradicts {records.source}, where the patient has no event")
    implied = timeline.extract_events(table, times.make_missing_times(len(table)), unrecorded, records.by_stay)
    unknown = records.unknown & ~np.isin(group[is_scan], group[is_after])
    return replace(records.concatenate(implied), unknown=unknown, after=after[is_scan])
