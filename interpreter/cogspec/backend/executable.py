"""IR prepared for evaluation at a batch of parameter points."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from cogspec.backend.cost_model import get_backend_override, measure_cost, select_native_nodes
from cogspec.ir.axes import count_elements, get_shape
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.domains import FLOAT64
from cogspec.ir.evaluator import Schedule, evaluate_constants, evaluate_extended_range
from cogspec.ir.node import PARAMETRIC, Node, Operand, get_axes
from cogspec.ir.nodes.leaves import Parameter
from cogspec.ir.nodes.scan import Scan
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array
lazy from cogspec.backend.llvm.kernel import Kernel

_MAX_BLOCK_ELEMENTS = 250_000  # in the largest array of one block of points
_SCAN_BLOCK_FACTOR = 16
_MAX_DERIVATIVE_RETRY_CALLS = 1000  # such a long retry is seldom of use: the cause is usually sqrt(0) or the like
_LIVE_BLOCK_FACTOR = 16  # times `_MAX_BLOCK_ELEMENTS`, in all the arrays that are live together


class Executable:
    """Evaluates the constant part of `outputs` once, and the parametric part for one block of points at a time.

    It starts on the numpy evaluator, and compiles native code once the estimated time of its calls repays that. The
    two differ in rounding, so a caller whose results must not depend on earlier calls sets `is_adaptive` to false:
    each call then chooses by its own batch size, as if it would be repeated `expected_call_count` times.
    Without `optimizes_code`, native code compiles about 3 times faster, and runs about 1.4 times slower.
    `validates_inputs` enables `run_if_valid`. With `has_derivatives`, the later outputs are derivatives of the first,
    and are not recomputed in extended range where it is undefined or, in a long computation, where it is finite.
    """

    def __init__(
        self,
        outputs: Sequence[Operand],
        is_adaptive: bool = True,
        expected_call_count: int = 1,
        are_outputs_independent: bool = False,
        optimizes_code: bool = True,
        retries_in_extended_range: bool = True,
        validates_inputs: bool = False,
        has_derivatives: bool = False,
    ) -> None:
        self.outputs = resolve_queries(outputs)
        self._schedule = Schedule(self.outputs, _is_input)
        self.parameters = [node for node in self._schedule.inputs if isinstance(node, Parameter)]
        constants = [node for node in self._schedule.inputs if not isinstance(node, Parameter)]
        _evaluate_long_scans(constants)
        self._constants = dict(zip(constants, evaluate_constants(constants), strict=True))
        self._is_adaptive, self._expected_call_count = is_adaptive, expected_call_count
        self._are_outputs_independent, self._has_derivatives = are_outputs_independent, has_derivatives
        self._optimizes_code, self.retries_in_extended_range = optimizes_code, retries_in_extended_range
        self._validates_inputs = validates_inputs and not any(node.axes for node in self.parameters)
        self._backend_override = get_backend_override()
        self._cost, self._numpy_seconds = measure_cost(self._schedule.steps), 0.0

    def __call__(self, parameter_batch: Mapping[Node, Array], batch_size: int = 1) -> list[Array]:
        """Return each output at `batch_size` points. Each array of `parameter_batch` has that batch size, or 1."""
        inputs: dict[Node, Array] = {node: parameter_batch[node] for node in self.parameters}
        kernel = self._kernel if self._prefers_native_code(batch_size) else None
        if self._is_adaptive:
            self._numpy_seconds += self._cost.estimate_numpy_seconds(batch_size) * self._expected_call_count
        if kernel and kernel.outputs == self.outputs:
            results, is_finite = kernel.run(inputs, batch_size)
        else:
            results, is_finite = self._run_in_blocks(kernel, inputs, batch_size), False
        if is_finite or not self.retries_in_extended_range:
            return results
        with np.errstate(all="ignore"):
            failed = [index for index, result in enumerate(results) if not np.isfinite(result.sum())]
        if failed:
            # A derivative can underflow to 0 where its value is NaN, so related outputs are recomputed together.
            failed = failed if self._are_outputs_independent else list(range(len(results)))
            outputs = [self.outputs[index] for index in failed]
            self._retry_in_extended_range(outputs, inputs, [results[index] for index in failed])
        return results

    def run_if_valid(self, parameter_batch: Mapping[Node, Array], batch_size: int) -> list[Array] | None:
        """Return the outputs if native code finds every parameter within its bounds and every output finite."""
        kernel = self._kernel if self._validates_inputs and self._prefers_native_code(batch_size) else None
        if not kernel or kernel.outputs != self.outputs:
            return None
        results, is_finite = kernel.run(parameter_batch, batch_size)
        return results if is_finite else None

    def _prefers_native_code(self, batch_size: int) -> bool:
        if self._backend_override or not batch_size:
            return self._backend_override == "llvm" and batch_size > 0
        seconds = self._numpy_seconds + self._cost.estimate_numpy_seconds(batch_size) * self._expected_call_count
        return seconds > self._cost.estimate_compile_seconds() and self._cost.is_native_faster(batch_size)

    @cached_property
    def _kernel(self) -> Kernel | None:
        """Native code for the nodes that have a lowering. Its outputs are those that the remaining nodes read."""
        nodes = select_native_nodes(self._schedule)
        is_native = set(nodes).__contains__
        reads = [read for node in self._schedule.steps if not is_native(node) for read in node.get_inputs()]
        outputs = [
            node for node in (*self.outputs, *dict.fromkeys(reads)) if isinstance(node, Node) and is_native(node)
        ]
        # Reassociation relies on the extended-range retry, which would be too slow for a scan.
        reassociates = not any(isinstance(node, Scan) for node in nodes)
        if not outputs:
            return None
        operation_count = measure_cost(nodes).operation_count
        return Kernel(outputs, operation_count, reassociates, self._optimizes_code, self._validates_inputs)

    @cached_property
    def _remaining_schedule(self) -> Schedule:
        assert self._kernel
        is_computed = set(self._kernel.outputs).__contains__
        return Schedule(self.outputs, lambda node: is_computed(node) or _is_input(node))

    def _run_in_blocks(self, kernel: Kernel | None, inputs: dict[Node, Array], batch_size: int) -> list[Array]:
        schedule = self._remaining_schedule if kernel else self._schedule
        results = [np.empty((*get_shape(get_axes(output)), batch_size)) for output in self.outputs]
        sizes = [schedule.max_array_size, schedule.get_max_live_size() // _LIVE_BLOCK_FACTOR] if batch_size > 1 else [0]
        size = max([*sizes, *(count_elements(node.axes) for node in (kernel.outputs if kernel else ()))])
        # A scan pays for each step in each block, so its blocks are as large as memory allows.
        has_scan = any(isinstance(node, Scan) for node in schedule.steps)
        for block in _split_batch(batch_size, size // (_SCAN_BLOCK_FACTOR if has_scan else 1)):
            values = self._constants | _slice_batch(inputs, block)
            if kernel:
                values.update(zip(kernel.outputs, kernel.run(values, len(range(batch_size)[block]))[0], strict=True))
            for result, array in zip(results, schedule.run(FLOAT64, values), strict=True):
                result[..., block] = array
        return results

    def _retry_in_extended_range(
        self, outputs: list[Operand], parameter_batch: Mapping[Node, Array], results: list[Array]
    ) -> None:
        """Recompute `results` at the points where float64 gave a value that is not finite."""
        is_finite = [np.isfinite(result).reshape(-1, result.shape[-1]).all(0) for result in results]
        is_failed = ~np.logical_and.reduce(is_finite)
        if self._has_derivatives and len(outputs) > 1:
            self._retry_in_extended_range(outputs[:1], parameter_batch, results[:1])
            if self._cost.call_count > _MAX_DERIVATIVE_RETRY_CALLS:
                is_failed = ~is_finite[0]
            is_failed &= ~np.isnan(results[0]).reshape(-1, len(is_failed)).all(0)
        failed_points = np.flatnonzero(is_failed)
        for block in _split_batch(len(failed_points), Schedule(outputs, _is_input).max_array_size):
            points = failed_points[block]
            arrays = evaluate_extended_range(outputs, _slice_batch(parameter_batch, points))
            for result, array in zip(results, arrays, strict=True):
                result[..., points] = array


def _evaluate_long_scans(constants: Sequence[Node]) -> None:
    """Compute and cache each scan under `constants` whose steps repay native code even for one evaluation."""
    for node in sort_topologically(constants, lambda x: x.get_inputs() if x.metadata.constant_value is None else []):
        if isinstance(node, Scan) and node.metadata.constant_value is None and get_backend_override() != "numpy":
            cost = measure_cost([node])
            if cost.estimate_numpy_seconds(1) > cost.estimate_compile_seconds() and cost.is_native_faster(1):
                variant = dataclasses.replace(node, flags=node.flags | PARAMETRIC)  # only such nodes are compiled
                [value] = Executable([variant], optimizes_code=False, retries_in_extended_range=False)({})
                node.metadata.constant_value = value


def _split_batch(batch_size: int, elements_per_point: int) -> list[slice]:
    block_size = max(1, _MAX_BLOCK_ELEMENTS // elements_per_point if elements_per_point else batch_size)
    return [slice(start, start + block_size) for start in range(0, batch_size, block_size)]


def _is_input(node: Node) -> bool:
    return isinstance(node, Parameter) or not node.flags & PARAMETRIC


def _slice_batch(batch: Mapping[Node, Array], points: slice | Array) -> dict[Node, Array]:
    return {node: array if array.shape[-1] == 1 else array[..., points] for node, array in batch.items()}
