"""Builds scalar IR over float64 constants and registers, and emits it as vector instructions."""

import math
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np

from cogspec.backend.llvm import vector_math
from cogspec.backend.llvm.assembler import Assembler, Vector, format_vector
from cogspec.backend.llvm.finiteness import Finiteness, preserves_finiteness
from cogspec.backend.llvm.loop_nests import LONG_PRIMITIVES
from cogspec.ir.domains import FLOAT64
from cogspec.ir.primitives import PRIMITIVES, Op
from cogspec.ir.scalar.lowering import ScalarBuilder
from cogspec.ir.scalar.nodes import Scalar, ScalarNode, ScalarOp, sort_scalar_nodes
from cogspec.ir.types import Number

_MAX_EXPANDED_EXPONENT = 30  # a power or a binomial that is expanded further could underflow
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}


class Float64ScalarBuilder(ScalarBuilder):
    """Its parameters are named after the registers that hold them."""

    def __init__(self) -> None:
        super().__init__()
        self._finiteness: dict[Scalar, Finiteness] = {}

    def bind_register(self, value: Vector, may_be_nan: bool, finiteness: Finiteness) -> ScalarNode:
        node = self.make_parameter(value.register, may_be_nan and not finiteness)
        self._finiteness[node] = finiteness
        return node

    def make_constant(self, number: Number) -> Scalar:
        return number if isinstance(number, float) else float(FLOAT64.from_number(number)[0])

    def fold_constants(self, op: Op, numbers: tuple[Number, ...]) -> Scalar | None:
        with np.errstate(all="ignore"):
            return float(PRIMITIVES[op].evaluate(*[np.array([number], float) for number in numbers])[0])

    def decompose_primitive(self, op: Op, operands: tuple[Scalar, ...]) -> Scalar | None:
        match op, operands:
            case "pow", (base, float() | int() as exponent) if exponent in range(2, _MAX_EXPANDED_EXPONENT + 1):
                root = self.make_node("pow", base, exponent // 2)
                return self.make_node("mul", self.make_node("mul", root, root), base if exponent % 2 else 1)
            case "binomial", (float(), float() as trial_count, _) if trial_count <= _MAX_EXPANDED_EXPONENT:
                return super().decompose_primitive(op, operands)
            case "mul_no_nan", (float() as factor, _) | (_, float() as factor) if math.isfinite(factor):
                return self.make_node("mul", *operands)
            case "mul_no_nan" | "and", _ if all(map(self._is_finite, operands)):
                return self.make_node("mul", *operands)
        return None

    def emit_instructions(self, assembler: Assembler, outputs: Sequence[Scalar]) -> list[Vector]:
        """Emit the instructions that compute `outputs`, and return their registers."""
        vectors: dict[ScalarNode, Vector] = {}

        def get_vector(scalar: Scalar) -> Vector:
            return (
                vectors[scalar] if isinstance(scalar, ScalarNode) else Vector(assembler, format_vector(float(scalar)))
            )

        for node in sort_scalar_nodes(list(outputs)):
            operands = list(map(get_vector, node.operands))
            if node.op == "parameter":
                vectors[node] = Vector(assembler, node.name)
            elif node.op == "select":
                may_be_nan = self._finiteness.get(node.operands[0]) is not Finiteness.CERTAIN
                vectors[node] = vector_math.select_option(operands[0], operands[1:], may_be_nan)
            elif node.op in _COMPARISONS and 0 in node.operands:  # a relative tolerance has no effect at 0
                is_nan = vector_math.isnan(operands[node.operands[0] == 0])
                vectors[node] = vector_math.make_boolean(_COMPARISONS[node.op](*operands), is_nan)
            elif node.op in LONG_PRIMITIVES:
                emit_body = partial(PRIMITIVES[node.op].lower, vector_math)
                vectors[node] = assembler.emit_function(node.op, emit_body, operands)
            else:
                vectors[node] = PRIMITIVES[node.op].lower(vector_math, *operands)
        return list(map(get_vector, outputs))

    def _intern_node(self, op: ScalarOp, operands: tuple[Scalar, ...]) -> ScalarNode:
        node = super()._intern_node(op, operands)
        if (op == "select" or (op != "parameter" and preserves_finiteness(op))) and all(map(self._is_finite, operands)):
            self._finiteness[node] = Finiteness.BARRING_OVERFLOW
        return node

    def _is_finite(self, scalar: Scalar) -> bool:
        return bool(self._finiteness.get(scalar)) if isinstance(scalar, ScalarNode) else math.isfinite(scalar)
