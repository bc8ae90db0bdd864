"""The immutable state of the REPL's model after an entry."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cogspec.analysis.fitting.options import Options
from cogspec.cli.commands.watch import WatchedFiles
from cogspec.errors import SpecError, UndeclaredNameError
from cogspec.spec import Spec
from cogspec.syntax.source_edits import Document, Entry, get_statement_name


class PendingStatement(NamedTuple):
    """A statement that is not yet in the model, and the error that prevents it."""

    entry: Entry
    error: SpecError

    def __str__(self) -> str:
        name, error = get_statement_name(self.entry.node), self.error
        if isinstance(error, UndeclaredNameError) and error.span:
            return f"`{name}` waits for `{error.span.text}`."
        return f"`{name}` waits, as {error.message}."


class Origin:
    """The file that a model was loaded from or last saved to. Snapshots share it, so `:undo` preserves it."""

    path: Path | None = None
    text: str = ""  # the file's content at that time


class Snapshot(NamedTuple):
    document: Document  # Its paths are relative to the current directory.
    spec: Spec
    origin: Origin
    change: str  # a summary of the entry that produced this snapshot
    pending: tuple[PendingStatement, ...] = ()
    comment: str = ""  # comment lines that will precede the next statement
    values: Mapping[str, str] = frozendict()  # from `:set`, for parameters that other files declare

    @property
    def is_stale(self) -> bool:
        """Whether a file that `spec` has read has changed since."""
        return isinstance(self.spec.files, WatchedFiles) and self.spec.files.has_changed()


def build_spec(document: Document, values: Mapping[str, str], directory: Path = Path()) -> Spec:
    """Build the spec of `document` with the options that commands use, so that they reuse its cached fits."""
    spec = Spec(document.statements, WatchedFiles(directory), {}, Options(progress=sys.stderr.isatty()))
    return spec.at(**{name: value for name, value in values.items() if name in spec.parameters})
