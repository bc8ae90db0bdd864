"""The workloads that use cogspec's Python interface. compare.py runs the fits through the command line."""

import numpy as np
from harness import Measurement, run_workload, time_call, time_fastest_call, time_sweep

import cogspec

PARAMETER_NAMES = ("rho", "gamma", "epsilon", "delta", "tau", "kappa", "eta")
RSA = """
param beta = 1 in 0..10
set items = 1..300
var referent ~ uniform(items)
var said[t in 0..10] ~ proportional(
  u: (referent % u = 0) * (if t = 0 then 1 else exp(beta * listener[t - 1, u, referent])) for u in items)
let listener[t in 0..10, u in items, r in items] = P(referent = r | said[t] = u)
query answer = listener[10, 2, 2]
"""
FILTERING = """
table d = "outcomes.csv"
set trials = 1..size(d)
var good[t in trials] ~ bernoulli(if t = 1 then 0.5 else if good[t - 1] then 0.9 else 0.1)
var win[t in trials] ~ bernoulli(if good[t] then 0.8 else 0.2)
let filtered[t in trials] = P(good[t] | all(win[k] = rows(d)[k].outcome for k in 1..t))
query answer = filtered
"""


def measure_sweep() -> Measurement:
    predict = cogspec.load("testimony.cog").function("choice")
    return time_sweep(lambda points: predict(**dict(zip(PARAMETER_NAMES, points.T, strict=True))))


def measure_rsa() -> Measurement:
    predict = cogspec.loads(RSA).function("answer")
    return time_fastest_call(lambda beta: predict(beta=beta)[0], np.load("betas.npy").tolist())


def measure_filtering() -> Measurement:
    return time_call(lambda: cogspec.loads(FILTERING).run("answer").values)


if __name__ == "__main__":
    cogspec.loads("var X ~ bernoulli(0.5)").ask("P(X)")  # lazy imports and the grammar load before timing starts
    run_workload(sweep=measure_sweep, rsa=measure_rsa, filtering=measure_filtering)
