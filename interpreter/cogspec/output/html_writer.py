"""Formats results as HTML fragments for notebooks."""

import re
from collections.abc import Iterable

from cogspec.errors import replace_control_characters
from cogspec.output.formula_layout import format_latex_domain
from cogspec.output.result_data import ResultData
from cogspec.output.table_layout import (
    MAX_DISPLAYED_ROWS,
    Column,
    build_truncated_grid,
    build_verdict_grid,
    format_row_label,
)

# Stops Jupyter from typesetting a label such as `$5 or $10`.
_MATHJAX_IGNORE = 'class="tex2jax_ignore mathjax_ignore"'


def build_mime_bundle(result: ResultData) -> dict[str, str]:
    """Return `result` by MIME type. Formulas use Markdown, in which every notebook renders `$$`."""
    title = _format_paragraphs([result.name] if result.name else [], "b")
    if result.kind == "derive":
        blocks = list(title)
        for row in result.rows[:MAX_DISPLAYED_ROWS]:
            blocks += [*_format_paragraphs(filter(None, [format_row_label(row)]), "span"), f"$${row['latex']}$$"]
            if "domain" in row:
                blocks.append(f"$${format_latex_domain(row)}$$")
        truncation_notes = [f"There are {len(result.rows):,} in all."] if len(result.rows) > MAX_DISPLAYED_ROWS else []
        return {"text/markdown": "\n\n".join([*blocks, *_format_paragraphs([*truncation_notes, *result.notes], "i")])}
    columns, notes = build_verdict_grid(result) if result.kind in ("claim", "prove") else build_truncated_grid(result)
    return {
        "text/html": "\n".join([*title, format_html_table(columns), *_format_paragraphs([*notes, *result.notes], "i")])
    }


def format_html_table(columns: list[Column]) -> str:
    def format_row(tag: str, cells: Iterable[str]) -> str:
        alignments = ("right" if column.is_numeric else "left" for column in columns)
        elements = (
            f'<{tag} style="text-align: {alignment}">{_escape_html(cell)}</{tag}>'
            for alignment, cell in zip(alignments, cells, strict=True)
        )
        return f"<tr>{''.join(elements)}</tr>"

    head = format_row("th", (column.heading for column in columns))
    body = "\n".join(format_row("td", cells) for cells in zip(*(column.cells for column in columns), strict=True))
    return f"<table {_MATHJAX_IGNORE}>\n<thead>{head}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"


def _format_paragraphs(sentences: Iterable[str], tag: str) -> list[str]:
    return [f"<p {_MATHJAX_IGNORE}><{tag}>{_escape_html(sentence)}</{tag}></p>" for sentence in sentences]


def _escape_html(text: str) -> str:
    """Escape the HTML metacharacters of `text`, and those that start Markdown code or mathematics."""
    return re.sub(r"""[&<>"'$\\`]""", lambda match: f"&#{ord(match[0])};", replace_control_characters(text))
