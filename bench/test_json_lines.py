"""Bucketed tables from JSON Lines

The rows of the bucketed tables' case, as text. fastpart finds the schema from every line, as Spark does. Polars and
DuckDB take theirs from a sample, which is faster, and write a folder for each value of their own hash.
"""

import shutil
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
from bench.test_buckets import BUCKETS, with_duckdb, with_polars, write_orders

_ROWS = 2_000_000
# Each case's number of files, and their suffix.
FEEDS = {"one file": (1, "jsonl"), "one gzip file": (1, "jsonl.gz"), "1,000 files": (1000, "jsonl")}
_TOTALS = pl.len(), pl.col("id").sum(), pl.col("quantity").sum(), pl.col("name").str.len_bytes().sum()


@pytest.fixture(scope="module", params=FEEDS)
def feed(request, tmp_path_factory, scaled, quick):
    folder = tmp_path_factory.mktemp("feed")
    rows = pl.read_parquet(write_orders(folder / "orders.parquet", scaled(_ROWS)))
    num_files, suffix = FEEDS[request.param]
    for number, part in enumerate(rows.iter_slices(len(rows) // min(num_files, 10 if quick else num_files))):
        with pa.output_stream(folder / f"{number}.{suffix}") as stream:
            stream.write(part.write_ndjson().encode())
    yield request.param, f"{folder}/*.{suffix}", rows.select(_TOTALS).row(0)
    shutil.rmtree(folder)


WRITERS = {
    "fastpart": lambda files, out: fp.write_buckets(files, out, "id", BUCKETS),
    "Polars": partial(with_polars, scan=pl.scan_ndjson),
    "DuckDB": partial(with_duckdb, scan="read_ndjson"),
}


@pytest.mark.parametrize("contender", WRITERS)
def test_write(race, feed, tmp_path, contender):
    name, files, totals = feed
    out = str(tmp_path / "out")
    race(
        f"write {BUCKETS} buckets from 2 million lines in {name}",
        contender,
        lambda: WRITERS[contender](files, out),
        goal=None if contender == "fastpart" else 2,
        rounds=3,
        setup=lambda: shutil.rmtree(out, ignore_errors=True),
    )
    assert pl.scan_parquet(list(Path(out).rglob("*.parquet"))).select(_TOTALS).collect().row(0) == totals
    assert contender != "fastpart" or fp.verify_buckets(out).ok
    shutil.rmtree(out)
