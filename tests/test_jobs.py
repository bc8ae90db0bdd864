"""Bitwise equal results from processes and clusters, the progress bar, and interruption."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from distributed import Client, LocalCluster

import cogspec
from cogspec.analysis.fitting.optimization import batches
from cogspec.cli.commands.examples import list_shipped_specs

SPEC = """use "parts/data.cog"
param a = 0.5
param b = 0.5
fit pooled = d.x ~ binomial(10, a)
fit each = d.k ~ binomial(10, (a with pooled) / 2 + a * b^d.x / 2) by d.who
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    """A spec whose files are deleted before any worker starts, and whose runs are split into many batches."""
    monkeypatch.setattr(batches, "_MAX_BATCH_WORK", 20_000)
    (parts := tmp_path / "parts").mkdir()
    (parts / "data.cog").write_text('table d = "d.csv"')
    rows = [f"{participant},{x},{8 - x - participant * x % 3}\n" for participant in range(4) for x in range(4)]
    (parts / "d.csv").write_text("who,x,k\n" + "".join(rows))
    loaded = cogspec.loads(SPEC, folder=tmp_path)
    loaded.run("pooled")
    shutil.rmtree(parts)
    return loaded.using(folds=2)


def test_jobs_do_not_change_results(spec):
    assert spec.using(jobs=2).run("each").rows == spec.run("each").rows


def test_cluster_survives_worker_loss(spec):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster, set_as_default=False) as client:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        workers = [subprocess.Popen([*command, "--name", f"w{index}"], stderr=subprocess.DEVNULL) for index in (0, 1)]
        finished = threading.Event()

        def kill_busy_worker():
            while not finished.wait(0.001):
                if any(
                    worker.name == "w0" and worker.processing for worker in list(cluster.scheduler.workers.values())
                ):
                    return workers[0].kill()
            return None

        try:
            client.wait_for_workers(2, timeout=60)
            threading.Thread(target=kill_busy_worker).start()
            rows = spec.using(scheduler=cluster.scheduler_address).run("each").rows
            assert workers[0].poll() is not None and workers[1].poll() is None
        finally:
            finished.set()
            for worker in workers:
                worker.kill()
                worker.wait()
    assert rows == spec.run("each").rows


def test_unreachable_scheduler_reports_one_error(spec, monkeypatch):
    monkeypatch.setattr("cogspec.analysis.fitting.optimization.executors._CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        with pytest.raises(cogspec.SpecError, match="no Dask scheduler answers") as exc_info:
            spec.using(scheduler=f"tcp://127.0.0.1:{reserved_socket.getsockname()[1]}").run_all()
    assert not exc_info.value.diagnostics


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_bar_appears_and_sigint_stops_workers():
    controller, terminal = os.openpty()
    arguments = ["recover", str(list_shipped_specs()["testimony_fit"]), "full", "--times", "5000", "--jobs", "2"]
    process = subprocess.Popen(
        [sys.executable, "-m", "cogspec", *arguments],
        stdout=subprocess.PIPE,
        stderr=terminal,
        start_new_session=True,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    output = b""
    try:
        while b" runs" not in output:
            output += os.read(controller, 4096)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60)[0] == b""  # the workers hold the pipe too, so they have exited
        time.sleep(0.1)
        output += os.read(controller, 65536)
    finally:
        process.kill()
        os.close(controller)
    assert process.returncode == 130 and b"Interrupted." in output and b"Traceback" not in output
