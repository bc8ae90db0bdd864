"""Decomposes a factor that reads many variables, by giving its subexpressions auxiliary variables.

`any` or `count` over a thousand variables becomes a tree of small factors (parent divorcing). `plate_axes` always
names the axes along which there are different variables; along any other axis there are different networks.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cogspec.errors import SpecError
from cogspec.inference.direct_form import expand_variable_choice
from cogspec.inference.slots import SlotAxes, is_slot_axis
from cogspec.inference.tabulation import VariableCollector, tabulate_expression
from cogspec.ir.axes import Axes, Axis, count_elements, remove_axes
from cogspec.ir.axis_mapping import flatten_axes, make_flat_index, make_index_substitution, partition_by_value
from cogspec.ir.builder import (
    apply_op,
    fold_op,
    make_constant,
    make_iota,
    make_select,
    make_variable_ref,
    reduce_axis,
    replace_operands,
    substitute_axes,
)
from cogspec.ir.evaluator import MAX_ELEMENTS, evaluate_constant, make_array_size_error
from cogspec.ir.node import (
    HAS_NOISE,
    INFERRED,
    NON_CONSTANT,
    UNVERIFIED_QUADRATURE,
    Node,
    Operand,
    get_axes,
    get_flags,
    is_random,
    merge_axes,
)
from cogspec.ir.nodes.elementwise import Elementwise, Select
from cogspec.ir.nodes.probabilistic import ConditionalDistribution, ExogenousNoise, RandomVariableRef, VariableGroup
from cogspec.ir.nodes.reductions import Reduce
from cogspec.ir.primitives import Op, round_significand
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.traversal import Recursion, get_random_operands, list_random_nodes, run_trampoline

_LOGICAL_OPS = ("and", "or", "not")
_MAX_JOINT_STATES = 16  # of an undecomposed factor's variables, excluding the one with the most states
_MIN_GATHERED_OPTIONS, _MAX_GATHERED_STATES = 8, 1024  # of a selection that becomes a plate of variables
_RETRY_THRESHOLD = 256  # joint states, above which a minimal decomposition is tried too
_MAX_ENUMERATED_ELEMENTS = 250_000  # of a table that is searched for equal values
_MAX_TREE_TERMS = 16  # a longer sum of integers is a running total
_MAX_DENSE_TERM_STATES = 64  # a term with a wider range must have as many joint states, or it is indexed by value
_MAX_CAPPED_STATES = 128  # a total that saturates needs a table that is quadratic in its states


class FactorDecomposer:
    def __init__(
        self,
        slots: SlotAxes,
        has_explicit_noise: bool,
        minimal_state_limit: int | None = None,
        has_running_totals: bool = False,
    ) -> None:
        """With `minimal_state_limit`, decompose only where noise requires it, and fail past that many joint states."""
        self.has_explicit_noise, self._has_running_totals = has_explicit_noise, has_running_totals
        self.running_totals: set[VariableGroup] = set()
        self._totals: dict[tuple[Operand, Axis, int], Operand] = {}
        self.collect_variables = VariableCollector().collect_variables
        self._slots, self._minimal_state_limit = slots, minimal_state_limit
        self._uncapped: set[Reduce] = set()  # a saturating copy of one of these would only add variables
        self._decomposed: dict[tuple[Node, Axes], Operand] = {}
        self._auxiliaries: dict[tuple[Node, Axes], Operand] = {}

    def decompose_factor(self, expression: Operand, plate_axes: Axes) -> Operand:
        """Return an equivalent of `expression` whose variables have few joint states."""
        for node in list_random_nodes(expression):
            self._uncapped.update(
                x for x in node.operands if isinstance(x, Reduce) and _find_count_cap(node, x) is None
            )
        full = run_trampoline(self._visit_operand(expression, plate_axes))
        # Auxiliary variables that read the same few variables can have more joint states than those variables do.
        if full is not expression and (state_count := self._count_joint_states([full])) > _RETRY_THRESHOLD:
            limit = min(state_count, _MAX_ENUMERATED_ELEMENTS)
            decomposer = FactorDecomposer(self._slots, self.has_explicit_noise, limit)
            with contextlib.suppress(SpecError):
                minimal = run_trampoline(decomposer._visit_operand(expression, plate_axes))
                return min(full, minimal, key=lambda candidate: self._count_joint_states([candidate]))
        return full

    def _visit_operand(self, node: Operand, plate_axes: Axes) -> Recursion[Operand]:
        if not isinstance(node, Node) or not is_random(node) or (type(node) is RandomVariableRef and not node.axes):
            return node
        key = node, tuple([axis for axis in plate_axes if axis in node.axes])
        if key not in self._decomposed:
            self._decomposed[key] = yield self._decompose_node(*key)
        return self._decomposed[key]

    def _decompose_node(self, node: Node, plate_axes: Axes) -> Recursion[Operand]:
        if isinstance(node, ExogenousNoise) and self.has_explicit_noise:
            return (yield from self._visit_operand(make_variable_ref(node.group, node.operands[0]), plate_axes))
        if type(node) is RandomVariableRef:
            if not (network_axes := remove_axes(node.axes, plate_axes)):
                return node
            return (yield from self._visit_operand(expand_variable_choice(node, network_axes), plate_axes))
        if isinstance(node, Reduce):
            return (yield from self._decompose_reduction(node, plate_axes))
        if isinstance(node, Select) and (plate := _gather_into_plate(node, plate_axes)) is not None:
            return (yield from self._visit_operand(plate, plate_axes))
        operands = []
        for operand in node.operands:
            cap = _find_count_cap(node, operand) if isinstance(operand, Reduce) else None
            if isinstance(operand, Reduce) and cap is not None and operand not in self._uncapped:
                operands.append((yield from self._decompose_reduction(operand, plate_axes, cap)))
            else:
                operands.append((yield from self._visit_operand(operand, plate_axes)))
        if node.flags & HAS_NOISE and not (isinstance(node, Elementwise) and node.op in _LOGICAL_OPS):
            operands = [self._get_auxiliary(x, plate_axes) if get_flags(x) & HAS_NOISE else x for x in operands]
        if self._is_too_wide(operands):
            divorced = [
                self._get_auxiliary(x, plate_axes) if len(self.collect_variables(x)) > 1 else x for x in operands
            ]
            operands = min(operands, divorced, key=self._count_joint_states)
            is_long_select = isinstance(node, Select) and len(operands) > 3
            if is_long_select and self._is_too_wide(operands) and infer_range(node).is_integer:
                return (yield from self._visit_operand(_bisect_select(operands[0], operands[1:]), plate_axes))
        return node if tuple(operands) == node.operands else replace_operands(node, operands)

    def _is_too_wide(self, operands: Sequence[Operand]) -> bool:
        state_counts = [variable.group.state_count for variable in self.collect_variables(*operands)]
        return len(state_counts) > 2 and math.prod(state_counts) > _MAX_JOINT_STATES * max(state_counts)

    def _count_joint_states(self, operands: Sequence[Operand]) -> int:
        return math.prod([variable.group.state_count for variable in self.collect_variables(*operands)])

    def _decompose_reduction(self, node: Reduce, plate_axes: Axes, cap: int | None = None) -> Recursion[Operand]:
        """Rewrite `node` as a tree of small folds, whose partial results saturate at `cap` if it is given."""
        op, axis = node.op, node.axis
        body = yield from self._visit_operand(node.operands[0], (*plate_axes, axis))
        if not get_flags(body) & HAS_NOISE and not any(axis in ref.axes for ref in self.collect_variables(body)):
            return reduce_axis(op, body, axis)
        arity = 4 if op in _LOGICAL_OPS else 2
        if axis.size <= arity or (axis.size <= 4 and not infer_range(body).is_integer):
            elements = [substitute_axes(body, {axis: index}) for index in range(axis.size)]
            return (yield from self._decompose_fold(op, elements, plate_axes))
        if op in ("add", "mul") and (counted := _rewrite_as_count(op, body, axis)) is not None:
            return (yield from self._visit_operand(counted, plate_axes))
        is_single_sum = op == "add" and not plate_axes and self._has_running_totals
        if is_single_sum and (total := self._get_running_total(body, axis, cap)) is not None:
            return total

        def apply_cap(operand: Operand) -> Operand:
            return operand if cap is None else apply_op("min", operand, cap)

        blocks = Axis(axis.name, axis.size // arity)
        starts = np.arange(blocks.size) * arity
        elements = [
            substitute_axes(body, make_index_substitution(starts + k, (axis,), (blocks,))) for k in range(arity)
        ]
        subtotal = yield from self._decompose_fold(op, elements, (*plate_axes, blocks))
        subtotal = self._get_auxiliary(apply_cap(subtotal), (*plate_axes, blocks))
        tail = [substitute_axes(body, {axis: index}) for index in range(blocks.size * arity, axis.size)]
        return (yield from self._decompose_fold(op, [apply_cap(reduce_axis(op, subtotal, blocks)), *tail], plate_axes))

    def _get_running_total(self, body: Operand, axis: Axis, cap: int | None) -> Operand | None:
        """Return the sum of `body` along `axis` as one variable with a parent for each term, if that is cheaper."""
        low, high, is_integer = infer_range(body)
        if axis.size <= _MAX_TREE_TERMS or not is_integer or get_flags(body) & HAS_NOISE:
            return None
        if high - low >= max(_MAX_DENSE_TERM_STATES, self._count_joint_states([body])):
            return None
        offset, state_count = int(low) * axis.size, int(high - low) * axis.size + 1
        if cap is not None and cap - offset < _MAX_CAPPED_STATES:
            state_count = min(state_count, max(cap - offset, 0) + 1)
        if state_count**3 < axis.size:  # the size of a table in the tree, which also shares equal subtrees
            return None
        if (body, axis, state_count) not in self._totals:
            term = _make_deterministic_variable(apply_op("sub", body, int(low)), int(high - low) + 1, (axis,))
            assert isinstance(term, RandomVariableRef)
            terms: list[Any] = [make_variable_ref(term.group, index) for index in range(axis.size)]
            distribution = ConditionalDistribution(np.zeros(1), Axis("element", 1), 1, parents=terms)
            group = VariableGroup(str, None, 1, state_count, lambda _: [distribution], is_auxiliary=True)
            self.running_totals.add(group)
            self._totals[body, axis, state_count] = apply_op("add", make_variable_ref(group, 0), offset)
        return self._totals[body, axis, state_count]

    def _decompose_fold(self, op: Op, operands: list[Operand], plate_axes: Axes) -> Recursion[Operand]:
        result = yield from self._visit_operand(fold_op(op, operands), plate_axes)
        if (state_count := self._count_joint_states([result])) > (self._minimal_state_limit or MAX_ELEMENTS):
            raise make_array_size_error(state_count)
        return result

    def _get_auxiliary(self, node: Operand, plate_axes: Axes) -> Operand:
        """Return the value of `node` as a function of one auxiliary variable, if its values can be enumerated."""
        if not isinstance(node, Node) or not is_random(node) or type(node) is RandomVariableRef:
            return node
        is_pmf = bool(node.axes) and is_slot_axis(node.axes[0])
        if is_pmf or (self._minimal_state_limit and not node.flags & HAS_NOISE):
            return node
        key = node, tuple([axis for axis in node.axes if axis in plate_axes])
        if key not in self._auxiliaries:
            self._auxiliaries[key] = self._create_auxiliary(*key)
        return self._auxiliaries[key]

    def _create_auxiliary(self, node: Node, plate_axes: Axes) -> Operand:
        if node.flags & HAS_NOISE:
            return _make_deterministic_variable(node, 2, plate_axes)
        low, high, is_integer = infer_range(node)
        joint_state_count = self._count_joint_states([node])
        if is_integer and high - low < joint_state_count:
            offset = _make_deterministic_variable(apply_op("sub", node, int(low)), int(high - low) + 1, plate_axes)
            return apply_op("add", offset, int(low))
        # A function of quadrature nodes has about as many values as joint states.
        if (
            node.flags & UNVERIFIED_QUADRATURE
            or joint_state_count * count_elements(node.axes) > _MAX_ENUMERATED_ELEMENTS
        ):
            return node
        return self._create_auxiliary_by_value(node, plate_axes)

    def _create_auxiliary_by_value(self, node: Node, plate_axes: Axes) -> Operand:
        """The auxiliary variable has one state for each distinct value in the table of `node`."""
        variables = self.collect_variables(node)
        slots = tuple([self._slots.get_axis(slot, ref.group.state_count) for slot, ref in enumerate(variables)])
        table = tabulate_expression(node, dict(zip(variables, slots, strict=True)))
        if get_flags(table) & NON_CONSTANT:
            return node
        rounded = make_constant(round_significand(evaluate_constant(table)), get_axes(table))
        partition = partition_by_value([rounded], slots)
        if len(partition.first_indices) == count_elements(slots):
            return node
        state = substitute_axes(partition.make_selector(slots), dict(zip(slots, variables, strict=True)))
        axis = Axis("value", len(partition.first_indices))
        values = substitute_axes(table, make_index_substitution(np.array(partition.first_indices), slots, (axis,)))
        return substitute_axes(values, {axis: _make_deterministic_variable(state, axis.size, plate_axes)})


def _make_deterministic_variable(state: Operand, state_count: int, plate_axes: Axes) -> Operand:
    axis, substitution = flatten_axes(plate_axes)
    elements, state = evaluate_constant(make_iota(axis)), substitute_axes(state, substitution)
    distribution = ConditionalDistribution(elements, axis, state, is_deterministic=True, is_decomposed=True)
    group = VariableGroup(str, None, axis.size, state_count, lambda _: [distribution], is_auxiliary=True)
    return make_variable_ref(group, make_flat_index(plate_axes))


def _find_count_cap(user: Node, total: Reduce) -> int | None:
    """Return the value above which `user`, a comparison or `min`, does not distinguish values of the count `total`."""
    if total.op != "add" or not is_random(total):
        return None
    if not isinstance(user, Elementwise) or user.op not in ("eq", "ne", "lt", "le", "min"):
        return None
    count, bound = infer_range(total), infer_range(user.operands[user.operands[0] is total]).high
    if not (count.is_integer and count.low >= 0 and 0 <= bound < count.high - 1):
        return None
    return math.floor(bound) + (bound % 1 > 0 or user.op != "min")


def _gather_into_plate(node: Select, plate_axes: Axes) -> Operand | None:
    """Rewrite `node`, if it selects integers from many instances along `plate_axes`, as a plate of variables."""
    selector, *options = node.operands
    if (
        len(options) < _MIN_GATHERED_OPTIONS
        or node.flags & HAS_NOISE
        or get_flags(selector) & (NON_CONSTANT | INFERRED)
    ):
        return None
    if set(plate_axes).isdisjoint(get_axes(selector)) or not set(plate_axes).isdisjoint(merge_axes(options)):
        return None
    low, high, is_integer = infer_range(node)
    if not is_integer or high - low >= _MAX_GATHERED_STATES or any(map(is_slot_axis, node.axes)):
        return None
    axis = Axis("element", 1)

    def get_distributions(element: int) -> list[ConditionalDistribution]:
        state = apply_op("sub", options[element], int(low))
        return [ConditionalDistribution(np.array([element]), axis, state, is_deterministic=True)]

    group = VariableGroup(str, None, len(options), int(high - low) + 1, get_distributions, is_auxiliary=True)
    return apply_op("add", make_variable_ref(group, selector), int(low))


def _rewrite_as_count(op: Op, body: Operand, axis: Axis) -> Operand | None:
    """If `body` is one function of a Boolean along `axis`, return its reduction from the count of true elements."""
    path = [body]
    while isinstance(last := path[-1], Node) and not infer_range(last).is_boolean:
        varying = {operand for operand in last.operands if axis in get_axes(operand)}
        if len(varying) != 1 or not varying <= set(get_random_operands(last)):
            return None
        path += varying
    if len(path) == 1 or not is_random(path[-1]):
        return None
    true_count, subtotals = reduce_axis("add", path[-1], axis), []
    for boolean, count in ((1, true_count), (0, apply_op("sub", axis.size, true_count))):
        value: Operand = boolean
        for parent, child in zip(path[-2::-1], path[:0:-1], strict=True):
            assert isinstance(parent, Node)
            value = replace_operands(parent, [value if operand is child else operand for operand in parent.operands])
        subtotals.append(apply_op("mul_no_nan" if op == "add" else "pow", value, count))
    return fold_op(op, subtotals)


def _bisect_select(selector: Operand, options: Sequence[Operand]) -> Operand:
    half = len(options) // 2
    lower = make_select(apply_op("min", selector, half - 1), options[:half]) if half > 1 else options[0]
    upper = make_select(apply_op("max", apply_op("sub", selector, half), 0), options[half:])
    return make_select(apply_op("le", half, selector), [lower, upper])
