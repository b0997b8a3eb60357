"""Put keys in the partitions that Apache Spark would, over whole columns and with no JVM."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# A layer loads on first use, so that assigning a key does not pay for Parquet, the shuffle or Dask.
_LAYERS = {
    "_runtime.threads": ["get_num_threads", "set_num_threads"],
    "buckets.change.applying": ["RowChanges"],
    "buckets.change.delete": ["delete"],
    "buckets.change.upsert": ["upsert"],
    "buckets.describe": ["TableDescription"],
    "buckets.compaction": ["Compaction", "Merge", "compact"],
    "buckets.table": ["Table", "open_table"],
    "buckets.findings": ["Verification"],
    "buckets.verify": ["verify_buckets"],
    "buckets.write": ["BucketedTable", "write_buckets"],
    "errors": [
        "AmbiguousKeyError",
        "BrokenTableError",
        "CommitUnknownError",
        "CommitWarning",
        "FastpartError",
        "FileChangedError",
        "MemoryLimitWarning",
        "NotEnoughMemoryError",
        "RecoveryError",
        "RefusedKeyError",
        "RerunMismatchError",
        "SchemaMismatchError",
        "SumOverflowError",
        "WriteConflictError",
    ],
    "grouping": ["Plan", "balance", "coalesce", "coalesce_adaptive", "round_robin"],
    "io.options": ["CsvOptions"],
    "layouts.folder.layout": ["Layout"],
    "layouts.verifying": ["Problem"],
    "layouts.writing": ["WrittenFile"],
    "lineage.dataset": ["Dataset"],
    "lineage.dependencies": [
        "Dependency",
        "NarrowDependency",
        "OneToOneDependency",
        "PruneDependency",
        "RangeDependency",
        "ShuffleDependency",
    ],
    "lineage.stages": ["Stage"],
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
    "shuffle.aggregate.aggregator": ["Aggregator"],
    "shuffle.serializers": ["Serializer"],
    "shuffle.shuffler": ["Shuffle"],
    "shuffle.block_store": ["Stats"],
    "shuffle.splitting": ["Parts", "split"],
    "skewness.measure": ["skew"],
    "skewness.report": ["Advice", "BucketAdvice", "HotKey", "SkewReport"],
}
_HOMES = {name: layer for layer, names in _LAYERS.items() for name in names}

if TYPE_CHECKING:
    from fastpart import hashes as hashes
    from fastpart._runtime.threads import get_num_threads as get_num_threads
    from fastpart._runtime.threads import set_num_threads as set_num_threads
    from fastpart.buckets.change.applying import RowChanges as RowChanges
    from fastpart.buckets.change.delete import delete as delete
    from fastpart.buckets.change.upsert import upsert as upsert
    from fastpart.buckets.compaction import Compaction as Compaction
    from fastpart.buckets.compaction import Merge as Merge
    from fastpart.buckets.compaction import compact as compact
    from fastpart.buckets.describe import TableDescription as TableDescription
    from fastpart.buckets.findings import Verification as Verification
    from fastpart.buckets.table import Table as Table
    from fastpart.buckets.table import open_table as open_table
    from fastpart.buckets.verify import verify_buckets as verify_buckets
    from fastpart.buckets.write import BucketedTable as BucketedTable
    from fastpart.buckets.write import write_buckets as write_buckets
    from fastpart.errors import AmbiguousKeyError as AmbiguousKeyError
    from fastpart.errors import BrokenTableError as BrokenTableError
    from fastpart.errors import CommitUnknownError as CommitUnknownError
    from fastpart.errors import CommitWarning as CommitWarning
    from fastpart.errors import FastpartError as FastpartError
    from fastpart.errors import FileChangedError as FileChangedError
    from fastpart.errors import MemoryLimitWarning as MemoryLimitWarning
    from fastpart.errors import NotEnoughMemoryError as NotEnoughMemoryError
    from fastpart.errors import RecoveryError as RecoveryError
    from fastpart.errors import RefusedKeyError as RefusedKeyError
    from fastpart.errors import RerunMismatchError as RerunMismatchError
    from fastpart.errors import SchemaMismatchError as SchemaMismatchError
    from fastpart.errors import SumOverflowError as SumOverflowError
    from fastpart.errors import WriteConflictError as WriteConflictError
    from fastpart.grouping import Plan as Plan
    from fastpart.grouping import balance as balance
    from fastpart.grouping import coalesce as coalesce
    from fastpart.grouping import coalesce_adaptive as coalesce_adaptive
    from fastpart.grouping import round_robin as round_robin
    from fastpart.io.options import CsvOptions as CsvOptions
    from fastpart.layouts.folder.layout import Layout as Layout
    from fastpart.layouts.verifying import Problem as Problem
    from fastpart.layouts.writing import WrittenFile as WrittenFile
    from fastpart.lineage.dataset import Dataset as Dataset
    from fastpart.lineage.dependencies import Dependency as Dependency
    from fastpart.lineage.dependencies import NarrowDependency as NarrowDependency
    from fastpart.lineage.dependencies import OneToOneDependency as OneToOneDependency
    from fastpart.lineage.dependencies import PruneDependency as PruneDependency
    from fastpart.lineage.dependencies import RangeDependency as RangeDependency
    from fastpart.lineage.dependencies import ShuffleDependency as ShuffleDependency
    from fastpart.lineage.stages import Stage as Stage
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
    from fastpart.shuffle.aggregate.aggregator import Aggregator as Aggregator
    from fastpart.shuffle.block_store import Stats as Stats
    from fastpart.shuffle.serializers import Serializer as Serializer
    from fastpart.shuffle.shuffler import Shuffle as Shuffle
    from fastpart.shuffle.splitting import Parts as Parts
    from fastpart.shuffle.splitting import split as split
    from fastpart.skewness.measure import skew as skew
    from fastpart.skewness.report import Advice as Advice
    from fastpart.skewness.report import BucketAdvice as BucketAdvice
    from fastpart.skewness.report import HotKey as HotKey
    from fastpart.skewness.report import SkewReport as SkewReport
else:
    __all__ = ["hashes", *_HOMES]

    def __getattr__(name):
        if name in ("hashes", "io"):
            return import_module(f"fastpart.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'fastpart' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"fastpart.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
