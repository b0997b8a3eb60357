"""At DEBUG, a scan says which format it chose, what it skipped and what it tried again."""

import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.errors import FileChangedError
from fastpart.io.scan.snapshots import retry_after_commits


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG, "fastpart.io")
    for day in range(3):
        Path(f"t/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"id": range(40)}), f"t/day={day}/a.parquet", row_group_size=10)
    Path("t/day=0/empty.parquet").touch()


def test_the_format_and_empty_files_are_logged(caplog):
    fp.Dataset.read("t").write("copy", format="csv")
    assert "reading 3 files as Parquet (detected), starting with day=0/a.parquet; skipped 1 of" in caplog.text
    assert "writing csv files with compression none" in caplog.text


def test_skipped_folders_and_row_groups_are_logged(caplog):
    rows = fp.Dataset.read("t").filter((pc.field("day") == 1) & (pc.field("id") == 25)).collect()
    assert rows.to_pylist() == [{"id": 25, "day": 1}]
    assert "skipping 2 of 3 partition folders" in caplog.text
    assert "row groups of day=1/a.parquet by their statistics" in caplog.text


def test_a_retry_is_logged(caplog):
    errors = [FileChangedError("a.parquet has gone")]

    def read():
        if errors:
            raise errors.pop()
        return "rows"

    assert retry_after_commits(read) == "rows"
    assert "listing again, since a.parquet has gone" in caplog.text
