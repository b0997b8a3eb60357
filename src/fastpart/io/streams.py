"""Helpers for long streams: reading ahead, and telling the caller how far the work is."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from fastpart._kernels.threads import run_each

Item = TypeVar("Item")

Progress = Callable[[str, float], None]  # The name of a step, and the share of it that is done.


class Meter:
    """Adds up one step's work from any thread."""

    def __init__(self, progress: Progress | None, step: str, total: float) -> None:
        self._progress, self._step, self._total = progress, step, total
        self._done = 0.0
        self._adding = threading.Lock()
        self.add(0)

    def add(self, amount: float) -> None:
        if self._progress:
            with self._adding:
                self._done += amount
                self._progress(self._step, min(self._done / self._total, 1.0) if self._total else 0.0)


def consume_ahead(work: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call ``work`` on each item in order, fetching the next one meanwhile."""
    rest = iter(items)
    end: Any = object()
    held = [next(rest, end)]
    steps: list[Callable[[], Any]] = [lambda: work(held.pop()), lambda: next(rest, end)]
    while held[0] is not end:
        held = run_each(lambda step: step(), steps)[1:]
