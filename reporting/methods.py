"""Write the report's methods. What a run did is read only from its summary.json."""

import math
import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy
import sklearn

import metrics
from cohort.held_out import EXCLUSION_DESCRIPTIONS
from reporting.analysis import Analysis, Row
from reporting.runs import RunResults, RunsByModel
from reporting.text import ENCODER_SOURCES, format_count, join_words

MODEL_DESCRIPTIONS = {"finetune_single": "a single-image model", "train_mip": "a multi-image transformer"}
CLASSIFIER_STARTS = {
    "regression": "that regression",
    "stored": "the classifier of the initial model",
    "zero": "a classifier at zero",
    "random": "a random classifier",
}


def describe_models(models: RunsByModel) -> Iterator[str]:
    yield from (_describe_model(name, runs) for name, runs in models.items() if runs[0].directory)
    if names := [name for name, runs in models.items() if not runs[0].directory]:
        yield f"The scores of {join_words(names)} were read from files, with no record of how they were made."


def _describe_model(name: str, runs: Sequence[RunResults]) -> str:
    first = runs[0]
    values: dict[str, dict[str, None]] = defaultdict(dict)  # the outer folds of a nested sweep may differ
    for summary in (run.summary for run in runs):
        platform_values = {key: summary[key] for key in ("arch", "precision", "device") if key in summary}
        for key, value in (summary.get("settings", {}) | platform_values | summary.get("versions", {})).items():
            values[key.replace("_", " ")][" + ".join(map(str, value)) if isinstance(value, list) else str(value)] = None
    description = MODEL_DESCRIPTIONS.get(first.summary.get("script", ""), "a model")
    if first.summary.get("arch") == "gmic":
        description = "COVID-GMIC (Shamout et al. 2021), a single-image model"
    settings = ", ".join(f"{key} {' or '.join(options)}" for key, options in values.items())
    sentences = [f"{name} is {description}{f' ({settings})' if settings else ''}."]

    fits = [list(_describe_fit(run.summary, run.sweep_summary)) for run in runs]
    for sentence in dict.fromkeys(sentence for fit in fits for sentence in fit):
        count = sum(sentence in fit for fit in fits)
        sentences.append(f"{sentence}." if count == len(runs) else f"{sentence} ({count} of {len(runs)} outer folds).")
    if first.sweep_config.get("nested"):
        column = first.sweep_config.get("outer_column")
        folds = f"{len(runs)} outer folds, one for each value of {column}," if column else f"{len(runs)} outer folds"
        sentences.append(f"Each of {folds} was scored by a model tuned and trained on the other patients.")
    if first.sweep_config:
        grid = first.sweep_config["grid"] or {}
        grid_size = math.prod(len(values) for values in grid.values())
        choice = f"best of {grid_size} settings of {', '.join(grid)}" if grid_size > 1 else "one setting tried"
        folds = f"{len(first.validation_directories)}-fold " if first.validation_directories else ""
        sentences.append(f"After {folds}cross-validation by patient, the {choice} was trained again on all folds.")
    if first.has_external_predictions:
        count = first.verified_model_count
        source = f"the mean of {count} of these trained models" if count > 1 else "the trained model"
        sentences.append(f"The scans reported here were scored afterwards, by {source}.")
        if not count:
            sentences.append("The predictions have no model_id to confirm this.")
    return " ".join(sentences)


def _describe_fit(summary: dict[str, Any], sweep_summary: dict[str, Any]) -> Iterator[str]:
    """Yield sentences, without their full stops, on how one run was fitted."""
    if "initialization" not in summary:
        yield "It was trained by an older version, which did not record its settings or how it was fitted"
        return
    if summary["initialization"] == "calibration":
        yield "An earlier model was frozen, and a slope and an intercept (or only the latter) fitted for each label"
    else:
        yield f"Its encoder started from {ENCODER_SOURCES[summary['encoder_source']]}"
        if labels := summary["stored_labels"]:
            yield f"The classifier of the initial model was kept for {format_count(len(labels), 'label')}"
    if note := summary["stored_classifier_note"]:
        yield f"About the classifier of the initial model: {note.rstrip('.')}"
    if summary["regression_solved"]:
        yield "An L2 logistic regression was fitted to convergence on the frozen encoder's features, as epoch 0"
    if epochs := summary["trained_epochs"]:
        yield f"Training ran for {format_count(epochs, 'epoch')}, from {CLASSIFIER_STARTS[summary['initialization']]}"
        rule = "fixed in advance" if summary["epoch_selection"] == "fixed" else "chosen by validation loss"
        if sweep_summary.get("epoch_selection") == "median of the folds":
            rule = "the median of the epochs that validation loss chose in the folds"
        yield f"Epoch {summary['kept_epoch']} was kept, {rule}"
    else:
        yield "There was no gradient training"
    if summary["censoring_weights"]:
        yield "The fit was weighted for censoring"
    for split, title in (("train", "training scan"), ("val", "validation scan")):
        for status, count in summary["exclusions"].get(split, {}).items():
            yield f"It excluded {format_count(count, title)}: {EXCLUSION_DESCRIPTIONS[status]}"


def describe_baseline(columns: Sequence[str]) -> str:
    return (
        f"The baseline is a logistic regression (L2 penalty, C = 1) on {join_words(columns)}, with inputs "
        "standardised, and missing values marked and set to the mean. It was fitted to the training patients of "
        "the model that scores the most scans (where those are not recorded, to unscored patients outside the test "
        "split), and no fit scored a patient that it was trained on."
    )


def describe_statistics(analysis: Analysis, rows: Sequence[Row], sensitivity: float | None) -> Iterator[str]:
    """Yield a paragraph for each statistical method that `rows` of metrics.csv needed."""
    unit, study = analysis.unit, analysis.study
    yield (
        f"AUCs have 95% percentile intervals from {analysis.replicate_count:,} bootstrap resamples of {unit}s "
        f"(seed {analysis.seed}). Where a class has fewer than {metrics.SMALL_SAMPLE} effective {unit}s, they are "
        "widened to contain Newcombe's (2006) score interval, or for a difference the t interval. Calibration has "
        f"sandwich intervals, clustered by {unit}. A model beats chance if both a t-test on the bootstrap standard "
        "error and a Mann-Whitney test reject an AUC of 0.5. Models are compared by paired t-tests on the bootstrap "
        "standard error. Tests are two-sided at the 5% level, and Holm-adjusted over labels."
    )
    if analysis.with_mean:
        yield f"The mean is over all labels that have an interval, from one resample of {unit}s for all of them."
    if fold_counts := {len(runs) for runs in study.models.values()} - {1}:
        factors = " or ".join(f"{metrics.compute_cv_se_factor(count):.2f}" for count in sorted(fold_counts))
        yield (
            "A cross-validated model's AUC, AUPRC and ROC curve rank each scan only within its outer fold, and so "
            "does each difference from that model; all other statistics pool the folds. Its standard errors are "
            f"multiplied by {factors} for variation in training (Nadeau and Bengio 2003)."
        )
    if any("sites" in row for row in rows):
        yield (
            "Over held-out sites, the AUC is instead the random-effects mean (REML) of the sites' logit AUCs, and a "
            "difference is that of the sites' differences. Their intervals and tests are Hartung and Knapp's (2001)."
        )
    if any(row.get("censored") for row in rows):
        midpoints = " Only the window of each time was known, so it was placed in the middle of that window."
        yield (
            "All statistics weight each scan by the inverse probability that its label was observed. That is estimated "
            "by a Cox model of the censoring time, on a cubic polynomial of the rank of the model's score."
        ) + midpoints * any(
            row.get("censored") and study.lacks_follow_up_times(row["model"], row["label"]) for row in rows
        )
    if any("first_scan_auc" in row for row in rows):
        yield "For outcomes without a time, the AUC is also given for each patient's earliest or first listed scan."
    if sensitivity:
        yield (
            f"Thresholds were fixed for a sensitivity of {sensitivity:g} by validation or cross-validation, never on "
            f"the scans to which they apply. Operating points have Wilson intervals, clustered by {unit}."
        )
    yield (
        f"Statistics were computed with Python {platform.python_version()}, NumPy {np.__version__}, "
        f"SciPy {scipy.__version__} and scikit-learn {sklearn.__version__}."
    )
