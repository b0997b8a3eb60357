"""What runs stages, and the engine that does so on this process's threads."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import pyarrow as pa

from fastpart._kernels.threads import get_num_threads, run_each
from fastpart._sizes import default_memory_limit
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.exchange import Batches, Limits
from fastpart.lineage.joins import Join
from fastpart.lineage.program import Context, Stopped, compile_stage, mark
from fastpart.lineage.stages import Stage
from fastpart.lineage.steps import Within
from fastpart.partitioners import PartitionIdPassthrough
from fastpart.shuffle import Shuffle
from fastpart.shuffle.take import Rows

Task = Callable[[int, pa.RecordBatchReader], Any]
OnDone = Callable[[int, Any], None]
SpillDir = str | os.PathLike[str] | None

_MOST_BLOCK_BYTES = 16 << 20


class Engine(Protocol):
    """Runs the stages of one job, in the order given."""

    def shuffle(self, stage: Stage, dependency: ShuffleDependency) -> None:
        """Make a stage's rows available to the stages that read ``dependency``."""

    def run(self, stage: Stage, task: Task, partitions: Rows, on_done: OnDone | None) -> list[Any]:
        """Return what ``task`` makes of each of these partitions of a stage."""

    def release(self, dependency: ShuffleDependency) -> None:
        """Drop a shuffle that no later stage reads."""

    def close(self) -> None:
        """See that no task is running, and free all that is held."""


def last_readers(stages: list[Stage]) -> dict[ShuffleDependency, int]:
    """Return the id of the last stage that reads each shuffle."""
    return {
        parent._output: stage.id
        for stage in stages
        for parent in stage.parents
        if isinstance(parent._output, ShuffleDependency)
    }


def sorts_per_task(stage: Stage) -> int:
    """Return how many sorts and aggregations a task of this stage may have under way at once."""
    depths: dict[Any, int] = {}
    for member in stage._members:
        above = [
            int(each.aggregator is not None) if isinstance(each, ShuffleDependency) else depths[each.parent]
            for each in member._dependencies
        ]
        if isinstance(step := member._step, Join):
            depths[member] = sum(above) + sum(side.sorting is not None for side in (step.left, step.right))
        else:  # The partitions of a union are read one after another.
            depths[member] = max(above, default=0) + isinstance(step, Within)
    return depths[stage.dataset]


class Threads:
    """Holds each shuffle in a `Shuffle`. The limit is shared evenly by all that can hold rows at one time."""

    def __init__(self, stages: list[Stage], memory_limit: int | None, spill_dir: SpillDir) -> None:
        endings = [0] * len(stages)
        for last in last_readers(stages).values():
            endings[last] += 1
        held = most = 0
        for stage in stages:
            held += stage.kind == "shuffle"
            most = max(most, held + bool(sorts_per_task(stage)))
            held -= endings[stage.id]
        self._limits = Limits(max((memory_limit or default_memory_limit()) // max(most, 1), 1), spill_dir)
        self._readers: dict[ShuffleDependency, Callable[[int, Limits], Batches]] = {}
        self._shuffles: dict[ShuffleDependency, Shuffle] = {}

    def shuffle(self, stage: Stage, dependency: ShuffleDependency) -> None:
        exchange = dependency._exchange()
        block_bytes = min(self._limits.memory_limit // (16 * get_num_threads()), _MOST_BLOCK_BYTES)
        # A Shuffle reduces many partitions in one go, so a failure of the user's function could not name one.
        reduces_later = exchange.calls_user_functions
        if reduces_later:
            options = {
                "schema": exchange.block_schema,
                "serializer": exchange.serializer,
                **self._limits._asdict(),
            }
            shuffle = Shuffle(PartitionIdPassthrough(exchange.num_parts), **options)
        else:
            shuffle = exchange.open(self._limits)
        self._shuffles[dependency] = shuffle

        def write(partition: int, batches: Batches) -> None:
            if dependency.by and not reduces_later:
                shuffle.write(batches, source=partition)
            else:
                for block, ids in exchange.map_side(partition, batches, block_bytes):
                    shuffle.write_block(block, ids, source=partition)

        def read(partition: int, limits: Limits) -> Batches:
            rows = shuffle.read(partition)
            return exchange.reduce_side(rows, limits) if reduces_later else (batch for batch in rows)

        self._run(stage, write, range(stage.num_tasks))
        try:
            shuffle.finish()
        except Exception as error:
            mark(error, f"the shuffle after stage {stage.id}")
            raise
        self._readers[dependency] = read

    def run(self, stage: Stage, task: Task, partitions: Rows, on_done: OnDone | None) -> list[Any]:
        reporting, schema = threading.Lock(), stage.dataset.schema

        def run_one(partition: int, batches: Batches) -> Any:
            result = task(partition, pa.RecordBatchReader.from_batches(schema, batches))
            if on_done:
                with reporting:
                    on_done(partition, result)
            return result

        return self._run(stage, run_one, partitions.tolist())

    def release(self, dependency: ShuffleDependency) -> None:
        del self._readers[dependency]
        self._shuffles.pop(dependency).close()

    def close(self) -> None:
        with ExitStack() as stack:
            for shuffle in self._shuffles.values():
                stack.callback(shuffle.close)

    def _run(self, stage: Stage, work: Callable[[int, Batches], Any], partitions: Any) -> list[Any]:
        program, inputs = compile_stage(stage)
        sorts = max(sorts_per_task(stage), 1) * min(get_num_threads(), max(len(partitions), 1))
        limits = self._limits._replace(memory_limit=max(self._limits.memory_limit // sorts, 1))

        def read(at: int, partition: int) -> Batches:
            if isinstance(item := inputs[at], ShuffleDependency):
                return self._readers[item](partition, limits)
            assert item._parts is not None
            return item._parts[partition].batches()

        context = Context(read, limits, threading.Event())
        failures: list[BaseException] = []

        def run_one(partition: int) -> Any:
            try:
                with program.task(partition, context) as batches:
                    return work(partition, batches)
            except BaseException as error:
                failures.append(error)
                context.stop.set()
                raise

        try:
            return run_each(run_one, partitions)
        except Exception:
            # Those after the first only follow from it.
            first = next((each for each in failures if not isinstance(each, Stopped)), None)
            if first is None:
                raise
        finally:
            context.stop.set()
        raise first
