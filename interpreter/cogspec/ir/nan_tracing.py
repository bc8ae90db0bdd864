"""Explains an undefined result, by tracing its NaN back to the node that produced it."""

from collections.abc import Iterable, Mapping

import numpy as np

from cogspec.errors import DomainError, SpecError
from cogspec.ir import builder
from cogspec.ir.axes import Coordinates, count_elements, unravel_index
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.evaluator import evaluate_extended_range
from cogspec.ir.extended_range import EXTENDED_RANGE
from cogspec.ir.node import Node, Operand, get_axes
from cogspec.ir.nodes.elementwise import Elementwise
from cogspec.ir.nodes.loops import FixedPoint
from cogspec.ir.nodes.scan import Scan
from cogspec.ir.types import Array, to_float

_DIVERGENCE_THRESHOLD = 1e100


def trace_nan_source(node: Node, coordinates: Coordinates, point: Mapping[Node, Array]) -> SpecError:
    """Return the error that makes `node` NaN at `coordinates`, with the parameter values `point`."""
    tracer = _NanTracer(point)
    while source := tracer.find_source(node, coordinates):
        node, coordinates = source
    make_error = node.get_error_factory()
    if make_error is None:
        return DomainError(None, "the result is not a number", "Look for an infinite value, such as log(0).")
    reported = node.operands[2 * (node.op == "guard") :] if isinstance(node, Elementwise) else ()
    return make_error(*(tracer.read_element(operand, coordinates) for operand in reported))


class _NanTracer:
    def __init__(self, point: Mapping[Node, Array]) -> None:
        self._inputs = dict(point)
        self._values = dict(point)
        self._bindings: dict[Node, tuple[Operand, Coordinates]] = {}  # the element that each scan placeholder holds

    def read_element(self, operand: Operand, coordinates: Coordinates) -> float:
        if not isinstance(operand, Node):
            return to_float(operand)
        return float(self._get_array(operand)[tuple([coordinates.get(axis, 0) for axis in operand.axes])])

    def find_source(self, node: Node, coordinates: Coordinates) -> tuple[Node, Coordinates] | None:
        """Return an element of an operand that propagated NaN to `node` at `coordinates`, if there is one."""
        [resolved] = resolve_queries([node])
        assert isinstance(resolved, Node)
        if isinstance(resolved, FixedPoint):
            return self._find_source_in_loop(resolved, coordinates)
        coordinates = {axis: coordinates[axis] for axis in node.axes if axis in coordinates}
        if isinstance(resolved, Scan):
            return self._find_source_in_scan(resolved, coordinates)
        if node in self._bindings:
            operand, bound_coordinates = self._bindings[node]
            return self._find_nan([(operand, coordinates | bound_coordinates)])
        return self._find_nan(resolved.list_nan_sources(coordinates, self.read_element))

    def _find_source_in_loop(self, loop: FixedPoint, coordinates: Coordinates) -> tuple[Node, Coordinates] | None:
        """Repeat the update of `loop` that failed. If the carries have diverged, the loop itself is the source."""
        coordinates = {axis: index for axis, index in coordinates.items() if axis in loop.converged.axes}
        if source := self._find_nan((initial, coordinates) for initial in loop.operands[: len(loop.carries)]):
            return source
        carries, _ = loop.run_iterations(lambda operand: evaluate_extended_range([operand], self._inputs)[0])
        self._inputs |= carries
        self._values |= carries
        if not all((np.abs(values) < _DIVERGENCE_THRESHOLD).all() for values in carries.values()):
            return None
        return self._find_nan((update, coordinates) for update in loop.updates)

    def _find_source_in_scan(self, scan: Scan, coordinates: Coordinates) -> tuple[Node, Coordinates] | None:
        """Repeat the step of `scan` at which the element at `coordinates` became NaN."""
        history = self._get_array(scan)[tuple([slice(None) if a is scan.axis else coordinates[a] for a in scan.axes])]
        step, direction = coordinates[scan.axis], -1 if scan.is_reversed else 1
        while 0 <= step - direction < len(history) and np.isnan(history[step - direction]):
            step -= direction
        if 0 <= step - direction < len(history):
            carried = [(node, {scan.axis: step - direction}) for node in scan.extract_histories(builder)]
        else:
            carried = [(builder.broadcast_to(x, c.axes), {}) for x, c in zip(scan.operands, scan.carries, strict=False)]
        sliced = [(sequence, {scan.axis: step}) for sequence in scan.get_sequences()]
        for node in scan.schedule_body().steps:
            self._values.pop(node, None)
        for placeholder, (operand, bound) in zip((*scan.carries, *scan.slices), (*carried, *sliced), strict=True):
            [array] = evaluate_extended_range([operand], self._values)
            element = array[tuple([bound.get(axis, slice(None)) for axis in get_axes(operand)])]
            self._inputs[placeholder] = self._values[placeholder] = element
            self._bindings[placeholder] = operand, bound
        for update, (offset, axes) in zip(scan.updates, scan.list_state_segments(), strict=True):
            if 0 <= (index := coordinates[scan.state_axis] - offset) < count_elements(axes):
                return self._find_nan([(update, coordinates | unravel_index(index, axes))])
        return None

    def _find_nan(self, candidates: Iterable[tuple[Operand, Coordinates]]) -> tuple[Node, Coordinates] | None:
        """Return the first of `candidates` that is NaN, at any index of the axes that its coordinates omit."""
        for node, coordinates in candidates:
            if isinstance(node, Node):
                subscript = tuple([coordinates.get(axis, slice(None)) for axis in node.axes])
                if len(matches := np.argwhere(np.isnan(self._get_array(node)[subscript]))):
                    free_axes = [axis for axis in node.axes if axis not in coordinates]
                    return node, coordinates | dict(zip(free_axes, matches[0].tolist(), strict=True))
        return None

    def _get_array(self, node: Node) -> Array:
        if node not in self._values:
            [self._values[node]] = evaluate_extended_range([node], self._inputs, on_node_evaluated=self._record_value)
        return self._values[node][..., 0]

    def _record_value(self, node: Node, array: Array) -> None:
        self._values[node] = EXTENDED_RANGE.to_float64(array)
