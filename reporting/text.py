"""The report's summary, notes and methods. None contains a path or an id."""

import math
import platform
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import scipy
import sklearn

import metrics
from reporting import baseline
from reporting.analysis import CENSORING_NOTE, SIGNIFICANCE_LEVEL, Analysis, Row
from reporting.study import OVERLAP, UNCHECKED, RunResults, RunsByModel, Study

MODEL_DESCRIPTIONS = {"finetune_single": "a single-image model", "train_mip": "a multi-image transformer"}
# Keys of config.json and summary.json, none of which can be a path. The second list applies only if epochs > 0.
MODEL_SETTINGS = "task mode recipe arch scaling image_size head clinical pooling projection_dim seed precision device"
OPTIMIZER_SETTINGS = "p_drop dropout optimizer lr schedule weight_decay batch_size batching epochs kept_epoch"


def describe_verdicts(metric_rows: Sequence[Row], comparisons: Sequence[Row], has_baseline: bool) -> list[str]:
    """For each model, whether it beats chance and whether it beats the baseline, by Holm-adjusted tests."""
    labels: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # by model, then verdict
    for row in metric_rows:
        if row["label"] != "mean" and not math.isnan(row["p_chance_holm"]):
            is_better = row["p_chance_holm"] < SIGNIFICANCE_LEVEL and row["auc"] > 0.5
            labels[row["model"]]["beats chance" if is_better else "is not shown to beat chance"].append(row["label"])
    for row in comparisons:
        if has_baseline and row["b"] == baseline.NAME and row["label"] != "mean" and not math.isnan(row["p_holm"]):
            verdict = "is not shown to beat"
            if row["p_holm"] < SIGNIFICANCE_LEVEL:
                verdict = "beats" if row["difference"] > 0 else "is WORSE than"
            labels[row["a"]][f"{verdict} the no-image baseline"].append(row["label"])
    return [
        " ".join(f"{model} {verdict} for {_format_labels(names)}." for verdict, names in by_verdict.items())
        for model, by_verdict in labels.items()
    ]


def _format_labels(labels: Sequence[str]) -> str:
    return ", ".join(labels) if len(labels) <= 3 else f"{len(labels)} labels"


def describe_limitations(study: Study, models: RunsByModel, metric_rows: Sequence[Row]) -> list[str]:
    """Sources of optimistic bias, and counts of excluded and censored scans."""
    lines = []
    for model, runs in models.items():
        summaries = [run.summary for run in runs if not run.has_external_predictions]
        if count := sum(summary.get("pretrained_on", {}).get("test", 0) for summary in summaries):
            lines.append(f"For {model}, {count:,} test images were used in pretraining, without labels.")
        if count := sum(summary.get("left_out", {}).get("test", 0) for summary in summaries):
            lines.append(f"For {model}, {count:,} test scans are excluded: {OVERLAP}.")
        for reason, mask in study.exclusions[model].items():
            lines.append(f"For {model}, {mask.sum():,} scans are excluded: {reason}.")
        if model in study.unchecked_models:
            lines.append(f"For {model}, leakage was not checked: the model has no record of its training images.")

    for model in study.scores:
        rows = [row for row in metric_rows if row["model"] == model]
        if labels := [row["label"] for row in rows if row.get("note") == CENSORING_NOTE]:
            lines.append(f"For {model} and {_format_labels(labels)} there is {CENSORING_NOTE}.")
    most_censored = max(metric_rows, key=lambda row: row.get("censored", 0))
    if count := most_censored.get("censored"):
        lines.append(
            f"Up to {count:,} scans ({most_censored['label']}) are censored or have an unknown outcome. The AUC tables "
            "count them for each label, and the other scans are weighted to stand for them."
        )
    evaluated = np.any([study.get_evaluated_mask(model) for model in models], 0)
    if count := np.sum(evaluated & study.order_unknown):
        lines.append(
            f"For {count:,} scans the outcome is yes/no without a time, so the scan may follow its event: "
            "those results may show detection rather than prognosis."
        )
    if any("first_scan_auc" in row for row in metric_rows):
        lines.append(
            "For outcomes without a time, the tables also give the AUC on each patient's first scan, which is the "
            "least likely to follow the event. Where scans have no times, the first listed is taken as the first."
        )
    return lines


def describe_empty_evaluation(study: Study, model: str) -> str:
    """The error message for a model that has no scan with ground truth."""
    counts = "".join(f" Excluded: {mask.sum():,} scans, {reason}." for reason, mask in study.exclusions[model].items())
    if UNCHECKED in study.exclusions[model]:
        return f"nothing to evaluate.{counts} Restore the model's trained_on.npy, or run predict.py with --split test"
    return (
        f"nothing to evaluate.{counts} It needs a column X_score, and held-out scans whose ground truth X is in this "
        "or another file under the same scan_id"
    )


def describe_intervals(analysis: Analysis) -> str:
    return f"Intervals are 95% bootstrap intervals from {analysis.replicate_count:,} resamples of {analysis.unit}s."


def describe_marks(study: Study, references: Sequence[str], readers: Sequence[str]) -> list[str]:
    """The meaning of stars and bold type in the AUC tables."""
    lines = []
    if len(study.scores) > 1:
        versus = references[0] if len(references) == 1 else f"the best of {', '.join(references)}"
        lines.append(f"A star: above {versus} on shared scans (paired p < 0.05, Holm-adjusted over labels).")
    if readers:
        lines.append("Bold: the interval lies above every other AUC.")
    return lines


def describe_undefined_metrics(rows: Sequence[Row]) -> list[str]:
    labels = defaultdict(list)  # by note
    for row in rows:
        if count := row.get("undefined_resamples"):
            labels[f"For {row['model']}: resamples with one class only, excluded"].append(f"{row['label']} ({count})")
        if "note" in row:
            labels[f"For {row['model']}: {row['note']}"].append(row["label"])
    return [f"{note}: {', '.join(names)}." for note, names in labels.items()]


def describe_methods(
    analysis: Analysis,
    models: RunsByModel,
    metric_rows: Sequence[Row],
    baseline_columns: Sequence[str],
    sensitivity: float | None,
) -> list[str]:
    """A paragraph for each model, and one for the statistics."""
    paragraphs = [_describe_model(name, runs, analysis.study) for name, runs in models.items()]
    if baseline_columns:
        paragraphs.append(
            f"The baseline is a logistic regression (L2 penalty, C = 1) on {', '.join(baseline_columns)}, with inputs "
            "standardised, and missing values marked and set to the mean. It was fitted to the training patients of "
            "the model that scores the most scans (where those are not recorded, to unscored patients outside the test "
            "split), and no fit scored a patient that it was trained on."
        )

    unit = analysis.unit
    sentences = [
        f"AUCs have 95% percentile intervals from {analysis.replicate_count:,} bootstrap resamples of {unit}s "
        f"(seed {analysis.seed}). Where a class has fewer than {metrics.SMALL_SAMPLE} effective {unit}s, they are "
        "widened to contain Newcombe's (2006) score interval, or for a difference the t interval. DeLong intervals, "
        "and sandwich intervals for calibration, use the same unit. A model beats chance if both a t-test on the "
        "bootstrap standard error and a Mann-Whitney test reject an AUC of 0.5."
    ]
    if len(analysis.study.scores) > 1:
        sentences.append("Models are compared by paired t-tests on the bootstrap standard error, on shared scans.")
    sentences.append("Tests are two-sided at the 5% level, and Holm-adjusted over labels.")
    if fold_counts := {len(runs) for runs in models.values()} - {1}:
        factors = " or ".join(f"{metrics.compute_cv_se_factor(count):.2f}" for count in sorted(fold_counts))
        sentences.append(
            "On scans that a nested sweep scored, every model's AUC, AUPRC and ROC curve rank each scan only within "
            "its outer fold; all other statistics pool the folds. The standard errors of cross-validated models are "
            f"multiplied by {factors} for variation in training (Nadeau and Bengio 2003)."
        )
    if any(row.get("censored") for row in metric_rows):
        sentences.append(
            "All statistics weight each scan by the inverse probability that its label was observed, estimated by a "
            "Cox model of the censoring time given the model's score. This assumes that, given the score, censoring is "
            "independent of the outcome."
        )
    if sensitivity:
        baseline_note = " (for the baseline, on cross-validation among its training patients)"
        for_baseline = baseline_note if baseline_columns else ""
        sentences.append(
            f"Thresholds were fixed for a sensitivity of {sensitivity:g} on validation predictions{for_baseline}, "
            f"never on the scans to which they apply. Operating points have Wilson intervals, clustered by {unit}."
        )
    sentences.append(
        f"Statistics were computed with Python {platform.python_version()}, NumPy {np.__version__}, "
        f"SciPy {scipy.__version__} and scikit-learn {sklearn.__version__}."
    )
    return [*paragraphs, " ".join(sentences)]


def _describe_model(name: str, runs: Sequence[RunResults], study: Study) -> str:
    first = runs[0]
    if first.config.get("script") not in MODEL_DESCRIPTIONS:
        text = f"The scores of {name} were read from a file, with no record of how they were made."
        is_checked = any("leakage" in table for table in study.tables if table.path == first.predictions_path)
        return text if is_checked else f"{text} Overlap between its training and evaluation patients was not checked."
    selected: dict[str, list[str]] = defaultdict(list)  # the outer folds of a nested sweep may select different values
    for run in runs:
        for setting, value in _collect_settings(run).items():
            selected[setting].append(" + ".join(map(str, value)) if isinstance(value, list) else str(value))
    settings = [f"{key.replace('_', ' ')} {' or '.join(dict.fromkeys(values))}" for key, values in selected.items()]
    description = MODEL_DESCRIPTIONS[first.config["script"]]
    if first.summary.get("arch") == "gmic":
        description = "COVID-GMIC (Shamout et al. 2021), a single-image model"
    sentences = [f"{name} is {description} ({', '.join(settings)})."]
    sentences.append(" In other outer folds: ".join(dict.fromkeys(map(_describe_fit, runs))))

    if len(runs) > 1:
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


def _describe_fit(run: RunResults) -> str:
    config = run.config
    if config.get("mode") == "calibrate":
        return (
            "An earlier model was frozen, and a slope and an intercept (only an intercept where events are few) were "
            "fitted for each label on this cohort's training patients."
        )
    if config.get("initialization") != "regression":
        is_random = config.get("initialization") == "random"
        return f"The classifier's weights started at {'random values' if is_random else 'zero'}."
    text = (
        "The classifier was fitted to convergence as an L2 logistic regression on standardised features of the frozen "
        "encoder, with the penalty chosen by patient-grouped cross-validation."
    )
    if config.get("init") not in ("imagenet", "scratch"):
        text += " If the initial model had a classifier for these labels, it was the starting point."
    if config.get("mode") != "cl":
        return f"{text} That solution is epoch 0; all weights were then fine-tuned from a classifier at zero."
    if config.get("script") == "train_mip":
        text += " The transformer adds a residual that starts at zero."
    if config.get("epochs") == 0:
        return f"{text} There was no further training."
    return f"{text} Training continued from that solution, which is epoch 0."


def _collect_settings(run: RunResults) -> dict[str, object]:
    recorded = run.config | run.summary
    is_solved = recorded.get("epochs") == 0 or recorded.get("mode") == "calibrate"
    keys = MODEL_SETTINGS.split() + ([] if is_solved else OPTIMIZER_SETTINGS.split())
    settings = {key: recorded[key] for key in keys if recorded.get(key) not in (None, [])}
    init = run.config.get("init")
    settings["initial weights"] = init if init in ("imagenet", "scratch") else "from a run, a file or a model hub"
    if not is_solved and (criterion := _describe_epoch_selection(run)):
        settings["epoch chosen by"] = criterion
    return settings | (run.summary.get("versions") or {"software versions": "not recorded"})


def _describe_epoch_selection(run: RunResults) -> str | None:
    if run.config.get("keep_epoch") == "best" and run.summary.get("scans", {}).get("val"):
        return "validation loss"
    sweep = run.sweep_config
    if sweep.get("keep_epoch", "last") in (None, "best") and "keep-epoch" not in (sweep["grid"] or {}):
        return "validation loss as the median over folds" if run.config.get("keep_epoch") != "last" else None
    return None
