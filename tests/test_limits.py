"""Exceeding a limit raises an error that names it, and docs/limits.md agrees with the constants."""

import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import cogspec

PAGE = (Path(__file__).resolve().parent.parent / "docs" / "limits.md").read_text("utf-8")
PACKAGE = Path(cogspec.__file__).parent
DOCUMENTED_LIMITS = {
    constant: int(number.replace(",", ""))
    for number, constants in re.findall(r"(\d[\d,]*)[ a-z]*<!-- (.*?) -->", PAGE)
    for constant in constants.split()
}


def test_documented_limits_match_the_constants():
    constants = [
        ".".join([*path.relative_to(PACKAGE).with_suffix("").parts, name])
        for path in PACKAGE.rglob("*.py")
        for name in re.findall(r"^(MAX_\w+) =", path.read_text("utf-8"), re.MULTILINE)
    ]
    assert {name: resolve_name(f"cogspec.{name}") for name in constants} == DOCUMENTED_LIMITS


def repeat_template(template, count):
    return "".join(template.format(n=n) + "\n" for n in range(count))


OVERSIZED_SPECS = {
    "syntax.lexer.MAX_DEPTH": f"query q = {'(' * 300}1{')' * 300}",
    "syntax.lexer.MAX_DIGITS": f"query q = {'1' * 2000}",
    "compiler.elaboration.calls.MAX_CALL_DEPTH": "def f(n) = f(n + 1) \n query q = f(0)",
    "compiler.semantics.values.MAX_MEMBERS": "var X[i in 1..2000000] ~ bernoulli(0.5) \n query q = P(X[1])",
    "compiler.semantics.dag_enumeration.MAX_NODES": "var G ~ uniform(dags(1..6)) \n query q = P(G[1, 2])",
    "ir.evaluator.MAX_ELEMENTS": """
        var A[i in 1..40] ~ bernoulli(0.5)
        var B[i in 1..40, j in 1..40] ~ bernoulli(if A[i] = A[j] then 0.9 else 0.2)
        query q = P(A[1] | all(B))
    """,
    "inference.cases.MAX_QUERY_CASES": """
        var X[i in 1..300] ~ bernoulli(0.5)
        factor a in 1..300
        factor b in 1..300
        query q = P(X[a] | X[b])
    """,
    "analysis.queries.evaluate.MAX_ROWS": "factor a in 1..2000 \n factor b in 1..2000 \n query q = a * b",
    "analysis.symbolic.budget.MAX_DIGITS": "derive q = 9 ^ 9 ^ 9",
    "analysis.symbolic.closed_form.formula.MAX_SYMBOLS": """
        param w = 0.5
        param b = 0.1
        var X[i in 1..20000] ~ noisy_or(b)
        X[i] -> X[i + 1] : w for i in 1..19999
        derive q = P(X[20000])
    """,
}


def capture_error(text):
    with pytest.raises(cogspec.SpecError) as caught:
        cogspec.loads(text).run_all()
    return caught.value


@pytest.mark.parametrize("constant", OVERSIZED_SPECS)
def test_limit_error_has_a_span_and_names_the_limit(constant):
    error = capture_error(OVERSIZED_SPECS[constant])
    assert error.span
    assert f"{DOCUMENTED_LIMITS[constant]:,}" in error.message


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        pytest.param(f"# {'x' * DOCUMENTED_LIMITS['syntax.parser.MAX_SIZE']}", "table", id="file size"),
        pytest.param(f"query q = {'- ' * 3000}1", "`let`", id="operators"),
        pytest.param("query q = 1e99999", "logarithm", id="exponent"),
        pytest.param(f"param w = 0.5 \n query q = {'+'.join('w' * 30000)}", "sum(", id="long sum"),
        pytest.param(repeat_template("factor f{n} in 1..1000", 3) + "query q = f0 * f1 * f2", "smaller", id="rows"),
        pytest.param(
            repeat_template("var X{n} ~ uniform(1..100000)", 3) + "query q = P(X0 * X1 > X2)",
            "count",
            id="joint states",
        ),
    ],
)
def test_limit_error_has_a_hint(text, hint):
    assert hint in capture_error(text).mend
