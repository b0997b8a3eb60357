"""The thread pools: one to compute, and one to wait for disks and stores. Kernels release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from fastpart._checks import check_count
from fastpart._runtime.limits import count_usable_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 1024
IO_THREADS = 32  # Requests under way at once, whatever the number of cores.
# A few ranges for each thread, so that one that is held up does not hold up the call.
_RANGES_PER_THREAD = 4

# Waits until an item may start, and is left when that has ended.
Admit = Callable[[], AbstractContextManager[None]]

_chosen_threads: int | None = None
# For each thread: the `batch` whose item it works on, the `task` that this is part of, and the `reserved_threads`
# that it must leave to others.
_running = threading.local()


def get_num_threads() -> int:
    """Return the number of threads that one call may use.

    This is the number given to `set_num_threads`, or else the environment variable ``FASTPART_NUM_THREADS``. Without
    either, it is the number of CPUs available to this process, limited by a container's quota and by a Dask worker's
    thread count.

    Raises:
        ValueError: ``FASTPART_NUM_THREADS`` is not a positive integer.
    """
    if _chosen_threads is not None:
        return _chosen_threads
    text = os.environ.get("FASTPART_NUM_THREADS", "").strip()
    if text:
        if not text.isdecimal():
            raise ValueError(f"FASTPART_NUM_THREADS must be a positive integer, got {text!r}")
        return check_count(int(text), "FASTPART_NUM_THREADS", high=MAX_THREADS)
    return count_usable_cpus()


def spare_threads() -> int:
    """Return how many threads a step may count on: just its own while other tasks are waiting for a thread."""
    batch = getattr(_running, "batch", None)
    if batch is not None and batch.has_backlog:
        return 1
    threads = min(get_num_threads(), get_max_threads())
    return max(threads - getattr(_running, "reserved_threads", 0), 1)


def get_max_threads() -> int:
    """Return how many threads the memory limit of the running job allows, whatever the number of cores."""
    task = get_current_task()
    return MAX_THREADS if task is None else task.max_threads


def set_num_threads(count: int | None) -> None:
    """Set the number of threads that one call may use, for the whole process. Results never depend on it.

    Args:
        count: The number of threads, or None to restore the default.
    """
    global _chosen_threads
    _chosen_threads = None if count is None else check_count(count, "the number of threads", high=MAX_THREADS)


def get_current_task() -> Any:
    """Return the memory limiter's task that this thread works for, or None. Work that is handed to a pool keeps it."""
    return getattr(_running, "task", None)


def set_current_task(task: Any) -> Any:
    """Return the task that this thread worked for before."""
    before, _running.task = get_current_task(), task
    return before


class _Pool:
    """Daemon threads that run work in the order given. The work must not raise; `_Batch` catches its errors.

    The thread that was last at work is woken first. The allocator keeps tens of megabytes for each thread that has
    worked, so a job that needs four threads must not touch all 32.

    concurrent.futures would add logging to start-up, and it refuses work once Python starts to exit.
    """

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._idle: list[
            SimpleQueue[Callable[[], None]]
        ] = []  # Each idle thread waits on a queue of its own.
        self._backlog: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._size = 0

    def lend(self, work: Callable[[], None], helpers: int, grow_to: int = 0) -> None:
        """Have ``helpers`` threads each call ``work`` once. The pool may grow to that many, or to ``grow_to``."""
        # Where no thread can start, the caller does all the work itself.
        with self._lock, suppress(RuntimeError):
            for _ in range(helpers):
                if not self._idle and self._size < max(helpers, grow_to):
                    self._start_thread()
                if self._idle:
                    self._idle.pop().put(work)
                else:
                    self._backlog.append(work)

    def _start_thread(self) -> None:
        inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(
            target=self._serve, args=(inbox,), name=f"fastpart-{self._size}", daemon=True
        ).start()
        self._idle.append(inbox)
        self._size += 1

    def _serve(self, inbox: SimpleQueue[Callable[[], None]]) -> None:
        while True:
            inbox.get()()
            with self._lock:
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)


_pool, _waiting_pool = _Pool(), _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.renew)
    os.register_at_fork(after_in_child=_waiting_pool.renew)


class _Batch:
    """Items that the caller and its helpers take in order until none is left or one fails.

    It holds the items that are yet to start, and the results and errors by index. After a failure no item starts.
    """

    def __init__(
        self, work: Callable[[Any], Any], items: list[Any], waits: bool = True, admit: Admit = nullcontext
    ) -> None:
        self._waits, self._admit, self._task = waits, admit, get_current_task()
        self.results: list[Any] = [None] * len(items)
        self.errors: dict[int, BaseException] = {}
        self._pending = [(index, work, item) for index, item in enumerate(items)][::-1]
        self._helping = 0
        self._changed = threading.Condition()

    @property
    def has_backlog(self) -> bool:
        """Whether enough computing items are queued that no thread is to spare for work within an item."""
        return not self._waits and len(self._pending) > 1

    def drain(self) -> None:
        outer, _running.batch = getattr(_running, "batch", None), self
        outer_task = set_current_task(self._task)
        try:
            while self._pending and not self.errors:
                with self._admit():  # An item is taken only now, so that items start in order.
                    self._run_next()
        finally:
            _running.batch = outer
            set_current_task(outer_task)

    def _run_next(self) -> None:
        if self.errors:
            return
        try:
            index, work, item = self._pending.pop()
        except IndexError:
            return
        try:
            self.results[index] = work(item)
        except BaseException as error:
            self.errors[index] = error

    def help(self) -> None:
        with self._changed:
            self._helping += 1
        self.drain()
        with self._changed:
            self._helping -= 1
            self._changed.notify()

    def _wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._helping)

    def finish(self) -> list[Any]:
        """Wait for the items under way, then let go of all data: a late helper may still hold this batch."""
        self._pending.clear()
        try:
            self._wait()
        except KeyboardInterrupt:
            # Callers clean up next, so nothing may still run. A second Ctrl-C gives up.
            self._wait()
            raise
        results, errors, self.results, self.errors = self.results, self.errors, [], {}
        if errors:
            # Ctrl-C outranks the failures that it may have caused.
            raise errors[min(errors, key=lambda index: (isinstance(errors[index], Exception), index))]
        return results


def run_each(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    waits: bool = False,
    admit: Admit = nullcontext,
    max_threads: int = MAX_THREADS,
) -> list[Result]:
    """Return ``[work(item) for item in items]``, computed on the pool.

    The caller works too and waits only for items under way, so nested calls cannot deadlock. After a failure
    no new item starts, and the earliest item's error is raised once the running ones have ended. Work that
    mostly ``waits`` runs on the other pool. Each item runs within ``admit()``.
    """
    items = list(items)
    helpers = 0
    if len(items) > 1:
        threads = IO_THREADS if waits else spare_threads()
        helpers = min(threads, max_threads, len(items)) - 1
    if not helpers:
        results = []
        for item in items:
            with admit():
                results.append(work(item))
        return results
    batch = _Batch(work, items, waits, admit)
    try:
        (_waiting_pool if waits else _pool).lend(batch.help, helpers)
        batch.drain()
    finally:
        results = batch.finish()
    return results


def run_together(*steps: Callable[[], Any], waits: bool = True) -> list[Any]:
    return run_each(lambda step: step(), steps, waits=waits)


def start_in_background(work: Callable[[], Result], under_way: int) -> Callable[[], Result]:
    """Begin work that mostly waits, beside ``under_way`` others. Return what to call, once, for its result."""
    batch = _Batch(lambda step: step(), [work])
    _waiting_pool.lend(batch.help, 1, min(under_way + 1, IO_THREADS))

    def result() -> Result:
        try:
            batch.drain()
        finally:
            (value,) = batch.finish()
        return value

    return result


def row_ranges(num_rows: int, min_rows: int) -> list[tuple[int, int]]:
    """Cut ``0..num_rows`` into ``(start, stop)`` ranges of at least ``min_rows``, to suit the threads."""
    threads = 1 if num_rows < 2 * min_rows else spare_threads()
    if threads == 1:
        return [(0, num_rows)]
    max_ranges = num_rows // min_rows
    ranges_per_thread = min(max_ranges // threads, _RANGES_PER_THREAD)
    count = ranges_per_thread * threads if ranges_per_thread else max_ranges
    return [(num_rows * index // count, num_rows * (index + 1) // count) for index in range(count)]


def run_ranges(work: Callable[[int, int], Result], num_rows: int, min_rows: int) -> list[Result]:
    """Call ``work(start, stop)`` on the pool for each of `row_ranges`."""
    if num_rows < 2 * min_rows:
        return [work(0, num_rows)]
    return run_each(lambda rows: work(*rows), row_ranges(num_rows, min_rows))


def work_and_fetch(
    work: Callable[[Item], object], held: list[Item], rest: Iterator[Item], *, is_serial: bool = False
) -> None:
    """Take the one item out of ``held`` and work on it, while the next of ``rest``, if any, takes its place.

    No variable keeps an item alive after its turn. Work that ``is_serial`` sets the pace, so fetching leaves it a core.
    """
    given = [held.pop()]

    def fetch() -> None:
        before = getattr(_running, "reserved_threads", 0)
        if is_serial:
            _running.reserved_threads = before + 1
        try:
            held.extend(islice(rest, 1))
        finally:
            _running.reserved_threads = before

    run_together(lambda: work(given.pop()), fetch, waits=False)
