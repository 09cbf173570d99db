"""Parse a column of dates, timestamps or numeric offsets into milliseconds."""

import argparse
import functools
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import NamedTuple

import numpy as np
from dateutil import parser

from utils.tables import MISSING_TOKENS, NUMBER, Table, encode_ids

HOUR = 3_600_000
DAY = 24 * HOUR
DATE_ORDERS = {"day-first": "%d %m %y", "month-first": "%m %d %y", "year-first": "%y %m %d"}
UNITS = {"seconds": 1000, "minutes": 60_000, "hours": HOUR, "days": DAY}  # in ms
TIME_FORMATS = (*DATE_ORDERS, *UNITS, "serial")
CALENDAR = "calendar times"
ZONED = "times with a UTC offset"
NUMERIC = "numeric offsets"
SERIAL_EPOCH = date(1899, 12, 30).toordinal()  # day 0 of a spreadsheet
MAX_OFFSET = 10_000 * 365 * DAY
MIN_CONSTANT_CLOCK_DAYS = 5  # a time of day that nine rows in ten have, on this many dates, was not measured

# A cell is split into a date and a time of day. A column has few dates, so the slow parsers run once for each.
TIMESTAMP = re.compile(
    r"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+)?
    (?P<date>(?:19|2\d)\d{6}                                          # 20200314
      | \d{1,4}[-/. ]+\d\d?[-/. ]+\d{1,4}(?!\d)\.?                    # 14/03/2020
      | \d{1,4}(?:st|nd|rd|th)?[-/. ]*[a-z]{3,9}[-/., ]*\d{2,4}(?!\d) # 14MAR2020
      | [a-z]{3,9}[-/. ]*\d\d?(?:st|nd|rd|th)?[-/., ]+\d{2,4}(?!\d))  # March 14, 2020
    (?:(?:[T\s,_]*|\ at\ |(?<=\d{4}):|(?<=[a-z]\d\d):)
      (?P<hour>\d\d?)[:.h]?(?P<minute>[0-5]\d)(?:[:.]?(?P<second>[0-5]\d(?:[.,:]\d+)?|60))?
      \s*(?:(?P<half>[ap])\.?m\.?)?
      \s*(?P<utc>Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<hours>[01]\d):?(?P<minutes>[0-5]\d)?(?:\ [a-z]{3,4})?)?
    )?""",
    re.IGNORECASE | re.VERBOSE,
)
TIME_OF_DAY = re.compile(
    r"(\d\d?[:h]\d\d(:\d\d([.,:]\d+)?)?|\d{3,4}|\d{6}(\.\d+)?)( ?([ap]\.?m\.?|z|[+-]\d\d:?\d\d))?", re.I
)
MIDNIGHT_SUFFIX = re.compile(r"[T ](0?0:00[:0.]*|12:00[:0.]* ?AM)$")
INVALID_TIME_MESSAGE = (
    "is not a date and time of day that can be read; write it like 2020-03-14, 2020-03-14 08:30 or "
    "2020-03-14 08:30+01:00, or give its strptime pattern, as in --time-format '%d.%m.%Y at %Hh%M'"
)


class Times(NamedTuple):
    ms: np.ndarray  # in UTC where the table gives offsets; NaN where there is no time
    day: np.ndarray  # the calendar day as written
    clock: np.ndarray  # milliseconds into that day; NaN where there is only a date
    kind: str  # only columns of the same kind can be compared

    @property
    def date_only(self) -> np.ndarray:
        return np.isnan(self.clock) & ~np.isnan(self.day)

    def select_rows(self, rows: np.ndarray) -> "Times":
        """Return the times in `rows`. Row -1 gives NaN."""
        ms, day, clock = (np.append(column, np.nan)[rows] for column in self[:3])
        return Times(ms, day, clock, self.kind)

    def drop_utc_offsets(self) -> "Times":
        """Return the same times by the local clock."""
        return self._replace(ms=self.day * DAY + np.nan_to_num(self.clock), kind=CALENDAR)


def parse_time_format(text: str) -> str:
    """Return a valid --time-format: one of TIME_FORMATS, or a strptime pattern that holds a whole date."""
    if text in TIME_FORMATS:
        return text
    sample = datetime(2020, 3, 14, 15, tzinfo=UTC)
    with suppress(ValueError, re.error):
        parsed = datetime.strptime(sample.strftime(text), text)
        if parsed.date() == sample.date() and parsed.hour in (0, sample.hour):
            return text
    raise argparse.ArgumentTypeError(f"must be {', '.join(TIME_FORMATS)}, or a strptime pattern like '%d.%m.%Y %H:%M'")


def convert_days(days: np.ndarray, kind: str = NUMERIC) -> Times:
    """Convert `days` to times. A whole number is a date; a fraction gives the time of day, to the second."""
    ms = np.rint(days * 86400) * 1000
    day, clock = np.divmod(ms, DAY)
    return Times(ms, day, np.where(clock == 0, np.nan, clock), kind)


def make_missing_times(count: int) -> Times:
    return convert_days(np.full(count, np.nan))


def compute_hours_between(start: Times, end: Times) -> np.ndarray:
    """Return `end` - `start` in hours: by whole days where either has only a date, and NaN where either is missing."""
    return np.where(start.date_only | end.date_only, (end.day - start.day) * DAY, end.ms - start.ms) / HOUR


def join_date_and_time(table: Table, time_format: str | None) -> Table:
    """If `time` holds times of day and there is a `date` column, merge the two into `time`."""
    if "date" not in table or "time" not in table or time_format in UNITS:
        return table
    clocks = {cell for cell in set(table["time"]) if cell.lower() not in MISSING_TOKENS}
    digit_counts = [len(cell.partition(".")[0]) for cell in clocks if NUMBER.fullmatch(cell)]
    may_be_offsets = digit_counts and (max(digit_counts) < 4 or time_format == "serial")  # 120 may be hours
    width = 6 if max(digit_counts, default=0) > 4 else 0  # HHMMSS, perhaps without its leading zeros
    padded = {cell: re.sub(r"^\d+(?=\.|$)", lambda match: match[0].zfill(width), cell) for cell in clocks}
    if may_be_offsets or not all(map(TIME_OF_DAY.fullmatch, padded.values())):
        return table

    def join_cells(day: str, clock: str) -> str:
        if time_format == "serial" and re.fullmatch(r"\d{5}", day):
            day = date.fromordinal(SERIAL_EPOCH + int(day)).isoformat()
        if day.lower() in MISSING_TOKENS or clock not in padded:
            return day
        return f"{MIDNIGHT_SUFFIX.sub('', day)} {padded[clock]}"

    joined = list(map(join_cells, table["date"], table["time"]))
    return table.replace_columns(table.drop_columns("date", "time") | {"time": joined})


def read_times(table: Table, name: str = "time", time_format: str | None = None) -> Times:
    """Parse a column of calendar times, or of numbers in the unit `time_format`. A missing value gives NaN."""
    if time_format in UNITS:
        return _read_numeric_times(table, name, time_format)
    filled = [cell for cell in dict.fromkeys(table[name]) if cell.lower() not in MISSING_TOKENS]
    matches = {cell: TIMESTAMP.fullmatch(_apply_pattern(cell, time_format)) for cell in filled}
    numbers = {cell for cell, match in matches.items() if not match and NUMBER.fullmatch(cell)}
    message = "is a plain number, unlike others here; numeric offsets do not mix with calendar times"
    if len(numbers) > sum(map(bool, matches.values())):
        if time_format == "serial":
            return _read_numeric_times(table, name, time_format)
        message = f"is a number without a unit; pass --time-format {', '.join(UNITS)}, or serial for spreadsheet dates"
    table.reject_cells(name, numbers.__contains__, message)
    examples = {match["date"]: cell for cell, match in matches.items() if match}
    order = time_format if time_format in DATE_ORDERS else _infer_date_order(table, name, examples)

    def parse_cell(cell: str) -> tuple[float, float, float]:
        return _parse_timestamp(matches[cell], order) if cell in matches else (np.nan, np.nan, np.nan)

    day, clock, offset = np.array(table.convert_column(name, parse_cell), np.float64).reshape(-1, 3).T
    zoned = ~np.isnan(offset)
    is_local = ~np.isnan(clock) & ~zoned
    table.reject_rows(is_local & zoned.any(), name, "has no UTC offset, but others here do; give all or none")
    ms = day * DAY + np.nan_to_num(clock) - np.nan_to_num(offset)
    return drop_placeholder_clocks(Times(ms, day, clock, ZONED if zoned.any() else CALENDAR), f"{table.path}: {name}")


def _apply_pattern(cell: str, time_format: str | None) -> str:
    """Rewrite a cell that matches the strptime pattern in ISO 8601. Other cells go to the default parser."""
    if time_format and time_format not in TIME_FORMATS:
        with suppress(ValueError):
            parsed = datetime.strptime(cell, time_format)
            return (parsed if re.search("%[HIXc]", time_format) else parsed.date()).isoformat()
    return " ".join(cell.split())


def _read_numeric_times(table: Table, name: str, time_format: str) -> Times:
    values = table.read_numbers(name)
    unit = UNITS.get(time_format, DAY)
    out_of_range = (np.abs(values) > MAX_OFFSET / unit) | ((values < 2) & (time_format == "serial"))
    table.reject_rows(out_of_range, name, f"is out of range for --time-format {time_format}")
    if time_format == "serial":
        return convert_days(values + SERIAL_EPOCH, CALENDAR)
    if time_format == "days":
        return convert_days(values)
    ms = np.rint(values * unit)
    return Times(ms, ms // DAY, ms % DAY, NUMERIC)


def _parse_timestamp(match: re.Match[str] | None, order: str) -> tuple[float, float, float]:
    """Return the ordinal day, the time of day in ms and the UTC offset in ms. An absent part is NaN."""
    day = _parse_date(match["date"], order) if match else None
    if not match or not day:
        raise ValueError(INVALID_TIME_MESSAGE)
    if not date(1900, 1, 1) < day < date(2900, 1, 1):
        raise ValueError("is a placeholder for a date; give the true one, or none")
    if not match["hour"]:
        return day.toordinal(), np.nan, np.nan

    hour = int(match["hour"])
    second = float((match["second"] or "0").replace(",", ".").replace(":", "."))
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] in "pP" else 0)
    clock = round(1000 * (3600 * hour + 60 * int(match["minute"]) + second))
    if clock > DAY or (match["half"] and int(match["hour"]) > 12):
        raise ValueError(INVALID_TIME_MESSAGE)
    offset = 0 if match["utc"] else np.nan
    if sign := match["sign"]:
        offset = 60_000 * (60 * int(sign + match["hours"]) + int(sign + (match["minutes"] or "0")))
    return day.toordinal(), clock, offset


@functools.cache
def _parse_date(text: str, order: str) -> date | None:
    if re.search("[a-zA-Z]", text):
        with suppress(ValueError, OverflowError):
            return parser.parse(text, default=datetime.min, yearfirst=order == "year-first").date()
        return None
    parts = [text[:4], text[4:6], text[6:]] if text.isdigit() else re.findall(r"\d+", text)
    for pattern in ("%Y %m %d", DATE_ORDERS[order].replace("%y", "%Y"), DATE_ORDERS[order]):
        with suppress(ValueError):
            return datetime.strptime(" ".join(parts), pattern).date()
    return None


def _infer_date_order(table: Table, name: str, examples: dict[str, str]) -> str:
    """Return the only order of day, month and year that is valid for every date of the column."""
    orders = list(DATE_ORDERS)
    numeric_dates = {text: cell for text, cell in examples.items() if not re.search("[a-zA-Z]", text)}
    for text, cell in numeric_dates.items():
        possible = [order for order in DATE_ORDERS if _parse_date(text, order)]
        orders = [order for order in orders if order in possible]
        if not orders:
            message = possible and f"has the {possible[0].replace('-', ' ')}, unlike other dates here"
            raise table.make_error(table[name].index(cell), name, message or INVALID_TIME_MESSAGE)
    for text, cell in numeric_dates.items():
        if len({_parse_date(text, order) for order in orders}) > 1:
            message = f"is ambiguous; pass --time-format {' or '.join(orders)}"
            raise table.make_error(table[name].index(cell), name, message)
    return orders[0]


def drop_placeholder_clocks(times: Times, source: str) -> Times:
    """Convert times to dates where a database stored them with a constant time of day, such as 00:00 or 23:59."""
    if times.kind == NUMERIC:
        return times
    clocks, counts = np.unique(times.clock[np.isfinite(times.clock)], return_counts=True)
    frequent = 5 * counts > counts.sum()
    for clock, count in zip(clocks[frequent], counts[frequent], strict=True):
        rows = times.clock == clock
        is_day_boundary = clock == 0 or (clock >= DAY - UNITS["minutes"] and count > 1)
        is_constant = count >= 0.9 * counts.sum() and len(np.unique(times.day[rows])) >= MIN_CONSTANT_CLOCK_DAYS
        if is_day_boundary or is_constant:
            text = f"{clock // HOUR:02.0f}:{clock % HOUR // UNITS['minutes']:02.0f}"
            print(f"{source}: {count:,} of {counts.sum():,} times are at {text}, and are read as dates")
            times = times._replace(ms=times.ms - rows * clock, clock=np.where(rows, np.nan, times.clock))
    return times


def compute_elapsed_hours(patients: list[str], times: Times) -> np.ndarray:
    """Return the hours from each patient's first scan; NaN for a scan without a time.

    On a day where one of the patient's scans has only a date, their order is unknown. All of that day's
    scans then get the same time, so that none enters another's history.
    """
    patient = encode_ids(patients)
    pairs = np.column_stack([patient, np.nan_to_num(times.day)])
    patient_day = np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
    ms = np.where(np.isin(patient_day, patient_day[times.date_only]), times.day * DAY, times.ms)
    return (ms - reduce_by_group(np.fmin, ms, patient)) / HOUR


def reduce_by_group(function: np.ufunc, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return for each row np.fmin or np.fmax of the `values` in its group. A group of only NaN gives NaN."""
    reduced = np.full(len(groups), np.nan)
    function.at(reduced, groups, values)
    return reduced[groups]
