"""What runs on Dask's workers. Each task is a function of its arguments alone, so a rerun gives the same rows."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from distributed import get_worker

from fastpart._sizes import default_memory_limit
from fastpart.lineage.engine import SpillDir, Task
from fastpart.lineage.exchange import Batches, Exchange, Limits, realigned
from fastpart.lineage.program import Context, Program, Stopped
from fastpart.shuffle.memory import gather
from fastpart.shuffle.routing import Ids, Routing

Work = Callable[[int, Batches], Any]

# Fixed, so that a rerun on another worker combines the same rows, and rounds its float sums alike.
_DEAL_BYTES = 64 << 20
_STOP_SECONDS = 30
_JOBS_REMEMBERED = 1024


class Block:
    """Serialized batches bound for a run of partitions, each with its rows' ids unless the run is of one."""

    def __init__(self) -> None:
        self.batches: list[tuple[Any, Ids | None]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.batches = [
            (data if isinstance(data, bytes) else realigned(data), ids) for data, ids in state["batches"]
        ]

    def __sizeof__(self) -> int:  # Dask places and spills by this.
        return 64 + sum(
            memoryview(data).nbytes + (0 if ids is None else ids.nbytes) for data, ids in self.batches
        )


class Route(NamedTuple):
    """Deals rows of partitions ``first`` to ``stop`` into blocks of ``width`` partitions."""

    exchange: Exchange
    width: int
    first: int
    stop: int

    def deal_stream(self, partition: int, batches: Batches) -> list[Block]:
        return self.deal(self.exchange.map_side(partition, batches, _DEAL_BYTES))

    def deal(self, tables: Iterable[tuple[pa.Table, Ids]]) -> list[Block]:
        blocks = [Block() for _ in range(self.first, self.stop, self.width)]
        for table, ids in tables:
            routing = Routing((ids - self.first) // self.width, len(blocks))
            table, moved = routing.move_table(table), routing.move_numpy(ids) if self.width > 1 else None
            for block, (start, stop) in zip(blocks, pairwise(routing.bounds.tolist()), strict=True):
                for batch in table[start:stop].to_batches() if start < stop else ():
                    own = None if moved is None else moved[start : start + len(batch)].copy()
                    data = self.exchange.serializer.dumps(batch)
                    block.batches.append((data if isinstance(data, pa.Buffer) else bytes(data), own))
                    start += len(batch)
        return blocks


def _loaded(exchange: Exchange, blocks: Iterable[Block]) -> Batches:
    return (
        exchange.serializer.loads(data, exchange.block_schema) for each in blocks for data, _ in each.batches
    )


def deal_blocks(exchange: Exchange, route: tuple[int, int, int], *blocks: Block) -> list[Block]:
    ids = np.concatenate([np.zeros(0, np.int32), *(ids for each in blocks for _, ids in each.batches)])

    def tables() -> Iterator[tuple[pa.Table, Ids]]:
        start = 0
        for table in gather(
            (pa.Table.from_batches([each]) for each in _loaded(exchange, blocks)), _DEAL_BYTES
        ):
            yield table, ids[start : (start := start + table.num_rows)]

    return Route(exchange, *route).deal(tables())


@dataclass(frozen=True)
class OnReader:
    task: Task
    schema: pa.Schema

    def __call__(self, partition: int, batches: Batches) -> Any:
        return self.task(partition, pa.RecordBatchReader.from_batches(self.schema, batches))


@dataclass(frozen=True)
class Plan:
    """What the tasks of one stage share."""

    job: str
    program: Program
    exchanges: dict[int, Exchange]  # By input.
    work: Work
    memory_limit: int | None  # For a whole worker.
    spill_dir: SpillDir
    sorts: int  # The most that one task has under way.

    def limits(self) -> Limits:
        worker = get_worker()
        limit = self.memory_limit or (worker.memory_manager.memory_limit or default_memory_limit()) // 4
        share = limit // (worker.state.nthreads * max(self.sorts, 1))
        return Limits(max(share, 1), self.spill_dir or worker.local_directory)


def run_task(plan: Plan, partition: int, parts: dict[tuple[int, int], Any], *blocks: Block) -> Any:
    """``parts`` gives, for each input's partition, a part of a source or a slice of ``blocks``."""
    limits = plan.limits()

    def read(at: int, own: int) -> Batches:
        if (exchange := plan.exchanges.get(at)) is None:
            return parts[at, own].batches()
        return exchange.reduce_side(_loaded(exchange, blocks[parts[at, own]]), limits)

    with _running(plan.job) as stop, plan.program.task(partition, Context(read, limits, stop)) as batches:
        if stop.is_set():
            raise Stopped
        return plan.work(partition, batches)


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
