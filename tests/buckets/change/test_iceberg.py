"""What only Iceberg has: snapshots, specs that change, delete files and statistics in manifests."""

import datetime as dt
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyiceberg.transforms import (
    BucketTransform,
    DayTransform,
    HourTransform,
    IdentityTransform,
    MonthTransform,
    TruncateTransform,
    YearTransform,
)

import fastpart as fp
from tests.buckets.change.rows import EVENTS, create, events, find, in_order, read
from tests.buckets.iceberg_tables import ROWS, new_table
from tests.buckets.table_kinds import Tables, run_once_at
from tests.buckets.test_iceberg_metadata import delete_rows, entries, local

ICEBERG = Tables("iceberg")
ON = ["user", "id"]


@pytest.mark.parametrize("version", ["1", "2"])
def test_each_job_is_one_snapshot_that_pyiceberg_reads(version):
    table = new_table("user", EVENTS, **{"format-version": version})
    for _ in range(2):
        fp.write_buckets(EVENTS, table, mode="append")
    fp.compact(table)
    fp.delete(table, [3])
    fp.upsert(events((1, 1, 6, "new", 0), coupon=["x"]), table, ON, add_columns=True)
    fp.delete(table, [99])
    fp.compact(table, target_size=1)
    assert [snapshot.summary.operation.value for snapshot in table.snapshots()] == [
        "append",
        "append",
        "replace",
        "overwrite",
        "overwrite",
    ]
    assert in_order(ICEBERG.for_rival(table).scan().to_arrow()) == read(table) and len(read(table)) == 109


def test_a_stale_table_object_changes_the_newest_snapshot():
    table = create(ICEBERG)
    fp.write_buckets(events((3, 100, 1, "", 0)), ICEBERG.for_rival(table), mode="append")
    assert fp.delete(table, [3]).deleted == 7


@pytest.mark.parametrize("bucketed_at_first", [False, True])
def test_files_of_another_spec_or_of_none_are_all_searched(bucketed_at_first):
    table = new_table("user" if bucketed_at_first else None, EVENTS)
    fp.write_buckets(EVENTS, table)
    if bucketed_at_first:
        table.update_spec().remove_field("user_bucket_4").add_field("user", BucketTransform(3)).commit()
    assert fp.upsert(events((1, 1, 6, "new", 0), (77, 77, 1, "", 0)), table, ON) == fp.RowChanges(
        inserted=1, updated=1
    )
    assert fp.delete(table, [2] if bucketed_at_first else None, where=pc.field("user") == 2).deleted == 6
    fp.compact(table)
    assert (
        find(table, 1) == [(1, 1, 6, "new", 0)]
        and fp.verify_buckets(table).num_rows == 56
        and fp.verify_buckets(table).ok
    )


def test_partitions_of_an_older_spec_are_not_guessed_at():
    table = new_table("user", EVENTS)
    fp.write_buckets(EVENTS, table)
    table.update_spec().add_identity("day").commit()
    with pytest.raises(ValueError, match="older partition spec"):
        fp.write_buckets(events((1, 1, 1, "", 0)), table, mode="overwrite_partitions")
    assert read(table) == in_order(EVENTS)


def test_a_required_column_may_be_null_only_in_a_delete():
    rows = pa.table(
        {"id": [1, 2], "n": [1, 2]}, pa.schema([("id", pa.int64()), pa.field("n", pa.int64(), False)])
    )
    table, feed = ICEBERG.create(rows), {"id": [1], "n": pa.nulls(1, pa.int64()), "gone": [True]}
    with pytest.raises(ValueError, match="'n' has nulls"):
        fp.upsert(feed, table, "id", delete_where=~pc.field("gone"))
    assert fp.upsert(feed, table, "id", delete_where=pc.field("gone")).deleted == 1


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (lambda table: fp.delete(table, [1, 2]).deleted == 1, [0, 3, 5]),
        (
            lambda table: fp.upsert({"id": [1, 3]}, table, "id") == fp.RowChanges(inserted=1, updated=1),
            [0, 1, 2, 3, 5],
        ),
        (lambda table: fp.delete(table, [0, 2, 3, 5]).deleted == 4 and not entries(table), []),
        (
            lambda table: (
                fp.write_buckets({"id": [9]}, table, mode="append") and fp.compact(table).files_after == 1
            ),
            [0, 2, 3, 5, 9],
        ),
    ],
)
def test_rows_that_delete_files_removed_stay_removed(change, left, monkeypatch):
    table = ICEBERG.create(pa.table({"id": range(6)}), count=1)
    delete_rows(table, entries(table)[0], [4, 1, 4], monkeypatch)
    assert change(table)
    assert (
        sorted(fp.Dataset.read(table).collect()["id"].to_pylist())
        == sorted(table.scan().to_arrow()["id"].to_pylist())
        == left
    )


def test_a_rivals_position_delete_is_not_undone(monkeypatch):
    table = ICEBERG.create(pa.table({"id": range(6)}), count=1)
    rival = run_once_at(
        "Rewriting", lambda: delete_rows(ICEBERG.for_rival(table), entries(table)[0], [4], monkeypatch)
    )
    fp.delete(table, [1], progress=rival)
    assert fp.Dataset.read(table).collect()["id"].to_pylist() == [0, 2, 3, 5]


def damage_files_without(table, condition):
    """Reading a file that should have been skipped then fails."""
    damaged = 0
    for entry in entries(table):
        if not len(pq.ParquetFile(local(entry)).read().filter(condition)):
            Path(local(entry)).write_bytes(b"x" * entry.file_size_in_bytes)
            damaged += 1
    assert damaged


@pytest.mark.parametrize("column", ["n", "id", "name", "day", "price", "at"])
def test_files_are_skipped_by_their_bounds(column):
    rows = ROWS.drop_columns("code").slice(0, 10)
    table = new_table(column, rows, count=1)
    for part in rows.slice(0, 5), rows.slice(5), ROWS.drop_columns("code").slice(400):
        fp.write_buckets(part, table, mode="append")
    value = rows[column][7]
    damage_files_without(table, pc.field(column) == value)
    assert fp.Dataset.read(table).filter(pc.field(column) == value).count() == 1
    assert (
        len(fp.open_table(table).lookup(rows[column][7:8]))
        == fp.delete(table, rows[column][7:8]).deleted
        == 1
    )


TIMES = [
    dt.datetime(2020, 1, 1),
    dt.datetime(2021, 12, 31, 23, 59, 59, 999_999),
    dt.datetime(2022, 1, 1),
    None,
]


@pytest.mark.parametrize(
    ("transform", "values"),
    [
        *(
            (transform(), TIMES)
            for transform in (IdentityTransform, YearTransform, MonthTransform, DayTransform, HourTransform)
        ),
        (MonthTransform(), [time and time.date() for time in TIMES]),
        (TruncateTransform(10), [-1, 9, 10, None]),
        (TruncateTransform(2), ["a", "béz", "bf", None]),
        (IdentityTransform(), ["a", "b", "c", None]),
    ],
    ids=str,
)
def test_files_without_bounds_are_skipped_by_their_partition(transform, values):
    rows = pa.table({"value": values, "row": range(4)})
    table = new_table(None, rows, **{"write.metadata.metrics.default": "none"})
    table.update_spec().add_field("value", transform).commit()
    fp.write_buckets(rows, table)
    value = pc.field("value")
    for condition in (
        test(value, bound)
        for bound in rows["value"][:3]
        for test in (pc.less, pc.less_equal, pc.greater_equal, pc.not_equal)
    ):
        assert fp.Dataset.read(table).filter(condition).count() == len(rows.filter(condition))
    damage_files_without(table, value == rows["value"][1])
    assert fp.Dataset.read(table).filter(value == rows["value"][1]).collect()["row"].to_pylist() == [1]
