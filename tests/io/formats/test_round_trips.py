"""Each tool's common types, with nulls and extremes, come through each job as they were, or are refused by name."""

import datetime as dt
import shutil
import uuid
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli

NAN, INF = float("nan"), float("inf")
DAYS = [dt.date(1, 1, 1), dt.date(9999, 12, 31), dt.date(2024, 2, 29), None]
TIMES = [
    dt.datetime(1, 1, 2),
    dt.datetime(9999, 12, 30, 23, 59, 59, 999_999),
    dt.datetime(1969, 12, 31),
    None,
]
ARROW = {
    "boolean": pa.array([True, False, True, None]),
    **{
        f"int{bits}": pa.array([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 0, None], f"int{bits}")
        for bits in (8, 16, 32, 64)
    },
    **{f"uint{bits}": pa.array([0, 2**bits - 1, 1, None], f"uint{bits}") for bits in (8, 32, 64)},
    "float": pa.array([1.0, NAN, -0.0, None], pa.float32()),
    "double": pa.array([2.0, NAN, -INF, None]),
    **{
        f"decimal{digits}": pa.array(
            [Decimal("9" * (digits - 2) + ".99"), Decimal("-0.01"), 0, None], pa.decimal128(digits, 2)
        )
        for digits in (9, 18, 38)
    },
    "string": pa.array(["", "é😀\0", "x" * 5000, None]),
    "binary": pa.array([b"", b"\xff\0", b"a", None]),
    "category": pa.array(["b", "a", "b", None]).dictionary_encode(),
    "date": pa.array(DAYS),
    "local": pa.array(TIMES),
    "instant": pa.array(TIMES, pa.timestamp("us", "UTC")),
    "nanos": pa.array([1, 2**62, -1, None], pa.timestamp("ns")),
    "time": pa.array([dt.time(), dt.time(23, 59, 59, 999_999), dt.time(1), None]),
    "duration": pa.array([-(10**15), 10**15, 0, None], pa.duration("us")),
    "list": pa.array([[], [None, NAN], [1.0], None]),
    "struct": pa.array([{"a": None, "b": "x"}, {"a": 1, "b": None}, {}, None]),
}
ONLY_PYARROW = {
    "map": pa.array([[], [("a", None)], [("b", 1)], None], pa.map_(pa.string(), pa.int64())),
    "uuid": pa.array([uuid.UUID(int=0).bytes, b"\xff" * 16, b"a" * 16, None], pa.uuid()),
}
ONLY_DUCKDB = {
    "interval": "INTERVAL 3 DAY",
    "zoned_time": "TIMETZ '01:00:00+00'",
    "variant": "{'a': 1}::VARIANT",
    "geometry": "'POINT(1 2)'::GEOMETRY",
    "json": "'{}'::JSON",
    "endless": "'infinity'::TIMESTAMP",
}
ONLY_SPARK = {
    "months": "INTERVAL '1-2' YEAR TO MONTH",
    "span": "INTERVAL '1 02' DAY TO HOUR",
    "variant": "parse_json('[1]')",
    "collated": "'a' COLLATE UTF8_LCASE",
    "limited": "CAST('a' AS VARCHAR(3))",
    "far": "timestamp_micros(9200000000000000000)",
    "map": "map('a', 1)",
}
# What a bucketed table stores as another type, by the manual.
STORED_OTHERWISE = {"uint8", "uint32", "uint64", "category", "uuid", "json", "duration"}
REFUSED = {"interval", "variant", "months", "span", "collated", "far"}
REFUSED_IN_BUCKETS = {"nanos", "time", "zoned_time"}


def with_ids(name, values):
    return pa.table({"id": range(4), name: values})


def from_pandas(name, file):
    with_ids(name, ARROW[name]).to_pandas(
        types_mapper=lambda kind: (
            None
            if name in ("category", "double", "date")
            else pd.ArrowDtype(kind)
            if not kind.num_fields
            else None
        )
    ).to_parquet(file)


def from_duckdb(name, file):
    rows = with_ids(name, ARROW.get(name, pa.nulls(4)))
    column = f"CASE WHEN id < 3 THEN {ONLY_DUCKDB[name]} END" if name in ONLY_DUCKDB else f'"{name}"'
    duckdb.from_arrow(rows).select(f'id, {column} AS "{name}"').write_parquet(file)


def in_pyarrow(files, name):
    column = pq.read_table(files).sort_by("id")[name]
    return str(column.type).replace("int8", "int32") if name == "category" else column.type, repr(
        column.to_pylist()
    )


def in_pandas(files, name):
    column = pd.read_parquet(files).sort_values("id")[name]
    return str(column.dtype), repr(column.tolist())


def in_polars(files, name):
    column = pl.read_parquet(files).sort("id")[name]
    return column.dtype, repr(column.to_list())


def in_duckdb(files, name):
    rows = duckdb.read_parquet(files)
    found = rows.order("id").select(f'"{name}"::VARCHAR').fetchall()
    above = rows.filter(f'"{name}" > 5').count("*").fetchall() if name in ("float", "double") else None
    return str(rows.select(f'"{name}"').types[0]), (found, above)


TOOLS = {
    "pyarrow": (
        ARROW | ONLY_PYARROW,
        lambda name, file: pq.write_table(with_ids(name, (ARROW | ONLY_PYARROW)[name]), file),
        in_pyarrow,
    ),
    "pandas": (ARROW, from_pandas, in_pandas),
    "Polars": (
        ARROW,
        lambda name, file: pl.from_arrow(with_ids(name, ARROW[name])).write_parquet(file),
        in_polars,
    ),
    "DuckDB": ({name: None for name in ARROW | ONLY_DUCKDB if name != "duration"}, from_duckdb, in_duckdb),
}


def assign(source, out):
    Path(out).mkdir()
    result = CliRunner().invoke(
        cli, ["assign", source, "--by", "id", "-n", "2", "-o", f"{out}/a.parquet"], catch_exceptions=False
    )
    if result.exit_code:
        raise ValueError(result.stderr)


JOBS = {
    "assign": assign,
    "bucket": lambda source, out: fp.write_buckets(source, out, "id", 2, "id"),
    "compact": fp.compact,
    "write": lambda source, out: fp.Dataset.read(source).repartition(2).write(out),
}


def files_of(folder):
    return sorted(map(str, Path(folder).glob("*.parquet")))


def through_each_job(folder, name):
    """Yield each job that takes the column, and the files before and after it."""
    shutil.copy(files_of(folder / "in")[0], folder / "in" / "copy.parquet")
    for job, run in JOBS.items():
        try:
            run(str(folder / "in"), str(folder / job))
        except (ValueError, TypeError) as error:
            assert f"column {name!r}" in str(error)
            assert name in REFUSED or (job == "bucket" and name in REFUSED_IN_BUCKETS)
        else:
            yield job, files_of(folder / "in"), files_of(folder / job)


def written(tool, name, folder):
    (folder / "in").mkdir(parents=True)
    TOOLS[tool][1](name, str(folder / "in" / "a.parquet"))
    return folder


@pytest.mark.parametrize(("tool", "name"), [(tool, name) for tool in TOOLS for name in TOOLS[tool][0]])
def test_in_the_tool_that_wrote_it(tool, name, tmp_path):
    look = TOOLS[tool][2]
    for job, before, after in through_each_job(written(tool, name, tmp_path), name):
        if job != "bucket" or name not in STORED_OTHERWISE:
            assert look(after, name) == look(before, name), job


def in_spark(spark, files, names):
    rows = spark.read.parquet(*files)
    found = rows.selectExpr(
        "id", *(f"CAST(`{name}` AS STRING)" if name != "binary" else "hex(binary)" for name in names)
    ).collect()
    above = [rows.where(f"`{name}` > 5").count() for name in names if name in ("float", "double")]
    return [rows.schema[name].dataType for name in names], sorted(found, key=lambda row: row.id), above


@pytest.mark.live
@pytest.mark.parametrize("tool", ["Spark", *TOOLS])
def test_in_spark(spark, tool, tmp_path):
    """All the columns that Spark reads and no job refuses go in one file, since each look at a file takes a while."""
    names = [name for name in ARROW if name not in ("nanos", "time", "duration")]
    table, file = (
        pa.table({"id": range(4)} | {name: ARROW[name] for name in names}),
        str(tmp_path / "a.parquet"),
    )
    pq.write_table(table, file)
    (folder := tmp_path / "in").mkdir()
    {
        "Spark": lambda: spark.read.parquet(file).write.parquet(str(folder), "overwrite"),
        "pyarrow": lambda: shutil.copy(file, folder),
        "pandas": lambda: pd.read_parquet(file, dtype_backend="pyarrow").to_parquet(folder / "a.parquet"),
        "Polars": lambda: pl.read_parquet(file).write_parquet(folder / "a.parquet"),
        "DuckDB": lambda: duckdb.read_parquet(file).write_parquet(str(folder / "a.parquet")),
    }[tool]()
    jobs = list(through_each_job(tmp_path, "none of them"))
    expected = in_spark(spark, jobs[0][1], names)[:2]
    for job, _, after in jobs:
        # The NaN is above 5 in each of two copies, whatever the first writer's bounds told Spark.
        assert in_spark(spark, after, names) == (*expected, [2, 2]), job


@pytest.mark.live
@pytest.mark.parametrize("name", ONLY_SPARK)
def test_sparks_own_types(spark, name, tmp_path):
    spark.sql(f"SELECT id, {ONLY_SPARK[name]} AS {name} FROM range(0, 2, 1, 1)").write.parquet(
        str(tmp_path / "in")
    )
    for job, before, after in through_each_job(tmp_path, name):
        assert in_spark(spark, after, [name]) == in_spark(spark, before, [name]), job


@pytest.mark.live
def test_sparks_csv(spark, tmp_path):
    values = ['say "hi"', "C:\\dir\\", "a,\\", '\\"', "two\nlines\\n", "a\\\\b,", None]
    spark.createDataFrame(list(enumerate(values)), "id int, text string").coalesce(1).write.csv(
        str(tmp_path / "out")
    )
    assert fp.Dataset.read(tmp_path / "out", header=False, escape="\\").collect()["_c1"].to_pylist() == values
