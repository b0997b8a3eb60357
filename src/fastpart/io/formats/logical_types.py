"""What a file says of its columns' types that an Arrow schema cannot hold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from fastpart import _compute as pc

# These are in days from 1970. Spark's two calendars agree on dates from 1582-10-15, and on times from 1900.
_FIRST_DAY_OF_SAME_DATES = -141_427
_FIRST_DAY_OF_SAME_TIMES = -25_567
_READABLE_INT96_DAYS = range(-2_440_588, 2_932_898)  # pyarrow misreads those outside the years -4712 to 9999.
_TICKS_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


@dataclass(frozen=True)
class LogicalTypes:
    """What must be known, beyond the schema, to read a file's columns as their writer meant them.

    Attributes:
        unsupported: The columns of a type that Arrow lacks, each with a description of that type.
        calendar: The footer entries that say that the file uses Spark's legacy (Julian) calendar, if it does.
        legacy_calendar_columns: The columns of dates or times in that calendar.
        int96: The columns of INT96 timestamps.
        range_indexes: The values of each named RangeIndex, which pandas keeps in the footer alone.
        stored_schema: The columns as they lie in the file, pandas' unnamed index among them.
    """

    unsupported: Mapping[str, str] = field(default_factory=dict)
    calendar: Mapping[bytes, bytes] = field(default_factory=dict)
    legacy_calendar_columns: frozenset[str] = frozenset()
    int96: frozenset[str] = frozenset()
    range_indexes: Mapping[str, range] = field(default_factory=dict)
    stored_schema: pa.Schema | None = None

    def check(self, name: str, column: pa.Array) -> None:
        """Raise for a value that pyarrow has not read as its writer meant it."""
        if name not in self.legacy_calendar_columns and name not in self.int96:
            return
        for days in _find_day_ranges(column):
            first_safe_day = _FIRST_DAY_OF_SAME_DATES if days.is_date else _FIRST_DAY_OF_SAME_TIMES
            if name in self.legacy_calendar_columns and days.first < first_safe_day:
                raise ValueError(
                    f"column {name!r} holds a date before 1582 or a time before 1900 in Spark's old calendar, in which it "
                    "is another day; rewrite the file in Spark 3.1 or later, with the rebase modes for writing set to CORRECTED"
                )
            is_readable = days.first in _READABLE_INT96_DAYS and days.last in _READABLE_INT96_DAYS
            if name in self.int96 and not days.is_date and not is_readable:
                raise ValueError(
                    f"column {name!r} holds an INT96 time outside the years -4712 to 9999, which cannot be read reliably; "
                    "rewrite the file in Spark with spark.sql.parquet.outputTimestampType set to TIMESTAMP_MICROS"
                )


class _DayRange(NamedTuple):
    """The first and the last day, counted from 1970, of an array of dates or timestamps."""

    is_date: bool
    first: int
    last: int


def is_date_or_timestamp(data_type: pa.DataType) -> bool:
    return pa.types.is_date(data_type) or pa.types.is_timestamp(data_type)


def _find_day_ranges(column: pa.Array) -> Iterator[_DayRange]:
    """Yield the range of each leaf that holds dates or timestamps."""
    data_type = column.type
    if pa.types.is_struct(data_type):
        for child in column.flatten():
            yield from _find_day_ranges(child)
    elif data_type.num_fields:
        yield from _find_day_ranges(column.values)
    elif is_date_or_timestamp(data_type) and column.null_count < len(column):
        if data_type.bit_width == 32:
            ticks, ticks_per_day = column.view(pa.int32()), 1
        else:  # A date64 has no unit, and counts milliseconds.
            ticks, ticks_per_day = column.view(pa.int64()), _TICKS_PER_DAY[getattr(data_type, "unit", "ms")]
        ends = pc.min_max(ticks).as_py()
        yield _DayRange(
            pa.types.is_date(data_type), ends["min"] // ticks_per_day, ends["max"] // ticks_per_day
        )
