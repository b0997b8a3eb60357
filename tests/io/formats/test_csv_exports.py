"""CSV as databases and data frames export it loads into typed columns."""

import datetime as dt
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli

CLOCK = dt.datetime(2044, 7, 6, 7, 8, 9, 250_000)
INSTANTS = [
    "2044-07-06 07:08:09.25+00",  # PostgreSQL
    "2044-07-06 12:38:09.25+05:30",
    "2044-07-06 08:01:37.25+00:53:28",
    "2044-07-06 07:08:09.25 UTC",  # BigQuery
    "2044-07-06 05:08:09.2500000 -02:00",  # SQL Server
    "2044-07-06T09:08:09.250000000+0200",  # Polars
    "2044-7-6 8:8:9.25 GMT+1",
    "2044-07-06 09:08:09.25 Europe/Oslo",
]
CLOCKS = {
    "2044-07-06 07:08:09.250000": CLOCK,  # MySQL
    "2044-07-06 07:08:09.2500000": CLOCK,
    "2044-07-06T07:08:09.250000000": CLOCK,
    "2044-7-6 7:08": dt.datetime(2044, 7, 6, 7, 8),
    "2044-07-06 07:08:00.0000000": dt.datetime(2044, 7, 6, 7, 8),
    "2044-07": dt.datetime(2044, 7, 1),
}
BOOLEANS = dict.fromkeys(["t", "TRUE", "True", "y", "Yes", "1"], True) | dict.fromkeys(
    ["f", "false", "N", "no", "0"], False
)
EXPORTS = {
    "timestamp": dict.fromkeys(INSTANTS, CLOCK.replace(tzinfo=dt.UTC)),
    "timestamp_ntz": CLOCKS,
    "boolean": BOOLEANS,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(kind, fields, **options):
    fp.write_buckets(pa.table({"id": [0], "x": pa.nulls(1)}), "t", "id", 1, types={"x": kind}, mode="replace")
    Path("new.csv").write_text("id,x\n" + "".join(f"{at},{field}\n" for at, field in enumerate(fields)))
    fp.write_buckets("new.csv", "t", mode="overwrite", **options)
    return fp.Dataset.read("t").collect()["x"].to_pylist()


@pytest.mark.parametrize("kind", EXPORTS)
def test_each_spelling_is_read(kind):
    assert loaded(kind, [*EXPORTS[kind], ""]) == [*EXPORTS[kind].values(), None]


@pytest.mark.live
@pytest.mark.parametrize("kind", EXPORTS)
def test_spark_reads_them_alike(spark, kind):
    texts = spark.createDataFrame(pa.table({"x": list(EXPORTS[kind])}))
    assert texts.selectExpr(f"CAST(x AS {kind}) AS x").toArrow()["x"].to_pylist() == list(
        EXPORTS[kind].values()
    )


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        ("timestamp", "2044-07-06 07:08:09"),
        ("timestamp", "2044-07-06 07:08:09 CST"),
        ("timestamp", "2044-07-06 07:08:09 Nowhere/Land"),
        ("timestamp", "2044-07-06 07:08:09 +25:00"),
        ("timestamp", "2044-07-06 07:08:09.0000001 UTC"),
        ("timestamp_ntz", "2044-07-06 07:08:09 UTC"),
        ("timestamp_ntz", "2044-2-30"),
        ("boolean", "2"),
    ],
)
def test_what_would_be_guessed_or_lost_is_refused(kind, field):
    with pytest.raises(ValueError, match=r"row 1: .* cannot be read as"):
        loaded(kind, [next(iter(EXPORTS[kind])), field])


def test_our_own_csv_and_that_of_polars_load_again():
    rows = pa.table({"id": [1], "x": pa.array([CLOCK], pa.timestamp("ns", "Asia/Kolkata"))})
    fp.write_buckets(rows, "t", "id", 1)
    fp.Dataset.from_table(rows).write("ours", format="csv")
    pl.from_arrow(rows).write_csv("polars.csv")
    for source in "ours", "polars.csv":
        fp.write_buckets(source, "t", mode="append")
    assert fp.Dataset.read("t").collect()["x"].to_pylist() == [CLOCK.replace(tzinfo=dt.UTC)] * 3


@pytest.mark.parametrize("marker", ["\\N", "NULL", "NA"])
def test_a_null_marker_is_named_and_then_read(marker):
    for kind in "double", "date", "boolean":
        with pytest.raises(ValueError, match="give null_value=") as refusal:
            loaded(kind, [marker])
        assert repr(marker) in str(refusal.value)
    assert loaded("int", [marker, "5", ""], null_value=marker) == [None, 5, None]
    assert loaded("string", [marker, f'"{marker}"', ""], null_value=marker) == [None, marker, ""]
    assert loaded("int", [marker], null_value=marker, escape="\\") == [None]


def test_a_row_of_null_markers_is_a_row_and_a_blank_one_is_not():
    Path("a.csv").write_text("a,b\nNULL,NULL\n,\nx,NULL\n")
    assert fp.Dataset.read("a.csv", null_value="NULL").collect().to_pydict() == {
        "a": [None, "x"],
        "b": [None, None],
    }


def test_the_command_names_its_option():
    Path("a.csv").write_text("id\n\\N\n")
    command = ["assign", "a.csv", "--by", "id:int", "-n", "200"]
    assert "--null-value '\\N'" in CliRunner().invoke(cli, command).stderr
    assert CliRunner().invoke(cli, [*command, "--null-value", "\\N"]).stdout == "id,partition\n,42\n"


@pytest.mark.parametrize(
    ("text", "kind"), [("2024-01-01 10:00:00", "timestamp_ntz"), ("2024-01-01 10:00:00Z", "timestamp")]
)
def test_only_a_timestamp_type_that_fits_is_advised(text, kind):
    Path("a.csv").write_text(f"at\n{text}\n")
    with pytest.raises(fp.AmbiguousKeyError) as refusal:
        fp.write_buckets("a.csv", "t", "at", 2)
    assert refusal.value.choices == [kind, "string"]


def test_a_quoted_null_marker_is_null_only_where_it_cannot_be_a_value(tmp_path):
    (path := tmp_path / "a.csv").write_text('"n","text"\n"NULL","NULL"\n')
    rows = fp.Dataset.read(path, types={"n": "int"}, null_value="NULL").collect()
    assert rows.to_pylist() == [{"n": None, "text": "NULL"}]
    result = CliRunner().invoke(
        cli, ["assign", str(path), "--by", "n:int", "-n", "200", "--null-value", "NULL"]
    )
    assert result.stdout.endswith(",42\n")


def test_empty_bytes_come_back_from_our_own_csv(tmp_path):
    rows = pa.table({"id": [1, 2], "b": [b"", None]})
    fp.write_buckets(rows, tmp_path / "t", "id", 1, "id")
    fp.Dataset.from_table(rows).write(tmp_path / "out.csv")
    fp.write_buckets(tmp_path / "out.csv", tmp_path / "t", mode="overwrite")
    assert fp.Dataset.read(tmp_path / "t").collect() == rows
