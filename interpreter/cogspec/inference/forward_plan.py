"""Plans the forward algorithm on any network: which factors each step adds, and which variables it must keep.

A variable enters at the first step whose evidence or target descends from it, and stays in the interface
(Murphy 2002, section 3.4) while a later step reads it. Steps with isomorphic factors share a template.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cogspec.inference.conditioning import ConditionedNetwork
from cogspec.inference.network import FactorTable, GroundFactor, VariableIds, visit_new_ancestors
from cogspec.ir.evaluator import MAX_ELEMENTS
from cogspec.ir.node import Node

_MAX_INTERFACE_STATES_PER_STEP = 256  # past this many times the steps, one elimination per step is cheaper
_MAX_TEMPLATES = 8  # in one loop, which computes all of them at each step


class Template(NamedTuple):
    """Factors whose variables are numbered from 0, starting with the incoming interface."""

    sizes: tuple[int, ...]  # the state count of each variable
    input_count: int
    factors: tuple[tuple[FactorTable, VariableIds], ...]
    fixed: tuple[tuple[int, Node | None], ...]  # each observed or set variable, with its state unless that is a number
    outputs: VariableIds

    def get_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the state counts of the incoming and the outgoing interface."""
        return self.sizes[: self.input_count], tuple([self.sizes[variable] for variable in self.outputs])


class Step(NamedTuple):
    template: Template
    arguments: list[int]  # the plate index of each factor, and then each fixed state that the template omits


def plan_steps(
    conditioned: ConditionedNetwork,
    evidence: Sequence[list[GroundFactor]],
    targets: Sequence[list[int]],
    intervention_steps: Mapping[int, int],
) -> tuple[list[Step], list[VariableIds]] | None:
    """Return the steps that add each list of `evidence`, and the interface after each, which includes its `targets`.

    Return None if an interface has too many states, if the network has a running total, or if a variable is read
    before the step at which `intervention_steps` says that `conditioned` sets it.
    """
    network, fixed, interventions = conditioned.network, conditioned.fixed_states, conditioned.evidence.interventions
    entered = set(interventions)
    lifetimes: dict[int, int] = {}  # the last step whose incoming interface has the variable
    additions = []
    for index, (constraints, target_ids) in enumerate(zip(evidence, targets, strict=True)):
        roots = [*(variable for _, _, scope in constraints for variable in scope), *target_ids]
        roots += () if index else conditioned.evidence.observations
        variables = visit_new_ancestors(roots, conditioned.get_parents, entered)
        entered.update(variables)
        factors = [*map(network.get_factor, variables), *constraints]
        if intervention_steps:
            reads = [*roots, *(variable for _, _, scope in factors for variable in scope)]
            if any(intervention_steps.get(variable, 0) > index for variable in reads if variable in interventions):
                return None
        additions.append((variables, factors))
        for _, _, scope in factors:
            for variable in scope:
                lifetimes[variable] = index
        for variable in target_ids:
            lifetimes[variable] = index + 1
    if conditioned.find_running_totals(entered):
        return None
    sizes = {variable: network.groups[variable].state_count for variable in entered}
    limit = min(_MAX_INTERFACE_STATES_PER_STEP * len(evidence), MAX_ELEMENTS // (2 * len(evidence)))
    steps, interfaces = [], list[VariableIds]([()])
    for index, (variables, factors) in enumerate(additions):
        kept = [v for v in (*interfaces[-1], *variables) if lifetimes[v] > index and v not in fixed]
        if math.prod(map(sizes.__getitem__, kept)) > limit:
            return None
        interfaces.append(tuple(sorted(kept, key=sizes.__getitem__)))
        steps.append(make_step(conditioned, interfaces[-2], factors, interfaces[-1]))
    return steps, interfaces[1:]


def make_step(
    conditioned: ConditionedNetwork, inputs: VariableIds, factors: Iterable[GroundFactor], outputs: VariableIds
) -> Step:
    """Return the step that multiplies a table over `inputs` by `factors`, and sums it onto `outputs`."""
    numbers = {variable: number for number, variable in enumerate(inputs)}
    renumbered, arguments, fixed = [], [], []
    for table, plate_index, scope in factors:
        renumbered.append((table, tuple([numbers.setdefault(variable, len(numbers)) for variable in scope])))
        arguments.append(plate_index)
    if fixed_states := conditioned.fixed_states:
        for variable in filter(fixed_states.__contains__, numbers):
            state = fixed_states[variable]
            fixed.append((numbers[variable], state if isinstance(state, Node) else None))
            arguments += [] if isinstance(state, Node) else [int(state)]
    groups = conditioned.network.groups
    sizes = tuple([groups[variable].state_count for variable in numbers])
    output_numbers = tuple(map(numbers.__getitem__, outputs))
    return Step(Template(sizes, len(inputs), tuple(renumbered), tuple(fixed), output_numbers), arguments)


def group_into_loops(steps: Sequence[Step]) -> list[list[Step]]:
    """Split `steps` into runs that have few templates and preserve the shape of the interface, or have one step."""
    runs: list[list[Step]] = []
    templates: set[Template] = set()
    for step in steps:
        if step.template not in templates:
            input_shape, output_shape = step.template.get_shapes()
            if input_shape != output_shape:
                runs.append([step])
                templates = set()
                continue
            if len(templates) in (0, _MAX_TEMPLATES):
                runs.append([])
                templates = set()
            templates.add(step.template)
        runs[-1].append(step)
    return runs
