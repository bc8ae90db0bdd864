"""The `:save` command, which writes the workspace as a .cog file with the same results."""

import os
from pathlib import Path

from cogspec.cli.commands import examples
from cogspec.cli.repl.snapshot import Origin, Snapshot, build_spec
from cogspec.cli.repl.workspace import Workspace
from cogspec.data.atomic_write import check_not_an_input, write_atomically
from cogspec.data.file_io import read_text
from cogspec.errors import FileError, UsageError, format_list
from cogspec.reporting.input_files import list_named_files
from cogspec.spec import Spec
from cogspec.syntax.source_edits import Document
from cogspec.syntax.traversal import find_path_literals


def save_workspace(workspace: Workspace, name: str | None, overwrite: bool) -> list[Path]:
    """Write the model to the file `name`, or to its origin, and return the paths that were written."""
    snapshot = workspace.current
    path = _resolve_destination(snapshot, name)
    _check_overrides_are_saved(snapshot)
    check_not_an_input(path, input_paths := list_named_files(snapshot.spec.session))
    if os.path.lexists(path) and not overwrite:
        _check_overwrite(snapshot.origin, path)
    copies = _plan_data_copies(snapshot, path.parent)
    text = (
        snapshot.document.relocate_paths(Path(), path.parent, copies)
        + snapshot.comment
        + _format_pending_as_comments(snapshot)
    )
    data = {copy: Path(source).read_bytes() for source, copy in copies.items() if not copy.exists()}
    write_atomically({**data, path: text.encode()}, input_paths)
    workspace.mark_saved(path, text)
    return [path, *data]


def build_saved_spec(snapshot: Snapshot) -> Spec:
    """Build the spec of `snapshot` with the source name and relative paths of its own file."""
    if (path := snapshot.origin.path) is None:
        return build_spec(snapshot.document, snapshot.values)
    copies = [source for source, copy in _plan_data_copies(snapshot, path.parent).items() if copy.exists()]
    document = Document(snapshot.document.relocate_paths(Path(), path.parent, copies), str(path))
    return build_spec(document, snapshot.values, path.parent)


def _plan_data_copies(snapshot: Snapshot, directory: Path) -> dict[str, Path]:
    """Map each shipped data file to a copy in `directory`, unless that would overwrite a different file.

    The copies make the saved spec independent of this installation.
    """
    copies: dict[str, Path] = {}
    for literal in find_path_literals(snapshot.document.statements):
        source = Path(os.path.abspath(str(literal.value)))
        copy = directory / source.name
        if source.parent == examples.SPECS_DIRECTORY and source.suffix == ".csv":
            is_same = copy.is_file() and copy.read_bytes() == source.read_bytes()
            copies |= {str(literal.value): copy} if is_same or not os.path.lexists(copy) else {}
    return copies


def _resolve_destination(snapshot: Snapshot, name: str | None) -> Path:
    if name is not None:
        path = Path(name).expanduser()
        return path if path.suffix or path.is_dir() else path.with_name(f"{path.name}.cog")
    if snapshot.origin.path is None or snapshot.origin.path in examples.list_shipped_specs().values():
        raise UsageError(None, "this model has no file of its own yet", "Name one, as in `:save mine.cog`.")
    return snapshot.origin.path


def _check_overwrite(origin: Origin, path: Path) -> None:
    """Raise unless `path` is the file of `origin` and is unchanged since it was loaded or saved."""
    hint = "Choose another name, or add `--force` to replace it."
    if origin.path is None or origin.path.resolve() != path.resolve():
        raise FileError(None, f"`{path}` already exists", hint)
    if read_text(path, None) != origin.text:
        raise FileError(None, f"`{path}` has changed since it was loaded", hint)


def _check_overrides_are_saved(snapshot: Snapshot) -> None:
    declared = snapshot.spec.model.parameters
    overridden = [
        name
        for name in snapshot.values
        if name in declared and float(declared[name][1].value) != snapshot.spec.parameters[name].value
    ]
    if overridden:
        parameter = declared[overridden[0]][1]
        origin = "a plate" if overridden[0].endswith("]") else "another file"
        raise UsageError(
            parameter.span,
            f"`:set` has changed {format_list(f'`{name}`' for name in overridden)}, which {origin} declares",
            f"Saving would lose that. Edit it there, and run `:set {overridden[0]}={float(parameter.value)}`.",
        )


def _format_pending_as_comments(snapshot: Snapshot) -> str:
    lines: list[str] = []
    for statement in snapshot.pending:
        lines += [str(statement), *statement.entry.text.splitlines()]
    return "".join(f"# {line}\n" for line in lines)
