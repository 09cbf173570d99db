"""Link predictions files to the runs and the manifest that --origin names, and verify each link."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cohort.manifest import get_task_mask, read_scan_ids, read_split
from cohort.predictions import PredictionTable, compute_model_id, read_predictions
from reporting.runs import RunResults, read_runs
from reporting.study import Study, get_membership_mask
from utils.cli import InputError
from utils.tables import Table, read_table, to_snake_case

MAX_SCORE_DIFFERENCE = 0.02  # between two scorings by one model; bf16 moves a risk by less than 0.01


def attach_runs(
    models: dict[str, list[RunResults]], files: Mapping[str, Sequence[PredictionTable]], directories: Sequence[Path]
) -> None:
    """Link each predictions file in `models` to its run; `directories` are in the order of the files."""
    names = [name for name, runs in models.items() if runs[0].has_external_predictions]
    if len(directories) != len(names):
        raise InputError(f"--origin has {len(directories)} runs for {len(names)} predictions files; give one for each")
    for name, directory in zip(names, directories, strict=True):
        run, *_ = read_runs(directory.resolve())
        if run.sweep_config.get("nested") or not run.validation_directories:
            raise InputError(f"--origin {directory}: expected a finished run, or a sweep without --nested")
        [file] = files[name]
        cells = set(file.table["model_id"]) if "model_id" in file.table else set()
        model_ids = {model_id for cell in cells for model_id in cell.split("+") if model_id}
        if mismatch := _compare_model_ids(run, model_ids) if model_ids else _compare_predictions(run, file):
            raise InputError(
                f"--origin {directory} did not produce {file.table.path}: {mismatch}; name the run that did"
            )
        run = replace(run, predictions_path=file.table.path, has_external_predictions=True)
        models[name] = [replace(run, verified_model_count=len(model_ids))]


def _compare_model_ids(run: RunResults, model_ids: set[str]) -> str | None:
    """Describe the mismatch, if an id is not that of the run's model.pt or of a fold's."""
    unmatched = set(model_ids)
    for directory in [run.directory, *run.validation_directories]:
        if unmatched and directory and (directory / "model.pt").exists():
            unmatched.discard(compute_model_id(directory / "model.pt"))
    return f"it has no model.pt with model_id {min(unmatched)}" if unmatched else None


def _compare_predictions(run: RunResults, file: PredictionTable) -> str | None:
    """Describe the mismatch, if `file` has a label that the run lacks, or other scores for the run's held-out scans."""
    run_files = _read_held_out_predictions(run)
    run_labels = {to_snake_case(label) for run_file in run_files for label in run_file.labels}
    if unknown := [label for label in file.labels if to_snake_case(label) not in run_labels]:
        return f"it does not predict {unknown[0]}"
    if run.sweep_config:  # `file` may be the mean of the folds' models, whose scores differ from the final model's
        return None
    for run_file in run_files:
        rows, run_rows = _match_scans(file.scans, run_file.scans)
        differences, is_same_cohort = [], len(rows) >= 10
        for label in file.labels:
            y, run_y = file.read_ground_truth(label), run_file.read_ground_truth(label)
            scores, run_scores = file.read_scores(label), run_file.read_scores(label)
            if y is not None and run_y is not None and scores is not None and run_scores is not None:
                is_same_cohort &= not np.any(np.abs(y[rows] - run_y[run_rows]) == 1)  # another site may reuse the ids
                if np.any(y[rows] == 1):
                    differences.append(np.median(np.abs(scores[rows] - run_scores[run_rows])))
        if is_same_cohort and max(differences, default=0) > MAX_SCORE_DIFFERENCE:
            return f"its {run_file.table.path.name} has other scores for the same scans"
    return None


def _read_held_out_predictions(run: RunResults) -> list[PredictionTable]:
    """Read the run's val.csv, or those of its sweep's folds, and its test.csv."""
    paths = [directory / "val.csv" for directory in run.validation_directories]
    paths += run.directory.glob("test.csv") if run.directory else []
    return [read_predictions(path) for path in paths]


def _match_scans(a: Sequence[str], b: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the indices in `a` and in `b` of the scan ids that both have."""
    b_indices = {scan: index for index, scan in enumerate(b)}
    a_indices = [index for index, scan in enumerate(a) if scan in b_indices]
    return a_indices, [b_indices[a[index]] for index in a_indices]


def find_training_patients(manifest: Table, run: RunResults, task: str) -> set[str]:
    """Verify that the run was trained on `manifest`, and return the ids of its training patients."""
    labels = dict.fromkeys(label for file in _read_held_out_predictions(run) for label in file.labels)
    known = [~np.isnan(manifest.read_flags(label, uncertain=np.nan)) for label in labels if label in manifest]
    train = get_training_mask(manifest, run, task) & np.any(known, 0)
    _check_training_count(manifest, run, int(train.sum()))
    return set(np.array(manifest["patient_id"], object)[train])


def get_training_mask(manifest: Table, run: RunResults, task: str) -> np.ndarray:
    """Return the mask of the rows that the run was trained on or, for a file without a run, could have been."""
    held_out: set[str] = set()
    for file in _read_held_out_predictions(run):
        _check_scans(manifest, file)
        # A sweep's final model also trains on the validation patients.
        if file.table.path.name == "test.csv" or not run.sweep_config:
            held_out.update(file.patients or [])
    train = get_task_mask(manifest, task) & ~get_membership_mask(manifest["patient_id"], held_out)
    has_outer_fold = run.sweep_config.get("nested") or run.config.get("outer_fold") is not None
    return train if has_outer_fold else train & (read_split(manifest) != "test")  # outer folds ignore the split


def _check_scans(manifest: Table, file: PredictionTable) -> None:
    """Raise unless `manifest` has every scan of a run's val.csv or test.csv, with the same patient and labels."""
    rows, manifest_rows = _match_scans(file.scans, read_scan_ids(manifest))
    prefix = f"{file.table.path.parent} was not trained on {manifest.path}"
    hint = "pass the manifest that it was trained on, or see --origin"
    if len(rows) < len(file.scans):
        raise InputError(f"{prefix}, which lacks {len(file.scans) - len(rows):,} scans of {file.table.path}; {hint}")
    patients = manifest["patient_id"]
    if file.patients and file.patients != [patients[row] for row in manifest_rows]:
        raise InputError(f"{prefix}, whose patient_id differs from {file.table.path}; {hint}")
    for label in file.labels:
        y = file.read_ground_truth(label)
        if y is not None and label in manifest:
            differs = ~np.isnan(y) & (y != manifest.read_flags(label, uncertain=np.nan)[manifest_rows])
            if differs.any():
                raise InputError(f"{prefix}, whose {label} differs from {file.table.path}; {hint}")


def _check_training_count(manifest: Table, run: RunResults, count: int) -> None:
    """Raise unless `count` exceeds the run's training scans by at most those that it skipped or excluded."""
    recorded = run.summary.get("scans", {}).get("train")
    if recorded is None or run.directory is None:
        return
    if run.config.get("outer_column"):  # it also excludes patients whose only scans at its site are outside the task
        return
    skipped_count = sum(len(read_table(path, ["problem"])) for path in run.directory.glob("skipped.csv"))
    excluded_count = sum(run.summary.get("left_out", {}).values())
    excluded_count += sum(run.summary.get("exclusions", {}).get("train", {}).values())
    if not recorded <= count <= recorded + skipped_count + excluded_count:
        raise InputError(
            f"{run.directory} was not trained on {manifest.path}, which has {count:,} training scans, not "
            f"{recorded:,}; give --origin the manifest that it was trained on"
        )


def link_patients_by_image(study: Study, origin: Table) -> set[tuple[int, str]]:
    """Return the pairs of a patient index of `study` and a patient id of `origin` that have an identical image file."""
    manifest = study.manifest
    if manifest is None or "path" not in manifest or "path" not in origin:
        return set()
    origin_images = defaultdict(list)
    for path, origin_patient in zip(origin.read_paths(), origin["patient_id"], strict=True):
        origin_images[_read_file_key(origin, path)].append((path, origin_patient))
    manifest_patients = manifest["patient_id"] if "patient_id" in manifest else read_scan_ids(manifest)
    scored = [
        (row, patient) for row, patient in zip(study.manifest_rows, study.patient_indices, strict=True) if row >= 0
    ]
    patient_indices = {manifest_patients[row]: patient for row, patient in scored}
    links = set()
    for path, patient in zip(manifest.read_paths(), manifest_patients, strict=True):
        for other, origin_patient in (
            origin_images[_read_file_key(manifest, path)] if patient in patient_indices else ()
        ):
            if path == other or filecmp.cmp(path, other, shallow=False):
                links.add((patient_indices[patient], origin_patient))
    return links


def _read_file_key(manifest: Table, path: str) -> tuple[object, ...]:
    """Return a key that identical files share. An absent file matches only the same row of the same manifest."""
    if not os.path.isfile(path):
        return manifest.path.resolve(), path
    with open(path, "rb") as file:
        return file.seek(os.path.getsize(path) // 2), hash(file.read(4096))
