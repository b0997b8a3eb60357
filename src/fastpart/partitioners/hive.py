"""Hive's bucketing."""

from fastpart._checks import check_choice, check_count
from fastpart._kernels.hive import HiveBucket
from fastpart.keys.schemes import SIGNED, Scheme
from fastpart.partitioners.base import Partitioner

_BOTH = f"boolean, {SIGNED}, float, double, date, string"
_VERSIONS = {
    1: Scheme("Hive's bucketing version 1", f"{_BOTH}, binary, timestamp, decimal, array, struct"),
    2: Scheme("Hive's bucketing version 2", _BOTH),
}


class HivePartitioner(Partitioner):
    """The bucket of a ``CLUSTERED BY`` table whose ``bucketing_version`` is ``version``: 1 or 2.

    >>> fp.HivePartitioner(200, 2).get_partition("abc")
    177
    """

    version: int

    def __init__(self, n: int, version: int) -> None:
        n = check_count(n, "the number of partitions")
        check_choice(version, "version", _VERSIONS)
        self._define(n, _VERSIONS[version], HiveBucket(n, version), n=n, version=version)
