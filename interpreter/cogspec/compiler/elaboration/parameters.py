"""Elaborates `param` declarations. Each element of a plate is a scalar parameter with a binding of its own."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from cogspec.compiler.elaboration.comprehensions import bind_plate_indices, elaborate_static_domains
from cogspec.compiler.elaboration.context import Frame, SpecializationRequired
from cogspec.compiler.elaboration.simplexes import Simplex, elaborate_concentrations, is_dirichlet_call
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.values import Plate, Set, SymbolicUnion, Value, describe_value, format_value
from cogspec.errors import DeclarationError, DomainError, ResourceLimitError, Span, SpecError
from cogspec.ir.builder import apply_op, fold_op, make_parameter, make_select
from cogspec.ir.constant_folding import get_uniform_value
from cogspec.ir.node import Node, Operand
from cogspec.ir.nodes.leaves import Parameter
from cogspec.ir.types import Number, to_float
from cogspec.syntax import ast

MAX_PLATE_SIZE = 2_000  # a fit stores the information matrix, which is quadratic in it


class ParameterDeclaration(NamedTuple):
    """A `param` or an element of one, with its IR `node`, its declared `value` and its bounds."""

    node: Parameter
    span: Span
    value: Number
    low: Number
    high: Number
    frame: Frame  # of the declaration, with any plate indices bound
    simplex: Simplex | None = None

    def make_bounds_error(self, value: float, span: Span | None) -> SpecError:
        name = self.node.name
        bounds = suggested_bounds = f"{format_value(self.low)}..{format_value(self.high)}"
        if math.isfinite(value):
            low, high = min(self.low, math.floor(value)), max(self.high, math.ceil(value) * 10)
            suggested_bounds = f"{format_value(low)}..{format_value(high)}"
        head = f"{name.partition('[')[0]}[...]" if "[" in name else name
        hint = f"State wider bounds, as in `param {head} = {format_value(self.value)} in {suggested_bounds}`."
        return DomainError(span, f"`{name}` is {format_value(value)}, outside its bounds of {bounds}", hint)


class _ParameterPlate(NamedTuple):
    keys: list[Set]
    elements: list[Binding]  # in row-major order


def get_parameter_declaration(frame: Frame, binding: Binding) -> ParameterDeclaration:
    """Return the declaration of the scalar parameter `binding`."""
    if not isinstance(binding.cache, ParameterDeclaration):
        if isinstance(binding.node, ast.Param) and is_dirichlet_call(binding.node.prior):
            raise _make_simplex_form_error(binding.node)
        binding.cache = _declare_scalar(frame.state.make_frame(binding.scope), binding)
    return binding.cache


def list_scalar_parameters(frame: Frame, binding: Binding) -> list[Binding]:
    """Return the elements of the `param` `binding` if it is a plate, and otherwise `binding` alone."""
    assert isinstance(binding.node, ast.Param)
    return _get_plate(frame, binding).elements if binding.node.binders else [binding]


def elaborate_param(frame: Frame, node: ast.Param, binding: Binding) -> Value:
    values = [
        frame.context.overrides.get(element, get_parameter_declaration(frame, element).node)
        for element in list_scalar_parameters(frame, binding)
    ]
    if is_dirichlet_call(node.prior):
        total = fold_op("add", values)
        values = [apply_op("div", value, total) for value in values]
    return _make_plate(frame, node, binding, values) if node.binders else values[0]


def make_index_plate(frame: Frame, node: ast.Param, binding: Binding) -> Plate:
    """Return a plate with the keys of `binding`, whose elements are their indices in `list_scalar_parameters`."""
    return _make_plate(frame, node, binding, range(len(_get_plate(frame, binding).elements)))


def _make_plate(frame: Frame, node: ast.Param, binding: Binding, values: Sequence[Operand]) -> Plate:
    key_sets = _get_plate(frame, binding).keys

    def get_element(subscript: Sequence[Operand], _: Span) -> Value:
        flat_index = subscript[0]
        for index, keys in zip(subscript[1:], key_sets[1:], strict=True):
            flat_index = apply_op("add", apply_op("mul", flat_index, len(keys)), index)
        return make_select(flat_index, values)

    return Plate(binding.name, [binder.name.text for binder in node.binders], key_sets, get_element)


def _get_plate(frame: Frame, binding: Binding) -> _ParameterPlate:
    if not isinstance(binding.cache, _ParameterPlate):
        node, frame = binding.node, frame.state.make_frame(binding.scope)
        assert isinstance(node, ast.Param)
        key_sets = _elaborate_key_sets(frame, node)
        statement, elements = binding.statements[0]._replace(node=node._replace(binders=())), []
        for indices in itertools.product(*(range(len(keys)) for keys in key_sets)):
            labels = (format_value(keys.members[index]) for keys, index in zip(key_sets, indices, strict=True))
            element: Binding = Binding(f"{binding.name}[{','.join(labels)}]", statement)
            element.cache = _declare_scalar(bind_plate_indices(frame, node.binders, key_sets, indices), element)
            elements.append(element)
        if is_dirichlet_call(node.prior):
            _declare_simplex(frame, node, key_sets[0], elements)
        binding.cache = _ParameterPlate(key_sets, elements)
    return binding.cache


def _declare_simplex(frame: Frame, node: ast.Param, keys: Set, elements: Sequence[Binding]) -> None:
    if len(node.binders) != 1 or len(keys) < 2 or node.bounds:
        raise _make_simplex_form_error(node)
    declarations = [get_parameter_declaration(frame, element) for element in elements]
    names = tuple(declaration.node.name for declaration in declarations)
    simplex = Simplex(node.name.text, names, elaborate_concentrations(frame, node, keys))
    simplex.check_sum([to_float(declaration.value) for declaration in declarations], node.value.span)
    for element, declaration in zip(elements, declarations, strict=True):
        element.cache = declaration._replace(simplex=simplex)


def _make_simplex_form_error(node: ast.Param) -> SpecError:
    message = "`dirichlet` is the prior of a plate with one index, two elements or more, and no stated bounds"
    hint = f"Write `param {node.name.text}[d in S] = 1 / size(S) ~ dirichlet(d: 1 for d in S)`."
    return DeclarationError(node.span, message, hint)


def _elaborate_key_sets(frame: Frame, node: ast.Param) -> list[Set]:
    try:
        key_sets = elaborate_static_domains(frame, node.binders)
    except SpecializationRequired:
        message = f"the indices of `{node.name.text}` can't depend on a factor or on the current row"
        raise DeclarationError(
            node.span, message, "For the levels of a column, write `{r.column for r in d}`."
        ) from None
    if not (size := math.prod(map(len, key_sets))):
        raise DeclarationError(node.span, f"the plate `{node.name.text}` has no elements")
    if size > MAX_PLATE_SIZE:
        message = f"`{node.name.text}` has {size:,} parameters, and the limit is {MAX_PLATE_SIZE:,}"
        raise ResourceLimitError(node.span, message, "Give each group its own estimates with `by` instead.")
    return key_sets


def _declare_scalar(frame: Frame, binding: Binding) -> ParameterDeclaration:
    node = binding.node
    assert isinstance(node, ast.Param)
    value = _elaborate_constant(frame, node.value)
    low, high = [_elaborate_constant(frame, bound) for bound in node.bounds] if node.bounds else (0, 1)
    if not low < high:
        message = f"the bounds of `{binding.name}` must go from low to high"
        raise DeclarationError(node.span, message, "Use `let` for a fixed number.")
    parameter = make_parameter(binding.scope.prefix + binding.name, to_float(low), to_float(high))
    declaration = ParameterDeclaration(parameter, node.span, value, low, high, frame)
    if not low <= value <= high:
        raise declaration.make_bounds_error(to_float(value), node.value.span)
    return declaration


def _elaborate_constant(frame: Frame, node: ast.Expression) -> Number:
    value = frame.elaborate_expression(node)
    constant = None if isinstance(value, SymbolicUnion) else get_uniform_value(frame.elaborate_number(node))
    if constant is None or not math.isfinite(to_float(constant)):
        description = (
            "not constant, or not finite" if isinstance(value, Node | SymbolicUnion) else describe_value(value)
        )
        message = f"a parameter's value and bounds must be finite constants, but this is {description}"
        raise DeclarationError(node.span, message, "Use `let` for a formula.")
    return constant
