"""Lowers a `FixedPoint` to a loop that runs until every lane has converged."""

from collections.abc import Sequence

from cogspec.backend.llvm.assembler import MASK
from cogspec.backend.llvm.finiteness import is_constant
from cogspec.backend.llvm.loop_nests import LANE_COUNT
from cogspec.backend.llvm.lowering import RegionLowering
from cogspec.backend.llvm.memory import Buffer
from cogspec.ir.builder import apply_op, make_select, reduce_axes
from cogspec.ir.evaluator import Schedule
from cogspec.ir.node import Node, Operand
from cogspec.ir.nodes.loops import MAX_ITERATIONS, FixedPoint, make_carry


def lower_fixed_points(region: RegionLowering, outputs: Sequence[Operand]) -> None:
    """Store each fixed point that `outputs` read, outside any other loop, in a buffer of `region`."""
    schedule = Schedule(outputs, lambda node: node in region.buffers or is_constant(node))
    for node in schedule.steps:
        if isinstance(node, FixedPoint):
            region.buffers[node] = _lower_loop(region, node)


def _lower_loop(region: RegionLowering, loop: FixedPoint) -> Buffer:
    """Follow `FixedPoint.run_iterations`, except that a cycle runs to the iteration limit."""
    assembler, memory = region.assembler, region.memory

    def store_operands(operands: dict[Node, Operand]) -> None:
        buffers = {node: memory.allocate_buffer(node.axes) for node in operands}
        region.lower_region([(operands[node], buffer) for node, buffer in buffers.items()])
        region.buffers |= buffers

    reads = [read for read in loop.operands[len(loop.carries) :] if isinstance(read, Node)]
    store_operands({read: read for read in reads if read not in region.buffers and not is_constant(read)})
    outer_buffers = dict(region.buffers)
    status = make_carry(loop.converged.axes)  # 0 while an element is active, 1 once it has converged, or NaN
    store_operands({**dict(zip(loop.carries, loop.operands, strict=False)), status: 0})
    updates: dict[Node, Operand] = {status: make_select(status, [loop.converged, 1])}
    updates |= {carry: make_select(status, [x, carry]) for carry, x in zip(loop.carries, loop.updates, strict=True)}
    copies, is_active = {carry: make_carry(carry.axes) for carry in updates}, make_carry(())
    stop = f"%stop{memory.scratch_size}"  # the body defines it
    with assembler.emit_loop(0, stop):
        store_operands({copies[carry]: update for carry, update in updates.items()})
        region.lower_region([(copy, region.buffers[carry]) for carry, copy in copies.items()])
        store_operands({is_active: reduce_axes("or", apply_op("not", status), status.axes)})
        lanes = memory.load_vector(region.buffers[is_active], {}) > 0
        bits = assembler.emit_value(f"bitcast {MASK} {lanes.register} to i{LANE_COUNT}")
        continues = assembler.emit_value(f"icmp ne i{LANE_COUNT} {bits}, 0")
        assembler.emit_statement(f"{stop} = select i1 {continues}, i64 {MAX_ITERATIONS - 1}, i64 0")
    result = memory.allocate_buffer(loop.axes)
    region.lower_region([(apply_op("guard", loop.carries[-1], status), result)])
    region.buffers = outer_buffers
    return result
