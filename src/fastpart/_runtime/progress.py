"""Tells the caller how far the work is."""

import threading
from collections.abc import Callable

Progress = Callable[[str, float], None]  # The name of a step, and the share of it that is done.


class ProgressMeter:
    """Adds up one step's work from any thread, and reports the share that is done. An error in the callback fails the step."""

    def __init__(self, progress: Progress | None, step: str, total: float) -> None:
        self._progress, self._step, self._total = progress, step, total
        self._done = 0.0
        self._adding = threading.Lock()
        self.add(0)

    def add(self, amount: float) -> None:
        if self._progress:
            with self._adding:
                self._done += amount
                share = min(self._done / self._total, 1.0) if self._total else 0.0
                self._progress(self._step, share)

    def finish(self) -> None:
        if self._progress and (self._done < self._total or not self._total):
            self._progress(self._step, 1.0)
