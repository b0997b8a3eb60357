"""Plug-ins: each stands beside the direct call on the same column, into 200 partitions.

The rule is Spark SQL's hash unless a case names another.
DuckDB's and Dask's own hashes place keys differently; they show what the library costs without fastpart.
"""

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
import fastpart.plugins.pandas
import fastpart.plugins.polars
from fastpart.bench.keys import PARTITIONS, ROWS, int64_keys, string_keys
from fastpart.partitioners import SCHEMES
from fastpart.plugins.dask import repartition
from fastpart.plugins.duckdb import register

PARTITIONER = fp.SqlHashPartitioner(PARTITIONS)
KEYS = {"int64": lambda rows: pa.array(int64_keys(rows)), "strings": string_keys}
AT_MOST_30_PERCENT_MORE = 1 / 1.3
POLARS_GOAL = 0.75  # Of the direct call's speed, for every rule and in both engines.
RULES = {name: build(PARTITIONS) for name, build in SCHEMES.items()} | {
    "python": fp.PythonPartitioner(PARTITIONS),
    "range": fp.RangePartitioner.fit(int64_keys(100_000), PARTITIONS),
    "passthrough": fp.PartitionIdPassthrough(PARTITIONS),
    "grid": fp.GridPartitioner(2000, 1000, 100, 100),
}
# These rules give a null key a null id, for which the plug-in builds a validity bitmap.
RULE_CASES = [(rule, "int64") for rule in RULES] + [
    (rule, "int64 with nulls") for rule in ("kafka", "iceberg", "flink")
]


@pytest.mark.parametrize("contender", ["fastpart", "direct call"])
@pytest.mark.parametrize("library", ["pandas", "Polars", "Polars streaming"])
@pytest.mark.parametrize("rows", [100, 100_000, ROWS])
@pytest.mark.parametrize("kind", KEYS)
def test_frames(race, scaled, kind, rows, library, contender):
    table = pa.table({"key": KEYS[kind](scaled(rows))})
    frame = table.to_pandas() if library == "pandas" else pl.from_arrow(table)
    ids = pl.col("key").fastpart.assign(PARTITIONER)
    work = {
        "direct call": lambda: PARTITIONER.assign(frame["key"]),
        "pandas": lambda: frame.fastpart.assign(PARTITIONER, "key"),
        "Polars": lambda: frame.select(ids).to_series(),
        "Polars streaming": lambda: frame.lazy().select(ids).collect(engine="streaming").to_series(),
    }[library if contender == "fastpart" else contender]
    goal = None if contender == "fastpart" else AT_MOST_30_PERCENT_MORE
    found = race(f"{library}, {rows:,} {kind}", contender, work, goal=goal, rounds=25 if rows == ROWS else 50)
    np.testing.assert_array_equal(np.asarray(found), PARTITIONER.assign(table))


@pytest.mark.parametrize("contender", ["fastpart", "direct call"])
@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
@pytest.mark.parametrize(("rule", "kind"), RULE_CASES)
def test_polars_rules(race, scaled, rule, kind, engine, contender):
    partitioner, keys = RULES[rule], int64_keys(scaled(ROWS))
    if rule == "passthrough":
        columns = {"id": keys % PARTITIONS}
    elif rule == "grid":
        columns = {"i": keys % 2000, "j": keys // 2000 % 1000}
    elif kind == "int64 with nulls":
        partitioner = SCHEMES[rule](PARTITIONS, unplaced=-1)
        columns = {"key": pa.array(keys, mask=keys % 10 == 0)}
    else:
        columns = {"key": keys}
    frame = pl.DataFrame(columns)
    query = frame.lazy().select(pl.col(*columns).fastpart.assign(partitioner))
    expected = partitioner.assign(frame)
    case = f"Polars {engine}, {rule}, 10 million {kind}"
    if contender == "fastpart":
        ids = race(case, contender, lambda: query.collect(engine=engine), rounds=15).to_series()
        assert ids.null_count() == np.count_nonzero(expected < 0)
        ids = ids.fill_null(-1)
    else:
        ids = race(case, contender, lambda: partitioner.assign(frame), goal=POLARS_GOAL, rounds=15)
    np.testing.assert_array_equal(ids, expected)


@pytest.mark.parametrize("contender", ["fastpart", "the Python route", "DuckDB's own hash"])
@pytest.mark.parametrize("kind", KEYS)
def test_duckdb(race, scaled, kind, contender):
    table = pa.table({"key": KEYS[kind](scaled(ROWS))})
    with duckdb.connect(config={"allow_unsigned_extensions": contender == "fastpart"}) as db:
        db.from_arrow(table).create("keys")
        register(db, "place", PARTITIONER)
        call, expected, goal = "place(key)", pytest.approx(PARTITIONER.assign(table).mean(), rel=1e-12), None
        if contender == "DuckDB's own hash":
            call, expected, goal = f"hash(key) % {PARTITIONS}", pytest.approx(99.5, abs=2), 1
        query = f"SELECT avg({call}) FROM keys"
        (mean,) = race(
            f"DuckDB, 10 million {kind}", contender, lambda: db.execute(query).fetchone(), goal=goal, rounds=3
        )
    assert mean == expected


@pytest.mark.parametrize("contender", ["fastpart", "Dask's own shuffle"])
def test_dask(race, scaled, contender):
    keys, partitioner = int64_keys(scaled(ROWS // 2)), fp.SqlHashPartitioner(16)
    frame = dd.from_pandas(pd.DataFrame({"key": keys, "value": keys / 2}), 8)
    if contender == "fastpart":
        moved = repartition(frame, partitioner, "key", shuffle_method="tasks")
    else:
        moved = frame.shuffle("key", npartitions=16, shuffle_method="tasks")
    tasks = moved.to_delayed()
    parts = race("Dask, 5 million rows into 16 partitions", contender, lambda: dask.compute(*tasks), rounds=3)
    assert sum(map(len, parts)) == len(keys)
    if contender == "fastpart":
        assert all((partitioner.assign(part["key"]) == id).all() for id, part in enumerate(parts))
