"""Answers queries about random variables with IR that has none.

A query returns a `DeferredQuery`. Forcing one runs a single elimination for every pending query with its evidence.
"""

import functools
import math
from typing import NamedTuple

from cogspec.errors import ContinuousVariableError, Span, SpecError
from cogspec.inference.cases import (
    JOINT_TARGET_THRESHOLD,
    commutes_with_expectation,
    count_state_bits,
    find_case_axes,
    split_into_cases,
)
from cogspec.inference.conditioning import ConditionedNetwork
from cogspec.inference.evidence import Evidence
from cogspec.inference.growing_evidence import GrowingEvidence, split_growing_evidence
from cogspec.inference.indicators import Comparison, find_indicator, is_observation, split_indicator, sum_over_events
from cogspec.inference.network import DirichletVariableError, Network, reject_continuous_variables
from cogspec.inference.running_totals import eliminate_variables
from cogspec.inference.slots import SlotAxes
from cogspec.inference.variable_elimination import Potential, VariableElimination
from cogspec.ir.axes import Axes, Axis, count_elements, remove_axes, sort_axes
from cogspec.ir.builder import (
    apply_op,
    broadcast_to,
    fold_op,
    guard_underflow,
    join_operands,
    make_iota,
    reduce_axes,
    replace_operands,
    substitute_axes,
)
from cogspec.ir.deferred import DeferredQuery, resolve_queries
from cogspec.ir.evaluator import MAX_ELEMENTS
from cogspec.ir.joins import find_join_substitution
from cogspec.ir.node import (
    CONTINUOUS,
    DEFERRED,
    HAS_INTERVENTION,
    INFERRED,
    MAY_BE_NAN,
    ErrorFactory,
    Node,
    Operand,
    get_axes,
    get_flags,
    is_random,
)
from cogspec.ir.nodes.elementwise import Elementwise, Identity
from cogspec.ir.nodes.probabilistic import RandomVariableRef
from cogspec.ir.nodes.reductions import Reduce
from cogspec.ir.range_analysis import assume_range, infer_range
from cogspec.ir.traversal import list_random_nodes
from cogspec.ir.types import PROBABILITY_RANGE
lazy from cogspec.inference.dirichlet.collapsed_network import (
    CollapsedConditionedNetwork,
    CollapsedNetwork,
    make_target_variable,
)
lazy from cogspec.inference.dirichlet.observed_draws import absorb_observed_draws
lazy from cogspec.inference.filtering import build_filtered_sums
lazy from cogspec.inference.gaussian.engine import GaussianEngine, GaussianOptions

_FALLIBLE_BATCH_THRESHOLD = 8  # queries; fewer are answered separately if a NaN in one could reach the others
_LINEARITY_THRESHOLD = 8  # variables in a sum
_MAX_CONSTRAINT_ELEMENTS = 1_000_000  # of the table of a family of events in the evidence
_MAX_BLOCKED_ELEMENTS = 1_000_000_000  # of a target's table, which is summed without being stored
_TARGET_AXIS = Axis("query", 1)  # a target is tabulated as a plate of size 1


class QueryOptions(NamedTuple):
    span: Span
    make_evidence_error: ErrorFactory | None  # for evidence of probability 0; None leaves the answer unnormalized
    state_axis: Axis | None = None  # requests the pmf of the target along this axis, instead of its mean
    needs_explicit_noise: bool = False


class InferenceEngine:
    def __init__(self, slots: SlotAxes, batches_queries: bool = True, is_collapsed: bool = False) -> None:
        """If `is_collapsed`, the networks integrate out `dirichlet` variables, and reject other continuous ones."""
        self._batches_queries, self._is_collapsed = batches_queries, is_collapsed
        self._network = CollapsedNetwork(slots) if is_collapsed else Network(slots, has_running_totals=True)
        self._explicit_noise_network = (CollapsedNetwork if is_collapsed else Network)(slots, has_explicit_noise=True)
        self._conditioned: dict[tuple[Network, Operand], ConditionedNetwork] = {}
        self._answers: dict[tuple[Operand, Operand, Axis | None, Span | None], Operand] = {}
        self._evidence_probabilities: dict[ConditionedNetwork, Node] = {}
        self._batches: dict[tuple[ConditionedNetwork, int], _QueryBatch] = {}

    def build_expectation(self, target: Operand, evidence: Operand, options: QueryOptions) -> Operand:
        """Return the expectation of `target` given `evidence`."""
        try:
            return self._build_memoized(target, evidence, options)
        except DirichletVariableError:
            return self._collapsed_engine._build_conjugate_expectation(target, evidence, options)
        except ContinuousVariableError:
            pass
        if options.state_axis:
            target, options = apply_op("eq", target, make_iota(options.state_axis)), options._replace(state_axis=None)
        gaussian_options = GaussianOptions(
            options.span,
            options.make_evidence_error,
            options.needs_explicit_noise,
            build_part=functools.partial(self.build_expectation, options=options),
            build_discrete=functools.partial(self._build_memoized, options=options),
        )
        return self._gaussian_engine.build_expectation(target, evidence, gaussian_options)

    @functools.cached_property
    def _gaussian_engine(self) -> GaussianEngine:
        return GaussianEngine(self._network.slots, is_symbolic=not self._batches_queries)

    def _build_memoized(self, target: Operand, evidence: Operand, options: QueryOptions) -> Operand:
        # Impossible evidence is reported at its own span, so conditional queries at different spans are not shared.
        key = target, evidence, options.state_axis, options.span if is_random(evidence) else None
        if key not in self._answers:
            self._answers[key] = self._plan_query(target, evidence, options)
        return self._answers[key]

    @functools.cached_property
    def _collapsed_engine(self) -> InferenceEngine:
        """It shares no elimination between queries, since the unobserved draws of all would form one table."""
        return InferenceEngine(self._network.slots, batches_queries=False, is_collapsed=True)

    def _build_conjugate_expectation(self, target: Operand, evidence: Operand, options: QueryOptions) -> Operand:
        assert isinstance(self._network, CollapsedNetwork)
        (target, evidence), axes = join_operands((target, evidence))
        if get_axes(evidence):
            target, evidence = absorb_observed_draws(self._network, target, evidence, axes) or (target, evidence)
        if options.state_axis or not get_flags(target) & CONTINUOUS:
            return self._build_memoized(target, evidence, options)
        axis, variable = Axis("state", 2), make_target_variable(target, self._network.slots)
        unnormalized = options._replace(make_evidence_error=None, state_axis=axis)
        pmf = self._build_memoized(variable, evidence, unnormalized)
        total, joint = (substitute_axes(pmf, {axis: state}) for state in (0, 1))
        ratio = apply_op("prob_div", joint, total, make_error=options.make_evidence_error)
        return assume_range(ratio, infer_range(target)._replace(is_integer=False))

    def _plan_query(self, target: Operand, evidence: Operand, options: QueryOptions) -> Operand:
        reject_continuous_variables(target, evidence)
        (target, evidence), axes = join_operands((target, evidence))
        build_expectation = functools.partial(self._build_memoized, options=options)
        can_filter = self._batches_queries and options.make_evidence_error and not options.needs_explicit_noise
        if can_filter and get_axes(evidence) and (split := split_growing_evidence(evidence)).growing:
            conditions = fold_op("and", [conjunct.condition for conjunct in split.growing])
            if sequence_axes := find_case_axes(conditions, 1, axes):  # each case has a sequence of its own
                return split_into_cases(target, evidence, sequence_axes, build_expectation)
            if (filtered := self._build_filtered(target, split, axes, options)) is not None:
                return filtered
        if axes and (case_axes := find_case_axes(target, evidence, axes)):
            return split_into_cases(target, evidence, case_axes, build_expectation)
        if options.state_axis is None and isinstance(target, Node) and _is_long_sum(target):
            means = [build_expectation(x, evidence) if is_random(x) else x for x in target.operands]
            return replace_operands(target, means)
        if axes and (ratio := self._build_ratio_of_events(target, evidence, options)) is not None:
            return ratio
        conditioned = self._condition_network(self._network, evidence)
        if options.needs_explicit_noise or conditioned.evidence.is_counterfactual:
            for _, [scope] in self._network.build_tables(target, _TARGET_AXIS):
                conditioned.visit_ancestors(scope)  # cycles can be checked only while the noise is implicit
            return self._defer_query(self._condition_network(self._explicit_noise_network, evidence), target, options)
        if options.state_axis is None and _is_wide_conjunction(target, evidence):
            # As evidence the conjunction slices tables, whereas as a target it would need their joint table.
            both = self._condition_network(self._network, apply_op("and", evidence, target))
            joint, total = (self._get_evidence_probability(network, options) for network in (both, conditioned))
            ratio = apply_op("prob_div", guard_underflow(joint), total, make_error=options.make_evidence_error)
            return assume_range(ratio, PROBABILITY_RANGE)
        return self._defer_query(conditioned, target, options)

    def _build_filtered(
        self, target: Operand, evidence: GrowingEvidence, axes: Axes, options: QueryOptions
    ) -> Operand | None:
        """Return the answers along `axes` from one forward pass, or None if they need separate eliminations."""
        if options.state_axis:
            target = apply_op("eq", target, make_iota(options.state_axis))
        try:
            sums = build_filtered_sums(
                target, evidence, axes, functools.partial(self._condition_network, self._network)
            )
        except SpecError:  # separate eliminations report it, unless they find better orders or never read its source
            return None
        if sums is None:
            return None
        ratio = broadcast_to(apply_op("prob_div", *sums, make_error=options.make_evidence_error), axes)
        return assume_range(ratio, infer_range(target)._replace(is_integer=False))

    def _build_ratio_of_events(self, target: Operand, evidence: Operand, options: QueryOptions) -> Operand | None:
        """Return `E[target * event | rest] / P(event | rest)`, if `evidence` has a large family of events."""
        if not get_axes(evidence) or get_flags(evidence) & HAS_INTERVENTION or options.needs_explicit_noise:
            return None
        comparisons, rest = split_indicator(evidence)
        events = [comparison.node for comparison in comparisons if _is_tabulated_per_event(comparison)]
        if not events or count_state_bits(fold_op("and", [target, *events])) > math.log2(MAX_ELEMENTS):
            return None
        event = fold_op("and", events)
        given = fold_op(
            "and", [*rest, *(comparison.node for comparison in comparisons if comparison.node not in events)]
        )
        if options.state_axis:
            target, options = apply_op("eq", target, make_iota(options.state_axis)), options._replace(state_axis=None)
        joint, total = (self._build_memoized(x, given, options) for x in (apply_op("mul_no_nan", target, event), event))
        ratio = apply_op("prob_div", joint, total, make_error=options.make_evidence_error)
        return assume_range(ratio, infer_range(target)._replace(is_integer=False))

    def _get_evidence_probability(self, conditioned: ConditionedNetwork, options: QueryOptions) -> Node:
        if conditioned not in self._evidence_probabilities:
            unnormalized = options._replace(make_evidence_error=None)
            self._evidence_probabilities[conditioned] = self._defer_query(conditioned, 1, unnormalized)
        return self._evidence_probabilities[conditioned]

    def _condition_network(self, network: Network, evidence: Operand) -> ConditionedNetwork:
        if (network, evidence) not in self._conditioned:
            conditioned_type = CollapsedConditionedNetwork if self._is_collapsed else ConditionedNetwork
            self._conditioned[network, evidence] = conditioned_type(network, Evidence(network, evidence))
        return self._conditioned[network, evidence]

    def _defer_query(self, conditioned: ConditionedNetwork, target: Operand, options: QueryOptions) -> Node:
        if options.state_axis and type(target) is not RandomVariableRef:
            target, options = apply_op("eq", target, make_iota(options.state_axis)), options._replace(state_axis=None)
        [(table, [scope])] = conditioned.network.build_tables(target, _TARGET_AXIS)
        scope, mask = conditioned.resolve_target(scope)
        flags, axis_list = conditioned.network.decode_mask(mask | table.dependency_mask)
        flags |= INFERRED | (MAY_BE_NAN if conditioned.is_conditional else 0)
        axes = sort_axes([*axis_list, *filter(None, [options.state_axis])])
        axes = remove_axes(axes, find_join_substitution(axes))
        # Only queries with the same mask share an elimination, so that none gains an axis or a parameter.
        if (conditioned, mask) not in self._batches:
            threshold = _FALLIBLE_BATCH_THRESHOLD if mask & MAY_BE_NAN else 1
            self._batches[conditioned, mask] = _QueryBatch(
                conditioned, threshold if self._batches_queries else math.inf
            )
        query = _Query(conditioned.make_potential(table, 0, scope), options, axes, flags & ~DEFERRED)
        future = self._batches[conditioned, mask].add_query(query)
        node = DeferredQuery((), axes, flags | DEFERRED, target, conditioned.evidence.condition, future)
        is_pmf = options.state_axis is not None
        return assume_range(node, PROBABILITY_RANGE if is_pmf else infer_range(target)._replace(is_integer=False))


class _Query(NamedTuple):
    target: Potential
    options: QueryOptions
    axes: Axes
    flags: int


class _QueryBatch:
    """The queries under one evidence. More than `threshold` pending queries share one elimination."""

    def __init__(self, conditioned: ConditionedNetwork, threshold: float) -> None:
        self._conditioned, self._threshold = conditioned, threshold
        self._pending: list[_Future] = []

    def add_query(self, query: _Query) -> _Future:
        self._pending.append(_Future(self, query))
        return self._pending[-1]

    def answer_pending(self) -> None:
        if len(self._pending) > self._threshold:
            try:
                self._answer_together(self._pending)
                self._pending.clear()
            except SpecError:  # they may be too large only together
                pass
        while self._pending:
            future = self._pending.pop()
            try:
                self._answer_together([future])
            except SpecError as error:
                future.result = error.with_default_span(future.query.options.span)

    def _answer_together(self, futures: list[_Future]) -> None:
        answers = resolve_queries(_build_answers(self._conditioned, [future.query for future in futures]))
        for future, answer in zip(futures, answers, strict=True):
            future.result = Identity((answer,), future.query.axes, future.query.flags)


class _Future:
    __slots__ = ("batch", "query", "result")

    def __init__(self, batch: _QueryBatch, query: _Query) -> None:
        self.batch, self.query = batch, query
        self.result: Node | SpecError | None = None

    def build_answer(self) -> Node:
        if self.result is None:
            self.batch.answer_pending()
        if isinstance(self.result, SpecError):
            raise self.result
        assert self.result is not None
        return self.result


def _build_answers(conditioned: ConditionedNetwork, queries: list[_Query]) -> list[Operand]:
    elimination, marginals = _eliminate_for_queries(conditioned, queries)
    multiply_pair, one = elimination.multiply_pair, Potential(1, ())
    total = multiply_pair(elimination.joint, one, elimination.joint.scope).table
    answers = []
    for (target, options, axes, _), marginal in zip(queries, marginals, strict=True):
        if options.state_axis is None:
            answer = _build_mean(elimination, marginal, target)
        elif target.scope:
            others = [variable for variable in marginal.scope if variable not in target.scope]
            answer = multiply_pair(marginal, one, others).table if others else marginal.table
            answer = substitute_axes(answer, {get_axes(answer)[0]: make_iota(options.state_axis)})
        else:
            answer = apply_op("prob_mul", total, apply_op("eq", target.table, make_iota(options.state_axis)))
        if conditioned.is_conditional and options.make_evidence_error:
            answer = apply_op("prob_div", answer, total, make_error=options.make_evidence_error)
        answers.append(broadcast_to(answer, axes))
    return answers


def _build_mean(elimination: VariableElimination, marginal: Potential, target: Potential) -> Operand:
    """Return the sum of the table of `target`, weighted by `marginal`."""
    indicator, axes = find_indicator(target.table), get_axes(target.table)
    if indicator is None and not MAX_ELEMENTS < count_elements(axes) <= _MAX_BLOCKED_ELEMENTS:
        return elimination.multiply_pair(marginal, target, marginal.scope).table
    slots, weights = axes[: len(target.scope)], indicator.weights if indicator else []
    if weights or marginal.scope != target.scope:
        weight = Potential(broadcast_to(fold_op("mul_no_nan", weights or [1]), slots), target.scope)
        marginal = elimination.multiply_pair(weight, marginal, [v for v in marginal.scope if v not in target.scope])
    if indicator:
        return sum_over_events(indicator.comparisons, slots, marginal.table)
    # A contraction would store the target's table, whereas a large reduction is computed block by block.
    renaming = {axis: make_iota(slot) for axis, slot in zip(get_axes(marginal.table), slots, strict=False)}
    return reduce_axes("add", apply_op("prob_mul", substitute_axes(marginal.table, renaming), target.table), slots)


def _eliminate_for_queries(
    conditioned: ConditionedNetwork, queries: list[_Query]
) -> tuple[VariableElimination, list[Potential]]:
    """Return an elimination, and for each of `queries` an unnormalized marginal that covers its target."""
    scopes = [query.target.scope for query in queries]
    targets = dict.fromkeys([variable for scope in scopes for variable in scope])
    factors, sizes = conditioned.collect_factors(targets)
    slots = conditioned.network.slots
    if len(queries) == 1 or math.prod([sizes[variable] for variable in targets]) <= JOINT_TARGET_THRESHOLD:
        elimination = eliminate_variables(conditioned, sizes, factors, targets)
        return elimination, [elimination.joint] * len(queries)
    # A factor of ones over a target's scope receives that scope's marginal as its downward message.
    probes = {
        scope: Potential(broadcast_to(1, tuple([slots.get_axis(i, sizes[v]) for i, v in enumerate(scope)])), scope)
        for scope in scopes
        if len(scope) != 1
    }
    elimination = eliminate_variables(conditioned, sizes, [*factors, *probes.values()], ())
    return elimination, [
        elimination.multiply_pair(probes[scope], elimination.get_downward_message(probes[scope]))
        if scope in probes
        else elimination.compute_marginal(scope[0])
        for scope in scopes
    ]


def _is_wide_conjunction(target: Operand, evidence: Operand) -> bool:
    """Return whether `target` has many more joint states than events, and so is cheaper as evidence."""
    if not isinstance(target, Elementwise | Reduce) or target.op not in ("and", "eq"):
        return False
    bit_count, event_count = count_state_bits(target), 1
    if target.axes and bit_count <= math.log2(MAX_ELEMENTS):
        indicator = split_indicator(target)
        if any(map(_is_tabulated_per_event, indicator.comparisons)):
            return False
        event_count = indicator.count_events(get_axes(evidence))
    return bit_count > math.log2(JOINT_TARGET_THRESHOLD * event_count)


def _is_tabulated_per_event(comparison: Comparison) -> bool:
    """Return whether `comparison`, as evidence, would be a large table of states by events that slices nothing."""
    bit_count = count_state_bits(comparison.statistic)
    is_large = bit_count + math.log2(count_elements(comparison.probe.axes)) > math.log2(_MAX_CONSTRAINT_ELEMENTS)
    return is_large and bit_count <= math.log2(MAX_ELEMENTS) and not is_observation(comparison)


def _is_long_sum(target: Node) -> bool:
    """Return whether `target` is linear in many variables, so that its mean needs no joint distribution."""
    if not commutes_with_expectation(target):
        return False
    nodes = list_random_nodes(target)
    counts = [node.axis.size if isinstance(node, Reduce) else isinstance(node, RandomVariableRef) for node in nodes]
    return sum(counts) > _LINEARITY_THRESHOLD
