"""Read the scores of readers and of other models, from long or wide tables whose columns the user may name."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import PureWindowsPath

from cohort.manifest import read_scan_ids
from cohort.predictions import SCORE_COLUMN, PredictionTable, parse_predictions, read_score_column
from reporting.runs import FileArgument
from utils.cli import InputError
from utils.tables import MISSING_TOKENS, Table, read_table


def read_score_table(argument: FileArgument) -> Table:
    """Read the file with its columns renamed. If the user names score columns, it contributes no other results."""
    pairs = [column.partition("=") for column in argument.columns]
    renames = [(name.strip(), source.strip()) for name, _, source in pairs if source]
    names = [name.strip() for name, _, _ in pairs]
    table = read_table(argument.path, list(dict.fromkeys(["scan_id", *names])), renames)
    if len(renames) == len(names):
        return table
    kept_names = [name for name in ("scan_id", "patient_id", "reader", "leakage", "model_id") if name in table]
    return table.replace_columns({name: table[name] for name in [*kept_names, *names]})


def split_scores(
    argument: FileArgument, table: Table, labels: Collection[str]
) -> Iterator[tuple[str, PredictionTable]]:
    """Yield the name and the predictions of each score column that the user named, and of each value of `reader`.

    A named column, or one called `score`, applies to each of `labels` that has no column X_score.
    """
    named_columns, parts = [column for column in argument.columns if "=" not in column], []
    others = table.replace_columns(table.drop_columns(*named_columns))
    for column in named_columns or [""]:
        shared_scores = {}
        if (source := column or "score") in table:
            read_score_column(table, source, required=False)  # so that an error names this column, not its copies
            shared_scores = {f"{label}_score": table[source] for label in labels if f"{label}_score" not in others}
        scores = others.replace_columns(others.columns | shared_scores)
        parts += [(column, reader, part) for reader, part in _split_by_reader(scores).items()]
    for column, reader, part in parts:
        name = " ".join(filter(None, [argument.name, reader, column]))
        yield (
            argument.name if argument.name and len(parts) == 1 else name or argument.path.stem,
            parse_predictions(part),
        )


def _split_by_reader(table: Table) -> dict[str, Table]:
    """Return each reader's rows that have a score. Names that differ only in case or spacing are one reader."""
    score_columns = [cells for column, cells in table.columns.items() if SCORE_COLUMN.fullmatch(column)]
    has_score = [any(cell.lower() not in MISSING_TOKENS for cell in row) for row in zip(*score_columns, strict=True)]
    if not any(has_score):
        raise InputError(
            f"{table.path}: no scores for the models' labels. It needs a column `score`, X_score for each label X, "
            "or columns named as FILE:COLUMN,COLUMN. If no file has a column X_score, name the labels with --labels"
        )
    table = table.filter_rows(has_score)
    if "reader" not in table:
        return {"": table}
    names = [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in table.read_ids("reader")]
    keys = ["".join(char for char in name.casefold() if char.isprintable() and char != " ") for name in names]
    return {names[keys.index(key)]: table.filter_rows([other == key for other in keys]) for key in dict.fromkeys(keys)}


def index_file_names(scans: Collection[str], manifest: Table | None) -> dict[str, str]:
    """Return the scan id of each file name that only one scan has, in its id or in the manifest's `path`."""
    paths = {scan: scan for scan in scans}
    if manifest is not None and "path" in manifest:
        paths |= dict(zip(read_scan_ids(manifest), manifest["path"], strict=True))
    names = {scan: PureWindowsPath(path).name for scan, path in paths.items()}
    counts = Counter(names.values())
    return {name: scan for scan, name in names.items() if counts[name] == 1}


def resolve_file_names(table: Table, scan_by_file_name: Mapping[str, str]) -> Table:
    """Replace the file names in the column scan_id with the ids of their scans."""
    scans = [scan_by_file_name.get(PureWindowsPath(cell).name, cell) for cell in table["scan_id"]]
    return table.replace_columns(table.drop_columns("scan_id") | {"scan_id": scans})
