"""A numeric domain with an unbounded exponent, in which nothing underflows or overflows.

Each number's significand and exponent are the real and imaginary parts of a complex number, so that numpy moves
them together. One scale for a whole table would not do: it flushes a state that later evidence makes probable.
"""

import math
from fractions import Fraction

import numpy as np

from cogspec.ir.domains import NumericDomain
from cogspec.ir.primitives import CANCELLATION_RTOL, PRIMITIVES, Op, compute_binomial_log_pmf, snap_to_zero
from cogspec.ir.special_functions import compute_log_normal_cdf
from cogspec.ir.types import Array, Number

_ZERO_EXPONENT = -1e300  # below the exponent of every nonzero number
_LOG_2 = math.log(2)


class ExtendedRangeDomain(NumericDomain):
    def __init__(self, cancellation_rtol: float) -> None:
        self._cancellation_rtol = cancellation_rtol

    def from_number(self, number: Number) -> Array:
        if isinstance(number, float):
            return self.from_float64(np.array([number]))
        exponent = number.numerator.bit_length() - number.denominator.bit_length()
        return _pack_number(np.array([float(number / Fraction(2) ** exponent)]), exponent)

    def from_float64(self, array: Array) -> Array:
        return _pack_number(array, 0)

    def to_float64(self, array: Array) -> Array:
        return _unpack_number(array, 0)

    def apply_op(self, op: Op, *operands: Array) -> Array:
        match op, operands:
            case "add", (a, b):
                return self._add_numbers(a, b)
            case "sub", (a, b):
                return self._add_numbers(a, _pack_number(-b.real, b.imag))
            case "neg" | "abs", (a,):
                return _pack_number(PRIMITIVES[op].evaluate(a.real), a.imag)
            case "mul" | "mul_no_nan" | "prob_mul", (a, b):
                product = PRIMITIVES["mul" if op == "mul" else "mul_no_nan"].evaluate(a.real, b.real)
                return _pack_number(product, a.imag + b.imag)
            case "div" | "prob_div", (a, b):
                return _pack_number(PRIMITIVES["div"].evaluate(a.real, b.real), a.imag - b.imag)
            case "eq" | "ne" | "lt" | "le", (a, b):
                return _pack_number(PRIMITIVES[op].evaluate(*_align_exponents(a, b)[:2]), 0)
            case "min" | "max", (a, b):
                left, right, _ = _align_exponents(a, b)
                return np.where((PRIMITIVES[op].evaluate(left, right) == left) | np.isnan(left), a, b)
            case "log", (a,):
                return _pack_number(_compute_log(a), 0)
            case "guard" | "check_probability", (a, *_):
                checked = self._apply_in_float64(op, operands)
                return np.where(checked == self.to_float64(a), a, _pack_number(checked, 0))
        result = self._apply_in_float64(op, operands)
        log_result = self._compute_log_result(op, operands)
        if log_result is None:
            return _pack_number(result, 0)
        is_extreme = (np.abs(log_result) > 600) | (op != "binomial") & (np.abs(operands[0].imag) > 900)
        return np.where(np.isfinite(log_result) & is_extreme, _compute_exp(log_result), _pack_number(result, 0))

    def _apply_in_float64(self, op: Op, operands: tuple[Array, ...]) -> Array:
        return PRIMITIVES[op].evaluate(*map(self.to_float64, operands))

    def _compute_log_result(self, op: Op, operands: tuple[Array, ...]) -> Array | None:
        """Return the logarithm of the result of `op`, or None if that result is always within float64's range."""
        floats = [self.to_float64(operand) for operand in operands]
        match op:
            case "exp":
                return floats[0]
            case "sqrt":
                return _compute_log(operands[0]) / 2
            case "pow":
                return np.asarray(_compute_log(operands[0]) * floats[1])
            case "logistic":
                return np.asarray(-np.logaddexp(0, -floats[0]))
            case "normal_cdf":
                return compute_log_normal_cdf(floats[0])
            case "binomial":
                return compute_binomial_log_pmf(*floats)
        return None

    def _add_numbers(self, a: Array, b: Array) -> Array:
        left, right, exponent = _align_exponents(a, b)
        return _pack_number(snap_to_zero(left + right, np.abs(left), self._cancellation_rtol), exponent)


def _pack_number(significand: Array, exponent: Array | int) -> Array:
    significand, shift = np.frexp(significand)
    packed = np.empty(np.broadcast(significand, exponent).shape, np.complex128)
    packed.real = significand
    packed.imag = np.where(significand == 0, _ZERO_EXPONENT, np.where(np.isfinite(significand), exponent + shift, 0))
    return packed


def _unpack_number(array: Array, exponent: Array | int) -> Array:
    """Return `array` divided by 2 ** `exponent`, as float64."""
    return np.asarray(np.ldexp(array.real, np.clip(array.imag - exponent, -2200, 2200).astype(np.intc)))


def _align_exponents(a: Array, b: Array) -> tuple[Array, Array, Array]:
    exponent = np.maximum(a.imag, b.imag)
    return _unpack_number(a, exponent), _unpack_number(b, exponent), exponent


def _compute_log(array: Array) -> Array:
    is_in_range = np.abs(array.imag) < 1000
    return np.where(is_in_range, np.log(_unpack_number(array, 0)), np.log(array.real) + array.imag * _LOG_2)


def _compute_exp(logarithm: Array) -> Array:
    exponent = np.floor(logarithm / _LOG_2)
    return _pack_number(np.exp2(logarithm / _LOG_2 - exponent), exponent)


EXTENDED_RANGE = ExtendedRangeDomain(CANCELLATION_RTOL)
