"""Frozen values that each state one system's rule and call its kernel."""

from collections.abc import Callable
from functools import partial

from fastpart.partitioners.base import Partitioner
from fastpart.partitioners.custom import CustomPartitioner
from fastpart.partitioners.flink import FlinkPartitioner
from fastpart.partitioners.hive import HivePartitioner
from fastpart.partitioners.iceberg import IcebergPartitioner
from fastpart.partitioners.indices import GridPartitioner, PartitionIdPassthrough
from fastpart.partitioners.kafka import KafkaPartitioner
from fastpart.partitioners.ranges import RangePartitioner
from fastpart.partitioners.spark import (
    HashPartitioner,
    PySparkPartitioner,
    PythonPartitioner,
    SqlHashPartitioner,
    as_partitioner,
)

# The partitioners that a count alone settles, by their name on the command line.
SCHEMES: dict[str, Callable[[int], Partitioner]] = {
    "spark-sql": SqlHashPartitioner,
    "spark-rdd": HashPartitioner,
    "pyspark": PySparkPartitioner,
    "kafka": KafkaPartitioner,
    "kafka-crc32": partial(KafkaPartitioner, algorithm="crc32"),
    "kafka-fnv1a": partial(KafkaPartitioner, algorithm="fnv1a"),
    "iceberg": IcebergPartitioner,
    "hive-v1": partial(HivePartitioner, version=1),
    "hive-v2": partial(HivePartitioner, version=2),
    "flink": FlinkPartitioner,
}

__all__ = [
    "SCHEMES",
    "CustomPartitioner",
    "FlinkPartitioner",
    "GridPartitioner",
    "HashPartitioner",
    "HivePartitioner",
    "IcebergPartitioner",
    "KafkaPartitioner",
    "PartitionIdPassthrough",
    "Partitioner",
    "PySparkPartitioner",
    "PythonPartitioner",
    "RangePartitioner",
    "SqlHashPartitioner",
    "as_partitioner",
]
