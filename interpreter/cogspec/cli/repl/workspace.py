"""A model that is built one entry at a time. Its state is source text, so saving cannot change its results."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from cogspec.cli.repl.pending_statements import EntryOutcome, add_statements, find_declared_names, list_statement_names
from cogspec.cli.repl.snapshot import Origin, Snapshot, build_spec
from cogspec.cli.repl.staging import StagedEntry, StagingIndex, apply_staged_entries
from cogspec.data.file_io import read_text
from cogspec.errors import DeclarationError, SpecError, UndeclaredNameError, UsageError, format_list, suggest_name
from cogspec.results import Result
from cogspec.spec import Spec
from cogspec.syntax import ast
from cogspec.syntax.parser import make_source, parse_entry
from cogspec.syntax.source_edits import Document, Entry, get_statement_name, iterate_leaves, split_comments

_META_COMMAND_HINTS = {"help": ":help", "quit": ":quit", "exit": ":quit", "q": ":quit"}  # commands of other REPLs


class Workspace:
    """The history of snapshots. A change that raises an error adds no snapshot."""

    def __init__(self) -> None:
        self._history: list[Snapshot | StagedEntry] = []
        self._staging_index: StagingIndex | None = None  # if set, it describes the last item of the history
        self._saved_texts = {""}  # Quitting with one of these texts loses nothing.
        self.reset_model()

    @property
    def current(self) -> Snapshot:
        """The latest snapshot, which is built first if entries are staged."""
        self._staging_index = None
        staged: list[StagedEntry] = []
        while isinstance(step := self._history[-1 - len(staged)], StagedEntry):
            staged.append(step)
        if staged:
            step = self._history[-1] = apply_staged_entries(step, staged[::-1])
        return step

    @property
    def spec(self) -> Spec:
        """The current model, rebuilt first if a file that it has read has changed."""
        snapshot = self.current
        if snapshot.is_stale:
            self._amend_snapshot(spec=build_spec(snapshot.document, snapshot.values))
        return self.current.spec

    @property
    def has_unsaved_changes(self) -> bool:
        return self.current.document.text not in self._saved_texts

    def evaluate_entry(self, text: str) -> EntryOutcome:
        """Evaluate the expression in `text`, or add its statements and run those that have results."""
        source = make_source("<repl>", text)
        entry = parse_entry(source)
        if not isinstance(entry, list):
            notes = [*map(str, self.current.pending), *self._suggest_set_command(entry)]
            return EntryOutcome([self._evaluate_expression(entry, text)], notes)
        entries, comment = split_comments(source, entry)
        if not entries:
            self._history[-1] = self._history[-1]._replace(comment=self._history[-1].comment + comment)
            return EntryOutcome()
        first_line, *other_lines = "\n".join(statement.node.span.text for statement in entries).split("\n")
        change = first_line + " ..." * bool(other_lines)
        entries[0] = entries[0]._replace(leading_comment=self._history[-1].comment + entries[0].leading_comment)
        if len(entries) == 1 and not comment and self._try_stage(entries[0]):
            self._history.append(StagedEntry(entries[0].text, change))
            return EntryOutcome()
        snapshot, outcome = add_statements(self.current, entries)
        self._history.append(snapshot._replace(change=change, comment=comment))
        return outcome

    def _try_stage(self, entry: Entry) -> bool:
        if self._staging_index is None:
            if (snapshot := self.current).pending or snapshot.is_stale:
                return False
            self._staging_index = StagingIndex(snapshot)
        return self._staging_index.try_add(entry)

    def load_file(self, path: Path) -> None:
        text = read_text(path, None)
        document = Document(Document(text, str(path)).relocate_paths(path.parent, Path()), str(path))
        self._history.append(Snapshot(document, build_spec(document, {}), Origin(), f":load {path.name}"))
        self.mark_saved(path, text)

    def mark_saved(self, path: Path, text: str) -> None:
        self.current.origin.path, self.current.origin.text = path, text
        self._saved_texts.add(self.current.document.text)

    def reset_model(self) -> None:
        self._staging_index = None
        self._history.append(Snapshot(document := Document(""), build_spec(document, {}), Origin(), ":reset"))

    def undo_change(self) -> str:
        """Revert the last change, and return its summary."""
        if len(self._history) == 1:
            raise UsageError(None, "there is nothing to undo")
        self._staging_index = None
        return self._history.pop().change

    def set_parameters(self, values: Mapping[str, str]) -> None:
        self.spec.at(**values)  # checks the names and the bounds
        snapshot = self.current
        local_names = {
            statement.name.text for statement in snapshot.document.statements if isinstance(statement, ast.Param)
        }
        document = Document(
            snapshot.document.replace_parameter_values({name: _format_literal(values[name]) for name in values})
        )
        overrides = {**snapshot.values, **{name: value for name, value in values.items() if name not in local_names}}
        change = " ".join([":set", *(f"{name}={value}" for name, value in values.items())])
        spec = build_spec(document, overrides)
        self._history.append(snapshot._replace(document=document, spec=spec, change=change, values=overrides))

    def remove_targets(self, targets: Iterable[str]) -> list[str]:
        """Remove the statements that `targets` name, and return their names."""
        snapshot = self.current
        removed: list[ast.Statement] = []
        pending = list(snapshot.pending)
        for reference in targets:
            matches = [
                statement
                for statement in pending
                if Document(statement.entry.node.span.text).find_statements(reference)
            ]
            pending = [statement for statement in pending if statement not in matches]
            removed += [statement.entry.node for statement in matches] or self.find_statements(reference)
        document = Document(snapshot.document.remove_statements(removed))
        try:
            spec = build_spec(document, snapshot.values)
        except UndeclaredNameError as error:
            assert error.span
            hint = "Change that statement first, or remove them together, with commas between."
            raise DeclarationError(error.span, f"`{error.span.text}` is still used here", hint) from None
        change = f":remove {format_list(list_statement_names(removed))}"
        self._history.append(snapshot._replace(document=document, spec=spec, change=change, pending=tuple(pending)))
        return list_statement_names(removed)

    def find_statements(self, reference: str) -> list[ast.Statement]:
        document = self.current.document
        if not (statements := document.find_statements(reference)):
            for statement in self.current.pending:
                if get_statement_name(statement.entry.node) == reference:
                    raise UndeclaredNameError(
                        statement.entry.node.span, f"`{reference}` is not in the model yet", str(statement)
                    )
            names = list_statement_names(leaf.node for leaf in iterate_leaves(document.statements))
            hint = suggest_name(reference, names) or "`:list` prints what it has."
            raise UsageError(None, f"the model has no statement for `{reference}`", hint)
        return statements

    def _amend_snapshot(self, **changes: object) -> None:
        """Apply `changes` to the current snapshot without adding an undo step."""
        self._history[-1] = self.current._replace(**changes)  # type: ignore[arg-type]

    def discard_caches(self) -> None:
        """Rebuild the spec, since an interruption may have left its caches inconsistent."""
        with suppress(SpecError):  # its data files may have changed since
            self._amend_snapshot(spec=build_spec(self.current.document, self.current.values))

    def _suggest_set_command(self, node: ast.Expression) -> list[str]:
        name, _, value = map(str.strip, node.span.text.partition("="))
        if name in self.spec.parameters and re.fullmatch(r"[-\d./]+", value):
            return [f"This compares them. `:set {name}={value}` changes `{name}`."]
        return []

    def _evaluate_expression(self, node: ast.Expression, text: str) -> Result:
        if isinstance(node, ast.Name) and node.text in self.spec.outputs:
            return self.spec.run(node.text)
        try:
            result = self.spec.ask(text)
        except UndeclaredNameError as error:
            name = error.span and error.span.text
            for statement in self.current.pending:
                if name in find_declared_names([statement.entry]):
                    raise error.replace(message=f"`{name}` is not in the model yet", hint=str(statement)) from None
            if (word := text.strip().removesuffix("()")) in _META_COMMAND_HINTS:
                raise error.replace(hint=f"Did you mean `{_META_COMMAND_HINTS[word]}`?") from None
            raise
        return Result("", result.kind, result.rows, notes=result.notes)


def _format_literal(number: str) -> str:
    """Return `number` as a literal of the language, which lacks Python forms such as `1_000`."""
    return str(Fraction(number)) if "/" in number else f"{float(number)!r}".removesuffix(".0")
