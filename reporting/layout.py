"""Lay out the report's tables. As in the paper, each event has a table of results with a column for each window."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cohort.clinical import MIN_PATIENTS
from cohort.held_out import EXCLUSION_DESCRIPTIONS
from cohort.labels import EXCLUSION_REASONS, parse_label
from cohort.manifest import FINDINGS, count_exclusions, get_label_names, get_task_mask, read_scan_ids, read_split
from reporting.analysis import SIGNIFICANCE_LEVEL, Results, Row, is_identifying_column, pool_rare_values
from reporting.inputs import RunRecord
from reporting.study import Study, find_first_scans, get_event
from utils.cli import InputError
from utils.tables import MISSING_TOKENS, Table, encode_ids, get_membership_mask, group_values, read_table, to_snake_case

EVENT_TITLES = {"any": "Any Adverse Event", "icu": "ICU", "oxygen": "O2 > 6L Requirement"}
EVENT_DEFINITIONS = {
    "icu": "admission to intensive care",
    "intubation": "intubation",
    "mortality": "death",
    "oxygen": "an oxygen requirement above 6 L",
}
# An export may contain names, dates and accession numbers, so other columns are shown only if the study uses them.
DEMOGRAPHIC_COLUMN = re.compile(r"(^|_)(age|sex|gender|view)(_|$)")
MAX_CATEGORIES = 12
MAX_LABEL_COLUMNS = 5
INDENT = "  "  # a cell with this prefix is indented under the row above it


class ReportTable(NamedTuple):
    title: str
    caption: str
    rows: list[list[str]]  # the first is the header
    is_text: bool = False  # two left-aligned columns that wrap


class BoldText(str):
    """This marks a cell whose estimate is bold."""


class Layout(NamedTuple):
    title: str
    caption: str
    headings: dict[str, str]  # of the table rows of one result, by CSV column. The first is a format string


COUNT_HEADINGS = dict(positives="events / scans", censored="censored scans", unknown="scans with an unknown outcome")
AUC_HEADINGS = dict(first_scan_auc="first scans only", **COUNT_HEADINGS)
CALIBRATION_HEADINGS = dict(observed_expected="O/E ratio", calibration_intercept="intercept", calibration_slope="slope")
CALIBRATION_KEY = "O/E is observed over expected events. Ideally, it and the slope are 1 and the intercept is 0."
DIFFERENCE_LAYOUT = Layout(
    "Difference in AUC",
    "Paired differences (95% CI) on the scans that both models scored, and within the outer folds of either, so they "
    "can differ from the difference of the two AUCs. The p-value is Holm-adjusted over labels.",
    dict(difference="{a} minus {b}", p_holm="p", scans="shared scans"),
)
OPERATING_POINT_LAYOUT = Layout(
    "Operating Points",
    "Performance (95% CI) when scans at or above a threshold from validation are flagged. PPV and NPV are the "
    "positive and negative predictive values.",
    dict(threshold="{model}: threshold", sensitivity="sensitivity", specificity="specificity", ppv="PPV", npv="NPV"),
)
SUBGROUP_LAYOUT = Layout(
    "Subgroup AUC and Calibration",
    f"AUC and calibration (95% CI) within each subgroup or held-out site. {CALIBRATION_KEY}",
    dict(auc="{model}, {column} = {value}", **AUC_HEADINGS, **CALIBRATION_HEADINGS),
)
CALIBRATION_LAYOUT = Layout(
    "Precision and Calibration",
    f"Estimates (95% CI). AUPRC is the average precision. {CALIBRATION_KEY}",
    dict(auprc="{model}: AUPRC", brier="Brier score", **CALIBRATION_HEADINGS),
)


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else words[0]


def format_event(event: str) -> str:
    return EVENT_TITLES.get(event, event.replace("_", " ").capitalize())


def format_window(label: str) -> str:
    if not (parsed := parse_label(label)):
        return label
    return "ever" if parsed[1] == math.inf else f"{parsed[1]:g} hours"


def format_label(label: str) -> str:
    period = "at any time" if format_window(label) == "ever" else f"within {format_window(label)}"
    return f"{format_event(get_event(label))} {period}" if get_event(label) else label.replace("_", " ")


def name_skipped_site(study: Study, run: RunRecord, fold: int) -> str:
    """Return the site that an outer fold holds out, or the fold's number if that name could identify a patient."""
    column, sites = run.sweep_config["outer_column"], run.sweep_config["outer_values"]
    is_identifying = is_identifying_column(column, np.array(sites, object))
    if (manifest := study.manifest) and column in manifest and "patient_id" in manifest:
        patients_by_site = group_values(zip(manifest[column], manifest["patient_id"], strict=True))
        is_identifying |= len(set(patients_by_site[sites[fold]])) < MIN_PATIENTS
    return f"outer-{fold}" if is_identifying else f"{column} {sites[fold]}"


def group_labels(metric_rows: Sequence[Row]) -> list[list[str]]:
    """Return the columns of each table: labels with an AUC, by event. The first group is the main result."""
    rows = [row for row in metric_rows if row["label"] != "mean" and not math.isnan(row["auc"])]
    rows_by_event = group_values((get_event(row["label"]), row) for row in rows)
    results = {str([(row["positives"], round(row["auc"], 3)) for row in rows]) for rows in rows_by_event.values()}
    if len(rows_by_event) == 2 and len(results) == 1:  # `any` only repeats the one recorded event
        rows_by_event.pop("any", None)
    groups = []
    for event in sorted(rows_by_event, key=lambda event: event != "any"):
        labels = list(dict.fromkeys(row["label"] for row in rows_by_event[event]))
        groups += [labels[start : start + MAX_LABEL_COLUMNS] for start in range(0, len(labels), MAX_LABEL_COLUMNS)]
    if groups and any(row["label"] == "mean" for row in metric_rows):
        groups[0].append("mean")
    return groups or [[]]


def build_auc_tables(results: Results, labels: list[str], references: list[str], use_bold: bool) -> list[ReportTable]:
    """Mark an AUC that is significantly above the best reference (4.3), or whose interval is above all others (A2)."""
    significant = [row for row in results["comparisons"] if row["p_holm"] < SIGNIFICANCE_LEVEL]
    superior = {(row["a"], row["b"], row["label"]) for row in significant if row["difference"] > 0}
    superior |= {(row["b"], row["a"], row["label"]) for row in significant if row["difference"] < 0}
    rows = [dict(row) for row in results["metrics"] if row["label"] in labels]
    for row in rows:
        others = [other for other in rows if other["label"] == row["label"] and other is not row]
        aucs = {other["model"]: other["auc"] for other in others if not math.isnan(other["auc"])}
        best_reference = max((name for name in references if name in aucs), key=lambda name: aucs[name], default=None)
        row["star"] = row["model"] not in references and (row["model"], best_reference, row["label"]) in superior
        row["bold"] = use_bold and aucs and max(aucs.values()) < row["low"]
    caption = "Area under the ROC curve (95% confidence interval)."
    if any(row["star"] for row in rows):
        versus = references[0] if len(references) == 1 else f"the best of {', '.join(references)}"
        caption += f" A star: above {versus} on shared scans (paired p < 0.05, Holm-adjusted over labels)."
    if any(row["bold"] for row in rows):
        caption += " Bold: the interval lies above every other AUC."
    return build_tables(Layout("AUC", caption, dict(auc="{model}", **AUC_HEADINGS)), rows, labels)


def build_tables(layout: Layout, rows: Sequence[Row], labels: Sequence[str]) -> list[ReportTable]:
    """Return the table of `rows` for `labels`, without its empty rows and columns; no table if it has no result."""
    (main_column, main_heading), *details = layout.headings.items()
    results: dict[str, dict[str, Row]] = {}  # by heading and label
    for row in rows:
        heading = main_heading.format_map(row | {"value": row.get("value") or "(blank)"})
        results.setdefault(heading, {})[row["label"]] = row
    defined_labels = {row["label"] for row in rows if _format_cell(row, main_column)}
    if not (labels := [label for label in labels if label in defined_labels]):
        return []

    def format_cells(result: str, column: str) -> tuple[str, ...]:
        return tuple(_format_cell(results[result].get(label, {}), column) for label in labels)

    results = {result: by_label for result, by_label in results.items() if any(format_cells(result, main_column))}
    # A row of counts is shown once, at the end, if it is the same for every result.
    counts = {column: {format_cells(result, column) for result in results} for column in [*COUNT_HEADINGS, "scans"]}
    shared = {column: heading for column, heading in details if len(counts.get(column, ())) == 1}
    body = []
    for result in results:
        body.append([result, *format_cells(result, main_column)])
        body += [[INDENT + heading, *format_cells(result, name)] for name, heading in details if name not in shared]
    body += [[heading.capitalize(), *counts[column].pop()] for column, heading in shared.items()]
    body = [line for line in body if set(line[1:]) - {"", "0"}]
    title = f"{layout.title} of {format_event(event)} Prediction" if (event := get_event(labels[0])) else layout.title
    return [ReportTable(title, layout.caption, [["", *map(format_window, labels)], *body])]


def build_agreement_tables(rows: Sequence[Row]) -> list[ReportTable]:
    caption = (
        "Intraclass correlation (ICC(2,1): absolute agreement of single readers), with a 95% bootstrap CI. The ICC of "
        "scores assumes one scale for all readers; the ICC of each reader's ranks does not."
    )
    headings = dict(readers="readers", scans="scans", icc="ICC of scores", rank_icc="ICC of ranks")
    body = [[row["label"], *(_format_cell(row, name) for name in headings)] for row in rows if _format_cell(row, "icc")]
    return [ReportTable("Agreement Between Readers", caption, [["label", *headings.values()], *body])] if body else []


def _format_cell(row: Row, column: str) -> str:
    """Return the value of `column` with its interval, if `row` has one; "" if the value is undefined."""
    value = row.get(column)
    if value is None or math.isnan(value):
        return ""
    if isinstance(value, int):
        return f"{value:,} / {row['scans']:,}" if column == "positives" else f"{value:,}"
    if column == "p_holm" and value < 0.001:
        return "<0.001"
    cell = f"{value:+.3f}" if column == "difference" else f"{value:.3f}"
    if column == "auc" and row.get("star"):
        cell += "*"
    prefix = "" if column in ("auc", "difference") else f"{column}_"
    if not math.isnan(low := row.get(f"{prefix}low", math.nan)):
        cell += f" ({low:.3f}, {row[f'{prefix}high']:.3f})"
    return BoldText(cell) if column == "auc" and row.get("bold") else cell


def build_cohort_tables(study: Study, used_columns: Sequence[str]) -> list[ReportTable]:
    """Return a flow table for each task, and the characteristics. `used_columns` are those of --baseline and --by."""
    manifest = study.manifest
    if manifest is None or "patient_id" not in manifest:
        return []
    split = read_split(manifest) if "split" in manifest else np.full(len(manifest), "")
    models_by_task = group_values((study.infer_task(model), model) for model in study.models)
    caption = "Each excluded scan is counted under its first reason. The last row needs only one known label."
    tables = []
    for task, models in models_by_task.items():
        title = f"Cohort Flow: {task.upper()}"
        rows = _build_flow_rows(study, manifest, split, task, models)
        tables.append(ReportTable(title, f"The scans of {join_words(models)}. {caption}", rows))
    if all(table.rows == tables[0].rows for table in tables):
        tables = [ReportTable("Cohort Flow", caption, tables[0].rows)]

    patients = encode_ids(manifest["patient_id"])
    scored = study.to_manifest_mask(study.get_scored_mask(*study.models))
    eligible = np.any([get_task_mask(manifest, task) for task in models_by_task], 0)
    unscored = eligible & ~np.isin(patients, patients[scored])
    masks = {"train": unscored & (split == "train"), "val": unscored & (split == "val"), "test": scored}
    if (split[scored] != "test").any():  # a nested sweep or an external model ignores the split
        masks = {"not scored": unscored, "scored": scored}
    if not (masks := {name: mask for name, mask in masks.items() if mask.any()}):
        return tables
    order = manifest.read_numbers("hours").argsort(kind="stable") if "hours" in manifest else np.arange(len(manifest))
    first_scans = [find_first_scans(patients, order, mask) for mask in masks.values()]
    cells = [["", *masks], ["Patients", *(f"{len(rows):,}" for rows in first_scans)]]
    cells.append(["Scans", *(f"{mask.sum():,}" for mask in masks.values())])
    clinical = [name for runs in study.models.values() for run in runs for name in run.config.get("clinical") or []]
    requested = {to_snake_case(column) for column in [*used_columns, *clinical]}
    for column in manifest.columns:
        if to_snake_case(column) in requested or DEMOGRAPHIC_COLUMN.search(to_snake_case(column)):
            cells += _summarize_column(manifest, column, first_scans)
    for label in [label for label in study.labels if label.endswith("_ever")] or study.labels:
        if label in manifest and not np.isnan(study.y_true[label]).all():
            y = manifest.read_flags(label, uncertain=np.nan)
            cells.append([format_label(label), *_format_counts(y == 1, first_scans)])
            if np.isnan(y[np.concatenate(first_scans)]).any():
                cells.append([f"{INDENT}censored or unknown", *_format_counts(np.isnan(y), first_scans)])
    title = "Patient Characteristics, at Each Patient's First Scan"
    return [*tables, ReportTable(title, "Numbers of patients (%), unless stated.", cells)]


def _build_flow_rows(study: Study, manifest: Table, split: np.ndarray, task: str, models: list[str]) -> list[list[str]]:
    """Return the numbers of scans and patients that remain after each reason not to evaluate a scan."""
    in_task = get_task_mask(manifest, task)
    masks = {}  # of the manifest's rows, by reason
    if "left_out" in manifest:  # it has SIP's reasons, and the other tasks use only some of them
        reasons = np.array(manifest.convert_column("left_out", to_snake_case), object)
        masks = {reason: reasons == to_snake_case(reason) for reason in EXCLUSION_REASONS}
        masks = {reason: mask for reason, mask in masks.items() if not (mask & in_task).any()}
    masks[f"not in the {task.upper()} task" if task else "not a frontal view"] = ~in_task
    predicted = study.to_manifest_mask(np.any([study.run_indices[model] >= 0 for model in models], 0))
    if (split[predicted] == "test").all():
        masks |= {"training split": split == "train", "validation split": split == "val"}
    directories = [run.directory for model in models for run in study.models[model] if not run.is_external]
    for path in (path for directory in directories if directory for path in directory.glob("excluded.csv")):
        table = read_table(path, ["scan_id", "split", "reason"])
        scans = group_values(zip(zip(table["split"], table["reason"], strict=True), table["scan_id"], strict=True))
        for status, reason in EXCLUSION_DESCRIPTIONS.items():
            mask = get_membership_mask(read_scan_ids(manifest), set(scans["test", status]))
            masks[reason] = mask | masks.get(reason, False)
    masks["no prediction"] = ~predicted
    for reason, mask in (item for model in models for item in study.exclusions[model].items()):
        masks[reason] = study.to_manifest_mask(mask) | masks.get(reason, False)
    masks["censored, or outcome unknown"] = predicted

    rows = [["", "scans left", "patients left", "scans excluded"]]
    if source_exclusions := count_exclusions(manifest):
        scan_count = len(manifest) + sum(source_exclusions.values())
        rows.append(["In the source data", f"{scan_count:,}", "", ""])
        for reason, count in source_exclusions.items():
            scan_count -= count
            rows.append([f"Excluded: {reason}", f"{scan_count:,}", "", f"{count:,}"])
    patients = encode_ids(manifest["patient_id"])
    remaining = np.ones(len(manifest), bool)
    rows.append(["In the manifest", f"{len(manifest):,}", f"{len(set(patients)):,}", ""])
    evaluated = study.to_manifest_mask(study.get_evaluated_mask(*models))
    for reason, mask in masks.items():
        if (excluded := mask & remaining & ~evaluated).any():
            remaining &= ~excluded
            counts = [f"{remaining.sum():,}", f"{len(set(patients[remaining])):,}"]
            rows.append([f"Excluded: {reason}", *counts, f"{excluded.sum():,}"])
    return [*rows, ["Held out and scored, with a known outcome", *rows[-1][1:3], ""]]


def _summarize_column(manifest: Table, column: str, first_scans: Sequence[np.ndarray]) -> list[list[str]]:
    """Return rows with a numeric column's quartiles or a categorical column's counts; none if it is identifying."""
    cells = np.array(["" if cell.lower() in MISSING_TOKENS - {"none"} else cell for cell in manifest[column]], object)
    rows = np.concatenate(first_scans)
    missing = [[f"{INDENT}missing", *_format_counts(cells == "", first_scans)]] if "" in cells[rows] else []
    if len(set(cells) - {""}) > 2 and not is_identifying_column(column, cells):
        with contextlib.suppress(InputError):  # raised for a non-numeric column
            quartiles = [_format_quartiles(manifest.read_numbers(column)[rows]) for rows in first_scans]
            return [[f"{column}, median (quartiles)", *quartiles], *missing]
    categories = pool_rare_values(column, cells[rows], rows, MAX_CATEGORIES)
    if categories is None or (categories == "").all():
        return []
    cells[rows] = categories
    counts = [[INDENT + name, *_format_counts(cells == name, first_scans)] for name in sorted(set(categories) - {""})]
    return [[column, *[""] * len(first_scans)], *counts, *missing]


def _format_counts(mask: np.ndarray, first_scans: Sequence[np.ndarray]) -> list[str]:
    return [f"{mask[rows].sum():,} ({mask[rows].mean():.0%})" for rows in first_scans]


def _format_quartiles(values: np.ndarray) -> str:
    if np.sum(~np.isnan(values)) < MIN_PATIENTS:
        return "-"
    return "{:.4g} ({:.4g} to {:.4g})".format(*np.nanpercentile(values, [50, 25, 75]))


def build_outcome_table(study: Study) -> ReportTable:
    """Define the labels in words, with one row for each event."""
    known_labels = [label for label in study.labels if not np.isnan(study.y_true[label]).all()]
    labels_by_event = group_values((get_event(label) or label, label) for label in known_labels)
    rows = [[", ".join(labels), _define_outcome(study, labels)] for labels in labels_by_event.values()]
    caption = "A label is 1 if its definition holds, and 0 if it is known not to. Otherwise it is censored or unknown."
    return ReportTable("Outcome Definitions", caption, [["labels", "definition"], *rows], is_text=True)


def _define_outcome(study: Study, labels: Sequence[str]) -> str:
    if not (event := get_event(labels[0])):
        if to_snake_case(labels[0]) in FINDINGS:
            return f"'{format_label(labels[0])}' is a finding of the scan; uncertain ones are excluded."
        return f"'{format_label(labels[0])}' is yes in the supplied data."
    definition = "any adverse event" if event == "any" else _define_event(event)
    if event == "any" and (manifest := study.manifest):  # only the manifest is certain to list the recorded events
        recorded = [name for name in get_label_names(manifest, "sip") if name.endswith("_ever") and any(manifest[name])]
        if events := [_define_event(get_event(name)) for name in recorded if name != "any_ever"]:
            definition += f" ({join_words(events, 'or')})"
    periods = []
    if hours := [format_window(label).split()[0] for label in labels if label != f"{event}_ever"]:
        periods.append(f"within {join_words(hours, 'or')} hours after the scan")
    if f"{event}_ever" in labels:
        is_untimed = study.order_unknown.any()
        periods.append("at any time, as recorded by yes or no" if is_untimed else "at any time during follow-up")
    return f"{definition[0].upper()}{definition[1:]}, {', or '.join(periods)}."


def _define_event(event: str) -> str:
    return EVENT_DEFINITIONS.get(event, f"the event '{event.replace('_', ' ')}'")
