"""The prover on scalar IR, checked against direct evaluation."""

import math
import operator
import random
from fractions import Fraction
from functools import reduce

import pytest
from scalar_graphs import BOUNDS, HALF, build_common_cause, evaluate_scalar, make_node, p, q, r, s, w, weak

from cogspec.analysis.symbolic.prover.prove import prove_claims


def prove_claim(claim, assumption=1, **bounds):
    return prove_claims(
        [claim], [assumption], BOUNDS | {name: tuple(map(Fraction, interval)) for name, interval in bounds.items()}
    )


def make_equality(left, right):
    return make_node("eq", left, right)


def build_markov_violation(strength, others=2, gate="explicit noise"):
    return build_common_cause(others, 0, gate, strength) - build_common_cause(0, others, gate, strength)


def build_softmax(x, y):
    return make_node("prob_div", make_node("exp", x), make_node("exp", x) + make_node("exp", y))


THEOREMS = {
    "markov is violated": (build_markov_violation(s) > 0, 1),
    "senders fail more": (build_common_cause(0, 0, strength=s) < build_common_cause(0, 0, strength=weak), s > weak),
    "senders violate more": (build_markov_violation(s) > build_markov_violation(weak), s > weak),
    "each effect adds": (build_common_cause(2, 1) > build_common_cause(1, 2), 1),
    "an identity": (
        make_equality(build_common_cause(1, 1, "base first"), build_common_cause(1, 1, "explicit noise")),
        1,
    ),
    "bounds are excluded": ((p * q > 0) & (p * q < 1), 1),
    "a threshold": (p * q < HALF, p < HALF),
    "transitivity": (p < r, (p < q) & (q <= r)),
    "an assumed equality": (make_equality(p * p, q * q), make_equality(p, q)),
    "a curved assumption": (p + q > 1, p * p + q * q > 1),
    "either or": ((p < q) | (p * p >= q * q), 1),
    "negation": (~(p * (1 - p) > Fraction(1, 4)), 1),
    "a square multiplied out": (p * p + q * q >= 2 * p * q, 1),
    "zero at a corner": (p * p + q * q > p * q, 1),
    "three squares": (p * p + q * q + r * r >= p * q + q * r + r * p, 1),
    "a narrow margin": ((p * p - HALF) ** 2 + Fraction(1, 10**12) > 0, 1),
    "min and max": (make_equality(make_node("min", p, q) + make_node("max", p, q), p + q), 1),
    "the triangle": (make_node("abs", p - r) <= make_node("abs", p - q) + make_node("abs", q - r), 1),
    "a branch that is not taken": (make_node("select", make_equality(p, q), (p - q) / (p - q), 1) > 0, 1),
    "a pole that is assumed away": (1 / (p - q) > 1, p > q),
    "one operand decides or": (make_equality(p, q) | (1 / (p - q) ** 2 > 1), 1),
    "one operand decides and": (p > q, make_node("ne", p, q) & (1 / (p - q) > 0)),
    "zero absorbs": (make_equality(make_node("mul_no_nan", p - p, math.nan), 0), 1),
    "bayes": (make_node("prob_div", p * q, p * q + (1 - p) * r) > p, q > r),
    "softmax": (build_softmax(w * p, w * q) > HALF, p > q),
    "a root": (make_node("sqrt", p) > p, 1),
    "a power": (p**q < 1, 1),
    "no parameters": (1, 1),
}


@pytest.mark.parametrize("name", THEOREMS)
def test_theorems_are_proved(name):
    assert prove_claim(*THEOREMS[name]) == ("proved", None, None)


FALSE_CLAIMS = {
    "in a large region": (p * q < Fraction(9, 10), 1),
    "in a narrow interval": ((p - Fraction("0.123456")) ** 2 > Fraction("1e-14"), 1),
    "in an irrational narrow interval": ((p * p - HALF) ** 2 > Fraction("2e-20"), 1),
    "in a small disc": ((p - Fraction("0.3")) ** 2 + (q - Fraction("0.7")) ** 2 > Fraction("1e-12"), 1),
    "next to a bound": (p * q > Fraction("1e-40"), 1),
    "on a line": (p * p + q * q > 2 * p * q, 1),
    "at one point": (make_node("ne", p, Fraction(3, 8)), 1),
    "in a narrow assumption": (p < q, (p > q) & (p < q + Fraction("1e-9"))),
    "without its assumption": (build_markov_violation(s) > build_markov_violation(weak), 1),
    "softmax": (build_softmax(p, q) < Fraction(7, 10), 1),
    "no parameters": (0, 1),
}


@pytest.mark.parametrize("name", FALSE_CLAIMS)
def test_counterexamples_are_valid_in_float64(name):
    claim, assumption = FALSE_CLAIMS[name]
    verdict, point, _ = prove_claim(claim, assumption)
    assert verdict == "refuted"
    for values in (point, {name: Fraction(float(value)) for name, value in point.items()}):
        assert (evaluate_scalar(assumption, values), evaluate_scalar(claim, values)) == (1, 0)
        assert all(0 < value < 1 for value in values.values())


def test_a_counterexample_need_not_be_a_float():
    assert prove_claim(make_node("ne", 3 * p, 1)).counterexample == {"p": Fraction(1, 3)}


def test_non_unit_bounds():
    assert prove_claim(p * p > p, p=(1, 20)).verdict == "proved"
    assert prove_claim(make_equality(p, 3), p=(3, 3)).verdict == "proved"
    assert 0 <= prove_claim(p * p > p, p=(-5000, 7000)).counterexample["p"] <= 1


def test_every_row_must_hold_under_its_own_assumption():
    assert prove_claims([p < q, q < p], [p * 2 < q, q * 2 < p], BOUNDS).verdict == "proved"
    assert prove_claims([p < q, q < p], [p * 2 < q, p * 2 < q], BOUNDS).verdict == "refuted"
    assert prove_claims([p < 1, 0], [1, 0], BOUNDS).verdict == "proved"


@pytest.mark.parametrize(
    ("claim", "assumption", "reason"),
    [
        (make_equality((3 * p - 1) / (3 * p - 1), 1), 1, "undefined at p = 0.333333"),
        (make_node("prob_div", p * 0, q - q) < 2, 1, "undefined at"),
        (make_node("guard", p + q, p + q <= 1) > 0, 1, "undefined at"),
        (p > 0, 1 / (p - q) > 0, "undefined at"),
        (make_node("mul", 0, 1 / (p - q)) < 1, 1, "undefined at"),
        (1 / (p * p - HALF) ** 2 > 0, 1, "too many steps"),
        (make_node("ne", p * p, HALF), 1, "too many steps"),
        (make_node("sqrt", p - Fraction("1e-9")) >= 0, 1, "cannot bound"),
        (make_node("exp", p) > 1 + p, 1, "cannot bound"),
        (p**100_000 < p, 1, "too"),
        (p > 2, p > 1, "no parameter values satisfy"),
    ],
)
def test_undecided_verdict_has_a_reason(monkeypatch, claim, assumption, reason):
    monkeypatch.setattr("cogspec.analysis.symbolic.prover.prove.MAX_STEPS", 400_000)
    result = prove_claim(claim, assumption)
    assert (result.verdict, result.counterexample) == ("undecided", None)
    assert reason in result.reason


def draw_polynomial(rng):
    def draw_factor():
        x, y = rng.choice([p, q]), rng.choice([p, q, 1])
        return rng.choice([x, 1 - x, x - y * Fraction(rng.randint(1, 5), 4), x * y - Fraction(1, 4)])

    terms = [
        reduce(operator.mul, [draw_factor() for _ in range(rng.randint(1, 3))], rng.choice([1, 1, 2, -1]))
        for _ in range(rng.randint(1, 3))
    ]
    return reduce(operator.add, terms)


def draw_claim(rng):
    """Return a claim and an assumption. Most claims compare a node with its minimum on `GRID`."""
    assumption = rng.choice([1, p < q, p <= HALF, make_equality(p + q, 1), draw_polynomial(rng) > 0])
    node, other = draw_polynomial(rng), draw_polynomial(rng)
    node = rng.choice(
        [node, node, node * node, node / (other + 1), make_node("max", node, other), make_node("abs", node) - other]
    )
    feasible_points = [point for point in GRID if evaluate_scalar(assumption, point)]
    values = [evaluate_scalar(node, point) for point in feasible_points]
    lower_bound = min((value for value in values if value is not None), default=0)
    lower_bound -= rng.choice([0, 0, Fraction(1, 50), Fraction(1, 4), 1])
    claim = make_node(rng.choice(["lt", "le", "le", "ne"]), lower_bound, node)
    return rng.choice([claim, claim, claim | (other > 0), ~(~claim & (other <= 0))]), assumption


GRID = [{"p": Fraction(i, 4), "q": Fraction(j, 4)} for i in range(1, 4) for j in range(1, 4)]
STEPS = [Fraction(1, 10**6), *(Fraction(i, 12) for i in range(1, 12)), 1 - Fraction(1, 10**6)]
DENSE = [{"p": x, "q": y} for x in STEPS for y in STEPS]


def test_verdicts_on_random_claims_agree_with_dense_sampling(monkeypatch):
    monkeypatch.setattr("cogspec.analysis.symbolic.prover.prove._SAMPLE_COUNT", 0)  # so that the algebra decides
    monkeypatch.setattr("cogspec.analysis.symbolic.prover.prove.MAX_STEPS", 200_000)
    seeds, verdicts = range(150), []
    for seed in seeds:
        claim, assumption = draw_claim(random.Random(seed))
        verdict, point, _ = prove_claim(claim, assumption)
        verdicts.append(verdict)
        if verdict == "proved":
            assert all(
                evaluate_scalar(assumption, sample) == 0 or evaluate_scalar(claim, sample) == 1 for sample in DENSE
            ), seed
        if verdict == "refuted":
            assert (evaluate_scalar(assumption, point), evaluate_scalar(claim, point)) == (1, 0), seed
    assert min(verdicts.count("proved"), verdicts.count("refuted")) > len(seeds) / 5
    assert verdicts.count("undecided") < len(seeds) / 5
