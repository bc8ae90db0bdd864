"""Accepts a new declaration or edge without rebuilding the model, so that a long script takes linear time."""

from collections.abc import Sequence
from typing import NamedTuple

from cogspec.cli.repl.snapshot import Snapshot, build_spec
from cogspec.cli.repl.validation import check_entries, get_dependencies
from cogspec.errors import SpecError
from cogspec.syntax import ast
from cogspec.syntax.parser import MAX_SIZE
from cogspec.syntax.source_edits import Document, Entry, get_statement_key, iterate_leaves
from cogspec.syntax.traversal import find_all_names

_STUBBABLE = ast.Param | ast.Var | ast.Let | ast.Factor | ast.Table  # Name resolution needs only their names.


class StagedEntry(NamedTuple):
    """An undo step that appends `text` to the model, and whose snapshot has not been built."""

    text: str
    change: str
    comment: str = ""  # as in `Snapshot`


class StagingIndex:
    """The names and statement keys of `snapshot` and of the entries that have been staged after it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._spec, self._size = snapshot.spec, len(snapshot.document.text)
        scope = self._spec.model.main
        statements = [leaf.node for leaf in iterate_leaves(snapshot.document.statements)]
        self._keys = set(map(get_statement_key, statements))
        self._stubbable_names = {node.name.text for node in statements if isinstance(node, _STUBBABLE)}
        self._other_names = {*scope.names, *self._spec.parameters} - self._stubbable_names | scope.functions.keys()

    def try_add(self, entry: Entry) -> bool:
        """Record `entry` and return true if it redefines nothing, prints nothing and passes validation."""
        node, size = entry.node, self._size + len(entry.text)
        if not isinstance(node, ast.Param | ast.Var | ast.Let | ast.Edge) or size > MAX_SIZE:
            return False
        names = {name.text for name in find_all_names(node)}
        if get_statement_key(node) in self._keys or not names.isdisjoint(self._other_names):
            return False
        if isinstance(node, ast.Param) and get_dependencies(node):  # Its bounds check would read a stub's value.
            return False
        stubs = "".join(f"let {name} = 0\n" for name in names & self._stubbable_names)
        try:
            check_entries(self._spec, build_spec(Document(stubs + entry.text), {}), [node], [])
        except SpecError:  # The full rebuild reports the error, or finds the name elsewhere.
            return False
        self._size = size
        self._keys.add(get_statement_key(node))
        if not isinstance(node, ast.Edge):
            self._stubbable_names.add(node.name.text)
        return True


def apply_staged_entries(snapshot: Snapshot, entries: Sequence[StagedEntry]) -> Snapshot:
    """Return `snapshot` with `entries` appended, in one rebuild."""
    text = snapshot.document.text + "".join(entry.text for entry in entries)
    updated = snapshot._replace(
        document=Document(text, previous=snapshot.document), change=entries[-1].change, comment=entries[-1].comment
    )
    try:
        return updated._replace(spec=build_spec(updated.document, updated.values))
    except SpecError:
        if not snapshot.is_stale:
            raise
        return updated  # It is stale too, so the next use of its spec reports the error. It can still be saved.
