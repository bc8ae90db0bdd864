"""Format-independent construction and validation of a discrete Bayesian network."""

import graphlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cogspec.data.cell_parser import Text
from cogspec.data.probabilities import InvalidRowError, parse_distributions, split_numbers
from cogspec.errors import DataError, SizeLimitError, Source, Span, SpecError, suggest_name

MAX_PROBABILITIES = 5_000_000  # in all of a network's tables
MAX_PARENTS = 50


class NetworkNode(NamedTuple):
    name: str
    states: tuple[Text, ...]
    parents: tuple[str, ...]
    table: NDArray[np.float64]  # one axis per parent, in order, then one for `states`
    span: Span


class Variable(NamedTuple):
    name: str
    states: tuple[Text, ...]
    state_indices: dict[str, int]
    span: Span


class ProbabilityTable:
    """The conditional distribution of `child`, as unparsed `rows` with the last parent varying fastest."""

    def __init__(self, child: Variable, parents: list[Variable], span: Span) -> None:
        self.child, self.parents, self.span = child, parents, span
        self.shape = [len(parent.states) for parent in parents] + [len(child.states)]
        self.row_count = math.prod(self.shape[:-1])
        self.rows: list[str] = []

    def split_entries(self, text: str) -> list[str]:
        """Split `text` into exactly one unparsed number per entry of the table."""
        entries, expected_count = split_numbers(text), math.prod(self.shape)
        if len(entries) != expected_count:
            raise DataError(self.span, f"{expected_count} probabilities are needed here, not {len(entries)}")
        return entries

    def set_row_major_entries(self, text: str) -> None:
        """Set `rows` from the numbers in `text`, in which the state of `child` varies fastest."""
        entries, width = self.split_entries(text), self.shape[-1]
        self.rows = [" ".join(entries[start : start + width]) for start in range(0, len(entries), width)]

    def format_row_label(self, row_index: int) -> str:
        """Return the parent states that select row `row_index`."""
        names = []
        for parent in reversed(self.parents):
            row_index, state_index = divmod(row_index, len(parent.states))
            names.append(parent.states[state_index])
        return f"`({', '.join(reversed(names))})`"

    def make_row_error(self, row: str, message: str) -> SpecError:
        """Return the error `message` about the first element of `rows` that equals `row`."""
        if self.parents:
            message = f"in the row {self.format_row_label(self.rows.index(row))}, {message}"
        return DataError(self.span, message)


class NetworkBuilder:
    """Collects the variables of `source` and then their tables, and converts them to nodes."""

    def __init__(self, source: Source) -> None:
        self.variables: dict[str, Variable] = {}
        self._source = source
        self._tables: dict[str, ProbabilityTable] = {}
        self._probability_count = 0

    def add_variable(self, name: str, states: Sequence[str], span: Span) -> None:
        """Declare the variable `name` with `states`. Errors are reported at `span`."""
        if not name:
            raise DataError(span, "this variable has no name")
        if name in self.variables:
            raise DataError(span, f"`{name}` is declared twice", "Rename or remove one of them.")
        if not states:
            raise DataError(span, f"`{name}` has no states")
        if not all(states):
            raise DataError(span, f"a state of `{name}` has no name")
        if (duplicate := _find_duplicate(states)) is not None:
            raise DataError(span, f"`{name}` has the state `{duplicate}` twice")
        state_indices = {state: index for index, state in enumerate(states)}
        self.variables[name] = Variable(name, tuple(map(Text, states)), state_indices, span)

    def add_table[T: ProbabilityTable](self, table_type: type[T], names: Sequence[str], span: Span) -> T:
        """Add an empty table for `names`, a variable and then its parents. The caller sets its `rows`."""
        for name in names:
            if name not in self.variables:
                hint = suggest_name(name, self.variables)
                raise DataError(span, f"`{name}` is not a declared variable", hint)
        if len(names) - 1 > MAX_PARENTS:
            raise SizeLimitError(span, f"`{names[0]}` has more than {MAX_PARENTS} parents, the limit")
        if (duplicate := _find_duplicate(names)) is not None:
            raise DataError(span, f"`{duplicate}` is named twice here")
        child, *parents = map(self.variables.__getitem__, names)
        if child.name in self._tables:
            raise DataError(span, f"`{child.name}` is given probabilities twice", "Remove one.")
        table = self._tables[child.name] = table_type(child, parents, span)
        self._probability_count += math.prod(table.shape)
        if self._probability_count > MAX_PROBABILITIES:
            limit = f"the limit of {MAX_PROBABILITIES:,} probabilities"
            raise SizeLimitError(span, f"`{child.name}` takes the network past {limit}")
        return table

    def build_nodes(self) -> list[NetworkNode]:
        """Parse the tables and return one node per variable, in declaration order."""
        if not self.variables:
            raise DataError(Span(self._source, 0, 0), "this network has no variables")
        for name, variable in self.variables.items():
            if name not in self._tables:
                raise DataError(variable.span, f"`{name}` has no probabilities", "Add a table for it.")
        nodes = {node.name: node for node in _parse_tables(self._tables.values())}
        _check_acyclic(nodes)
        return [nodes[name] for name in self.variables]


def _parse_tables(tables: Iterable[ProbabilityTable]) -> Iterator[NetworkNode]:
    """Convert `tables` to nodes. Most rows repeat, so the distinct rows of each width are parsed together."""
    tables_by_width: dict[int, list[ProbabilityTable]] = {}
    for table in tables:
        tables_by_width.setdefault(table.shape[-1], []).append(table)
    for width, group in tables_by_width.items():
        rows = list(chain.from_iterable(table.rows for table in group))
        unique_indices = dict(zip(dict.fromkeys(rows), count(), strict=False))
        try:
            unique_rows = parse_distributions(list(unique_indices), width)
        except InvalidRowError as error:
            row, message = error.args
            raise next(table for table in group if row in table.rows).make_row_error(row, message) from None
        parsed_rows = unique_rows[np.fromiter(map(unique_indices.__getitem__, rows), np.intp, len(rows))]
        start = 0
        for table in group:
            probabilities = parsed_rows[start : (start := start + table.row_count)].reshape(table.shape)
            parents = tuple([parent.name for parent in table.parents])
            yield NetworkNode(table.child.name, table.child.states, parents, probabilities, table.span)


def _find_duplicate(names: Sequence[str]) -> str | None:
    if len(set(names)) == len(names):
        return None
    return next(name for name, occurrences in Counter(names).items() if occurrences > 1)


def _check_acyclic(nodes: dict[str, NetworkNode]) -> None:
    try:
        graphlib.TopologicalSorter({name: node.parents for name, node in nodes.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        path = " -> ".join(cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]])
        raise DataError(nodes[cycle[0]].span, f"the network has a cycle: {path}", "Remove a link.") from None
