"""Lay out results as the paper does: a table for each event, with a column for each window."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cohort.follow_up import parse_label
from reporting.analysis import SIGNIFICANCE_LEVEL, Row
from reporting.render import BoldText, ReportTable
from reporting.study import get_event

EVENT_TITLES = {"any": "Any Adverse Event", "icu": "ICU", "oxygen": "O2 > 6L Requirement"}
MAX_LABEL_COLUMNS = 5


class Layout(NamedTuple):
    title: str
    caption: str
    formats: dict[str, str]  # the table rows of one result, as {format of the row heading: format of its cells}


def _make_interval_format(name: str) -> str:
    return f"{{{name}}} ({{{name}_low}}, {{{name}_high}})"


COUNT_FORMATS = {
    "  events / scans": "{positives} / {scans}",
    "  censored scans": "{censored}",
    "  scans with an unknown outcome": "{unknown}",
}
SHARED_HEADINGS = [*COUNT_FORMATS, "  shared scans"]  # such a row is shown once if it is the same for every result
AUC_FORMATS = {"  first scans only": _make_interval_format("first_scan_auc"), **COUNT_FORMATS}
CALIBRATION_FORMATS = {
    "  O/E ratio": _make_interval_format("observed_expected"),
    "  intercept": _make_interval_format("calibration_intercept"),
    "  slope": _make_interval_format("calibration_slope"),
}
CALIBRATION_KEY = (
    "O/E is observed over expected events. Perfect calibration has an O/E of 1, an intercept of 0 and a slope of 1."
)
AUC_LAYOUT = Layout(
    "AUC",
    "Area under the ROC curve (95% confidence interval).",
    {"{model}": "{auc}{star} ({low}, {high})"} | AUC_FORMATS,
)
DIFFERENCE_LAYOUT = Layout(
    "Difference in AUC",
    "Paired differences (95% CI) on the scans that both models scored, and within the outer folds of either, so they "
    "can differ from the difference of the two AUCs. The p-value is Holm-adjusted over labels.",
    {"{a} minus {b}": "{difference} ({low}, {high})", "  p": "{p_holm}", "  shared scans": "{scans}"},
)
OPERATING_POINT_LAYOUT = Layout(
    "Operating Points",
    "Performance (95% CI) when scans at or above a threshold from validation are flagged. PPV and NPV are the "
    "positive and negative predictive values.",
    {
        "{model}: threshold": "{threshold}",
        "  sensitivity": _make_interval_format("sensitivity"),
        "  specificity": _make_interval_format("specificity"),
        "  PPV": _make_interval_format("ppv"),
        "  NPV": _make_interval_format("npv"),
    },
)
SUBGROUP_LAYOUT = Layout(
    "Subgroup AUC and Calibration",
    f"AUC and calibration (95% CI) within each subgroup or held-out site. {CALIBRATION_KEY}",
    {"{model}, {column} = {value}": "{auc} ({low}, {high})", **AUC_FORMATS, **CALIBRATION_FORMATS},
)
CALIBRATION_LAYOUT = Layout(
    "Precision and Calibration",
    f"Estimates (95% CI). AUPRC is the average precision. {CALIBRATION_KEY}",
    {"{model}: AUPRC": "{auprc}", "  Brier score": _make_interval_format("brier"), **CALIBRATION_FORMATS},
)


def format_event(event: str) -> str:
    return EVENT_TITLES.get(event, event.replace("_", " ").capitalize())


def format_window(label: str) -> str:
    if not (parsed := parse_label(label)):
        return label
    return "ever" if parsed[1] == math.inf else f"{parsed[1]:g} hours"


def format_label(label: str) -> str:
    if not get_event(label):
        return label.replace("_", " ")
    period = "at any time" if format_window(label) == "ever" else f"within {format_window(label)}"
    return f"{format_event(get_event(label))} {period}"


def group_labels(metric_rows: Sequence[Row]) -> list[list[str]]:
    """Return the columns of each table: labels with an AUC, by event. The first group is the main result."""
    rows_by_event = defaultdict(list)
    for row in metric_rows:
        if row["label"] != "mean" and not math.isnan(row["auc"]):
            rows_by_event[get_event(row["label"])].append(row)
    results = {str([(row["positives"], round(row["auc"], 3)) for row in rows]) for rows in rows_by_event.values()}
    if len(rows_by_event) == 2 and len(results) == 1:  # `any` only repeats the one recorded event
        rows_by_event.pop("any", None)
    groups = []
    for event in sorted(rows_by_event, key=lambda event: event != "any"):
        labels = list(dict.fromkeys(row["label"] for row in rows_by_event[event]))
        groups += [labels[start : start + MAX_LABEL_COLUMNS] for start in range(0, len(labels), MAX_LABEL_COLUMNS)]
    if groups and any(row["label"] == "mean" for row in metric_rows):
        groups[0].append("mean")
    return groups


def mark_significance(
    metric_rows: Sequence[Row], comparisons: Sequence[Row], references: Sequence[str], use_bold: bool
) -> list[Row]:
    """Add `star` (4.3: significantly above the best reference) and `bold` (Table A2: interval above all other AUCs)."""
    significant = [row for row in comparisons if row["p_holm"] < SIGNIFICANCE_LEVEL]
    superior = {(row["a"], row["b"], row["label"]) for row in significant if row["difference"] > 0}
    superior |= {(row["b"], row["a"], row["label"]) for row in significant if row["difference"] < 0}
    marked_rows = []
    for row in metric_rows:
        model, label = row["model"], row["label"]
        other_rows = [other for other in metric_rows if other["label"] == label and other["model"] != model]
        aucs = {other["model"]: other["auc"] for other in other_rows if not math.isnan(other["auc"])}
        best_reference = max((name for name in references if name in aucs), key=lambda name: aucs[name], default=None)
        star = "*" if model not in references and (model, best_reference, label) in superior else ""
        marked_rows.append(row | {"star": star, "bold": use_bold and aucs and max(aucs.values()) < row["low"]})
    return marked_rows


def build_auc_tables(marked_rows: Sequence[Row], labels: Sequence[str], references: Sequence[str]) -> list[ReportTable]:
    """Return the table of AUCs, whose caption explains only the marks that it has."""
    rows, caption = [row for row in marked_rows if row["label"] in labels], AUC_LAYOUT.caption
    if any(row["star"] for row in rows):
        versus = references[0] if len(references) == 1 else f"the best of {', '.join(references)}"
        caption += f" A star: above {versus} on shared scans (paired p < 0.05, Holm-adjusted over labels)."
    if any(row["bold"] for row in rows):
        caption += " Bold: the interval lies above every other AUC."
    return build_tables(AUC_LAYOUT._replace(caption=caption), rows, labels)


def build_tables(layout: Layout, rows: Sequence[Row], labels: Sequence[str]) -> list[ReportTable]:
    """Return the table of `rows` for `labels`, without its empty rows and columns; no table if it has no result."""
    cells: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)  # by (result's heading, row heading), then label
    for row in (row for row in rows if row["label"] in labels):
        headings = _format_cells(list(layout.formats), row)
        for heading, cell in zip(headings, _format_cells(list(layout.formats.values()), row), strict=True):
            is_bold = row.get("bold") and heading == headings[0]
            cells[headings[0], heading][row["label"]] = BoldText(cell) if is_bold else cell
    results = {result: by_label for (result, heading), by_label in cells.items() if heading == result}
    columns = [label for label in labels if any(by_label.get(label) for by_label in results.values())]
    lines = {key: [by_label.get(label, "") for label in columns] for key, by_label in cells.items()}
    lines = {key: line for key, line in lines.items() if any(lines[key[0], key[0]])}

    footer = []
    for shared_heading in SHARED_HEADINGS:
        shared_lines = {tuple(line) for (_, heading), line in lines.items() if heading == shared_heading}
        if len(shared_lines) == 1:
            lines = {key: line for key, line in lines.items() if key[1] != shared_heading}
            footer.append([shared_heading.strip().capitalize(), *shared_lines.pop()])
    body = [row for row in [[key[1], *line] for key, line in lines.items()] + footer if set(row[1:]) - {"", "0"}]
    event = get_event(labels[0]) if labels else ""
    title = f"{layout.title} of {format_event(event)} Prediction" if event else layout.title
    return [ReportTable(title, layout.caption, [["", *map(format_window, columns)], *body])] if body else []


def build_agreement_tables(rows: Sequence[Row]) -> list[ReportTable]:
    caption = (
        "Intraclass correlation (ICC(2,1): absolute agreement of single readers), with a 95% bootstrap CI. The ICC of "
        "scores assumes one scale for all readers; the ICC of each reader's ranks does not."
    )
    header = ["label", "readers", "scans", "ICC of scores", "ICC of ranks"]
    formats = ["{label}", "{readers}", "{scans}", _make_interval_format("icc"), _make_interval_format("rank_icc")]
    body = [_format_cells(formats, row) for row in rows if not math.isnan(row["icc"])]
    return [ReportTable("Agreement Between Readers", caption, [header, *body])] if body else []


def _format_cells(formats: Sequence[str], row: Row) -> list[str]:
    """Fill `formats` from `row`. A cell is blank if its first value is undefined, and omits undefined limits."""
    values = defaultdict(str, {name: _format_value(name, value) for name, value in row.items()})
    cells = [cell_format.format_map(values).removesuffix(" (, )") for cell_format in formats]
    return [
        cell if values[re.split("[{}]", text + "{label}")[1]] else "" for cell, text in zip(cells, formats, strict=True)
    ]


def _format_value(name: str, value: object) -> str:
    if isinstance(value, str):
        return "(blank)" if name == "value" and not value else value
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float) or math.isnan(value):
        return ""
    if name.startswith("p_") and value < 0.001:
        return "<0.001"
    return f"{value:+.3f}" if name == "difference" else f"{value:.3f}"
