"""Computes the distribution of one response as a function of the parameters and of the response columns."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from cogspec.analysis.fitting.closed_loop.response_columns import ResponseColumn
from cogspec.analysis.fitting.objective import Objective, transpose_to_axes
from cogspec.backend.executable import Executable
from cogspec.compiler.likelihood import Likelihood
from cogspec.compiler.semantics.design_axes import Table
from cogspec.compiler.semantics.values import Value
from cogspec.ir.builder import broadcast_to, make_constant, make_select
from cogspec.ir.node import Node
from cogspec.ir.types import Array

type ColumnInputs = Callable[[Table], dict[int, Value]]

_EXPECTED_PASS_COUNT = 10  # of a simulation, each of which predicts all rows


class Predictor(Protocol):
    def __call__(self, points: dict[str, Array], values: Sequence[Array]) -> list[Array]:
        """Return each argument of the distribution, with shape (data sets, rows[, states]).

        Each of `points` has shape (data sets, groups), and each of `values`, one per column, (data sets, rows).
        """


class CompiledPredictor:
    """Elaborates the response once, with `columns` as IR inputs. Only the rows in `is_drawn` are meaningful."""

    def __init__(
        self, elaborate: Callable[[ColumnInputs], Likelihood], columns: Sequence[ResponseColumn], is_drawn: Array
    ) -> None:
        self._columns = columns
        self._inputs: list[Node] = []
        self._likelihood = likelihood = elaborate(self._declare_inputs)
        # NaN in an unused row would make every call retry in extended range.
        mask = make_constant(is_drawn, likelihood.axes[:1])
        self._outputs = [broadcast_to(make_select(mask, [0, node]), likelihood.axes) for node in likelihood.arguments]
        self._executable = Executable(self._outputs, expected_call_count=_EXPECTED_PASS_COUNT)

    def set_extended_range(self, is_enabled: bool) -> None:
        self._executable.retries_in_extended_range = is_enabled

    def _declare_inputs(self, table: Table) -> dict[int, Value]:
        pairs = [column.declare_input(table) for column in self._columns]
        self._inputs = [node for node, _ in pairs]
        return {column.index: value for column, (_, value) in zip(self._columns, pairs, strict=True)}

    def __call__(self, points: dict[str, Array], values: Sequence[Array]) -> list[Array]:
        inputs: dict[Node, Array] = {
            node: np.ascontiguousarray(points[name].T if node.axes else points[name][:, 0])
            for name, node in self._likelihood.parameters.items()
        }
        for node, column, array in zip(self._inputs, self._columns, values, strict=True):
            inputs[node] = column.encode_input(array)
        pairs = zip(self._executable(inputs, len(values[0])), self._outputs, strict=True)
        return [np.moveaxis(transpose_to_axes(*pair, self._likelihood.axes), -1, 0) for pair in pairs]


class ReferencePredictor:
    """Elaborates the response anew for each data set, as a fit does. It is slow, and works for any model."""

    def __init__(self, elaborate: Callable[[Sequence[Array]], Likelihood]) -> None:
        self._elaborate = elaborate

    def create_objective(
        self, points: dict[str, Array], values: Sequence[Array], index: int
    ) -> tuple[Objective, Array]:
        """Return the objective for all rows of the data set at `index`, and each group's parameter vector."""
        likelihood = self._elaborate([array[index : index + 1] for array in values])
        objective = Objective(likelihood, np.arange(len(likelihood.responses)))
        vectors = np.array([points[name][index] for name in objective.parameter_names])
        return objective, vectors.reshape(-1, len(objective.row_counts)).T

    def __call__(self, points: dict[str, Array], values: Sequence[Array]) -> list[Array]:
        pairs = (self.create_objective(points, values, index) for index in range(len(values[0])))
        by_data_set = [objective.compute_predictions(vectors) for objective, vectors in pairs]
        count = min(map(len, by_data_set))  # auxiliary arguments can differ, and sampling does not read them
        return [np.array([arguments[index] for arguments in by_data_set]) for index in range(count)]


def find_changed_rows(expected: Sequence[Array], actual: Sequence[Array], tolerance: float = 1e-8) -> Array:
    """Flag, by data set and row, where the arguments `expected` and `actual` differ by more than `tolerance`."""
    is_changed = np.zeros(expected[0].shape[:2], bool)
    for first, second in zip(expected, actual, strict=False):
        is_close = np.isclose(first, second, rtol=tolerance, atol=tolerance / 100, equal_nan=True)
        is_changed |= ~is_close.reshape(*is_changed.shape, -1).all(axis=2)
    return is_changed
