"""Times `spec.function` on the testimony model's twelve conditions, against the same model factored in numpy.

python benchmarks/sweep.py
"""

import timeit
import tracemalloc
from functools import partial
from importlib.resources import files

import numpy as np

import cogspec

DEMONSTRATIONS = [((2, 6), (2, 3)), ((0, 6), (6, 6))]  # (successes, trials) of blocks A and B, by experiment


def predict_with_numpy(rho, gamma, kappa, tau, epsilon, eta, delta):
    """Return the choice probabilities. The blocks are conditionally independent given the informant's two traits."""
    traits = [(expert, aware) for expert in (0, 1) for aware in (0, 1)]
    priors = [(kappa if expert else 1 - kappa) * (eta if aware else 1 - eta) for expert, aware in traits]
    works = (1 - rho, rho)

    def iterate_block_terms(endorsed, sure, demonstration=(0, 0)):
        """Yield, for each pair of traits, the probability of the evidence, and its joint with the block's success."""
        successes, trial_count = demonstration
        before = [
            p * w**successes * (1 - w) ** (trial_count - successes)
            for p, w in zip((1 - gamma, gamma), works, strict=True)
        ]
        for expert, aware in traits:
            knows = tau if expert else 1 - tau
            if_known = (1 - delta if sure else delta) if aware else 0.5
            guess = (1 - knows) * (1 - if_known) / 2
            said = [guess + knows * if_known * (1 - epsilon if good == endorsed else epsilon) for good in (0, 1)]
            poor, good = before[0] * said[0], before[1] * said[1]
            yield poor + good, poor * works[0] + good * works[1]

    def compute_choice_probability(weights, x, y):
        first = sum(weight * a[1] * b[0] for weight, a, b in zip(weights, x, y, strict=True))
        return first / (first + sum(weight * a[0] * b[1] for weight, a, b in zip(weights, x, y, strict=True)))

    new, conditions = (list(iterate_block_terms(1, 1)), list(iterate_block_terms(0, 1))), []
    for shown_a, shown_b in DEMONSTRATIONS:
        for sure in (1, 0):
            a, b = list(iterate_block_terms(1, sure, shown_a)), list(iterate_block_terms(0, sure, shown_b))
            later = [prior * x[0] * y[0] for prior, x, y in zip(priors, a, b, strict=True)]
            conditions += [
                compute_choice_probability(
                    priors, list(iterate_block_terms(1, sure)), list(iterate_block_terms(0, sure))
                ),
                compute_choice_probability(priors, a, b),
                compute_choice_probability(later, *new),
            ]
    return np.stack(conditions, axis=-1)


def measure_seconds(call) -> float:
    return min(timeit.repeat(call, number=1, repeat=15))


def main() -> None:
    spec = cogspec.load(str(files("cogspec.specs") / "testimony.cog"))
    predict = spec.function("choice")
    print(f"{'points':>9} {'cogspec ms':>11} {'numpy ms':>11} {'ratio':>6} {'MB beyond the output':>21}")
    for count in (1, 100, 100_000, 1_000_000):
        draws = np.random.default_rng(count).uniform(0.05, 0.95, (len(spec.parameters), count))
        points = dict(zip(spec.parameters, draws, strict=True))
        np.testing.assert_allclose(predict(**points), predict_with_numpy(**points), rtol=1e-10)
        tracemalloc.start()
        extra = -predict(**points).nbytes + tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        cogspec_seconds, numpy_seconds = (
            measure_seconds(partial(predict, **points)),
            measure_seconds(partial(predict_with_numpy, **points)),
        )
        print(
            f"{count:9,} {cogspec_seconds * 1e3:11.2f} {numpy_seconds * 1e3:11.2f} "
            f"{numpy_seconds / cogspec_seconds:6.1f} {extra / 1e6:21.1f}"
        )


if __name__ == "__main__":
    main()
