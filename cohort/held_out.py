"""Decide which scans are held out from a model. Training, calibration, predict.py and evaluate.py all call this."""

from collections.abc import Sequence

import numpy as np

# The values of the column `leakage` in predictions, and of `reason` in a run's excluded.csv.
CLEARED = ""
DECLARED = "declared"
OVERLAP = "overlap"
SAME_ID = "same_id"
UNCHECKED = "unchecked"
OUTSIDE_TASK = "outside_task"
UNREADABLE = "unreadable"

EXCLUSION_DESCRIPTIONS = {
    OVERLAP: "an image of the patient, or a copy of it, was used in supervised training",
    SAME_ID: "a training patient has the same patient_id",
    UNCHECKED: "the model has no complete record of its training images, or the scan has no patient_id",
    OUTSIDE_TASK: "outside the model's task",
    UNREADABLE: "the image is unreadable",
}
DECLARATION_HINT = "If none of these patients was used in the model's training, pass --disjoint-patients"


def classify_leakage(
    patient_ids: Sequence[str] | np.ndarray,
    is_image_match: np.ndarray | bool = False,
    is_id_match: np.ndarray | bool = False,
    is_unchecked: np.ndarray | bool = False,
    is_declared: np.ndarray | bool = False,
) -> np.ndarray:
    """Return the leakage status of each scan. Evidence about one scan applies to all scans of its patient.

    is_image_match: the image, or a copy of it, was used in supervised training. No declaration overrides that.
    is_id_match: a training patient has this patient_id.
    is_unchecked: the record of the training images is missing or incomplete.
    is_declared: the user passed --disjoint-patients, which clears an id match and an unchecked scan.
    """
    patients = np.array(patient_ids, object)

    def spread_to_patient(mask: np.ndarray | bool) -> np.ndarray:
        matched_patients = set(patients[np.broadcast_to(mask, len(patients))])
        return np.array([patient in matched_patients for patient in patients], bool)

    has_image_match, has_id_match, has_unchecked = map(spread_to_patient, (is_image_match, is_id_match, is_unchecked))
    conditions = [has_image_match, (has_id_match | has_unchecked) & is_declared, has_id_match, has_unchecked]
    return np.select(conditions, [OVERLAP, DECLARED, SAME_ID, UNCHECKED], CLEARED).astype(object)


def is_held_out(status: np.ndarray) -> np.ndarray:
    """Return the mask of the scans that may enter an AUC or a calibration fit."""
    return (status == CLEARED) | (status == DECLARED)
