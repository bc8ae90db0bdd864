"""Discrete distributions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
lazy from numpy.random import Generator

from cogspec.compiler.distributions.base import (
    Arrays,
    Distribution,
    DistributionParameter,
    Operands,
    build_log_probability,
    clip_logarithms,
)
from cogspec.ir.axes import Axes, Axis
from cogspec.ir.builder import apply_op, fold_op, make_iota, reduce_axes, stack_operands
from cogspec.ir.complement import build_complement, find_stable_complement
from cogspec.ir.node import Operand
from cogspec.ir.primitives import compute_log_factorial
from cogspec.ir.types import Array


class Binomial(Distribution):
    """The number of successes. Its auxiliary argument is 1 - p, where that has a numerically stable form."""

    parameters = (DistributionParameter("p", "probability"),)
    has_trial_count = True
    statistic_count = 2
    support_hint = "For a proportion or a rating, use `normal`."

    def enumerate_support(self, max_trial_count: int) -> Sequence[int]:
        return range(max_trial_count + 1)

    def is_in_support(self, responses: Array, trial_counts: Array) -> Array:
        return np.asarray((responses >= 0) & (responses <= trial_counts) & (np.floor(responses) == responses))

    def describe_support(self, trial_count: float) -> str:
        return f"a count from 0 to {trial_count:g}"

    def build_pmf(self, state_axis: Axis, arguments: Sequence[Operand], trial_count: Operand) -> Operand:
        return apply_op("binomial", make_iota(state_axis), trial_count, arguments[0])

    def build_auxiliary_arguments(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [] if (complement := find_stable_complement(arguments[0])) is None else [complement]

    def sample_responses(self, arguments: Arrays, trial_counts: Array, rng: Generator) -> Array:
        return np.asarray(rng.binomial(trial_counts.astype(np.int64), np.clip(arguments[0], 0, 1)), float)

    def compute_statistics(self, pools: Array, pool_count: int, responses: Array, trial_counts: Array) -> list[Array]:
        return [np.bincount(pools, responses, pool_count), np.bincount(pools, trial_counts - responses, pool_count)]

    def compute_expected_statistics(
        self, pools: Array, pool_count: int, arguments: Arrays, trial_counts: Array
    ) -> list[Array]:
        return [np.bincount(pools, trial_counts * p, pool_count) for p in _append_complement(arguments)]

    def count_effective_observations(self, arguments: Arrays, trial_counts: Array) -> Array:
        return np.asarray(2 * trial_counts * np.minimum(*_append_complement(arguments)))

    def compute_loglik_constants(self, responses: Array, trial_counts: Array) -> Array:
        log_ratio: Array = compute_log_factorial(trial_counts) - compute_log_factorial(responses)
        return np.asarray(log_ratio - compute_log_factorial(trial_counts - responses))

    def build_loglik(self, arguments: Operands, statistics: Operands) -> Operand:
        pairs = zip(statistics, _build_probabilities(arguments), strict=True)
        return fold_op("add", [apply_op("mul", count, build_log_probability(p)) for count, p in pairs])

    def factorize_loglik(self, arguments: Arrays, statistics: Arrays) -> list[tuple[Array, Array]]:
        pairs = zip(statistics, _append_complement(arguments), strict=True)
        return [(count, clip_logarithms(np.log(probability))) for count, probability in pairs]

    def build_score_and_information(
        self, arguments: Operands, statistics: Operands, state_axes: Axes
    ) -> list[tuple[Operand, Operand]]:
        pairs = zip(statistics, _build_probabilities(arguments), strict=True)
        success, failure = (build_count_derivatives(count, fold_op("add", statistics), p) for count, p in pairs)
        if len(arguments) == 1:
            return [(apply_op("sub", success[0], failure[0]), apply_op("add", success[1], failure[1]))]
        return [success, failure]

    def compute_js_divergence(self, first: Arrays, second: Arrays) -> Array:
        return _compute_js_divergence(*(np.stack(_append_complement(side), axis=-1) for side in (first, second)))


class Bernoulli(Binomial):
    """A binomial distribution with one trial, whose states are false and true."""

    has_trial_count = False

    def build_pmf(self, state_axis: Axis, arguments: Sequence[Operand], trial_count: Operand) -> Operand:
        return stack_operands(state_axis, [build_complement(arguments[0]), arguments[0]])

    def get_response_distribution(self) -> Distribution:
        return Binomial()


@dataclass(frozen=True)
class Categorical(Distribution):
    """An index below `state_count`. Its one argument is the pmf, with the states as its last dimension.

    Its statistics have an entry for each state of each pool. A subclass that computes the pmf from its own
    `parameters` overrides only `build_pmf`, since the fitter is given that pmf.
    """

    state_count: int

    def enumerate_support(self, max_trial_count: int) -> Sequence[int]:
        return range(self.state_count)

    def build_pmf(self, state_axis: Axis, arguments: Sequence[Operand], trial_count: Operand) -> Operand:
        return arguments[0]

    def sample_responses(self, arguments: Arrays, trial_counts: Array, rng: Generator) -> Array:
        cdf = arguments[0].cumsum(axis=-1)
        return np.asarray((cdf <= rng.random((len(cdf), 1)) * cdf[:, -1:]).sum(axis=-1), float)

    def compute_statistics(self, pools: Array, pool_count: int, responses: Array, trial_counts: Array) -> list[Array]:
        entries = pools * self.state_count + responses.astype(np.intp)
        counts = np.bincount(entries, minlength=pool_count * self.state_count)
        return [counts.astype(float)]

    def compute_expected_statistics(
        self, pools: Array, pool_count: int, arguments: Arrays, trial_counts: Array
    ) -> list[Array]:
        entries = (pools[:, None] * self.state_count + np.arange(self.state_count)).ravel()
        return [np.bincount(entries, arguments[0].ravel(), pool_count * self.state_count)]

    def count_effective_observations(self, arguments: Arrays, trial_counts: Array) -> Array:
        return np.asarray(2 * (1 - arguments[0].max(axis=-1)))

    def build_loglik(self, arguments: Operands, statistics: Operands) -> Operand:
        return apply_op("mul", statistics[0], build_log_probability(arguments[0]))

    def factorize_loglik(self, arguments: Arrays, statistics: Arrays) -> list[tuple[Array, Array]]:
        return [(statistics[0], clip_logarithms(np.log(arguments[0])))]

    def build_score_and_information(
        self, arguments: Operands, statistics: Operands, state_axes: Axes
    ) -> list[tuple[Operand, Operand]]:
        return [build_count_derivatives(statistics[0], reduce_axes("add", statistics[0], state_axes), arguments[0])]

    def compute_js_divergence(self, first: Arrays, second: Arrays) -> Array:
        return _compute_js_divergence(first[0], second[0])


class Ordinal(Categorical):
    """The cumulative logit model. Its arguments are the predictor, and then the cut points in increasing order."""

    def build_pmf(self, state_axis: Axis, arguments: Sequence[Operand], trial_count: Operand) -> Operand:
        """Write each difference of two logistics as a product, which is accurate in both tails."""
        predictor, *cuts = arguments
        below = [apply_op("logistic", apply_op("sub", cut, predictor)) for cut in cuts]
        above = [apply_op("logistic", apply_op("sub", predictor, cut)) for cut in cuts]
        gaps = [
            apply_op("sub", 1, apply_op("exp", apply_op("min", apply_op("sub", *pair), 0))) for pair in pairwise(cuts)
        ]
        interior = [fold_op("mul", factors) for factors in zip(above, below[1:], gaps, strict=False)]
        return stack_operands(state_axis, [below[0], *interior, above[-1]])


def _append_complement(arguments: Arrays) -> Arrays:
    return arguments if len(arguments) == 2 else (arguments[0], 1 - arguments[0])


def _build_probabilities(arguments: Operands) -> Operands:
    return arguments if len(arguments) == 2 else (arguments[0], apply_op("sub", 1, arguments[0]))


def build_count_derivatives(count: Operand, total: Operand, probability: Operand) -> tuple[Operand, Operand]:
    """Return the score and the information of `probability`, for a state that has `count` of `total` responses.

    Both are finite, so that their product with a derivative of 0 is 0.
    """
    reciprocal = apply_op("div", 1, apply_op("max", probability, 1e-150))
    return apply_op("mul", count, reciprocal), apply_op("mul", total, reciprocal)


def _compute_js_divergence(first_pmf: Array, second_pmf: Array) -> Array:
    def compute_entropy(pmf: Array) -> Array:
        terms: Array = pmf * np.log2(pmf + (pmf == 0))
        return np.asarray(-terms.sum(axis=-1))

    mean_entropy = (compute_entropy(first_pmf) + compute_entropy(second_pmf)) / 2
    return np.asarray(np.maximum(compute_entropy((first_pmf + second_pmf) / 2) - mean_entropy, 0))
