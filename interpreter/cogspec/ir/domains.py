"""The numeric domains in which a schedule can be evaluated: their interface, and float64."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from cogspec.ir.axes import Axes, align_view, count_elements, sort_axes
from cogspec.ir.primitives import PRIMITIVES, Op
from cogspec.ir.types import Array, Number, to_float

_MATMUL_THRESHOLD = 3000  # elements of a contraction's product, including the summed axes
_MAX_STACKED_ELEMENTS = 10_000_000  # in the options of a selection; more are copied one option at a time


class NumericDomain(ABC):
    """Arithmetic on batched arrays. Reductions and contractions default to repeated `apply_op`."""

    @abstractmethod
    def from_number(self, number: Number) -> Array:
        """Return `number` as an array with a batch size of 1."""

    @abstractmethod
    def from_float64(self, array: Array) -> Array: ...

    @abstractmethod
    def to_float64(self, array: Array) -> Array: ...

    @abstractmethod
    def apply_op(self, op: Op, *operands: Array) -> Array: ...

    def select_dynamic(self, selector: Array, options: list[Array]) -> Array:
        """Like `select_static`, for a `selector` that is in this domain."""
        return self.select_static(self.to_float64(selector), options)

    def select_static(self, selector: Array, options: Sequence[Array]) -> Array:
        """Index `options` elementwise by the float64 `selector`. All the arrays broadcast together."""
        if len(options) == 2:
            return self._mask_nan_indices(selector, np.where(selector == 1, options[1], options[0]))
        broadcast_options = np.broadcast_arrays(*options)
        if len(options) * broadcast_options[0].size <= _MAX_STACKED_ELEMENTS:
            return self._take_options(selector, np.stack(broadcast_options))
        selected = np.empty(np.broadcast(selector, broadcast_options[0]).shape, options[0].dtype)
        for index, option in enumerate(options):
            np.copyto(selected, option, where=selector == index)
        return self._mask_nan_indices(selector, selected)

    def gather_dynamic(self, index: Array, options: Array) -> Array:
        """Like `select_dynamic`, for `options` that are stacked along the first dimension."""
        return self._take_options(self.to_float64(index), options)

    def _take_options(self, indices: Array, options: Array) -> Array:
        integers = np.fmax(indices, 0).astype(np.intp)
        return self._mask_nan_indices(indices, np.take_along_axis(options, integers[None], 0)[0])

    def _mask_nan_indices(self, indices: Array, selected: Array) -> Array:
        is_nan = np.isnan(indices)
        return np.where(is_nan, self.from_number(math.nan), selected) if is_nan.any() else selected

    def reduce_dimension(self, op: Op, array: Array, dimension: int) -> Array:
        array = np.moveaxis(array, dimension, 0)
        while len(array) > 1:
            half = len(array) // 2
            array = np.concatenate([self.apply_op(op, array[:half], array[half : 2 * half]), array[2 * half :]])
        result: Array = array[0]
        return result

    def contract_arrays(self, op: Op, operands: list[Array], views: tuple[Axes, Axes], output_axes: Axes) -> Array:
        """Multiply two `operands`, whose dimensions `views` names, and sum the axes not in `output_axes`."""
        all_axes = sort_axes(views[0] + views[1])
        product = self.apply_op(op, *(align_view(*pair, all_axes) for pair in zip(operands, views, strict=True)))
        for dimension in reversed(range(len(all_axes))):
            if all_axes[dimension] not in output_axes:
                product = self.reduce_dimension("add", product, dimension)
        return product


class Float64Domain(NumericDomain):
    def from_number(self, number: Number) -> Array:
        value = to_float(number)
        return np.array([math.nan if number and abs(value) < 1e-300 else value])  # NaN forces the extended-range retry

    def from_float64(self, array: Array) -> Array:
        return array

    def to_float64(self, array: Array) -> Array:
        return array

    def apply_op(self, op: Op, *operands: Array) -> Array:
        return PRIMITIVES[op].evaluate(*operands)

    def reduce_dimension(self, op: Op, array: Array, dimension: int) -> Array:
        function = PRIMITIVES[op].evaluate
        if isinstance(function, np.ufunc):
            return np.asarray(function.reduce(array, dimension))
        return super().reduce_dimension(op, array, dimension)

    def contract_arrays(self, op: Op, operands: list[Array], views: tuple[Axes, Axes], output_axes: Axes) -> Array:
        (left, right), (left_axes, right_axes) = operands, views
        if left_axes == right_axes == output_axes:
            return left * right
        if left.size * right.size > _MATMUL_THRESHOLD and _is_matmul_faster(operands, views, output_axes):
            return _contract_by_matmul(left, right, views, output_axes)
        get_label = (left_axes + right_axes).index
        batch_label = len(left_axes) + len(right_axes)
        labels = [[*map(get_label, axes), batch_label] for axes in (left_axes, right_axes, output_axes)]
        result: Array = np.einsum(left, labels[0], right, labels[1], labels[2])
        return result


FLOAT64 = Float64Domain()


def _is_matmul_faster(operands: list[Array], views: tuple[Axes, Axes], output_axes: Axes) -> bool:
    """einsum is slow over many short dimensions, unless the batch dimension or a shared last axis is long."""
    element_count = count_elements(sort_axes(views[0] + views[1]))
    if element_count <= _MATMUL_THRESHOLD:
        return False
    last_axes = output_axes[-1:]
    has_long_axis = views[0][-1:] == views[1][-1:] == last_axes and count_elements(last_axes) >= 128
    has_long_batch = max(operand.shape[-1] for operand in operands) >= 16
    return not (has_long_axis or has_long_batch) or element_count > 50 * count_elements(output_axes)


def _contract_by_matmul(left: Array, right: Array, views: tuple[Axes, Axes], output_axes: Axes) -> Array:
    left, left_axes = _sum_unshared_axes(left, views[0], views[1] + output_axes)
    right, right_axes = _sum_unshared_axes(right, views[1], views[0] + output_axes)
    shared = tuple([axis for axis in left_axes if axis in right_axes and axis in output_axes])
    summed = tuple([axis for axis in left_axes if axis not in output_axes])
    rows = tuple([axis for axis in left_axes if axis not in right_axes])
    columns = tuple([axis for axis in right_axes if axis not in left_axes])
    left = _merge_dimensions(left, left_axes, shared, rows, summed)
    right = _merge_dimensions(right, right_axes, shared, summed, columns)
    product = left @ right if summed else left * right
    layout = shared + rows + columns
    product = product.reshape([len(product), *(axis.size for axis in layout)])
    result: Array = product.transpose([*(layout.index(axis) + 1 for axis in output_axes), 0])
    return result


def _sum_unshared_axes(array: Array, axes: Axes, required: Axes) -> tuple[Array, Axes]:
    dimensions = tuple([dimension for dimension, axis in enumerate(axes) if axis not in required])
    return (array.sum(dimensions), tuple([axis for axis in axes if axis in required])) if dimensions else (array, axes)


def _merge_dimensions(array: Array, axes: Axes, *groups: Axes) -> Array:
    """Reshape `array` to the batch dimension, followed by one dimension for each of `groups`."""
    order = [len(axes), *(axes.index(axis) for group in groups for axis in group)]
    return array.transpose(order).reshape([array.shape[-1], *map(count_elements, groups)])
