"""The same questions, on more keys and on real data, put to the real systems as they are installed now."""

import numpy as np
import pytest

import fastpart as fp
from tests.conformance.rules import assert_agrees
from tests.oracle import other_systems, pyspark_rdd, spark_core, spark_sql
from tests.oracle.datasets import flights, lineitem
from tests.oracle.keys import LIVE_ROWS, Case, cases, cases_for

pytestmark = pytest.mark.live

FLIGHT_KEYS = ["tailnum", "dep_time", "time_hour", "air_time", "carrier flight", "year month day origin dest"]
TPCH_KEYS = ["l_orderkey", "l_comment", "l_extendedprice", "l_shipdate", "l_orderkey l_linenumber l_shipmode"]


@pytest.fixture(scope="module")
def real_data():
    """Whole tables for Spark SQL."""
    return [
        {key: Case(tuple(table[name].combine_chunks() for name in key.split())) for key in keys}
        for table, keys in [(flights(), FLIGHT_KEYS), (lineitem(0.01), TPCH_KEYS)]
    ]


@pytest.fixture(scope="module")
def keys(real_data):
    """The generated keys, and rows from all over the real tables, for the oracles that take a key at a time."""
    found = dict(cases(LIVE_ROWS))
    for table in real_data:
        found |= {name: case.take(range(0, len(case), len(case) // 3000)) for name, case in table.items()}
    return found


def test_spark_sql(spark):
    keys = cases_for("spark-sql", LIVE_ROWS)
    assert_agrees(keys, spark_sql.ask_hashes(spark, keys))


def test_spark_sql_on_real_data(spark, real_data):
    for table in real_data:
        assert_agrees(table, spark_sql.ask_hashes(spark, table))


def test_spark_core(jvm, keys):
    assert_agrees(keys, spark_core.ask_hashes(jvm, keys))


def test_pyspark(spark, keys):
    assert_agrees(keys, pyspark_rdd.ask_hashes(keys) | pyspark_rdd.ask_shuffles(spark, keys))


def test_hive(jvm, keys):
    assert_agrees(keys, other_systems.ask_hive(jvm, keys))


def test_iceberg(keys):
    assert_agrees(keys, other_systems.ask_iceberg(keys))


def test_kafka_clients(keys):
    assert_agrees(keys, other_systems.ask_kafka_clients(keys))


@pytest.mark.parametrize(("algorithm", "setting"), [("crc32", "consistent"), ("fnv1a", "fnv1a")])
def test_kafka_producer(algorithm, setting):
    keys = cases(LIVE_ROWS)["binary"].columns[0]
    n, ids = other_systems.ask_kafka_producer(setting, keys.to_pylist())
    assert n > 1
    np.testing.assert_array_equal(fp.KafkaPartitioner(n, algorithm=algorithm).assign(keys), ids)
