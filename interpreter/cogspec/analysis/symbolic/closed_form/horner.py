"""Multivariate Horner form, which recovers `1 - (1 - b)*(1 - w)` from any equal polynomial."""

from collections.abc import Iterator
from fractions import Fraction
from math import lcm

from cogspec.analysis.symbolic.closed_form.expressions import Expression, ExpressionBuilder
from cogspec.analysis.symbolic.polynomials import Polynomial, divide_by_boundary, get_ring, get_variables

_MAX_SIZE = 120
_MAX_DEGREE = 40
_MAX_TERMS = 16
_MIN_RING_SIZE = 8  # creating a ring takes about a millisecond, so small expressions share one


class _TooManyTermsError(Exception):
    pass


def to_horner_form(expression: Expression, builder: ExpressionBuilder) -> Expression:
    """Expand `expression` and nest it again. Return it unchanged if it is too large to expand."""
    if expression.size > _MAX_SIZE or expression.degree > _MAX_DEGREE:
        return expression
    atoms = list(dict.fromkeys(_iterate_atoms(expression)))
    builder.budget.consume_steps(4 * expression.size)
    variables = dict(zip(atoms, get_ring(max(len(atoms), _MIN_RING_SIZE)).gens, strict=False))
    try:
        numerator, denominator = _expand_expression(expression, variables)
    except _TooManyTermsError:
        return expression
    return _nest_polynomial(numerator, denominator, atoms, builder)


def _is_atom(expression: Expression) -> bool:
    is_ratio = any(exponent < 0 for exponent in expression.factors.values())
    return is_ratio or expression.kind not in ("number", "sum", "product")


def _iterate_atoms(expression: Expression) -> Iterator[Expression]:
    if _is_atom(expression):
        yield expression
    else:
        for child in expression.terms or expression.factors:
            yield from _iterate_atoms(child)


def _expand_expression(expression: Expression, variables: dict[Expression, Polynomial]) -> tuple[Polynomial, int]:
    """Return `expression` as a polynomial in `variables` over an integer denominator."""
    if _is_atom(expression):
        return variables[expression], 1
    numerator, denominator = expression.number.as_integer_ratio()
    result = next(iter(variables.values())).ring.ground_new(numerator)
    for term, number in expression.terms.items():
        addend, divisor = _expand_expression(term, variables)
        common = lcm(denominator, divisor * number.denominator)
        result = result * (common // denominator) + addend * (common * number // divisor)
        denominator = common
    for base, exponent in expression.factors.items():
        factor, divisor = _expand_expression(base, variables)
        for _ in range(exponent):
            result, denominator = result * factor, denominator * divisor
            if len(result) > _MAX_TERMS:
                raise _TooManyTermsError
    return result, denominator


def _nest_polynomial(
    polynomial: Polynomial, denominator: int, atoms: list[Expression], builder: ExpressionBuilder
) -> Expression:
    """Nest `polynomial / denominator`, dividing by the `x` or `1 - x` that leaves the fewest terms."""
    variables = get_variables(polynomial)
    if not variables:
        return builder.make_number(Fraction(int(polynomial.const()), denominator))
    builder.budget.consume_steps(10 * len(variables) * (len(polynomial) + 2))
    divisions = [(i, root, *divide_by_boundary(polynomial, i, root)) for i in variables for root in (0, 1)]
    index, root, quotient, remainder = min(divisions, key=lambda division: _get_division_cost(*division[2:]))
    divisor = builder.add(atoms[index], builder.make_number(-root))
    multiple = builder.multiply(divisor, _nest_polynomial(quotient, denominator, atoms, builder))
    nested_remainder = _nest_polynomial(remainder, denominator, atoms, builder)
    common, left, right = builder.extract_common_factor(nested_remainder, multiple)
    return builder.multiply(common, builder.add(left, right))


def _get_division_cost(quotient: Polynomial, remainder: Polynomial) -> tuple[bool, int, int]:
    repeated_variables = set(get_variables(quotient)) & set(get_variables(remainder))
    return bool(remainder), len(repeated_variables), len(quotient) + len(remainder)
