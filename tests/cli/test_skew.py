import json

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


def test_the_salted_join_is_printed(run):
    sql = fp.skew("orders.csv", 8, "customer").advice.spark_sql("facts", "names")
    assert sql in run("skew orders.csv --by customer -n 8").stdout
    assert json.loads(run("skew orders.csv --by customer -n 8 --json").stdout)["advice"]["spark_sql"] == sql


@pytest.mark.parametrize("options", ["", "-n 8", "-n 4,8", "--scheme iceberg", "--infer-types --type id:int"])
def test_a_target_size_recommends_a_count(run, options):
    assert (
        "Recommended: 1 bucket " in run(f"skew orders.csv --by customer --target-size 128MB {options}").stdout
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--target-size"),
        ("-n 4,x", "not a valid integer"),
        ("-n 4,8 --plot a.svg", "--plot draws one report"),
    ],
)
def test_bad_options(run, options, message):
    assert message in run(f"skew orders.csv --by customer {options}", 2).stderr
