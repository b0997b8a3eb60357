"""Plug-ins: each stands beside the direct call on the same column, with the SQL hash into 200 partitions.

DuckDB's and Dask's own hashes place keys differently; they show what the host costs without fastpart.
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
from bench.inputs import PARTITIONS, ROWS, int64_keys, string_keys
from fastpart.plugins.dask import repartition
from fastpart.plugins.duckdb import register

PARTITIONER = fp.SqlHashPartitioner(PARTITIONS)
KEYS = {"int64": lambda rows: pa.array(int64_keys(rows)), "strings": string_keys}
AT_MOST_30_PERCENT_MORE = 1 / 1.3


@pytest.mark.parametrize("contender", ["fastpart", "direct call"])
@pytest.mark.parametrize("host", ["pandas", "Polars", "Polars streaming"])
@pytest.mark.parametrize("rows", [100, 100_000, ROWS])
@pytest.mark.parametrize("kind", KEYS)
def test_frames(race, scaled, kind, rows, host, contender):
    table = pa.table({"key": KEYS[kind](scaled(rows))})
    frame = table.to_pandas() if host == "pandas" else pl.from_arrow(table)
    ids = pl.col("key").fastpart.assign(PARTITIONER)
    work = {
        "direct call": lambda: PARTITIONER.assign(frame["key"]),
        "pandas": lambda: frame.fastpart.assign(PARTITIONER, "key"),
        "Polars": lambda: frame.select(ids).to_series(),
        "Polars streaming": lambda: frame.lazy().select(ids).collect(engine="streaming").to_series(),
    }[host if contender == "fastpart" else contender]
    goal = None if contender == "fastpart" else AT_MOST_30_PERCENT_MORE
    found = race(f"{host}, {rows:,} {kind}", contender, work, goal=goal, rounds=25 if rows == ROWS else 50)
    np.testing.assert_array_equal(np.asarray(found), PARTITIONER.assign(table))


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
