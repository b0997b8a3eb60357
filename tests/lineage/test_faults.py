"""Failures and memory, on threads."""

import threading
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fastpart as fp
from tests.lineage.pipelines import random_table, run_partitions

TABLE = random_table(4000)


class Mine(Exception):
    pass


def failing_at(dataset, wrong, error):
    def broken(partition, batches):
        yield from batches
        if partition == wrong:
            raise error

    return dataset.map_partitions(broken, dataset.schema, with_index=True)


@pytest.mark.parametrize(
    "error", [ValueError("mine"), KeyError("mine"), Mine("mine", 2), OSError(28, "mine")], ids=repr
)
def test_an_error_keeps_its_type_names_its_place_and_leaves_nothing(error, tmp_path):
    shuffled = fp.Dataset.from_table(TABLE, 4).repartition(6)
    dataset = failing_at(shuffled, 4, error).map_partitions(lambda batches: batches).sort_by_key("k", 1)
    with pytest.raises(type(error), match=r"in stage 1, partition 4, at map_partitions\(broken") as caught:
        dataset.write(tmp_path / "out", memory_limit=1, spill_dir=tmp_path)
    assert caught.value is error
    assert "".join(traceback.format_exception_only(error)).count("stage") == 1
    assert not list(tmp_path.iterdir())


def test_an_error_under_a_coalesce_names_both_partitions():
    with pytest.raises(ValueError) as caught:
        failing_at(fp.Dataset.from_table(TABLE, 8), 5, ValueError("mine")).coalesce(2).collect()
    assert str(caught.value) == "mine (in stage 0, partition 1, at map_partitions(broken) on its partition 5)"


def test_an_error_passes_through_a_deep_lineage():
    dataset, threads = failing_at(fp.Dataset.from_table(TABLE, 1), 0, Mine()), set(threading.enumerate())
    for _ in range(1200):
        dataset = dataset.select(TABLE.column_names)
    with pytest.raises(Mine):
        dataset.collect()
    assert not [each for each in set(threading.enumerate()) - threads if "deep" in each.name]


def test_an_error_stops_the_other_tasks(set_threads):
    set_threads(2)
    started, running = [], threading.Event()

    def endless_or_broken(partition, batches):
        started.append(partition)
        batch = next(batches)
        while partition == 0:
            running.set()
            yield batch
        running.wait()
        raise Mine

    dataset = fp.Dataset.from_table(TABLE, 50).map_partitions(
        endless_or_broken, TABLE.schema, with_index=True
    )
    with pytest.raises(Mine, match="partition 1"):
        run_partitions(dataset, lambda _, batches: sum(map(len, batches)))
    assert sorted(started) == [0, 1]


def test_an_aggregator_that_fails_on_the_reduce_side_names_its_partition():
    def finish(total):
        if total == 30:
            raise ValueError("thirty")
        return total

    def total(finish):
        aggregator = fp.Aggregator(lambda value: value, lambda a, b: a + b, lambda a, b: a + b, finish)
        dataset = fp.Dataset.from_table(pa.table({"k": [1, 2, 1, 2], "v": [1, 10, 2, 20]}), 2)
        return dataset.combine_by_key("k", {"v": aggregator}, fp.HashPartitioner(3)).collect()

    assert total(None).to_pydict() == {"k": [1, 2], "v": [3, 30]}
    with pytest.raises(ValueError, match="stage 1, partition 2"):
        total(finish)


@pytest.mark.parametrize(
    "ending",
    [
        lambda dataset: dataset.coalesce(1),
        lambda dataset: dataset.repartition(1),
        lambda dataset: dataset.sort_by_key("k", 2),
        lambda dataset: dataset.prune([0]).join(dataset, "k", 1, how="right"),
    ],
    ids=["coalesce", "repartition", "sort", "join"],
)
def test_memory_stays_bounded_when_one_task_reads_everything(ending, set_threads, tmp_path):
    set_threads(2)
    rows, count, held = 1000, 60, []

    def generate(partition, batches):
        keys = np.arange(rows) * count + partition
        yield pa.table({"k": keys, "text": pa.repeat("x" * 800, rows)})
        held.append(pa.total_allocated_bytes())

    def count_rows(partition, batches):
        return sum(held.append(pa.total_allocated_bytes()) or len(batch) for batch in batches)

    source = fp.Dataset.from_table(TABLE[:0], count).map_partitions(generate, with_index=True)
    dataset, before = ending(source.filter(pc.field("k") >= 0)), pa.total_allocated_bytes()
    assert sum(run_partitions(dataset, count_rows, memory_limit="16MB", spill_dir=tmp_path)) == rows * count
    assert max(held) - before < 800 * rows * count // 2
