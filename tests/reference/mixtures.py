"""The calibration of `estimate` on large `crp` mixtures. From tests/: `python -m reference.mixtures 40`.

The items take a few distinct values, so the sum over partitions is a recurrence on the counts of those values.
"""

import argparse
import math
import random

import numpy as np
from scipy.special import betaln, gammaln

import cogspec


def compute_shared_cluster_probability(counts, concentration, compute_log_marginal):
    """Return the probability that an item with the first value and one with the last are in one cluster.

    `compute_log_marginal` takes the counts of the values in a cluster, along the first dimension. The weight of all
    partitions is a coefficient of the exponential of the clusters' generating function.
    """
    members = np.indices([count + 1 for count in counts])
    sizes = members.sum(0)
    log_weights = gammaln(sizes.clip(1)) + compute_log_marginal(members) - gammaln(members + 1).sum(0)
    weights, totals = concentration * np.exp(log_weights) * (sizes > 0), np.zeros(sizes.shape)
    for index in np.ndindex(sizes.shape):
        box = tuple(slice(count + 1) for count in index)
        totals[index] = (sizes[box] * weights[box] * np.flip(totals[box])).sum() / sum(index) if any(index) else 1
    shares = members[0] / counts[0] * members[-1] / counts[-1]
    return (shares * weights * np.flip(totals)).sum() / totals[tuple(counts)]


def generate_mixture(seed, max_count=20):
    """Return a spec whose `q` is such a probability, and its exact value. An odd `seed` gives binary data."""
    rng = random.Random(seed)
    concentration = rng.choice([0.5, 1, 2])
    if seed % 2:
        values, counts = [0, 1], [rng.randint(max_count, 5 * max_count // 2) for _ in range(2)]
        shape = rng.choice([0.3, 1, 3])
        prior, likelihood = f"beta({shape}, {shape})", "bernoulli(center[z[i]])"

        def compute_log_marginal(members):
            return betaln(members[0] + shape, members[1] + shape) - betaln(shape, shape)
    else:
        gap = rng.choice([1.5, 2.5, 3.5])
        values, counts = [gap, 0, -gap, gap / 2], [rng.randint(max_count // 2, max_count) for _ in range(3)] + [1]
        prior, likelihood = "normal(0, 4)", "normal(center[z[i]], 1)"

        def compute_log_marginal(members):
            precisions = 1 / 16 + members.sum(0)  # factors that are the same for every partition are omitted
            return (np.tensordot(values, members, 1) ** 2 / precisions - np.log(16 * precisions)) / 2

    data = np.repeat(values, counts).tolist()
    text = f"""
        set items = 1..{len(data)}
        var z[i in items] ~ crp({concentration})
        var center[c in items] ~ {prior}
        var y[i in items] ~ {likelihood}
        estimate q = P(z[1] = z[{len(data)}] | {", ".join(f"y[{i}] = {value}" for i, value in enumerate(data, 1))})
    """
    return text, compute_shared_cluster_probability(counts, concentration, compute_log_marginal)


def main():
    parser = argparse.ArgumentParser(prog="python -m reference.mixtures", description=__doc__)
    parser.add_argument("count", type=int, help="the number of specs")
    scores = []
    for seed in range(parser.parse_args().count):
        text, expected = generate_mixture(seed)
        [row] = cogspec.loads(text).using(seed=seed).run("q").rows
        scores.append((row["value"] - expected) / row["se"])
        print(f"seed {seed}: {expected:.4f}, z = {scores[-1]:.2f}", flush=True)
    coverage, rms = np.mean(np.abs(scores) < 2), math.sqrt(np.mean(np.square(scores)))
    print(f"within 2 se: {coverage:.0%}; mean z: {np.mean(scores):.2f}; root mean square: {rms:.2f}")


if __name__ == "__main__":
    main()
