"""Samples each posterior of a spec once, here or on a worker."""

import pickle
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial

lazy import cloudpickle

from cogspec.analysis.fitting.fit_cache import FitCache
from cogspec.analysis.fitting.options import Options
from cogspec.analysis.fitting.progress import Progress
from cogspec.analysis.sampling.posterior import Posterior
from cogspec.analysis.sampling.posterior_result import tabulate_posterior
from cogspec.analysis.sampling.sampler import ProgressObserver, SampledDraws, Sampler
from cogspec.errors import SpecError
from cogspec.results import Result
lazy from cogspec.analysis.fitting.optimization.executors import WorkerPool


class PosteriorCache:
    """The posteriors of the spec whose likelihoods are in `fits`."""

    def __init__(self, fits: FitCache, options: Options | None = None) -> None:
        self.fits, self._options = fits, options or fits.options
        self._outcomes: dict[str, SampledDraws | SpecError] = {}

    def get_posterior(self, name: str) -> Posterior:
        return self._get_draws(name).to_posterior(self.fits.get_likelihood(name))

    def get_result(self, name: str) -> Result:
        dependencies = self.fits.create_dependencies(name)
        return tabulate_posterior(self.fits.get_likelihood(name), dependencies, self._get_draws(name))

    def reuse_draws(self, previous: PosteriorCache, names: Collection[str]) -> None:
        """Take from `previous` the draws of those of `names` that it has sampled, which must be unchanged here."""
        for name, outcome in previous._outcomes.items():
            if name in names and isinstance(outcome, SampledDraws):
                self.fits.get_likelihood(name)  # reads its files now, so that a later change to them is noticed
                self._outcomes[name] = outcome

    def sample_in_parallel(self, names: Sequence[str]) -> None:
        """Sample the posteriors `names` on the workers that the options give, if any. Errors are raised on use."""
        if self._options.scheduler is None and min(self._options.jobs, len(names)) <= 1:
            return
        fits, tasks = self.fits, {}
        for name in names:
            if name not in self._outcomes:
                with suppress(SpecError):
                    fits.get_likelihood(name)  # this reads the files, and runs the fits, that a worker needs
                    tasks[name] = cloudpickle.dumps(partial(_sample_on_worker, fits.create_factory()))
        if tasks:
            progress = Progress(self._options.progress, "posteriors")
            pool = WorkerPool(self._options, progress.advance)
            with progress.show_bar("Sampling"), ExitStack() as stack:
                stack.callback(pool.close_client)
                progress.add_runs(len(tasks))
                outcomes = pool.map_calls(_run_task, list(tasks.items()), lambda _: 1)
            self._outcomes.update(zip(tasks, outcomes, strict=True))

    def _get_draws(self, name: str) -> SampledDraws:
        self.sample_in_parallel([name])
        if name not in self._outcomes:
            likelihood, progress = self.fits.get_likelihood(name), Progress(self._options.progress, "iterations")
            try:
                with progress.show_bar(f"Sampling {name}"):
                    observer = ProgressObserver(progress.add_runs, progress.advance)
                    sampler = Sampler(likelihood, None, self._options.seed, observer)
                    self._outcomes[name] = sampler.run_rounds(self._options.draws)
            except SpecError as error:  # each statement that reads the posterior would otherwise sample it again
                self._outcomes[name] = error
        if isinstance(outcome := self._outcomes[name], SpecError):
            raise outcome
        return outcome


def _run_task(name: str, task: bytes) -> SampledDraws | SpecError:
    outcome: SampledDraws | SpecError = pickle.loads(task)(name)
    return outcome


def _sample_on_worker(create_fits: Callable[[], FitCache], name: str) -> SampledDraws | SpecError:
    try:
        return PosteriorCache(create_fits())._get_draws(name)
    except SpecError as error:
        return error
