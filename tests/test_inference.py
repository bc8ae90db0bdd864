"""Unit tests of elimination orders, variable elimination and deferred queries."""

import itertools
import math
import pickle
import random
from fractions import Fraction

import numpy as np
import pytest

import cogspec
from cogspec.backend.executable import Executable
from cogspec.errors import SizeLimitError, Source, Span
from cogspec.inference.elimination_order import find_elimination_order
from cogspec.inference.engine import InferenceEngine, QueryOptions
from cogspec.inference.slots import SlotAxes
from cogspec.inference.variable_elimination import Potential, VariableElimination
from cogspec.ir.axes import Axis
from cogspec.ir.builder import apply_op, make_constant, make_parameter, make_select, make_variable_ref, stack_operands
from cogspec.ir.deferred import DeferredQuery, resolve_queries
from cogspec.ir.evaluator import evaluate_constant
from cogspec.ir.node import DEFERRED, RANDOM
from cogspec.ir.nodes.probabilistic import ConditionalDistribution, VariableGroup
from cogspec.ir.printer import format_ir, get_referenced_nodes
from cogspec.ir.traversal import sort_topologically
from cogspec.ir.verifier import verify_ir

OPTIONS = QueryOptions(Span(Source("spec.cog", "P"), 0, 1), lambda *_: cogspec.SpecError(None, "impossible evidence"))


def compute_induced_width(scopes, order):
    """Return the largest number of neighbours that a variable has when `order` eliminates it."""
    cliques, width = [set(scope) for scope in scopes], 0
    for variable in order:
        neighbours = set().union(*(clique for clique in cliques if variable in clique)) - {variable}
        cliques = [clique for clique in cliques if variable not in clique] + [neighbours]
        width = max(width, len(neighbours))
    return width


def make_grid_scopes(row_count, column_count):
    ids = np.arange(row_count * column_count).reshape(row_count, column_count)
    return [pair for line in (*ids.tolist(), *ids.T.tolist()) for pair in itertools.pairwise(line)]


@pytest.mark.parametrize(
    ("scopes", "treewidth"),
    [
        pytest.param(list(itertools.pairwise(range(50))), 1, id="chain"),
        pytest.param([(0, leaf) for leaf in range(1, 100)], 1, id="star"),
        pytest.param([(child // 2, child) for child in range(2, 64)], 1, id="binary tree"),
        pytest.param([(index, (index + 1) % 30) for index in range(30)], 2, id="cycle"),
        pytest.param(make_grid_scopes(3, 20), 3, id="grid"),
    ],
)
def test_elimination_order_attains_the_treewidth(scopes, treewidth):
    sizes = dict.fromkeys(itertools.chain(*scopes), 2)
    order = find_elimination_order(scopes, sizes, ())
    assert sorted(order) == sorted(sizes)
    assert compute_induced_width(scopes, order) == treewidth


def test_elimination_order_omits_kept_variables():
    order = find_elimination_order(make_grid_scopes(2, 3), dict.fromkeys(range(6), 2), kept={0, 4})
    assert sorted(order) == [1, 2, 3, 5]


def test_elimination_order_rejects_an_intractable_graph():
    with pytest.raises(SizeLimitError):
        find_elimination_order(itertools.combinations(range(40), 2), dict.fromkeys(range(40), 2), ())


def generate_factors(seed):
    """Return slot axes, state counts, random factors over seven variables, and the factors' full product."""
    rng, slots = np.random.default_rng(seed), SlotAxes()
    sizes = dict(enumerate(rng.integers(2, 4, 7).tolist()))
    scopes = [tuple(rng.permutation(7)[: rng.integers(2, 4)].tolist()) for _ in range(rng.integers(2, 10))]
    factors, einsum_operands = [], []
    for scope in [*scopes, *((variable,) for variable in sizes)]:
        axes = tuple(slots.get_axis(slot, sizes[variable]) for slot, variable in enumerate(scope))
        table = rng.random([axis.size for axis in axes])
        factors.append(Potential(make_constant(table, axes), scope))
        einsum_operands += [table, scope]
    return slots, sizes, factors, np.einsum(*einsum_operands, list(sizes))


def assert_marginal(potential, joint):
    verify_ir([potential.table])
    expected = np.einsum(joint, range(joint.ndim), potential.scope)
    np.testing.assert_allclose(evaluate_constant(potential.table), expected, rtol=1e-12)


@pytest.mark.parametrize("seed", range(25))
def test_variable_elimination_matches_enumeration(seed):
    slots, sizes, factors, joint = generate_factors(seed)
    kept = random.Random(seed).sample(list(sizes), seed % 4)
    result = VariableElimination(slots, sizes, factors, kept).joint
    assert sorted(result.scope) == sorted(kept)
    assert_marginal(result, joint)


@pytest.mark.parametrize("seed", range(25))
def test_downward_pass_gives_every_marginal(seed):
    slots, sizes, factors, joint = generate_factors(seed)
    elimination = VariableElimination(slots, sizes, factors, ())
    for variable in sizes:
        marginal = elimination.compute_marginal(variable)
        assert marginal.scope == (variable,)
        assert_marginal(marginal, joint)


def make_bernoulli_variable(slots, name, probability):
    pmf = stack_operands(slots.get_state_axis(2), [apply_op("sub", 1, probability), probability])
    distribution = ConditionalDistribution(np.array([0]), Axis(name, 1), pmf)
    return make_variable_ref(VariableGroup(lambda _: name, None, 1, 2, lambda _: [distribution]), 0)


def build_posterior_query():
    """Return P(H | E) and the prior of H, where E has probability 0.9 given H and 0.1 otherwise."""
    slots, prior = SlotAxes(), make_parameter("prior", 0, 1)
    hypothesis = make_bernoulli_variable(slots, "H", prior)
    effect = make_bernoulli_variable(slots, "E", make_select(hypothesis, [0.1, 0.9]))
    return InferenceEngine(slots).build_expectation(hypothesis, effect, OPTIONS), prior


def test_resolving_a_query_leaves_the_original_graph_unchanged():
    query, _ = build_posterior_query()
    output = apply_op("log", query)
    text = format_ir([output])
    assert isinstance(query, DeferredQuery)
    [resolved] = resolve_queries([output])
    verify_ir([resolved], forbidden_flags=RANDOM | DEFERRED)
    assert format_ir([output]) == text
    assert resolve_queries([output]) == [resolved]


def test_inferred_graph_can_be_pickled():
    query, prior = build_posterior_query()
    outputs, prior = pickle.loads(pickle.dumps((resolve_queries([query]), prior)))
    verify_ir(outputs)
    priors = np.array([0.2, 0.5])
    [posteriors] = Executable(outputs)({prior: priors}, len(priors))
    assert posteriors == pytest.approx(0.9 * priors / (0.9 * priors + 0.1 * (1 - priors)))


def count_nodes(outputs):
    return len(sort_topologically(outputs, get_referenced_nodes))


def test_queries_with_the_same_evidence_share_one_elimination():
    def count_nodes_for_all_marginals(length):
        slots = SlotAxes()
        chain = [make_bernoulli_variable(slots, "X0", 0.5)]
        for index in range(1, length):
            probability = make_select(chain[-1], [Fraction(1, index + 2), 0.9])
            chain.append(make_bernoulli_variable(slots, f"X{index}", probability))
        engine = InferenceEngine(slots)
        return count_nodes(resolve_queries([engine.build_expectation(x, chain[-1], OPTIONS) for x in chain[:-1]]))

    # One elimination for each query would quadruple the count.
    assert count_nodes_for_all_marginals(100) < 2.2 * count_nodes_for_all_marginals(50)


def test_posterior_is_accurate_when_its_numerator_underflows():
    spec = cogspec.loads("""
        param p = 0.1
        var H ~ bernoulli(0.5)
        var E[i in 1..330] ~ bernoulli(if H then p else 0.5)
        query posterior = P(H | all(E))
    """)
    # The evidence has probability about 1e-100, and its joint with H about 1e-330.
    expected = float(1 / (1 + Fraction(5) ** 330))
    assert math.log10(expected) == pytest.approx(-230, abs=1)
    for values in (spec.run("posterior").values, spec.function("posterior")(p=np.full(2, 0.1))[0]):
        assert values == pytest.approx([expected], rel=1e-9, abs=0)
