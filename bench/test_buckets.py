"""Bucketed tables

Parquet to Parquet with Snappy, on a bigint key, a double, an int and a string of 4 to 32 bytes. Polars and DuckDB
write a folder for each value of their own hash, which Spark could not use as buckets.
"""

import os
import resource
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart._sizes import format_size
from fastpart.bench.keys import ROWS, string_keys
from fastpart.bench.peers import write_with_duckdb, write_with_polars
from tests.io.files import count_rows, opened

BUCKETS = 64
_GROUP_ROWS = 1_000_000


def write_orders(path, rows):
    random = np.random.default_rng(0)
    writer = None
    for start in range(0, rows, _GROUP_ROWS):
        count = min(_GROUP_ROWS, rows - start)
        group = pa.table(
            {
                "id": random.integers(0, 1 << 40, count),
                "amount": random.random(count),
                "quantity": random.integers(1, 50, count, dtype=np.int32),
                "name": string_keys(count, seed=start),
            }
        )
        writer = writer or pq.ParquetWriter(path, group.schema, use_dictionary=["quantity"])
        writer.write_table(group)
    writer.close()
    return str(path)


@pytest.fixture(scope="module")
def orders(tmp_path_factory, scaled):
    path = write_orders(tmp_path_factory.mktemp("buckets") / "orders.parquet", scaled(ROWS))
    yield path
    os.remove(path)


@pytest.fixture
def out(tmp_path):
    yield str(tmp_path / "out")
    shutil.rmtree(tmp_path)


def cleared(out):
    return lambda: shutil.rmtree(out, ignore_errors=True)


def check_rows(race, out, orders):
    written = opened(out)
    assert count_rows(written) == pq.read_metadata(orders).num_rows
    race.note(f"{len(written.files)} files, {written.size / 2**20:.1f} MiB")


@pytest.mark.parametrize("contender", ["fastpart", "Spark"])
def test_sorted(race, request, orders, out, contender):
    def with_spark():
        spark.sql("DROP TABLE IF EXISTS sorted_orders")
        writer = spark.read.parquet(orders).write.bucketBy(BUCKETS, "id").sortBy("id")
        writer.option("path", out).saveAsTable("sorted_orders")

    case = f"write {BUCKETS} sorted buckets, 10 million rows"
    if contender == "Spark":
        spark = request.getfixturevalue("spark")
        race(case, contender, with_spark, goal=7, rounds=1, setup=cleared(out))
        spark.sql("DROP TABLE sorted_orders")
    else:
        race(
            case,
            contender,
            lambda: fp.write_buckets(orders, out, "id", BUCKETS, "id"),
            rounds=3,
            setup=cleared(out),
        )
    check_rows(race, out, orders)
    assert fp.verify_buckets(out, "id", BUCKETS, "id").ok


with_polars = partial(write_with_polars, by=["id"], count=BUCKETS)
with_duckdb = partial(write_with_duckdb, by=["id"], count=BUCKETS)
UNSORTED_CASE = f"write {BUCKETS} unsorted buckets, 10 million rows"
UNSORTED = {
    "fastpart": lambda orders, out: fp.write_buckets(orders, out, "id", BUCKETS),
    "Polars": with_polars,
    "DuckDB": with_duckdb,
}


@pytest.mark.parametrize("contender", UNSORTED)
def test_unsorted(race, orders, out, contender):
    race(
        UNSORTED_CASE,
        contender,
        lambda: UNSORTED[contender](orders, out),
        goal=None if contender == "fastpart" else 1,
        rounds=3,
        setup=cleared(out),
    )
    check_rows(race, out, orders)
    assert contender != "fastpart" or fp.verify_buckets(out).ok


def test_unsorted_size_beside_sparks(race, spark, orders, out):
    writer = spark.read.parquet(orders).write.bucketBy(BUCKETS, "id").option("path", out)
    race(UNSORTED_CASE, "Spark", lambda: writer.saveAsTable("unsorted_orders"), rounds=1, warmup=0)
    spark.sql("DROP TABLE unsorted_orders")
    theirs, ours = opened(out).size, fp.write_buckets(orders, f"{out}-ours", "id", BUCKETS).size
    race.note(f"fastpart's files are {ours / theirs:.3f} times the size of these")
    assert ours <= 1.05 * theirs


def test_verify(race, orders, out):
    fp.write_buckets(orders, out, "id", BUCKETS, "id")
    assert race(
        "verify placement and order, 10 million rows", "fastpart", lambda: fp.verify_buckets(out), rounds=3
    ).ok


@pytest.mark.parametrize("key", ["id", "name"])
@pytest.mark.parametrize("contender", ["fastpart", "Polars"])
def test_skew(race, orders, contender, key):
    """Polars counts every key exactly, in memory that grows with the keys, and reads only that column."""

    def with_polars():
        counts = pl.scan_parquet(orders).group_by(key).len()
        return (
            counts.group_by(pl.col(key).hash() % 200)
            .agg(pl.col("len").sum(), top=pl.col("len").max())
            .collect()["len"]
        )

    work = (
        with_polars
        if contender == "Polars"
        else lambda: fp.skew(orders, fp.SqlHashPartitioner(200), key).sizes
    )
    sizes = race(f"skew by {key}, 10 million rows, nearly all distinct", contender, work, rounds=2, warmup=0)
    assert sizes.sum() == pq.read_metadata(orders).num_rows


def test_compact(race, tmp_path, out, scaled):
    table = pq.read_table(write_orders(tmp_path / "orders.parquet", scaled(2_000_000)))
    os.mkdir(small := tmp_path / "small")
    for at, batch in enumerate(table.to_batches(2000)):
        pq.write_table(pa.table(batch), small / f"{at}.parquet")
    race(
        "compact 1,000 files of 2,000 rows",
        "fastpart",
        lambda: fp.compact(small, out, "32MB"),
        rounds=3,
        setup=cleared(out),
    )
    check_rows(race, out, tmp_path / "orders.parquet")


# The child reads its own peak: the one that wait4 gives starts from the parent's size.
_WITH_PEAK = """
import atexit, re, sys
from fastpart.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_larger_than_memory(race, tmp_path, out, scaled):
    orders = write_orders(tmp_path / "orders.parquet", scaled(4 * ROWS))
    arguments = [
        "bucket",
        orders,
        out,
        "--by",
        "id",
        "-n",
        "1000",
        "--sort-by",
        "id",
        "--memory-limit",
        "256MB",
    ]

    def bucket():
        return subprocess.run(
            [sys.executable, "-c", _WITH_PEAK, *arguments],
            capture_output=True,
            check=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
        )

    case = "fastpart bucket, 40 million rows (1.7 GB in memory) into 1,000 sorted buckets, --memory-limit 256MB, 128 open files"
    peak = int(race(case, "fastpart", bucket, rounds=1, warmup=0).stdout.split()[-1]) << 10
    race.note(f"peak resident memory {format_size(peak)}; the goal is 512 MiB")
    found = fp.verify_buckets(out)
    assert found.ok and found.num_rows == scaled(4 * ROWS)
