"""The shipped specs run, and those of two papers agree with independent reference implementations."""

import itertools
import math
from fractions import Fraction

import pytest
from scipy.special import roots_jacobi
from scipy.stats import chi2_contingency

import cogspec
from cogspec.cli.commands.examples import list_shipped_specs
from cogspec.cli.main import main


@pytest.mark.parametrize("name", list_shipped_specs())
def test_shipped_spec_runs_and_its_claims_hold(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run", name]) == 0, capsys.readouterr()
    assert capsys.readouterr().out


def assert_rows(result, count, expected):
    """Assert that `result` has `count` rows, each equal to `expected` called with the row's levels as keywords."""
    assert len(result.rows) == count
    assert list(result.values) == pytest.approx([expected(**row["at"]) for row in result.rows], abs=1e-12)


# Mayrhofer & Waldmann, in closed form

SHIPPED_VALUES = {"w": 0.75, "b": 0.33, "f": 0.25, "s_agent": 0.9, "s_patient": 0.2}
OTHER_VALUES = {"w": 0.6, "b": 0.15, "f": 0.4, "s_agent": 0.7, "s_patient": 0.35}


class AgentModel:
    def __init__(self, values):
        self.values = values
        self.w, self.b, self.f = values["w"], values["b"], values["f"]

    def run(self, experiment, name):
        changes = {} if self.values is SHIPPED_VALUES else self.values
        return cogspec.load(list_shipped_specs()[f"agents_{experiment}"]).run(name, **changes)

    def get_failure_strength(self, role):
        return self.values["s_agent" if role == "sender" else "s_patient"]

    def compute_link_strength(self, role, failed):
        return self.w * (1 - self.get_failure_strength(role) * failed)

    def predict_effect(self, role, cause, failed):
        return 1 - (1 - self.b) * (1 - self.compute_link_strength(role, failed) * cause)

    def predict_plain_link(self, cause):
        return 1 - (1 - self.b) * (1 - self.w * cause)

    def predict_por_state(self, role, cause, failed):
        return (
            self.compute_link_strength(role, failed) * (cause == "POR")
            + (1 - self.compute_link_strength(role, failed)) * self.b
        )

    def marginalize_failure(self, function):
        return self.f * function(1) + (1 - self.f) * function(0)

    def evaluate_equation_1(self, role, cause=True):
        return self.marginalize_failure(lambda failed: self.predict_effect(role, cause, failed))

    def compute_posterior_mean(self, function, effect, others):
        """Return the mean of `function` given that `others` of two effects, of probability `effect`, occurred."""

        def compute_likelihood(failed):
            return effect(failed) ** others * (1 - effect(failed)) ** (2 - others)

        return self.marginalize_failure(
            lambda failed: function(failed) * compute_likelihood(failed)
        ) / self.marginalize_failure(compute_likelihood)

    def evaluate_equation_3(self, role, cause=True, others=0, compute_probability=predict_effect):
        def compute_effect(failed):
            return compute_probability(self, role, cause, failed)

        return self.compute_posterior_mean(compute_effect, compute_effect, others)

    def compute_blame(self, role):
        """If F_C blocks the link, the effect is absent just when the background fails too."""
        return self.f * self.get_failure_strength(role) * (1 - self.b) / (1 - self.evaluate_equation_1(role))


@pytest.fixture(params=[SHIPPED_VALUES, OTHER_VALUES], ids=["shipped values", "other values"])
def aliens(request):
    return AgentModel(request.param)


def test_interventions_match_closed_forms(aliens):
    def compute_expected(role, constant):
        return aliens.evaluate_equation_1(role) if constant == "link_strength" else aliens.predict_plain_link(True)

    assert_rows(aliens.run("1a", "plant_in_cause"), 4, compute_expected)
    assert_rows(aliens.run("1a", "plant_in_effect"), 1, lambda: 0.5)


def test_counterfactual_interventions_match_closed_forms(aliens):
    def compute_link_probability(role, constant):
        """That neither alien thought of food rules out the background, and says nothing of the link."""
        if constant == "overall_strength":
            return aliens.w
        return aliens.marginalize_failure(lambda failed: aliens.compute_link_strength(role, failed))

    assert_rows(aliens.run("1a", "imagine_in_cause"), 4, compute_link_probability)
    assert set(aliens.run("1a", "imagine_in_effect").values) == {0}


def test_blame_matches_closed_form(aliens):
    assert_rows(aliens.run("1b", "cause_to_blame"), 2, aliens.compute_blame)


def test_common_cause_ratings_match_equation_3(aliens):
    assert_rows(aliens.run("2", "rating"), 12, aliens.evaluate_equation_3)


def test_noisy_copy_ratings_match_equation_3(aliens):
    assert_rows(
        aliens.run("3", "rating"),
        12,
        lambda **at: aliens.evaluate_equation_3(**at, compute_probability=AgentModel.predict_por_state),
    )


def test_causal_chain_ratings_match_closed_forms(aliens):
    assert_rows(aliens.run("4", "rating"), 12, lambda role, cause, others: aliens.predict_plain_link(cause))
    assert_rows(aliens.run("4", "at_equal_link_strength"), 2, aliens.evaluate_equation_1)


def test_blame_estimates_and_predictions_match_closed_forms():
    """Blame for one failure is q / (1 - w + w q) with q = f s, which the observed proportions determine."""
    w, proportions = 0.75, {"sender": 20 / 40, "reader": 7 / 40}
    q = {role: proportion * (1 - w) / (1 - proportion * w) for role, proportion in proportions.items()}

    def predict_rating(role, f):
        link_failure = 1 - w * (1 - q[role] / f)
        return 2 - 4 * q[role] * link_failure / (f * link_failure**2 + (1 - f) * (1 - w) ** 2)

    spec = cogspec.load(list_shipped_specs()["agents_fit"])
    result = spec.run("predicted_rating")
    assert len(result.rows) == 8
    assert list(result.values) == pytest.approx([predict_rating(**row["at"]) for row in result.rows], abs=1e-4)
    expected = chi2_contingency([[20, 20], [7, 33]], correction=False, lambda_="log-likelihood").statistic
    assert spec.run("compare").rows[1]["chi2"] == pytest.approx(expected)


def test_rival_models_match_enumeration():
    w, b, f = 0.75, 0.33, 0.25

    def list_hidden_states(theory, s):
        """Return (probability, strength of each cause's links, base rate) for each hidden state."""
        if theory in ("attribution", "inhibitors"):
            rate, strength = (f, s) if theory == "attribution" else (f * s, 1)
            return [
                (math.prod(compute_bernoulli_pmf(x, rate) for x in failed), [w * (1 - strength * x) for x in failed], b)
                for failed in itertools.product([0, 1], repeat=3)
            ]
        if theory == "uncertain_strength":
            return [(weight, [(x + 1) / 2] * 3, b) for x, weight in zip(*roots_jacobi(5, 0, 2), strict=True)]
        if theory == "uncertain_base_rate":
            rule = roots_jacobi(5, 4 * (1 - b) - 1, 4 * b - 1)
            return [(weight, [w] * 3, (x + 1) / 2) for x, weight in zip(*rule, strict=True)]
        strength, base = {
            "markov": (w, b),
            "common_disabler": (w * 0.1, b),
            "common_background": (w, 1 - (1 - b) * (1 - w)),
        }[theory]
        return [(1 - f, [w] * 3, b), (f, [strength] * 3, base)]

    def compute_violation(theory, structure, role, cause):
        parents = {0: 2, 1: 2, 3: 2} if structure == "common_cause" else {1: 0, 2: 1, 3: 2}
        hidden_states = list_hidden_states(theory, 0.9 if role == "sender" else 0.2)

        def compute_joint(*states):
            total = 0
            for probability, strengths, base in hidden_states:
                for index, state in enumerate(states):
                    force = strengths[parents[index]] * states[parents[index]] if index in parents else 0
                    probability *= compute_bernoulli_pmf(state, 1 - (1 - base) * (1 - force))
                total += probability
            return total

        def predict_target(others):
            p_present, p_absent = (compute_joint(others, others, cause, target) for target in (1, 0))
            return p_present / (p_present + p_absent)

        return predict_target(1) - predict_target(0)

    result = cogspec.load(list_shipped_specs()["agents_rivals"]).run("violation")
    assert len(result.rows) == 56
    assert list(result.values) == pytest.approx([compute_violation(**row["at"]) for row in result.rows], abs=1e-6)


def compute_failure_posterior(aliens, role):
    return aliens.compute_posterior_mean(
        lambda failed: failed, lambda failed: aliens.predict_effect(role, True, failed), 0
    )


@pytest.mark.parametrize(
    ("experiment", "name", "compute_expected", "max_length"),
    [
        ("1a", "equation_1", AgentModel.evaluate_equation_1, 50),
        ("1b", "blame_formula", AgentModel.compute_blame, 50),
        ("2", "equation_2", lambda aliens: aliens.w + aliens.b - aliens.w * aliens.b, 25),
        ("2", "equation_3", AgentModel.evaluate_equation_3, 200),
        ("2", "F_C_struck", compute_failure_posterior, 100),
        ("4", "equation_4", AgentModel.evaluate_equation_1, 50),
    ],
)
def test_formulas_are_exact_and_compact(experiment, name, compute_expected, max_length):
    exact = {parameter: Fraction(str(value)) for parameter, value in OTHER_VALUES.items()}
    rows = AgentModel(SHIPPED_VALUES).run(experiment, name).rows
    assert rows
    for row in rows:
        assert eval(row["formula"], dict(exact)) == compute_expected(AgentModel(exact), **row["at"])
        assert len(row["formula"]) <= max_length


# Buchsbaum et al., by exhaustive enumeration

PUBLISHED = {"rho": 0.91, "gamma": 0.4, "kappa": 0.74, "tau": 0.91, "epsilon": 0.01, "eta": 0.93, "delta": 0.1}
DEMONSTRATIONS = {1: {"A": (2, 6), "B": (2, 3)}, 2: {"A": (0, 6), "B": (6, 6)}}  # success and trial counts


def compute_bernoulli_pmf(outcome, p):
    return p if outcome else 1 - p


def make_endorsement(better, worse, confident):
    return [(better, True, confident), (worse, False, confident)]


def compute_testimony_likelihood(statements, is_effective, p):
    total = 0
    for expert, aware, *knowledge in itertools.product([False, True], repeat=2 + len(statements)):
        probability = compute_bernoulli_pmf(expert, p["kappa"]) * compute_bernoulli_pmf(aware, p["eta"])
        for (block, claim, is_confident), knows in zip(statements, knowledge, strict=True):
            probability *= compute_bernoulli_pmf(knows == expert, p["tau"])
            probability *= compute_bernoulli_pmf(claim != is_effective[block], p["epsilon"]) if knows else 0.5
            probability *= compute_bernoulli_pmf(is_confident != knows, p["delta"]) if aware else 0.5
        total += probability
    return total


def compute_choice_probability(pair, informants, demonstration, p):
    expected_success = dict.fromkeys(pair, 0)
    for states in itertools.product([False, True], repeat=4):
        is_effective = dict(zip("ABCD", states, strict=True))
        success_rates = {block: compute_bernoulli_pmf(state, p["rho"]) for block, state in is_effective.items()}
        probability = math.prod(compute_bernoulli_pmf(state, p["gamma"]) for state in states)
        probability *= math.prod(compute_testimony_likelihood(statements, is_effective, p) for statements in informants)
        for block, (successes, trial_count) in demonstration.items():
            probability *= success_rates[block] ** successes * (1 - success_rates[block]) ** (trial_count - successes)
        for block in pair:
            expected_success[block] += probability * success_rates[block]
    return expected_success[pair[0]] / sum(expected_success.values())


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("choice", {}),
        ("no_global_knowledge", {"kappa": 1}),
        ("no_self_knowledge", {"eta": 1}),
        ("neither", {"kappa": 1, "eta": 1}),
    ],
)
def test_testimony_predictions_match_enumeration(name, overrides):
    def compute_expected(experiment, condition, phase):
        statements = make_endorsement("A", "B", condition == "knowledgeable")
        observations = {} if phase == "prior" else DEMONSTRATIONS[experiment]
        if phase == "generalization":
            return compute_choice_probability(
                "CD", [statements + make_endorsement("C", "D", True)], observations, PUBLISHED | overrides
            )
        return compute_choice_probability("AB", [statements], observations, PUBLISHED | overrides)

    assert_rows(cogspec.load(list_shipped_specs()["testimony"]).run(name), 12, compute_expected)


def test_conflicting_testimony_matches_enumeration():
    def compute_expected(dissent):
        dissenter = make_endorsement("B", "A", dissent == "confident")
        return compute_choice_probability("AB", [make_endorsement("A", "B", True), dissenter, dissenter], {}, PUBLISHED)

    assert_rows(cogspec.load(list_shipped_specs()["testimony"]).run("side_with_the_one"), 2, compute_expected)


def test_testimony_fit_recovers_the_generating_values_from_large_counts():
    choice = cogspec.load(list_shipped_specs()["testimony"]).run("choice")
    people = {name: [row["at"][name] for row in choice.rows] for name in choice.rows[0]["at"]}
    people |= {"n": [10**6] * 12, "endorsed": [round(proportion * 10**6) for proportion in choice.values]}
    initial_values = dict.fromkeys(PUBLISHED, 0.6) | {"epsilon": 0.2, "delta": 0.3}
    [row] = (
        cogspec.load(list_shipped_specs()["testimony_fit"], tables={"people": people})
        .run("full", **initial_values)
        .rows
    )
    assert row["estimates"] == pytest.approx(PUBLISHED, abs=1e-3)
