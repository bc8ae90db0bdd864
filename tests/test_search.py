"""The local optimizer, on simulated data, against analytic optima and SciPy's L-BFGS-B."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.optimize import minimize

from cogspec.analysis.fitting.optimization.optimizer import maximize_loglik


def evaluate_with_jacobian(model, points):
    """Return the predictions (m, cells) of `model` and their Jacobian (m, k, cells), by complex steps."""
    perturbed = points[:, None] + 1e-40j * np.eye(points.shape[1])
    values = model(*np.moveaxis(perturbed, -1, 0)[..., None])
    return model(*points.T[..., None]), values.imag * 1e40


def compute_information(jacobian, weights):
    return (jacobian[:, :, None] * jacobian[:, None] * weights[:, None, None]).sum(-1)


def make_binomial_objective(model, successes, trial_count):
    """Nothing is clipped, so the information is infinite or NaN where a probability is 0 or 1."""
    successes = np.asarray(successes)

    def evaluate_loglik(points, run_indices):
        p, jacobian = evaluate_with_jacobian(model, points)
        success_counts = successes[run_indices] if successes.ndim == 2 else successes
        failure_counts = trial_count - success_counts
        loglik = np.where(success_counts > 0, success_counts * np.log(p), 0) + np.where(
            failure_counts > 0, failure_counts * np.log1p(-p), 0
        )
        derivative = np.where(success_counts > 0, success_counts / p, 0) - np.where(
            failure_counts > 0, failure_counts / (1 - p), 0
        )
        return (
            loglik.sum(1),
            (jacobian * derivative[:, None]).sum(-1),
            compute_information(jacobian, trial_count / (p * (1 - p))),
        )

    return evaluate_loglik


def make_normal_objective(model, responses, sd=None):
    """Unless it is given, the sd is the last parameter."""

    def evaluate_loglik(points, run_indices):
        mean, jacobian = evaluate_with_jacobian(model if sd else lambda *values: model(*values[:-1]), points)
        scale = np.full((len(points), 1), sd) if sd else points[:, -1:]
        z = (responses - mean) / scale
        score, information = (
            (jacobian * (z / scale)[:, None]).sum(-1),
            compute_information(jacobian, scale**-2),
        )
        if not sd:
            score[:, -1] = ((z**2 - 1) / scale).sum(1)
            information[:, -1, -1] = 2 * len(responses) / scale[:, 0] ** 2
        return -(z**2 / 2 + np.log(scale)).sum(1), score, information

    return evaluate_loglik


@dataclass
class Problem:
    objective: object
    low: np.ndarray
    high: np.ndarray

    def sample_starts(self, count):
        return self.low + (self.high - self.low) * np.random.default_rng(1).random((count, len(self.low)))

    def optimize_from(self, starts):
        return maximize_loglik(self.objective, starts, self.low, self.high)

    def maximize_with_scipy(self, count):
        width = self.high - self.low

        def compute_loss(unit):
            loglik, score, _ = self.objective((self.low + width * unit)[None], np.zeros(1, int))
            return -loglik[0], -score[0] * width

        box = [(1e-9, 1 - 1e-9)] * len(width)
        with np.errstate(all="ignore"):
            runs = [
                minimize(compute_loss, start, jac=True, method="L-BFGS-B", bounds=box, options={"ftol": 1e-13})
                for start in (self.sample_starts(count) - self.low) / width
            ]
        return -np.nanmin([run.fun for run in runs])


def make_noisy_or_problem(rng):
    causes = rng.integers(0, 2, (3, 12))

    def predict_responses(base, u, v, w):
        return 1 - (1 - base) * (1 - u * causes[0]) * (1 - v * causes[1]) * (1 - w * causes[2])

    truth = rng.choice([0, 0.05, 0.3, 0.7, 1], 4, p=[0.25, 0.2, 0.25, 0.2, 0.1])
    return Problem(
        make_binomial_objective(predict_responses, rng.binomial(15, predict_responses(*truth)), 15),
        np.zeros(4),
        np.ones(4),
    )


def make_hidden_preventer_problem(rng):
    """The posterior is 0/0 on some bounds, and the four parameters are barely identified."""
    present, absent = np.array([(i, j) for i in range(3) for j in range(3)]).T

    def predict_responses(w, b, f, s):
        free, blocked = b + (1 - b) * w, b + (1 - b) * w * (1 - s)
        weights = [prior * p**present * (1 - p) ** absent for prior, p in ((1 - f, free), (f, blocked))]
        return (weights[0] * free + weights[1] * blocked) / sum(weights)

    successes = rng.binomial(30, predict_responses(*rng.uniform(0.1, 0.9, 4)))
    return Problem(make_binomial_objective(predict_responses, successes, 30), np.zeros(4), np.ones(4))


def make_psychometric_problem(rng):
    """Single trials, with parameters whose scales differ by 1e4."""
    level = rng.uniform(0, 1000, 80)

    def predict_responses(threshold, slope, lapse):
        return lapse / 2 + (1 - lapse) / (1 + np.exp(-slope * (level - threshold)))

    successes = rng.binomial(1, predict_responses(rng.uniform(300, 700), 0.01, rng.choice([0, 0.2])))
    return Problem(make_binomial_objective(predict_responses, successes, 1), np.zeros(3), np.array([1000, 0.03, 0.5]))


def make_forgetting_problem(rng):
    delay = np.linspace(0, 5, 25)

    def predict_responses(floor, height, rate):
        return floor + height * np.exp(-rate * delay)

    responses = rng.normal(predict_responses(rng.choice([-5, 20]), 60, rng.uniform(0.3, 2)), rng.choice([0.5, 10]))
    return Problem(make_normal_objective(predict_responses, responses), np.zeros(4), np.array([100, 100, 5, 1000]))


def make_misspecified_problem(rng):
    """The residuals are large, so the expected information is far from the curvature."""
    x = np.linspace(0.1, 1, 10)
    objective = make_normal_objective(lambda a, b: np.exp(a * x) + np.exp(b * x**2), rng.normal(2, 6, 10), sd=1.0)
    return Problem(objective, np.full(2, -3.0), np.full(2, 3.0))


def make_ridge_problem(rng):
    """Only the product of the first two parameters matters."""
    dose = np.linspace(0, 1, 6)

    def predict_responses(a, b, base):
        return base + (1 - base) * a * b * dose

    successes = rng.binomial(40, predict_responses(*rng.uniform(0.1, 0.9, 3)))
    return Problem(make_binomial_objective(predict_responses, successes, 40), np.zeros(3), np.ones(3))


PROBLEM_FACTORIES = [
    make_noisy_or_problem,
    make_hidden_preventer_problem,
    make_psychometric_problem,
    make_forgetting_problem,
    make_misspecified_problem,
    make_ridge_problem,
]


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("make_problem", PROBLEM_FACTORIES)
def test_optimizer_matches_scipy(make_problem, seed):
    problem = make_problem(np.random.default_rng(seed))
    result = problem.optimize_from(problem.sample_starts(8))
    best = result.loglik.argmax()
    assert result.loglik[best] >= problem.maximize_with_scipy(8) - 1e-6
    assert result.converged[best]
    assert ((problem.low <= result.points) & (result.points <= problem.high)).all()
    with np.errstate(all="ignore"):
        assert problem.objective(result.points, np.arange(8))[0] == pytest.approx(result.loglik)


@pytest.mark.parametrize("make_problem", PROBLEM_FACTORIES)
def test_run_is_independent_of_its_batch(make_problem):
    problem = make_problem(np.random.default_rng(0))
    starts = problem.sample_starts(5)
    batch_result = problem.optimize_from(starts)
    for i, start in enumerate(starts):
        single_result = problem.optimize_from(start[None])
        assert (single_result.points[0].tolist(), single_result.loglik[0]) == (
            batch_result.points[i].tolist(),
            batch_result.loglik[i],
        )


STARTS = np.array([[0.0], [1e-13], [0.2], [0.5], [0.9], [1.0]])


@pytest.mark.parametrize("link", [lambda x: x, lambda x: x**2, lambda x: x**4, np.sqrt])
@pytest.mark.parametrize(("successes", "optimum"), [(0, 0), (10, 1)])
def test_an_optimum_at_a_bound_is_reached_exactly(link, successes, optimum):
    result = maximize_loglik(make_binomial_objective(link, [successes], 10), STARTS, 0, 1)
    assert result.points.ravel().tolist() == [optimum] * len(STARTS)
    assert result.converged.all()


def test_an_optimum_just_inside_an_undefined_bound():
    result = maximize_loglik(make_binomial_objective(lambda p: p, [1], 10**6), STARTS, 0, 1)
    assert result.points == pytest.approx(1e-6, rel=1e-3)


def test_a_run_leaves_a_bound_where_the_information_is_infinite():
    """The log likelihood is 10 log(1 - p) + 11 log(1 + p) and a constant, with a maximum at 1/21."""
    objective = make_binomial_objective(
        lambda p: np.array([0, 0.5]) + p * np.array([1, 0.5]), [0, 11], np.array([10, 11])
    )
    assert maximize_loglik(objective, STARTS, 0, 1).points == pytest.approx(1 / 21, abs=1e-4)


def test_one_bound_is_reached_while_another_is_undefined():
    objective = make_binomial_objective(lambda p, q: p * p / p * np.array([1, 0]) + q * np.array([0, 1]), [0, 5], 5)
    result = maximize_loglik(objective, [[0.5, 0.5], [0.01, 0.99]], 0, 1)
    assert result.points[:, 1].tolist() == [1, 1]
    assert result.loglik == pytest.approx(0, abs=1e-7)
    assert result.converged.all()


def test_equal_bounds_fix_a_coordinate_even_where_its_score_is_infinite():
    objective = make_binomial_objective(lambda a, b: (np.sqrt(a) + b) / 2, [4], 10)

    def evaluate_infinite_score(points, run_indices):
        loglik, score, information = objective(points, run_indices)
        score[:, 0], information[:, 0], information[:, :, 0] = np.inf, np.nan, np.nan
        return loglik, score, information

    result = maximize_loglik(evaluate_infinite_score, [0.5, 0.5], [[0, 0], [0.25, 0]], [[0, 1], [0.25, 1]])
    assert result.points == pytest.approx(np.array([[0, 0.8], [0.25, 0.3]]), abs=1e-5)


def test_unused_parameter_keeps_its_initial_value():
    result = maximize_loglik(make_binomial_objective(lambda p, unused: p + 0 * unused, [3], 10), [[0.9, 0.4]], 0, 1)
    assert result.points[0] == pytest.approx([0.3, 0.4], abs=1e-5)
    assert result.converged[0]


def test_an_undefined_region_inside_the_box_is_avoided():
    """The sum of the two strengths is a probability, and its maximum likelihood value is 1."""
    model = make_binomial_objective(lambda a, b: a * np.array([1, 0, 1]) + b * np.array([0, 1, 1]), [8, 6, 10], 10)

    def evaluate_loglik(points, run_indices):
        loglik, score, information = model(points, run_indices)
        return np.where(points.sum(1) > 1, np.nan, loglik), score, information

    result = maximize_loglik(evaluate_loglik, [[0.1, 0.1], [0.2, 0.7], [0.8, 0.1]], 0, 1)
    assert result.points == pytest.approx(np.tile([0.6, 0.4], (3, 1)), abs=1e-3)


def test_failures_are_not_reported_as_converged():
    def evaluate_loglik(points, run_indices):
        """Run 0 is undefined everywhere, and run 1 has a score of the wrong sign."""
        loglik, score, information = make_binomial_objective(lambda p: p, [30], 100)(points, run_indices)
        return (
            np.where(run_indices == 0, np.nan, loglik),
            np.where(run_indices[:, None] == 1, -score, score),
            information,
        )

    result = maximize_loglik(evaluate_loglik, np.full((3, 1), 0.6), 0, 1)
    assert result.converged.tolist() == [False, False, True]
    assert result.loglik[0] == -np.inf


def test_converged_runs_leave_the_batch():
    successes = np.arange(21)[:, None]
    batches = []

    def evaluate_loglik(points, run_indices):
        batches.append(len(run_indices))
        return make_binomial_objective(lambda p: p, successes, 20)(points, run_indices)

    result = maximize_loglik(evaluate_loglik, np.full((21, 1), 0.5), 0, 1)
    assert result.points == pytest.approx(successes / 20, abs=1e-5)
    assert batches[:2] == [21, 20]  # one run starts at its optimum
    assert len(batches) < 20


def test_optimizer_accepts_zero_parameters():
    def evaluate_constant(points, run_indices):
        return np.full(len(points), -2.0), np.zeros((len(points), 0)), np.zeros((len(points), 0, 0))

    result = maximize_loglik(evaluate_constant, np.zeros((2, 0)), 0, 1)
    assert (result.loglik.tolist(), result.converged.tolist()) == ([-2, -2], [True, True])
