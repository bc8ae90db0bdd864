"""Atomic file writes, and checks on output paths."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from cogspec.errors import FileError, UsageError, format_list


def write_atomically(contents: Mapping[Path, bytes], input_paths: Collection[Path]) -> None:
    """Write `contents` to temporary files and then rename them all, replacing none of `input_paths`."""
    for path in contents:
        check_not_an_input(path, input_paths)
    targets = {path: Path(os.path.realpath(path)) for path in contents}  # preserves symbolic links
    temporary_paths = {path: target.parent / f".cogspec-{os.urandom(6).hex()}" for path, target in targets.items()}
    try:
        for path, target in targets.items():
            with _translate_os_errors(path):
                _check_replaceable(path)
                with temporary_paths[path].open("xb") as file:
                    if target.exists():
                        shutil.copymode(target, temporary_paths[path])
                    file.write(contents[path])
                    file.flush()
                    os.fsync(file.fileno())
        for path, target in targets.items():
            with _translate_os_errors(path):
                temporary_paths[path].replace(target)
    finally:
        for temporary_path in temporary_paths.values():
            with suppress(OSError):
                temporary_path.unlink()


def check_not_an_input(path: Path, input_paths: Collection[Path]) -> None:
    """Raise if `path` is one of `input_paths` by any name, including symbolic and hard links."""
    if os.path.exists(path) and any(os.path.exists(other) and path.samefile(other) for other in input_paths):
        raise UsageError(None, f"`{path}` is a file that the spec reads", "Choose another name for the output.")


def _check_replaceable(path: Path) -> None:
    """Raise unless `path` is absent or a writable file. A rename alone would replace a read-only file."""
    if not path.exists():
        return
    if not path.is_file():
        raise FileError(None, f"`{path}` is a directory or a device", "Name a file to write.")
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise FileError(None, f"`{path}` is read-only", "Choose another name, or make it writable.")


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = None if os.path.isdir(path.parent) else f"There is no directory `{path.parent}`."
        raise FileError(None, f"`{path}` can't be written: {error.strerror}", hint) from None


def get_output_format(path: Path, formats: Collection[str]) -> str:
    """Return the extension of `path`, which must be in `formats`, so that `-o model.cog` cannot overwrite a spec."""
    extension = path.suffix.lower().removeprefix(".")
    if extension not in formats:
        *others, last = [f".{name}" for name in formats]
        raise UsageError(None, f"`{path}` must end in {f'{format_list(others)} or ' if others else ''}{last}")
    return extension
