"""Kafka, Iceberg, Hive, Flink and the other schemes

Everything here runs on one thread, into 200 partitions, and strings have 4 to 32 bytes. Each scheme is timed beside
fastpart's own SQL hash on the same ten million keys. The Python loops get a million keys as a ready list of bytes.
mmh3 computes another hash than Kafka's, and stands for the best that a loop over a compiled hash can do.
"""

import mmh3
import numpy as np
import pyarrow as pa
import pytest
from kafka.partitioner.default import murmur2
from pyiceberg_core import transform

import fastpart as fp
from fastpart.bench.keys import PARTITIONS, ROWS, int64_keys, string_keys
from tests.conformance.rules import PARTITIONERS
from tests.oracle.keys import RECORDED_ROWS, cases
from tests.oracle.recorded import load

LOOP_ROWS = 1_000_000
KEYS = {"int64": lambda rows: pa.array(int64_keys(rows)), "string": string_keys}
RECORDED_FROM = {
    "iceberg": "iceberg",
    "kafka": "kafka-java",
    "kafka-crc32": "kafka-clients",
    "kafka-fnv1a": "kafka-clients",
    "hive-v1": "hive",
    "hive-v2": "hive-trino",
    "flink": "flink",
    "spark-rdd": "spark-core",
    "pyspark": "pyspark",
    "spark-sql": "spark-sql",
}


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)


@pytest.fixture(scope="module", params=KEYS)
def column(request, scaled):
    """Random keys that end with those whose real answers are recorded."""
    known = cases(RECORDED_ROWS)[request.param].columns[0].drop_null()
    return request.param, pa.concat_arrays([KEYS[request.param](scaled(ROWS))[len(known) :], known])


def check(scheme, column, ids):
    kind, keys = column
    known = cases(RECORDED_ROWS)[kind].columns[0]
    expected = pa.array(load(RECORDED_FROM[scheme])[f"{scheme}/{kind}/{PARTITIONS}"]).filter(known.is_valid())
    assert ids[-len(expected) :].tolist() == expected.to_pylist()
    step = len(keys) // 1000
    place = PARTITIONERS[scheme](PARTITIONS).get_partition
    assert ids[::step].tolist() == [place(key) for key in keys[::step].to_pylist()]


@pytest.mark.parametrize("ours", [True, False], ids=["scheme", "sql"])
@pytest.mark.parametrize("scheme", [scheme for scheme in RECORDED_FROM if scheme != "spark-sql"])
def test_scheme_beside_the_sql_hash(race, column, scheme, ours):
    kind, keys = column
    timed, contender, goal = (scheme, "fastpart", None) if ours else ("spark-sql", "fastpart's SQL hash", 0.5)
    partitioner = PARTITIONERS[timed](PARTITIONS)
    check(timed, column, race(f"{scheme}, {kind}", contender, lambda: partitioner.assign(keys), goal=goal))


def test_pyiceberg_core(race, column):
    kind, keys = column
    ids = race(
        f"iceberg, {kind}", "pyiceberg-core", lambda: transform.bucket(keys, PARTITIONS), goal=10, rounds=3
    )
    np.testing.assert_array_equal(ids.to_numpy(), fp.IcebergPartitioner(PARTITIONS).assign(keys))


def kafka_python(keys):
    return [(murmur2(key) & 0x7FFFFFFF) % PARTITIONS for key in keys]


def mmh3_loop(keys, hash=mmh3.hash):
    return [(hash(key) & 0x7FFFFFFF) % PARTITIONS for key in keys]


@pytest.mark.parametrize("contender", ["fastpart", "kafka-python", "an mmh3 loop"])
def test_kafka_beside_python_loops(race, scaled, contender):
    case = "kafka, a million strings"
    keys, partitioner = string_keys(scaled(LOOP_ROWS)), fp.KafkaPartitioner(PARTITIONS)
    listed = keys.cast(pa.binary()).to_pylist()
    if contender == "fastpart":
        ids = race(case, contender, lambda: partitioner.assign(keys))
        assert ids[::50].tolist() == kafka_python(listed[::50])
    elif contender == "kafka-python":
        ids = race(case, contender, lambda: kafka_python(listed), goal=200, rounds=2, warmup=0)
        assert ids == partitioner.assign(keys).tolist()
    else:
        ids = race(case, contender, lambda: mmh3_loop(listed), goal=5)
        assert ids == fp.IcebergPartitioner(PARTITIONS).assign(keys).tolist()
