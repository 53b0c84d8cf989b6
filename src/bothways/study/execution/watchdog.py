"""Report a call to a scenario or method that does not return, from whichever process makes it."""

import threading
import time
from typing import Self

from bothways.report.progress import print_notice
from bothways.study.definition.cells import Cell

NOTICE_SECONDS = 10.0

_active_watchdogs: set[Watchdog] = set()
_monitor_lock = threading.Lock()  # held while the monitor thread runs
# By method label. A threshold grows with each notice, so that a slow method is reported rarely.
_thresholds: dict[str | None, float] = {}


class Watchdog:
    """Tracks one task, which sets `current_call` to (method label or None, replicate)."""

    def __init__(self, cell: Cell, first_replicate: int) -> None:
        self.current_call: tuple[str | None, int] = (None, first_replicate)
        self._cell = cell
        self._observed_call: tuple[str | None, int] = self.current_call
        self._observed_time = time.monotonic()

    def __enter__(self) -> Self:
        _active_watchdogs.add(self)
        if _monitor_lock.acquire(blocking=False):
            threading.Thread(target=_monitor_tasks, daemon=True).start()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        _active_watchdogs.discard(self)
        if isinstance(error, KeyboardInterrupt):
            error.add_note(f"{self._describe_call()} was running.")

    def _describe_call(self) -> str:
        label, replicate = self.current_call
        subject = "The scenario" if label is None else f'Method "{label}"'
        location = f" of the cell {self._cell}" if self._cell.values else ""
        return f"{subject}, in replicate {replicate}{location},"

    def check_call(self) -> None:
        if self._observed_call != self.current_call:
            self._observed_call, self._observed_time = self.current_call, time.monotonic()
        label, elapsed = self._observed_call[0], time.monotonic() - self._observed_time
        if elapsed > _thresholds.get(label, NOTICE_SECONDS):
            _thresholds[label] = 4 * elapsed
            print_notice(f"{self._describe_call()} has not returned after {elapsed:.0f} s.")


def _monitor_tasks() -> None:
    """Poll the active watchdogs until there are none."""
    while True:
        time.sleep(0.2)
        for watchdog in list(_active_watchdogs):
            watchdog.check_call()
        if not _active_watchdogs:
            _monitor_lock.release()
            # A task that started just before the release did not start a monitor.
            if not (_active_watchdogs and _monitor_lock.acquire(blocking=False)):
                return


def reset_thresholds() -> None:
    _thresholds.clear()
