"""Convergence, cancellation, log(0), mutual recurrences and error locations, against closed forms."""

import math

import pytest

import cogspec


def evaluate_query(text, expression):
    return cogspec.loads(f"{text}\nquery q = {expression}").run("q").values.tolist()


def get_error(text):
    with pytest.raises(cogspec.SpecError) as exception_info:
        cogspec.loads(text).run_all()
    return exception_info.value


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("fixpoint(x = 1e-13, x + x * (1 - x))", 1),
        ("fixpoint(x = 1e-200, x + x * (1 - x))", 1),
        ("1 - fixpoint(x = 1 - 1e-13, x - x * (1 - x))", 1),
        ("fixpoint(x[i in 1..2] = 1e-30^(i - 1), x[i] + x[i] * (1 - x[i]))[2]", 1),
        ("1e20 * fixpoint(x = 0, x / 2 + 1e-20)", 2),
        ("1e-9 * fixpoint(x = 1, (x + 2e18 / x) / 2)", 2**0.5),
        ("fixpoint(x = 1, 0.998 * x)", 0),
        ("fixpoint(x = 3, x)", 3),
        ("fixpoint(x[i in 1..2] = 1, 0.6 * x[i] + (if i = 1 then 0.7 else -0.7) * x[3 - i])[1]", 0),
    ],
)
def test_default_fixpoint_converges_to_the_limit(expression, expected):
    assert evaluate_query("", expression) == pytest.approx([expected], abs=1e-9)


@pytest.mark.parametrize("step", ["x + 1e-13 * (1 - x)", "-x"])
def test_default_fixpoint_rejects_small_updates_that_do_not_converge(step, monkeypatch):
    monkeypatch.setattr("cogspec.ir.nodes.loops.MAX_ITERATIONS", 1000)
    assert "did not converge" in get_error(f"query q = fixpoint(x = 1e-13, {step})").message


MARKOV_VIOLATION_MODEL = """factor k in 1..9
param w = 0.37
var C ~ bernoulli(0.3)
var E[i in 1..2] ~ noisy_or(k / 10)
C -> E : w
let a = P(E[1] | C, E[2])
let b = P(E[1] | C, not E[2])
"""


@pytest.mark.parametrize("statistic", ["correlation", "rank_correlation"])
@pytest.mark.parametrize(
    "expression", ["a - b", "100 * abs(a - b)", "log(a / b)", "a / b - 1", "(a - b)^2", "(a - b) / a"]
)
def test_correlation_of_rounding_error_is_an_error(statistic, expression):
    assert (
        "zero variance" in get_error(f"{MARKOV_VIOLATION_MODEL}query r = {statistic}({expression}, k over k)").message
    )


def test_correlation_preserves_small_true_differences_and_ties_rounding_error():
    assert evaluate_query(MARKOV_VIOLATION_MODEL, "correlation(w * k * 1e-30, k over k)") == pytest.approx([1])
    assert evaluate_query(MARKOV_VIOLATION_MODEL, "correlation(a - b + 1e-9 * k, k over k)") == pytest.approx([1])
    assert evaluate_query(MARKOV_VIOLATION_MODEL, "rank_correlation(a - b + (k = 9), k = 9 over k)") == pytest.approx(
        [1]
    )
    assert evaluate_query(MARKOV_VIOLATION_MODEL, "rank_correlation(log(w * (k - 1)), k over k)") == pytest.approx([1])


POSTERIOR_MODEL = """param w = 0
var a ~ uniform(1..3)
let p = P(a | a < 3)
let surprisal[x in 1..3] = -log(P(a = x | a < 3))
"""


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-sum(p * log(p))", math.log(2)),
        ("sum(-log(p) / log(2) * p)", 1),
        ("sum(p * log(p / P(a)))", math.log(1.5)),
        ("sum(p * (log(p) - log(P(a))))", math.log(1.5)),
        ("sum(P(a = x | a < 3) * surprisal[x] for x in 1..3)", math.log(2)),
        ("w * log(w)", 0),
        ("0 * log(0)", 0),
        ("exp((w + 1e-300) * log(w))", 0),
    ],
)
def test_zero_times_log_zero_is_zero(expression, expected):
    assert evaluate_query(POSTERIOR_MODEL, expression) == pytest.approx([expected])


def test_zero_times_logarithm_of_negative_number_is_an_error():
    assert "logarithm of -1" in get_error("param w = 0\nquery q = w * log(w - 1)").message


def test_entropy_with_an_impossible_state_has_a_gradient_and_a_formula():
    text = "param w = 0.2\nvar X ~ categorical(a: w, b: 1 - w, c: 0)\n"
    entropy = "-sum(P(X) * log(P(X)))"
    function = cogspec.loads(f"{text}query h = {entropy}").function("h")
    assert function.gradient(w=0.2)["w"] == pytest.approx(math.log(4))
    assert cogspec.loads("param w = 0.2\nderive h = w * log(w)").run("h").values[0] == "w*log(w)"
    assert "log(1 - w)" in cogspec.loads(f"{text}derive h = {entropy}").run("h").values[0]


def test_state_that_was_filtered_out_has_probability_zero():
    text = "set actions = {both, one}\nset other = {sunny}\nvar X ~ uniform({a for a in actions if a != one})\n"
    assert evaluate_query(text, "P(X = one)") == [0]
    assert "can take" in get_error(text + "query q = P(X = sunny)").message
    table = "table t {\nname, ok\nfirst, 1\nsecond, 0\n}\nvar X ~ uniform({r.name for r in t if r.ok = 1})"
    assert evaluate_query(table, "P(X = second)") == [0]


DELTA_RULE = """let output[t in 1..N] = weight[t - 1]
let delta[t in 1..N] = 1 - output[t]
let weight[t in 0..N] = if t = 0 then 0 else weight[t - 1] + 0.001 * delta[t]
"""


@pytest.mark.parametrize("trial_count", [4, 1500])
@pytest.mark.parametrize("expression", ["weight[N]", "1 - 0.999 * delta[N]", "0.001 + 0.999 * max(output)"])
def test_mutual_recurrence_has_no_false_cycle(expression, trial_count):
    result = evaluate_query(f"let N = {trial_count}\n{DELTA_RULE}", expression)
    assert result == pytest.approx([1 - 0.999**trial_count])


def test_mutual_recurrence_with_two_indices():
    text = """let error[t in 1..5] = 1 - sum(v[t - 1, c] for c in 1..2)
    let v[t in 0..5, c in 1..2] = if t = 0 then 0 else v[t - 1, c] + 0.1 * c * error[t]"""
    assert evaluate_query(text, "v[5, 2]") == pytest.approx([2 / 3 * (1 - 0.7**5)])


def test_cyclic_dependency_between_plates_is_an_error():
    text = "let a[t in 1..3] = b[t]\nlet b[t in 1..3] = a[t] + 1\nquery q = a[2]"
    assert "in terms of itself" in get_error(text).message


@pytest.mark.parametrize(
    "expression",
    ["1 / a", "log(a - 1)", "sqrt(a - 1)", "1 % a", "a^-1", "(not a + 2)", "log(a) - log(a)", "P(B | A)"],
)
def test_error_is_located_at_the_unguarded_copy_of_an_expression(expression):
    text = "param a = 0\nvar A ~ bernoulli(a)\nvar B ~ bernoulli(0.5)\n"
    text += f"query guarded = if a > 0 then {expression} else 0\nquery bare = {expression}"
    assert get_error(text).span.line == 5


def test_cycle_is_located_at_one_of_its_edges():
    text = "var X[i in 1..4] ~ noisy_or(0.1)\nX[1] -> X[2] : 0.5\nX[2] -> X[1] : 0.5\nX[2] -> X[4] : 0.5\n"
    assert get_error(text + "query q = P(X[4])").span.line == 3


def test_missing_failure_variable_is_located_where_it_is_read():
    error = get_error("var C ~ bernoulli(0.5)\nvar E ~ noisy_or(0.1)\nC -> E : 0.5\nquery q = P(F_C | E)")
    assert (error.span.line, error.span.text) == (4, "F_C")
