"""The arrays that a kernel reads and writes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cogspec.backend.llvm import vector_math
from cogspec.backend.llvm.assembler import DOUBLES, INTEGERS, Assembler, Index, Vector, format_vector
from cogspec.backend.llvm.loop_nests import LANE_COUNT
from cogspec.ir.axes import Axes, Axis, count_elements, get_shape
from cogspec.ir.types import Array

type Indices = Mapping[Axis, Index]


class Buffer(NamedTuple):
    """A strided array at `pointer`. Consecutive elements are `element_stride` doubles apart."""

    pointer: str
    strides: Mapping[Axis, int]
    element_stride: Index = LANE_COUNT
    is_uniform: bool = False  # it holds one double for all lanes


def get_row_major_strides(axes: Axes) -> dict[Axis, int]:
    return {axis: count_elements(axes[index + 1 :]) for index, axis in enumerate(axes)}


class Memory:
    """Allocates buffers in the register `%scratch`, and emits loads and stores."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self.scratch_size = 0  # in doubles
        # The vector at each of some pointers, which a store replaces and a load reuses. None until it is stored.
        self.forwarded: dict[str, Vector | None] = {}
        self.constants: dict[str, Array] = {}  # by symbol; the code holds their addresses, so they must outlive it

    def allocate_buffer(self, axes: Axes, padding: int = 0) -> Buffer:
        """Return an uninitialized buffer, with `padding` further elements on each side."""
        pointer = self._assembler.offset_pointer("%scratch", self.scratch_size + padding * LANE_COUNT)
        self.scratch_size += (count_elements(axes) + 2 * padding) * LANE_COUNT
        return Buffer(pointer, get_row_major_strides(axes))

    def embed_constant(self, values: Array, axes: Axes) -> Buffer:
        """Return a read-only buffer of the 8-byte `values`."""
        self.constants[name := f"cogspec.constant.{len(self.constants)}"] = np.ascontiguousarray(values)
        return Buffer(self._assembler.declare_symbol(name), get_row_major_strides(axes), 1, is_uniform=True)

    def slice_buffer(self, buffer: Buffer, indices: Indices) -> Buffer:
        """Return the view of `buffer` at `indices`, which may omit some of its axes."""
        assembler, pointer = self._assembler, buffer.pointer
        offsets = [
            assembler.multiply_indices(indices[a], stride) for a, stride in buffer.strides.items() if a in indices
        ]
        # The constant offset is added last, so that the elements of an unrolled axis share one base address.
        registers: list[Index] = [x for x in offsets if isinstance(x, str)]
        for offset in [*registers, sum(x for x in offsets if isinstance(x, int))]:
            pointer = assembler.offset_pointer(pointer, assembler.multiply_indices(offset, buffer.element_stride))
        return buffer._replace(pointer=pointer, strides={a: s for a, s in buffer.strides.items() if a not in indices})

    def view_elements(self, buffer: Buffer) -> list[Buffer]:
        axes = tuple(buffer.strides)
        return [self.slice_buffer(buffer, dict(zip(axes, x, strict=True))) for x in np.ndindex(get_shape(axes))]

    def load_vector(self, buffer: Buffer, indices: Indices) -> Vector:
        pointer = self.slice_buffer(buffer, indices).pointer
        if (value := self.forwarded.get(pointer)) is not None:
            return value
        if buffer.is_uniform:
            return self._assembler.splat_scalar(self._assembler.emit_pure(f"load double, ptr {pointer}"))
        return Vector(self._assembler, self._assembler.emit_value(f"load {DOUBLES}, ptr {pointer}, align 8"))

    def load_index(self, buffer: Buffer, indices: Indices) -> Index:
        return self._assembler.emit_pure(f"load i64, ptr {self.slice_buffer(buffer, indices).pointer}")

    def gather_lanes(self, buffer: Buffer, indices: Indices, axis: Axis, index: Vector) -> Vector:
        """Load each lane at its own `index` along `axis`. The index is clamped, so no value reads out of bounds."""
        assembler = self._assembler
        clamped = vector_math.where(index >= 0, vector_math.clip(index, 0, axis.size - 1), 0)
        integers = assembler.emit_pure(f"fptosi {DOUBLES} {clamped.register} to {INTEGERS}")
        lanes = []
        for lane, integer in enumerate(assembler.extract_lanes(integers, INTEGERS)):
            pointer = self.slice_buffer(buffer, {**indices, axis: integer}).pointer
            pointer = assembler.offset_pointer(pointer, 0 if buffer.is_uniform else lane)
            lanes.append(assembler.emit_value(f"load double, ptr {pointer}"))
        return vector_math.where(vector_math.isnan(index), math.nan, assembler.pack_lanes(lanes))

    def store_vector(self, buffer: Buffer, indices: Indices, value: Vector | float) -> None:
        pointer = self.slice_buffer(buffer, indices).pointer
        if pointer in self.forwarded and isinstance(value, Vector):
            self.forwarded[pointer] = value
        self._assembler.emit_statement(f"store {DOUBLES} {format_vector(value)}, ptr {pointer}, align 8")

    def fill_buffer(self, buffer: Buffer, value: float) -> None:
        """Set every element of `buffer`, which must be contiguous, to `value`."""
        axis = Axis("element", count_elements(tuple(buffer.strides)))
        with self._assembler.emit_loop(0, axis.size) as index:
            self.store_vector(buffer._replace(strides={axis: 1}), {axis: index}, value)
