"""How a memory limit is shared out. No other module divides one."""

import logging
import os
from dataclasses import dataclass, field, replace
from typing import Self

from fastpart._runtime.limiter import MIN_RUNNING_TASKS, MemoryLimiter, TaskGroup, count_planned_tasks
from fastpart._runtime.limits import default_memory_limit
from fastpart._runtime.threads import get_num_threads
from fastpart._sizes import parse_size

SpillDir = str | os.PathLike[str] | None

_KIB, _MIB = 1 << 10, 1 << 20
_NO_LIMIT = 1 << 62
_MAX_NARROW_COLUMNS = 32  # Up to this many, the number of columns does not change the size of a unit of work.
_MAX_ARRAY_BYTES = 2047 * _MIB  # Just under what an array with 32-bit offsets can hold.
BATCH_BYTES = 8 * _MIB
ROW_GROUP_BYTES = 64 * _MIB

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Budget:
    """The bytes that some work may hold, and where it spills.

    Each part of a job asks for its share, in bytes, and sizes its batches, blocks or row groups by that. Most shares
    have a floor, so that a tiny limit does not make each row a task. The `limiter` adds up what is really held.

    Attributes:
        limit: The bytes for all threads together.
        threads: How many tasks divide the limit. A small limit is divided among fewer than there are threads.
        spill_dir: Where spill files go; None for the system's temporary folder.
        is_stated: Whether the caller gave the limit. Otherwise it is this machine's default.
        columns: The number of columns, if the rows are wide. Each costs Python time in every unit of work, so wide
            rows need larger units.
        max_batch_bytes: The upper bound of `batch_bytes`, in bytes.
        limiter: The whole job's count, which all shares of its budget have in common. By default it is a new one.
    """

    limit: int
    threads: int
    spill_dir: SpillDir = None
    is_stated: bool = True
    columns: int = 1
    max_batch_bytes: int = BATCH_BYTES
    limiter: MemoryLimiter = field(default=None, compare=False, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.limiter is None:
            object.__setattr__(self, "limiter", MemoryLimiter(self.limit))

    @classmethod
    def of(cls, memory_limit: int | str | None, spill_dir: SpillDir = None, *, is_local: bool = True) -> Self:
        """Check a caller's options. ``is_local`` is False for work on a cluster, whose folders cannot be checked here."""
        if is_local and spill_dir is not None and not os.path.isdir(spill_dir):
            raise ValueError(f"spill_dir {os.fspath(spill_dir)!r} is not a folder")
        is_stated = memory_limit is not None
        limit = default_memory_limit() if memory_limit is None else parse_size(memory_limit, "memory_limit")
        threads = min(get_num_threads(), count_planned_tasks(limit))
        logger.debug(
            "memory limit: %d bytes (%s), divided among %d tasks",
            limit,
            "given" if is_stated else "default",
            threads,
        )
        return cls(limit, threads, spill_dir, is_stated)

    def new_task_group(self, *, runs_user_code: bool = False) -> TaskGroup:
        """Return what runs one stage's tasks, as many at once as the job's memory has room for."""
        return TaskGroup(self.limiter, self.threads, runs_user_code=runs_user_code)

    # Budgets for a part of the work

    def share(self, holders: int) -> "Budget":
        """Return an equal part for each of several operators that hold rows at the same time."""
        return Budget(
            max(self.limit // max(holders, 1), 1), self.threads, self.spill_dir, limiter=self.limiter
        )

    def for_streams(self, count: int) -> Self:
        """Return the budget of each of ``count`` files that one thread reads side by side, as in a merge."""
        if count <= 1:
            return self
        return replace(self, limit=min(self.limit, 64 * BATCH_BYTES * self.threads) // count)

    @property
    def for_merge(self) -> "Budget":
        """The budget with which one thread merges sorted inputs, such as the files of a bucket."""
        return self.share(4 * self.threads)

    def for_columns(self, count: int) -> Self:
        """Return a budget whose units of work are large enough for rows of ``count`` columns."""
        return replace(self, columns=count) if count > _MAX_NARROW_COLUMNS else self

    def on_worker(self, own_limit: int | None, own_folder: str) -> Self:
        """Return the budget of a whole Dask worker, which is a quarter of its own limit, or a stated limit if less."""
        if self.is_stated:
            limit = min(self.limit, own_limit // 4) if own_limit else self.limit
        else:
            limit = (own_limit or default_memory_limit()) // 4
        return replace(self, limit=limit, threads=get_num_threads(), spill_dir=self.spill_dir or own_folder)

    def with_default_spill_dir(self, folder: str | None) -> Self:
        """Spill in ``folder`` unless the caller chose one. A staging folder suits, since it is swept after a kill."""
        return replace(self, spill_dir=self.spill_dir or folder)

    @property
    def without_writer_buffers(self) -> Self:
        """The budget that is left while each thread also buffers a `row_group_bytes` for a file writer."""
        return replace(self, limit=self.limit - self.limit // 4)

    @property
    def with_large_batches(self) -> Self:
        """A budget with larger batches, which cost less Python time. It suits rows that will all be collected anyway."""
        return replace(self, max_batch_bytes=ROW_GROUP_BYTES)

    # Reading and writing files, in bytes

    @property
    def row_group_bytes(self) -> int:
        """What one thread buffers before it writes a Parquet row group."""
        return self._per_thread(divisor=4, low=64 * _KIB, high=ROW_GROUP_BYTES)

    @property
    def batch_bytes(self) -> int:
        """The size that one thread aims at for each batch that it reads."""
        return self._per_thread(divisor=16, low=64 * _KIB, high=self.max_batch_bytes, low_per_column=4 * _KIB)

    @property
    def worst_case_batch_bytes(self) -> int:
        """The size that a decoded batch may reach in the worst case, such as all long values lying in one batch.

        A reader accepts that risk up to this size, since ruling it out takes a second read.
        """
        return self._per_thread(divisor=2, low=0, high=_MAX_ARRAY_BYTES)

    @property
    def decoder_bytes(self) -> int:
        """What one thread's Parquet reader may hold in pages and dictionaries. Past it, fewer columns are read at once."""
        return self._per_thread(divisor=2, low=16 * _MIB, high=_NO_LIMIT)

    @property
    def io_buffer_bytes(self) -> int:
        """What may be buffered, by all threads together, for read-ahead from remote storage or for uploads to it."""
        return min(max(self.limit // 8, _MIB), 256 * _MIB)

    # Shuffles, in bytes

    @property
    def spill_threshold_bytes(self) -> int:
        """The spill threshold: what all threads together keep in memory before they spill.

        It is a quarter of the limit, since a spill copies the rows into as much again, while more arrive.
        """
        return max(self.limit // 4, 1)

    @property
    def block_bytes(self) -> int:
        """What one thread partitions at a time, in the shuffle write."""
        return self._per_thread(divisor=16, low=64 * _KIB, high=128 * _MIB, low_per_column=6 * _KIB)

    @property
    def group_bytes(self) -> int:
        """What one thread loads at a time, in the shuffle read. Sorting or aggregating it takes several times as much."""
        return self._per_thread(divisor=8, low=64 * _KIB, high=_NO_LIMIT, low_per_column=12 * _KIB)

    def for_fewest_tasks(self, num_bytes: int) -> int:
        """Return what a task's share of ``num_bytes`` would be if only two tasks divided the limit.

        A task may take that much to keep a whole partition in memory, while the limiter makes other tasks wait.
        That is several times less work than for every task to sort its partition on disk.
        """
        return num_bytes * max(self.threads, MIN_RUNNING_TASKS) // MIN_RUNNING_TASKS

    @property
    def segment_bytes(self) -> int:
        """The unit in which a spill file is written and read."""
        return self._per_thread(divisor=256, low=8 * _KIB, high=_MIB, low_per_column=_KIB)

    # Sort-merge joins, in bytes

    @property
    def join_window_bytes(self) -> int:
        """The most that a join works on at a time, of each input."""
        return min(max(self.limit // 4, 256 * _KIB), 4 * BATCH_BYTES)

    @property
    def join_step_bytes(self) -> int:
        """What a join reads of an input before it matches rows. An input that ends within it is joined in one round."""
        return min(self.join_window_bytes, self.max_batch_bytes) * 3 // 4

    def _per_thread(self, *, divisor: int, low: int, high: int, low_per_column: int = 0) -> int:
        """Divide one thread's part of the limit, within ``low..high``. The floor for wide rows outranks ``high``."""
        size = min(max(self.limit // (divisor * self.threads), low), high)
        if self.columns > 1:
            return max(size, low_per_column * self.columns)
        return size


DEFAULT_BUDGET = Budget(limit=1 << 40, threads=1)  # For reading that no caller has limited.
