import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.skewness.frequent import CAPACITY

SQL = fp.SqlHashPartitioner(16)


def test_sizes_and_bytes_are_those_of_the_real_parts():
    table = pa.table({"k": range(1000), "text": ["x" * (key % 7 == 0) * 500 for key in range(1000)]})
    report, ids = fp.skew(table, fp.HashPartitioner(7), by="K"), np.arange(1000) % 7
    assert report.sizes.tolist() == np.bincount(ids).tolist()
    assert report.bytes.tolist() == [143 * 512] + [143 * 12] * 5 + [142 * 12]
    assert (report.cause, report.advice, report.hot_keys, report.distinct_keys) == (None, None, [], 1000)


def test_every_kind_of_source_gives_one_answer(tmp_path):
    table = pa.table({"k": ["a"] * 50 + [None] * 30 + list("bcdefghijk"), "v": range(90)})
    pq.write_table(table, tmp_path / "a.parquet")
    encoded = table.set_column(0, "k", table["k"].dictionary_encode())
    sources = [
        table,
        encoded,
        table.to_pandas(),
        pl.from_arrow(table),
        table.to_reader(7),
        iter(table.to_batches(7)),
    ]
    reports = [
        fp.skew(source, SQL, ["k"]) for source in [*sources, tmp_path, fp.Dataset.from_table(table, 3)]
    ]
    for report in [*reports, fp.skew(table["k"], SQL), fp.skew(table.select(["k"]), SQL)]:
        assert report.sizes.tolist() == np.bincount(SQL.assign(table["k"]), minlength=16).tolist()
        assert [(hot.key, hot.rows, hot.partition) for hot in report.hot_keys] == [
            ("a", 50, SQL.get_partition("a")),
            (None, 30, 42 % 16),
        ]


def test_the_salt_that_is_advised_does_what_is_predicted():
    keys = np.concatenate([np.full(20_000, -1), np.arange(20_000)])
    report = fp.skew(keys, SQL)
    assert report.cause == "hot key" and report.hot_keys[0].share == 0.5
    assert report.advice.salt == 16 and report.advice.imbalance < report.imbalance / 5
    salt = np.where(keys == -1, np.arange(len(keys)) % report.advice.salt, 0).astype(np.int32)
    assert np.bincount(SQL.assign(keys, salt)).tolist() == report.advice.sizes.tolist()


@pytest.mark.parametrize("distinct", [500, 3 * CAPACITY])
def test_collisions_get_a_count_that_does_what_is_predicted(distinct):
    keys = np.arange(distinct) * 8
    report = fp.skew(keys, fp.HashPartitioner(16))
    assert (report.cause, report.empty_partitions, report.imbalance) == ("collisions", 14, 8)
    assert report.advice.salt is None and report.advice.imbalance < 1.1
    better = fp.HashPartitioner(report.advice.num_partitions)
    assert np.bincount(better.assign(keys)).tolist() == report.advice.sizes.tolist()


@pytest.mark.parametrize("keys", ["a", "abc"])
def test_too_few_keys(keys):
    report = fp.skew(list(keys) * 5000, SQL)
    assert report.cause == "too few keys" and report.advice.imbalance <= 1.25


def test_a_hot_key_that_comes_late_among_many_is_found(set_threads):
    keys = np.concatenate([np.arange(1_200_000), np.full(100_000, 5)])
    reports = []
    for threads in (1, 3):
        set_threads(threads)
        reports.append(fp.skew(keys, SQL).to_dict())
    report = reports[0]
    assert report == reports[1] and not report["is_exact"]
    assert report["distinct_keys"] == pytest.approx(1_200_000, rel=0.04)
    ((key, rows),) = [(hot["key"], hot["rows"]) for hot in report["hot_keys"]]
    assert key == 5 and 100_001 - len(keys) / CAPACITY <= rows <= 100_001


def test_keys_group_as_in_spark_and_reach_strict_json():
    table = pa.table({"a": [1.0, None, np.nan, -np.nan, 0.0, -0.0] * 9, "b": [None, 1.0, *[None] * 4] * 9})
    report = fp.skew(table, SQL, ["a", "b"])
    hot = json.loads(json.dumps(report.to_dict(), allow_nan=False))["hot_keys"]
    assert {str(one["key"]).replace("-", ""): one["rows"] for one in hot} == {
        "['nan', None]": 18,
        "[0.0, None]": 18,
        "[1.0, None]": 9,
        "[None, 1.0]": 9,
    }


@pytest.mark.parametrize(
    "partitioner",
    [
        fp.RangePartitioner([1, 5]),
        fp.PartitionIdPassthrough(10),
        fp.KafkaPartitioner(8),
        fp.FlinkPartitioner(8, max_parallelism=8),
        fp.CustomPartitioner(4, lambda key: key % 4, jit=False),
    ],
    ids=lambda partitioner: type(partitioner).__name__,
)
def test_any_partitioner_gets_advice(partitioner):
    report = fp.skew([3] * 900 + list(range(10)), partitioner)
    assert report.cause == "hot key" and report.advice.imbalance < report.imbalance


def test_unplaced_rows_are_counted_apart():
    report = fp.skew(pa.array([None] * 9 + [1]), fp.IcebergPartitioner(4, unplaced=-1))
    assert (report.unplaced, report.sizes.sum(), report.hot_keys[0].partition) == (9, 1, -1)
    assert "9 rows have no fixed partition" in str(report) and report.plot().axes


def test_empty_input_is_even():
    report = fp.skew(pa.array([], pa.int64()), SQL)
    assert report.imbalance == 1 and report.empty_partitions == 16 and "0 rows" in str(report)


def test_refusals():
    gaps = pd.DataFrame({"k": [1, None], "mixed": [1, "a"]})
    with pytest.raises((ValueError, TypeError), match="types="):
        fp.skew(gaps, SQL, "k")
    assert fp.skew(gaps, SQL, "k", types="int").sizes[SQL.get_partition(1, types="int")] == 1
    with pytest.raises(ValueError, match="unlike schemas"):
        fp.skew([pa.record_batch({"k": [1]}), pa.record_batch({"k": [1.5]})], SQL, "k")
    with pytest.raises(ValueError, match="at most"):
        fp.skew([1], fp.SqlHashPartitioner(2**31 - 1))
    with pytest.raises(TypeError, match="partitioner"):
        fp.skew([1], "200")
