"""Every job on a table, on worker processes that share nothing but the table's storage, and that may die in mid-job."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.transforms import BucketTransform

import fastpart as fp
from fastpart.buckets.change.matching import UpsertTask
from tests.buckets.separate_workers import MOMENTS, SPILL_DIR, separate_workers
from tests.buckets.table_kinds import Tables

ROWS = pa.table({"id": range(600), "note": [f"note {at}" for at in range(600)]})
FEED = pa.table({"id": range(550, 650), "note": ["new"] * 100})


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with separate_workers(tmp_path_factory.mktemp("dask")) as workers:
        yield workers


@pytest.fixture(params=["spark-sql", "iceberg"])
def tables(request):
    return Tables(request.param)


def new_iceberg_table(warehouse, **properties):
    catalog = SqlCatalog("test", uri=f"sqlite:///{Path.cwd()}/catalog.db", warehouse=warehouse, **properties)
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.t", ROWS.schema)
    table.update_spec().add_field("id", BucketTransform(3)).commit()
    return table


def list_files_of_all_snapshots(table):
    return {
        task.file.file_path.partition("://")[2]
        for snapshot in table.snapshots()
        for task in table.scan(snapshot_id=snapshot.snapshot_id).plan_files()
    }


def check_no_stray_file(tables, table):
    """Only an old snapshot may keep a file that the table does not list, and no working folder stays."""
    if tables.kind == "iceberg":
        folder, expected = Path("shop/t/data"), set(map(Path, list_files_of_all_snapshots(table)))
    else:
        folder, expected = Path(table), {*tables.list_files(table), Path(table, "_fastpart.json")}
    assert {path.absolute() for path in folder.rglob("*") if path.is_file()} == set(
        map(Path.absolute, expected)
    )
    assert not list(Path().rglob("*fastpart-*"))


def run_every_job(table, read, around_job, **options):
    """Write, delete, upsert and compact, and check the rows that ``read`` gives after each."""
    with around_job():
        fp.write_buckets(ROWS.to_reader(), table, "id", 3, mode="append", **options)
    assert read().sort_by("id") == ROWS

    with around_job():
        assert fp.delete(table, where=pc.field("id") < 50, **options) == fp.RowChanges(deleted=50)
    assert read().sort_by("id") == ROWS.slice(50)

    expected = pa.concat_tables([ROWS.slice(50, 500), FEED])
    with around_job():
        assert fp.upsert(FEED.to_reader(), table, "id", **options) == fp.RowChanges(inserted=50, updated=50)
    assert read().sort_by("id") == expected

    with around_job():
        done = fp.compact(table, **options)
    assert (done.files_before, done.files_after) == (6, 3) and read().sort_by("id") == expected


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_lost_worker_costs_no_row_and_leaves_no_file(workers, tables, moment):
    table = new_iceberg_table(Path.cwd().as_uri()) if tables.kind == "iceberg" else "t"

    def read():
        check_no_stray_file(tables, table)
        return tables.read_without_fastpart(table).select(ROWS.column_names)

    run_every_job(table, read, lambda: workers.losing_one(moment, after=1), engine=workers.client)
    assert fp.verify_buckets(table).ok
    if tables.kind == "iceberg":
        assert len(table.snapshots()) == 4


def test_a_merge_of_merged_files_can_run_again(workers, tables):
    table = tables.create(ROWS.slice(0, 1), count=1)
    for start in range(1, 4):
        fp.write_buckets(ROWS.slice(start, 1), table, mode="append")
    # Two files fit the target. They are nearly all footer, so the merged ones fit it again.
    target = max(file.stat().st_size for file in tables.list_files(table)) * 5 // 2
    assert fp.compact(table, target_size=target, dry_run=True).files_after == 2
    shares = []
    with workers.losing_one("task done", after=2):
        done = fp.compact(
            table, target_size=target, engine=workers.client, progress=lambda _, share: shares.append(share)
        )
    assert done.files_after == 1 and tables.read_without_fastpart(table).sort_by("id") == ROWS.slice(0, 4)
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1)
    check_no_stray_file(tables, table)


def test_workers_merge_and_copy_into_a_new_folder(workers):
    tables = Tables("spark-sql")
    table = tables.create(ROWS.slice(1))
    fp.write_buckets(ROWS.slice(0, 1), table, mode="append")
    with workers.losing_one("task done"):
        done = fp.compact(table, "out", engine=workers.client)
    assert (done.files_before, done.files_after) == (5, 4) and fp.verify_buckets("out").ok
    assert tables.read_without_fastpart("out").sort_by("id") == ROWS
    check_no_stray_file(tables, "out")


def test_a_job_that_fails_leaves_no_file(workers, tables):
    table = tables.create(ROWS)

    def fail_once_files_are_written(step, share):
        if step == "Rewriting" and share > 0:
            raise RuntimeError("stop")

    with pytest.raises(RuntimeError, match="stop"):
        fp.upsert(FEED, table, "id", engine=workers.client, progress=fail_once_files_are_written)
    assert tables.read_without_fastpart(table).sort_by("id") == ROWS
    check_no_stray_file(tables, table)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a path that differs from process to process")
def test_an_iceberg_table_on_a_disk_that_the_workers_lack_is_refused(workers):
    table = new_iceberg_table("file:///proc/self/cwd")
    with pytest.raises(FileNotFoundError, match="every worker must reach the table's storage"):
        fp.write_buckets(ROWS, table, engine=workers.client)
    assert not table.refresh().snapshots()


def test_workers_share_only_the_object_store(workers, tables, s3):
    client, folder = workers.client, s3.new_folder()
    if tables.kind == "iceberg":
        settings = {"endpoint": f"http://127.0.0.1:{s3.port}", "region": "us-east-1"}
        settings |= {"access-key-id": "tester", "secret-access-key": "hunter2"}
        table = new_iceberg_table(
            f"s3://{folder}", **{f"s3.{name}": value for name, value in settings.items()}
        )
    else:
        table = s3.uri(folder)
    options = {"engine": client, "spill_dir": SPILL_DIR, "memory_limit": 4096}  # So that the workers spill.

    def read():
        rows = fp.Dataset.read(table)
        return rows.join(rows, "id").select(ROWS.column_names).collect(**options)

    run_every_job(table, read, nullcontext, **options)

    stored = {f"bucket/{key}" for key in s3.list_objects(folder) if not key.endswith("/")}
    if tables.kind == "iceberg":
        assert {path for path in stored if "/metadata/" not in path} == list_files_of_all_snapshots(table)
    else:
        assert len(stored) == 3 + 1  # A file for each bucket, and the manifest.
    assert {path.name for path in Path().iterdir()} <= {"catalog.db"}
    assert not any(client.run(lambda: "pyiceberg.catalog.sql" in sys.modules).values())


@pytest.mark.parametrize(("is_on_dask", "is_on_s3"), [(True, False), (False, True), (True, True)])
def test_a_write_and_an_upsert_read_json_lines(workers, s3, monkeypatch, is_on_dask, is_on_s3):
    monkeypatch.setattr("fastpart.io.formats.kept_rows._MIN_SOURCE_BYTES", 0)
    folder = s3.new_folder() if is_on_s3 else str(Path.cwd())
    filesystem = pa.fs.FileSystem.from_uri(s3.uri(folder))[0] if is_on_s3 else pa.fs.LocalFileSystem()
    options = {"engine": workers.client, "spill_dir": SPILL_DIR} if is_on_dask else {}

    def address(name):
        return s3.uri(f"{folder}/{name}") if is_on_s3 else f"{folder}/{name}"

    def save(name, rows):
        with filesystem.open_output_stream(f"{folder}/{name}") as stream:
            stream.write("\n".join(map(json.dumps, rows)).encode())
        return address(name)

    # The first file lacks a field, so a worker must use the schema of both.
    sources = [save("a.jsonl", [{"id": 600}]), save("b.jsonl.gz", ROWS.to_pylist())]
    fp.write_buckets(sources, address("t"), "id", 3, **options)
    changes = fp.upsert(save("feed.json", FEED.to_pylist()), address("t"), "id", **options)
    assert changes == fp.RowChanges(inserted=49, updated=51)
    assert fp.Dataset.read(address("t")).collect().sort_by("id") == pa.concat_tables(
        [ROWS.slice(0, 550), FEED]
    )


def test_an_upserts_tasks_take_their_budget_from_their_worker(workers):
    def record_budgets():
        run = UpsertTask.__call__
        UpsertTask.budgets = []
        UpsertTask.__call__ = lambda task, *given: UpsertTask.budgets.append(task.budget) or run(task, *given)

    def check_budgets(dask_worker):
        assert all(budget.spill_dir == dask_worker.local_directory for budget in UpsertTask.budgets)
        assert all(
            budget.limit < dask_worker.memory_manager.memory_limit // 4 for budget in UpsertTask.budgets
        )
        return len(UpsertTask.budgets)

    workers.client.run(record_budgets)
    assert fp.upsert(FEED, Tables("spark-sql").create(ROWS), "id", engine=workers.client).updated == 50
    assert sum(workers.client.run(check_budgets).values()) == 4
