"""Parallel execution of optimizer batches and posteriors, in local processes or on a Dask cluster."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from typing import Any

lazy from loky import get_reusable_executor

from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.batches import Batch
from cogspec.analysis.fitting.optimization.optimizer import OptimizationResult
from cogspec.analysis.fitting.options import Options
from cogspec.errors import ResourceLimitError, SpecError
from cogspec.ir.resource_limits import retain_freed_memory, room_to_work

_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 60
_PARENT_POLL_INTERVAL_SECONDS = 0.2
_OBJECTIVE_LOCK = threading.Lock()  # a worker's threads share its objectives, whose IR is built lazily


class WorkerPool:
    def __init__(self, options: Options, on_progress: Callable[[int], None]) -> None:
        self._options, self._on_progress = options, on_progress

    def map_batches(self, serialized_objective: bytes, batches: Sequence[Batch]) -> list[OptimizationResult]:
        """Optimize each of `batches`. `serialized_objective` is a pickled function that builds the objective."""
        calls = [(serialized_objective, batch) for batch in batches]
        return self.map_calls(_optimize_batch, calls, lambda result: len(result.loglik))

    def map_calls[T](
        self, function: Callable[..., T], calls: Iterable[tuple[object, ...]], count_progress: Callable[[T], int]
    ) -> list[T]:
        """Apply `function` to each tuple of arguments in `calls`. `count_progress` gives the work in a result."""
        is_local = self._options.scheduler is None
        with self._open_process_executor() if is_local else self._open_cluster_executor() as executor:
            futures = [executor.submit(_call_function, function, *arguments) for arguments in calls]
            for future in as_completed(futures):
                self._on_progress(count_progress(future.result()))
            return [future.result() for future in futures]

    def close_client(self) -> None:
        if client := vars(self).pop("_client", None):
            client.close()

    @contextmanager
    def _open_process_executor(self) -> Iterator[Executor]:
        executor = get_reusable_executor(self._options.jobs, initializer=_initialize_worker, initargs=(os.getpid(),))
        try:
            with _ignore_interrupts():  # workers inherit the handler until their initializer runs
                executor.submit(int)
            yield executor
        except BrokenExecutor:
            raise ResourceLimitError(
                None, "a worker process died, perhaps for lack of memory", "Use fewer jobs."
            ) from None
        except BaseException:
            executor.shutdown(kill_workers=True)
            raise

    @contextmanager
    def _open_cluster_executor(self) -> Iterator[Executor]:
        """Yield a Dask executor. Its scheduler reassigns the batches of a lost worker."""
        executor = self._client.get_executor(pure=False)
        try:
            yield executor
        except BaseException as error:
            executor.shutdown(wait=False)
            if isinstance(error, SpecError) or not isinstance(error, Exception):
                raise
            hint = "Check that the scheduler is running, and that its workers have this version of cogspec and Python."
            raise ResourceLimitError(None, f"a task failed on the cluster: {error!r}", hint) from error

    @cached_property
    def _client(self) -> Any:
        address = self._options.scheduler
        try:
            from distributed import Client
        except ImportError:
            hint = f"Run `{sys.executable} -m pip install distributed`."
            raise ResourceLimitError(None, "a scheduler needs Dask, which is not installed", hint) from None
        connect: Any = Client
        try:
            client = connect(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except OSError, ValueError:
            hint = "Start one with `dask scheduler`, and give its address, as in tcp://127.0.0.1:8786."
            raise ResourceLimitError(None, f"no Dask scheduler answers at `{address}`", hint) from None
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            client.close()
            hint = f"Start some with `dask worker {address}`."
            raise ResourceLimitError(None, f"the scheduler at `{address}` has no workers", hint) from None
        return client


def _initialize_worker(parent_pid: int) -> None:
    """Ignore Ctrl-C, which the parent handles, and exit once the process `parent_pid` has been killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    retain_freed_memory()
    if os.name == "posix":  # where an orphaned process gets a new parent
        threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)


@contextmanager
def _ignore_interrupts() -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only it may set signal handlers
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        yield


def _call_function[T](function: Callable[..., T], *arguments: object) -> T:
    with _OBJECTIVE_LOCK, room_to_work():
        return function(*arguments)


def _optimize_batch(serialized_objective: bytes, batch: Batch) -> OptimizationResult:
    return batch.optimize_runs(_load_objective(serialized_objective))


@lru_cache(maxsize=4)
def _load_objective(serialized_objective: bytes) -> Objective:
    objective: Objective = pickle.loads(serialized_objective)()
    return objective
