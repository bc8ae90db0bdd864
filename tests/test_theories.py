"""The standard library against papers, analytic derivations and plain Python, on simulated inputs."""

import itertools
import math
import random
from fractions import Fraction

import numpy as np
import pytest
from scipy.cluster.hierarchy import linkage, to_tree
from scipy.spatial.distance import squareform

import cogspec
from cogspec.cli.commands.examples import list_shipped_specs

for_each_seed = pytest.mark.parametrize("seed", range(6))


def make_approximation(expected, tolerance=1e-9):
    return pytest.approx(list(expected), abs=tolerance)


def run_query(text, name="q"):
    return list(cogspec.loads(text).run(name).values)


def format_matrix(kind, name, rows, columns, cells):
    lines = [
        f"{row}: " + ", ".join(f"{column} {cell}" for column, cell in zip(columns, row_cells, strict=True))
        for row, row_cells in zip(rows, cells, strict=True)
    ]
    return "\n".join([f"{kind} {name} {{", *lines, "}\n"])


def format_table(name, header, rows):
    return "\n".join([f"table {name} {{", *(", ".join(map(str, row)) for row in [header, *rows]), "}\n"])


def compute_bernoulli_pmf(outcome, p):
    return p if outcome else 1 - p


# Induction


class RandomTaxonomy:
    """A random taxonomy, with similarities, features, and arguments about its categories."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.kinds = [f"kind{number}" for number in range(6)]
        self.children, roots = {kind: [] for kind in self.kinds}, list(self.kinds)
        while len(roots) > 1:
            count, name = rng.randint(2, min(3, len(roots))), f"group{len(self.children)}"
            self.children[name] = [roots.pop(rng.randrange(len(roots))) for _ in range(count)]
            roots.append(name)
        [self.root] = roots
        self.sim = 1 - squareform([rng.randrange(1, 10**6) / 10**6 for _ in range(15)])
        self.traits = np.array([[rng.randint(1, 10) / 10 for _ in range(5)] for _ in self.kinds])
        self.arguments = [
            (rng.sample(list(self.children), rng.randint(1, 3)), rng.choice(list(self.children))) for _ in range(10)
        ]

    def get_leaves(self, *categories):
        leaves = set()
        for name in categories:
            leaves |= self.get_leaves(*self.children[name]) if self.children[name] else {self.kinds.index(name)}
        return leaves

    def load_spec(self, strength, *statements, arguments=None):
        rows = [["|".join(premises), conclusion] for premises, conclusion in arguments or self.arguments]
        return cogspec.loads(
            "use induction\nparam x = 0.3\n"
            + "".join(
                f"category {name} {{ {', '.join(members)} }}\n" for name, members in self.children.items() if members
            )
            + format_matrix("similarity", "sim", self.kinds, self.kinds, self.sim)
            + format_matrix("features", "traits", self.kinds, [f"f{number}" for number in range(5)], self.traits)
            + format_table("d", ["premises", "conclusion"], rows)
            + "\n".join(['let premises = split(d.premises, "|")', f"query q = {strength}", *statements])
        )

    def assert_strengths(self, compute_expected, *text):
        """Compare with `compute_expected`: all rows at several values of `x`, then single rows at one value."""
        points = [0.05, 0.3, 0.9]
        expected = np.array([[compute_expected(*argument, x) for argument in self.arguments] for x in points])
        spec = self.load_spec(*text)
        assert list(spec.run("q").values) == make_approximation(expected[1])
        assert list(spec.function("q")(x=points).ravel()) == make_approximation(expected.ravel())
        for row in (0, -1):
            single_row_spec = self.load_spec(*text, arguments=[self.arguments[row]])
            assert list(single_row_spec.run("q", x=points[-1]).values) == make_approximation([expected[-1, row]])

    def compute_conditional(self, compute_joint, premises, conclusion):
        return compute_joint(self.get_leaves(*premises, conclusion)) / compute_joint(self.get_leaves(*premises))

    def make_tree_reference(self, branches, root):
        """Return a function that enumerates the node states of `branches`, a list of (parent, child, length)."""
        nodes = [root, *(child for _, child, _ in branches)]
        assignments = np.array(list(itertools.product([False, True], repeat=len(nodes))))
        has = dict(zip(nodes, assignments.T, strict=True))

        def compute_strength(premises, conclusion, rate):
            probabilities = np.full(len(assignments), 0.5)
            for parent, child, length in branches:
                mutation_probability = (1 - math.exp(-2 * rate * length)) / 2
                probabilities *= np.where(has[parent] != has[child], mutation_probability, 1 - mutation_probability)

            def compute_joint(leaves):
                return probabilities[np.all([has[self.kinds[leaf]] for leaf in leaves], axis=0)].sum()

            return self.compute_conditional(compute_joint, premises, conclusion)

        return compute_strength


@for_each_seed
def test_similarity_coverage_matches_reference(seed):
    taxonomy = RandomTaxonomy(seed)

    def compute_expected(premises, conclusion, alpha):
        def compute_coverage(leaves):
            return np.mean(
                [max(taxonomy.sim[known, leaf] for known in taxonomy.get_leaves(*premises)) for leaf in leaves]
            )

        mentioned = taxonomy.get_leaves(*premises, conclusion)
        lowest = min((leaves for leaves in map(taxonomy.get_leaves, taxonomy.children) if mentioned <= leaves), key=len)
        return alpha * compute_coverage(taxonomy.get_leaves(conclusion)) + (1 - alpha) * compute_coverage(lowest)

    taxonomy.assert_strengths(compute_expected, f"similarity_coverage(premises, d.conclusion, sim, {taxonomy.root}, x)")


@for_each_seed
def test_feature_based_induction_matches_reference(seed):
    taxonomy = RandomTaxonomy(seed)

    def compute_expected(premises, conclusion, scale):
        def compute_features(category):
            return scale * taxonomy.traits[list(taxonomy.get_leaves(category))].mean(0)

        def compute_activation(category):
            return weights @ compute_features(category) / (compute_features(category) @ compute_features(category))

        weights = np.zeros(5)
        for premise in premises:
            weights = weights + (1 - weights) * (1 - compute_activation(premise)) * compute_features(premise)
        return compute_activation(conclusion)

    taxonomy.assert_strengths(compute_expected, "feature_based(premises, d.conclusion, traits * x)")


@for_each_seed
def test_feature_prior_matches_reference(seed):
    taxonomy = RandomTaxonomy(seed)

    def compute_expected(premises, conclusion, scale):
        def compute_joint(leaves):
            return (scale * taxonomy.traits[list(leaves)]).prod(0).mean()

        return taxonomy.compute_conditional(compute_joint, premises, conclusion)

    taxonomy.assert_strengths(
        compute_expected, "bayesian_strength(premises, d.conclusion, X)", "feature_prior X(traits * x)"
    )


@for_each_seed
def test_tree_prior_on_a_taxonomy(seed):
    taxonomy = RandomTaxonomy(seed)
    branches = [(name, child, 1) for name, children in taxonomy.children.items() for child in children]
    taxonomy.assert_strengths(
        taxonomy.make_tree_reference(branches, taxonomy.root),
        "bayesian_strength(premises, d.conclusion, X)",
        f"mutation_prior X({taxonomy.root}, x)",
    )


@for_each_seed
def test_tree_prior_on_clusters(seed):
    taxonomy = RandomTaxonomy(seed)
    root, nodes = to_tree(linkage(squareform(1 - taxonomy.sim), "average"), rd=True)
    names = {node.id: taxonomy.kinds[node.id] if node.is_leaf() else node.id for node in nodes}
    branches = [
        (node.id, names[child.id], node.dist - child.dist)
        for node in nodes
        if not node.is_leaf()
        for child in (node.left, node.right)
    ]
    taxonomy.assert_strengths(
        taxonomy.make_tree_reference(branches, root.id),
        "bayesian_strength(premises, d.conclusion, X)",
        "mutation_prior X(cluster(sim), x)",
    )


def test_cosine_similarity_matches_numpy():
    taxonomy = RandomTaxonomy(0)
    units = taxonomy.traits / np.linalg.norm(taxonomy.traits, axis=1, keepdims=True)
    assert list(taxonomy.load_spec("cosine(traits)").run("q").values) == make_approximation((units @ units.T).ravel())


def test_empty_premises_return_the_prior():
    taxonomy = RandomTaxonomy(0)
    assert list(taxonomy.load_spec("feature_based({}, kind0, traits)").run("q").values) == [0]
    prior = taxonomy.load_spec("bayesian_strength({}, kind0, X)", "feature_prior X(traits)")
    assert list(prior.run("q").values) == make_approximation([taxonomy.traits[0].mean()])


# Learning


@for_each_seed
def test_rescorla_wagner_matches_reference(seed):
    trials = np.random.default_rng(seed).integers(0, 2, (12, 4))

    def compute_expected(rate):
        history = [np.zeros(3)]
        for *present, outcome in trials:
            history.append(history[-1] + rate * (outcome - history[-1] @ present) * np.array(present))
        return np.ravel(history)

    spec = cogspec.loads(
        "use learning\nparam rate = 0.3\n"
        + format_table("d", ["A", "B", "C", "food"], trials)
        + "query q = rescorla_wagner(d, {A, B, C}, food, rate)"
    )
    assert list(spec.run("q").values) == make_approximation(compute_expected(0.3))
    assert list(spec.function("q")(rate=[0.1, 0.8]).ravel()) == make_approximation(
        [*compute_expected(0.1), *compute_expected(0.8)]
    )


def compute_exact_support(a, b, c, d):
    """With u = (1 - background)(1 - strength), expand (1 - u)^a and integrate each term."""

    def compute_beta_function(successes, failures):
        return Fraction(1, (successes + failures + 1) * math.comb(successes + failures, successes))

    linked = sum((-1) ** k * math.comb(a, k) * compute_beta_function(c, d + b + k) / (b + k + 1) for k in range(a + 1))
    return math.log(linked / compute_beta_function(a + c, b + d))


COUNTS = [(8, 0, 6, 2), (4, 4, 2, 6), (2, 6, 6, 2), (0, 8, 0, 8), (3, 1, 5, 15), (30, 20, 15, 35)]


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        ("delta_p", [1 / 4, 1 / 4, -1 / 2, 0, 1 / 2, 3 / 10]),
        ("causal_power", [1, 1 / 3, -2 / 3, 0, 2 / 3, 3 / 7]),
        ("causal_support", [compute_exact_support(*counts) for counts in COUNTS]),
    ],
)
def test_contingency_measures_from_table_and_literals(measure, expected):
    table_source = "use learning\n" + format_table("n", "abcd", COUNTS) + f"query q = {measure}(n.a, n.b, n.c, n.d)"
    assert run_query(table_source) == make_approximation(expected, 1e-6)
    assert [run_query(f"use learning\nquery q = {measure}{counts}")[0] for counts in COUNTS] == make_approximation(
        expected, 1e-6
    )


@pytest.mark.parametrize("counts", [(600, 400, 300, 700), (300, 700, 600, 400), (400, 0, 0, 400)])
def test_causal_support_from_many_trials(counts):
    assert run_query(f"use learning\nquery q = causal_support{counts}") == make_approximation(
        [compute_exact_support(*counts)], 1e-6
    )


# Counterfactuals

FEATURES = [f"f{number}" for number in range(5)]


def make_network(seed):
    """Each feature depends on the next and on the last, so that centrality has a limit."""
    ratings = np.random.default_rng(seed).integers(0, 4, (5, 5))
    ratings[:, -1] = 2
    ratings[range(5), [1, 2, 3, 4, 0]] = 1
    np.fill_diagonal(ratings, 0)
    return ratings, "use counterfactual\n" + format_matrix("dependencies", "deps", FEATURES, FEATURES, ratings)


def normalize_ratings(ratings):
    return ratings / (3 * (ratings > 0).sum(1, keepdims=True))


@for_each_seed
def test_clamped_linear_change_solves_its_equations(seed):
    ratings, text = make_network(seed)

    def solve_system(changed, scale):
        system = np.eye(5) - scale * normalize_ratings(ratings)
        system[changed] = np.eye(5)[changed]
        return np.linalg.solve(system, np.eye(5)[changed])

    spec = cogspec.loads(
        text + "param x = 1\nfactor changed in rows(deps)\nfactor target in rows(deps)\n"
        "query q = linear_change(deps * x, changed)[target]"
    )
    expected = [solve_system(changed, scale) for scale in (0.4, 1) for changed in range(5)]
    assert list(spec.function("q")(x=[0.4, 1]).ravel()) == make_approximation(np.ravel(expected))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("clamp", [True, False])
@pytest.mark.parametrize("model", ["linear_change", "noisy_or_change"])
def test_batched_change_propagation_converges_per_row(model, clamp, seed):
    ratings, text = make_network(seed)

    def propagate_change(changed, scale):
        state = np.eye(5)[changed]
        while True:
            influences = scale * normalize_ratings(ratings) * state
            before, state = state, influences.sum(1) if model == "linear_change" else 1 - (1 - influences).prod(1)
            if clamp:
                state[changed] = 1
            if abs(state - before).sum() < (1e-12 if clamp else 1e-4):
                return state

    spec = cogspec.loads(
        text + "param x = 1\nfactor changed in rows(deps)\nfactor target in rows(deps)\n"
        f"query q = {model}(deps * x, changed, clamp: {str(clamp).lower()})[target]\n"
        f"query alone = {model}(deps, f2, clamp: {str(clamp).lower()})"
    )
    expected = [propagate_change(changed, scale) for scale in (0.4, 1) for changed in range(5)]
    assert list(spec.function("q")(x=[0.4, 1]).ravel()) == make_approximation(np.ravel(expected), 1e-11)
    assert list(spec.run("alone").values) == make_approximation(propagate_change(2, 1), 1e-11)


@pytest.mark.parametrize("model", ["linear_change", "noisy_or_change"])
def test_normalize_by_sum_divides_each_rating_by_its_row_sum(model):
    text = "use counterfactual\ndependencies deps {\n a: b 3, c 1\n b: c 2, d 1\n}\n"
    through_b, direct = 3 / 4 * 2 / 3, 1 / 4
    expected = through_b + direct - (through_b * direct if model == "noisy_or_change" else 0)
    assert run_query(text + f"query q = {model}(deps, c, normalize_by_sum: true)[a]") == make_approximation([expected])


@for_each_seed
def test_centrality_is_the_leading_eigenvector(seed):
    ratings, text = make_network(seed)
    roots, vectors = np.linalg.eig(ratings.T)
    leading = vectors[:, roots.real.argmax()].real
    assert run_query(text + "query q = centrality(deps)") == make_approximation(leading / leading.sum())


CHAIN = "use counterfactual\ndependencies deps {\n a: b 3\n b: c 1\n}\n"
LOOP = "use counterfactual\ndependencies deps {\n a: b 3\n b: a 1\n}\n"


@pytest.mark.parametrize(
    ("text", "steps", "expected"),
    [
        (CHAIN, 0, [1 / 3, 1 / 3, 1 / 3]),
        (CHAIN, 1, [0, 3 / 4, 1 / 4]),
        (CHAIN, 2, [0, 0, 1]),
        (LOOP, 500, [1 / 2, 1 / 2]),
        (LOOP, 501, [1 / 4, 3 / 4]),
    ],
    ids=["chain 0", "chain 1", "chain 2", "loop 500", "loop 501"],
)
def test_centrality_with_fixed_step_count(text, steps, expected):
    assert run_query(text + f"query q = centrality(deps, steps: {steps})") == make_approximation(expected)


# The shipped specs


def run_example(name, query):
    return cogspec.load(list_shipped_specs()[name]).run(query)


@pytest.mark.parametrize(
    ("query", "published"), [("before", [0.75]), ("after", [0.93]), ("posterior", [0.93, 0.07, 0, 0])]
)
def test_induction_reproduces_heit_table_1(query, published):
    assert list(run_example("induction_table_1", query).values) == make_approximation(published, 0.005)


def test_counterfactual_tables_match_closed_forms():
    """The noise variable for flying was below 0.9, and must now be below 0.02; for nesting, 0.9 and 0.3."""
    grounded = 1 - 0.02 / 0.9
    assert list(run_example("counterfactual_tables", "stops_flying").values) == make_approximation([grounded])
    assert list(run_example("counterfactual_tables", "stops_nesting").values) == make_approximation(
        [grounded * (1 - 0.3 / 0.9)]
    )


def test_tree_prior_with_testimony_matches_enumeration():
    """Leaves n branches apart agree with probability (1 + exp(-2 rate n)) / 2. All evidence is about the cow."""

    def compute_report_likelihood(fever, is_confident):
        total = 0
        for expert, aware, knows in itertools.product([False, True], repeat=3):
            probability = (
                compute_bernoulli_pmf(expert, 0.74)
                * compute_bernoulli_pmf(aware, 0.93)
                * compute_bernoulli_pmf(knows == expert, 0.91)
            )
            total += (
                probability
                * (compute_bernoulli_pmf(fever, 0.99) if knows else 0.5)
                * (compute_bernoulli_pmf(is_confident == knows, 0.9) if aware else 0.5)
            )
        return total

    def compute_likelihood(news, virus):
        fever = 1 - 0.9 * (1 - 0.8 * virus)
        if news.endswith("report"):
            return sum(
                compute_bernoulli_pmf(has, fever) * compute_report_likelihood(has, news == "confident_report")
                for has in (False, True)
            )
        return {"none": 1, "fever_seen": fever, "virus_found": virus}[news]

    def compute_infection_probability(news, other):
        cow = compute_likelihood(news, 1) / (compute_likelihood(news, 0) + compute_likelihood(news, 1))
        agree = (1 + math.exp(-2 * 0.2 * {"horse": 2, "mouse": 4, "robin": 5}[other])) / 2
        return cow * agree + (1 - cow) * (1 - agree)

    result = run_example("induction_outbreak", "infected")
    assert len(result.rows) == 15
    assert list(result.values) == make_approximation(compute_infection_probability(**row["at"]) for row in result.rows)


def test_structure_learning_matches_enumeration():
    observations = [(None, (1, 1, 1))] * 3 + [(None, (0, 0, 0))] * 3
    interventions = [(1, (0, 1, 1)), (1, (0, 1, 1)), (0, (1, 1, 1)), (0, (1, 0, 0)), (2, (0, 0, 1))]
    every_graph = (np.reshape(links, (3, 3)) for links in itertools.product([0, 1], repeat=9))
    graphs = [graph for graph in every_graph if not np.linalg.matrix_power(graph, 3).any()]

    def compute_likelihood(graph, trials):
        return math.prod(
            compute_bernoulli_pmf(on[light], 1 - 0.8 * 0.2 ** (graph[:, light] @ on))
            for switched, on in trials
            for light in range(3)
            if light != switched
        )

    expected = [
        np.average(graphs, axis=0, weights=[compute_likelihood(graph, trials) for graph in graphs])
        for trials in (observations, observations + interventions)
    ]
    assert list(run_example("structure_learning", "belief").values) == make_approximation(np.ravel(expected))


def test_pragmatic_listener_matches_matrix_form():
    true_of = np.array([[1, 1, 1], [0, 1, 1], [0, 0, 1]])  # a row for each word
    literal = true_of / true_of.sum(1, keepdims=True)
    speakers = [literal**alpha / (literal**alpha).sum(0) for alpha in (1, 4)]
    expected = [speaker / speaker.sum(1, keepdims=True) for speaker in speakers]
    predict = cogspec.load(list_shipped_specs()["speaker_listener"]).function("pragmatic")
    assert list(predict(alpha=[1, 4]).ravel()) == make_approximation(np.ravel(expected))


# Invalid input

ANIMALS = """use induction
category animal { cow, horse, mouse }
similarity sim {
  cow: horse 0.9, mouse 0.2
}
features traits {
  cow: large, horns
  horse: large
  mouse: large 0
}
"""
NO_MECHANISM = """var rain ~ bernoulli(0.2)
var route ~ softmax(bus: 2 * rain, bike: 1, foot: 0)
"""
LEARNING = "use learning\n"

ERROR_CASES = [
    (ANIMALS, "similarity_coverage({horse}, mouse, sim, animal, 0.5)", "no value for `horse` and `mouse`"),
    (ANIMALS, "similarity_coverage({}, cow, sim, animal, 0.5)", "at least one premise"),
    (ANIMALS + "category big { cow, horse }\n", "similarity_coverage({cow}, mouse, sim, big, 0.5)", "mouse is not in"),
    (ANIMALS, "feature_based({cow}, mouse, traits)", "mouse has no features"),
    (ANIMALS, "feature_based({cow}, horse, traits * 100)", "from 0 to 1"),
    (ANIMALS, "cosine(traits)", "mouse has no features"),
    (ANIMALS + "mutation_prior X(animal, 1)\n", "P(X.has[animal])", "`animal` is not among the keys"),
    (
        "category pet { cat }\ncategory wild { cat }\ncategory all { pet, wild }\n",
        "size(all)",
        "`cat` occurs twice",
    ),
    (LEARNING, "delta_p(0, 0, 1, 2)", "needs trials both with the cause and without"),
    (LEARNING, "delta_p(-1, 3, 1, 2)", "can't be negative"),
    (LEARNING, "causal_support(-1, 3, 1, 2)", "can't be negative"),
    (LEARNING, "causal_power(8, 0, 8, 0)", "the effect always occurs"),
    (CHAIN, 'linear_change(deps, "z")', "z is not one of the features"),
    (CHAIN, "noisy_or_change(deps * 2, c)", "from 0 to 3"),
    (CHAIN, "centrality(deps)", "every chain of dependence ends"),
    (CHAIN, "centrality(deps, steps: 3)", "every chain of dependence ends"),
    (LOOP, "centrality(deps)", "did not converge"),
    (NO_MECHANISM, "P(route = bike | route = bus, had(not rain))", "mechanism"),
    ("var w ~ beta(1, 1)\n", "expect(1 / w)", "does not reach an accuracy"),
]


@pytest.mark.parametrize(("declarations", "expression", "cause"), ERROR_CASES, ids=[case[1] for case in ERROR_CASES])
def test_errors_name_the_location_and_the_cause(declarations, expression, cause):
    with pytest.raises(cogspec.SpecError) as error_info:
        run_query(f"{declarations}query q = {expression}")
    assert cause in str(error_info.value).splitlines()[0]
    assert str(error_info.value).startswith("<spec>:")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("animal,large,horns\ncow,1,1\nhorse,1\n", 3, "2 cells"),
        ("animal,large,horns,fur\ncow,1,1,1\ncow,1,0,1\n", 3, "`cow`"),
        ("animal,large,large\ncow,1,0\n", 1, "`large`"),
    ],
    ids=["ragged row", "repeated row", "repeated column"],
)
def test_invalid_matrix_is_rejected_at_its_line(text, line, cause, tmp_path):
    (tmp_path / "traits.csv").write_text(text)
    (tmp_path / "spec.cog").write_text('use induction\nfeatures traits = "traits.csv"\nquery q = cosine(traits)')
    with pytest.raises(cogspec.SpecError, match=rf"traits\.csv:{line}:.*{cause}"):
        cogspec.load(tmp_path / "spec.cog").run("q")
