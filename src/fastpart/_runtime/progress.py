"""Tells the caller how far the work is, through a callback or a progress bar."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Progress = Callable[[str, float], None]  # The name of a step, and the share of it that is done.
ProgressOption = Progress | bool | None  # What ``progress=`` takes. True asks for a bar.

_NOTEBOOK_REDRAW_SECONDS = 0.2  # Each redraw is a message to the browser.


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


@contextmanager
def open_progress(option: ProgressOption) -> Iterator[Progress | None]:
    """Yield the callback that ``progress=`` stands for, if any.

    For True it draws a bar for each step, in a notebook or on standard error if that is a terminal. The bars are
    removed when the block ends.
    """
    if option is None or option is False:
        yield None
    elif option is not True:
        if not callable(option):
            raise TypeError(
                f"progress must be True, False or a function of a step and a share; got {option!r}"
            )
        yield option
    elif _is_notebook():
        with _draw_in_notebook() as progress:
            yield progress
    elif sys.stderr is not None and sys.stderr.isatty():
        bars, progress = _make_bars()
        with bars:
            yield progress
    else:
        yield None


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _make_bars() -> tuple[Any, Progress]:
    """Return rich's display, not yet started, and the callback that moves its bars."""
    import rich.console
    import rich.progress

    bars = rich.progress.Progress(
        console=rich.console.Console(stderr=True), transient=True, redirect_stdout=False
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def update(step: str, share: float) -> None:
        if step not in tasks:
            tasks[step] = bars.add_task(step, total=1)
        bars.update(tasks[step], completed=share)

    return bars, update


@contextmanager
def _draw_in_notebook() -> Iterator[Progress]:
    """Redraw one output of the cell. rich's own live display would need ipywidgets, which many notebooks lack."""
    from IPython.display import display

    bars, move_bars = _make_bars()
    blank = {"text/plain": ""}
    output = display(blank, raw=True, display_id=True)
    next_redraw = 0.0

    def update(step: str, share: float) -> None:
        nonlocal next_redraw
        move_bars(step, share)
        if share == 1 or time.monotonic() >= next_redraw:
            next_redraw = time.monotonic() + _NOTEBOOK_REDRAW_SECONDS
            output.update(bars)

    try:
        yield update
    finally:
        output.update(blank, raw=True)
