"""The command line

Whole processes, start-up included, on the rows of the bucket benchmarks. The peer is a Polars script that streams
the same file and adds its own hash, which is not Spark's. From Parquet to Parquet, fastpart copies the source's
column chunks.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from bench.test_buckets import write_orders
from fastpart.bench.keys import PARTITIONS, ROWS

FASTPART = [sys.executable, "-m", "fastpart"]
POLARS = """
import sys, polars as pl
source, out, count = sys.argv[1:]
is_csv = source.endswith(".csv")
rows = pl.scan_csv(source, infer_schema=False) if is_csv else pl.scan_parquet(source)
rows = rows.with_columns(partition=(pl.col("id").cast(pl.Int64).hash() % int(count)).cast(pl.Int32))
rows.sink_csv(out) if is_csv else rows.sink_parquet(out, compression="snappy")
"""


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory, scaled):
    folder = tmp_path_factory.mktemp("cli")
    pyarrow.csv.write_csv(pq.read_table(write_orders(folder / "in.parquet", scaled(ROWS))), folder / "in.csv")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("format", ["parquet", "csv"])
@pytest.mark.parametrize("contender", ["fastpart", "Polars"])
def test_assign(race, folder, contender, format):
    source, out = folder / f"in.{format}", folder / f"out.{format}"
    command = [*FASTPART, "assign", source, "--by", "id:bigint", "-n", PARTITIONS, "-o", out]
    if contender == "Polars":
        command = [sys.executable, "-c", POLARS, source, out, PARTITIONS]
    case = f"fastpart assign, {format} to {format}, 10 million rows"
    race(
        case, contender, lambda: run(*command), rounds=2, warmup=0, setup=lambda: out.unlink(missing_ok=True)
    )
    placed = (pq.read_table if format == "parquet" else pyarrow.csv.read_csv)(out)
    assert placed.num_rows == pq.read_metadata(folder / "in.parquet").num_rows
    if contender == "fastpart":
        assert (
            placed["partition"].to_numpy() == fp.SqlHashPartitioner(PARTITIONS).assign(placed["id"])
        ).all()


@pytest.mark.parametrize("contender", ["fastpart", "importing NumPy and pyarrow"])
def test_start(race, contender):
    orders = Path(__file__).parent.parent / "examples" / "orders.csv"
    command = [*FASTPART, "assign", orders, "--by", "customer", "-n", PARTITIONS]
    if contender != "fastpart":
        command = [sys.executable, "-c", "import numpy, pyarrow"]
    lines = race("fastpart assign, 200 rows of CSV", contender, lambda: run(*command)).splitlines()
    assert len(lines) == (201 if contender == "fastpart" else 0)
