import json
from pathlib import Path

import pytest

import fastpart as fp


def test_every_scheme_is_compared_at_every_count(run):
    command = "skew orders.csv --by customer --scheme kafka,spark-sql -n 4,8 --keep-unplaced"
    kafka = [fp.KafkaPartitioner(count, unplaced=-1) for count in (4, 8)]
    rules = [*kafka, 4, 8]
    moved = [report.moved for report in fp.skew("orders.csv", rules, "customer")]
    assert [report["moved"] for report in json.loads(run(f"{command} --json").stdout)] == moved
    header, *lines = map(str.split, run(command).stdout.splitlines())
    assert [line[header.index("moved")] for line in lines] == [f"{share:.1%}" for share in moved]


def test_saved_partitioners_and_repeated_options_are_all_compared(run):
    for count in 4, 8:
        Path(f"{count}.json").write_text(fp.SqlHashPartitioner(count).to_json())
    command = "skew orders.csv --by customer -n 4 -n 5 --partitioner 4.json --partitioner 8.json"
    _, *lines = map(str.split, run(command).stdout.splitlines())
    assert [line[:2] for line in lines] == [
        ["4.json", "4"],
        ["8.json", "8"],
        ["spark-sql", "4"],
        ["spark-sql", "5"],
    ]
    assert [line[5] == "0.0%" for line in lines] == [True, False, True, False]


def test_the_salted_join_is_printed(run):
    sql = fp.skew("orders.csv", 8, "customer").advice.spark_sql("facts", "names")
    assert sql in run("skew orders.csv --by customer -n 8").stdout
    assert json.loads(run("skew orders.csv --by customer -n 8 --json").stdout)["advice"]["spark_sql"] == sql


@pytest.mark.parametrize("options", ["", "-n 8", "-n 4,8", "--scheme iceberg", "--infer-types --type id:int"])
def test_a_target_size_recommends_a_count(run, options):
    printed = run(f"skew orders.csv --by customer --target-size 128MB {options}").stdout
    assert "Recommended: 1 bucket " in printed and "salt" not in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--target-size"),
        ("-n 4,x", "not a valid integer"),
        ("-n 4 --scheme kafka,", "empty value"),
        ("--partitioner a.json --scheme kafka", "give the number of partitions"),
        ("-n 4,8 --plot a.svg", "--plot draws one report"),
    ],
)
def test_bad_options(run, options, message):
    assert message in run(f"skew orders.csv --by customer {options}", 2).stderr
