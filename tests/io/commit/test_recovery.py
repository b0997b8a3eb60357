"""What a killed writer left is read through and recovered, and nothing is deleted once someone has changed it."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from tests.io.commit.stalls import expire_markers
from tests.io.faulty import rows, write
from tests.io.stores import s3_client

JOURNAL = Path("t/.fastpart-commit.json")
OLD, NEW = [0, 1, 2, 3], [10, 11, 12, 13]
VERSIONS, MOMENTS = [1, 2, 3], ["before", "after"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ids(path="t", **options):
    return sorted(fp.Dataset.read(path, **options).collect()["id"].to_pylist())


def restore(version, moment, keeps_times=True):
    """Return the journal of a table from record_journals.py. Git keeps no times, so those come from the journal."""
    shutil.copytree(
        Path(__file__).parent / "journals" / f"version-{version}-{moment}", "t", copy_function=shutil.copy
    )
    journal = json.loads(JOURNAL.read_text())
    for name, (_, time, _) in zip(
        journal["remove"], journal.get("remove_stamps", []) * keeps_times, strict=False
    ):
        os.utime(f"t/{name}", ns=(time, time))
    return journal


def append():
    fp.write_buckets(rows(30, 31), "t", mode="append")


def assert_write_stops(match, error=fp.RecoveryError):
    def list_files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = list_files()
    with pytest.raises(error, match=match):
        append()
    assert list_files() == before


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_journal_of_each_version_is_read_through_and_recovered(version, moment):
    assert restore(version, moment)["version"] == version
    expected, num_buckets = (NEW, 2) if moment == "after" else (OLD, 1)
    assert ids() == ids("t/day=*") == expected and ids("t/day=1") == expected[1::2]
    assert fp.open_table("t").layout.num_buckets == num_buckets
    assert [problem.kind for problem in fp.verify_buckets("t").problems] == ["commit"]
    append()
    assert sorted(pq.read_table("t")["id"].to_pylist()) == [*expected, 30] and fp.verify_buckets("t").ok
    assert not list(Path().rglob(".*")) and Path("t/_SUCCESS").exists()


@pytest.mark.parametrize(
    ("version", "moment"), [(1, "before"), (2, "before"), (2, "after"), (3, "before"), (3, "after")]
)
def test_recovery_stops_if_a_file_that_it_would_keep_is_gone(version, moment):
    journal = restore(version, moment)
    name = next(
        name for name in journal["add" if moment == "after" else "remove"] if name.endswith(".parquet")
    )
    os.rename(f"t/{name}", "aside")
    assert_write_stops("is missing, so fastpart deletes nothing. Put that file back")
    with pytest.raises(fp.RecoveryError):
        ids()
    assert "is missing" in fp.verify_buckets("t").problems[0].message
    os.rename("aside", f"t/{name}")
    append()
    assert ids() == [*(NEW if moment == "after" else OLD), 30]


@pytest.mark.parametrize("version", VERSIONS)
def test_the_new_manifest_must_outlast_the_staging_folder(version):
    shutil.rmtree(Path("t", restore(version, "after")["staged"]))
    if version < 3:
        assert_write_stops("_fastpart.json is missing")
    else:
        append()
        assert ids() == [*NEW, 30] and fp.verify_buckets("t").num_buckets == 2


def test_an_undo_needs_the_old_manifest():
    restore(3, "before")
    os.remove("t/_fastpart.json")
    assert_write_stops("_fastpart.json is missing")


@pytest.mark.parametrize("other_ids", [[77], [77, 78]])
def test_a_file_that_has_taken_an_old_ones_name_stays_and_is_read(other_ids):
    name = restore(3, "after")["remove"][0]
    pq.write_table(pa.table({"id": other_ids}), f"t/{name}")
    assert_write_stops("has been changed since")
    assert ids("t/*/*.parquet") == NEW + other_ids


def test_a_copy_with_new_times_is_not_read_twice():
    restore(3, "after", keeps_times=False)
    with pytest.raises(fp.RecoveryError, match="has been changed since"):
        ids()


EDITS = [
    {"version": 4},
    {"version": True},
    {"committed": "false"},
    {"staged": "day=0"},
    {"add": 1},
    {"add": "_SUCCESS"},
    {"add": ["_SUCCESS"]},
    {"replace": ["_SUCCESS"]},
    {"folders": ["_empty"]},
    *(
        {"committed": True, "add": [], "remove": [name]}
        for name in ["../x", "/x", "_SUCCESS", ".git/x", "_fastpart.json"]
    ),
]


@pytest.mark.parametrize("edit", EDITS, ids=str)
@pytest.mark.parametrize("version", [2, 3])
def test_an_edited_journal_deletes_nothing(version, edit):
    JOURNAL.write_text(json.dumps(restore(version, "before") | edit))
    assert_write_stops("is not a commit journal that this version can read", ValueError)


def test_a_journal_with_no_checksum_deletes_only_data_files():
    JOURNAL.write_text(json.dumps(restore(2, "after") | {"remove": ["README"]}))
    Path("t/README").write_text("Keep this.")
    assert_write_stops("README is no data file")


@pytest.mark.parametrize("text", [b"", b"[" * 100_000, b"[]", b'{"version": 3', b"\xff"], ids=len)
def test_a_damaged_journal_is_named(text):
    restore(3, "before")
    JOURNAL.write_bytes(text)
    assert_write_stops("is not a commit journal", ValueError)


@pytest.mark.parametrize("job", ["compact", "replace"])
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_file_that_was_rewritten_after_it_was_read_is_kept(place, job, request):
    """It has the same size, and on S3 the same second."""
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    path, filesystem = (s3.new_folder(), s3.filesystem) if s3 else ("t", None)
    names = [
        fp.write_buckets({"id": [key]}, path, "id", 1, mode="append", filesystem=filesystem).files[0].name
        for key in (1, 2)
    ]
    pq.write_table(pa.table({"id": [2]}), f"{path}/{names[1]}", filesystem=filesystem)
    calls_at_the_end = []

    def rewrite(step, share):
        if step in ("Merging", "Writing") and share == 1:
            calls_at_the_end.append(step)
            if len(calls_at_the_end) == (2 if job == "compact" else 1):
                pq.write_table(pa.table({"id": [3]}), f"{path}/{names[1]}", filesystem=filesystem)

    options = {"filesystem": filesystem, "progress": rewrite}
    with pytest.raises(OSError, match="another writer has changed"):
        if job == "compact":
            fp.compact(path, **options)
        else:
            fp.write_buckets(
                fp.Dataset.read(path, filesystem=filesystem), path, num_buckets=2, mode="replace", **options
            )
    assert sorted(pq.read_table(path, filesystem=filesystem)["id"].to_pylist()) == [1, 3]


def test_a_file_that_is_rewritten_after_the_commit_point_is_kept_with_the_journal(monkeypatch):
    os.mkdir("t")
    for key in 1, 2:
        pq.write_table(pa.table({"id": [key]}), f"t/{key}.parquet")
    rename = os.rename

    def rewrite_at_the_commit_point(source, target):
        rename(source, target)
        if source.endswith("/committed"):
            pq.write_table(pa.table({"id": [3, 4]}), "t/2.parquet")

    monkeypatch.setattr(os, "rename", rewrite_at_the_commit_point)
    with pytest.warns(fp.CommitWarning, match="2.parquet has been changed since"):
        fp.compact("t")
    assert JOURNAL.exists() and ids() == [1, 2, 3, 4]


KILLED_ON_S3 = """
import sys
from tests.io.faulty import rows, write
from tests.io.stores import s3_client
write(rows(20, 22), sys.argv[1], "overwrite", s3_client(int(sys.argv[2]), "killed"))
"""


@pytest.mark.parametrize(("last_request", "expected"), [("PUT", OLD + NEW), ("DELETE", [20, 21])])
def test_a_late_deletion_of_the_journal_does_not_lose_a_rivals(s3, last_request, expected):
    """A writer stalls in its last step. A rival is killed halfway through its new files, or its old ones. Then it wakes."""
    path, rivals, data_requests = s3.new_folder(), [], []
    write(rows(0, 4), path, "error", s3.filesystem)

    def gate(request, carry_out):
        user = request.headers.get("Authorization", "")
        if "killed" in user and request.method == last_request and request.path.endswith(".parquet"):
            data_requests.append(request.path)
            if request.path == data_requests[0]:
                carry_out()
            rivals[0].kill()
            return False
        if "stalled" in user and request.method == "DELETE" and request.path.endswith(JOURNAL.name):
            if not rivals:
                expire_markers(path, s3)
                command = [sys.executable, "-c", KILLED_ON_S3, path, str(s3.port)]
                rivals.append(subprocess.Popen(command, cwd=Path(__file__).parents[3]))
            rivals[0].wait()
        return carry_out()

    s3.gate = gate
    with warnings.catch_warnings(action="ignore"):
        write(rows(10, 14), path, "append", s3_client(s3.port, "stalled"))
    assert (
        data_requests and sorted(pq.read_table(path, filesystem=s3.filesystem)["id"].to_pylist()) == expected
    )
