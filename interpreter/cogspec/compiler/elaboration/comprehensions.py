"""Elaborates `for` clauses and plate bodies. A body is vectorized over an axis if possible, and else unrolled."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cogspec.compiler.elaboration.context import Frame, SpecializationRequired
from cogspec.compiler.elaboration.sets import SetValue, require_static_set, to_set
from cogspec.compiler.semantics.coercion import map_options_to_numbers
from cogspec.compiler.semantics.symbolic_unions import UNUSED, make_union, merge_alternatives, substitute_value_axes
from cogspec.compiler.semantics.values import Set, SymbolicUnion, Value, capture_error, get_identity_key
from cogspec.errors import SpecTypeError
from cogspec.ir.axes import Axes, Axis, get_shape, remove_axes
from cogspec.ir.axis_mapping import evaluate_as_matrix
from cogspec.ir.builder import apply_op, make_constant, make_iota, substitute_axes
from cogspec.ir.constant_folding import get_uniform_value, is_outer_comparison
from cogspec.ir.node import INFERRED, NON_CONSTANT, Operand, get_axes, get_flags
from cogspec.syntax import ast

_MIN_SHARED_PREFIX_LENGTH = 8


class IterationBatch(NamedTuple):
    """The iterations along `axes` that are elaborated together in `frame`. Only those where `mask` holds count."""

    frame: Frame
    axes: Axes = ()
    mask: Operand = 1
    shares_prefixes: bool = False  # a loop over `1..t` for every `t` runs once over the longest range, under `mask`


type _Body[T] = Callable[[IterationBatch], T]


def elaborate_comprehension[T](
    frame: Frame, loops: ast.Comprehension | None, body: _Body[T], shares_prefixes: bool = False
) -> list[T]:
    """Return the result of `body` for each batch of the iterations of `loops`."""
    batch = IterationBatch(frame, shares_prefixes=shares_prefixes)
    return _elaborate_loop_nest(batch, loops.binders, loops.condition, body) if loops else [body(batch)]


def elaborate_domain(frame: Frame, binder: ast.Binder) -> SetValue:
    return to_set(frame, frame.elaborate_expression(binder.domain), binder.domain.span)


def elaborate_static_domains(frame: Frame, binders: Sequence[ast.Binder]) -> list[Set]:
    return [require_static_set(frame, elaborate_domain(frame, binder), binder.span) for binder in binders]


def bind_plate_indices(
    frame: Frame, binders: Sequence[ast.Binder], key_sets: Sequence[Set], indices: Sequence[Axis | int]
) -> Frame:
    """Return `frame` with each of `binders` bound to one key or, if its entry in `indices` is an axis, to all."""
    names = {
        binder.name.text: make_union(keys, make_iota(index) if isinstance(index, Axis) else index)
        for binder, keys, index in zip(binders, key_sets, indices, strict=True)
    }
    axes = tuple([index for index in indices if isinstance(index, Axis)])
    return frame.with_names(names, open_axes=frame.scope.dynamic_context.open_axes + axes)


def elaborate_along_axes(
    frame: Frame,
    binders: Sequence[ast.Binder],
    key_sets: Sequence[Set],
    indices: Sequence[Axis | int],
    body: ast.Expression,
) -> Value:
    """Return `body` as one value along the axes in `indices`, unrolling each axis that cannot be vectorized."""
    try:
        return bind_plate_indices(frame, binders, key_sets, indices).elaborate_expression(body)
    except SpecializationRequired as signal:
        axis = next((axis for axis in signal.axes if axis in indices), None)
        if axis is None:
            raise
    frame.state.consume_steps(axis.size)
    slices = [[step if index is axis else index for index in indices] for step in range(axis.size)]
    values = [capture_error(partial(elaborate_along_axes, frame, binders, key_sets, slice_, body)) for slice_ in slices]
    return merge_alternatives(make_iota(axis), values)


def _elaborate_loop_nest[T](
    outer: IterationBatch, binders: Sequence[ast.Binder], condition: ast.Expression | None, body: _Body[T]
) -> list[T]:
    frame = outer.frame
    if not binders:
        mask = outer.mask if condition is None else apply_op("and", outer.mask, frame.elaborate_condition(condition))
        return [] if get_uniform_value(mask) == 0 else [body(outer._replace(mask=mask))]
    domain = elaborate_domain(frame, binders[0])
    if isinstance(domain, SymbolicUnion) or len(domain) > 1:
        loop_axes: set[Axis] = set()
        try:
            return _vectorize_loop(outer, binders, domain, condition, body, loop_axes)
        except SpecializationRequired as signal:
            if loop_axes.isdisjoint(signal.axes):
                raise
        domain = require_static_set(frame, domain, binders[0].domain.span)
    frame.state.consume_steps(len(domain))
    batches = [outer._replace(frame=frame.with_names({binders[0].name.text: member})) for member in domain]
    return [result for batch in batches for result in _elaborate_loop_nest(batch, binders[1:], condition, body)]


def _vectorize_loop[T](
    outer: IterationBatch,
    binders: Sequence[ast.Binder],
    domain: SetValue,
    condition: ast.Expression | None,
    body: _Body[T],
    loop_axes: set[Axis],
) -> list[T]:
    """Elaborate the first of `binders` along an axis. Add each axis that this creates to `loop_axes`."""
    frame, name = outer.frame, binders[0].name.text

    def enter_loop(axis: Axis, member: Value, mask: Operand) -> IterationBatch:
        loop_axes.add(axis)
        body_frame = frame.with_names({name: member}, open_axes=(*frame.scope.dynamic_context.open_axes, axis))
        return outer._replace(frame=body_frame, axes=(*outer.axes, axis), mask=apply_op("and", outer.mask, mask))

    prefixes = _vectorize_prefixes(domain, name) if outer.shares_prefixes else None
    axis, member, mask = prefixes or vectorize_members(domain, name)
    if not axis.size:
        return []
    batch = enter_loop(axis, member, mask)
    if len(binders) == 1 and condition is not None:
        test, condition = batch.frame.elaborate_condition(condition), None
        # Compaction would give each prefix its own elements, where they could share those of the longest.
        if prefixes:
            keeps_prefixes = set(get_axes(mask)) & set(get_axes(test)) <= {axis}
        else:
            keeps_prefixes = outer.shares_prefixes and is_outer_comparison(test)
        mask = apply_op("and", mask, test)
        if get_uniform_value(mask) == 0:
            return []
        if not keeps_prefixes and (compaction := _compact_axis(mask, axis)):
            compact_axis, source_index, mask = compaction
            axis, member = compact_axis, substitute_value_axes(member, {axis: source_index})
        batch = enter_loop(axis, member, mask)
    return _elaborate_loop_nest(batch, binders[1:], condition, body)


def vectorize_members(domain: SetValue, name: str = "member") -> tuple[Axis, Value, Operand]:
    """Return a new axis, the members of `domain` along it, and a mask that is false on padding.

    If `domain` is a union of sets, the shorter ones are padded with their first member.
    """
    if isinstance(domain, Set):
        axis = Axis(name, len(domain))
        return axis, SymbolicUnion(domain, make_iota(axis)), 1
    options = domain.options
    axis = Axis(name, max(len(option) if isinstance(option, Set) else 1 for option in options))
    if not axis.size:
        return axis, UNUSED, 0
    coded_members: dict[Hashable, tuple[int, Value]] = {}
    codes = np.zeros((len(options), axis.size))
    for row, option in zip(codes, options, strict=True):
        if isinstance(option, Set) and len(option):
            row_codes = [
                coded_members.setdefault(get_identity_key(member), (len(coded_members), member))[0] for member in option
            ]
            row[:] = row_codes + row_codes[:1] * (axis.size - len(row_codes))
    selector = substitute_axes(make_constant(codes, (options.axis, axis)), {options.axis: domain.selector})
    members = Set([member for _, member in coded_members.values()] or [UNUSED])
    return axis, make_union(members, selector), _build_padding_mask(domain, axis)


def _vectorize_prefixes(domain: SetValue, name: str) -> tuple[Axis, Value, Operand] | None:
    """Like `vectorize_members`, if the sets of `domain` are prefixes of one long set, whose members are the padding."""
    if isinstance(domain, Set) or (longest := find_longest_prefix_set(domain)) is None:
        return None
    axis, member, _ = vectorize_members(longest, name)
    return axis, member, _build_padding_mask(domain, axis)


def find_longest_prefix_set(domain: SymbolicUnion) -> Set | None:
    """Return the set that every set of the constant `domain` is a prefix of, if there is one and it is long."""
    sets = [option for option in domain.options if isinstance(option, Set)]
    longest = max(sets, key=len, default=Set(()))
    if get_flags(domain.selector) & NON_CONSTANT or len(longest) < _MIN_SHARED_PREFIX_LENGTH:
        return None
    return longest if all(map(longest.starts_with, sets)) else None


def _build_padding_mask(domain: SymbolicUnion, axis: Axis) -> Operand:
    sizes = [len(option) if isinstance(option, Set) else math.nan for option in domain.options]
    size = map_options_to_numbers(domain, sizes, None, lambda _: SpecTypeError(None, "this is not a set"))
    return apply_op("lt", make_iota(axis), size)


def _compact_axis(mask: Operand, axis: Axis) -> tuple[Axis, Operand, Operand] | None:
    """Return a shorter axis for the elements of `axis` where `mask` holds, their indices, and a padding mask.

    Return None unless `mask` is constant and sparse.
    """
    if get_flags(mask) & (NON_CONSTANT | INFERRED) or axis not in get_axes(mask):
        return None
    outer_axes = remove_axes(get_axes(mask), (axis,))
    mask_values = evaluate_as_matrix(mask, outer_axes)
    counts = mask_values.sum(1)
    if np.isnan(counts).any() or not counts.any() or (outer_axes and 2 * counts.max() > axis.size):
        return None
    compact_axis = Axis(axis.name, int(counts.max()))
    order = np.argsort(-mask_values, axis=1, kind="stable")[:, : compact_axis.size]
    is_valid = np.arange(compact_axis.size) < counts[:, None]
    shape, axes = (*get_shape(outer_axes), compact_axis.size), (*outer_axes, compact_axis)
    source_index = make_constant(np.where(is_valid, order, order[:, :1]).reshape(shape), axes)
    return compact_axis, source_index, make_constant(is_valid.reshape(shape), axes) if outer_axes else 1
