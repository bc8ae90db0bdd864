"""Queries whose naive tables exceed the size limits, against closed forms and enumeration in numpy."""

import itertools
import math
import operator

import numpy as np
import pytest

import cogspec
from cogspec.errors import SizeLimitError
from cogspec.ir.axes import Axis
from cogspec.ir.builder import apply_op, fold_op, make_iota, make_select
from cogspec.ir.evaluator import Schedule, evaluate_constant

COMPARISONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
MANY_STATES = "var n ~ uniform(0..10000)\nvar y ~ bernoulli(n / 10000)\nfactor k in 0..10000\n"
TWO_COUNTS = "var a ~ binomial(400, 0.3)\nvar b ~ binomial(400, 0.3)\nvar y ~ bernoulli(a / 400)\n"
INSTANCES = """
set B = 1..{count}
model step(b) {{
  var next ~ softmax(c: -0.5 * abs(b - c) for c in 1..100)
  var hit ~ bernoulli(1 / (b + 1))
}}
step world[b in B](b)
"""


def ask(text, question):
    return cogspec.loads(f"{text}\nquery q = {question}").run("q").values


def compute_binomial_pmf(n, p):
    return np.array([math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(n + 1)])


@pytest.mark.parametrize("symbol", COMPARISONS)
@pytest.mark.parametrize("divisor", [20_000, 7001])
def test_comparison_with_every_value_reads_one_marginal(symbol, divisor):
    states, probes = np.arange(10_001), np.arange(10_001) * 1.5 - 3
    expected = [states[COMPARISONS[symbol](states % divisor, probe)].sum() / states.sum() for probe in probes[::97]]
    assert ask(MANY_STATES, f"P(n % {divisor} {symbol} 1.5 * k - 3 | y)")[::97] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("symbol", COMPARISONS)
def test_comparison_with_every_value_keeps_the_tolerance_of_equality(symbol):
    text = "var n ~ uniform(0..99)\nfactor k in 0..99"
    expected = COMPARISONS[symbol](np.arange(100)[:, None], np.arange(100)).mean(0)
    assert ask(text, f"P(n * 0.1 {symbol} k / 10)") == pytest.approx(expected)


def test_family_of_events_may_be_joined_with_another_condition():
    assert ask(MANY_STATES, "P(k = n and y)") == pytest.approx(np.arange(10_001) / 10_000 / 10_001)


def test_expected_loss_of_every_estimate_is_summed_in_blocks():
    k = np.arange(6001)
    expected = (k * (k + 1) + (6000 - k) * (6001 - k)) / 2 / 6001
    assert ask("var n ~ uniform(0..6000)\nfactor k in 0..6000", "expect(abs(n - k))") == pytest.approx(expected)


def test_every_value_of_the_evidence_slices_the_tables():
    assert ask(MANY_STATES, "P(y | n = 10000 - k)") == pytest.approx(1 - np.arange(10_001) / 10_000)


def test_every_threshold_in_the_evidence_reads_one_marginal():
    assert ask(MANY_STATES, "expect(n | n >= k)") == pytest.approx((np.arange(10_001) + 10_000) / 2)


def test_impossible_member_of_a_family_of_evidence_is_reported():
    with pytest.raises(cogspec.SpecError, match="`n > k` is impossible"):
        ask("var n ~ uniform(0..2000)\nfactor k in 0..2000", "expect(n | n > k)")


def test_joint_distribution_for_every_pair_of_states():
    pmf = compute_binomial_pmf(400, 0.3)
    expected = np.outer(pmf, pmf * np.arange(401) / 120).ravel()
    text = TWO_COUNTS + "factor i in 0..400\nfactor j in 0..400"
    assert ask(text, "P(b = i, a = j | y)") == pytest.approx(expected, rel=1e-9)


def test_sum_of_two_variables_as_target_and_as_evidence():
    text = TWO_COUNTS + "factor k in 100..500"
    assert ask(text, "P(a + b = k)") == pytest.approx(compute_binomial_pmf(800, 0.3)[100:501], rel=1e-9)
    assert ask(text, "P(y | a + b = k)") == pytest.approx(np.arange(100, 501) / 800)  # a and b are exchangeable


def test_gradient_passes_through_a_cumulative_distribution():
    text = "param p = 0.3\nvar a ~ binomial(60, p)\nfactor k in 0..59\nquery q = P(a <= k)"
    gradient = cogspec.loads(text).function("q").gradient(p=0.3)["p"]
    assert gradient == pytest.approx(-60 * compute_binomial_pmf(59, 0.3), abs=1e-10)


def test_value_iteration_over_a_plate_of_instances():
    states = np.arange(1, 101)
    weights = np.exp(-0.5 * abs(states[:, None] - states))
    expected = np.linalg.matrix_power(weights / weights.sum(1, keepdims=True), 3) @ states
    text = INSTANCES.format(count=100)
    text += "let V[t in 0..3, b in B] = if t = 0 then b else expect(V[t - 1, world[b].next])"
    assert ask(text, "V[3, 7]") == pytest.approx([expected[6]])


def test_reductions_over_a_plate_of_instances():
    text = INSTANCES.format(count=200)  # no instance hits with probability 1 / 201
    assert ask(text, "P(world[1].hit | any(world[b].hit for b in B))") == pytest.approx([0.5 * 201 / 200])
    expected = sum(1 / b for b in range(1, 201)) / 201
    assert ask(text, "P(count(world[b].hit for b in B) = 1)") == pytest.approx([expected])


@pytest.mark.parametrize(("variable_count", "state_count"), [(4, 20), (6, 7)])
def test_many_factors_of_few_variables_use_their_joint_table(variable_count, state_count):
    text = f"""
    var x[i in 1..{variable_count}] ~ uniform(grid(0.1, 0.9, {state_count}))
    let share[i in 1..{variable_count}] = x[i] * prod(1 - x[j] for j in 1..i - 1)
    var observed ~ bernoulli(prod(prod((share[i] + k) / 4 for i in 1..{variable_count}) for k in 0..3))
    """
    x = np.array(list(itertools.product(np.linspace(0.1, 0.9, state_count), repeat=variable_count)))
    shares = x * np.cumprod(1 - x, 1) / (1 - x)
    weights = math.prod((shares + k).prod(1) for k in range(4))
    assert ask(text, "expect(x[1] | observed)") == pytest.approx([weights @ x[:, 0] / weights.sum()])


def test_schedule_limits_the_arrays_that_are_live_together():
    matrix = apply_op("add", *(make_iota(Axis(name, 5000)) for name in "ij"))
    terms = [apply_op("add", matrix, offset) for offset in range(1, 7)]
    with pytest.raises(SizeLimitError, match="175,000,000 elements at one time"):
        Schedule(terms, lambda node: not node.operands)
    Schedule([apply_op("exp", fold_op("mul", terms[:2]))], lambda node: not node.operands)


def test_selection_among_many_large_options():
    rows, columns = Axis("row", 400), Axis("column", 400)
    matrix = apply_op("mul", make_iota(rows), make_iota(columns))
    selected = make_select(apply_op("mod", make_iota(rows), 100), [matrix, *range(1, 100)])
    indices = np.arange(400)
    expected = np.where(indices[:, None] % 100, indices[:, None] % 100, np.outer(indices, indices))
    assert (evaluate_constant(selected) == expected).all()
