"""The columns that a simulation writes, and their values as numbers."""

from typing import cast

import numpy as np

from cogspec.compiler.distributions.discrete import Categorical
from cogspec.compiler.likelihood import Likelihood
from cogspec.compiler.semantics.design_axes import Table
from cogspec.compiler.semantics.values import MissingCell, Set, SymbolicUnion, Value, to_python_scalar
from cogspec.data.cell_parser import Cell, make_label
from cogspec.data.table import Column
from cogspec.errors import UnsupportedError
from cogspec.ir.node import PARAMETRIC
from cogspec.ir.nodes.leaves import Parameter
from cogspec.ir.types import REAL_RANGE, Array, Interval
from cogspec.syntax import ast


class ResponseColumn:
    """The column at `index` that holds the response of `likelihood`, which is read from the recorded data.

    Its values are floats, with NaN for a missing cell. If the support is finite, they are indices into `cells`,
    whose first members are the distribution's states. `is_drawn` flags the rows to simulate: see `select_drawn_rows`.
    """

    def __init__(self, likelihood: Likelihood, index: int, keeps_missing: bool) -> None:
        self.index, self.distribution, self.trial_counts = index, likelihood.distribution, likelihood.trial_counts
        self._table = table = likelihood.statement.table
        self.name, self.span = str(table.header.members[index]), likelihood.statement.node.distribution.span
        recorded_cells, codes = table.root.data.read_column(index)
        self._root_column = recorded_cells, codes
        row_cells = [recorded_cells[code] for code in codes[table.root_rows].tolist()]
        is_recorded = np.array([cell is not None for cell in row_cells])
        self.is_drawn = select_drawn_rows(likelihood.is_selected, is_recorded, keeps_missing)
        self.is_drawn &= ~np.isnan(likelihood.trial_counts)
        self.is_required = self.is_drawn & (is_recorded if is_recorded.any() else False)
        self.cells = _list_state_cells(likelihood, row_cells)
        self._state_count = len(self.cells)
        self.recorded_values = likelihood.responses.copy()
        if self.cells:
            kept_rows = np.flatnonzero(is_recorded & ~self.is_drawn)
            self.cells += list(dict.fromkeys(row_cells[row] for row in kept_rows if row_cells[row] not in self.cells))
            self.recorded_values[kept_rows] = [self.cells.index(row_cells[row]) for row in kept_rows]

    def make_placeholders(self, data_set_count: int, offset: int = 0) -> Array:
        """Return arbitrary values in the support, by data set and row. Another `offset` changes each drawn row."""
        shape = data_set_count, len(self.is_drawn)
        uniforms = np.random.default_rng(self.index).random(shape)
        if self.cells:
            counts = np.nan_to_num(self.trial_counts) + 1 if self.distribution.has_trial_count else self._state_count
            values = (np.floor(uniforms * counts) + offset) % counts
        else:
            values = np.floor(3 * uniforms) + offset if self.distribution.is_discrete else (uniforms + offset + 1) / 4
        return np.where(self.is_drawn, values, self.recorded_values)

    def decode_value(self, value: float) -> Cell:
        if np.isnan(value):
            return None
        if self.cells:
            return self.cells[int(value)]
        return int(value) if self.distribution.is_discrete else value

    def build_column(self, values: Array) -> Column:
        """Return this column of the root table, repeated for each data set, with `values` in the drawn rows."""
        recorded_cells, recorded_codes = self._root_column
        distinct, inverse = np.unique(values[:, self.is_drawn], return_inverse=True)
        new_cells = list(map(self.decode_value, distinct.tolist()))
        code_of_cell = {cell: code for code, cell in enumerate(dict.fromkeys([*recorded_cells, *self.cells]))}
        new_codes = np.array([code_of_cell.setdefault(cell, len(code_of_cell)) for cell in new_cells], np.intp)
        codes = np.tile(recorded_codes, (len(values), 1))
        codes[:, self._table.root_rows[self.is_drawn]] = new_codes[inverse].reshape(len(values), -1)
        return tuple(code_of_cell), codes.ravel()

    def declare_input(self, table: Table) -> tuple[Parameter, Value]:
        """Return an IR input along the rows of `table`, and the value that the column has in terms of it."""
        bounds = Interval(0, len(self.cells), True) if self.cells else REAL_RANGE
        node = Parameter((), (table.axis,), PARAMETRIC, self.name, bounds)
        if not self.cells:
            return node, node
        options = Set([*self.cells, MissingCell(table.name, table.data, 0, self.index)])
        return node, SymbolicUnion(options, node, f"{table.name}.{self.name}", None)

    def encode_input(self, values: Array) -> Array:
        """Return `values`, by data set and row, as the batch for the input from `declare_input`."""
        return np.ascontiguousarray((np.fmin(values, len(self.cells)) if self.cells else values).T)


def select_drawn_rows(is_selected: Array, is_recorded: Array, keeps_missing: bool) -> Array:
    """Flag the rows to simulate. A recorded response that `where` excludes is part of the design, like a forced choice.

    If `keeps_missing`, a missed trial stays missing, unless the whole column is blank.
    """
    return np.asarray(is_selected & is_recorded if keeps_missing and is_recorded.any() else is_selected | ~is_recorded)


def _list_state_cells(likelihood: Likelihood, row_cells: list[Cell]) -> list[Cell]:
    """Return the cell that stands for each state of the response, or none if there are infinitely many."""
    response, states = likelihood.statement.node.response, likelihood.states
    pairs = {(code, cell) for code, cell in zip(likelihood.responses.tolist(), row_cells, strict=True) if code >= 0}
    if isinstance(response, ast.Member):
        if not isinstance(likelihood.distribution, Categorical):
            return list(range(len(states)))
        labels = [to_python_scalar(state) for state in states]
        cells = [make_label(label) if isinstance(label, str) else cast(Cell, label) for label in labels]
        spellings = dict(sorted(pairs, key=str))
        return [spellings.get(code, cell) for code, cell in enumerate(cells)]
    # A formula is inverted from the recorded data, if these pair each state with exactly one cell.
    if not len(states) or not len(states) == len(pairs) == len(dict(pairs)) == len({cell for _, cell in pairs}):
        message = "simulated responses need a column to go in, and this formula does not determine one cell"
        raise UnsupportedError(response.span, message, "Fit the column itself, as in `d.choice ~ categorical(...)`.")
    return [dict(pairs)[code] for code in range(len(states))]
