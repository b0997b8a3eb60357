import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.cli import cli
from fastpart.partitioners import SCHEMES

FASTPART = [sys.executable, "-m", "fastpart"]


def ids(result):
    return [int(line.rpartition(",")[2]) for line in result.stdout.splitlines()[1:]]


def test_csv_passes_through_as_it_was_with_sparks_ids(run):
    Path("a.csv").write_text('Key ,n,n\nSpark,007,"a,b"\n,1.50,\n')
    result = run("assign a.csv --by key -n 200")
    assert result.stdout == 'Key ,n,n,partition\nSpark,007,"a,b",165\n,1.50,,42\n'
    assert result.stderr == "scheme spark-sql, 200 partitions, key Key :string\n"


def test_the_given_type_decides(run):
    Path("a.csv").write_text("id\n01\n")
    assert run("assign a.csv --by id:int -n 200").stdout == "id,partition\n01,43\n"
    run("assign a.csv --by id:bigint -n 200 -o a.parquet")
    assert pq.read_table("a.parquet").to_pydict() == {"id": [1], "partition": [69]}
    assert ids(run("assign a.parquet --by id:int -n 200 --column p")) == [43]


def test_an_ambiguous_key_stops_with_the_choices(run):
    result = run("assign orders.csv --by id -n 8", 1)
    assert result.stdout == "" and "--by id:bigint\n  --by id:int\n  --by id:string" in result.stderr


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_is_offered_and_agrees_with_the_library(run, scheme):
    expected = SCHEMES[scheme](7).assign(pa.csv.read_csv("orders.csv")["id"]).tolist()
    assert ids(run(f"assign orders.csv --by id:bigint -n 7 --scheme {scheme}")) == expected
    assert scheme in run("assign --help").stdout.replace("-\n" + " " * 32, "-")


def test_range_bounds_are_even_and_can_be_used_again(run):
    placed = ids(run("assign orders.csv --by id:int -n 4 --scheme range --save-partitioner p.json"))
    assert placed == [at // 50 for at in range(200)]
    assert ids(run("assign orders.csv --by id:int --partitioner p.json")) == placed


def test_keys_with_no_place_stop_unless_kept(run):
    Path("a.csv").write_text("k,v\na,1\n,2\n")
    assert "--keep-unplaced" in run("assign a.csv --by k -n 3 --scheme kafka", 1).stderr
    assert ids(run("assign a.csv --by k -n 3 --scheme kafka --keep-unplaced"))[1] == -1


def test_nested_columns_and_several_keys_from_a_folder(run):
    os.makedirs("in/day=mon")
    table = pa.table({"a:b": [1, 2], "s": [{"x": 1}, None]})
    pq.write_table(table, "in/day=mon/0.parquet")
    run("assign in --by day --by a:b: --by 's:struct<x:int>' -n 9 -o out.arrow")
    expected = fp.SqlHashPartitioner(9).assign(
        ["mon"] * 2, *table.columns, types=[None, None, "struct<x:int>"]
    )
    out = pa.ipc.open_file("out.arrow").read_all()
    assert out["partition"].to_pylist() == expected.tolist() and out.select([0, 1]) == table
    assert "write Parquet" in run("assign in --by day -n 9", 1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("missing.csv --by k -n 2", 1, "no file or folder"),
        ("orders.csv --by nope -n 2", 1, "no column 'nope'"),
        ("orders.csv --by id:bigin -n 2", 1, "bigin"),
        ("orders.csv --by id:tinyint -n 2", 1, "1001"),
        ("orders.csv --by customer -n 0", 2, "between 1 and"),
        ("orders.csv --by customer -n 2147483648", 2, "between 1 and"),
        ("orders.csv --by customer", 2, "-n"),
        ("orders.csv --by customer -n 2 --scheme md5", 1, "'spark-sql'"),
        ("orders.csv --by customer -n 2 --column ID", 1, "--column"),
        ("orders.csv --by customer -n 2 --encoding nope", 1, "not a text encoding"),
        ("orders.csv --by customer --partitioner orders.csv", 1, "cannot read a partitioner"),
        ("orders.csv --by customer -n 2 --format parquet", 1, "as Parquet"),
        ("orders.csv --by customer -n 2 -o ./orders.csv", 1, "the input"),
        ("orders.csv --by customer -n 2 -o out.xlsx", 1, ".parquet"),
        ("orders.csv --by customer -n 2 -o no/out.csv", 1, "no folder"),
        ("orders.csv --by customer -n 2 --save-partitioner ./out.parquet", 1, "a file of its own"),
        ("orders.csv --by id:int --by ID:bigint -n 2", 1, "named twice"),
    ],
)
def test_bad_input_gets_one_error_and_no_output(run, arguments, status, cause):
    assert cause in run(f"assign -o out.parquet {arguments}", status).stderr.partition("Error: ")[2]
    assert os.listdir() == ["orders.csv"]


def test_a_late_failure_leaves_the_old_output(run):
    Path("a.csv").write_text("k\n" + "1234\n" * 900_000 + "x\n")
    Path("out.csv").write_text("old")
    assert "900000" in run("assign a.csv --by k:int -n 2 -o out.csv", 1).stderr.replace(",", "")
    assert Path("out.csv").read_text() == "old" and len(os.listdir()) == 3


def test_a_closed_pipe_ends_quietly_and_pandas_never_loads():
    Path("a.csv").write_text("k\n" + "abcd\n" * 500_000)
    command = [sys.executable, "-X", "importtime", *FASTPART[1:], "assign", "a.csv", "--by", "k", "-n", "2"]
    with open("log", "w") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        assert process.stdout.readline() == b"k,partition\n"
        process.stdout.close()
    lines = Path("log").read_text().splitlines()
    assert process.returncode == 141
    assert [line.split()[0] for line in lines if not line.startswith("import time")] == ["scheme"]
    assert not [line for line in lines if " pandas." in line or " rich" in line]


@pytest.mark.parametrize("command", ["", *cli.commands])
def test_each_help_has_an_example(run, command):
    assert f"  fastpart {command}" in run(f"{command} --help").stdout.partition("Example")[2]


@pytest.mark.parametrize("scheme", ["spark-sql", "range"])
def test_no_rows_give_no_rows_and_sparks_stale_schema_is_dropped(run, scheme):
    metadata = {"org.apache.spark.sql.parquet.row.metadata": "{}", "owner": "us"}
    pq.write_table(pa.schema({"k": "int64"}, metadata).empty_table(), "a.parquet")
    run(f"assign a.parquet --by k -n 4 --scheme {scheme} -o b.parquet")
    out = pq.read_table("b.parquet")
    assert out.to_pydict() == {"k": [], "partition": []} and out.schema.metadata == {b"owner": b"us"}


def test_hive_1_hashes_a_varchar_unlike_a_string_by_every_route(run):
    keys, expected, rule = ["abc", "Spark", "x"], [145, 44, 151], fp.HivePartitioner(200, 1)
    Path("a.csv").write_text("k\n" + "\n".join(keys))
    assert ids(run("assign a.csv --by 'k:varchar(9)' -n 200 --scheme hive-v1")) == expected
    assert ids(run("assign a.csv --by k:string -n 200 --scheme hive-v1")) == [154, 93, 120]
    assert [rule.get_partition(key, types="VARCHAR(9)") for key in keys] == expected
    assert rule.assign([[key] for key in keys], types=["array<varchar(9)>"]).tolist() == expected
    assert fp.skew("a.csv", rule, "k", types="varchar(9)").sizes.nonzero()[0].tolist() == sorted(expected)
    parts = fp.Dataset.read("a.csv").partition_by(rule, "k", types={"k": "varchar(9)"}).partitions()
    assert [parts[at]["k"][0].as_py() for at in expected] == keys
    with pytest.raises(TypeError, match="varchar 'k' unlike a string"):
        fp.Dataset.read("a.csv", types={"k": "varchar(9)"}).partition_by(rule, "k")


def test_sparks_csv_options_are_named_as_the_shell_takes_them(run):
    Path("a.csv").write_text('1,"say \\"hi\\""\n')
    assert "--no-header" in run("assign a.csv --by _c1 -n 4", 1).stderr
    remedy = (
        run("assign a.csv --by _c1 -n 4 --no-header", 1)
        .stderr.partition("Spark writes it, give ")[2]
        .partition(";")[0]
    )
    assert run(f"assign a.csv --by _c1 -n 1 --no-header {remedy}").stdout.endswith('1,"say ""hi""",0\n')
