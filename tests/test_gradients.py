"""Exact gradients against finite differences, for every operation and every theory of the library."""

import numpy as np
import pytest
from pytest import approx

import cogspec

BASE = """use counterfactual
use induction
use learning
use testimony
param a = 0.5
param b = 0.5
factor k in 1..3
let x[i in 1..4] = a * i + b / i

var C ~ bernoulli(a)
var Q ~ bernoulli(0.4)
var Or ~ noisy_or(b / 2)
var Sum ~ additive(b / 2)
var Logit ~ logit(-b)
agency(rate: b, agent: a, patient: 0.1)
agent C -> patient Or : a
C -> Sum : a / 2
C -> Logit : 3 * a
Q -| Or : b
Q -| (C -> Sum) : a
var Thought ~ categorical(up: a, down: 1 - a)
var Copy ~ noisy_copy(up: b, down: 1 - b)
Thought -> Copy : a
var Count ~ binomial(40, if C then a else b)
var Pick ~ softmax(one: a * k, two: b)
var Share ~ proportional(one: a, two: b * k)
var Latent ~ beta(1 + a, 1 + b)
var Coin[i in 1..1500] ~ bernoulli(if C then 0.3 + a / 1000 else 0.3 + b / 1000)

var fact[c in {A, B}] ~ bernoulli(0.4)
informant Ann(fact, a, b, a / 5, 1 - b / 3, a * b)

category animal { bird, cow, horse }
category bird { robin, crow }
features traits {
  robin: wings, small 0.9
  crow: wings, small 0.4
  cow: hooves, small 0.1
  horse: hooves, small 0.2, wings 0.1
}
let scaled[c in rows(traits), f in columns(traits)] = traits[c, f] * (if f = wings then a else b)
feature_prior Like(scaled)
mutation_prior Tree(animal, a + b)

table trials {
  A, B, food
  1, 0, 1
  1, 1, 1
  0, 1, 0
  1, 1, 0
}
dependencies concept {
  flies: wings 3, light 2
  wings: flies 1, light 1
  light: wings 2
}
let deps[i in rows(concept), j in columns(concept)] = concept[i, j] * (if j = wings then a else b)
"""

OPERATIONS = [
    "a + b - a * b / (k + a)",
    "-a + (7 * a) % b",
    "a^b + a^k + k^b + (a - a)^2",
    "exp(a * k) * log(b) + sqrt(a) * logistic(b - k) + abs(a - b)",
    "min(a, b) + max(a * k, b)",
    "if a < b and not (a = 0.1 or b != b) then a * k else b^2",
    "if k > 3 then sqrt(-a) else a * b",
    "sum(x[i] for i in 1..4) + mean(x[i]^2 for i in 1..4) + x[k]",
    "prod(x[i] for i in 1..4) + prod((i - k) * x[i] for i in 1..4)",
    "min(x[i] for i in 1..4) * max(x[i] for i in 1..4)",
    "correlation(x[k], k^b over k) + rmse(x[k], k over k) + a * rank_correlation(x[k], k over k)",
    "fixpoint(y[i in 1..3] = 0, a * y[4 - i] / 2 + b * i, tolerance: 1e-14)[k]",
    "P(C | Or) + P(C | Sum, Logit) + P(Thought = up | Copy = down)",
    "P(C | Count = 20) + P(Pick = one) * P(Share = two)",
    "P(Or | do(C)) + P(Or | Or, C, had(not C)) + blame(C -> Or | C, not Or)",
    "expect(Latent^k)",
    "P(C | all(Coin[i] for i in 1..1500))",
]
THEORIES = [
    "P(fact[A] | Ann.says[A], Ann.sure[A], not Ann.says[B], fact[B])",
    "similarity_coverage({robin, cow}, horse, cosine(scaled), animal, a)",
    "feature_based({robin, cow}, horse, scaled)",
    "bayesian_strength({robin}, crow, Like)",
    "bayesian_strength({robin, cow}, animal, Tree)",
    "rescorla_wagner(trials, {A, B}, food, a * b)[k + 1, B]",
    "delta_p(9 * a, 2, b, 4) + causal_power(9 * a, 2, b, 4)",
    "a * causal_support(6, 2, k, 5)",
    "linear_change(deps, wings)[flies]",
    "noisy_or_change(deps, wings)[flies]",
    "centrality(deps)[wings] + centrality(deps, steps: 2)[light]",
]


@pytest.fixture(scope="module")
def spec():
    return cogspec.loads(BASE)


@pytest.mark.parametrize("expression", OPERATIONS + THEORIES)
def test_gradient_matches_central_differences(spec, expression):
    predict, step = spec.function(expression), 1e-5
    points = {"a": np.array([0.23, 0.61, 0.87]), "b": np.array([0.71, 0.34, 0.55])}
    gradient = predict.gradient(**points)
    for name, values in points.items():
        forward, backward = (predict(**points | {name: values + side * step}) for side in (1, -1))
        assert gradient[name] == approx((forward - backward) / (2 * step), rel=1e-5, abs=1e-6)
    assert np.any(gradient["a"])


@pytest.mark.parametrize(
    ("expression", "bound", "expected"),
    [
        ("P(X = x)", 0, 2),  # c / (c + 0.5)
        ("sqrt(c) * sqrt(c) + c", 0, 2),
        ("exp(log(1 - c))", 1, -1),
        ("logistic(log(c) - log(1 - c))", 1, 1),
        ("exp(2 * log(c))", 0, 0),
        ("exp(0.5 * log(c))", 0, np.inf),
        ("sqrt(c)", 0, np.inf),
        ("(1 - c)^1.1", 1, 0),
        ("abs(c)", 0, 1),
        ("min(c, 1e-6)", 0, 1),
        ("if c = 0 then 5 else c", 0, 0),  # at a discontinuity, the derivative is that of the selected branch
    ],
)
def test_gradient_at_bound_is_one_sided(expression, bound, expected):
    predict = cogspec.loads("param c = 0.5 \n var X ~ softmax(x: log(c), y: log(0.5))").function(expression)
    assert predict.gradient(c=bound)["c"] == approx([expected])
    assert predict.gradient(c=[0.5, bound])["c"][1] == approx([expected])


@pytest.mark.parametrize(("expression", "expected"), [("sqrt(a) * sqrt(b)", (0, 0)), ("max(a, 2 * b)", (1, 2))])
def test_gradient_at_corner_varies_one_parameter(spec, expression, expected):
    gradient = spec.function(expression).gradient(a=0, b=0)
    assert (*gradient["a"], *gradient["b"]) == approx(expected)


@pytest.mark.parametrize("expression", [theory for theory in THEORIES if "support" not in theory])
def test_fit_recovers_predictions_of_each_theory(spec, expression):
    """Two participants give the model's own predictions, and the fit reproduces them."""
    rows = [
        f"{participant}, {k}, {spec.ask(f'({expression}) with k = {k}', a=a, b=0.6).values[0]:.12f}\n"
        for participant, a in enumerate([0.3, 0.8])
        for k in (1, 3)
    ]
    text = f"table d {{\nwho, k, y\n{''.join(rows)}}}\n"
    text += f"fit f = d.y ~ normal(({expression} with b = 0.6), 0.001) by d.who"
    expected = -2 * np.log(0.001 * np.sqrt(2 * np.pi))
    assert cogspec.loads(BASE + text).run("f").values == approx([expected, expected], abs=1e-5)


def test_gradient_of_zero_base_is_finite_at_zero_exponent():
    """A utility `x^a` with a payoff of 0 must not make the score NaN at the bound `a = 0`."""
    spec = cogspec.loads("param a = 0.5\nfactor x in 0..2\nquery q = x^a")
    assert spec.function("q").gradient(a=0)["a"] == approx([0, 0, np.log(2)])
