import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart.partitioners import key_counts

ROWS = 600_000
RANDOM = np.random.default_rng(0)
SHAPES = {
    "uniform": RANDOM.integers(-(2**63), 2**63, ROWS),
    "sorted": np.arange(ROWS),
    "cyclic": np.arange(ROWS) % 18 * ROWS + np.arange(ROWS),
    "log-normal": RANDOM.lognormal(0, 5, ROWS),
    "near 2^63": 2**63 - 1 - RANDOM.permutation(ROWS),
    "repeated": RANDOM.integers(0, 50_000, ROWS),
    "text": pa.array(RANDOM.permutation(ROWS)).cast(pa.string()),
    "two columns": pa.table({"a": RANDOM.integers(0, 3, ROWS), "b": RANDOM.random(ROWS)}),
}


def sizes(keys, n, **options):
    partitioner = fp.RangePartitioner.fit(keys, n, **options)
    return np.bincount(partitioner.assign(keys), minlength=partitioner.num_partitions)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("n", [2, 7, 200])
def test_partitions_are_even(shape, n):
    found = sizes(SHAPES[shape], n)
    assert len(found) == n
    assert found.max() <= 1.01 * found.mean()


@pytest.mark.parametrize("share", [0.1, 0.5, 0.95])
@pytest.mark.parametrize("hot_key", [None, 0.0, 0.37, 1.0])
def test_a_hot_key_leaves_the_others_even(share, hot_key):
    is_hot = np.random.default_rng(1).random(ROWS) < share
    values = np.where(is_hot, hot_key or 0.0, np.random.default_rng(2).random(ROWS))
    keys = pa.array(values, mask=is_hot if hot_key is None else None)
    *others, hot = np.sort(sizes(keys, 200, order="sql"))
    assert len(others) == 199
    assert hot <= is_hot.sum() + 0.02 * np.mean(others)
    assert 0.9 * np.mean(others) <= min(others) <= max(others) <= 1.01 * np.mean(others)


def test_few_distinct_keys_each_get_a_partition():
    keys = np.concatenate([np.tile([1, 5], 100_000), [3]])
    assert sizes(keys, 10).tolist() == [100_000, 1, 100_000]
    assert sizes([7] * 50, 4).tolist() == [50]
    assert sizes([], 4).tolist() == [0]
    assert fp.RangePartitioner.fit(iter([]), 4).num_partitions == 1


@pytest.mark.parametrize("shape", ["uniform", "text"])
def test_the_form_of_the_keys_changes_nothing(shape, set_threads, monkeypatch):
    table = pa.table({"k": SHAPES[shape]})[:200_000]
    expected = fp.RangePartitioner.fit(table, 20)
    set_threads(1)
    monkeypatch.setattr(key_counts, "_MAX_HELD_BYTES", 1 << 20)
    monkeypatch.setattr(key_counts, "_BATCH_ROWS", 9999)
    forms = [
        table.to_reader(7001),
        table.to_batches(50_000),
        table.to_pandas(),
        pl.from_arrow(table),
        (table["k"],),
    ]
    for form in [*forms, table["k"].dictionary_encode(), (batch["k"] for batch in table.to_batches(30_000))]:
        assert fp.RangePartitioner.fit(form, 20) == expected


def test_descending():
    assert fp.RangePartitioner.fit(range(4), 2, ascending=False).assign(range(4)).tolist() == [1, 1, 0, 0]


def test_batches_of_unlike_types():
    with pytest.raises(TypeError, match="some keys have type int and others bigint"):
        fp.RangePartitioner.fit(iter([np.zeros(3, np.int32), np.zeros(3, np.int64)]), 2)


def test_a_null_outside_the_sample_is_still_refused():
    keys = pd.Series(np.arange(ROWS), dtype="Int64")
    keys[123_457] = None
    with pytest.raises(ValueError, match="no place for null"):
        fp.RangePartitioner.fit(keys, 2)


def narrow_keys(rows):
    random = np.random.default_rng(rows)
    zipf, few, gaps = random.zipf(1.3, rows), random.integers(-50, 900, rows), random.random(rows) < 0.1
    wide = random.integers(-(1 << 63), (1 << 63) - 1, rows)
    floats = np.where(gaps, -0.0, random.normal(size=rows).round(2))
    floats[::97] = np.nan
    text = pa.array(["", "a", "é", "ab\0", "ab", "😀", "\uffff", *map(str, range(3000))]).take(
        np.minimum(zipf - 1, 3006)
    )
    lone = [
        zipf,
        wide,
        few.astype(np.int32),
        wide.view(np.uint64),
        floats,
        gaps,
        pa.array(few, mask=gaps),
        text,
    ]
    lone += [np.sort(each, kind="stable") for each in (zipf, wide, few, floats)]
    lone.append(pa.array(few).view(pa.decimal64(9, 2)).cast(pa.decimal128(9, 2)))
    return [
        *(pa.table({"a": each}) for each in lone),
        pa.table({"a": few % 7, "b": text, "c": few.astype("M8[D]")}),
    ]


@pytest.mark.parametrize(("rows", "n"), [(600, 7), (70_001, 3), (70_001, 3000), (600_000, 200)])
@pytest.mark.parametrize("order", ["sql", "jvm"])
def test_keys_in_memory_get_the_very_bounds_of_a_stream(rows, n, order):
    for keys in narrow_keys(rows):
        if order == "sql" or not keys[0].null_count:
            whole, streamed = (
                fp.RangePartitioner.fit(each, n, order=order) for each in (keys, keys.to_reader(50_000))
            )
            assert whole.to_json() == streamed.to_json(), keys.schema


@pytest.mark.parametrize("rows", [50, 200_000])
@pytest.mark.parametrize("form", [np.asarray, lambda keys: pa.array(keys).cast(pa.string())])
def test_a_descending_fit_makes_the_same_ranges_as_an_ascending_one(rows, form):
    keys = form(np.random.default_rng(0).zipf(1.3, rows))
    up, down = (fp.RangePartitioner.fit(keys, 8, ascending=each, order="sql") for each in (True, False))
    assert down == fp.RangePartitioner(down.bounds, False, "sql")
    np.testing.assert_array_equal(down.assign(keys), up.num_partitions - 1 - up.assign(keys))
