"""What only one kind of storage needs. `test_every_store` has all that they share."""

import re
import threading
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from fsspec.implementations.cached import SimpleCacheFileSystem, WholeFileCacheFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import fastpart as fp
from fastpart.cli import cli
from fastpart.io.storage.location import locate
from fastpart.io.storage.objects import ObjectStore
from tests.io.faulty import rows, write
from tests.io.stores import memory_store, s3_client


@pytest.mark.live
def test_s3fs_with_a_name_that_looks_like_a_pattern(s3):
    import s3fs

    filesystem = s3fs.S3FileSystem(
        key="tester",
        secret="hunter2",
        endpoint_url=f"http://127.0.0.1:{s3.port}",
        client_kwargs={"region_name": "us-east-1"},
    )
    with pytest.raises(FileNotFoundError, match="no bucket 'buckit'"):
        write(rows(0, 4), "buckit/t", "error", filesystem)
    path = s3.new_folder()
    write(rows(0, 40), f"{path}/run[1]/t", "error", filesystem, 2)
    write(rows(40, 90), f"{path}/run[1]/t", "overwrite", filesystem, 2)
    fp.compact(f"{path}/run[1]/t", filesystem=filesystem)
    # This write goes behind the back of its listing cache.
    write(rows(90, 91), f"{path}/run[1]/t", "append", s3.filesystem, 2)
    assert fp.verify_buckets(f"{path}/run[1]/t", filesystem=filesystem).num_rows == 51
    assert not [name for name in filesystem.find(path) if "/." in name]


@pytest.mark.parametrize("cache", [SimpleCacheFileSystem, WholeFileCacheFileSystem])
def test_fsspecs_caches_write_through(cache, tmp_path):
    store = memory_store()
    filesystem = DirFileSystem("/lake", cache(fs=store, cache_storage=str(tmp_path)))
    for table, mode in (rows(0, 40), "error"), (rows(40, 80), "overwrite"), (rows(80, 90), "append"):
        write(table, "run[1]/t", mode, filesystem, 2)
    fp.compact("run[1]/t", filesystem=filesystem)
    assert fp.verify_buckets("run[1]/t", filesystem=filesystem).num_rows == 50
    assert fp.verify_buckets("/lake/run[1]/t", filesystem=store).num_rows == 50


@pytest.mark.parametrize("scheme", ["s3", "s3a"])
def test_a_uri_may_hold_spaces_and_patterns_and_its_secret_is_never_shown(s3, scheme):
    path = f"{s3.new_folder()}/a b"
    done = write(rows(0, 4), s3.uri(path, scheme), "error")
    assert fp.Dataset.read(s3.uri(f"{path}/day=[01]/*", scheme)).collect().num_rows == 4
    shown = [repr(done), *done.ddl("t"), *done.ddl("t", location=s3.uri(path))]
    for command in ["verify {}/nothing", "assign {} --by id -n 2 --column day", "skew {} --by nothing -n 2"]:
        words = [s3.uri(word.format(path), scheme) if "{}" in word else word for word in command.split()]
        shown.append(CliRunner().invoke(cli, words).stderr)
        assert shown[-1].startswith("Error: ")
    assert f"'s3a://{path}'" in shown[1] and not [text for text in shown if "hunter2" in text]


@pytest.mark.parametrize(
    "uri",
    [
        "nosuch://key:hunter2@b/t",
        "nosuch://key:hun/ter2@b/[ t",
        "nosuch://b/t?sig=hunter2",
        "nosuch://k:a@hunter2@b/t",
    ],
)
def test_a_uri_that_does_not_open_keeps_its_secret(uri):
    with pytest.raises(ValueError, match="cannot open nosuch://b/") as caught:
        fp.Dataset.read(uri)
    assert "ter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("name", ["run[1]", "a*", "{a,b}", "a\\b"])
def test_a_location_that_spark_would_read_as_a_pattern_is_refused(name, tmp_path):
    done = fp.write_buckets(rows(0, 4), tmp_path / name, "id", 1)
    with pytest.raises(ValueError, match="as a pattern"):
        done.ddl("t")
    result = CliRunner().invoke(
        cli, ["bucket", str(tmp_path / name), f"{tmp_path}/b{name}", "--by", "id", "-n", "1"]
    )
    assert "as a pattern" in result.stderr and len(list(tmp_path.iterdir())) == 1


def test_no_file_passes_what_the_store_can_copy(s3, monkeypatch):
    monkeypatch.setattr(ObjectStore, "max_file_bytes", 100_000)
    table, path = pa.table({"id": np.random.default_rng(0).integers(0, 2**62, 50_000)}), s3.new_folder()
    fp.write_buckets(table, f"{path}/t", "id", 1, filesystem=s3.filesystem)
    fp.Dataset.from_table(table, 2).write(f"{path}/u", filesystem=s3.filesystem)
    assert fp.Dataset.read(f"{path}/u", filesystem=s3.filesystem).collect() == table
    result = CliRunner().invoke(
        cli, ["assign", s3.uri(f"{path}/u"), "--by", "id", "-n", "2", "-o", s3.uri(f"{path}/a.parquet")]
    )
    assert "the most for one file" in result.stderr
    files = [
        info for info in s3.filesystem.get_file_info(pa.fs.FileSelector(path, recursive=True)) if info.is_file
    ]
    assert max(info.size for info in files) <= 100_000 and all(info.path.count("/") == 3 for info in files)


@pytest.mark.parametrize("limit", [None, "1MB"])
def test_neighbouring_ranges_are_fetched_together(s3, limit):
    path, random = f"{s3.new_folder()}/wide.parquet", np.random.default_rng(0)
    table = pa.table(
        {f"c{index}": random.random(4000) for index in range(50)} | {"s": [{"a": 1, "b": [2]}] * 4000}
    )
    pq.write_table(table, path, 1000, filesystem=s3.filesystem)
    s3.requests.clear()
    dataset = fp.Dataset.read(path, filesystem=s3.filesystem)
    assert dataset.collect(memory_limit=limit) == table
    assert limit or len(s3.requests) <= 12
    assert dataset.select(["s", "c3"]).collect(memory_limit=limit) == table.select(["s", "c3"])


@pytest.mark.parametrize("job", ["write", "read", "verify"])
def test_requests_overlap_on_one_core(s3, job, set_threads):
    path, table = s3.new_folder(), pa.table({"id": range(999)})
    fp.write_buckets(table, path, "id", 16, filesystem=s3.filesystem)
    meeting, met = threading.Barrier(8), []

    def meet(request, carry_out):
        # Past the footers, which are read first.
        is_data = request.method == "PUT" or (
            request.method == "HEAD" and s3.requests.count(("HEAD", request.path)) == 2
        )
        if is_data and ".json" not in request.path and "probe" not in request.path and not met:
            try:
                meeting.wait(1)
                met.append(True)
            except threading.BrokenBarrierError:
                meeting.reset()
        return carry_out()

    set_threads(1)
    s3.requests.clear()
    s3.gate = meet
    {
        "write": lambda: fp.write_buckets(table, path, "id", 16, filesystem=s3.filesystem, mode="append"),
        "read": lambda: fp.Dataset.read(path, filesystem=s3.filesystem).collect(),
        "verify": lambda: fp.verify_buckets(path, filesystem=s3.filesystem),
    }[job]()
    assert met


def test_copies_have_the_acl_and_the_metadata_of_uploads(s3):
    metadata = {"ACL": "public-read", "Content-Type": "application/x-table"}
    path, filesystem = s3.new_folder(), s3_client(s3.port, default_metadata=metadata)
    for mode in "error", "overwrite", "append":
        write(rows(0, 4), path, mode, filesystem)
    fp.compact(path, filesystem=filesystem)
    files = [key for name, key in s3.list_objects(path).items() if not name.endswith("/")]
    assert len(files) == 3
    assert all(key.acl.public_read and key.metadata["Content-Type"] == "application/x-table" for key in files)


def test_a_burst_of_slow_down_is_waited_out(s3):
    path, refused = s3.new_folder(), []
    burst = 6  # Twice the attempts that a client makes by default.

    def slow_down(request, carry_out):
        if request.path.endswith(".parquet") and refused.count(request.path) < burst:
            refused.append(request.path)
            return 503
        return carry_out()

    s3.gate = slow_down
    write(rows(0, 4), path, "error", s3.filesystem)
    assert len(refused) == 2 * burst and fp.verify_buckets(path, filesystem=s3.filesystem).num_rows == 4


@pytest.mark.parametrize("denies_missing_keys", [False, True])
def test_a_policy_for_the_tables_own_folder_is_enough(s3, denies_missing_keys):
    path = s3.new_folder()
    prefix = path.removeprefix("bucket/")

    def policy(request, carry_out):
        key = request.path.removeprefix("/bucket").lstrip("/")
        if request.method == "HEAD" and denies_missing_keys and key not in s3.list_objects(path):
            return False
        is_allowed = (key or request.args.get("prefix", "")).startswith(
            f"{prefix}/"
        ) or "delete" in request.args
        return is_allowed and carry_out()

    s3.gate = policy
    for mode in "error", "overwrite", "append":
        write(rows(0, 4), path, mode, s3.filesystem)
    fp.compact(path, filesystem=s3.filesystem)
    assert fp.verify_buckets(path, filesystem=s3.filesystem).num_rows == 8


def test_a_copy_counts_only_when_it_has_ended():
    class Azure(MemoryFileSystem):
        """adlfs returns when a copy has started. Until it has ended, the target has no bytes."""

        protocol = "abfs"

        def cp_file(self, source, target):
            self.pipe_file(target, b"")
            threading.Timer(0.05, super().cp_file, (source, target)).start()

    azure = Azure(skip_instance_cache=True)
    azure.store, azure.pseudo_dirs, azure.account_name = {}, ["", "/box"], "shop"
    for start in 0, 4:
        write(rows(start, start + 4), "/box/t", "overwrite", azure)
        assert sorted(fp.Dataset.read("/box/t", filesystem=azure).collect()["id"].to_pylist())[0] == start


@pytest.mark.parametrize(
    ("protocol", "settings", "uri"),
    [
        ("hdfs", {}, "hdfs:///lake/t"),
        ("hdfs", {"host": "hdfs://node", "port": 8020}, "hdfs://node:8020/lake/t"),
        ("hdfs", {"host": "cluster"}, "hdfs://cluster/lake/t"),
        ("gcs", {}, "gs://lake/t"),
        ("abfs", {"account_name": "shop"}, "abfss://lake@shop.dfs.core.windows.net/t"),
    ],
)
def test_each_protocol_has_its_uri_in_spark(protocol, settings, uri):
    filesystem = memory_store()
    vars(filesystem).update(settings, protocol=protocol)
    assert locate("/lake/t" if protocol == "hdfs" else "lake/t", filesystem).spark_uri == uri


def test_a_join_with_one_row_fetches_one_bucket(s3):
    path = f"{s3.new_folder()}/t"
    fp.write_buckets({"id": list(range(100))}, path, "id", 8, filesystem=s3.filesystem)
    table, row = fp.open_table(path, filesystem=s3.filesystem), fp.Dataset.from_table({"id": [7]})
    for few in row, row.repartition(2):  # Only the first has keys that the plan can see.
        s3.requests.clear()
        assert few.join(table, "id").collect()["id"].to_pylist() == [7]
        assert len(set(re.findall(r"part-[^/\s]*?\.parquet", str(s3.requests)))) == 1
