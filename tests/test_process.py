"""Signals, closed streams, and the interpreter's global settings under calls from threads."""

import csv
import gc
import os
import select
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest

import cogspec

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and a shell")

COMMAND = [sys.executable, "-m", "cogspec"]
MODEL = """param w = 0.5
factor k in 1..3
var C ~ bernoulli(w / k)
query q = P(C)
table d = "d.csv"
fit f = d.y ~ bernoulli(w)
"""

# Prints a line once the workers have returned results, and then keeps them busy.
WORKER_SCRIPT = """
import runpy, sys
from cogspec.analysis.fitting.progress import Progress
Progress.advance = lambda self, count: print("working", flush=True)
if sys.argv[1] == "python":
    import cogspec
    from cogspec.cli.commands.examples import list_shipped_specs
    cogspec.load(list_shipped_specs()["testimony_fit"]).using(jobs=2).recover("full", times=5000)
sys.argv[1:] = ["recover", "testimony_fit", "full", "--times", "5000", "--jobs", "2"]
runpy.run_module("cogspec", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def model_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.cog").write_text(MODEL)
    (tmp_path / "d.csv").write_text('y\n"1"\n0\n')


@pytest.mark.parametrize(
    ("interface", "signal_number", "expected_status"),
    [("command", signal.SIGTERM, 143), ("python", signal.SIGTERM, -signal.SIGTERM)],
)
def test_workers_exit_with_their_parent(interface, signal_number, expected_status):
    command = [sys.executable, "-c", WORKER_SCRIPT, interface]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert select.select([process.stdout], [], [], 120)[0]
            process.send_signal(signal_number)
            _, errors = process.communicate(timeout=30)  # returns once no worker holds the pipes
        finally:
            process.kill()
    assert process.returncode == expected_status and b"Traceback" not in errors


def test_ctrl_c_during_imports_gives_no_traceback():
    script = """
import os, runpy, signal, sys
def interrupt_import(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(interrupt_import)
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("cogspec", run_name="__main__")
"""
    process = subprocess.run([sys.executable, "-c", script, "run", "m.cog"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (130, "Interrupted.\n")


@pytest.mark.parametrize(
    ("arguments", "expected_status"),
    [("run m.cog >&-", 0), ("run absent.cog 2>&-", 2), ("m.cog <&-", 0), ("--help >&- 2>&-", 0)],
)
def test_closed_stream_gives_no_traceback(arguments, expected_status):
    process = subprocess.run(["sh", "-c", f'"$@" {arguments}', "sh", *COMMAND], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (expected_status, "", "")


@pytest.mark.parametrize("arguments", ["run m.cog", "run m.cog --format json", "plot m.cog q", "--help"])
def test_broken_pipe_exits_with_status_141(arguments):
    read_end, write_end = os.pipe()
    os.close(read_end)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    process = subprocess.run([*COMMAND, *arguments.split()], stdout=write_end, stderr=subprocess.PIPE, env=environment)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (141, b"")


def get_global_settings():
    return {
        "recursion limit": sys.getrecursionlimit(),
        "garbage collection": gc.isenabled(),
        "numpy errors": np.geterr(),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "rcParams": {name: matplotlib.rcParams[name] for name in ("svg.fonttype", "svg.hashsalt")},
        "standard error": (sys.stderr, os.fstat(2).st_ino),
        "environment": dict(os.environ),
        "CSV field limit": csv.field_size_limit(),
        "warning filters": list(warnings.filters),
    }


def test_overlapping_calls_restore_the_recursion_limit():
    expected, first_entered, second_entered = get_global_settings(), threading.Event(), threading.Event()

    def work_until_overlap():
        with cogspec.load("m.cog").locate_errors(None):
            first_entered.set()
            second_entered.wait(30)

    (thread := threading.Thread(target=work_until_overlap)).start()
    first_entered.wait(30)
    with cogspec.loads("").locate_errors(None):
        second_entered.set()
        thread.join()
        assert sys.getrecursionlimit() > expected["recursion limit"]
    actual = get_global_settings()
    assert all(actual[name] == expected[name] for name in ("recursion limit", "garbage collection"))


def test_calls_from_threads_leave_global_settings_unchanged():
    def render_outputs(_):
        spec = cogspec.load("m.cog")
        return (
            spec.run("q").values.tolist(),
            spec.plot("q")._repr_svg_(),
            spec.diagram().svg,
            spec.run("f").rows,
        )

    expected_output = render_outputs(0)  # third-party imports may add warning filters
    original_limit = csv.field_size_limit(12345)
    try:
        expected_settings = get_global_settings()
        with ThreadPoolExecutor(4) as executor:
            assert all(output == expected_output for output in executor.map(render_outputs, range(8)))
        assert get_global_settings() == expected_settings
    finally:
        csv.field_size_limit(original_limit)
