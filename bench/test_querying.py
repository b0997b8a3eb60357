"""Queries through Polars and DuckDB

The same query in the same engine, over a fastpart table and over the engine's own scan of the table's files. Every run opens
the table or lists the files. The targets are for the nightly table, which has 960 small files. The other table has the same rows in 8 large ones.
"""

import shutil
from functools import cache

import duckdb
import polars as pl
import pytest

import fastpart as fp
from bench.test_jobs import check_answer
from fastpart.bench.nightly import BUCKETS, DAYS, EVENTS, USERS, make_events, write_nightly

NIGHTLY, LARGE_FILES = "nightly table", "8 large files"
FLOORS = {"one key": 3, "sum by the key": 0.7, "sum by a text column": 0.7}
GROUPS = {"sum by the key": "user", "sum by a text column": "kind"}


@pytest.fixture(scope="module")
def tables(tmp_path_factory, scaled, quick):
    folder = tmp_path_factory.mktemp("querying")
    users, days, buckets = (2_000, 6, 4) if quick else (USERS, DAYS, BUCKETS)

    @cache
    def write(shape):
        """Return the table's path, the pattern of its files, and a key that has rows."""
        if shape == NIGHTLY:
            path = write_nightly(folder / "nightly", scaled(EVENTS), users, days, buckets)
            files = f"{path}/*/*.parquet"
        else:
            path = str(folder / "large")
            fp.write_buckets(make_events(scaled(EVENTS), users, days), path, "user", 8, "user")
            files = f"{path}/*.parquet"
        ((key,),) = duckdb.execute(f"SELECT mode(user) FROM '{files}'").fetchall()
        return path, files, key

    yield write
    shutil.rmtree(folder)


def in_polars(events, job, key):
    if job == "one key":
        return events.filter(pl.col("user") == key).collect()
    return events.group_by(GROUPS[job]).agg(pl.col("cents").sum()).collect(engine="streaming")


def as_sql(events, job, key):
    if job == "one key":
        return f"SELECT * FROM {events} WHERE user = {key}"
    return f"SELECT {GROUPS[job]}, sum(cents)::bigint AS cents FROM {events} GROUP BY ALL"


def in_duckdb(events, job, key):
    return duckdb.sql(as_sql("events", job, key)).to_arrow_table()


@pytest.mark.parametrize("contender", ["fastpart", "own scan"])
@pytest.mark.parametrize("host", ["Polars", "DuckDB"])
@pytest.mark.parametrize("job", FLOORS)
@pytest.mark.parametrize("shape", [NIGHTLY, LARGE_FILES])
def test_query(race, tables, shape, job, host, contender):
    path, files, key = tables(shape)
    has_folders = shape == NIGHTLY
    sql_options = ", hive_types = {'day': int}" if has_folders else ""
    polars_options = {"hive_partitioning": True, "hive_schema": {"day": pl.Int32}} if has_folders else {}
    query = as_sql(f"read_parquet('{files}'{sql_options})", job, key)
    work = {
        ("Polars", "fastpart"): lambda: in_polars(fp.open_table(path).to_polars(), job, key),
        ("Polars", "own scan"): lambda: in_polars(pl.scan_parquet(files, **polars_options), job, key),
        ("DuckDB", "fastpart"): lambda: in_duckdb(fp.open_table(path).to_arrow_dataset(), job, key),
        ("DuckDB", "own scan"): lambda: duckdb.sql(query).to_arrow_table(),
    }[host, contender]
    is_peer = contender != "fastpart"
    goal = FLOORS[job] if is_peer and shape == NIGHTLY else None
    check_answer(race(f"{shape}: {job} in {host}", host if is_peer else contender, work, goal=goal), query)
