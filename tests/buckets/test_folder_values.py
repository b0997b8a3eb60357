"""What a write stores, and the names of its folders, keep each value as it was given."""

import gzip
import json
import os
import warnings
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from tests.buckets.iceberg_tables import new_table

# As Spark 4 names them. tests/buckets/test_spark.py asks it again.
FOLDER_NAMES = {
    pa.float64(): [
        "-0.0",
        "0.0",
        "1.0E-4",
        "0.001",
        "100.0",
        "9999999.5",
        "1.0E7",
        "4.9E-324",
        "NaN",
        "-Infinity",
    ],
    pa.float32(): ["-0.0", "0.1", "1.0E10", "1.4E-45", "1.6777216E7"],
}


def folders():
    return sorted(path.name for path in Path("t").iterdir() if path.is_dir())


def column_of(name):
    return fp.Dataset.read("t").collect().sort_by("id")[name].to_pylist()


@pytest.mark.parametrize("kind", FOLDER_NAMES, ids=str)
def test_floats_name_their_folders_as_java_prints_them(kind):
    values = pa.array(FOLDER_NAMES[kind] * 2).cast(kind)
    done = fp.write_buckets({"id": range(len(values)), "p": values}, "t", "id", 1, "id", partition_by="p")
    assert folders() == sorted(f"p={name}" for name in FOLDER_NAMES[kind]) and len(done.files) == len(
        folders()
    )
    assert repr(column_of("p")) == repr(values.to_pylist())


@pytest.mark.parametrize(
    ("scheme", "names"), [("spark-sql", ["0.00", "1.50", "100.00"]), ("hive-v2", ["0", "1.5", "100"])]
)
def test_decimals_name_their_folders_as_the_tables_engine_does(scheme, names):
    values = [Decimal("0.00"), Decimal("1.50"), Decimal("100.00")]
    fp.write_buckets({"id": range(3), "p": values}, "t", "id", 1, partition_by="p", scheme=scheme)
    assert folders() == [f"p={name}" for name in names] and column_of("p") == values


@pytest.mark.parametrize("names_the_folder", [False, True])
def test_an_overwrite_finds_the_other_spellings(names_the_folder):
    fp.write_buckets({"id": [1, 2], "p": [0.0001, 5.0]}, "t", "id", 1, partition_by="p")
    os.rename("t/p=1.0E-4", "t/p=0.0001")
    if names_the_folder:
        fp.write_buckets({"id": [3]}, "t/p=1.0E-4", mode="overwrite")
    else:
        fp.write_buckets({"id": [3], "p": [0.0001]}, "t", mode="overwrite_partitions")
    assert column_of("id") == [2, 3]


def as_spark_leaves_it(*months):
    fp.write_buckets({"id": range(len(months)), "month": months}, "t", "id", 1, partition_by="month")
    os.remove("t/_fastpart.json")


def append_csv(month, **options):
    Path("new.csv").write_text(f"id,month\n9,{month}\n")
    return fp.write_buckets("new.csv", "t", "id", 1, mode="append", **options)


def test_a_guessed_type_stays_a_guess_until_one_is_stated():
    as_spark_leaves_it("11")
    for _ in "before the table has a manifest", "and after":
        with pytest.raises(ValueError, match=r"'01' would not stay as it is in int; .* types="):
            append_csv("01")
        append_csv("12")
    assert (
        column_of("month") == [11, 12, 12]
        and json.loads(Path("t/_fastpart.json").read_text())["version"] == 2
    )
    assert append_csv("01", types={"month": "string"}).layout.guessed_types == []
    assert sorted(column_of("month")) == ["01", "11", "12", "12"]
    assert json.loads(Path("t/_fastpart.json").read_text())["version"] == 1


def test_a_guess_gives_way_to_a_folder_that_it_would_change():
    as_spark_leaves_it("11", "10")
    append_csv("12")
    os.rename("t/month=10", "t/month=01")
    assert column_of("month") == ["11", "01", "12"]
    fp.write_buckets("t", "t", mode="replace")
    fp.write_buckets({"id": [10], "month": [1]}, "t", mode="overwrite_partitions")
    assert column_of("month") == ["11", "01", "12", "1"]


def test_an_append_stores_columns_in_the_tables_order():
    fp.write_buckets({"id": [1], "a": ["x"], "p": [1]}, "t", "id", 1, partition_by="p")
    fp.write_buckets({"p": [1], "A": ["y"], "id": [2]}, "t", mode="append")
    fp.write_buckets({"new": [3], "id": [3], "p": [2]}, "t", mode="append", add_columns=True)
    stored = sorted(pq.read_schema(file).names for file in Path("t").rglob("*.parquet"))
    assert stored == [["id", "a"], ["id", "a"], ["id", "a", "new"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b""),
        ("a.csv", b"\xef\xbb\xbf\r\n"),
        ("a.csv.gz", gzip.compress(b"", mtime=0)),
        ("a.parquet", b""),
    ],
)
def test_a_source_of_no_bytes_empties_no_table(name, content):
    Path(name).write_bytes(content)
    rows = pa.table({"id": ["a"]})
    iceberg, unbucketed = new_table(rows=rows), new_table(None, rows, name="u")
    for table in iceberg, unbucketed:
        fp.write_buckets(rows, table)
    fp.write_buckets(rows, "t", "id", 1)
    fp.Dataset.from_table(rows).write("plain")
    for write in [
        lambda: fp.write_buckets(name, "t", mode="replace"),
        lambda: fp.write_buckets(name, "t", mode="overwrite"),
        lambda: fp.write_buckets(name, iceberg, mode="overwrite"),
        lambda: fp.write_buckets(name, unbucketed, mode="overwrite"),
        lambda: fp.Dataset.read(name).write("plain", mode="overwrite"),
    ]:
        with pytest.raises(ValueError, match=r"no bytes|it is empty"):
            write()
    assert [fp.Dataset.read(each).count() for each in ("t", "plain", iceberg, unbucketed)] == [1] * 4
    Path("header.csv").write_text("id\n")
    assert fp.write_buckets("header.csv", "t", mode="overwrite").num_rows == fp.Dataset.read("t").count() == 0


@pytest.mark.parametrize(("target", "mode"), [("u", "error"), ("t", "replace")])
def test_a_type_that_the_sources_folders_suggest_stays_a_guess(target, mode):
    fp.write_buckets({"id": [1], "month": ["11"]}, "t", "id", 2, partition_by="month")
    os.remove("t/_fastpart.json")
    with warnings.catch_warnings(action="ignore", category=fp.CommitWarning):
        fp.write_buckets("t", target, "id", 4, partition_by="month", mode=mode)
    Path("new.csv").write_text("id,month\n3,01\n")
    with pytest.raises(ValueError, match="only guessed"):
        fp.write_buckets("new.csv", target, mode="append")


def test_a_double_does_not_get_a_second_folder():
    fp.write_buckets({"id": [1], "p": [0.0001]}, "t", "id", 1, partition_by="p")
    with pytest.raises(ValueError, match=r"names the folder of that value p=1\.0E-4"):
        fp.write_buckets({"id": [2]}, "t/p=0.0001", mode="overwrite")
    os.remove("t/_fastpart.json")
    Path("new.csv").write_text("id,p\n2,0.0001\n")
    with pytest.raises(TypeError, match="may be one partition"):
        fp.write_buckets("new.csv", "t", "id", 1, mode="overwrite_partitions")
    fp.write_buckets("new.csv", "t", "id", 1, mode="overwrite_partitions", types={"p": "double"})
    assert folders() == ["p=1.0E-4"] and pq.read_table("t")["id"].to_pylist() == [2]


def test_a_compressed_file_of_no_lines_does_not_empty_a_table():
    fp.write_buckets({"value": ["a"]}, "t", "value", 1)
    gzip.open("export.txt.gz", "wb").close()
    with pytest.raises(ValueError, match="no bytes"):
        fp.write_buckets("export.txt.gz", "t", mode="overwrite")
