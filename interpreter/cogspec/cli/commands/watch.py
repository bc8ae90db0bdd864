"""Detects changes to a spec and to the files that it reads."""

import time
from contextlib import suppress
from pathlib import Path

from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.errors import SpecError
from cogspec.syntax import ast

_POLL_INTERVAL_SECONDS = 0.1  # Polling a few files is cheap, and works on any file system.

_FileSignature = tuple[int, int, int, int] | None


class WatchedFiles(SourceLoader):
    """Records each file's signature before it is read, to detect a write during a run and a new file."""

    def __init__(self, directory: Path, *paths: Path) -> None:
        super().__init__(directory)
        self._signatures = {path: _read_signature(path) for path in paths}
        self._patterns: set[ast.Literal] = set()

    def resolve_path(self, literal: ast.Literal) -> Path:
        path = super().resolve_path(literal)
        self._signatures.setdefault(path, _read_signature(path))
        return path

    def find_paths(self, literal: ast.Literal) -> list[Path]:
        paths = super().find_paths(literal)
        self._patterns.add(literal)
        self._signatures = {path: _read_signature(path) for path in paths} | self._signatures
        return paths

    def has_changed(self) -> bool:
        """Return whether any file has been modified, created or deleted since it was first requested."""
        return self._poll_signatures() != self._signatures

    def wait_for_change(self) -> None:
        """Block until a file has changed and is stable for one interval, since an editor may write in steps."""
        previous = self._signatures
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            current = self._poll_signatures()
            if current == previous != self._signatures:
                return
            previous = current

    def _poll_signatures(self) -> dict[Path, _FileSignature]:
        """Return the signatures of the requested files and of those that a pattern now matches."""
        paths = set(self._signatures)
        for literal in self._patterns:
            with suppress(SpecError):  # the next run reports it
                paths.update(SourceLoader.find_paths(self, literal))
        return {path: _read_signature(path) for path in paths}


def _read_signature(path: Path) -> _FileSignature:
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
