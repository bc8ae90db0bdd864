"""The variables that one query needs in one condition, and the factors of their joint density."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cogspec.errors import SpecError, UnsupportedError
from cogspec.inference.evidence import Evidence, unroll_interventions
from cogspec.inference.monte_carlo.conditionals import (
    Batch,
    Conditional,
    DensityConditional,
    DirichletConditional,
    Expressions,
    FiniteConditional,
    LogDensity,
)
from cogspec.inference.monte_carlo.constraints import Constraint, find_observations, reject_null_event
from cogspec.inference.monte_carlo.noise import build_mechanism_pmf
from cogspec.inference.monte_carlo.particles import ParticleLayout, Substitution, WorkBudget, look_up_entries
from cogspec.inference.monte_carlo.partitions import PartitionConditional, truncate_selections
from cogspec.inference.monte_carlo.reads import Read, replace_references
from cogspec.inference.monte_carlo.row_classes import classify_rows
from cogspec.inference.monte_carlo.twins import build_density_twin, build_finite_twin
from cogspec.inference.network import Network
from cogspec.inference.slots import SlotAxes
from cogspec.inference.tabulation import split_by_branch
from cogspec.ir.axes import Axis
from cogspec.ir.axis_mapping import evaluate_as_matrix, flatten_axes
from cogspec.ir.builder import fold_op, make_constant, make_iota, make_variable_ref, substitute_axes
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.nan_tracing import trace_nan_source
from cogspec.ir.node import HAS_INTERVENTION, NON_CONSTANT, Node, Operand, get_axes, get_flags
from cogspec.ir.nodes.probabilistic import (
    ConditionalDistribution,
    Density,
    ExogenousNoise,
    RandomVariableRef,
    VariableGroup,
)
from cogspec.ir.range_analysis import infer_range
from cogspec.ir.traversal import list_random_nodes
from cogspec.ir.types import Array

type Variable = tuple[Conditional, int]  # a row of a conditional, which may be a vector or a partition


class Factor(NamedTuple):
    """Some `rows` of a constraint or of a conditional, whose variables are latent or have `observed` values."""

    source: Expressions
    rows: Array
    observed: Array | None = None

    def build_density(self, layout: ParticleLayout, positions: Array) -> tuple[LogDensity, Batch]:
        """Return the log density of the rows at `positions`."""
        source = self.source
        batch = source.select_rows(self.rows[positions])
        if not isinstance(source, Conditional):
            return LogDensity(0, *source.lower_operands(layout, batch)), batch
        if self.observed is None:
            return source.build_latent_density(layout, batch), batch
        observed = self.observed[positions]
        if (classes := classify_rows(source, batch.rows, observed)) is None:
            return LogDensity(0, source.build_log_likelihood(layout, batch, observed)), batch
        option_axis, samples = (
            Axis("option", classes.option_count),
            source.select_rows(batch.rows[classes.representatives]),
        )
        with layout.bind_reference(classes.reference, make_iota(option_axis)):
            table = source.build_log_likelihood(layout, samples, observed[classes.representatives])
        indices = {
            samples.axis: make_constant(classes.codes, (batch.axis,)),
            option_axis: layout.lower_expression(classes.reference, batch.substitution),
        }
        return LogDensity(0, look_up_entries(table, indices)), batch


class GroundModel:
    """The model of `targets` given `evidence`, where `case` fixes every axis that its distribution depends on.

    The `latent` variables are the unobserved ancestors of the evidence. The `predicted` ones are the other ancestors
    of the targets, which need only be sampled forwards.
    """

    def __init__(
        self,
        targets: Sequence[Operand],
        evidence: Operand,
        case: Substitution,
        slots: SlotAxes,
        budget: WorkBudget,
        max_label_count: int,
    ) -> None:
        self.layout, self._case, self._slots = ParticleLayout(budget), case, slots
        self._max_label_count = max_label_count
        self._variables: dict[tuple[VariableGroup, int], Variable] = {}
        self._parents: dict[Variable, list[Variable]] = {}
        self._twin_groups: dict[VariableGroup, VariableGroup] = {}
        self._actual_groups: dict[VariableGroup, VariableGroup] = {}
        self._intervened: set[tuple[VariableGroup, int]] = set()
        self.observed: dict[Variable, float] = {}
        self.has_contradiction = False  # whether the evidence gives one variable two values
        targets = [self._specialize_expression(target) for target in targets]
        # `blame` asks about noise variables, so those are sampled. All other noise is summed out.
        self._explicit_groups = {x.group for x in list_random_nodes(*targets) if type(x) is RandomVariableRef}
        conjuncts = list(unroll_interventions(self._specialize_expression(evidence)))
        actions = [conjunct for conjunct, _ in conjuncts if get_flags(conjunct) & HAS_INTERVENTION]
        self._actions = Evidence(Network(slots), fold_op("and", actions))
        self._apply_interventions()
        constraints = []
        for conjunct, axes in conjuncts:
            if not get_flags(conjunct) & HAS_INTERVENTION:
                axis, substitution = flatten_axes(axes)
                for _, branch_axis, branch in split_by_branch(substitute_axes(conjunct, substitution), axis):
                    if branch != 1 and not self._add_observations(branch, branch_axis):
                        reject_null_event(branch)
                        constraints.append(Constraint(branch_axis, branch))
        if self._actions.is_counterfactual:
            targets = list(map(self._build_twin_expression, targets))
        self.targets = Expressions(Axis("target", 1), targets)
        constrained = [x for constraint in constraints for x in self._list_read_variables(constraint.reads)]
        ancestors = self._collect_ancestors([*self.observed, *constrained])
        self.latent = [variable for variable in ancestors if variable not in self.observed]
        needed = self._collect_ancestors(self._list_read_variables(self.targets.reads))
        self.predicted = [variable for variable in needed if variable not in ancestors]
        self.factors = [Factor(constraint, np.arange(constraint.axis.size)) for constraint in constraints]
        for conditional, rows in group_variables(self.observed).items():
            values = np.array([self.observed[conditional, row] for row in rows.tolist()])
            self.factors.append(Factor(conditional, rows, values))
        self.factors += [Factor(*item) for item in group_variables(self.latent).items()]

    def get_parents(self, variable: Variable) -> list[Variable]:
        if variable not in self._parents:
            conditional, row = variable
            self._parents[variable] = self._list_read_variables(conditional.reads, np.array([row]))
        return self._parents[variable]

    def _specialize_expression(self, expression: Operand) -> Operand:
        return truncate_selections(substitute_axes(expression, self._case), self._max_label_count)

    def _list_read_variables(self, reads: Sequence[Read], rows: Array | None = None) -> list[Variable]:
        """Return the variables that `reads` may denote at `rows`, except those that an intervention sets."""
        variables: dict[Variable, None] = {}
        for read in reads:
            candidates = read.list_candidates(np.arange(len(read.elements)) if rows is None else rows)
            for element in dict.fromkeys(candidates.ravel().tolist()):
                if element >= 0 and (read.group, element) not in self._intervened:
                    variables[self._get_variable(read.group, element)] = None
        return list(variables)

    def _collect_ancestors(self, roots: Iterable[Variable]) -> dict[Variable, None]:
        ancestors = dict.fromkeys(roots)
        worklist = list(ancestors)
        while worklist:
            for parent in self.get_parents(worklist.pop()):
                if parent not in ancestors:
                    ancestors[parent] = None
                    worklist.append(parent)
        return ancestors

    def _apply_interventions(self) -> None:
        network, actions = self._actions.network, self._actions
        for states, has_twin in (
            (actions.interventions, False),
            (actions.interventions | actions.counterfactuals, True),
        ):
            for variable, state in states.items():
                group, element = network.groups[variable], network.get_element(variable)
                if _is_joint(group):
                    message = (
                        f"`estimate` can't set `{group.format_name(element)}`, which is part of a joint distribution"
                    )
                    raise UnsupportedError(None, message)
                if get_flags(state) & NON_CONSTANT:
                    raise UnsupportedError(None, "a variable can't be set to a Monte Carlo estimate")
                if isinstance(state, Node) and np.isnan(evaluate_constant(state)):
                    raise trace_nan_source(state, {}, {})
                group = self._get_twin_group(group) if has_twin else group
                self._intervened.add((group, element))
                self._get_fixed_values(group)[element] = evaluate_constant(state)

    def _add_observations(self, condition: Operand, axis: Axis) -> bool:
        """Record the values that `condition` observes along `axis`, or return False if it is a constraint."""
        if (observations := find_observations(condition, axis)) is None or _is_joint(observations[0].group):
            return False
        reference, values = observations
        fixed = self._get_fixed_values(reference.group)
        elements = evaluate_as_matrix(reference.operands[0], (axis,))[:, 0].astype(np.intp)
        for element, value in zip(elements.tolist(), values.tolist(), strict=True):
            if math.isnan(fixed[element]):
                fixed[element] = self.observed[self._get_variable(reference.group, element)] = value
        self.has_contradiction = self.has_contradiction or not np.allclose(fixed[elements], values, 1e-13, 0)
        return True

    def _get_fixed_values(self, group: VariableGroup) -> Array:
        if group not in self.layout.fixed_values:
            self.layout.fixed_values[group] = np.full(group.size, math.nan)
        return self.layout.fixed_values[group]

    def _get_twin_group(self, group: VariableGroup) -> VariableGroup:
        if group not in self._twin_groups:
            twin = VariableGroup(group.format_name, group.span, group.size, group.state_count, group.get_distributions)
            twin.support, self._twin_groups[group], self._actual_groups[twin] = group.support, twin, group
        return self._twin_groups[group]

    def _build_twin_expression(self, expression: Operand) -> Operand:
        return replace_references(expression, lambda x: make_variable_ref(self._get_twin_group(x.group), x.operands[0]))

    def _get_variable(self, group: VariableGroup, element: int) -> Variable:
        if (group, element) not in self._variables:
            actual = self._actual_groups.get(group, group)
            for distribution in list_distributions(actual, element):
                conditional = self._make_conditional(group, actual, distribution)
                self.layout.encodings[group] = conditional.encoding
                for row, elements in enumerate(conditional.elements.tolist()):
                    self._variables |= dict.fromkeys([(group, member) for member in elements], (conditional, row))
        return self._variables[group, element]

    def _make_conditional(
        self, group: VariableGroup, actual: VariableGroup, distribution: ConditionalDistribution | Density
    ) -> Conditional:
        elements, axis, twin_world = distribution.elements, distribution.axis, self._build_twin_expression
        stability = 1 if self._actions.stability is None else self._actions.stability
        if isinstance(distribution, Density):
            arguments = [self._specialize_expression(argument) for argument in distribution.arguments]
            if group is not actual:
                return build_density_twin(
                    actual, group, distribution._replace(arguments=arguments), twin_world, stability
                )
            if distribution.name == "crp":
                return PartitionConditional(group, elements, axis, arguments, self._max_label_count)
            if distribution.component_axis:
                return DirichletConditional(group, elements, axis, arguments[:1], (distribution.component_axis,))
            return DensityConditional(group, elements, axis, arguments, distribution.name, distribution.family)
        state_axis = self._slots.get_state_axis(group.state_count)
        expression = self._specialize_expression(get_expression(distribution, state_axis))
        expression = replace_references(expression, self._expose_noise)
        if group is not actual:
            distribution = distribution._replace(expression=expression)
            return build_finite_twin(actual, group, distribution, state_axis, twin_world, stability)
        if distribution.is_deterministic:
            expression = build_mechanism_pmf(expression, [lambda x: x], [make_iota(state_axis)])
        return FiniteConditional(group, elements, axis, [expression], (state_axis,))

    def _expose_noise(self, reference: RandomVariableRef) -> Operand:
        if isinstance(reference, ExogenousNoise) and infer_range(reference.operands[1]).high == 0:
            return 0  # as for 0 times a random graph's edge, which must not count as part of a cycle
        is_explicit = isinstance(reference, ExogenousNoise) and reference.group in self._explicit_groups
        return make_variable_ref(reference.group, reference.operands[0]) if is_explicit else reference


def _is_joint(group: VariableGroup) -> bool:
    return group.is_partition or group.component_count > 0


def list_distributions(group: VariableGroup, element: int) -> Sequence[ConditionalDistribution | Density]:
    """Return distributions that cover `element` of `group`, and possibly other elements.

    They are memoized, because elaborating one again would give a nested query a second placeholder.
    """
    cache: dict[int, Sequence[ConditionalDistribution | Density]] = group.intern_table.setdefault(Density, {})
    if element not in cache:
        try:
            distributions = group.get_densities(element) or group.get_distributions(element)
        except SpecError as error:
            raise error.with_default_span(group.span) from None
        cache |= {int(member): distributions for x in distributions for member in x.elements.flat}
    return cache[element]


def get_expression(distribution: ConditionalDistribution, state_axis: Axis) -> Operand:
    """Return the pmf or the mechanism of `distribution`, with the slots of a table indexed by its parents."""
    if distribution.parents is None:
        return distribution.expression
    indices: list[Operand] = [*distribution.parents, make_iota(state_axis)]
    return substitute_axes(distribution.expression, dict(zip(get_axes(distribution.expression), indices, strict=False)))


def group_variables(variables: Iterable[Variable]) -> Mapping[Conditional, Array]:
    """Return the sorted rows of each conditional among `variables`."""
    rows: dict[Conditional, list[int]] = {}
    for conditional, row in variables:
        rows.setdefault(conditional, []).append(row)
    return {conditional: np.sort(members) for conditional, members in rows.items()}
