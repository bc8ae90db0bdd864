"""Resynchronization after a syntax error."""

import re

from cogspec.errors import SpecError
from cogspec.syntax.lexer import STATEMENT_WORDS, WORD, Lexer

# The start of a line that is almost certainly a new statement
STATEMENT_START = re.compile(
    rf"""\s*+(?:
        (?:{"|".join(sorted(STATEMENT_WORDS))}) \s+ (?!(?:and|or|not|in|if|then|else|for|with)\b) (?:{WORD}|")
      | agency \s* \(
      | (?:(?:agent|patient)\s+)? {WORD} (?:\[[^\]]*+\])? \s* -[>|] [^:]*+ :
    )""",
    re.VERBOSE,
)
_POSSIBLE_STATEMENT_START = re.compile(r"\s*+(?!(?:and|or|then|else|elif|with|where|by|given|return)\b)[^\W\d]")
_QUOTE_OR_COMMENT = re.compile(r'"[^"]*"|#.*')


def mask_strings_and_comments(line: str) -> str:
    """Return `line` without its comment, and with `_` for each character inside a string."""
    return _QUOTE_OR_COMMENT.sub(lambda m: "" if m[0][0] == "#" else f'"{"_" * (len(m[0]) - 2)}"', line)


def find_line_start(text: str, position: int) -> int:
    return text.rfind("\n", 0, position) + 1


def find_next_statement(lexer: Lexer, error: SpecError) -> int | None:
    """Return the offset of the first top-level statement after `error`.

    Ambiguous lines are skipped, to avoid cascading errors.
    """
    assert error.span
    text, error_offset = lexer.source.text, error.span.start
    position = find_line_start(text, min([error_offset, *(bracket.span.start for bracket in lexer.brackets)]))
    brace_depth = bracket_depth = 0
    base_indent = None
    for line in text[position:].split("\n"):
        code = mask_strings_and_comments(line)
        indent = len(code) - len(code.lstrip())
        base_indent = indent if base_indent is None else base_indent
        is_top_level = position > error_offset and indent <= base_indent and brace_depth <= 0
        if is_top_level and (
            STATEMENT_START.match(code) or (bracket_depth <= 0 and _POSSIBLE_STATEMENT_START.match(code))
        ):
            return position
        brace_depth += code.count("{") - code.count("}")
        bracket_depth += code.count("(") + code.count("[") - code.count(")") - code.count("]")
        position += len(line) + 1
    return None
