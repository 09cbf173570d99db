"""Assemble the report, write its files into --out, and print its summary."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from reporting import baseline, cohort_tables, methods, render, tables, text
from reporting.analysis import CSV_COLUMNS, Analysis, Row
from reporting.render import Block, ReportFigure, ReportTable
from utils import cli
from utils.cli import InputError
from utils.files import OutputDirectory, write_text
from utils.tables import write_rows


class Results(NamedTuple):
    """These are the rows of each file in CSV_COLUMNS."""

    metrics: list[Row]
    comparisons: list[Row]
    subgroups: list[Row]
    operating_points: list[Row]
    agreement: list[Row]


class ReportOptions(NamedTuple):
    references: Sequence[str]
    baseline_columns: Sequence[str]
    subgroup_columns: Sequence[str]
    sensitivity: float | None


def write_report(out: Path, analysis: Analysis, results: Results, options: ReportOptions) -> None:
    label_groups = tables.group_labels(results.metrics) or [[]]
    with OutputDirectory(out, "report").replace_files(delete_stale=True) as directory:
        for (name, columns), rows in zip(CSV_COLUMNS.items(), results, strict=True):
            if rows or name == "comparisons.csv":
                write_rows(directory / name, columns, rows)
        captions = {}
        if _is_installed("matplotlib", "figures"):
            from reporting import figures

            captions = figures.write_figures(analysis, results.metrics, label_groups[0], directory)
        sections = _build_sections(analysis, results, options, label_groups, captions)
        report_tables = [block for block in itertools.chain(*sections.values()) if isinstance(block, ReportTable)]
        write_text(directory / "tables.tex", "\n".join(map(render.render_latex_table, report_tables)))
        markdown = render.render_markdown(sections)
        write_text(directory / "report.md", markdown)
        if has_html := _is_installed("markdown_it", "report.html"):
            write_text(directory / "report.html", render.render_html(markdown, directory))

    for block in filter(None, [*sections["Evaluation report"], *sections["Limitations"]]):
        if isinstance(block, ReportTable):
            print(f"\n{render.render_text_table(block)}\n{block.caption}\n")
        elif not isinstance(block, ReportFigure):
            print(block if isinstance(block, str) else "".join(f"\n- {item}" for item in block))
    report_path = out / ("report.html" if has_html else "report.md")
    print(f"\nThe whole report is {report_path}; its figures and CSV files are beside it.")


def _is_installed(module: str, output: str) -> bool:
    try:
        return bool(cli.import_optional(module, "figures"))
    except InputError as error:
        print(f"No {output}: {error}")
        return False


def _build_sections(
    analysis: Analysis,
    results: Results,
    options: ReportOptions,
    label_groups: list[list[str]],
    captions: dict[str, str],
) -> dict[str, Sequence[Block]]:
    """Return the report's content by heading. The first of `label_groups` is the main result."""
    study, references, [main_labels, *other_groups] = analysis.study, options.references, label_groups
    marked_rows = tables.mark_significance(results.metrics, results.comparisons, references, bool(study.readers))
    comparisons = [  # with many models, only comparisons.csv has every pair
        row
        for row in results.comparisons
        if len(study.scores) <= 3 or row["b"] == baseline.NAME or (row["a"] in references) != (row["b"] in references)
    ]

    def get_figures(*names: str) -> list[ReportFigure]:
        return [ReportFigure(name, captions[name]) for name in names if name in captions]

    def build_details(labels: Sequence[str]) -> list[ReportTable]:
        build = functools.partial(tables.build_tables, labels=labels)
        return [
            *build(tables.DIFFERENCE_LAYOUT, comparisons),
            *build(tables.CALIBRATION_LAYOUT, results.metrics if labels == main_labels else []),
            *build(tables.OPERATING_POINT_LAYOUT, results.operating_points),
            *build(tables.SUBGROUP_LAYOUT, results.subgroups),
        ]

    notes = text.describe_undefined_metrics(results.metrics + results.operating_points)
    other_tables = [
        tables.build_auc_tables(marked_rows, labels, references) + build_details(labels) for labels in other_groups
    ]
    return {
        "Evaluation report": [
            f"{text.describe_cohort(study, results.metrics, main_labels)} Research use only.",
            *tables.build_auc_tables(marked_rows, main_labels, references),
            *text.describe_model_notes(study, results.metrics),
            *get_figures("forest"),
            *text.describe_test_results(study, results.metrics, results.comparisons, main_labels, references),
            [] if main_labels else notes,
        ],
        "Limitations": [text.describe_limitations(study, results.metrics)],
        "Cohort": [
            *cohort_tables.build_cohort_tables(study, [*options.baseline_columns, *options.subgroup_columns]),
            cohort_tables.build_outcome_table(study),
            *get_figures("event_counts"),
        ],
        "Results in detail": [*build_details(main_labels), *tables.build_agreement_tables(results.agreement)],
        "Figures": get_figures("roc", "calibration", "decision_curve", "risk_by_outcome", "training"),
        "Other outcomes": list(itertools.chain(*other_tables)),
        "Methods": [
            *methods.describe_models(study.models),
            methods.describe_baseline(options.baseline_columns) if options.baseline_columns else "",
            *methods.describe_statistics(analysis, results.metrics, options.sensitivity),
        ],
        "Notes": [notes if main_labels else []],
    }
