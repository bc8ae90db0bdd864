"""Plots, diagrams, exports, reports and packs, on simulated networks and data."""

import random

from case import Job, make_case


def make_network_job(size: int, *command: str) -> Job:
    """Return a network of `size` variables, each with two parents among the previous ten."""
    rng = random.Random(0)
    lines = [f"var X{n} ~ noisy_or(0.1)" for n in range(size)]
    lines += [f"X{cause} -> X{n} : 0.5" for n in range(2, size) for cause in rng.sample(range(max(n - 10, 0), n), 2)]
    return Job("\n".join(lines), command=command)


def make_chain_job(length: int) -> Job:
    spec = f"var X[t in 1..{length}] ~ noisy_or(0.1)\nX[t] -> X[t + 1] : 0.5 for t in 1..{length - 1}"
    return Job(spec, command=("graph",))


def make_ratings_job(row_count: int, *command: str) -> Job:
    rng = random.Random(0)
    lines = [f"{n // 20},{n % 5},{10 * (n % 5) + rng.gauss(0, 5):.1f}\n" for n in range(row_count)]
    spec = """
        param slope = 1 in 0..50
        param sd = 1 in 0.1..50
        table d = "d.csv"
        fit line = d.rating ~ normal(slope * d.k, sd)
        plot line by d.k
    """
    return Job(spec, {"d.csv": "".join(["subject,k,rating\n", *lines])}, command)


CASES = [
    make_case("graph of a chain", make_chain_job, 100, 100_000),
    make_case("export as SVG", make_network_job, 10, 250, "export", "-o", "out.svg"),
    make_case("export as BIF", make_network_job, 10, 2000, "export", "-o", "out.bif"),
    make_case("plot of a fit", make_ratings_job, 100, 100_000, "plot"),
    make_case("sweep", make_ratings_job, 20, 10_000, "sweep", "slope * d.k", "slope"),
    make_case("report", make_ratings_job, 100, 100_000, "report", "-o", "out.html"),
    make_case("pack", make_ratings_job, 100, 100_000, "pack", "-o", "out.zip"),
]
