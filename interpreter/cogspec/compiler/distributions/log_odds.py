"""Scores a binary response from its log odds, the canonical link of logistic regression.

That takes one exponential and one logarithm, half as many as the two probabilities do, and cannot underflow.
"""

import math

import numpy as np

from cogspec.compiler.distributions.base import LOG_ZERO, Operands, find_softmax_logits
from cogspec.compiler.distributions.discrete import Binomial
from cogspec.ir.axes import Axes, Axis, count_elements, get_shape
from cogspec.ir.builder import apply_op, make_constant, make_select, reduce_axis, replace_operands, substitute_axes
from cogspec.ir.node import Operand, merge_axes
from cogspec.ir.nodes.elementwise import Elementwise
from cogspec.ir.nodes.indexing import Broadcast, Gather
from cogspec.ir.nodes.reductions import Reduce

_MAX_FACTOR_COUNT = 1000  # each is at most 2, so their product can't overflow


class LogOddsBinomial(Binomial):
    """The log likelihood of a binomial response, and its derivatives, whose one argument is the log odds."""

    def build_loglik(self, arguments: Operands, statistics: Operands) -> Operand:
        logits, trial_count, odds = _build_terms(arguments[0], statistics)
        return apply_op("sub", logits, apply_op("mul", trial_count, apply_op("log", apply_op("add", 1, odds))))

    def build_total_loglik(self, log_odds: Operand, statistics: Operands, axis: Axis) -> Operand:
        """Return the sum of `build_loglik` along `axis`, if no pool has several trials.

        It multiplies the normalizers, and so takes one logarithm for many pools.
        """
        logits, trial_count, odds = _build_terms(log_odds, statistics)
        normalizers = apply_op("add", 1, apply_op("mul", trial_count, odds))
        chunk_axis, factor_axis = Axis("chunk", math.ceil(axis.size / _MAX_FACTOR_COUNT)), axis
        if chunk_axis.size > 1:
            factor_axis = Axis("factor", math.ceil(axis.size / chunk_axis.size))
            axes = chunk_axis, factor_axis
            pools = np.arange(count_elements(axes)).reshape(get_shape(axes))
            factors = substitute_axes(normalizers, {axis: make_constant(pools % axis.size, axes)})
            normalizers = make_select(make_constant(pools < axis.size, axes), [1, factors])
        logarithms = apply_op("log", reduce_axis("mul", normalizers, factor_axis))
        return apply_op("sub", reduce_axis("add", logits, axis), reduce_axis("add", logarithms, chunk_axis))

    def build_score_and_information(
        self, arguments: Operands, statistics: Operands, state_axes: Axes
    ) -> list[tuple[Operand, Operand]]:
        (successes, failures), odds = statistics, _build_lesser_odds(arguments[0])
        greater = apply_op("div", 1, apply_op("add", 1, odds))
        lesser, is_negative = apply_op("mul", odds, greater), apply_op("lt", arguments[0], 0)
        p, complement = make_select(is_negative, [greater, lesser]), make_select(is_negative, [lesser, greater])
        score = apply_op("sub", apply_op("mul", successes, complement), apply_op("mul", failures, p))
        return [(score, apply_op("mul", apply_op("add", successes, failures), apply_op("mul", lesser, greater)))]


def find_log_odds(probability: Operand, state_axis: Axis | None) -> Operand | None:
    """Return the log odds if `probability` is a logistic, or is a softmax along a `state_axis` of two states."""
    match probability:
        case Gather() if state_axis in probability.indexed_axes + merge_axes(probability.operands[1:]):
            return None
        case Gather(operands=(source, *indices)):
            log_odds = find_log_odds(source, state_axis)
            return None if log_odds is None else replace_operands(probability, [log_odds, *indices])
        case Broadcast(operands=(source,)):
            return find_log_odds(source, state_axis)
        case Elementwise(op="logistic", operands=(log_odds,)) if state_axis is None:
            return log_odds
    if state_axis is None or state_axis.size != 2 or (softmax := find_softmax_logits(probability)) is None:
        return None
    logits, total = softmax
    if total.axis is not state_axis:
        return None
    match logits:
        case Elementwise(op="sub", operands=(unshifted, Reduce() as maximum)) if maximum.axis is state_axis:
            logits = unshifted
    return apply_op("sub", substitute_axes(logits, {state_axis: 1}), substitute_axes(logits, {state_axis: 0}))


def _build_terms(log_odds: Operand, statistics: Operands) -> tuple[Operand, Operand, Operand]:
    """Return the sum of a pool's logits, its trial count, and the odds of the less probable response."""
    logits = [apply_op("mul", *pair) for pair in zip(statistics, _shift_logits(log_odds), strict=True)]
    return apply_op("add", *logits), apply_op("add", *statistics), _build_lesser_odds(log_odds)


def _shift_logits(log_odds: Operand) -> list[Operand]:
    """Return the logits of success and failure, the greater of which is 0.

    The order of the operands gives only the first a derivative at a tie, so that their difference has the right one.
    """
    logits = apply_op("min", log_odds, 0), apply_op("min", 0, apply_op("neg", log_odds))
    return [apply_op("max", logit, LOG_ZERO) for logit in logits]


def _build_lesser_odds(log_odds: Operand) -> Operand:
    return apply_op("exp", apply_op("add", *_shift_logits(log_odds)))
