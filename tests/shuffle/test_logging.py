"""What a shuffle logs at DEBUG agrees with what it did."""

import logging

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart.shuffle.spill import external_sort, runs

ROWS = 100_000
TABLE = pa.table({"key": np.random.default_rng(0).permutation(ROWS), "row": np.arange(ROWS)})


@pytest.fixture
def find_logged(caplog):
    """Return a function that gives the arguments of each message that starts with a prefix."""
    caplog.set_level(logging.DEBUG, "fastpart.shuffle")
    return lambda prefix: [record.args for record in caplog.records if record.getMessage().startswith(prefix)]


def test_a_shuffle_in_memory_logs_no_spill(find_logged):
    with fp.Shuffle(4, "key") as shuffle:
        shuffle.write(TABLE).finish()
    assert find_logged("Shuffled") == [(ROWS, 4)]
    assert find_logged("Spill") == []


def test_each_spill_is_logged_with_its_rows_and_bytes(find_logged):
    with fp.Shuffle(4, "key", memory_limit="1MB") as shuffle:
        stats = shuffle.write(TABLE.to_reader(5000)).finish().stats
    numbers, rows, sizes, _ = zip(*find_logged("Spill"), strict=True)
    assert stats.spills > 1 and numbers == tuple(range(1, stats.spills + 1))
    assert (sum(rows), sum(sizes)) == (ROWS, stats.bytes_spilled)


def test_a_merge_of_runs_is_logged(find_logged, monkeypatch):
    monkeypatch.setattr(runs, "MAX_RUNS", 8)
    monkeypatch.setattr(runs, "MAX_REREADS", 0)
    with fp.Shuffle(4, "key", memory_limit=1) as shuffle:
        spills = shuffle.write(TABLE.to_reader(5000)).finish().stats.spills
    runs_before, runs_after, _ = find_logged("Merged")[0]
    assert (runs_before, runs_after) == (spills, (spills + 1) // 2)


def test_an_external_sort_is_logged(find_logged, monkeypatch):
    monkeypatch.setattr(external_sort, "FAN_IN", 2)
    with fp.Shuffle(1, "key", key_ordering="ascending", memory_limit=1) as shuffle:
        assert shuffle.write(TABLE)[0] == TABLE.sort_by("key")
    assert find_logged("Partition") == [(0,)]
    [(num_runs, _, fan_in)] = find_logged("External sort: wrote")
    assert fan_in == 2
    assert find_logged("External sort: merging")[0] == (num_runs, (num_runs + 1) // 2)
