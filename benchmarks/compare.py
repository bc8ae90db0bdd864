"""Times cogspec against memo and JAX on simulated data, and checks that their answers agree.

    python3.12 -m venv benchmarks/peers/.venv
    benchmarks/peers/.venv/bin/pip install -r benchmarks/peers/requirements.txt
    python benchmarks/compare.py --peer-python benchmarks/peers/.venv/bin/python [WORKLOAD...]

Each run is a fresh process. The ratio is the peer's time over cogspec's, so cogspec is slower where it is below 1.
"""

import argparse
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
from case import format_csv
from numpy.random import Generator

import cogspec

PEERS_DIRECTORY = Path(__file__).resolve().parent / "peers"
SUBJECT_COUNT = 200
PROBABILITY_TOLERANCE = 1e-9
LOG_LIKELIHOOD_TOLERANCE = 1e-3 * SUBJECT_COUNT


class Workload(NamedTuple):
    write_inputs: Callable[[Path, Generator], None]
    is_fit: bool = False  # a fit is timed as a whole process, and its answer is the total log likelihood


class Measurement(NamedTuple):
    seconds: float
    answer: np.ndarray


def write_sweep_inputs(directory: Path, rng: Generator) -> None:
    """Write the testimony model and 100,000 points of its seven parameters. A warm call is timed."""
    shutil.copy(PEERS_DIRECTORY / "testimony.cog", directory)
    np.save(directory / "points.npy", rng.uniform(0.01, 0.99, (100_000, 7)))


def write_fit_each_inputs(directory: Path, rng: Generator) -> None:
    """Write a fit of rho, tau and kappa for each subject, who makes 20 choices in each of twelve conditions."""
    model = (PEERS_DIRECTORY / "testimony.cog").read_text("utf-8")
    model = re.sub(r"param (gamma|epsilon|delta|eta)\b", r"let \1", model)
    rho, tau, kappa = ([0.91, 0.91, 0.74] + rng.uniform(-0.15, 0.05, (SUBJECT_COUNT, 3))).T
    predict = cogspec.loads(model).function("choice")
    counts = rng.binomial(20, predict(rho=rho, tau=tau, kappa=kappa))
    cells = itertools.product(
        range(1, SUBJECT_COUNT + 1), (1, 2), ("knowledgeable", "naive"), ("prior", "causal", "generalization")
    )
    rows = [(*cell, 20, count) for cell, count in zip(cells, counts.flat, strict=True)]
    header = ["subject", "experiment", "condition", "phase", "n", "endorsed"]
    (directory / "people.csv").write_text(format_csv(header, rows))
    fit = 'table people = "people.csv"\nfit each = people.endorsed ~ binomial(people.n, choice) by people.subject\n'
    (directory / "fit.cog").write_text(model + fit)


def write_learners_inputs(directory: Path, rng: Generator) -> None:
    """Write delta-rule learners' choices on a two-armed bandit whose better arm changes every 30 of 300 trials."""
    shutil.copy(PEERS_DIRECTORY / "learners.cog", directory / "fit.cog")
    subjects = np.arange(SUBJECT_COUNT)
    alpha, beta = rng.uniform([0.1, 2], [0.6, 8], (SUBJECT_COUNT, 2)).T
    values = np.full((2, SUBJECT_COUNT), 0.5)
    choices, rewards = np.zeros((2, SUBJECT_COUNT, 300), int)
    for trial in range(300):
        choices[:, trial] = arms = rng.binomial(1, 1 / (1 + np.exp(beta * (values[0] - values[1]))))
        rewards[:, trial] = rng.binomial(1, np.where(arms == trial // 30 % 2, 0.75, 0.25))
        values[arms, subjects] += alpha * (rewards[:, trial] - values[arms, subjects])
    rows = zip(subjects.repeat(300) + 1, choices.ravel() + 1, rewards.ravel(), strict=True)
    (directory / "trials.csv").write_text(format_csv(["subject", "choice", "reward"], rows))


def write_rsa_inputs(directory: Path, rng: Generator) -> None:
    """Write five values of beta for a listener at depth 10, over 300 referents. The fastest call is timed."""
    np.save(directory / "betas.npy", rng.uniform(0.5, 3, 5))


def write_filtering_inputs(directory: Path, rng: Generator) -> None:
    """Write 1,000 outcomes of a hidden Markov model. Compilation and filtering are timed, and imports are not."""
    is_good = rng.binomial(1, 0.1, 1000).cumsum() % 2
    outcomes = rng.binomial(1, np.where(is_good, 0.8, 0.2))
    (directory / "outcomes.csv").write_text(format_csv(["trial", "outcome"], enumerate(outcomes, 1)))


WORKLOADS = {
    "sweep": Workload(write_sweep_inputs),
    "fit_each": Workload(write_fit_each_inputs, is_fit=True),
    "learners": Workload(write_learners_inputs, is_fit=True),
    "rsa": Workload(write_rsa_inputs),
    "filtering": Workload(write_filtering_inputs),
}


def run_process(command: list[str | Path], directory: Path) -> tuple[float, str]:
    """Run `command` in `directory`, and return its wall-clock seconds and standard output."""
    start = perf_counter()
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} exited with status {process.returncode}:\n{process.stderr}")
    return perf_counter() - start, process.stdout


def measure_script(python: str | Path, script: str, name: str, directory: Path) -> Measurement:
    process_seconds, _ = run_process([python, PEERS_DIRECTORY / script, name], directory)
    with np.load(directory / "result.npz") as result:
        return Measurement(process_seconds if WORKLOADS[name].is_fit else float(result["seconds"]), result["answer"])


def measure_cogspec(name: str, directory: Path) -> Measurement:
    if not WORKLOADS[name].is_fit:
        return measure_script(sys.executable, "with_cogspec.py", name, directory)
    command = [sys.executable, "-m", "cogspec", "run", "fit.cog", "--only", "each", "--format", "json"]
    seconds, output = run_process(command, directory)
    return Measurement(seconds, np.sum([row["loglik"] for row in json.loads(output)["results"]["each"]]))


def compare_workload(name: str, peer_python: Path, seed: int, repeat_count: int) -> bool:
    """Print the minimum times of `repeat_count` runs of workload `name`, and return whether the answers agree."""
    workload = WORKLOADS[name]
    peer_times, cogspec_times, differences = [], [], []
    with tempfile.TemporaryDirectory() as path:
        directory = Path(path)
        workload.write_inputs(directory, np.random.default_rng(seed))
        for _ in range(repeat_count):
            expected = measure_script(peer_python, "with_memo.py", name, directory)
            actual = measure_cogspec(name, directory)
            peer_times.append(expected.seconds)
            cogspec_times.append(actual.seconds)
            is_same_shape = actual.answer.shape == expected.answer.shape
            differences.append(np.abs(actual.answer - expected.answer).max() if is_same_shape else np.inf)
    tolerance = LOG_LIKELIHOOD_TOLERANCE if workload.is_fit else PROBABILITY_TOLERANCE
    peer_seconds, cogspec_seconds, difference = min(peer_times), min(cogspec_times), np.max(differences)
    is_within_tolerance = bool(difference <= tolerance)
    print(
        f"{name:<10}{peer_seconds:>12.4f}{cogspec_seconds:>13.4f}{peer_seconds / cogspec_seconds:>14.2f}"
        f"{difference:>12.1e}  {'agree' if is_within_tolerance else f'DISAGREE (tolerance {tolerance:g})'}",
        flush=True,
    )
    return is_within_tolerance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: all")
    parser.add_argument("--peer-python", required=True, help="an interpreter with peers/requirements.txt installed")
    parser.add_argument("--seed", type=int, default=0, help="seed of the simulated data (default: 0)")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the minimum time of (default: 3)")
    arguments = parser.parse_args()
    if not (executable := shutil.which(arguments.peer_python)):
        parser.error(f"--peer-python {arguments.peer_python} is not an executable")
    if arguments.repeats < 1 or arguments.seed < 0:
        parser.error("--repeats must be at least 1, and --seed at least 0")
    peer_python = Path(executable).absolute()  # resolving the symbolic link would bypass the virtual environment
    print(f"{'workload':<10}{'peer (s)':>12}{'cogspec (s)':>13}{'peer/cogspec':>14}{'difference':>12}  answers")
    names = arguments.workloads or WORKLOADS
    agreements = [compare_workload(name, peer_python, arguments.seed, arguments.repeats) for name in names]
    sys.exit(0 if all(agreements) else 1)


if __name__ == "__main__":
    main()
