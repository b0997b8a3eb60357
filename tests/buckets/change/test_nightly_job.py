"""The rest of a nightly job, on every kind of table: overwriting days, adding columns, compacting and describing."""

import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli
from tests.buckets.change.rows import EVENTS, create, events, find, in_order, read
from tests.buckets.table_kinds import run_once_at


def correct_day_one(table, **options):
    rows = fp.Dataset.read(table).filter((pc.field("day") == 1) & (pc.field("user") < 2))
    return fp.write_buckets(rows, table, mode="overwrite_partitions", **options)


CORRECTED = EVENTS.filter((pc.field("day") != 1) | (pc.field("user") < 2))


def test_a_day_is_overwritten_with_all_its_buckets(tables):
    table, new = create(tables), events((1, 100, 1, "new", 1))
    fp.write_buckets(new, table, mode="overwrite_partitions")
    assert read(table) == in_order(pa.concat_tables([EVENTS.filter(pc.field("day") != 1), new]))
    fp.write_buckets(new.slice(0, 0), table, mode="overwrite_partitions")
    assert find(table, 100)


def test_a_day_is_corrected_from_the_table_itself_beside_a_rivals_other_day(tables):
    table, other_day = create(tables), events((1, 100, 1, "rival's", 2))
    correct_day_one(
        table,
        progress=run_once_at(
            "Writing", lambda: fp.write_buckets(other_day, tables.for_rival(table), mode="append")
        ),
    )
    assert read(table) == in_order(pa.concat_tables([CORRECTED, other_day]))


@pytest.mark.parametrize(
    "rival",
    [
        lambda table: fp.write_buckets(events((5, 100, 1, "", 1)), table, mode="append"),
        lambda table: fp.delete(table, [1]),
    ],
    ids=["append", "delete"],
)
def test_a_correction_fails_if_a_rival_changes_its_day(tables, rival):
    table, after_rival = create(tables), []

    def act():
        rival(tables.for_rival(table))
        after_rival.extend(read(tables.for_rival(table)))

    with pytest.raises(fp.WriteConflictError):
        correct_day_one(table, progress=run_once_at("Writing", act))
    assert read(tables.for_rival(table)) == after_rival


def test_columns_and_struct_fields_are_added(tables, recwarn):
    table = tables.create(pa.table({"id": [1], "place": [{"x": 1}]}))
    wider = {
        "ID": [2],
        "place": [{"y": "a", "X": 2}],
        "small": pa.array([3], pa.int8()),
        "at": pa.array([0], pa.timestamp("ns")),
    }
    assert fp.write_buckets(wider, table, mode="append", add_columns=True).added_columns == [
        "small",
        "at",
        "place.y",
    ]
    rows = fp.Dataset.read(table).collect().sort_by("id")
    assert rows["place"].to_pylist() == [{"x": 1, "y": None}, {"x": 2, "y": "a"}] and rows[
        "small"
    ].to_pylist() == [None, 3]
    assert rows.schema.field("at").type == pa.timestamp("us") and fp.verify_buckets(table).ok


def test_a_failed_write_adds_no_column(tables):
    table = tables.create(pa.table({"id": [1]}))
    with pytest.raises(ValueError, match="id"):
        fp.write_buckets(pa.table({"id": ["x"], "more": [1]}), table, mode="append", add_columns=True)
    assert fp.open_table(tables.for_rival(table)).schema.names == ["id"]


def test_a_compaction_keeps_a_rivals_append_and_fails_after_its_delete(tables):
    table, new = create(tables), events((1, 100, 1, "", 1))
    fp.write_buckets(EVENTS, table, mode="append")
    with pytest.raises(fp.FileChangedError):
        fp.compact(table, progress=run_once_at("Merging", lambda: fp.delete(tables.for_rival(table), [3])))
    fp.compact(
        table,
        progress=run_once_at(
            "Merging", lambda: fp.write_buckets(new, tables.for_rival(table), mode="append")
        ),
    )
    assert len(read(table)) == 2 * 55 + 1 and find(table, 100) and not find(table, 3)


def test_a_description_tells_whether_compaction_would_help(tables):
    table = create(tables)
    fp.write_buckets(EVENTS, table, mode="append")
    opened, files = fp.open_table(table), tables.list_files(table)
    description = opened.describe()
    assert (description.num_rows, description.num_files, description.size) == (
        122,
        len(files),
        sum(path.stat().st_size for path in files),
    )
    assert description.bucket_rows == [len(rows) for rows in opened.dataset().partitions()]
    assert (
        description.needs_compaction and description.files_after_compaction == fp.compact(table).files_after
    )
    assert "would not help" in str(fp.open_table(table).describe())


def test_the_commands(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(cli, arguments)
        return result.output.strip()

    fp.write_buckets(EVENTS, "t", "user", 4, partition_by="day")
    (tmp_path / "keys.txt").write_bytes(b"\xef\xbb\xbfUser\r\n3\r\n\r\n4\r\n")
    (tmp_path / "keys.csv").write_text("why,USER\nasked,5\nno key,\nblank,  \n")
    assert run("delete", "t", "1", "2", "--keys-from", "keys.txt") == "0 rows inserted, 0 updated, 24 deleted"
    assert run("delete", "t", "--keys-from", "keys.csv", "--where", "Day>=1", "--where", "note=old").endswith(
        " 4 deleted"
    )
    assert "give a KEY" in run("delete", "t") and "'x'" in run("delete", "t", "--where", "day=x")
    (tmp_path / "titled.csv").write_text("To erase\nuser\n6\n")
    assert "header" in run("delete", "t", "--keys-from", "titled.csv")
    assert run("delete", "t", "--keys-from", "keys.csv", "--where", "id=60").endswith(" 0 deleted")
    header = "user,id,seen,note,day,op\n"
    (tmp_path / "a.csv").write_text(header + "6,6,7,a,0,U\n7,7,7,,,D\n")
    (tmp_path / "b.csv").write_text(header + "6,6,6,b,0,U\n99,99,1,c,0,I\n")
    feed = ["upsert", "a.csv", "b.csv", "t", "--on", "user", "--on", "id", "--delete-where", "OP=D"]
    assert "--latest-by" in run(*feed)
    assert run(*feed, "--latest-by", "seen") == "1 row inserted, 1 updated, 1 deleted"
    assert find("t", 6) == [(6, 6, 7, "a", 0)]
    assert sum(json.loads(run("info", "t", "--json"))["bucket_rows"]) == 33 and "33 rows in" in run(
        "info", "t"
    )
