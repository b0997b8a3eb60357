"""Splitting a table

Each contender hashes an int64 key and returns a list with a frame for each partition. Polars uses its own hash, which is
not Spark's, and `partition_by`. Unless a case says otherwise, fastpart splits a pyarrow table of three numeric columns.
"""

from functools import lru_cache

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart.bench.keys import PARTITIONS, ROWS, int64_keys, string_keys
from fastpart.bench.peers import split_with_polars


@lru_cache(maxsize=1)
def make_table(rows, shape):
    keys = int64_keys(rows)
    nulls = keys % 10 == 0 if shape == "with nulls" else None
    columns = {"key": keys, "row": np.arange(rows), "amount": np.random.default_rng(1).random(rows)}
    table = pa.table(
        {name: pa.array(values, mask=nulls if name != "row" else None) for name, values in columns.items()}
    )
    if "string" in shape:
        table = table.append_column("text", string_keys(rows))
    return (
        pa.Table.from_batches(table.to_batches(max(rows // 2000, 1))) if shape == "in 2,000 chunks" else table
    )


def check(parts, table, partitioner, sort_by=None):
    """Compare one part with a plain filter; Polars' parts, which have no partitioner, can only be counted."""
    assert sum(map(len, parts)) == len(table)
    if partitioner:
        ids = partitioner.assign(table["key"])
        expected = table.filter(ids == ids[0])
        expected = expected.sort_by(sort_by) if sort_by else expected
        assert np.array_equal(parts[ids[0]]["row"], expected["row"])


def as_records(table):
    return np.rec.fromarrays([column.to_numpy() for column in table.columns], names=table.column_names).view(
        np.ndarray
    )


FORMS = {"pandas": pa.Table.to_pandas, "Polars": pl.from_arrow, "NumPy": as_records}
CASES = [  # Rows, parts, shape, the sort column, and the goal against Polars.
    (ROWS, PARTITIONS, "numbers", None, 4),
    (ROWS, 8, "numbers", None, 2),
    (ROWS, 10_000, "numbers", None, 2),
    (ROWS, PARTITIONS, "numbers", "key", 2),
    (ROWS, PARTITIONS, "with a string column", None, 2.5),
    (ROWS, 8, "with a string column", None, 2),
    (ROWS, 10_000, "with a string column", None, 2),
    (ROWS, PARTITIONS, "with a string column", "text", 2),
    (ROWS, PARTITIONS, "with nulls", None, 2),
    (ROWS, PARTITIONS, "in 2,000 chunks", None, 2),
    (ROWS, PARTITIONS, "from pandas", None, 2),
    (ROWS, PARTITIONS, "from Polars", None, 2),
    (ROWS, PARTITIONS, "from NumPy", None, 2),
    (ROWS, PARTITIONS, "with a string column, from pandas", None, 2),
    (ROWS, PARTITIONS, "with a string column, from Polars", None, 2),
    (100_000, PARTITIONS, "numbers", None, 2),
    (100, 8, "numbers", None, 2),
]


@pytest.mark.parametrize("contender", ["fastpart", "Polars"])
@pytest.mark.parametrize(("rows", "count", "shape", "sort_by", "goal"), CASES)
def test_split(race, scaled, rows, count, shape, sort_by, goal, contender):
    table, partitioner = make_table(scaled(rows), shape), fp.SqlHashPartitioner(count)
    case = f"{rows:,} rows into {count:,} parts, {shape}" + (f", sorted by {sort_by}" if sort_by else "")
    timing = {"calls": min(max(1_000_000 // rows, 1), 200), "rounds": 3}
    if contender == "Polars":
        frame = pl.from_arrow(table, rechunk=False)
        check(
            race(
                case,
                contender,
                lambda: split_with_polars(frame, ["key"], count, sort_by),
                goal=goal,
                **timing,
            ),
            table,
            None,
        )
    else:
        data = FORMS.get(shape.rpartition(" ")[2], lambda table: table)(table)
        parts = race(
            case, contender, lambda: list(fp.split(data, partitioner, "key", sort_by=sort_by)), **timing
        )
        check(parts, table, partitioner, sort_by)


@pytest.mark.parametrize("count", [1, PARTITIONS])
def test_strings_past_two_gibibytes(race, quick, count):
    """One Arrow string array ends at 2 GiB, so these parts need several chunks."""
    rows = 2000 if quick else 1_200_000
    text = string_keys(rows // 4, 1900, 2100)
    table = pa.table({"key": int64_keys(rows), "row": np.arange(rows), "text": pa.chunked_array([text] * 4)})
    partitioner = fp.SqlHashPartitioner(count)
    case = f"2.2 GiB of strings into {count} parts, sorted by key"
    parts = race(
        case, "fastpart", lambda: list(fp.split(table, partitioner, "key", sort_by="key")), rounds=1, warmup=0
    )
    assert sum(map(len, parts)) == rows
    for part in parts[0][:1000], parts[-1][-1000:]:
        assert part["key"].to_pylist() == sorted(part["key"].to_pylist())
        assert part["text"].to_pylist() == text.take(part["row"].to_numpy() % len(text)).to_pylist()
