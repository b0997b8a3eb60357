"""One suite for every kind of storage: the contract of `Store`, and then a table's life through the public API."""

import os
import pickle
from contextlib import ExitStack
from typing import Any, NamedTuple

import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import fastpart as fp
from fastpart.errors import FileChangedError, NoFileLocksError
from fastpart.io.commit.single_file import replace_atomically
from fastpart.io.storage.fetch import Fetch, ReadAhead, open_unchanged
from fastpart.io.storage.location import locate
from tests.io.faulty import rows, write
from tests.io.stores import FolderHandler, azurite, memory_store


class Place(NamedTuple):
    """An empty folder as a caller names it, and as Spark would."""

    storage: str
    path: str
    filesystem: Any
    spark_uri: str


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    with azurite(tmp_path_factory.mktemp("azurite")) as filesystem:
        filesystem.create_dir("box")
        yield filesystem


@pytest.fixture(
    params=["disk", "subtree", "folders", "memory", "s3", pytest.param("azure", marks=pytest.mark.live)]
)
def place(request, tmp_path):
    name = os.urandom(4).hex()
    match request.param:
        case "disk":
            path, filesystem, uri = f"{tmp_path}/lake", None, f"file:{tmp_path}/lake"
        case "subtree":
            path, filesystem = "lake", fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
            uri = f"file:{tmp_path}/lake"
        case "folders":
            path, filesystem, uri = "lake", fs.PyFileSystem(FolderHandler(tmp_path)), "folders://lake"
        case "memory":
            path, filesystem, uri = "/lake", memory_store(), "memory:///lake"
        case "s3":
            path, filesystem, uri = (
                f"bucket/{name}",
                request.getfixturevalue("s3").filesystem,
                f"s3a://bucket/{name}",
            )
        case "azure":
            path, filesystem = f"box/{name}", request.getfixturevalue("azure")
            uri = f"abfss://box@shop.dfs.core.windows.net/{name}"
    folder = locate(path, filesystem)
    folder.make_folder()
    yield Place(request.param, path, filesystem, uri)
    folder.delete_tree()  # moto's listings grow slower with every object in the bucket.


@pytest.fixture
def folder(place):
    return locate(place.path, place.filesystem)


def put(file, data=b"data"):
    file.parent.make_folder()
    file.write_bytes(data)
    return file


def list_files(folder):
    return [name for name, info in folder.entries(recursive=True).items() if info.is_file]


def test_abilities_and_paths(place, folder):
    store = folder.store
    is_disk, is_object_store = place.storage in ("disk", "subtree"), place.storage in ("s3", "azure")
    assert (store.has_os_paths, store.has_latency) == (is_disk, not is_disk)
    assert store.has_folders == store.can_rename == (not is_object_store)
    assert folder.spark_uri == place.spark_uri
    assert store.spill_dir_in(folder.path) == (folder.path if is_disk else None)
    assert store.read_buffer_bytes(100) == (0 if is_disk else 100)
    assert store.limit_requests([1, 2, 3], 2) == ([1, 2, 3] if is_disk else [1, 2])
    assert folder.resolve_links() == folder == locate(place.path, place.filesystem) and not folder.is_link()
    assert folder.contains(folder / "a/b") and not (folder / "a").contains(folder / "ab")
    assert type(pickle.loads(pickle.dumps(store))) is type(store)


def test_many_requests_answer_in_order(folder):
    for run in folder.store.run_requests, folder.store.run_tasks:
        assert run(str, range(50)) == list(map(str, range(50)))
        with pytest.raises(ZeroDivisionError):
            run(lambda number: 1 / number, [2, 1, 0])


def test_listing(folder):
    for name in "b", ".hidden", "a/c[1]":
        put(folder / name)
    assert list(folder.entries()) == sorted(folder.names()) == [".hidden", "a", "b"]
    assert list_files(folder) == [".hidden", "a/c[1]", "b"]
    assert (folder / "b").info().size == 4 and not folder.store.is_pipe_or_device((folder / "b").info())
    found = {
        name: (
            (folder / name).is_file(),
            (folder / name).is_folder(),
            folder.store.contains_folder((folder / name).path),
        )
        for name in ("a", "none")
    }
    assert found == {"a": (False, True, True), "none": (False, False, False)}
    assert (folder / "none").entries() == {} and (folder / "none").names() == []


def test_optional_checks_find_something_only_on_a_disk(folder):
    file, store = put(folder / "a"), folder.store
    found = (
        (folder / "none").is_known_missing(),
        store.list_names_if_local(folder.path),
        store.read_bytes_if_local(file.path, 4),
        list(store.stamp_files_if_local(folder.path, ["a", "none"])),
    )
    assert found == ((True, ["a"], b"data", ["a"]) if store.has_os_paths else (False, [], None, []))
    assert not file.is_known_missing()


def test_reading(folder):
    file = put(folder / "a.gz", b"0123456789")  # The name must not make pyarrow compress it.
    assert file.read_bytes(10) == b"0123456789" and (folder / "none").read_bytes(10) is None
    with pytest.raises(ValueError, match="too large"):
        file.read_bytes(9)
    with pytest.raises(FileNotFoundError):
        (folder / "none").open()
    fetch = Fetch(file, folder.store.stamp_file(file.path), ((2, 5),))
    with ReadAhead([fetch], 100).take(fetch) as stream:
        assert (stream.read_at(3, 2), stream.read_at(4, 4)) == (b"234", b"4567")


def test_stamps_tell_a_file_from_its_replacement(folder):
    file, store = put(folder / "day=1/a"), folder.store
    stamp, listed = store.stamp_file(file.path), folder.stamp_files(["day=1/a", "day=1/none"])
    assert list(listed) == ["day=1/a"] and stamp.size == listed["day=1/a"].size == 4
    with open_unchanged(file, stamp) as stream:
        assert stream.read() == b"data"
    put(file, b"other data")
    assert not listed["day=1/a"].matches(folder.stamp_files(["day=1/a"])["day=1/a"])
    with pytest.raises(FileChangedError), open_unchanged(file, stamp):
        pass
    file.delete()
    assert store.stamp_file(file.path) is None and store.identify_file(file.path) is None


@pytest.mark.parametrize("max_buffer_bytes", [3, 100])
def test_a_buffered_file_is_whole_once_its_work_has_run(folder, max_buffer_bytes):
    pending = []
    with folder.store.create_buffered(
        (folder / "a").path, max_buffer_bytes, lambda *work: pending.append(work)
    ) as stream:
        stream.write(b"da")
        stream.write(b"ta")
    ((finish, buffered_bytes),) = pending
    finish()
    assert buffered_bytes <= max_buffer_bytes and (folder / "a").read_bytes(4) == b"data"


def test_placing(folder):
    source, target = put(folder / "source", b"new"), put(folder / "target", b"old")
    source.place_at(target)
    folder.sync(["target"])
    assert target.read_bytes(3) == b"new" and source.is_file() != folder.store.can_rename
    folder.store.cancel_place(put(source, b"late").path)
    with pytest.raises(OSError, match="source"):
        source.place_at(target)
    assert target.read_bytes(3) == b"new"


def test_deleting(folder):
    for name in "a/x/1", "ab/1", "b/1", "c/1", "d":
        put(folder / name)
    for _ in range(2):  # What is gone already is no error.
        (folder / "a").delete_tree()
        (folder / "d").delete()
    folder.store.delete_tree_in_use((folder / "b").path)
    folder.store.start_deleting_tree((folder / "c").path)()
    if folder.store.has_folders:
        (folder / "empty").make_folder()
        (folder / "empty").delete_empty_folder()
    assert list_files(folder) == ["ab/1"] and folder.names() == ["ab"]


def test_only_a_disk_has_file_locks(folder):
    store, path = folder.store, (folder / "lock").path
    with ExitStack() as release:
        if store.has_os_paths:
            assert store.try_lock_file(path, "first", release) and store.is_locked(path)
            assert not store.try_lock_file(path, "second", release)
        else:
            with pytest.raises(NoFileLocksError):
                store.try_lock_file(path, "first", release)
            assert not store.is_on_private_disk(folder.path)
    assert not store.is_locked(path) and not list_files(folder)


def test_one_file_is_replaced_whole_or_not_at_all(folder):
    file = put(folder / "a", b"old")
    with pytest.raises(ZeroDivisionError), replace_atomically(file) as stream:
        stream.write(b"new" * (1 // 0))
    assert file.read_bytes(3) == b"old"
    with replace_atomically(file) as stream:
        stream.write(b"new")
    assert file.read_bytes(3) == b"new" and list_files(folder) == ["a"]


@pytest.mark.parametrize("place", ["s3", pytest.param("azure", marks=pytest.mark.live)], indirect=True)
def test_a_mistyped_bucket_is_not_created(place):
    message = f"there is no {'bucket' if place.storage == 's3' else 'container'} 'buckit'"
    with pytest.raises(FileNotFoundError, match=message):
        write(rows(0, 4), "buckit/t", "error", place.filesystem)
    with (
        pytest.raises(FileNotFoundError, match=message),
        replace_atomically(locate("buckit/a", place.filesystem)),
    ):
        pass
    assert place.filesystem.get_file_info("buckit").type == fs.FileType.NotFound


def test_a_tables_life(place, folder):
    path, filesystem = f"{place.path}/t", place.filesystem

    def read_ids(name="t", **options):
        dataset = fp.Dataset.read(f"{place.path}/{name}", filesystem=filesystem, **options)
        return sorted(dataset.collect()["id"].to_pylist())

    written = write(rows(0, 40), path, "error", filesystem, 2)
    assert f"LOCATION '{place.spark_uri}/t'" in written.ddl("t")[0]
    with pytest.raises(FileExistsError):
        write(rows(0, 40), path, "error", filesystem, 2)
    assert read_ids() == list(range(40))

    write(rows(42, 81), path, "overwrite", filesystem, 2)
    write(rows(81, 90), path, "append", filesystem, 2)
    with pytest.raises(ValueError, match="layout differs"):
        write(rows(0, 4), path, "append", filesystem, 3)
    expected = list(range(42, 90))
    assert read_ids() == expected

    table = fp.open_table(path, filesystem=filesystem)
    assert table.layout.num_buckets == 2
    assert sorted(table.lookup([7, 50, 85])["id"].to_pylist()) == [50, 85]

    assert fp.compact(path, f"{place.path}/u", filesystem=filesystem).files_after == 4
    assert fp.compact(path, filesystem=filesystem).files_after == 4
    for name in "t", "u":
        report = fp.verify_buckets(f"{place.path}/{name}", filesystem=filesystem)
        assert report.ok and report.num_rows == len(expected)
    assert sorted(pq.read_table(path, filesystem=filesystem)["id"].to_pylist()) == expected

    fp.Dataset.read(f"{place.path}/u", filesystem=filesystem).write(
        f"{place.path}/v.csv", filesystem=filesystem
    )
    assert read_ids("v.csv", types={"id": "bigint"}) == expected
    assert not [name for name in list_files(folder) if "/." in f"/{name}"]
