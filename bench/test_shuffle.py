"""The shuffle

In memory, each contender sums 10 million values by an int64 key; fastpart also places the keys in 200 partitions, sorts
them, and rounds each float sum once. A spilling shuffle runs in its own process, on rows of 46 bytes that it generates, and
is timed until every partition has been read. Its note gives the peak resident memory above that of the idle process.
"""

import json
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from bench.real_tables import KEYS, table_file
from bench.spill_run import WORKLOADS
from fastpart._sizes import format_size
from fastpart.bench.keys import PARTITIONS, ROWS

MIB = 2**20
MARGIN = 48 * MIB  # As docs/shuffling.md states.


@lru_cache(maxsize=1)
def make_table(rows, keys):
    random = np.random.default_rng(0)
    whole = random.integers(0, 1000, rows)
    return pa.table({"key": random.integers(0, keys, rows), "integers": whole, "floats": whole / 8})


def sum_in_fastpart(table, column, function="sum"):
    options = {"aggregator": {column: function}, "map_side_combine": True}
    with fp.Shuffle(fp.SqlHashPartitioner(PARTITIONS), "key", **options) as shuffle:
        return pa.concat_tables(shuffle.write(table))


ADDING = fp.Aggregator(
    lambda value: value, lambda total, value: total + value, lambda one, other: one + other
)
SUMS = {
    "fastpart": sum_in_fastpart,
    "fastpart, with an Aggregator": lambda table, column: sum_in_fastpart(table, column, ADDING),
    "Polars": lambda table, column: pl.from_arrow(table).group_by("key").agg(pl.sum(column)).to_arrow(),
    "DuckDB": lambda table, column: (
        duckdb.from_arrow(table).aggregate(f"key, sum({column})").to_arrow_table()
    ),
    "pyarrow": lambda table, column: table.group_by("key").aggregate([(column, "sum")]),
}


@pytest.mark.parametrize("contender", SUMS)
@pytest.mark.parametrize("column", ["integers", "floats"])
@pytest.mark.parametrize("keys", [1000, 100_000, 5_000_000])
def test_sum_by_key(race, quick, scaled, keys, column, contender):
    if quick and "Aggregator" in contender and column == "floats":
        pytest.skip("a second compilation adds nothing to the check")
    table = make_table(scaled(ROWS), keys)
    sums = race(
        f"sum of {column} by {keys:,} keys", contender, lambda: SUMS[contender](table, column), rounds=2
    )
    expected = np.bincount(table["key"], table[column])
    assert len(sums) == np.count_nonzero(np.bincount(table["key"]))
    assert np.array_equal(sums[1].cast(pa.float64()), expected[sums["key"].to_numpy()])


@pytest.mark.parametrize("batch_rows", [ROWS, 65_536, 5000])
@pytest.mark.parametrize("contender", ["fastpart", "fp.split"])
def test_in_memory(race, scaled, batch_rows, contender):
    table, partitioner = make_table(scaled(ROWS), 2**62), fp.SqlHashPartitioner(PARTITIONS)
    work = {
        "fastpart": lambda: list(fp.Shuffle(partitioner, "key").write(table.to_reader(batch_rows))),
        "fp.split": lambda: list(fp.split(table.to_reader(batch_rows), partitioner, "key")),
    }
    parts = race(
        f"a stream of batches of {batch_rows:,} rows, in memory", contender, work[contender], rounds=3
    )
    assert parts[7] == table.filter(partitioner.assign(table["key"]) == 7)


@pytest.mark.parametrize(
    ("workload", "limit", "times"),
    [
        *((workload, 64, 10) for workload in WORKLOADS),
        ("200 partitions", 64, 40),
        ("1,000 sorted partitions", 256, 10),
    ],
)
def test_spilling(race, quick, workload, limit, times):
    if quick and (times != 10 or limit != 64 or "sorted" not in workload):
        pytest.skip("each case starts a process")
    limit_bytes = MIB if quick else limit * MIB

    def run():
        command = [
            sys.executable,
            "-m",
            "bench.spill_run",
            workload,
            str(limit_bytes),
            str(times * limit_bytes),
        ]
        report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
        return report, report["seconds"]

    case = f"{format_size(times * limit * MIB)} with a limit of {limit} MiB, {workload}"
    report = race(case, "fastpart", run, rounds=1, warmup=0, self_timed=True)
    race.note(f"{format_size(report['above_idle'])} above {format_size(report['idle'])} idle")
    assert report["rows_spilled"] == report["rows_shuffled"] > 0
    assert quick or report["above_idle"] <= limit_bytes + MARGIN


WRITE_SCRIPT = """
import re, sys, time, fastpart as fp
source, out, key, sort_by = sys.argv[1:]
fp.set_num_threads(2)
began = time.perf_counter()
rows = fp.write_buckets(source, out, key, 64, sort_by).num_rows
print(rows, time.perf_counter() - began, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_peak_of_a_bucket_write(race, quick, tmp_path):
    """Routing blocks on arrival, narrowing their integers and the gather kernel all exist to lower this peak."""
    source = table_file("lineitem", tmp_path, quick)

    def run():
        command = [sys.executable, "-c", WRITE_SCRIPT, source, tmp_path / "out", *KEYS["lineitem"]]
        rows, seconds, peak_kib = subprocess.check_output(command).split()
        return (int(rows), int(peak_kib) * 1024), float(seconds)

    case = "lineitem into 64 sorted buckets, in a process of its own"
    rows, peak = race(case, "fastpart", run, rounds=1, warmup=0, self_timed=True)
    race.note(f"a peak of {format_size(peak)}")
    assert rows == pq.read_metadata(source).num_rows
