"""Metadata that describes columns: what of it holds for several sources together, and for a file that is written."""

import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

GEO, PANDAS = b"geo", b"pandas"
SPARK_VERSION, SPARK_SCHEMA = b"org.apache.spark.version", b"org.apache.spark.sql.parquet.row.metadata"
UTC_TIME = b"fastpart:utc_time"  # On a field: its times of day are adjusted to UTC.
# Other writers' notes on their own schema, calendar or rows. Spark would trust a stale schema over the real one.
_STALE = (
    b"org.apache.spark.",
    b"avro.",
    b"parquet.avro.",
    b"parquet.proto.",
    b"writer.",
    b"iceberg.",
    b"hoodie",
    b"duckdb.",
    b"ARROW:",
)

Metadata = dict[bytes, bytes]


def shared_metadata(schemas: Sequence[pa.Schema]) -> Metadata:
    """Return what is true of the rows of all these schemas together."""
    each = [schema.metadata or {} for schema in schemas]
    shared = {key: value for key, value in each[0].items() if all(own.get(key) == value for own in each)}
    for key, merge in ((GEO, _merged_geo), (PANDAS, _merged_pandas)):
        texts = list(dict.fromkeys(own.get(key) for own in each))
        if len(texts) > 1 and (key == GEO or None not in texts):
            shared |= _rewritten(key, list(filter(None, texts)), merge)
    return shared


def true_of(schema: pa.Schema, retyped: Collection[str] = (), *, keeps_index: bool = True) -> pa.Schema:
    """Return the schema with only the metadata that is true of any rows in these columns."""
    old, names = schema.metadata or {}, set(schema.names).difference(retyped)

    def geo(abouts: list[Any]) -> Any:
        columns = {name: own for name, own in abouts[0]["columns"].items() if name in names}
        for own in columns.values():
            own.pop("bbox", None)
            if any(
                path[0] not in names for paths in own.get("covering", {}).values() for path in paths.values()
            ):
                del own["covering"]
        primary = abouts[0]["primary_column"]
        return columns and abouts[0] | {
            "columns": columns,
            "primary_column": primary if primary in columns else min(columns),
        }

    def pandas(abouts: list[Any]) -> Any:
        index = [
            name
            for name in abouts[0]["index_columns"]
            if keeps_index and isinstance(name, str) and name in names
        ]
        columns = [own for own in abouts[0]["columns"] if own.get("field_name", own["name"]) in names]
        return abouts[0] | {"index_columns": index, "columns": columns}

    if not old:
        return schema
    new = {
        key: value
        for key, value in old.items()
        if key not in (GEO, PANDAS) and (key == SPARK_VERSION or not key.startswith(_STALE))
    }
    for key, prune in ((GEO, geo), (PANDAS, pandas)):
        new |= _rewritten(key, [old[key]], prune) if key in old else {}
    return schema.with_metadata(new)


def _rewritten(key: bytes, texts: list[bytes], change: Callable[[list[Any]], Any]) -> Metadata:
    with suppress(
        json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError
    ):  # Then nothing of it is known.
        if about := change(list(map(json.loads, texts))):
            return {key: json.dumps(about).encode()}
    return {}


def _merged_geo(abouts: list[Any]) -> Any:
    columns: dict[str, Any] = {}
    for name, own in (pair for about in abouts for pair in about["columns"].items()):
        known = columns.setdefault(name, own)
        for member in ("encoding", "crs", "edges", "epoch"):
            if known.get(member, "") != own.get(member, ""):
                raise ValueError(
                    f"the geometries in column {name!r} differ in their {member} from one file to another"
                )
        kinds = [each.get("geometry_types", []) for each in (known, own)]  # An empty list allows any.
        columns[name] = {member: value for member, value in known.items() if own.get(member) == value}
        columns[name]["geometry_types"] = sorted({*kinds[0], *kinds[1]}) if all(kinds) else []
    return abouts[0] | {"columns": columns}


def _merged_pandas(abouts: list[Any]) -> Any:
    columns: dict[str, list[Any]] = {}
    for own in (own for about in abouts for own in about["columns"]):
        columns.setdefault(own.get("field_name", own["name"]), []).append(own)
    # Of int64 and Int64, only the second, which sorts first, holds the values of both.
    kept = [
        min(each, key=lambda own: own["numpy_type"])
        for each in columns.values()
        if len({(own["pandas_type"], own["numpy_type"].lower().removesuffix("ean")) for own in each}) == 1
        and all(own["metadata"] == each[0]["metadata"] for own in each)
    ]
    index = (
        abouts[0]["index_columns"]
        if all(about["index_columns"] == abouts[0]["index_columns"] for about in abouts)
        else []
    )
    names = {own.get("field_name", own["name"]) for own in kept}
    shared = {
        name: value for name, value in abouts[0].items() if all(about.get(name) == value for about in abouts)
    }
    return shared | {
        "columns": kept,
        "index_columns": [name for name in index if isinstance(name, str) and name in names],
    }
