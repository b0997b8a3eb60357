"""Writes to a table that is there already."""

import datetime as dt
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli


def day(number, first=0, stop=20, **more):
    return pa.table({"id": range(first, stop), "day": [number] * (stop - first), **more})


def pairs(path="t"):
    rows = fp.Dataset.read(path).collect()
    return sorted(zip(rows["day"].to_pylist(), rows["id"].to_pylist(), strict=True))


def files():
    return {str(path): path.stat().st_ino for path in Path("t").rglob("*.parquet")}


@pytest.fixture(autouse=True)
def made(folder):
    fp.write_buckets(pa.concat_tables([day(1), day(2)]), "t", "id", 2, "id", partition_by="day")


def during(step, rival):
    """Return a progress function that lets a rival write once the work is done, but before its commit."""
    waiting = [rival]
    return lambda name, share: name == step and share == 1 and waiting and waiting.pop()()


@pytest.mark.parametrize("flags", [[], ["--infer-types"]])
def test_a_csv_takes_the_tables_layout_and_types(flags):
    row = {"id": 1, "code": "007", "price": Decimal("1.50"), "on": dt.date(2020, 1, 2)}
    fp.write_buckets(pa.Table.from_pylist([row]), "sales", "id", 4, "id", partition_by="on")
    Path("day.csv").write_text("On;Price;ID;code\r\n2020-01-02;1.5;1;007\r\n2020-01-03;2;2;12\r\n")
    done = CliRunner().invoke(cli, ["bucket", "day.csv", "sales", "--mode", "append", *flags])
    assert done.exit_code == 0, done.output
    assert (
        fp.open_table("sales").lookup([1]).to_pylist() == [row, row]
        and fp.verify_buckets("sales").num_rows == 3
    )


def test_casts_lose_nothing_and_guess_nothing():
    fp.write_buckets(
        day(3).cast(pa.schema({"id": pa.int8(), "day": pa.float64()})).to_pandas(), "t", mode="append"
    )
    assert fp.verify_buckets("t").num_rows == 60
    with pytest.raises(ValueError, match=r"1\.5"):
        fp.write_buckets({"id": [1.5], "day": [1]}, "t", mode="append")
    point = pa.struct({"x": pa.int64(), "y": pa.int64()})
    for at, (kind, other, value) in enumerate(
        [
            (pa.timestamp("us", "UTC"), pa.timestamp("us"), 1),
            (point, pa.struct(list(point)[:1]), {"x": 1}),
        ]
    ):
        fp.write_buckets(pa.table({"id": [1], "v": pa.array([value], kind)}), f"u{at}", "id", 1)
        with pytest.raises(ValueError, match="column 'v' is"):
            fp.write_buckets(pa.table({"id": [1], "v": pa.array([value], other)}), f"u{at}", mode="append")
    with pytest.raises(ValueError, match="give num_buckets="):
        fp.write_buckets(day(1), "new", "id", mode="append")


def test_a_day_is_run_again():
    Path("t/day=2").rename("t/DAY=02")  # As another writer may spell it.
    for _ in range(2):
        fp.write_buckets(pa.concat_tables([day(2, 5, 6), day(3, 0, 1)]), "t", mode="overwrite_partitions")
    fp.write_buckets(day(1)[:0], "t", mode="overwrite_partitions")
    assert pairs() == [*((1, at) for at in range(20)), (2, 5), (3, 0)]
    fp.write_buckets(day(1), "flat", "id", 2)
    with pytest.raises(ValueError, match="no partition columns"):
        fp.write_buckets(day(1), "flat", mode="overwrite_partitions")


def test_a_new_column_is_asked_for():
    wider = day(3, 0, 1, note=["a"])
    with pytest.raises(ValueError, match=r"'note'.*add_columns=True"):
        fp.write_buckets(wider, "t", mode="append")
    done = fp.write_buckets(wider, "t", mode="append", add_columns=True)
    assert (
        done.ddl("t")[1] == "ALTER TABLE `t` ADD COLUMNS (`note` string)" and "note" not in done.ddl("t")[0]
    )
    assert not fp.write_buckets(day(4, 0, 1), "t", mode="append", add_columns=True).added_columns
    assert fp.open_table("t").lookup([0]).sort_by("day")["note"].to_pylist() == [None, None, "a", None]


@pytest.mark.filterwarnings("ignore::fastpart.CommitWarning")
@pytest.mark.parametrize(
    "mend",
    [
        lambda: fp.compact("t"),
        lambda: fp.write_buckets(day(3), "t", mode="append", add_columns=True),
        lambda: fp.write_buckets("t", "t", num_buckets=3, mode="replace"),
    ],
)
def test_a_column_that_another_program_added_is_never_dropped(mend):
    old = min(Path("t/day=1").iterdir())
    rows = pq.ParquetFile(old).read()[:1]
    pq.write_table(rows.append_column("extra", pa.array([7], pa.int32())), old.with_name("x" + old.name))
    with pytest.raises(ValueError, match="column 'extra' that the table's manifest lacks"):
        fp.Dataset.read("t").collect()
    assert fp.Dataset.read("t").select("id").count() == 41
    mend()
    assert fp.Dataset.read("t").collect()["extra"].drop_null().to_pylist() == [7]


@pytest.mark.parametrize("mode", ["append", "overwrite", "overwrite_partitions"])
def test_a_table_without_a_manifest_is_verified_first(mode):
    Path("t/_fastpart.json").unlink()
    before = files()
    with pytest.raises(FileExistsError, match="give by=, num_buckets="):
        fp.write_buckets(day(2), "t", mode=mode)
    with pytest.raises(fp.BrokenTableError, match="misplaced"):
        fp.write_buckets(day(2), "t", "id", 4, mode=mode)
    assert files() == before and not Path("t/_fastpart.json").exists()
    done = fp.write_buckets(day(2, 0, 1), "t", "id", 2, "id", mode=mode)
    assert done.layout.columns == {"id": "bigint", "day": "bigint"} and done.layout.partition_by == ["day"]
    assert len(pairs()) == {"append": 41, "overwrite": 1, "overwrite_partitions": 21}[mode]


def test_a_file_that_arrives_after_the_check_stops_an_adoption():
    Path("t/_fastpart.json").unlink()
    rival = during("Writing", lambda: pq.write_table(day(1), "t/day=1/x_00000.parquet"))
    with pytest.raises(FileExistsError, match="x_00000"):
        fp.write_buckets(day(3), "t", "id", 2, mode="append", progress=rival)


@pytest.mark.parametrize(("path", "counts"), [("t", (6, 4)), ("t/day=2", (4, 2)), ("t/day=[2-9]", (4, 2))])
def test_compaction_in_place_leaves_other_files_alone(path, counts):
    fp.write_buckets(day(2), "t", mode="append")
    before, rows = files(), pairs()
    done = fp.compact(
        path, progress=during("Merging", lambda: fp.write_buckets(day(2, 0, 1), "t", mode="append"))
    )
    assert (done.files_before, done.files_after) == counts and pairs() == sorted([*rows, (2, 0)])
    assert {name: at for name, at in before.items() if "day=1" in name}.items() <= files().items()
    assert len(files()) == 5 and fp.verify_buckets("t")


@pytest.mark.filterwarnings("ignore::fastpart.CommitWarning")
@pytest.mark.parametrize("rival", [{"mode": "overwrite_partitions"}, {"mode": "replace", "num_buckets": 3}])
def test_compaction_does_not_bring_back_what_a_rival_removed(rival):
    fp.write_buckets(day(2), "t", mode="append")
    with pytest.raises(OSError, match="another writer"):
        fp.compact("t", progress=during("Merging", lambda: fp.write_buckets(day(2, 0, 1), "t", **rival)))
    assert [pair for pair in pairs() if pair[0] == 2] == [(2, 0)]


def test_a_table_is_replaced_from_itself():
    rows, rival = pairs(), during("Writing", lambda: fp.write_buckets(day(3, 0, 1), "t", mode="append"))
    with pytest.raises(FileExistsError, match="left under the old layout"):
        fp.write_buckets("t", "t", "id", 8, mode="replace", progress=rival)
    with pytest.raises(FileExistsError, match="left under the old layout"):
        fp.write_buckets("t/day=[12]", "t", "id", 8, mode="replace")
    with pytest.warns(fp.CommitWarning):
        done = fp.write_buckets("t", "t", "id", 8, mode="replace")
    assert (done.layout.sort_by, done.layout.partition_by) == (["id"], ["day"]) and pairs() == [*rows, (3, 0)]
    rival = during("Writing", lambda: fp.write_buckets(day(4, 0, 1), "t", mode="append"))
    fp.write_buckets(fp.Dataset.read("t").filter(pc.field("id") == 1), "t", mode="replace", progress=rival)
    assert pairs() == [(1, 1), (2, 1), (4, 0)] and fp.verify_buckets("t").num_buckets == 8
    with pytest.raises(ValueError, match="write elsewhere"):
        fp.write_buckets("t", "t", mode="overwrite")


def test_zoned_timestamps_make_no_new_folders():
    with pytest.raises(TypeError, match="each session's time zone"):
        fp.write_buckets(
            pa.table({"id": [1], "at": pa.array([0], pa.timestamp("s", "UTC"))}),
            "u",
            "id",
            1,
            partition_by="at",
        )
