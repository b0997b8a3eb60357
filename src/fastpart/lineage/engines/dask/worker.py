"""What runs on Dask's workers. Each task is a function of its arguments alone, so a rerun gives the same rows."""

import asyncio
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from distributed import get_worker

from fastpart._arrow.batches import Batches
from fastpart._runtime.budget import Budget
from fastpart.errors import TaskCancelledError
from fastpart.lineage.engines.base import Task
from fastpart.lineage.engines.dask.block_files import Block, TaskOutput
from fastpart.lineage.engines.dask.blocks import BlockRange, read_partition, write_blocks
from fastpart.lineage.engines.program import Program, TaskContext
from fastpart.lineage.operators.exchange import run_map_side
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.routing import Ids

# For each partition of each of a program's inputs, that partition of a scan, or a slice of the task's blocks.
TaskInputs = dict[tuple[int, int], Any]

_STOP_TIMEOUT_SECONDS = 30  # How long a job that ends waits for its running tasks.
_STOP_POLL_SECONDS = 0.01
_MAX_ENDED_JOBS = 1024


@dataclass(frozen=True)
class StageWork:
    """What the tasks of one stage share."""

    job: str
    program: Program
    shuffles: dict[int, BoundSpec]  # By the index of the program's input.
    output: Task | BoundSpec  # What makes a result of a partition, or the shuffle that the rows go to.
    budget: Budget  # For a whole worker.
    sorts: int  # The most sorts and aggregations that one task runs at once.


def run_task(stage: StageWork, partition: int, inputs: TaskInputs, *blocks: Block) -> Any:
    """Return what the stage's task makes of one partition."""
    assert not isinstance(stage.output, BoundSpec)
    with _open_partition(stage, partition, inputs, blocks) as batches:
        return stage.output(partition, pa.RecordBatchReader.from_batches(stage.program.schema, batches))


def run_shuffle_write(
    stage: StageWork, target: BlockRange, partitions: range, inputs: TaskInputs, *blocks: Block
) -> TaskOutput:
    """Run the map side on some neighbouring partitions, and return their blocks for the first round."""
    spec = stage.output
    assert isinstance(spec, BoundSpec)

    def map_partitions() -> Generator[tuple[pa.Table, Ids], None, None]:
        for partition in partitions:
            with _open_partition(stage, partition, inputs, blocks) as batches:
                yield from run_map_side(spec, partition, batches, target.sizes.table_bytes)

    with closing(map_partitions()) as tables:
        try:
            return write_blocks(spec, target, tables)
        except Exception as error:
            tables.throw(error)  # The open partition adds its place to the error, and raises it.
            raise


@contextmanager
def _open_partition(
    stage: StageWork, partition: int, inputs: TaskInputs, blocks: tuple[Block, ...]
) -> Iterator[Batches]:
    task_budget = find_task_budget(stage.budget)
    budget = task_budget.share(stage.sorts)

    def read_input(index: int, input_partition: int) -> Batches:
        source = inputs[index, input_partition]
        spec = stage.shuffles.get(index)
        if spec is None:
            return source.batches(budget=task_budget, meter=None)
        span: slice = source
        return read_partition(spec, blocks[span], budget)

    with (
        _count_running_task(stage.job) as stop,
        stage.program.open_task(partition, TaskContext(read_input, budget, stop)) as batches,
    ):
        if stop.is_set():
            raise TaskCancelledError
        yield batches


@dataclass(frozen=True)
class ItemWork:
    """What all the tasks of one `Job.map` share."""

    job: str
    work: Callable[[Any, Budget], Any]
    budget: Budget


def run_item(shared: ItemWork, item: Any) -> Any:
    with _count_running_task(shared.job) as stop:
        if stop.is_set():
            raise TaskCancelledError
        return shared.work(item, find_task_budget(shared.budget))


def find_task_budget(budget: Budget) -> Budget:
    """Return one task's share of a job's budget on this worker. Dask runs a task on each thread, whatever they hold."""
    worker = get_worker()
    whole = budget.on_worker(worker.memory_manager.memory_limit, worker.local_directory)
    return Budget(max(whole.limit // worker.state.nthreads, 1), 1, whole.spill_dir, whole.is_stated)


@dataclass
class _Job:
    """How many of a job's tasks run on this worker, and the event that stops them."""

    stop: threading.Event = field(default_factory=threading.Event)
    tasks: int = 0


# Dask cannot cancel a task that has started. Ended jobs are remembered, for a task that is still on its way here.
_jobs: dict[str, _Job] = {}
_jobs_lock = threading.Lock()


@contextmanager
def _count_running_task(name: str) -> Iterator[threading.Event]:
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
        idle = [other for other, state in _jobs.items() if not state.tasks]
        for oldest in idle[:-_MAX_ENDED_JOBS]:
            del _jobs[oldest]
    job.stop.set()
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    while job.tasks and time.monotonic() < deadline:
        await asyncio.sleep(_STOP_POLL_SECONDS)
