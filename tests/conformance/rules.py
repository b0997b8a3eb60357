"""Turns a question put to a real system, "rule/case/count", into the same question for fastpart."""

from functools import cache, partial

import numpy as np
import pytest

import fastpart as fp

PARTITIONERS = {
    "spark-sql": lambda n: fp.SqlHashPartitioner(n),
    "spark-rdd": lambda n: fp.HashPartitioner(n, time_api="java.time"),
    "spark-rdd-2.12": lambda n: fp.HashPartitioner(n, scala="2.12", time_api="java.time"),
    "spark-rdd-java.sql": lambda n: fp.HashPartitioner(n, time_api="java.sql"),
    "python": lambda n: fp.PythonPartitioner(n),
    "pyspark": lambda n: fp.PySparkPartitioner(n),
    "pyspark-3.10": lambda n: fp.PySparkPartitioner(n, python="3.10"),
    "kafka": lambda n, **options: fp.KafkaPartitioner(n, **options),
    "kafka-crc32": lambda n: fp.KafkaPartitioner(n, algorithm="crc32"),
    "kafka-fnv1a": lambda n: fp.KafkaPartitioner(n, algorithm="fnv1a"),
    "iceberg": lambda n, **options: fp.IcebergPartitioner(n, **options),
    "hive-v1": lambda n: fp.HivePartitioner(n, 1),
    "hive-v2": lambda n: fp.HivePartitioner(n, 2),
    "flink": lambda n, **options: fp.FlinkPartitioner(n, **options),
    "flink-720": lambda n, **options: fp.FlinkPartitioner(n, max_parallelism=720, **options),
}
HASHES = {
    "spark_hash": lambda: fp.hashes.spark_hash,
    "spark_xxhash64": lambda: fp.hashes.spark_xxhash64,
    "java_hash_code": lambda: partial(fp.hashes.java_hash_code, time_api="java.time"),
    "java_hash_code-2.12": lambda: partial(fp.hashes.java_hash_code, scala="2.12", time_api="java.time"),
    "portable_hash": lambda: fp.hashes.portable_hash,
    "portable_hash-3.10": lambda: partial(fp.hashes.portable_hash, python="3.10"),
}
HAVE_UNPLACED = {"kafka", "iceberg", "flink", "flink-720"}


class Answer:
    """What a real system said. ``rows`` are those that it gave a fixed place, and ``values`` is -1 for the rest."""

    def __init__(self, question, values):
        self.question = question
        self.rule, self.case, *count = question.split("/")
        self.n = int(count[0]) if count else None
        placed = np.array([value is not None for value in values])
        self.rows, self.unplaced_rows = np.flatnonzero(placed), np.flatnonzero(~placed)
        self.values = np.array([-1 if value is None else value for value in values], np.int64)

    @property
    def partitioner(self):
        return _partitioner(self.rule, self.n)

    @property
    def function(self):
        return HASHES[self.rule]() if self.n is None else self.partitioner.assign


@cache
def _partitioner(rule, n):
    return PARTITIONERS[rule](n)


def disagreement(function, columns, types, expected):
    """Return how a call's result differs from the expected one, or None."""
    try:
        found = function(*columns, types=types)
    except (TypeError, ValueError) as error:
        return f"refused: {error!r}"
    if len(found) != len(expected):
        return f"{len(found)} results for {len(expected)} rows"
    wrong = np.flatnonzero(found != expected)
    if len(wrong):
        return f"{len(wrong)} of {len(found)} differ; row {wrong[0]} gives {found[wrong[0]]}, not {expected[wrong[0]]}"
    return None


def assert_none(disagreements):
    """Report a test's disagreements together: their pattern points to the cause."""
    assert disagreements, "nothing was compared"
    if lines := [f"{where}: {what}" for where, what in disagreements.items() if what]:
        pytest.fail("\n".join([f"{len(lines)} of {len(disagreements)} disagree", *lines[:30]]), pytrace=False)


def assert_agrees(cases, answers):
    """Check each answer on the plain form of its keys."""
    found = {}
    for answer in (Answer(*item) for item in answers.items()):
        case = cases[answer.case].take(answer.rows)
        found[answer.question] = disagreement(
            answer.function, case.columns, case.types, answer.values[answer.rows]
        )
    assert_none(found)
