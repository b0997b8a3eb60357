"""How the Dask engine keeps within its workers' memory: blocks on disk, bounded pieces and early refusals."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from distributed.protocol import deserialize, serialize

import fastpart as fp
from fastpart._runtime.budget import Budget
from fastpart.lineage.engines.dask import rounds, sizing
from fastpart.lineage.engines.dask.block_files import BlockFolders, make_round_name
from fastpart.lineage.engines.dask.blocks import BlockRange, read_partition, take_piece, write_blocks
from fastpart.lineage.engines.dask.cluster import DaskEngine
from fastpart.lineage.engines.dask.sizing import ShuffleSizes
from fastpart.lineage.operators.scans import TableScan
from fastpart.shuffle.within_partition import bind_single_partition_spec
from tests.lineage.clusters import two_workers, wait_until
from tests.lineage.pipelines import random_pipeline, random_table, rows_of

MIB = 1 << 20
BUDGET = Budget(64 * MIB, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dask")


@pytest.fixture(scope="module")
def client(folder):
    with two_workers(folder, "600MB") as client:
        yield client


def describe_cluster(*workers):
    """Return what stands for a client of workers with these memory limits and threads, while a job is planned."""
    about = {
        f"w{at}": {"memory_limit": limit, "nthreads": count} for at, (limit, count) in enumerate(workers)
    }
    return SimpleNamespace(asynchronous=False, scheduler_info=lambda n_workers: {"workers": about})


@pytest.fixture
def write_pieces(tmp_path):
    """Return a function that writes tables as one block, as a worker would, and returns the block's two pieces."""
    plugin, name = BlockFolders(), make_round_name()
    plugin.setup(SimpleNamespace(id="worker", local_directory=str(tmp_path)))
    plugin.transition((f"task-{name}", 0), "ready", "executing")

    def write(tables, worker_bytes=600 * MIB):
        spec = bind_single_partition_spec(tables[0].schema)
        target = BlockRange(name, 0, 1, 1, 2, ShuffleSizes(worker_bytes, MIB), compresses=False)
        output = write_blocks(spec, target, [(table, np.zeros(len(table), np.int32)) for table in tables])
        return spec, [take_piece(output, 0, piece, 2) for piece in range(2)]

    yield write
    plugin.transition((f"task-{name}", 0), "released", "forgotten")


@pytest.mark.parametrize("seed", range(200, 203))
def test_pieces_compression_and_shared_tasks_change_no_row(client, seed, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_FAN_OUT", 3)
    monkeypatch.setattr(rounds, "MAX_SOURCE_TASKS", 2)
    monkeypatch.setattr(ShuffleSizes, "of", lambda *_: ShuffleSizes(600 * MIB, table_bytes=1))
    monkeypatch.setattr(ShuffleSizes, "piece_bytes", 2000)
    monkeypatch.setattr(ShuffleSizes, "calls_for_compression", lambda *_: True)
    dataset, expected = random_pipeline(seed)
    assert rows_of(dataset.partitions(client)) == rows_of(expected)


def test_a_partition_larger_than_the_budget_is_sorted_on_disk_and_no_file_stays(client, folder):
    keys = np.random.default_rng(0).integers(0, 500, 60_000)
    text = pa.array([f"row number {at} of many" for at in range(len(keys))], pa.string_view())
    source = fp.Dataset.from_table(pa.table({"k": keys, "text": text}), 6)
    dataset = source.partition_by(fp.SqlHashPartitioner(2), "k", sort_by="k")
    assert dataset.partitions(client, memory_limit="1MB") == dataset.partitions()
    wait_until(lambda: not list(folder.rglob("fastpart*")))


def test_only_pieces_go_from_worker_to_worker(client):
    def list_received(dask_worker):
        return {key[0] for entry in dask_worker.transfer_incoming_log for key in entry["keys"]}

    assert len(fp.Dataset.from_table(random_table(1000), 2).repartition(20).collect(client)) == 1000
    names = set().union(*client.run(list_received).values())
    assert any(name.startswith("split-shuffle") for name in names)
    assert not any(name.startswith(("fastpart-shuffle", "fastpart-split")) for name in names)


def test_a_spill_copies_no_rows_and_a_transfer_carries_them(write_pieces):
    table = pa.table({"k": np.arange(50_000)})
    spec, (_, piece) = write_pieces([table])
    spilled, sent = serialize(piece), serialize(piece, context={"recipient": {}})
    assert sum(map(len, spilled[1])) < 1000 and deserialize(*spilled) == piece
    Path(piece.path).unlink()
    received = deserialize(*sent)
    received.piece = 0
    assert pa.Table.from_batches(read_partition(spec, [received], BUDGET)) == table


def test_a_block_that_cannot_be_sent_fails_the_task_that_reads_it(write_pieces):
    spec, pieces = write_pieces([random_table(10)])
    Path(pieces[1].path).unlink()
    with pytest.raises(FileNotFoundError):
        list(read_partition(spec, pickle.loads(pickle.dumps(pieces)), BUDGET))


def test_pieces_of_two_runs_are_joined_only_if_the_runs_agree(write_pieces):
    tables = [pa.table({"k": [1]}), pa.table({"k": [2]})]
    spec, (first, _) = write_pieces(tables)
    _, (_, of_equal_run) = write_pieces(tables)
    _, (_, of_reversed_run) = write_pieces(tables[::-1])
    assert pa.Table.from_batches(read_partition(spec, [first, of_equal_run], BUDGET))["k"].to_pylist() == [
        1,
        2,
    ]
    with pytest.raises(fp.RerunMismatchError):
        list(read_partition(spec, [first, of_reversed_run], BUDGET))


def test_a_piece_too_large_to_send_is_refused(write_pieces):
    with pytest.raises(fp.NotEnoughMemoryError, match=r"1\.0 MiB .* each worker needs 3\.0 MiB"):
        write_pieces([pa.table({"k": np.arange(MIB // 8)})], worker_bytes=2 * MIB)


def test_small_workers_are_refused_before_anything_is_written(client, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "_MIN_WORKER_BYTES", 1024 * MIB)
    with pytest.raises(
        fp.NotEnoughMemoryError, match=r"limit of 572\.2 MiB, and needs 1\.1 GiB for 1 thread"
    ):
        fp.write_buckets(random_table(10), tmp_path / "table", "k", 4, engine=client)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("stated", "expected"), [(None, 1024 * MIB), ("100MB", 100 * MIB), ("1TB", 1024 * MIB)]
)
def test_the_budget_is_a_quarter_of_the_tightest_worker_or_a_lower_stated_limit(stated, expected):
    workers = sizing.list_workers(describe_cluster((2048 * MIB, 1), (4096 * MIB, 8)))
    budget = sizing.fit_to_workers(Budget.of(stated), workers)
    assert (budget.limit, budget.threads) == (expected, 8)


def test_the_graph_does_not_grow_with_the_inputs(monkeypatch):
    monkeypatch.setattr(rounds, "MAX_SOURCE_TASKS", 50)
    monkeypatch.setattr(TableScan, "estimate_decoded_bytes", lambda _: 10**11)

    def count_tasks(num_inputs):
        source = fp.Dataset.from_table(random_table(num_inputs), num_inputs)
        stage = source.partition_by(fp.SqlHashPartitioner(400), "k").stages()[0]
        engine = DaskEngine(describe_cluster((16 << 30, 4)), BUDGET)
        engine.write_shuffle(stage, stage.output)
        return len(engine._graph)

    assert count_tasks(5000) == count_tasks(50) < 3000
