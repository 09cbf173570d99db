"""Load the inputs of evaluate.py into a Study, in which each model keeps only its held-out scans."""

from collections.abc import Sequence
from pathlib import Path

from cohort import held_out
from cohort.manifest import read_scan_ids
from cohort.predictions import PredictionTable, read_predictions
from reporting import leakage, origin, score_files
from reporting.runs import RunResults, find_runs, parse_file_argument
from reporting.study import Study
from utils.cli import InputError
from utils.tables import Table, read_table


def check_choices(flag: str, values: Sequence[str], choices: Sequence[str]) -> None:
    for name in values:
        if name not in choices:
            raise InputError(f"{flag} {name}: not one of {', '.join(choices)}")


def read_manifest(path: Path) -> Table:
    try:
        return read_table(path, ["path"])
    except InputError:  # a table of subgroups needs no paths
        return read_table(path, ["scan_id"])


def load_study(
    model_arguments: Sequence[str],
    reader_arguments: Sequence[str],
    manifest_path: Path | None,
    origin_runs: Sequence[Path],
    origin_manifest_path: Path | None,
    is_declared: bool,
    labels: Sequence[str],
) -> Study:
    """Join the predictions by scan, and exclude leakage. `is_declared` is the flag --disjoint-patients."""
    manifest = read_manifest(manifest_path) if manifest_path else None
    models, files = _read_files(model_arguments, reader_arguments, manifest, labels)
    if is_declared and not any(runs[0].has_external_predictions for runs in models.values()):
        raise InputError("--disjoint-patients applies to predictions files; for a run, pass it to the training script")
    if origin_runs:
        origin.attach_runs(models, files, origin_runs)
    origin_manifest = read_manifest(origin_manifest_path) if origin_manifest_path else None
    study = Study(models, files, manifest, origin_manifest, is_declared)
    if "mean" in study.labels:
        raise InputError("no label may be named 'mean', which denotes the mean over labels; rename its columns")
    leakage.exclude_leakage(study)
    study.exclude_withheld_scans()
    for name, [file, *_] in files.items():
        if not study.get_evaluated_mask(name).any():
            raise InputError(f"{file.table.path}: nothing to evaluate. {_explain_empty_evaluation(study, name)}")
    return study


def _read_files(
    model_arguments: Sequence[str],
    reader_arguments: Sequence[str],
    manifest: Table | None,
    default_labels: Sequence[str],
) -> tuple[dict[str, list[RunResults]], dict[str, list[PredictionTable]]]:
    """Return the runs of each model, and the predictions of each model and reader, in the order of the arguments."""
    arguments = [parse_file_argument(text) for text in [*model_arguments, *reader_arguments]]
    entries: dict[int, list[tuple[str, list[RunResults], list[PredictionTable]]]] = {}  # by argument
    for index, argument in enumerate(arguments[: len(model_arguments)]):
        if (runs := find_runs(argument)) or not argument.columns:
            path, runs = argument.path, runs or [RunResults(argument.path)]
            directory = path.resolve() if path.is_dir() else path.resolve().parent
            name = argument.name or (directory.name if path.is_dir() or path.stem in ("test", "val") else path.stem)
            entries[index] = [(name, runs, [read_predictions(run.predictions_path) for run in runs])]

    # The other files take their labels, and perhaps their scan ids, from those.
    standard_files = [file for [(_, _, model_files)] in entries.values() for file in model_files]
    labels = dict.fromkeys(label for file in standard_files for label in file.labels) or dict.fromkeys(default_labels)
    scans = {scan for file in standard_files for scan in file.scans} or set(read_scan_ids(manifest) if manifest else ())
    for index in sorted(set(range(len(arguments))) - entries.keys()):
        table = score_files.read_score_table(arguments[index])
        if scans and scans.isdisjoint(table["scan_id"]):
            table = score_files.resolve_file_names(table, score_files.index_file_names(scans, manifest))
        runs = [RunResults(table.path)] if index < len(model_arguments) else []
        parts = list(score_files.split_scores(arguments[index], table, labels))
        entries[index] = [(name, runs, [file]) for name, file in parts]
        labels |= dict.fromkeys(label for _, file in parts for label in file.labels if runs)

    models, files = {}, {}
    for name, runs, model_files in (entry for index in sorted(entries) for entry in entries[index]):
        if name in files:
            raise InputError(f"two files or readers are named '{name}'; name them with NAME=FILE")
        models[name], files[name] = runs, model_files
    return {name: runs for name, runs in models.items() if runs}, files


def _explain_empty_evaluation(study: Study, model: str) -> str:
    exclusions = leakage.count_exclusions(study, model)
    counts = "".join(f"{count:,} scans are excluded: {reason}. " for reason, count in exclusions.items())
    if any(held_out.EXCLUSION_DESCRIPTIONS[status] in exclusions for status in (held_out.SAME_ID, held_out.UNCHECKED)):
        is_run = not study.models[model][0].has_external_predictions
        return f"{counts}{held_out.DECLARATION_HINT} {'to the training script' if is_run else 'and --data'}"
    return (
        f"{counts}It needs a column X_score, and held-out scans whose ground truth X is in this or another file under "
        "the same scan_id. For ground truth from --data, it needs the column leakage, or --disjoint-patients"
    )
