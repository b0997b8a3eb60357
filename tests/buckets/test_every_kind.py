"""What holds for every kind of table: Spark's layout, Hive's and Iceberg."""

import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.layouts.resolve import resolve_table
from fastpart.layouts.table import TableHandle

ROWS = pa.table({"id": [n % 50 for n in range(300)] + [None], "row": range(301)})
MORE = pa.table({"id": [7, 1000], "row": [1000, 1001]})


def in_order(rows):
    return rows.sort_by("row").to_pylist()


def read(table):
    return in_order(fp.Dataset.read(table).collect())


def list_all_files():
    return sorted(Path().rglob("*.parquet"))


def test_a_table_says_what_it_is(tables):
    table = tables.create(ROWS)
    opened = fp.open_table(table)
    assert isinstance(resolve_table(table), TableHandle)
    assert opened.schema.equals(ROWS.schema) and opened.partitioner.num_partitions == 4
    layout = opened.layout
    assert (layout.by, layout.num_buckets, layout.sort_by, layout.scheme) == (["id"], 4, ["id"], tables.kind)
    assert layout.columns == {"id": "bigint", "row": "bigint"}


@pytest.mark.parametrize("memory_limit", [None, "1MB"])
def test_each_file_is_one_sorted_bucket(tables, memory_limit):
    table = tables.create(ROWS, memory_limit=memory_limit)
    assert in_order(tables.read_without_fastpart(table)) == read(table) == in_order(ROWS)
    partitioner, buckets = fp.open_table(table).partitioner, []
    for path in tables.list_files(table):
        keys = pq.ParquetFile(path).read()["id"]
        assert keys.to_pylist() == sorted(keys.to_pylist(), key=lambda key: (key is not None, key))
        buckets += set(partitioner.assign(keys).tolist())
    assert len(buckets) == len(set(buckets)) >= 4


def test_a_write_reports_the_files_that_it_added(tables):
    table = tables.create(ROWS)
    before = tables.list_files(table)
    written = fp.write_buckets(MORE, table, mode="append")
    added = set(tables.list_files(table)).difference(before)
    assert {Path(file.name).name for file in written.files} == {path.name for path in added}
    assert (written.num_rows, written.size) == (2, sum(path.stat().st_size for path in added))


def test_modes(tables):
    table = tables.create(ROWS)
    with pytest.raises(FileExistsError):
        fp.write_buckets(MORE, table)
    fp.write_buckets(MORE, table, mode="append")
    assert read(table) == in_order(pa.concat_tables([ROWS, MORE]))
    fp.write_buckets(MORE, table, mode="overwrite")
    assert read(table) == in_order(tables.read_without_fastpart(table)) == in_order(MORE)
    fp.write_buckets(MORE.slice(0, 0), table, mode="overwrite")
    assert read(table) == [] and fp.verify_buckets(table).ok


def test_an_append_takes_the_tables_names_order_and_types(tables):
    table = tables.create(ROWS)
    Path("day.csv").write_text("ROW,Id\n1000,7\n")
    fp.write_buckets("day.csv", table, mode="append")
    fp.write_buckets(
        {"row": pa.array([1001], pa.int16()), "ID": pa.array([1000], pa.int32())}, table, mode="append"
    )
    assert in_order(tables.read_without_fastpart(table)) == in_order(pa.concat_tables([ROWS, MORE]))
    assert fp.verify_buckets(table).num_rows == 303


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ({"id": [1], "row": [1], "other": [2]}, {}, "other"),
        ({"id": [1], "row": ["x"]}, {}, "row"),
        ({"id": [1.5], "row": [1]}, {}, "id"),
        (MORE, {"num_buckets": 5}, "num_buckets is 4"),
        (MORE, {"by": "row"}, "by is"),
        (MORE, {"compression": "zip"}, "compression"),
    ],
)
def test_a_refused_write_changes_nothing(tables, source, options, cause):
    table = tables.create(ROWS)
    before = list_all_files()
    with pytest.raises((ValueError, TypeError), match=cause):
        fp.write_buckets(source, table, mode="append", **options)
    assert list_all_files() == before and read(table) == in_order(ROWS)


def test_a_write_that_fails_midway_leaves_no_file(tables):
    table = tables.create(ROWS)
    before = list_all_files()

    def fail_once_files_are_written(step, share):
        if step == "Writing" and share > 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fp.write_buckets(ROWS, table, mode="overwrite", progress=fail_once_files_are_written)
    assert list_all_files() == before and read(table) == in_order(ROWS)


def test_a_failed_export_does_not_empty_a_table(tables):
    table = tables.create(ROWS)
    Path("empty.csv").touch()
    with pytest.raises(ValueError, match="no bytes"):
        fp.write_buckets("empty.csv", table, mode="overwrite")
    assert read(table) == in_order(ROWS)


def test_a_look_up_finds_the_rows_of_its_keys(tables):
    table = tables.create(ROWS)
    fp.write_buckets(MORE, table, mode="append")
    opened, rows = fp.open_table(table), pa.concat_tables([ROWS, MORE])
    for keys in [], [7], ["7", "1000", "-1"], [None], list(range(60)):
        wanted = pc.is_in(rows["id"], pa.array(keys).cast(pa.int64()))
        assert in_order(opened.lookup(keys)) == in_order(rows.filter(wanted))
    assert opened.lookup([1000], "row").to_pydict() == {"row": [1001]}


def test_an_open_table_keeps_its_state(tables):
    table = tables.create(ROWS)
    opened = fp.open_table(table)
    fp.write_buckets(MORE, table, mode="append")
    assert opened.dataset().count() == 301 and fp.open_table(table).dataset().count() == 303


def test_a_join_needs_no_shuffle(tables):
    left = fp.Dataset.read(tables.create(ROWS))
    right = fp.Dataset.read(tables.create(pa.table({"id": [7, 8, 99], "name": ["a", "b", "c"]}), name="u"))
    joined = left.join(right, "id")
    assert len(joined.stages()) == 1
    assert sorted(joined.collect()["name"].to_pylist()) == ["a"] * 6 + ["b"] * 6


def test_a_table_is_a_source_for_another(tables):
    fp.write_buckets(tables.create(ROWS), "copy", "row", 2)
    assert read("copy") == in_order(ROWS)


@pytest.mark.parametrize("call", [fp.open_table, fp.verify_buckets])
def test_a_column_that_the_table_lacks_is_named(tables, call):
    with pytest.raises(ValueError, match="nothing"):
        call(tables.create(ROWS), "nothing")


def find_two_full_files(tables, table):
    return [path for path in tables.list_files(table) if pq.ParquetFile(path).metadata.num_rows > 10][:2]


def test_a_misplaced_row_is_reported_by_verify_and_stops_a_read(tables):
    table = tables.create(ROWS)
    first, second = find_two_full_files(tables, table)
    own, other = pq.ParquetFile(first).read(), pq.ParquetFile(second).read()
    pq.write_table(pa.concat_tables([own, other.slice(len(other) - 1)]), first)
    found = fp.verify_buckets(table)
    (problem,) = [problem for problem in found.problems if problem.kind == "misplaced"]
    assert problem.file.endswith(first.name) and found.misplaced_rows == 1
    assert problem.message.startswith(f"1 of {len(own) + 1} rows are misplaced; row {len(own)} ")
    with pytest.raises(fp.BrokenTableError, match=first.name):
        fp.Dataset.read(table).collect()


@pytest.mark.parametrize("row_group_size", [1, 1000])
def test_an_unsorted_row_is_reported_by_verify_and_stops_a_read(tables, row_group_size):
    table = tables.create(ROWS)
    path, _ = find_two_full_files(tables, table)
    rows = pq.ParquetFile(path).read()
    pq.write_table(pa.concat_tables([rows.slice(1), rows.slice(0, 1)]), path, row_group_size=row_group_size)
    problems = [(problem.kind, problem.message) for problem in fp.verify_buckets(table).problems]
    assert problems == [("order", f"row {len(rows) - 1} breaks the order by id")]
    with pytest.raises(fp.BrokenTableError, match="not sorted by id"):
        fp.Dataset.read(table).collect()


def test_a_damaged_file_is_reported_by_verify_and_stops_a_read(tables):
    table = tables.create(ROWS)
    path, _ = find_two_full_files(tables, table)
    path.write_bytes(b"x" * path.stat().st_size)
    assert [problem.kind for problem in fp.verify_buckets(table).problems] == ["unreadable"]
    with pytest.raises(ValueError, match=path.name):
        fp.Dataset.read(table).collect()


def test_a_table_can_be_merged_into_one_file_a_bucket(tables):
    table = tables.create(ROWS)
    num_files = len(tables.list_files(table))
    fp.write_buckets(MORE, table, mode="append")
    assert fp.compact(table, dry_run=True).files_after == fp.compact(table).files_after == num_files
    assert len(tables.list_files(table)) == num_files and fp.verify_buckets(table).ok
    assert read(table) == in_order(pa.concat_tables([ROWS, MORE]))


def test_progress_and_the_log_follow_a_write_and_a_verification(tables, caplog):
    shares = {}
    with caplog.at_level(logging.DEBUG, "fastpart"):
        table = tables.create(ROWS, progress=shares.__setitem__)
        fp.verify_buckets(table, progress=shares.__setitem__)
    assert shares["Writing"] == shares["Checking"] == pytest.approx(1)
    assert "in mode 'error'" in caplog.text and "checking the rows of" in caplog.text
