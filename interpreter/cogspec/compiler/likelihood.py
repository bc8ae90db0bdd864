"""Elaborates a `fit` to its selected rows, their responses, and the IR of each row's distribution arguments."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cogspec.compiler.distributions.base import Distribution
from cogspec.compiler.distributions.discrete import Binomial, Categorical
from cogspec.compiler.elaboration.comparisons import elaborate_where
from cogspec.compiler.elaboration.context import (
    Context,
    Frame,
)
from cogspec.compiler.fit_statements import (
    FitStatement,
    find_shared_names,
    make_restricted_frame,
    resolve_fit_statement,
)
from cogspec.compiler.model import Model
from cogspec.compiler.outputs import require_nonrandom_value
from cogspec.compiler.priors import Prior, elaborate_prior, get_simplex_prior
from cogspec.compiler.probabilistic.builtin_distributions import GATES
from cogspec.compiler.probabilistic.distribution_calls import DistributionCall, build_pmf_over_states, unite_supports
from cogspec.compiler.probabilistic.responses import elaborate_response_distribution
from cogspec.compiler.row_data import RowData, check_support, elaborate_responses, join_with_rows
from cogspec.compiler.semantics import coercion
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.values import Set, Value, format_value
from cogspec.errors import (
    DomainError,
    Span,
    SpecTypeError,
    UnsupportedError,
)
from cogspec.ir.axes import Axes
from cogspec.ir.builder import make_parameter
from cogspec.ir.node import PARAMETRIC, Node, Operand
from cogspec.ir.nodes.leaves import Parameter
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.types import Array
from cogspec.syntax import ast

_LABEL_HINT = "If responses are labels, say which counts, as in `(d.answer = yes) ~ bernoulli(p)`."


class Likelihood(NamedTuple):
    """An elaborated fit. Each array has one entry per row of the table."""

    model: Model
    statement: FitStatement
    parameters: dict[str, Parameter]  # the free parameters
    fixed_parameters: dict[str, Operand]  # set by the restrictions
    distribution: Distribution
    states: Set  # empty if the support is infinite
    arguments: Sequence[Node]  # of `distribution`, followed by its auxiliary arguments
    axes: Axes  # of each argument: the rows and, for a categorical pmf, the states
    arguments_by_condition: list[Operand]  # the arguments, before they are joined with the table's rows
    is_selected: Array  # by `where`
    trial_counts: Array
    responses: Array  # a count, a number or a state index; NaN where missing
    predictor_columns: set[int]  # the indices of the columns that the distribution reads
    shared_names: frozenset[str]  # of the free parameters that all groups have in common
    priors: dict[str, Prior]  # of the free parameters that declare one
    components: tuple[Likelihood, ...] = ()  # of each response, if several are scored jointly

    @property
    def first_response(self) -> Likelihood:
        return self.components[0] if self.components else self

    @property
    def simplex_coordinates(self) -> list[list[int]]:
        """The indices among `parameters` of the free elements of each simplex that has any."""
        groups = (
            [index for index, name in enumerate(self.parameters) if name in simplex.element_names]
            for simplex in self.model.simplexes
        )
        return [group for group in groups if group]

    @property
    def independent_names(self) -> list[str]:
        """The parameters that count as free: all but the last element of each simplex, which the others determine."""
        dependent = {coordinates[-1] for coordinates in self.simplex_coordinates}
        return [name for index, name in enumerate(self.parameters) if index not in dependent]

    def count_free_parameters(self) -> tuple[int, int]:
        """Return the number of free parameters that each group has to itself, and the number that are shared."""
        shared_count = len(self.shared_names.intersection(names := self.independent_names))
        return len(names) - shared_count, shared_count

    @property
    def scored_rows(self) -> Array:
        return np.flatnonzero(self.is_selected & ~np.isnan(self.responses))


class _ResponseModel(NamedTuple):
    """The right-hand side of a fit, merged over the conditions of any `when`."""

    distribution: Distribution
    states: Set
    state_axes: Axes  # of a categorical pmf
    trial_count: Operand
    arguments: list[Operand]


def elaborate_likelihood(
    model: Model,
    binding: Binding,
    vectorize_groups: bool = False,
    reused_parameters: Mapping[str, Parameter] = frozendict(),
) -> Likelihood:
    """Elaborate the fit `binding`. With `by` and `vectorize_groups`, each parameter has an axis over the groups.

    `reused_parameters` are the IR inputs of the fit's earlier responses.
    """
    statement = resolve_fit_statement(model, binding)
    node, table, grouping = statement.node, statement.table, statement.grouping
    group_axes = (grouping.axis,) if grouping and vectorize_groups else ()
    parameters = {
        name: reused_parameters.get(name) or make_parameter(name, *infer_range(declaration.node)[:2], group_axes)
        for name, (_, declaration) in model.parameters.items()
    }
    frame = make_restricted_frame(model, statement, parameters)
    selection = RowData(model, table, elaborate_where(frame, node.where), node.where, "`where`")
    table.columns_read.clear()
    distribution, states, state_axes, trial_count, arguments = _elaborate_response_model(frame, node.distribution)
    predictor_columns = set(table.columns_read)
    responses = elaborate_responses(frame, statement, distribution, states)
    is_selected = selection.values == 1
    is_scored = is_selected & ~responses.is_missing
    selection.check_defined(~responses.is_missing)
    responses.check_defined(is_scored, _LABEL_HINT if isinstance(distribution, Binomial) else None)
    if grouping:
        grouping.reject_missing_keys(np.flatnonzero(is_scored))
    trial_counts = np.ones(table.axis.size)
    if distribution.has_trial_count:
        counts = RowData(model, table, trial_count, node.distribution, "the number of trials")
        counts.check_defined(is_scored)
        trial_counts = counts.values
    check_support(statement, distribution, responses.values, trial_counts, is_scored)

    arguments += distribution.build_auxiliary_arguments(arguments)
    by_row = [join_with_rows(table, argument, node.distribution.span, state_axes) for argument in arguments]
    used_nodes = set(sort_topologically(by_row, lambda node: node.get_inputs() if node.flags & PARAMETRIC else []))
    values = {name: frame.context.overrides[parameter] for name, (parameter, _) in model.parameters.items()}
    free_parameters = {name: parameter for name, parameter in parameters.items() if parameter in used_nodes}
    return Likelihood(
        model,
        statement,
        free_parameters,
        {name: value for name, value in values.items() if value is not parameters[name]},
        distribution,
        states,
        by_row,
        (table.axis, *state_axes),
        arguments,
        is_selected,
        trial_counts,
        responses.values,
        predictor_columns,
        find_shared_names(model, statement, free_parameters),
        _elaborate_priors(model, free_parameters, needs_mode=statement.kind == "fit"),
    )


def elaborate_predictions(
    model: Model, binding: Binding, extra_by: tuple[ast.Expression, ...]
) -> tuple[FitStatement, list[Node], Array]:
    """Return the statement, the distribution's arguments by row, and the unvalidated responses of a fit.

    The arguments are in the declared parameters, which all groups share. `extra_by` extends the fit's `by`.
    """
    statement = resolve_fit_statement(model, binding, extra_by)
    frame, node = make_restricted_frame(model, statement, {}), statement.node.distribution
    distribution, states, state_axes, _, arguments = _elaborate_response_model(frame, node)
    by_row = [join_with_rows(statement.table, argument, node.span, state_axes) for argument in arguments]
    return statement, by_row, elaborate_responses(frame, statement, distribution, states).values


def recode_responses(responses: Array, source: Likelihood, target: Likelihood) -> Array:
    """Convert `responses` from the state indices of `source` to those of `target`."""
    if not any(isinstance(likelihood.distribution, Categorical) for likelihood in (source, target)):
        return responses
    if not source.states or not target.states:
        message = f"`{source.statement.name}` and `{target.statement.name}` must both have finite states, or neither"
        raise UnsupportedError(target.statement.node.distribution.span, message)
    for state in source.states:
        if target.states.find_index(state) is None:
            message = f"`{source.statement.name}` can respond `{format_value(state)}`, and this can't"
            raise DomainError(target.statement.node.distribution.span, message)
    indices = np.array([target.states.find_index(state) for state in source.states], float)
    return np.asarray(indices[responses.astype(np.intp)])


def _elaborate_priors(model: Model, names: Collection[str], needs_mode: bool) -> dict[str, Prior]:
    priors = {
        name: get_simplex_prior(declared, declared.simplex, needs_mode)
        if declared.simplex
        else elaborate_prior(declared, prior, needs_mode)
        for name, (binding, declared) in model.parameters.items()
        if name in names and isinstance(binding.node, ast.Param) and (prior := binding.node.prior)
    }
    return {name: prior for name, prior in priors.items() if prior}


def _select_distribution(calls: list[DistributionCall], states: Set, span: Span) -> Distribution:
    """Return the one distribution that scores all of `calls`. Finite ones of different families become categorical."""
    if gates := [call.name for call in calls if call.name in GATES]:
        hint = "Declare a variable with it, and write `bernoulli(P(...))` here."
        raise SpecTypeError(span, f"`{min(gates)}` combines edges, and a response has none", hint)
    distribution, *others = {call.distribution.get_response_distribution() for call in calls}
    if not others and not isinstance(distribution, Categorical):
        return distribution
    if infinite := next((call for call in calls if not call.states), None):
        other = next(call for call in calls if call.distribution != infinite.distribution)
        message = f"a response can't be `{infinite.name}` in some conditions and `{other.name}` in others"
        raise UnsupportedError(span, message)
    return Categorical(len(states))


def _elaborate_response_model(frame: Frame, node: ast.Expression) -> _ResponseModel:
    calls: list[DistributionCall] = []

    def collect_call(frame: Frame) -> int:
        calls.append(elaborate_response_distribution(frame, node))
        return 0

    frame.specialize_by_condition(collect_call)
    states = unite_supports(calls)
    distribution = _select_distribution(calls, states, node.span)
    state_axes = (frame.state.slots.get_state_axis(len(states)),) if isinstance(distribution, Categorical) else ()
    operands_by_context: dict[Context, list[Value]] = {}  # the trial count, and then the arguments

    def elaborate_operand(index: int, frame: Frame) -> Value:
        if frame.context not in operands_by_context:
            call = elaborate_response_distribution(frame, node)
            operands: list[Operand] = (
                [1, build_pmf_over_states(frame, call, states)]
                if state_axes
                else [call.trial_count, *call.elaborate_arguments()]
            )
            operands_by_context[frame.context] = [
                require_nonrandom_value(frame, operand, node, is_response=True) for operand in operands
            ]
        return operands_by_context[frame.context][index]

    def merge_conditions(index: int) -> Operand:
        return coercion.to_numeric(frame.specialize_by_condition(partial(elaborate_operand, index)), node.span)

    trial_count = merge_conditions(0) if distribution.has_trial_count else 1
    argument_count = 1 if state_axes else len(distribution.parameters)
    arguments = [merge_conditions(1 + index) for index in range(argument_count)]
    return _ResponseModel(distribution, states, state_axes, trial_count, arguments)
