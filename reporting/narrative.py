"""Describe the report's results, limitations and methods in sentences. None contains a path or an id."""

import math
import platform
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import scipy
import sklearn

import metrics
from cohort.held_out import EXCLUSION_DESCRIPTIONS
from cohort.manifest import get_label_names, get_task_mask
from cohort.predictions import read_predictions
from reporting import origin
from reporting.analysis import CENSORING_NOTE, NO_GROUND_TRUTH_NOTE, SIGNIFICANCE_LEVEL, Analysis, Results, Row
from reporting.inputs import RunRecord
from reporting.layout import format_label, format_window, join_words, name_skipped_site
from reporting.study import BASELINE, NOT_SHARED, Study, get_event
from utils.tables import get_membership_mask, group_values

MODEL_DESCRIPTIONS = {"finetune_single": "a single-image model", "train_mip": "a multi-image transformer"}
ENCODER_SOURCES = {
    "scratch": "random weights",
    "imagenet": "ImageNet weights",
    "chexpert": "weights trained on CheXpert",
    "hub": "a model of the Hugging Face hub",
    "moco": "MoCo pretraining",
    "supervised": "an earlier supervised run",
    "file": "a file of weights",
}
CLASSIFIER_STARTS = {
    "regression": "that regression",
    "stored": "the classifier of the initial model",
    "zero": "a classifier at zero",
    "random": "a random classifier",
}


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_cohort(study: Study, metric_rows: Sequence[Row], labels: Sequence[str]) -> str:
    """Count the scans behind the AUCs of `labels`, or else of all labels, and the events of the last label."""

    def describe_scans(mask: np.ndarray) -> str:
        patients = _format_count(len(np.unique(study.patient_indices[mask])), "patient")
        return _format_count(mask.sum(), "scan") + (f" of {patients}" if study.has_patient_ids else "")

    rows = [row for row in metric_rows if row["label"] in labels and not math.isnan(row["auc"])] or metric_rows
    scored = np.any([row["mask"] for row in rows if row["label"] != "mean"], 0)
    label = [label for label in labels or study.labels if label != "mean"][-1]
    cohort = f"The cohort has {describe_scans(scored)} with a score and a known outcome"
    return f"{cohort}; '{format_label(label)}' is positive for {describe_scans(scored & (study.y_true[label] == 1))}."


def describe_model_notes(study: Study, metric_rows: Sequence[Row]) -> Iterator[str]:
    """Yield what a reader must know to interpret the table of AUCs."""
    for model, runs in study.models.items():
        if count := sum(run.summary.get("script") == "train_mip" and not run.summary["uses_history"] for run in runs):
            scope = f" in {count} of its {len(runs)} outer folds" if count < len(runs) else ""
            yield f"{model}: This model does not use earlier scans{scope}. Its transformer contributes nothing."
    if site_count := max(row.get("sites", 0) for row in metric_rows):
        yield f"AUCs over up to {site_count} held-out sites are means (random effects), not predictions for a new site."


def describe_tests(study: Study, results: Results, labels: list[str], references: list[str]) -> Iterator[str]:
    """Yield a paragraph on `labels` for each comparator: chance, a single reference, and the baseline."""
    tests = [(row["model"], "chance", row, row["auc"] - 0.5, row["p_chance_holm"]) for row in results["metrics"]]
    for row in results["comparisons"]:
        if row["b"] == BASELINE and study.baseline_columns:
            tests.append((row["a"], "the no-image baseline", row, row["difference"], row["p_holm"]))
        elif [row["a"]] == references:
            tests.append((row["b"], row["a"], row, -row["difference"], row["p_holm"]))
        elif [row["b"]] == references:
            tests.append((row["a"], row["b"], row, row["difference"], row["p_holm"]))
    signs: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))  # by comparator, model, label
    for model, comparator, row, difference, p_value in tests:
        if row["label"] in labels and row["label"] != "mean" and not math.isnan(p_value):
            signs[comparator][model][row["label"]] = int(np.sign(difference)) if p_value < SIGNIFICANCE_LEVEL else 0
    for comparator, by_model in signs.items():  # models with the same results share a sentence
        groups = group_values((any(by_label.values()) and str(by_label), name) for name, by_label in by_model.items())
        yield " ".join(_describe_signs(names, by_model[names[0]], comparator) for names in groups.values())
    if signs and len(study.labels) > 1:
        yield "These tests are adjusted for the number of labels, so they are stricter than the intervals."


def _describe_signs(models: Sequence[str], signs: dict[str, int], comparator: str) -> str:
    """Return the sentence for `models` whose significant differences from `comparator` have these signs, by label."""
    beats, to_be = ("beats", "is") if len(models) == 1 else ("beat", "are")
    noun = "window" if get_event(next(iter(signs))) else "label"
    clauses = []
    for sign, verb in ((1, beats), (-1, f"{to_be} WORSE than")):
        if labels := [label for label in signs if signs[label] == sign]:
            hours = [window.removesuffix(" hours") for window in map(format_window, labels) if " hours" in window]
            others = [label for label in labels if " hours" not in format_window(label)]
            scope = join_words([f"{join_words(hours)} hours", *others] if hours else others)
            clauses.append(f"{verb} {comparator} for {f'every {noun}' if len(labels) == len(signs) > 1 else scope}")
    if not clauses:
        return f"{join_words(models)} {to_be} not shown to beat {comparator}."
    remainder = f"; the other {noun}s are inconclusive" if 0 in signs.values() else ""
    return f"{join_words(models)} {' and '.join(clauses)}{remainder}."


def describe_limitations(study: Study, metric_rows: Sequence[Row]) -> Iterator[str]:
    """Yield the sources of bias, and the counts of excluded and censored scans. Models share a line if they can."""
    texts = [(text, model) for model in study.scores for text in _describe_model_limits(study, model, metric_rows)]
    yield from (f"For {join_words(models)}, {text}." for text, models in group_values(texts).items())
    rows = [row for row in metric_rows if not math.isnan(row["auc"])]
    if count := max((row.get("censored") or 0 for row in rows), default=0):
        yield (
            f"Up to {_format_count(count, 'scan')} are censored: follow-up ended within the window. The others are "
            "weighted to stand for them, which assumes that, given the score, censoring is unrelated to the outcome."
        )
    if count := max((row.get("unknown", 0) for row in rows), default=0):
        yield f"The outcome is unknown for up to {_format_count(count, 'scan')}. Results use the complete cases."
    y_by_label = study.y_true
    mask = study.has_cell.get("any_ever", False)  # an outer fold may omit that label
    if (manifest := study.manifest) and "any_ever" in manifest:
        mask = get_task_mask(manifest, "mip")
        y_by_label = {name: manifest.read_flags(name) for name in get_label_names(manifest, "mip")}
    events = [y == 1 for label, y in y_by_label.items() if get_event(label) not in ("", "any", "oxygen")]
    if count := np.sum(mask & np.any(events, 0) & np.isnan(y_by_label.get("any_ever", 0))):
        yield (
            f"For {_format_count(count, 'scan')} with a known event, 'any' is blank because another of its events is "
            "unknown. To omit that event, run prepare.py with --adverse."
        )
    if count := np.sum(study.get_evaluated_mask(*study.models) & study.order_unknown):
        yield (
            f"For {_format_count(count, 'scan')} the outcome is yes/no without a time, so the scan may follow its "
            "event: those results may show detection rather than prognosis."
        )


def _describe_model_limits(study: Study, model: str, metric_rows: Sequence[Row]) -> Iterator[str]:
    for reason, count in origin.count_excluded_scans(study, model).items():
        if model in study.models or reason != NOT_SHARED:  # the models' line counts those
            yield f"{_format_count(count, 'scan')} {'is' if count == 1 else 'are'} excluded: {reason}"
    if model in study.models:
        yield from _describe_training_limits(study, model, study.models[model])
        for label in study.get_labels(model):
            if count := sum(len(file.scans) for file in study.files[model] if f"{label}_score" not in file.table):
                yield f"{label} excludes {_format_count(count, 'scan')} of outer folds that lack a class in training"
    rows = [row for row in metric_rows if row["model"] == model and row["label"] != "mean"]
    yield from (f"{row['label']} has {CENSORING_NOTE}" for row in rows if row["note"] == CENSORING_NOTE)
    if any(study.lacks_follow_up_times(model, row["label"]) for row in rows):
        yield (
            "some labels are blank and have no follow-up times (EVENT_observed_hours), so censoring is only "
            "approximated and the results may be biased. Pass a manifest with those times as --data"
        )
    if rows := [row for row in rows if row["represented"] < 0.95 and not math.isnan(row["auc"])]:
        fractions = join_words([f"{int(100 * row['represented'])}% for {row['label']}" for row in rows])
        yield f"the censoring weights represent only part of the cohort ({fractions}), so the results may be biased"


def _describe_training_limits(study: Study, model: str, runs: Sequence[RunRecord]) -> Iterator[str]:
    """Yield what the records of `runs` do not establish about the scans being held out, and the skipped folds."""
    run = runs[0]
    if origin.has_declaration(study, model) or any(run.summary.get("disjoint_patients") for run in runs):
        yield "the user declared that no scored patient was used in training (--disjoint-patients)"
    if run.is_external and not study.is_declared:
        yield from _describe_missing_checks(study, model, run)
    if (source := run.summary.get("encoder_source")) in ("chexpert", "hub", "file"):
        yield f"overlap with the patients behind the initial encoder, {ENCODER_SOURCES[source]}, could not be checked"
    elif source in ("moco", "supervised"):
        yield "overlap was checked only against the records of the run in --init, which omit other projects' training"
    if count := sum(run.summary.get("pretrained_on", {}).get("test", 0) for run in runs if not run.is_external):
        yield f"{count:,} test images were used in pretraining, without labels"
    for fold, reason in run.sweep_summary.get("skipped_folds", {}).items():
        yield f"{name_skipped_site(study, run, int(fold))} is not scored: {reason}"


def _describe_missing_checks(study: Study, model: str, run: RunRecord) -> Iterator[str]:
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
        if "" in patients or not (study.origin_manifest or origin.read_trained_ids(run)):
            yield "patient ids could not be checked: the run has no training_patients.csv, or a scan has no patient_id"
        validated = {patient for path in run.validation_files for patient in read_predictions(path).patients or ()}
        if count := get_membership_mask(patients, validated).sum():
            yield f"a validation patient's id is on {count:,} of the scans, so the results may be optimistic"


def describe_undefined_metrics(rows: Sequence[Row]) -> list[str]:
    """Return why results are missing from the tables. A label without any ground truth needs no note."""
    labels = defaultdict(list)  # by note and model
    for row in rows:
        if count := row.get("undefined_resamples"):
            labels["resamples with one class only, excluded", row["model"]].append(f"{row['label']} ({count})")
        if row.get("note", "") not in ("", NO_GROUND_TRUTH_NOTE, CENSORING_NOTE):
            labels[row["note"], row["model"]].append(row["label"])
    models = group_values((f"{note}: {', '.join(names)}", model) for (note, model), names in labels.items())
    return [f"For {join_words(names)}: {text}." for text, names in models.items()]


def describe_models(study: Study) -> Iterator[str]:
    """Yield a paragraph on how each model was made. What a run did is read only from its summary.json."""
    yield from (" ".join(_describe_model(name, runs)) for name, runs in study.models.items() if runs[0].directory)
    if names := [name for name, runs in study.models.items() if not runs[0].directory]:
        yield f"The scores of {join_words(names)} were read from files, with no record of how they were made."
    if columns := study.baseline_columns:
        yield (
            f"The baseline is a logistic regression (L2 penalty, C = 1) on {join_words(columns)}, with inputs "
            "standardised, and missing values marked and set to the mean. It was fitted to the training patients of "
            "the model that scores the most scans (where those are not recorded, to unscored patients outside the test "
            "split), and no fit scored a patient that it was trained on."
        )


def _describe_model(name: str, runs: Sequence[RunRecord]) -> Iterator[str]:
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
    yield f"{name} is {description}{f' ({settings})' if settings else ''}."
    for sentence, count in Counter(sentence for run in runs for sentence in _describe_fit(run)).items():
        yield f"{sentence}." if count == len(runs) else f"{sentence} ({count} of {len(runs)} outer folds)."
    if first.sweep_config.get("nested"):
        sites = f", one for each value of {column}," if (column := first.sweep_config.get("outer_column")) else ""
        yield f"Each of {len(runs)} outer folds{sites} was scored by a model tuned and trained on the other patients."
    if first.sweep_config:
        grid = first.sweep_config["grid"] or {}
        grid_size = math.prod(map(len, grid.values()))
        choice = f"best of {grid_size} settings of {', '.join(grid)}" if grid_size > 1 else "one setting tried"
        folds = f"{len(first.validation_files)}-fold " if first.validation_files else ""
        yield f"After {folds}cross-validation by patient, the {choice} was trained again on all folds."
    if first.is_external:
        count = first.verified_model_count
        source = f"the mean of {count} of these trained models" if count > 1 else "the trained model"
        yield f"The scans reported here were scored afterwards, by {source}."
        if not count:
            yield "The predictions have no model_id to confirm this."


def _describe_fit(run: RunRecord) -> Iterator[str]:
    """Yield sentences, without their full stops, on how one run was fitted."""
    if "initialization" not in (summary := run.summary):
        yield "It was trained by an older version, which did not record its settings or how it was fitted"
        return
    if summary["initialization"] == "calibration":
        yield "An earlier model was frozen, and a slope and an intercept (or only the latter) fitted for each label"
    else:
        yield f"Its encoder started from {ENCODER_SOURCES[summary['encoder_source']]}"
        if labels := summary["stored_labels"]:
            yield f"The classifier of the initial model was kept for {_format_count(len(labels), 'label')}"
    if note := summary["stored_classifier_note"]:
        yield f"About the classifier of the initial model: {note.rstrip('.')}"
    if summary["regression_solved"]:
        yield "An L2 logistic regression was fitted to convergence on the frozen encoder's features, as epoch 0"
    if epochs := summary["trained_epochs"]:
        yield f"Training ran for {_format_count(epochs, 'epoch')}, from {CLASSIFIER_STARTS[summary['initialization']]}"
        rule = "fixed in advance" if summary["epoch_selection"] == "fixed" else "chosen by validation loss"
        if run.sweep_summary.get("epoch_selection") == "median of the folds":
            rule = "the median of the epochs that validation loss chose in the folds"
        yield f"Epoch {summary['kept_epoch']} was kept, {rule}"
    else:
        yield "There was no gradient training"
    if summary["censoring_weights"]:
        yield "The fit was weighted for censoring"
    for split, title in (("train", "training scan"), ("val", "validation scan")):
        for status, count in summary["exclusions"].get(split, {}).items():
            yield f"It excluded {_format_count(count, title)}: {EXCLUSION_DESCRIPTIONS[status]}"


def describe_statistics(analysis: Analysis, rows: Sequence[Row]) -> Iterator[str]:
    """Yield a paragraph for each statistical method that `rows` of metrics.csv needed."""
    study = analysis.study
    unit = analysis.unit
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
        yield (
            "All statistics weight each scan by the inverse probability that its label was observed. That is estimated "
            "by a Cox model of the censoring time, on a cubic polynomial of the rank of the model's score."
        )
    if any(row.get("censored") and study.lacks_follow_up_times(row["model"], row["label"]) for row in rows):
        yield "Where only the window of a follow-up time was known, the time was placed in the middle of that window."
    if any("first_scan_auc" in row for row in rows):
        yield "For outcomes without a time, the AUC is also given for each patient's earliest or first listed scan."
    if sensitivity := study.sensitivity:
        yield (
            f"Thresholds were fixed for a sensitivity of {sensitivity:g} by validation or cross-validation, never on "
            f"the scans to which they apply. Operating points have Wilson intervals, clustered by {unit}."
        )
    packages = f"NumPy {np.__version__}, SciPy {scipy.__version__} and scikit-learn {sklearn.__version__}"
    yield f"Statistics were computed with Python {platform.python_version()}, {packages}."
