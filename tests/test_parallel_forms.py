"""Each form of `fit` gives the same result in one process and on a cluster. All data are simulated."""

import numpy as np
import pandas
import pytest
from distributed import LocalCluster

import cogspec
from cogspec.analysis.fitting.optimization import batches
from cogspec.analysis.fitting.recovery import scheduler as refit_scheduler

DECLARATIONS = """use reinforcement
table d = "d.csv"
param rate = 0.3
param gain = 2 in 0..10
param scale = 1 in 0.2..5
param bias = 0.5 ~ beta(2, 2)
param p[c in 1..3] = 0.5
param weight[c in 1..3] = 1 / 3 ~ dirichlet(c: 1 for c in 1..3)
factor item in {low, high}
var lapse ~ bernoulli(rate)
let Q = delta_rule(d, {0, 1}, d.choice, d.reward, rate)
let policy = logistic(gain * (Q[1] - Q[0]))
"""
ENVIRONMENT = "d.reward ~ bernoulli(0.2 + 0.6 * d.choice)"
FITS = {
    "responses": (f"d.choice ~ bernoulli(policy), d.rt ~ lognormal(d.choice * bias, scale), {ENVIRONMENT}", {}),
    "plate": ("d.choice ~ bernoulli(p[d.level])", {"folds": "subject"}),
    "prior": ("d.choice ~ bernoulli(bias) by d.subject", {"intervals": True, "folds": 2}),
    "simplex": ("d.level ~ categorical(c: weight[c] for c in 1..3)", {"intervals": True}),
    "shared": ("d.rt ~ gamma(gain + 1, scale) by d.subject shared gain", {}),
    "student_t": ("d.rt ~ student_t(4, gain, scale)", {}),
    "exponential": ("d.rt ~ exponential(scale)", {}),
    "beta": ("d.slider ~ beta(gain + 1, scale)", {}),
    "poisson": ("d.level ~ poisson(scale) by d.subject", {}),
    "ordinal": ("d.level ~ ordinal(rate * d.rt, 0, scale)", {}),
    "wide_mixture": ("d[item] ~ if lapse then normal(0, 5) else normal(0, scale)", {}),
}


@pytest.fixture(scope="module")
def scheduler():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, silence_logs=50, **options) as cluster:
        yield cluster.scheduler_address


def load_spec(fit):
    rng, size = np.random.default_rng(0), 60
    columns = {"subject": np.arange(size) // 30, "level": rng.integers(1, 4, size), "slider": rng.beta(3, 2, size)}
    columns |= {name: rng.integers(0, 2, size) for name in ("choice", "reward")}
    columns |= {"rt": rng.gamma(3, 0.5, size), "low": rng.standard_t(2, size), "high": rng.standard_t(2, size)}
    return cogspec.loads(f"{DECLARATIONS}fit f = {fit}", tables={"d": pandas.DataFrame(columns)})


@pytest.mark.parametrize("form", FITS)
def test_fit_on_a_cluster_equals_the_serial_result(scheduler, form):
    fit, options = FITS[form]
    spec = load_spec(fit).using(**options)
    assert spec.using(scheduler=scheduler).run("f").rows == spec.run("f").rows


def test_closed_loop_recovery_in_parallel_equals_the_serial_result(scheduler, monkeypatch):
    monkeypatch.setattr(batches, "_MAX_BATCH_WORK", 50_000)
    spec = load_spec(f"d.choice ~ bernoulli(policy), {ENVIRONMENT} by d.subject")
    serial, *parallel = (
        spec.using(**options).recover("f", times=2, estimates=True)["estimates"].rows
        for options in ({}, {"jobs": 2}, {"scheduler": scheduler})
    )
    assert parallel == [serial, serial]


@pytest.mark.parametrize(
    "statements",
    [
        f"d.choice ~ bernoulli(policy), {ENVIRONMENT}\nfit rival = d.choice ~ bernoulli(bias), {ENVIRONMENT}",
        "d.choice ~ bernoulli(p[d.level])\nfit rival = d.choice ~ bernoulli(bias)",
    ],
    ids=["closed loop", "open loop"],
)
def test_refits_on_workers_equal_the_serial_result(scheduler, monkeypatch, statements):
    monkeypatch.setattr(refit_scheduler, "_MIN_DISTRIBUTED_RESPONSES", 0)
    monkeypatch.setattr(refit_scheduler, "_MIN_CLUSTER_TASK_COUNT", 2)
    monkeypatch.setattr(refit_scheduler, "_MAX_WAVE_RESPONSES", 500)
    serial, parallel = (
        load_spec(statements).using(**options).recover("f", "rival", times=3, estimates=True)
        for options in ({}, {"scheduler": scheduler})
    )
    assert [parallel[name].rows for name in ("estimates", "confusion")] == [
        serial[name].rows for name in ("estimates", "confusion")
    ]


def test_posterior_recovery_on_workers_equals_the_serial_result():
    spec = load_spec("d.choice ~ bernoulli(bias)\nposterior pooled = f")
    serial, parallel = (spec.using(jobs=jobs).recover("pooled", times=3)["recovery"].rows for jobs in (1, 2))
    assert parallel == serial
