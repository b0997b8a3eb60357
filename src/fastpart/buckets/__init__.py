"""Writes, verifies and compacts bucketed tables that Spark joins without a shuffle."""

from fastpart.buckets.compaction import Compaction, compact
from fastpart.buckets.verify import Problem, Verification, verify_buckets
from fastpart.buckets.write import BucketedTable, write_buckets

__all__ = [
    "BucketedTable",
    "Compaction",
    "Problem",
    "Verification",
    "compact",
    "verify_buckets",
    "write_buckets",
]
