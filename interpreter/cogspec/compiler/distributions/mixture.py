"""Finite mixtures of distributions whose support is infinite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
lazy from numpy.random import Generator

from cogspec.compiler.distributions.base import (
    LOG_ZERO,
    Arrays,
    Distribution,
    DistributionParameter,
    InformationTerm,
    Operands,
)
from cogspec.compiler.distributions.discrete import Categorical
from cogspec.compiler.distributions.rowwise import RowwiseDistribution, build_density_scores, scatter_responses
from cogspec.ir.axes import Axes
from cogspec.ir.builder import apply_op as op
from cogspec.ir.builder import fold_op
from cogspec.ir.node import Operand
from cogspec.ir.types import Array

_WEIGHT = DistributionParameter("weight", "probability")
_MIN_WEIGHT = 1e-150
_MAX_LOG_RATIO = 150  # of a component's density to the mixture's, so that the square of a score is finite
_MAX_SQUARED_SCORE = 16  # in units of the Fisher information of the components


@dataclass(frozen=True)
class Mixture(RowwiseDistribution):
    """Its arguments are the weight of each of `components`, followed by the arguments of each.

    Its statistics are each row's count, followed by the count and the response of each component. That count is 0
    outside the component's support.
    """

    components: tuple[Distribution, ...]

    def __post_init__(self) -> None:
        parameters = [parameter for component in self.components for parameter in component.parameters]
        vars(self).update(
            parameters=(*[_WEIGHT] * len(self.components), *parameters),
            statistic_count=1 + 2 * len(self.components),
            is_discrete=self.components[0].is_discrete,
        )

    def is_in_support(self, responses: Array, trial_counts: Array) -> Array:
        return np.asarray(np.any([part.is_in_support(responses, trial_counts) for part in self.components], axis=0))

    def describe_support(self, trial_count: float) -> str:
        return ", or ".join(dict.fromkeys(part.describe_support(trial_count) for part in self.components))

    def sample_responses(self, arguments: Arrays, trial_counts: Array, rng: Generator) -> Array:
        weights = np.column_stack(arguments[: len(self.components)])
        indices = Categorical(len(self.components)).sample_responses([weights], trial_counts, rng).astype(np.intp)
        draws = [part.sample_responses(own, trial_counts, rng) for part, _, own in self._split_arguments(arguments)]
        return np.asarray(np.array(draws)[indices, np.arange(len(indices))])

    def compute_mean(self, arguments: Arrays) -> Array:
        return np.asarray(
            sum(weight * part.compute_mean(own) for part, weight, own in self._split_arguments(arguments))
        )

    def compute_statistics(self, pools: Array, pool_count: int, responses: Array, trial_counts: Array) -> list[Array]:
        statistics = scatter_responses(pools, pool_count, responses)[:1]
        for component in self.components:
            mask = component.is_in_support(responses, trial_counts)
            statistics += scatter_responses(pools[mask], pool_count, responses[mask])
        return statistics

    def build_loglik(self, arguments: Operands, statistics: Operands) -> Operand:
        return op("mul", statistics[0], self._build_log_terms(arguments, statistics)[0])

    def build_information(self, arguments: Operands) -> list[list[Operand]]:
        raise NotImplementedError  # it has no closed form

    def build_score_and_information(
        self, arguments: Operands, statistics: Operands, state_axes: Axes
    ) -> list[tuple[Operand, Operand]]:
        return [(score, op("mul", score, score)) for score in self._build_scores(arguments, statistics)]

    def build_information_terms(
        self, arguments: Operands, statistics: Operands, state_axes: Axes, jacobians: Operands
    ) -> list[InformationTerm]:
        """Return the outer product of each row's score (BHHH), scaled down where that score is extreme.

        Far from a maximum, the unscaled product exceeds the curvature by orders of magnitude, and steps stall.
        """
        scores = self._build_scores(arguments, statistics)
        squares: list[Operand] = [_MAX_SQUARED_SCORE]
        for (component, weight, own), (_, weight_score, own_scores) in zip(
            self._split_arguments(arguments), self._split_arguments(scores), strict=True
        ):
            squares.append(op("mul", op("mul", weight_score, weight_score), op("mul", weight, weight)))
            for score, row in zip(own_scores, component.build_information(own), strict=True):
                squares.append(op("div", op("mul", score, score), op("max", row[-1], 1e-300)))
        direction = fold_op("add", [op("mul", *pair) for pair in zip(scores, jacobians, strict=True)])
        return [InformationTerm(direction, op("div", _MAX_SQUARED_SCORE, fold_op("max", squares)))]

    def _build_scores(self, arguments: Operands, statistics: Operands) -> list[Operand]:
        total, log_densities, log_terms = self._build_log_terms(arguments, statistics)
        scores = [
            op("mul", statistics[0], op("exp", op("min", op("sub", log_density, total), _MAX_LOG_RATIO)))
            for log_density in log_densities
        ]
        parts = zip(self._split_arguments(arguments), log_terms, statistics[2::2], strict=True)
        for (component, _, own), log_term, response in parts:
            responsibility = op("mul", statistics[0], op("exp", op("sub", log_term, total)))
            scores += [op("mul", responsibility, score) for score in build_density_scores(component, response, own)]
        return scores

    def _build_log_terms(self, arguments: Operands, statistics: Operands) -> tuple[Operand, Operands, Operands]:
        """Return the log density of the mixture, that of each component, and each with its log weight added."""
        log_densities, log_terms = [], []
        parts = zip(self._split_arguments(arguments), statistics[1::2], statistics[2::2], strict=True)
        for (component, weight, own), count, response in parts:
            penalty = op("mul", op("sub", statistics[0], count), LOG_ZERO)
            log_densities.append(op("add", component.build_log_density(response, own), penalty))
            log_weight = op("add", op("log", op("max", weight, _MIN_WEIGHT)), op("mul", op("le", weight, 0), LOG_ZERO))
            log_terms.append(op("add", log_densities[-1], log_weight))
        shift = fold_op("max", log_terms)
        total = fold_op("add", [op("exp", op("sub", term, shift)) for term in log_terms])
        return op("add", shift, op("log", total)), log_densities, log_terms

    def _split_arguments[T](self, arguments: Sequence[T]) -> Iterator[tuple[Distribution, T, Sequence[T]]]:
        """Yield each component with its weight and its own arguments."""
        start = len(self.components)
        for component, weight in zip(self.components, arguments, strict=False):
            yield component, weight, arguments[start : (start := start + len(component.parameters))]
