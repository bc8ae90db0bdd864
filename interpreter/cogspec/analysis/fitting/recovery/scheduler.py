"""Runs the refits of a recovery study, in this process or on workers. The results do not depend on which."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice, tee

lazy import cloudpickle

from cogspec.analysis.fitting.fit_cache import FitCache
from cogspec.analysis.fitting.recovery.experiments import Experiment, RefitTask
from cogspec.analysis.fitting.recovery.method import Estimator, Refit

_MIN_DISTRIBUTED_RESPONSES = 500_000  # to be refitted, which repay starting the workers
_MAX_WAVE_RESPONSES = 20_000_000  # in the tasks that wait for workers together
_MIN_CLUSTER_TASK_COUNT = 8


def run_refits(
    experiment: Experiment, tasks: Iterator[RefitTask], task_count: int, response_count: int
) -> Iterator[tuple[RefitTask, Refit]]:
    """Yield each of `tasks`, which refit `response_count` responses in all, with its result. The order is kept."""
    fits = experiment.estimator.fits
    min_task_count = _MIN_CLUSTER_TASK_COUNT if fits.options.scheduler else fits.options.jobs
    is_small = task_count < min_task_count or response_count < _MIN_DISTRIBUTED_RESPONSES
    if not fits.options.has_workers or (is_small and not experiment.estimator.max_task_size):
        # Each task can still distribute its optimizer batches.
        yield from ((task, experiment.refit_data_sets(task)) for task in tasks)
        return
    types = type(experiment), type(experiment.estimator)
    serialized = cloudpickle.dumps(partial(_rebuild_experiment, fits.create_factory(), *types, experiment.names))
    wave_size = max(fits.options.jobs, _MAX_WAVE_RESPONSES * task_count // response_count)
    for start in range(0, task_count, wave_size):
        # The workers begin while the later data sets are being simulated.
        wave, submitted = tee(islice(tasks, wave_size))
        calls = ((serialized, task) for task in submitted)
        refits = fits.map_calls(_run_task, calls, min(wave_size, task_count - start))
        yield from zip(wave, refits, strict=True)


def _run_task(serialized_experiment: bytes, task: RefitTask) -> Refit:
    return _load_experiment(serialized_experiment).refit_data_sets(task)


@lru_cache(maxsize=1)
def _load_experiment(serialized_experiment: bytes) -> Experiment:
    experiment: Experiment = pickle.loads(serialized_experiment)()
    return experiment


def _rebuild_experiment(
    create_fits: Callable[[], FitCache],
    experiment_type: type[Experiment],
    estimator_type: type[Estimator],
    names: Sequence[str],
) -> Experiment:
    return experiment_type(estimator_type(create_fits(), len(names) > 1), names)
