"""Writes results as a LaTeX fragment. Tables need no package, and formulas need only amsmath."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import TextIO

from cogspec.errors import replace_control_characters
from cogspec.output.formula_layout import RULE, format_latex_domain, layout_formula
from cogspec.output.result_data import ResultData
from cogspec.output.table_layout import Column, build_grid, build_verdict_grid, format_row_label, paginate_columns

_LINE_WIDTH = 75  # characters in a line of the article class
_MAX_PAGE_ROWS = 40  # A tabular cannot break across pages.
_MAX_DISPLAY_LENGTH = 70  # Display mathematics cannot break across lines.


def write_latex(results: Sequence[ResultData], stream: TextIO) -> None:
    for result in results:
        title = rf"\bigskip\noindent\textbf{{{_escape_latex(result.name)}}}"
        body = _RENDERERS.get(result.kind, _format_tables)(result)
        print(title, *body, *map(_format_note, result.notes), sep="\n\n", end="\n\n", file=stream)


def _escape_latex(text: str) -> str:
    escaped = "".join(_ESCAPES.get(character, character) for character in replace_control_characters(text))
    return re.sub(r"(?<=-)(?=-)|(?<=')(?=')", "{}", escaped)  # prevents dash and quote ligatures


def _format_note(sentence: str) -> str:
    """Return `sentence` as a paragraph, with the text between backticks in typewriter type."""
    parts = map(_escape_latex, sentence.split("`"))
    text = "".join(rf"\texttt{{{part}}}" if index % 2 else part for index, part in enumerate(parts))
    return rf"{{\smallskip\raggedright {text}\par}}"


def _format_verdict(result: ResultData) -> list[str]:
    [column], notes = build_verdict_grid(result)
    return [" ".join([f"{column.cells[0].capitalize()}.", *map(_escape_latex, notes)])]


def _format_tables(result: ResultData) -> Iterator[str]:
    columns, notes = build_grid(result)
    widths = [3 + max(map(len, [column.heading, *column.cells])) for column in columns]
    for page in paginate_columns(columns, widths, _LINE_WIDTH):
        alignments = "".join(map(_get_alignment, page))
        lines = [_format_row(cells) for cells in zip(*map(_format_cells, page), strict=True)]
        head = [
            rf"\medskip\noindent\begin{{tabular}}{{{alignments}}}",
            r"\hline",
            _format_row(_escape_latex(column.heading) for column in page),
        ]
        for rows in batched(lines, _MAX_PAGE_ROWS, strict=False):
            yield "\n".join([*head, r"\hline", *rows, r"\hline", r"\end{tabular}"])
    yield from map(_format_note, notes)


def _get_alignment(column: Column) -> str:
    is_long_text = max(map(len, column.cells)) > _LINE_WIDTH // 2
    return "r" if column.is_numeric else r"p{0.45\linewidth}" if is_long_text else "l"


def _format_cells(column: Column) -> list[str]:
    cells = map(_escape_latex, column.cells)
    return [cell.replace("-", "$-$") for cell in cells] if column.is_numeric else list(cells)


def _format_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_equations(result: ResultData) -> Iterator[str]:
    for row in result.rows:
        caption = f"{_escape_latex(label)}:\n" if (label := format_row_label(row)) else ""
        is_short = len(lines := layout_formula(row["formula"], _MAX_DISPLAY_LENGTH)) == 1 or _is_one_fraction(lines)
        yield caption + (rf"\[ {row['latex']} \]" if is_short else _format_multiline_math(row["latex"]))
        if "domain" in row:
            yield _format_multiline_math(format_latex_domain(row))


def _is_one_fraction(lines: list[str]) -> bool:
    return len(lines) == 3 and set(lines[1]) == {RULE}


def _format_multiline_math(latex: str) -> str:
    """Return `latex` as inline mathematics, which TeX can break outside fractions and `\\left` delimiters."""
    breakable = re.sub(r"\\(?:left|right)(?=[()\[\]|])", "", latex).replace(r"\, ", r"\,\penalty9000 ")
    operands = _split_fraction(breakable)
    lines = "\n\\\\[-1ex] \\rule{\\linewidth}{0.4pt} \\\\\n".join(f"${operand}$" for operand in operands or [breakable])
    return f"\\begin{{center}}\n{lines}\n\\end{{center}}"


def _split_fraction(latex: str) -> list[str] | None:
    """Return the numerator and the denominator if `latex` is a single fraction."""
    depth, ends = 0, []
    for brace in re.finditer(r"(?<!\\)[{}]", latex):
        depth += 1 if brace[0] == "{" else -1
        ends += [] if depth else [brace.start()]
    if not latex.startswith(r"\frac{") or ends[1:] != [len(latex) - 1]:
        return None
    return [latex[len(r"\frac{") : ends[0]], latex[ends[0] + 2 : -1]]


def _build_greek_escapes(letters: str) -> dict[str, str]:
    """Map each of `letters` to its math-mode command, since pdfLaTeX has no Greek in text mode."""
    commands = {}
    for letter in letters:
        name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
        commands[letter] = f"$\\{name.capitalize() if letter.isupper() else name.lower()}$"
    return commands


_RENDERERS: dict[str, Callable[[ResultData], Iterable[str]]] = {  # Any other kind is a table.
    "derive": _format_equations,
    "claim": _format_verdict,
    "prove": _format_verdict,
}

_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after `\\`, these would be its arguments
    **_build_greek_escapes("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"),
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "\ufffd": "?",
}
