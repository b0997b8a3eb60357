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
import pytest

from bench.test_jobs import check_answer
from fastpart.bench.nightly import BUCKETS, DAYS, EVENTS, USERS, write_nightly, write_users
from fastpart.bench.nightly_jobs import JOBS, Tables, as_sql


class Shape(NamedTuple):
    rows: int = EVENTS
    days: int = DAYS
    sort_by: str | None = "user"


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


@pytest.mark.parametrize("contender", JOBS)
@pytest.mark.parametrize("job", FLOORS)
@pytest.mark.parametrize("shape", SHAPES)
def test_nightly(race, tables, shape, job, contender):
    inputs = tables(SHAPES[shape])
    query, work = as_sql(inputs)[job], JOBS[contender](inputs)[job]
    goal = FLOORS[job] if shape == MAIN_SHAPE and contender != "fastpart" else None
    check_answer(
        race(f"{shape}: {job}", contender, work, goal=goal, rounds=5 if shape == MAIN_SHAPE else 3), query
    )
