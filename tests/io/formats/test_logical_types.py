"""A file is read as its writer meant it, and what is written tells its readers only what is true."""

import datetime as dt
import json
import os
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from tests.io.files import opened

NAN = float("nan")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")


def save(path, columns, footer=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=footer), path, **options)


def read(path="in", **options):
    return fp.Dataset.read(path, **options).collect()


def only_file(folder):
    (file,) = Path(folder).glob("*.parquet")
    return pq.ParquetFile(file)


def spark_footer(name, kind, metadata=None):
    fields = [{"name": name, "type": kind, "nullable": True, "metadata": metadata or {}}]
    return {
        "org.apache.spark.version": "4.0.0",
        "org.apache.spark.sql.parquet.row.metadata": json.dumps({"type": "struct", "fields": fields}),
    }


@pytest.mark.parametrize("rows", [3, 100_000])
def test_no_bounds_are_stated_that_leave_out_a_nan(rows):
    late = [1.0] * (rows - 1) + [NAN]
    columns = {"id": range(rows), "x": late, "s": [{"f": [each]} for each in late], "sound": [2.0] * rows}
    fp.write_buckets(columns, "t", "id", 1, memory_limit="1MB")
    about = only_file("t").metadata
    for number in range(about.num_row_groups):
        is_free_of_nan = number < about.num_row_groups - 1
        has_statistics = [about.row_group(number).column(at).is_stats_set for at in range(4)]
        assert has_statistics == [True, is_free_of_nan, is_free_of_nan, True]
    assert duckdb.sql("SELECT count(*) FROM 't/*.parquet' WHERE x > 5").fetchall() == [(1,)]
    assert pl.read_parquet("t/*.parquet")["id"].to_list() == list(range(rows))
    assert about.num_row_groups > (rows > 3)


def test_pages_are_of_version_1():
    fp.Dataset.from_table({"id": [1]}).write("out")
    # A page's header starts with its type, which Thrift writes as these bytes for DATA_PAGE.
    assert next(Path("out").iterdir()).read_bytes()[4:6] == b"\x15\x00"


def copy_as_one(path, out):
    fp.Dataset.read(path).coalesce(1).write(out)


@pytest.mark.parametrize(("merge", "alike"), [(fp.compact, True), (copy_as_one, True), (copy_as_one, False)])
def test_categories_outgrow_their_codes_and_keep_only_an_order_that_they_share(merge, alike):
    members = {part: [f"{'' if alike else part}{at}" for at in range(100, 0, -1)] for part in "ab"}
    for part, own in members.items():
        pd.DataFrame({"c": pd.Categorical(sorted(own), own, ordered=True)}).to_parquet(f"in/{part}.parquet")
        pl.DataFrame({"e": pl.Series(own, dtype=pl.Enum(own))}).write_parquet(
            f"enums/{part}.parquet", mkdir=True
        )
    merge("in", "out")
    merge("enums", "merged")
    ours, theirs = pd.read_parquet("out")["c"], pl.read_parquet("merged")["e"]
    assert sorted(ours) == sorted(theirs) == sorted(members["a"] + members["b"])
    assert ours.cat.ordered == alike == (theirs.dtype == pl.Enum(members["a"]))
    assert not alike or list(ours.cat.categories) == members["a"]


def test_only_what_holds_for_all_the_files_is_carried():
    for name, kind, dtype in [("a", "POINT(1 1)", "int64"), ("b", "LINESTRING(50 50, 51 51)", "Int64")]:
        Path("geo").mkdir(exist_ok=True)
        duckdb.sql(f"COPY (SELECT 1 AS id, '{kind}'::GEOMETRY AS g) TO 'geo/{name}.parquet'")
        table = pa.Table.from_pandas(
            pd.DataFrame({"n": pd.array([2**62 + 1, None if name == "b" else 1], dtype)})
        )
        save(f"in/{name}.parquet", table.to_pydict(), table.schema.metadata | {"owner": "us", "part": name})
    fp.compact("in", "out")
    assert pd.read_parquet("out")["n"].tolist() == [2**62 + 1, 1, 2**62 + 1, pd.NA]
    assert only_file("out").schema_arrow.metadata.keys() == {b"owner", b"pandas"}
    fp.compact("geo", "merged")
    fp.write_buckets("geo", "t", "id", 1, types="bigint")
    for name in ("merged", "t"):
        about = json.loads(only_file(name).metadata.metadata[b"geo"])["columns"]["g"]
        assert about == {"encoding": "WKB", "geometry_types": ["LineString", "Point"]}
    fp.Dataset.read("geo").select("id").write("ids")
    assert b"geo" not in pq.read_metadata(next(Path("ids").iterdir())).metadata


def test_a_named_index_is_a_column_and_an_unnamed_one_is_not():
    named = pd.DataFrame({"qty": range(5)}, index=pd.RangeIndex(1001, 1011, 2, name="order_no"))
    named.to_parquet("in/a.parquet", row_group_size=2)
    assert fp.Dataset.read("in", 3).select("order_no").collect()["order_no"].to_pylist() == list(named.index)
    fp.Dataset.read("in").write("out")
    pd.testing.assert_frame_equal(pd.read_parquet("out"), named)
    pd.DataFrame({"qty": [7, 8]}, index=[9, 3]).to_parquet("in/b.parquet")
    assert read()[4:].to_pydict() == {"qty": [4, 7, 8], "order_no": [1009, None, None]}


@pytest.mark.parametrize(
    ("footer", "options"),
    [
        ({"org.apache.spark.version": "2.4.8"}, {}),
        ({"org.apache.spark.version": "3.5.0", "org.apache.spark.legacyDateTime": ""}, {}),
        ({"org.apache.spark.version": "3.0.1"}, {"use_deprecated_int96_timestamps": True}),
    ],
)
def test_sparks_old_calendar(footer, options):
    for name, year in [("new", 1950), ("old/a", 1850), ("old/b", 1850)]:
        save(f"{name}.parquet", {"id": [1], "t": [[dt.datetime(year, 1, 1)]]}, footer, **options)
    fp.Dataset.read("new.parquet").write("out")
    assert not [key for key in only_file("out").metadata.metadata if b"spark" in key]
    with pytest.raises(ValueError, match=r"column 't' .* old calendar"):
        read("old")
    assert fp.Dataset.read("old").select("id").collect().num_rows == fp.skew("old", 2, "id").sizes.sum() == 2
    assert fp.compact("old", "merged").files_after == 1
    assert {key: only_file("merged").metadata.metadata[key.encode()].decode() for key in footer} == footer


def test_int96_beyond_what_pyarrow_reads_is_refused():
    save(
        "in/a.parquet", {"t": pa.array([-(10**18)], pa.timestamp("us"))}, use_deprecated_int96_timestamps=True
    )
    with pytest.raises(ValueError, match="column 't' holds an INT96"):
        read()


@pytest.mark.parametrize(
    ("values", "footer", "remedy"),
    [
        (["a"], spark_footer("k", "string", {"__COLLATIONS": {"k": "spark.UTF8_LCASE"}}), "string"),
        (pa.array([14], pa.int32()), spark_footer("k", "interval year to month"), "int"),
        ([14], spark_footer("k", "interval day"), "interval day to second"),
        ([[14]], spark_footer("k", {"type": "array", "elementType": "interval hour"}), "array<bigint>"),
        ([{"a": 1}], spark_footer("k", {"type": "udt"}), "struct<a:bigint>"),
    ],
)
def test_a_type_that_only_sparks_footer_shows_is_refused_until_it_is_stated(values, footer, remedy):
    for name in "ab":
        save(f"in/{name}.parquet", {"id": [1], "k": values}, footer)
    with pytest.raises(ValueError, match=f"column 'k' .* types='{remedy}'"):
        fp.write_buckets("in", "t", "id", 2)
    assert fp.write_buckets("in", "t", "id", 2, types={"k": remedy}).num_rows == 2
    assert fp.Dataset.read("in").select("id").collect().num_rows == fp.skew("in", 2, "id").sizes.sum() == 2
    fp.compact("in", "out")
    assert Path("out/a.parquet").read_bytes() == Path("in/a.parquet").read_bytes()


def test_times_in_utc_stay_so_or_are_refused_beside_local_ones():
    duckdb.sql("COPY (SELECT TIMETZ '01:00:00+00' AS utc, TIME '02:00' AS own) TO 'in/a.parquet'")
    fp.Dataset.read("in").select("utc").write("out")
    assert duckdb.sql("SELECT typeof(utc) FROM 'out/*.parquet'").fetchall() == [("TIME WITH TIME ZONE",)]
    with pytest.raises(ValueError, match="column 'utc' has times of day in UTC"):
        fp.Dataset.read("in").write("both")


@pytest.mark.parametrize(
    "log",
    ["_delta_log/0.json", "_spark_metadata/0", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"],
)
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_files_that_only_a_log_can_vouch_for_are_refused_by_any_way_in(log, place, request):
    s3 = place == "s3" and request.getfixturevalue("s3")
    lake, filesystem = (
        (s3.new_folder(), s3.filesystem) if s3 else (os.path.abspath("in"), pa.fs.LocalFileSystem())
    )
    for name in ("t/data/day=1/a.parquet", f"t/{log}", "other/a.parquet"):
        filesystem.create_dir(f"{lake}/{name.rpartition('/')[0]}")
        pq.write_table(pa.table({"id": [1]}), f"{lake}/{name}", filesystem=filesystem)
    for path in [
        "",
        "/t",
        "/t/data",
        "/t/data/day=1",
        "/t/data/day=1/a.parquet",
        "/t/**/*.parquet",
        "/*/data/*/a*",
    ]:
        with pytest.raises(ValueError, match="only its log"):
            fp.Dataset.read(lake + path, filesystem=filesystem)
    with pytest.raises(ValueError, match="only its log"):
        fp.Dataset.from_table({"id": [1]}).write(f"{lake}/t/data/day=2", filesystem=filesystem)
    assert fp.Dataset.read(f"{lake}/other", filesystem=filesystem).collect().num_rows == 1


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (pa.array([1], pa.int8()), pa.array([2**40])),
        (pa.array([0.5], pa.float32()), pa.array([0.1])),
        (pa.array([Decimal("1.5")]), pa.array([Decimal("100.25")])),
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us"))),
        (pa.array([[1]], pa.list_(pa.int32())), pa.array([[2**40]])),
    ],
)
def test_columns_come_by_name_with_nulls_and_widening(narrow, wide):
    save("in/a.parquet", {"id": [1], "n": narrow, "s": [{"x": 1}]})
    save("in/b.parquet", {"note": ["new"], "s": [{"y": 2, "x": 3}], "N": wide, "id": [2]})
    save("in/c.parquet", {"id": pa.array([], pa.string())})
    for name in ("in/000000", "in/day_$folder$"):
        Path(name).touch()
    found = read()
    assert found["n"].to_pylist() == narrow.to_pylist() + wide.to_pylist() and found["n"].type == wide.type
    assert found.select(["note", "s"]).to_pydict() == {
        "note": [None, "new"],
        "s": [{"x": 1, "y": None}, {"x": 3, "y": 2}],
    }
    fp.compact("in", "out")
    assert read("out").sort_by("id").to_pylist() == found.to_pylist()


def test_a_key_of_two_widths_needs_its_type_and_its_buckets_do_not_merge():
    save("in/a_00000.parquet", {"n": pa.array([1], pa.int32())})
    save("in/b_00000.parquet", {"n": [1]})
    with pytest.raises(fp.AmbiguousKeyError, match="bigint in some files and int in others"):
        fp.write_buckets("in", "t", "n", 200)
    assert [file.bucket for file in fp.write_buckets("in", "t", "n", 200, types="int").files] == [43]
    assert fp.Dataset.read("in").combine_by_key("n", {}).collect().num_rows == 1
    assert fp.compact("in", "out", sort_by=[]).files_after == 2


def test_a_column_in_both_the_file_and_its_folder_is_the_folders():
    save("in/y=2023/open=true/a.parquet", {"y": [1999], "id": [1], "open": [False]})
    assert read().schema.types == [pa.int32(), pa.int64(), pa.bool_()]
    assert read().to_pylist() == [{"y": 2023, "id": 1, "open": True}]
    with pytest.raises(fp.AmbiguousKeyError):
        opened("in", "y")


@pytest.mark.parametrize(
    "call",
    [
        lambda: fp.write_buckets({"id": [1], "v": [2**40]}, "t", "id", 1, types={"v": "int"}),
        lambda: fp.write_buckets(pa.table({"id": [1], "v": pa.array([1], pa.timestamp("ns"))}), "t", "id", 1),
        lambda: save("in/a.parquet", {"id": [1], "v": ["x"]}) or read(types={"v": "int"}),
        lambda: fp.Dataset.from_table({"v": [pa.MonthDayNano([1, 1, 1])]}).write("out"),
        lambda: fp.Dataset.from_table({"v": pa.array([2**31 - 1], pa.date32())}).write("out.csv"),
        lambda: fp.Dataset.from_table({"v": [dt.timedelta(1)]}).write("out.csv"),
        lambda: fp.write_buckets(
            {"id": [1], "v": pa.array([2**31 - 1], pa.date32())}, "t", "id", 1, partition_by="v"
        ),
    ],
)
def test_a_refusal_names_its_column_and_does_not_call_it_a_key(call):
    with pytest.raises((ValueError, TypeError), match="column 'v'") as caught:
        call()
    assert "key" not in str(caught.value).replace(os.getcwd(), "") and not isinstance(
        caught.value, pa.ArrowException
    )
