"""What the memory of a cluster's workers allows: whether a job may start, and the sizes in which it shuffles."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from fastpart._runtime.budget import Budget
from fastpart._runtime.limits import default_memory_limit
from fastpart._sizes import format_count, format_size
from fastpart.errors import NotEnoughMemoryError

# The scheduler's facts about each worker, by its address.
Workers = Mapping[str, Mapping[str, Any]]

_MIB = 1 << 20
# A worker needs this much for Python and its libraries, and this much more for each thread's smallest buffers.
# Both allow for Dask's pausing a worker at 80% of its limit.
_MIN_WORKER_BYTES = 256 * _MIB
_MIN_THREAD_BYTES = 64 * _MIB
_ASSUMED_WORKER = {"memory_limit": 1024 * _MIB, "nthreads": 1}  # For a cluster that has no workers yet.

# A worker's memory, divided by these, gives the planned size of a piece and the largest that is allowed.
_PLANNED_PIECES_PER_WORKER = 16
_LARGEST_PIECES_PER_WORKER = 3
_MAX_PLANNED_PIECE_BYTES = 256 * _MIB


def list_workers(client: Any) -> Workers:
    """Return a cluster's workers. Raise if one is so small that Dask would pause it for good, or kill it."""
    if client.asynchronous:
        raise TypeError("engine must be a blocking Client, not one with asynchronous=True")
    workers: Workers = client.scheduler_info(n_workers=-1)["workers"]
    for address, worker in workers.items():
        needed = _MIN_WORKER_BYTES + _MIN_THREAD_BYTES * worker["nthreads"]
        if worker["memory_limit"] and worker["memory_limit"] < needed:
            raise NotEnoughMemoryError(
                f"the Dask worker {address} has a memory limit of {format_size(worker['memory_limit'])}, and needs "
                f"{format_size(needed)} for {format_count(worker['nthreads'], 'thread')}. Give each worker "
                f"{format_size(_MIN_WORKER_BYTES)}, and {format_size(_MIN_THREAD_BYTES)} more for each thread"
            )
    return workers


def fit_to_workers(budget: Budget, workers: Workers) -> Budget:
    """Return the budget of the worker that has the least memory for each thread.

    The client sizes by it what all tasks share, such as a writer's row groups and upload buffers.
    """
    budgets = [
        replace(budget, limit=budget.on_worker(worker["memory_limit"], "").limit, threads=worker["nthreads"])
        for worker in list(workers.values()) or [_ASSUMED_WORKER]
    ]
    return min(budgets, key=lambda each: each.limit // each.threads)


class ShuffleSizes(NamedTuple):
    """Sizes in bytes that suit the smallest worker. They hold for a whole job, so a rerun combines the same rows.

    Attributes:
        worker_bytes: The smallest worker's memory limit.
        table_bytes: What a task partitions at a time.
    """

    worker_bytes: int
    table_bytes: int

    @classmethod
    def of(cls, workers: Workers, budget: Budget) -> Self:
        """``budget`` is what `fit_to_workers` has returned."""
        known = list(workers.values()) or [_ASSUMED_WORKER]
        memory = min(worker["memory_limit"] or default_memory_limit() for worker in known)
        task_bytes = budget.limit // budget.threads
        return cls(memory, table_bytes=min(max(task_bytes // 8, _MIB), 64 * _MIB))

    @property
    def piece_bytes(self) -> int:
        """The planned size of the pieces in which blocks go from one worker to another."""
        return min(self.worker_bytes // _PLANNED_PIECES_PER_WORKER, _MAX_PLANNED_PIECE_BYTES)

    def calls_for_compression(self, shuffle_bytes: int) -> bool:
        """Tell whether a partition could come near a worker's memory limit, past which Dask refuses its task."""
        return shuffle_bytes > self.worker_bytes // 2

    def refuse_large_piece(self, piece_bytes: int) -> None:
        """A piece is in memory whole while it is sent, so one that is far larger than planned would kill a worker."""
        needed = piece_bytes * _LARGEST_PIECES_PER_WORKER
        if needed > self.worker_bytes:
            raise NotEnoughMemoryError(
                f"a task must send {format_size(piece_bytes)} of shuffled rows in one piece, for which each worker "
                f"needs {format_size(needed)} of memory, and the smallest has {format_size(self.worker_bytes)}. "
                "Use larger workers, or cut the shuffle's input into more partitions"
            )
