"""A progress bar on standard error. It appears only on a terminal, after `_PROGRESS_DELAY_SECONDS`."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn, TextColumn
lazy from rich.progress import Progress as Bar

from cogspec.errors import replace_control_characters

_PROGRESS_DELAY_SECONDS = 1.0


class Progress:
    """Counts completed runs, which the bar calls `unit`. The total grows as a multistart or a sampler adds rounds."""

    def __init__(self, is_enabled: bool, unit: str = "runs") -> None:
        self._is_enabled, self._unit = is_enabled, unit
        self._completed_count = self._total_count = 0
        self._bar: Bar | None = None

    @contextmanager
    def show_bar(self, label: str) -> Iterator[None]:
        """Show a bar titled `label` during the block. A nested block counts towards the outer bar."""
        if not (self._is_enabled and sys.stderr.isatty()):
            yield
            return
        self._is_enabled, self._completed_count, self._total_count = False, 0, 0
        timer = threading.Timer(_PROGRESS_DELAY_SECONDS, self._start_bar, [replace_control_characters(label)])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if self._bar:
                self._bar.stop()
            self._is_enabled, self._bar = True, None

    def add_runs(self, run_count: int) -> None:
        self._total_count += run_count
        self.advance(0)

    def advance(self, run_count: int) -> None:
        self._completed_count += run_count
        if bar := self._bar:
            bar.update(bar.task_ids[0], completed=self._completed_count, total=self._total_count)

    def _start_bar(self, label: str) -> None:
        title = TextColumn("{task.description}", markup=False)
        columns = SpinnerColumn(), title, BarColumn(), MofNCompleteColumn(), self._unit
        bar = Bar(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        bar.add_task(label, completed=self._completed_count, total=self._total_count)
        bar.start()
        self._bar = bar
