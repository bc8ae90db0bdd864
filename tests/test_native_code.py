"""Native code for large kernels, and in threads and forked processes."""

import subprocess
import sys

import numpy as np
import pytest

import cogspec


@pytest.mark.parametrize("selector", ["t % 20", "t % 19 + (a > 0.5)"])
def test_selection_among_many_options_is_a_table_lookup(selector, monkeypatch):
    monkeypatch.setenv("COGSPEC_BACKEND", "llvm")
    arms = "\n".join(["0: 7", "1: a", *(f"{index}: k * a^{index}" for index in range(2, 20))])
    text = f"param a = 0.5\nfactor t in 0..49\nfactor k in 1..2\nquery q = cases({selector}) {{\n{arms}\n}}"
    points = np.linspace(0.1, 0.9, 6)
    indices = [[eval(selector, {"t": t, "a": a}) for t in range(50)] for a in points.tolist()]
    expected = [
        [{0: 7, 1: a}.get(index, k * a**index) for index in row for k in (1, 2)]
        for a, row in zip(points, indices, strict=True)
    ]
    np.testing.assert_allclose(cogspec.loads(text).function("q")(a=points), expected, rtol=1e-13)


def test_primitives_agree_once_they_are_called_instead_of_inlined(monkeypatch):
    monkeypatch.setenv("COGSPEC_BACKEND", "llvm")
    text = "param a = 0.5\nfactor j in 1..12\nfactor k in 1..12\nquery q = log(j + a * k)^a + exp(a * k / j) % 0.7"
    a, j, k = np.ix_([0.13, 0.71], range(1, 13), range(1, 13))
    expected = np.log(j + a * k) ** a + np.exp(a * k / j) % 0.7
    np.testing.assert_allclose(cogspec.loads(text).function("q")(a=a.ravel()), expected.reshape(2, -1), rtol=1e-11)


def test_kernel_runs_in_threads_and_in_a_forked_child():
    script = """
import cogspec, numpy, os
from concurrent.futures import ThreadPoolExecutor
text = "param a = 0.5\\nlet v[t in 0..1000] = if t = 0 then 0 else v[t - 1] + a\\nquery q = v[1000]"
def check_function(function, seed):
    points = numpy.random.default_rng(seed).random(20_001)
    assert numpy.allclose(function(a=points)[:, 0], 1000 * points)
shared = cogspec.loads(text).function("q")
list(ThreadPoolExecutor(4).map(check_function, [shared] * 8, range(8)))
if os.fork() == 0:
    check_function(shared, 0)
    check_function(cogspec.loads(text).function("q"), 0)
    print("child passed", flush=True)
    os._exit(0)
os.wait()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert process.stdout == "child passed\n", process.stderr


def test_sweep_reads_strided_arrays_and_rejects_points_out_of_bounds(monkeypatch):
    monkeypatch.setenv("COGSPEC_BACKEND", "llvm")
    function = cogspec.loads("param a = 0.5\nparam b = 1 in 0..3\nparam unread = 0.5\nquery q = a + b").function("q")
    points = np.random.default_rng(0).random((11, 3))
    unaligned = np.zeros(11, [("flag", "i1"), ("value", "f8")])
    unaligned["value"] = points[:, 1]
    for a, b in [(points[:, 0], points[::-1, 2]), (points[:, 0], unaligned["value"]), (0.25, points[:, 1])]:
        np.testing.assert_allclose(function(a=a, b=b)[:, 0], a + b, rtol=1e-15)
    points[[2, 10], 0], points[5, 1], points[7, 2] = [1.5, np.nan], -0.1, 2
    assert np.flatnonzero(np.isnan(function(a=points[:, 0], b=points[:, 1]))).tolist() == [2, 5, 10]
    assert np.flatnonzero(np.isnan(function(unread=points[:, 2]))).tolist() == [7]


def test_unknown_backend_name_is_an_error(monkeypatch):
    monkeypatch.setenv("COGSPEC_BACKEND", "lvm")
    with pytest.raises(cogspec.SpecError, match="must be `numpy` or `llvm`, not `lvm`"):
        cogspec.loads("param a = 0.5\nquery q = a").run("q")


def test_overflow_in_a_scan_does_not_select_a_branch(monkeypatch):
    monkeypatch.setenv("COGSPEC_BACKEND", "llvm")
    text = """
        param a = 2 in 1..1e9
        let v[t in 1..40] = if t = 1 then a else v[t - 1] * a
        query q = if abs(2 * v[40] - v[40]) > 1 then 1 else 2
    """
    assert cogspec.loads(text).function("q")(a=np.array([2, 1e9]))[:, 0].tolist() == [1, 1]
