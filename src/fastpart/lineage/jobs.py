"""Runs a lineage's stages on an engine."""

import os
import sys
from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastpart._sizes import parse_size
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.engine import Engine, OnDone, SpillDir, Task, Threads, last_readers
from fastpart.lineage.placement import PendingRanges
from fastpart.lineage.sampling import find_ranges
from fastpart.lineage.stages import Stage, cut_stages

if TYPE_CHECKING:
    from fastpart.lineage.dataset import Dataset


def run_partitions(
    dataset: "Dataset",
    task: Task,
    *,
    engine: Any = None,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    on_done: OnDone | None = None,
) -> list[Any]:
    """Return ``task(partition, batches)`` for each partition, in order.

    On a cluster, ``task`` and its results must pickle, and it may run more than once. ``on_done(partition, result)``
    is called in this process as each task ends, one call at a time.
    """
    stages = cut_stages(dataset)
    with closing(_start(engine, stages, memory_limit, spill_dir)) as running:
        _prepare(running, stages)
        return running.run(stages[-1], task, np.arange(dataset.num_partitions), on_done)


def sample_now(ranges: PendingRanges, engine: Any) -> None:
    """Find a sort's bounds in a job of their own."""
    stages = cut_stages(ranges)
    with closing(_start(engine, stages, None, None)) as running:
        _prepare(running, stages)


def check_engine(engine: Any) -> None:
    distributed = sys.modules.get("distributed")  # Whoever holds a client has imported it.
    if engine is not None and not (distributed and isinstance(engine, distributed.Client)):
        raise TypeError(f"engine must be None, for threads, or a dask.distributed.Client; got {engine!r}")


def _start(engine: Any, stages: list[Stage], memory_limit: int | str | None, spill_dir: SpillDir) -> Engine:
    check_engine(engine)
    limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
    if engine is not None:
        from fastpart.lineage.cluster import Cluster

        return Cluster(engine, limit, spill_dir)
    if spill_dir is not None and not os.path.isdir(spill_dir):
        raise ValueError(f"spill_dir {os.fspath(spill_dir)!r} is not a folder")
    return Threads(stages, limit, spill_dir)


def _prepare(engine: Engine, stages: list[Stage]) -> None:
    """Run every stage but the result's."""
    finished = defaultdict(list)
    for dependency, last in last_readers(stages).items():
        finished[last].append(dependency)
    for stage in stages:
        output = stage._output
        if output is None:
            return
        if isinstance(output, ShuffleDependency):
            engine.shuffle(stage, output)
        elif output.found is None:
            run = partial(engine.run, stage, on_done=None)
            output.found = find_ranges(run, stage.num_tasks, output.n, output.ascending)
        for dependency in finished[stage.id]:
            engine.release(dependency)
