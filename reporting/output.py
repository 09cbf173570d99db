"""Assemble the report, and write it as CSV, Markdown, HTML, LaTeX and terminal text. Users' text is escaped."""

import base64
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from reporting import layout, narrative
from reporting.analysis import CSV_COLUMNS, Analysis, Results
from reporting.layout import INDENT, BoldText, ReportTable
from reporting.study import BASELINE
from utils import cli
from utils.files import OutputDirectory, write_text
from utils.tables import write_rows

MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|$~&!#]|(?<![^\W_])_|_(?![^\W_])")  # an _ inside a word needs no escape
LIST_MARKER = re.compile(r"^(\d*)([-+.)] )")
LATEX_ESCAPES = {char: "\\" + char for char in "&%$#_{}"}
LATEX_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}"}
HTML_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>Evaluation report</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><style>
body { font: 15px/1.4 Calibri, Arial, sans-serif; color: #222; max-width: 64em; margin: 1em auto; padding: 0 1em }
h1 { font-size: 1.6em; margin: 0 } h2 { margin: 1.4em 0 .4em; border-bottom: 1px solid #ccc } h3 { margin: 1em 0 0 }
p, ul { margin: .5em 0 } p:has(+ table), p:has(img) + p { font-size: .87em; color: #555; margin-top: .1em }
table { border-collapse: collapse; border: solid #222; border-width: 2px 0; min-width: 50%; font-size: .92em }
th { border-bottom: 1px solid #222 } th, td { padding: .15em .6em; vertical-align: top; text-align: left }
img { max-width: 100%; height: auto } table + p { margin-top: 1em } td:first-child:has(+ [style]) { white-space: pre }
table { break-inside: avoid } h2, h3, p:has(+ table, img) { break-after: avoid } @page { margin: 15mm }
@media print { body { font-size: 9pt } table { font-size: 7.5pt } img { zoom: .55 } }
</style></head><body>
"""


class ReportFigure(NamedTuple):
    name: str  # of its PNG and PDF files
    caption: str


Block = str | list[str] | ReportTable | ReportFigure  # a str is a paragraph, and a list has one item for each str
Sections = dict[str, Sequence[Block]]  # by heading


def write_report(out: Path, analysis: Analysis, results: Results, references: list[str], by_columns: list[str]) -> None:
    with OutputDirectory(out, "report").replace_files(delete_stale=True) as directory:
        for name, rows in results.items():
            if rows or name == "comparisons":
                write_rows(directory / f"{name}.csv", CSV_COLUMNS[name], rows)
        sections = _build_sections(analysis, results, references, by_columns, directory)
        tables = [block for block in itertools.chain(*sections.values()) if isinstance(block, ReportTable)]
        write_text(directory / "tables.tex", "\n".join(map(_render_latex_table, tables)))
        markdown = _render_markdown(sections)
        write_text(directory / "report.md", markdown)
        if has_html := _is_installed("markdown_it", "report.html"):
            write_text(directory / "report.html", _render_html(markdown, directory))

    for block in filter(None, [*sections["Evaluation report"], *sections["Limitations"]]):
        if isinstance(block, ReportTable):
            print(f"\n{_render_text_table(block)}\n{block.caption}\n")
        elif not isinstance(block, ReportFigure):
            print(block if isinstance(block, str) else "".join(f"\n- {item}" for item in block))
    report_path = out / ("report.html" if has_html else "report.md")
    print(f"\nThe whole report is {report_path}; its figures and CSV files are beside it.")


def _is_installed(module: str, output: str) -> bool:
    try:
        return bool(cli.import_optional(module, "figures"))
    except cli.InputError as error:
        print(f"No {output}: {error}")
        return False


def _build_sections(
    analysis: Analysis, results: Results, references: list[str], by_columns: list[str], figure_directory: Path
) -> Sections:
    """Draw the figures, and return the report's content."""
    study = analysis.study
    metric_rows = results["metrics"]
    main_labels, *other_groups = layout.group_labels(metric_rows)
    captions = {}
    if _is_installed("matplotlib", "figures"):
        from reporting import figures

        captions = figures.write_figures(analysis, metric_rows, main_labels, figure_directory)
    comparisons = [  # with many models, only comparisons.csv has every pair
        row
        for row in results["comparisons"]
        if len(study.scores) <= 3 or row["b"] == BASELINE or (row["a"] in references) != (row["b"] in references)
    ]

    def get_figures(*names: str) -> list[ReportFigure]:
        return [ReportFigure(name, captions[name]) for name in names if name in captions]

    def build_results(labels: list[str]) -> list[ReportTable]:
        """Return the table of AUCs, followed by the tables of details."""
        return [
            *layout.build_auc_tables(results, labels, references, use_bold=bool(study.readers)),
            *layout.build_tables(layout.DIFFERENCE_LAYOUT, comparisons, labels),
            *layout.build_tables(layout.CALIBRATION_LAYOUT, metric_rows if labels == main_labels else [], labels),
            *layout.build_tables(layout.OPERATING_POINT_LAYOUT, results["operating_points"], labels),
            *layout.build_tables(layout.SUBGROUP_LAYOUT, results["subgroups"], labels),
        ]

    main_tables = build_results(main_labels)
    notes = narrative.describe_undefined_metrics(metric_rows + results["operating_points"])
    return {
        "Evaluation report": [
            f"{narrative.describe_cohort(study, metric_rows, main_labels)} Research use only.",
            main_tables[0] if main_labels else notes,
            *narrative.describe_model_notes(study, metric_rows),
            *get_figures("forest"),
            *narrative.describe_tests(study, results, main_labels, references),
        ],
        "Limitations": [list(narrative.describe_limitations(study, metric_rows))],
        "Cohort": [
            *layout.build_cohort_tables(study, [*study.baseline_columns, *by_columns]),
            layout.build_outcome_table(study),
            *get_figures("event_counts"),
        ],
        "Results in detail": main_tables[1:] + layout.build_agreement_tables(results["agreement"]),
        "Figures": get_figures("roc", "calibration", "decision_curve", "risk_by_outcome", "training"),
        "Other outcomes": [table for labels in other_groups for table in build_results(labels)],
        "Methods": [*narrative.describe_models(study), *narrative.describe_statistics(analysis, metric_rows)],
        "Notes": [notes if main_labels else []],
    }


def _escape_markdown(text: str) -> str:
    escaped = LIST_MARKER.sub(r"\1\\\2", MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split())))
    if isinstance(text, BoldText):
        return re.sub(r"^\S+", r"**\g<0>**", escaped)
    return f"&emsp;{escaped}" if text.startswith(INDENT) else escaped


def _render_markdown(sections: Sections) -> str:
    """Return the document, whose title is that of the first section. A section without content is omitted."""
    parts: list[str] = []
    table_numbers, figure_numbers = itertools.count(1), itertools.count(1)
    for title, blocks in sections.items():
        if any(blocks):
            parts.append(f"## {title}" if parts else f"# {title}")
        for block in filter(None, blocks):
            if isinstance(block, ReportTable):
                header, *body = ("| " + " | ".join(map(_escape_markdown, row)) + " |" for row in block.rows)
                alignment = "|---|---|" if block.is_text else "|---|" + ":-:|" * (len(block.rows[0]) - 1)
                parts.append(f"### {_escape_markdown(block.title)}")
                parts.append(f"Table {next(table_numbers)}. {_escape_markdown(block.caption)}")
                parts.append("\n".join([header, alignment, *body]))
            elif isinstance(block, ReportFigure):
                parts.append(f"![{block.name}]({block.name}.png)")
                parts.append(f"Figure {next(figure_numbers)}. {_escape_markdown(block.caption)}")
            elif isinstance(block, list):
                parts.append("\n".join(f"- {_escape_markdown(item)}" for item in block))
            else:
                parts.append(_escape_markdown(block))
    return "\n\n".join(parts) + "\n"


def _render_html(markdown: str, figure_directory: Path) -> str:
    """Return one page that contains its figures. Raw HTML in `markdown` stays text."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = parser.parse(re.sub(r", (?=[-+]?\d+\.\d+\) \|)", ",&nbsp;", markdown))  # an interval stays on one line
    for token in (child for block in tokens for child in block.children or () if child.type == "image"):
        path = figure_directory / str(token.attrs["src"])
        with Image.open(path) as image:
            token.attrs["width"] = round(120 * image.width / image.info.get("dpi", [120])[0])
        token.attrs["src"] = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return f"{HTML_HEAD}{parser.renderer.render(tokens, parser.options, {})}</body></html>\n"


def _escape_latex(text: str) -> str:
    escaped = "".join(LATEX_ESCAPES.get(char, char) for char in " ".join(text.split()))
    if isinstance(text, BoldText):
        return rf"\textbf{{{escaped}}}"
    return rf"\quad {escaped}" if text.startswith(INDENT) else escaped


def _render_latex_table(table: ReportTable) -> str:
    rows = table.rows if table.is_text else _move_intervals_below(table.rows)
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    alignment = r"p{0.3\linewidth}p{0.6\linewidth}" if table.is_text else "l" + "c" * (len(table.rows[0]) - 1)
    caption = _escape_latex(f"{table.title}. {table.caption}")
    preamble = [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}"]
    preamble += [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline"]
    return "\n".join([*preamble, *body, r"\hline", r"\end{tabular}", r"\end{table}", ""])


def _render_text_table(table: ReportTable) -> str:
    rows = [[" ".join(cell.splitlines()) for cell in row] for row in _move_intervals_below(table.rows)]
    heading_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([heading.ljust(heading_width), *map(str.center, cells, widths)]) for heading, *cells in rows]
    return "\n".join([table.title, *map(str.rstrip, lines)])


def _move_intervals_below(rows: Sequence[list[str]]) -> list[list[str]]:
    """Give the intervals a row of their own, as the paper does, for formats in which a cell cannot wrap."""
    narrow_rows = []
    for row in rows:
        values = [type(cell)(re.sub(r" \([-\d.]+, [-\d.]+\)$", "", cell)) for cell in row]
        intervals = [cell.removeprefix(value).strip() for cell, value in zip(row, values, strict=True)]
        narrow_rows += [values, intervals] if any(intervals) else [values]
    return narrow_rows
