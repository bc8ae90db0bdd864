"""Elaborates the bivariate statistics `correlation` (Pearson), `rank_correlation` (Spearman) and `rmse`."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cogspec.compiler.elaboration.context import Frame
from cogspec.compiler.elaboration.grouped_reductions import elaborate_over_clause
from cogspec.compiler.elaboration.reductions import MaskedValues, build_reduction
from cogspec.compiler.elaboration.rounding import estimate_magnitude
from cogspec.compiler.semantics.coercion import to_numeric
from cogspec.compiler.semantics.values import Value
from cogspec.errors import DomainError, Span, SpecTypeError
from cogspec.ir.axis_mapping import flatten_axes
from cogspec.ir.builder import apply_op, make_rank, substitute_axes
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import NON_CONSTANT, ErrorSite, Node, Operand, get_flags, is_random
from cogspec.ir.primitives import COMPARISON_RTOL
from cogspec.syntax import ast

type _Mean = Callable[[Operand], Operand]


def elaborate_statistic(frame: Frame, node: ast.Call) -> Value:
    name = node.function.span.text
    if node.over is None:
        raise SpecTypeError(node.span, f"`{name}` needs an `over` clause, as in `{name}(model, d.rating over d)`")
    values, axes, mask, skipped_mask = elaborate_over_clause(frame, node, ["a", "b"], to_numeric)
    if any(map(is_random, values)):
        message = f"`{name}` takes numbers, not random variables"
        raise SpecTypeError(node.span, message, "Use `P(...)` or `expect(...)`.")

    def build_mean(operand: Operand) -> Operand:
        return build_reduction("mean", [MaskedValues(operand, axes, mask)], node.span)

    if name == "rmse":
        result = apply_op("sqrt", build_mean(apply_op("pow", apply_op("sub", *values), 2)))
    else:
        samples = [(value, _bound_rounding_error(value)) for value in values]
        has_variance = apply_op("and", *(_build_variance_test(value, error, build_mean) for value, error in samples))
        if name == "rank_correlation":
            # Snap values within rounding error of 0, so that they tie.
            values = [apply_op("mul", value, apply_op("le", error, apply_op("abs", value))) for value, error in samples]
            axis, substitution = flatten_axes(axes)
            axes, mask = (axis,), substitute_axes(mask, substitution)
            values = [make_rank(substitute_axes(value, substitution), mask, axis) for value in values]
        result = _build_correlation(values, has_variance, build_mean, node.span)
    count = 0 if get_flags(skipped_mask) & NON_CONSTANT else int(np.nansum(evaluate_constant(skipped_mask)))
    if count and isinstance(result, Node):
        frame.state.notes[result] = f"`{name}` skipped {count:,} row{'s' * (count != 1)} with a missing value."
    return result


def _bound_rounding_error(value: Operand) -> Operand:
    """Return a bound on the rounding error of `value`, or 0 where it is infinite."""
    magnitude = estimate_magnitude(value)
    return apply_op("mul_no_nan", apply_op("lt", magnitude, math.inf), apply_op("mul", COMPARISON_RTOL, magnitude))


def _build_variance_test(value: Operand, rounding_error: Operand, build_mean: _Mean) -> Operand:
    """Return whether the standard deviation of `value` exceeds the mean of `rounding_error`."""
    finite = apply_op("mul_no_nan", apply_op("lt", apply_op("abs", value), math.inf), value)  # infinities can be ranked
    deviation = apply_op("sub", finite, build_mean(finite))
    squared_error = apply_op("pow", build_mean(rounding_error), 2)
    has_variance = apply_op("lt", squared_error, build_mean(apply_op("mul", deviation, deviation)))
    return apply_op("or", has_variance, apply_op("lt", 0, build_mean(apply_op("ne", finite, value))))


def _build_correlation(values: Sequence[Operand], has_variance: Operand, build_mean: _Mean, span: Span) -> Operand:
    """Return Pearson's r of the two `values`, which is NaN unless `has_variance` holds."""
    message = "the correlation is undefined, as one argument has zero variance, up to rounding error"
    make_error = ErrorSite(span, lambda *_: DomainError(span, message))
    deviations = [apply_op("sub", value, build_mean(value)) for value in values]
    variances = [build_mean(apply_op("mul", deviation, deviation)) for deviation in deviations]
    covariance = build_mean(apply_op("mul", *deviations))
    ratio = apply_op("div", covariance, apply_op("sqrt", apply_op("mul", *variances)), make_error=make_error)
    return apply_op("guard", ratio, has_variance, make_error=make_error)
