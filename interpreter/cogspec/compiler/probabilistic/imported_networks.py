"""Elaborates the variables of a Bayesian network that is read from a file."""

import math
from functools import cached_property
from typing import override

import numpy as np

from cogspec.compiler.elaboration.context import Frame
from cogspec.compiler.probabilistic.edges import get_edge_index
from cogspec.compiler.semantics.random_variable import RandomVariable
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.values import Set, SymbolicUnion, Value
from cogspec.data.cell_parser import parse_cell
from cogspec.data.network_builder import NetworkNode
from cogspec.ir.axes import Axis
from cogspec.ir.builder import make_constant
from cogspec.ir.node import Operand
from cogspec.ir.nodes.probabilistic import ConditionalDistribution, RandomVariableRef

_SINGLE_ELEMENT = np.zeros(1, np.intp), Axis("element", 1)


class _TextStates(Set):
    """States that remain text, although one such as `TRUE` or `1` also converts to a condition or a number."""

    @cached_property
    @override
    def numeric_values(self) -> Operand:
        cells = [parse_cell(str(member)) for member in self.members]
        return make_constant([cell if isinstance(cell, int | float) else math.nan for cell in cells], (self.axis,))


def elaborate_network_variable(frame: Frame, node: NetworkNode, binding: Binding) -> Value:
    def elaborate_parent(name: str) -> RandomVariableRef:
        parent = frame.scope.names[name]
        assert isinstance(parent, Binding)
        value = frame.elaborate_binding(parent, node.span)
        assert isinstance(value, SymbolicUnion) and isinstance(value.selector, RandomVariableRef)
        return value.selector

    def build_distributions(_: int) -> list[ConditionalDistribution]:
        get_edge_index(frame).reject_incoming_edges(variable, "table")
        parent_axes = [frame.state.slots.get_axis(slot, size) for slot, size in enumerate(node.table.shape[:-1])]
        parents = [elaborate_parent(name) for name in node.parents]
        table = make_constant(node.table, (*parent_axes, frame.state.slots.get_state_axis(len(node.states))))
        return [ConditionalDistribution(*_SINGLE_ELEMENT, table, parents=parents)]

    variable = RandomVariable(binding, node.span, _TextStates(node.states), build_distributions)
    frame.context.variables[variable.group] = variable
    return variable.to_value()
