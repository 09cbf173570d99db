"""Build the tables that describe the cohort: its flow, patient characteristics by split, and outcome definitions."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cohort.held_out import EXCLUSION_DESCRIPTIONS
from cohort.labels import EXCLUSION_REASONS
from cohort.manifest import FINDINGS, count_exclusions, get_label_names, get_task_mask, read_scan_ids, read_split
from reporting import privacy
from reporting.render import INDENT, ReportTable
from reporting.study import Study, find_first_scans, get_event, get_membership_mask
from reporting.tables import format_label, format_window
from reporting.text import join_words
from utils.cli import InputError
from utils.tables import MISSING_TOKENS, Table, encode_ids, read_table, to_snake_case

# An export may contain names, dates and accession numbers, so other columns are shown only if the study uses them.
DEMOGRAPHIC_COLUMN = re.compile(r"(^|_)(age|sex|gender|view)(_|$)")
MAX_CATEGORIES = 12
FLOW_CAPTION = "Each excluded scan is counted under its first reason. The last row needs only one known label."
EVENT_DEFINITIONS = {
    "icu": "admission to intensive care",
    "intubation": "intubation",
    "mortality": "death",
    "oxygen": "an oxygen requirement above 6 L",
}


def build_cohort_tables(study: Study, used_columns: Sequence[str]) -> list[ReportTable]:
    """Return a flow table for each task, and the characteristics. `used_columns` are those of --baseline and --by."""
    manifest, models = study.manifest, study.models
    if manifest is None or "patient_id" not in manifest:
        return []
    models_by_task = defaultdict(list)
    for model, runs in models.items():
        models_by_task[study.infer_task(model, runs[0])].append(model)
    flow_tables = [_build_flow_table(study, manifest, task, names) for task, names in models_by_task.items()]
    if all(table.rows == flow_tables[0].rows for table in flow_tables):
        flow_tables = [flow_tables[0]._replace(title="Cohort Flow", caption=FLOW_CAPTION)]

    eligible = np.any([get_task_mask(manifest, task) for task in models_by_task], 0)
    scored = study.to_manifest_mask(np.any([study.get_scored_mask(model) for model in models], 0))
    split_masks = _get_split_masks(manifest, eligible, scored)
    if not split_masks:
        return flow_tables
    hours = manifest.read_numbers("hours") if "hours" in manifest else np.zeros(len(manifest))
    patients = encode_ids(manifest["patient_id"])
    first_scans = [find_first_scans(patients, hours, mask) for mask in split_masks.values()]
    cells = [["", *split_masks], ["Patients", *(f"{len(rows):,}" for rows in first_scans)]]
    cells.append(["Scans", *(f"{mask.sum():,}" for mask in split_masks.values())])
    clinical = [column for runs in models.values() for run in runs for column in run.config.get("clinical") or []]
    requested = {to_snake_case(column) for column in [*used_columns, *clinical]}
    for column in manifest.columns:
        if to_snake_case(column) in requested or DEMOGRAPHIC_COLUMN.search(to_snake_case(column)):
            cells += _summarize_column(manifest, column, first_scans)
    for label in [label for label in study.labels if label.endswith("_ever")] or study.labels:
        if label in manifest and not np.isnan(study.y_true[label]).all():
            y = manifest.read_flags(label, uncertain=np.nan)
            cells.append([format_label(label), *(_format_count(y[rows] == 1) for rows in first_scans)])
            if np.isnan(y[np.concatenate(first_scans)]).any():
                cells.append(
                    [f"{INDENT}censored or unknown", *(_format_count(np.isnan(y[rows])) for rows in first_scans)]
                )
    caption = "Numbers of patients (%), unless stated."
    return [*flow_tables, ReportTable("Patient Characteristics, at Each Patient's First Scan", caption, cells)]


def _build_flow_table(study: Study, manifest: Table, task: str, models: Sequence[str]) -> ReportTable:
    patients, remaining = encode_ids(manifest["patient_id"]), np.ones(len(manifest), bool)
    rows = [["", "scans left", "patients left", "scans excluded"]]
    if source_exclusions := count_exclusions(manifest):
        scan_count = len(manifest) + sum(source_exclusions.values())
        rows.append(["In the source data", f"{scan_count:,}", "", ""])
        for reason, count in source_exclusions.items():
            scan_count -= count
            rows.append([f"Excluded: {reason}", f"{scan_count:,}", "", f"{count:,}"])

    def count_remaining() -> list[str]:
        return [f"{remaining.sum():,}", f"{len(np.unique(patients[remaining])):,}"]

    rows.append(["In the manifest", *count_remaining(), ""])
    evaluated = study.to_manifest_mask(np.any([study.get_evaluated_mask(model) for model in models], 0))
    for reason, mask in _find_exclusions(study, manifest, task, models).items():
        excluded = mask & remaining & ~evaluated
        if excluded.any():
            remaining &= ~excluded
            rows.append([f"Excluded: {reason}", *count_remaining(), f"{excluded.sum():,}"])
    rows.append(["Held out and scored, with a known outcome", *count_remaining(), ""])
    return ReportTable(f"Cohort Flow: {task.upper()}", f"The scans of {join_words(models)}. {FLOW_CAPTION}", rows)


def _find_exclusions(study: Study, manifest: Table, task: str, models: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each reason not to evaluate a scan, in order, with the mask of the manifest rows that it covers."""
    in_task = get_task_mask(manifest, task)
    masks = {}
    if "left_out" in manifest:
        reasons = np.array(manifest.convert_column("left_out", to_snake_case), object)
        masks = {reason: reasons == to_snake_case(reason) for reason in EXCLUSION_REASONS}
        # left_out has SIP's reasons, and the other tasks use only some of them.
        masks = {reason: mask for reason, mask in masks.items() if not (mask & in_task).any()}
    masks[f"not in the {task.upper()} task" if task else "not a frontal view"] = ~in_task

    predicted = study.to_manifest_mask(np.any([study.run_indices[model] >= 0 for model in models], 0))
    split = read_split(manifest) if "split" in manifest else np.full(len(manifest), "")
    if (split[predicted] == "test").all():
        masks |= {"training split": split == "train", "validation split": split == "val"}
    runs = [run for model in models for run in study.models[model] if not run.has_external_predictions]
    for path in (path for run in runs for path in run.predictions_path.parent.glob("excluded.csv")):
        table = read_table(path, ["scan_id", "split", "reason"])
        rows = list(zip(table["scan_id"], table["split"], table["reason"], strict=True))
        for status, reason in EXCLUSION_DESCRIPTIONS.items():
            scans = {scan for scan, *cells in rows if cells == ["test", status]}
            masks[reason] = get_membership_mask(read_scan_ids(manifest), scans) | masks.get(reason, False)
    masks["no prediction"] = ~predicted
    for model in models:
        for reason, mask in study.exclusions[model].items():
            masks[reason] = study.to_manifest_mask(mask) | masks.get(reason, False)
    return masks | {"censored, or outcome unknown": predicted}


def _get_split_masks(manifest: Table, eligible: np.ndarray, scored: np.ndarray) -> dict[str, np.ndarray]:
    """Group rows by split; or by scored and not scored, where a nested sweep or an external model ignores the split."""
    split = read_split(manifest) if "split" in manifest else np.full(len(manifest), "")
    patients = encode_ids(manifest["patient_id"])
    unscored = eligible & ~np.isin(patients, patients[scored])
    if (split[scored] == "test").all():
        masks = {"train": unscored & (split == "train"), "val": unscored & (split == "val"), "test": scored}
    else:
        masks = {"not scored": unscored, "scored": scored}
    return {name: mask for name, mask in masks.items() if mask.any()}


def _summarize_column(manifest: Table, column: str, first_scans: Sequence[np.ndarray]) -> list[list[str]]:
    """Return rows with a numeric column's quartiles or a categorical column's counts; none if it is identifying."""
    cells = np.array(["" if cell.lower() in MISSING_TOKENS - {"none"} else cell for cell in manifest[column]], object)
    all_rows = np.concatenate(first_scans)
    missing = []
    if (cells[all_rows] == "").any():
        missing = [[INDENT + "missing", *(_format_count(cells[rows] == "") for rows in first_scans)]]
    if len(set(cells) - {""}) > 2 and not privacy.is_identifying_column(column, cells):
        with contextlib.suppress(InputError):  # raised for a non-numeric column
            numbers = manifest.read_numbers(column)
            quartiles = [_format_quartiles(numbers[rows]) for rows in first_scans]
            return [[f"{column}, median (quartiles)", *quartiles], *missing]

    categories = privacy.pool_rare_values(column, cells[all_rows], all_rows, MAX_CATEGORIES)
    if categories is None or (categories == "").all():
        return []
    by_split = [categories[np.isin(all_rows, rows)] for rows in first_scans]
    names = sorted(set(categories) - {""})
    counts = [[INDENT + name, *(_format_count(values == name) for values in by_split)] for name in names]
    return [[column, *[""] * len(first_scans)], *counts, *missing]


def _format_count(mask: np.ndarray) -> str:
    return f"{mask.sum():,} ({mask.mean():.0%})" if len(mask) else "-"


def _format_quartiles(values: np.ndarray) -> str:
    if np.sum(~np.isnan(values)) < privacy.MIN_PATIENTS:
        return "-"
    low, median, high = np.nanpercentile(values, [25, 50, 75])
    return f"{median:.4g} ({low:.4g} to {high:.4g})"


def build_outcome_table(study: Study) -> ReportTable:
    """Define the labels in words, with one row for each event."""
    labels_by_event = defaultdict(list)
    for label in study.labels:
        if not np.isnan(study.y_true[label]).all():
            labels_by_event[get_event(label) or label].append(label)
    rows = [[", ".join(labels), _define_outcome(study, labels)] for labels in labels_by_event.values()]
    caption = "A label is 1 if its definition holds, and 0 if it is known not to. Otherwise it is censored or unknown."
    return ReportTable("Outcome Definitions", caption, [["labels", "definition"], *rows], is_text=True)


def _define_outcome(study: Study, labels: Sequence[str]) -> str:
    if not (event := get_event(labels[0])):
        if to_snake_case(labels[0]) in FINDINGS:
            return f"'{format_label(labels[0])}' is a finding of the scan; uncertain ones are excluded."
        return f"'{format_label(labels[0])}' is yes in the supplied data."
    definition = _define_adverse_event(study) if event == "any" else _define_event(event)
    periods = []
    if hours := [format_window(label).split()[0] for label in labels if label != f"{event}_ever"]:
        periods.append(f"within {join_words(hours, 'or')} hours after the scan")
    if f"{event}_ever" in labels:
        is_untimed = study.is_untimed(f"{event}_ever") and study.order_unknown.any()
        periods.append("at any time, as recorded by yes or no" if is_untimed else "at any time during follow-up")
    return f"{definition[0].upper()}{definition[1:]}, {', or '.join(periods)}."


def _define_event(event: str) -> str:
    return EVENT_DEFINITIONS.get(event, f"the event '{event.replace('_', ' ')}'")


def _define_adverse_event(study: Study) -> str:
    """Name the recorded events that `any` combines. Only the manifest is certain to list all of them."""
    manifest = study.manifest
    if manifest is not None:
        labels = [name for name in get_label_names(manifest, "sip") if name.endswith("_ever") and name != "any_ever"]
        if events := [label.removesuffix("_ever") for label in labels if any(manifest[label])]:
            return f"any adverse event ({join_words([_define_event(event) for event in events], 'or')})"
    return "any adverse event"
