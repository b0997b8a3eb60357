"""The log tells which plan ran, and which files and shuffles it was spared."""

import logging

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fastpart as fp


@pytest.fixture
def table(tmp_path, caplog):
    fp.write_buckets(pa.table({"k": range(100), "v": range(100)}), tmp_path / "table", "k", 4)
    caplog.set_level(logging.DEBUG, "fastpart.lineage")
    return fp.open_table(tmp_path / "table")


def test_a_lookup_is_a_plan_that_skips_files(table, caplog):
    assert table.lookup([7], "v").to_pydict() == {"v": [7]}
    assert "skips 3 of 4 files" in caplog.text
    assert "read(1 file): 1 partition\n  lookup(1 key): 1 partition\n  -> result" in caplog.text


def test_a_filter_logs_the_files_that_it_skips(table, caplog):
    assert table.dataset().filter(pc.field("k") == 7).count() == 1
    assert "skips 3 of 4 files" in caplog.text
    assert "not a small job, since it has few partitions" in caplog.text


def test_a_shuffle_that_is_left_out_is_logged(table, caplog):
    assert table.dataset().combine_by_key("k", {"v": "sum"}).count() == 100
    assert "No shuffle is needed" in caplog.text
