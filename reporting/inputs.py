"""Load the inputs of evaluate.py into a Study."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cohort.predictions import read_predictions
from reporting import origin, readers, text
from reporting.study import RunResults, Study, read_manifest
from utils.cli import InputError


def check_choices(flag: str, values: Sequence[str], choices: Sequence[str]) -> None:
    for name in values:
        if name not in choices:
            raise InputError(f"{flag} {name}: not one of {', '.join(choices)}")


def load_study(
    models: dict[str, list[RunResults]],
    reader_arguments: Sequence[str],
    data: Path | None,
    origin_runs: Sequence[Path],
    origin_data: Path | None,
    selected_labels: Sequence[str] | None,
    resample: str,
) -> tuple[Study, list[str]]:
    """Join the predictions by scan, and exclude those that overlap with training. Also returns the readers' names."""
    files = {name: [read_predictions(run.predictions_path) for run in runs] for name, runs in models.items()}
    if origin_runs:
        origin.attach_runs(models, files, origin_runs)
    labels = dict.fromkeys(label for model_files in files.values() for file in model_files for label in file.labels)
    reader_files = readers.read_readers(reader_arguments, models, labels)
    files |= {name: [file] for name, file in reader_files.items()}
    study = Study(files, read_manifest(data) if data else None)
    if origin_data:
        origin.attach_manifest(study, models, read_manifest(origin_data))

    for name, [file, *_] in files.items():
        if not study.get_evaluated_mask(name).any():
            raise InputError(f"{file.table.path}: {text.describe_empty_evaluation(study, name)}")
    if selected_labels:
        check_choices("--labels", selected_labels, study.labels)
        study.labels = list(dict.fromkeys(selected_labels))
    evaluated = np.any([study.get_evaluated_mask(name) for name in models], 0)
    if resample == "patient" and (anonymous := study.scan_ids[evaluated & (study.patient_ids == "")]).size:
        raise InputError(
            f"{len(anonymous):,} scans, such as {anonymous[0]}, have no patient_id, and intervals resample patients. "
            "Add that column or pass the manifest as --data; if each patient has one scan, pass --resample scan"
        )
    return study, list(reader_files)
