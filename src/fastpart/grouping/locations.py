"""Reads each parent's hosts, in any of their forms, into the two arrays that the kernels take."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._kernels.grouping.hosts import number_lists, number_texts
from fastpart._kernels.grouping.locations import drop_negative

Host = str | int

_FORMS = "lists of host names, an Arrow list column or a 2-D array of host numbers"
# Host numbers up to here index the kernels' tables as they are.
_MAX_DENSE_HOST_NUMBER = 1 << 16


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
    return _from_values(*number_lists(list(locations), _as_list))


def _is_ordered(values: Any) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str | bytes | Set | Mapping)


def _as_list(hosts: Any, parent: int) -> list[Any]:
    if hosts is None or isinstance(hosts, str):
        return [hosts]
    if not _is_ordered(hosts):
        raise TypeError(f"each parent's hosts must be a list, in order, but parent {parent} has {hosts!r}")
    return hosts.tolist() if isinstance(hosts, np.ndarray) else list(hosts)


def _from_matrix(matrix: NDArray[np.integer[Any]]) -> Locations:
    if np.ma.is_masked(matrix):
        return read_locations(matrix.tolist())
    starts = np.arange(len(matrix) + 1, dtype=np.int64) * matrix.shape[1]
    return _from_numbers(starts, np.asarray(matrix).ravel())


def _from_numbers(starts: NDArray[np.int64], numbers: NDArray[np.integer[Any]]) -> Locations:
    lowest, highest = int(numbers.min(initial=0)), int(numbers.max(initial=0))
    if max(-lowest, highest) >= _MAX_DENSE_HOST_NUMBER:
        values, positions = np.unique(numbers, return_inverse=True)
        return _from_values(starts, positions.astype(np.int32), values.tolist())
    hosts = np.require(numbers, np.int32, ["C", "A"])
    if lowest < 0:
        starts, hosts = drop_negative(starts, hosts)
    return Locations(starts, hosts, range(highest + 1))


def _from_arrow(source: Any) -> Locations:
    import pyarrow as pa

    column = pa.chunked_array(source if hasattr(source, "__arrow_c_stream__") else [pa.array(source)])
    if not hasattr(column.type, "value_field"):
        return read_locations(column.to_pylist())
    column.validate()
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if lengths.min(initial=0) < 0:
        raise ValueError("the column of locations is damaged: its list offsets do not ascend")
    starts = np.zeros(len(column) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    flat = pc.list_flatten(column)
    values = flat.chunk(0) if flat.num_chunks == 1 else flat.combine_chunks()
    if not values.null_count and pa.types.is_integer(values.type):
        return _from_numbers(starts, values.to_numpy())
    return _from_values(starts, *_number_arrow_values(values))


def _number_arrow_values(values: Any) -> tuple[NDArray[np.int32], list[Any]]:
    import pyarrow as pa

    if pa.types.is_nested(values.type):
        raise TypeError(f"a host must be a name or a whole number, got values of type {values.type}")
    if len(values) and not values.null_count and values.type in (pa.string(), pa.large_string()):
        _, offsets, data = values.buffers()
        width = np.dtype(np.int32 if values.type == pa.string() else np.int64)
        offsets = np.frombuffer(offsets, width, len(values) + 1, values.offset * width.itemsize)
        return number_texts(np.require(offsets, None, "A"), np.frombuffer(data or b"", np.uint8))
    values.validate(full=True)
    encoded = values.dictionary_encode()
    numbers = encoded.indices.cast(pa.int32()).fill_null(len(encoded.dictionary))
    return numbers.to_numpy(), [*encoded.dictionary.to_pylist(), None]


def _from_values(starts: NDArray[np.int64], hosts: NDArray[np.int32], values: list[Any]) -> Locations:
    """Turn numbered values into hosts: drop those that are none, and merge those that name the same one."""
    numbers: dict[Host, int] = {}
    renumbered = []
    for host in map(_parse_host, values):
        renumbered.append(-1 if host is None else numbers.setdefault(host, len(numbers)))
    if len(numbers) < len(values):
        starts, hosts = drop_negative(starts, np.array(renumbered, np.int32)[hosts])
    return Locations(starts, hosts, list(numbers))


def _parse_host(location: Any) -> Host | None:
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
