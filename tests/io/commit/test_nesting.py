"""Writers and readers of a folder, and of a folder inside it or behind a link, see each other's commits."""

import os
import threading
from contextlib import suppress
from itertools import count, product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.io.storage.location import locate
from tests.io.commit.stalls import stalling_on_disk
from tests.io.faulty import kill_at, rows, write

ALL = list(range(4))
INNER_FOLDERS = {"partition": "t/day=1", "folder": "t/2024/03", "link": "t/day=1", "link's target": "cold"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ids(path, **options):
    return sorted(fp.Dataset.read(path, **options).collect()["id"].to_pylist())


def make_folders(kind):
    """Return the inner folder of ``t``, which holds four small files."""
    inner = INNER_FOLDERS[kind]
    os.makedirs("cold" if "link" in kind else inner)
    if "link" in kind:
        os.mkdir("t")
        os.symlink(os.path.abspath("cold"), "t/day=1")
    for key in ALL:
        pq.write_table(pa.table({"id": [key]}), f"{inner}/{key}.parquet")
    return inner


@pytest.mark.parametrize("event", [r"os.rename .*/committed ", r"os.remove .*/1\.parquet"])
@pytest.mark.parametrize("is_outer_killed", [False, True])
@pytest.mark.parametrize("kind", INNER_FOLDERS)
def test_each_reads_through_and_recovers_the_others_journal(kind, is_outer_killed, event):
    inner = make_folders(kind)
    killed, other = ("t", inner) if is_outer_killed else (inner, "t")
    kill_at(event, f"fp.compact({killed!r})")
    assert ids("t") == ids(inner) == ids(f"{inner}/*.parquet") == ALL
    fp.compact(other)
    assert sorted(pq.read_table(inner)["id"].to_pylist()) == ALL
    assert ids("t") == ALL and not list(Path().rglob(".*"))


@pytest.mark.parametrize("is_outer_stalled", [False, True])
@pytest.mark.parametrize("kind", INNER_FOLDERS)
def test_two_compactions_never_both_merge_a_file(kind, is_outer_stalled, monkeypatch, tmp_path):
    monkeypatch.setenv("FASTPART_LOCK_TIMEOUT", "0")

    def compact(path):
        with suppress(OSError):
            fp.compact(path)

    for step in count():
        os.mkdir(tmp_path / str(step))
        monkeypatch.chdir(tmp_path / str(step))
        inner = make_folders(kind)
        stalled, rival = ("t", inner) if is_outer_stalled else (inner, "t")
        with stalling_on_disk(step, lambda rival=rival: compact(rival)) as (stall, _):
            compact(stalled)
        assert sorted(pq.read_table(inner)["id"].to_pylist()) == ALL and not list(Path().rglob(".*")), step
        if not stall.was_reached:
            break
    assert step > 8


def test_on_a_store_the_inner_writer_waits_for_the_outer(s3):
    path, outcomes = s3.new_folder(), []
    for day, key in product((1, 2), (0, 1)):
        pq.write_table(pa.table({"id": [key]}), f"{path}/day={day}/{key}.parquet", filesystem=s3.filesystem)
    is_waiting = threading.Event()

    def compact_inner():
        with suppress(OSError):
            outcomes.append(fp.compact(f"{path}/day=1", filesystem=s3.filesystem))

    inner = threading.Thread(target=compact_inner)

    def gate(request, carry_out):
        if request.headers.get("x-amz-copy-source", "").endswith("committed") and not inner.ident:
            inner.start()
            is_waiting.wait(30)
        elif inner.ident and request.method == "DELETE" and f"{path}/.fastpart-lock" in request.path:
            is_waiting.set()
        return carry_out()

    s3.gate = gate
    fp.compact(path, filesystem=s3.filesystem)
    inner.join()
    assert is_waiting.is_set() and not outcomes
    assert sorted(pq.read_table(path, filesystem=s3.filesystem)["id"].to_pylist()) == [0, 0, 1, 1]


def test_a_linked_partition_of_a_bucketed_table_shows_a_commit_whole():
    for start in 0, 2:
        fp.write_buckets(
            {"id": [start, start + 1], "day": [1, 1]}, "t", "id", 1, partition_by="day", mode="append"
        )
    os.rename("t/day=1", "cold")
    os.symlink(os.path.abspath("cold"), "t/day=1")
    kill_at(r"os.remove .*/day=1/part-", "fp.compact('t')")
    assert ids("t") == ids("t/day=1") == ids("cold") == ALL


def test_a_commit_elsewhere_in_the_outer_folder_is_left_alone():
    make_folders("folder")
    kill_at(r"os.remove .*/1\.parquet", "fp.compact('t')")
    for mode in "error", "overwrite":
        fp.Dataset.from_table(rows(0, 2)).write("t/other", mode=mode)
    assert Path("t/.fastpart-commit.json").exists()


def test_a_folder_that_becomes_a_tables_partition_meanwhile_is_refused():
    def make_table(step, share):
        if share == 1 and not locate("t/_fastpart.json").is_file():
            write(rows(0, 1), "t", "append")

    with pytest.raises(ValueError, match="has become a bucketed table"):
        fp.Dataset.from_table(rows(0, 2)).write("t/day=7", progress=make_table)
    assert fp.verify_buckets("t").ok
