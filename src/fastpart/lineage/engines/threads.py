"""The engine that runs stages on this process's threads."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, estimate_bytes
from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.errors import TaskCancelledError
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.engines.base import Task, sorts_per_task
from fastpart.lineage.engines.program import Context, Program, compile_stage, mark
from fastpart.lineage.operators.exchange import map_side, reduce_side
from fastpart.lineage.operators.rows import Cast, MapPartitions, Select, Transform
from fastpart.lineage.operators.scans import FileScan, StreamScan
from fastpart.lineage.plan import Node
from fastpart.lineage.stages import Stage, last_readers
from fastpart.partitioners import PartitionIdPassthrough
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.shuffler import Shuffle
from fastpart.shuffle.spec import ShuffleSpec

_MOST_BLOCK_BYTES = 16 << 20


class Threads:
    """Holds each shuffle in a `Shuffle`. The limit is shared evenly by all that can hold rows at one time."""

    def __init__(self, stages: list[Stage], budget: Budget, progress: Progress | None = None) -> None:
        endings = [0] * len(stages)
        for last in last_readers(stages).values():
            endings[last] += 1
        held = most = 0
        for stage in stages:
            held += stage.kind == "shuffle"
            most = max(most, held + bool(sorts_per_task(stage)))
            held -= endings[stage.id]
        self._budget = budget.share(most)
        self._shuffles: dict[
            ShuffleDependency, tuple[Shuffle, BoundSpec | None]
        ] = {}  # With what is left to reduce.
        scans = [node.scan for stage in stages for node in stage.members if node.scan is not None]
        self._reading = progress and ProgressMeter(
            progress, "Reading", sum(int(scan.sizes.sum()) for scan in scans)
        )

    def shuffle(self, stage: Stage, dependency: ShuffleDependency) -> None:
        sides = stored = dependency.sides
        # A Shuffle reduces many partitions in one go, so a failure of the user's function could not name one.
        reduces_later = sides.combiner is not None and sides.combiner.calls_user_functions
        if reduces_later:
            spec = ShuffleSpec(PartitionIdPassthrough(sides.num_parts), serializer=sides.spec.serializer)
            stored = BoundSpec(spec, sides.block_schema)
        is_ours = not any(
            isinstance(each.step, MapPartitions) or isinstance(each.scan, StreamScan)
            for each in stage.members
        )
        shuffle = Shuffle.of(stored, self._budget, read_by_threads=True, is_trusting=is_ours)
        self._shuffles[dependency] = shuffle, sides if reduces_later else None

        def write(partition: int, batches: Batches) -> None:
            if stored.keys:
                shuffle.write(batches, source=partition)
            else:
                for block, ids in map_side(
                    sides, partition, batches, min(self._budget.block, _MOST_BLOCK_BYTES)
                ):
                    shuffle.write_block(block, ids, source=partition)

        self._run(stage, write, range(stage.num_tasks))
        try:
            shuffle.finish()
        except Exception as error:
            mark(error, f"the shuffle after stage {stage.id}")
            raise

    def run(
        self, stage: Stage, task: Task, partitions: RowIndices, meter: ProgressMeter | None = None
    ) -> list[Any]:
        def run_one(partition: int, batches: Batches) -> Any:
            result = task(partition, pa.RecordBatchReader.from_batches(stage.node.schema, batches))
            if meter:
                meter.add(1)
            return result

        results = self._run(stage, run_one, partitions.tolist())
        if self._reading and stage.kind == "result":
            self._reading.finish()
        return results

    def stream(self, stage: Stage, meter: ProgressMeter | None) -> Batches:
        """Yield a stage's rows in order. Each thread reads a partition, and keeps about a batch of it ahead."""
        program, context = self._compile(stage, range(stage.num_tasks), False)

        def rows(partition: int) -> Any:
            with program.task(partition, context) as batches:
                yield from batches

        def read_ahead(reader: tuple[Any, list[pa.RecordBatch]]) -> None:
            batches, ready = reader
            room = context.budget.batch - sum(map(estimate_bytes, ready))
            while room > 0 and (batch := next(batches, None)) is not None:
                ready.append(batch)
                room -= estimate_bytes(batch) + 1

        waiting = iter(range(stage.num_tasks))
        readers: deque[tuple[Any, list[pa.RecordBatch]]] = deque()
        try:
            while True:
                readers += [(rows(at), []) for at in islice(waiting, self._budget.threads - len(readers))]
                if not readers:
                    return
                run_each(read_ahead, readers)
                batches, ready = readers[0]
                while ready:
                    yield ready.pop(0)
                if batches.gi_frame is None:
                    readers.popleft()
                    if meter:
                        meter.add(1)
        finally:
            for batches, _ in readers:
                batches.close()

    def filled(self, stage: Stage) -> RowIndices:
        links = stage.node.dependencies
        if stage.node.step is None and len(links) == 1 and isinstance(links[0], ShuffleDependency):
            return self._shuffles[links[0]][0].sizes.nonzero()[0]
        return np.arange(stage.num_tasks)

    def release(self, dependency: ShuffleDependency) -> None:
        self._shuffles.pop(dependency)[0].close()

    def close(self) -> None:
        with ExitStack() as stack:
            for shuffle, _ in self._shuffles.values():
                stack.callback(shuffle.close)

    def _compile(self, stage: Stage, partitions: Sequence[int], gathers: bool) -> tuple[Program, Context]:
        program, inputs = compile_stage(stage)
        budget = self._budget.share(
            max(sorts_per_task(stage), 1) * min(self._budget.threads, len(partitions))
        )
        remote = {at: scan for at, scan in inputs.items() if isinstance(scan, FileScan) and scan.is_remote}
        reads = [pair for partition in partitions for pair in program.inputs_of(partition)] if remote else []
        for at, scan in remote.items():
            inputs[at] = scan.reading_ahead(
                (own for input, own in reads if input == at), self._budget.share(len(remote)).in_transit
            )

        reading = self._budget.in_bulk if gathers and all(map(_is_plain, stage.members)) else self._budget

        def read(at: int, partition: int) -> Batches:
            if not isinstance(item := inputs[at], ShuffleDependency):
                return item[partition].batches(budget=reading, meter=self._reading)
            shuffle, sides = self._shuffles[item]
            rows = shuffle.read(partition)
            return (batch for batch in rows) if sides is None else reduce_side(sides, rows, budget)

        return program, Context(read, budget.in_bulk if gathers else budget, threading.Event())

    def _run(self, stage: Stage, work: Callable[[int, Batches], Any], partitions: Any) -> list[Any]:
        program, context = self._compile(stage, partitions, True)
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
            first = next((each for each in failures if not isinstance(each, TaskCancelledError)), None)
            if first is None:
                raise
        finally:
            context.stop.set()
        raise first


def _is_plain(node: Node) -> bool:
    """Tell whether a step's memory is no more than a batch or two, and none of it the user's."""
    return node.step is None or isinstance(node.step, Cast | Select | Transform)
