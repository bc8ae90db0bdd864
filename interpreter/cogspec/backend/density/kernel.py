"""Compiles a `DensityProgram` to one C function, in which each vector lane is one group."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cogspec.backend.density.fixed_points import lower_fixed_points
from cogspec.backend.density.program import MIN_LOG_DENSITY, DensityProgram, GroupLoop, Step
from cogspec.backend.executable import Executable
from cogspec.backend.llvm import vector_math
from cogspec.backend.llvm.assembler import Assembler, Index, Vector
from cogspec.backend.llvm.jit import compile_module
from cogspec.backend.llvm.loop_nests import LANE_COUNT
from cogspec.backend.llvm.lowering import RegionLowering
from cogspec.backend.llvm.memory import Buffer, get_row_major_strides
from cogspec.ir.axes import Axis, count_elements
from cogspec.ir.node import PARAMETRIC, Node
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array

_SIGNATURE = "void @kernel(ptr noalias %position, ptr noalias %gradient, ptr noalias %result, ptr noalias %scratch)"
# Chains call it from several threads with the same arguments, so each call allocates its own scratch memory.
_ENTRY_POINT = """
declare ptr @malloc(i64)
declare void @free(ptr)
define i32 @log_density(i64 %size, ptr %position, ptr %gradient, ptr %result, ptr %data) {{
  %memory = call ptr @malloc(i64 {byte_count})
  %address = ptrtoint ptr %memory to i64
  %is_null = icmp eq i64 %address, 0
  br i1 %is_null, label %retry, label %evaluate
evaluate:
  %negated = sub i64 0, %address
  %padding = and i64 %negated, 63
  %scratch = getelementptr i8, ptr %memory, i64 %padding
  call void @kernel(ptr %position, ptr %gradient, ptr %result, ptr %scratch)
  call void @free(ptr %memory)
  %value = load double, ptr %result
  %is_nan = fcmp uno double %value, %value
  br i1 %is_nan, label %retry, label %return
retry:
  %status = call i32 inttoptr (i64 {fallback} to ptr)(i64 %size, ptr %position, ptr %gradient, ptr %result, ptr %data)
  ret i32 %status
return:
  ret i32 0
}}
"""


class DensityKernel:
    """The function `int (size, position, gradient, log_density, data)` at `address`, valid while this object lives.

    Where float64 gives a result that is not finite, it calls `fallback`, a C function with the same signature.
    """

    def __init__(self, program: DensityProgram, fallback: Any) -> None:
        lowering = _ProgramLowering(program)
        self._referents = program, fallback, lowering.memory.constants  # the code holds their addresses
        entry_point = _ENTRY_POINT.format(
            byte_count=8 * lowering.memory.scratch_size + 64, fallback=ctypes.cast(fallback, ctypes.c_void_p).value
        )
        text = lowering.assembler.format_module(_SIGNATURE) + entry_point
        self._engine = compile_module(text, lowering.memory.constants, optimizes=True)
        self.address: int = self._engine.get_function_address("log_density")


class _ProgramLowering:
    def __init__(self, program: DensityProgram) -> None:
        self._program, self.assembler = program, Assembler()
        self._region = RegionLowering(self.assembler, reassociates=False)
        self.memory, buffers = self._region.memory, self._region.buffers
        position = program.population_position
        buffers[position] = Buffer("%position", get_row_major_strides(position.axes), 1, is_uniform=True)
        buffers |= {node: self.memory.embed_constant(x, node.axes) for node, x in program.population_settings.items()}
        self._lower_steps(program.prologue)

        # The last block of a loop reads and writes past its columns, so the matrices are copied to and from wider ones.
        self._width = (math.ceil(program.group_shape[1] / LANE_COUNT) + 1) * LANE_COUNT
        self._matrices: dict[Node, str] = {}
        if program.group_position and program.group_gradient:
            size = program.group_shape[0] * self._width // LANE_COUNT
            for node in (program.group_position, program.group_gradient, *program.group_settings):
                self.memory.fill_buffer(matrix := self.memory.allocate_buffer((Axis("vector", size),)), 0)
                self._matrices[node] = matrix.pointer
            self._copy_matrix(program.group_position, self._get_group_pointer("%position"), is_input=True)
            for node, array in program.group_settings.items():
                self._copy_matrix(node, self.memory.embed_constant(array, ()).pointer, is_input=True)

        totals = {total: self.memory.allocate_buffer(total.axes) for total in program.totals}
        for buffer in totals.values():
            self.memory.fill_buffer(buffer, 0)
        for loop in program.loops:
            self._lower_loop(loop, totals)
        for total, buffer in totals.items():
            with self._iterate_elements(total) as indices:
                self.memory.store_vector(buffer, indices, self._sum_lanes(self.memory.load_vector(buffer, indices)))
        self._region.buffers |= totals
        self._lower_steps(program.epilogue)
        if program.group_gradient:
            self._copy_matrix(program.group_gradient, self._get_group_pointer("%gradient"), is_input=False)
        self._store_results()

    def _lower_steps(self, steps: Sequence[Step], outputs: dict[Node, Buffer] | None = None) -> None:
        """Emit `steps`. A target is stored in its buffer in `outputs`, or otherwise in a new one."""
        for step in steps:
            lower_fixed_points(self._region, list(step.values()))
            targets = {node: (outputs or {}).get(node) or self.memory.allocate_buffer(node.axes) for node in step}
            self._region.lower_region([(step[node], buffer) for node, buffer in targets.items()])
            self._region.buffers |= targets

    def _lower_loop(self, loop: GroupLoop, totals: dict[Node, Buffer]) -> None:
        assembler, memory, group_count = self.assembler, self.memory, loop.columns.stop - loop.columns.start
        data, outer_buffers = _precompute_data(loop), dict(self._region.buffers)
        with assembler.emit_loop(0, math.ceil(group_count / LANE_COUNT)) as block:
            column = assembler.add_indices(assembler.multiply_indices(block, LANE_COUNT), loop.columns.start)
            matrices = {
                node: Buffer(assembler.offset_pointer(pointer, column), get_row_major_strides(node.axes), self._width)
                for node, pointer in self._matrices.items()
            }
            self._region.buffers |= matrices
            for node, array in data.items():
                self._region.buffers[node] = self._embed_blocks(array, block)._replace(
                    strides=get_row_major_strides(node.axes)
                )
            self._lower_steps(loop.steps, matrices)
            is_group = memory.load_vector(self._embed_blocks(np.ones(group_count), block, "constant"), {}) > 0
            for total, addend in self._program.totals.items():
                with self._iterate_elements(total) as indices:
                    value = vector_math.where(is_group, memory.load_vector(self._region.buffers[addend], indices), 0)
                    memory.store_vector(totals[total], indices, memory.load_vector(totals[total], indices) + value)
        self._region.buffers = outer_buffers

    def _embed_blocks(self, array: Array, block: Index, padding_mode: str = "edge") -> Buffer:
        """Return the part for `block` of `array`, whose last dimension is the groups. Each part is contiguous."""
        matrix = array.reshape(-1, array.shape[-1])
        padded: Array = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % LANE_COUNT)], padding_mode)  # type: ignore[call-overload]
        pointer = self.memory.embed_constant(padded.reshape(len(matrix), -1, LANE_COUNT).swapaxes(0, 1), ()).pointer
        offset = self.assembler.multiply_indices(block, len(matrix) * LANE_COUNT)
        return Buffer(self.assembler.offset_pointer(pointer, offset), {})

    def _get_group_pointer(self, vector: str) -> str:
        return self.assembler.offset_pointer(vector, self._program.population_size)

    def _copy_matrix(self, node: Node, pointer: str, is_input: bool) -> None:
        """Copy the matrix at `pointer` to the padded one for `node` if `is_input`, and otherwise back."""
        assembler, (row_count, column_count) = self.assembler, self._program.group_shape
        with assembler.emit_loop(0, row_count) as row:
            padded = assembler.offset_pointer(self._matrices[node], assembler.multiply_indices(row, self._width))
            packed = assembler.offset_pointer(pointer, assembler.multiply_indices(row, column_count))
            target, source = (padded, packed) if is_input else (packed, padded)
            assembler.emit_statement(
                f"call void @llvm.memcpy.p0.p0.i64(ptr {target}, ptr {source}, i64 {8 * column_count}, i1 false)"
            )

    @contextmanager
    def _iterate_elements(self, node: Node) -> Iterator[dict[Axis, Index]]:
        """Repeat the code emitted inside for each element of `node`, which has at most one axis."""
        with self.assembler.emit_loop(0, count_elements(node.axes)) as index:
            yield dict.fromkeys(node.axes, index)

    def _sum_lanes(self, vector: Vector) -> Vector:
        total, *others = self.assembler.extract_lanes(vector.register)
        for lane in others:
            total = self.assembler.emit_pure(f"fadd double {total}, {lane}")
        return self.assembler.splat_scalar(total)

    def _store_results(self) -> None:
        """Store the population gradient and the log density, which is NaN unless both are finite or it is -inf.

        A group's gradient is not tested, since it is finite if its addend to the population's is.
        """
        assembler, memory, buffers, program = self.assembler, self.memory, self._region.buffers, self._program

        def store_scalar(value: Vector, pointer: str) -> None:
            assembler.emit_statement(f"store double {assembler.extract_lanes(value.register)[0]}, ptr {pointer}")

        log_density = memory.load_vector(result := buffers[program.log_density], {})
        memory.store_vector(result, {}, log_density + (log_density - log_density))
        with self._iterate_elements(program.population_gradient) as indices:
            value = memory.load_vector(buffers[program.population_gradient], indices)
            store_scalar(value, assembler.offset_pointer("%gradient", *indices.values()))
            memory.store_vector(result, {}, memory.load_vector(result, {}) + (value - value))
        checked = memory.load_vector(result, {})
        store_scalar(vector_math.where(checked < MIN_LOG_DENSITY, -math.inf, checked), "%result")


def _precompute_data(loop: GroupLoop) -> dict[Node, Array]:
    """Return the value for each group of the nodes that `loop` reads, and that depend on its data alone."""
    outputs = [operand for step in loop.steps for operand in step.values()]
    is_data: dict[Node, bool] = {}
    for node in sort_topologically(outputs, lambda node: node.get_inputs() if node.flags & PARAMETRIC else []):
        if node.flags & PARAMETRIC:
            reads = [read for read in node.get_inputs() if read.flags & PARAMETRIC]
            is_data[node] = all(is_data[read] for read in reads) if reads else node in loop.data
    reads = [read for node in is_data if not is_data[node] for read in node.get_inputs() if is_data.get(read)]
    nodes = list(dict.fromkeys(reads))
    executable = Executable(nodes, is_adaptive=False, are_outputs_independent=True)
    return dict(zip(nodes, executable(loop.data, loop.columns.stop - loop.columns.start), strict=True))
