"""Long sums of random variables, against dynamic programming in numpy and against closed forms."""

import math

import numpy as np
import pytest

import cogspec
from cogspec.errors import CycleError

CHAIN = """
param stay = 0.7
var state[t in 1..40] ~ proportional(s: (if t = 1 then 1 else if state[t - 1] = s then stay else 0.15) for s in 0..2)
var alarm[t in 1..40] ~ bernoulli(0.2 + 0.3 * state[t])
let hits = count(state[t] = 2 for t in 1..40)
let late_visits = count(state[t] >= 1 for t in 11..40)
let alarms = all(alarm[t] = (t % 3 = 0) for t in 1..40)
"""


def compute_count_joint(is_observed=False):
    """Return the joint pmf of the last state, `hits` and `late_visits` in CHAIN, given `alarms` if `is_observed`."""
    joint, transition = np.zeros((3, 41, 31)), np.where(np.eye(3), 0.7, 0.15)
    joint[:, 0, 0] = 1
    for t in range(1, 41):
        joint = np.einsum("aij,ab->bij", joint, transition)
        for state in range(3):
            p_alarm = 0.2 + 0.3 * state
            likelihood = (p_alarm if t % 3 == 0 else 1 - p_alarm) if is_observed else 1
            joint[state] = likelihood * np.roll(joint[state], (state == 2, state >= 1 and t > 10), (0, 1))
    return joint / joint.sum()


def ask_value(text, query):
    [value] = cogspec.loads(text).ask(query).values
    return value


def test_two_counts_along_a_chain():
    joint, (_, hits, visits) = compute_count_joint(), np.ogrid[:3, :41, :31]
    ratios = np.where(visits == 0, 0, hits / np.maximum(visits, 1))
    query = "expect(if late_visits = 0 then 0 else hits / late_visits)"
    assert ask_value(CHAIN, query) == pytest.approx((joint * ratios).sum())


def test_counts_as_evidence_beside_observations():
    posterior = compute_count_joint(is_observed=True)[:, 6, 12:].sum(1)
    values = cogspec.loads(CHAIN).ask("P(state[40] | alarms, hits = 6, late_visits >= 12)").values
    assert values == pytest.approx(posterior / posterior.sum())


def test_count_of_3000_conditionally_independent_variables():
    text = "var C ~ bernoulli(0.5)\nvar X[i in 1..3000] ~ bernoulli(if C then 0.6 else 0.4)"
    assert ask_value(text, "P(C | count(X) = 1499)") == pytest.approx(1 / (1 + 1.5**2))


def test_count_whose_probability_underflows():
    text = "var X[i in 1..200] ~ bernoulli(0.001)"
    assert ask_value(text, "log(P(count(X) = 199))") == pytest.approx(math.log(200 * 0.999) + 199 * math.log(0.001))


def test_sum_of_dice_with_negative_faces():
    pmf = np.ones(1)
    for _ in range(200):
        pmf = np.convolve(pmf, np.full(6, 1 / 6))
    assert ask_value("var X[i in 1..200] ~ uniform(-2..3)", "P(sum(X) = 110)") == pytest.approx(pmf[510])


@pytest.mark.parametrize("total", [5, 140])
def test_every_term_given_their_count(total):
    probabilities = np.arange(1, 301) / 400
    spec = cogspec.loads(
        f"var X[i in 1..300] ~ bernoulli(i / 400)\nlet p[i in 1..300] = P(X[i] | count(X) = {total})\nquery q = p"
    )

    def compute_pmf(probabilities):
        pmf = np.ones(1)
        for probability in probabilities:
            pmf = np.convolve(pmf, [1 - probability, probability])
        return pmf

    values = spec.run("q").values
    for i in (0, 150, 299):
        joint = probabilities[i] * compute_pmf(np.delete(probabilities, i))[total - 1]
        assert values[i] == pytest.approx(joint / compute_pmf(probabilities)[total])


def test_count_in_a_distribution_under_an_intervention():
    text = "var X[i in 1..400] ~ bernoulli(0.25)\nvar Y[j in 1..20] ~ bernoulli(count(X) / 400)"
    assert ask_value(text, "P(Y[1] | do(X[1]), X[2])") == pytest.approx((2 + 398 / 4) / 400)
    counts = np.arange(401)
    pmf = np.array([math.comb(400, k) * 0.25**k * 0.75 ** (400 - k) for k in range(401)])
    assert ask_value(text, "P(count(Y) = 19)") == pytest.approx(pmf @ (20 * (counts / 400) ** 19 * (1 - counts / 400)))


def test_cycle_through_a_count_is_reported():
    text = "var Y ~ bernoulli(count(X) / 30)\nvar X[i in 1..30] ~ bernoulli(if Y then 0.6 else 0.4)"
    with pytest.raises(CycleError):
        cogspec.loads(text).ask("P(Y)")
