"""Queries on the nightly table, in fastpart, Polars and DuckDB. Each opens the table and returns rows in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

import fastpart as fp

Jobs = dict[str, Callable[[], Any]]


class Tables(NamedTuple):
    """The folders of the two tables, and users to look up. The first of those users has events."""

    events: str
    users: str
    keys: list[int]


def _make_three_rows(keys: list[int]) -> pa.Table:
    return pa.table({"user": keys[:3], "weight": [1, 2, 3]})


def with_fastpart(tables: Tables) -> Jobs:
    events, users, keys = tables
    return {
        "sum by the key": lambda: fp.Dataset.read(events).combine_by_key("user", {"cents": "sum"}).collect(),
        "join with the users": lambda: (
            fp.Dataset.read(events).select(["user", "cents"]).join(fp.Dataset.read(users), "user").collect()
        ),
        "read every column": lambda: fp.Dataset.read(events).collect(),
        "look up 1 key": lambda: fp.open_table(events).lookup(keys[:1]),
        "look up 1,000 keys": lambda: fp.open_table(events).lookup(keys),
        "join with 3 rows": lambda: (
            fp.Dataset.read(events).join(fp.Dataset.from_table(_make_three_rows(keys)), "user").collect()
        ),
    }


def with_polars(tables: Tables) -> Jobs:
    import polars as pl

    events, users, keys = tables

    def scan() -> Any:
        return pl.scan_parquet(f"{events}/*/*.parquet", hive_partitioning=True, hive_schema={"day": pl.Int32})

    return {
        "sum by the key": lambda: scan().group_by("user").agg(pl.col("cents").sum()).collect(),
        "join with the users": lambda: (
            scan().select("user", "cents").join(pl.scan_parquet(f"{users}/*.parquet"), on="user").collect()
        ),
        "read every column": lambda: scan().collect(),
        "look up 1 key": lambda: scan().filter(pl.col("user") == keys[0]).collect(),
        "look up 1,000 keys": lambda: scan().filter(pl.col("user").is_in(keys)).collect(),
        "join with 3 rows": lambda: scan().join(pl.LazyFrame(_make_three_rows(keys)), on="user").collect(),
    }


def as_sql(tables: Tables) -> dict[str, str]:
    events, users = (folder.replace("'", "''") for folder in (tables.events, tables.users))
    keys = tables.keys
    scan = f"read_parquet('{events}/*/*.parquet', hive_types = {{'day': int}})"
    few = ", ".join(
        f"({row['user']}::bigint, {row['weight']}::bigint)" for row in _make_three_rows(keys).to_pylist()
    )
    return {
        "sum by the key": f"SELECT user, sum(cents)::bigint AS cents FROM {scan} GROUP BY user",
        "join with the users": f"SELECT user, cents, country, age FROM {scan} JOIN '{users}/*.parquet' USING (user)",
        "read every column": f"SELECT * FROM {scan}",
        "look up 1 key": f"SELECT * FROM {scan} WHERE user = {keys[0]}",
        "look up 1,000 keys": f"SELECT * FROM {scan} WHERE user IN ({', '.join(map(str, keys))})",
        "join with 3 rows": f"SELECT * FROM {scan} JOIN (VALUES {few}) AS few(user, weight) USING (user)",
    }


def with_duckdb(tables: Tables) -> Jobs:
    import duckdb

    def run(query: str) -> pa.Table:
        return duckdb.sql(query).to_arrow_table()

    return {job: partial(run, query) for job, query in as_sql(tables).items()}


JOBS = {"fastpart": with_fastpart, "Polars": with_polars, "DuckDB": with_duckdb}
