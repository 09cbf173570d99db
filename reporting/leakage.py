"""Collect the evidence that a scored patient was used in training, and apply `held_out.classify_leakage` to it."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from cohort import held_out
from cohort.predictions import read_predictions
from reporting import origin
from reporting.runs import RunResults
from reporting.study import Study, get_membership_mask
from utils.tables import read_table


def exclude_leakage(study: Study) -> None:
    """Exclude each model's scans that are not held out, by its column `leakage` and by the manifest of --origin."""
    if study.origin_manifest is not None:
        study.origin_links = origin.link_patients_by_image(study, study.origin_manifest)
    for model, [run, *_] in study.models.items():
        cells, trained = study.leakage_cells[model], set[str]()
        if run.has_external_predictions and study.origin_manifest is not None:
            trained = origin.find_training_patients(study.origin_manifest, run, study.infer_task(model, run))
        linked = {patient for patient, origin_patient in study.origin_links if origin_patient in trained}
        status = held_out.classify_leakage(
            study.patient_indices,
            is_image_match=(cells == held_out.OVERLAP) | get_membership_mask(study.patient_indices, linked),
            is_id_match=(cells == held_out.SAME_ID)
            | get_membership_mask(study.patient_ids, trained | _read_trained_ids(run)),
            is_unchecked=cells == held_out.UNCHECKED,
            is_declared=study.is_declared | (cells == held_out.DECLARED),
        )
        status[cells == held_out.OUTSIDE_TASK] = held_out.OUTSIDE_TASK
        for value, description in held_out.EXCLUSION_DESCRIPTIONS.items():
            study.exclude_scans(model, status == value, description)


def _read_trained_ids(run: RunResults) -> set[str]:
    """Return the training patients that the run of --origin recorded. predict.py may not have had that file."""
    if not (run.has_external_predictions and run.directory and (run.directory / "training_patients.csv").exists()):
        return set()
    table = read_table(run.directory / "training_patients.csv", ["patient_id", "status"])
    return {
        patient
        for patient, status in zip(table["patient_id"], table["status"], strict=True)
        if status != held_out.DECLARED
    }


def describe_missing_checks(study: Study, model: str, run: RunResults) -> Iterator[str]:
    """Yield what the evidence does not establish about the scans of a predictions file."""
    if run.directory is None and model in study.checked_models:
        yield (
            "without --origin it could not be checked whether predict.py compared patient ids (training_patients.csv), "
            "or whether these patients were used for validation or to pretrain the encoder"
        )
    elif run.directory is None:
        yield "the file has no record of the training patients, so overlap with them was not checked"
    else:
        patients = study.patient_ids[study.get_scored_mask(model)]
        if model not in study.checked_models:
            yield "the file has no column leakage, so its images were not checked against the run's trained_on.npy"
        if "" in patients or not (study.origin_manifest or _read_trained_ids(run)):
            yield "patient ids could not be checked: the run has no training_patients.csv, or a scan has no patient_id"
        files = [read_predictions(directory / "val.csv") for directory in run.validation_directories]
        validated = {patient for file in files for patient in file.patients or ()}
        if count := get_membership_mask(patients, validated).sum():
            yield f"a validation patient's id is on {count:,} of the scans, so the results may be optimistic"


def count_exclusions(study: Study, model: str) -> Counter[str]:
    """Return the number of the model's scans that were excluded here or by its runs, by reason."""
    counts = Counter({reason: int(mask.sum()) for reason, mask in study.exclusions[model].items()})
    for summary in (run.summary for run in study.models.get(model, ()) if not run.has_external_predictions):
        older_counts = {held_out.OVERLAP: summary.get("left_out", {}).get("test", 0)}
        for status, count in summary.get("exclusions", {"test": older_counts}).get("test", {}).items():
            counts[held_out.EXCLUSION_DESCRIPTIONS[status]] += count
    return +counts


def has_declaration(study: Study, model: str, run: RunResults) -> bool:
    """Return whether the user declared the patients of a predictions file disjoint, here or to predict.py."""
    return run.has_external_predictions and (study.is_declared or held_out.DECLARED in study.leakage_cells[model])


def get_unscored_mask(study: Study, scored: np.ndarray, patient_ids: Sequence[str], is_declared: bool) -> np.ndarray:
    """Return which `patient_ids` of the training site have no scan in `scored`, so a fit or threshold may use them."""
    scored_patients = set(study.patient_indices[scored])
    linked = {origin_patient for patient, origin_patient in study.origin_links if patient in scored_patients}
    is_id_match = get_membership_mask(patient_ids, set(study.patient_ids[scored]))
    status = held_out.classify_leakage(
        patient_ids, get_membership_mask(patient_ids, linked), is_id_match, False, is_declared
    )
    return held_out.is_held_out(status)
