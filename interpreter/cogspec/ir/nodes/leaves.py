"""Nodes with no operand."""

from collections.abc import Callable

from cogspec.ir.axes import Axes
from cogspec.ir.domains import NumericDomain
from cogspec.ir.node import Fetch, Node, Operand, define_node
from cogspec.ir.types import REAL_RANGE, Array, Interval


@define_node
class Constant(Node):
    values: Array  # with a batch size of 1

    def infer_axes(self) -> Axes:
        return tuple([axis for axis, size in zip(self.axes, self.values.shape[:-1], strict=True) if axis.size == size])

    def evaluate(self, domain: NumericDomain, fetch: Fetch) -> Array:
        return domain.from_float64(self.values)

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        return REAL_RANGE  # the analysis measures a constant itself, unless it is large or inexact


@define_node
class Parameter(Node):
    """An input of every schedule that reads it, so it has no evaluation rule."""

    name: str
    bounds: Interval

    def infer_axes(self) -> Axes:
        return self.axes

    def infer_range(self, get_range: Callable[[Operand], Interval]) -> Interval:
        return self.bounds
