"""The general path of the fitter, which scores each row from a log density and differentiates it."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
lazy from numpy.random import default_rng

from cogspec.compiler.distributions.base import Arrays, Distribution, InformationTerm, Operands
from cogspec.errors import UnsupportedError
from cogspec.ir import builder
from cogspec.ir.axes import Axes
from cogspec.ir.builder import apply_op, fold_op, make_parameter
from cogspec.ir.node import Node, Operand
from cogspec.ir.traversal import get_node_operands, sort_topologically
from cogspec.ir.types import Array
lazy from cogspec.ir.derivatives import build_gradients

PLACEHOLDER_RESPONSE = 0.5  # for a pool without a response; every log density is finite here

_DEVIANCE_SAMPLE_SIZE, _MIN_DRAW_COUNT = 20_000, 8  # draws for all rows, and for each
_MAX_LOG_RATIO = 50


class RowwiseDistribution(Distribution):
    """A family that defines `build_log_density`, `build_information`, `sample_responses` and `compute_mean`.

    Each row is a pool. Its statistics are a count, which is 0 for padding or a held-out row, and the response.
    """

    statistic_count: ClassVar[int] = 2
    is_discrete = False
    has_sufficient_statistics = False

    @abstractmethod
    def build_information(self, arguments: Operands) -> list[list[Operand]]: ...

    def compute_statistics(self, pools: Array, pool_count: int, responses: Array, trial_counts: Array) -> list[Array]:
        return scatter_responses(pools, pool_count, responses)

    def build_loglik(self, arguments: Operands, statistics: Operands) -> Operand:
        count, response = statistics
        return apply_op("mul", count, self.build_log_density(response, arguments))

    def build_score_and_information(
        self, arguments: Operands, statistics: Operands, state_axes: Axes
    ) -> list[tuple[Operand, Operand]]:
        (count, response), matrix = statistics, self.build_information(arguments)
        return [
            (apply_op("mul", count, score), apply_op("mul", count, matrix[index][index]))
            for index, score in enumerate(build_density_scores(self, response, arguments))
        ]

    def build_information_terms(
        self, arguments: Operands, statistics: Operands, state_axes: Axes, jacobians: Operands
    ) -> list[InformationTerm]:
        """Return a term for each pivot of the LDL decomposition of `build_information`."""
        matrix, terms = self.build_information(arguments), []
        for index, pivot_row in enumerate(matrix):
            pivot, products = apply_op("max", pivot_row[index], 1e-300), [jacobians[index]]
            for row in range(index + 1, len(matrix)):
                if isinstance(entry := matrix[row][index], Node) or entry:
                    multiplier = apply_op("div", entry, pivot)
                    products.append(apply_op("mul", multiplier, jacobians[row]))
                    for column in range(index + 1, row + 1):
                        update = apply_op("mul", multiplier, matrix[column][index])
                        matrix[row][column] = apply_op("sub", matrix[row][column], update)
            terms.append(InformationTerm(fold_op("add", products), apply_op("mul", statistics[0], pivot)))
        return terms

    def compute_deviances(self, true_arguments: Arrays, arguments: Arrays, trial_counts: Array) -> Array:
        """Estimate the divergence as the mean of r - 1 - log r, for the likelihood ratio r of seeded draws.

        Each term is non-negative, and is 0 if the distributions are equal.
        """
        row_count, deviances = len(trial_counts), np.full(len(trial_counts), np.nan)
        if not len(rows := np.flatnonzero(np.isfinite(np.array(true_arguments)).all(axis=0))):
            return deviances
        repeated = rows.repeat(max(_DEVIANCE_SAMPLE_SIZE // row_count, _MIN_DRAW_COUNT))
        true_arguments, arguments = ([array[repeated] for array in side] for side in (true_arguments, arguments))
        responses = self.sample_responses(true_arguments, trial_counts[repeated], default_rng(0))
        statistics = self.compute_statistics(np.arange(len(repeated)), len(repeated), responses, trial_counts[repeated])
        with np.errstate(all="ignore"):
            log_ratios = self.compute_loglik(arguments, statistics) - self.compute_loglik(true_arguments, statistics)
            log_ratios = np.minimum(log_ratios, _MAX_LOG_RATIO)
            deviances[rows] = 2 * (np.expm1(log_ratios) - log_ratios).reshape(len(rows), -1).mean(axis=1)
        return deviances

    def compute_js_divergence(self, first: Arrays, second: Arrays) -> Array:
        raise UnsupportedError(None, "`design` needs a `normal` or `lognormal` response, or one with finite states")


def scatter_responses(pools: Array, pool_count: int, responses: Array) -> list[Array]:
    """Return the count and the response of each pool, given the distinct `pools` of `responses`."""
    counts, values = np.zeros(pool_count), np.full(pool_count, PLACEHOLDER_RESPONSE)
    counts[pools], values[pools] = 1, responses
    return [counts, values]


def build_density_scores(distribution: Distribution, response: Operand, arguments: Operands) -> list[Operand]:
    """Return the partial derivative of the log density at `response` with respect to each of `arguments`.

    The arguments may be constant or depend on each other, so placeholders are differentiated and then replaced.
    """
    placeholders = [make_parameter("argument", -np.inf, np.inf) for _ in (response, *arguments)]
    scores = build_gradients(distribution.build_log_density(placeholders[0], placeholders[1:]), placeholders[1:])
    replacements: dict[Operand, Operand] = dict(zip(placeholders, (response, *arguments), strict=True))

    def replace_operand(operand: Operand) -> Operand:
        return replacements.get(operand, operand)

    for node in sort_topologically(scores, get_node_operands):
        if node.operands:
            replacements[node] = builder.replace_operands(node, list(map(replace_operand, node.operands)))
    return list(map(replace_operand, scores))
