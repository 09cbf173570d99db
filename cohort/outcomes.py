"""Read outcome columns, of times or of yes and no, from a patients table or a scans table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cohort import conditions, timeline
from cohort.labels import normalize_event_name
from cohort.timeline import EventRecords, ScanRecords
from utils.cli import InputError
from utils.tables import (
    BLANK_TOKENS,
    BOOLEAN_TOKENS,
    MISSING_TOKENS,
    NUMBER,
    SENTINELS,
    UNKNOWN_TOKENS,
    Table,
    encode_ids,
    find_sentinel,
    has_boolean_tokens,
    to_snake_case,
)
from utils.times import NUMERIC, Times, read_times, reduce_by_group

FLAG_TOKENS = BOOLEAN_TOKENS | {"1": 1.0, "1.0": 1.0, "0": 0.0, "0.0": 0.0}
STAY_EVENTS = ("admission", "discharge", "censored")  # every patient may have one, at any offset


class ColumnFormats(NamedTuple):
    """This holds what --columns and --time-format declare about the columns, under their canonical names."""

    sources: Mapping[str, str]  # the name in the file, for messages
    tokens: Mapping[str, Mapping[str, float]]  # from NAME=COLUMN:YES/NO: lower-case tokens to 1 and 0
    time_columns: Mapping[str, Sequence[str]]  # from NAME=COLUMN:time[/NO]: the values for no; others are times
    time_format: str | None

    def format_flag(self, column: str, suffix: str) -> str:
        return f"--columns '{column.partition('=')[0]}={self.sources.get(column, column)}:{suffix}'"


class _ParsedColumn(NamedTuple):
    """This holds masks by row. A row in none of them is a blank that means no, unless another cell says yes."""

    name: str
    yes: np.ndarray
    no: np.ndarray
    unknown: np.ndarray
    times: Times | None


def get_event_name(column: str) -> str:
    """Return the event of an outcome column. A second column of one event is named EVENT=COLUMN."""
    return normalize_event_name(column.partition("=")[0])


def list_outcome_columns(table: Table, event_names: Sequence[str]) -> list[str]:
    return [column for column in table.columns if get_event_name(column) in event_names]


def list_order_columns(table: Table, event_names: Sequence[str]) -> dict[str, str]:
    """Return the after_EVENT columns, by event."""
    parts = {column: to_snake_case(column).partition("after_") for column in table.columns}
    events = {normalize_event_name(event): column for column, (prefix, _, event) in parts.items() if not prefix}
    return {event: column for event, column in events.items() if event in event_names}


def read_outcomes(
    table: Table, scans: ScanRecords, by_stay: bool, event_names: Sequence[str], formats: ColumnFormats
) -> dict[str, EventRecords]:
    """Return the events in the table's outcome columns. The cells of one patient or stay are merged."""
    columns: dict[str, list[_ParsedColumn]] = {}
    for column in list_outcome_columns(table, event_names):
        if any(cell.casefold() not in MISSING_TOKENS for cell in table[column]):
            parsed = _parse_column(table, column, formats, scans_have_times=scans.times is not None)
            columns.setdefault(get_event_name(column), []).append(parsed)
    for column in list_outcome_columns(table, event_names):
        parsed_columns = columns.get(get_event_name(column), [])
        if all(other.name != column and other.times is not None for other in parsed_columns) and parsed_columns:
            raise InputError(f"{table.path}: {column} has no values, so no time can be told from a censoring; omit it")
    if not columns:
        return {}

    keys = timeline.read_stay_keys(table, by_stay)
    row_by_key = {key: row for row, key in enumerate(keys)}
    scan_keys = timeline.get_stay_keys(scans.patients, scans.stays if by_stay else None)
    scan_rows = np.array([row_by_key.get(key, -1) for key in scan_keys])
    group = encode_ids(keys)

    events = {}
    merged = {name: _merge_cells(table, parsed_columns, group) for name, parsed_columns in columns.items()}
    for name, (times, happened, censored, unknown) in merged.items():
        if name == "mortality" and "discharge" in merged and np.isnan(times.ms).all():
            times = _select_latest_times(merged["discharge"][0], group)
            if count := len(set(group[happened & ~np.isnan(times.ms)])):
                hint = "if some came later, as in 30-day mortality, give the times of death or omit discharge"
                print(f"{table.path}: {count:,} deaths have no time, and are assumed to be at discharge; {hint}")
        records = events[name] = timeline.extract_events(table, np.flatnonzero(happened), times, by_stay)
        records.unknown = np.append(unknown, True)[scan_rows]  # row -1: the patient has no row
        records.yes_no = any(column.times is None for column in columns[name])
        records.is_wide_format = records.exhaustive = True
        if count := len(set(group[censored])):
            print(f"{table.path}: {count:,} patients or stays have no {name}, and are censored at the time beside it")
            events[f"{name} censored"] = timeline.extract_events(table, np.flatnonzero(censored), times, by_stay)
            records.yes_no = bool(happened.any())  # without any event, the durations still give window labels
    return events


def _select_latest_times(times: Times, group: np.ndarray) -> Times:
    """Return for each row the latest time in its group."""
    is_latest = times.ms == reduce_by_group(np.fmax, times.ms, group)
    return times.select_rows(
        reduce_by_group(np.fmax, np.where(is_latest, np.arange(len(group)), -1), group).astype(int)
    )


def _parse_column(table: Table, column: str, formats: ColumnFormats, scans_have_times: bool) -> _ParsedColumn:
    """Parse an outcome column. Unless its format is declared, digits other than 0 and 1 indicate times."""
    tokens = {cell.casefold() for cell in table[column]} - MISSING_TOKENS
    has_digits = any(character.isdigit() for character in "".join(tokens))
    is_time = column not in formats.tokens and has_digits and not has_boolean_tokens(tokens)
    if column not in formats.time_columns and not is_time:
        return _parse_flags(table, column, formats)

    # Among times, "yes" is an event with no time, and "no" is no event.
    flags = np.array([BOOLEAN_TOKENS.get(cell.casefold(), np.nan) for cell in table[column]])
    unknown = np.array([cell.casefold() in UNKNOWN_TOKENS for cell in table[column]])
    is_time_cell = np.isnan(flags)
    if no_values := formats.time_columns.get(column):
        is_time_cell &= np.logical_not(conditions.find_matching_cells(table[column], no_values))
    time_cells = [cell if is_kept else "" for cell, is_kept in zip(table[column], is_time_cell, strict=True)]
    table = table.replace_columns({column: time_cells})
    if column not in formats.time_columns:
        _check_status_codes(table, column, formats, scans_have_times)
    times = read_time_column(table, column, formats)
    return _ParsedColumn(column, flags == 1, flags == 0, unknown, times)


def _parse_flags(table: Table, column: str, formats: ColumnFormats) -> _ParsedColumn:
    cells = [cell.casefold() for cell in table[column]]
    tokens, values = set(cells) - MISSING_TOKENS, formats.tokens.get(column, FLAG_TOKENS)
    invalid = tokens - values.keys()
    if column not in formats.tokens and not has_boolean_tokens(tokens):
        invalid = invalid or tokens & {"t", "f"}
    if invalid:
        row = next(row for row, cell in enumerate(cells) if cell in invalid)
        hint = f"list the values for yes and no, as in {formats.format_flag(column, 'deceased/discharged,transferred')}"
        raise table.make_error(row, column, f"is not a time, a yes or a no; {hint}, or add it to --na-values")

    flags = np.array([values.get(cell, np.nan) for cell in cells])
    blank = np.array([cell in BLANK_TOKENS for cell in cells])
    if column not in formats.tokens and 0 not in flags and blank.any():
        flag = formats.format_flag(column, ",".join(sorted(tokens)) + "/")
        hint = f"pass {flag} for no, or end it in /no for unknown"
        raise table.make_error(int(blank.argmax()), column, f"may mean no or unknown, as no cell is a no; {hint}")
    return _ParsedColumn(column, flags == 1, (flags == 0) & ~blank, np.isnan(flags), None)


def _check_status_codes(table: Table, column: str, formats: ColumnFormats, scans_have_times: bool) -> None:
    """Reject a column of numbers that may be codes, and not times."""
    cells = [cell for cell in table[column] if cell.lower() not in MISSING_TOKENS]
    if not cells or not all(NUMBER.fullmatch(cell) and len(cell) < 8 for cell in set(cells)):  # 20200314 is a date
        return
    values = table.read_numbers(column)
    row = int(np.nanargmax(values))
    hint = f"pass {formats.format_flag(column, 'YES/NO')} with the codes for yes and no, or list codes in --na-values"
    if not scans_have_times:
        raise table.make_error(row, column, f"is not yes or no, and the scans have no times; {hint}")
    if get_event_name(column) not in STAY_EVENTS and _is_status_code_column(values):
        message = f"may be a status code; {hint}. If it is a time, pass {formats.format_flag(column, 'time')}"
        raise table.make_error(row, column, message)


def _is_status_code_column(values: np.ndarray) -> bool:
    """Return whether `values` are a few digits, such as 1 for alive and 2 for dead, or use 0 for no event."""
    distinct = set(values[~np.isnan(values)].tolist()) - set(SENTINELS)
    has_no_blank = not np.isnan(values).any()
    if has_no_blank and 0 in distinct:
        return True
    are_few_digits = len(distinct) <= 5 and distinct <= set(range(10))
    is_numbering = {0, 1} <= distinct or {1, 2} <= distinct
    return are_few_digits and (is_numbering or (has_no_blank and len(np.unique(values)) < len(values)))


def read_time_column(table: Table, column: str, formats: ColumnFormats, sentinels: Sequence[int] = SENTINELS) -> Times:
    """Parse times. Reject a number that looks like a missing-value code, unless it is declared to be a time."""
    times = read_times(table, column, formats.time_format)
    if times.kind == NUMERIC and column not in formats.time_columns:
        values = table.read_numbers(column)
        if (code := find_sentinel(values, sentinels)) is not None:
            source = formats.sources.get(column, column)
            hint = f"pass --na-values '{source}={code}', or {formats.format_flag(column, 'time')} if it is a time"
            hint += "" if column == "time" else f", or {formats.format_flag(column, f'time/{code}')} for no event"
            raise table.make_error(int((values == code).argmax()), column, f"looks like a missing-value code; {hint}")
    return times


def _merge_cells(
    table: Table, columns: Sequence[_ParsedColumn], group: np.ndarray
) -> tuple[Times, np.ndarray, np.ndarray, np.ndarray]:
    """Merge one event's cells by `group`. Return each row's time, and the masks of events, censorings and unknowns."""

    def broadcast_to_group(masks: Sequence[np.ndarray]) -> np.ndarray:
        return np.isin(group, group[np.any(masks, 0)])

    time_columns = [(column.name, column.times) for column in columns if column.times is not None]
    if len(time_columns) > 1:
        names = " and ".join(name for name, _ in time_columns)
        raise InputError(f"{table.path}: {names} hold times of the same event; rename one with --columns")
    name, times = time_columns[0] if time_columns else ("", timeline.make_missing_times(len(table)))
    first = reduce_by_group(np.fmin, times.ms, group)
    has_time = ~np.isnan(first)

    # A no beside a time is a censoring. If most are, the times are follow-up durations, and imply no event.
    yes = broadcast_to_group([column.yes for column in columns])
    no = broadcast_to_group([~column.unknown & (column.times is None) for column in columns]) & ~yes
    is_survival_table = 2 * (no & has_time).sum() > no.sum()
    happened = yes | (has_time & ~no & ~is_survival_table)
    censored = no & (has_time | is_survival_table)

    for column in columns:
        if (conflicts := column.no & happened).any():
            row = int(conflicts.argmax())
            is_event = np.any([other.yes for other in columns], 0) if yes[row] else ~np.isnan(times.ms)
            raise make_conflict_error(table, column.name, row, int((is_event & (group == group[row])).argmax()))
    # In a REDCap export, each of a patient's rows is a visit or a repeated form, and may hold another event.
    may_repeat = any(column.startswith("redcap_") for column in table.columns) and get_event_name(name) != "mortality"
    if (conflicts := (times.ms > first) & (censored | (not may_repeat))).any():
        row = int(conflicts.argmax())
        raise make_conflict_error(table, name, row, int(((times.ms == first) & (group == group[row])).argmax()))

    is_known = happened | broadcast_to_group([column.no for column in columns])
    unknown = broadcast_to_group([column.unknown for column in columns]) & ~is_known
    is_record = ~np.isnan(times.ms) | ~has_time  # a blank beside another row's time is not a second record
    return times, happened & is_record, censored & is_record, unknown


def make_conflict_error(table: Table, column: str, row: int, other_row: int) -> InputError:
    hint = "correct one of them, or give each stay a stay_id"
    message = f"contradicts line {table.lines[other_row]} for patient {table['patient_id'][row]}; {hint}"
    return table.make_error(row, column, message)


def apply_order_column(
    table: Table, column: str, ms: np.ndarray, is_scan: Sequence[bool], records: EventRecords | None
) -> EventRecords:
    """Add an after_EVENT column to the event's records. A yes also implies that the event happened.

    `ms` is each row's time. The rows outside `is_scan` are excluded from the manifest, but still order the others.
    """
    by_stay = "stay_id" in table
    if records is None:
        records = replace(timeline.make_empty_events(), stays=[] if by_stay else None, unknown=True, yes_no=True)
    after, group = table.read_flags(column), encode_ids(timeline.read_stay_keys(table, by_stay))
    is_after = after == 1
    after[ms > reduce_by_group(np.fmin, np.where(is_after, ms, np.nan), group)] = 1  # in_icu is no again afterwards
    after[np.isnan(after) & (ms < reduce_by_group(np.fmax, np.where(after == 0, ms, np.nan), group))] = 0

    event_keys = set(timeline.get_event_keys(records))
    keys = timeline.read_stay_keys(table, records.stays is not None)
    unrecorded = is_after & [key not in event_keys for key in keys]
    known_groups = group[is_scan][~np.broadcast_to(records.unknown, sum(is_scan))]
    if (conflicts := unrecorded & np.isin(group, known_groups)).any():
        message = f"contradicts {records.source}, where this patient has no such event"
        raise table.make_error(int(conflicts.argmax()), column, message)
    missing_times = timeline.make_missing_times(len(table))
    records.extend(timeline.extract_events(table, np.flatnonzero(unrecorded), missing_times, by_stay))
    records.unknown, records.after = records.unknown & ~np.isin(group[is_scan], group[is_after]), after[is_scan]
    return records
