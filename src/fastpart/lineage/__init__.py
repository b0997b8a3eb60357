"""Datasets, the dependencies between their partitions, their stages, and the engines that run those."""

from fastpart.lineage.dataset import Dataset
from fastpart.lineage.dependencies import (
    Dependency,
    NarrowDependency,
    OneToOneDependency,
    PruneDependency,
    RangeDependency,
    ShuffleDependency,
)
from fastpart.lineage.jobs import run_partitions
from fastpart.lineage.sources import input_sources

__all__ = [
    "Dataset",
    "Dependency",
    "NarrowDependency",
    "OneToOneDependency",
    "PruneDependency",
    "RangeDependency",
    "ShuffleDependency",
    "input_sources",
    "run_partitions",
]
