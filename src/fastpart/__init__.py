"""Put keys in the partitions that Apache Spark would, over whole columns and with no JVM."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# A layer loads on first use, so that assigning a key does not pay for Parquet, the shuffle or Dask.
_LAYERS = {
    "_kernels.threads": ["get_num_threads", "set_num_threads"],
    "buckets": ["compact", "verify_buckets", "write_buckets"],
    "grouping": ["Plan", "balance", "coalesce", "coalesce_adaptive", "round_robin"],
    "lineage": [
        "Dataset",
        "Dependency",
        "NarrowDependency",
        "OneToOneDependency",
        "PruneDependency",
        "RangeDependency",
        "ShuffleDependency",
    ],
    "partitioners": [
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
    ],
    "shuffle": ["Aggregator", "Shuffle", "split"],
    "skewness": ["skew"],
}
_HOMES = {name: layer for layer, names in _LAYERS.items() for name in names}

if TYPE_CHECKING:
    from fastpart import hashes as hashes
    from fastpart._kernels.threads import get_num_threads as get_num_threads
    from fastpart._kernels.threads import set_num_threads as set_num_threads
    from fastpart.buckets import compact as compact
    from fastpart.buckets import verify_buckets as verify_buckets
    from fastpart.buckets import write_buckets as write_buckets
    from fastpart.grouping import Plan as Plan
    from fastpart.grouping import balance as balance
    from fastpart.grouping import coalesce as coalesce
    from fastpart.grouping import coalesce_adaptive as coalesce_adaptive
    from fastpart.grouping import round_robin as round_robin
    from fastpart.lineage import Dataset as Dataset
    from fastpart.lineage import Dependency as Dependency
    from fastpart.lineage import NarrowDependency as NarrowDependency
    from fastpart.lineage import OneToOneDependency as OneToOneDependency
    from fastpart.lineage import PruneDependency as PruneDependency
    from fastpart.lineage import RangeDependency as RangeDependency
    from fastpart.lineage import ShuffleDependency as ShuffleDependency
    from fastpart.partitioners import CustomPartitioner as CustomPartitioner
    from fastpart.partitioners import FlinkPartitioner as FlinkPartitioner
    from fastpart.partitioners import GridPartitioner as GridPartitioner
    from fastpart.partitioners import HashPartitioner as HashPartitioner
    from fastpart.partitioners import HivePartitioner as HivePartitioner
    from fastpart.partitioners import IcebergPartitioner as IcebergPartitioner
    from fastpart.partitioners import KafkaPartitioner as KafkaPartitioner
    from fastpart.partitioners import Partitioner as Partitioner
    from fastpart.partitioners import PartitionIdPassthrough as PartitionIdPassthrough
    from fastpart.partitioners import PySparkPartitioner as PySparkPartitioner
    from fastpart.partitioners import PythonPartitioner as PythonPartitioner
    from fastpart.partitioners import RangePartitioner as RangePartitioner
    from fastpart.partitioners import SqlHashPartitioner as SqlHashPartitioner
    from fastpart.shuffle import Aggregator as Aggregator
    from fastpart.shuffle import Shuffle as Shuffle
    from fastpart.shuffle import split as split
    from fastpart.skewness import skew as skew
else:
    __all__ = ["hashes", *_HOMES]

    def __getattr__(name):
        if name == "hashes":
            return import_module("fastpart.hashes")
        if name not in _HOMES:
            raise AttributeError(f"module 'fastpart' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"fastpart.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
