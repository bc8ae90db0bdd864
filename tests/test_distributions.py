"""Each `Distribution` against SciPy, finite differences and simulation."""

import numpy as np
import pytest
from scipy import stats

from cogspec.compiler.distributions.continuous import Normal
from cogspec.compiler.distributions.discrete import Bernoulli, Binomial, Categorical
from cogspec.ir.axes import Axis
from cogspec.ir.builder import make_constant
from cogspec.ir.evaluator import evaluate_constant

PMF = [0.2, 0.5, 0.3]
# A distribution, its arguments for one pool, its trial count, and its SciPy counterpart.
CASES = {
    "bernoulli": (Bernoulli(), [[0.3]], 1, stats.bernoulli(0.3)),
    "binomial": (Binomial(), [[0.3]], 7, stats.binom(7, 0.3)),
    "binomial with complement": (Binomial(), [[0.3], [0.7]], 7, stats.binom(7, 0.3)),
    "categorical": (Categorical(3), [PMF], 1, stats.rv_discrete(values=(range(3), PMF))),
    "normal": (Normal(), [[1.5], [0.4]], 1, stats.norm(1.5, 0.4)),
}
for_each_case = pytest.mark.parametrize(
    ("distribution", "arguments", "trial_count", "reference"), CASES.values(), ids=list(CASES)
)


def sample_responses(distribution, arguments, trial_count, row_count):
    by_row = [np.tile(argument, (row_count, 1)).squeeze() for argument in arguments]
    trial_counts = np.full(row_count, float(trial_count))
    return distribution.sample_responses(by_row, trial_counts, np.random.default_rng(0)), trial_counts


@for_each_case
def test_density_ir_matches_scipy(distribution, arguments, trial_count, reference):
    support = distribution.enumerate_support(trial_count)
    values = np.linspace(-1, 3, 9) if support is None else np.array(support)
    axis = Axis("state", len(values))
    operands = [make_constant(argument, (axis,)) if len(argument) > 1 else argument[0] for argument in arguments]
    if support is None:
        log_density = distribution.build_log_density(make_constant(values, (axis,)), operands)
        assert evaluate_constant(log_density) == pytest.approx(reference.logpdf(values))
    else:
        pmf = evaluate_constant(distribution.build_pmf(axis, operands, trial_count))
        assert pmf == pytest.approx(reference.pmf(values))
        assert pmf.sum() == pytest.approx(1)


@for_each_case
def test_sampler_passes_goodness_of_fit_test(distribution, arguments, trial_count, reference):
    responses, trial_counts = sample_responses(distribution, arguments, trial_count, 20_000)
    assert distribution.is_in_support(responses, trial_counts).all()
    if (support := distribution.enumerate_support(trial_count)) is None:
        assert stats.kstest(responses, reference.cdf).pvalue > 0.001
    else:
        counts = np.bincount(responses.astype(int), minlength=len(support))
        assert stats.chisquare(counts, len(responses) * reference.pmf(support)).pvalue > 0.001


@for_each_case
def test_loglik_from_sufficient_statistics_matches_scipy(distribution, arguments, trial_count, reference):
    responses, trial_counts = sample_responses(distribution, arguments, trial_count, 30)
    statistics = distribution.compute_statistics(np.zeros(30, int), 1, responses, trial_counts)
    arguments = [np.array(argument) for argument in arguments]
    log_density = reference.logpmf if distribution.is_discrete else reference.logpdf
    expected = log_density(responses).sum() - distribution.compute_loglik_constants(responses, trial_counts).sum()
    assert distribution.compute_loglik(arguments, statistics).sum() == pytest.approx(expected)
    factors = distribution.factorize_loglik(arguments, statistics)
    assert sum(left @ right for left, right in factors) == pytest.approx(expected)


@for_each_case
def test_score_and_information_match_finite_differences(distribution, arguments, trial_count, reference):
    """The Fisher information is minus the second derivative of the log likelihood at the expected statistics."""
    responses, trial_counts = sample_responses(distribution, arguments, trial_count, 30)
    pools, step = np.zeros(30, int), 1e-4
    by_row = [np.tile(argument, (30, 1)).squeeze() for argument in arguments]
    observed = distribution.compute_statistics(pools, 1, responses, trial_counts)
    expected = distribution.compute_expected_statistics(pools, 1, by_row, trial_counts)
    arguments = [np.array(argument) for argument in arguments]

    def compute_shifted_logliks(index, statistics):
        shifted = [
            [*arguments[:index], arguments[index] + shift, *arguments[index + 1 :]] for shift in (-step, 0, step)
        ]
        return [distribution.compute_loglik(point, statistics) for point in shifted]

    axes = (Axis("state", len(arguments[0])),)
    operands = [[make_constant(array, axes) for array in arrays] for arrays in (arguments, observed)]
    for index, pair in enumerate(distribution.build_score_and_information(*operands, axes)):
        score, information = map(evaluate_constant, pair)
        low, _, high = compute_shifted_logliks(index, observed)
        assert score == pytest.approx((high - low) / (2 * step), rel=1e-4, abs=1e-4)
        low, middle, high = compute_shifted_logliks(index, expected)
        assert information == pytest.approx((2 * middle - low - high) / step**2, rel=1e-4)
