"""`had` and `blame`, against analytic derivations."""

import pytest

import cogspec

CAUSES = "\n".join(f"var {name} ~ bernoulli(0.5)" for name in ("A", "B", "Q", "D")) + "\n"
TWO_LINKS = "var E ~ noisy_or(0.1)\nA -> E : 0.6\nB -> E : 0.7\n"
PREVENTER_AND_DISABLER = "var E ~ noisy_or(0)\nA -> E : 0.6\nQ -| E : 0.5\nD -| (A -> E) : 0.4\n"
NOISY_COPY = """
var C ~ uniform({red, green, blue})
var E ~ noisy_copy(red: 0.5, green: 0.3, blue: 0.2)
C -> E : 0.6
"""
AGENCY_ROLES = """
var E[i in 1..2] ~ noisy_or(0.25)
agency(rate: 0.2, agent: 0.9, patient: 0.1)
agent A -> patient E : 0.5
"""
# Given A, an effect is absent with probability 0.75 * 0.5, or 0.75 * (1 - 0.5 * 0.1) if F_A is true.
P_ONE_EFFECT_ABSENT = 0.8 * 0.375 + 0.2 * 0.7125
P_BOTH_EFFECTS_ABSENT = 0.8 * 0.375**2 + 0.2 * 0.7125**2


@pytest.mark.parametrize(
    ("model", "expression", "expected"),
    [
        # E is true in the twin network if and only if the base cause or B's link was active.
        (TWO_LINKS, "P(E | A, B, E, had(not A))", (1 - 0.9 * 0.3) / (1 - 0.9 * 0.3 * 0.4)),
        # The evidence implies that the base cause and B's link failed; the noise of A's link keeps its prior.
        (TWO_LINKS, "P(E | not A, B, not E, had(A))", 0.6),
        (TWO_LINKS, "P(E | A, not E, had(not B))", 0),
        (TWO_LINKS, "P(E | A, E, had(A))", 1),
        (TWO_LINKS, "P(A | E, B, had(not E))", 0.892 / (0.892 + 0.73)),
        (TWO_LINKS, "P(E | do(A), not B, E, had(not A))", 0.1 / 0.64),
        # E is absent with probability 1 - 0.6 * 0.5, of which 0.6 * 0.5 is due to the preventer.
        (PREVENTER_AND_DISABLER, "P(E | A, Q, not D, not E, had(not Q))", 0.3 / 0.7),
        (PREVENTER_AND_DISABLER, "P(E | A, not Q, D, not E, had(not D))", 0.6 * 0.4 / (1 - 0.6 * 0.6)),
        (PREVENTER_AND_DISABLER, "P(E | A, not Q, not D, E, had(Q, D))", 0.5 * 0.6),
        # With uniform noise u, the evidence implies u < 0.8, and the counterfactual requires u < 0.2.
        ("var E ~ bernoulli(0.2 + 0.6 * A)", "P(E | A, E, had(not A))", 0.25),
        ("var E ~ additive(0.2)\nA -> E : 0.6", "P(E | not A, not E, had(A))", 0.75),
        ("var E ~ logit(0)\nA -> E : log(3)", "P(E | A, E, had(not A))", 0.5 / 0.75),
        ("var E ~ proportional(on: 1 + 2 * A, off: 1)", "P(E = on | A, E = on, had(not A))", 0.5 / 0.75),
        # E was copied with probability 0.6 / (0.6 + 0.4 * 0.5), and otherwise keeps its base sample.
        (NOISY_COPY, "P(E = blue | C = red, E = red, had(C = blue))", 0.75),
        (NOISY_COPY, "P(E = green | C = red, E = green, had(C = blue))", 1),
        (AGENCY_ROLES, "blame(A -> E[1] | A, not E[1])", 0.2 * 0.9 * 0.75 / P_ONE_EFFECT_ABSENT),
        (AGENCY_ROLES, "blame(A -> E[1] | A, not E[1], not E[2])", 0.2 * 0.9 * 0.75 * 0.7125 / P_BOTH_EFFECTS_ABSENT),
        (AGENCY_ROLES, "P(E[1] | A, not E[1], had(not F_A))", 0.2 * 0.9 * 0.5 * 0.75 / P_ONE_EFFECT_ABSENT),
    ],
)
def test_counterfactual_matches_derivation(model, expression, expected):
    assert cogspec.loads(CAUSES + model).ask(expression).values == pytest.approx([expected], abs=1e-12)


def test_multistate_variable_requires_a_mechanism_only_downstream_of_intervention():
    spec = cogspec.loads(CAUSES + "var Mood ~ proportional(sad: 1, calm: 1 + A, glad: 1)")
    assert spec.ask("P(Mood = calm | Mood = calm, had(B))").values == [1]
    with pytest.raises(cogspec.SpecError, match="mechanism"):
        spec.ask("P(Mood = calm | Mood = calm, had(A))")
