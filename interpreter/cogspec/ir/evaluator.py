"""The reference evaluator: it schedules IR that has no random variable, and runs it in any numeric domain."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from cogspec.errors import SizeLimitError, format_count
from cogspec.ir import sparse
from cogspec.ir.axes import count_elements
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.domains import FLOAT64, NumericDomain
from cogspec.ir.extended_range import EXTENDED_RANGE
from cogspec.ir.node import INFERRED, NON_CONSTANT, Node, Operand
from cogspec.ir.sparse import MaybeSparse, SparseArray
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array

MAX_ELEMENTS = 30_000_000  # in one array
MAX_LIVE_ELEMENTS = 120_000_000  # in all the arrays that a schedule holds at one time
MAX_EXTENDED_RANGE_ELEMENTS = 10_000_000  # in one product
_MAX_CACHED_ELEMENTS = 10_000  # in an intermediate constant
_SIZE_HINT = "Make the model or the design smaller, or reduce the treewidth: let fewer variables depend on one another."

type NodeObserver = Callable[[Node, Array], None]


class Schedule:
    """The nodes from those for which `is_input` holds up to `outputs`, in evaluation order."""

    def __init__(self, outputs: Sequence[Operand], is_input: Callable[[Node], bool]) -> None:
        self.outputs = outputs
        reads: dict[Node, list[Node]] = {}
        order = sort_topologically(
            outputs, lambda node: [] if is_input(node) else reads.setdefault(node, node.get_inputs())
        )
        self.inputs = [node for node in order if node not in reads]
        self.steps: dict[Node, list[Node]] = {node: [] for node in order if node in reads}  # with the values it frees
        last_users = {read: node for node in self.steps for read in reads[node]}
        for output in outputs:
            if isinstance(output, Node):
                last_users.pop(output, None)
        for node, user in last_users.items():
            self.steps[user].append(node)
        self.array_sizes = [count_elements(node.axes) for node in self.steps]
        self.max_array_size = max(self.array_sizes, default=1)
        if self.max_array_size > MAX_ELEMENTS:
            raise make_array_size_error(self.max_array_size)
        if sum(self.array_sizes) > MAX_LIVE_ELEMENTS:
            self.check_live_size(MAX_LIVE_ELEMENTS)
        self._sparse_constants: dict[Node, SparseArray | None] = {}

    def get_max_live_size(self) -> int:
        """Return the largest number of elements that the steps hold at one time, for one point."""
        sizes, live_size, max_live_size = dict(zip(self.steps, self.array_sizes, strict=True)), 0, 0
        for node, dead_nodes in self.steps.items():
            live_size += sizes[node]
            max_live_size = max(max_live_size, live_size)
            live_size -= sum([sizes.get(dead_node, 0) for dead_node in dead_nodes])
        return max_live_size

    def check_live_size(self, limit: int) -> None:
        if (size := self.get_max_live_size()) > limit:
            message = f"this needs arrays of {format_count(size)} elements at one time, and the limit is {limit:,}"
            raise SizeLimitError(None, message, _SIZE_HINT)

    def get_max_product_size(self) -> int:
        """Return the size of the largest array, counting the products that only float64 sums without storing."""
        return max([count_elements(node.get_iteration_axes()) for node in self.steps], default=1)

    def run(
        self, domain: NumericDomain, inputs: Mapping[Node, Array], on_node_evaluated: NodeObserver | None = None
    ) -> list[Array]:
        """Return the value of each output in `domain`, given the values of `inputs` in that domain."""
        if domain is FLOAT64 and on_node_evaluated is None and self._sparse_candidates:
            return self._run_sparse(inputs)
        values = dict(inputs)

        def fetch_value(operand: Operand) -> Array:
            return values[operand] if isinstance(operand, Node) else domain.from_number(operand)

        with np.errstate(all="ignore"):
            for node, dead_nodes in self.steps.items():
                values[node] = node.evaluate(domain, fetch_value)
                if on_node_evaluated:
                    on_node_evaluated(node, values[node])
                for dead_node in dead_nodes:
                    del values[dead_node]
            return [fetch_value(output) for output in self.outputs]

    @cached_property
    def _sparse_candidates(self) -> set[Node]:
        """The steps that are not constant and that read or write a large array."""
        if self.max_array_size < sparse.MIN_ELEMENTS:
            return set()
        return {
            node
            for node in self.steps
            if node.flags & NON_CONSTANT and count_elements(node.get_iteration_axes()) >= sparse.MIN_ELEMENTS
        }

    def _run_sparse(self, inputs: Mapping[Node, Array]) -> list[Array]:
        """Like `run` in float64, but keep the values that are derived from sparse constants sparse."""
        values: dict[Node, MaybeSparse] = dict(inputs)

        def fetch_dense(operand: Operand) -> Array:
            if not isinstance(operand, Node):
                return FLOAT64.from_number(operand)
            return value.to_dense(operand.axes) if isinstance(value := values[operand], SparseArray) else value

        def fetch_sparse(operand: Operand) -> MaybeSparse:
            if not isinstance(operand, Node):
                return FLOAT64.from_number(operand)
            if operand.flags & NON_CONSTANT:
                return values[operand]
            array = fetch_dense(operand) if operand in values else evaluate_constant(operand)[..., None]
            if operand not in self._sparse_constants:
                self._sparse_constants[operand] = sparse.compress_array(array, operand.axes)
            return self._sparse_constants[operand] or array

        with np.errstate(all="ignore"):
            for node, dead_nodes in self.steps.items():
                value = node.evaluate_sparse(fetch_sparse) if node in self._sparse_candidates else None
                values[node] = node.evaluate(FLOAT64, fetch_dense) if value is None else value
                for dead_node in dead_nodes:
                    del values[dead_node]
            return list(map(fetch_dense, self.outputs))


def make_array_size_error(element_count: int) -> SizeLimitError:
    message = f"this needs an array of {format_count(element_count)} elements, and the limit is {MAX_ELEMENTS:,}"
    return SizeLimitError(None, message, _SIZE_HINT)


def evaluate_constant(operand: Operand) -> Array:
    """Return the value of the constant `operand`, with one dimension for each axis and no batch dimension."""
    if isinstance(operand, Node) and operand.metadata.constant_value is None:
        if not _has_cached_inputs(operand):
            return evaluate_constants([operand])[0][..., 0]
        with np.errstate(all="ignore"):  # the common case, in which scheduling would cost more than evaluation
            operand.metadata.constant_value = operand.evaluate(FLOAT64, _get_cached_value)
    return _get_cached_value(operand)[..., 0]


def evaluate_constants(operands: Sequence[Operand]) -> list[Array]:
    """Return the values of the constant `operands` from one schedule, each with a batch size of 1."""
    operands = resolve_queries(operands)
    schedule = Schedule(operands, lambda node: node.metadata.constant_value is not None)
    arrays = schedule.run(FLOAT64, {node: _get_cached_value(node) for node in schedule.inputs}, _cache_small_value)
    for index, operand in enumerate(operands):
        if isinstance(operand, Node) and operand.metadata.constant_value is None:
            if operand.flags & INFERRED and not np.isfinite(arrays[index]).all():
                arrays[index] = evaluate_extended_range([operand], {})[0]
            operand.metadata.constant_value = arrays[index]
    return arrays


def evaluate_extended_range(
    outputs: Sequence[Operand],
    inputs: Mapping[Node, Array],
    domain: NumericDomain = EXTENDED_RANGE,
    on_node_evaluated: NodeObserver | None = None,
) -> list[Array]:
    """Evaluate `outputs` in `domain`. `inputs` and the results are float64 arrays.

    Cached constants are recomputed, because their float64 values may have underflowed.
    """
    schedule = Schedule(resolve_queries(outputs), is_input=inputs.__contains__)
    if schedule.get_max_product_size() > MAX_EXTENDED_RANGE_ELEMENTS:
        raise SizeLimitError(
            None,
            "the result is undefined or its evidence underflows, and deciding which "
            f"needs an array past the limit of {MAX_EXTENDED_RANGE_ELEMENTS:,} elements",
            "Check that the evidence is possible, or make the model smaller.",
        )
    schedule.check_live_size(MAX_LIVE_ELEMENTS // 2)  # an element takes 16 bytes
    with np.errstate(all="ignore"):
        converted = {node: domain.from_float64(inputs[node]) for node in schedule.inputs}
        return [domain.to_float64(array) for array in schedule.run(domain, converted, on_node_evaluated)]


def _has_cached_inputs(node: Node) -> bool:
    return _is_cacheable(node) and all(read.metadata.constant_value is not None for read in node.get_inputs())


def _is_cacheable(node: Node) -> bool:
    return not node.flags & INFERRED and count_elements(node.axes) <= _MAX_CACHED_ELEMENTS


def _get_cached_value(operand: Operand) -> Array:
    array = operand.metadata.constant_value if isinstance(operand, Node) else FLOAT64.from_number(operand)
    assert array is not None
    return array


def _cache_small_value(node: Node, array: Array) -> None:
    if array.size <= _MAX_CACHED_ELEMENTS and not node.flags & INFERRED:
        node.metadata.constant_value = array
