"""Expands file patterns, with a bound on the directory entries that one pattern may visit."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from cogspec.errors import FileError, SizeLimitError, Span

MAX_DIRECTORY_ENTRIES = 200_000


def is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


def expand_pattern(directory: Path, parts: tuple[str, ...], span: Span | None) -> list[Path]:
    """Return the sorted files under `directory` that match the path components `parts`.

    `**` matches any number of directories. Wildcards skip hidden files and Excel's `~$` lock files.
    """
    matches: set[Path] = set()
    stack, visited, entry_count = [(directory, 0)], set(), 0
    while stack:
        if (state := stack.pop()) in visited:
            continue
        visited.add(state)
        path, depth = state
        if depth == len(parts):
            if os.path.isfile(path):
                matches.add(path)
        elif not is_pattern(part := parts[depth]):
            stack.append((path / part, depth + 1))
        else:
            entries = _list_visible_entries(path)
            entry_count += 1 + len(entries)
            if entry_count > MAX_DIRECTORY_ENTRIES:
                message = f"this pattern passes the limit of {MAX_DIRECTORY_ENTRIES:,} directory entries"
                raise SizeLimitError(span, message, "Start it from the directory that holds the data.")
            if part == "**":
                stack.append((path, depth + 1))
                stack += [(path / entry.name, depth) for entry in entries if entry.is_dir(follow_symlinks=False)]
            else:
                stack += [(path / entry.name, depth + 1) for entry in entries if _is_match(entry.name, part)]
    return sorted(matches, key=lambda path: path.parts)


def _is_match(name: str, pattern: str) -> bool:
    """Match the extension regardless of case, so that `*.csv` does not miss `p07.CSV`."""
    stem, extension = os.path.splitext(name)
    return fnmatchcase(name, pattern) or fnmatchcase(stem + extension.lower(), pattern)


def _list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return [entry for entry in entries if not entry.name.startswith((".", "~$"))]
    except FileNotFoundError, NotADirectoryError, ValueError:
        return []
    except OSError as error:  # skipping the directory would silently drop its participants
        raise FileError(None, f"`{directory}` can't be listed: {error.strerror}") from None
