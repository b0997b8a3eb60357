"""Waiting for a table's lock, and tables on disks that several users or machines share."""

import fcntl
import logging
import os
import stat
import tempfile
from pathlib import Path

import pytest

import fastpart as fp
from fastpart.io.commit import locks
from fastpart.io.commit.writer_ids import new_writer_id
from fastpart.io.storage import file_locks
from fastpart.io.storage.location import locate
from tests.io.faulty import kill_at, rows, run_in_process, write

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="it acts as other users")
GROUP = 4321


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_waiting_writer_says_for_whom_and_gives_up(place, request, tmp_path, monkeypatch, caplog):
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    path, filesystem = (s3.new_folder(), s3.filesystem) if s3 else (tmp_path / "t", None)
    write(rows(0, 4), path, "error", filesystem)
    monkeypatch.setattr(locks, "_QUIET_WAIT_SECONDS", 0)
    monkeypatch.setenv("FASTPART_LOCK_TIMEOUT", "0.5")
    with (
        new_writer_id() as holder,
        locks.Lock(locate(path, filesystem), holder, print),
        pytest.raises(
            TimeoutError, match=rf"gave up after 0.5 s on the lock of .*, which process {os.getpid()} of"
        ),
    ):
        write(rows(4, 8), path, "append", filesystem)
    (message,) = caplog.messages
    assert message.startswith("waiting up to 0.5 s for the lock of") and f"process {os.getpid()}" in message
    assert fp.verify_buckets(path, filesystem=filesystem).num_rows == 4


def test_the_log_shows_the_recovery_the_lock_and_the_commit(tmp_path, caplog):
    write(rows(0, 4), tmp_path / "t", "error")
    append = "fp.write_buckets({'id': [9], 'day': [0]}, %r, 'id', 1, partition_by='day', mode='append')"
    kill_at(r"os.rename .*/committed ", append % str(tmp_path / "t"))
    with caplog.at_level(logging.DEBUG, "fastpart.io.commit"):
        write(rows(4, 8), tmp_path / "t", "overwrite")
    steps = [
        "staging files",
        "took the lock",
        "undoing an earlier write",
        "2 files to add, 2 to remove",
        "committed to",
    ]
    positions = [caplog.text.index(step) for step in steps]
    assert positions == sorted(positions)
    assert caplog.messages[-1] == f"released the lock of {tmp_path}/t"


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_timeout_that_is_no_time_is_refused(text, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTPART_LOCK_TIMEOUT", text)
    with pytest.raises(ValueError, match="FASTPART_LOCK_TIMEOUT must be a number of seconds"):
        write(rows(0, 4), tmp_path, "error")


@pytest.mark.parametrize(
    ("kind", "has_marker"), [("ext4", False), ("fuse.gcsfuse", True), ("nfs4", True), ("gpfs", True)]
)
def test_a_mount_that_other_machines_may_share_gets_a_marker(kind, has_marker, tmp_path, monkeypatch):
    mounts = tmp_path / "mountinfo"
    mounts.write_text(f"1 1 0:0 / / rw - xfs disk rw\n2 1 0:0 / {tmp_path} rw shared:1 - {kind} source rw\n")
    monkeypatch.setattr(file_locks, "_MOUNTS", mounts)
    with locks.Lock(locate(tmp_path), "writer", print):
        assert (tmp_path / ".fastpart-lock-writer").exists() == has_marker


def test_so_does_one_whose_locks_exclude_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with locks.Lock(locate(tmp_path), "writer", print):
        assert os.listdir(tmp_path) == [".fastpart-lock-writer"]


def test_macos_is_asked_for_a_full_sync(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
    monkeypatch.setattr(os, "fsync", lambda _: commands.append("fsync"))
    write(rows(0, 4), tmp_path, "error")
    assert set(commands) == {51}


def append_as(user, path, day):
    """Return code that appends as a member of the group. A first write as root imports all that it needs."""
    write_to = f"fp.write_buckets({{{{'id': [{user}], 'day': [{day}]}}}}, {{!r}}, 'id', 1, partition_by='day', mode='append')"
    become = f"os.setgroups([{GROUP}]), os.setgid({user}), os.setuid({user}), os.umask(0o022)"
    return "\n".join(
        ["import os, fastpart as fp", write_to.format(f"{path}-{user}"), become, write_to.format(path)]
    )


@needs_root
@pytest.mark.parametrize("event", [r"os.rename .*/table/day=7 ", r"os.rename .*/committed "])
@pytest.mark.parametrize("mode", [0o2775, 0o775])
def test_a_teammate_carries_on_after_a_killed_commit(mode, event):
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        write(rows(0, 1), path := f"{home}/t", "error")
        os.chown(path, 0, GROUP)
        os.chmod(path, mode)
        kill_at(event, append_as(1001, path, 7))
        for user in 1002, 1003:
            assert run_in_process(append_as(user, path, 7)) == 0
        assert sorted(fp.Dataset.read(path).collect()["id"].to_pylist()) == [0, 1002, 1003]
        assert not list(Path(path).rglob(".*"))


@needs_root
def test_new_files_and_folders_take_the_group_of_theirs(tmp_path):
    options = {"by": "id", "num_buckets": 1, "partition_by": ["team", "day"], "mode": "append"}
    fp.write_buckets({"id": [1], "team": ["hr"], "day": [1]}, tmp_path, **options)
    for folder in tmp_path / "team=hr", tmp_path / "team=hr/day=1":
        os.chown(folder, 0, GROUP)
        os.chmod(folder, 0o2770)
    done = fp.write_buckets(
        {"id": [2, 3, 4], "team": ["hr", "hr", "it"], "day": [1, 2, 1]}, tmp_path, **options
    )
    assert [(tmp_path / file.name).stat().st_gid for file in done.files] == [GROUP, GROUP, 0]
    assert (tmp_path / "team=hr/day=2").stat().st_mode & stat.S_ISGID
