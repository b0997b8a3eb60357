"""The SQL of `Advice.spark_sql`. The live tests run it in Spark, beside the plain join."""

import datetime
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart.skewness.identical_rows import IdenticalRows

PARTITIONS = 16
SHUFFLED_JOIN = {
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.shuffle.partitions": str(PARTITIONS),
}


def skewed_positions(num_keys, num_rows=4000):
    """Half of the rows have key 0, and a tenth have key 1."""
    random = np.random.default_rng(0)
    return np.concatenate(
        [
            np.zeros(num_rows // 2, int),
            np.ones(num_rows // 10, int),
            random.integers(2, num_keys, num_rows * 2 // 5),
        ]
    )


def write_sql(facts, by="k", names=("facts", "names"), **options):
    return fp.skew(facts, PARTITIONS, by).advice.spark_sql(*names, **options)


def test_names_are_quoted():
    facts = pa.table({"a `key`": skewed_positions(500)})
    sql = write_sql(facts, "a `key`", ("db.my facts", ["db", "a.b`; DROP TABLE c"]))
    assert "`db`.`my facts`" in sql and "`db`.`a.b``; DROP TABLE c`" in sql and "`a ``key```" in sql
    assert "data.`other`" in write_sql(facts, "a `key`", on="other")
    with pytest.raises(ValueError, match="one name for each key column"):
        write_sql(facts, "a `key`", on=["a", "b"])


def test_the_salt_is_a_hash_of_the_row_unless_rows_are_identical():
    keys = skewed_positions(500)
    assert "SORT BY" not in write_sql(pa.table({"k": keys, "id": np.arange(len(keys))}))
    assert "SORT BY" in write_sql(pa.table({"k": keys, "id": np.where(keys, np.arange(len(keys)), 0)}))


@pytest.mark.parametrize("batch_rows", [1000, 10**6])
def test_the_chance_of_identical_rows_is_estimated_from_a_sample(batch_rows):
    identical = IdenticalRows()
    rows = pa.table({"a": np.arange(200_000) // 2000, "b": pa.nulls(200_000, pa.map_(pa.int8(), pa.int8()))})
    assert sum(map(len, identical.add_each(rows.to_batches(batch_rows)))) == len(rows)
    assert identical.estimate_match_chance() == pytest.approx(0.01, rel=0.1)


@pytest.fixture
def join_in_spark(spark):
    """Return a function that checks the salted join of two Arrow tables against the plain one."""
    before = {name: spark.conf.get(name) for name in SHUFFLED_JOIN}
    for name, value in SHUFFLED_JOIN.items():
        spark.conf.set(name, value)

    def run(facts, names, by):
        spark.createDataFrame(facts).coalesce(2).createOrReplaceTempView("facts")
        spark.createDataFrame(names).coalesce(2).createOrReplaceTempView("names")
        using = ", ".join("`" + name.replace("`", "``") + "`" for name in by)
        plain = spark.sql(f"SELECT * FROM facts JOIN names USING ({using})")
        salted = spark.sql(write_sql(facts, by))
        assert salted.dtypes == plain.dtypes
        parts = salted.rdd.glom().collect()
        assert Counter(repr(row) for part in parts for row in part) == Counter(map(repr, plain.collect()))
        sizes = list(map(len, parts))
        assert len(sizes) == PARTITIONS and 0 < max(sizes) <= 2 * np.mean(sizes)

    yield run
    for name, value in before.items():
        spark.conf.set(name, value)


@pytest.mark.live
@pytest.mark.parametrize("has_ids", [True, False])
def test_spark_gives_the_plain_joins_rows_evenly(join_in_spark, has_ids):
    keys = pa.array(["it's ${x} \\ `hot`", "é\n", *map(str, range(498)), None])
    positions = np.append(skewed_positions(500), [500] * 20)
    facts = {"a `k`": keys.take(positions)}
    if has_ids:
        tags = pa.array([[("x", 1)]] * len(positions), pa.map_(pa.string(), pa.int32()))
        facts = {"salt": np.arange(len(positions)), **facts, "data": tags}
    names = pa.table({"salt": np.arange(501), "a `k`": keys, "l": np.arange(501)})
    join_in_spark(pa.table(facts), pa.concat_tables([names, names.slice(7, 3)]), ["a `k`"])


@pytest.mark.live
def test_keys_with_the_same_number_of_salts_share_a_line(join_in_spark):
    names = pa.table({"a": np.arange(5) // 2, "b": np.arange(5) % 2})
    facts = names.take(np.arange(4000) % 5).append_column("id", [np.arange(4000)])
    assert " OR " in write_sql(facts, ["a", "b"])
    join_in_spark(facts, names, ["a", "b"])


@pytest.mark.live
def test_spark_reads_the_literal_of_each_key_type(join_in_spark):
    numbers = np.arange(500)
    moment = datetime.datetime(2024, 5, 6, 7, 8, 9, 123456)
    names = pa.table(
        {
            "long": np.where(numbers, numbers, -(2**63)),
            "byte": pa.array([-128] * 500, pa.int8()),
            "double": np.where(numbers, 0.1, np.nan),
            "float": np.full(500, 0.1, np.float32),
            "decimal": pa.array([Decimal("-1.50")] * 500, pa.decimal128(30, 2)),
            "binary": [b"\x00\xff"] * 500,
            "boolean": [True] * 500,
            "date": [moment.date()] * 500,
            "instant": pa.array([moment] * 500, pa.timestamp("us", "UTC")),
            "list": [[1, 2]] * 500,
            "struct": [{"a": "x"}] * 500,
        }
    )
    facts = names.take(skewed_positions(500, 2000))
    join_in_spark(facts.append_column("id", [np.arange(len(facts))]), names, names.column_names)


@pytest.mark.live
@pytest.mark.parametrize("copies", [1, 500])
def test_a_rows_salt_does_not_depend_on_the_order_of_its_tasks_rows(spark, join_in_spark, copies):
    keys = skewed_positions(500)
    facts = pa.table({"k": keys, "id": np.arange(len(keys)) // copies})
    spark.createDataFrame(pa.table({"k": np.arange(500)})).createOrReplaceTempView("names")
    placed = []
    for rows in facts, facts.take(np.random.default_rng(0).permutation(len(facts))):
        spark.createDataFrame(rows).coalesce(1).createOrReplaceTempView("facts")
        placed.append([Counter(part) for part in spark.sql(write_sql(facts)).rdd.glom().collect()])
    assert placed[0] == placed[1]
