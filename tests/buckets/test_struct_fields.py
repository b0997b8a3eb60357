"""Struct fields match by name, in any letter case and at any depth; only a partitioner's ``types`` go by position."""

from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli
from tests.buckets.iceberg_tables import new_table

POINT, TURNED = {"x": 1, "y": 2}, {"Y": 2, "x": 1}
NESTINGS = {
    "struct": lambda value: pa.array([value]),
    "in a list": lambda value: pa.array([[value, None]]),
    "in a struct": lambda value: pa.array([{"inner": value}]),
    "in a map": lambda value: pa.array([[("k", value)]], pa.map_(pa.string(), pa.array([value]).type)),
}


@pytest.fixture(params=NESTINGS)
def rows_of(request):
    return lambda value: pa.table({"id": [1], "s": NESTINGS[request.param](value)})


def saved(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    pq.write_table(rows, name)
    return name


def values_in(source, **options):
    return fp.Dataset.read(source, **options).collect()["s"].to_pylist()


@pytest.mark.parametrize("kind", ["spark-sql", "hive-v2", "iceberg"])
def test_appends(rows_of, kind):
    first, turned = rows_of(POINT), rows_of(TURNED)
    table = new_table(rows=first, count=1) if kind == "iceberg" else "t"
    fp.write_buckets(first, table, "id", 1, scheme=kind)
    saved("in/a.parquet", first), saved("in/b.parquet", turned)
    for source in turned, "in", [turned, first], fp.Dataset.read("in"), {"id": [1], "s": turned["s"]}:
        fp.write_buckets(source, table, mode="append")
    assert values_in(table) == first["s"].to_pylist() * 9


def test_reads_casts_unions_and_compaction(rows_of):
    first, turned = rows_of(POINT), rows_of(TURNED)
    expected, types = first["s"].to_pylist(), {"s": first["s"].type}
    saved("in/a.parquet", first), saved("in/b.parquet", turned)
    fp.compact("in", "merged")
    ours, theirs = map(fp.Dataset.from_table, (first, turned))
    ours.write("plain"), theirs.select(["s", "id"]).write("plain", mode="append")
    assert (
        values_in("in")
        == values_in("merged")
        == values_in("plain")
        == ours.union(theirs).collect()["s"].to_pylist()
        == expected * 2
    )
    assert pq.read_table("plain")["s"].to_pylist() == expected * 2
    assert values_in("in/b.parquet", types=types) == expected
    assert fp.Dataset.from_table(turned, types=types).collect()["s"].to_pylist() == expected
    assert ours.map_partitions(lambda _: turned, first.schema).collect()["s"].to_pylist() == expected


def test_a_cast_drops_no_field_and_renames_none():
    for kind in "struct<x:bigint>", "struct<a:bigint,b:bigint>":
        with pytest.raises(TypeError, match="struct fields match by name"):
            fp.Dataset.from_table(pa.table({"s": [POINT]}), types={"s": kind})


def test_a_new_field_is_a_new_column(rows_of):
    wide = rows_of({"z": "new", **TURNED})
    fp.write_buckets(rows_of(POINT), "t", "id", 1)
    with pytest.raises(ValueError, match="add_columns=True"):
        fp.write_buckets(wide, "t", mode="append")
    with pytest.warns(fp.CommitWarning, match="register the table again"):
        done = fp.write_buckets(wide, "t", mode="append", add_columns=True)
    assert (
        done.needs_registering and done.added_columns[0].endswith(".z") and "`z`:string" in done.ddl("t")[0]
    )
    with pytest.raises(ValueError, match="add_columns=True"):
        fp.write_buckets(rows_of(POINT), "t", mode="append")
    fp.write_buckets(rows_of(POINT), "t", mode="append", add_columns=True)
    expected = sorted(str(rows_of(POINT | {"z": z})["s"][0].as_py()) for z in (None, "new", None))
    assert sorted(map(str, values_in("t"))) == expected
    assert fp.compact("t").files_after == 1 and sorted(map(str, values_in("t"))) == expected
    with pytest.raises(ValueError, match=r"no column for the source's 's\..*z'"):
        fp.write_buckets(wide, new_table(rows=rows_of(POINT)))


def test_a_field_that_another_program_added_is_taken_in_by_compaction():
    (file,) = fp.write_buckets({"id": [1], "s": [POINT]}, "t", "id", 1).files
    saved(f"t/z{file.name}", pa.table({"id": [1], "s": [POINT | {"z": 3}]}))
    with pytest.raises(ValueError, match="have the manifest take it in"):
        values_in("t")
    fp.compact("t")
    assert values_in("t") == [POINT | {"z": None}, POINT | {"z": 3}]


def test_fields_that_differ_only_in_case_are_refused_for_spark():
    with pytest.raises(ValueError, match="letter case"):
        fp.write_buckets({"id": [1], "s": [[{"a": 1, "A": 2}]]}, "t", "id", 1)


def test_a_column_is_not_filled_from_its_twin_in_case():
    saved("in/a.parquet", pa.table({"a": [1], "A": [2]})), saved("in/b.parquet", pa.table({"a": [3]}))
    assert fp.Dataset.read("in").collect().to_pydict() == {"a": [1, 3], "A": [2, None]}
    fp.write_buckets({"a": [3]}, table := new_table(None, pa.table({"a": [1], "A": [2]})))
    assert table.scan().to_arrow().to_pylist() == [{"a": 3, "A": None}]


def test_a_struct_key_is_stored_and_found_by_name():
    fp.write_buckets(pa.table({"s": [POINT]}), "t", "s", 64)
    fp.write_buckets(pa.table({"s": [TURNED]}), "t", mode="append")
    for keys in [TURNED], pa.array([TURNED]), pl.Series([TURNED]), [(1, 2)]:
        assert fp.open_table("t").lookup(keys)["s"].to_pylist() == [POINT] * 2


def test_a_partitioners_types_go_by_position():
    rows, kind, rule = pa.table({"s": [{"y": 2, "x": 1}]}), "struct<x:int,y:int>", fp.SqlHashPartitioner(1000)
    expected = rule.get_partition((2, 1), types=["int", "int"])
    assert rule.assign(rows, types=kind).tolist() == [expected]
    for source in rows, {"s": rows["s"]}, saved("in/a.parquet", rows):
        assert fp.skew(source, rule, "s", types=kind).sizes.argmax() == expected
    CliRunner().invoke(cli, ["assign", "in", "--by", f"s:{kind}", "-n", "1000", "-o", "out.parquet"])
    assert pq.read_table("out.parquet").to_pylist() == [{"s": {"y": 2, "x": 1}, "partition": expected}]


def test_a_null_struct_may_have_required_fields():
    inner = pa.struct([pa.field("text", pa.string(), nullable=False)])
    required = [("n", pa.int64()), ("inner", inner), ("items", pa.list_(inner))]
    kind = pa.struct([pa.field(name, own, nullable=False) for name, own in required])
    values = [None, {"n": 1, "inner": {"text": "a"}, "items": [None, {"text": "b"}]}]
    rows = pa.table({"id": [1, 2], "s": pa.array(values, kind)})
    table = new_table(rows=rows, count=1)
    for source in rows, {"id": [1, 2], "s": values}, saved("in/a.parquet", rows):
        fp.write_buckets(source, table, mode="overwrite")
        assert values_in(table) == values
    fp.write_buckets({"id": [3]}, table, mode="overwrite")
    assert table.scan().to_arrow()["s"].to_pylist() == [None]
    with pytest.raises(ValueError, match="field 'n' of column 's' has nulls"):
        fp.write_buckets({"id": [1], "s": [values[1] | {"n": None}]}, table, mode="append")
    saved("in/b.parquet", pa.table({"id": [3]}))
    fp.compact("in")
    assert duckdb.sql("SELECT s FROM 'in/*.parquet'").fetchall() == [(value,) for value in [*values, None]]


def test_a_field_in_a_dictionary_of_structs_is_not_lost(tmp_path):
    tables = [
        pa.table({"id": [1], "x": pa.DictionaryArray.from_arrays([0], pa.array([row]))})
        for row in ({"a": 1, "b": 2}, {"b": 2, "A": 1})
    ]
    with pytest.raises(TypeError, match="cannot become"):
        fp.write_buckets(tables, tmp_path / "t", "id", 1)
