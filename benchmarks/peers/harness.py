"""Timing and output for a contestant's process, whose working directory holds the workload's input files."""

import sys
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np

type Measurement = tuple[float, Any]  # seconds and answer


def time_call(function: Callable[..., Any], *arguments: Any) -> Measurement:
    start = perf_counter()
    answer = np.asarray(function(*arguments))  # the conversion blocks on JAX's asynchronous dispatch
    return perf_counter() - start, answer


def time_fastest_call(function: Callable[[Any], Any], arguments: Iterable[Any]) -> Measurement:
    """Call `function` on each of `arguments`, and return the minimum time and all the answers."""
    times, answers = zip(*(time_call(function, argument) for argument in arguments), strict=True)
    return min(times), answers


def time_sweep(predict: Callable[[np.ndarray], Any]) -> Measurement:
    """Return the minimum time of four calls of `predict` on points.npy, and the last answer."""
    seconds, answers = time_fastest_call(predict, [np.load("points.npy")] * 4)
    return seconds, answers[-1]


def run_workload(**workloads: Callable[[], Measurement]) -> None:
    """Run the entry of `workloads` that the command line names, and write its measurement to result.npz."""
    seconds, answer = workloads[sys.argv[1]]()
    np.savez("result.npz", seconds=seconds, answer=answer)
