"""Iceberg tables, in PyIceberg's SQLite catalog."""

import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyiceberg import transforms
from pyiceberg.exceptions import CommitStateUnknownException
from pyiceberg.expressions import EqualTo, GreaterThan, IsNaN, IsNull
from pyiceberg.table.sorting import NullOrder
from pyiceberg.types import LongType

import fastpart as fp
from tests.buckets.iceberg_tables import KEYS, ROWS, new_table


def numbers(rows):
    return sorted(rows["row"].to_pylist())


def data_files():
    return sorted(Path("shop").rglob("*.parquet"))


def during_the_write(rival):
    waiting = [rival]
    return lambda step, share: step == "Writing" and share == 1 and waiting and waiting.pop()()


@pytest.mark.parametrize("key", KEYS)
def test_every_reader_finds_every_key(key):
    table = new_table(key)
    done = fp.write_buckets(ROWS, table, mode="append")
    assert (done.num_rows, len(table.snapshots())) == (403, 1) and fp.verify_buckets(table).ok
    opened = fp.open_table(table)
    for at, value in [*enumerate(ROWS[key].to_pylist()[:20]), (400, None)]:
        expected = [400, 401, 402] if value is None else list(range(at, 400, 20))
        assert numbers(opened.lookup([value])) == expected
        scan = table.scan(IsNull(key) if value is None else EqualTo(key, value))
        (task,) = scan.plan_files()
        assert set(expected) <= set(
            numbers(pq.ParquetFile(task.file.file_path.removeprefix("file://")).read())
        )
        if key != "code" and at % 4 == 0:
            chosen = pl.col(key).is_null() if value is None else pl.col(key) == value
            assert (
                numbers(scan.to_arrow())
                == numbers(pl.scan_iceberg(table).filter(chosen).collect().to_arrow())
                == expected
            )
    assert opened.dataset().collect().sort_by("row") == ROWS


def test_the_spec_the_order_the_codec_and_the_size_are_followed():
    table = new_table(
        "n", **{"write.parquet.compression-codec": "gzip", "write.target-file-size-bytes": "6000"}
    )
    with table.update_spec() as spec:
        spec.add_field("at", transforms.DayTransform()).add_field(
            "name", transforms.TruncateTransform(2)
        ).add_identity("day")
    with table.update_sort_order() as order:
        order.desc("row", transforms.TruncateTransform(100), NullOrder.NULLS_FIRST).asc(
            "price", transforms.IdentityTransform()
        )
    fp.write_buckets(ROWS, table)
    twin = table.catalog.create_table("shop.twin", table.schema(), partition_spec=table.spec())
    twin.append(ROWS)
    ours, theirs = ({str(task.file.partition) for task in each.scan().plan_files()} for each in (table, twin))
    assert (
        ours == theirs and fp.verify_buckets(table).ok and numbers(table.scan().to_arrow()) == numbers(ROWS)
    )
    assert pq.read_metadata(data_files()[0]).row_group(0).column(0).compression == "GZIP"
    plain = new_table(None, name="plain", **{"write.target-file-size-bytes": "16000"})
    sizes = [file.size for file in fp.write_buckets([ROWS] * 8, plain).files]
    assert len(sizes) > 1 and max(sizes) <= 16000 and fp.Dataset.read(plain).count() == 8 * 403


def test_statistics_are_true_and_nested_fields_have_ids():
    rows = pa.table(
        {
            "id": [1, 2, 3],
            "x y": [1.0, float("nan"), 2.0],
            "tags": [[{"a": "b"}], None, []],
            "kind": ["a"] * 3,
        }
    )
    pq.write_table(pa.concat_tables([rows] * 400), "in.parquet")
    table = new_table(rows=rows, count=1)
    fp.write_buckets("in.parquet", table)
    assert len(table.scan(IsNaN("x y")).to_arrow()) == 400 and not list(
        table.scan(GreaterThan("id", 3)).plan_files()
    )
    assert (
        table.scan().to_arrow()["tags"][0].as_py()
        == [{"a": "b"}]
        == fp.Dataset.read(table).head(1)["tags"][0].as_py()
    )


def test_a_join_needs_no_shuffle_until_the_spec_changes():
    left, right = new_table(count=8), new_table(count=4, name="u")
    for table in (left, left, right):
        fp.write_buckets(ROWS, table, mode="append")
    joined = fp.Dataset.read(left).join(fp.Dataset.read(right), "id")
    assert len(joined.stages()) == 1 and joined.count() == 2 * 400 * 20
    with left.update_spec() as spec:
        spec.remove_field(left.spec().fields[0].name).add_field("id", transforms.BucketTransform(3))
    fp.write_buckets(ROWS, left, mode="append")
    opened = fp.open_table(left)
    assert opened.partitioner is opened.dataset().partitioner is None and len(opened.lookup([0])) == 60
    assert fp.verify_buckets(left).ok


def test_a_read_sees_one_snapshot_under_the_present_columns():
    table = new_table()
    fp.write_buckets(ROWS, table)
    before = fp.open_table(table)
    with table.update_schema() as schema:
        schema.rename_column("row", "was_row").rename_column("id", "key").update_column("n", LongType())
    with table.update_schema() as schema:
        schema.add_column("row", LongType())
    rows = fp.open_table(table).dataset()
    assert (
        rows.keys == ["key"]
        and rows.filter(pc.field("row").is_null() & (pc.field("was_row") < 9)).count() == 9
    )
    assert fp.open_table(table).lookup([0], ["was_row", "n"]).sort_by("was_row")[:1].to_pylist() == [
        {"was_row": 0, "n": -9}
    ]
    fp.write_buckets({"key": [5]}, table, mode="overwrite")
    assert fp.Dataset.read(table).count() == 1 and before.dataset().count() == 403


@pytest.mark.parametrize(("mode", "count"), [("append", 408), ("overwrite", 403)])
def test_a_rival_append_is_retried(mode, count, monkeypatch):
    table = new_table()
    commit, rivals = (
        type(table.catalog).commit_table,
        [lambda: table.catalog.load_table("shop.t").append(ROWS[:5])],
    )

    def after_a_rival(*arguments):
        if rivals:
            rivals.pop()()
        return commit(*arguments)

    monkeypatch.setattr(type(table.catalog), "commit_table", after_a_rival)
    fp.write_buckets(ROWS, table, mode=mode)
    assert len(table.scan().to_arrow()) == count and fp.verify_buckets(table).ok


def test_a_write_fails_and_leaves_nothing_if_the_spec_changes():
    table = new_table()

    def respec():
        with table.catalog.load_table("shop.t").update_spec() as spec:
            spec.add_identity("day")

    with pytest.raises(ValueError, match="changed during the write"):
        fp.write_buckets(ROWS, table, progress=during_the_write(respec))
    assert not data_files() and not table.snapshots()


@pytest.mark.parametrize("lands", [False, True])
def test_a_lost_answer_keeps_the_files(lands, monkeypatch):
    table = new_table()
    commit = type(table.catalog).commit_table

    def lose_the_answer(*arguments):
        if lands:
            commit(*arguments)
        raise CommitStateUnknownException

    monkeypatch.setattr(type(table.catalog), "commit_table", lose_the_answer)
    if lands:
        assert fp.write_buckets(ROWS, table).num_rows == len(table.scan().to_arrow())
    else:
        with pytest.raises(fp.CommitUnknownError, match="files are kept"):
            fp.write_buckets(ROWS, table)
    assert data_files()


def test_what_cannot_be_done_is_refused_by_name():
    table = new_table()
    for options, cause in [
        ({"mode": "replace"}, "replace"),
        ({"num_buckets": 5}, "num_buckets is 4"),
        ({"mode": "overwrite_partitions"}, "no partitions"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=cause):
            fp.write_buckets(ROWS, table, **options)
    with pytest.raises(ValueError, match="no column for the source's 'other'"):
        fp.write_buckets({"id": [1], "other": [2]}, table)
    with pytest.raises(NotImplementedError, match="out="):
        fp.compact(table, "elsewhere")
    with pytest.raises(NotImplementedError, match="orc"):
        fp.write_buckets(ROWS, new_table(name="orc", **{"write.format.default": "orc"}))
    text = Path(path := table.metadata_location.removeprefix("file://")).read_text()
    for old, new, cause in [
        ("bucket[4]", "zorder", "unknown transform"),
        ('"format-version":2', '"format-version":3', "format 3"),
    ]:
        Path(path).write_text(text.replace(old, new))
        with pytest.raises(NotImplementedError, match=cause):
            fp.write_buckets(ROWS, table)
    assert not data_files()


def test_the_commands_use_pyicebergs_configuration():
    new_table()
    Path("day.csv").write_text("ID,price,day\n7,1.5,2020-01-02\n")
    environment = os.environ | {"PYICEBERG_CATALOG__TEST__URI": "sqlite:///catalog.db"}

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "fastpart", *arguments, "--catalog", "test"],
            env=environment,
            capture_output=True,
            text=True,
        )
        return done.stdout + done.stderr

    assert "wrote 1 row" in run("bucket", "day.csv", "shop.t", "--mode", "append")
    assert run("lookup", "shop.t", "7", "--columns", "price") == "price\n1.50\n"
    assert run("verify", "shop.t").startswith("OK: 1 row") and run("verify", "shop.none").startswith(
        "Error: "
    )
