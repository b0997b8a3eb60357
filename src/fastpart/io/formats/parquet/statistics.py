"""What a Parquet footer's statistics say of each row group, where they can be trusted."""

import re
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart.io.scan.fragments import Fragment
from fastpart.keys.types import plain_type

_PARQUET_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_CREATED_BY = re.compile(r"(parquet-mr|parquet-cpp)(?:-arrow)?(?: version ([0-9]+)\.([0-9]+))?")
# The first versions that compare the bytes of a decimal as a signed number.
_RIGHT_DECIMALS_SINCE = {"parquet-mr": (1, 10), "parquet-cpp": (4, 0)}
# Until then, Arrow's writer left nulls and later chunks out of the statistics of a dictionary array.
_RIGHT_DICTIONARIES_SINCE = {"parquet-cpp": (12, 0)}


class ColumnStatistics(NamedTuple):
    """A column's least and greatest value in one row group, of its `comparable_type`; None if all are null."""

    least: Any
    greatest: Any
    has_nulls: bool


RowGroupStatistics = dict[str, ColumnStatistics]  # By column. Nothing is known of one that is missing.


def has_usable_statistics(kind: pa.DataType) -> bool:
    """Float statistics leave out NaN, so they cannot prune."""
    is_exact = pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_timestamp(kind)
    return is_exact or kind in (pa.string(), pa.binary(), pa.date32(), pa.bool_())


def comparable_type(kind: pa.DataType) -> pa.DataType:
    """Return the type whose Python values order as this one's do, and which any stored value fits."""
    if pa.types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    return pa.binary() if kind == pa.string() else kind


def read_statistics(piece: Fragment, schema: pa.Schema, row_groups: list[int]) -> list[RowGroupStatistics]:
    """Return the statistics of those of these columns that are read just as they are stored."""
    footer, meaning = piece.contents.footer, piece.contents.meaning
    found = [RowGroupStatistics() for _ in row_groups]
    converted = {*meaning.opaque, *meaning.old_dates, *meaning.int96}
    paths = [leaf.path for leaf in footer.schema]
    for name, at in piece.own_columns(schema.names).items():
        own, kind = piece.contents.schema.field(at), schema.field(name).type
        is_same = plain_type(own.type) == kind or all(map(pa.types.is_integer, (own.type, kind)))
        if (
            not is_same
            or not has_usable_statistics(kind)
            or own.name in converted
            or paths.count(own.name) != 1
        ):
            continue
        position = paths.index(own.name)
        leaf = footer.schema.column(position)
        if not _is_stored_in_unit_of(leaf, kind) or _is_known_to_be_wrong(footer.created_by, leaf, own.type):
            continue
        is_raw = comparable_type(kind) != kind
        for row_group, known in zip(map(footer.row_group, row_groups), found, strict=True):
            if (stored := row_group.column(position).statistics) is None:
                continue
            if stored.has_min_max:
                least, greatest = (stored.min_raw, stored.max_raw) if is_raw else (stored.min, stored.max)
                if least <= greatest:
                    has_nulls = not stored.has_null_count or stored.null_count != 0
                    known[name] = ColumnStatistics(least, greatest, has_nulls)
            elif stored.has_null_count and stored.null_count == row_group.num_rows:
                known[name] = ColumnStatistics(None, None, True)
    return found


def _is_stored_in_unit_of(leaf: Any, kind: pa.DataType) -> bool:
    if not pa.types.is_temporal(kind):
        return True
    return _PARQUET_UNITS.get(getattr(kind, "unit", ""), "Date") in leaf.logical_type.to_json()


def _is_known_to_be_wrong(created_by: str | None, leaf: Any, kind: pa.DataType) -> bool:
    """pyarrow trusts these statistics, though their writers got them wrong."""
    if pa.types.is_decimal(kind) and "BYTE_ARRAY" in leaf.physical_type:
        right_since = _RIGHT_DECIMALS_SINCE
    elif pa.types.is_dictionary(kind):
        right_since = _RIGHT_DICTIONARIES_SINCE
    else:
        return False
    if not created_by:
        return True
    if (writer := _CREATED_BY.match(created_by)) is None:
        return False
    return (int(writer[2] or 0), int(writer[3] or 0)) < right_since.get(writer[1], (0, 0))
