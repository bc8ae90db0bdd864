"""Language features that the random specs do not cover, against analytically derived values."""

import math
import re

import pytest

import cogspec


def make_cases(model, expected_by_expression):
    return [
        pytest.param(model, expression, expected, id=expression)
        for expression, expected in expected_by_expression.items()
    ]


ARITHMETIC = make_cases(
    "",
    {
        "0^0": 1,
        "-2^2": -4,
        "2^3^2": 512,
        "2^-1": 0.5,
        "7 % 3 + true + false": 2,
        "0.1 + 0.2 = 0.3": 1,
        "1 < 3 < 2": 0,
        "if true then 1 else 1 / 0": 1,
        "sqrt(abs(-9)) + log(exp(2)) + logistic(0)": 5.5,
    },
)
SETS = make_cases(
    "set s = {a, b, c}",
    {
        "s[2] = b": 1,
        "size({1, 1, 2})": 2,
        "size(3..1)": 0,
        "grid(0, 1, 5)[2]": 0.25,
        "0.3 in grid(0, 1, 11)": 1,
        "{x for x in 1..10 if x % 3 = 0}[3]": 9,
        "size(subsets(s, 2))": 3,
        "count(a in pair for pair in subsets(s, 2))": 2,
        "sum(x for x in {}) + prod(x for x in {})": 1,
        "size(dags(s))": 25,
    },
)
NAMES = make_cases(
    """
    param beta = 0.25
    param a = 0.4
    param ρ = 0.5
    var P ~ bernoulli(beta)
    var X ~ categorical(a: a, "polar bear": 1 - a)
    """,
    {"P(P) * ρ": 0.125, 'P(X = "a")': 0.4, 'P(X = "polar bear")': 0.6, "P(X)": [0.4, 0.6]},
)
RECURSION = make_cases(
    """
    factor k in 0..3
    def factorial(n) = if n = 0 then 1 else n * factorial(n - 1)
    let fibonacci[n in 0..10] = if n < 2 then n else fibonacci[n - 1] + fibonacci[n - 2]
    var X[i in 1..k] ~ bernoulli(0.5)
    """,
    {
        "factorial(k)": [1, 1, 2, 6],
        "fibonacci[k + 5]": [5, 8, 13, 21],
        "if k = 0 then 0 else 6 / k": [0, 6, 3, 2],
        "sum(i for i in 1..k)": [0, 1, 3, 6],
        "P(all(X[i] for i in keys(X)))": [1, 0.5, 0.25, 0.125],
        "k - mean(k over k)": [-1.5, -0.5, 0.5, 1.5],
        "mean(k over k where k > 0)": 2,
        "fixpoint(x = 1, (x + (k + 1) / x) / 2, tolerance: 1e-12)": [1, 2**0.5, 3**0.5, 2],
        "fixpoint(x[i in 1..2] = 0, (x[3 - i] + i) / 2, tolerance: 1e-12)[1]": 4 / 3,
    },
)
PRIVATE_VARIABLES = make_cases(
    """
    def flip() {
      var H ~ bernoulli(0.5)
      return H
    }
    def both(x) = x and x
    def heads(n) = if n = 0 then 0 else flip() + heads(n - 1)
    let once = flip()
    let each[i in 1..2] = flip()
    """,
    {
        "P(flip() and flip())": 0.25,
        "P(once and once)": 0.5,
        "P(both(flip()))": 0.5,
        "P(each[1], each[2], each[1])": 0.25,
        "P(all(flip() for i in 1..3))": 0.125,
        "P(heads(4) = 2)": 6 / 16,
    },
)
TEMPLATES = make_cases(
    """
    model step(before) { var X ~ bernoulli(if before then 0.9 else 0.2) }
    step chain[t in 1..3](if t = 1 then true else chain[t - 1].X)
    model nest(depth) {
      var X ~ bernoulli(0.5)
      when depth > 0 { nest inner(depth - 1) }
      let every = if depth = 0 then X else X and inner.every
    }
    nest root(2)
    use testimony as t
    var works[c in {block}] ~ bernoulli(0.5)
    t.informant Ann(works, kappa: 1, tau: 1, epsilon: 0.1, eta: 1, delta: 0)
    """,
    {"P(chain[3].X)": 0.2 + 0.7 * 0.83, "P(root.every)": 0.125, "P(works[block] | Ann.says[block])": 0.9},
)
REBINDING = make_cases(
    "param w = 0.5\nparam u = 0.3\nfactor k in 1..2\nvar X ~ bernoulli(w)",
    {
        "(P(X) with w = k / 4) + P(X)": [0.75, 1],
        "(P(X) with w = w / 2) with w = 0.2": 0.1,
        "w - u with w = u, u = w": -0.2,
        "sum((P(X) with w = v) for v in {0.1, 0.2})": 0.3,
        "k with k = 3 - k": [2, 1],
    },
)
RANDOM_STRUCTURE = make_cases(
    """
    var N ~ uniform(1..3)
    var K ~ binomial(N, 0.5)
    var Pair ~ uniform(subsets(1..3, 2))
    table hypotheses {
      name, prior, sheep
      both, 0.7, 1
      cow, 0.3, 0
    }
    var truth ~ categorical(h: h.prior for h in hypotheses)
    """,
    {
        "P(N | K = 2)": [0, 0.4, 0.6],
        "expect(sum(i for i in 1..N))": 10 / 3,
        "P(1 in Pair)": 2 / 3,
        "P(truth.sheep)": 0.7,
        "P(truth = cow)": 0.3,
    },
)
DATA = make_cases(
    """
    table d {
      subject, x, y
      s1, 1, 2
      s1, 2, 4
      s1, 9, NA
      s1, 3, 6
      s2, 1, 3
      s2, 2, 3
      s2, 3, 0
    }
    """,
    {
        "correlation(d.x, d.y over d by d.subject)": [1, -(3**0.5) / 2],
        "rank_correlation(exp(d.x), d.y over d by d.subject)": [1, -(3**0.5) / 2],
        "rmse(d.x, d.y over d where d.subject = s2)": (14 / 3) ** 0.5,
        "size({row.y for row in d})": 5,
        "sum(position(d) over d where d.y = missing)": 3,
        "if d.y != missing then d.y else -1": [2, 4, -1, 6, 3, 3, 0],
        "d.x - mean(d.x over d by d.subject)": [-2.75, -1.75, 5.25, -0.75, -1, 0, 1],
        "sum(row.x for row in d if row.subject = d.subject)": [15] * 4 + [6] * 3,
        'sum(d["x"] over d)': 21,
    },
)
JOINS = make_cases(
    """
    factor k in 1..2
    table items {
      item, weight
      p, 2
      q, 3
    }
    table d {
      trial, items, k
      1, q, 2
      2, p, 1
    }
    """,
    {
        "items.weight * k": [2, 3, 4, 6],
        "items.weight * k + d.trial": [7, 4],
        "(k with k = 1) * d.trial": [1, 2],
        "(items.weight with items = p) + d.trial": [3, 4],
        "d.trial + mean(k over k)": [2.5, 3.5],
    },
)
CATEGORIES_AND_MATRICES = make_cases(
    """
    category bird { robin, sparrow }
    category mammal { cow }
    category animal { bird, mammal }
    features anatomy {
      robin: wings, flies 0.9
      cow: legs 4
    }
    similarity judged { robin: cow 0.2 }
    """,
    {
        "size(animal) + size(robin)": 4,
        "cow in bird": 0,
        "size(children(animal))": 2,
        "anatomy[robin, wings] + anatomy[robin, flies] + anatomy[cow, wings]": 1.9,
        "(anatomy / 10)[cow, legs]": 0.4,
        "judged[cow, robin] + judged[cow, cow]": 1.2,
    },
)
CONTINUOUS = make_cases(
    """
    var w ~ beta(1, 1)
    var arcsine ~ beta(0.5, 0.5)
    var X ~ bernoulli(w)
    var K ~ binomial(1000, w)
    factor t in {0.1, 0.7}
    """,
    {
        "P(0.2 < w < 0.5)": 0.3,
        "P(w > t)": [0.9, 0.3],
        "P(w > 0.5 | X)": 0.75,
        "P(X | w < 0.5)": 0.25,
        "expect(log(w))": -1,
        "expect(w | K = 700)": 701 / 1002,
        "P(arcsine < 0.25)": 1 / 3,
    },
)
UNDERFLOW = make_cases(
    """
    var H ~ bernoulli(0.5)
    var X[i in 1..801] ~ bernoulli(if H then 0.9 else 0.1)
    var Rare ~ bernoulli(if H then 1e-400 else 3e-400)
    var K ~ binomial(2000, if H then 0.1 else 0.9)
    var Choice ~ softmax(a: 0, b: H - 900, c: log(0))
    var Seldom ~ noisy_or(1e-20)
    H -> Seldom : 1e-20
    var Nearly ~ logit(40)
    H -> Nearly : 1
    """,
    {
        "P(H | all(X[i] for i in 1..401), all(not X[i] for i in 402..801))": 0.9,
        "log(P(all(X[i] for i in 1..801) | not H))": 801 * math.log(0.1),
        "P(H | Rare)": 0.25,
        "P(H | K = 1001)": 1 / 82,
        "P(H | Choice = b)": math.e / (1 + math.e),
        "P(Choice = c)": 0,
        "P(H | Seldom)": 2 / 3,
        "P(H | not Nearly)": 1 / (1 + math.e),
    },
)
SEQUENCES = make_cases(
    """
    let reds[t in 0..20] = if t = 0 then 0 else reds[t - 1] + Red[t]
    var Red[t in 1..20] ~ bernoulli((1 + reds[t - 1]) / (t + 1))

    let tables[i in 0..5] = if i = 0 then 0 else max(tables[i - 1], Seat[i])
    def pull(i, k) = count(Seat[j] = k for j in 1..i - 1) + (k = 1 + tables[i - 1])
    var Seat[i in 1..5] ~ proportional(k: pull(i, k) for k in 1..5)

    var Up[t in 1..6] ~ bernoulli(0.6)
    let walk[t in 0..6] = if t = 0 then 0 else
      if abs(walk[t - 1]) = 2 then walk[t - 1] else walk[t - 1] + 2 * Up[t] - 1

    param rate = 0.3
    var Reward[t in 1..30] ~ bernoulli(0.6)
    let value[t in 0..30] = if t = 0 then 0 else value[t - 1] + rate * (Reward[t] - value[t - 1])
    """,
    {
        "expect(value[30])": 0.6 * (1 - 0.7**30),
        "P(walk[6] = 2)": 0.36 * (1 + 0.48 + 0.48**2),  # two steps up, after any returns to 0
        "P(reds[20] = 7)": 1 / 21,  # a Pólya urn's count is uniform
        "expect(tables[5])": sum(1 / i for i in range(1, 6)),  # a Chinese restaurant process
    },
)
MEMBERSHIP = make_cases(
    """
    var N ~ uniform(1..10)
    var Concept ~ uniform({1..m for m in 1..5})
    var Pair ~ uniform(subsets(1..5, 2))
    factor y in 1..3
    let square[i in 1..y] = i^2
    var Car ~ uniform(1..3)
    var Opened ~ uniform({door for door in 2..3 if door != Car})
    """,
    {
        "P(Car = 2 | Opened = 3)": 2 / 3,
        "P(N in {1, 2, 3})": 0.3,
        "P(N / 10 in {0.3})": 0.1,
        "P(y in Concept)": [1, 0.8, 0.6],
        "P(Pair = {2, 1})": 0.1,
        "{2, 1} in subsets(1..3, 2)": 1,
        "expect(sum(Pair))": 6,
        "sum(square)": [1, 5, 14],
    },
)
ROUNDING = make_cases(
    """
    var A ~ uniform(grid(0, 1, 11))
    var B ~ uniform(grid(0, 1, 11))
    var Win[i in 1..4] ~ bernoulli(0.5)
    let gain = sum(if Win[i] then 0.1 else -0.3 for i in 1..4)
    factor share in {0.07, 0.29}
    var K ~ binomial(share * 100, 0.5)
    factor k in 1..5
    """,
    {
        "P(A - B - 0.1 > 0)": 45 / 121,
        "P(gain > 0)": 1 / 16,
        "P(gain = 0)": 4 / 16,
        "share % 0.01 = 0": [1, 1],
        "expect(K)": [3.5, 14.5],
        "prod(0.1 for i in 1..400)^(1 / 400)": 0.1,
        "rank_correlation(10^(-10 * k), k over k)": -1,
    },
)
THRESHOLDS = make_cases(
    """
    var w ~ beta(1, 1)
    var v ~ beta(2, 1)
    var Threshold ~ uniform(grid(0.1, 0.5, 5))
    var Biased ~ bernoulli(0.5)
    """,
    {
        "P(abs(w - 0.5) < 0.01)": 0.02,
        "P(w / (1 - w) > 3)": 0.25,
        "P(v > w)": 2 / 3,
        "P(w > Threshold)": 0.7,
        "P((if Biased then w else 0.5) > 0.7)": 0.15,
    },
)
NESTED_QUERIES = make_cases(
    """
    factor k in 1..2
    def player(n) {
      var Move ~ if n = 0 then bernoulli(0.3) else bernoulli(1 - P(player(n - 1)) / 2)
      return Move
    }
    """,
    {"P(player(k))": [0.85, 0.575]},
)
EXPRESSION_CASES = [
    *(ARITHMETIC + SETS + NAMES + RECURSION + PRIVATE_VARIABLES + TEMPLATES + REBINDING),
    *(RANDOM_STRUCTURE + DATA + JOINS + CATEGORIES_AND_MATRICES + CONTINUOUS + UNDERFLOW),
    *(SEQUENCES + MEMBERSHIP + ROUNDING + THRESHOLDS + NESTED_QUERIES),
]


@pytest.mark.parametrize(("model", "expression", "expected"), EXPRESSION_CASES)
def test_expression_has_expected_value(model, expression, expected):
    expected_values = expected if isinstance(expected, list) else [expected]
    assert cogspec.loads(model).ask(expression).values.tolist() == pytest.approx(expected_values, abs=1e-7)


CATEGORICAL_MODEL = "var X ~ categorical(a: 0.3, b: 0.7)\n"
ADDITIVE_GATE_MODEL = "var C ~ bernoulli(0.5)\nvar E ~ additive(0.6)\nC -> E : 0.6\n"
TABLE_WITH_MISSING_CELL = "table d {\nx, y\n1,\n2, 3\n}\n"


@pytest.mark.parametrize(
    ("model", "expression", "message_pattern"),
    [
        (CATEGORICAL_MODEL + "param a = 0.5", "P(X = a)", "hides"),
        (CATEGORICAL_MODEL + "set others = {c}", "P(X = c)", "not among"),
        (CATEGORICAL_MODEL, "P(not X)", "true or false"),
        (CATEGORICAL_MODEL, "P(X = a, X = b | a = b)", "impossible|not among"),
        (CATEGORICAL_MODEL + "let y = cases(X) { a: 1 }", "expect(y)", r"\bb\b"),
        (ADDITIVE_GATE_MODEL, "P(E)", "outside 0..1"),
        (ADDITIVE_GATE_MODEL + "param w = 0.5", "P((C with w = 0.2))", "with"),
        (ADDITIVE_GATE_MODEL, "P(C | C, do(not C))", "impossible"),
        (TABLE_WITH_MISSING_CELL, "d.y + 1", "missing"),
        ("param w = 0.5", "w with w = 2", "bounds"),
        ("factor k in 1..2\nwhen k = 1 { let v = 1 }", "v", "k = 2"),
        ("similarity s { a: b 0.5\nc: b 0.5 }", "s[a, c]", r"\bc\b"),
        ("", "fixpoint(x = 1, -x, tolerance: 0.001)", "did not converge"),
        ("", "mean(x for x in {})", "empty"),
    ],
)
def test_invalid_expression_reports_span_and_cause(model, expression, message_pattern):
    with pytest.raises(cogspec.SpecError) as exception_info:
        cogspec.loads(model).ask(expression)
    assert exception_info.value.span
    assert re.search(message_pattern, f"{exception_info.value.message} {exception_info.value.mend}")


@pytest.mark.parametrize("declaration", ['table d = "d.csv"', "table d {\nRole, Y\n SENDER , 1\nReader, 2\n}"])
def test_cell_matching_ignores_case_and_whitespace(declaration, tmp_path):
    (tmp_path / "d.csv").write_text("Role,Y\n SENDER ,1\nReader,2\n")
    spec = cogspec.loads(f"factor role in {{sender, reader}}\n{declaration}", folder=tmp_path)
    assert spec.ask("d.y * (role = sender)").values.tolist() == [1, 0]


def test_use_imports_declarations_but_not_outputs(tmp_path):
    (tmp_path / "coin.cog").write_text("param p = 0.3\nvar X ~ bernoulli(p)\nquery theirs = P(X)")
    spec = cogspec.loads('use "coin.cog" as coin\nquery ours = P(not coin.X)', folder=tmp_path)
    assert {name: result.values.tolist() for name, result in spec.run_all().items()} == {"ours": [0.7]}


def test_distribution_lists_states_in_declaration_order():
    text = "var A ~ categorical(x: 0.2, y: 0.8)\nvar B ~ categorical(y: 0.3, x: 0.7)\n"
    results = cogspec.loads(text + "query a = P(A)\nquery b = P(B)").run_all()
    assert [(row["state"], row["value"]) for row in results["b"].rows] == [("y", 0.3), ("x", 0.7)]


def test_compiled_function_distinguishes_constants_that_differ_by_a_power_of_two():
    spec = cogspec.loads("param w = 0.5\nfactor n in 0..130\nquery q = w * 0.5^n")
    expected = [0.3 * 0.5**n for n in range(131)]
    assert spec.function("q")(w=0.3).tolist() == pytest.approx(expected, rel=1e-9, abs=0)


def test_fixpoint_gradient_is_correct_if_initial_value_has_converged():
    spec = cogspec.loads("param c = 0\nquery q = fixpoint(x = 0, 0.9 * x + c)")
    assert spec.function("q").gradient(c=0)["c"].tolist() == pytest.approx([10])


def test_compiled_beta_quadrature_is_accurate_at_parameter_bounds():
    spec = cogspec.loads("param a = 2 in 0.5..500\nvar w ~ beta(a, a)\nquery q = expect(w^2)")
    assert spec.function("q")(a=499).tolist() == pytest.approx([500 / 1998])


def test_compiled_function_propagates_nan_through_multiplication_by_zero():
    spec = cogspec.loads("param a = 0.5\nfactor k in 0..1\nquery q = if k = 0 then k * (1 / a) else a")
    assert spec.function("q")(a=0).tolist() == pytest.approx([math.nan, 0], nan_ok=True)


@pytest.mark.parametrize(
    "distribution",
    [
        "categorical(x: a, y: b, z: 1 - a - b - c, w: c)",
        "proportional(x: 1, z: 1 - (a + b + c))",
        "categorical(x: a + b + c, z: 1 - sum(a, b, c))",
    ],
)
def test_complement_of_probabilities_that_sum_to_one_is_exactly_zero(distribution):
    declarations = "param a = 0.7 \n param b = 0.2 \n param c = 0.1 \n var Y ~ bernoulli(a + b + c)"
    spec = cogspec.loads(f"{declarations} \n var X ~ {distribution}")
    for event in ("X = z", "not Y"):
        assert spec.ask(f"P({event})").values == [0]
        assert not spec.function(f"P({event})")(a=[0.7] * 5000).any()
        with pytest.raises(cogspec.SpecError, match="impossible"):
            spec.ask(f"P(Y | {event})")


def test_complement_preserves_a_term_below_machine_epsilon():
    spec = cogspec.loads("param a = 1 \n param b = 1e-20")
    assert spec.ask("(1 - a - b) / b").values == [-1]
