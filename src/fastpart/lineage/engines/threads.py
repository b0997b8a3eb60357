"""The engine that runs stages on this process's threads."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, estimate_bytes
from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.errors import TaskCancelledError
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.engines.base import Task, count_sorts_per_task
from fastpart.lineage.engines.program import (
    Program,
    StageInputs,
    TaskContext,
    add_error_location,
    compile_stage,
)
from fastpart.lineage.operators.exchange import run_map_side, run_reduce_side
from fastpart.lineage.operators.file_scans import FileScan
from fastpart.lineage.stages import Stage, find_last_readers
from fastpart.partitioners import PartitionIdPassthrough

if TYPE_CHECKING:  # These are imported where they are used, so that a look-up starts sooner.
    from fastpart.shuffle.bound_spec import BoundSpec
    from fastpart.shuffle.shuffler import Shuffle

# A round-robin shuffle combines nothing, so larger blocks would only hold more memory.
_MAX_ROUND_ROBIN_BLOCK_BYTES = 16 << 20


class _ShuffleOutput(NamedTuple):
    shuffle: "Shuffle"
    reduce_in_task: "BoundSpec | None"  # The reduce side, if the shuffle leaves it to the task that reads.


class _PartitionReader:
    """Holds one partition's stream, and the batches that were read ahead of the consumer."""

    def __init__(self, program: Program, partition: int, context: TaskContext) -> None:
        self.batches = self._run_task(program, partition, context)
        self.ready: deque[pa.RecordBatch] = deque()
        self.is_at_end = False
        self._max_bytes = context.budget.batch_bytes

    def read_ahead(self) -> None:
        bytes_left = self._max_bytes - sum(map(estimate_bytes, self.ready))
        while bytes_left > 0:
            batch = next(self.batches, None)
            if batch is None:
                self.is_at_end = True
                return
            self.ready.append(batch)
            bytes_left -= max(estimate_bytes(batch), 1)

    @staticmethod
    def _run_task(
        program: Program, partition: int, context: TaskContext
    ) -> Generator[pa.RecordBatch, None, None]:
        with program.open_task(partition, context) as batches:
            yield from batches


class ThreadEngine:
    """Holds the output of each shuffle, in memory or spilled, until its last reader has run.

    The memory limit is shared evenly by all that can hold rows at one time, and as many tasks run at once as it
    has room for. A task that fails stops the other tasks at their next batch, and its error is raised. `close` then frees the shuffles and their spill files.
    """

    def __init__(self, stages: list[Stage], budget: Budget, progress: Progress | None = None) -> None:
        self._budget = budget.share(_count_memory_holders(stages))
        self._shuffles: dict[ShuffleDependency, _ShuffleOutput] = {}
        self._read_meter = None
        if progress is not None:
            scans = [node.scan for stage in stages for node in stage.nodes if node.scan is not None]
            self._read_meter = ProgressMeter(
                progress, "Reading", sum(int(scan.sizes.sum()) for scan in scans)
            )

    def write_shuffle(self, stage: Stage, dependency: ShuffleDependency) -> None:
        from fastpart.shuffle.bound_spec import BoundSpec
        from fastpart.shuffle.shuffler import Shuffle
        from fastpart.shuffle.spec import ShuffleSpec

        spec = stored_spec = dependency.bound_spec
        reduce_in_task = None
        if spec.combiner is not None and spec.combiner.calls_user_functions:
            # A Shuffle reduces many partitions in one go, so a failure of the user's function could not name one.
            by_ids = ShuffleSpec(PartitionIdPassthrough(spec.num_parts), serializer=spec.spec.serializer)
            stored_spec, reduce_in_task = BoundSpec(by_ids, spec.block_schema), spec
        inputs_are_immutable = not stage.node.has_batches_from_user
        shuffle = Shuffle.of(
            stored_spec, self._budget, read_by_threads=True, inputs_are_immutable=inputs_are_immutable
        )
        self._shuffles[dependency] = _ShuffleOutput(shuffle, reduce_in_task)
        block_bytes = min(self._budget.block_bytes, _MAX_ROUND_ROBIN_BLOCK_BYTES)

        def write_partition(partition: int, batches: Batches) -> None:
            if stored_spec.keys:
                shuffle.write(batches, source=partition)
                return
            for block, ids in run_map_side(spec, partition, batches, block_bytes):
                shuffle.write_block(block, ids, source=partition)

        self._run_tasks(stage, write_partition, range(stage.num_tasks))
        try:
            shuffle.finish()
        except Exception as error:
            add_error_location(error, f"the shuffle after stage {stage.id}")
            raise

    def run(
        self, stage: Stage, task: Task, partitions: RowIndices, meter: ProgressMeter | None = None
    ) -> list[Any]:
        def run_on_reader(partition: int, batches: Batches) -> Any:
            result = task(partition, pa.RecordBatchReader.from_batches(stage.node.schema, batches))
            if meter:
                meter.add(1)
            return result

        results = self._run_tasks(stage, run_on_reader, partitions.tolist())
        if self._read_meter and stage.kind == "result":
            self._read_meter.finish()
        return results

    def stream(self, stage: Stage, meter: ProgressMeter | None) -> Batches:
        """Yield a stage's rows in order. Each thread reads a partition, and keeps about a batch of it ahead."""
        program, context = self._prepare_tasks(stage, range(stage.num_tasks), is_streaming=True)
        waiting = iter(range(stage.num_tasks))
        readers: deque[_PartitionReader] = deque()
        rounds = self._budget.new_task_group()
        try:
            while True:
                for partition in islice(waiting, self._budget.threads - len(readers)):
                    readers.append(_PartitionReader(program, partition, context))
                if not readers:
                    return
                with (
                    rounds.ensure_task()
                ):  # One task for all, since a reader that waited would stop the round.
                    run_each(_PartitionReader.read_ahead, readers)
                # All the finished partitions make way, or else the next round would have work for one thread only.
                while readers:
                    current = readers[0]
                    while current.ready:
                        yield current.ready.popleft()
                    if not current.is_at_end:
                        break
                    readers.popleft()
                    if meter:
                        meter.add(1)
        finally:
            for reader in readers:
                reader.batches.close()

    def list_nonempty_partitions(self, stage: Stage) -> RowIndices:
        if stage.node.step is None and len(stage.node.dependencies) == 1:
            (dependency,) = stage.node.dependencies
            if isinstance(dependency, ShuffleDependency):
                return np.flatnonzero(self._shuffles[dependency].shuffle.sizes)
        return np.arange(stage.num_tasks)

    def release(self, dependency: ShuffleDependency) -> None:
        self._shuffles.pop(dependency).shuffle.close()

    def close(self) -> None:
        with ExitStack() as stack:
            for output in self._shuffles.values():
                stack.callback(output.shuffle.close)

    def _prepare_tasks(
        self, stage: Stage, partitions: Sequence[int], *, is_streaming: bool
    ) -> tuple[Program, TaskContext]:
        program, inputs = compile_stage(stage)
        if not self._skips_buckets(stage, inputs):  # Otherwise each task fetches only what it comes to read.
            inputs = self._prefetch_scans_inputs(program, inputs, partitions)
        num_running = min(self._budget.threads, len(partitions))
        task_budget = self._budget.share(max(count_sorts_per_task(stage), 1) * num_running)
        scan_budget = self._budget
        if not is_streaming and all(
            node.step is None or node.step.allows_large_batches for node in stage.nodes
        ):
            scan_budget = scan_budget.with_large_batches

        def read_input(index: int, partition: int) -> Batches:
            source = inputs[index]
            if not isinstance(source, ShuffleDependency):
                return source[partition].batches(budget=scan_budget, meter=self._read_meter)
            shuffle, reduce_in_task = self._shuffles[source]
            rows = shuffle.read(partition)
            if reduce_in_task is not None:
                return run_reduce_side(reduce_in_task, rows, task_budget)
            return (batch for batch in rows)

        step_budget = task_budget if is_streaming else task_budget.with_large_batches
        return program, TaskContext(read_input, step_budget, threading.Event())

    def _skips_buckets(self, stage: Stage, inputs: StageInputs) -> bool:
        """Tell whether a join leaves several buckets unread. One says little: Iceberg's for null keys is often empty."""
        if not any(node.step is not None and node.step.skips_buckets for node in stage.nodes):
            return False
        shuffles = [
            self._shuffles[link].shuffle for link in inputs.values() if isinstance(link, ShuffleDependency)
        ]
        return any(np.count_nonzero(np.equal(shuffle.sizes, 0)) > 1 for shuffle in shuffles)

    def _prefetch_scans_inputs(
        self, program: Program, inputs: StageInputs, partitions: Sequence[int]
    ) -> StageInputs:
        """Have the scans of object stores fetch ahead, in the order in which the tasks will read them."""
        scans = {
            index: scan for index, scan in inputs.items() if isinstance(scan, FileScan) and scan.prefetches
        }
        if not scans:
            return inputs
        reads = [read for partition in partitions for read in program.list_input_reads(partition)]
        max_bytes = self._budget.share(len(scans)).io_buffer_bytes
        prefetching = dict(inputs)
        for index, scan in scans.items():
            scan_partitions = [read.partition for read in reads if read.operation == index]
            prefetching[index] = scan.with_prefetch(scan_partitions, max_bytes)
        return prefetching

    def _run_tasks(
        self, stage: Stage, work: Callable[[int, Batches], Any], partitions: Sequence[int]
    ) -> list[Any]:
        program, context = self._prepare_tasks(stage, partitions, is_streaming=False)
        failures: list[BaseException] = []

        def run_task(partition: int) -> Any:
            try:
                with program.open_task(partition, context) as batches:
                    return work(partition, batches)
            except BaseException as error:
                failures.append(error)
                context.stop.set()
                raise

        runs_user_code = any(node.step is not None and node.step.calls_user_function for node in stage.nodes)
        try:
            return self._budget.new_task_group(runs_user_code=runs_user_code).run_each(run_task, partitions)
        except Exception:
            # Raise the failure that came first in time. The cancellations of other tasks only follow from it.
            cause = next((error for error in failures if not isinstance(error, TaskCancelledError)), None)
            if cause is None:
                raise
        finally:
            context.stop.set()
        raise cause


def _count_memory_holders(stages: list[Stage]) -> int:
    """Return the most that hold rows at one time: each live shuffle is one, and a stage's sorts together are one."""
    if len(stages) == 1:
        return 1
    released_after = Counter(find_last_readers(stages).values())
    live_shuffles = peak = 0
    for stage in stages:
        if stage.kind == "shuffle":
            live_shuffles += 1
        peak = max(peak, live_shuffles + 1 if count_sorts_per_task(stage) else live_shuffles)
        live_shuffles -= released_after[stage.id]
    return peak
