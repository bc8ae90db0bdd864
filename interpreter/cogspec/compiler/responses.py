"""A fit with several responses is elaborated one response at a time, by narrowing its statement in a new model."""

from collections.abc import Sequence
from itertools import combinations
from typing import cast

import numpy as np

from cogspec.compiler.distributions.joint import Component, JointDistribution, UnstackedCategorical
from cogspec.compiler.fit_statements import (
    find_fit_binding,
    find_shared_names,
    resolve_fit_statement,
    resolve_restrictions,
)
from cogspec.compiler.likelihood import Likelihood, elaborate_likelihood
from cogspec.compiler.model import Model
from cogspec.compiler.probabilistic.responses import find_ancestors
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.values import Set
from cogspec.errors import SpecTypeError, UnsupportedError
from cogspec.ir.builder import broadcast_to, make_constant, make_select, substitute_axes
from cogspec.ir.node import Node, Operand
from cogspec.ir.nodes.leaves import Parameter
from cogspec.syntax import ast


def find_base_fit(model: Model, binding: Binding) -> Binding[ast.Fit]:
    """Return the fit that names the data of the fit `binding`, which is `binding` itself unless it is restricted."""
    return cast("Binding[ast.Fit]", resolve_restrictions(model, binding)[0])


def count_responses(model: Model, binding: Binding) -> int:
    return 1 + len(find_base_fit(model, binding).node.later_responses)


def select_scored_responses(likelihoods: Sequence[Likelihood]) -> list[int]:
    """Return the indices of the `likelihoods` of one fit that have free parameters or, if none has, all of them."""
    table_name = likelihoods[0].statement.table.name
    for likelihood in likelihoods:
        if likelihood.statement.table.name != table_name:
            message = f"the responses of a fit must come from one table, and the first is from `{table_name}`"
            raise SpecTypeError(likelihood.statement.node.response.span, message)
    for first, second in combinations([part for part in likelihoods if part.model.mixture_weights], 2):
        if common := find_ancestors(first.model.mixture_weights) & find_ancestors(second.model.mixture_weights):
            name = min(name for _, name in common)
            message = f"two responses are mixtures that depend on `{name}`, and each would draw it separately"
            hint = "Give each its own variable. They can share a `param`."
            raise UnsupportedError(second.statement.node.distribution.span, message, hint)
    indices = list(range(len(likelihoods)))
    return [index for index in indices if likelihoods[index].parameters] or indices


def elaborate_joint_likelihood(model: Model, binding: Binding, indices: Sequence[int]) -> Likelihood:
    """Return the likelihood of the responses at `indices` of the fit `binding`, which is the product of theirs."""
    statement, base = resolve_fit_statement(model, binding), find_base_fit(model, binding)
    remove_shared_clauses(model, binding)
    node, parts, parameters = base.node, list[Likelihood](), dict[str, Parameter]()
    for index in indices:
        base.replace_node(node)
        narrow_fit(model, binding, index)
        parts.append(part := elaborate_likelihood(model, binding, reused_parameters=parameters))
        if part.axes[0] is not parts[0].axes[0]:
            raise UnsupportedError(part.statement.node.response.span, "a fit with a wide response can't score another")
        parameters |= part.parameters
    parameters = {name: parameters[name] for name in model.parameters if name in parameters}
    components, arguments = zip(*map(_create_component, parts), strict=True)
    is_recorded = ~np.isnan(np.stack([part.responses for part in parts]))
    return parts[0]._replace(
        parameters=parameters,
        distribution=JointDistribution(list(components)),
        states=Set(()),
        arguments=[argument for own_arguments in arguments for argument in own_arguments],
        axes=parts[0].axes[:1],
        trial_counts=np.sum([np.where(np.isnan(part.responses), 0, part.trial_counts) for part in parts], axis=0),
        responses=np.where(is_recorded.any(axis=0), np.arange(is_recorded.shape[1]), np.nan),
        predictor_columns={column for part in parts for column in part.predictor_columns},
        shared_names=find_shared_names(model, statement, parameters),
        priors={name: prior for part in parts for name, prior in part.priors.items()},
        components=tuple(parts),
    )


def _create_component(likelihood: Likelihood) -> tuple[Component, list[Node]]:
    """Return `likelihood` as a component of a joint distribution, with arguments that vary along the rows alone."""
    row_axis, *state_axes = likelihood.axes
    distribution, arguments = likelihood.distribution, list[Operand](likelihood.arguments)
    for axis in state_axes:
        distribution = UnstackedCategorical(axis.size)
        arguments = [substitute_axes(arguments[0], {axis: state}) for state in range(axis.size)]
    # A row that lacks this response needs no prediction for it.
    is_recorded = make_constant(~np.isnan(likelihood.responses), (row_axis,))
    nodes = [broadcast_to(make_select(is_recorded, [0.5, argument]), (row_axis,)) for argument in arguments]
    return Component(distribution, len(nodes), likelihood.responses, likelihood.trial_counts), cast(list[Node], nodes)


def remove_shared_clauses(model: Model, binding: Binding) -> None:
    """Remove `shared` from the fit `binding` and those that it restricts, for a response without those parameters."""
    bases = [find_fit_binding(model, link.base) for link in resolve_fit_statement(model, binding).restrictions]
    for fit in (binding, *bases):
        node = fit.node
        assert isinstance(node, ast.Fit | ast.RestrictedFit)
        fit.replace_node(node._replace(shared=()))


def narrow_fit(model: Model, binding: Binding, index: int) -> None:
    """Make the response at `index` the only one of the fit `binding`, in `model`."""
    base = find_base_fit(model, binding)
    if not base.node.later_responses:
        return
    response = base.node.later_responses[index - 1] if index else base.node
    base.replace_node(
        base.node._replace(response=response.response, distribution=response.distribution, later_responses=())
    )
