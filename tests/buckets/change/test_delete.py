from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from tests.buckets.change.rows import EVENTS, create, events, find, in_order, list_all_files, read
from tests.buckets.table_kinds import run_once_at

USER = pc.field("user")


@pytest.mark.parametrize(
    ("keys", "where", "goes"),
    [
        ([3, 99], None, USER == 3),
        (["3", "4"], None, USER.isin([3, 4])),
        (iter([]), None, pc.scalar(False)),
        ([], pc.scalar(True), pc.scalar(False)),
        ([None], None, USER.is_null()),
        (None, pc.field("day") == 1, pc.field("day") == 1),
        (None, pc.field("seen") < 9, USER.is_valid()),
        (None, pc.field(1) < 7, pc.field("id") < 7),
        ([3, 4], pc.field("id") > 20, USER.isin([3, 4]) & (pc.field("id") > 20)),
        (None, pc.scalar(True), pc.scalar(True)),
    ],
)
def test_the_rows_that_are_named_go(tables, keys, where, goes):
    table = create(tables)
    gone = in_order(EVENTS.filter(goes))
    assert fp.delete(table, keys, where=where) == fp.RowChanges(deleted=len(gone))
    assert read(table) == [row for row in in_order(EVENTS) if row not in gone]
    assert fp.verify_buckets(table).ok
    assert all(pq.read_metadata(path).num_rows for path in tables.list_files(table))


def test_only_the_keys_bucket_is_read_and_only_files_with_a_match_change(tables):
    table = create(tables)
    holding = {
        path for path in tables.list_files(table) if 13 in pq.ParquetFile(path).read()["id"].to_pylist()
    }
    partitioner = fp.open_table(table).partitioner
    for path in tables.list_files(table):
        user = pq.ParquetFile(path).read()["user"][-1:]
        if partitioner.assign(user)[0] != partitioner.assign(pa.array([3]))[0]:
            path.write_bytes(b"x" * path.stat().st_size)
    before = set(tables.list_files(table))
    assert fp.delete(table, [3], where=pc.field("id") == 13).deleted == 1
    assert before - set(tables.list_files(table)) == holding


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({}, "keys=, where="),
        ({"keys": [1.5]}, "user"),
        ({"where": pc.field("no") == 1}, "no"),
        ({"where": USER + 1}, "true or false"),
    ],
)
def test_bad_input_changes_nothing(tables, arguments, error):
    table = create(tables)
    before = list_all_files()
    with pytest.raises((ValueError, TypeError), match=error):
        fp.delete(table, **arguments)
    assert list_all_files() == before


def test_positions_hold_across_row_groups_and_batches(tables):
    rows = pa.table({"id": range(150_000), "text": [f"row {n}" for n in range(150_000)]})
    table, keys = tables.create(rows, count=1, memory_limit="2MB"), [0, 70_001, 70_002, 149_999]
    assert pq.read_metadata(tables.list_files(table)[0]).num_row_groups > 3
    assert fp.delete(table, keys, memory_limit="2MB").deleted == 4
    assert fp.Dataset.read(table).collect() == rows.filter(~pc.field("id").isin(keys))


@pytest.mark.parametrize(
    ("rival", "ids_left"),
    [
        (
            lambda table: fp.write_buckets(
                events((3, 100, 1, "", 0), (4, 101, 1, "", 0)), table, mode="append"
            ),
            {101},
        ),
        (lambda table: fp.upsert(events((3, 3, 9, "", 2), (4, 101, 1, "", 0)), table, ["user", "id"]), {101}),
        (
            lambda table: (
                fp.write_buckets(events((13, 101, 1, "", 0)), table, mode="append"),
                fp.compact(table),
            ),
            {101},
        ),
        (lambda table: fp.delete(table, where=pc.field("id") < 30), None),
    ],
    ids=["append", "upsert", "compact", "delete"],
)
def test_a_rival_neither_saves_a_row_nor_loses_one(tables, rival, ids_left):
    table = create(tables)
    fp.delete(table, [3], progress=run_once_at("Rewriting", lambda: rival(tables.for_rival(table))))
    expected = {n for n in range(61) if n % 10 != 3}
    expected = {n for n in expected if n >= 30} if ids_left is None else expected | ids_left
    assert sorted(row["id"] for row in read(table)) == sorted(expected)


def test_a_rivals_other_rows_cause_no_second_attempt(tables, caplog):
    table = create(tables)
    others = events(*((user, 100 + user, 1, "", 0) for user in range(4, 40)))
    append = run_once_at(
        "Rewriting", lambda: fp.write_buckets(others, tables.for_rival(table), mode="append")
    )
    with caplog.at_level("DEBUG", "fastpart"):
        assert fp.delete(table, [3], progress=append).deleted == 6
    assert "starting again" not in caplog.text and find(table, 104)


def test_a_rewritten_file_keeps_what_the_manifest_lacks_and_how_it_was_written():
    fp.write_buckets({"id": [1]}, "t", "id", 1)
    (path,) = Path("t").glob("*.parquet")
    stored = pa.table({"id": [1, 2], "at": pa.array([0, 1], pa.timestamp("us"))})
    pq.write_table(stored, path, compression="zstd", use_deprecated_int96_timestamps=True, store_schema=False)
    assert fp.delete("t", [1]).deleted == 1
    (file,) = (pq.ParquetFile(path, coerce_int96_timestamp_unit="us") for path in Path("t").glob("*.parquet"))
    chunk = file.metadata.row_group(0).column(1)
    assert (file.read(), chunk.compression, chunk.physical_type) == (stored.slice(1), "ZSTD", "INT96")


def test_a_partition_folder_limits_the_delete():
    fp.write_buckets(EVENTS, "t", "user", 4, partition_by="day")
    assert fp.delete("t/day=1", [3]).deleted == 2
    assert {row["day"] for row in read("t") if row["user"] == 3} == {0, 2}


def test_a_folder_without_a_manifest_is_refused():
    fp.Dataset.from_table(EVENTS).write("plain")
    for path in "plain", "missing":
        with pytest.raises(ValueError, match=r"no _fastpart\.json"):
            fp.delete(path, [1])
    assert not Path("missing").exists()


@pytest.mark.parametrize("scheme", ["spark-sql", "hive-v2"])
def test_row_groups_that_lose_no_row_are_copied(scheme, caplog):
    ids = np.arange(200_000)
    prices = np.where(ids % 1000 == 1, np.nan, ids)
    rows = pa.table({"id": ids, "price": prices, "note": [f"note {number % 50}" for number in ids]})
    fp.write_buckets(rows, "prices", "id", 1, "id", scheme=scheme)
    with caplog.at_level("DEBUG", "fastpart.io.copying"):
        assert fp.delete("prices", [0, 199_998]).deleted == 2
    assert "copying" in caplog.messages[0]
    found, is_kept = fp.Dataset.read("prices").collect(), ~np.isin(ids, [0, 199_998])
    assert found.drop("price") == rows.drop("price").filter(is_kept)
    assert np.array_equal(found["price"], prices[is_kept], equal_nan=True)
    assert fp.verify_buckets("prices").ok


def test_small_files_that_are_searched_together_lose_their_own_rows(tables):
    table = create(tables)
    for _ in range(3):
        fp.write_buckets(EVENTS, table, mode="append")
    goes = pc.field("id").isin([2, 11, 23])
    assert fp.delete(table, where=goes).deleted == 4 * 3
    assert read(table) == in_order(pa.concat_tables([EVENTS.filter(~goes)] * 4))
