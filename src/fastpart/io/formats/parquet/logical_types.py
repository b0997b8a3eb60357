"""Reads what a Parquet footer says of its columns beyond what pyarrow takes from it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart._arrow.metadata import PANDAS, SPARK_SCHEMA, SPARK_VERSION, UTC_TIME
from fastpart.io.formats.logical_types import LogicalTypes, is_date_or_timestamp
from fastpart.keys.types import contains_type, map_type

_LEGACY_DATETIME_KEY = b"org.apache.spark.legacyDateTime"
_LEGACY_INT96_KEY = b"org.apache.spark.legacyINT96"
_CALENDAR_KEYS = (SPARK_VERSION, _LEGACY_DATETIME_KEY, _LEGACY_INT96_KEY, b"org.apache.spark.timeZone")
_UNNAMED_INDEX = re.compile(r"__index_level_[0-9]+__|__null_dask_index__")
# Parquet's logical types that pyarrow reads as mere bytes, with their descriptions for messages.
_UNSUPPORTED_TYPES = {
    "Interval": "an INTERVAL",
    "Geometry": "a GEOMETRY",
    "Geography": "a GEOGRAPHY",
    "BSON": "BSON",
}
# Those that pyarrow reads rightly, and that are too common to be worth parsing.
_ORDINARY_TYPES = ("NONE", "STRING", "INT", "DATE", "DECIMAL")


def read_logical_types(parquet: pq.ParquetFile) -> tuple[pa.Schema, LogicalTypes]:
    """Return the columns as their writer meant them, and what else must be known to read them."""
    stored = parquet.schema_arrow
    key_values = dict(parquet.metadata.metadata or {})
    unsupported = _find_unsupported_spark_types(key_values)
    int96_columns, utc_time_columns = set(), set()
    leaf_types = [_name_leaf_type(leaf) for leaf in parquet.schema]
    for (column_name, *_), leaf_type in zip(parquet.reader.column_paths, leaf_types, strict=True):
        if leaf_type == "INT96":
            int96_columns.add(column_name)
        elif leaf_type in _UNSUPPORTED_TYPES:
            unsupported[column_name] = _UNSUPPORTED_TYPES[leaf_type]
        elif leaf_type == "UTC time":
            utc_time_columns.add(column_name)
    if int96_columns or utc_time_columns or unsupported or "Enum" in leaf_types:
        stored = _correct_types(stored, iter(leaf_types), utc_time_columns, unsupported)
    unsupported |= dict.fromkeys(_find_variant_columns(parquet, stored), "a VARIANT")

    calendar, legacy_columns = _find_legacy_calendar(key_values, stored, int96_columns)
    metadata = stored.metadata or key_values
    stored = stored.with_metadata({key: value for key, value in metadata.items() if key not in calendar})
    schema, range_indexes = _resolve_pandas_index(stored, parquet.metadata.num_rows)
    return schema, LogicalTypes(
        unsupported=unsupported,
        calendar=calendar,
        legacy_calendar_columns=legacy_columns,
        int96=frozenset(int96_columns),
        range_indexes=range_indexes,
        stored_schema=stored,
    )


def _name_leaf_type(leaf: pq.ColumnSchema) -> str:
    """Return a leaf's logical type if that may need care, or else its physical type."""
    if leaf.physical_type == "INT96" or leaf.logical_type.type in _ORDINARY_TYPES:
        return leaf.physical_type
    logical_type = json.loads(leaf.logical_type.to_json())
    if logical_type["Type"] == "Time" and logical_type["isAdjustedToUTC"]:
        return "UTC time"
    return logical_type["Type"]


def _correct_types(
    stored: pa.Schema, leaf_types: Iterator[str], utc_time_columns: set[str], unsupported: dict[str, str]
) -> pa.Schema:
    """Give columns the types that Spark reads them as."""

    def correct_leaf(data_type: pa.DataType) -> pa.DataType:
        if data_type.num_fields or pa.types.is_dictionary(data_type):
            return data_type
        leaf_type = next(leaf_types, None)
        if leaf_type == "INT96":
            return pa.timestamp("us", "UTC")
        if leaf_type == "Enum":
            return pa.string()
        return data_type

    fields = []
    for field in stored:
        field = field.with_type(map_type(field.type, correct_leaf))
        if field.name in utc_time_columns:
            field = field.with_metadata({**(field.metadata or {}), UTC_TIME: b""})
        elif field.type == pa.int64() and "interval" in unsupported.get(field.name, ""):
            field = field.with_type(pa.duration("us"))
        fields.append(field)
    return pa.schema(fields, stored.metadata)


def _find_variant_columns(parquet: pq.ParquetFile, stored: pa.Schema) -> list[str]:
    """pyarrow reads a VARIANT as a struct, and shows its annotation only in the text of the schema."""
    names = [
        field.name
        for field in stored
        if field.type.num_fields and contains_type(field.type, _has_variant_fields)
    ]
    return names if names and "(Variant" in str(parquet.schema) else []


def _has_variant_fields(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_struct(data_type)
        and "metadata" in data_type.names
        and set(data_type.names) <= {"metadata", "value", "typed_value"}
    )


def _find_legacy_calendar(
    key_values: dict[bytes, bytes], stored: pa.Schema, int96_columns: set[str]
) -> tuple[dict[bytes, bytes], frozenset[str]]:
    """Return the footer entries that say that Spark wrote in its legacy calendar, and the columns that it affects."""
    has_legacy_datetimes = _LEGACY_DATETIME_KEY in key_values
    has_legacy_int96 = _LEGACY_INT96_KEY in key_values
    if SPARK_VERSION in key_values:
        version = tuple(map(int, re.findall(rb"[0-9]+", key_values[SPARK_VERSION])[:2]))
        has_legacy_datetimes |= version < (3, 0)
        has_legacy_int96 |= version < (3, 1)
    if not has_legacy_datetimes and not has_legacy_int96:
        return {}, frozenset()
    columns = set()
    for field in stored:
        is_legacy = has_legacy_int96 if field.name in int96_columns else has_legacy_datetimes
        if is_legacy and contains_type(field.type, is_date_or_timestamp):
            columns.add(field.name)
    return {key: key_values[key] for key in _CALENDAR_KEYS if key in key_values}, frozenset(columns)


def _find_unsupported_spark_types(key_values: dict[bytes, bytes]) -> dict[str, str]:
    """Describe the columns to which Spark's own schema, in the footer, gives a type that Arrow lacks."""
    schema_json = key_values.get(SPARK_SCHEMA, b"")
    if not re.search(rb'"(interval|variant|geo|udt|__COLLATIONS)', schema_json):
        return {}
    try:
        fields = json.loads(schema_json)["fields"]
        descriptions = {field["name"]: _describe_unsupported_type(field) for field in fields}
    except (ValueError, KeyError, TypeError, AttributeError):  # Spark too falls back on Parquet's schema.
        return {}
    return {name: description for name, description in descriptions.items() if description}


def _describe_unsupported_type(node: Any) -> str | None:
    """Describe the first such type within a field or a type of Spark's JSON."""
    if isinstance(node, str):
        return f"Spark's {node}" if node.startswith(("interval", "variant", "geo")) else None
    if "__COLLATIONS" in (node.get("metadata") or {}):
        return "a collated string"
    if node["type"] == "udt":
        return "a user type of Spark's"
    children = node.get("fields") or [
        node[key] for key in ("type", "elementType", "keyType", "valueType") if key in node
    ]
    return next(filter(None, map(_describe_unsupported_type, children)), None)


def _resolve_pandas_index(schema: pa.Schema, num_rows: int) -> tuple[pa.Schema, dict[str, range]]:
    """Drop pandas' unnamed index, and add a column for each named RangeIndex. Also return the values of those."""
    range_indexes = {}
    with suppress(ValueError, KeyError, TypeError):  # The metadata is missing, or is not as pandas writes it.
        pandas = json.loads(schema.metadata[PANDAS])
        index_names = []
        for level in pandas["index_columns"]:
            if isinstance(level, str):  # It is stored as a column.
                if _UNNAMED_INDEX.fullmatch(level) and level in schema.names and len(schema) > 1:
                    schema = schema.remove(schema.names.index(level))
                else:
                    index_names.append(level)
                continue
            name = str(level["name"])
            values = range(level["start"], level["stop"], level["step"])
            if level["name"] is not None and name not in schema.names and len(values) == num_rows:
                range_indexes[name] = values
                schema = schema.append(pa.field(name, pa.int64()))
                types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
                pandas["columns"].append({"name": name, "field_name": name, **types})
                index_names.append(name)
        pandas["columns"] = [
            column for column in pandas["columns"] if column.get("field_name", column["name"]) in schema.names
        ]
        pandas["index_columns"] = index_names
        schema = schema.with_metadata(schema.metadata | {PANDAS: json.dumps(pandas)})
    return schema, range_indexes
