import errno
import fcntl
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import fastpart as fp
from fastpart.io.commit import locks, staging
from fastpart.io.commit.single_file import replace_atomically
from fastpart.io.storage.location import locate
from tests.io.faulty import rows, write
from tests.io.stores import memory_store, s3_client


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ids(path, **options):
    return sorted(fp.Dataset.read(path, **options).collect()["id"].to_pylist())


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def once_written(action):
    """Return a progress function that acts just before the commit."""
    waiting = [action]
    return lambda step, share: step == "Writing" and share == 1 and waiting and waiting.pop()()


def test_overwrite_deletes_only_data_files_and_their_checksums():
    old = write(rows(0, 4), "t", "error").files[0].name
    others = ["t/.git/config", "t/_archive/a_00000.parquet", "t/day=0/_SUCCESS", "t/day=0/.other.crc"]
    touch(*others, checksum := f"t/{old.replace('/', '/.')}.crc")
    os.chmod("t/day=0", 0o700)
    os.rename("t/day=1", "cold")
    os.symlink(os.path.abspath("cold"), "t/day=1")
    before = os.stat("t").st_ino
    write(rows(10, 14), "t", "overwrite")
    assert ids("t") == [10, 11, 12, 13] and all(map(os.path.exists, others)) and not os.path.exists(checksum)
    assert os.stat("t/day=0").st_mode & 0o777 == 0o700 and os.stat("t").st_ino == before
    assert os.path.islink("t/day=1") and len(os.listdir("cold")) == 1
    touch("out/.git/config")
    fp.Dataset.from_table(rows(0, 2)).write("out", mode="overwrite")
    assert os.path.exists("out/.git/config") and ids("out") == [0, 1]


def test_a_partition_folder_on_another_disk(monkeypatch):
    write(rows(0, 4), "t", "error")
    rename = os.rename

    def across(source, target):
        if "/table/" in source:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    monkeypatch.setattr(os, "rename", across)
    write(rows(10, 14), "t", "append")
    assert ids("t") == [0, 1, 2, 3, 10, 11, 12, 13] and not list(Path().rglob(".*"))


def test_only_replace_changes_the_layout_and_says_so():
    write(rows(0, 4), "t", "error")
    with pytest.raises(ValueError, match=r"num_buckets is 1 in the table, but 2 was given.*mode='replace'"):
        write(rows(4, 8), "t", "overwrite", count=2)
    assert not write(rows(4, 8), "t", "replace").needs_registering
    with pytest.warns(fp.CommitWarning, match="register the table again"):
        done = fp.write_buckets(rows(8, 12), "t", "day", 3, mode="replace")
    assert done.needs_registering and ids("t") == [8, 9, 10, 11] and fp.verify_buckets("t").num_buckets == 3


def test_a_write_into_a_partition_folder_is_held_to_its_table():
    write(rows(0, 4), "t", "error")
    day = pa.table({"id": [7, 8]})
    for mode in ("error", "append", "overwrite", "replace"):
        with pytest.raises(ValueError, match="layout differs"):
            fp.write_buckets(day, "t/day=9", "id", 2, mode=mode)
        with pytest.raises((FileExistsError, ValueError), match=r"bucketed table|mode must"):
            fp.Dataset.from_table(day).write("t/day=9", mode=mode)
    for path in ("t/month=1", "t/extra", "t/day=x", "t/day=1/hour=1"):
        with pytest.raises(ValueError, match=r"partition folders|'x' cannot be read"):
            fp.write_buckets(day, path, "id", 1)
    done = fp.write_buckets(day, "t/day=1", "id", 1, mode="overwrite")
    assert done.layout.partition_by == ["day"] and done.path.endswith("/t")
    assert ids("t") == [0, 2, 7, 8] and len(list(Path().rglob("*.json"))) == 1
    assert fp.verify_buckets("t").ok and fp.verify_buckets("t/day=1").num_rows == 2


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: os.truncate(file, 9)])
def test_a_file_that_is_not_as_its_task_reported_stops_the_commit(harm):
    write(rows(0, 4), "t", "error")
    with pytest.raises(OSError, match="a task wrote"):
        write(
            rows(4, 8), "t", "overwrite", progress=once_written(lambda: harm(next(Path("t").glob(".*/*-0"))))
        )
    assert ids("t") == [0, 1, 2, 3] and not list(Path().rglob(".*"))


def test_a_file_that_no_task_reported_is_left_out():
    write(
        rows(0, 4),
        "t",
        "error",
        progress=once_written(lambda: touch(next(Path().glob(".t.*")) / "x_00000.parquet")),
    )
    assert len(list(Path().rglob("*.parquet"))) == 2


class Folding(fs.FSSpecHandler):
    """Takes ``c=us`` for ``c=US``, as some disks do."""

    def move(self, source, target):
        super().move(source, target.replace("c=us", "c=US"))

    def create_dir(self, path, recursive):
        super().create_dir(path.replace("c=us", "c=US"), recursive)

    def delete_file(self, path):
        super().delete_file(path.replace("c=us", "c=US"))


@pytest.mark.parametrize("values", [["us"], ["US", "us"]])
def test_a_disk_that_folds_letter_case_loses_nothing(values):
    filesystem = fs.PyFileSystem(Folding(memory_store()))
    options = {"by": "id", "num_buckets": 1, "partition_by": "c", "mode": "append", "filesystem": filesystem}
    fp.write_buckets({"id": [1], "c": ["US"]}, "/b/t", **options)
    with pytest.raises(OSError, match="letter case"):
        fp.write_buckets({"id": [2] * len(values), "c": values}, "/b/t", **options)
    assert fp.Dataset.read("/b/t", filesystem=filesystem).collect().to_pylist() == [{"id": 1, "c": "US"}]


@pytest.mark.parametrize("place", ["disk", "disk without locks", "s3"])
def test_appenders_that_overlap_all_succeed(place, request, monkeypatch):
    s3 = place == "s3" and request.getfixturevalue("s3")
    path, filesystem = (s3.new_folder(), s3.filesystem) if s3 else (os.path.abspath("t"), None)
    if place == "disk without locks":
        monkeypatch.setattr(
            fcntl, "flock", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOLCK, "No locks"))
        )
    ready = threading.Barrier(4)
    writers = [
        threading.Thread(
            target=write,
            args=(rows(at, at + 2), path, "append", filesystem),
            kwargs={"progress": once_written(ready.wait)},
        )
        for at in range(0, 8, 2)
    ]
    for each in writers:
        each.start()
    for each in writers:
        each.join()
    assert ids(path, filesystem=filesystem) == list(range(8))


def test_a_refused_writer_harms_no_other(s3):
    path = s3.new_folder()
    write(rows(0, 4), path, "error", s3.filesystem)

    def refused():
        with pytest.raises(FileExistsError):
            write(rows(8, 9), path, "error", s3.filesystem)

    write(rows(4, 8), path, "overwrite", s3.filesystem, progress=once_written(refused))
    assert ids(path, filesystem=s3.filesystem) == [4, 5, 6, 7]


def test_a_holder_whose_marker_expires_loses_the_lock_and_commits_nothing(s3, monkeypatch):
    path, rival_has_done = s3.new_folder(), threading.Event()
    write(rows(0, 4), path, "error", s3.filesystem)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 2.0)
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.3)
    rival = threading.Thread(
        target=lambda: (write(rows(20, 22), path, "append", s3.filesystem), rival_has_done.set())
    )

    def stall_from_the_commit_point(request, carry_out):
        if "stalled" in request.headers.get("Authorization", ""):
            if request.headers.get("x-amz-copy-source", "").endswith("committed") and not rival.ident:
                rival.start()
            if rival.ident:
                rival_has_done.wait(30)
        return carry_out()

    s3.gate = stall_from_the_commit_point
    with pytest.raises(OSError) as caught:
        write(rows(10, 14), path, "overwrite", s3_client(s3.port, "stalled"))
    assert not isinstance(caught.value, fp.CommitUnknownError)  # Its old files prove that it has failed.
    assert rival_has_done.is_set() and ids(path, filesystem=s3.filesystem) == [0, 1, 2, 3, 20, 21]


def test_a_silent_store_gives_a_distinct_error(s3):
    path, silent = s3.new_folder(), []
    write(rows(0, 4), path, "error", s3.filesystem)

    def go_silent(request, carry_out):
        if not silent and carry_out() and request.headers.get("x-amz-copy-source", "").endswith("committed"):
            silent.append(True)
        return not silent

    s3.gate = go_silent
    with pytest.raises(fp.CommitUnknownError, match="count the table's rows"):
        write(rows(10, 14), path, "overwrite", s3.filesystem)
    s3.gate = None
    assert ids(path, filesystem=s3.filesystem) == [10, 11, 12, 13]
    assert fp.verify_buckets(path, filesystem=s3.filesystem).problems[0].kind == "commit"


def test_a_failed_clean_up_is_a_warning_even_where_warnings_are_errors(s3, capsys):
    path = s3.new_folder()
    write(rows(0, 4), path, "error", s3.filesystem)
    s3.gate = lambda request, carry_out: (
        not (request.method == "DELETE" and ".parquet" in request.path) and carry_out()
    )
    with warnings.catch_warnings(action="error"):
        write(rows(10, 14), path, "overwrite", s3.filesystem)
    assert "has committed, but could not clean up" in capsys.readouterr().err
    assert ids(path, filesystem=s3.filesystem) == [10, 11, 12, 13]
    with pytest.raises(OSError, match="until an earlier write is cleared away"):
        write(rows(20, 22), path, "append", s3.filesystem)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mode", ["error", "overwrite"])
def test_all_is_synced_before_it_counts_and_before_an_old_file_goes(mode, monkeypatch):
    if mode != "error":
        write(rows(0, 4), "a/t", "error")
    synced, seen, real = set(), [], {name: getattr(os, name) for name in ("fsync", "rename", "unlink")}

    def is_synced(folder):
        return {
            each.stat().st_ino
            for each in [Path(folder), *Path(folder).rglob("day=*"), *Path(folder).rglob("*.parquet")]
            if not any(".fastpart" in part for part in each.relative_to(folder).parts)
        } <= synced

    def rename(source, target):
        if source.endswith(("/committed", "/table")):
            seen.append(is_synced(source if mode == "error" else "a/t"))
        real["rename"](source, target)
        synced.discard(os.stat(os.path.dirname(target)).st_ino)

    def unlink(path, **options):
        if str(path).endswith(".parquet"):
            seen.append(os.stat("a/t").st_ino in synced)
        real["unlink"](path, **options)

    synced.update(each.stat().st_ino for each in Path().rglob("*"))
    monkeypatch.setattr(os, "fsync", lambda handle: synced.add(os.fstat(handle).st_ino))
    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "unlink", unlink)
    write(rows(10, 14), "a/t", mode)
    assert seen == [True] * (1 if mode == "error" else 3) and os.stat("a").st_ino in synced


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_journal_of_version_1_is_read_through_and_recovered(has_arrived, beside):
    old, new = (
        write(rows(*span), name, "error", count=count)
        for span, name, count in [((0, 4), "t", 1), ((10, 14), "new", 2)]
    )
    staged = Path(".t.fastpart-staged-0123456789abcdef" if beside else "t/.fastpart-staged-0123456789abcdef")
    os.rename("new", staged)
    for file in new.files if has_arrived else new.files[:1]:
        os.renames(staged / file.name, f"t/{file.name}")
    journal = {
        "version": 1,
        "staged": staged.name,
        "beside": beside,
        "add": [file.name for file in new.files],
        "replace": ["_fastpart.json"],
        "remove": [file.name for file in old.files],
    }
    Path("t/.fastpart-commit.json").write_text(json.dumps(journal))
    expected = [10, 11, 12, 13] if has_arrived else [0, 1, 2, 3]
    assert ids("t") == ids("t/day=*") == expected and set(ids("t/day=1")) < set(expected)
    write(rows(30, 31), "t", "append", count=2 if has_arrived else 1)
    assert sorted(pq.read_table("t")["id"].to_pylist()) == [*expected, 30] and not list(Path().rglob(".*"))


def test_staged_files_are_swept_only_when_their_writer_is_gone_or_long_silent():
    write(rows(0, 4), "t", "error")
    touch(f"t/.fastpart-staged-{'a' * 32}/x", f"t/.fastpart-staged-{'b' * 32}/x")
    for path in Path("t").glob(".*bb/**/"), Path("t").glob(".*bb/x"):
        os.utime(next(path), (long_ago := time.time() - staging.ABANDONED_SECONDS - 9, long_ago))
    script = (
        "import os, fastpart as fp; from fastpart.io.commit.single_file import replace_atomically\n"
        "with replace_atomically('f'):\n"
        "    fp.write_buckets({'id': [1]}, 'u', 'id', 1, progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
        and len(os.listdir()) == 3
    )
    write(rows(4, 8), "t", "append")
    write(rows(4, 8), "u", "append")
    with replace_atomically("f") as file:
        file.write(b"whole")
    assert sorted(os.listdir()) == ["f", "t", "u"]
    assert [each.name[-1] for each in Path("t").glob(".*")] == ["a"]


def test_readers_beside_a_busy_writer_see_whole_tables():
    write(rows(0, 40), "t", "error", count=4)
    writer = threading.Thread(
        target=lambda: [write(rows(at, at + 40), "t", "overwrite", count=4) for at in range(40)]
    )
    writer.start()
    while writer.is_alive():
        for path in ("t", "t/**/*.parquet"):
            try:
                found = ids(path)
            except OSError:
                continue
            assert found == list(range(found[0], found[0] + 40))
    assert ids("t") == list(range(39, 79))


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_dataset_whose_file_has_changed_stops(place, name, request):
    s3 = place == "s3" and request.getfixturevalue("s3")
    path, filesystem = (
        (f"{s3.new_folder()}/{name}", s3.filesystem) if s3 else (os.path.abspath(name), fs.LocalFileSystem())
    )

    def save(value):
        with filesystem.open_output_stream(path) as stream:
            pq.write_table(pa.table({"id": [value]}), stream) if name == "a.parquet" else stream.write(
                b"id\n%d\n" % value
            )

    save(1)
    dataset = fp.Dataset.read(path, filesystem=filesystem)
    time.sleep(0.02)
    for change in (lambda: save(2), lambda: filesystem.delete_file(path)):
        change()
        with pytest.raises(OSError, match="has changed or gone"):
            dataset.collect()


def test_a_failed_write_leaves_no_folder():
    with pytest.raises(ZeroDivisionError):
        write(rows(0, 4), "a/b/t", "error", progress=once_written(lambda: 1 / 0))
    assert os.listdir() == []


def test_a_file_is_replaced_only_when_whole_and_keeps_its_link_and_mode(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(OSError), replace_atomically(tmp_path / "link") as file:
        file.write(b"half")
        raise OSError("disk full")
    assert (tmp_path / "real").read_text() == "old" and len(os.listdir(tmp_path)) == 2
    with replace_atomically(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "real").read_text() == "new" and (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_a_worker_that_cannot_see_the_output_folder_says_so():
    stage = pickle.loads(pickle.dumps(staging.StagingArea(locate("elsewhere/.staged"), 1 << 20)))
    with pytest.raises(FileNotFoundError, match="every worker must reach"), stage.task():
        pass
