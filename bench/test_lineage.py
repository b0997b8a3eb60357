"""`Dataset` on a table of an int64 key with a million values, an int64, a float64 and a string of 4 to 32 bytes.

The table is in memory, in 8 partitions, and each shuffle makes 200. Spark runs warm on `local[2]` from a cached
DataFrame, with adaptive execution off, and discards its output; the others return theirs. Polars and DuckDB use their
own hash, and do not partition a sum or a sort. On the cluster, two worker processes of one thread each read the table
from Parquet, shuffle it and count each partition's rows.
"""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fastpart as fp
from bench.inputs import PARTITIONS, ROWS, int64_keys, string_keys
from tests.lineage.clusters import two_workers

SOURCES = 8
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
def cached(spark, folder, parts):
    settings = {"spark.sql.adaptive.enabled": "false", "spark.sql.shuffle.partitions": str(parts)}
    before = {name: spark.conf.get(name) for name in settings}
    for name, value in settings.items():
        spark.conf.set(name, value)
    frame = spark.read.parquet(str(folder)).repartition(SOURCES).cache()
    frame.count()
    yield frame
    frame.unpersist()
    for name, value in before.items():
        spark.conf.set(name, value)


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

    def run():
        seen = Observation()
        counted = step().observe(
            seen, functions.count("*").alias("rows"), functions.sum("amount").alias("total")
        )
        counted.write.format("noop").mode("overwrite").save()
        return seen

    rows = num_keys if operation == "combine_by_key" else len(table)
    seen = race(operation, "PySpark DataFrame", run, goal=3, rounds=2)
    assert seen.get == {"rows": rows, "total": pc.sum(table["amount"]).as_py()}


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


@pytest.mark.parametrize("contender", ["fastpart", "dask.dataframe, p2p", "dask.dataframe, tasks"])
def test_cluster(race, client, folder, table, parts, contender):
    import dask.dataframe as dd

    def ours():
        placed = fp.Dataset.read(folder, SOURCES).partition_by(fp.SqlHashPartitioner(parts), "id")
        counts = placed.map_partitions(lambda batches: pa.table({"rows": [sum(map(len, batches))]}))
        return counts.collect(client)["rows"].to_numpy()

    def theirs():
        placed = dd.read_parquet(folder).shuffle(
            "id", npartitions=parts, shuffle_method=contender.split()[-1]
        )
        # Given len itself, Dask would see that it needs no column but the key.
        with client.as_current():
            return (
                placed.map_partitions(lambda part: len(part), meta=("rows", int))
                .compute(scheduler=client)
                .to_numpy()
            )

    is_ours = contender == "fastpart"
    sizes = race(
        "partition_by on a cluster",
        contender,
        ours if is_ours else theirs,
        goal=None if is_ours else 1,
        rounds=2,
    )
    assert len(sizes) == parts and sizes.sum() == len(table)
    if is_ours:
        assert np.array_equal(
            sizes, np.bincount(fp.SqlHashPartitioner(parts).assign(table["id"]), minlength=parts)
        )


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
