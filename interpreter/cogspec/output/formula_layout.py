"""Breaks a formula into lines of a given width, at the operators of lowest precedence."""

import re
from collections.abc import Iterator, Mapping

RULE = "─"

# Break points in order of increasing precedence. The operator starts the next line.
_BREAK_PATTERNS = [
    re.compile(pattern)
    for pattern in (r" (?:if|else) ", r" (?:or|and) ", r" [=!<]=? ", r"(?<=,) ", r" [-+] ", r"[*/]| % ")
]
_LOWER_PRECEDENCE_THAN_DIVISION = _BREAK_PATTERNS[:-1]
_MAX_INLINE_FRACTION_LENGTH = 30
_INDENT = 2


def layout_formula(formula: str, width: int, rule: str = RULE) -> list[str]:
    """Return the lines of `formula`, which is in Python syntax. A long quotient is stacked around `rule`."""
    text = formula.replace("**", "^")  # the power operator of a spec
    if len(text) > _MAX_INLINE_FRACTION_LENGTH and (operands := _split_quotient(text)):
        numerator, denominator = (list(_break_lines(operand, width)) for operand in operands)
        length = max(map(len, numerator + denominator))
        return [*_center_lines(numerator, length), rule * length, *_center_lines(denominator, length)]
    return list(_break_lines(text, width))


def format_latex_domain(row: Mapping[str, str]) -> str:
    """Return the LaTeX line that states the domain of the formula in `row`."""
    return rf"\text{{provided }} {row['domain_latex']}"


def _split_quotient(text: str) -> tuple[str, str] | None:
    masked = _mask_parenthesized(text)
    if not re.fullmatch(r"[^/%]+/[^/%*]+", masked) or any(
        pattern.search(masked) for pattern in _LOWER_PRECEDENCE_THAN_DIVISION
    ):
        return None
    slash = masked.index("/")
    return _strip_parentheses(text[:slash]), _strip_parentheses(text[slash + 1 :])


def _break_lines(text: str, width: int) -> Iterator[str]:
    """Fill lines of `width` greedily, and recursively break any operand that exceeds a line."""
    if len(text) <= width:
        yield text
        return
    masked = _mask_parenthesized(text)
    offsets = next(
        filter(None, ([match.start() for match in pattern.finditer(masked, 1)] for pattern in _BREAK_PATTERNS)), None
    )
    if offsets is None:
        yield from _break_inside_parentheses(text, masked, width)
        return
    line = ""
    for start, end in zip([0, *offsets], [*offsets, len(text)], strict=True):
        if line and len(line) + end - start > width:
            yield from _break_lines(line, width)
            line = ""
        line = (line + text[start:end]).lstrip()
    yield from _break_lines(line, width)


def _break_inside_parentheses(text: str, masked: str, width: int) -> Iterator[str]:
    """Break `text`, such as `- (...)^2`, whose only break points are inside parentheses."""
    if "(" not in masked:
        yield text  # An identifier or a number is never broken.
        return
    start, end = masked.index("(") + 1, masked.index(")")
    indent = _INDENT if width > 30 else 0  # Deep nesting must not use up the width.
    yield text[:start]
    yield from (" " * indent + line for line in _break_lines(text[start:end], width - indent))
    yield from _break_lines(text[end:], width)


def _mask_parenthesized(text: str) -> str:
    """Return `text` with each character inside parentheses replaced by an underscore."""
    depth, characters = 0, []
    for character in text:
        depth -= character == ")"
        characters.append("_" if depth > 0 else character)
        depth += character == "("
    return "".join(characters)


def _strip_parentheses(text: str) -> str:
    return text[1:-1] if re.fullmatch(r"\(_*\)", _mask_parenthesized(text)) else text


def _center_lines(lines: list[str], length: int) -> list[str]:
    margin = " " * ((length - max(map(len, lines))) // 2)
    return [margin + line for line in lines]
