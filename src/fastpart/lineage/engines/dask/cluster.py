"""The engine that turns stages into Dask tasks. Dask schedules them, moves their blocks and reruns the lost ones."""

import logging
import socket
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, TaskRef
from dask.task_spec import Task as DaskTask
from distributed import KilledWorker, as_completed

from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.errors import NotEnoughMemoryError
from fastpart.lineage.arithmetic import divide_rounding_up
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.engines.base import Task, count_sorts_per_task
from fastpart.lineage.engines.dask import worker
from fastpart.lineage.engines.dask.block_files import BlockFolders, make_round_name
from fastpart.lineage.engines.dask.blocks import BlockRange, split_blocks, take_piece
from fastpart.lineage.engines.dask.rounds import Round, group_sources, plan_rounds
from fastpart.lineage.engines.dask.sizing import ShuffleSizes, list_workers
from fastpart.lineage.engines.program import Program, StageInputs, compile_stage
from fastpart.lineage.stages import Stage
from fastpart.shuffle.bound_spec import BoundSpec

logger = logging.getLogger(__name__)

Key = tuple[Any, ...]
# The keys of a round's blocks. Each row stands for neighbouring sources, and each column for neighbouring
# partitions. A cell has the keys of one block's pieces.
Grid = list[list[list[Key]]]

# By Dask's default settings, tasks of this name are known to be instant, and so are never moved to another worker.
_PIECE_TASK_PREFIX = "split-shuffle"
# Dask runs many tasks that depend on fewer than this many on any worker, unless they prefer some workers.
_MIN_TASKS_FOR_LOCALITY = 5


class _ShuffleOutput(NamedTuple):
    blocks: list[list[Key]]  # The pieces of each partition, in the order of their rows.
    estimated_bytes: int


class DaskEngine:
    """Holds the task graph that is yet to be submitted, and the futures of blocks that a later stage will read.

    Shuffles only add to the graph, which goes to the scheduler when a stage's results are asked for. Dask reruns
    the tasks of a lost worker. If a task raises, so does `run`, and `close` then cancels and stops the others.
    """

    def __init__(self, client: Any, budget: Budget) -> None:
        self._client, self._job = client, uuid.uuid4().hex
        self._budget = budget
        self._graph: dict[Key, Any] = {}
        self._hints: dict[Key, list[str]] = {}  # The addresses of the workers that a task prefers.
        self._workers = list_workers(client)
        self._sizes = ShuffleSizes.of(self._workers, budget)
        self._addresses: dict[Any, list[str]] | None = (
            None  # Those of the workers, by name, address and host.
        )
        self._shuffles: dict[ShuffleDependency, _ShuffleOutput] = {}
        self._held: dict[Key, Any] = {}  # Futures of the blocks that were part of an earlier graph.
        self._pending: dict[Any, int] = {}  # The index of each awaited future's result.
        self._serial = 0
        self._has_started = False

    def write_shuffle(self, stage: Stage, dependency: ShuffleDependency) -> None:
        spec = dependency.bound_spec
        program, inputs = compile_stage(stage)
        sources = group_sources(stage.num_tasks)
        source_bytes = self._estimate_bytes(program, inputs, sources)
        num_bytes = sum(source_bytes)
        rounds = plan_rounds(len(sources), spec.num_parts, num_bytes)
        logger.debug("The shuffle after stage %d takes these rounds: %s", stage.id, rounds)

        shared, round_name = self._add_stage_work(stage, program, inputs, spec), make_round_name()
        grid: Grid = []
        for partitions, task_bytes in zip(sources, source_bytes, strict=True):
            target = self._plan_blocks(
                round_name, range(spec.num_parts), rounds[0].width, task_bytes, num_bytes
            )
            key = (f"fastpart-shuffle-{round_name}", partitions.start)
            arguments = self._list_inputs(program, inputs, partitions)
            self._add_task(key, worker.run_shuffle_write, shared, target, partitions, *arguments)
            self._prefer_hosts(key, stage, partitions.start)
            grid.append(self._add_pieces(key, target, len(sources)))
        spec_key = self._add_data("fastpart-spec", spec)
        for current, following in pairwise(rounds):
            grid = self._add_round(grid, spec_key, spec.num_parts, current, following.width, num_bytes)
        blocks = [[key for row in grid for key in row[partition]] for partition in range(spec.num_parts)]
        self._shuffles[dependency] = _ShuffleOutput(blocks, num_bytes)

    def _estimate_bytes(self, program: Program, inputs: StageInputs, sources: list[range]) -> list[int]:
        """Return the decoded bytes that each task reads. It is taken to shuffle as many."""
        sizes = {}
        for index, source in inputs.items():
            if isinstance(source, ShuffleDependency):
                blocks, num_bytes = self._shuffles[source]
                sizes[index] = np.full(len(blocks), num_bytes / len(blocks))
            else:
                stored = source.sizes
                sizes[index] = stored * (source.estimate_decoded_bytes() / max(stored.sum(), 1))
        reads_by_task = (
            [read for partition in partitions for read in program.list_input_reads(partition)]
            for partitions in sources
        )
        return [int(sum(sizes[index][partition] for index, partition in reads)) for reads in reads_by_task]

    def _plan_blocks(
        self, round_name: str, partitions: range, width: int, task_bytes: int, shuffle_bytes: int
    ) -> BlockRange:
        block_bytes = task_bytes // divide_rounding_up(len(partitions), width)
        num_pieces = max(divide_rounding_up(block_bytes, self._sizes.piece_bytes), 1)
        compresses = self._sizes.calls_for_compression(shuffle_bytes)
        return BlockRange(
            round_name, partitions.start, partitions.stop, width, num_pieces, self._sizes, compresses
        )

    def _add_pieces(self, task: Key, target: BlockRange, tasks_in_round: int) -> list[list[Key]]:
        """Give each piece of each of a task's blocks a key of its own, so that Dask can move it by itself.

        These tasks must run where ``task`` did, or else Dask would send all of its output at once.
        """
        name, count = f"{_PIECE_TASK_PREFIX}-{target.round_name}", target.num_pieces
        blocks = [
            [
                self._add_task((name, task[1], first, piece), take_piece, TaskRef(task), block, piece, count)
                for piece in range(count)
            ]
            for block, first in enumerate(range(target.first, target.stop, target.width))
        ]
        if tasks_in_round < _MIN_TASKS_FOR_LOCALITY:
            self._hints.update({key: list(self._workers) for pieces in blocks for key in pieces})
        return blocks

    def _add_round(
        self, grid: Grid, spec_key: Key, num_parts: int, current: Round, next_width: int, num_bytes: int
    ) -> Grid:
        """Add the tasks that each join some neighbouring sources' blocks, and split them into narrower ones."""
        round_name, next_grid = make_round_name(), []
        starts, firsts = range(0, len(grid), current.fan_in), range(0, num_parts, current.width)
        for start in starts:
            rows, next_row = grid[start : start + current.fan_in], []
            for column, first in enumerate(firsts):
                partitions = range(first, min(first + current.width, num_parts))
                task_bytes = num_bytes * len(rows) * len(partitions) // (len(grid) * num_parts)
                target = self._plan_blocks(round_name, partitions, next_width, task_bytes, num_bytes)
                key = (f"fastpart-split-{round_name}", start, first)
                pieces = [TaskRef(piece) for row in rows for piece in row[column]]
                self._add_task(key, split_blocks, TaskRef(spec_key), target, *pieces)
                next_row += self._add_pieces(key, target, len(starts) * len(firsts))
            next_grid.append(next_row)
        return next_grid

    def _list_live_blocks(self) -> list[Key]:
        return [key for shuffle in self._shuffles.values() for pieces in shuffle.blocks for key in pieces]

    def run(
        self, stage: Stage, task: Task, partitions: RowIndices, meter: ProgressMeter | None = None
    ) -> list[Any]:
        program, inputs = compile_stage(stage)
        shared = self._add_stage_work(stage, program, inputs, task)
        name, keys = self._make_name(f"fastpart-{stage.kind}"), []
        for partition in partitions.tolist():
            arguments = self._list_inputs(program, inputs, [partition])
            keys.append(self._add_task((name, partition), worker.run_task, shared, partition, *arguments))
            self._prefer_hosts(keys[-1], stage, partition)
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
            with _advising_on_memory():
                values = self._client.gather(ready)
            for future, result in zip(ready, values, strict=True):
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
        del self._shuffles[dependency]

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

    def _add_stage_work(
        self, stage: Stage, program: Program, inputs: StageInputs, output: Task | BoundSpec
    ) -> TaskRef:
        specs = {
            index: source.bound_spec
            for index, source in inputs.items()
            if isinstance(source, ShuffleDependency)
        }
        sorts = count_sorts_per_task(stage) + len(specs)
        work = worker.StageWork(self._job, program, specs, output, self._budget, sorts)
        return TaskRef(self._add_data("fastpart-stage", work))

    def _list_inputs(self, program: Program, inputs: StageInputs, partitions: Sequence[int]) -> list[Any]:
        """Return the last arguments of a task that computes these partitions: its `TaskInputs`, and then its blocks."""
        task_inputs: worker.TaskInputs = {}
        blocks: list[Any] = []
        reads = (read for partition in partitions for read in program.list_input_reads(partition))
        for index, input_partition in dict.fromkeys(reads):
            source = inputs[index]
            if isinstance(source, ShuffleDependency):
                keys = self._shuffles[source].blocks[input_partition]
                task_inputs[index, input_partition] = slice(len(blocks), len(blocks) + len(keys))
                blocks += [self._held.get(key) or TaskRef(key) for key in keys]
            else:
                task_inputs[index, input_partition] = source[input_partition]
        return [task_inputs, *blocks]

    def _prefer_hosts(self, key: Key, stage: Stage, partition: int) -> None:
        """Match a partition's hosts to the workers' names, addresses and host names, with no look-up on the network."""
        hosts = stage.node.hosts
        if not hosts:
            return
        if self._addresses is None:
            self._addresses = defaultdict(list)
            host_names = self._client.run(socket.gethostname, on_error="ignore")
            for address, info in self._workers.items():
                for alias in {address, info["host"], str(info["name"]), host_names.get(address)}:
                    self._addresses[alias].append(address)
        addresses = [address for host in hosts[partition] for address in self._addresses.get(str(host), ())]
        if addresses:
            self._hints[key] = addresses

    def _submit(self, keys: list[Key]) -> list[Any]:
        graph, hints, self._graph, self._hints = self._graph, self._hints, {}, {}
        if not keys:
            return []
        hinted = {key: graph.pop(key) for key in hints}
        annotations = {"workers": hints.get, "allow_other_workers": True}
        layers = {"plain": MaterializedLayer(graph), "hinted": MaterializedLayer(hinted, annotations)}
        if not self._has_started:
            self._client.register_plugin(BlockFolders())
        self._has_started = True
        futures = self._client.get(HighLevelGraph(layers, {name: set() for name in layers}), keys, sync=False)
        needed = set(self._list_live_blocks())
        self._held = {key: future for key, future in self._held.items() if key in needed}
        return futures


@contextmanager
def _advising_on_memory() -> Iterator[None]:
    """Say what to do about the two errors that Dask raises for want of memory."""
    try:
        yield
    except KilledWorker as error:
        error.add_note(
            "Dask kills a worker that runs out of memory. If its log says so, give each worker more memory or fewer "
            "threads, or pass a lower memory_limit."
        )
        raise
    except MemoryError as error:
        if "input dependencies" not in str(error):
            raise
        raise NotEnoughMemoryError(
            "a partition's shuffled rows, as compressed, are larger than a worker's memory limit. Shuffle into more "
            f"partitions, or use workers of that size. Dask says: {error}"
        ) from None
