"""The engine that turns stages into Dask tasks. Dask schedules them, moves their blocks and reruns the lost ones."""

import socket
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from operator import getitem
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, TaskRef
from dask.task_spec import Task as DaskTask
from distributed import as_completed

from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.engines import dask_worker
from fastpart.lineage.engines.base import Task, sorts_per_task
from fastpart.lineage.engines.blocks import Route, deal_blocks
from fastpart.lineage.engines.program import compile_stage
from fastpart.lineage.engines.rounds import plan_rounds
from fastpart.lineage.stages import Stage

Key = tuple[Any, ...]


class Cluster:
    """Shuffles only add to a graph, which goes to the scheduler when a stage's results are asked for."""

    def __init__(self, client: Any, budget: Budget) -> None:
        if client.asynchronous:
            raise TypeError("engine must be a blocking Client, not one with asynchronous=True")
        self._client, self._job = client, uuid.uuid4().hex
        self._budget = budget
        self._graph: dict[Key, Any] = {}
        self._hints: dict[Key, list[str]] = {}
        self._workers: dict[Any, list[str]] | None = None
        self._blocks: dict[
            ShuffleDependency, list[list[Key]]
        ] = {}  # Each partition's, in the order of their rows.
        self._held: dict[Key, Any] = {}  # Futures of the blocks that were part of an earlier graph.
        self._pending: dict[Any, int] = {}
        self._serial = 0
        self._has_started = False

    def shuffle(self, stage: Stage, dependency: ShuffleDependency) -> None:
        sides = dependency.sides
        rounds = plan_rounds(stage.num_tasks, sides.num_parts)
        route = Route(sides, rounds[0].width, 0, sides.num_parts)
        # Each row of the grid holds a run of the sources; each column, a run of the partitions.
        grid = [[key] for key in self._add_stage(stage, route.deal_stream, range(stage.num_tasks))]
        sides_key = self._add_data("fastpart-shuffle", sides)
        span = sides.num_parts
        for this, following in zip(rounds, [*rounds[1:], None], strict=True):
            name, firsts = self._name("fastpart-block"), range(0, sides.num_parts, this.width)
            grid = [
                [
                    self._add(
                        (name, at, first), getitem, TaskRef(row[first // span]), first % span // this.width
                    )
                    for first in firsts
                ]
                for at, row in enumerate(grid)
            ]
            if following is not None:
                name, span = self._name("fastpart-deal"), this.width
                grid = [
                    [
                        self._add(
                            (name, at, first),
                            deal_blocks,
                            TaskRef(sides_key),
                            (following.width, first, min(first + span, sides.num_parts)),
                            *(TaskRef(row[column]) for row in grid[at : at + this.fan_in]),
                        )
                        for column, first in enumerate(firsts)
                    ]
                    for at in range(0, len(grid), this.fan_in)
                ]
        self._blocks[dependency] = [[row[at] for row in grid] for at in range(sides.num_parts)]

    def run(
        self, stage: Stage, task: Task, partitions: RowIndices, meter: ProgressMeter | None = None
    ) -> list[Any]:
        keys = self._add_stage(stage, dask_worker.OnReader(task, stage.node.schema), partitions.tolist())
        # After a sample the same shuffles are read again, so their blocks must stay.
        blocks = [key for each in self._blocks.values() for part in each for key in part]
        kept = [key for key in blocks if key in self._graph] if stage.kind == "sample" else []
        futures = self._submit([*keys, *kept])
        self._held.update(zip(kept, futures[len(keys) :], strict=True))
        self._pending = {future: at for at, future in enumerate(futures[: len(keys)])}
        del futures
        results: list[Any] = [None] * len(keys)
        for ready in as_completed(self._pending, loop=self._client.loop).batches():
            for future, result in zip(ready, self._client.gather(ready), strict=True):
                at = self._pending.pop(future)
                future.release()  # Else Dask would run the task again if its worker died.
                results[at] = result
                if meter:
                    meter.add(1)
        return results

    def filled(self, stage: Stage) -> RowIndices:
        return np.arange(stage.num_tasks)

    def release(self, dependency: ShuffleDependency) -> None:
        # Tasks that are yet to be sent may refer to its blocks, which `_submit` lets go of afterwards.
        del self._blocks[dependency]

    def close(self) -> None:
        unfinished, self._held, self._pending = [*self._pending, *self._held.values()], {}, {}
        if self._has_started:
            with suppress(OSError, RuntimeError):  # The cluster may be what failed, and that error says more.
                self._client.cancel(unfinished)
                self._client.run(dask_worker.stop_job, self._job, on_error="ignore")

    def _name(self, prefix: str) -> str:
        self._serial += 1
        return f"{prefix}-{self._job}{self._serial:x}"

    def _add(self, key: Key, function: Callable[..., Any], *arguments: Any) -> Key:
        self._graph[key] = DaskTask(key, function, *arguments)
        return key

    def _add_data(self, prefix: str, value: Any) -> Key:
        """Add a value that many tasks need, so that it is sent once."""
        key = (self._name(prefix), 0)
        self._graph[key] = DataNode(key, value)
        return key

    def _add_stage(self, stage: Stage, work: dask_worker.Work, partitions: Any) -> list[Key]:
        program, inputs = compile_stage(stage)
        shuffles = {at: item for at, item in inputs.items() if isinstance(item, ShuffleDependency)}
        sides = {at: each.sides for at, each in shuffles.items()}
        sorts = sorts_per_task(stage) + len(shuffles)
        shared_work = dask_worker.StageWork(self._job, program, sides, work, self._budget, sorts)
        shared, name = self._add_data("fastpart-stage", shared_work), self._name(f"fastpart-{stage.kind}")
        hosts, keys = stage.node.hosts, []
        for partition in partitions:
            given: dict[tuple[int, int], Any] = {}
            blocks: list[Any] = []
            for at, own in program.inputs_of(partition):
                if isinstance(item := inputs[at], ShuffleDependency):
                    start = len(blocks)
                    blocks += [self._held.get(key) or TaskRef(key) for key in self._blocks[item][own]]
                    given[at, own] = slice(start, len(blocks))
                else:
                    given[at, own] = item[own]
            keys.append(
                self._add((name, partition), dask_worker.run_task, TaskRef(shared), partition, given, *blocks)
            )
            if hosts and (addresses := self._workers_on(hosts[partition])):
                self._hints[keys[-1]] = addresses
        return keys

    def _workers_on(self, hosts: tuple[Any, ...]) -> list[str]:
        """Match hosts to the workers' names, addresses and host names, with no look-up on the network."""
        if self._workers is None:
            self._workers = defaultdict(list)
            host_names = self._client.run(socket.gethostname, on_error="ignore")
            for address, about in self._client.scheduler_info(n_workers=-1)["workers"].items():
                for alias in {address, about["host"], str(about["name"]), host_names.get(address)}:
                    self._workers[alias].append(address)
        return [address for host in hosts for address in self._workers.get(str(host), ())]

    def _submit(self, keys: list[Key]) -> list[Any]:
        graph, hints, self._graph, self._hints = self._graph, self._hints, {}, {}
        if not keys:
            return []
        hinted = {key: graph.pop(key) for key in hints}
        annotations = {"workers": hints.get, "allow_other_workers": True}
        layers = {"plain": MaterializedLayer(graph), "hinted": MaterializedLayer(hinted, annotations)}
        self._has_started = True
        futures = self._client.get(HighLevelGraph(layers, {name: set() for name in layers}), keys, sync=False)
        needed = {key for each in self._blocks.values() for part in each for key in part}
        self._held = {key: future for key, future in self._held.items() if key in needed}
        return futures
