"""stdlib/categorization.cog against plain numpy, on simulated inputs."""

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sympy.utilities.iterables import multiset_partitions
from test_theories import format_matrix, format_table

import cogspec

for_each_seed = pytest.mark.parametrize("seed", range(4))
ITEMS, CATEGORIES = [f"i{index}" for index in range(8)], "ABC"


class RandomTask:
    """Eight items on three discrete dimensions, of which six are trained with three noisy labels."""

    def __init__(self, seed, trial_count=14):
        self.rng = rng = np.random.default_rng(seed)
        self.stimuli = rng.integers(0, [2, 3, 4], (8, 3))
        self.items = rng.integers(6, size=trial_count)
        self.labels = np.where(rng.random(trial_count) < 0.8, self.items % 3, rng.integers(3, size=trial_count))
        self.labels[:3] = range(3)

    def load_spec(self, text):
        rows = [(ITEMS[item], CATEGORIES[label]) for item, label in zip(self.items, self.labels, strict=True)]
        return cogspec.loads(
            "use categorization\n"
            + format_matrix("features", "x", ITEMS, [1, 2, 3], self.stimuli)
            + format_table("t", ["item", "label"], rows)
            + text
        )

    def predict_by_similarity(self, is_prototype, sensitivity, attention, r, p=1, gamma=1, bias=1):
        members = [self.stimuli[self.items[self.labels == label]] for label in range(3)]
        stored = [rows.mean(0, keepdims=True) if is_prototype else rows for rows in members]
        distances = [cdist(self.stimuli, rows, "minkowski", p=r, w=attention) for rows in stored]
        support = bias * np.stack([np.exp(-((sensitivity * d) ** p)).sum(1) for d in distances], 1) ** gamma
        return support / support.sum(1, keepdims=True)

    def run_rational_model(self, coupling, alpha=1, label_alpha=1):
        """Return each trial's cluster and prediction, and each item's prediction after training."""
        value_counts = np.array([*(len(set(column)) for column in self.stimuli.T), 3])
        alphas, clusters = np.array([alpha] * 3 + [label_alpha]), [np.zeros((0, 4))]

        def compute_factors(row):
            priors = np.array([coupling * len(rows) or 1 - coupling for rows in clusters])
            return priors, np.array(
                [((rows == row).sum(0) + alphas) / (len(rows) + alphas * value_counts) for rows in clusters]
            )

        def predict(item):
            factors = [compute_factors([*self.stimuli[item], label]) for label in range(3)]
            joint = np.array([priors @ likelihoods.prod(1) for priors, likelihoods in factors])
            return joint / joint.sum()

        assignments, predictions = [], []
        for item, label in zip(self.items, self.labels, strict=True):
            predictions.append(predict(item))
            priors, likelihoods = compute_factors(row := [*self.stimuli[item], label])
            scores = priors * likelihoods.prod(1)
            assignments.append(best := np.argmax(scores > scores.max() * (1 - 1e-12)))
            clusters[best] = np.vstack([clusters[best], row])
            clusters += [np.zeros((0, 4))] * (best == len(clusters) - 1).item()
        return np.array(assignments) + 1, np.array(predictions), np.array([predict(item) for item in range(8)])


def test_negative_attention_is_an_error():
    text = "let w[m in 1..3] = m - 2\ngcm learner(x, t, t.item, t.label, 1, w)\nquery q = learner.probability"
    with pytest.raises(cogspec.SpecError, match="`attention` can't be negative"):
        RandomTask(0).load_spec(text).run("q")


@for_each_seed
@pytest.mark.parametrize(("r", "p"), [(1, 1), (2, 1), (2, 2)])
def test_exemplar_and_prototype_models_match_numpy(seed, r, p):
    task = RandomTask(seed)
    spec = task.load_spec(f"""
        let w[m in 1..3] = m / 6
        let b[k in {{A, B, C}}] = 1 + (k = B)
        gcm exemplar(x, t, t.item, t.label, 1.3, w, {r}, {p}, gamma: 1.7, bias: b)
        prototype_model prototype(x, t, t.item, t.label, 1.3, w, {r}, {p}, bias: b)
        query by_exemplar = exemplar.probability
        query by_prototype = prototype.probability
    """)
    for name, is_prototype, gamma in (("by_exemplar", False, 1.7), ("by_prototype", True, 1)):
        expected = task.predict_by_similarity(is_prototype, 1.3, np.arange(1, 4) / 6, r, p, gamma, np.array([1, 2, 1]))
        assert spec.run(name).values == approx(expected.ravel())


@for_each_seed
@pytest.mark.parametrize(("trial_count", "declaration"), [(12, "let"), (40, "param")], ids=["unrolled", "scan"])
def test_rational_model_matches_numpy(seed, trial_count, declaration):
    task, coupling = RandomTask(seed, trial_count), [0.2, 0.35, 0.5, 0.7][seed]
    spec = task.load_spec(f"""
        {declaration} coupling = {coupling}
        rational_model learner(x, t, t.item, t.label, coupling, alpha: 1, label_alpha: 0.5)
        query cluster = learner.cluster
        query prediction = learner.prediction
        query probability = learner.probability
    """)
    results = zip(["cluster", "prediction", "probability"], task.run_rational_model(coupling, 1, 0.5), strict=True)
    for name, expected in results:
        assert spec.run(name).values == approx(expected.ravel()), name


@pytest.mark.parametrize("seed", range(3))
def test_rational_posterior_matches_the_sum_over_partitions(seed):
    task, coupling = RandomTask(seed, 4), 0.3 + seed / 5
    value_counts, joint = np.array([*(len(set(column)) for column in task.stimuli.T), 3]), np.zeros(3)
    for label in range(3):
        rows = np.column_stack([task.stimuli[[*task.items, task.items[0]]], [*task.labels, label]])
        for partition in multiset_partitions(range(5)):
            probability = 1
            for block in partition:
                for size, index in enumerate(block):
                    counts = (rows[block[:size]] == rows[index]).sum(0)
                    probability *= (coupling * size or 1 - coupling) * np.prod(
                        (counts + 0.2) / (size + 0.2 * value_counts)
                    )
            joint[label] += probability
    call = f"rational_posterior(x, t, t.item, t.label, {coupling}, {ITEMS[task.items[0]]}, A, alpha: 0.2)"
    [row] = task.load_spec(f"estimate q = {call}").run("q").rows
    assert row["value"] == approx(joint[0] / joint.sum(), abs=4 * row["se"] + 1e-9)


def test_rational_model_rejects_too_few_clusters():
    spec = RandomTask(0).load_spec("rational_model m(x, t, t.item, t.label, 0.1, max_clusters: 2)\nquery q = m.cluster")
    with pytest.raises(cogspec.SpecError, match="max_clusters"):
        spec.run("q")


@for_each_seed
def test_causal_model_matches_the_product_of_its_conditionals(seed):
    rng = np.random.default_rng(seed)
    links, patterns = np.triu(rng.random((4, 4)) < 0.6, 1).astype(int), np.array(list(np.ndindex(2, 2, 2, 2)))
    c, m, b = rng.uniform(0.1, 0.9, 3).round(2)
    spec = cogspec.loads(f"""
        use categorization
        {format_matrix("features", "links", "pqr", "qrs", links[:3, 1:])}
        {format_matrix("features", "x", range(16), "pqrs", patterns)}
        causal_model kind(links, {c}, {m}, {b})
        query q[i in rows(x)] = kind.likelihood(x, i)
    """)
    present = np.where(links.any(0), 1 - (1 - b) * (1 - m) ** (patterns @ links), c)
    assert spec.run("q").values == approx(np.where(patterns, present, 1 - present).prod(1))


def test_gcm_fit_finds_the_maximum_of_the_numpy_likelihood():
    task = RandomTask(1)

    def predict(scaled):
        return task.predict_by_similarity(False, np.sqrt(sum(scaled)), scaled / sum(scaled), r=2)

    items, probabilities = task.rng.integers(8, size=400), predict(np.array([4, 2, 1]))
    responses = [task.rng.choice(3, p=probabilities[item]) for item in items]
    rows = [(ITEMS[item], CATEGORIES[response]) for item, response in zip(items, responses, strict=True)]
    spec = task.load_spec(f"""
        param c = 1 in 0..20
        param w[m in 1..3] = 1 / 3 ~ dirichlet(m: 1 for m in 1..3)
        gcm exemplar(x, t, t.item, t.label, c, w, r: 2)
        {format_table("d", ["item", "response"], rows)}
        fit f = d.response ~ exemplar.choice(d.item)
    """)
    expected = minimize(lambda logs: -np.log(predict(np.exp(logs))[items, responses]).sum(), np.zeros(3))
    assert spec.run("f").rows[0]["loglik"] == approx(-expected.fun, abs=1e-4)


def test_rational_model_fit_is_no_worse_than_a_grid_search():
    task = RandomTask(2, 24)
    spec = task.load_spec("""
        param coupling = 0.5 in 0.05..0.95
        rational_model learner(x, t, t.item, t.label, coupling)
        fit f = t.label ~ categorical(k: learner.prediction[position(t), k] for k in {A, B, C})
    """)
    predictions = np.array([task.run_rational_model(coupling)[1] for coupling in np.linspace(0.05, 0.95, 46)])
    assert spec.run("f").rows[0]["loglik"] >= np.log(predictions[:, range(24), task.labels]).sum(1).max() - 1e-6
