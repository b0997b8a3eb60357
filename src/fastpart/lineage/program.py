"""A stage as a flat list of operations, which pickles without the rows or the rest of the lineage, and runs a task."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart.lineage.dependencies import (
    OneToOneDependency,
    PruneDependency,
    RangeDependency,
    ShuffleDependency,
    parent_pairs,
)
from fastpart.lineage.exchange import Batches, Limits, close_all
from fastpart.lineage.stages import Stage
from fastpart.lineage.steps import Step
from fastpart.shuffle.take import Rows

if TYPE_CHECKING:
    from fastpart.lineage.dataset import Dataset

# Each operation pulls from the one before, on the same stack. After so many, the chain goes on in a new thread.
_OPERATIONS_PER_STACK = 40


class Stopped(Exception):
    """Ends a task because another has failed."""


class Context(NamedTuple):
    """What an engine gives a task."""

    read: Callable[[int, int], Batches]  # A partition of one of the program's inputs.
    limits: Limits
    stop: threading.Event


class _Gather(NamedTuple):
    """Partition ``p`` is, end to end, ``partitions[i]`` of ``nodes[i]`` for ``i`` from ``starts[p]`` to the next."""

    starts: Rows
    nodes: Rows
    partitions: Rows


class _Node(NamedTuple):
    """An input, a step on the same partition of its parents, or a gathering of others' partitions."""

    label: str
    step: Step | None = None
    parents: tuple[int, ...] = ()
    gather: _Gather | None = None

    def reads(self, partition: int) -> list[tuple[int, int]]:
        if self.gather is None:
            return [(parent, partition) for parent in self.parents]
        span = slice(*self.gather.starts[partition : partition + 2])
        return list(zip(self.gather.nodes[span].tolist(), self.gather.partitions[span].tolist(), strict=True))


class Program:
    def __init__(self, stage_id: int, schema: pa.Schema, nodes: list[_Node]) -> None:
        self._stage_id, self.schema, self._nodes = stage_id, schema, nodes

    def inputs_of(self, partition: int) -> list[tuple[int, int]]:
        """Return which partitions of which inputs a task reads."""
        waiting, seen, found = [(0, partition)], set(), []
        while waiting:
            at, own = pair = waiting.pop()
            if pair not in seen:
                seen.add(pair)
                node = self._nodes[at]
                waiting += node.reads(own)
                if not node.parents and node.gather is None:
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
        node = self._nodes[at]
        inputs = [self._stream(*pair, context, depth + 1, task) for pair in node.reads(partition)]
        if depth % _OPERATIONS_PER_STACK == 0:
            inputs = list(map(_on_new_stack, inputs))
        batches: Batches = iter(())
        try:
            if context.stop.is_set():
                raise Stopped
            if node.step is not None:
                batches = node.step(partition, inputs, context.limits)
            elif inputs or node.gather is not None:
                batches = (batch for stream in inputs for batch in stream)
            else:
                batches = context.read(at, partition)
            for batch in batches:
                if context.stop.is_set():
                    raise Stopped
                if batch.num_rows:
                    yield batch
        except Exception as error:
            own = f" on its partition {partition}" * (partition != task)
            mark(error, f"stage {self._stage_id}, partition {task}, at {node.label}{own}")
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


def compile_stage(stage: Stage) -> tuple[Program, dict[int, "Dataset | ShuffleDependency"]]:
    """Return a stage's program, and what each of its inputs is: a source, or a shuffle."""
    found: list[tuple[Any, str]] = []
    numbers: dict[Any, int] = {}

    def number(item: Any, label: str | None = None) -> int:
        if numbers.setdefault(item, len(found)) == len(found):
            found.append((item, label or item._label))
        return numbers[item]

    nodes: list[_Node] = []
    inputs = {}
    number(stage.dataset)
    for item, label in found:  # It grows meanwhile.
        if isinstance(item, ShuffleDependency) or not item._dependencies:
            inputs[len(nodes)] = item
            nodes.append(_Node(label))
        elif all(isinstance(each, OneToOneDependency | ShuffleDependency) for each in item._dependencies):
            parents = [
                number(each, label) if isinstance(each, ShuffleDependency) else number(each.parent)
                for each in item._dependencies
            ]
            nodes.append(_Node(label, item._step, tuple(parents)))
        else:
            nodes.append(_Node(label, gather=_gathering(item, number)))
    return Program(stage.id, stage.dataset.schema, nodes), inputs


def _gathering(dataset: "Dataset", number: Callable[["Dataset"], int]) -> _Gather:
    """Ask the dependencies for all partitions at once, and see through unions and prunings, which only renumber."""
    own = np.arange(dataset.num_partitions)
    if _only_renumbers(dataset):
        starts, waiting = np.arange(len(own) + 1), [(dataset, own, own)]
    else:
        (dependency,) = dataset._dependencies
        readers, parents = parent_pairs(dependency, own)
        starts = readers.searchsorted(np.arange(len(own) + 1))
        waiting = [(dependency.parent, np.arange(len(parents)), parents)]
    nodes, partitions = np.empty((2, starts[-1]), np.int64)
    while waiting:
        dataset, places, ids = waiting.pop()
        if not _only_renumbers(dataset):
            nodes[places], partitions[places] = number(dataset), ids
            continue
        for dependency in dataset._dependencies:
            readers, parents = parent_pairs(dependency, ids)
            if len(parents):
                waiting.append((dependency.parent, places[readers], parents))
    return _Gather(starts, nodes, partitions)


def _only_renumbers(dataset: "Dataset") -> bool:
    return any(isinstance(each, RangeDependency | PruneDependency) for each in dataset._dependencies[:1])
