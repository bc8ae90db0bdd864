"""The syntax shared by BIF, DSC and Hugin files: `keyword header { statement; ... }` blocks.

A large file is nearly all numbers, so it is split at braces and semicolons instead of being tokenized.
Every repetition in a pattern is possessive or ends at a fixed character, so matching takes linear time.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from cogspec.data.cell_parser import make_label
from cogspec.errors import DataError, Source, Span

_BLOCK = re.compile(r"[\s;]*+([a-z]++)\b([^{};]*+)\{((?:[^{}]++|\{[^{}]*+\})*+)\}")

# Punctuation inside quotes is escaped as surrogate code points, which decoded text cannot contain.
_ESCAPES = {ord(character): 0xD800 + ord(character) for character in "{}()|,;:= \t\n"}
_UNESCAPES = {escaped: character for character, escaped in _ESCAPES.items()}


class Block(NamedTuple):
    keyword: str
    header: str
    body: str
    body_offset: int
    span: Span  # of `keyword` and `header`

    def get_statement_span(self, statement_index: int) -> Span:
        """Return the span of the semicolon-separated statement `statement_index` of `body`."""
        *preceding, statement = self.body.split(";")[: statement_index + 1]
        offset = self.body_offset + sum(map(len, preceding)) + statement_index
        return _make_trimmed_span(self.span.source, statement, offset)

    def split_table_header(self) -> tuple[str, str | None]:
        """Return the text before and after the bar in a `header` such as `( C | A, B )`."""
        header = self.header.strip()
        child, bar, parents = header[1:-1].partition("|")
        if header[:1] + header[-1:] != "()" or not child.strip() or not {*"()|"}.isdisjoint(child + parents):
            hint = f"Write `{self.keyword} ( C | A B )`."
            raise DataError(self.span, "this is not a variable and its parents", hint)
        return child, parents if bar else None


def mask_comments_and_strings(source: Source, pattern: str) -> str:
    """Return the text of `source` with comments blanked and strings escaped, preserving every offset.

    `pattern` matches either. Its group `string` captures a string's contents, and its group `unclosed` the
    opening delimiter of a string or comment that has no end.
    """
    return re.sub(pattern, partial(_mask_match, source), source.text)


def split_blocks(source: Source, text: str, format_name: str, keywords: tuple[str, ...]) -> Iterator[Block]:
    """Yield the blocks of `text`, the masked text of `source`. Each must start with one of `keywords`."""
    offset = 0
    while (match := _BLOCK.match(text, offset)) and match[1] in keywords:
        span = Span(source, match.start(1), match.end(1) + len(match[2].rstrip()))
        yield Block(match[1], match[2], match[3], match.start(3), span)
        offset = match.end()
    if remainder := text[offset:].lstrip("; \t\n").rstrip():
        *others, last = (f"`{keyword}`" for keyword in keywords)
        raise DataError(
            _make_trimmed_span(source, remainder.split(None, 1)[0], text.index(remainder, offset)),
            f"a complete {', '.join(others)} or {last} block was expected here",
            f"Check that the file is in {format_name}, and that each `{{` has its `}}`.",
        )


def parse_name(text: str) -> str:
    """Return the name in the masked `text`, with its punctuation restored."""
    text = text.strip()
    return text if text.isascii() else str(make_label(text.translate(_UNESCAPES)))


def parse_names(text: str) -> list[str]:
    """Return the names in the masked `text`, separated by commas if it has any and otherwise by spaces."""
    return [parse_name(name) for name in text.split("," if "," in text else None)]


def _mask_match(source: Source, match: re.Match[str]) -> str:
    if delimiter := match["unclosed"]:
        kind = "quote" if delimiter == '"' else "comment"
        raise DataError(Span(source, *match.span("unclosed")), f"this {kind} is never closed")
    return " " * len(match[0]) if match["string"] is None else f" {match['string'].translate(_ESCAPES)} "


def _make_trimmed_span(source: Source, text: str, offset: int) -> Span:
    return Span(source, offset + len(text) - len(text.lstrip()), offset + len(text.rstrip()))
