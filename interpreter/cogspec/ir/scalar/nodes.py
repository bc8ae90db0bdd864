"""The nodes of the scalar IR."""

from fractions import Fraction
from typing import Literal

from cogspec.ir.primitives import Op

type ScalarOp = Op | Literal["select", "parameter"]


class ScalarNode:
    """A primitive or a selection on scalars, or a parameter. `ScalarBuilder` hash-conses them."""

    __slots__ = ("op", "operands", "name", "serial")

    def __init__(self, op: ScalarOp, operands: tuple[Scalar, ...], serial: int, name: str = "") -> None:
        self.op, self.operands, self.name = op, operands, name
        self.serial = serial  # greater than that of any operand


type Scalar = ScalarNode | Fraction | int | float


def sort_scalar_nodes(outputs: list[Scalar]) -> list[ScalarNode]:
    """Return the nodes that `outputs` depend on, in topological order."""
    visited: set[ScalarNode] = set()
    stack = list(outputs)
    while stack:
        node = stack.pop()
        if isinstance(node, ScalarNode) and node not in visited:
            visited.add(node)
            stack.extend(node.operands)
    return sorted(visited, key=lambda node: node.serial)
