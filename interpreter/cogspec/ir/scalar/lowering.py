"""Lowers the array IR to the scalar IR, by evaluating it in a domain whose elements are scalar nodes."""

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Self

import numpy as np

from cogspec.errors import ResourceLimitError, UnsupportedError
from cogspec.ir.deferred import resolve_queries
from cogspec.ir.domains import NumericDomain
from cogspec.ir.evaluator import Schedule
from cogspec.ir.node import MissingRuleError, Node, Operand
from cogspec.ir.nodes.leaves import Parameter
from cogspec.ir.primitives import IDENTITIES, PRIMITIVES, Op, evaluate_exact
from cogspec.ir.scalar.nodes import Scalar, ScalarNode, ScalarOp
from cogspec.ir.types import Array, Number, to_rational

MAX_SCALAR_OPERATIONS = 600_000  # in lowering one formula

_COMMUTATIVE_OPS = frozenset({"add", "mul", "mul_no_nan", "prob_mul", "min", "max", "eq", "ne", "and", "or"})
_PRODUCT_OPS = frozenset({"mul", "mul_no_nan", "prob_mul", "and"})


class ScalarBuilder(NumericDomain):
    """Builds arrays of scalar nodes, folding constants and hash-consing."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, ScalarNode] = {}
        self._results: dict[tuple[ScalarOp, tuple[Scalar, ...]], Scalar] = {}
        self._may_be_nan: set[Scalar] = set()
        self._operation_count, self._serials = 0, itertools.count()

    def make_parameter(self, name: str, may_be_nan: bool = False) -> ScalarNode:
        node = self._nodes.setdefault(name, ScalarNode("parameter", (), next(self._serials), name))
        if may_be_nan:
            self._may_be_nan.add(node)
        return node

    def fork_builder(self) -> Self:
        """Return a builder that has the same parameters and no other node."""
        builder = type(self)()
        builder._serials = self._serials
        builder._nodes = {key: node for key, node in self._nodes.items() if not node.operands}
        builder._may_be_nan = self._may_be_nan.intersection(builder._nodes.values())
        return builder

    def make_constant(self, number: Number) -> Scalar:
        exact = to_rational(number)
        return number if exact is None else exact

    def fold_constants(self, op: Op, numbers: tuple[Number, ...]) -> Scalar | None:
        """Return `op` of `numbers`, or None to leave it as a node."""
        return evaluate_exact(op, numbers)

    def from_number(self, number: Number) -> Array:
        return np.array([self.make_constant(number)], object)

    def from_float64(self, array: Array) -> Array:
        self._count_operations(array.size)
        return np.asarray(np.frompyfunc(self.make_constant, 1, 1)(array))

    def to_float64(self, array: Array) -> Array:
        raise MissingRuleError("loops and ranks have no scalar lowering")

    def apply_op(self, op: Op, *operands: Array) -> Array:
        self._count_operations(np.broadcast(*operands).size)
        return np.asarray(np.frompyfunc(partial(self.make_node, op), len(operands), 1)(*operands))

    def select_dynamic(self, selector: Array, options: list[Array]) -> Array:
        arrays = np.broadcast_arrays(selector, *options)
        self._count_operations(arrays[0].size * len(options))
        selected = [self._make_select(*scalars) for scalars in zip(*(array.flat for array in arrays), strict=True)]
        return np.array(selected, object).reshape(arrays[0].shape)

    def gather_dynamic(self, index: Array, options: Array) -> Array:
        return self.select_dynamic(index, list(options))

    def make_node(self, op: ScalarOp, *operands: Scalar) -> Scalar:
        if op == "select":
            return self._make_select(*operands)
        assert op != "parameter"
        result = self._results.get((op, operands))
        if result is None and (result := self._simplify_node(op, operands)) is None:
            result = self.decompose_primitive(op, operands)
        if result is None:
            is_swapped = op in _COMMUTATIVE_OPS and get_serial(operands[0]) > get_serial(operands[1])
            result = self._intern_node(op, operands[::-1] if is_swapped else operands)
        self._results[op, operands] = result
        return result

    def decompose_primitive(self, op: Op, operands: tuple[Scalar, ...]) -> Scalar | None:
        """Return `op` of `operands` in terms of simpler primitives, or None to keep it."""
        make_node = self.make_node
        match op, operands:
            case "prob_mul", _:
                return make_node("mul_no_nan", *operands)
            case "sub_snap_to_zero", _:
                return make_node("sub", *operands)
            case "check_probability", (p,):
                return make_node("guard", p, make_node("and", make_node("le", 0, p), make_node("le", p, 1)))
            case "binomial", (k, n, p):
                if isinstance(k, ScalarNode) or isinstance(n, ScalarNode):
                    raise UnsupportedError(None, "a binomial whose trial count depends on a parameter has no formula")
                if not 0 <= k <= n:
                    return 0 if k == k and n == n else math.nan
                powers = make_node("mul", make_node("pow", p, k), make_node("pow", make_node("sub", 1, p), n - k))
                return make_node("mul", self.make_constant(math.comb(int(n), int(k))), powers)
        return None

    def _simplify_node(self, op: Op, operands: tuple[Scalar, ...]) -> Scalar | None:
        first, last = operands[0], operands[-1]
        if isinstance(first, ScalarNode) and isinstance(last, ScalarNode) and op != "guard":
            return None
        if op in _PRODUCT_OPS:
            constant, other = (last, first) if isinstance(first, ScalarNode) else (first, last)
            if constant == 1:
                return other
            if constant == 0 and (op != "mul" or self._is_always_defined(other)):
                return 0
        if op in ("min", "max") and IDENTITIES[op] in operands:
            return last if first == IDENTITIES[op] else first
        if not any(isinstance(operand, ScalarNode) for operand in operands):
            return self.fold_constants(op, operands)  # type: ignore[arg-type]
        match op, first, last:
            case ("add" | "or", 0, other) | ("add" | "sub" | "or", other, 0) | ("div" | "pow" | "prob_div", other, 1):
                return other
            case "pow", other, 0 if self._is_always_defined(other):
                return 1
            case "guard", _, _ if operands[1] == 1:
                return first
        return None

    def _make_select(self, selector: Scalar, *options: Scalar) -> Scalar:
        if isinstance(selector, ScalarNode):
            return self._intern_node("select", (selector, *options))
        return options[int(selector)] if selector == selector else selector

    def _intern_node(self, op: ScalarOp, operands: tuple[Scalar, ...]) -> ScalarNode:
        node = self._nodes.get((op, operands))
        if node is None:
            node = self._nodes[op, operands] = ScalarNode(op, operands, next(self._serials))
            if (op in PRIMITIVES and PRIMITIVES[op].may_be_nan) or not all(map(self._is_always_defined, operands)):
                self._may_be_nan.add(node)
        return node

    def _is_always_defined(self, scalar: Scalar) -> bool:
        if isinstance(scalar, ScalarNode):
            return scalar not in self._may_be_nan
        return not isinstance(scalar, float) or math.isfinite(scalar)

    def _count_operations(self, count: int) -> None:
        self._operation_count += count
        if self._operation_count > MAX_SCALAR_OPERATIONS:
            raise ResourceLimitError(
                None,
                f"the exact computation exceeds the limit of {MAX_SCALAR_OPERATIONS:,} operations",
                "Use a smaller model or fewer conditions, or use `query` for the numbers.",
            )


def get_serial(scalar: Scalar) -> int:
    """Return a key that sorts constants first, and then nodes in order of creation."""
    return scalar.serial if isinstance(scalar, ScalarNode) else -1


def lower_to_scalars(outputs: Sequence[Operand]) -> list[Array]:
    """Return each of `outputs` as an array of exact scalar expressions in the parameters."""
    builder = ScalarBuilder()
    schedule = Schedule(resolve_queries(outputs), lambda node: isinstance(node, Parameter))
    inputs: dict[Node, Array] = {
        node: np.array([builder.make_parameter(node.name)]) for node in schedule.inputs if isinstance(node, Parameter)
    }
    return [array[..., 0] for array in schedule.run(builder, inputs)]
