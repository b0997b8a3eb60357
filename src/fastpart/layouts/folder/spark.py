"""Spark's bucketed tables: their file names, stored types and folder names."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart.io.text_types import times_as_text
from fastpart.keys import spark_type_name
from fastpart.keys.types import MAX_PRECISION, to_spark_type
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.sql_text import format_nested_type

# Spark's BucketingUtils takes the last number that follows an underscore, and that a dot or the end follows.
_BUCKET_IN_NAME = re.compile(r".*_([0-9]+)(?:\..*)?")
_TRAILING_ZEROS = re.compile(r"\.?0*$")


class SparkLayout(Layout):
    """The layout that Spark's ``bucketBy`` writes."""

    @staticmethod
    def parse_bucket(file_name: str) -> int | None:
        """Return the bucket that Spark reads from a file's name.

        >>> SparkLayout.parse_bucket("part-00000-x_00003.c000.snappy.parquet"), SparkLayout.parse_bucket("part-3.parquet")
        (3, None)
        """
        match = _BUCKET_IN_NAME.fullmatch(file_name)
        return int(match[1]) if match else None

    @staticmethod
    def make_file_name(write_id: str, bucket: int, number: int, codec: str) -> str:
        codec_suffix = {"none": "", "gzip": ".gz"}.get(codec, f".{codec}")
        return f"part-{bucket:05d}-{write_id}_{bucket:05d}.c{number:03d}{codec_suffix}.parquet"

    @staticmethod
    def to_stored_type(data_type: pa.DataType) -> pa.DataType | None:
        types = pa.types
        if types.is_decimal(data_type) and not 0 <= data_type.scale <= data_type.precision <= MAX_PRECISION:
            return None
        if (
            types.is_union(data_type)
            or types.is_time(data_type)
            or types.is_interval(data_type)
            or data_type == pa.struct([])
        ):
            return None
        if types.is_duration(data_type):
            return pa.duration("us")
        if types.is_null(data_type):
            return pa.int32()
        if types.is_float16(data_type):
            return pa.float32()
        return to_spark_type(data_type)

    @staticmethod
    def format_type(data_type: pa.DataType) -> str:
        """Return a stored type's name. Unlike keys, other columns may hold maps."""
        return format_nested_type(data_type, spark_type_name)

    @staticmethod
    def format_folder_values(column: pa.Field, values: pa.Array) -> list[str | None]:
        data_type = column.type
        if pa.types.is_nested(data_type) or spark_type_name(data_type).lower().startswith(
            ("binary", "interval")
        ):
            raise TypeError(
                f"column {column.name!r} of type {data_type} cannot be written in a folder's name"
            )
        if pa.types.is_timestamp(data_type):
            # Without the Z, value Spark session would read an instant in its own time zone.
            zone = "Z" if data_type.tz else ""
            texts = times_as_text(values.cast(pa.timestamp("us")), column.name).to_pylist()
            return [None if text is None else _TRAILING_ZEROS.sub("", text, count=1) + zone for text in texts]
        if pa.types.is_floating(data_type):
            number = np.float32 if data_type == pa.float32() else np.float64
            return [None if value is None else _format_as_java(number(value)) for value in values.to_pylist()]
        if pa.types.is_decimal(data_type):
            return [None if value is None else f"{value:f}" for value in values.to_pylist()]
        if pa.types.is_date(data_type):
            return times_as_text(values, column.name).to_pylist()
        return values.cast(pa.string()).to_pylist()


def _format_as_java(value: np.floating[Any]) -> str:
    """Follow ``Double.toString`` and ``Float.toString``, which give the fewest digits that tell a value apart.

    >>> [_format_as_java(np.float64(value)) for value in (0.001, 0.0001, 1e7, -0.0)]
    ['0.001', '1.0E-4', '1.0E7', '-0.0']
    """
    if np.isnan(value):
        return "NaN"
    if np.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    if value == 0 or 1e-3 <= abs(float(value)) < 1e7:
        return np.format_float_positional(value, min_digits=1)
    digits, _, exponent = np.format_float_scientific(value, min_digits=1).partition("e")
    return f"{digits}E{int(exponent)}"
