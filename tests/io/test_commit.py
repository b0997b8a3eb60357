import itertools
import os
import signal
import subprocess
import sys

import pytest

from fastpart.io import commit
from fastpart.io.commit import StagedFolder, whole_file
from fastpart.io.paths import locate
from tests.io.files import opened
from tests.io.stores import Store

OLD = {"_about": b"old", "p=1/a": b"1", "p=2/b": b"2"}
NEW = {"_about": b"new", "p=1/c": b"3", "p=3/d": b"4"}


def put(target, files, mode="error"):
    with StagedFolder(target, mode) as folder:
        for name, data in files.items():
            folder.filesystem.create_dir((folder / name).parent.path)
            (folder / name).write_bytes(data)


def held(target):
    return {name: (target / name).read_bytes() for name in target.files()}


@pytest.fixture(params=["disk", "disk without swaps", "working folder", "store"])
def target(request, tmp_path, monkeypatch):
    if request.param == "store":
        return locate("/bucket/t", Store().filesystem)
    if request.param == "disk without swaps":
        monkeypatch.setattr(commit, "_exchange", lambda *_: False)
    if request.param == "working folder":
        (tmp_path / "t").mkdir()
        monkeypatch.chdir(tmp_path / "t")
    return locate(tmp_path / "t")


def test_modes(target):
    put(target, OLD)
    with pytest.raises(FileExistsError):
        put(target, NEW)
    put(target, NEW, "append")
    assert held(target) == OLD | NEW
    put(target, NEW, "overwrite")
    assert held(target) == NEW
    assert list(target.entries()) == ["_about", "p=1", "p=3"]
    assert list(target.parent.entries()) == ["t"]


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_an_interrupt_leaves_the_old_files_and_nothing_else(target, mode):
    put(target, OLD)
    with pytest.raises(KeyboardInterrupt), StagedFolder(target, mode) as folder:
        (folder / "x").write_bytes(b"half")
        assert list(target.data_files()) == ["p=1/a", "p=2/b"]
        raise KeyboardInterrupt
    assert held(target) == OLD and list(target.parent.entries()) == ["t"]


def test_two_local_writers_both_append_or_the_later_is_refused(tmp_path):
    target = locate(tmp_path / "t")
    with pytest.raises(FileExistsError), StagedFolder(target):
        put(target, OLD)
    with StagedFolder(target, "append") as folder:
        (folder / "x").write_bytes(b"5")
        put(target, NEW, "append")
    assert held(target) == OLD | NEW | {"x": b"5"}


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_store_that_dies_at_any_step_recovers_to_the_old_or_the_new_files(mode):
    outcomes = []
    for changes in itertools.count():
        store = Store()
        target = locate("/bucket/t", store.filesystem)
        put(target, OLD)
        store.changes_left = changes
        try:
            put(target, NEW, mode)
            break
        except OSError:
            store.changes_left = float("inf")
        if commit.is_mid_commit(target):
            with pytest.raises(ValueError, match="cut short"):
                opened(target.path, filesystem=target.filesystem)
        put(target, {}, "append")
        outcomes.append(held(target))
    done = NEW if mode == "overwrite" else OLD | NEW
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [OLD, done]


def test_what_a_killed_writer_leaves_is_hidden_and_then_swept(tmp_path):
    target = locate(tmp_path / "t")
    put(target, OLD)
    script = (
        "import os; from fastpart.io.commit import *\n"
        "with StagedFolder('t', 'overwrite') as folder, whole_file('f') as file:\n"
        "    (folder / 'x').write_bytes(b'half'); file.write(b'half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert held(target) == OLD and len(os.listdir(tmp_path)) == 3
    assert list(locate(tmp_path).data_files()) == ["t/p=1/a", "t/p=2/b"]
    put(target, NEW, "overwrite")
    with whole_file(tmp_path / "f") as file:
        file.write(b"whole")
    assert sorted(os.listdir(tmp_path)) == ["f", "t"]


def test_a_file_is_replaced_only_when_whole_and_keeps_its_link_and_mode(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(OSError), whole_file(tmp_path / "link") as file:
        file.write(b"half")
        raise OSError("disk full")
    assert (tmp_path / "real").read_text() == "old" and len(os.listdir(tmp_path)) == 2
    with whole_file(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "real").read_text() == "new" and (tmp_path / "real").stat().st_mode & 0o777 == 0o600
