"""Iceberg

lineitem, from its Parquet file into `bucket[64]` of a table in a SQLite catalog, with Zstandard. fastpart and Polars
follow the table's sort order; PyIceberg does not.
"""

import subprocess
import sys

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from bench.test_buckets import write_orders
from bench.test_jobs import BUCKETS, file  # noqa: F401
from fastpart.keys.types import plain_type
from tests.buckets.iceberg_tables import new_table


def table_for(path, key, name):
    schema = pa.schema([(each.name, plain_type(each.type)) for each in pq.read_schema(path)])
    return new_table(key, schema.empty_table(), BUCKETS, name)


@pytest.mark.parametrize(("contender", "goal"), [("fastpart", None), ("pyiceberg", 2.5), ("Polars", 1)])
def test_load(race, file, tmp_path, monkeypatch, contender, goal):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    path, tables = file("lineitem"), []
    work = {
        "fastpart": lambda: fp.write_buckets(path, tables[-1]),
        "pyiceberg": lambda: tables[-1].append(pq.read_table(path).cast(tables[-1].schema().as_arrow())),
        "Polars": lambda: pl.scan_parquet(path).sink_iceberg(tables[-1], mode="append"),
    }[contender]
    race(
        "load lineitem into Iceberg",
        contender,
        work,
        goal=goal,
        rounds=2,
        warmup=0,
        setup=lambda: tables.append(table_for(path, "l_orderkey", f"t{len(tables)}")),
    )
    found = fp.verify_buckets(tables[-1].refresh())
    assert found.ok and found.num_rows == pq.read_metadata(path).num_rows


LOAD = """
import resource, sys, fastpart as fp
from pyiceberg.catalog import load_catalog
table = load_catalog("test", uri="sqlite:///catalog.db").load_table("shop.t")
print(fp.write_buckets(sys.argv[1], table, memory_limit="128MB").num_rows, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
JOIN = """
import sys, fastpart as fp
joined = fp.Dataset.read(sys.argv[1]).join(fp.Dataset.read(sys.argv[2]), "id")
print(sum(map(len, joined.to_reader())), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def rows_within(race, case, most, *command):
    rows, kib = map(
        int,
        race(
            case,
            "fastpart",
            lambda: subprocess.check_output([sys.executable, "-c", *command]),
            rounds=1,
            warmup=0,
        ).split(),
    )
    race.note(f"peak {kib >> 10} MiB; at most {most}")
    assert kib >> 10 <= most
    return rows


def test_memory(race, scaled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table_for(path := write_orders("orders.parquet", rows := scaled(20_000_000)), "id", "t")
    assert rows_within(race, "load 20 million rows into Iceberg under 128 MB", 450, LOAD, path) == rows


def test_memory_of_a_join(race, scaled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_orders("orders.parquet", rows := scaled(10_000_000))
    for name in "ab":
        fp.write_buckets(path, name, "id", 32, "id")
    keys = pl.scan_parquet(path).group_by("id").len().select((pl.col("len") ** 2).sum()).collect().item()
    assert (
        rows_within(race, "join two bucketed tables of 10 million rows", 300, JOIN, "a", "b") == keys >= rows
    )
