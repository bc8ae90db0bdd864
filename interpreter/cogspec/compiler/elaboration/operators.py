"""Elaborates unary and binary operators. Arithmetic and comparison apply elementwise to plates."""

import itertools
from collections.abc import Callable, Sequence

from cogspec.compiler.elaboration.comparisons import SpannedValue, build_comparison, elaborate_membership
from cogspec.compiler.elaboration.context import Frame
from cogspec.compiler.elaboration.rounding import clip_where_zero, may_be_log_of_zero
from cogspec.compiler.elaboration.sets import make_integer_range
from cogspec.compiler.semantics.coercion import to_boolean, to_numeric
from cogspec.compiler.semantics.symbolic_unions import map_alternatives
from cogspec.compiler.semantics.values import Plate, Value, capture_error
from cogspec.errors import DomainError, Span, SpecError, SpecTypeError, UnsupportedError
from cogspec.ir.builder import apply_op, broadcast_to, guard_underflow, join_operands
from cogspec.ir.complement import build_complement, build_difference
from cogspec.ir.constant_folding import get_uniform_value
from cogspec.ir.node import INFERRED, NON_CONSTANT, RANDOM, UNVERIFIED_QUADRATURE, ErrorSite, Operand, get_flags
from cogspec.ir.nodes.indexing import Gather
from cogspec.ir.nodes.reductions import Reduce
from cogspec.ir.primitives import Op
from cogspec.ir.range_analysis import infer_range
from cogspec.syntax import ast

_ARITHMETIC_OPS: dict[str, Op] = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod", "^": "pow"}
_DOMAIN_ERROR_MESSAGES = {
    "div": "this divides by zero",
    "mod": "this divides by zero",
    "pow": "{0:g} to the power {1:g} is not a real number",
    "log": "the logarithm of {0:g} is not a real number",
    "sqrt": "the square root of {0:g} is not a real number",
    "lgamma": "`lgamma` takes a positive number, not {0:g}",
}


def elaborate_unary(frame: Frame, node: ast.Unary) -> Value:
    operand = frame.elaborate_expression(node.operand)
    if node.operator == "not":
        return _map_elementwise(lambda value: apply_op("not", to_boolean(value, node.operand.span)), operand)
    return apply_arithmetic("neg", node.span, (operand, node.operand.span))


def elaborate_binary(frame: Frame, node: ast.Binary) -> Value:
    if op := _ARITHMETIC_OPS.get(node.operator):
        operands = [(frame.elaborate_expression(operand), operand.span) for operand in (node.left, node.right)]
        return apply_arithmetic(op, node.span, *operands, is_exact=frame.context.settings.is_exact)
    if node.operator == "..":
        return map_alternatives(make_integer_range, *map(frame.elaborate_alternatives, (node.left, node.right)))
    if node.operator == "in":
        return elaborate_membership(frame, node)
    left = frame.elaborate_condition(node.left)
    needs_right = left if node.operator == "and" else apply_op("not", left)
    if get_uniform_value(needs_right) == 0:
        return left
    right = to_boolean(elaborate_branch(frame, needs_right, node.right), node.right.span)
    return apply_op("and" if node.operator == "and" else "or", left, right)


def elaborate_comparison(frame: Frame, node: ast.Comparison) -> Value:
    def build_chain(*values: Value) -> Operand:
        operands = [(value, operand.span) for value, operand in zip(values, node.operands, strict=True)]
        result: Operand = 1
        for operator, (left, right) in zip(node.operators, itertools.pairwise(operands), strict=True):
            result = apply_op("and", result, build_comparison(frame, operator, left, right))
        return result

    values = [frame.elaborate_expression(operand) for operand in node.operands]
    is_missing_test = any(value is None for value in values)
    return build_chain(*values) if is_missing_test else _map_elementwise(build_chain, *values)


def elaborate_branch(frame: Frame, condition: Operand, node: ast.Expression) -> Value:
    """Elaborate `node`, which is read only where `condition` holds. Unless that is everywhere, defer any error."""
    if get_uniform_value(condition) == 1:
        return frame.elaborate_expression(node)
    return capture_error(lambda: enter_branch(frame, condition).elaborate_expression(node))


def enter_branch(frame: Frame, condition: Operand) -> Frame:
    """Return `frame` with `condition` recorded if it is constant, so that a vectorized recursion can terminate."""
    if get_flags(condition) & NON_CONSTANT:
        return frame
    return frame.with_names({}, branch_conditions=(*frame.scope.dynamic_context.branch_conditions, condition))


def apply_arithmetic(op: Op, span: Span, *operands: SpannedValue, is_exact: bool = False) -> Value:
    """Apply `op` to `operands`. `is_exact` omits floating-point guards, for a formula."""

    def make_error(*values: float) -> SpecError:
        message = _DOMAIN_ERROR_MESSAGES.get(op, "this operation on infinite numbers is undefined")
        return DomainError(span, message.format(*values))

    def build_operation(*values: Value) -> Operand:
        numbers = [to_numeric(value, value_span) for value, (_, value_span) in zip(values, operands, strict=True)]
        if op == "sub":
            left, right = numbers
            is_beta_complement = left == 1 and isinstance(right, Gather) and right.flags & UNVERIFIED_QUADRATURE
            return build_complement(right) if is_beta_complement else build_difference(left, right, make_error)
        if op in ("floor", "round") and get_flags(numbers[0]) & UNVERIFIED_QUADRATURE:
            message = f"`{op}` has steps that the integral over a `beta` variable can't locate accurately"
            raise UnsupportedError(span, message, "Write each step as a comparison, such as `w > 0.5`.")
        if op == "pow" and _may_amplify_underflow(*numbers):
            numbers[0] = guard_underflow(numbers[0])
        if op == "mul" and any(map(may_be_log_of_zero, numbers)):
            if is_exact:
                return broadcast_to(apply_op("mul_no_nan", *numbers), join_operands(tuple(numbers))[1])
            numbers = [
                clip_where_zero(factor, other) if may_be_log_of_zero(factor) else factor
                for factor, other in (numbers, numbers[::-1])
            ]
        return apply_op(op, *numbers, make_error=ErrorSite(span, make_error))

    return _map_elementwise(build_operation, *[value for value, _ in operands])


def _may_amplify_underflow(base: Operand, exponent: Operand) -> bool:
    """Return whether `base` may underflow although its power does not, as in a geometric mean of probabilities."""
    may_underflow = get_flags(base) & INFERRED or (isinstance(base, Reduce) and base.op == "mul")
    return bool(may_underflow) and not get_flags(base) & RANDOM and 0 < infer_range(exponent).high < 0.5


def _map_elementwise(function: Callable[..., Value], *values: Value) -> Value:
    """Apply `function` to `values`, elementwise if any is a plate, as in `ratings / 100`."""
    plates = [value for value in values if isinstance(value, Plate)]
    if not plates:
        return function(*values)
    first = plates[0]
    if other := next((plate for plate in plates if plate.keys != first.keys), None):
        raise SpecTypeError(None, f"`{first.name}` and `{other.name}` have different keys", "Combine their elements.")

    def get_element(indices: Sequence[Operand], span: Span) -> Value:
        return function(*[value.get_element(indices, span) if isinstance(value, Plate) else value for value in values])

    return Plate(first.name, first.indices, first.keys, get_element, first.domains)
