"""Elaborates function calls and template instances. Arguments are passed by name, and memoized per context."""

from collections.abc import Hashable, Sequence

from cogspec.compiler.elaboration.comprehensions import bind_plate_indices, elaborate_static_domains
from cogspec.compiler.elaboration.context import Frame, UnrollRequired
from cogspec.compiler.semantics.arguments import bind_definition_arguments
from cogspec.compiler.semantics.scopes import Binding, Definition, GuardedStatement, Scope
from cogspec.compiler.semantics.symbolic_unions import UNUSED, merge_alternatives
from cogspec.compiler.semantics.values import Plate, Value, format_value
from cogspec.errors import DomainError, ResourceLimitError, Span, SpecTypeError, suggest_name
from cogspec.ir.builder import fold_op
from cogspec.ir.constant_folding import get_reachable_indices
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import Node, Operand
from cogspec.syntax import ast

MAX_CALL_DEPTH = 1000


def elaborate_call(frame: Frame, node: ast.Call) -> Value:
    definition = resolve_callee(frame, node.function)
    if definition is None:
        assert isinstance(node.function, ast.Name)
        return frame.state.builtins[node.function.text](frame, node)
    body_frame = enter_function(frame, node, definition)
    assert isinstance(definition.node, ast.Def)
    return body_frame.elaborate_expression(definition.node.result)


def resolve_callee(frame: Frame, name: ast.Name | ast.Member) -> GuardedStatement[Definition] | None:
    """Return the `def` or `model` that `name` refers to, or None for a built-in function."""
    if isinstance(name, ast.Name):
        binding = frame.scope.lookup_function(name.text)
    else:
        owner = frame.require_static_value(frame.elaborate_expression(name.owner), name.span)
        functions = owner.functions if isinstance(owner, Scope) else {}
        if (binding := functions.get(name.name.text)) is None:
            message = f"`{name.owner.span.text}` has no function `{name.name.text}`"
            raise SpecTypeError(name.name.span, message, suggest_name(name.name.text, functions))
    return frame.get_active_declaration(binding, name.span) if binding else None


def enter_function(frame: Frame, node: ast.Call, definition: GuardedStatement[Definition]) -> Frame:
    """Return the frame in which the call `node` elaborates the body of `definition`."""
    name, caller_context = node.function.span.text, frame.scope.dynamic_context
    if not isinstance(definition.node, ast.Def):
        raise SpecTypeError(node.span, f"`{name}` is a model, not a function", f"Declare one: `{name} my_{name}(...)`.")
    if node.given or node.over:
        raise SpecTypeError(node.span, f"`{name}` takes neither `|` nor `over`", "Pass the evidence as an argument.")
    # A vectorized recursion terminates once every element has reached a base case.
    conditions = caller_context.branch_conditions
    is_guarded_recursion = conditions and any(caller is definition.node for caller in caller_context.callers)
    if is_guarded_recursion and not (evaluate_constant(fold_op("and", conditions)) == 1).any():
        raise DomainError(node.span, f"`{name}` is called in a branch that no condition takes")
    scope = _create_body_scope(frame, definition, node.arguments, node.span, None)
    if scope.statements or any(
        isinstance(entry, Binding) and isinstance(entry.node, ast.Var) for entry in scope.names.values()
    ):
        if caller_context.open_axes:
            raise UnrollRequired(caller_context.open_axes)  # each iteration needs its own local random variables
        scope.root = scope
    return frame.with_scope(scope)


def elaborate_instance(frame: Frame, node: ast.Instance, binding: Binding) -> Value:
    if not isinstance(binding.cache, dict):
        binding.cache = {}
    instances: dict[Hashable, Scope] = binding.cache
    key_sets = elaborate_static_domains(frame, node.binders)
    template = resolve_callee(frame, node.template)
    if template is None or not isinstance(template.node, ast.Model):
        raise SpecTypeError(node.template.span, f"`{node.template.span.text}` is a function, not a model")

    def get_instance(indices: list[int]) -> Scope:
        members = [keys.members[index] for keys, index in zip(key_sets, indices, strict=True)]
        cache_key = id(node), id(template), *members
        if cache_key not in instances:
            subscript = f"[{', '.join(map(format_value, members))}]" if members else ""
            prefix = f"{frame.scope.prefix}{binding.name}{subscript}."
            caller = bind_plate_indices(frame, node.binders, key_sets, indices)
            instances[cache_key] = _create_body_scope(caller, template, node.arguments, node.span, prefix)
            instances[cache_key].root = frame.scope.root
        return instances[cache_key]

    def get_element(indices: Sequence[Operand], span: Span) -> Value:
        dimension = next((dimension for dimension, index in enumerate(indices) if isinstance(index, Node)), None)
        if dimension is None:
            return get_instance([frame.require_static_index(index, span) for index in indices])
        reachable = get_reachable_indices(indices[dimension], len(key_sets[dimension]))
        frame.state.check_step_budget(len(reachable))
        elements = [
            get_element([*indices[:dimension], index, *indices[dimension + 1 :]], span)
            if index in reachable
            else UNUSED
            for index in range(len(key_sets[dimension]))
        ]
        return merge_alternatives(indices[dimension], elements)

    index_names = [binder.name.text for binder in node.binders]
    return Plate(binding.name, index_names, key_sets, get_element) if key_sets else get_instance([])


def _create_body_scope(
    frame: Frame,
    definition: GuardedStatement[Definition],
    arguments: Sequence[ast.Argument],
    span: Span,
    prefix: str | None,
) -> Scope:
    """Return a scope with the statements of `definition`, in which each formal is a `let` of its argument."""
    node, caller_context = definition.node, frame.scope.dynamic_context
    if len(caller_context.callers) >= MAX_CALL_DEPTH:
        message = f"the recursion in `{node.name.text}` exceeds the limit of {MAX_CALL_DEPTH:,} nested calls"
        raise ResourceLimitError(span, message, "Add a base case. For a long sequence, use an indexed `let`.")
    frame.state.consume_steps(1)
    bound_arguments = bind_definition_arguments(node, arguments, span)
    scope = Scope(definition.scope, caller_context._replace(callers=(*caller_context.callers, node)), prefix)
    for formal in node.formals:
        name = formal.name.text
        value, value_scope = (
            (bound_arguments[name], frame.scope) if name in bound_arguments else (formal.default, scope)
        )
        assert value is not None
        declaration = ast.Let(value.span, formal.name, (), value, is_set=False)
        scope.names[name] = Binding(name, GuardedStatement(declaration, (), value_scope), is_argument=True)
    scope.declare(node.statements)
    return scope
