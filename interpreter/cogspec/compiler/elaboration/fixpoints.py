"""Elaborates `fixpoint` to a `FixedPoint` loop, and builds its default convergence test."""

from collections.abc import Sequence

from cogspec.compiler.elaboration.comprehensions import elaborate_along_axes, elaborate_static_domains
from cogspec.compiler.elaboration.context import Frame, get_value_flags
from cogspec.compiler.semantics.arguments import bind_arguments
from cogspec.compiler.semantics.coercion import to_numeric
from cogspec.compiler.semantics.values import Plate, Value
from cogspec.errors import ConvergenceError, DomainError, Span, SpecError, UnsupportedError
from cogspec.ir import builder
from cogspec.ir.axes import Axes, Axis, remove_axes, sort_axes
from cogspec.ir.builder import apply_op, attach_error, broadcast_to, join_operands, reduce_axes, substitute_axes
from cogspec.ir.joins import find_join_substitution
from cogspec.ir.node import RANDOM, Node, Operand, get_axes, is_random
from cogspec.ir.nodes.loops import Carry, make_carry, make_fixed_point
from cogspec.syntax import ast

_DEFAULT_TOLERANCE = 1e-12
_MAX_CONTRACTION_RATE = 0.9999
_CONFIRMATION_UPDATES = 1000
_ROUNDING_RTOL = 1e-14


def elaborate_fixpoint(frame: Frame, node: ast.Fixpoint) -> Value:
    arguments = bind_arguments("fixpoint", ["step", "tolerance"], 1, node.arguments, node.span)
    tolerance = frame.elaborate_number(arguments["tolerance"]) if "tolerance" in arguments else _DEFAULT_TOLERANCE
    key_sets = elaborate_static_domains(frame, node.binders)
    names = [binder.name.text for binder in node.binders]
    if not all(map(len, key_sets)):
        raise DomainError(node.span, "a `fixpoint` needs at least one element")
    element_axes = tuple([Axis(name, len(keys)) for name, keys in zip(names, key_sets, strict=True)])

    def wrap_in_plate(operand: Operand) -> Value:
        def get_element(indices: Sequence[Operand], _: Span) -> Operand:
            return substitute_axes(operand, dict(zip(element_axes, indices, strict=True)))

        return Plate(node.name.text, names, key_sets, get_element) if element_axes else operand

    def elaborate_elements(frame: Frame, body: ast.Expression) -> Operand:
        value = elaborate_along_axes(frame, node.binders, key_sets, element_axes, body)
        if get_value_flags(value) & RANDOM or is_random(tolerance):
            hint = "Index a `let` by the variable's states, and look the variable up in that."
            raise UnsupportedError(body.span, "a `fixpoint` can't depend on a random variable", hint)
        return to_numeric(value, body.span)

    def make_convergence_error() -> SpecError:
        hint = "It oscillates or diverges. Damp each update, or use an indexed `let` for a fixed number of updates."
        return ConvergenceError(node.span, "this `fixpoint` did not converge within the iteration limit", hint)

    start, axes = elaborate_elements(frame, node.start), element_axes
    while True:  # widen the carry until it has every axis of its update
        carry = make_carry(axes)
        update = elaborate_elements(frame.with_names({node.name.text: wrap_in_plate(carry)}), arguments["step"])
        widened_axes = sort_axes([*axes, *get_axes(start), *get_axes(update), *get_axes(tolerance)])
        if (widened_axes := remove_axes(widened_axes, find_join_substitution(widened_axes))) == axes:
            break
        axes = widened_axes
    (start, _), _ = join_operands((start, carry))
    changes = apply_op("abs", apply_op("sub", broadcast_to(update, axes), carry))
    test_updates: dict[Carry, Operand] = {}
    if "tolerance" in arguments:
        converged = apply_op("lt", reduce_axes("add", changes, element_axes), tolerance)
    else:
        converged, test_updates = _build_convergence_test(carry, changes, element_axes)
    assert isinstance(converged, Node)
    starts, updates = [*[0] * len(test_updates), start], [*test_updates.values(), update]
    loop = make_fixed_point(builder, [*test_updates, carry], starts, updates, converged, tolerance)
    return wrap_in_plate(attach_error(loop, make_convergence_error))


def _build_convergence_test(carry: Carry, changes: Operand, element_axes: Axes) -> tuple[Operand, dict[Carry, Operand]]:
    """Return the default convergence test for `carry`, and the update of each value that the test carries.

    A small update also occurs near an unstable fixed point, so each element's absolute change, in `changes`, must
    be contracting too. Rotation and rounding can prevent that in all elements at once, so after
    `_CONFIRMATION_UPDATES` consecutive small updates it suffices that their total contracts or is rounding error.
    """
    outer_axes = remove_axes(carry.axes, element_axes)
    previous_changes, previous_max_norm, previous_count = map(make_carry, (carry.axes, outer_axes, outer_axes))
    total, previous_total, norm = (
        reduce_axes("add", operand, element_axes) for operand in (changes, previous_changes, apply_op("abs", carry))
    )

    def is_contracting(change: Operand, previous: Operand) -> Operand:
        return apply_op("le", change, apply_op("mul", _MAX_CONTRACTION_RATE, previous))

    max_norm = apply_op("max", previous_max_norm, norm)
    is_rounding_error = apply_op("le", total, apply_op("mul", _ROUNDING_RTOL, norm))
    is_within_tolerance = apply_op("lt", total, apply_op("mul", _DEFAULT_TOLERANCE, apply_op("min", max_norm, 1)))
    is_small = apply_op("max", is_rounding_error, is_within_tolerance)
    small_update_count = apply_op("mul", is_small, apply_op("add", previous_count, 1))
    is_confirmed = apply_op(
        "and",
        apply_op("le", _CONFIRMATION_UPDATES, small_update_count),
        apply_op("or", is_rounding_error, is_contracting(total, previous_total)),
    )
    all_contracting = reduce_axes("and", is_contracting(changes, previous_changes), element_axes)
    # `max` and `mul` propagate a NaN update, which `or` and `and` could absorb.
    converged = apply_op("mul", is_small, apply_op("or", all_contracting, is_confirmed))
    return converged, {previous_changes: changes, previous_max_norm: max_norm, previous_count: small_update_count}
