"""Parquet files for the tests of copied column chunks, and ways to look into them."""

from datetime import date
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fastpart.io.formats.parquet.footer import FileMetaData, add_trailer, read_footer_bytes

COUNT, GROUP_ROWS = 3000, 1000
ROWS = pa.table(
    {
        "k": np.arange(COUNT),
        "s": [None if at % 7 == 0 else f"é{at // 100:02}" for at in range(COUNT)],
        "x": [float("nan") if at == 1500 else at / 1000 for at in range(COUNT)],
        "d": pa.array([Decimal(at - 1500) / 100 for at in range(COUNT)], pa.decimal128(9, 2)),
        "day": [date.fromordinal(738_000 + at // 10) for at in range(COUNT)],
        "l": [[{"a": at, "y": float("nan") if at == 2500 else 1.0}] * (at % 3) for at in range(COUNT)],
    }
)
# Small pages, so that a page index has something to skip.
INDEXED = {
    "row_group_size": GROUP_ROWS,
    "max_rows_per_page": 100,
    "write_page_index": True,
    "write_page_checksum": True,
    "bloom_filter_options": {"k": {"ndv": GROUP_ROWS}, "s": {"ndv": 30}},
}


def list_chunks(path):
    """Return the bytes of each column chunk, by row group."""
    data, footer = Path(path).read_bytes(), pq.read_metadata(path)

    def read(chunk):
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        return data[start : start + chunk.total_compressed_size]

    groups = map(footer.row_group, range(footer.num_row_groups))
    return [[read(group.column(leaf)) for leaf in range(group.num_columns)] for group in groups]


def is_copied(source, output):
    """Tell whether the output starts with each of the source's column chunks, byte for byte."""
    old, new = list_chunks(source), list_chunks(output)
    return len(old) == len(new) and all(a == b[: len(a)] for a, b in zip(old, new, strict=True))


def change_footer(path, change):
    """``change`` alters a `FileMetaData`, or returns the bytes to put in its place."""
    data = Path(path).read_bytes()
    encoded = read_footer_bytes(pa.BufferReader(data))
    footer = FileMetaData.decode_exactly(encoded)
    Path(path).write_bytes(data[: -len(encoded) - 8] + add_trailer(change(footer) or footer.encode()))


def as_text(table):
    """Return rows in a form in which NaN equals NaN."""
    return str(table.to_pydict())


def check_filters(path, keys=range(COUNT)):
    """Each reader skips row groups and pages of `ROWS` by what the footer says, and must still find every row."""
    path = str(path)
    filters = {"k": 2345, "s": "é15", "d": Decimal("-0.25"), "day": date.fromordinal(738_123)}
    for name, value in filters.items():
        values = ROWS[name].to_pylist()
        wanted = [key for key in keys if values[key] == value]
        assert wanted
        assert pq.read_table(path, filters=[(name, "=", value)])["k"].to_pylist() == wanted
        assert pl.scan_parquet(path).filter(pl.col(name) == value).collect()["k"].to_list() == wanted
        found = duckdb.execute(f"SELECT k FROM read_parquet(?) WHERE {name} = ?", [path, value]).fetchall()
        assert found == [(key,) for key in wanted]
    assert duckdb.execute("SELECT k FROM read_parquet(?) WHERE x > 5", [path]).fetchall() == [(1500,)]
    assert pl.scan_parquet(path).filter(pl.col("x") > 5).collect()["k"].to_list() == [1500]
