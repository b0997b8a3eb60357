"""Works on the next few items of a stream while the caller uses the results of the earlier ones."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import TypeVar

from fastpart._runtime.threads import start_in_background

Result = TypeVar("Result")


def run_ahead(tasks: Iterable[Callable[[], Result]], threads: int) -> Generator[Result, None, None]:
    """Yield the tasks' results in order, with at most ``threads`` of them under way or waiting to be taken.

    The tasks are drawn on the caller's thread. Close the generator, which waits for those that are under way.
    """
    if threads <= 1:
        for task in tasks:
            yield task()
        return
    under_way: deque[Callable[[], Result]] = deque()
    try:
        for task in tasks:
            under_way.append(start_in_background(task, len(under_way)))
            del task  # It may hold much memory, which should be freed as soon as it has run.
            if len(under_way) >= threads:
                yield under_way.popleft()()
        while under_way:
            yield under_way.popleft()()
    finally:
        for wait in under_way:
            with suppress(Exception):  # An earlier error is on its way up.
                wait()
