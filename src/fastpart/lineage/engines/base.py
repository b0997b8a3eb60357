"""What every engine offers, and what each needs to know of a stage."""

from collections.abc import Callable
from typing import Any, Protocol

import pyarrow as pa

from fastpart._arrow.take import RowIndices
from fastpart._runtime.progress import ProgressMeter
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.operators.joins import Join
from fastpart.lineage.operators.rows import Within
from fastpart.lineage.stages import Stage

Task = Callable[[int, pa.RecordBatchReader], Any]


class Engine(Protocol):
    """Runs the stages of one job, in the order given."""

    def shuffle(self, stage: Stage, dependency: ShuffleDependency) -> None:
        """Make a stage's rows available to the stages that read ``dependency``."""

    def run(
        self, stage: Stage, task: Task, partitions: RowIndices, meter: ProgressMeter | None = None
    ) -> list[Any]:
        """Return what ``task`` makes of each of these partitions of a stage, and count each on ``meter``."""

    def filled(self, stage: Stage) -> RowIndices:
        """Return the partitions of a stage that may have rows."""

    def release(self, dependency: ShuffleDependency) -> None:
        """Drop a shuffle that no later stage reads."""

    def close(self) -> None:
        """See that no task is running, and free all that is held."""


def sorts_per_task(stage: Stage) -> int:
    """Return how many sorts and aggregations a task of this stage may have under way at once."""
    depths: dict[Any, int] = {}
    for member in stage.members:
        above = [
            int(each.aggregator is not None) if isinstance(each, ShuffleDependency) else depths[each.parent]
            for each in member.dependencies
        ]
        if isinstance(step := member.step, Join):
            depths[member] = sum(above) + sum(side.sorting is not None for side in (step.left, step.right))
        else:  # The partitions of a union are read one after another.
            depths[member] = max(above, default=0) + isinstance(step, Within)
    return depths[stage.node]
