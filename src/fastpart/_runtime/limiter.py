"""Counts the bytes that a job holds, and makes its tasks wait while the memory limit has no room for them.

`Budget` sets the size of each batch, block and row group. This module decides how many tasks hold those at once.
Whatever holds rows (a reader, a shuffle, a join, a sort or a writer) states their size in a `Reservation`.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self, TypeVar

from fastpart._runtime.threads import get_current_task, run_each, set_current_task
from fastpart._sizes import format_size
from fastpart.errors import MemoryLimitWarning

Item = TypeVar("Item")
Result = TypeVar("Result")

logger = logging.getLogger(__name__)

# With less memory than this for each task, blocks and spills become so small that more threads only add work.
MIN_TASK_BYTES = 128 << 20
# So many tasks run under any limit. Then no job can stall, and one task computes while another waits for the disk.
MIN_RUNNING_TASKS = 2
# What a task takes that no reservation covers. Most of it is the freed memory that the allocator keeps for a thread.
_TASK_OVERHEAD_BYTES = 48 << 20


def count_planned_tasks(limit: int) -> int:
    """Return among how many tasks a limit is divided, if there are threads for them all."""
    return max(limit // MIN_TASK_BYTES, MIN_RUNNING_TASKS)


class MemoryLimiter:
    """The one count of a job's memory: what its running tasks have been granted, and what outlives a task.

    A pickled copy has the same limit and counts from zero, since it belongs to another process.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held_bytes = 0
        self.changed = threading.Condition()  # It guards all counts, in this module's other classes too.
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryLimiter, (self.limit,)

    def has_room_for(self, num_bytes: int) -> bool:
        return self.held_bytes + num_bytes <= self.limit

    def add(self, num_bytes: int) -> None:
        """Change the count, with `changed` held. A negative number wakes the tasks that wait."""
        self.held_bytes += num_bytes
        if num_bytes < 0:
            self.changed.notify_all()

    def warn_if_too_small(self, num_bytes: int) -> None:
        """Warn, once, if what a task must hold at one time cannot fit. A tiny limit only asks for spills, so it is spared."""
        if num_bytes > max(self.limit, MIN_TASK_BYTES) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the memory limit is {format_size(self.limit)}, but one task needs about {format_size(num_bytes)} "
                "at once, for very wide rows or for the rows of one join key. The job goes on past the limit; "
                f"it needs a memory_limit of {format_size(MIN_RUNNING_TASKS * num_bytes)} or more",
                MemoryLimitWarning,
                stacklevel=1,
            )


class TaskGroup:
    """Tasks that do like work, such as those of one stage. One starts when there is room for the largest so far.

    Until a task has ended, their size is not known, and only ``planned_tasks`` run at once. A task that outgrows its
    grant waits for room. The oldest `MIN_RUNNING_TASKS` never wait. A task that fails gives back its bytes.

    Args:
        planned_tasks: How many tasks the budget was divided among.
        runs_user_code: A user's function holds memory that is not counted, and may hold a lock that another task
            needs. So such tasks are never more than planned, and do not wait once they have started.
    """

    def __init__(self, limiter: MemoryLimiter, planned_tasks: int, *, runs_user_code: bool = False) -> None:
        self.limiter, self._planned_tasks, self._runs_user_code = limiter, planned_tasks, runs_user_code
        self._running: list[_Task] = []  # The oldest comes first.
        self._largest_task_bytes = _TASK_OVERHEAD_BYTES
        self._has_ended_task = False
        self._most_running = 0

    def run_each(
        self, work: Callable[[Item], Result], items: Iterable[Item], *, waits: bool = False
    ) -> list[Result]:
        """Return ``[work(item) for item in items]``, with each call as a task on the pool that suits ``waits``."""
        max_tasks = 2 * count_planned_tasks(self.limiter.limit)  # Each thread that is woken takes memory.
        results = run_each(work, items, waits=waits, admit=self.start_task, max_threads=max_tasks)
        logger.debug(
            "Ran %d tasks, at most %d at once; the largest held about %d bytes of the limit of %d",
            len(results),
            self._most_running,
            self._largest_task_bytes,
            self.limiter.limit,
        )
        return results

    def ensure_task(self) -> AbstractContextManager[None]:
        """Run the block as a task, unless it is part of one already."""
        return self.start_task() if get_current_task() is None else nullcontext()

    @contextmanager
    def start_task(self) -> Iterator[None]:
        """Wait for room, and then run the block as a task."""
        limiter = self.limiter
        with limiter.changed:
            limiter.changed.wait_for(self._may_start_task)
            task = _Task(self, granted_bytes=self._largest_task_bytes)
            limiter.add(task.granted_bytes)
            self._running.append(task)
            self._most_running = max(self._most_running, len(self._running))
        outer_task = set_current_task(task)
        try:
            yield
        finally:
            set_current_task(outer_task)
            with limiter.changed:
                self._running.remove(task)
                self._has_ended_task = task.has_ended = True
                limiter.add(-task.granted_bytes)

    def grant(self, task: "_Task", *, may_wait: bool) -> None:
        """Raise a task's grant to what it now holds. Call it with the limiter's lock held."""
        self._largest_task_bytes = max(self._largest_task_bytes, task.held_bytes)
        if may_wait and not self._runs_user_code:
            self.limiter.changed.wait_for(lambda: self._may_grow(task))
        if task.held_bytes > task.granted_bytes and not task.has_ended:
            self.limiter.add(task.held_bytes - task.granted_bytes)
            task.granted_bytes = task.held_bytes

    def _may_start_task(self) -> bool:
        if len(self._running) < MIN_RUNNING_TASKS:
            return True
        if len(self._running) >= self._planned_tasks and (self._runs_user_code or not self._has_ended_task):
            return False
        # The running tasks are likely to grow as large as the largest, so that room is kept for them.
        growth = sum(max(self._largest_task_bytes - task.granted_bytes, 0) for task in self._running)
        return self.limiter.has_room_for(growth + self._largest_task_bytes)

    def _may_grow(self, task: "_Task") -> bool:
        if task.has_ended or task in self._running[:MIN_RUNNING_TASKS]:
            return True
        return self.limiter.has_room_for(task.held_bytes - task.granted_bytes)


class _Task:
    """The sum of one task's reservations, and its grant: the most that it has held, or was expected to."""

    def __init__(self, group: TaskGroup, granted_bytes: int) -> None:
        self.group, self.granted_bytes = group, granted_bytes
        self.max_threads = count_planned_tasks(group.limiter.limit)  # Threads that help it take memory too.
        self.held_bytes = _TASK_OVERHEAD_BYTES
        self.has_ended = False


class Reservation:
    """The bytes that one reader, shuffle, join, sort or writer holds. Leaving it as a context releases them.

    One that is made within a task counts towards that task. One that is made before the tasks, like a shuffle's,
    outlives them, and counts towards the job of the first task that uses it. Outside any job it counts nothing.
    """

    def __init__(self) -> None:
        self._task: _Task | None = get_current_task()
        self._limiter = None if self._task is None else self._task.group.limiter
        self._num_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.record(0)

    def reserve(self, num_bytes: int) -> None:
        """Wait until there is room to hold ``num_bytes`` in all. Call it before allocating, and with no lock held."""
        self._resize(num_bytes, may_wait=True)

    def record(self, num_bytes: int) -> None:
        """Note that ``num_bytes`` are held in all. It never waits; the job's next tasks wait instead."""
        self._resize(num_bytes, may_wait=False)

    def _resize(self, num_bytes: int, *, may_wait: bool) -> None:
        if num_bytes == self._num_bytes:
            return
        if self._limiter is None:
            user: _Task | None = get_current_task()
            if user is None:
                return
            self._limiter = user.group.limiter
        task = self._task
        with self._limiter.changed:
            change, self._num_bytes = num_bytes - self._num_bytes, num_bytes
            if task is None:
                self._limiter.add(change)
                return
            task.held_bytes += change
            if change < 0 or task.held_bytes <= task.granted_bytes:
                return
            task.group.grant(task, may_wait=may_wait)
        if may_wait:
            self._limiter.warn_if_too_small(num_bytes)
