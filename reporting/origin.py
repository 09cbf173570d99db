"""Find each model's training patients, from the column `leakage` and from --origin, and exclude their scans."""

import filecmp
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cohort import held_out
from cohort.manifest import get_task_mask, read_scan_ids, read_split
from cohort.predictions import PredictionTable, compute_model_id, read_predictions
from reporting.inputs import RunRecord, ScoreSource, read_runs
from reporting.study import Study, find_rows, take_rows
from utils.cli import InputError
from utils.tables import Table, get_membership_mask, group_values, read_table, to_snake_case

MAX_SCORE_DIFFERENCE = 0.02  # between two scorings by one model; bf16 moves a risk by less than 0.01


def attach_runs(sources: Sequence[ScoreSource], directories: Sequence[Path]) -> None:
    """Verify that each of `directories` produced the predictions file at its index, and make it that file's run."""
    sources = [source for source in sources if source.runs and source.runs[0].is_external]
    if len(directories) != len(sources):
        raise InputError(f"--origin has {len(directories)} runs for {len(sources)} files; give one for each")
    for (_, runs, [file]), directory in zip(sources, directories, strict=True):
        run, *_ = read_runs(directory.resolve())
        if run.sweep_config.get("nested") or not (run.directory and run.validation_files):
            raise InputError(f"--origin {directory}: expected a finished run, or a sweep without --nested")
        model_ids = set("+".join(file.table["model_id"]).split("+")) - {""} if "model_id" in file.table else set()
        model_files = {run.directory / "model.pt", *(path.with_name("model.pt") for path in run.validation_files)}
        prefix = f"--origin {directory} did not produce {file.table.path}"
        if unmatched := model_ids - {compute_model_id(path) for path in model_files if path.exists()}:
            raise InputError(f"{prefix}: it has no model.pt with model_id {min(unmatched)}; name the run that did")
        if not model_ids and (mismatch := _compare_predictions(run, file)):
            raise InputError(f"{prefix}: {mismatch}; name the run that did")
        runs[0] = run._replace(is_external=True, verified_model_count=len(model_ids))


def _compare_predictions(run: RunRecord, file: PredictionTable) -> str | None:
    """Describe the mismatch, if `file` has a label that the run lacks, or other scores for the run's held-out scans."""
    run_files = _read_held_out_predictions(run)
    run_labels = {to_snake_case(label) for run_file in run_files for label in run_file.labels}
    if unknown := [label for label in file.labels if to_snake_case(label) not in run_labels]:
        return f"it does not predict {unknown[0]}"
    for run_file in [] if run.sweep_config else run_files:  # `file` may be the mean of a sweep's folds
        rows = find_rows(run_file.table, file.scans)
        is_same_cohort = (rows >= 0).sum() >= 10
        differences = []
        for label in [label for label in file.labels if label in file.table and label in run_file.table]:
            y = file.table.read_flags(label)
            run_y = take_rows(run_file.table.read_flags(label), rows)
            is_same_cohort &= not np.any(np.abs(y - run_y) == 1)  # another site may reuse the scan ids
            if np.any(y[rows >= 0] == 1):
                errors = file.read_scores(label) - take_rows(run_file.read_scores(label), rows)
                differences.append(np.nanmedian(np.abs(errors)))
        if is_same_cohort and max(differences, default=0) > MAX_SCORE_DIFFERENCE:
            return f"its {run_file.table.path.name} has other scores for the same scans"
    return None


def _read_held_out_predictions(run: RunRecord) -> list[PredictionTable]:
    """Read the run's val.csv, or those of its sweep's folds, and its test.csv."""
    test_files = run.directory.glob("test.csv") if run.directory else ()
    return [read_predictions(path) for path in [*run.validation_files, *test_files]]


def get_training_mask(manifest: Table, run: RunRecord, task: str) -> np.ndarray:
    """Return the mask of the rows that the run was trained on or, for a file without a run, could have been."""
    held_out_patients: set[str] = set()
    for file in _read_held_out_predictions(run):
        if mismatch := _compare_scans(manifest, file):
            hint = "pass the manifest that it was trained on, or see --origin"
            raise InputError(f"{file.table.path} is not from a run on {manifest.path}, {mismatch}; {hint}")
        if file.table.path.name == "test.csv" or not run.sweep_config:  # a sweep's final model trains on all folds
            held_out_patients.update(file.patients or [])
    train = get_task_mask(manifest, task) & ~get_membership_mask(manifest["patient_id"], held_out_patients)
    has_outer_fold = run.sweep_config.get("nested") or run.config.get("outer_fold") is not None
    return train if has_outer_fold else train & (read_split(manifest) != "test")  # outer folds ignore the split


def _compare_scans(manifest: Table, file: PredictionTable) -> str | None:
    """Describe the mismatch, unless `manifest` has every scan of `file`, with the same patient and labels."""
    rows = find_rows(manifest, file.scans)
    if (rows < 0).any():
        return f"which lacks {(rows < 0).sum():,} scans"
    if file.patients and file.patients != np.array(manifest["patient_id"], object)[rows].tolist():
        return "whose patient_id differs"
    for label in [label for label in file.labels if label in file.table and label in manifest]:
        y = file.table.read_flags(label)
        if np.any(~np.isnan(y) & (y != manifest.read_flags(label, uncertain=np.nan)[rows])):
            return f"whose {label} differs"
    return None


def _find_training_patients(manifest: Table, run: RunRecord, task: str) -> set[str]:
    """Verify that the run was trained on `manifest`, and return the ids of its training patients."""
    labels = {label for file in _read_held_out_predictions(run) for label in file.labels if label in manifest}
    known = [~np.isnan(manifest.read_flags(label, uncertain=np.nan)) for label in labels]
    train = get_training_mask(manifest, run, task) & np.any(known, 0)
    recorded = run.summary.get("scans", {}).get("train")
    # --outer-column also excludes patients whose only scans at its site are outside the task, and does not count them.
    if run.directory and recorded is not None and not run.config.get("outer_column"):
        omitted = sum(len(read_table(path, ["problem"])) for path in run.directory.glob("skipped.csv"))
        omitted += sum(run.summary.get("left_out", {}).values())
        omitted += sum(run.summary.get("exclusions", {}).get("train", {}).values())
        if not recorded <= train.sum() <= recorded + omitted:
            raise InputError(
                f"{run.directory} was not trained on {manifest.path}, which has {train.sum():,} training scans, not "
                f"{recorded:,}; give --origin the manifest that it was trained on"
            )
    return set(np.array(manifest["patient_id"], object)[train])


def read_trained_ids(run: RunRecord) -> set[str]:
    """Return the training patients that a run of --origin recorded. predict.py may not have had that file."""
    if not (run.is_external and run.directory and (run.directory / "training_patients.csv").exists()):
        return set()
    table = read_table(run.directory / "training_patients.csv", ["patient_id", "status"])
    return set(table.filter_rows([status != held_out.DECLARED for status in table["status"]])["patient_id"])


def _link_patients(study: Study, origin: Table) -> set[tuple[int, str]]:
    """Return the pairs of a patient index of `study` and a patient id of `origin` that have an identical image file."""
    manifest = study.manifest
    if manifest is None or "path" not in manifest or "path" not in origin:
        return set()
    images = zip(origin.read_paths(), origin["patient_id"], strict=True)
    origin_images = group_values((_read_file_key(origin, path), (path, patient)) for path, patient in images)
    patients = manifest["patient_id"] if "patient_id" in manifest else read_scan_ids(manifest)
    indices = {patients[row]: study.patient_indices[scan] for scan, row in enumerate(study.manifest_rows) if row >= 0}
    links = set()
    for path, patient in zip(manifest.read_paths(), patients, strict=True):
        for other, origin_patient in origin_images[_read_file_key(manifest, path)] if patient in indices else ():
            if path == other or filecmp.cmp(path, other, shallow=False):
                links.add((indices[patient], origin_patient))
    return links


def _read_file_key(manifest: Table, path: str) -> tuple[object, ...]:
    """Return a key that identical files share. An absent file matches only the same row of the same manifest."""
    if not os.path.isfile(path):
        return manifest.path.resolve(), path
    with open(path, "rb") as file:
        return file.seek(os.path.getsize(path) // 2), hash(file.read(4096))


def exclude_leakage(study: Study) -> None:
    """Exclude each model's scans that are not held out. Reject a model or reader that has none left to evaluate."""
    if study.origin_manifest is not None:
        study.origin_links = _link_patients(study, study.origin_manifest)
    for model, [run, *_] in study.models.items():
        cells = study.leakage_cells[model]
        trained = set()
        if run.is_external and study.origin_manifest is not None:
            trained = _find_training_patients(study.origin_manifest, run, study.infer_task(model))
        linked = {patient for patient, origin_patient in study.origin_links if origin_patient in trained}
        trained |= read_trained_ids(run)
        status = held_out.classify_leakage(
            study.patient_indices,
            is_image_match=(cells == held_out.OVERLAP) | get_membership_mask(study.patient_indices, linked),
            is_id_match=(cells == held_out.SAME_ID) | get_membership_mask(study.patient_ids, trained),
            is_unchecked=cells == held_out.UNCHECKED,
            is_declared=study.is_declared | (cells == held_out.DECLARED),
        )
        status[cells == held_out.OUTSIDE_TASK] = held_out.OUTSIDE_TASK
        for value, description in held_out.EXCLUSION_DESCRIPTIONS.items():
            study.exclude_scans(model, status == value, description)
    study.exclude_unlabelled_scans()
    for name in study.scores:
        if not study.get_evaluated_mask(name).any():
            raise InputError(f"{name}: nothing to evaluate. {_explain_empty_evaluation(study, name)}")


def _explain_empty_evaluation(study: Study, model: str) -> str:
    exclusions = count_excluded_scans(study, model)
    counts = "".join(f"{count:,} scans are excluded: {reason}. " for reason, count in exclusions.items())
    if any(held_out.EXCLUSION_DESCRIPTIONS[status] in exclusions for status in (held_out.SAME_ID, held_out.UNCHECKED)):
        target = "and --data" if study.models[model][0].is_external else "to the training script"
        return f"{counts}{held_out.DECLARATION_HINT} {target}"
    return (
        f"{counts}It needs a column X_score, and held-out scans whose ground truth X is in this or another file under "
        "the same scan_id. For ground truth from --data, it needs the column leakage, or --disjoint-patients"
    )


def count_excluded_scans(study: Study, model: str) -> Counter[str]:
    """Return the number of the model's scans that were excluded here or by its runs, by reason."""
    counts = Counter({reason: int(mask.sum()) for reason, mask in study.exclusions[model].items()})
    for summary in (run.summary for run in study.models.get(model, ()) if not run.is_external):
        older_counts = {held_out.OVERLAP: summary.get("left_out", {}).get("test", 0)}
        for status, count in summary.get("exclusions", {"test": older_counts}).get("test", {}).items():
            counts[held_out.EXCLUSION_DESCRIPTIONS[status]] += count
    return +counts


def has_declaration(study: Study, model: str) -> bool:
    """Return whether the user declared the patients of a predictions file disjoint, here or to predict.py."""
    is_declared = study.is_declared or held_out.DECLARED in study.leakage_cells[model]
    return study.models[model][0].is_external and is_declared


def get_unscored_mask(study: Study, scored: np.ndarray, patient_ids: Sequence[str], is_declared: bool) -> np.ndarray:
    """Return which `patient_ids` of the training site have no scan in `scored`, so a fit or threshold may use them."""
    scored_patients = set(study.patient_indices[scored])
    linked = {origin_patient for patient, origin_patient in study.origin_links if patient in scored_patients}
    is_image_match = get_membership_mask(patient_ids, linked)
    is_id_match = get_membership_mask(patient_ids, set(study.patient_ids[scored]))
    return held_out.is_held_out(held_out.classify_leakage(patient_ids, is_image_match, is_id_match, False, is_declared))
