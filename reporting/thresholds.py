"""Each model's thresholds for a wanted sensitivity, from its validation predictions."""

from collections.abc import Mapping, Sequence

import numpy as np

import metrics
from cohort import risk_table
from plumbing.cli import InputError
from reporting.runs import Run
from reporting.sites import Sites
from reporting.study import ByModel, Study


def from_validation(study: Study, models: Mapping[str, Sequence[Run]], sites: Sites, sensitivity: float) -> ByModel:
    """The threshold that applies to each scan: a nested sweep has one for each outer fold. NaN where there is none."""
    thresholds: ByModel = {}
    for model, runs in models.items():
        thresholds[model] = {label: np.full(len(study.scans), np.nan) for label in study.labels(model)}
        for number, run in enumerate(runs):
            own = study.scored_by[model] == number
            for label, (y, scores) in _validation(study, run, own & study.labelled(), sites.of(run)).items():
                if label in thresholds[model]:
                    thresholds[model][label][own] = metrics.threshold_for(sensitivity, y, scores)
    if all(np.isnan(values).all() for by_label in thresholds.values() for values in by_label.values()):
        raise InputError(
            "--sensitivity fixes thresholds on validation predictions, and there are none with an event among patients "
            "who are not scored. Pass the folder of a sweep, or of a run with a validation split; or for predictions "
            "made later or at another site, name the run and its manifest with --origin"
        )
    return thresholds


def _validation(study: Study, run: Run, scored: np.ndarray, sites: Sites) -> dict[str, np.ndarray]:
    """By label, [truth, scores] of the run's validation scans, less those of patients who are being scored."""
    held_out = sites.ids_at_origin(study, scored)
    unnamed_scans = study.scans[scored & (study.patient_ids == "")]  # their scan_id is all there is to go by
    parts: dict[str, list[np.ndarray]] = {}
    for folder in run.validated_in:
        file = risk_table.read(folder / "val.csv")
        fair = ~np.isin(file.scans, unnamed_scans) & ~np.isin(file.patients or file.scans, list(held_out))
        for label in study.truth:
            y, scores = file.truth(label), file.scores(label)
            if y is not None and scores is not None:
                parts.setdefault(label, []).append(np.array([y, scores])[:, fair & ~np.isnan(y)])
    return {label: np.hstack(own) for label, own in parts.items()}
