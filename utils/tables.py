"""Read delimited text and xlsx files into typed columns, and write CSV."""

import csv
import functools
import gzip
import io
import json
import math
import os
import re
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from utils.cli import InputError, import_optional
from utils.files import open_atomic

T = TypeVar("T")
Renames = Sequence[tuple[str, str]]  # (canonical name, name in the file)
Rows = Iterator[tuple[int, list[str] | None]]  # (line number, cells); None for a row with invalid quoting

MAX_HEADER_ROW = 50  # rows searched for the header
MAX_BYTES = 500_000_000  # after decompression
MAX_LINES = 10_000_000
MAX_ID_LENGTH = 1000
# The missing-value tokens, in lower case. In a column of event times the first set means no event.
BLANK_TOKENS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "none", "-", "."}
UNKNOWN_TOKENS = {"unknown", "unk", "ni", "nask", "asku", "nav", "navu", "msk"}  # REDCap's missing-data codes
MISSING_TOKENS = BLANK_TOKENS | UNKNOWN_TOKENS
MISSING_ID_TOKENS = BLANK_TOKENS - {"na"} | {"unknown", "unk"}  # the other short tokens may be initials
SENTINELS = (-1, -9, -88, -99, -888, -999, -9999, -99999, 99, 888, 999, 8888, 9999, 99999)
UNCACHED_FORMULA = "\0"  # marks an xlsx formula that has no stored value; the cell's coordinate follows
INVISIBLE_CHARACTERS = " \x1a\u200b\u200e\u200f\ufeff"  # left at the ends of cells by exports and by pasting
BOOLEAN_TOKENS = dict.fromkeys(["y", "yes", "t", "true"], 1.0) | dict.fromkeys(["n", "no", "f", "false"], 0.0)
NUMBER = re.compile(r"[+-]?(\d+(?:[.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.I)
ROUNDED_ID = re.compile(r"\d([.,]\d+)?E\+\d+|\d[.,]\d{5,}e\+\d+")
FORMULA = re.compile(r"'*[=+\-@\t\r]")  # a spreadsheet evaluates a cell with this prefix
SEPARATOR_LINE = re.compile(r"--[-+ ]*")  # printed under the header by database clients
FOOTER = re.compile(r"\(\d+ rows?( affected)?\)|\(\d+ row\(s\) affected\)|\d+ rows? selected.*|Completion time: .*")
REDCAP_COLUMN = re.compile(r"redcap_.*|.*_complete")  # columns that REDCap fills even in a row with no data


def to_snake_case(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@functools.cache
def _normalize_name(name: str) -> str:
    return to_snake_case(name).replace("_", "")


def match_names(name: str, names: Iterable[str]) -> list[str]:
    """Return those of `names` that equal `name`, ignoring case and punctuation."""
    return [other for other in names if _normalize_name(other) == _normalize_name(name)]


def encode_ids(ids: Sequence[Any]) -> np.ndarray:
    """Return the index of each id among the sorted distinct ids. np.unique would pad every id to the longest one."""
    indices = {value: index for index, value in enumerate(sorted(set(ids)))}
    return np.array([indices[value] for value in ids], np.int64)


def get_membership_mask(values: Iterable[object], members: Container[object]) -> np.ndarray:
    """Return np.isin for text. NumPy would pad every string to the longest one."""
    return np.array([value in members for value in values], bool)


def group_values(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    """Return the values of each key among the (key, value) `pairs`, in order."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def find_sentinel(values: np.ndarray, candidates: Sequence[int] = SENTINELS) -> int | None:
    """Return a likely missing-value code: one of `candidates` far above all other values, or the only negative one."""
    others = values[~np.isin(values, candidates) & ~np.isnan(values)]
    for code in candidates:
        if code in values and (abs(code) > 3 * np.abs(others).max(initial=0) or code < 0 <= others.min()):
            return code
    return None


def has_boolean_tokens(tokens: set[str]) -> bool:
    """Return whether these lower-case tokens are yes or no. Beside Y or N, a lone F or T is a third category."""
    has_third_category = len(tokens & {"t", "f"}) == 1 and bool(tokens & {"y", "n", "yes", "no"})
    return tokens <= {*BOOLEAN_TOKENS, "0", "1", "0.0", "1.0"} and not has_third_category


@dataclass(eq=False)
class Table:
    """A table has columns of strings. Name lookup ignores case and punctuation, and rejects an ambiguous name."""

    path: Path
    columns: dict[str, list[str]]  # a name that the header repeats has trailing spaces
    lines: Sequence[int] = ()
    encoding: str = ""  # of a text file
    renamed: Renames = ()  # the pairs of read_table's `renames` that matched a column
    excluded: Counter[str] = field(default_factory=Counter)  # files or rows of the source that it omits, by reason

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __contains__(self, name: str) -> bool:
        return bool(match_names(name, self.columns))

    def __getitem__(self, name: str) -> list[str]:
        names = match_names(name, self.columns)
        if not names:
            raise InputError(f"{self.path}: no column '{name}'; it has {', '.join(self.columns)}")
        if len(names) > 1:
            raise InputError(f"{self.path}: two columns are named '{names[0]}' and '{names[1].strip()}'; rename one")
        return self.columns[names[0]]

    def drop_columns(self, *names: str) -> dict[str, list[str]]:
        return {name: cells for name, cells in self.columns.items() if not match_names(name, names)}

    def replace_columns(self, columns: Mapping[str, list[str]]) -> "Table":
        return replace(self, columns=dict(columns))

    def filter_rows(self, mask: Sequence[bool] | np.ndarray) -> "Table":
        columns = {name: list(compress(cells, mask)) for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=list(compress(self.lines, mask)))

    def make_error(self, row: int, name: str, message: str) -> InputError:
        location = f"line {self.lines[row]}" if self.lines else self["path"][row]
        return InputError(f"{self.path}, {location}: {name} '{self[name][row][:80]}' {message}")

    def reject_rows(self, mask: ArrayLike, name: str, message: str) -> None:
        """Raise the error for the first row in `mask`, if there is one."""
        if np.any(mask):
            raise self.make_error(int(np.argmax(mask)), name, message)

    def reject_cells(self, name: str, is_invalid: Callable[[str], object], message: str) -> None:
        """Raise the error for the first cell of a column that `is_invalid`, if there is one."""
        for cell in filter(is_invalid, dict.fromkeys(self[name])):
            raise self.make_error(self[name].index(cell), name, message)

    def convert_column(self, name: str, parse: Callable[[str], T]) -> list[T]:
        """Apply `parse` once to each distinct cell. A ValueError becomes an InputError that names the line."""
        values = {}
        for cell in dict.fromkeys(self[name]):
            try:
                values[cell] = parse(cell)
            except (ValueError, OverflowError) as error:
                raise self.make_error(self[name].index(cell), name, str(error)) from None
        return [values[cell] for cell in self[name]]

    def read_ids(self, name: str, unique: bool = False) -> list[str]:
        """Return ids as text, so that 007, 7 and NA are three patients."""
        ids = list(self[name])
        self.reject_cells(name, lambda cell: not cell, "is blank; fill it in or remove the row")
        message = f"is longer than the limit of {MAX_ID_LENGTH:,} characters"
        self.reject_cells(name, lambda cell: len(cell) > MAX_ID_LENGTH, message)
        self.reject_cells(name, ROUNDED_ID.fullmatch, "was rounded by a spreadsheet; export the column as text")
        if unique and len(set(ids)) < len(ids):
            duplicate = Counter(ids).most_common(1)[0][0]
            second_row = ids.index(duplicate, ids.index(duplicate) + 1)
            raise self.make_error(second_row, name, "is a duplicate; the values must be unique")
        return ids

    def read_join_ids(self, name: str) -> list[str]:
        """Return ids of patients or stays. A token such as NULL would merge unrelated rows, and is rejected."""
        ids = self.read_ids(name)
        message = "marks a missing value; fill in the id or remove the row"
        self.reject_cells(name, lambda cell: cell.lower() in MISSING_ID_TOKENS, message)
        return ids

    def check_id_spelling(self, name: str, reference_ids: Iterable[str], source: Path | str) -> None:
        """Reject an id that matches one of `reference_ids` only after normalisation: the join would miss it."""

        def normalize_id(text: str) -> str | Decimal:
            text = text.casefold().lstrip("'")
            if re.fullmatch(r"\d{1,3}([,. ]\d{3})+", text):  # 100,000
                return Decimal(re.sub(r"\D", "", text))
            if re.fullmatch(r"\d+([.,]0+)?|\d+([.,]\d+)?e\+?\d\d?", text):  # 007, 7.0, 1e+05 and 3e5
                return Decimal(text.replace(",", "."))
            return text.lstrip("0")

        reference_ids = set(reference_ids)
        spellings = {normalize_id(text): text for text in sorted(reference_ids)}
        for row, text in enumerate(self[name]):
            if text not in reference_ids and normalize_id(text) in spellings:
                hint = "if a spreadsheet or R changed zeros, case or notation, export ids as text"
                raise self.make_error(row, name, f"is written '{spellings[normalize_id(text)]}' in {source}; {hint}")

    def read_numbers(
        self, name: str, value_mapping: Mapping[str, float] = {}, required: bool = False, hint: str = ""
    ) -> np.ndarray:
        """Return floats from text with a decimal point or comma; NaN where missing. `hint` ends the error for text."""
        commas = {cell for cell in self[name] if "," in cell and NUMBER.fullmatch(cell)}
        may_be_thousands = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
        if commas and (may_be_thousands or any("." in cell and NUMBER.fullmatch(cell) for cell in self[name])):
            message = "may have a decimal comma or a thousands separator; write the column with decimal points only"
            self.reject_cells(name, commas.__contains__, message)

        def parse_number(cell: str) -> float:
            cell = cell.lower().replace("\N{MINUS SIGN}", "-")
            if NUMBER.fullmatch(cell) and math.isfinite(value := float(cell.replace(",", "."))):
                return value
            if cell in value_mapping or (cell in MISSING_TOKENS and not required):
                return value_mapping.get(cell, math.nan)
            raise ValueError(f"is not a plain number such as 1040.25{hint}" if cell else "is blank")

        return np.array(self.convert_column(name, parse_number), np.float64)

    def read_flags(self, name: str, required: bool = False, uncertain: float | None = None) -> np.ndarray:
        """Return 1, 0, or NaN for unknown. With `uncertain`, CheXpert's -1 is allowed, and becomes that value."""
        values = self.read_numbers(name, BOOLEAN_TOKENS, required)
        if uncertain is not None:
            values[values == -1] = uncertain
        self.reject_rows((values != 0) & (values != 1) & ~np.isnan(values), name, "must be 1, 0, yes or no")
        return values

    def read_paths(self, root: Path | None = None) -> list[str]:
        """Return absolute paths. A relative one starts at `root` or the table's directory, and may use backslashes."""
        directory = os.path.realpath(root or self.path.parent)
        paths = []
        for cell in self.read_ids("path"):
            if "\\" in cell and not os.path.exists(os.path.join(directory, cell)):
                cell = cell.replace("\\", "/")
            paths.append(os.path.normpath(os.path.join(directory, cell)))
        return paths


class _ParseCandidate(NamedTuple):
    """This holds the rows of a text file under one delimiter, or of one xlsx sheet."""

    rows: Rows
    encoding: str = ""
    may_have_row_names: bool = False  # R writes a row name before each row, and none in the header
    sheet: str = ""


def read_table(path: str | Path, required: Sequence[str], renames: Renames = ()) -> Table:
    """Read delimited text (plain, gzipped or zipped) or xlsx. The header is the first row with the required columns.

    A pair of `renames` whose source column is absent is ignored.
    """
    path = Path(path)
    headers = []
    try:
        candidates = _open_parse_candidates(path)
        for candidate in candidates:
            for cells in _iterate_header_rows(candidate):
                headers.append(list(_map_columns(cells, renames)))
                if not _find_missing_columns(required, headers[-1]):
                    table = _build_table(path, cells, candidate, required, renames)
                    for other in candidates if candidate.sheet else ():
                        _check_other_sheet(table, candidate.sheet, other, required)
                    return table
    except (EOFError, KeyError, SyntaxError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: the file is damaged, or is not a table ({error})") from None
    closest = min(headers, key=lambda names: (len(_find_missing_columns(required, names)), len(names) == 1), default=[])
    detail = f"the closest row has: {', '.join(closest)[:200]!r}" if closest else "the file is empty"
    raise InputError(f"{path}: no column {' or '.join(_find_missing_columns(required, closest))}; {detail}")


def _iterate_header_rows(candidate: _ParseCandidate) -> Iterator[list[str]]:
    for _, cells in islice(candidate.rows, MAX_HEADER_ROW):
        if cells and any(map(_normalize_name, cells)):
            yield [cell.strip() for cell in cells]


def _check_other_sheet(table: Table, sheet: str, other: _ParseCandidate, required: Sequence[str]) -> None:
    """Reject a later sheet that continues the table: its rows would be ignored."""
    for cells in _iterate_header_rows(other):
        header = list(_map_columns(cells, table.renamed))
        is_same_header = not _find_missing_columns(required, header) and sum(name in table for name in header) > 1
        if is_same_header and any(row and any(row) for _, row in other.rows):
            raise InputError(f"{table.path}: sheets '{sheet}' and '{other.sheet}' both hold this table; merge them")


def _find_missing_columns(required: Sequence[str], header: list[str]) -> list[str]:
    return [name for name in required if not match_names(name, header)]


def _map_columns(header: list[str], renames: Renames) -> dict[str, int]:
    """Return each column's index by its name after `renames`. A column whose name is taken becomes original_X."""
    # Among similar names, the exact spelling selects one.
    pairs = [(new, name) for new, old in renames for name in ([old] if old in header else match_names(old, header))]
    indices: dict[str, int] = {}
    for index, name in enumerate(header):
        displaced = [f"original_{new}" for new in match_names(name, dict(pairs))]
        new_names = [new for new, old in pairs if old == name] or displaced[:1] or [name]
        for new_name in new_names if _normalize_name(name) else ():
            while new_name in indices:
                new_name += " "
            indices[new_name] = index
    return indices


def _open_parse_candidates(path: Path) -> Iterator[_ParseCandidate]:
    with open(path, "rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if raw.startswith(b"\x1f\x8b"):
        raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MAX_BYTES + 1)
    _check_size(path, len(raw))
    if raw.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(io.BytesIO(raw))
        _check_size(path, sum(member.file_size for member in archive.infolist()))
        if "[Content_Types].xml" in archive.namelist():
            return _iterate_sheets(raw)
        files = [file for file in archive.infolist() if not file.is_dir() and "__MACOSX" not in file.filename]
        if len(files) != 1 or files[0].flag_bits & 1:  # that bit marks a password
            raise InputError(f"{path}: a zip must hold one table and have no password; unpack it, or save it as CSV")
        raw = archive.read(files[0])
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: this is an old or password-protected Excel file; save it as xlsx or CSV")
    return _iterate_delimiters(path, raw)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 10**6} MB for an unpacked table")


def _iterate_delimiters(path: Path, raw: bytes) -> Iterator[_ParseCandidate]:
    if max(raw.count(b"\n"), raw.count(b"\r")) > MAX_LINES:
        raise InputError(f"{path}: longer than the limit of {MAX_LINES:,} lines")
    for encoding in (json.detect_encoding(raw), "cp1252"):  # the UTF that the first bytes indicate, or Windows-1252
        with suppress(UnicodeDecodeError):
            text = raw.decode(encoding).replace("\0", "")
            break
    else:
        raise InputError(f"{path}: not text in a known encoding; save it as UTF-8 CSV")
    quoted = text.startswith('"')
    for delimiter in ",;\t|":
        # Among unquoted commas, one cell too many is more likely a comma in a value than a row name.
        yield _ParseCandidate(_split_rows(path, text, delimiter), encoding, quoted or delimiter != ",")
    if quoted:  # R's write.table separates by spaces, and leaves the space inside a time unquoted
        text = re.sub(r"(?<!\S)\d{4}-\d\d-\d\d \d\d:[\d:.]+(?!\S)", r'"\g<0>"', text)
        yield _ParseCandidate(_split_rows(path, text, " "), encoding, may_have_row_names=True)


def _split_rows(path: Path, text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader)
        except csv.Error as error:
            if "field limit" in str(error):
                message = f"a cell is longer than the limit of {csv.field_size_limit():,} characters"
                raise InputError(f"{path}, line {line}: {message}, or its quote is left open") from None
            yield line, None
        except StopIteration:
            return


def _iterate_sheets(raw: bytes) -> Iterator[_ParseCandidate]:
    # openpyxl gives either the stored values or the formulas, so the workbook is opened once for each.
    load_workbook = import_optional("openpyxl", "xlsx").load_workbook
    values, formulas = (load_workbook(io.BytesIO(raw), read_only=True, data_only=flag) for flag in (True, False))
    for sheet, formula_sheet in zip(values.worksheets, formulas.worksheets, strict=True):
        sheet.reset_dimensions()  # some exporters declare too few rows
        formula_sheet.reset_dimensions()
        # Formatting can leave empty cells out to column XFD. The top rows, with the header, give the true width.
        top_rows = sheet.iter_rows(max_row=MAX_HEADER_ROW, values_only=True)
        width = max((i for row in top_rows for i, value in enumerate(row, 1) if value is not None), default=1)
        pairs = zip(sheet.iter_rows(max_col=width), formula_sheet.iter_rows(max_col=width), strict=True)
        yield _ParseCandidate(enumerate((list(map(_format_sheet_cell, *pair)) for pair in pairs), 1), sheet=sheet.title)


def _format_sheet_cell(cell: Any, formula: Any) -> str:
    value = cell.value
    if value is None:  # a formula whose result is empty text has the type "str"
        return UNCACHED_FORMULA + formula.coordinate if formula.data_type == "f" and cell.data_type != "str" else ""
    if isinstance(value, datetime):
        date_only = value.time() == datetime.min.time() and "h" not in cell.number_format.lower()
        return (value.date() if date_only else value).isoformat()
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # shown as 007
        return str(value).zfill(len(cell.number_format))
    return str(value)


def _iterate_data_rows(path: Path, header: list[str], candidate: _ParseCandidate) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows below the header that hold data. Reject a row that does not fit the header."""
    width = max(i for i, name in enumerate(header, 1) if name)
    unnamed = [i for i, name in enumerate(header) if i and not name]  # pandas and R leave the index column unnamed
    ignored_counts = Counter[int]()
    row_names = None  # inferred from the first data row
    for line, cells in candidate.rows:
        if cells is None:
            raise InputError(f"{path}, line {line}: a quote is left open, or text follows its end")
        cells = [*map(str.strip, cells)]
        if not any(cells) or cells == header or (not any(cells[1:]) and FOOTER.fullmatch(cells[0])):
            continue
        if row_names is None:
            if SEPARATOR_LINE.fullmatch("".join(cells)):
                continue
            has_extra_cell = len(cells) == len(header) + 1 and cells[0].isdigit() and bool(cells[-1])
            row_names = candidate.may_have_row_names and has_extra_cell
        if row_names:
            if len(cells) != len(header) + 1:
                raise InputError(f"{path}, line {line}: the first row has more cells than the header, unlike this one")
            del cells[0]
        if len(cells) < width:
            raise InputError(f"{path}, line {line}: {len(cells)} cells, but the header has {width}; complete the row")
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: more cells than the header; quote text that holds the separator")
        ignored_counts.update(i for i in unnamed if i < len(cells) and cells[i])
        if candidate.sheet and (uncached := [cell[1:] for cell in cells if cell.startswith(UNCACHED_FORMULA)]):
            hint = "open and save the file in a spreadsheet program"
            raise InputError(f"{path}, sheet '{candidate.sheet}': the formula in {uncached[0]} has no value; {hint}")
        yield line, cells
    for index, count in ignored_counts.items():
        print(f"{path}: column {index + 1} has no name, so its {count:,} values are ignored")


def _build_table(
    path: Path, header: list[str], candidate: _ParseCandidate, required: Sequence[str], renames: Renames
) -> Table:
    indices = _map_columns(header, renames)
    for name in [*required, *dict(renames)]:
        sources = [header[indices[key]] for key in match_names(name, indices)]
        if len(sources) > 1:
            raise InputError(f"{path}: two columns, '{sources[0]}' and '{sources[1]}', can be {name}; rename one")
    rows = dict(_iterate_data_rows(path, header, candidate))

    # REDCap, and an SQL outer join, give a patient who has no entry a row with only the id.
    if (id_names := match_names("patient_id", indices)) and set(required) - {"patient_id"}:
        data = [index for name, index in indices.items() if name not in id_names and not REDCAP_COLUMN.fullmatch(name)]
        rows = {line: cells for line, cells in rows.items() if any(cells[i] not in ("", "NA", "NULL") for i in data)}
    columns = {name: _clean_cells(name, [cells[index] for cells in rows.values()]) for name, index in indices.items()}
    renamed = [(new, old) for new, old in renames if match_names(old, header)]
    return Table(path, columns, list(rows), candidate.encoding, renamed)


def _clean_cells(name: str, cells: list[str]) -> list[str]:
    """Remove the ' that escapes a formula, and normalise Unicode so that identical-looking ids join."""
    cells = [cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell for cell in cells]
    if _normalize_name(name) == "path":
        return cells
    return [unicodedata.normalize("NFC", cell).strip(INVISIBLE_CHARACTERS) for cell in cells]


def write_table(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Write CSV at full precision. NaN is blank, and a formula-like text gains a ' that `read_table` removes."""

    def format_value(value: Any) -> str:
        if isinstance(value, str):
            return f"'{value}" if FORMULA.match(value) and not NUMBER.fullmatch(value) else value
        if value is None or math.isnan(value):
            return ""
        return repr(float(value)).removesuffix(".0")

    def format_column(values: Iterable[Any]) -> Iterable[str]:
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":  # a label's 0 and 1 are formatted once
            distinct, index = np.unique(values, return_inverse=True)
            return np.array([format_value(value) for value in distinct], object)[index]
        return map(format_value, values)

    with open_atomic(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(format_value, columns))
        writer.writerows(zip(*map(format_column, columns.values()), strict=True))


def write_rows(path: Path, header: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    write_table(path, {name: [row.get(name) for row in rows] for name in header})
