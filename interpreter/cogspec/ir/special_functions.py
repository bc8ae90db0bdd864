"""The normal distribution function, and the log-gamma function with its derivatives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cogspec.ir.types import Array

MIN_LOG_GAMMA = -0.1215  # a lower bound; the minimum is near 1.4616

_MAX_LOG_GAMMA_ARGUMENT = 2.5e305  # `math.lgamma` raises an error where its result overflows
_DIGAMMA_SHIFT = 10
_DIGAMMA_COEFFICIENTS = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)  # B(2k) / 2k
_ASYMPTOTIC_THRESHOLD = -30


def compute_normal_cdf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erfc, [float])(x * -math.sqrt(0.5)) / 2)


def compute_log_normal_cdf(x: Array) -> Array:
    """Return log Φ(`x`), by the asymptotic series of Mills' ratio in the lower tail, where Φ underflows."""
    series = np.polyval([10395, -945, 105, -15, 3, -1, 1], 1 / (x * x))
    tail = np.log(series / -x) - (x * x + math.log(math.tau)) / 2
    return np.where(x < _ASYMPTOTIC_THRESHOLD, tail, np.log(compute_normal_cdf(x)))


def compute_log_gamma(x: Array) -> Array:
    """Return log Γ(`x`), or NaN unless `x` is positive."""
    arguments = np.where(x > 0, np.where(x > _MAX_LOG_GAMMA_ARGUMENT, np.inf, x), np.nan)
    return np.asarray(np.vectorize(math.lgamma, [float])(arguments))


def build_digamma(apply_op: Callable[..., Any], x: Any) -> Any:
    """Return ψ(`x`) for `x` > 0 in terms of the primitives that `apply_op` applies, so that it is differentiable.

    The recurrence ψ(x) = ψ(x + 1) - 1 / x shifts `x` to where the asymptotic series is accurate to 1e-15.
    """
    shifted = apply_op("add", x, _DIGAMMA_SHIFT)
    inverse_square, series = apply_op("div", 1, apply_op("mul", shifted, shifted)), 0
    for coefficient in reversed(_DIGAMMA_COEFFICIENTS):
        series = apply_op("mul", apply_op("add", series, coefficient), inverse_square)
    result = apply_op("sub", apply_op("log", shifted), apply_op("add", series, apply_op("div", 0.5, shifted)))
    for offset in range(_DIGAMMA_SHIFT):
        result = apply_op("sub", result, apply_op("div", 1, apply_op("add", x, offset)))
    return result


def build_trigamma(apply_op: Callable[..., Any], x: Any) -> Any:
    """Return ψ′(`x`) for `x` > 0, by differentiating each term of `build_digamma`."""
    inverse = apply_op("div", 1, apply_op("add", x, _DIGAMMA_SHIFT))
    inverse_square, series = apply_op("mul", inverse, inverse), 0
    for order, coefficient in reversed(list(enumerate(_DIGAMMA_COEFFICIENTS, 1))):
        series = apply_op("mul", apply_op("add", series, 2 * order * coefficient), inverse_square)
    result = apply_op("mul", inverse, apply_op("add", apply_op("add", series, 1), apply_op("div", inverse, 2)))
    for offset in range(_DIGAMMA_SHIFT):
        shifted = apply_op("add", x, offset)
        result = apply_op("add", result, apply_op("div", 1, apply_op("mul", shifted, shifted)))
    return result
