"""The food-web, spatial and threshold priors and the size principle of the library, against numpy and SciPy."""

import numpy as np
import pytest
from pytest import approx
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal, norm
from test_theories import format_matrix, format_table

import cogspec

for_each_seed = pytest.mark.parametrize("seed", range(4))
KINDS = "abcde"


def compute_food_web_strengths(eats, base_rate, transmission):
    """Return P(conclusion | premise) by [premise, conclusion], by enumeration."""
    worlds = np.array(list(np.ndindex(*[2] * len(eats))))
    infected = 1 - (1 - base_rate) * (1 - transmission) ** (worlds @ eats.T)
    joint = np.einsum("w,wi,wj->ij", np.where(worlds, infected, 1 - infected).prod(1), worlds, worlds)
    return joint / joint.diagonal()[:, None]


@for_each_seed
def test_food_web_prior_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    eats, (base_rate, transmission) = np.tril(rng.random((5, 5)) < 0.5, -1).astype(int), rng.uniform(0.1, 0.9, 2)
    spec = cogspec.loads(f"""
        use induction
        {format_matrix("features", "eats", KINDS[1:], KINDS[:-1], eats[1:, :-1])}
        set kinds = {{a, b, c, d, e}}
        food_web_prior disease(eats, {base_rate}, {transmission})
        query q[premise in kinds, conclusion in kinds] = bayesian_strength({{premise}}, conclusion, disease)
    """)
    assert spec.run("q").values == approx(compute_food_web_strengths(eats, base_rate, transmission).ravel())


@for_each_seed
def test_threshold_prior_matches_an_integral_over_the_threshold(seed):
    rng = np.random.default_rng(seed)
    magnitudes, (spread, noise) = rng.uniform(0, 4, 5).round(1), rng.uniform(0.5, 2, 2)
    spec = cogspec.loads(f"""
        use induction
        {format_matrix("features", "traits", KINDS, "x", magnitudes[:, None])}
        let power[kind in rows(traits)] = traits[kind, x]
        threshold_prior feat(power, {spread}, {noise})
        query q[conclusion in rows(traits)] = bayesian_strength({{a, c}}, conclusion, feat)
    """)
    thresholds = magnitudes.mean() + spread * np.linspace(-8, 8, 2001)
    probabilities = norm.cdf((magnitudes[:, None] - thresholds) / noise)
    weights = norm.pdf(thresholds, magnitudes.mean(), spread) * probabilities[0] * probabilities[2]
    probabilities[[0, 2]] = 1
    assert spec.run("q").values == approx(probabilities @ weights / weights.sum())


@for_each_seed
def test_spatial_prior_matches_multivariate_normal_orthants(seed):
    rng = np.random.default_rng(seed)
    coordinates, scale = rng.uniform(0, 4, (5, 2)).round(1), 1 + seed
    coordinates[3] = coordinates[1]
    spec = cogspec.loads(f"""
        use induction
        {format_matrix("features", "places", KINDS, "xy", coordinates)}
        spatial_prior custom(places, {scale})
        query one[conclusion in rows(places)] = bayesian_strength({{b}}, conclusion, custom)
        query two = bayesian_strength({{a, d}}, e, custom)
        query three = bayesian_strength({{a, b, c}}, e, custom)
    """)
    covariance = np.exp(-cdist(coordinates, coordinates) / scale)

    def compute_orthant(*indices):
        return multivariate_normal.cdf(np.zeros(len(indices)), cov=covariance[np.ix_(indices, indices)], rng=rng)

    assert spec.run("one").values == approx(0.5 + np.arcsin(covariance[1]) / np.pi, abs=1e-6)  # Sheppard's formula
    assert spec.run("two").values == approx([compute_orthant(0, 3, 4) / compute_orthant(0, 3)], abs=1e-3)
    assert spec.run("three").values == approx([compute_orthant(0, 1, 2, 4) / compute_orthant(0, 1, 2)], abs=1e-3)


def compute_generalization(hypotheses, prior, examples, theta):
    likelihood = hypotheses * (theta / hypotheses.sum(1, keepdims=True) + (1 - theta) / hypotheses.shape[1])
    return np.average(hypotheses, 0, prior * likelihood[:, examples].prod(1))


@for_each_seed
@pytest.mark.parametrize("theta", [0, 0.4, 1])
def test_size_principle_matches_numpy_and_counts_a_repeated_example(seed, theta):
    rng = np.random.default_rng(seed)
    hypotheses = (rng.random((12, 8)) < rng.random((12, 1))).astype(int)
    hypotheses[0], hypotheses[:, 0] = 1, 1
    examples = [0, 0, *rng.integers(8, size=2)]
    spec = cogspec.loads(f"""
        use induction
        {format_matrix("features", "extension", range(12), range(8), hypotheses)}
        {format_table("seen", ["x"], [[example] for example in examples])}
        let prior[h in 0..11] = h + 1
        size_principle game(extension, prior, {theta})
        query q[y in 0..7] = P(game.has[y] | all(game.example(row.x) for row in seen))
    """)
    assert spec.run("q").values == approx(compute_generalization(hypotheses, np.arange(1, 13), examples, theta))


def test_fits_recover_the_parameters_of_exact_ratings():
    eats, positions = np.eye(3, k=-1, dtype=int), np.array([0, 1, 3])
    intervals = np.tri(3, dtype=int)
    food_web = compute_food_web_strengths(eats, 0.2, 0.6)[0]
    spatial = 0.5 + np.arcsin(np.exp(-positions / 2)) / np.pi
    sampled = compute_generalization(intervals, 1, [0, 0], 0.7)
    rows = list(zip("abc", food_web, spatial, sampled, strict=True))
    spec = cogspec.loads(f"""
        use induction
        param base_rate = 0.5 in 0.01..1
        param transmission = 0.5
        param scale = 1 in 0.1..10
        param theta = 0.5
        {format_matrix("features", "eats", "abc", "abc", eats)}
        {format_matrix("features", "places", "abc", "x", positions[:, None])}
        {format_matrix("features", "intervals", range(3), "abc", intervals)}
        {format_table("d", ["kind", "web", "space", "size"], rows[1:])}
        food_web_prior disease(eats, base_rate, transmission)
        spatial_prior custom(places, scale)
        size_principle game(intervals, theta: theta)
        fit web = d.web ~ normal(bayesian_strength({{a}}, d.kind, disease), 0.01)
        fit space = d.space ~ normal(bayesian_strength({{a}}, d.kind, custom), 0.01)
        fit sampling = d.size ~ normal(P(game.has[d.kind] | game.example(a), game.example(a)), 0.01)
    """)
    estimates = {
        key: value
        for name in ("web", "space", "sampling")
        for key, value in spec.run(name).rows[0]["estimates"].items()
    }
    assert estimates == approx({"base_rate": 0.2, "transmission": 0.6, "scale": 2, "theta": 0.7}, abs=1e-3)
