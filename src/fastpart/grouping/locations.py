"""Reads each parent's hosts, in any of their forms, into the two arrays that the kernels take."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpart._kernels.locations import number_hosts

Host = str | int

_FORMS = "lists of host names, an Arrow list column or a 2-D array of host numbers"
# Host numbers up to here index the kernels' tables as they are.
_DENSE_NUMBERS = 1 << 16


class Locations(NamedTuple):
    """Parent ``p`` is on ``names[host]`` for each ``host`` in ``hosts[starts[p]:starts[p + 1]]``."""

    starts: NDArray[np.int64]
    hosts: NDArray[np.int32]
    names: Sequence[Host]

    @property
    def num_parents(self) -> int:
        return len(self.starts) - 1


def read_locations(locations: Any) -> Locations:
    """Read lists of hosts, an Arrow list column or a 2-D array. A null or a negative number is no host."""
    if isinstance(locations, np.ndarray):
        if locations.ndim == 2 and locations.dtype.kind in "iu":
            return _from_matrix(locations)
        locations = locations.tolist()
    elif hasattr(locations, "columns"):
        raise TypeError(f"locations must be {_FORMS}, got a table; pass its column of hosts")
    elif hasattr(locations, "__arrow_c_array__") or hasattr(locations, "__arrow_c_stream__"):
        return _from_arrow(locations)
    if not _is_ordered(locations):
        raise TypeError(f"locations must be {_FORMS}, got {type(locations).__name__}")
    return _from_values(*number_hosts(list(locations), _as_list))


def _is_ordered(values: Any) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str | bytes | Set | Mapping)


def _as_list(hosts: Any, parent: int) -> list[Any]:
    if hosts is None or isinstance(hosts, str):
        return [hosts]
    if not _is_ordered(hosts):
        raise TypeError(f"each parent's hosts must be a list, in order, but parent {parent} has {hosts!r}")
    return hosts.tolist() if isinstance(hosts, np.ndarray) else list(hosts)


def _from_matrix(matrix: NDArray[np.integer[Any]]) -> Locations:
    starts = np.arange(len(matrix) + 1, dtype=np.int64) * matrix.shape[1]
    numbers = np.asarray(matrix).ravel()
    if np.ma.is_masked(matrix) or numbers.min(initial=0) < 0:
        starts, numbers = _keep(starts, numbers, (numbers >= 0) & ~np.ma.getmaskarray(matrix).ravel())
    if (highest := int(numbers.max(initial=0))) < _DENSE_NUMBERS:
        return Locations(starts, np.require(numbers, np.int32, "CA"), range(highest + 1))
    names, hosts = np.unique(numbers, return_inverse=True)
    return Locations(starts, hosts.astype(np.int32), names.tolist())


def _from_arrow(source: Any) -> Locations:
    import pyarrow as pa
    import pyarrow.compute as pc

    column = pa.chunked_array(source if hasattr(source, "__arrow_c_stream__") else [pa.array(source)])
    if not isinstance(
        column.type,
        pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType,
    ):
        return read_locations(column.to_pylist())
    column.validate(full=True)
    starts = np.zeros(len(column) + 1, np.int64)
    np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy(), out=starts[1:])
    try:
        values = pc.list_flatten(column).dictionary_encode().combine_chunks()
    except pa.ArrowNotImplementedError:
        raise TypeError(f"a host must be a name or a number, got a column of {column.type}") from None
    hosts = values.indices.cast(pa.int32())
    if hosts.null_count:
        return _from_values(
            starts, hosts.fill_null(len(values.dictionary)).to_numpy(), [*values.dictionary.to_pylist(), None]
        )
    return _from_values(starts, hosts.to_numpy(), values.dictionary.to_pylist())


def _from_values(starts: NDArray[np.int64], hosts: NDArray[np.int32], values: list[Any]) -> Locations:
    """Turn numbered values into hosts: drop those that are none, and merge those that name the same one."""
    numbers: dict[Host, int] = {}
    renumbered = [
        -1 if host is None else numbers.setdefault(host, len(numbers)) for host in map(_host_in, values)
    ]
    if len(numbers) < len(values):
        hosts = np.array(renumbered, np.int32)[hosts]
        starts, hosts = _keep(starts, hosts, hosts >= 0)
    return Locations(starts, hosts, list(numbers))


def _host_in(location: Any) -> Host | None:
    if isinstance(location, str):
        # The two tags that Spark's TaskLocation strips.
        if not location.startswith("executor_"):
            return location.removeprefix("hdfs_cache_")
        host, separator, _ = location.removeprefix("executor_").partition("_")
        if not separator:
            raise ValueError(f"Spark reads location {location!r} as executor_<host>_<id>, but it has no id")
        return host
    if isinstance(location, int | np.integer) and not isinstance(location, bool):
        return int(location) if location >= 0 else None
    if location is not None:
        raise TypeError(f"a host must be a name or a whole number, got {location!r}")
    return None


def _keep(
    starts: NDArray[np.int64], hosts: NDArray[Any], wanted: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    kept_before = np.zeros(len(hosts) + 1, np.int64)
    np.cumsum(wanted, out=kept_before[1:])
    return kept_before[starts], hosts[wanted]
