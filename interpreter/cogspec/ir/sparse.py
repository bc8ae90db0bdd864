"""Sparse values in the float64 evaluator, for tables that a constant mask makes mostly uniform, such as a lexicon.

A value stores its elements at the entries of a pattern, and a `fill` for all other elements. Operations apply to both,
so the results are those of dense evaluation, NaN included. An operation that cannot stay sparse returns None.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cogspec.ir.axes import Axes, Axis, align_view, count_elements, get_shape, remove_axes
from cogspec.ir.types import Array

MIN_ELEMENTS = 10_000
_MIN_AXIS_SIZE = 32
_MAX_DENSITY = 0.15
_SAMPLE_STRIDE = 101  # a prime, so that a sample is not confined to some columns


class Segments(NamedTuple):
    """The entries of a pattern, grouped by their index along one of its dimensions."""

    order: Array  # sorts the entries by that index
    starts: Array  # of each nonempty group, in that order
    indices: Array  # of the nonempty groups
    fill_counts: Array  # of the elements at each index that are not entries


class Pattern:
    """The coordinates of the true elements of the matrix `mask`."""

    def __init__(self, mask: Array) -> None:
        self.key = mask.shape, np.packbits(mask).tobytes()
        self.coordinates = np.nonzero(mask)
        self.segments = [_group_entries(self.coordinates[i], *mask.shape[:: 1 - 2 * i]) for i in (0, 1)]


class SparseArray(NamedTuple):
    pattern: Pattern
    axes: Axes  # the two of the pattern, and then any others
    entries: Array  # has one dimension in place of the pattern's two
    fill: Array  # has size 1 along at least one dimension of the pattern

    def to_dense(self, axes: Axes) -> Array:
        """Return the batched array whose dimensions are `axes`, a permutation of `self.axes`."""
        dense = np.empty((*get_shape(self.axes), max(self.entries.shape[-1], self.fill.shape[-1])))
        dense[...] = self.fill
        dense[self.pattern.coordinates] = self.entries
        return align_view(dense, self.axes, axes)

    def rename_axes(self, old_axes: Axes, new_axes: Sequence[Axis]) -> SparseArray:
        axes = tuple([new_axes[old_axes.index(axis)] for axis in self.axes])
        return SparseArray(self.pattern, axes, self.entries, self.fill)


type MaybeSparse = SparseArray | Array


def compress_array(array: Array, axes: Axes) -> SparseArray | None:
    """Return the sparse form of the constant `array`, if it is a large matrix in which most elements are equal."""
    if len(axes) != 2 or min(get_shape(axes)) < _MIN_AXIS_SIZE or count_elements(axes) < MIN_ELEMENTS:
        return None
    matrix = np.broadcast_to(array[..., 0], get_shape(axes))
    sample = np.sort(matrix.flat[::_SAMPLE_STRIDE])
    fill = sample[len(sample) // 2]
    if (sample != fill).mean() > 2 * _MAX_DENSITY or not 0 < (mask := matrix != fill).mean() <= _MAX_DENSITY:
        return None
    # A canonical orientation gives a matrix and its transpose equal patterns.
    pattern, transposed = Pattern(mask), Pattern(mask.T)
    if transposed.key < pattern.key:
        pattern, matrix, axes = transposed, matrix.T, axes[::-1]
    return SparseArray(pattern, axes, matrix[pattern.coordinates][:, None], np.full((1, 1, 1), fill))


def map_elements(
    function: Callable[..., Array], operands: Sequence[MaybeSparse], views: Sequence[Axes], axes: Axes
) -> SparseArray | None:
    """Apply the elementwise `function` to `operands`, broadcast to `axes`. `views` has the axes of each operand."""
    first = next((operand for operand in operands if isinstance(operand, SparseArray)), None)
    if first is None:
        return None
    pattern, pair = first.pattern, first.axes[:2]
    layout = pair + remove_axes(axes, pair)
    entries, fills, row_count, column_count = [], [], 1, 1
    for operand, view in zip(operands, views, strict=True):
        if not isinstance(operand, SparseArray):
            fills.append(align_view(operand, view, layout))
            dimension = int(fills[-1].shape[0] == 1)  # the only one of the pattern along which it may vary
            vector = fills[-1][0] if dimension else fills[-1][:, 0]
            entries.append(vector.take(pattern.coordinates[dimension], 0) if len(vector) > 1 else vector)
        elif operand.axes[:2] == pair and operand.pattern.key == pattern.key:
            fills.append(align_view(operand.fill, operand.axes, layout))
            entries.append(align_view(operand.entries[None], operand.axes, layout)[0])
        else:
            return None
        row_count, column_count = max(row_count, len(fills[-1])), max(column_count, fills[-1].shape[1])
    if row_count > 1 and column_count > 1:
        return None
    fill = function(*fills)
    if row_count * column_count > 1 and (fill == fill[:1, :1]).all():
        fill = fill[:1, :1]
    return SparseArray(pattern, layout, function(*entries), fill)


def reduce_elements(function: np.ufunc, array: SparseArray, reduced_axes: Axes, axes: Axes) -> MaybeSparse | None:
    """Reduce `array` along `reduced_axes` by `function`, a sum or an extremum, which leaves `axes`."""
    pattern, pair, entries, fill = array.pattern, array.axes[:2], array.entries, array.fill
    remaining = remove_axes(array.axes[2:], reduced_axes)
    if dimensions := tuple([-2 - index for index, axis in enumerate(array.axes[:1:-1]) if axis in reduced_axes]):
        entries, fill = function.reduce(entries, dimensions), function.reduce(fill, dimensions)
    if pair[0] not in reduced_axes and pair[1] not in reduced_axes:
        return SparseArray(pattern, pair + remaining, entries, fill)
    kept = int(pair[0] in reduced_axes)
    if fill.shape[1 - kept] > 1:
        return None
    order, starts, indices, fill_counts = pattern.segments[kept]
    counts, fill = fill_counts.reshape(-1, *[1] * (entries.ndim - 1)), fill.squeeze(1 - kept)
    result = function.reduceat(entries.take(order, 0), starts)
    if function is not np.add or len(indices) < len(counts) or fill.any():
        identity = 0 if function is np.add else -function(-np.inf, np.inf)
        subtotals, result = result, np.full((len(counts), *result.shape[1:]), identity, float)
        result[indices] = subtotals
        result = function(result, np.where(counts, fill * counts if function is np.add else fill, identity))
    if pair[kept] in reduced_axes:
        return np.asarray(function.reduce(result, 0))
    return align_view(result, (pair[kept], *remaining), axes)


def _group_entries(entry_indices: Array, size: int, other_size: int) -> Segments:
    counts = np.bincount(entry_indices, minlength=size)
    indices = np.flatnonzero(counts)
    return Segments(
        np.argsort(entry_indices, kind="stable"), (counts.cumsum() - counts)[indices], indices, other_size - counts
    )
