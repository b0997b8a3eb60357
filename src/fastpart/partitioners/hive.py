"""Hive's bucketing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpart._checks import check_choice, check_count
from fastpart._kernels.rules.hive import HiveBucket
from fastpart.keys import Types
from fastpart.keys.schemes import SIGNED, Scheme
from fastpart.keys.types import VARCHAR
from fastpart.partitioners.base import Partitioner

_COMMON_KINDS = f"boolean, {SIGNED}, float, double, date, string"
_VERSIONS = {
    1: Scheme("Hive's bucketing version 1", f"{_COMMON_KINDS}, binary, timestamp, decimal, array, struct"),
    2: Scheme("Hive's bucketing version 2", _COMMON_KINDS),
}


class HivePartitioner(Partitioner):
    """The bucketing of a Hive table that is declared with ``CLUSTERED BY``.

    Args:
        n: The number of buckets.
        version: The table's ``bucketing_version`` property, 1 or 2.

    >>> fp.HivePartitioner(200, 2).get_partition("abc")
    177
    """

    version: int

    def __init__(self, n: int, version: int) -> None:
        n = check_count(n, "the number of partitions")
        check_choice(version, "version", _VERSIONS)
        self._define(n, _VERSIONS[version], HiveBucket(n, version), n=n, version=version)

    def translate_types(self, types: Types) -> Types:
        """Replace VARCHAR with BINARY under version 1, which hashes those two alike, and a STRING differently."""
        if self.version != 1:
            return types
        if isinstance(types, Mapping):
            return {name: self.translate_types(key_type) for name, key_type in types.items()}
        if isinstance(types, list | tuple):
            return list(map(self.translate_types, types))
        return VARCHAR.sub("binary", types) if isinstance(types, str) else types

    def assign(
        self, *columns: Any, types: Types = None, out: NDArray[np.int32] | None = None
    ) -> NDArray[np.int32]:
        """Do as `Partitioner.assign`."""
        return super().assign(
            *columns, types=types if types is None else self.translate_types(types), out=out
        )

    def _place_typed(self, key: Any, types: Any) -> int | None:
        return super()._place_typed(key, self.translate_types(types))
