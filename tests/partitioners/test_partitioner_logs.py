"""The debug log says how bounds were chosen, and when numba compiles."""

import logging

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp


@pytest.fixture(autouse=True)
def _capture_debug(caplog):
    caplog.set_level(logging.DEBUG, "fastpart")


def test_fit_logs_its_sample_and_why_there_are_fewer_ranges(caplog):
    fp.RangePartitioner.fit(np.arange(100) % 3, 8)
    assert "sampled 1 row in 1, and found 3 distinct keys" in caplog.messages
    assert "fitting 3 ranges (8 requested) to 100 rows, from 3 candidate bounds" in caplog.messages


def test_fit_logs_a_spill(caplog, tmp_path):
    stream = pa.table({"key": np.arange(3_000_000)}).to_reader(100_000)
    fp.RangePartitioner.fit(stream, 4, by="key", memory_limit="64MB", spill_dir=tmp_path)
    assert "batches of keys, because the keys exceed" in caplog.text


def test_sample_logs_its_size(caplog):
    fp.RangePartitioner.sample([[1, 2, 3], [4, 5]], 2)
    assert "sampled 5 keys of 2 input partitions as Spark does, for 2 ranges" in caplog.messages


def test_compiling_is_logged_once(caplog):
    def logged_rule(key):
        return key % 3

    partitioner = fp.CustomPartitioner(3, logged_rule)
    for _ in range(2):
        partitioner.assign(np.arange(5))
    assert caplog.messages.count("compiling the function logged_rule with numba") == 1
    assert caplog.text.count("preparing the numba loop") == 1
