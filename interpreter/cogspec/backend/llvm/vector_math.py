"""The elementary functions that the `lower` rule of a primitive calls, under numpy's names.

LLVM would call the C library once per lane, so `exp` and `log` are inlined. Both are accurate to 2 ulps.
"""

import math
from collections.abc import Sequence
from functools import partial

from cogspec.backend.llvm.assembler import DOUBLES, INTEGERS, MASK, Assembler, Vector, format_vector

_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10  # Cody and Waite's split of log(2)
_ROUNDING_SHIFT = 1.5 * 2**52  # adding it rounds to an integer, which is left in the low bits
_EXPONENT_BIAS = 1023
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_EXP_COEFFICIENTS = [1 / math.factorial(degree) for degree in range(2, 14)]
_ATANH_COEFFICIENTS = [2 / degree for degree in range(3, 23, 2)]


class _Boolean(Vector):
    """A number that keeps the masks from which it was made, so that a selection can use those."""

    __slots__ = ("is_nan", "is_true")
    is_nan: Vector
    is_true: Vector


def where(condition: Vector, then: Vector | float, otherwise: Vector | float) -> Vector:
    options = f"{DOUBLES} {format_vector(then)}, {DOUBLES} {format_vector(otherwise)}"
    return Vector(condition.assembler, condition.assembler.emit_pure(f"select {MASK} {condition.register}, {options}"))


def isnan(value: Vector) -> Vector:
    return value.is_nan if isinstance(value, _Boolean) else value != value


def make_boolean(is_true: Vector, is_nan: Vector) -> Vector:
    """Return 1, 0 or NaN, from two masks."""
    result = _Boolean(is_true.assembler, where(is_nan, math.nan, where(is_true, 1, 0)).register)
    result.is_true, result.is_nan = is_true, is_nan
    return result


def select_option(selector: Vector, options: Sequence[Vector], may_be_nan: bool) -> Vector:
    """Return the one of `options` at the index `selector`, or NaN where that is NaN."""
    result = options[0]
    for index, option in enumerate(options[1:], 1):
        is_selected = selector.is_true if isinstance(selector, _Boolean) and index == 1 else selector == index
        result = where(is_selected, option, result)
    return where(isnan(selector), math.nan, result) if may_be_nan else result


def clip(value: Vector, low: float, high: float) -> Vector:
    """Return `value` limited to `low` and `high`. NaN stays NaN."""
    value = where(value < low, low, value)
    return where(value > high, high, value)


def sqrt(value: Vector) -> Vector:
    return Vector(value.assembler, value.assembler.emit_call("llvm.sqrt", DOUBLES, value.register))


def exp(value: Vector) -> Vector:
    """Return 2^k exp(r), where `value` = k log(2) + r, with a Taylor polynomial for exp(r)."""
    assembler, value = value.assembler, clip(value, -746, 710)
    shifted = _multiply_add(value, 1 / math.log(2), shift := _ROUNDING_SHIFT + 2 * _EXPONENT_BIAS)
    k = shifted - shift
    r = _multiply_add(k, -_LN2_LOW, _multiply_add(k, -_LN2_HIGH, value))
    result = 1 + _multiply_add(r * r, _evaluate_polynomial(_EXP_COEFFICIENTS, r), r)
    # The low bits are the sum of two biased exponents. With two factors, the result can be subnormal.
    first = _emit_integer_op(assembler, "lshr", total := _to_bits(shifted), 1)
    for exponent in (first, assembler.emit_pure(f"sub {INTEGERS} {total}, {first}")):
        result *= _from_bits(assembler, _emit_integer_op(assembler, "shl", exponent, 52))
    return result


def log(value: Vector) -> Vector:
    """Return k log(2) + log(1 + f), where the normal number `value` = 2^k (1 + f), by the series of 2 atanh."""
    assembler = value.assembler
    emit_integer_op = partial(_emit_integer_op, assembler)
    bits = emit_integer_op("add", _to_bits(value), 0x3FF0000000000000 - _SQRT_HALF_BITS)
    k = _from_bits(assembler, emit_integer_op("or", emit_integer_op("lshr", bits, 52), 0x4330000000000000)) - (
        2**52 + _EXPONENT_BIAS
    )
    f = _from_bits(assembler, emit_integer_op("add", emit_integer_op("and", bits, 2**52 - 1), _SQRT_HALF_BITS)) - 1
    s = f / (2 + f)
    correction = _multiply_add(
        s, _multiply_add(s * s, _evaluate_polynomial(_ATANH_COEFFICIENTS, s * s), -f), k * _LN2_LOW
    )
    result = _multiply_add(k, _LN2_HIGH, f + correction)
    return where(
        (value > 0) & (value < math.inf), result, where(value == 0, -math.inf, where(value < 0, math.nan, value))
    )


def call_libm(function: str, *operands: Vector) -> Vector:
    """Apply the C library's `function` to each lane of `operands`."""
    assembler = operands[0].assembler
    lanes = zip(*(assembler.extract_lanes(operand.register) for operand in operands), strict=True)
    return assembler.pack_lanes([assembler.emit_call(function, "double", *arguments) for arguments in lanes])


def _evaluate_polynomial(coefficients: Sequence[float], x: Vector) -> Vector:
    """Evaluate by Estrin's scheme, whose dependency chain is shorter than Horner's."""
    terms: list[Vector | float] = list(coefficients)
    while len(terms) > 1:
        pairs = [_multiply_add(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = [*pairs, *terms[2 * len(pairs) :]], x * x
    assert isinstance(terms[0], Vector)
    return terms[0]


def _multiply_add(x: Vector, factor: Vector | float, addend: Vector | float) -> Vector:
    return Vector(x.assembler, x.assembler.emit_call("llvm.fmuladd", DOUBLES, *map(format_vector, (x, factor, addend))))


def _emit_integer_op(assembler: Assembler, opcode: str, bits: str, constant: int) -> str:
    return assembler.emit_pure(f"{opcode} {INTEGERS} {bits}, splat (i64 {constant})")


def _to_bits(value: Vector) -> str:
    return value.assembler.emit_pure(f"bitcast {DOUBLES} {value.register} to {INTEGERS}")


def _from_bits(assembler: Assembler, bits: str) -> Vector:
    return Vector(assembler, assembler.emit_pure(f"bitcast {INTEGERS} {bits} to {DOUBLES}"))
