"""The distribution of several responses in a row, each conditional on those before it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, NoReturn

import numpy as np

from cogspec.compiler.distributions.base import Arrays, Distribution, InformationTerm, Operands
from cogspec.compiler.distributions.discrete import Categorical, build_count_derivatives
from cogspec.ir.axes import Axes
from cogspec.ir.builder import fold_op
from cogspec.ir.node import Operand
from cogspec.ir.types import Array


class Component(NamedTuple):
    """One response, with an entry of `responses` and `trial_counts` for each table row."""

    distribution: Distribution
    argument_count: int
    responses: Array
    trial_counts: Array


class UnstackedCategorical(Categorical):
    """A categorical distribution with an argument and a statistic for each state, and so no state axis."""

    @property
    def statistic_count(self) -> int:  # type: ignore[override]
        return self.state_count

    def compute_statistics(self, pools: Array, pool_count: int, responses: Array, trial_counts: Array) -> list[Array]:
        [counts] = super().compute_statistics(pools, pool_count, responses, trial_counts)
        return list(counts.reshape(pool_count, -1).T)

    def build_loglik(self, arguments: Operands, statistics: Operands) -> Operand:
        build_term = super().build_loglik
        return fold_op("add", [build_term([p], [count]) for p, count in zip(arguments, statistics, strict=True)])

    def build_score_and_information(
        self, arguments: Operands, statistics: Operands, state_axes: Axes
    ) -> list[tuple[Operand, Operand]]:
        total = fold_op("add", statistics)
        return [build_count_derivatives(count, total, p) for p, count in zip(arguments, statistics, strict=True)]


class JointDistribution(Distribution):
    """Concatenates the arguments and statistics of `components`. Its response is the index of a row of theirs."""

    has_sufficient_statistics = False

    def __init__(self, components: Sequence[Component]) -> None:
        self._components = components

    @property
    def statistic_count(self) -> int:  # type: ignore[override]
        return sum(component.distribution.statistic_count for component in self._components)

    def compute_statistics(self, pools: Array, pool_count: int, responses: Array, trial_counts: Array) -> list[Array]:
        return [
            statistic
            for distribution, mask, *data in self._select_rows(responses)
            for statistic in distribution.compute_statistics(pools[mask], pool_count, *data)
        ]

    def compute_loglik_constants(self, responses: Array, trial_counts: Array) -> Array:
        constants = np.zeros(len(responses))
        for distribution, mask, *data in self._select_rows(responses):
            constants[mask] += distribution.compute_loglik_constants(*data)
        return constants

    def build_loglik(self, arguments: Operands, statistics: Operands) -> Operand:
        return fold_op("add", [part.build_loglik(arguments[a], statistics[s]) for part, a, s in self._list_slices()])

    def build_score_and_information(
        self, arguments: Operands, statistics: Operands, state_axes: Axes
    ) -> list[tuple[Operand, Operand]]:
        return [
            pair
            for part, a, s in self._list_slices()
            for pair in part.build_score_and_information(arguments[a], statistics[s], ())
        ]

    def build_information_terms(
        self, arguments: Operands, statistics: Operands, state_axes: Axes, jacobians: Operands
    ) -> list[InformationTerm]:
        return [
            term
            for part, a, s in self._list_slices()
            for term in part.build_information_terms(arguments[a], statistics[s], (), jacobians[a])
        ]

    def sample_responses(self, *_: object) -> NoReturn:
        raise NotImplementedError  # a closed-loop simulation samples each component in turn

    def compute_js_divergence(self, first: Arrays, second: Arrays) -> NoReturn:
        raise NotImplementedError

    def _select_rows(self, indices: Array) -> Iterator[tuple[Distribution, Array, Array, Array]]:
        """Yield each distribution, a mask of the rows at `indices` that have its response, and their data."""
        rows = indices.astype(np.intp)
        for distribution, _, responses, trial_counts in self._components:
            mask = ~np.isnan(responses[rows])
            yield distribution, mask, responses[rows[mask]], trial_counts[rows[mask]]

    def _list_slices(self) -> Iterator[tuple[Distribution, slice, slice]]:
        """Yield each distribution, with the slices of the arguments and of the statistics that belong to it."""
        distributions = [component.distribution for component in self._components]
        arguments = pairwise(accumulate((component.argument_count for component in self._components), initial=0))
        statistics = pairwise(accumulate((part.statistic_count for part in distributions), initial=0))
        for part, argument_ends, statistic_ends in zip(distributions, arguments, statistics, strict=True):
            yield part, slice(*argument_ends), slice(*statistic_ends)
