"""Named axes. Every array is paired with its axes, so that no other module counts dimensions."""

import itertools
import math
from collections.abc import Hashable, Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from cogspec.ir.types import Array

IOTA = "iota"  # the key of 0, 1, 2, ... in the intern table of an axis

_axis_counter = itertools.count()
_get_order = attrgetter("order")
_FULL_SLICE = slice(None)


class Axis:
    """A dimension, compared by identity: a factor, the index of a plate, or the states of a variable."""

    __slots__ = ("name", "size", "order", "is_factor", "intern_table")

    def __init__(self, name: str, size: int, is_factor: bool = False, order: int | None = None) -> None:
        self.name, self.size = name, size
        self.order = next(_axis_counter) if order is None else order  # the dimensions of every array are sorted by it
        self.is_factor = is_factor  # a factor's indices become rows of a result
        self.intern_table: dict[Hashable, Any] = {}  # the nodes along this axis that have no node operand

    def __reduce__(self) -> tuple[Any, ...]:
        return Axis, (self.name, self.size, self.is_factor, self.order)

    def __repr__(self) -> str:
        return f"{self.name}[{self.size}]"


type Axes = tuple[Axis, ...]
type Coordinates = dict[Axis, int]


def sort_axes(axes: Iterable[Axis]) -> Axes:
    """Return the distinct members of `axes` in the order of array dimensions."""
    return tuple(sorted(set(axes), key=_get_order))


def union_axes(left: Axes, right: Axes) -> Axes:
    if not right or left == right:
        return left
    return sort_axes(left + right) if left else right


def remove_axes(axes: Axes, removed: Iterable[Axis]) -> Axes:
    return tuple([axis for axis in axes if axis not in removed])


def get_shape(axes: Axes) -> tuple[int, ...]:
    return tuple([axis.size for axis in axes])


def count_elements(axes: Axes) -> int:
    return math.prod([axis.size for axis in axes])


def expand_to_axes(array: Array, axes: Axes, target: Axes) -> Array:
    """Return a view of `array`, which has `axes`, with a dimension of size 1 for each other axis of `target`."""
    if len(axes) == len(target):
        return array
    return array[tuple([_FULL_SLICE if axis in axes else None for axis in target])]


def align_view(array: Array, view: Axes, target: Axes) -> Array:
    """Like `expand_to_axes`, for a batched `array` whose axes `view` may be in another order than in `target`."""
    if view == target:
        return array
    present = tuple([axis for axis in target if axis in view])
    return expand_to_axes(array.transpose([*map(view.index, present), len(view)]), present, target)


def broadcast_array(array: Array, axes: Axes, target: Axes) -> Array:
    """Return a view of the batched `array`, which has `axes`, repeated along each other axis of `target`."""
    return np.broadcast_to(expand_to_axes(array, axes, target), (*get_shape(target), array.shape[-1]))


def unravel_index(flat_index: int, axes: Axes) -> Coordinates:
    """Return the coordinates of `flat_index` along `axes`, in row-major order."""
    coordinates = {}
    for axis in reversed(axes):
        flat_index, coordinates[axis] = divmod(flat_index, axis.size)
    return coordinates
