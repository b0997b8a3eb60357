"""What a Parquet footer's statistics say of each row group, where they can be trusted."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart.io.formats.interface import ColumnStatistics, FileMetadata, RowGroupStatistics, StatisticsReader
from fastpart.keys.types import plain_type

_PARQUET_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_CREATED_BY = re.compile(r"(parquet-mr|parquet-cpp)(?:-arrow)?(?: version ([0-9]+)\.([0-9]+))?")
# The first versions that compare the bytes of a decimal as a signed number.
_DECIMALS_FIXED_IN = {"parquet-mr": (1, 10), "parquet-cpp": (4, 0)}
# Until then, Arrow's writer left nulls and later chunks out of the statistics of a dictionary array.
_DICTIONARIES_FIXED_IN = {"parquet-cpp": (12, 0)}


def has_usable_statistics(data_type: pa.DataType) -> bool:
    """Float statistics leave out NaN, so they cannot prune."""
    is_exact = (
        pa.types.is_integer(data_type) or pa.types.is_decimal(data_type) or pa.types.is_timestamp(data_type)
    )
    return is_exact or data_type in (pa.string(), pa.binary(), pa.date32(), pa.bool_())


def comparable_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type whose Python values order as this one's do, and which any stored value fits."""
    if pa.types.is_temporal(data_type):
        return pa.int32() if data_type.bit_width == 32 else pa.int64()
    return pa.binary() if data_type == pa.string() else data_type


class _TrustedLeaf(NamedTuple):
    name: str  # Under which its column is read.
    position: int
    as_physical: bool  # Whether its physical values are those of its `comparable_type`.


def make_statistics_reader(example: FileMetadata, columns: Mapping[int, pa.Field]) -> StatisticsReader:
    return partial(_read_statistics, _find_trusted_leaves(example, columns))


def _read_statistics(
    leaves: list[_TrustedLeaf], footer: Any, row_groups: Sequence[int]
) -> list[RowGroupStatistics]:
    statistics = []
    for row_group in map(footer.row_group, row_groups):
        by_column = {}
        for name, position, as_physical in leaves:
            chunk_statistics = _read_chunk_statistics(row_group, position, as_physical)
            if chunk_statistics is not None:
                by_column[name] = chunk_statistics
        statistics.append(by_column)
    return statistics


def _find_trusted_leaves(metadata: FileMetadata, columns: Mapping[int, pa.Field]) -> list[_TrustedLeaf]:
    """Return the leaves of those of these columns that are read just as they are stored."""
    footer, logical_types = metadata.footer, metadata.logical_types
    leaves = []
    converted = {*logical_types.unsupported, *logical_types.legacy_calendar_columns, *logical_types.int96}
    paths = [leaf.path for leaf in footer.schema]
    for position, wanted in columns.items():
        stored = metadata.schema.field(position)
        if stored.name in converted or paths.count(stored.name) != 1:
            continue
        are_integers = pa.types.is_integer(stored.type) and pa.types.is_integer(wanted.type)
        has_same_values = are_integers or plain_type(stored.type) == wanted.type
        if not has_same_values or not has_usable_statistics(wanted.type):
            continue
        leaf_index = paths.index(stored.name)
        leaf = footer.schema.column(leaf_index)
        if not _is_stored_in_unit_of(leaf, wanted.type) or is_known_to_be_wrong(
            footer.created_by, leaf, stored.type
        ):
            continue
        # Converting a value to its logical type takes longer than reading it, and changes no signed integer.
        as_physical = comparable_type(wanted.type) != wanted.type or pa.types.is_signed_integer(stored.type)
        leaves.append(_TrustedLeaf(wanted.name, leaf_index, as_physical))
    return leaves


def _read_chunk_statistics(row_group: Any, leaf_index: int, as_physical: bool) -> ColumnStatistics | None:
    stored = row_group.column(leaf_index).statistics
    if stored is None:
        return None
    if not stored.has_min_max:
        is_all_null = stored.has_null_count and stored.null_count == row_group.num_rows
        return ColumnStatistics(least=None, greatest=None, has_nulls=True) if is_all_null else None
    least, greatest = (stored.min_raw, stored.max_raw) if as_physical else (stored.min, stored.max)
    if least > greatest:
        return None
    return ColumnStatistics(least, greatest, stored.null_count != 0)  # The count is None if it is not known.


def _is_stored_in_unit_of(leaf: Any, data_type: pa.DataType) -> bool:
    if not pa.types.is_temporal(data_type):
        return True
    unit = _PARQUET_UNITS.get(getattr(data_type, "unit", ""), "Date")
    return unit in leaf.logical_type.to_json()


def is_known_to_be_wrong(created_by: str | None, leaf: Any, data_type: pa.DataType) -> bool:
    """pyarrow trusts these statistics, though their writers got them wrong."""
    if pa.types.is_decimal(data_type) and "BYTE_ARRAY" in leaf.physical_type:
        fixed_in = _DECIMALS_FIXED_IN
    elif pa.types.is_dictionary(data_type):
        fixed_in = _DICTIONARIES_FIXED_IN
    else:
        return False
    if not created_by:
        return True
    if (writer := _CREATED_BY.match(created_by)) is None:
        return False
    library, major, minor = writer.groups(default="0")
    return (int(major), int(minor)) < fixed_in.get(library, (0, 0))
