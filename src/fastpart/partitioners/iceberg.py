"""Iceberg's bucket transform."""

from fastpart._checks import check_choice, check_count
from fastpart._kernels.rules.iceberg import IcebergBucket
from fastpart.keys.schemes import SIGNED, UNPLACED_ADVICE, Scheme
from fastpart.partitioners.base import Partitioner

_ICEBERG = Scheme(
    "Iceberg's bucket transform",
    f"{SIGNED}, uint8, uint16, uint32, decimal, date, time, timestamp, string, binary, uuid",
    {"null": f"Iceberg gives a null a null bucket; {UNPLACED_ADVICE}", "shape": "it buckets one column"},
)


class IcebergPartitioner(Partitioner):
    """Iceberg's ``bucket[n]`` partition transform, which takes one key column.

    Args:
        n: The number of buckets.
        unplaced: -1 gives a null key the id -1. By default a null key raises `RefusedKeyError`.

    >>> fp.IcebergPartitioner(16).get_partition("iceberg")
    9
    """

    def __init__(self, n: int, *, unplaced: int | None = None) -> None:
        n = check_count(n, "the number of partitions")
        check_choice(unplaced, "unplaced", (None, -1))
        self._define(n, _ICEBERG, IcebergBucket(n, unplaced == -1), n=n, unplaced=unplaced)
