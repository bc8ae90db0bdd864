"""Rewrites irregular quoting as RFC 4180, so that every CSV parser splits the text in the same way."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import islice

from cogspec.errors import DataError, Span

QUOTED_FIELD = r'"[^"]*+(?:""[^"]*+)*+"'

_SAMPLE_LINES = 50
_CONTINUATION_LINES = 30  # of a field that has both line breaks and unescaped quotes
_SEARCH_STEPS = 20_000


def normalize_quotes(text: str, separator: str, get_line_span: Callable[[int], Span]) -> str:
    """Return `text` with spaces around quoted fields removed and unescaped quotes doubled.

    Line numbers are preserved. `get_line_span` maps a line index to its span, for errors.
    """
    inner = f"[^{re.escape(separator)}\n]"
    regular = re.compile(rf'(?:[^"]*+(?<!{inner}){QUOTED_FIELD}(?!{inner}))*+[^"]*+')
    padded = re.compile(rf"({QUOTED_FIELD}) *(?!{inner})")
    rest_of_field = re.compile(f"{inner}*")
    parts: list[str] = []
    copied = position = field_count = 0
    while (quote := _get_match_end(regular, text, position)) < len(text):
        start = max(text.rfind(separator, position, quote), text.rfind("\n", position, quote), position - 1) + 1
        if text[start:quote].strip(" "):  # a quote inside an unquoted field is literal
            position = _get_match_end(rest_of_field, text, quote)
            continue
        if match := padded.match(text, quote):
            replacement, position = match[1], match.end()
        else:
            field_count = field_count or _estimate_field_count(text, separator)
            repair = _repair_record(text, start, separator, field_count)
            if repair is None:
                source, line_start, _ = get_line_span(text.count("\n", 0, quote))
                offset = line_start + quote - text.rfind("\n", 0, quote) - 1
                raise DataError(
                    Span(source, offset, offset + 1),
                    "a quoted cell in this row does not end with a quote",
                    'Close the quote at the end of the cell. Write a quote inside a cell twice: "a ""b"" c".',
                )
            replacement, position = repair
        parts += text[copied:start], replacement
        copied = position
    return "".join([*parts, text[copied:]]) if parts else text


def _get_match_end(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _count_separators(line: str, separator: str) -> int:
    return re.sub(QUOTED_FIELD, "", line).count(separator)


def _estimate_field_count(text: str, separator: str) -> int:
    """Return the most common field count among the first lines of `text` whose quoting is regular."""
    inner = f"[^{re.escape(separator)}\n]"
    regular_line = re.compile(rf'^(?:[^"\n]++|(?<!{inner}){QUOTED_FIELD}(?!{inner}))++$', re.MULTILINE)
    lines = [match[0] for match in islice(regular_line.finditer(text, 0, 10**6), _SAMPLE_LINES)]
    counts = Counter(_count_separators(line, separator) for line in lines)
    return 1 + max(counts, key=lambda count: (count > 0, counts[count], count), default=0)


def _repair_record(text: str, start: int, separator: str, field_count: int) -> tuple[str, int] | None:
    """Requote a record from the field at `start` on. Return its text and end, or None if ambiguous."""
    remaining_count = field_count - _count_separators(text[text.rfind("\n", 0, start) + 1 : start], separator)
    # In any other file, a quote that is open at the end of its line is more likely a typing error.
    is_psychopy = text.find("psychopyVersion", 0, text.find("\n")) >= 0
    end = start
    for _ in range(_CONTINUATION_LINES if is_psychopy else 1):
        end = text.find("\n", end + 1)
        end = len(text) if end < 0 else end
        splits = _find_splits(text[start:end].split(separator), separator, remaining_count)
        if len(splits) == 1:
            fields = [field.replace('\\"', '"').replace('"', '""') for field in splits[0]]
            return separator.join(f'"{field}"' for field in fields), end
        if splits:
            break
    return None


def _find_splits(pieces: list[str], separator: str, field_count: int) -> list[list[str]]:
    """Search depth-first for ways to join `pieces` into `field_count` fields. Stop at two, or give up.

    PsychoPy encloses a field in quotes if it contains a separator or a line break, and escapes nothing.
    """
    splits: list[list[str]] = []
    stack: list[tuple[int, list[str]]] = [(0, [])]
    steps = 0
    while stack and len(splits) < 2:
        index, fields = stack.pop()
        if index == len(pieces) or len(fields) >= field_count:
            splits += [fields] if (index, len(fields)) == (len(pieces), field_count) else []
            continue
        piece = pieces[index]
        is_opening = piece.startswith('"')
        spare_count = len(pieces) - index - (field_count - len(fields))
        steps += 1 + is_opening * max(0, spare_count)
        if steps > _SEARCH_STEPS:
            return []
        if is_opening and len(piece) > 1 and piece.endswith('"'):
            stack.append((index + 1, [*fields, piece[1:-1]]))
        elif "\n" not in piece and (not is_opening or piece.count('"') % 2 == 0):
            stack.append((index + 1, [*fields, piece]))
        for last in range(index + 1, index + spare_count + 1) if is_opening else ():
            if pieces[last].endswith('"'):
                stack.append((last + 1, [*fields, separator.join(pieces[index : last + 1])[1:-1]]))
    return splits
