"""Nodes that compute each element from the corresponding elements of their operands."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cogspec.ir.axes import IOTA, Axes, Axis, Coordinates, expand_to_axes, remove_axes
from cogspec.ir.domains import FLOAT64, NumericDomain
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import (
    NON_CONSTANT,
    Builder,
    Fetch,
    FetchSparse,
    Node,
    Operand,
    ReadElement,
    define_node,
    fetch_aligned,
    get_axes,
    get_flags,
    merge_axes,
)
from cogspec.ir.primitives import PRIMITIVES, Op, infer_primitive_range, snap_to_zero
from cogspec.ir.reverse_mode import build_scatter_add, is_differentiable, sum_broadcast_axes
from cogspec.ir.sparse import MaybeSparse, map_elements
from cogspec.ir.types import Array, Interval

_MAX_MASKED_OPTIONS = 8


@define_node
class Elementwise(Node):
    """The primitive `op`, applied to operands that are broadcast together."""

    op: Op

    def infer_axes(self) -> Axes:
        return merge_axes(self.operands)

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        operands = fetch_aligned(self.operands, self.axes, fetch)
        result = domain.apply_op(self.op, *operands)
        # 0.3 - 0.1 - 0.2 must be 0. The test is affordable in a constant, which is evaluated once.
        if self.op in ("add", "sub") and domain is FLOAT64 and not self.flags & NON_CONSTANT:
            return snap_to_zero(result, np.abs(operands[0]))
        return result

    def evaluate_sparse(self, fetch: FetchSparse) -> MaybeSparse | None:
        return _map_operands(PRIMITIVES[self.op].evaluate, self, fetch)

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        return infer_primitive_range(self.op, list(map(get_range, self.operands)))

    def build_tangent(self, builder: Builder, tangents: Sequence[Operand], tangent_axis: Axis) -> Operand:
        partials = PRIMITIVES[self.op].partials(builder.apply_op, self, *self.operands)
        # A zero tangent absorbs an infinite partial, so that an irrelevant parameter cannot produce NaN.
        products = [builder.apply_op("mul_no_nan", *pair) for pair in zip(tangents, partials, strict=False)]
        return builder.fold_op("add", products)

    def build_cotangents(self, builder: Builder, cotangent: Operand) -> list[Operand]:
        partials = PRIMITIVES[self.op].partials(builder.apply_op, self, *self.operands)
        return [
            sum_broadcast_axes(builder, builder.apply_op("mul_no_nan", cotangent, partial), self, operand)
            for operand, partial in zip(self.operands, partials, strict=False)
        ]

    def list_nan_sources(self, coordinates: Coordinates, read: ReadElement) -> list[tuple[Operand, Coordinates]]:
        is_failed_guard = self.op == "guard" and read(self.operands[1], coordinates) == 0
        return [] if is_failed_guard else super().list_nan_sources(coordinates, read)


@define_node
class Select(Node):
    """The operands are a zero-based selector and the options. NaN in an unselected option does not propagate."""

    def get_inputs(self) -> list[Node]:
        operands = self.operands if get_flags(self.operands[0]) & NON_CONSTANT else self.operands[1:]
        return [operand for operand in operands if isinstance(operand, Node)]

    def infer_axes(self) -> Axes:
        return merge_axes(self.operands)

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        selector, options = self.operands[0], fetch_aligned(self.operands[1:], self.axes, fetch)
        if get_flags(selector) & NON_CONSTANT:
            return domain.select_dynamic(expand_to_axes(fetch(selector), get_axes(selector), self.axes), options)
        indices = evaluate_constant(selector)[..., None]
        return domain.select_static(expand_to_axes(indices, get_axes(selector), self.axes), options)

    def evaluate_sparse(self, fetch: FetchSparse) -> MaybeSparse | None:
        return _map_operands(lambda selector, *options: FLOAT64.select_static(selector, options), self, fetch)

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        lows, highs, are_integers = zip(*map(get_range, self.operands[1:]), strict=True)
        return Interval(min(lows), max(highs), all(are_integers))

    def build_tangent(self, builder: Builder, tangents: Sequence[Operand], tangent_axis: Axis) -> Operand:
        return builder.make_select(self.operands[0], tangents[1:])

    def build_cotangents(self, builder: Builder, cotangent: Operand) -> list[Operand]:
        selector, *options = self.operands
        axes, option_axis = get_axes(selector), Axis("option", len(options))
        # Masking costs the size of the node for each option, so a stack or a lookup table sums by option instead.
        totals = None
        if axes and selector is axes[0].intern_table.get(IOTA):
            totals, option_axis = cotangent, axes[0]
        elif axes and len(options) > _MAX_MASKED_OPTIONS and not get_flags(selector) & NON_CONSTANT:
            targets: Array = np.nan_to_num(evaluate_constant(selector), nan=-1).astype(np.intp)
            totals = build_scatter_add(builder, cotangent, axes, targets.ravel(), (option_axis,))
        cotangents: list[Operand] = [0]
        for index, option in enumerate(options):
            if not is_differentiable(option):
                cotangents.append(0)
            elif totals is not None and set(axes).isdisjoint(get_axes(option)):
                element = builder.substitute_axes(totals, {option_axis: index})
                cotangents.append(builder.reduce_axes("add", element, remove_axes(self.axes, axes + get_axes(option))))
            else:
                masked = builder.apply_op("mul_no_nan", cotangent, builder.apply_op("eq", selector, index))
                cotangents.append(sum_broadcast_axes(builder, masked, self, option))
        return cotangents

    def list_nan_sources(self, coordinates: Coordinates, read: ReadElement) -> list[tuple[Operand, Coordinates]]:
        index = read(self.operands[0], coordinates)
        return [(self.operands[0 if math.isnan(index) else 1 + int(index)], coordinates)]


@define_node
class Identity(Node):
    """The value of the operand, with flags of its own. Rewrites do not look through it."""

    def infer_axes(self) -> Axes:
        return get_axes(self.operands[0])

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        return fetch(self.operands[0])

    def evaluate_sparse(self, fetch: FetchSparse) -> MaybeSparse | None:
        return fetch(self.operands[0])

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        return get_range(self.operands[0])

    def build_tangent(self, builder: Builder, tangents: Sequence[Operand], tangent_axis: Axis) -> Operand:
        return tangents[0]

    def build_cotangents(self, builder: Builder, cotangent: Operand) -> list[Operand]:
        return [cotangent]


def _map_operands(function: Callable[..., Array], node: Node, fetch: FetchSparse) -> MaybeSparse | None:
    return map_elements(function, list(map(fetch, node.operands)), list(map(get_axes, node.operands)), node.axes)
