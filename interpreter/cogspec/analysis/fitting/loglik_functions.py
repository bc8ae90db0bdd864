"""The IR for the log likelihood of one run, and for its score and expected information."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from cogspec.analysis.fitting.group_slicing import GroupBucket
from cogspec.backend.executable import Executable
from cogspec.compiler.distributions.base import Distribution
from cogspec.compiler.distributions.discrete import Binomial, Categorical
from cogspec.compiler.distributions.log_odds import LogOddsBinomial, find_log_odds
from cogspec.ir.axes import Axes, Axis, count_elements, sort_axes
from cogspec.ir.builder import apply_op, broadcast_to, fold_op, make_iota, make_parameter, reduce_axes, substitute_axes
from cogspec.ir.derivatives import build_gradients, build_jacobians
from cogspec.ir.node import Node, Operand, get_axes
from cogspec.ir.nodes.elementwise import Identity
from cogspec.ir.nodes.indexing import Gather
from cogspec.ir.types import Array

FUSION_PARAMETER_THRESHOLD = 12  # with more, BLAS computes the information from the Jacobian


class LoglikFunctions:
    """The executables for the runs in `bucket`, each built on first use by `create_executable`.

    The methods take the IR `inputs` of `run_count` runs, and their `statistics` along the bucket's sorted axes.
    `has_single_trials` states that no pool has more than one trial.
    """

    def __init__(
        self,
        bucket: GroupBucket,
        distribution: Distribution,
        parameters: Sequence[Node],
        create_executable: Callable[[list[Operand]], Executable],
        has_single_trials: bool,
    ) -> None:
        self._create_executable, self._has_single_trials = create_executable, has_single_trials
        self._axes, self._distribution, self._parameters = bucket.axes, distribution, parameters
        self._arguments, sorted_axes = bucket.arguments, sort_axes(bucket.axes)
        self._is_fused = len(parameters) <= FUSION_PARAMETER_THRESHOLD
        self._lower_triangle = np.tril_indices(len(parameters) if self._is_fused else 0)
        self._statistic_inputs = [
            make_parameter("statistic", -np.inf, np.inf, sorted_axes) for _ in range(distribution.statistic_count)
        ]
        self._statistics: Sequence[Operand] = self._statistic_inputs
        if isinstance(distribution, Binomial | Categorical):
            self._convert_to_log_odds()

    def compute_loglik(self, inputs: dict[Node, Array], statistics: list[Array], run_count: int) -> Array:
        return self._loglik_executable(inputs | self._bind_statistics(statistics), run_count)[0]

    def compute_score(self, inputs: dict[Node, Array], statistics: list[Array], run_count: int) -> Array:
        """Return the log likelihood, followed by a row for each element of the score, in reverse mode."""
        executable, rows = self._score_program
        arrays = executable(inputs | self._bind_statistics(statistics), run_count)
        return np.asarray(np.vstack(arrays)[rows])

    def compute_derivatives(
        self, inputs: dict[Node, Array], statistics: list[Array], run_count: int
    ) -> tuple[Array, Array, Array]:
        """Return the log likelihood, the score and the expected information, each with the runs last."""
        executable, size = self._derivative_executable, len(self._parameters)
        loglik, score, *arrays = executable(inputs | self._bind_statistics(statistics), run_count)
        if self._is_fused:
            triangle, (rows, columns) = np.vstack(arrays), self._lower_triangle
            information = np.empty((size, size, run_count))
            information[rows, columns] = information[columns, rows] = triangle
            return loglik, score, information
        information = np.zeros((run_count, size, size))
        for array in arrays:
            for run, matrix in enumerate(information):
                factor = np.ascontiguousarray(array[..., run]).reshape(-1, size)
                with np.errstate(all="ignore"):
                    matrix += factor.T @ factor
        return loglik, score, information.T

    def _convert_to_log_odds(self) -> None:
        """Score the response as a `LogOddsBinomial`, if its probability has that form."""
        state_axis = self._axes[1] if len(self._axes) > 1 else None
        if (log_odds := find_log_odds(self._arguments[0], state_axis)) is not None:
            self._axes, self._distribution = self._axes[:1], LogOddsBinomial()
            self._arguments = [broadcast_to(log_odds, self._axes)]
            if state_axis is not None:
                self._statistics = [substitute_axes(self._statistics[0], {state_axis: state}) for state in (1, 0)]

    def _bind_statistics(self, statistics: list[Array]) -> dict[Node, Array]:
        return dict(zip(self._statistic_inputs, statistics, strict=True))

    @cached_property
    def _loglik(self) -> Operand:
        if self._has_single_trials and isinstance(self._distribution, LogOddsBinomial):
            return self._distribution.build_total_loglik(self._arguments[0], self._statistics, self._axes[0])
        return self._build_sum_of_logliks()

    def _build_sum_of_logliks(self) -> Operand:
        return self._sum_entries(self._distribution.build_loglik(self._arguments, self._statistics))

    @cached_property
    def _loglik_executable(self) -> Executable:
        return self._create_executable([self._loglik])

    @cached_property
    def _score_program(self) -> tuple[Executable, Array]:
        """An executable, and the rows of its stacked outputs that hold the log likelihood and the score.

        The gradient of a plate of parameters is one vector, which is output whole and not element by element.
        """
        outputs: dict[Operand, int] = {}  # the first row of each
        rows, row_count = [], 0
        loglik = self._build_sum_of_logliks()
        for operand in (loglik, *build_gradients(loglik, self._parameters)):
            index = 0
            if isinstance(operand, Gather):
                source, *indices = operand.operands
                if len(indices) == 1 and isinstance(indices[0], int):
                    operand, index = source, indices[0]
            if operand not in outputs:
                outputs[operand] = row_count
                row_count += count_elements(get_axes(operand))
            rows.append(outputs[operand] + index)
        return self._create_executable(list(outputs)), np.array(rows)

    @cached_property
    def _derivative_executable(self) -> Executable:
        """After the log likelihood and the score comes the information's lower triangle, or its square root factors."""
        jacobians, axis = build_jacobians(self._arguments, self._parameters)
        jacobians = [_materialize_operand(jacobian, (axis,)) for jacobian in jacobians]
        derivatives = self._distribution.build_score_and_information(self._arguments, self._statistics, self._axes[1:])
        scores = [score for score, _ in derivatives]
        terms = self._distribution.build_information_terms(self._arguments, self._statistics, self._axes[1:], jacobians)
        directions = [x if x in jacobians else _materialize_operand(x, (axis,)) for x, _ in terms]
        weights = [term.weight for term in terms]
        if self._is_fused:
            information = [self._build_information_row(directions, weights, axis, row) for row in range(axis.size)]
        else:
            information = [
                broadcast_to(apply_op("mul", direction, apply_op("sqrt", weight)), self._axes)
                for direction, weight in zip(directions, weights, strict=True)
            ]
        return self._create_executable([self._loglik, self._sum_products(jacobians, scores), *information])

    def _build_information_row(
        self, jacobians: Sequence[Operand], weights: Sequence[Operand], axis: Axis, row: int
    ) -> Operand:
        columns = {axis: make_iota(Axis("column", row + 1))}
        factors = [apply_op("mul", substitute_axes(x, {axis: row}), w) for x, w in zip(jacobians, weights, strict=True)]
        return self._sum_products([substitute_axes(jacobian, columns) for jacobian in jacobians], factors)

    def _sum_products(self, jacobians: Sequence[Operand], factors: Sequence[Operand]) -> Operand:
        pairs = zip(jacobians, factors, strict=True)
        return self._sum_entries(fold_op("add", [apply_op("mul", *pair) for pair in pairs]))

    def _sum_entries(self, operand: Operand) -> Operand:
        return reduce_axes("add", _materialize_operand(operand, self._axes), self._axes)


def _materialize_operand(operand: Operand, axes: Axes) -> Node:
    """Return `operand`, broadcast to `axes`, as a node that indexing and reduction do not recompute in parts."""
    operand = broadcast_to(operand, axes)
    assert isinstance(operand, Node)
    return Identity((operand,), get_axes(operand), operand.flags)
