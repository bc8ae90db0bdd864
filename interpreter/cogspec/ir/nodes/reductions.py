"""Nodes that combine the elements along an axis."""

from collections.abc import Callable, Sequence

import numpy as np

from cogspec.ir.axes import Axes, Axis, Coordinates, count_elements, remove_axes, sort_axes
from cogspec.ir.domains import FLOAT64, NumericDomain
from cogspec.ir.node import (
    NON_CONSTANT,
    Builder,
    Fetch,
    FetchSparse,
    MissingRuleError,
    Node,
    Operand,
    ReadElement,
    define_node,
    fetch_aligned,
    get_axes,
    merge_axes,
)
from cogspec.ir.primitives import Op, round_significand, snap_to_zero
from cogspec.ir.reverse_mode import is_differentiable
from cogspec.ir.sparse import MaybeSparse, SparseArray, map_elements, reduce_elements
from cogspec.ir.types import REAL_RANGE, Array, Interval


@define_node
class Reduce(Node):
    """The operand, combined along `axis` by the associative primitive `op`."""

    op: Op
    axis: Axis

    def get_iteration_axes(self) -> Axes:
        return get_axes(self.operands[0])

    def infer_axes(self) -> Axes:
        return remove_axes(get_axes(self.operands[0]), (self.axis,))

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        array, dimension = fetch(self.operands[0]), get_axes(self.operands[0]).index(self.axis)
        result = domain.reduce_dimension(self.op, array, dimension)
        if self.op == "add" and domain is FLOAT64 and not self.flags & NON_CONSTANT:
            return snap_to_zero(result, np.abs(array).sum(dimension))
        return result

    def evaluate_sparse(self, fetch: FetchSparse) -> MaybeSparse | None:
        array, function = fetch(self.operands[0]), {"add": np.add, "min": np.minimum, "max": np.maximum}.get(self.op)
        if function is None or not isinstance(array, SparseArray):
            return None
        return reduce_elements(function, array, (self.axis,), self.axes)

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        low, high, is_integer = get_range(self.operands[0])
        if self.op == "add":
            return Interval(low * self.axis.size, high * self.axis.size, is_integer)
        if self.op == "mul":
            return Interval(0, 1, is_integer) if low >= 0 and high <= 1 else REAL_RANGE
        return Interval(low, high, is_integer)

    def build_tangent(self, builder: Builder, tangents: Sequence[Operand], tangent_axis: Axis) -> Operand:
        product = builder.apply_op("mul_no_nan", tangents[0], self._build_partials(builder))
        return builder.reduce_axes("add", product, (self.axis,))

    def build_cotangents(self, builder: Builder, cotangent: Operand) -> list[Operand]:
        return [builder.apply_op("mul_no_nan", cotangent, self._build_partials(builder))]

    def _build_partials(self, builder: Builder) -> Operand:
        """Return the derivative of the result with respect to each element of the operand."""
        values, apply_op, axes = self.operands[0], builder.apply_op, (self.axis,)
        match self.op:
            case "add":
                return 1
            case "min" | "max":
                is_extremum = apply_op("eq", values, self)
                return apply_op("div", is_extremum, builder.reduce_axes("add", is_extremum, axes))
            case "mul":  # the product of the other elements, computed without dividing by zero
                is_zero = apply_op("eq", values, 0)
                nonzero = apply_op("add", values, is_zero)
                has_no_other_zero = apply_op("eq", builder.reduce_axes("add", is_zero, axes), is_zero)
                others = apply_op("div", builder.reduce_axes("mul", nonzero, axes), nonzero)
                return apply_op("mul_no_nan", has_no_other_zero, others)
            case "and" | "or":
                return 0
        raise MissingRuleError(f"a reduction by `{self.op}` has no derivative rule")


@define_node
class Contract(Node):
    """An einsum: the product `op` of two operands, whose axes `views` renames, summed over the axes not in `axes`."""

    op: Op
    views: tuple[Axes, Axes]

    def get_iteration_axes(self) -> Axes:
        return sort_axes(self.views[0] + self.views[1])

    def infer_axes(self) -> Axes:
        return tuple([axis for axis in self.get_iteration_axes() if axis in self.axes])

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        left, right = self.operands
        return domain.contract_arrays(self.op, [fetch(left), fetch(right)], self.views, self.axes)

    def evaluate_sparse(self, fetch: FetchSparse) -> MaybeSparse | None:
        axes = self.get_iteration_axes()
        if count_elements(axes) > max(map(count_elements, (*self.views, self.axes))):
            return None  # a matrix product, whose terms are too many to store
        arrays = [
            array.rename_axes(get_axes(operand), view) if isinstance(array := fetch(operand), SparseArray) else array
            for operand, view in zip(self.operands, self.views, strict=True)
        ]
        product = map_elements(np.multiply, arrays, self.views, axes)
        return product and reduce_elements(np.add, product, remove_axes(axes, self.axes), self.axes)

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        return REAL_RANGE

    def build_tangent(self, builder: Builder, tangents: Sequence[Operand], tangent_axis: Axis) -> Operand:
        summed = remove_axes(self.get_iteration_axes(), self.axes)
        addends = []
        for side in (side for side in (0, 1) if tangents[side] != 0):
            operands, views = list(self.operands), list(self.views)
            renaming = dict(zip(get_axes(operands[side]), views[side], strict=True))
            operands[side] = builder.broadcast_to(tangents[side], get_axes(operands[side]))
            views[side] = tuple([renaming.get(axis, axis) for axis in get_axes(operands[side])])
            addends.append(builder.make_contraction(self.op, operands[0], operands[1], (views[0], views[1]), summed))
        return builder.fold_op("add", addends)

    def build_cotangents(self, builder: Builder, cotangent: Operand) -> list[Operand]:
        cotangent, cotangents = builder.broadcast_to(cotangent, self.axes), []
        for operand, view, other, other_view in zip(
            self.operands, self.views, self.operands[::-1], self.views[::-1], strict=True
        ):
            result: Operand = 0
            if is_differentiable(operand):
                summed = remove_axes(self.get_iteration_axes(), view)
                result = builder.make_contraction(self.op, cotangent, other, (get_axes(cotangent), other_view), summed)
                renaming = {name: builder.make_iota(axis) for name, axis in zip(view, get_axes(operand), strict=True)}
                result = builder.substitute_axes(result, renaming)
            cotangents.append(result)
        return cotangents

    def list_nan_sources(self, coordinates: Coordinates, read: ReadElement) -> list[tuple[Operand, Coordinates]]:
        return [
            (operand, {axis: coordinates[name] for axis, name in pairs if name in coordinates})
            for operand, view in zip(self.operands, self.views, strict=True)
            for pairs in [zip(get_axes(operand), view, strict=True)]
        ]


@define_node
class Rank(Node):
    """The midrank of the first operand along `axis`, among the elements where the second operand is 1."""

    axis: Axis

    def infer_axes(self) -> Axes:
        return merge_axes(self.operands)

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        values, mask = map(domain.to_float64, fetch_aligned(self.operands, self.axes, fetch))
        masked = np.where(mask == 1, values, np.nan)
        return domain.from_float64(np.apply_along_axis(_compute_midranks, self.axes.index(self.axis), masked))

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        return REAL_RANGE

    def build_tangent(self, builder: Builder, tangents: Sequence[Operand], tangent_axis: Axis) -> Operand:
        return 0  # piecewise constant

    def build_cotangents(self, builder: Builder, cotangent: Operand) -> list[Operand]:
        return []


def _compute_midranks(values: Array) -> Array:
    values = round_significand(values)
    ascending = np.sort(values)
    ranks = (np.searchsorted(ascending, values) + np.searchsorted(ascending, values, "right") + 1) / 2
    return np.where(np.isnan(values), np.nan, ranks)
