"""The elementwise primitives, each with its float value, native lowering, exact value, partial derivatives and range.

An undefined value is NaN. Every primitive propagates NaN, unless its comment says otherwise.
"""

import itertools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from cogspec.ir.special_functions import MIN_LOG_GAMMA, build_digamma, compute_log_gamma, compute_normal_cdf
from cogspec.ir.types import (
    BOOLEAN_RANGE,
    PROBABILITY_RANGE,
    REAL_RANGE,
    Array,
    Interval,
    Number,
    Rational,
    to_rational,
)

COMPARISON_RTOL = 1e-13  # numbers within this relative distance compare equal
CANCELLATION_RTOL = 2e-15  # a sum that cancels to within this fraction of its addends is zero
UNDERFLOW_THRESHOLD = 1e-250  # a smaller probability may have lost addends, and is recomputed in extended range
RARE_EVIDENCE_THRESHOLD = 1e-50
MAX_EXACT_BITS = 4096  # a longer rational is computed in floating point

type Op = Literal[
    "add", "sub", "sub_snap_to_zero", "neg", "mul", "mul_no_nan", "prob_mul", "div", "prob_div", "mod", "pow",
    "exp", "log", "sqrt", "logistic", "abs", "min", "max", "eq", "ne", "lt", "le", "and", "or", "not",
    "check_probability", "guard", "binomial", "floor", "round", "normal_cdf", "lgamma",
]  # fmt: skip

IDENTITIES: dict[Op, Number] = {"add": 0, "mul": 1, "and": 1, "or": 0, "min": math.inf, "max": -math.inf}


class Primitive(NamedTuple):
    evaluate: Callable[..., Array]
    lower: Callable[..., Any]  # (backend.llvm.vector_math, *operands): `evaluate` on vector registers
    evaluate_exact: Callable[..., Any] | None  # on rationals; returns None where the result is not rational
    partials: Callable[..., tuple[Any, ...]]  # (apply_op, result, *operands); an omitted trailing partial is 0
    infer_range: Callable[..., Interval] | None = None  # None if it is monotone in each operand
    preserves_integers: bool = False
    may_be_nan: bool = False  # for finite operands


def round_significand(values: Array) -> Array:
    """Round `values` to 13 significant digits, so that sorting groups values that compare equal."""
    significands, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(significands, 13), exponents))


def snap_to_zero(total: Array, magnitude: Array, rtol: float = CANCELLATION_RTOL) -> Array:
    """Return `total`, with 0 where it is within `rtol` times the `magnitude` of its addends."""
    return np.where(np.abs(total) < rtol * magnitude, 0.0, total)


def evaluate_exact(op: Op, operands: tuple[Number, ...]) -> Rational | None:
    """Return `op` of `operands` as a rational of at most `MAX_EXACT_BITS`, or None if there is none."""
    evaluate, rationals = PRIMITIVES[op].evaluate_exact, [to_rational(operand) for operand in operands]
    result: Rational | None = None if evaluate is None or None in rationals else evaluate(*rationals)
    if result is None or _count_bits(result) > MAX_EXACT_BITS:
        return None
    return int(result) if result.denominator == 1 else result


def infer_primitive_range(op: Op, operands: list[Interval]) -> Interval:
    primitive = PRIMITIVES[op]
    if primitive.infer_range:
        return primitive.infer_range(*operands)
    is_integer = primitive.preserves_integers and all(operand.is_integer for operand in operands)
    return _infer_monotone_range(primitive.evaluate, *operands)._replace(is_integer=is_integer)


def _infer_monotone_range(function: Callable[..., Array], *operands: Interval) -> Interval:
    corners = np.array(list(itertools.product(*(operand[:2] for operand in operands))), float)
    with np.errstate(all="ignore"):
        values = function(*corners.T).tolist()
    return REAL_RANGE if any(map(math.isnan, values)) else Interval(min(values), max(values))


def _infer_quotient_range(numerator: Interval, denominator: Interval) -> Interval:
    excludes_zero = denominator.low > 0 or denominator.high < 0
    return _infer_monotone_range(np.divide, numerator, denominator) if excludes_zero else REAL_RANGE


def _infer_power_range(base: Interval, exponent: Interval) -> Interval:
    if base.low < 0:
        return REAL_RANGE
    is_integer = base.is_integer and exponent.is_integer and exponent.low >= 0
    return _infer_monotone_range(np.power, base, exponent)._replace(is_integer=is_integer)


def _infer_remainder_range(dividend: Interval, divisor: Interval) -> Interval:
    is_integer = dividend.is_integer and divisor.is_integer
    return Interval(min(divisor.low, 0), max(divisor.high - is_integer, 0), is_integer)


def _count_bits(number: Rational) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def _compute_exact_power(base: Rational, exponent: Rational) -> Rational | None:
    integer = int(exponent)
    if integer != exponent or (base == 0 and integer < 0) or abs(integer) * (_count_bits(base) - 1) > MAX_EXACT_BITS:
        return None
    return Fraction(base) ** integer


def _compute_exact_binomial(successes: Rational, trial_count: Rational, probability: Rational) -> Rational | None:
    if not 0 <= successes <= trial_count:
        return 0
    if trial_count * _count_bits(probability) > MAX_EXACT_BITS:
        return None
    k, n, p = int(successes), int(trial_count), Fraction(probability)
    return math.comb(n, k) * p**k * (1 - p) ** (n - k)


def _compute_quotient(numerator: Array, denominator: Array) -> Array:
    quotient: Array = numerator / denominator
    return quotient if denominator.all() else np.where(denominator == 0, np.nan, quotient)


def _divide_probabilities(joint: Array, evidence: Array) -> Array:
    quotient: Array = joint / evidence
    if evidence.min() >= RARE_EVIDENCE_THRESHOLD:
        return quotient
    # Dividing by rare evidence can lift a joint probability that has underflowed back into float64's range.
    is_reliable = (evidence >= RARE_EVIDENCE_THRESHOLD) | (abs(joint) >= UNDERFLOW_THRESHOLD * RARE_EVIDENCE_THRESHOLD)
    return np.where(is_reliable & (evidence >= UNDERFLOW_THRESHOLD), quotient, np.nan)


def _subtract_and_snap(minuend: Array, subtrahend: Array) -> Array:
    """Subtract, so that 1 - 0.7 - 0.3 is exactly 0 but a tiny `subtrahend` is not lost."""
    difference = minuend - subtrahend
    return np.where(np.abs(difference) < np.minimum(CANCELLATION_RTOL, np.abs(subtrahend) / 2), 0.0, difference)


def _compute_remainder(dividend: Array, divisor: Array) -> Array:
    remainder = np.mod(dividend, divisor)
    distance = np.minimum(np.abs(remainder), np.abs(divisor - remainder))
    return np.where(distance < CANCELLATION_RTOL * np.abs(dividend) * (remainder % 1 > 0), 0.0, remainder)


def _compute_floor(value: Array) -> Array:
    """Round `value` down, unless it compares equal to the next integer, as 0.29 * 100 does."""
    floor = np.floor(value)
    return np.where((floor < value) & (floor + 1 - value <= COMPARISON_RTOL * np.abs(value)), floor + 1, floor)


def _compute_round(value: Array) -> Array:
    """Round `value` to the nearest integer, and a half away from zero."""
    magnitude = _compute_floor(np.abs(value) + 0.5)
    return np.where(np.floor(value) == value, value, np.where(value < 0, 0 - magnitude, magnitude))


def compute_exact_round(value: Rational) -> int:
    return math.floor(abs(Fraction(value)) + Fraction(1, 2)) * (-1 if value < 0 else 1)


def _compute_log(value: Array) -> Array:
    logarithm: Array = np.log(value)
    if value.min() >= UNDERFLOW_THRESHOLD:
        return logarithm
    return np.where((value > 0) & (value < UNDERFLOW_THRESHOLD), np.nan, logarithm)


def _compute_power(base: Array, exponent: Array) -> Array:
    power: Array = base**exponent
    if exponent.min() > 0:
        return power
    # numpy returns 1 for NaN ** 0 and 1 ** NaN, and infinity for 0 ** -1.
    return np.where(np.isnan(base) | np.isnan(exponent) | ((base == 0) & (exponent < 0)), np.nan, power)


def _multiply_no_nan(left: Array, right: Array) -> Array:
    product: Array = left * right
    return np.where((left == 0) | (right == 0), 0.0, product) if np.isnan(product.sum()) else product


def _check_probability(value: Array) -> Array:
    if value.min() >= 0 and value.max() <= 1:
        return value
    return np.where(np.abs(value - 0.5) <= 0.5 + COMPARISON_RTOL, np.clip(value, 0, 1), np.nan)


def compute_binomial_log_pmf(successes: Array, trial_count: Array, probability: Array) -> Array:
    failures = trial_count - successes
    total = compute_log_factorial(trial_count) - compute_log_factorial(successes) - compute_log_factorial(failures)
    total = total + _multiply_no_nan(successes, np.log(probability))
    total = total + _multiply_no_nan(failures, np.log1p(-probability))
    return np.asarray(np.where((successes < 0) | (failures < 0), -np.inf, total) + 0 * probability)  # propagates NaN


def compute_log_factorial(numbers: Array) -> Array:
    if numbers.size <= 64:  # finding the distinct numbers would cost more than it saves
        return np.array([math.lgamma(max(number, 0) + 1) for number in numbers.ravel().tolist()]).reshape(numbers.shape)
    distinct, codes = np.unique(np.maximum(numbers, 0), return_inverse=True)
    return np.array([math.lgamma(number + 1) for number in distinct.tolist()])[codes.reshape(numbers.shape)]


def _lower_sub_snap_to_zero(m: Any, a: Any, b: Any) -> Any:
    return m.where((abs(a - b) < CANCELLATION_RTOL) & (abs(a - b) < abs(b) / 2), 0, a - b)


def _lower_mul_no_nan(m: Any, a: Any, b: Any) -> Any:
    return m.where((a == 0) | (b == 0), 0, a * b)


def _lower_prob_div(m: Any, a: Any, b: Any) -> Any:
    is_reliable = (b >= RARE_EVIDENCE_THRESHOLD) | (abs(a) >= UNDERFLOW_THRESHOLD * RARE_EVIDENCE_THRESHOLD)
    return m.where(is_reliable & (b >= UNDERFLOW_THRESHOLD), a / b, math.nan)


def _lower_mod(m: Any, a: Any, b: Any) -> Any:
    r = m.call_libm("fmod", a, b)
    r = m.where((r < 0) & (b > 0) | (r > 0) & (b < 0), r + b, r)
    tolerance = CANCELLATION_RTOL * abs(a)
    return m.where(((abs(r) < tolerance) | (abs(b - r) < tolerance)) & (m.call_libm("floor", r) < r), 0, r)


def _lower_floor(m: Any, a: Any) -> Any:
    floor = m.call_libm("floor", a)
    return m.where((floor < a) & (floor + 1 - a <= COMPARISON_RTOL * abs(a)), floor + 1, floor)


def _lower_round(m: Any, a: Any) -> Any:
    magnitude = _lower_floor(m, abs(a) + 0.5)
    return m.where(m.call_libm("floor", a) == a, a, m.where(a < 0, 0 - magnitude, magnitude))


def _lower_binomial(m: Any, k: Any, n: Any, p: Any) -> Any:
    total = m.call_libm("lgamma", n + 1) - m.call_libm("lgamma", k + 1) - m.call_libm("lgamma", n - k + 1)
    total += _lower_mul_no_nan(m, k, m.call_libm("log", p))
    total += _lower_mul_no_nan(m, n - k, m.call_libm("log1p", -p))
    return m.exp(m.where((k < 0) | (n - k < 0), -math.inf, total) + 0 * p)


def _make_logical(
    evaluate: Callable[..., Array], lower: Callable[..., Any], evaluate_exact: Callable[..., Any]
) -> Primitive:
    """Return a Boolean primitive, which is piecewise constant and so has no nonzero partial."""
    return Primitive(evaluate, lower, evaluate_exact, lambda *_: (), lambda *_: BOOLEAN_RANGE)


def _make_rounding(
    evaluate: Callable[..., Array], lower: Callable[..., Any], evaluate_exact: Callable[..., Any]
) -> Primitive:
    """Return a nondecreasing step function with integer values."""

    def infer_range(operand: Interval) -> Interval:
        low, high, _ = _infer_monotone_range(evaluate, operand)
        return Interval(low, high, math.isfinite(high - low))

    return Primitive(evaluate, lower, evaluate_exact, lambda *_: (), infer_range)


def _make_comparison(from_sign: Callable[[Array], Array], compare: Callable[[Any, Any], Any]) -> Primitive:
    def compare_values(left: Array, right: Array) -> Array:
        difference = left - right
        is_close = (np.abs(difference) <= COMPARISON_RTOL * np.minimum(np.abs(left), np.abs(right))) | (left == right)
        return from_sign(np.where(is_close, 0.0, np.sign(difference)))

    def lower_comparison(m: Any, a: Any, b: Any) -> Any:
        is_close = (abs(a - b) <= COMPARISON_RTOL * m.where(abs(a) < abs(b), abs(a), abs(b))) | (a == b)
        difference = m.where(is_close, 0, a - b)
        return m.make_boolean(compare(difference, 0), m.isnan(difference))

    return _make_logical(compare_values, lower_comparison, compare)


_MULTIPLY = Primitive(
    np.multiply, lambda m, a, b: a * b, operator.mul, lambda f, y, a, b: (b, a), preserves_integers=True
)
_DIVIDE = Primitive(
    _compute_quotient,
    lambda m, a, b: m.where(b == 0, math.nan, a / b),
    lambda a, b: Fraction(a, b) if b else None,
    lambda f, y, a, b: (f("div", 1, b), f("neg", f("div", y, b))),
    _infer_quotient_range,
    may_be_nan=True,
)

PRIMITIVES: dict[Op, Primitive] = {
    "add": Primitive(np.add, lambda m, a, b: a + b, operator.add, lambda f, y, a, b: (1, 1), preserves_integers=True),
    "sub": Primitive(
        np.subtract, lambda m, a, b: a - b, operator.sub, lambda f, y, a, b: (1, -1), preserves_integers=True
    ),
    # The remainder of 1 after several parameters are subtracted.
    "sub_snap_to_zero": Primitive(
        _subtract_and_snap, _lower_sub_snap_to_zero, operator.sub, lambda f, y, a, b: (1, -1)
    ),
    "neg": Primitive(np.negative, lambda m, a: -a, operator.neg, lambda f, y, a: (-1,), preserves_integers=True),
    "mul": _MULTIPLY,
    # 0 times NaN or infinity is 0.
    "mul_no_nan": _MULTIPLY._replace(evaluate=_multiply_no_nan, lower=_lower_mul_no_nan),
    # `mul_no_nan` for probabilities. float64 omits the test, since a NaN output is recomputed in extended range.
    "prob_mul": _MULTIPLY,
    "div": _DIVIDE,
    # A joint probability divided by that of the evidence. NaN if the evidence may have underflowed.
    "prob_div": _DIVIDE._replace(evaluate=_divide_probabilities, lower=_lower_prob_div),
    "mod": Primitive(
        _compute_remainder,
        _lower_mod,
        lambda a, b: a % b if b else None,
        lambda f, y, a, b: (1, f("div", f("sub", y, a), b)),
        _infer_remainder_range,
        may_be_nan=True,
    ),
    "pow": Primitive(
        _compute_power,
        lambda m, a, b: m.where(m.isnan(a) | m.isnan(b) | (a == 0) & (b < 0), math.nan, m.call_libm("pow", a, b)),
        _compute_exact_power,
        lambda f, y, a, b: (
            f("mul_no_nan", b, f("pow", a, f("sub", b, 1))),
            f("mul_no_nan", f("mul", y, f("ne", a, 0)), f("log", a)),  # 0^b jumps at b = 0, where 0 is the limit
        ),
        _infer_power_range,
        may_be_nan=True,
    ),
    "exp": Primitive(np.exp, lambda m, a: m.exp(a), lambda a: None if a else 1, lambda f, y, a: (y,)),
    "log": Primitive(
        _compute_log,
        lambda m, a: m.where((a > 0) & (a < UNDERFLOW_THRESHOLD), math.nan, m.log(a)),
        lambda a: 0 if a == 1 else None,
        lambda f, y, a: (f("div", 1, a),),
        may_be_nan=True,
    ),
    "sqrt": Primitive(
        np.sqrt,
        lambda m, a: m.sqrt(a),
        lambda a: a if a in (0, 1) else None,
        lambda f, y, a: (f("div", 0.5, y),),
        may_be_nan=True,
    ),
    "logistic": Primitive(
        lambda a: 1 / (1 + np.exp(-a)),
        lambda m, a: 1 / (1 + m.exp(-a)),
        None,
        lambda f, y, a: (f("mul", y, f("logistic", f("neg", a))),),
    ),
    "normal_cdf": Primitive(
        compute_normal_cdf,
        lambda m, a: m.call_libm("erfc", a * -math.sqrt(0.5)) * 0.5,
        lambda a: None if a else Fraction(1, 2),
        lambda f, y, a: (f("div", f("exp", f("mul", -0.5, f("mul", a, a))), math.sqrt(math.tau)),),
    ),
    "lgamma": Primitive(
        compute_log_gamma,
        lambda m, a: m.where(a > 0, m.call_libm("lgamma", a), math.nan),
        lambda a: 0 if a in (1, 2) else None,
        lambda f, y, a: (build_digamma(f, a),),
        lambda a: Interval(MIN_LOG_GAMMA, math.inf),
        may_be_nan=True,
    ),
    "floor": _make_rounding(_compute_floor, _lower_floor, math.floor),
    "round": _make_rounding(_compute_round, _lower_round, compute_exact_round),
    "abs": Primitive(
        np.abs,
        lambda m, a: abs(a),
        abs,
        lambda f, y, a: (f("sub", f("lt", 0, a), f("lt", a, 0)),),
        lambda a: Interval(max(a.low, -a.high, 0), max(-a.low, a.high), a.is_integer),
    ),
    "min": Primitive(
        np.minimum,
        lambda m, a, b: m.where((a < b) | m.isnan(a), a, b),
        min,
        lambda f, y, a, b: (f("le", a, b), f("lt", b, a)),
        preserves_integers=True,
    ),
    "max": Primitive(
        np.maximum,
        lambda m, a, b: m.where((a > b) | m.isnan(a), a, b),
        max,
        lambda f, y, a, b: (f("le", b, a), f("lt", a, b)),
        preserves_integers=True,
    ),
    "eq": _make_comparison(lambda sign: 1 - np.abs(sign), operator.eq),
    "ne": _make_comparison(np.abs, operator.ne),
    "lt": _make_comparison(lambda sign: 0 - np.minimum(sign, 0), operator.lt),
    "le": _make_comparison(lambda sign: 1 - np.maximum(sign, 0), operator.le),
    # One operand can decide `and` and `or`, even if the other is NaN.
    "and": _make_logical(_multiply_no_nan, _lower_mul_no_nan, operator.mul),
    "or": _make_logical(
        lambda a, b: 1 - _multiply_no_nan(1 - a, 1 - b), lambda m, a, b: 1 - _lower_mul_no_nan(m, 1 - a, 1 - b), max
    ),
    "not": _make_logical(lambda a: 1 - a, lambda m, a: 1 - a, operator.not_),
    # The operand if it is in [0, 1], and otherwise NaN.
    "check_probability": Primitive(
        _check_probability,
        lambda m, a: m.where(abs(a - 0.5) <= 0.5 + COMPARISON_RTOL, m.clip(a, 0, 1), math.nan),
        lambda a: a if 0 <= a <= 1 else None,
        lambda f, y, a: (1,),
        lambda a: Interval(0, 1, a.is_integer),
        may_be_nan=True,
    ),
    # `value` where `condition` is 1, and otherwise NaN. The remaining operands are for the error message.
    "guard": Primitive(
        lambda value, condition, *reported: np.where(np.broadcast_arrays(condition, *reported)[0] == 1, value, np.nan),
        lambda m, value, condition, *reported: m.where(condition == 1, value, math.nan),
        lambda value, condition, *reported: value if condition else None,
        lambda f, y, *operands: (1,),
        lambda value, *others: value,
        may_be_nan=True,
    ),
    # The probability of k successes in n trials.
    "binomial": Primitive(
        lambda k, n, p: np.exp(compute_binomial_log_pmf(k, n, p)),
        _lower_binomial,
        _compute_exact_binomial,
        lambda f, y, k, n, p: (
            0,
            0,
            f("mul", n, f("sub", *(f("binomial", f("sub", k, j), f("sub", n, 1), p) for j in (1, 0)))),
        ),
        lambda *_: PROBABILITY_RANGE,
    ),
}
