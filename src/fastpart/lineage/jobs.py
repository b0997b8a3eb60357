"""Runs a plan's stages on an engine."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypedDict

import numpy as np

from fastpart._arrow.batches import Batches, slice_by_bytes
from fastpart._checks import is_a
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget, SpillDir
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart.io.scan.files import Files
from fastpart.io.scan.source import InMemory, Source
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.engines.base import Engine, Task
from fastpart.lineage.engines.threads import Threads
from fastpart.lineage.operators.rows import Cast
from fastpart.lineage.operators.sampling import find_ranges
from fastpart.lineage.operators.scans import FileScan, StreamScan, TableScan
from fastpart.lineage.placement import PendingRanges
from fastpart.lineage.plan import Node, plan_narrow_step, scanned
from fastpart.lineage.stages import Stage, cut_stages, last_readers

_TASK_ROWS = 1 << 20


class JobOptions(TypedDict, total=False):
    memory_limit: int | str | None
    spill_dir: SpillDir
    progress: Progress | None


@dataclass(frozen=True)
class Job:
    """Where stages run, within what, and who is told how far they are."""

    client: Any  # Dask's, or None for threads.
    budget: Budget
    progress: Progress | None = None

    @classmethod
    def of(
        cls,
        engine: Any = None,
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
        progress: Progress | None = None,
    ) -> Self:
        """Check a caller's options."""
        if engine is not None and not is_a(engine, "distributed", "Client"):
            raise TypeError(f"engine must be None, for threads, or a dask.distributed.Client; got {engine!r}")
        return cls(engine, Budget.of(memory_limit, spill_dir, is_here=engine is None), progress)

    def run(self, node: Node, task: Task, step: str = "Computing", *, skips_empty: bool = False) -> list[Any]:
        """Return ``task(partition, batches)`` for each partition, in order, and report that as ``step``.

        On a cluster, ``task`` and its results must pickle, and it may run more than once.
        """
        stages = cut_stages(node)
        with closing(self._start(stages)) as engine:
            _prepare(engine, stages)
            partitions = engine.filled(stages[-1]) if skips_empty else np.arange(node.num_partitions)
            meter = ProgressMeter(self.progress, step, len(partitions))
            results = engine.run(stages[-1], task, partitions, meter)
        meter.finish()
        return results

    def sample(self, ranges: PendingRanges) -> None:
        """Find a sort's bounds in a job of their own."""
        stages = cut_stages(ranges)
        with closing(self._start(stages)) as engine:
            _prepare(engine, stages)

    def _start(self, stages: list[Stage]) -> Engine:
        if self.client is None:
            return Threads(stages, self.budget, self.progress)
        from fastpart.lineage.engines.dask import Cluster

        return Cluster(self.client, self.budget)


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanSource(Source):
    """A plan's rows, in order, for whatever takes a source. They are computed on threads."""

    node: Node
    budget: Budget

    @property
    def size(self) -> int:
        return self.node.most_partitions

    def batches(self, *, budget: Budget = DEFAULT_BUDGET, meter: ProgressMeter | None = None) -> Batches:
        stages = cut_stages(plan_source(self, self.budget))
        with closing(Threads(stages, self.budget)) as engine:
            _prepare(engine, stages)
            with closing(engine.stream(stages[-1], meter)) as batches:  # type: ignore[type-var]
                yield from (part for batch in batches for part, _ in slice_by_bytes(batch, budget.batch))


def plan_source(source: Source, budget: Budget) -> Node:
    """Return a plan that reads any source, in as many tasks as suit the threads."""
    if isinstance(source, PlanSource):
        node, schema = source.node, source.schema
        node = node if schema.equals(node.schema) else plan_narrow_step(node, "cast", Cast(schema), schema)
        return replace(node, inferred_types=source.inferred_types)
    if isinstance(source, Files):
        return scanned("read", source, FileScan.for_threads(source, budget.threads))
    if isinstance(source, InMemory):
        (table,) = source.tables()
        return scanned("from_table", source, TableScan(table, table.num_rows // _TASK_ROWS + 1))
    return scanned("stream", source, StreamScan(source))


def _prepare(engine: Engine, stages: list[Stage]) -> None:
    """Run every stage but the result's."""
    finished = defaultdict(list)
    for dependency, last in last_readers(stages).items():
        finished[last].append(dependency)
    for stage in stages:
        output = stage.output
        if output is None:
            return
        if isinstance(output, ShuffleDependency):
            engine.shuffle(stage, output)
        elif output.found is None:
            run = partial(engine.run, stage)
            output.found = find_ranges(run, stage.num_tasks, output.n, output.ascending)
        for dependency in finished[stage.id]:
            engine.release(dependency)
