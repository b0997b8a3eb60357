import doctest
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import fastpart as fp

MANUAL = Path(__file__).parents[2] / "docs" / "lineage.md"
LEFT = fp.Dataset.from_table(pa.table({"k": pa.array([2, None, 1, 2], pa.int32()), "a": [3, 2, None, 0]}), 2)
RIGHT = fp.Dataset.from_table(pa.table({"j": [None, 2, 5], "b": [9, 8, 7]}), 3)


def list_rows(left, right):
    assert left.schema.field("k").type == pa.int64()
    lists = {name: [reader.read_all()[name].to_pylist()] for name, reader in (("a", left), ("b", right))}
    return pa.table(lists, pa.schema(dict.fromkeys("ab", pa.list_(pa.int64()))))


@pytest.mark.parametrize("left", [LEFT, LEFT.coalesce(1)])
def test_rows_keep_their_order_unless_they_are_sorted(left):
    zipped = left.zip_partitions(RIGHT, list_rows, "k", "j", partitioner=1)
    assert zipped.collect().to_pylist() == [{"a": [3, 2, None, 0], "b": [9, 8, 7]}]
    right = RIGHT.partition_by(1, "j")
    zipped = left.zip_partitions(right, list_rows, "k", "j", sort_by=["k", "a"], right_sort_by="b")
    assert zipped.collect().to_pylist() == [{"a": [2, None, 0, 3], "b": [7, 8, 9]}]


def test_bad_arguments_fail_when_the_step_is_declared():
    with pytest.raises(TypeError, match="zip_partitions takes a function"):
        LEFT.zip_partitions(RIGHT, "k", "k", "j")
    with pytest.raises(ValueError, match="right_by has 2"):
        LEFT.zip_partitions(RIGHT, list_rows, "k", ["j", "b"])
    with pytest.raises(ValueError, match="'a'"):
        LEFT.zip_partitions(RIGHT, list_rows, "k", "j", sort_by="a")
    with pytest.raises(TypeError, match="cannot join key"):
        LEFT.zip_partitions(fp.Dataset.from_table({"k": ["x"]}), list_rows, "k")


def test_a_function_that_needs_rows_needs_a_schema():
    def first_of_right(left, right):
        return {"b": [right.read_all()["b"][0].as_py()]}

    with pytest.raises(TypeError, match="give zip_partitions its schema="):
        LEFT.zip_partitions(RIGHT, first_of_right, "k", "j", partitioner=1).collect()
    schema = pa.schema({"b": pa.int8()})
    zipped = LEFT.zip_partitions(RIGHT, first_of_right, "k", "j", partitioner=1, schema=schema)
    assert zipped.collect() == pa.table({"b": [9]}, schema)


def in_small_batches(reader):
    batches = (batch[at : at + 37] for batch in reader for at in range(0, max(len(batch), 1), 37))
    return pa.RecordBatchReader.from_batches(reader.schema, batches)


@pytest.mark.parametrize(("num_trades", "num_quotes"), [(900, 900), (20, 1500), (900, 3)])
def test_the_as_of_join_of_the_manual_agrees_with_polars(num_trades, num_quotes, tmp_path):
    examples = doctest.DocTestParser().get_examples(MANUAL.read_text(encoding="utf-8"))
    (source,) = (example.source for example in examples if example.source.startswith("def add_prices"))
    manual = {"pl": pl}
    exec(source, manual)
    random = np.random.default_rng(num_trades + num_quotes)
    trades, quotes = (
        pl.DataFrame(
            {"symbol": random.integers(0, 30, n), "time": random.integers(0, 200, n), name: range(n)}
        )
        for name, n in (("trade", num_trades), ("price", num_quotes))
    )
    fp.write_buckets(quotes, tmp_path / "quotes", "symbol", 4, sort_by=["time", "price"])
    priced = fp.Dataset.from_table(trades, 3).zip_partitions(
        fp.open_table(tmp_path / "quotes"),
        lambda *readers: manual["add_prices"](*map(in_small_batches, readers)),
        "symbol",
        sort_by="time",
    )
    expected = trades.sort("time").join_asof(
        quotes.sort("time", "price"), on="time", by="symbol", check_sortedness=False
    )
    assert_frame_equal(pl.DataFrame(priced).sort("trade"), expected.sort("trade"))
