"""Whole jobs

Parquet files to Parquet files with Snappy, or to a table in memory. The inputs are TPC-H at scale 1, nycflights13 (by
Hadley Wickham), and made-up tables: an event log with UUID keys, nulls and Zipf strings; one of 101 columns; a nested one.
fastpart syncs and commits its files, and checks buckets and order as it reads; the peers do neither, and place rows by
their own hash. All read the same files, and get the same number of rounds.
"""

import shutil
from functools import cache

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from bench.real_tables import KEYS, table_file
from fastpart.bench.peers import write_with_duckdb, write_with_polars

BUCKETS = 64
CONTENDERS = pytest.mark.parametrize("contender", ["fastpart", "Polars", "DuckDB"])
OURS, THEIRS = (
    ["l_orderkey", "l_quantity", "l_extendedprice", "l_shipdate"],
    ["o_orderkey", "o_custkey", "o_orderdate", "o_totalprice"],
)


@pytest.fixture(scope="module")
def file(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("jobs")
    yield lambda name: table_file(name, folder, quick)
    shutil.rmtree(folder)


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


@cache
def bucketed(path, key):
    fp.write_buckets(path, folder := path.removesuffix(".parquet"), key, 32, key)
    return folder


@cache
def digest(pattern):
    """Return what only the same rows, in any order, give."""
    rows = duckdb.execute(
        "SELECT count(*), sum(hash(t)) FROM read_parquet(?, hive_partitioning = false) t", [pattern]
    )
    return rows.fetchall()


def check_answer(rows, query):
    connection, names = duckdb.connect(), ", ".join(duckdb.sql(query).columns)
    connection.register("answer", pa.table(rows))
    ours, right = (
        connection.execute(f"SELECT count(*), sum(hash(t)) FROM ({each}) t").fetchall()
        for each in (f"SELECT {names} FROM answer", query)
    )
    assert ours == right and len(rows)


def with_polars(path, out, key, sort_by, count=BUCKETS):
    write_with_polars(path, out, [key], count, sort_by)


def with_duckdb(path, out, key, sort_by):
    write_with_duckdb(path, out, [key], BUCKETS, sort_by)


WRITERS = {
    "fastpart": lambda path, out, key, sort_by: fp.write_buckets(path, out, key, BUCKETS, sort_by),
    "Polars": with_polars,
    "DuckDB": with_duckdb,
}
sizes = {}


def check_size(race, case, contender, out, quick):
    size = sizes[case, contender] = sum(each.stat().st_size for each in out.rglob("*.parquet"))
    race.note(f"{size / 2**20:.1f} MiB")
    assert quick or contender != "Polars" or sizes.get((case, "fastpart"), 0) <= 1.03 * size


@CONTENDERS
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("name", KEYS)
def test_write(race, file, out, quick, name, is_sorted, contender):
    path, (key, sort_by) = file(name), KEYS[name]
    case = f"{name} into {BUCKETS} buckets{', sorted' * is_sorted}"
    floor = {"lineitem": (1.4, 1.8), "flights": (1, 1)}.get(name, (1.1, 1.3))[is_sorted]
    race(
        case,
        contender,
        lambda: WRITERS[contender](path, out, key, sort_by if is_sorted else None),
        goal=None if contender == "fastpart" else floor,
        rounds=4,
        warmup=0,
        setup=lambda: shutil.rmtree(out, ignore_errors=True),
    )
    check_size(race, case, contender, out, quick)
    if contender == "fastpart":
        assert fp.verify_buckets(out).ok and digest(f"{out}/*.parquet") == digest(path)
    else:
        assert (
            sum(pq.read_metadata(each).num_rows for each in out.rglob("*.parquet"))
            == pq.read_metadata(path).num_rows
        )


@pytest.mark.parametrize("contender", ["fastpart", "Polars"])
@pytest.mark.parametrize("name", ["lineitem", "events"])
def test_few_buckets(race, file, out, quick, name, contender):
    path, key = file(name), KEYS[name][0]
    work = {
        "fastpart": lambda: fp.write_buckets(path, out, key, 8),
        "Polars": lambda: with_polars(path, out, key, None, 8),
    }[contender]
    case = f"{name} into 8 buckets"
    race(case, contender, work, rounds=3, warmup=0, setup=lambda: shutil.rmtree(out, ignore_errors=True))
    check_size(race, case, contender, out, quick)
    assert digest(f"{out}/**/*.parquet") == digest(path)


@pytest.mark.parametrize("contender", ["fastpart", "Polars"])
def test_sorted_by_key(race, file, out, quick, contender):
    """Such a table has small row groups, for look-ups, and each of them stores its dictionaries again."""
    path, key = file("events"), KEYS["events"][0]
    work = {
        "fastpart": lambda: fp.write_buckets(path, out, key, 16, key),
        "Polars": lambda: with_polars(path, out, key, key, 16),
    }[contender]
    case = "events into 16 buckets, sorted by the key"
    race(case, contender, work, rounds=2, warmup=0, setup=lambda: shutil.rmtree(out, ignore_errors=True))
    check_size(race, case, contender, out, quick)
    assert digest(f"{out}/**/*.parquet") == digest(path)


@pytest.mark.parametrize("contender", ["fastpart", "Polars"])
@pytest.mark.parametrize(("files", "count"), [(300, 32), (1, 1000)])
def test_many_files(race, file, out, quick, files, count, contender):
    rows, count = pq.read_table(file("orders")), count // 10 if quick else count
    (folder := out.with_name("in")).mkdir()
    for at, part in enumerate(rows.to_batches(-(-len(rows) // files)) if files > 1 else [rows]):
        pq.write_table(pa.table(part), folder / f"{at}.parquet", 1 << 17)
    pattern = f"{folder}/*.parquet"
    work = {
        "fastpart": lambda: fp.write_buckets(pattern, out, THEIRS[0], count),
        "Polars": lambda: with_polars(pattern, out, THEIRS[0], None, count),
    }[contender]
    case = f"orders from {'small files' if files > 1 else 'one file'} into {count:,} buckets"
    race(case, contender, work, rounds=2, warmup=0, setup=lambda: shutil.rmtree(out, ignore_errors=True))
    assert digest(f"{out}/**/*.parquet") == digest(file("orders"))


def joined(items, orders):
    return (
        fp.Dataset.read(items)
        .select(OURS)
        .join(fp.Dataset.read(orders).select(THEIRS), OURS[0], right_by=THEIRS[0])
        .collect()
    )


def summed(items):
    return fp.Dataset.read(items).combine_by_key("l_orderkey", {"l_quantity": "sum"}).collect()


def race_query(race, case, contender, ours, polars, query, floor):
    work = {"fastpart": ours, "Polars": polars, "DuckDB": lambda: duckdb.sql(query).to_arrow_table()}[
        contender
    ]
    check_answer(
        race(case, contender, work, goal=None if contender == "fastpart" else floor, rounds=5), query
    )


@CONTENDERS
def test_join(race, file, contender):
    items, orders = bucketed(file("lineitem"), OURS[0]), bucketed(file("orders"), THEIRS[0])
    race_query(
        race,
        "join lineitem and orders in 32 sorted buckets, seven columns",
        contender,
        lambda: joined(items, orders),
        lambda: (
            pl.scan_parquet(f"{items}/*.parquet")
            .select(OURS)
            .join(pl.scan_parquet(f"{orders}/*.parquet").select(THEIRS), left_on=OURS[0], right_on=THEIRS[0])
            .collect()
        ),
        f"SELECT {', '.join(OURS + THEIRS[1:])} FROM '{items}/*.parquet' JOIN '{orders}/*.parquet' ON l_orderkey = o_orderkey",
        1.3,
    )


@CONTENDERS
def test_sum(race, file, contender):
    items = bucketed(file("lineitem"), OURS[0])
    race_query(
        race,
        "sum lineitem by its bucket key",
        contender,
        lambda: summed(items),
        lambda: (
            pl.scan_parquet(f"{items}/*.parquet")
            .group_by("l_orderkey")
            .agg(pl.col("l_quantity").sum())
            .collect()
        ),
        f"SELECT l_orderkey, sum(l_quantity) AS l_quantity FROM '{items}/*.parquet' GROUP BY l_orderkey",
        1.3,
    )


@CONTENDERS
@pytest.mark.parametrize(("count", "floor"), [(1, 3), (100, 0.6)])
def test_lookup(race, file, count, floor, contender):
    items = bucketed(file("lineitem"), OURS[0])
    keys = (
        np.random.default_rng(0).choice(pq.read_table(file("orders"), columns=THEIRS[:1])[0], count).tolist()
    )
    chosen = pl.col("l_orderkey").is_in(keys) if count > 1 else pl.col("l_orderkey") == keys[0]
    race_query(
        race,
        f"open lineitem and look up {count} key{'s' * (count > 1)}",
        contender,
        lambda: fp.open_table(items).lookup(keys),
        lambda: pl.scan_parquet(f"{items}/*.parquet").filter(chosen).collect(),
        f"SELECT * FROM '{items}/*.parquet' WHERE l_orderkey IN ({', '.join(map(str, keys))})",
        floor,
    )


@pytest.mark.parametrize(("contender", "count"), [("fastpart", 200), ("fastpart, in 2 partitions", 2)])
def test_small_partitions(race, contender, count):
    rows = fp.Dataset.from_table(
        pa.table({"k": np.random.default_rng(0).permutation(100_000), "a": np.arange(100_000)}), count
    )
    parts = race(
        "join 100,000 rows in 200 partitions",
        contender,
        lambda: rows.join(rows, "k").partitions(),
        goal=0.5 if count == 2 else None,
        rounds=9,
    )
    assert (
        len(parts) == count
        and sum(map(len, parts)) == 100_000
        and all(part["a"] == part["a_right"] for part in parts)
    )


@pytest.mark.parametrize("contender", ["fastpart", "fastpart's `assign`"])
def test_hash_alone(race, scaled, contender):
    keys, rule = np.random.default_rng(0).integers(0, 1 << 62, scaled(10_000_000)), fp.SqlHashPartitioner(200)
    work = fp.hashes.spark_hash if contender == "fastpart" else rule.assign
    found = race(
        "`hashes.spark_hash` of 10 million int64",
        contender,
        lambda: work(keys),
        goal=None if contender == "fastpart" else 1,
        rounds=15,
    )
    assert (found[:100] % 200).tolist() == list(map(rule.get_partition, keys[:100].tolist()))
