"""A reader gets one state of a table, whenever a commit comes between two of its requests."""

import json
import os
import threading
import warnings
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.io.scan import snapshots
from fastpart.io.storage.location import locate
from tests.io.commit.stalls import stalling_on_disk, stalling_on_s3
from tests.io.stores import s3_client

KEYS = list(range(12))


def write(path, keys=KEYS, mode="append", num_buckets=2, filesystem=None):
    with warnings.catch_warnings(action="ignore"):
        return fp.write_buckets({"id": keys}, path, "id", num_buckets, mode=mode, filesystem=filesystem)


class HeldWriter:
    """Changes a table's layout on S3. It waits at its commit point, and again after the request ``last``."""

    def __init__(self, s3, path, last):
        self._last, self._others_gate, s3.gate = last, s3.gate, self._gate
        self._at_commit_point, self._may_commit, self._has_gone_on, self._may_end = (
            threading.Event() for _ in range(4)
        )
        self._thread = threading.Thread(
            target=write, args=(path, KEYS, "replace", 3, s3_client(s3.port, "writer"))
        )
        self._thread.start()
        self._at_commit_point.wait(30)

    def go_on(self):
        self._may_commit.set()
        self._has_gone_on.wait(30)

    def end(self):
        self._may_commit.set()
        self._may_end.set()
        self._thread.join()

    def _gate(self, request, carry_out):
        if "writer" not in request.headers["Authorization"]:
            return self._others_gate(request, carry_out)
        if request.headers.get("x-amz-copy-source", "").endswith("committed"):
            self._at_commit_point.set()
            self._may_commit.wait(30)
        if self._has_gone_on.is_set():
            self._may_end.wait(30)
        carry_out()
        if self._may_commit.is_set() and (request.method, request.path.rpartition("/")[2]) == self._last:
            self._has_gone_on.set()
        return True


@pytest.mark.parametrize("last", [("PUT", "_fastpart.json"), ("DELETE", ".fastpart-commit.json")])
def test_a_commit_goes_on_between_any_two_requests_of_a_reader(s3, last):
    writers = []
    for step in count():
        write(path := s3.new_folder(), filesystem=s3.filesystem)
        with stalling_on_s3(step, lambda: writers[-1].go_on(), s3) as (stall, filesystem):
            table = locate(path, filesystem)
            writers.append(HeldWriter(s3, path, last))
            snapshot = snapshots.take_snapshot(table)
            writers[-1].end()
        assert json.loads(snapshot.manifest.data)["num_buckets"] == len(snapshot.files), step
        if not stall.was_reached:
            break
    assert step > 8


def test_a_table_that_gains_files_during_every_listing_shows_whole_writes(tmp_path, monkeypatch):
    write(path := tmp_path / "t")
    list_matches = snapshots.list_matches

    def list_during_a_write(*given, **options):
        half_seen = write(path).files[0].name
        found = list_matches(*given, **options)
        del found.data[half_seen]
        return found

    monkeypatch.setattr(snapshots, "list_matches", list_during_a_write)
    found = fp.Dataset.read(path).collect()["id"].to_pylist()
    assert len(found) > len(KEYS) and len({found.count(key) for key in KEYS}) == 1


@pytest.mark.parametrize(
    "read", [lambda path: fp.Dataset.read(f"{path}/*").count(), lambda path: fp.verify_buckets(path).num_rows]
)
def test_files_that_a_compaction_takes_before_they_are_opened_are_no_error(read, tmp_path, monkeypatch):
    for _ in range(2):
        write(path := tmp_path / "t")
    leave_out = snapshots._leave_out_uncommitted

    def compact_once(*given):
        monkeypatch.setattr(snapshots, "_leave_out_uncommitted", leave_out)
        fp.compact(path)
        return leave_out(*given)

    monkeypatch.setattr(snapshots, "_leave_out_uncommitted", compact_once)
    assert read(path) == 2 * len(KEYS)


def test_verify_passes_at_every_step_of_a_healthy_commit(tmp_path):
    for step in count():
        write(path := tmp_path / str(step))
        results = []
        with stalling_on_disk(step, lambda path=path, to=results: to.append(fp.verify_buckets(path))) as (
            stall,
            _,
        ):
            write(path, mode="replace", num_buckets=3)
        if not stall.was_reached:
            break
        assert results[0].ok and results[0].num_rows == len(KEYS), step
    assert step > 8


def test_verify_fails_whatever_a_read_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file,) = fp.write_buckets({"id": [1], "v": ["a"], "day": [1]}, "t", "id", 1, partition_by="day").files
    pq.write_table(pa.table({"id": [1], "v": [1.5]}), f"t/{file.name}")
    os.rename("t/day=1", "t/day=x")
    assert [problem.kind for problem in fp.verify_buckets("t").problems] == ["type", "folder"]
    manifest = Path("t/_fastpart.json")
    manifest.write_text(manifest.read_text().replace('"string"', '"strng"'))
    with pytest.raises(ValueError, match="strng"):
        fp.verify_buckets("t")
