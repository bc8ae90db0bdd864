"""`prove`, through specs."""

from fractions import Fraction

import pytest

import cogspec
from cogspec.cli.commands.examples import list_shipped_specs
from cogspec.cli.main import main

BASE = """param p = 0.5
param q = 0.5
param t = 1 in -2..3
factor k in 1..3
var C ~ bernoulli(p)
var D ~ bernoulli(p)
var E ~ noisy_or(0.1)
C -> E : q
D -> E : q
"""


def run_proof(claim):
    return cogspec.loads(f"{BASE}prove it = {claim}").run("it").rows[0]


@pytest.mark.parametrize(
    "claim",
    [
        "p * q < p",  # it fails only at the bounds, which are left out
        "p^k <= p",
        "t^2 - 2 * t + 1 >= 0",
        "p^2 > q^2 given p > q",
        "P(C | E) > P(C)",
        "P(C | E, D) < P(C | E)",  # explaining away
        "P(C | do(E)) = p",
    ],
)
def test_theorems(claim):
    assert run_proof(claim) == {"at": {}, "verdict": "proved"}


@pytest.mark.parametrize(
    ("claim", "is_counterexample"),
    [
        ("p^k < p", lambda p, **_: 0 < p < 1),  # in the first condition only
        ("t < 2.999", lambda t, **_: Fraction("2.999") <= t < 3),
        ("(p - 0.654321)^2 > 1e-16", lambda p, **_: (p - Fraction("0.654321")) ** 2 <= Fraction("1e-16")),
        ("p > 0.5 given p > q", lambda p, q, **_: 0 < q < p <= 0.5),
        ("P(E | C, not D) < 0.9", lambda q, **_: 1 - Fraction("0.9") * (1 - q) >= Fraction("0.9")),
    ],
)
def test_counterexamples_hold_exactly(claim, is_counterexample):
    row = run_proof(claim)
    assert row["verdict"] == "refuted"
    assert is_counterexample(**{name: Fraction(str(value)) for name, value in row["counterexample"].items()})


@pytest.mark.parametrize(
    ("claim", "assumption"),
    [
        ("exp(log(t)) > 0", "t > 0"),
        ("t / t = 1", "t != 0"),
        ("0 * sqrt(t) = 0", "t >= 0"),
        ("P(E | F) > 0", "p <= 0.5"),
        ("P(S | C) = p + q", "p + q <= 1"),
    ],
)
def test_claim_is_proved_only_within_its_domain(claim, assumption):
    declarations = "\nvar F ~ bernoulli(if p > 0.5 then 0 else p)\nvar S ~ additive(p)\nC -> S : q"
    assert run_proof(claim + declarations)["verdict"] == "undecided"
    assert run_proof(f"{claim} given {assumption}{declarations}")["verdict"] == "proved"


def test_a_claim_that_fails_only_at_an_irrational_point_is_not_proved():
    assert run_proof("(p^2 - 0.5)^2 > 0")["verdict"] == "undecided"


def test_the_markov_theorem_needs_its_assumption(tmp_path):
    path = list_shipped_specs()["markov_theorem"]
    assert [result.ok for result in cogspec.load(path).run_all().values()] == [True] * 3
    (tmp_path / "s.cog").write_text(path.read_text("utf-8").replace("given s_agent > s_patient", ""))
    counterexample = cogspec.load(tmp_path / "s.cog").run("senders_violate_more").rows[0]["counterexample"]
    assert counterexample["s_agent"] <= counterexample["s_patient"]
    assert main(["run", str(tmp_path / "s.cog")]) == 1
