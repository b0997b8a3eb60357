"""The one way to run a plan: `Job` chooses an engine, and runs the stages on it in order."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypedDict

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, slice_by_bytes
from fastpart._checks import is_a
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget, SpillDir
from fastpart._runtime.progress import Progress, ProgressMeter, ProgressOption, open_progress
from fastpart.io.scan.files import Files
from fastpart.io.scan.source import InMemory, Source
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.engines.base import Engine, Task
from fastpart.lineage.engines.small_jobs import explain_need_for_tasks, run_small_job
from fastpart.lineage.engines.threads import ThreadEngine
from fastpart.lineage.operators.base import PartitionedTable
from fastpart.lineage.operators.file_scans import FileScan
from fastpart.lineage.operators.scans import StreamScan, TableScan, TableSlice
from fastpart.lineage.placement import PendingRanges
from fastpart.lineage.plan import Node, plan_narrow_step, plan_scan
from fastpart.lineage.stages import Stage, cut_stages, find_last_readers

logger = logging.getLogger(__name__)

_ROWS_PER_TASK = 1 << 20  # Of a table in memory that is read as a source.

# Makes a job's results of all its partitions at once, if it runs as a small job.
SmallJobTask = Callable[[PartitionedTable], list[Any]]


class JobOptions(TypedDict, total=False):
    memory_limit: int | str | None
    spill_dir: SpillDir
    progress: ProgressOption


@dataclass(frozen=True)
class Job:
    """Where plans run, within what memory, and who is told of their progress. It holds nothing between runs."""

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
        budget = Budget.of(memory_limit, spill_dir, is_local=engine is None)
        if engine is not None:
            from fastpart.lineage.engines.dask.sizing import fit_to_workers, list_workers

            budget = fit_to_workers(budget, list_workers(engine))
        return cls(engine, budget, progress)

    @classmethod
    @contextmanager
    def open(
        cls,
        engine: Any = None,
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
        progress: ProgressOption = None,
    ) -> Iterator[Self]:
        """As `of`, but ``progress`` may ask for a bar, which lasts as long as the block."""
        with open_progress(progress) as callback:
            yield cls.of(engine, memory_limit, spill_dir, callback)

    def run(
        self,
        node: Node,
        task: Task,
        step: str = "Computing",
        *,
        skips_empty: bool = False,
        small_job_task: SmallJobTask | None = None,
    ) -> list[Any]:
        """Return ``task(partition, batches)`` for each partition, in order, and report that as ``step``.

        On a cluster, ``task`` and its results must pickle, and it may run more than once. If ``small_job_task`` is
        given and the job is small, its results are returned instead.
        """
        run_as_tasks = partial(self._run_as_tasks, node, task, step, skips_empty)
        if small_job_task is None or self.client is not None:
            return run_as_tasks()
        reason = explain_need_for_tasks(node, self.budget)
        if reason is not None:
            logger.debug("This is not a small job, since %s", reason)
            return run_as_tasks()

        if logger.isEnabledFor(logging.DEBUG):
            _log_plan(cut_stages(node), "as a small job, with all partitions in one table")
        try:
            partitions = run_small_job(node, self.budget)
        except Exception as error:
            failure = error
        else:
            if partitions is None:
                logger.debug("The small job makes too many rows to hold, so it runs again as tasks")
                return run_as_tasks()
            for name in ("Reading", step):
                ProgressMeter(self.progress, name, 1).finish()
            return small_job_task(partitions)
        # Only a task can say in which stage and partition the error lies. If no task meets it, it is raised as it is.
        logger.debug(
            "The small job raised %s, so it runs again as tasks to locate that", type(failure).__name__
        )
        run_as_tasks()
        raise failure

    def map(self, work: Callable[[Any, Budget], Any], items: Sequence[Any], step: str) -> list[Any]:
        """Return ``work(item, budget)`` for each item, as tasks that read no plan, and report that as ``step``.

        On a cluster, all three must pickle, and a task may run more than once.
        """
        meter = ProgressMeter(self.progress, step, len(items))
        if self.client is None:

            def run_task(item: Any) -> Any:
                result = work(item, self.budget)
                meter.add(1)
                return result

            results = self.budget.new_task_group().run_each(run_task, items)
        else:
            from fastpart.lineage.engines.dask.cluster import DaskEngine

            with closing(DaskEngine(self.client, self.budget)) as engine:
                results = engine.map(work, items, meter)
        meter.finish()
        return results

    def make_budget_finder(self) -> Callable[[], Budget]:
        """Return a function by which a task learns the budget of the process that it runs in. On a cluster, it pickles."""
        if self.client is None:
            return lambda: self.budget
        from fastpart.lineage.engines.dask.worker import find_task_budget

        return partial(find_task_budget, self.budget)

    def collect(self, node: Node) -> pa.Table:
        """Return all of a plan's rows, in order."""
        slices = self.run(node, read_partition, small_job_task=lambda result: [TableSlice(result.rows)])
        tables = [part.rows for part in slices]
        if len(tables) == 1:
            return tables[0]
        return pa.concat_tables(tables) if tables else node.schema.empty_table()

    def sample(self, ranges: PendingRanges) -> None:
        """Find a sort's bounds in a job of their own."""
        stages = cut_stages(ranges)
        with closing(self._start_engine(stages)) as engine:
            _run_parent_stages(engine, stages)

    def _run_as_tasks(self, node: Node, task: Task, step: str, skips_empty: bool) -> list[Any]:
        stages = cut_stages(node)
        result_stage = stages[-1]
        with closing(self._start_engine(stages)) as engine:
            _run_parent_stages(engine, stages)
            if skips_empty:
                partitions = engine.list_nonempty_partitions(result_stage)
            else:
                partitions = np.arange(node.num_partitions)
            meter = ProgressMeter(self.progress, step, len(partitions))
            results = engine.run(result_stage, task, partitions, meter)
        meter.finish()
        return results

    def _start_engine(self, stages: list[Stage]) -> Engine:
        if self.client is None:
            _log_plan(stages, "as tasks on threads")
            return ThreadEngine(stages, self.budget, self.progress)
        from fastpart.lineage.engines.dask.cluster import DaskEngine

        _log_plan(stages, "as tasks on a Dask cluster")
        return DaskEngine(self.client, self.budget)


def read_partition(partition: int, batches: pa.RecordBatchReader) -> TableSlice:
    """The task that returns a partition's rows."""
    return TableSlice(batches.read_all())


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanSource(Source):
    """A plan's rows, in order, for whatever takes a source. They are computed on threads as they are read."""

    node: Node
    budget: Budget

    @property
    def size(self) -> int:
        return self.node.max_partitions

    def batches(self, *, budget: Budget = DEFAULT_BUDGET, meter: ProgressMeter | None = None) -> Batches:
        stages = cut_stages(plan_source(self, self.budget))
        _log_plan(stages, "as a stream on threads")
        with closing(ThreadEngine(stages, self.budget)) as engine:
            _run_parent_stages(engine, stages)
            with closing(engine.stream(stages[-1], meter)) as batches:  # type: ignore[type-var]
                yield from (
                    part for batch in batches for part, _ in slice_by_bytes(batch, budget.batch_bytes)
                )


def plan_source(source: Source, budget: Budget) -> Node:
    """Return a plan that reads any source, in as many tasks as suit the threads."""
    from fastpart.lineage.operators.rows import Cast

    if isinstance(source, PlanSource):
        node = source.node
        if not source.schema.equals(node.schema):
            node = plan_narrow_step(node, "cast", Cast(source.schema), source.schema)
        return replace(node, inferred_types=source.inferred_types)
    if isinstance(source, Files):
        return plan_scan("read", source, FileScan.for_threads(source, budget.threads))
    if isinstance(source, InMemory):
        (table,) = source.tables()
        return plan_scan("from_table", source, TableScan(table, table.num_rows // _ROWS_PER_TASK + 1))
    return plan_scan("stream", source, StreamScan(source))


def _log_plan(stages: list[Stage], how: str) -> None:
    from fastpart.lineage.stage_text import describe_stages

    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("Running this plan %s:\n%s", how, describe_stages(stages))


def _run_parent_stages(engine: Engine, stages: list[Stage]) -> None:
    """Run every stage but the result's, and release each shuffle after the last stage that reads it."""
    from fastpart.lineage.operators.sampling import find_ranges

    released_after = defaultdict(list)
    for dependency, stage_id in find_last_readers(stages).items():
        released_after[stage_id].append(dependency)
    for stage in stages:
        output = stage.output
        if output is None:
            return
        if isinstance(output, ShuffleDependency):
            engine.write_shuffle(stage, output)
        elif output.partitioner is None:
            run_sampler = partial(engine.run, stage)
            output.partitioner = find_ranges(
                run_sampler, stage.num_tasks, output.max_partitions, output.ascending
            )
        for dependency in released_after[stage.id]:
            engine.release(dependency)
