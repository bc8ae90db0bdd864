"""Differential tests of random specs against enumeration, through every interface. See reference/ for longer runs."""

import pytest
from reference import checks, compiler_checks
from reference.enumeration import BINARY, Gate, Link, Network, RandomVariable, make_bernoulli_pmf
from reference.recurrences import generate_recurrence_spec
from reference.specs import generate_spec

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def check_seed(seed, *selected_checks):
    spec = generate_spec(seed)
    print(spec.text)  # shown on failure
    for check in selected_checks:
        check(spec)


@pytest.mark.parametrize("seed", range(100))
def test_random_spec_matches_enumeration_and_has_valid_ir(seed):
    check_seed(seed, *checks.BASIC_CHECKS)


@pytest.mark.parametrize("check", checks.CROSS_CHECKS)
@pytest.mark.parametrize("seed", range(100, 110))
def test_other_interfaces_match_enumeration(check, seed):
    check_seed(seed, check)


@pytest.mark.parametrize("seed", range(20))
def test_native_code_and_reverse_mode_match_numpy_and_forward_mode(seed):
    check_seed(seed, compiler_checks.check_native_code_and_reverse_mode)


@pytest.mark.parametrize("seed", range(30))
def test_random_recurrence_matches_the_reference(seed):
    spec = generate_recurrence_spec(seed)
    print(spec.text)  # shown on failure
    for check in (*compiler_checks.RECURRENCE_CHECKS, *[compiler_checks.check_recurrence_fit] * (seed % 5 == 0)):
        check(spec)


def test_reference_counterfactuals_match_derivations():
    def is_on(name):
        return lambda env: env[name,]

    def is_off(name):
        return lambda env: 1 - env[name,]

    link = Link(is_on("A"), lambda _: 0.6, disablers=[Link(is_on("D"), lambda _: 0.4)])
    effect = Gate(("E",), "noisy_or", lambda _: 0, [link], [Link(is_on("Q"), lambda _: 0.5)])
    causes = [[RandomVariable((name,), BINARY, lambda _: make_bernoulli_pmf(0.5))] for name in "AQD"]
    network = Network([*causes, [effect]], reads=())

    prevented = network.compute_expectation(
        {}, is_on("E"), [is_on("A"), is_on("Q"), is_off("D"), is_off("E")], had={("Q",): 0}
    )
    disabled = network.compute_expectation(
        {}, is_on("E"), [is_on("A"), is_off("Q"), is_on("D"), is_off("E")], had={("D",): 0}
    )
    # E is absent with probability 1 - 0.6 * 0.5, of which 0.6 * 0.5 is due to the preventer.
    assert prevented == pytest.approx(0.3 / 0.7)
    assert disabled == pytest.approx(0.6 * 0.4 / (1 - 0.6 * 0.6))
