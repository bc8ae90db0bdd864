"""New axes from old: flattening several axes into one, and grouping indices by the values of operands."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cogspec.ir.axes import Axes, Axis, count_elements, expand_to_axes, get_shape, remove_axes, union_axes
from cogspec.ir.builder import make_constant, make_iota
from cogspec.ir.evaluator import MAX_ELEMENTS, evaluate_constant, make_array_size_error
from cogspec.ir.node import Operand, get_axes
from cogspec.ir.types import Array

_SORTING_THRESHOLD, _MAX_SORTED_COLUMNS = 500, 8  # rows and columns; hashing is faster for a short or wide matrix


def evaluate_as_matrix(operand: Operand, row_axes: Axes) -> Array:
    """Return the constant `operand` with `row_axes` flattened into rows, and its other axes into columns."""
    column_axes = remove_axes(get_axes(operand), row_axes)
    axes = union_axes(row_axes, column_axes)
    if count_elements(axes) > MAX_ELEMENTS:
        raise make_array_size_error(count_elements(axes))
    values = np.broadcast_to(expand_to_axes(evaluate_constant(operand), get_axes(operand), axes), get_shape(axes))
    return values.transpose([axes.index(axis) for axis in row_axes + column_axes]).reshape(count_elements(row_axes), -1)


def make_index(indices: Array, axes: Axes) -> Operand:
    """Return the constant `indices`, as an iota if possible, since a gather by an iota copies nothing."""
    is_iota = len(axes) == 1 and np.array_equal(indices, np.arange(axes[0].size))
    return make_iota(axes[0]) if is_iota else make_constant(indices, axes)


def make_flat_index(axes: Axes) -> Operand:
    """Return the row-major index of each element along `axes`."""
    if len(axes) == 1:
        return make_iota(axes[0])
    return make_constant(np.arange(count_elements(axes)).reshape(get_shape(axes)), axes)


def make_index_substitution(flat_indices: Array, axes: Axes, target_axes: Axes) -> dict[Axis, Operand]:
    """Return the substitution that arranges the elements `flat_indices` of `axes` along `target_axes`."""
    flat_indices = np.reshape(flat_indices, get_shape(target_axes))
    indices = np.unravel_index(flat_indices, get_shape(axes)) if axes else ()
    return {axis: make_index(index, target_axes) for axis, index in zip(axes, indices, strict=True)}


def flatten_axes(axes: Axes, flat_indices: Array | None = None) -> tuple[Axis, dict[Axis, Operand]]:
    """Return one axis over the elements `flat_indices` of `axes`, by default all, and the substitution onto it."""
    if len(axes) == 1 and (flat_indices is None or len(flat_indices) == axes[0].size):
        return axes[0], {}
    flat_indices = np.arange(count_elements(axes)) if flat_indices is None else flat_indices
    axis = Axis("element", len(flat_indices))
    return axis, make_index_substitution(flat_indices, axes, (axis,) if axis.size > 1 else ())


class Partition(NamedTuple):
    """A partition of indices into groups, which are numbered in order of first appearance."""

    codes: Array  # the group of each index
    first_indices: list[int]  # of each group

    def list_members(self) -> list[Array]:
        """Return the indices in each group."""
        order = np.argsort(self.codes, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.codes)))[: len(self.first_indices)]

    def drop_unused_groups(self, used: Array) -> Partition:
        """Remove the groups that have no index in `used`. Their indices get the code after the last group's."""
        kept = np.flatnonzero(np.bincount(self.codes[used], minlength=len(self.first_indices)))
        codes = np.full(len(self.first_indices), len(kept))
        codes[kept] = np.arange(len(kept))
        return Partition(codes[self.codes], [self.first_indices[group] for group in kept.tolist()])

    def make_selector(self, axes: Axes) -> Operand:
        return make_constant(self.codes.reshape(get_shape(axes)), axes)


def partition_by_value(operands: Sequence[Operand], axes: Axes) -> Partition:
    """Group the flat indices of `axes` at which all the constant `operands` have the same values."""
    matrix = np.concatenate([evaluate_as_matrix(operand, axes) for operand in operands], axis=1)
    matrix = np.ascontiguousarray(np.where(np.isnan(matrix), np.nan, matrix + 0.0))  # canonicalizes NaN and -0.0
    if len(matrix) > _SORTING_THRESHOLD and matrix.shape[1] <= _MAX_SORTED_COLUMNS:
        return _partition_by_sorting(matrix.view(np.int64))
    rows = matrix.view(f"V{matrix.strides[0] if len(matrix) > 1 else matrix.nbytes}").ravel().tolist()
    first_index_by_row: dict[bytes, int] = {}
    representatives = [first_index_by_row.setdefault(row, index) for index, row in enumerate(rows)]
    first_indices = list(first_index_by_row.values())
    return Partition(np.searchsorted(first_indices, representatives), first_indices)


def rank_within_groups(groups: Array) -> Array:
    """Return, for each element of `groups`, the number of earlier elements that equal it."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _partition_by_sorting(matrix: Array) -> Partition:
    """Group the equal rows of the integer `matrix`."""
    order = np.lexsort(matrix.T)
    ordered = matrix[order]
    is_first = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
    first_indices, codes = order[is_first], np.empty(len(matrix), np.intp)  # the sort is stable
    ranks: Array = first_indices.argsort().argsort()
    codes[order] = ranks[is_first.cumsum() - 1]
    return Partition(codes, np.sort(first_indices).tolist())
