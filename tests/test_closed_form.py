"""`derive`: formulas and their domains, checked against direct evaluation."""

import json
import math
import random
import re
import subprocess
import sys
import zipfile
from fractions import Fraction
from functools import reduce

import pytest
import sympy
from scalar_graphs import (
    BOUNDS,
    FUNCTIONS,
    GATES,
    HALF,
    b,
    build_common_cause,
    evaluate_scalar,
    f,
    make_node,
    make_parameters,
    p,
    q,
    r,
    w,
    weak,
)

import cogspec
from cogspec.analysis.symbolic.budget import BudgetExceededError
from cogspec.analysis.symbolic.closed_form.equivalence import are_formulas_equivalent
from cogspec.analysis.symbolic.closed_form.formula import EMPTY_DOMAIN, derive_formula
from cogspec.analysis.symbolic.closed_form.printers import format_latex, format_text
from cogspec.analysis.symbolic.closed_form.to_sympy import canonicalize_tree
from cogspec.analysis.symbolic.closed_form.translate import (
    DIVISION_BY_ZERO,
    IMPOSSIBLE_EVIDENCE,
    NOT_A_NUMBER,
    Undefined,
)
from cogspec.cli.main import main

SEED_COUNT = 150


def evaluate_text(text, point):
    """Evaluate `text` as Python at `point`, with its integer literals as fractions."""
    exact = re.sub(r"\b\d+\b", r"Fraction(\g<0>)", text)
    return eval(exact, {"Fraction": Fraction, **FUNCTIONS}, point)


def draw_point(rng, names="w b f s weak p q r"):
    return {name: Fraction(rng.randint(1, 996), 997) for name in names.split()}


def assert_same_value(root, text):
    point = draw_point(random.Random(0))
    assert evaluate_text(text, point) == evaluate_scalar(root, point)


def derive_text(node):
    return format_text(derive_formula(node, BOUNDS).expression)


def draw_graph(rng, size, operations):
    numbers, conditions = [p, q, r, 1 - p, 1 - q], [p < q]

    def draw_operand():
        constant = rng.choice([0, 1, 1, 2, -1, -3, HALF, Fraction(-2, 3)])
        return constant if rng.random() < 0.2 else rng.choice(numbers[-4:] if rng.random() < 0.5 else numbers)

    for _ in range(size):
        match operation := rng.choice(operations):
            case "eq" | "ne" | "lt" | "le":
                conditions.append(make_node(operation, draw_operand(), draw_operand()))
            case "and" | "or":
                conditions.append(make_node(operation, rng.choice(conditions), rng.choice([0, 1, *conditions])))
            case "not":
                conditions.append(~rng.choice(conditions))
            case "count":
                numbers.append(conditions[-1] * draw_operand() + rng.choice(conditions))
            case "select":
                numbers.append(make_node("select", conditions[-1], draw_operand(), draw_operand()))
            case "cases":
                selector = conditions[-1] + rng.choice(conditions)
                numbers.append(make_node("select", selector, draw_operand(), draw_operand(), draw_operand()))
            case "guard":
                numbers.append(make_node("guard", draw_operand(), conditions[-1], draw_operand()))
            case "pow":
                numbers.append(make_node("pow", draw_operand(), rng.choice([0, 2, 3, -1])))
            case "root":
                numbers.append(make_node("pow", draw_operand(), rng.choice([HALF, Fraction(-1, 3), p, -q])))
            case "neg" | "abs" | "exp" | "log" | "sqrt" | "logistic":
                numbers.append(make_node(operation, draw_operand()))
            case _:
                numbers.append(make_node(operation, draw_operand(), draw_operand()))
    return numbers[-1] + numbers[-2]


ARITHMETIC = ["add", "add", "sub", "sub", "mul", "mul", "mul_no_nan", "div", "prob_div", "neg", "pow"]
BRANCHES = ["eq", "ne", "lt", "le", "and", "or", "not", "count", "select", "cases", "guard", "abs", "min", "max"]
TRANSCENDENTAL = ["exp", "log", "sqrt", "logistic", "root"]


@pytest.mark.parametrize("operations", [ARITHMETIC, [*ARITHMETIC, *BRANCHES, "mod"], ARITHMETIC + TRANSCENDENTAL])
def test_random_formulas_and_domains_agree_with_direct_evaluation(operations):
    seeds, compared_count = range(SEED_COUNT), 0
    for seed in seeds:
        rng = random.Random(seed)
        node = draw_graph(rng, rng.randint(2, 14), operations)
        points = [draw_point(rng) for _ in range(4)]
        formula = derive_formula(node, BOUNDS)
        if isinstance(formula, Undefined):
            assert all(evaluate_scalar(node, point) is None for point in points), seed
            continue
        text, domain = map(format_text, formula)
        if "log(0)" in text + domain:  # the reference evaluator has no infinities
            continue
        for point in points:
            expected = evaluate_scalar(node, point)
            assert bool(evaluate_text(domain, point)) == (expected is not None), seed
            if expected is not None:
                assert evaluate_text(text, point) == pytest.approx(expected, rel=1e-7, abs=1e-9), seed
                compared_count += 1
        assert are_formulas_equivalent(text, f"({text}) + 0"), seed
        latex = format_latex(formula.expression)
        assert latex.count(r"\left") == latex.count(r"\right")
        if expected is not None:
            actual = canonicalize_tree(formula.expression).subs({sympy.Symbol(k): v for k, v in point.items()})
            assert float(actual) == pytest.approx(expected, rel=1e-7, abs=1e-9), seed
    assert compared_count > 2 * len(seeds)


@pytest.mark.parametrize("gate", [*GATES, "explicit noise"])
def test_agents_equations_match_the_published_form(gate):
    assert derive_text(build_common_cause(0, 0, gate)) == "1 - (1 - b)*(1 - w*(1 - f*s))"
    for absent in (2, 7, 300):
        node = build_common_cause(0, absent, gate, weak)
        text = derive_text(node)
        assert_same_value(node, text)
        assert text.endswith(f"/((1 - f)*(1 - w)**{absent} + f*(1 - w*(1 - weak))**{absent})")
        assert len(text) <= 180


def build_chain(links):
    on, off = p, 1 - p
    for _ in range(links):
        on, off = on * (b + (1 - b) * w) + off * b, on * ((1 - b) * (1 - w)) + off * (1 - b)
    return make_node("prob_div", on, on + off)


def test_chain_formula_length_is_linear():
    text = derive_text(build_chain(30))
    assert_same_value(build_chain(30), text)
    assert len(text) < 30 * 30


def build_delta_rule(trials):
    return reduce(lambda strength, _: strength + p * (1 - strength), range(trials), 0)


@pytest.mark.parametrize(
    ("node", "text"),
    [
        (make_node("prob_div", f * b * q + (1 - f) * b * q, f * q + (1 - f) * q), "b"),
        (build_common_cause(1, 1, "base first") - build_common_cause(1, 1, "explicit noise"), "0"),
        (1 - make_node("prob_div", p, p + q), "q/(p + q)"),
        (build_delta_rule(10), "1 - (1 - p)**10"),
        ((p + q) * (p + q) - p * p - q * q, "2*p*q"),
        (Fraction(14, 15), "14/15"),
        (make_node("exp", q * make_node("log", p)), "p**q"),
        (make_node("sqrt", Fraction(4, 9)) * p, "2*p/3"),
        (make_node("mul_no_nan", 0, math.nan) + make_node("exp", -math.inf) + p, "p"),
        (p + (make_node("lt", math.nan, q) & 0), "p"),
        (make_node("select", 1, p / 0, q), "q"),
        (make_node("select", p < q, r, w), "w if p < q else r"),
    ],
)
def test_simplification(node, text):
    assert derive_text(node) == text


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        (make_node("prob_div", p * 0, p * (1 - q) + p * q - p), IMPOSSIBLE_EVIDENCE),
        (p / (q - q), DIVISION_BY_ZERO),
        (make_node("guard", p, 0, q), NOT_A_NUMBER),
        (make_node("mul", 0, math.nan), NOT_A_NUMBER),
        (make_node("log", p - 1), EMPTY_DOMAIN),
    ],
)
def test_undefined_node_has_no_formula(node, reason):
    assert derive_formula(node, BOUNDS) == reason


@pytest.mark.parametrize(
    "node",
    [
        make_node("pow", 3, 10**9) * p,
        reduce(lambda x, _: make_node("exp", x), range(5000), p),
        reduce(lambda x, _: make_node("min", x * p, x + q), range(100), p),
    ],
)
def test_size_limits_raise(node):
    with pytest.raises(BudgetExceededError):
        derive_formula(node, BOUNDS)


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        ("lambda", r"\lambda"),
        ("I", "I"),
        ("ρ", r"\rho"),
        ("s_agent", r"s_{\mathit{agent}}"),
        ("w12", "w_{12}"),
        ("Größe", r"\textit{Größe}"),
        ("_a__b", r"\textit{\_a\_\_b}"),
        (r"\input{x}$%", r"\textit{\textbackslash{}input\{x\}\$\%}"),
    ],
)
def test_parameter_names_are_escaped(name, latex):
    [x] = make_parameters(name)
    expression, _ = derive_formula(x * x, {name: (0, 1)})
    assert (format_text(expression), format_latex(expression)) == (f"{name}**2", f"{latex}^{{2}}")


def test_latex_of_a_ratio():
    latex = format_latex(derive_formula(make_node("prob_div", p * q, 1 - p * make_node("sqrt", r)), BOUNDS).expression)
    assert latex == r"\frac{p \, q}{1 - p \, \sqrt{r}}"


DOMAIN_SPEC = """
param x = 0.3 in -1..1
param t = 1 in 0..20
param w = 0.3
param b = 0.3
var C ~ bernoulli(if w > 0.5 then 0 else w)
var E ~ bernoulli(if C then 0.9 else 0.1)
var D ~ bernoulli(if C then 2 * w else 0.1)
var A ~ bernoulli(0.5)
var S ~ additive(b)
var T ~ bernoulli(t / 20)
var U ~ bernoulli(t / 10)
A -> S : w
"""


def derive_result(expression):
    return cogspec.loads(f"{DOMAIN_SPEC}derive result = {expression}").run("result")


@pytest.mark.parametrize(
    ("expression", "formula", "domain"),
    [
        ("exp(log(x))", "x", "x > 0"),
        ("P(E | C)", "9/10", "w <= 1/2"),
        ("P(S | A)", "b + w", "b + w <= 1"),
        ("P(U)", "t/10", "t <= 10"),
        ("w * x / x", "w", "x != 0"),
        ("(w - b) / (w - b)", "1", "b != w"),
        ("sqrt(x) + log(x - 0.5)", "sqrt(x) + log((2*x - 1)/2)", "x > 1/2"),
        ("x ^ w", "x**w", "x >= 0"),
        ("exp(log(w))", "w", None),
        ("P(T)", "t/20", None),
        ("P(A | T)", "1/2", None),
        ("1 / (1 + x * x)", "1/(1 + x**2)", None),
        ("if x > 0 then log(x) else 0", "log(x) if x > 0 else 0", None),
    ],
)
def test_domain_has_the_conditions_that_the_bounds_do_not_imply(expression, formula, domain):
    [row] = derive_result(expression).rows
    assert (row["formula"], row.get("domain")) == (formula, domain)


def test_invalid_probability_in_an_impossible_state_does_not_restrict_the_domain():
    assert "domain" not in derive_result("P(D)").rows[0]


def test_empty_domain_is_an_error():
    with pytest.raises(cogspec.SpecError, match="sqrt|root"):
        derive_result("sqrt(w - 2)")


@pytest.mark.parametrize(
    ("output_format", "expected"),
    [("table", "provided x > 0"), ("csv", ",x > 0"), ("json", '"domain": "x > 0"'), ("latex", "provided } x > 0")],
)
def test_output_formats_state_the_domain(tmp_path, capsys, output_format, expected):
    (tmp_path / "s.cog").write_text(f"{DOMAIN_SPEC}derive result = exp(log(x))")
    assert main(["run", str(tmp_path / "s.cog"), "--format", output_format]) == 0
    assert expected in capsys.readouterr().out


def test_notebook_and_report_state_the_domain():
    assert "provided } x > 0" in derive_result("exp(log(x))")._repr_mimebundle_()["text/markdown"]
    assert "provided" in cogspec.loads("param x = 0.3 in -1..1\nderive y = exp(log(x))").report().html


def test_expressions_support_sympy_operations():
    b, w, x = sympy.symbols("b w x")
    result = derive_result("P(S | A) * logistic(x)")
    [expression] = result.expressions
    assert expression == (b + w) / (1 + sympy.exp(-x))
    assert expression.diff(x).subs(x, 0) == b / 4 + w / 4
    assert sympy.solve(expression.subs(x, 0) - sympy.Rational(1, 4), w) == [sympy.Rational(1, 2) - b]
    assert result.domains == [b + w <= 1]
    assert derive_result("if w < b then w else 1").expressions == [sympy.Piecewise((w, w < b), (1, True))]


def test_sympy_is_imported_only_for_derive_and_prove():
    program = "import sys, cogspec; cogspec.loads('query q = 1').run('q').rows; sys.exit('sympy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("1 - (1 - b)*(1 - w)", "w + b - b*w", True),
        ("lambda*n.w/ρ", "n.w*lambda*ρ/ρ**2", True),
        ("rate[a b]*2", "rate[a b] + rate[a b]", True),
        ("w if 1/2 < p else min(p, q)", "w if p > 1/2 else min(q, p)", True),
        ("p**(-1/2) + p**(-q)", "1/sqrt(p) + 1/p**q", True),
        ("w + b", "w + b + 1/10**30", False),
        ("w if p < 1/2 else b", "w if p <= 1/2 else b", False),
        ("exp(w)", "exp(b)", False),
        ("w", "(lambda: w)()", False),
        ("w", "print(w)", False),
        ("w", "9**9**9**9", False),
        ("w", "(" * 1000, False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_formula_equivalence(first, second, expected):
    assert are_formulas_equivalent(first, second) == expected


@pytest.mark.parametrize(
    ("recorded", "expected_status"),
    [
        ({"formula": "w + 2*b - b", "domain": "1 >= w + b"}, 0),
        ({"formula": "w + b"}, 1),
        ({"formula": "w - b"}, 1),
        ({"formula": "w + b", "domain": "w + b <= 2"}, 1),
    ],
)
def test_pack_compares_formulas_mathematically(tmp_path, recorded, expected_status):
    spec_path, pack_path = tmp_path / "s.cog", tmp_path / "s.zip"
    spec_path.write_text(f"{DOMAIN_SPEC}derive result = P(S | A)")
    assert main(["pack", str(spec_path), "-o", str(pack_path)]) == 0
    with zipfile.ZipFile(pack_path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["results.json"] = json.dumps(
        {"results": {"result": [{"at": {}, "latex": "", "domain_latex": "", **recorded}]}}
    )
    with zipfile.ZipFile(pack_path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert main(["run", str(pack_path)]) == expected_status
