"""A nightly job's table

Made-up events of seven columns, in 32 buckets by user and a folder a day, so each file has a few thousand rows. Every job opens
the table, and gives its result as a table in memory. fastpart checks buckets and order as it reads, and gives all columns
in the table's order; the peers do neither. The targets are for the first shape, and the others show that no gain is particular to it.
"""

import shutil
from functools import cache
from typing import NamedTuple

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
from bench.nightly import BUCKETS, DAYS, EVENTS, USERS, write_nightly, write_users
from bench.test_jobs import check_answer


class Shape(NamedTuple):
    rows: int = EVENTS
    days: int = DAYS
    sort_by: str | None = "user"


class Tables(NamedTuple):
    events: str
    users: str
    keys: list[int]


MAIN_SHAPE = "6 million events, 30 days"
SHAPES = {
    MAIN_SHAPE: Shape(),
    "3 million events, 120 days": Shape(rows=3_000_000, days=120),
    "500,000 events, 10 days": Shape(rows=500_000, days=10),
    "6 million events, 30 days, unsorted": Shape(sort_by=None),
}
FLOORS = {
    "sum by the key": 1.2,
    "join with the users": 1,
    "read every column": 0.45,
    "look up 1 key": 4,
    "look up 1,000 keys": 0.7,
    "join with 3 rows": 1.5,
}


@pytest.fixture(scope="module")
def tables(tmp_path_factory, scaled, quick):
    folder = tmp_path_factory.mktemp("nightly")
    num_users, buckets = (2_000, 4) if quick else (USERS, BUCKETS)
    users = write_users(folder / "users", num_users, buckets)
    keys = np.random.default_rng(0).choice(num_users, 1000, replace=False).tolist()

    @cache
    def write(shape):
        days = shape.days // 5 if quick else shape.days
        path = folder / "-".join(map(str, shape))
        events = write_nightly(path, scaled(shape.rows), num_users, days, buckets, shape.sort_by)
        ((busiest,),) = duckdb.execute(f"SELECT mode(user) FROM '{events}/day=0/*.parquet'").fetchall()
        return Tables(events, users, [busiest, *keys[1:]])  # The first key is sure to have rows.

    yield write
    shutil.rmtree(folder)


def few_rows(keys):
    return pa.table({"user": keys[:3], "weight": [1, 2, 3]})


def with_fastpart(events, users, keys):
    return {
        "sum by the key": lambda: fp.Dataset.read(events).combine_by_key("user", {"cents": "sum"}).collect(),
        "join with the users": lambda: (
            fp.Dataset.read(events).select(["user", "cents"]).join(fp.Dataset.read(users), "user").collect()
        ),
        "read every column": lambda: fp.Dataset.read(events).collect(),
        "look up 1 key": lambda: fp.open_table(events).lookup(keys[:1]),
        "look up 1,000 keys": lambda: fp.open_table(events).lookup(keys),
        "join with 3 rows": lambda: (
            fp.Dataset.read(events).join(fp.Dataset.from_table(few_rows(keys)), "user").collect()
        ),
    }


def with_polars(events, users, keys):
    def scan():
        return pl.scan_parquet(f"{events}/*/*.parquet", hive_partitioning=True, hive_schema={"day": pl.Int32})

    return {
        "sum by the key": lambda: scan().group_by("user").agg(pl.col("cents").sum()).collect(),
        "join with the users": lambda: (
            scan().select("user", "cents").join(pl.scan_parquet(f"{users}/*.parquet"), on="user").collect()
        ),
        "read every column": lambda: scan().collect(),
        "look up 1 key": lambda: scan().filter(pl.col("user") == keys[0]).collect(),
        "look up 1,000 keys": lambda: scan().filter(pl.col("user").is_in(keys)).collect(),
        "join with 3 rows": lambda: scan().join(pl.from_arrow(few_rows(keys)).lazy(), on="user").collect(),
    }


def as_sql(events, users, keys):
    scan = f"read_parquet('{events}/*/*.parquet', hive_types = {{'day': int}})"
    few = ", ".join(f"({row['user']}::bigint, {row['weight']}::bigint)" for row in few_rows(keys).to_pylist())
    return {
        "sum by the key": f"SELECT user, sum(cents)::bigint AS cents FROM {scan} GROUP BY user",
        "join with the users": f"SELECT user, cents, country, age FROM {scan} JOIN '{users}/*.parquet' USING (user)",
        "read every column": f"SELECT * FROM {scan}",
        "look up 1 key": f"SELECT * FROM {scan} WHERE user = {keys[0]}",
        "look up 1,000 keys": f"SELECT * FROM {scan} WHERE user IN ({', '.join(map(str, keys))})",
        "join with 3 rows": f"SELECT * FROM {scan} JOIN (VALUES {few}) AS few(user, weight) USING (user)",
    }


@pytest.mark.parametrize("contender", ["fastpart", "Polars", "DuckDB"])
@pytest.mark.parametrize("job", FLOORS)
@pytest.mark.parametrize("shape", SHAPES)
def test_nightly(race, tables, shape, job, contender):
    inputs = tables(SHAPES[shape])
    query = as_sql(*inputs)[job]
    work = {
        "fastpart": with_fastpart(*inputs)[job],
        "Polars": with_polars(*inputs)[job],
        "DuckDB": lambda: duckdb.sql(query).to_arrow_table(),
    }[contender]
    goal = FLOORS[job] if shape == MAIN_SHAPE and contender != "fastpart" else None
    check_answer(
        race(f"{shape}: {job}", contender, work, goal=goal, rounds=5 if shape == MAIN_SHAPE else 3), query
    )
