"""The rules that need a whole column to type a cell: the decimal mark, and words that may mean missing."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cogspec.data.cell_parser import MISSING_MARKERS, Cell, Text, get_cell_key, is_number, parse_value
from cogspec.data.options import ReadOptions

UNSAVED_FORMULA = "=(no saved value)"  # the text that the workbook reader gives such a cell

# Each is missing in a column without labels. Among labels it could be one of them.
MISSING_WORDS = frozenset({"None", "null", "NULL", "undefined", "nan", "."})
_THOUSANDS_OR_DECIMAL = r"[-+]?[1-9][0-9]{0,2}([.,])[0-9]{3}"
_PLAIN_NUMBERS = re.compile(r"(?:(?:-?(?:0|[1-9][0-9]{0,14}+)(?:\.[0-9]++)?|NA|)\n)*+")
_CHOICE_PAIR = r"([1-9][0-9]?),([1-9][0-9]?)"
_CHOICE_LIST = r"[0-9]{1,2}(?:,[0-9]{1,2}){2,}"
_SINGLETON_LIST = r"""\[(?:'([^']*)'|"([^"]*)"|(?:np\.\w+\()?([-+.\deE]+|True|False)\)?)\]"""


class Dialect(NamedTuple):
    """The conventions of the program that wrote a table."""

    separator: str = ","
    missing_words: frozenset[str] = frozenset()  # missing even among labels
    is_inline: bool = False  # typed in a spec, so a word among labels is a label
    has_typed_numbers: bool = False  # a workbook or data frame, whose numbers always have a decimal point


class Ambiguity(NamedTuple):
    """A text that has two readings. It is an error only if the spec reads its column."""

    text: str
    cause: str
    hint: str


def parse_column(
    texts: Sequence[str], dialect: Dialect, options: ReadOptions, get_table_marks: Callable[[], set[str]]
) -> tuple[list[Cell], Ambiguity | None]:
    """Type a column's distinct, stripped `texts`. `get_table_marks` returns the table's decimal marks."""
    is_plain_csv = dialect.separator == "," and not dialect.has_typed_numbers
    if is_plain_csv and not options.decimal and options.missing_values is None and are_plain_numbers(texts):
        numbers = [float(text) if text and text != "NA" else None for text in texts]
        return [int(number) if number is not None and number.is_integer() else number for number in numbers], None
    joined, ambiguity = "\n".join(texts), None
    if decimal := options.decimal or ("," in joined and _infer_mark_from_grouping(texts)):
        decimal_comma = decimal == ","
        thousands = "," if not decimal_comma else None if dialect.has_typed_numbers else "."
        ambiguity = _find_misread_decimal(texts, thousands, dialect, get_table_marks) if thousands else None
    elif "," in joined or dialect.separator == ";":
        (decimal_comma, ambiguity), thousands = _infer_decimal_comma(texts, dialect, get_table_marks), None
    else:
        decimal_comma, thousands = False, None
        if not is_plain_csv and find_decimal_marks(texts[:1000]) != {"."}:
            ambiguity = _find_ambiguous_number(texts, dialect, get_table_marks)

    declared = options.missing_values
    uses_defaults = declared is None or (len(declared) > 0 and "" not in declared)
    markers = MISSING_MARKERS | dialect.missing_words if uses_defaults else frozenset({""})
    items = texts
    if "[" in joined and not dialect.is_inline:
        items = [_unwrap_list(text) for text in texts]
        markers |= {"[]"} if uses_defaults else set()
    cells = [None if text in markers else parse_value(text, decimal_comma, thousands) for text in items]
    if declared:
        keys = {_get_missing_key(parse_value(text)) for text in declared}
        cells = [None if _get_missing_key(cell) in keys else cell for cell in cells]

    labels = [cell for cell in cells if type(cell) is Text]
    if UNSAVED_FORMULA in texts:
        hint = "Open the workbook in a spreadsheet program and save it, which stores each formula's value."
        return cells, Ambiguity(UNSAVED_FORMULA, "is a formula that was never calculated", hint)
    if uses_defaults and (words := [label for label in labels if label in MISSING_WORDS]):
        if len(words) == len(labels):
            cells = [None if cell in MISSING_WORDS else cell for cell in cells]
        elif not dialect.is_inline:
            text = texts[cells.index(words[0])]
            ambiguity = ambiguity or _describe_ambiguous_word(text, words[0], declared or ())
    return cells, ambiguity


def are_plain_numbers(texts: Sequence[str]) -> bool:
    """Return whether each of `texts` is blank, `NA` or a number without an exponent, in one regex match."""
    joined = "\n".join(texts) + "\n"
    return _PLAIN_NUMBERS.fullmatch(joined) is not None and joined.count("\n") == len(texts)


def find_decimal_marks(texts: Iterable[str]) -> set[str]:
    """Return the marks that some of `texts` use for decimals unambiguously."""
    return {
        "," if text.rfind(",") > text.rfind(".") else "."
        for text in texts
        if ("," in text or "." in text)
        and not re.fullmatch(_THOUSANDS_OR_DECIMAL, text)
        and not _is_choice_pair(text)
        and is_number(text)
    }


def _get_missing_key(cell: Cell) -> object:
    return cell.casefold() if isinstance(cell, str) else get_cell_key(cell)


def _infer_mark_from_grouping(texts: Sequence[str]) -> str | None:
    """Return the decimal mark of numbers with both marks, such as `1,250.5`, unless others in `texts` differ."""
    marks = find_decimal_marks(text for text in texts if "," in text and "." in text)
    return marks.pop() if len(marks) == 1 and marks == find_decimal_marks(texts) else None


def _find_misread_decimal(
    texts: Sequence[str], thousands: str, dialect: Dialect, get_table_marks: Callable[[], set[str]]
) -> Ambiguity | None:
    """Find a number such as `1.512` in a column or a file that uses the mark `thousands` for decimals."""
    text = next((text for text in texts if thousands in text and re.fullmatch(_THOUSANDS_OR_DECIMAL, text)), None)
    if text is None:
        return None
    marks = find_decimal_marks(texts)
    if dialect.separator == "," and not any("," in text for text in texts):
        marks = marks or get_table_marks() or {"."}
    hint = "`decimal` applies to every file of the table. Remove it, or save the files with one decimal mark."
    cause = f"is ambiguous: `{thousands}` should separate thousands, but its file uses it for decimals"
    return Ambiguity(text, cause, hint) if thousands in marks else None


def _infer_decimal_comma(
    texts: Sequence[str], dialect: Dialect, get_table_marks: Callable[[], set[str]]
) -> tuple[bool, Ambiguity | None]:
    """Return whether a comma in `texts` is a decimal mark, as opposed to part of a label such as `1,3`."""
    ambiguity = _find_ambiguous_number(texts, dialect, get_table_marks)
    if dialect.separator == "," or any(map(re.compile(_CHOICE_LIST).fullmatch, texts)):
        return False, ambiguity
    pairs = list(filter(_is_choice_pair, texts))
    if not pairs or "," in find_decimal_marks(texts):
        return True, ambiguity
    # No number format writes both `1,3` and `1,10`.
    if any(text.endswith("0") for text in pairs) and any(text[-2] == "," for text in pairs):
        return False, ambiguity
    if (get_table_marks() or {"," if dialect.separator == ";" else "."}) == {","}:
        return True, ambiguity
    hint = 'Add `with decimal = ","` to read a number, or `with decimal = "."` to read a list for `split`.'
    return False, Ambiguity(pairs[0], "is ambiguous: it may be a decimal or a list of two choices", hint)


def _find_ambiguous_number(
    texts: Sequence[str], dialect: Dialect, get_table_marks: Callable[[], set[str]]
) -> Ambiguity | None:
    """Find a number such as `1,234` whose mark is not its column's, or else its table's, decimal mark."""
    candidates = {
        match[1]: match[0] for match in map(re.compile(_THOUSANDS_OR_DECIMAL).fullmatch, texts[::-1]) if match
    }
    if not candidates:
        return None
    marks = {"."}
    if dialect.separator != ",":
        marks = find_decimal_marks(texts) or get_table_marks() or {"," if dialect.separator == ";" else "."}
    for mark, text in candidates.items():
        if marks != {mark} or (
            (dialect.separator != "," or dialect.has_typed_numbers) and _has_digit_grouping(texts, mark)
        ):
            other_mark = "," if mark == "." else "."
            hint = (
                f'Add `with decimal = "{mark}"` to read {text.replace(",", ".")}, '
                f'or `with decimal = "{other_mark}"` to read {text.replace(mark, "")}.'
            )
            return Ambiguity(text, f"is ambiguous: `{mark}` may separate decimals or thousands", hint)
    return None


def _has_digit_grouping(texts: Sequence[str], mark: str) -> bool:
    """Return whether `texts` are like `300` and `1.250`; with three decimals, the first is `300.000`."""
    marked = [text for text in texts if mark in text]
    return (
        all(map(re.compile(_THOUSANDS_OR_DECIMAL).fullmatch, marked))
        and any(text.endswith("0") for text in marked)
        and any(text.isdigit() and text != "0" for text in texts)
    )


def _is_choice_pair(text: str) -> bool:
    """Return whether `text` could be two choices of a multiple selection, which are listed in order."""
    match = re.fullmatch(_CHOICE_PAIR, text)
    return match is not None and int(match[1]) < int(match[2])


def _unwrap_list(text: str) -> str:
    """Return the element of a one-element list, as PsychoPy writes for a single key press or click."""
    match = re.fullmatch(_SINGLETON_LIST, text)
    return match[match.lastindex].strip() if match and match.lastindex else text


def _describe_ambiguous_word(text: str, word: str, declared: Iterable[str]) -> Ambiguity:
    def format_option(*values: str) -> str:
        members = [value if is_number(value) else f'"{value}"' for value in values]
        return f"`with missing_values = {{{', '.join(members)}}}`"

    others = sorted(declared)
    as_label = format_option("", *others) if others else format_option()
    hint = f"Write {format_option(*others, word)} if it is missing, or {as_label} if it is a label."
    return Ambiguity(text, "is ambiguous: it may be a missing value or a label", hint)
