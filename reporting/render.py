"""Render the report as Markdown and HTML, and its tables as LaTeX and plain text. Users' text is escaped."""

import base64
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

INDENT = "  "  # a cell with this prefix is indented under the row above it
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


class ReportTable(NamedTuple):
    title: str
    caption: str
    rows: list[list[str]]  # the first is the header
    is_text: bool = False  # two left-aligned columns that wrap


class ReportFigure(NamedTuple):
    name: str  # of its PNG and PDF files
    caption: str


class BoldText(str):
    """This marks a cell whose estimate is bold."""


Block = str | list[str] | ReportTable | ReportFigure  # a str is a paragraph, and a list has one item for each str


def escape_markdown(text: str) -> str:
    escaped = LIST_MARKER.sub(r"\1\\\2", MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split())))
    if isinstance(text, BoldText):
        return re.sub(r"^\S+", r"**\g<0>**", escaped)
    return f"&emsp;{escaped}" if text.startswith(INDENT) else escaped


def render_markdown(sections: dict[str, Sequence[Block]]) -> str:
    """Return the document, whose title is that of the first section. A section without content is omitted."""
    parts: list[str] = []
    table_numbers, figure_numbers = itertools.count(1), itertools.count(1)
    for title, blocks in sections.items():
        if any(blocks):
            parts.append(f"## {title}" if parts else f"# {title}")
        for block in filter(None, blocks):
            if isinstance(block, ReportTable):
                header, *body = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in block.rows)
                alignment = "|---|---|" if block.is_text else "|---|" + ":-:|" * (len(block.rows[0]) - 1)
                parts.append(f"### {escape_markdown(block.title)}")
                parts.append(f"Table {next(table_numbers)}. {escape_markdown(block.caption)}")
                parts.append("\n".join([header, alignment, *body]))
            elif isinstance(block, ReportFigure):
                parts.append(f"![{block.name}]({block.name}.png)")
                parts.append(f"Figure {next(figure_numbers)}. {escape_markdown(block.caption)}")
            elif isinstance(block, list):
                parts.append("\n".join(f"- {escape_markdown(item)}" for item in block))
            else:
                parts.append(escape_markdown(block))
    return "\n\n".join(parts) + "\n"


def render_html(markdown: str, figure_directory: Path) -> str:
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


def escape_latex(text: str) -> str:
    escaped = "".join(LATEX_ESCAPES.get(char, char) for char in " ".join(text.split()))
    if isinstance(text, BoldText):
        return rf"\textbf{{{escaped}}}"
    return rf"\quad {escaped}" if text.startswith(INDENT) else escaped


def render_latex_table(table: ReportTable) -> str:
    rows = table.rows if table.is_text else _move_intervals_below(table.rows)
    header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
    alignment = r"p{0.3\linewidth}p{0.6\linewidth}" if table.is_text else "l" + "c" * (len(table.rows[0]) - 1)
    caption = escape_latex(f"{table.title}. {table.caption}")
    preamble = [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}"]
    preamble += [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline"]
    return "\n".join([*preamble, *body, r"\hline", r"\end{tabular}", r"\end{table}", ""])


def render_text_table(table: ReportTable) -> str:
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
