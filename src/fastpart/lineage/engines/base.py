"""The interface of an engine that runs stages as tasks, and what each needs to know of a stage."""

from collections.abc import Callable
from typing import Any, Protocol

import pyarrow as pa

from fastpart._arrow.take import RowIndices
from fastpart._runtime.progress import ProgressMeter
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.plan import Node
from fastpart.lineage.stages import Stage

# Makes a result of one partition, given its id and its rows.
Task = Callable[[int, pa.RecordBatchReader], Any]


class Engine(Protocol):
    """Runs the stages of one job, in the order given."""

    def write_shuffle(self, stage: Stage, dependency: ShuffleDependency) -> None:
        """Make a stage's rows available to the stages that read ``dependency``."""

    def run(
        self, stage: Stage, task: Task, partitions: RowIndices, meter: ProgressMeter | None = None
    ) -> list[Any]:
        """Return what ``task`` makes of each of these partitions of a stage, and count each on ``meter``."""

    def list_nonempty_partitions(self, stage: Stage) -> RowIndices:
        """Return the partitions of a stage that may have rows."""

    def release(self, dependency: ShuffleDependency) -> None:
        """Drop a shuffle that no later stage reads."""

    def close(self) -> None:
        """See that no task is running, and free all that is held."""


def count_sorts_per_task(stage: Stage) -> int:
    """Return how many sorts and aggregations a task of this stage may run at once."""
    sorts: dict[Node, int] = {}
    for node in stage.nodes:
        by_input = []
        for dependency in node.dependencies:
            if isinstance(dependency, ShuffleDependency):
                by_input.append(0 if dependency.aggregator is None else 1)
            else:
                by_input.append(sorts[dependency.parent])
        is_concurrent = node.step is not None and node.step.reads_inputs_together
        sorts[node] = sum(by_input) if is_concurrent else max(by_input, default=0)
        if node.step is not None:
            sorts[node] += node.step.num_sorts
    return sorts[stage.node]
