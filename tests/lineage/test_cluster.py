"""The Dask engine, on two worker processes."""

import os
import signal
import time
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from distributed import get_worker

import fastpart as fp
from fastpart._runtime.budget import Budget
from fastpart.lineage.engines.dask import rounds
from fastpart.lineage.engines.dask.cluster import DaskEngine
from tests.lineage.clusters import two_workers, wait_until
from tests.lineage.pipelines import random_pipeline, random_table, rows_of, run_partitions


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with two_workers(tmp_path_factory.mktemp("dask")) as client:
        yield client


def is_idle(client):
    return not client.cluster.scheduler.tasks


@pytest.mark.parametrize("seed", range(100, 106))
def test_random_pipelines_give_the_same_rows_in_the_same_partitions(client, seed, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_FAN_OUT", 2 + seed % 2 * 30)
    dataset, expected = random_pipeline(seed)
    assert rows_of(dataset.partitions(client)) == rows_of(expected)


def test_zips_and_joins_with_a_table_give_what_threads_give(client, tmp_path):
    rows = pa.table({"k": [at % 11 for at in range(60)], "v": range(60)})
    fp.write_buckets(rows, tmp_path / "t", "k", 3, "k")
    table, few = fp.open_table(tmp_path / "t"), fp.Dataset.from_table(rows[:2], 2)
    zipped = few.zip_partitions(table, lambda left, right: [*left, *right], "k", sort_by="v")
    for dataset, count in ((zipped, 62), (few.join(table, ["v", "k"]), 2)):
        assert dataset.partitions(client) == dataset.partitions()
        assert dataset.count(client) == count


def test_arrow_types_survive_several_rounds(client, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_FAN_OUT", 2)
    rows = range(60)
    table = pa.table(
        {
            "k": pa.array([None if at % 7 == 0 else 2**62 + at for at in rows]),
            "when": pa.array(rows, pa.timestamp("ns", "Asia/Tokyo")),
            "tag": pa.array([f"t{at % 3}" for at in rows]).dictionary_encode(),
            "view": pa.array([f"longer than twelve bytes {at}" for at in rows], pa.string_view()),
            "nested": [[{"x": at}] * (at % 3) for at in rows],
            "id": pa.array([bytes([at] * 16) for at in rows], pa.uuid()),
        },
        metadata={"by": "us"},
    )
    dataset = fp.Dataset.from_table(table, 5).partition_by(
        fp.IcebergPartitioner(4, unplaced=-1), "k", serializer="zstd"
    )
    parts = dataset.partitions(client)
    assert rows_of(parts) == rows_of(fp.split(table, dataset.partitioner, "k"))
    assert all(part.schema.equals(table.schema, check_metadata=True) for part in parts)


def test_a_sort_reuses_the_shuffle_that_it_sampled_and_no_row_comes_to_the_client(client, tmp_path):
    def noted(partition, batches):
        (tmp_path / f"{partition}-{os.getpid()}-{time.monotonic_ns()}").touch()
        return batches

    def pipeline(function):
        mapped = fp.Dataset.from_table(table, 3).map_partitions(function, table.schema, with_index=True)
        return mapped.repartition(4).sort_by_key("k", 3)

    table = random_table(50_000, keys=10**6)
    assert pipeline(noted).write(tmp_path / "out", client) == 50_000
    calls = sorted(path.name.split("-")[:2] for path in tmp_path.glob("*-*"))
    assert [partition for partition, _ in calls] == ["0", "1", "2"]
    assert str(os.getpid()) not in {pid for _, pid in calls}
    assert fp.Dataset.read(tmp_path / "out").partitions() == pipeline(lambda _, batches: batches).partitions()
    wait_until(lambda: is_idle(client))


def test_rows_that_crossed_the_wire_are_aligned(client):
    def misaligned(table):
        buffers = [each for column in table.columns for chunk in column.chunks for each in chunk.buffers()]
        return [each.address for each in buffers if each and each.address % 8]

    source = fp.Dataset.from_table(random_table(999), 3)
    dataset = source.union(source.repartition(4))
    assert (
        run_partitions(dataset, lambda _, batches: misaligned(batches.read_all()), engine=client) == [[]] * 7
    )
    assert misaligned(dataset.collect(client)) == []


def test_hosts_are_loose_hints(client):
    hosts = [["1"], ["1"], ["1"], ["nowhere"], ["0"], ["1"], ["1"]]
    dataset = fp.Dataset.from_table(random_table(70), 7, hosts=hosts).filter(pc.field("v") > 0)
    seen = {}

    def note_hints(step, share):
        for key, task in list(client.cluster.scheduler.tasks.items()):
            if share and key[0].startswith("fastpart-result"):
                seen.setdefault(key[1], (task.worker_restrictions, task.loose_restrictions))

    names = run_partitions(dataset, lambda *_: get_worker().name, engine=client, progress=note_hints)
    address = {about["name"]: where for where, about in client.scheduler_info()["workers"].items()}
    assert len(names) == 7 and len(seen) >= 6
    for at, hint in seen.items():
        assert hint == ((None, False) if at == 3 else ({address[int(hosts[at][0])]}, True))


def test_an_error_names_its_place_stops_the_other_tasks_and_leaves_nothing(client, tmp_path):
    started, ended = tmp_path / "started", tmp_path / "ended"

    def fail_or_go_on(partition, batches):
        batch = next(batches)
        if partition == 1:
            while not started.exists():
                time.sleep(0.01)
            raise ZeroDivisionError("mine")
        started.touch()
        try:
            while True:
                yield batch
                time.sleep(0.01)
        finally:
            ended.touch()

    table = random_table(10)
    dataset = fp.Dataset.from_table(table, 2, hosts=["0", "1"]).map_partitions(
        fail_or_go_on, table.schema, with_index=True
    )
    with pytest.raises(ZeroDivisionError, match=r"mine \(in stage 0, partition 1, at map_partitions"):
        dataset.write(tmp_path / "out", client)
    assert sorted(tmp_path.iterdir()) == [ended, started]
    wait_until(lambda: is_idle(client))


def test_a_thousand_by_a_thousand_shuffle_makes_no_million_tasks(client):
    dataset = fp.Dataset.from_table(random_table(10), 1000).partition_by(fp.SqlHashPartitioner(1000), "k")
    engine = DaskEngine(client, Budget.of(None))
    engine.write_shuffle(stage := dataset.stages()[0], stage.output)
    assert len(engine._graph) < 70_000
    assert max(len(task.dependencies) for task in engine._graph.values()) <= rounds.MAX_FAN_OUT + 1


def test_a_worker_killed_in_mid_shuffle_changes_no_row(client, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_FAN_OUT", 3)

    def die_once(partition, batches):
        # A worker that holds blocks of an earlier task takes them with it.
        done = len(list(tmp_path.glob(f"{os.getpid()}-*")))
        if done >= 2:
            with suppress(FileExistsError):
                (tmp_path / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / f"{os.getpid()}-{partition}").touch()
        return batches

    def pipeline(function):
        mapped = (
            fp.Dataset.from_table(table, 8)
            .repartition(6)
            .map_partitions(function, table.schema, with_index=True)
        )
        return mapped.repartition(5).partition_by(fp.SqlHashPartitioner(7), "k")

    table = random_table(5000)
    assert pipeline(die_once).partitions(client) == pipeline(lambda _, batches: batches).partitions()
    assert (tmp_path / "killed").exists()
