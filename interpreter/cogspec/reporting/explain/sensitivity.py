"""`why`: the sensitivity of a query to each observation and each parameter."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cogspec.compiler.semantics.arguments import bind_definition_arguments
from cogspec.compiler.semantics.scopes import Binding, Scope
from cogspec.errors import Span, SpecError
from cogspec.ir.types import Array
from cogspec.results import Result, Row
from cogspec.session import Session
from cogspec.syntax import ast
from cogspec.syntax.parser import make_source, parse_expression

RELATIVE_STEP = 0.1  # of a parameter's range

_QUERY_NAME = "the answer"  # no declaration can have this name
_Arguments = Mapping[str, tuple[ast.Expression, "_Arguments"]]  # the argument bound to each formal


def compute_sensitivity(session: Session, query: str) -> Result:
    """Return a row for each perturbation, with the value of `query` in the condition where it shifts most."""
    baseline = session.run_expression(query)
    predict = session.compile_function(query)
    node = parse_expression(make_source("<expression>", query))
    rows, notes = [], []
    for text, conditions in _EvidenceFinder(session.model.main).find_conditions(node).items():
        try:
            after = _align_values(baseline.rows, _evaluate_without(session, node, conditions).rows)
        except SpecError as error:
            notes.append(f"Without `{text}` there is no answer: {error.message}.")
        else:
            rows += _find_largest_shift(f"without {text}", baseline, np.array([after]))
    parameter_rows: list[Row] = []
    for name in predict.parameters:
        if session.model.parameters[name][1].simplex:  # one element can't change alone
            continue
        value, low, high = session.parameters[name]
        perturbed_values = np.clip(value + RELATIVE_STEP * (high - low) * np.array([1, -1]), low, high)
        changes = [
            _find_largest_shift(f"{name} = {perturbed:.4g}", baseline, predict(**{name: [perturbed]}))
            for perturbed in perturbed_values
            if perturbed != value
        ]
        parameter_rows += sorted((row for change in changes for row in change), key=_get_sort_key)[:1]
    rows = sorted(rows, key=_get_sort_key) + sorted(parameter_rows, key=_get_sort_key)
    return Result(query, "why", rows, notes=(*_describe_baseline(baseline, bool(parameter_rows)), *notes))


def _describe_baseline(baseline: Result, has_parameters: bool) -> Iterator[str]:
    if len(baseline.rows) == 1:
        yield f"As it stands, the answer is {baseline.values[0]:.4g}."
    else:
        yield f"Each change is shown where it matters most, of {len(baseline.rows):,} rows."
    if has_parameters:
        yield f"A parameter moves by {RELATIVE_STEP:.0%} of its range, the way that matters more."


def _get_sort_key(row: Row) -> float:
    return -round(abs(float(row["shift"])), 12)  # rounded, so that floating-point error breaks no tie


def _find_largest_shift(change: str, baseline: Result, after: Array) -> list[Row]:
    shifts = np.round(after[0] - baseline.values, 12)
    if np.isnan(shifts).all():
        return []
    row_index = int(np.nanargmax(np.abs(shifts)))
    labels = {key: entry for key, entry in baseline.rows[row_index].items() if key != "value"}
    labels["at"] = {"change": change, **labels["at"]}
    return [{**labels, "value": float(after[0, row_index]), "shift": float(shifts[row_index])}]


def _align_values(before: list[Row], after: list[Row]) -> list[float]:
    """Return the values of `after` in the row order of `before`, which may depend on more factors."""
    factors = list(after[0]["at"])

    def get_row_key(row: Row) -> tuple[object, ...]:
        return (*map(row["at"].get, factors), row.get("state"))

    values = {get_row_key(row): row["value"] for row in after}
    return [values.get(get_row_key(row), np.nan) for row in before]


def _evaluate_without(session: Session, query: ast.Expression, conditions: list[ast.Expression]) -> Result:
    """Evaluate `query` in a copy of `session` in which `conditions` are replaced by `true`."""
    removed_ids = {id(condition) for condition in conditions}

    def rewrite_node(node: Any) -> Any:
        if id(node) in removed_ids:
            return ast.Literal(node.span, True)
        if not isinstance(node, tuple) or isinstance(node, Span):
            return node
        parts = [rewrite_node(part) for part in node]
        is_unchanged = all(new is old for new, old in zip(parts, node, strict=True))
        return node if is_unchanged else tuple.__new__(type(node), parts)

    statement = ast.OutputStatement(query.span, ast.Name(query.span, _QUERY_NAME), "query", query, None)
    with session.locate_errors(query.span):
        statements = rewrite_node((*session.statements, statement))
    return (
        Session.load_statements(statements, session.files.directory, session.files.tables)
        .with_values(session.model.values)
        .run_statement(_QUERY_NAME)
    )


class _EvidenceFinder:
    """Traces the conditions after a bar through definitions, to the call sites that pass them.

    It skips variables' distributions, because the evidence of a nested query is part of the model.
    """

    def __init__(self, main: Scope) -> None:
        self._main = main
        self._conditions: dict[str, list[ast.Expression]] = {}
        self._visited_ids: set[int] = set()

    def find_conditions(self, query: ast.Expression) -> dict[str, list[ast.Expression]]:
        """Return the conditions that `query` depends on, grouped by their source text."""
        stack: list[tuple[Any, _Arguments]] = [(query, {})]
        while stack:
            stack += reversed(list(self._list_children(*stack.pop())))
        return self._conditions

    def _list_children(self, node: Any, arguments: _Arguments) -> Iterator[tuple[Any, _Arguments]]:
        if isinstance(node, ast.Name) and node.text not in arguments:
            for declaration in self._list_local_declarations(
                self._main.lookup(node.text), ast.Let, ast.OutputStatement
            ):
                if self._mark_visited(declaration):
                    yield declaration.body, {}
        elif isinstance(node, ast.Call):
            for argument in node.given:
                self._record_condition(argument.value, arguments, argument.span if argument.loops else None)
            yield node.arguments, arguments
            for declaration in self._list_local_declarations(
                self._main.lookup_function(node.function.span.text), ast.Def
            ):
                if self._mark_visited(node):
                    bound_arguments = bind_definition_arguments(declaration, node.arguments, node.span)
                    yield (
                        (declaration.statements, declaration.result),
                        {name: (bound_arguments[name], arguments) for name in bound_arguments},
                    )
        elif isinstance(node, tuple) and not isinstance(node, Span | ast.Var):
            yield from ((part, arguments) for part in node)

    def _record_condition(self, node: ast.Expression, arguments: _Arguments, loop_span: Span | None = None) -> None:
        if isinstance(node, ast.Name) and node.text in arguments and not loop_span:
            self._record_condition(*arguments[node.text])
        elif isinstance(node, ast.Binary) and node.operator == "and" and not loop_span:
            self._record_condition(node.left, arguments)
            self._record_condition(node.right, arguments)
        else:
            self._conditions.setdefault(" ".join((loop_span or node.span).text.split()), []).append(node)

    def _list_local_declarations(self, binding: object, *kinds: type) -> list[Any]:
        if not isinstance(binding, Binding) or binding.scope is not self._main:
            return []
        return [guarded.node for guarded in binding.statements if isinstance(guarded.node, kinds)]

    def _mark_visited(self, node: object) -> bool:
        """Mark `node` as visited, and return whether this is its first visit."""
        is_first = id(node) not in self._visited_ids
        self._visited_ids.add(id(node))
        return is_first
