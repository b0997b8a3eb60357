"""What a Parquet file's footer says of its columns beyond what pyarrow takes from it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart import _compute as pc
from fastpart._arrow.metadata import PANDAS, SPARK_SCHEMA, SPARK_VERSION, UTC_TIME
from fastpart.keys.types import contains_type, map_type

_LEGACY_TIMES, _LEGACY_INT96 = b"org.apache.spark.legacyDateTime", b"org.apache.spark.legacyINT96"
_CALENDAR_KEYS = (SPARK_VERSION, _LEGACY_TIMES, _LEGACY_INT96, b"org.apache.spark.timeZone")
_UNNAMED_INDEX = re.compile(r"__index_level_[0-9]+__|__null_dask_index__")
# Parquet's types that pyarrow reads as mere bytes.
_UNKNOWN = {"Interval": "an INTERVAL", "Geometry": "a GEOMETRY", "Geography": "a GEOGRAPHY", "BSON": "BSON"}
# In days from 1970: where Spark's two calendars start to agree on dates and on times, and the INT96 that pyarrow reads right.
_SAME_DATES, _SAME_TIMES, _INT96_DAYS = -141_427, -25_567, range(-2_440_588, 2_932_898)
_TICKS_A_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


@dataclass(frozen=True)
class Meaning:
    opaque: Mapping[str, str] = field(
        default_factory=dict
    )  # Columns of a type that Arrow lacks, with what it is.
    calendar: Mapping[bytes, bytes] = field(
        default_factory=dict
    )  # What says so, if any column is in Spark's old one.
    old_dates: frozenset[str] = frozenset()  # Those columns.
    int96: frozenset[str] = frozenset()
    counted: Mapping[str, range] = field(
        default_factory=dict
    )  # A named index that pandas kept in the footer alone.
    stored_schema: pa.Schema | None = (
        None  # The columns as they lie in the file, pandas' unnamed index among them.
    )

    def check(self, name: str, column: pa.Array) -> None:
        """Raise for a value that pyarrow has not read as its writer meant it."""
        for kind, (least, most) in (
            _day_ranges(column) if name in self.old_dates or name in self.int96 else ()
        ):
            if name in self.old_dates and least < (_SAME_DATES if pa.types.is_date(kind) else _SAME_TIMES):
                raise ValueError(
                    f"column {name!r} holds a date before 1582 or a time before 1900 in Spark's old calendar, in which it "
                    "is another day; rewrite the file in Spark 3.1 or later, with the rebase modes for writing set to CORRECTED"
                )
            if (
                name in self.int96
                and pa.types.is_timestamp(kind)
                and not (least in _INT96_DAYS and most in _INT96_DAYS)
            ):
                raise ValueError(
                    f"column {name!r} holds an INT96 time outside the years -4712 to 9999, which cannot be read reliably; "
                    "rewrite the file in Spark with spark.sql.parquet.outputTimestampType set to TIMESTAMP_MICROS"
                )


def _day_ranges(column: pa.Array) -> Iterator[tuple[pa.DataType, tuple[int, int]]]:
    kind = column.type
    if pa.types.is_struct(kind):
        yield from (found for part in column.flatten() for found in _day_ranges(part))
    elif kind.num_fields:
        yield from _day_ranges(column.values)
    elif _is_day_or_time(kind) and column.null_count < len(column):
        ends = pc.min_max(column.view(pa.int32() if kind.bit_width == 32 else pa.int64())).as_py()
        ticks = _TICKS_A_DAY[getattr(kind, "unit", "ms")] if kind.bit_width == 64 else 1
        yield kind, (ends["min"] // ticks, ends["max"] // ticks)


def _is_day_or_time(kind: pa.DataType) -> bool:
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def read_meaning(parquet: pq.ParquetFile) -> tuple[pa.Schema, Meaning]:
    """Return the columns as their writer meant them, and what else must be known to read them."""
    stored, footer = parquet.schema_arrow, dict(parquet.metadata.metadata or {})
    opaque, int96, utc = _spark_types(footer), set(), set()
    kinds = list(map(_leaf_type, parquet.schema))
    for path, kind in zip(parquet.reader.column_paths, kinds, strict=True):
        if kind == "INT96":
            int96.add(path[0])
        elif kind in _UNKNOWN:
            opaque[path[0]] = _UNKNOWN[kind]
        elif kind == "UTC time":
            utc.add(path[0])
    if int96 or utc or "Enum" in kinds or opaque:
        stored = _retyped(stored, iter(kinds), utc, opaque)
    if any(
        contains_type(each.type, _is_variant) for each in stored if each.type.num_fields
    ) and "(Variant" in str(parquet.schema):
        opaque |= {each.name: "a VARIANT" for each in stored if contains_type(each.type, _is_variant)}
    version = tuple(map(int, re.findall(rb"[0-9]+", footer.get(SPARK_VERSION, b"9"))[:2]))
    is_old = [_LEGACY_TIMES in footer or version < (3, 0), _LEGACY_INT96 in footer or version < (3, 1)]
    old_dates = frozenset(
        each.name
        for each in stored
        if any(is_old) and is_old[each.name in int96] and contains_type(each.type, _is_day_or_time)
    )
    calendar = {key: footer[key] for key in _CALENDAR_KEYS if key in footer and any(is_old)}
    metadata = {key: value for key, value in (stored.metadata or footer).items() if key not in calendar}
    stored = stored.with_metadata(metadata)
    schema, counted = _with_index(stored, parquet.metadata.num_rows)
    return schema, Meaning(opaque, calendar, old_dates, frozenset(int96), counted, stored)


def _leaf_type(leaf: Any) -> str:
    if leaf.physical_type == "INT96" or leaf.logical_type.type in (
        "NONE",
        "STRING",
        "INT",
        "DATE",
        "DECIMAL",
    ):
        return leaf.physical_type
    about = json.loads(leaf.logical_type.to_json())
    return "UTC time" if about["Type"] == "Time" and about["isAdjustedToUTC"] else about["Type"]


def _retyped(stored: pa.Schema, leaves: Iterator[Any], utc: set[str], opaque: dict[str, str]) -> pa.Schema:
    def meant(kind: pa.DataType) -> pa.DataType:
        leaf = next(leaves, None) if not kind.num_fields and not pa.types.is_dictionary(kind) else None
        # Spark means an instant by INT96, and text by ENUM.
        return pa.timestamp("us", "UTC") if leaf == "INT96" else pa.string() if leaf == "Enum" else kind

    fields = [each.with_type(map_type(each.type, meant)) for each in stored]
    for at, each in enumerate(fields):
        if each.name in utc:
            fields[at] = each.with_metadata({**(each.metadata or {}), UTC_TIME: b""})
        elif each.type == pa.int64() and "interval" in opaque.get(each.name, ""):
            fields[at] = each.with_type(pa.duration("us"))
    return pa.schema(fields, stored.metadata)


def _is_variant(kind: pa.DataType) -> bool:
    return (
        pa.types.is_struct(kind)
        and "metadata" in kind.names
        and set(kind.names) <= {"metadata", "value", "typed_value"}
    )


def _spark_types(footer: dict[bytes, bytes]) -> dict[str, str]:
    def special(about: Any) -> str | None:
        if isinstance(about, str):
            return f"Spark's {about}" if about.startswith(("interval", "variant", "geo")) else None
        if "__COLLATIONS" in (about.get("metadata") or {}):
            return "a collated string"
        if about["type"] == "udt":
            return "a user type of Spark's"
        parts = about.get("fields") or [
            about[name] for name in ("type", "elementType", "keyType", "valueType") if name in about
        ]
        return next(filter(None, map(special, parts)), None)

    text = footer.get(SPARK_SCHEMA, b"")
    if re.search(rb'"(interval|variant|geo|udt|__COLLATIONS)', text):
        with suppress(
            ValueError, KeyError, TypeError, AttributeError
        ):  # Spark too falls back on the real schema.
            return {each["name"]: found for each in json.loads(text)["fields"] if (found := special(each))}
    return {}


def _with_index(schema: pa.Schema, num_rows: int) -> tuple[pa.Schema, dict[str, range]]:
    """Drop pandas' unnamed index, and make a column of a named one that it kept as a range."""
    counted = {}
    with suppress(ValueError, KeyError, TypeError):
        about = json.loads(schema.metadata[PANDAS])
        index = []
        for level in about["index_columns"]:
            if isinstance(level, str):
                if _UNNAMED_INDEX.fullmatch(level) and level in schema.names and len(schema) > 1:
                    schema = schema.remove(schema.names.index(level))
                else:
                    index.append(level)
                continue
            name, values = str(level["name"]), range(level["start"], level["stop"], level["step"])
            if level["name"] is not None and name not in schema.names and len(values) == num_rows:
                counted[name], schema = values, schema.append(pa.field(name, pa.int64()))
                kinds = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
                about["columns"].append({"name": name, "field_name": name, **kinds})
                index.append(name)
        about["columns"] = [
            own for own in about["columns"] if own.get("field_name", own["name"]) in schema.names
        ]
        schema = schema.with_metadata(
            schema.metadata | {PANDAS: json.dumps(about | {"index_columns": index})}
        )
    return schema, counted
