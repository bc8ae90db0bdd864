"""Finds the nodes that can't be NaN or infinite, so that native code need not test for that."""

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import CARRIED, PARAMETRIC, Node, Operand, get_flags
from cogspec.ir.nodes.elementwise import Elementwise, Identity, Select
from cogspec.ir.nodes.indexing import Broadcast, DynamicGather, Gather
from cogspec.ir.nodes.leaves import Parameter
from cogspec.ir.nodes.reductions import Contract, Reduce
from cogspec.ir.nodes.scan import Scan
from cogspec.ir.primitives import PRIMITIVES, Op
from cogspec.ir.traversal import sort_topologically


class Finiteness(IntEnum):
    UNKNOWN = 0
    BARRING_OVERFLOW = 1  # a sum or product of finite numbers; if it overflows, NaN may replace an absorbing 0
    CERTAIN = 2  # a copy of finite data


def is_constant(operand: Operand) -> bool:
    return not get_flags(operand) & (PARAMETRIC | CARRIED)


def preserves_finiteness(op: Op) -> bool:
    return not PRIMITIVES[op].may_be_nan and op != "exp"  # which overflows for ordinary operands


class FinitenessAnalysis:
    """The result for a node in the body of a scan is valid once that scan has been analyzed."""

    def __init__(self) -> None:
        self._results: dict[Node, Finiteness] = {}

    def analyze_operand(self, operand: Operand) -> Finiteness:
        if not isinstance(operand, Node):
            return Finiteness.CERTAIN if math.isfinite(operand) else Finiteness.UNKNOWN
        for node in sort_topologically([operand], self._list_unanalyzed_inputs):
            if node not in self._results:
                self._results[node] = self._analyze_node(node)
        return self._results[operand]

    def bind_placeholders(self, scan: Scan) -> None:
        """Analyze the body of `scan`. Its carries are finite if they start so and a step keeps them so."""
        self._analyze_operands(scan.operands)  # first, since they may read a scan that has the same placeholders
        initial = self._analyze_operands(scan.operands[: len(scan.carries)])
        slices = dict(zip(scan.slices, map(self.analyze_operand, scan.get_sequences()), strict=True))
        body = scan.schedule_body().steps
        for assumption in (min(initial, Finiteness.BARRING_OVERFLOW), Finiteness.UNKNOWN):
            for node in body:
                self._results.pop(node, None)
            self._results |= slices | dict.fromkeys(scan.carries, assumption)
            if self._analyze_operands(scan.updates) >= assumption:
                break

    def _list_unanalyzed_inputs(self, node: Node) -> list[Node]:
        return [] if node in self._results or is_constant(node) else node.get_inputs()

    def _analyze_operands(self, operands: Sequence[Operand]) -> Finiteness:
        return min(map(self.analyze_operand, operands), default=Finiteness.CERTAIN)

    def _analyze_node(self, node: Node) -> Finiteness:
        match node:
            case _ if is_constant(node):
                is_finite = bool(np.isfinite(evaluate_constant(node)).all())
            case Parameter():
                is_finite = type(node) is Parameter and math.isfinite(node.bounds.high - node.bounds.low)
            case Gather() | DynamicGather() | Select() | Broadcast() | Identity():
                return self._analyze_operands(node.operands)
            case Elementwise() | Reduce() | Contract() if preserves_finiteness(node.op):
                return min(self._analyze_operands(node.operands), Finiteness.BARRING_OVERFLOW)
            case Scan():
                self.bind_placeholders(node)
                return self._results[node.carries[0]]
            case _:
                is_finite = False
        return Finiteness.CERTAIN if is_finite else Finiteness.UNKNOWN
