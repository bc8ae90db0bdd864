"""Groups lines of input into REPL entries."""

from collections.abc import Iterable, Iterator

from cogspec.syntax.parser import is_incomplete


def needs_continuation(entry: str) -> bool:
    """Return whether `entry` is an incomplete statement or expression. A meta-command has one line."""
    return not entry.lstrip().startswith(":") and is_incomplete(entry)


def split_entries(lines: Iterable[str]) -> Iterator[str]:
    text = ""
    for line in lines:
        text += line.rstrip("\r\n") + "\n"
        if not needs_continuation(text):
            yield text
            text = ""
    if text:
        yield text  # The entry is incomplete, which the parser reports.
