"""Parsers for the Bayesian Interchange Format (BIF) and Microsoft's DSC, which has the same structure."""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import product

from cogspec.data.network_blocks import Block, mask_comments_and_strings, parse_name, parse_names, split_blocks
from cogspec.data.network_builder import NetworkBuilder, NetworkNode, ProbabilityTable, Variable
from cogspec.errors import DataError, Source, SpecError, format_list, suggest_name

# `//` after a colon is part of a URL.
_COMMENT_OR_STRING = r'(?=[/"])(?:/(?<!:/)/[^\n]*|/\*(?s:.*?)\*/|"(?P<string>[^"]*+)"|(?P<unclosed>"|/\*))'
_DSC_HEADER = r"\s*+belief\s++network\b[^\n]*+"
_TYPE = re.compile(r"\s*+discrete\s*+\[\s*+([0-9]{1,9})\s*+\]\s*+\{([^{}]*+)\}\s*+")

type _RowIndices = dict[str, int]  # by row label, up to its `)`


def parse_bif(source: Source) -> list[NetworkNode]:
    """Parse the BIF network in `source`, as bnlearn, pgmpy, pyAgrum or JavaBayes writes it."""
    text = source.text
    if "/" in text or '"' in text:
        text = mask_comments_and_strings(source, _COMMENT_OR_STRING)
    blocks = list(split_blocks(source, text, "BIF", ("network", "variable", "probability")))
    return _build_network(source, blocks, _BifTable, is_ignored=lambda keyword: keyword == "property")


def parse_dsc(source: Source) -> list[NetworkNode]:
    """Parse the DSC network in `source`, as bnlearn writes it."""
    # Without its first line, colons and equals signs, a DSC block has the syntax of a BIF block.
    text = mask_comments_and_strings(source, _COMMENT_OR_STRING).replace(":", " ").replace("=", " ")
    if header := re.match(_DSC_HEADER, text):
        text = " " * header.end() + text[header.end() :]
    blocks = list(split_blocks(source, text, "DSC", ("node", "probability", "properties")))
    return _build_network(source, blocks, _DscTable, is_ignored=lambda keyword: keyword != "type")


class _BifTable(ProbabilityTable):
    """A table given by labelled rows, a `default` row or a flat `table`."""

    _block: Block
    _default_row = ""
    _flat_entries: str | None = None

    def parse_rows(self, block: Block, cache: dict[object, _RowIndices]) -> None:
        """Set `rows` from `block`. `cache` shares parsed labels among tables with the same parent states."""
        self._block, statements = block, block.body.split(";")
        rows = self.rows = [""] * self.row_count
        key = tuple([parent.states for parent in self.parents])
        if key not in cache:
            cache[key] = self._index_standard_labels() if len(rows) <= len(statements) else {}
        row_indices = cache[key]
        for statement_index, statement in enumerate(statements):
            label, _, numbers = statement.lstrip().partition(")")
            try:
                index = row_indices.get(label)
                if index is None and label.startswith("("):
                    index = row_indices[label] = self._parse_row_label(label[1:])
                if index is not None:
                    if rows[index]:
                        message = f"the row {self.format_row_label(index)} is given twice"
                        raise DataError(None, message, "Remove one.")
                    rows[index] = numbers or " "
                elif statement.strip():
                    self._parse_unlabelled_statement(statement)
            except SpecError as error:
                raise error.replace(block.get_statement_span(statement_index)) from None
        if self._default_row:
            self.rows = [row or self._default_row for row in rows]
        elif not all(rows):
            missing = f"the row {self.format_row_label(rows.index(''))}" if self.parents else "the `table`"
            hint = "Add it or a `default` row, or check for a missing `;`."
            raise DataError(self.span, f"{missing} is missing", hint)

    def make_row_error(self, row: str, message: str) -> SpecError:
        hint = "Check for a missing `;`." if "(" in row else None
        if self._flat_entries is not None and self.parents:
            message = super().make_row_error(row, message).message
            hint = "A flat `table` lists the first state's probability in every row, then the second's."
        numbers = (row if self._flat_entries is None else self._flat_entries).strip()
        for index, statement in enumerate(self._block.body.split(";")):
            if numbers in (statement.partition(")")[2].strip(), _split_keyword(statement)[1].strip()):
                return DataError(self._block.get_statement_span(index), message, hint)
        return DataError(self.span, message, hint)

    def _get_state_indices(self, parent: Variable) -> dict[str, int]:
        """Return the index of each state of `parent`, by the name that a row label gives it."""
        return parent.state_indices

    def _index_standard_labels(self) -> _RowIndices:
        """Return every row's index by its label as most tools space it, so that these need no parsing."""
        if not self.parents:
            return {}
        first, *others = map(self._get_state_indices, self.parents)
        labels = map(", ".join, product(["(" + state for state in first], *others))
        return dict(zip(labels, range(self.row_count), strict=True))

    def _parse_row_label(self, label: str) -> int:
        names = [parse_name(label)] if len(self.parents) == 1 else parse_names(label)
        if len(names) != len(self.parents):
            parents = format_list(parent.name for parent in self.parents) or "there are none"
            raise DataError(None, f"this row must name one state of each parent: {parents}")
        row_index = 0
        for name, parent in zip(names, self.parents, strict=True):
            state_indices = self._get_state_indices(parent)
            if name not in state_indices:
                hint = suggest_name(name, state_indices) or f"Its states are {format_list(state_indices)}."
                raise DataError(None, f"`{name}` is not a state of `{parent.name}`", hint)
            row_index = row_index * len(state_indices) + state_indices[name]
        return row_index

    def _parse_unlabelled_statement(self, statement: str) -> None:
        keyword, numbers = _split_keyword(statement)
        if keyword == "table":
            if any(self.rows):
                message = "this `table` repeats rows that are already given"
                raise DataError(None, message, "Remove one or the other.")
            entries, self._flat_entries = self.split_entries(numbers), numbers
            self.rows[:] = (" ".join(entries[index :: self.row_count]) for index in range(self.row_count))
        elif keyword == "default":
            if self._default_row:
                raise DataError(None, "there is already a `default` row", "Remove one.")
            self._default_row = numbers or " "
        elif keyword != "property":
            raise DataError(None, "a row such as `(yes, no) 0.2, 0.8;`, a `table` or a `default` was expected here")


class _DscTable(_BifTable):
    """A table whose row labels are zero-based state indices. Without parents, its row has no keyword."""

    def _get_state_indices(self, parent: Variable) -> dict[str, int]:
        return _index_numerals(len(parent.states))

    def _parse_unlabelled_statement(self, statement: str) -> None:
        keyword = _split_keyword(statement)[0]
        if keyword != "default" and (keyword or self.parents):
            raise DataError(None, "a row such as `(0, 1) : 0.2, 0.8;` or a `default` was expected here")
        super()._parse_unlabelled_statement(statement if keyword else f"table {statement}")


@lru_cache(maxsize=64)
def _index_numerals(count: int) -> dict[str, int]:
    return {str(index): index for index in range(count)}


def _build_network(
    source: Source, blocks: list[Block], table_type: type[_BifTable], is_ignored: Callable[[str], bool]
) -> list[NetworkNode]:
    """Build the network in `blocks`. `is_ignored` tests the keyword of a statement about a variable."""
    builder = NetworkBuilder(source)
    for block in blocks:
        if block.keyword in ("variable", "node"):
            name = parse_name(block.header)
            builder.add_variable(name, _parse_states(name, block, is_ignored), block.span)
    row_index_cache: dict[object, _RowIndices] = {}
    for block in blocks:
        if block.keyword == "probability":
            table = builder.add_table(table_type, _parse_table_names(block, builder), block.span)
            table.parse_rows(block, row_index_cache)
    return builder.build_nodes()


def _parse_states(name: str, block: Block, is_ignored: Callable[[str], bool]) -> list[str]:
    """Return the states in the `type` statement of `block`, which declares the variable `name`."""
    states = None
    for index, statement in enumerate(block.body.rstrip("; \n").split(";")):
        keyword, declaration = _split_keyword(statement)
        if keyword == "type" and states is None:
            if not (match := _TYPE.fullmatch(declaration)):
                hint = "Write `type discrete [ 2 ] { yes, no };`."
                raise DataError(block.get_statement_span(index), f"the type of `{name}` can't be read", hint)
            if len(states := parse_names(match[2])) != int(match[1]):
                message = f"`{name}` is declared with {match[1]} states, but lists {len(states)}"
                raise DataError(block.get_statement_span(index), message)
        elif statement.strip() and not is_ignored(keyword):
            message = "a variable holds one `type`, and otherwise only `property` lines"
            raise DataError(block.get_statement_span(index), message)
    return states or []


def _parse_table_names(block: Block, builder: NetworkBuilder) -> list[str]:
    """Return the variable and parents in the header of `block`. JavaBayes writes no bar between them."""

    def parse_variable_names(text: str) -> list[str]:
        return [name] if (name := parse_name(text)) in builder.variables else parse_names(text)

    child, parents = block.split_table_header()
    return parse_variable_names(child) if parents is None else [parse_name(child), *parse_variable_names(parents)]


def _split_keyword(statement: str) -> tuple[str, str]:
    statement = statement.lstrip()
    remainder = statement.lstrip("abcdefghijklmnopqrstuvwxyz")
    return statement.removesuffix(remainder), remainder
