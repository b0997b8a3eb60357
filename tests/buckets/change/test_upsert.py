from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from tests.buckets.change.rows import EVENTS, create, events, find, in_order, list_all_files, read
from tests.buckets.table_kinds import Tables, run_once_at
from tests.io.stores import memory_store, s3_client
from tests.lineage.clusters import two_workers

ON = ["user", "id"]
IS_DELETE = pc.field("op") == "D"


def test_rows_are_replaced_added_moved_and_deleted(tables):
    table = create(tables)
    feed = events(
        (1, 1, 6, "new", 1),
        (2, 2, 6, "moved", 9),
        (None, 60, 6, "no user", 0),
        (77, 77, 6, "added", 0),
        (3, 3, None, None, None),
        (78, 78, 6, "", 0),
        op=["U", None, "U", "I", "D", "D"],
    )
    assert fp.upsert(feed, table, ON, delete_where=IS_DELETE) == fp.RowChanges(
        inserted=1, updated=3, deleted=1
    )
    untouched = EVENTS.filter(~pc.field("id").isin([1, 2, 3, 60]))
    expected = in_order(pa.concat_tables([untouched, feed.drop_columns("op").slice(0, 4)]))
    assert read(table) == in_order(tables.read_without_fastpart(table)) == expected
    assert fp.verify_buckets(table).ok and fp.open_table(table).schema.names == EVENTS.column_names


def test_all_stored_rows_with_the_same_values_give_way_to_one(tables):
    table = create(tables)
    assert fp.upsert(events((3, 100, 1, "only", 0)), table, "user") == fp.RowChanges(updated=1, deleted=5)
    assert fp.open_table(table).lookup([3])["note"].to_pylist() == ["only"]


@pytest.mark.parametrize(
    ("feed", "note"),
    [
        ([(6, "a", "U"), (8, "b", "U"), (7, "c", "U")], "b"),
        ([(8, "a", "U"), (8, "b", "U")], "b"),
        ([(4, "a", "U")], "old"),
        ([(5, "a", "U")], "a"),
        ([(4, "a", "D")], "old"),
        ([(6, "a", "U"), (7, "b", "D")], None),
        ([(7, "a", "U"), (6, "b", "D")], "a"),
    ],
)
def test_the_latest_row_wins(tables, feed, note):
    table = create(tables)
    source = events(*((1, 1, seen, text, 0) for seen, text, _ in feed), op=[op for *_, op in feed])
    fp.upsert(source, table, ON, latest_by="seen", delete_where=IS_DELETE)
    assert [row[3] for row in find(table, 1)] == ([] if note is None else [note])


def test_a_source_row_beats_a_stored_null_but_not_one_newer_row_of_several(tables):
    table = create(tables)
    fp.write_buckets(events((1, 1, 9, "newer", 2)), table, mode="append")
    changes = fp.upsert(events((None, 60, -1, "new", 0), (1, 1, 7, "new", 0)), table, ON, latest_by="seen")
    assert changes == fp.RowChanges(updated=1)
    assert [row[3] for row in find(table, 60) + find(table, 1)] == ["new", "old", "newer"]


def test_columns_that_only_steer_are_not_stored_but_new_ones_are(tables):
    table = create(tables)
    feed = events((1, 1, 0, "a", 0), (1, 1, 0, "b", 0), op=["U", "U"], offset=[2, 1], coupon=["x", "y"])
    with pytest.raises(ValueError, match="add_columns"):
        fp.upsert(feed, table, ON, latest_by="offset", delete_where=IS_DELETE)
    fp.upsert(feed, table, ON, latest_by="offset", delete_where=IS_DELETE, add_columns=True)
    rows = fp.open_table(table).lookup([1]).sort_by("id")
    assert set(rows.column_names) == {*EVENTS.column_names, "coupon"}
    assert rows["coupon"].to_pylist() == ["x"] + [None] * 5 and fp.verify_buckets(table).ok


def test_one_of_several_files_may_lack_columns_only_if_it_deletes(tables):
    table = create(tables)
    before = read(table)
    pq.write_table(events((1, 1, 6, "new", 1), op=["U"]), "changes.parquet")
    for name, op in [("updates", "U"), ("deletes", "D")]:
        pq.write_table(pa.table({"user": [2], "id": [2], "op": [op]}), f"{name}.parquet")
    with pytest.raises(ValueError, match=r"updates\.parquet lacks the table's column"):
        fp.upsert(["changes.parquet", "updates.parquet"], table, ON, delete_where=IS_DELETE)
    assert read(table) == before
    changes = fp.upsert(["changes.parquet", "deletes.parquet"], table, ON, delete_where=IS_DELETE)
    assert changes == fp.RowChanges(updated=1, deleted=1)


def test_a_source_that_only_deletes_may_lack_columns(tables):
    table = create(tables)
    assert (
        fp.upsert({"USER": [1, 2], "id": [1, 2], "op": ["D", "D"]}, table, ON, delete_where=IS_DELETE).deleted
        == 2
    )
    assert len(read(table)) == 59


@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        (events((1, 1, 1, "a", 0), (1, 1, 2, "b", 0)), {}, r"user=1, id=1: .*note=a.* and .*note=b"),
        (events((1, 1, 1, "a", 0)), {"on": "id"}, "bucket key 'user'"),
        (events((1, 1, 1, "a", 0)), {"on": ["user", "other"]}, "other"),
        (events((1, 1, None, "a", 0)), {"latest_by": "seen"}, "'seen' is null"),
        (events((1, 1, 1, "a", 0)), {"latest_by": "other"}, "other"),
        (events((1, 1, 1, "a", 0)).drop_columns("note"), {}, "lacks the table's column 'note'"),
        (
            events((1, 1, 1, "a", 0)).drop_columns("note"),
            {"add_columns": True},
            "lacks the table's column 'note'",
        ),
        (
            {"user": [1, 2], "id": [1, 2], "op": ["D", "U"]},
            {"delete_where": IS_DELETE},
            "lacks the table's column",
        ),
        ({"user": [1], "id": [1], "seen": ["x"], "note": [""], "day": [0]}, {}, "seen"),
        (events((1, 1, 1, "a", 0)), {"delete_where": IS_DELETE}, "op"),
    ],
)
def test_bad_input_changes_nothing(tables, source, options, error):
    table = create(tables)
    before = list_all_files()
    with pytest.raises((ValueError, TypeError), match=error):
        fp.upsert(source, table, **{"on": ON} | options)
    assert list_all_files() == before and read(table) == in_order(EVENTS)


def test_a_missing_struct_field_would_erase_a_value_too(tables):
    table = tables.create(pa.table({"id": [1], "place": [{"x": 1, "y": 2}]}))
    with pytest.raises(ValueError, match=r"lacks the table's column 'place\.y'"):
        fp.upsert({"id": [1], "place": [{"x": 5}]}, table, "id")


def test_a_csv_feed_takes_the_tables_types(tables):
    table = create(tables)
    Path("feed.csv").write_text(
        "OP;Note;Day;ID;User;Seen;lsn\r\nU;a;1;1;1;6;9\r\nU;b;1;1;1;6;10\r\nD;;;2;2;;11\r\n"
    )
    options = {"latest_by": "lsn", "delete_where": pc.field("OP") == "D"}
    with pytest.raises(fp.AmbiguousKeyError, match="lsn"):
        fp.upsert("feed.csv", table, ON, **options)
    assert fp.upsert("feed.csv", table, ON, types={"lsn": "bigint"}, **options) == fp.RowChanges(
        updated=1, deleted=1
    )
    assert find(table, 1) == [(1, 1, 6, "b", 1)]


@pytest.mark.parametrize("scheme", ["spark-sql", "hive-v1"])
def test_floats_match_as_in_a_join(scheme):
    fp.write_buckets({"key": [0.0, float("nan"), 1.0], "n": [1, 2, 3]}, "t", "key", 7, scheme=scheme)
    assert fp.upsert({"key": [-0.0, float("nan")], "n": [4, 5]}, "t", "key") == fp.RowChanges(updated=2)
    assert sorted(fp.Dataset.read("t").collect()["n"].to_pylist()) == [3, 4, 5]
    assert fp.delete("t", [0.0]).deleted == 1


def test_an_empty_text_matches_the_null_that_its_folder_holds():
    fp.write_buckets({"id": [1], "n": [1], "shop": [""]}, "t", "id", 2, partition_by="shop")
    assert fp.upsert({"id": [1], "n": [2], "shop": [""]}, "t", ["id", "shop"]) == fp.RowChanges(updated=1)


def test_a_source_larger_than_memory(tables):
    random = np.random.default_rng(0)
    table = tables.create(pa.table({"id": range(0, 200_000, 2), "n": np.full(100_000, 100_000)}), count=2)
    ids = random.integers(0, 200_000, 200_000)
    feed = pa.table({"id": ids, "n": range(200_000)})
    fp.upsert(feed.to_reader(10_000), table, "id", latest_by="n", memory_limit="2MB")
    expected = np.where(np.arange(200_000) % 2, -1, 100_000)
    np.maximum.at(expected, ids, feed["n"].to_numpy())
    rows = fp.Dataset.read(table).collect().sort_by("id")
    assert np.array_equal(rows["id"], np.flatnonzero(expected >= 0)) and np.array_equal(
        rows["n"], expected[expected >= 0]
    )
    assert fp.verify_buckets(table).ok


def test_of_tied_rows_the_later_wins_however_the_source_is_cut(tables):
    table = tables.create(pa.table({"id": [0], "n": [0]}), count=2)
    Path("feed").mkdir()
    feed = pa.table({"id": np.arange(120_000) % 1000, "n": range(120_000), "at": np.zeros(120_000, np.int8)})
    fp.Dataset.from_table(feed, 12).write("feed")
    fp.upsert("feed", table, "id", latest_by="at", memory_limit="1MB")
    assert sorted(fp.Dataset.read(table).collect()["n"].to_pylist()) == list(range(119_000, 120_000))


def test_a_table_can_be_corrected_from_itself(tables):
    table = create(tables)
    corrected = fp.Dataset.read(table).filter(pc.field("user") == 3).with_columns(seen=pc.field("seen") + 1)
    assert fp.upsert(corrected, table, ON).updated == 6
    assert fp.open_table(table).lookup([3])["seen"].to_pylist() == [6] * 6


def test_a_source_that_was_read_before_a_rivals_delete_brings_no_row_back(tables):
    table = create(tables)
    stale = fp.Dataset.read(table)
    fp.delete(tables.for_rival(table), [3])
    with pytest.raises(fp.FileChangedError):
        fp.upsert(stale, table, ON)
    assert len(read(tables.for_rival(table))) == 55


@pytest.mark.parametrize("is_stream", [False, True])
def test_two_upserts_of_a_new_key_leave_one_row(tables, is_stream):
    table, ours = create(tables), events((77, 77, 1, "ours", 0))
    rival = run_once_at(
        "Rewriting", lambda: fp.upsert(events((77, 77, 1, "rival's", 1)), tables.for_rival(table), ON)
    )
    if is_stream:
        with pytest.raises(fp.WriteConflictError, match="run this again"):
            fp.upsert(ours.to_reader(), table, ON, progress=rival)
    else:
        assert fp.upsert(ours, table, ON, progress=rival) == fp.RowChanges(updated=1)
    assert [row[3] for row in find(tables.for_rival(table), 77)] == ["rival's" if is_stream else "ours"]


def test_writers_side_by_side_leave_one_row_for_each_key(tables):
    table = create(tables)

    def work(writer):
        own = tables.for_rival(table)
        for turn in range(2):
            fp.upsert(
                events((1, 1, 10 * turn + writer, "", turn), (1, 100 + writer, turn, "", 0)),
                own,
                ON,
                latest_by="seen",
            )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    rows = fp.open_table(tables.for_rival(table)).lookup([1]).sort_by("id")
    assert rows["id"].to_pylist() == [1, 11, 21, 31, 41, 51, 100, 101, 102] and rows["seen"][0].as_py() == 12


@pytest.mark.parametrize("place", ["s3", "fsspec"])
def test_on_a_store(place, request):
    path, filesystem = "t", memory_store()
    if place == "s3":
        s3 = request.getfixturevalue("s3")
        path, filesystem = s3.new_folder(), s3_client(s3.port)
    fp.write_buckets(EVENTS, path, "user", 2, partition_by="day", filesystem=filesystem)
    change_and_check(path, {"filesystem": filesystem}, {})


def test_on_a_cluster(tmp_path):
    with two_workers(tmp_path) as client:
        change_and_check(create(Tables("spark-sql"), engine=client), {}, {"engine": client})
        table = create(Tables("iceberg"), EVENTS.slice(0, 30))
        fp.write_buckets(EVENTS.slice(30).to_reader(), table, mode="append", engine=client)
        change_and_check(table, {}, {"engine": client})
    assert not list(Path().rglob("*.arrow")) and len(table.scan().to_arrow()) == 58


def change_and_check(table, store, engine):
    feed = events((1, 1, 6, "new", 2), (77, 77, 6, "new", 0))
    assert fp.upsert(feed.to_reader(), table, ON, **store, **engine) == fp.RowChanges(inserted=1, updated=1)
    assert fp.delete(table, [2], where=pc.field("day") > 0, **store, **engine).deleted == 4
    found = fp.verify_buckets(table, **store)
    assert found.ok and found.num_rows == 58
    assert fp.open_table(table, **store).lookup([1, 77])["note"].to_pylist().count("new") == 2


def test_a_column_is_added_even_if_no_row_changes(tables):
    table = create(tables)
    assert (
        fp.upsert(events((1, 1, 0, "older", 0), coupon=["x"]), table, ON, latest_by="seen", add_columns=True)
        == fp.RowChanges()
    )
    assert "coupon" in fp.open_table(table).schema.names and read(table) == in_order(EVENTS)
