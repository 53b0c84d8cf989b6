"""Progress and notices on standard error. A short job shows no progress."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

lazy from rich import progress as rich_progress
lazy from rich.console import Console

from bothways.report.text import escape_control_characters
lazy from bothways.core.threads import observe_maps

_DISPLAY_DELAY_SECONDS = 2
_MIN_LOOP_SECONDS = 0.5  # a shorter loop is a preliminary of its step, and reports no progress
_LOOP_SHARE = 0.9  # the share of a step's remaining work that is attributed to its current loop
_LOG_INTERVAL_SECONDS = 10  # if standard error is not a terminal


def print_notice(message: str) -> str:
    """Print `message` to standard error, without control characters, and return it."""
    print(escape_control_characters(message), file=sys.stderr)
    return message


class Progress:
    """A progress bar in a terminal, or periodic lines in a log or notebook.

    A separate thread renders it, so that it also updates during one long step.
    """

    def __init__(self, title: str) -> None:
        self.title, self._total, self._completed = title, 0.0, 0.0
        self._stop_event, self._loop_end_time = threading.Event(), 0.0
        self._thread = threading.Thread(target=self._render_progress, daemon=True)

    @property
    def remaining(self) -> float:
        return self._total - self._completed

    def add_total(self, amount: float) -> None:
        """Add `amount`, which may be negative, to the total work."""
        self._total += amount

    def add_completed(self, amount: float) -> None:
        """Add `amount` to the completed work."""
        self._completed += amount

    @contextmanager
    def track_step(self, amount: float = 1) -> Iterator[None]:
        """Complete `amount` of work, in parts as its parallel loops advance."""
        end, loop_start, loop_start_time = self._completed + amount, self._completed, 0.0

        def record_loop(completed: int, total: int) -> None:
            nonlocal loop_start, loop_start_time
            now = time.monotonic()
            if not completed:
                loop_start, loop_start_time = self._completed, now
            elif (elapsed := now - loop_start_time) >= _MIN_LOOP_SECONDS:
                self._completed = loop_start + _LOOP_SHARE * (end - loop_start) * completed / total
                self._loop_end_time = loop_start_time + elapsed * total / completed

        with observe_maps(record_loop):
            yield
        self._completed = end

    def describe_status(self, elapsed: float) -> str:
        """Return a line with the completed fraction and, once that is positive, the time left."""
        fraction = self._completed / (self._total or 1)
        status = f"{self.title}: {int(100 * fraction)}% after {elapsed:.0f} s"
        if not 0 < fraction < 1:
            return status
        seconds = max(elapsed * (1 - fraction) / fraction, self._loop_end_time - time.monotonic())
        return f"{status}, about {seconds:.0f} s left"

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def _render_progress(self) -> None:
        start_time = time.monotonic()
        if self._stop_event.wait(_DISPLAY_DELAY_SECONDS) or sys.stderr is None:
            return
        if sys.stderr.isatty():
            self._render_bar()
        while not self._stop_event.is_set():
            elapsed = time.monotonic() - start_time
            print_notice(self.describe_status(elapsed))
            self._stop_event.wait(max(_LOG_INTERVAL_SECONDS, elapsed / 10))

    def _render_bar(self) -> None:
        with rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.TaskProgressColumn(),
            rich_progress.TimeRemainingColumn(),
            console=Console(stderr=True, force_jupyter=False),
            transient=True,
            redirect_stdout=False,
        ) as bar:
            task_id = bar.add_task("")
            while not self._stop_event.wait(0.1):
                title = escape_control_characters(self.title)
                bar.update(task_id, description=title, total=self._total, completed=self._completed)
