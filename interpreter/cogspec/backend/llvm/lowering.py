"""Lowers array IR to loop nests. Inside a nest, the short axes are unrolled through the scalar IR."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from cogspec.backend.llvm import vector_math
from cogspec.backend.llvm.assembler import MASK, Assembler, Index, LoopVariable, Vector
from cogspec.backend.llvm.finiteness import FinitenessAnalysis, is_constant
from cogspec.backend.llvm.loop_nests import (
    LANE_COUNT,
    LoopNest,
    assign_loop_nests,
    get_loop_axes,
    group_by_nest,
    is_accumulated,
    is_table_lookup,
    reads_memory,
)
from cogspec.backend.llvm.memory import Buffer, Indices, Memory, get_row_major_strides
from cogspec.backend.llvm.scalar_codegen import Float64ScalarBuilder
from cogspec.ir.axes import Axes, Axis, count_elements
from cogspec.ir.evaluator import Schedule, evaluate_constant
from cogspec.ir.node import (
    CARRIED,
    MAY_BE_NAN,
    Node,
    Operand,
    fetch_aligned,
    get_axes,
    get_flags,
    merge_axes,
)
from cogspec.ir.nodes.elementwise import Select
from cogspec.ir.nodes.indexing import Broadcast, DynamicGather, Gather
from cogspec.ir.nodes.leaves import Parameter
from cogspec.ir.nodes.reductions import Contract, Reduce
from cogspec.ir.nodes.scan import Scan
from cogspec.ir.primitives import IDENTITIES, PRIMITIVES, Op
from cogspec.ir.scalar.nodes import Scalar
from cogspec.ir.scalar.optimizer import optimize_scalar_graph
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array, to_float

_MAX_PROMOTED_ELEMENTS = 12  # with more, registers would be spilled

type Store = tuple[Operand, Buffer]  # the operand is broadcast to the axes of the buffer
type StoreObserver = Callable[[list[Vector]], None]


class RegionLowering:
    """Emits the code of a kernel. `buffers` holds each node whose value is in memory."""

    def __init__(self, assembler: Assembler, reassociates: bool, has_persistent_scratch: bool = False) -> None:
        """With `reassociates`, sums of products are refactored, and 0 times NaN may be NaN.

        `has_persistent_scratch` states that scratch memory starts as NaN, and that only this code changes it.
        """
        self._has_persistent_scratch = has_persistent_scratch
        self.assembler, self.memory, self.reassociates = assembler, Memory(assembler), reassociates
        self.buffers: dict[Node, Buffer] = {}
        self.finiteness = FinitenessAnalysis()
        self.lookup_tables: dict[Node, tuple[Buffer, Axis]] = {}  # the options of each table lookup, along the axis

    def lower_region(self, stores: Sequence[Store], on_store: StoreObserver | None = None) -> None:
        """Compute and store the operands of `stores`, passing `on_store` the vectors that each nest stores."""
        schedule = Schedule([operand for operand, _ in stores], lambda node: node in self.buffers or is_constant(node))
        nests, stored = assign_loop_nests(schedule)
        tasks: list[tuple[LoopNest, tuple[Operand, Buffer | None]]] = []
        for operand, buffer in stores:
            nest = LoopNest(0, get_loop_axes(tuple(sorted(buffer.strides, key=lambda axis: axis.order))))
            if isinstance(operand, Node) and operand in nests:
                is_fused = (
                    nests[operand].axes == nest.axes and not isinstance(operand, Scan) and not is_accumulated(operand)
                )
                nest = nest._replace(level=nests[operand].level + (not is_fused))
                stored.update(() if is_fused else [operand])
            tasks.append((nest, (operand, buffer)))
        for node in filter(stored.__contains__, schedule.steps):  # a scan emits its own loop
            tasks.append((nests[node]._replace(axes=()) if isinstance(node, Scan) else nests[node], (node, None)))
        lookups = list(filter(is_table_lookup, schedule.steps))
        for nest, nest_tasks in group_by_nest(tasks):
            for node in [node for node in lookups if nests[node].level <= nest.level]:
                self._store_options(node)
                lookups.remove(node)
            new_buffers = self._prepare_buffers(
                [node for node, x in nest_tasks if x is None and isinstance(node, Node)]
            )
            spills = [(node, buffer) for node, buffer in new_buffers.items() if not isinstance(node, Scan)]
            results = [(operand, buffer) for operand, buffer in nest_tasks if buffer is not None]
            if spills or results:
                stops: list[Index] = [axis.size for axis in nest.axes]
                index = None if results else _find_slice_index([node for node, _ in spills])
                if self._has_persistent_scratch and stops and index:
                    stops[0] = self._limit_if_unchanged(index, nest.axes[0].size)
                with ExitStack() as loops:
                    pairs = zip(nest.axes, stops, strict=True)
                    indices = {axis: loops.enter_context(self.assembler.emit_loop(0, stop)) for axis, stop in pairs}
                    _NestBody(self, indices).emit_stores(spills, results, on_store)
            self.buffers |= new_buffers

    def get_buffer(self, operand: Operand) -> Buffer:
        if isinstance(operand, Node) and operand in self.buffers:
            return self.buffers[operand]
        buffer = self.memory.embed_constant(evaluate_constant(operand), get_axes(operand))
        return self.buffers.setdefault(operand, buffer) if isinstance(operand, Node) else buffer

    def _limit_if_unchanged(self, index: Node, count: int) -> Index:
        """Return 1 if `index` is as in the previous block, whose slices are still stored, and otherwise `count`."""
        previous, current = self.memory.allocate_buffer(()), self.memory.load_vector(self.buffers[index], {})
        is_changed = self.memory.load_vector(previous, {}) != current
        self.memory.store_vector(previous, {}, current)
        emit = self.assembler.emit_value
        bits = emit(f"bitcast {MASK} {is_changed.register} to i{LANE_COUNT}")
        return emit(f"select i1 {emit(f'icmp ne i{LANE_COUNT} {bits}, 0')}, i64 {count}, i64 1")

    def _store_options(self, select: Node) -> None:
        axis, options = Axis("option", len(select.operands) - 1), select.operands[1:]
        table = self.memory.allocate_buffer((axis, *merge_axes(options)))
        stores = [(option, self.memory.slice_buffer(table, {axis: index})) for index, option in enumerate(options)]
        _NestBody(self, {}).emit_stores([], stores, None)
        self.lookup_tables[select] = table, axis

    def _prepare_buffers(self, nodes: Sequence[Node]) -> dict[Node, Buffer]:
        """Return a buffer for each of `nodes`: complete for a scan, and holding the identity for an accumulation."""
        buffers: dict[Node, Buffer] = {}
        loops: dict[tuple[int, bool], dict[Scan, Buffer]] = {}  # fused, so that their dependency chains overlap
        for scan in sorted([node for node in nodes if isinstance(node, Scan)], key=lambda x: -len(x.carries)):
            loop = loops.setdefault((scan.axis.size, scan.is_reversed), {})
            if extension := next((other for other in loop if other.is_extension_of(scan)), None):
                strides = dict(loop[extension].strides)
                strides[scan.state_axis] = strides.pop(extension.state_axis)
                buffers[scan] = loop[extension]._replace(strides=strides)
            else:
                row_axes = (*scan.get_shared_axes(), scan.state_axis)
                history = self.memory.allocate_buffer((scan.axis, *row_axes), padding=count_elements(row_axes))
                buffers[scan] = loop[scan] = history
        for (length, is_reversed), histories in loops.items():
            self._lower_scans(histories, length, is_reversed)
        for node in [node for node in nodes if node not in buffers]:
            buffers[node] = self.memory.allocate_buffer(node.axes)
            if is_accumulated(node):
                self.memory.fill_buffer(buffers[node], to_float(IDENTITIES[_get_reduction_op(node)]))
        return buffers

    def _lower_scans(self, histories: dict[Scan, Buffer], length: int, is_reversed: bool) -> None:
        """Each step reads its carries from the previous row of its history, which has a row for the initial values."""
        assembler, memory = self.assembler, self.memory

        def view_carries(scan: Scan, step: Index) -> Iterator[Buffer]:
            for offset, axes in scan.list_state_segments():
                segment = memory.slice_buffer(histories[scan], {scan.axis: step, scan.state_axis: offset})
                yield segment._replace(strides={**segment.strides, **get_row_major_strides(axes)})

        def view_promoted_elements(step: Index) -> list[Buffer]:
            """These are also kept in registers, since a round trip through memory would delay every step."""
            carries = [carry for scan in histories for carry in view_carries(scan, step)]
            if sum(count_elements(tuple(carry.strides)) for carry in carries) > _MAX_PROMOTED_ELEMENTS:
                return []
            return [element for carry in carries for element in memory.view_elements(carry)]

        direction, first_step = (-1, length - 1) if is_reversed else (1, 0)
        for scan in histories:
            self.lower_region(list(zip(scan.operands, view_carries(scan, first_step - direction), strict=False)))
        variables = [LoopVariable(memory.load_vector(x, {})) for x in view_promoted_elements(first_step - direction)]
        outer_buffers = self.buffers
        with assembler.emit_loop(0, length, variables) as count:
            step = assembler.add_indices(first_step, assembler.multiply_indices(count, direction))
            previous_step, results = assembler.add_indices(step, -direction), view_promoted_elements(step)
            for element, variable in zip(view_promoted_elements(previous_step), variables, strict=True):
                memory.forwarded[element.pointer] = variable.value
            memory.forwarded |= dict.fromkeys(element.pointer for element in results)
            for scan in histories:
                self.buffers = outer_buffers | dict(zip(scan.carries, view_carries(scan, previous_step), strict=True))
                for placeholder, sequence in zip(scan.slices, scan.get_sequences(), strict=True):
                    self.buffers[placeholder] = memory.slice_buffer(self.get_buffer(sequence), {scan.axis: step})
                self.finiteness.bind_placeholders(scan)
                self.lower_region(list(zip(scan.updates, view_carries(scan, step), strict=True)))
            for element, variable in zip(results, variables, strict=True):
                variable.value = memory.load_vector(element, {})
        self.buffers = outer_buffers


class _NestBody:
    """The innermost body of a nest. A node's value is an array of scalars, with size 1 along each loop axis."""

    def __init__(self, region: RegionLowering, loop_indices: Indices) -> None:
        self._region, self._memory, self._loop_indices = region, region.memory, loop_indices
        self._scalars = Float64ScalarBuilder()
        self._values: dict[Node, Array] = {}

    def emit_stores(self, spills: Sequence[Store], results: Sequence[Store], on_store: StoreObserver | None) -> None:
        """Store the nodes of `spills`, accumulating those that reduce a loop axis, and the operands of `results`."""
        stores, buffers = [*spills, *results], self._region.buffers
        for node in sort_topologically(
            [operand for operand, _ in stores],
            lambda node: [] if node in buffers or is_constant(node) or reads_memory(node) else node.get_inputs(),
        ):
            self._values[node] = (
                self._load_operand(node) if node in buffers or is_constant(node) else self._evaluate_node(node)
            )
        targets, scalars = [], []
        for position, (operand, buffer) in enumerate(stores):
            for indices in self._list_elements(tuple(buffer.strides)):
                targets.append((operand, buffer, indices, position < len(spills)))
                scalars.append(self._read_element(operand, indices))
        if self._region.reassociates:
            scalars = optimize_scalar_graph(scalars, self._scalars.fork_builder())
        vectors = self._scalars.emit_instructions(self._region.assembler, scalars)
        for (operand, buffer, indices, is_spill), value in zip(targets, vectors, strict=True):
            if is_spill and isinstance(operand, Node) and is_accumulated(operand):
                value = PRIMITIVES[_get_reduction_op(operand)].lower(
                    vector_math, self._memory.load_vector(buffer, indices), value
                )
            self._memory.store_vector(buffer, indices, value)
        if on_store and results:
            on_store([value for value, target in zip(vectors, targets, strict=True) if not target[-1]])

    def _fetch_value(self, operand: Operand) -> Array:
        if not isinstance(operand, Node):
            return self._scalars.from_number(operand)
        if operand not in self._values:
            self._values[operand] = self._load_operand(operand)
        return self._values[operand]

    def _read_element(self, operand: Operand, indices: Indices) -> Scalar:
        subscript = [index if isinstance(index := indices[axis], int) else 0 for axis in get_axes(operand)]
        scalar: Scalar = self._fetch_value(operand)[(*subscript, 0)]
        return scalar

    def _evaluate_node(self, node: Node) -> Array:
        match node:
            case Gather() if reads_memory(node):
                return self._lower_gather(node)
            case DynamicGather(operands=(source, index)) if is_constant(source) and not get_axes(index):
                # Each lane reads one whole slice, which is contiguous if the indexed axis is outermost.
                axes = get_axes(source)
                values = np.moveaxis(evaluate_constant(source), axes.index(node.axis), 0)
                buffer = self._memory.embed_constant(values, (node.axis, *node.axes))
                return self._lower_dynamic_gather(node, buffer, node.axis, index)
            case DynamicGather(operands=(source, index)):
                return self._lower_dynamic_gather(node, self._region.get_buffer(source), node.axis, index)
            case Select(operands=(selector, *_)) if is_table_lookup(node):
                return self._lower_dynamic_gather(node, *self._region.lookup_tables[node], selector)
            case Contract() if reads_memory(node):
                operands = [self._load_operand(*pair) for pair in zip(node.operands, node.views, strict=True)]
                return self._scalars.contract_arrays(node.op, operands, node.views, node.axes)
            case Select(operands=(selector, *_)) if get_loop_axes(get_axes(selector)):
                indices, *options = fetch_aligned(node.operands, node.axes, self._fetch_value)
                return self._scalars.select_dynamic(indices, options)
            case Broadcast():
                [array] = fetch_aligned(node.operands, node.axes, self._fetch_value)
                return np.broadcast_to(array, self._get_shape(node.axes))
        return node.evaluate(self._scalars, self._fetch_value)

    def _lower_dynamic_gather(self, node: Node, buffer: Buffer, axis: Axis, index: Operand) -> Array:
        def gather_element(indices: Indices) -> Vector:
            [position] = self._scalars.emit_instructions(self._region.assembler, [self._read_element(index, indices)])
            return self._memory.gather_lanes(buffer, indices, axis, position)

        return self._build_array(node, node.axes, gather_element)

    def _lower_gather(self, node: Gather) -> Array:
        buffer = self._region.get_buffer(node.operands[0])
        readers = {axis: self._make_index_reader(axis, index) for axis, index in node.get_indices().items()}
        nan_indices = [self._region.get_buffer(x) for x in node.operands[1:] if np.isnan(evaluate_constant(x)).any()]

        def load_element(indices: Indices) -> Vector | float:
            source_indices = {**indices, **{axis: read(indices) for axis, read in readers.items()}}
            if not nan_indices and _is_zero_state(node.operands[0], source_indices):
                return 0.0
            value = self._memory.load_vector(buffer, source_indices)
            for index_buffer in nan_indices:
                value = vector_math.where(
                    vector_math.isnan(self._memory.load_vector(index_buffer, indices)), math.nan, value
                )
            return value

        return self._build_array(node, node.axes, load_element)

    def _make_index_reader(self, axis: Axis, index: Operand) -> Callable[[Indices], Index]:
        """Return a function that gives `index` at some indices. It is checked against `axis` here, not at run time."""
        table, axes = np.fmax(evaluate_constant(index), 0).astype(np.int64), get_axes(index)
        assert table.max() < axis.size
        if not get_loop_axes(axes):
            return lambda indices: int(table[tuple([int(indices[own_axis]) for own_axis in axes])])
        buffer = self._memory.embed_constant(table, axes)
        return lambda indices: self._memory.load_index(buffer, indices)

    def _load_operand(self, operand: Operand, view: Axes | None = None) -> Array:
        """Return the elements of `operand` at the current loop indices, with its axes renamed to `view`."""
        axes = get_axes(operand)
        if is_constant(operand) and not get_loop_axes(axes):
            return self._scalars.from_float64(evaluate_constant(operand)[..., None])
        buffer, view = self._region.get_buffer(operand), view or axes
        renamed = buffer._replace(strides={name: buffer.strides[axis] for axis, name in zip(axes, view, strict=True)})
        return self._build_array(operand, view, lambda indices: self._memory.load_vector(renamed, indices))

    def _build_array(self, operand: Operand, axes: Axes, load: Callable[[Indices], Vector | float]) -> Array:
        may_be_nan = bool(get_flags(operand) & (MAY_BE_NAN | CARRIED)) or bool(axes)
        finiteness = self._region.finiteness.analyze_operand(operand)
        scalars = [
            self._scalars.bind_register(value, may_be_nan, finiteness) if isinstance(value, Vector) else value
            for value in map(load, self._list_elements(axes))
        ]
        return np.array(scalars, object).reshape(self._get_shape(axes))

    def _list_elements(self, axes: Axes) -> Iterator[Indices]:
        """Yield the indices of each unrolled element along `axes`, in row-major order."""
        for subscript in np.ndindex(self._get_shape(axes)[:-1]):
            yield {axis: self._loop_indices.get(axis, index) for axis, index in zip(axes, subscript, strict=True)}

    def _get_shape(self, axes: Axes) -> tuple[int, ...]:
        return (*[1 if axis in self._loop_indices else axis.size for axis in axes], 1)


def _is_zero_state(source: Operand, indices: Indices) -> bool:
    """Return whether `source` is a scan whose state at `indices` is 0 at every step, as a sparse tangent is."""
    if not isinstance(source, Scan) or not isinstance(state := indices[source.state_axis], int):
        return False
    starts = [offset for offset, _ in source.list_state_segments()]
    update = source.updates[bisect.bisect_right(starts, state) - 1]
    return is_constant(update) and not evaluate_constant(update).any()


def _find_slice_index(nodes: Sequence[Operand]) -> Node | None:
    """Return the scalar parameter at which all `nodes` slice constants, as in reading one group's data."""
    gathers = [node for node in nodes if isinstance(node, DynamicGather) and is_constant(node.operands[0])]
    if len(gathers) < len(nodes) or len(indices := {node.operands[1] for node in gathers}) != 1:
        return None
    return index if isinstance(index := indices.pop(), Parameter) and not index.axes else None


def _get_reduction_op(node: Node) -> Op:
    return node.op if isinstance(node, Reduce) else "add"
