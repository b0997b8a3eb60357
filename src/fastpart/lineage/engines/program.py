"""A stage as a flat list of operations, which pickles without the rows or the rest of the lineage, and runs a task."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, estimate_bytes
from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart._runtime.limiter import Reservation
from fastpart.errors import TaskCancelledError
from fastpart.lineage.dependencies import (
    OneToOneDependency,
    PruneDependency,
    RangeDependency,
    ShuffleDependency,
)
from fastpart.lineage.operators.base import Step
from fastpart.lineage.operators.exchange import close_all
from fastpart.lineage.operators.scans import Scan
from fastpart.lineage.plan import Node
from fastpart.lineage.stages import Stage

# Each operation pulls from its parent on the same call stack. After so many, the chain goes on in a new thread,
# so that a deep lineage does not pass Python's recursion limit.
_OPERATIONS_PER_STACK = 40
_LAST_OPERATION = 0  # Operations are numbered from the stage's result back to its inputs.

# What each operation without parents reads, by the operation's index.
StageInputs = dict[int, Scan | ShuffleDependency]


class TaskContext(NamedTuple):
    """What an engine gives a task."""

    read_input: Callable[[int, int], Batches]  # Takes the index of an input operation, and a partition.
    budget: Budget
    stop: threading.Event


class PartitionRead(NamedTuple):
    """One partition of one operation."""

    operation: int
    partition: int


class _PartitionMap(NamedTuple):
    """Partition ``p`` reads ``partitions[i]`` of ``operations[i]``, for each ``i`` from ``starts[p]`` to the next."""

    starts: RowIndices
    operations: RowIndices
    partitions: RowIndices


class _Operation(NamedTuple):
    """Reads the same partition of its ``parents``, or those in its ``partition_map``; with neither, it is an input."""

    label: str
    step: Step | None = None
    parents: tuple[int, ...] = ()
    partition_map: _PartitionMap | None = None

    @property
    def is_input(self) -> bool:
        return not self.parents and self.partition_map is None

    def list_reads(self, partition: int) -> list[PartitionRead]:
        if self.partition_map is None:
            return [PartitionRead(parent, partition) for parent in self.parents]
        starts, operations, partitions = self.partition_map
        span = slice(starts[partition], starts[partition + 1])
        return list(map(PartitionRead, operations[span].tolist(), partitions[span].tolist()))


class Program:
    """A stage's operations. It holds no rows, so all the stage's tasks share it."""

    def __init__(self, stage_id: int, schema: pa.Schema, operations: list[_Operation]) -> None:
        self._stage_id, self.schema, self._operations = stage_id, schema, operations

    def list_input_reads(self, partition: int) -> list[PartitionRead]:
        """Return which partitions of which inputs a task reads."""
        waiting = [PartitionRead(_LAST_OPERATION, partition)]
        seen, input_reads = set(), []
        while waiting:
            read = waiting.pop()
            if read in seen:
                continue
            seen.add(read)
            operation = self._operations[read.operation]
            waiting += operation.list_reads(read.partition)
            if operation.is_input:
                input_reads.append(read)
        return input_reads

    @contextmanager
    def open_task(self, partition: int, context: TaskContext) -> Iterator[Batches]:
        """Yield a partition's rows. An error in the block gains the stage and the partition."""
        try:
            result = PartitionRead(_LAST_OPERATION, partition)
            with closing(self._stream(result, context, depth=1, task=partition)) as batches:
                yield batches
        except Exception as error:
            add_error_location(error, f"stage {self._stage_id}, partition {partition}")
            raise

    def _stream(self, read: PartitionRead, context: TaskContext, depth: int, task: int) -> Any:
        operation, partition = self._operations[read.operation], read.partition
        inputs = [
            self._stream(parent, context, depth + 1, task) for parent in operation.list_reads(partition)
        ]
        if depth % _OPERATIONS_PER_STACK == 0:
            inputs = list(map(_read_on_new_thread, inputs))
        batches: Batches = iter(())
        try:
            if context.stop.is_set():
                raise TaskCancelledError
            if operation.step is not None:
                batches = operation.step(partition, inputs, context.budget)
            elif operation.is_input:
                batches = _count_batches(context.read_input(read.operation, partition))
            else:
                batches = (batch for stream in inputs for batch in stream)
            for batch in batches:
                if context.stop.is_set():
                    raise TaskCancelledError
                if batch.num_rows:
                    yield batch
        except Exception as error:
            location = f"stage {self._stage_id}, partition {task}, at {operation.label}"
            if partition != task:
                location += f" on its partition {partition}"
            add_error_location(error, location)
            raise
        finally:
            close_all([batches, *inputs])


def _count_batches(batches: Batches) -> Batches:
    """Reserve memory for an input's batch, and for the copy that the next step makes of it."""
    try:
        with Reservation() as memory:
            for batch in batches:
                memory.reserve(2 * estimate_bytes(batch))
                yield batch
    finally:
        close_all([batches])


def _read_on_new_thread(batches: Any) -> Batches:
    from concurrent.futures import ThreadPoolExecutor  # Few plans are this deep, and the import takes time.

    with ThreadPoolExecutor(1, "fastpart-deep") as thread:
        try:
            while (batch := thread.submit(next, batches, None).result()) is not None:
                yield batch
        finally:
            thread.submit(batches.close).result()


def add_error_location(error: Exception, location: str) -> None:
    """Say where an error arose, once, and leave its type alone: in its message if that is plain, else in a note."""
    if "_fastpart_location" in vars(error):
        return
    vars(error)["_fastpart_location"] = location
    has_custom_init = isinstance(type(error).__init__, FunctionType)
    has_plain_message = len(error.args) == 1 and type(error.args[0]) is str and str(error) == error.args[0]
    if has_plain_message and not has_custom_init:
        error.args = (f"{error} (in {location})",)
    else:
        error.add_note(f"in {location}")


def compile_stage(stage: Stage) -> tuple[Program, StageInputs]:
    """Return a stage's program, and the scan or the shuffle that each of its inputs reads."""
    queue: list[tuple[Node | ShuffleDependency, str]] = []
    indices: dict[Node | ShuffleDependency, int] = {}

    def enqueue(item: Node | ShuffleDependency, label: str) -> int:
        """Return the index that an item's operation will have."""
        if item not in indices:
            indices[item] = len(queue)
            queue.append((item, label))
        return indices[item]

    def enqueue_node(node: Node) -> int:
        return enqueue(node, node.label)

    operations: list[_Operation] = []
    inputs: StageInputs = {}
    enqueue_node(stage.node)
    for index, (item, label) in enumerate(queue):  # The queue grows meanwhile.
        if isinstance(item, ShuffleDependency):
            inputs[index] = item
            operations.append(_Operation(label))
        elif item.scan is not None:
            inputs[index] = item.scan
            operations.append(_Operation(label))
        elif all(isinstance(link, OneToOneDependency | ShuffleDependency) for link in item.dependencies):
            parents = tuple(
                enqueue(link, label) if isinstance(link, ShuffleDependency) else enqueue_node(link.parent)
                for link in item.dependencies
            )
            operations.append(_Operation(label, item.step, parents))
        else:
            operations.append(_Operation(label, item.step, partition_map=_map_partitions(item, enqueue_node)))
    return Program(stage.id, stage.node.schema, operations), inputs


def _map_partitions(node: Node, index_of: Callable[[Node], int]) -> _PartitionMap:
    """Find what all of a node's partitions read. Unions and prunings only renumber, so they get no operation."""
    own_ids = np.arange(node.num_partitions)
    # Each waiting entry is a node, some positions in the map, and the node's partitions that belong there.
    if _only_renumbers(node):
        starts = np.arange(len(own_ids) + 1)
        waiting = [(node, own_ids, own_ids)]
    else:
        (dependency,) = node.dependencies
        readers, parent_ids = dependency.list_parent_pairs(own_ids)
        starts = readers.searchsorted(np.arange(len(own_ids) + 1))
        waiting = [(dependency.parent, np.arange(len(parent_ids)), parent_ids)]
    operations, partitions = np.empty((2, starts[-1]), np.int64)
    while waiting:
        ancestor, positions, ids = waiting.pop()
        if not _only_renumbers(ancestor):
            operations[positions], partitions[positions] = index_of(ancestor), ids
            continue
        for dependency in ancestor.dependencies:
            readers, parent_ids = dependency.list_parent_pairs(ids)
            if len(parent_ids):
                waiting.append((dependency.parent, positions[readers], parent_ids))
    return _PartitionMap(starts, operations, partitions)


def _only_renumbers(node: Node) -> bool:
    return bool(node.dependencies) and isinstance(node.dependencies[0], RangeDependency | PruneDependency)
