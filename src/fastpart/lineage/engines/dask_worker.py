"""What runs on Dask's workers. Each task is a function of its arguments alone, so a rerun gives the same rows."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from distributed import get_worker

from fastpart._arrow.batches import Batches
from fastpart._runtime.budget import Budget
from fastpart.errors import TaskCancelledError
from fastpart.lineage.engines.base import Task
from fastpart.lineage.engines.blocks import SerializedBlock, load_blocks
from fastpart.lineage.engines.program import Context, Program
from fastpart.lineage.operators.exchange import reduce_side
from fastpart.shuffle.bound_spec import BoundSpec

Work = Callable[[int, Batches], Any]

_STOP_SECONDS = 30
_JOBS_REMEMBERED = 1024


@dataclass(frozen=True)
class OnReader:
    task: Task
    schema: pa.Schema

    def __call__(self, partition: int, batches: Batches) -> Any:
        return self.task(partition, pa.RecordBatchReader.from_batches(self.schema, batches))


@dataclass(frozen=True)
class StageWork:
    """What the tasks of one stage share."""

    job: str
    program: Program
    shuffles: dict[int, BoundSpec]  # By input.
    work: Work
    budget: Budget  # For a whole worker.
    sorts: int  # The most that one task has under way.


def run_task(
    stage: StageWork, partition: int, inputs: dict[tuple[int, int], Any], *blocks: SerializedBlock
) -> Any:
    """``inputs`` gives, for each input's partition, that of a scan or a slice of ``blocks``."""
    worker = get_worker()
    whole = stage.budget.on_worker(worker.memory_manager.memory_limit, worker.local_directory)
    budget = whole.share(worker.state.nthreads * max(stage.sorts, 1))

    def read(at: int, own: int) -> Batches:
        if (sides := stage.shuffles.get(at)) is None:
            return inputs[at, own].batches(budget=replace(whole, threads=worker.state.nthreads), meter=None)
        return reduce_side(sides, load_blocks(sides, blocks[inputs[at, own]]), budget)

    with _running(stage.job) as stop, stage.program.task(partition, Context(read, budget, stop)) as batches:
        if stop.is_set():
            raise TaskCancelledError
        return stage.work(partition, batches)


@dataclass
class _Job:
    stop: threading.Event = field(default_factory=threading.Event)
    tasks: int = 0


# Dask cannot cancel a task that has started. Ended jobs are remembered, for a task that is still on its way here.
_jobs: dict[str, _Job] = {}
_jobs_lock = threading.Lock()


@contextmanager
def _running(name: str) -> Iterator[threading.Event]:
    with _jobs_lock:
        job = _jobs.setdefault(name, _Job())
        job.tasks += 1
    try:
        yield job.stop
    finally:
        with _jobs_lock:
            job.tasks -= 1


async def stop_job(name: str) -> None:
    """Have a job's tasks on this worker stop at their next batch, and wait for that."""
    with _jobs_lock:
        job = _jobs.setdefault(name, _Job())
        for old in [key for key, each in _jobs.items() if not each.tasks][:-_JOBS_REMEMBERED]:
            del _jobs[old]
    job.stop.set()
    deadline = time.monotonic() + _STOP_SECONDS
    while job.tasks and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
