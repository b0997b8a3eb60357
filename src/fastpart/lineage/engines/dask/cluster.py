"""The engine that turns stages into Dask tasks. Dask schedules them, moves their blocks and reruns the lost ones."""

import logging
import socket
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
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
from fastpart.lineage.engines.base import Task, count_sorts_per_task
from fastpart.lineage.engines.dask import worker
from fastpart.lineage.engines.dask.blocks import BlockRange, split_blocks, write_blocks
from fastpart.lineage.engines.dask.rounds import Round, plan_rounds
from fastpart.lineage.engines.program import compile_stage
from fastpart.lineage.stages import Stage

logger = logging.getLogger(__name__)

Key = tuple[Any, ...]
# The keys of a shuffle's tasks or blocks. Each row stands for neighbouring sources, and each column for neighbouring
# partitions.
Grid = list[list[Key]]


class DaskEngine:
    """Holds the task graph that is yet to be submitted, and the futures of blocks that a later stage will read.

    Shuffles only add to the graph, which goes to the scheduler when a stage's results are asked for. Dask reruns
    the tasks of a lost worker. If a task raises, so does `run`, and `close` then cancels and stops the others.
    """

    def __init__(self, client: Any, budget: Budget) -> None:
        if client.asynchronous:
            raise TypeError("engine must be a blocking Client, not one with asynchronous=True")
        self._client, self._job = client, uuid.uuid4().hex
        self._budget = budget
        self._graph: dict[Key, Any] = {}
        self._hints: dict[Key, list[str]] = {}  # The addresses of the workers that a task prefers.
        self._workers: dict[Any, list[str]] | None = None
        # The blocks of each partition of each shuffle, in the order of their rows.
        self._blocks: dict[ShuffleDependency, list[list[Key]]] = {}
        self._held: dict[Key, Any] = {}  # Futures of the blocks that were part of an earlier graph.
        self._pending: dict[Any, int] = {}  # The index of each awaited future's result.
        self._serial = 0
        self._has_started = False

    def write_shuffle(self, stage: Stage, dependency: ShuffleDependency) -> None:
        spec = dependency.bound_spec
        num_parts = spec.num_parts
        rounds = plan_rounds(stage.num_tasks, num_parts)
        logger.debug("The shuffle after stage %d takes these rounds: %s", stage.id, rounds)
        first_width = rounds[0].width
        write = partial(write_blocks, spec, BlockRange(0, num_parts, first_width))
        tasks = [[key] for key in self._add_stage(stage, write, range(stage.num_tasks))]
        spec_key = self._add_data("fastpart-shuffle", spec)
        blocks = self._add_blocks(tasks, num_parts, task_width=num_parts, block_width=first_width)
        for current, following in pairwise(rounds):
            tasks = self._add_split_tasks(blocks, spec_key, num_parts, current, following.width)
            blocks = self._add_blocks(tasks, num_parts, task_width=current.width, block_width=following.width)
        self._blocks[dependency] = [[row[partition] for row in blocks] for partition in range(num_parts)]

    def _add_blocks(self, tasks: Grid, num_parts: int, task_width: int, block_width: int) -> Grid:
        """Give each block in the tasks' results a key of its own, so that Dask can move it by itself."""
        name, blocks = self._make_name("fastpart-block"), []
        for row_index, row in enumerate(tasks):
            keys = []
            for first in range(0, num_parts, block_width):
                column, offset = divmod(first, task_width)
                keys.append(
                    self._add_task(
                        (name, row_index, first), getitem, TaskRef(row[column]), offset // block_width
                    )
                )
            blocks.append(keys)
        return blocks

    def _add_split_tasks(
        self, blocks: Grid, spec_key: Key, num_parts: int, current: Round, next_width: int
    ) -> Grid:
        """Add the tasks that each join some neighbouring sources' blocks, and split them into narrower ones."""
        name, tasks = self._make_name("fastpart-split"), []
        for start in range(0, len(blocks), current.fan_in):
            keys = []
            for column, first in enumerate(range(0, num_parts, current.width)):
                stop = min(first + current.width, num_parts)
                inputs = [TaskRef(row[column]) for row in blocks[start : start + current.fan_in]]
                arguments = (TaskRef(spec_key), first, stop, next_width, *inputs)
                keys.append(self._add_task((name, start, first), split_blocks, *arguments))
            tasks.append(keys)
        return tasks

    def _list_live_blocks(self) -> list[Key]:
        return [key for shuffle in self._blocks.values() for partition in shuffle for key in partition]

    def run(
        self, stage: Stage, task: Task, partitions: RowIndices, meter: ProgressMeter | None = None
    ) -> list[Any]:
        keys = self._add_stage(stage, worker.ReaderTask(task, stage.node.schema), partitions.tolist())
        # After a sample the same shuffles are read again, so their blocks must stay.
        kept = (
            [key for key in self._list_live_blocks() if key in self._graph] if stage.kind == "sample" else []
        )
        futures = self._submit([*keys, *kept])
        self._held.update(zip(kept, futures[len(keys) :], strict=True))
        self._pending = {future: index for index, future in enumerate(futures[: len(keys)])}
        del futures
        return self._gather_pending(meter)

    def map(
        self, work: Callable[[Any, Budget], Any], items: Sequence[Any], meter: ProgressMeter
    ) -> list[Any]:
        shared, name = (
            self._add_data("fastpart-work", worker.ItemWork(self._job, work, self._budget)),
            self._make_name("fastpart-item"),
        )
        keys = [
            self._add_task((name, index), worker.run_item, TaskRef(shared), item)
            for index, item in enumerate(items)
        ]
        self._pending = {future: index for index, future in enumerate(self._submit(keys))}
        return self._gather_pending(meter)

    def _gather_pending(self, meter: ProgressMeter | None) -> list[Any]:
        results: list[Any] = [None] * len(self._pending)
        for ready in as_completed(self._pending, loop=self._client.loop).batches():
            for future, result in zip(ready, self._client.gather(ready), strict=True):
                index = self._pending.pop(future)
                future.release()  # Else Dask would run the task again if its worker died.
                results[index] = result
                if meter:
                    meter.add(1)
        return results

    def list_nonempty_partitions(self, stage: Stage) -> RowIndices:
        return np.arange(stage.num_tasks)

    def release(self, dependency: ShuffleDependency) -> None:
        # Tasks that are yet to be sent may refer to its blocks, which `_submit` lets go of afterwards.
        del self._blocks[dependency]

    def close(self) -> None:
        unfinished, self._held, self._pending = [*self._pending, *self._held.values()], {}, {}
        if self._has_started:
            with suppress(OSError, RuntimeError):  # The cluster may be what failed, and that error says more.
                self._client.cancel(unfinished)
                self._client.run(worker.stop_job, self._job, on_error="ignore")

    def _make_name(self, prefix: str) -> str:
        self._serial += 1
        return f"{prefix}-{self._job}{self._serial:x}"

    def _add_task(self, key: Key, function: Callable[..., Any], *arguments: Any) -> Key:
        self._graph[key] = DaskTask(key, function, *arguments)
        return key

    def _add_data(self, prefix: str, value: Any) -> Key:
        """Add a value that many tasks need, so that it is sent once."""
        key = (self._make_name(prefix), 0)
        self._graph[key] = DataNode(key, value)
        return key

    def _add_stage(self, stage: Stage, work: worker.Work, partitions: Any) -> list[Key]:
        program, inputs = compile_stage(stage)
        shuffles = {
            index: source for index, source in inputs.items() if isinstance(source, ShuffleDependency)
        }
        specs = {index: dependency.bound_spec for index, dependency in shuffles.items()}
        sorts = count_sorts_per_task(stage) + len(shuffles)
        shared_work = worker.StageWork(self._job, program, specs, work, self._budget, sorts)
        shared, name = (
            self._add_data("fastpart-stage", shared_work),
            self._make_name(f"fastpart-{stage.kind}"),
        )
        hosts, keys = stage.node.hosts, []
        for partition in partitions:
            task_inputs: dict[tuple[int, int], Any] = {}
            blocks: list[Any] = []
            for index, input_partition in program.list_input_reads(partition):
                source = inputs[index]
                if isinstance(source, ShuffleDependency):
                    start = len(blocks)
                    blocks += [
                        self._held.get(key) or TaskRef(key) for key in self._blocks[source][input_partition]
                    ]
                    task_inputs[index, input_partition] = slice(start, len(blocks))
                else:
                    task_inputs[index, input_partition] = source[input_partition]
            keys.append(
                self._add_task(
                    (name, partition), worker.run_task, TaskRef(shared), partition, task_inputs, *blocks
                )
            )
            addresses = self._find_workers(hosts[partition]) if hosts else []
            if addresses:
                self._hints[keys[-1]] = addresses
        return keys

    def _find_workers(self, hosts: tuple[Any, ...]) -> list[str]:
        """Match hosts to the workers' names, addresses and host names, with no look-up on the network."""
        if self._workers is None:
            self._workers = defaultdict(list)
            host_names = self._client.run(socket.gethostname, on_error="ignore")
            for address, info in self._client.scheduler_info(n_workers=-1)["workers"].items():
                for alias in {address, info["host"], str(info["name"]), host_names.get(address)}:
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
        needed = set(self._list_live_blocks())
        self._held = {key: future for key, future in self._held.items() if key in needed}
        return futures
