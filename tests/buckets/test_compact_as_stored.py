"""Each reader sees the same rows and types after a compaction as before."""

import datetime as dt
import json
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp


def frame(index=None, **columns):
    return pd.DataFrame(columns or {"v": [1.5, 2.5]}, index)


def int96(*nanoseconds):
    return pa.table({"t": pa.array(nanoseconds, pa.timestamp("ns"))}), {
        "use_deprecated_int96_timestamps": True
    }


def ordered(*categories):
    return frame(c=pd.Categorical(["b"], categories, ordered=True))


DAYS = pd.date_range("2024-01-01", periods=4, tz="Europe/Oslo")
# The files of a folder, and how many there are afterwards.
FOLDERS = {
    "an unnamed index": ([frame(DAYS[:2]), frame(DAYS[2:])], 1),
    "an index of two levels": ([frame(pd.MultiIndex.from_arrays([[at, 7], ["a", "b"]], names=[None, "k"])) for at in (1, 2)], 1),
    "an index of categories": ([frame(pd.CategoricalIndex(names)) for names in (["a", "a"], ["b", "c"])], 1),
    "an index in some files": ([frame([9, 3]), frame([4, 1]), frame()], 2),
    "a named range": ([frame(pd.RangeIndex(at, at + 2, name="row")) for at in (0, 2)], 2),
    "numbers as labels": ([pd.DataFrame([[1, 2]])] * 2, 1),
    "nullable types": ([frame(n=pd.array([2**53 + 1, None], "Int64"), b=pd.array([None, True], "boolean"), s=pd.array(["a", None], "string"))] * 2, 1),
    "a column that is all null in one file": ([frame(n=pd.array([2**53 + 1], "Int64")), frame(n=[None])], 1),
    "nullable types of two widths": ([frame(n=pd.array([1, None], kind)) for kind in ("Int64", "Int32")], 2),
    "integers and floats": ([frame(n=[0.5]), frame(n=[2]), frame(n=[1.5])], 2),
    "unused categories": ([frame(c=pd.Categorical(["b"], names)) for names in (["z", "b"], ["b", "y"])], 1),
    "one order of categories": ([ordered("c", "b", "a")] * 2, 1),
    "two orders of categories": ([ordered("c", "b"), ordered("b", "a")], 2),
    "periods": ([frame(p=pd.period_range("2024-01", periods=2, freq="M"))] * 2, 1),
    "two time zones": ([frame(t=DAYS), frame(t=DAYS.tz_convert("UTC"))], 2),
    "seconds": ([pa.table({"t": pa.array([1], pa.timestamp("s")), "d": pa.array([0], pa.date64()), "u": pa.array([2**63], pa.uint64())})] * 2, 1),
    "Polars' types": ([pl.DataFrame({"e": pl.Series(["b"], dtype=pl.Enum(["b", "a"])), "a": pl.Series([[1, 2]], dtype=pl.Array(pl.Int8, 2)), "t": [dt.time(1)], "d": [dt.timedelta(1)]})] * 2, 1),
    "DuckDB's types": (["SELECT '{}'::JSON AS j, '00000000-0000-0000-0000-000000000001'::UUID AS u, 1.5::DECIMAL(9,2) AS d, MAP {1: 2} AS m"] * 2, 1),
    "times in UTC beside local ones": (["SELECT TIMETZ '01:00:00+00' AS utc, TIME '02:00' AS own"] * 2, 2),
    "INT96": ([int96(1000), int96(2000)], 1),
    "INT96 with nanoseconds": ([int96(1001), int96(2000), int96(3000)], 2),
}  # fmt: skip


def save(rows, path):
    if isinstance(rows, str):
        duckdb.sql(f"COPY ({rows}) TO '{path}'")
    elif isinstance(rows, tuple):
        pq.write_table(rows[0], path, **rows[1])
    elif isinstance(rows, pa.Table):
        pq.write_table(rows, path)
    else:
        (rows.to_parquet if isinstance(rows, pd.DataFrame) else rows.write_parquet)(path)


def in_pandas():
    rows = pd.read_parquet("t")
    index = None if isinstance(rows.index, pd.RangeIndex) else rows.index
    return [
        list(map(repr, rows.dtypes)),
        list(rows.columns),
        repr(index),
        sorted(map(repr, rows.values.tolist())),
    ]


def in_polars():
    try:
        rows = pl.read_parquet("t/*.parquet")
    except pl.exceptions.PolarsError:  # It takes only files of one schema.
        return None
    return [rows.schema, sorted(map(repr, rows.rows()))]


def in_duckdb():
    rows = duckdb.sql("FROM read_parquet('t/*.parquet', union_by_name = true)")
    return [
        rows.columns,
        list(map(str, rows.types)),
        sorted(rows.select("COLUMNS(*)::VARCHAR").fetchall(), key=repr),
    ]


@pytest.mark.parametrize("name", FOLDERS)
def test_readers_see_no_change(name):
    parts, files_after = FOLDERS[name]
    Path("t").mkdir()
    for letter, rows in zip("abc", parts, strict=False):
        save(rows, f"t/{letter}.parquet")
    readers = [in_pandas, in_duckdb, *([in_polars] if in_polars() else [])]
    before = [read() for read in readers]
    assert fp.compact("t", dry_run=True).files_after == fp.compact("t").files_after == files_after
    assert [read() for read in readers] == before


def test_sparks_schema_and_the_form_of_decimals_are_kept():
    spark_schema = {b"org.apache.spark.sql.parquet.row.metadata": b'{"type":"struct","fields":[]}'}
    Path("t").mkdir()
    for letter in "ab":
        pq.write_table(pa.table({"d": [Decimal("1.5")]}, metadata=spark_schema), f"t/{letter}.parquet")
    footer = pq.read_metadata("t/" + fp.compact("t").merges[0].output)
    assert footer.metadata.items() >= spark_schema.items()
    assert footer.schema.column(0).physical_type == "FIXED_LEN_BYTE_ARRAY"


@pytest.mark.parametrize("value", [["a"], {"e": "a"}])
def test_polars_reads_its_nested_enums_afterwards(value, tmp_path):
    enum = pl.Enum(["z", "a"])
    rows = pl.DataFrame({"x": [value]}, {"x": pl.List(enum) if value == ["a"] else pl.Struct({"e": enum})})
    for name in "ab":
        rows.write_parquet(tmp_path / f"{name}.parquet")
    assert fp.compact(tmp_path).files_after == 1
    after = pl.read_parquet(tmp_path / "*.parquet")
    assert after.schema == rows.schema and after["x"].to_list() == [value] * 2


def test_a_folder_with_a_summary_file_is_compacted_only_into_another(tmp_path):
    (folder := tmp_path / "t").mkdir()
    for name in "ab":
        pq.write_table(rows := pa.table({"x": [1]}), folder / f"{name}.parquet")
    pq.write_metadata(rows.schema, folder / "_metadata")
    with pytest.raises(ValueError, match="_metadata lists the folder's files"):
        fp.compact(folder)
    assert fp.compact(folder, tmp_path / "out").files_after == 1


def test_sparks_types_and_comments_outlast_an_added_column(tmp_path):
    key = b"org.apache.spark.sql.parquet.row.metadata"
    fields = [
        {"name": "t", "type": "time(3)", "nullable": True, "metadata": {"comment": "local"}},
        {"name": "n", "type": "long", "nullable": True, "metadata": {}},
    ]
    for count in 1, 2:
        rows = pa.table({"t": [dt.time(1)], "n": [1]}).select(range(count))
        with pq.ParquetWriter(tmp_path / f"{count}.parquet", rows.schema, store_schema=False) as writer:
            writer.write_table(rows)
            writer.add_key_value_metadata({key: json.dumps({"type": "struct", "fields": fields[:count]})})
    (merge,) = fp.compact(tmp_path).merges
    assert json.loads(pq.read_metadata(tmp_path / merge.output).metadata[key])["fields"] == fields


def test_integers_do_not_become_decimals(tmp_path):
    for kind in pa.uint64(), pa.int64():
        pq.write_table(pa.table({"x": pa.array([1], kind)}), tmp_path / f"{kind}.parquet")
    assert fp.compact(tmp_path).files_after == 2


@pytest.mark.parametrize(
    "values", [pd.Categorical(["lo"], ["lo", "hi"], ordered=True), pd.to_timedelta([1], unit="s")]
)
def test_types_that_only_fastparquet_reads_stay_in_their_files(values, tmp_path):
    for name in "ab":
        frame(x=values).to_parquet(tmp_path / f"{name}.parquet", engine="fastparquet")
    assert fp.compact(tmp_path).files_after == 2
