"""Compiles IR to machine code, and runs it on a batch of parameter points."""

import ctypes
import functools
import math
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from cogspec.backend.llvm import vector_math
from cogspec.backend.llvm.assembler import Assembler, Vector
from cogspec.backend.llvm.finiteness import is_constant
from cogspec.backend.llvm.jit import compile_module, get_thread_pool
from cogspec.backend.llvm.loop_nests import LANE_COUNT
from cogspec.backend.llvm.lowering import RegionLowering
from cogspec.backend.llvm.memory import Buffer, get_row_major_strides
from cogspec.ir.axes import get_shape
from cogspec.ir.evaluator import Schedule
from cogspec.ir.node import Node
from cogspec.ir.nodes.leaves import Parameter
from cogspec.ir.types import Array

_SIGNATURE = (
    "void @kernel(ptr noalias %arrays, ptr noalias %scratch, i64 %first_block, i64 %end_block, i64 %last_point)"
)
_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_MAX_CALL_OPERATIONS = 4_000_000  # vector operations in one call, so that Ctrl-C is handled promptly
_MIN_THREAD_OPERATIONS = 150_000  # vector operations that repay handing work to another thread
_CACHE_LINE_DOUBLES = 8
_MIN_STACKED_COUNT = 32  # scalar parameters


class Kernel:
    """Computes `outputs`, which take about `operation_count` operations, for `LANE_COUNT` points at a time."""

    def __init__(
        self,
        outputs: Sequence[Node],
        operation_count: int,
        reassociates: bool = False,
        optimizes: bool = True,
        validates_inputs: bool = False,
    ) -> None:
        """With `reassociates`, an output may be NaN where 0 should have absorbed a NaN.

        With `validates_inputs`, the parameters must have no axes. They are read at any stride, and one that is out of
        bounds counts as an output that is not finite, which saves two passes over the memory of a large sweep.
        """
        schedule = Schedule(outputs, lambda node: isinstance(node, Parameter) or is_constant(node))
        self.outputs, self._operation_count = outputs, max(operation_count, 1)
        self._parameters = [node for node in schedule.inputs if isinstance(node, Parameter)]
        self._validates_inputs = validates_inputs
        # The elements of a plate are passed as one matrix, since describing each array would take longer than the call.
        scalars = [node for node in self._parameters if not node.axes]
        self._stacked_count = len(scalars) if len(scalars) >= _MIN_STACKED_COUNT and not validates_inputs else 0
        self._parameters.sort(key=lambda node: bool(node.axes))
        assembler = Assembler()
        region = RegionLowering(assembler, reassociates, has_persistent_scratch=True)
        status = region.memory.allocate_buffer(())  # NaN once an output is not finite

        def update_status(values: list[Vector]) -> None:
            # A sum that overflows only makes the caller check the outputs itself.
            total = functools.reduce(operator.add, values)
            region.memory.store_vector(status, {}, region.memory.load_vector(status, {}) + (total - total))

        with assembler.emit_loop("%first_block", "%end_block") as block:
            # The last block overlaps the one before, so that no block is partial.
            point = assembler.emit_call(
                "llvm.smin", "i64", str(assembler.multiply_indices(block, LANE_COUNT)), "%last_point"
            )
            for index, node in enumerate(self._parameters):
                if validates_inputs:
                    value = _load_strided_lanes(assembler, index, point)
                    region.buffers[node] = region.memory.allocate_buffer(())
                    region.memory.store_vector(region.buffers[node], {}, value)
                    is_in_bounds = (value >= float(node.bounds[0])) & (value <= float(node.bounds[1]))
                    update_status([vector_math.where(is_in_bounds, 0, math.nan)])
                else:
                    region.buffers[node] = _bind_array(assembler, index, node, point)
            indexed_outputs = enumerate(outputs, len(self._parameters))
            region.lower_region([(x, _bind_array(assembler, i, x, point)) for i, x in indexed_outputs], update_status)
        self._constants, self._scratch_size = region.memory.constants, region.memory.scratch_size
        self._engine = compile_module(assembler.format_module(_SIGNATURE), self._constants, optimizes)
        self._function = _PROTOTYPE(self._engine.get_function_address("kernel"))
        self._idle_scratch: list[Array] = []

    def run(self, parameter_batch: Mapping[Node, Array], batch_size: int) -> tuple[list[Array], bool]:
        """Return each output at `batch_size` points, and whether they are known to be finite."""
        width = max(batch_size, LANE_COUNT)
        inputs = [
            _pad_input(parameter_batch[node], node, batch_size) for node in self._parameters[self._stacked_count :]
        ]
        if not self._validates_inputs:
            inputs = list(map(np.ascontiguousarray, inputs))
        results = [np.empty((*[axis.size for axis in node.axes], width)) for node in self.outputs]
        arrays, block_count = [*inputs, *results], math.ceil(width / LANE_COUNT)
        thread_count = (
            min(os.process_cpu_count() or 1, block_count, block_count * self._operation_count // _MIN_THREAD_OPERATIONS)
            or 1
        )
        blocks_per_call = max(
            1, min(math.ceil(block_count / thread_count), _MAX_CALL_OPERATIONS // self._operation_count)
        )

        descriptors = np.array(
            [(x.ctypes.data, x.shape[-1], x.strides[-1] // 8 * (x.shape[-1] == width)) for x in arrays], np.int64
        )

        if self._stacked_count:
            arrays.append(matrix := np.empty((self._stacked_count, width)))
            for row, node in zip(matrix[:, :batch_size], self._parameters, strict=False):
                row[:] = parameter_batch[node]
            matrix[:, batch_size:] = matrix[:, :1]
            rows = np.tile(np.array([matrix.ctypes.data, width, 1], np.int64), (len(matrix), 1))
            rows[:, 0] += np.arange(len(matrix)) * matrix.strides[0]
            descriptors = np.vstack([rows, descriptors])

        def run_blocks(first_block: int, arrays: list[Array]) -> bool:
            """The call owns `arrays`, so that they outlive it even if Ctrl-C ends `run`."""
            scratch = self._acquire_scratch()
            scratch[:LANE_COUNT] = 0
            end_block = min(first_block + blocks_per_call, block_count)
            self._function(descriptors.ctypes.data, scratch.ctypes.data, first_block, end_block, width - LANE_COUNT)
            is_finite = not scratch[:LANE_COUNT].any()
            self._idle_scratch.append(scratch)
            return is_finite

        is_finite, first_blocks = True, range(0, block_count, blocks_per_call)
        for start in range(0, len(first_blocks), thread_count):
            calls = [
                functools.partial(run_blocks, first, arrays) for first in first_blocks[start : start + thread_count]
            ]
            if self._operation_count > _MAX_CALL_OPERATIONS:  # even one block is too long for the calling thread
                results_are_finite = [future.result() for future in list(map(_start_daemon_thread, calls))]
            else:
                futures = [get_thread_pool(os.getpid()).submit(call) for call in calls[1:]]
                results_are_finite = [calls[0](), *(future.result() for future in futures)]
            is_finite &= all(results_are_finite)
        return [result[..., :batch_size] for result in results], is_finite

    def _acquire_scratch(self) -> Array:
        try:
            return self._idle_scratch.pop()
        except IndexError:
            memory = np.full(self._scratch_size + _CACHE_LINE_DOUBLES, np.nan)
            return memory[-memory.ctypes.data // 8 % _CACHE_LINE_DOUBLES :]


def _load_descriptor(assembler: Assembler, index: int, point: str) -> tuple[str, str, str]:
    """Return the address of `point` in the argument `index`, its row length, and its stride between points."""
    address, row_length, point_stride = (
        assembler.emit_pure(f"load i64, ptr {assembler.offset_pointer('%arrays', 3 * index + field)}")
        for field in range(3)
    )
    pointer = assembler.emit_pure(f"inttoptr i64 {address} to ptr")
    return assembler.offset_pointer(pointer, assembler.multiply_indices(point, point_stride)), row_length, point_stride


def _bind_array(assembler: Assembler, index: int, node: Node, point: str) -> Buffer:
    pointer, row_length, _ = _load_descriptor(assembler, index, point)
    return Buffer(pointer, get_row_major_strides(node.axes), row_length)


def _load_strided_lanes(assembler: Assembler, index: int, point: str) -> Vector:
    pointer, _, stride = _load_descriptor(assembler, index, point)
    lanes = [assembler.offset_pointer(pointer, assembler.multiply_indices(stride, lane)) for lane in range(LANE_COUNT)]
    return assembler.pack_lanes([assembler.emit_value(f"load double, ptr {lane}") for lane in lanes])


def _pad_input(array: Array, node: Node, batch_size: int) -> Array:
    """Return `array` as aligned float64, with its last point repeated until it fills the lanes."""
    if array.shape[:-1] != (get_shape(node.axes) if node.axes else ()) or array.shape[-1] not in (1, batch_size):
        raise ValueError(f"an input of shape {array.shape} does not have the axes {node.axes} and {batch_size} points")
    if array.shape[-1] < LANE_COUNT:
        array = array.take(range(LANE_COUNT), -1, mode="clip")
    return array if array.dtype == np.float64 and array.flags.aligned else array.astype(np.float64)


def _start_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` in a thread that does not delay exit. Unlike native code, waiting for it is interruptible."""
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="cogspec", daemon=True).start()
    return future
