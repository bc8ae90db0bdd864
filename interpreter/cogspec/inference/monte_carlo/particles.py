"""The state of a population of particles, and compiled functions of it. Particles lie along the batch dimension."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto

import numpy as np

from cogspec.backend.cost_model import measure_cost
from cogspec.backend.executable import Executable
from cogspec.errors import ConvergenceError
from cogspec.inference.monte_carlo.reads import IndexedRef
from cogspec.ir.axes import Axes, Axis, count_elements, expand_to_axes, get_shape, sort_axes
from cogspec.ir.axis_mapping import make_index_substitution
from cogspec.ir.builder import (
    apply_op,
    fold_op,
    make_constant,
    make_dynamic_gather,
    make_parameter,
    make_select,
    reduce_axis,
    replace_operands,
    substitute_axes,
)
from cogspec.ir.evaluator import Schedule, evaluate_constant
from cogspec.ir.nan_tracing import trace_nan_source
from cogspec.ir.node import PARAMETRIC, Node, Operand, get_axes, get_flags, is_random, merge_flags
from cogspec.ir.nodes.elementwise import Elementwise, Select
from cogspec.ir.nodes.indexing import Gather
from cogspec.ir.nodes.leaves import Parameter
from cogspec.ir.nodes.probabilistic import RandomVariableRef, VariableGroup
from cogspec.ir.nodes.reductions import Reduce
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.traversal import Recursion, run_trampoline
from cogspec.ir.types import Array

MAX_SAMPLING_OPERATIONS = 50_000_000_000  # elementwise operations in one `estimate`
_OPERATIONS_PER_CALL = 2000  # the overhead of one array operation
_MIN_LOGARITHM, _MAX_LOGIT = -300, 36  # so that a decoded value is strictly inside its support
_EXPECTED_CALL_COUNT = 8

type Particles = dict[Node, Array]  # the value of each input of the IR, with one particle for each batch index
type Substitution = Mapping[Axis, Operand]


class Encoding(Enum):
    """The scale on which a variable is stored. A sparse `beta` puts much of its mass within rounding error of 1."""

    IDENTITY = auto()
    LOG = auto()
    LOGIT = auto()

    def build_value(self, stored: Operand) -> Operand:
        if self is Encoding.IDENTITY:
            return stored
        clipped = apply_op("max", stored, _MIN_LOGARITHM)
        if self is Encoding.LOG:
            return apply_op("exp", clipped)
        return apply_op("logistic", apply_op("min", clipped, _MAX_LOGIT))

    def build_logarithm(self, stored: Operand) -> Operand:
        """Return the logarithm of a value on the log or logit scale, which `build_value` would clip."""
        if self is Encoding.LOG:
            return stored
        is_complement = isinstance(stored, Elementwise) and stored.op == "neg"  # which then shares the softplus
        magnitude = apply_op("abs", stored.operands[0] if isinstance(stored, Node) and is_complement else stored)
        softplus = apply_op("log", apply_op("add", 1, apply_op("exp", apply_op("neg", magnitude))))
        return apply_op("sub", apply_op("min", stored, 0), softplus)

    def encode_values(self, values: Array) -> Array:
        if self is Encoding.IDENTITY:
            return values
        return np.asarray(np.log(values) - (np.log1p(-values) if self is Encoding.LOGIT else 0))


class WorkBudget:
    """Counts the elementwise operations of one statement."""

    def __init__(self) -> None:
        self.operation_count = 0

    def consume_operations(self, count: int) -> None:
        self.operation_count += count
        if self.operation_count > MAX_SAMPLING_OPERATIONS:
            message = f"sampling exceeds the limit of {MAX_SAMPLING_OPERATIONS:.0e} operations"
            raise ConvergenceError(None, message, "Make the model or the design smaller.")


class ParticleFunction:
    """Evaluates `outputs`, which read the inputs of a `ParticleLayout`, at every particle."""

    def __init__(self, outputs: Sequence[Operand], budget: WorkBudget) -> None:
        self._executable = Executable(
            outputs, expected_call_count=_EXPECTED_CALL_COUNT, optimizes_code=True, retries_in_extended_range=False
        )
        self._budget = budget
        schedule = Schedule(self._executable.outputs, lambda x: isinstance(x, Parameter) or not x.flags & PARAMETRIC)
        self._cost = measure_cost(schedule.steps)

    def __call__(self, particles: Particles, count: int) -> list[Array]:
        cost = self._cost
        self._budget.consume_operations((cost.operation_count + 10) * count + cost.call_count * _OPERATIONS_PER_CALL)
        return self._executable(particles, count)

    def reject_undefined(self, results: Sequence[Array], particles: Particles, is_checked: Array | bool = True) -> None:
        """Raise the error behind the first NaN in `results`, among the particles that are `is_checked`."""
        for output, result in zip(self._executable.outputs, results, strict=True):
            if isinstance(output, Node) and (is_undefined := np.isnan(result) & is_checked).any():
                *coordinates, index = np.argwhere(is_undefined)[0].tolist()
                point = {node: array[..., [index % array.shape[-1]]] for node, array in particles.items()}
                raise trace_nan_source(output, dict(zip(output.axes, coordinates, strict=True)), point)


class ParticleLayout:
    """Gives each variable group an input array, and lowers random expressions to IR that reads those arrays."""

    def __init__(self, budget: WorkBudget) -> None:
        self.budget = budget
        self.inputs: dict[VariableGroup, Node] = {}
        self.encodings: dict[VariableGroup, Encoding] = {}
        self.fixed_values: dict[VariableGroup, Array] = {}  # observed or set by `do`, with NaN for other elements
        self._encoded: dict[Operand, tuple[Encoding, Operand]] = {}  # by the decoded value of a bounded variable
        self._bound_values: dict[Node, Operand] = {}
        self._differences: dict[Operand, tuple[Operand, ...]] = {}  # the encoded operands of a difference of two

    def get_input(self, group: VariableGroup) -> Node:
        if group not in self.inputs:
            self.inputs[group] = make_parameter("variables", -math.inf, math.inf, (Axis("variable", group.size),))
        return self.inputs[group]

    def get_encoding(self, group: VariableGroup) -> Encoding:
        return self.encodings.get(group, Encoding.IDENTITY)

    def compile_function(self, outputs: Sequence[Operand]) -> ParticleFunction:
        return ParticleFunction(outputs, self.budget)

    def allocate_particles(self, count: int) -> Particles:
        """Return `count` particles in which only the fixed variables have their values."""
        particles = {}
        for group, node in self.inputs.items():
            fixed = self.fixed_values.get(group, np.full(group.size, math.nan))
            stored = np.where(np.isnan(fixed), 0, self.get_encoding(group).encode_values(fixed))
            particles[node] = np.repeat(stored[:, None], count, axis=1)
        return particles

    def build_stored_value(self, group: VariableGroup, element: Operand) -> Operand:
        """Return the encoded value of the constant `element` of `group`."""
        node = self.get_input(group)
        return substitute_axes(node, {node.axes[0]: element})

    def build_encoded_logarithm(self, value: Operand) -> Operand | None:
        """Return the logarithm of the lowered `value`, if that is a bounded variable or a constant choice of some."""
        if value in self._encoded:
            encoding, stored = self._encoded[value]
            return encoding.build_logarithm(stored)
        if isinstance(value, Select) and not get_flags(value.operands[0]) & PARAMETRIC:
            options = [x for x in map(self.build_encoded_logarithm, value.operands[1:]) if x is not None]
            return make_select(value.operands[0], options) if len(options) == len(value.operands) - 1 else None
        return None

    @contextmanager
    def bind_reference(self, reference: Node, value: Operand) -> Iterator[None]:
        """Lower `reference` to `value` during the block."""
        self._bound_values[reference] = value
        try:
            yield
        finally:
            del self._bound_values[reference]

    def lower_expression(self, expression: Operand, substitution: Substitution) -> Operand:
        """Return `expression` at the indices `substitution`, as a function of the inputs."""
        return run_trampoline(self._lower_operand(expression, substitution, {}))

    def _lower_operand(
        self, node: Operand, substitution: Substitution, results: dict[tuple[object, ...], Operand]
    ) -> Recursion[Operand]:
        # Filtering by the node's axes leaves alone an axis that a reduction or a gather binds.
        substitution = {axis: substitution[axis] for axis in get_axes(node) if axis in substitution}
        if not isinstance(node, Node) or not is_random(node):
            return substitute_axes(node, substitution)
        if node in self._bound_values:
            return self._bound_values[node]
        if (key := (node, *substitution)) not in results:
            operands = []
            for index, operand in enumerate(node.operands):
                bound = node.indexed_axes if isinstance(node, Gather) and index == 0 else ()
                free = {axis: value for axis, value in substitution.items() if axis not in bound}
                operands.append((yield self._lower_operand(operand, free, results)))
            results[key] = self._lower_node(node, operands, substitution)
        return results[key]

    def _lower_node(self, node: Node, operands: list[Operand], substitution: Substitution) -> Operand:
        if isinstance(node, IndexedRef):
            array, offsets = self.get_input(node.group), zip(operands[1:], node.strides, strict=True)
            element = fold_op("add", [operands[0], *(apply_op("mul", *offset) for offset in offsets)])
            stored = gather_dynamically(array, {array.axes[0]: element})
            return self._decode_value(self.get_encoding(node.group), stored)
        if isinstance(node, RandomVariableRef):
            return self._build_value(node.group, operands[0])
        if isinstance(node, Gather):
            return gather_dynamically(operands[0], dict(zip(node.indexed_axes, operands[1:], strict=True)))
        if isinstance(node, Reduce):
            return reduce_axis(node.op, operands[0], node.axis)
        if isinstance(node, Elementwise):
            if node.op == "eq" and all(infer_range(operand).is_integer for operand in node.operands):
                return apply_to_options(_build_integer_equality, *operands)
            if (result := self._apply_encoded(node, operands)) is not None:
                return result
            return apply_to_options(lambda *xs: replace_operands(node, xs), *operands)
        return substitute_axes(replace_operands(node, operands), substitution if node.axes else {})

    def _apply_encoded(self, node: Elementwise, operands: list[Operand]) -> Operand | None:
        """Return `node` from encoded `operands`, if decoding them would lose its value near the ends of a support."""
        is_comparison = node.op in ("lt", "le", "eq", "ne")
        is_difference = node.op in ("sub", "sub_snap_to_zero")
        match list(map(self._encoded.get, operands)):
            case [(encoding, stored)] if node.op == "log":
                return encoding.build_logarithm(stored)
            case [None, (Encoding.LOGIT, stored)] if is_difference and operands[0] == 1:
                return self._decode_value(Encoding.LOGIT, apply_op("neg", stored))
            case [(encoding, left), (right_encoding, right)] if encoding is right_encoding:
                if is_comparison:
                    return apply_op(node.op, left, right)
                if node.op in ("max", "min"):
                    return self._decode_value(encoding, apply_op(node.op, left, right))
                if is_difference:
                    self._differences[replace_operands(node, operands)] = left, right
            case [(encoding, _), None] | [None, (encoding, _)] as sides if is_comparison and 1 in operands:
                encoded_one = 0 if encoding is Encoding.LOG else math.inf
                return apply_op(node.op, *[side[1] if side else encoded_one for side in sides])
            case _ if is_comparison and 0 in operands:
                if pair := self._differences.get(operands[0]) or self._differences.get(operands[1], ())[::-1]:
                    return apply_op(node.op, *pair)
        return None

    def _decode_value(self, encoding: Encoding, stored: Operand) -> Operand:
        value = encoding.build_value(stored)
        if encoding is not Encoding.IDENTITY:
            self._encoded[value] = encoding, stored
        return value

    def _build_value(self, group: VariableGroup, element: Operand) -> Operand:
        if group not in self.fixed_values:
            return self._decode_value(self.get_encoding(group), self.build_stored_value(group, element))
        fixed, axes = self.fixed_values[group][evaluate_constant(element).astype(np.intp)], get_axes(element)
        if not (is_free := np.isnan(fixed)).any():
            return make_constant(fixed, axes)
        value = self._decode_value(self.get_encoding(group), self.build_stored_value(group, element))
        if is_free.all():
            return value
        return make_select(make_constant(is_free, axes), [make_constant(np.where(is_free, 0, fixed), axes), value])


def _build_integer_equality(left: Operand, right: Operand) -> Operand:
    """Return `eq` without its test of the relative tolerance, which costs several times as much."""
    return apply_op("max", apply_op("sub", 1, apply_op("abs", apply_op("sub", left, right))), 0)


def apply_to_options(function: Callable[..., Operand], *operands: Operand) -> Operand:
    """Return the elementwise `function` of `operands`. If one only selects among constants, apply it to those."""
    varying = [operand for operand in operands if get_flags(operand) & PARAMETRIC]
    if (
        len(varying) != 1
        or not isinstance(select := varying[0], Select)
        or merge_flags(select.operands[1:]) & PARAMETRIC
    ):
        return function(*operands)
    options = [function(*[option if x is select else x for x in operands]) for option in select.operands[1:]]
    return make_select(select.operands[0], options)


def gather_dynamically(source: Operand, indices: Substitution) -> Operand:
    """Return `source` at `indices`, with one dynamic gather for all those that depend on the particle."""
    dynamic = {axis: index for axis, index in indices.items() if get_flags(index) & PARAMETRIC}
    static = {axis: index for axis, index in indices.items() if axis not in dynamic}
    return look_up_entries(source, dynamic, static) if dynamic else substitute_axes(source, static)


def look_up_entries(source: Operand, indices: Substitution, substitution: Substitution = frozendict()) -> Operand:
    """Return `source` after `substitution`, at `indices`, which together form the index of one dynamic gather."""
    flat_index: Operand = 0
    for axis, index in indices.items():
        flat_index = apply_op("add", apply_op("mul", flat_index, axis.size), index)
    flat_axis = Axis("option", count_elements(tuple(indices)))
    flattening = make_index_substitution(np.arange(flat_axis.size), tuple(indices), (flat_axis,))
    return make_dynamic_gather(substitute_axes(source, {**substitution, **flattening}), flat_axis, flat_index)


def arrange_array(array: Array, operand: Operand, axes: Axes) -> Array:
    """Return `array`, the batched value of `operand`, with one dimension for each of `axes` in the order given."""
    if get_axes(operand) == axes:
        return array
    ordered = sort_axes(axes)
    expanded = expand_to_axes(array, get_axes(operand), ordered).transpose([*map(ordered.index, axes), len(axes)])
    return np.broadcast_to(expanded, (*get_shape(axes), array.shape[-1]))
