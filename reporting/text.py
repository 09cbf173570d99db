"""Describe the report's results and limitations in sentences. None contains a path or an id."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cohort.manifest import get_label_names, get_task_mask
from reporting import baseline, leakage, privacy
from reporting.analysis import CENSORING_NOTE, NO_GROUND_TRUTH_NOTE, SIGNIFICANCE_LEVEL, Row
from reporting.runs import RunResults
from reporting.study import NOT_SHARED, Study, get_event
from reporting.tables import format_label, format_window

DECLARATION = "the user declared that no scored patient was used in training (--disjoint-patients)"
MISSING_TIMES_NOTE = (
    "some labels are blank and have no follow-up times (EVENT_observed_hours), so censoring is only approximated and "
    "the results may be biased. Pass a manifest with those times as --data"
)
ENCODER_SOURCES = {
    "scratch": "random weights",
    "imagenet": "ImageNet weights",
    "chexpert": "weights trained on CheXpert",
    "hub": "a model of the Hugging Face hub",
    "moco": "MoCo pretraining",
    "supervised": "an earlier supervised run",
    "file": "a file of weights",
}
ADJUSTMENT_NOTE = "These tests are adjusted for the number of labels, so they are stricter than the intervals."


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else words[0]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_cohort(study: Study, metric_rows: Sequence[Row], labels: Sequence[str]) -> str:
    """Count the scans behind the AUCs of `labels`, or else of all labels, and the events of the last label."""
    rows = [row for row in metric_rows if row["label"] in labels and not math.isnan(row["auc"])] or metric_rows
    scored = np.any([row["mask"] for row in rows if row["label"] != "mean"], 0)

    def describe_scans(mask: np.ndarray) -> str:
        patients = format_count(len(np.unique(study.patient_indices[mask])), "patient")
        return format_count(mask.sum(), "scan") + (f" of {patients}" if study.has_patient_ids else "")

    label = [label for label in labels or study.labels if label != "mean"][-1]
    positives = describe_scans(scored & (study.y_true[label] == 1))
    cohort = f"The cohort has {describe_scans(scored)} with a score and a known outcome"
    return f"{cohort}; '{format_label(label)}' is positive for {positives}."


def describe_test_results(
    study: Study,
    metric_rows: Sequence[Row],
    comparisons: Sequence[Row],
    labels: Sequence[str],
    references: Sequence[str],
) -> list[str]:
    """Return a paragraph on `labels` for each comparator: chance, a single reference, and the baseline."""
    tests = [(row["model"], "chance", row["label"], row["auc"] - 0.5, row["p_chance_holm"]) for row in metric_rows]
    for row in comparisons:
        if row["b"] == baseline.NAME and row["b"] not in study.models:
            tests.append((row["a"], "the no-image baseline", row["label"], row["difference"], row["p_holm"]))
        elif [row["a"]] == references:
            tests.append((row["b"], row["a"], row["label"], -row["difference"], row["p_holm"]))
        elif [row["b"]] == references:
            tests.append((row["a"], row["b"], row["label"], row["difference"], row["p_holm"]))

    signs: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))  # by comparator, model, label
    for model, comparator, label, difference, p_value in tests:
        if label in labels and label != "mean" and not math.isnan(p_value):
            signs[comparator][model][label] = int(np.sign(difference)) if p_value < SIGNIFICANCE_LEVEL else 0
    paragraphs = []
    for comparator, by_model in signs.items():
        groups = defaultdict(list)  # models with the same results share a sentence
        for model, by_label in by_model.items():
            groups[str(by_label) if any(by_label.values()) else ""].append(model)
        paragraphs.append(" ".join(_describe_signs(names, by_model[names[0]], comparator) for names in groups.values()))
    return paragraphs + [ADJUSTMENT_NOTE] if paragraphs and len(study.labels) > 1 else paragraphs


def _describe_signs(models: Sequence[str], signs: dict[str, int], comparator: str) -> str:
    """Return the sentence for `models` whose significant differences from `comparator` have these signs, by label."""
    beats, to_be = ("beats", "is") if len(models) == 1 else ("beat", "are")
    noun, clauses = "window" if get_event(next(iter(signs))) else "label", []
    for sign, verb in ((1, beats), (-1, f"{to_be} WORSE than")):
        if labels := [label for label in signs if signs[label] == sign]:
            scope = f"every {noun}" if len(labels) == len(signs) > 1 else _format_windows(labels)
            clauses.append(f"{verb} {comparator} for {scope}")
    if not clauses:
        return f"{join_words(models)} {to_be} not shown to beat {comparator}."
    remainder = f"; the other {noun}s are inconclusive" if 0 in signs.values() else ""
    return f"{join_words(models)} {' and '.join(clauses)}{remainder}."


def _format_windows(labels: Sequence[str]) -> str:
    hours = [format_window(label).removesuffix(" hours") for label in labels if format_window(label).endswith(" hours")]
    others = [label for label in labels if not format_window(label).endswith(" hours")]
    return join_words([f"{join_words(hours)} hours", *others] if hours else others)


def describe_model_notes(study: Study, metric_rows: Sequence[Row]) -> Iterator[str]:
    """Yield what a reader must know to interpret the table of AUCs."""
    for model, runs in study.models.items():
        count = sum(run.summary.get("script") == "train_mip" and not run.summary["uses_history"] for run in runs)
        if count:
            scope = f" in {count} of its {len(runs)} outer folds" if count < len(runs) else ""
            yield f"{model}: This model does not use earlier scans{scope}. Its transformer contributes nothing."
    if site_count := max(row.get("sites", 0) for row in metric_rows):
        yield f"AUCs over up to {site_count} held-out sites are means (random effects), not predictions for a new site."


def describe_limitations(study: Study, metric_rows: Sequence[Row]) -> list[str]:
    """Return the sources of bias, and the counts of excluded and censored scans. Models share a line if they can."""
    models_by_text = defaultdict(list)
    for model in study.scores:
        model_rows = [row for row in metric_rows if row["model"] == model and row["label"] != "mean"]
        for text in [*_describe_leakage(study, model), *_describe_censoring(study, model, model_rows)]:
            models_by_text[text].append(model)
    lines = [f"For {join_words(models)}, {text}." for text, models in models_by_text.items()]

    rows = [row for row in metric_rows if not math.isnan(row["auc"])]
    if count := max((row.get("censored") or 0 for row in rows), default=0):
        lines.append(
            f"Up to {format_count(count, 'scan')} are censored: follow-up ended within the window. The others are "
            "weighted to stand for them, which assumes that, given the score, censoring is unrelated to the outcome."
        )
    if count := max((row.get("unknown", 0) for row in rows), default=0):
        lines.append(f"The outcome is unknown for up to {format_count(count, 'scan')}. Results use the complete cases.")
    if count := _count_events_without_any(study):
        lines.append(
            f"For {format_count(count, 'scan')} with a known event, 'any' is blank because another of its events is "
            "unknown. To omit that event, run prepare.py with --adverse."
        )
    evaluated = np.any([study.get_evaluated_mask(model) for model in study.models], 0)
    if count := np.sum(evaluated & study.order_unknown):
        lines.append(
            f"For {format_count(count, 'scan')} the outcome is yes/no without a time, so the scan may follow its "
            "event: those results may show detection rather than prognosis."
        )
    return lines


def _describe_censoring(study: Study, model: str, rows: Sequence[Row]) -> Iterator[str]:
    yield from (f"{row['label']} has {CENSORING_NOTE}" for row in rows if row.get("note") == CENSORING_NOTE)
    if any(study.lacks_follow_up_times(model, row["label"]) for row in rows):
        yield MISSING_TIMES_NOTE
    if rows := [row for row in rows if row["represented"] < 0.95 and not math.isnan(row["auc"])]:
        fractions = join_words([f"{int(100 * row['represented'])}% for {row['label']}" for row in rows])
        yield f"the censoring weights represent only part of the cohort ({fractions}), so the results may be biased"


def _describe_leakage(study: Study, model: str) -> Iterator[str]:
    for reason, count in leakage.count_exclusions(study, model).items():
        if model in study.models or reason != NOT_SHARED:  # the models' line counts those
            yield f"{format_count(count, 'scan')} {'is' if count == 1 else 'are'} excluded: {reason}"
    if not (runs := study.models.get(model)):
        return
    run = runs[0]
    if leakage.has_declaration(study, model, run) or any(run.summary.get("disjoint_patients") for run in runs):
        yield DECLARATION
    if run.has_external_predictions and not study.is_declared:
        yield from leakage.describe_missing_checks(study, model, run)
    if (source := run.summary.get("encoder_source")) in ("chexpert", "hub", "file"):
        yield f"overlap with the patients behind the initial encoder, {ENCODER_SOURCES[source]}, could not be checked"
    elif source in ("moco", "supervised"):
        yield "overlap was checked only against the records of the run in --init, which omit other projects' training"
    count = sum(run.summary.get("pretrained_on", {}).get("test", 0) for run in runs)
    if count and not run.has_external_predictions:
        yield f"{count:,} test images were used in pretraining, without labels"
    for fold, reason in run.sweep_summary.get("skipped_folds", {}).items():
        yield f"{_name_outer_fold(study, run, int(fold))} is not scored: {reason}"


def _name_outer_fold(study: Study, run: RunResults, fold: int) -> str:
    """Return the site that an outer fold holds out, or the fold's number if that name could identify a patient."""
    column, sites = run.sweep_config.get("outer_column"), run.sweep_config.get("outer_values")
    if not (column and sites) or privacy.is_identifying_column(column, np.array(sites, object)):
        return f"outer-{fold}"
    if study.manifest is not None and column in study.manifest and "patient_id" in study.manifest:
        pairs = set(zip(study.manifest[column], study.manifest["patient_id"], strict=True))
        if sum(site == sites[fold] for site, _ in pairs) < privacy.MIN_PATIENTS:
            return f"outer-{fold}"
    return f"{column} {sites[fold]}"


def _count_events_without_any(study: Study) -> int:
    """Return the number of scans in the manifest's task, or else in the predictions, with an event but no any_ever."""
    y_by_label, manifest = study.y_true, study.manifest
    if manifest is not None and "any_ever" in manifest:
        in_task = get_task_mask(manifest, "mip")
        y_by_label = {name: manifest.read_flags(name)[in_task] for name in get_label_names(manifest, "mip")}
    events = [y == 1 for label, y in y_by_label.items() if get_event(label) not in ("", "any", "oxygen")]
    return int(np.sum(np.any(events, 0) & np.isnan(y_by_label["any_ever"]))) if "any_ever" in y_by_label else 0


def describe_undefined_metrics(rows: Sequence[Row]) -> list[str]:
    """Return why results are missing from the tables. A label without any ground truth needs no note."""
    labels: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # by note, then model
    for row in rows:
        if count := row.get("undefined_resamples"):
            labels["resamples with one class only, excluded"][row["model"]].append(f"{row['label']} ({count})")
        if row.get("note", NO_GROUND_TRUTH_NOTE) not in (NO_GROUND_TRUTH_NOTE, CENSORING_NOTE):
            labels[row["note"]][row["model"]].append(row["label"])
    models = defaultdict(list)
    for note, by_model in labels.items():
        for model, names in by_model.items():
            models[f"{note}: {', '.join(names)}"].append(model)
    return [f"For {join_words(names)}: {text}." for text, names in models.items()]
