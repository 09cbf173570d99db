"""Assemble the report, write its files into --out, and print its summary."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from reporting import cohort_tables, tables, text
from reporting.analysis import CSV_COLUMNS, Analysis, Row
from reporting.study import RunsByModel, Study
from utils import cli
from utils.cli import InputError
from utils.files import OutputDirectory, write_text
from utils.tables import write_rows


class Results(NamedTuple):
    metrics: list[Row]
    comparisons: list[Row]
    sites: list[Row]
    subgroups: list[Row]
    operating_points: list[Row]
    agreement: list[Row]


class ReportOptions(NamedTuple):
    references: Sequence[str]
    readers: Sequence[str]
    baseline_columns: Sequence[str]
    subgroup_columns: Sequence[str]
    sensitivity: float | None


@contextmanager
def _replace_report(out: Path) -> Iterator[Path]:
    """Yield a subdirectory of the staging directory, whose own lock would block `open_atomic`."""
    with OutputDirectory(out, "report").replace_files(delete_stale=True) as staging:
        (staging / "files").mkdir()
        yield staging / "files"
        for path in (staging / "files").iterdir():
            path.replace(staging / path.name)
        (staging / "files").rmdir()


def write_figures(study: Study, metric_rows: Sequence[Row], models: RunsByModel, directory: Path) -> Mapping[str, str]:
    try:
        cli.import_optional("matplotlib", "figures")
    except InputError as error:
        print(f"No figures: {error}")
        return {}
    from reporting import figures

    return figures.write_figures(study, metric_rows, models, directory)


def write_report(out: Path, analysis: Analysis, models: RunsByModel, results: Results, options: ReportOptions) -> None:
    study = analysis.study
    metric_rows, comparisons, sites, subgroups, operating_points, agreement = results
    references, reader_names, baseline_columns, subgroup_columns, sensitivity = options
    marked_rows = tables.mark_significance(metric_rows, comparisons, references, use_bold=bool(reader_names))
    marks = text.describe_marks(study, references, reader_names)
    site_tables = tables.build_site_tables(sites, metric_rows)
    report_tables = [
        *cohort_tables.build_cohort_tables(study, models, [*baseline_columns, *subgroup_columns]),
        cohort_tables.build_outcome_table(study),
        *site_tables,
        *tables.build_event_tables(tables.AUC_LAYOUT, marked_rows, marks),
        *tables.build_event_tables(tables.DIFFERENCE_LAYOUT, comparisons),
        *tables.build_agreement_tables(agreement),
        *tables.build_event_tables(tables.OPERATING_POINT_LAYOUT, operating_points),
        *tables.build_event_tables(tables.SUBGROUP_LAYOUT, sites + subgroups),
        *tables.build_event_tables(tables.CALIBRATION_LAYOUT, [row for row in metric_rows if row["label"] != "mean"]),
    ]
    summary = text.describe_verdicts(metric_rows, comparisons, bool(baseline_columns))
    summary += text.describe_limitations(study, models, metric_rows)
    notation = [text.describe_intervals(analysis), *marks]
    notes = notation + text.describe_undefined_metrics(metric_rows + operating_points)
    methods = text.describe_methods(analysis, models, metric_rows, baseline_columns, sensitivity)
    csv_rows = [metric_rows, comparisons, sites + subgroups, operating_points, agreement]
    with _replace_report(out) as directory:
        for (name, columns), rows in zip(CSV_COLUMNS.items(), csv_rows, strict=True):
            if rows or name == "comparisons.csv":
                write_rows(directory / name, columns, rows)
        captions = write_figures(study, metric_rows, models, directory)
        report = tables.render_markdown_report(summary, report_tables, notes, captions, methods)
        write_text(directory / "report.md", report)
        write_text(directory / "tables.tex", "\n".join(map(tables.render_latex_table, report_tables)))

    # Its summary, for the terminal.
    summary_table = tables.build_summary_table(marked_rows)
    shown = [row for row in metric_rows if row["label"] in summary_table.rows[0]]
    print(*map(tables.render_text_table, [summary_table, *site_tables[:1]]), sep="\n\n")
    print(*notation, *text.describe_undefined_metrics(shown), "", *summary, "", sep="\n")
    print(f"The whole report is {out / 'report.md'}; its figures and CSV files are beside it.")
