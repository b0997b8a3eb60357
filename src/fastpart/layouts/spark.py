"""Spark's bucketed tables: their file names, stored types and folder names."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart.io.text_types import times_as_text
from fastpart.keys import spark_type_name
from fastpart.keys.types import MAX_PRECISION, to_spark_type
from fastpart.layouts.base import Layout
from fastpart.layouts.dialects import nested_name

# Spark's BucketingUtils takes the last such number.
_BUCKET = re.compile(r".*_([0-9]+)(?:\..*)?")


class SparkLayout(Layout):
    @staticmethod
    def bucket_of(file_name: str) -> int | None:
        """Return the bucket that Spark reads from a file's name.

        >>> SparkLayout.bucket_of("part-00000-x_00003.c000.snappy.parquet"), SparkLayout.bucket_of("part-3.parquet")
        (3, None)
        """
        match = _BUCKET.fullmatch(file_name)
        return int(match[1]) if match else None

    @staticmethod
    def file_name(job: str, bucket: int, number: int, codec: str) -> str:
        ending = {"none": "", "gzip": ".gz"}.get(codec, f".{codec}")
        return f"part-{bucket:05d}-{job}_{bucket:05d}.c{number:03d}{ending}.parquet"

    @staticmethod
    def stored_type(kind: pa.DataType) -> pa.DataType | None:
        types = pa.types
        is_wide = types.is_decimal(kind) and not 0 <= kind.scale <= kind.precision <= MAX_PRECISION
        if (
            is_wide
            or types.is_union(kind)
            or types.is_time(kind)
            or types.is_interval(kind)
            or kind == pa.struct([])
        ):
            return None
        if types.is_duration(kind):
            return pa.duration("us")
        return (
            pa.int32()
            if types.is_null(kind)
            else pa.float32()
            if types.is_float16(kind)
            else to_spark_type(kind)
        )

    @staticmethod
    def type_name(kind: pa.DataType) -> str:
        """Return a stored type's name. Unlike keys, other columns may hold maps."""
        return nested_name(kind, spark_type_name)

    @staticmethod
    def folder_texts(column: pa.Field, values: pa.Array) -> list[str | None]:
        kind = column.type
        if pa.types.is_nested(kind) or spark_type_name(kind).lower().startswith(("binary", "interval")):
            raise TypeError(f"column {column.name!r} of type {kind} cannot be written in a folder's name")
        if pa.types.is_timestamp(kind):
            # Without the Z, each Spark session would read an instant in its own time zone.
            clock = times_as_text(values.cast(pa.timestamp("us")), column.name).to_pylist()
            return [
                text and re.sub(r"\.?0*$", "", text, count=1) + ("Z" if kind.tz else "") for text in clock
            ]
        if pa.types.is_floating(kind):
            number = np.float32 if kind == pa.float32() else np.float64
            return [None if value is None else _as_java_prints(number(value)) for value in values.to_pylist()]
        if pa.types.is_decimal(kind):
            return [None if value is None else f"{value:f}" for value in values.to_pylist()]
        return (
            times_as_text(values, column.name) if pa.types.is_date(kind) else values.cast(pa.string())
        ).to_pylist()


def _as_java_prints(value: np.floating[Any]) -> str:
    """Follow ``Double.toString`` and ``Float.toString``, which give the fewest digits that tell a value apart.

    >>> [_as_java_prints(np.float64(each)) for each in (0.001, 0.0001, 1e7, -0.0)]
    ['0.001', '1.0E-4', '1.0E7', '-0.0']
    """
    if not np.isfinite(value):
        return "NaN" if np.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value == 0 or 1e-3 <= abs(float(value)) < 1e7:
        return np.format_float_positional(value, min_digits=1)
    digits, _, exponent = np.format_float_scientific(value, min_digits=1).partition("e")
    return f"{digits}E{int(exponent)}"
