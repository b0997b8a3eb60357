"""Datasets: the table has an int64 key with a million values, an int64, a float64 and a string of 4 to 32 bytes.

The table is in memory, in 8 partitions, and each shuffle makes 200. Spark runs warm on `local[2]` from a cached
DataFrame with its default settings, and discards its output; the others return theirs. Polars and DuckDB use their
own hash, and do not partition a sum or a sort. On the cluster, two worker processes of one thread each read the table
from Parquet, shuffle it (Dask with its default, P2P) and count each partition's rows.
"""

from functools import partial

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fastpart as fp
from fastpart._runtime.budget import Budget
from fastpart.bench.keys import PARTITIONS, ROWS, int64_keys, string_keys
from fastpart.lineage.operators.partition_sorts import PartitionSort
from fastpart.shuffle.within_partition import bind_single_partition_spec
from tests.lineage.clusters import two_workers

SOURCES = 8
ON_CLUSTER = "partition_by on a cluster"
OPERATIONS = ["partition_by", "combine_by_key", "sort_by_key"]


@pytest.fixture(scope="module")
def parts(quick):
    return 4 if quick else PARTITIONS


@pytest.fixture(scope="module")
def table(scaled):
    rows = scaled(ROWS)
    random = np.random.default_rng(1)
    keys = int64_keys(rows // 10)[random.integers(0, rows // 10, rows)]
    columns = {
        "amount": random.integers(0, 1000, rows),
        "price": random.random(rows),
        "text": string_keys(rows),
    }
    return pa.table({"id": keys, **columns})


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("lineage") / "table"
    fp.Dataset.from_table(table, SOURCES).write(path)
    return path


@pytest.fixture(scope="module")
def cached(spark, folder):
    frame = spark.read.parquet(str(folder)).cache()
    frame.count()
    yield frame
    frame.unpersist()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with two_workers(tmp_path_factory.mktemp("dask")) as client:
        yield client


@pytest.fixture(scope="module")
def num_keys(table):
    return pc.count_distinct(table["id"]).as_py()


def check(operation, ids, amounts, table, num_keys):
    assert len(ids) == (num_keys if operation == "combine_by_key" else len(table))
    assert np.asarray(amounts).sum() == pc.sum(table["amount"]).as_py()
    if operation == "sort_by_key":
        ids = np.asarray(ids)
        assert (ids[1:] >= ids[:-1]).all()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_fastpart(race, table, num_keys, parts, operation):
    step = {
        "partition_by": lambda dataset: dataset.partition_by(fp.SqlHashPartitioner(parts), "id"),
        "combine_by_key": lambda dataset: dataset.combine_by_key(
            "id", {"amount": "sum"}, fp.SqlHashPartitioner(parts)
        ),
        "sort_by_key": lambda dataset: dataset.sort_by_key("id", parts),
    }[operation]
    tables = race(operation, "fastpart", lambda: step(fp.Dataset.from_table(table, SOURCES)).partitions())
    whole = pa.concat_tables(tables)
    check(operation, whole["id"], whole["amount"], table, num_keys)
    if operation != "sort_by_key":
        assert np.array_equal(
            fp.SqlHashPartitioner(parts).assign(whole["id"]),
            np.repeat(np.arange(parts), list(map(len, tables))),
        )


@pytest.mark.parametrize("operation", OPERATIONS)
def test_spark(race, cached, table, num_keys, parts, operation):
    from pyspark.sql import Observation, functions

    step = {
        "partition_by": lambda: cached.repartition(parts, "id"),
        "combine_by_key": lambda: cached.groupBy("id").agg(functions.sum("amount").alias("amount")),
        "sort_by_key": lambda: cached.sort("id"),
    }[operation]

    def discard(frame):
        frame.write.format("noop").mode("overwrite").save()

    # The run that checks the answer is the warm-up, so that the timed one does not pay for the check.
    seen = Observation()
    discard(step().observe(seen, functions.count("*").alias("rows"), functions.sum("amount").alias("total")))
    rows = num_keys if operation == "combine_by_key" else len(table)
    assert seen.get == {"rows": rows, "total": pc.sum(table["amount"]).as_py()}
    race(operation, "PySpark DataFrame", lambda: discard(step()), goal=3, rounds=1, warmup=0)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_polars(race, table, num_keys, parts, operation):
    frame = pl.from_arrow(table)
    step = {
        "partition_by": lambda: frame.with_columns(part=pl.col("id").hash() % parts).partition_by(
            "part", include_key=False
        ),
        "combine_by_key": lambda: [frame.group_by("id").agg(pl.col("amount").sum())],
        "sort_by_key": lambda: [frame.sort("id", maintain_order=True)],
    }[operation]
    whole = pl.concat(race(operation, "Polars", step, rounds=3))
    check(operation, whole["id"], whole["amount"], table, num_keys)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_duckdb(race, table, num_keys, parts, operation):
    query = {
        "partition_by": f"from rows order by (hash(id) % {parts})::utinyint",
        "combine_by_key": "select id, sum(amount)::bigint as amount from rows group by id",
        "sort_by_key": "from rows order by id",
    }[operation]
    with duckdb.connect(config={"threads": fp.get_num_threads()}) as connection:
        connection.from_arrow(table).create("rows")
        whole = race(operation, "DuckDB", lambda: pa.table(connection.sql(query)), rounds=2)
    check(operation, whole["id"], whole["amount"], table, num_keys)


@pytest.mark.parametrize("contender", ["fastpart", "Polars"])
def test_join(race, table, contender):
    ids = pc.unique(table["id"])
    left, right = table.select(["id", "amount"]), pa.table({"id": ids, "weight": np.ones(len(ids), np.int64)})
    if contender == "fastpart":
        work = fp.Dataset.from_table(left, SOURCES).join(fp.Dataset.from_table(right, SOURCES), "id").collect
    else:
        work = partial(pl.from_arrow(left).join, pl.from_arrow(right), "id")
    joined = race("join to a table of the keys", contender, work, rounds=2)
    assert np.asarray(joined["amount"]) @ np.asarray(joined["weight"]) == pc.sum(table["amount"]).as_py()


def hot_key_side(name, rows, is_hot, kind):
    """A tenth of ``rows`` keys, once each. A hot side has one of them in all its other rows."""
    keys = np.random.default_rng(0).permutation(rows if is_hot else rows // 10)
    keys[keys >= rows // 10] = rows // 20
    columns = {"id": pa.array(keys).cast(pa.int64() if kind == "int64" else pa.string())}
    if kind == "two-column":
        columns["part"] = pa.array(keys % 7)
    return fp.Dataset.from_table(pa.table({**columns, name: np.ones(len(keys), np.int64)}), 4), list(columns)


@pytest.mark.parametrize(("contender", "jobs"), [("fastpart", 1), ("fastpart, in 10 joins of a tenth", 10)])
@pytest.mark.parametrize(
    ("how", "kind", "hot", "limit"),
    [
        ("inner", "int64", "the left", None),
        ("full", "string", "the right", None),
        ("semi", "two-column", "both sides", None),
        ("inner", "int64", "the right", "16MB"),
        ("semi", "string", "both sides", "16MB"),
    ],
)
def test_hot_key(race, scaled, how, kind, hot, limit, contender, jobs):
    rows = scaled(4_000_000) // jobs
    left, by = hot_key_side("a", rows, hot != "the right", kind)
    right, _ = hot_key_side("b", rows, hot != "the left", kind)
    joined = left.join(right, by, 16, how=how)
    results = race(
        f"{how} join of 4 million rows with a hot {kind} key on {hot}" + (f", in {limit}" if limit else ""),
        contender,
        lambda: [joined.collect(memory_limit=limit) for _ in range(jobs)],
        goal=None if jobs == 1 else 0.8,
        rounds=1 if limit else 3,
        warmup=0,
    )
    counts = results[0].group_by("id").aggregate([("a", "sum")])["a_sum"].to_numpy()
    assert (len(counts), counts.sum(), counts.max()) == (rows // 10, rows, rows - rows // 10 + 1)


@pytest.mark.parametrize("contender", ["fastpart", "fastpart through a shuffle"])
@pytest.mark.parametrize("operation", ["combine_by_key", "sort"])
def test_small_batches(race, scaled, operation, contender):
    """A bucket of a table with a folder for each day: 30 batches of 6,000 rows, with 12 rows for each key."""
    random = np.random.default_rng(0)
    ids = random.choice(500_000, scaled(15_000), replace=False)
    days = [np.sort(random.choice(ids, len(ids) * 2 // 5)) for _ in range(30)]
    batches = [pa.record_batch({"id": day, "amount": day % 100}) for day in days]
    options = {"key_ordering": "ascending"} if operation == "sort" else {"aggregator": {"amount": "sum"}}
    spec = bind_single_partition_spec(batches[0].schema, "id", **options)
    step = PartitionSort(spec, inputs_are_immutable=contender == "fastpart")
    found = race(
        f"{operation} of a bucket in 30 small batches",
        contender,
        lambda: pa.Table.from_batches(step(iter(batches), Budget.of(None))),
        goal=None if contender == "fastpart" else 1.1,
        rounds=15,
    )
    keys = np.sort(np.concatenate(days))
    assert np.array_equal(found["id"], keys if operation == "sort" else np.unique(keys))
    assert pc.sum(found["amount"]).as_py() == (keys % 100).sum()


@pytest.mark.parametrize("contender", ["fastpart", "fastpart with a task for each partition"])
def test_small_job(race, table, parts, contender, monkeypatch):
    if contender != "fastpart":
        monkeypatch.setattr("fastpart.lineage.jobs.explain_need_for_tasks", lambda *_: "it is being compared")
    rows = table.select(["id", "amount"])[:20_000]
    totals = fp.Dataset.from_table(rows, 2 * parts).combine_by_key("id", {"amount": "sum"})
    result = race("combine_by_key of 20,000 rows in 400 partitions", contender, totals.collect)
    assert pc.sum(result["amount"]) == pc.sum(rows["amount"])


def rows_in_each(dataset, client):
    counts = dataset.map_partitions(lambda batches: pa.table({"rows": [sum(map(len, batches))]}))
    return counts.collect(client)["rows"].to_numpy()


def test_cluster(race, client, folder, table, parts):
    hashing = fp.SqlHashPartitioner(parts)
    sizes = race(
        ON_CLUSTER,
        "fastpart",
        lambda: rows_in_each(fp.Dataset.read(folder, SOURCES).partition_by(hashing, "id"), client),
        rounds=2,
    )
    assert np.array_equal(sizes, np.bincount(hashing.assign(table["id"]), minlength=parts))


def test_dask_dataframe(race, client, folder, table, parts):
    import dask.dataframe as dd

    def run():
        placed = dd.read_parquet(folder).shuffle("id", npartitions=parts, shuffle_method="p2p")
        with client.as_current():
            return placed.map_partitions(lambda part: len(part), meta=("rows", int)).compute(scheduler=client)

    sizes = race(ON_CLUSTER, "dask.dataframe", run, goal=1, rounds=2)
    assert len(sizes) == parts and sizes.sum() == len(table)


def test_cluster_overhead(race, client, parts):
    count = parts // 2
    dataset = fp.Dataset.from_table(pa.table({"id": range(count**2)}), count).repartition(count)
    case = "the cluster's fixed cost: 100 by 100 partitions of 100 rows, in 2,300 tasks"
    sizes = race(case, "fastpart", lambda: rows_in_each(dataset, client), rounds=1, warmup=0)
    assert sizes.tolist() == [count] * count


def test_planning(race, scaled):
    count = scaled(100_000)
    source = pa.table({"id": range(10)})

    def plan():
        placed = fp.Dataset.from_table(source, count).partition_by(fp.SqlHashPartitioner(count), "id")
        return placed.coalesce(count // 100).stages(), placed.dependencies[0].get_parents(np.arange(count))

    stages, parents = race(
        "plan a shuffle of 100,000 by 100,000 partitions, and list each one's parents", "fastpart", plan
    )
    assert [stage.num_tasks for stage in stages] == [count, count // 100]
    assert len(parents) == len(parents[-1]) == count
