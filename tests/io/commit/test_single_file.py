"""One file is replaced whole or not at all."""

import errno
import os
import threading
from pathlib import Path

import pytest

import fastpart as fp
from fastpart.io.commit import single_file
from fastpart.io.storage import local


def test_a_sync_that_fails_while_the_file_grows_fails_the_write(tmp_path, monkeypatch):
    has_failed = threading.Event()

    def fail(handle):
        has_failed.set()
        raise OSError(errno.EIO, "the disk failed")  # The system tells of it only once.

    monkeypatch.setattr(local, "sync_descriptor", fail)
    (file := Path(tmp_path, "f")).write_text("old")
    with pytest.raises(OSError, match="the disk failed"), single_file.replace_atomically(file) as stream:
        stream.write(b"new")
        assert has_failed.wait(60)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "old"


@pytest.mark.parametrize("case", ["denied", "answer lost", "rival"])
def test_a_failed_request_is_judged_by_this_writes_own_file(case, tmp_path, monkeypatch):
    (file := tmp_path / "f").write_text("old")
    rename = os.rename

    def fail(source, target):
        if case == "answer lost":
            rename(source, target)
        elif case == "rival":
            file.write_text("a rival's")
        raise OSError(errno.EIO, "the disk failed")

    monkeypatch.setattr(os, "rename", fail)
    errors = []
    try:
        with single_file.replace_atomically(file) as stream:
            stream.write(b"new")
    except OSError as error:
        errors.append(type(error))
    expected = {
        "denied": ([OSError], "old"),
        "answer lost": ([], "new"),
        "rival": ([fp.CommitUnknownError], "a rival's"),
    }
    assert (errors, file.read_text()) == expected[case]
