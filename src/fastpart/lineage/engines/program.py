"""A stage as a flat list of operations, which pickles without the rows or the rest of the lineage, and runs a task."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart.errors import TaskCancelledError
from fastpart.lineage.dependencies import (
    OneToOneDependency,
    PruneDependency,
    RangeDependency,
    ShuffleDependency,
)
from fastpart.lineage.operators.exchange import close_all
from fastpart.lineage.operators.rows import Step
from fastpart.lineage.operators.scans import Scan
from fastpart.lineage.plan import Node
from fastpart.lineage.stages import Stage

# Each operation pulls from the one before, on the same stack. After so many, the chain goes on in a new thread.
_OPERATIONS_PER_STACK = 40


class Context(NamedTuple):
    """What an engine gives a task."""

    read: Callable[[int, int], Batches]  # A partition of one of the program's inputs.
    budget: Budget
    stop: threading.Event


class _Gather(NamedTuple):
    """Partition ``p`` is, end to end, ``partitions[i]`` of ``operations[i]`` for ``i`` from ``starts[p]`` to the next."""

    starts: RowIndices
    operations: RowIndices
    partitions: RowIndices


class _Operation(NamedTuple):
    """An input, a step on the same partition of its parents, or a gathering of others' partitions."""

    label: str
    step: Step | None = None
    parents: tuple[int, ...] = ()
    gather: _Gather | None = None

    def reads(self, partition: int) -> list[tuple[int, int]]:
        if self.gather is None:
            return [(parent, partition) for parent in self.parents]
        span = slice(*self.gather.starts[partition : partition + 2])
        return list(
            zip(self.gather.operations[span].tolist(), self.gather.partitions[span].tolist(), strict=True)
        )


class Program:
    def __init__(self, stage_id: int, schema: pa.Schema, operations: list[_Operation]) -> None:
        self._stage_id, self.schema, self._operations = stage_id, schema, operations

    def inputs_of(self, partition: int) -> list[tuple[int, int]]:
        """Return which partitions of which inputs a task reads."""
        waiting, seen, found = [(0, partition)], set(), []
        while waiting:
            at, own = pair = waiting.pop()
            if pair not in seen:
                seen.add(pair)
                operation = self._operations[at]
                waiting += operation.reads(own)
                if not operation.parents and operation.gather is None:
                    found.append(pair)
        return found

    @contextmanager
    def task(self, partition: int, context: Context) -> Iterator[Batches]:
        """Yield a partition's rows. Whatever fails in the block is marked with the stage and the partition."""
        try:
            with closing(self._stream(0, partition, context, 1, partition)) as batches:
                yield batches
        except Exception as error:
            mark(error, f"stage {self._stage_id}, partition {partition}")
            raise

    def _stream(self, at: int, partition: int, context: Context, depth: int, task: int) -> Any:
        operation = self._operations[at]
        inputs = [self._stream(*pair, context, depth + 1, task) for pair in operation.reads(partition)]
        if depth % _OPERATIONS_PER_STACK == 0:
            inputs = list(map(_on_new_stack, inputs))
        batches: Batches = iter(())
        try:
            if context.stop.is_set():
                raise TaskCancelledError
            if operation.step is not None:
                batches = operation.step(partition, inputs, context.budget)
            elif inputs or operation.gather is not None:
                batches = (batch for stream in inputs for batch in stream)
            else:
                batches = context.read(at, partition)
            for batch in batches:
                if context.stop.is_set():
                    raise TaskCancelledError
                if batch.num_rows:
                    yield batch
        except Exception as error:
            own = f" on its partition {partition}" * (partition != task)
            mark(error, f"stage {self._stage_id}, partition {task}, at {operation.label}{own}")
            raise
        finally:
            close_all([batches, *inputs])


def _on_new_stack(batches: Any) -> Batches:
    with ThreadPoolExecutor(1, "fastpart-deep") as thread:
        try:
            while (batch := thread.submit(next, batches, None).result()) is not None:
                yield batch
        finally:
            thread.submit(batches.close).result()


def mark(error: Exception, place: str) -> None:
    """Say where an error arose, once, and leave its type alone: in its message if that is plain, else in a note."""
    if vars(error).setdefault("_fastpart_place", place) is not place:
        return
    builds_its_own = isinstance(type(error).__init__, FunctionType)
    if not builds_its_own and [type(each) for each in error.args] == [str] and str(error) == error.args[0]:
        error.args = (f"{error.args[0]} (in {place})",)
    else:
        error.add_note(f"in {place}")


def compile_stage(stage: Stage) -> tuple[Program, dict[int, Scan | ShuffleDependency]]:
    """Return a stage's program, and what each of its inputs is: a scan, or a shuffle."""
    found: list[tuple[Any, str]] = []
    numbers: dict[Any, int] = {}

    def number(item: Any, label: str | None = None) -> int:
        if numbers.setdefault(item, len(found)) == len(found):
            found.append((item, label or item.label))
        return numbers[item]

    operations: list[_Operation] = []
    inputs = {}
    number(stage.node)
    for item, label in found:  # It grows meanwhile.
        if isinstance(item, ShuffleDependency) or not item.dependencies:
            inputs[len(operations)] = item if isinstance(item, ShuffleDependency) else item.scan
            operations.append(_Operation(label))
        elif all(isinstance(each, OneToOneDependency | ShuffleDependency) for each in item.dependencies):
            parents = [
                number(each, label) if isinstance(each, ShuffleDependency) else number(each.parent)
                for each in item.dependencies
            ]
            operations.append(_Operation(label, item.step, tuple(parents)))
        else:
            operations.append(_Operation(label, item.step, gather=_gathering(item, number)))
    return Program(stage.id, stage.node.schema, operations), inputs


def _gathering(node: Node, number: Callable[[Node], int]) -> _Gather:
    """Ask the dependencies for all partitions at once, and see through unions and prunings, which only renumber."""
    own = np.arange(node.num_partitions)
    if _only_renumbers(node):
        starts, waiting = np.arange(len(own) + 1), [(node, own, own)]
    else:
        (dependency,) = node.dependencies
        readers, parents = dependency.parent_pairs(own)
        starts = readers.searchsorted(np.arange(len(own) + 1))
        waiting = [(dependency.parent, np.arange(len(parents)), parents)]
    operations, partitions = np.empty((2, starts[-1]), np.int64)
    while waiting:
        node, places, ids = waiting.pop()
        if not _only_renumbers(node):
            operations[places], partitions[places] = number(node), ids
            continue
        for dependency in node.dependencies:
            readers, parents = dependency.parent_pairs(ids)
            if len(parents):
                waiting.append((dependency.parent, places[readers], parents))
    return _Gather(starts, operations, partitions)


def _only_renumbers(node: Node) -> bool:
    return any(isinstance(each, RangeDependency | PruneDependency) for each in node.dependencies[:1])
