"""Merges the schema metadata of several files, and drops what no longer holds when rows or columns change.

pandas and GeoParquet each keep one JSON document there, which is edited. Other values are kept or dropped whole.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import pyarrow as pa

ARROW_SCHEMA, GEO, PANDAS = b"ARROW:schema", b"geo", b"pandas"
SPARK_VERSION, SPARK_SCHEMA = b"org.apache.spark.version", b"org.apache.spark.sql.parquet.row.metadata"
UTC_TIME = b"fastpart:utc_time"  # On a field: its times of day are adjusted to UTC.
_MALFORMED = (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError)
# Other writers' notes on their own schema, calendar or rows. Spark would trust a stale schema over the real one.
_STALE_PREFIXES = (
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

_NO_PANDAS_METADATA = b'{"index_columns": [], "columns": []}'
# The dtypes that pandas gives a column by its Arrow type alone.
_DEFAULT_DTYPE = re.compile(r"object|str|bool|u?int[0-9]+|float[0-9]+|(datetime|timedelta)64\[[^,]*\]")

Metadata = dict[bytes, bytes]


class PandasView(NamedTuple):
    """What pandas takes from a file's metadata, and could not tell from its Arrow types."""

    index_columns: list[str]  # The columns that become the index.
    dtypes: dict[str, str]  # Extension dtypes, such as Int64, by column.
    label_levels: list[Any]  # The names and types of the column labels, unless they are plain strings.

    @classmethod
    def of(cls, schema: pa.Schema) -> Self:
        with suppress(*_MALFORMED):
            document = json.loads((schema.metadata or {})[PANDAS])
            columns = filter(_has_extension_dtype, document["columns"])
            return cls(
                index_columns=_list_index_columns(document),
                dtypes={_get_stored_name(column): column["numpy_type"] for column in columns},
                label_levels=_list_label_levels(document),
            )
        return cls([], {}, [])


def shared_metadata(schemas: Sequence[pa.Schema]) -> Metadata:
    """Return what is true of the rows of all these schemas together."""
    all_metadata = [schema.metadata or {} for schema in schemas]
    shared = {
        key: value
        for key, value in all_metadata[0].items()
        if all(metadata.get(key) == value for metadata in all_metadata)
    }
    for key, merge, default in ((GEO, _merge_geo, None), (PANDAS, _merge_pandas, _NO_PANDAS_METADATA)):
        distinct = dict.fromkeys(metadata.get(key) for metadata in all_metadata)
        if len(distinct) > 1:
            texts = [text or default for text in distinct]
            shared |= _rewrite_json(key, list(filter(None, texts)), merge)
    return shared


def drop_stale_metadata(
    schema: pa.Schema, retyped: Collection[str] = (), *, keeps_index: bool = True
) -> pa.Schema:
    """Return the schema with only the metadata that is true of any rows in these columns."""
    old = schema.metadata
    if not old:
        return schema
    names = set(schema.names).difference(retyped)
    new = {
        key: value
        for key, value in old.items()
        if key not in (GEO, PANDAS) and (key == SPARK_VERSION or not key.startswith(_STALE_PREFIXES))
    }
    if GEO in old:
        new |= _rewrite_json(GEO, [old[GEO]], lambda documents: _prune_geo(documents[0], names))
    if PANDAS in old:
        new |= _rewrite_json(
            PANDAS, [old[PANDAS]], lambda documents: _prune_pandas(documents[0], names, keeps_index)
        )
    return schema.with_metadata(new)


def _prune_geo(document: Any, names: set[str]) -> Any:
    """Keep only these columns, without their bounding boxes. Return None if none of them holds geometries."""
    columns = {name: column for name, column in document["columns"].items() if name in names}
    if not columns:
        return None
    for column in columns.values():
        column.pop("bbox", None)
        covering_columns = [
            path[0] for paths in column.get("covering", {}).values() for path in paths.values()
        ]
        if not names.issuperset(covering_columns):
            del column["covering"]
    primary = document["primary_column"]
    return document | {"columns": columns, "primary_column": primary if primary in columns else min(columns)}


def _prune_pandas(document: Any, names: set[str], keeps_index: bool) -> Any:
    index = [name for name in _list_index_columns(document) if keeps_index and name in names]
    columns = [column for column in document["columns"] if _get_stored_name(column) in names]
    return document | {"index_columns": index, "columns": columns}


def _rewrite_json(key: bytes, texts: list[bytes], change: Callable[[list[Any]], Any]) -> Metadata:
    """Return ``key`` with what ``change`` makes of some JSON documents; or nothing, if one is malformed."""
    with suppress(*_MALFORMED):
        if document := change(list(map(json.loads, texts))):
            return {key: json.dumps(document).encode()}
    return {}


def _merge_geo(documents: list[Any]) -> Any:
    columns: dict[str, Any] = {}
    for name, column in (pair for document in documents for pair in document["columns"].items()):
        known = columns.setdefault(name, column)
        for member in ("encoding", "crs", "edges", "epoch"):
            if known.get(member, "") != column.get(member, ""):
                raise ValueError(
                    f"the geometries in column {name!r} differ in their {member} from one file to another"
                )
        known_types, types = known.get("geometry_types", []), column.get("geometry_types", [])
        columns[name] = {member: value for member, value in known.items() if column.get(member) == value}
        # An empty list allows any type.
        columns[name]["geometry_types"] = sorted({*known_types, *types}) if known_types and types else []
    return documents[0] | {"columns": columns}


def _get_stored_name(column: dict[str, Any]) -> str:
    return column.get("field_name", column["name"])


def _list_index_columns(document: dict[str, Any]) -> list[str]:
    """A RangeIndex is listed as a dict, and has no column."""
    return [name for name in document["index_columns"] if isinstance(name, str)]


def _list_label_levels(document: dict[str, Any]) -> list[Any]:
    levels = [(level["name"], level["pandas_type"]) for level in document.get("column_indexes", [])]
    return [] if levels == [(None, "unicode")] else levels


def _has_extension_dtype(column: dict[str, Any]) -> bool:
    return not _DEFAULT_DTYPE.fullmatch(column["numpy_type"])


def _merge_pandas(documents: list[Any]) -> Any:
    columns: dict[str, list[Any]] = {}
    for document in documents:
        for column in document["columns"]:
            columns.setdefault(_get_stored_name(column), []).append(column)
    kept = {}
    for name, entries in columns.items():
        # Of int64 and Int64, only the extension dtype holds the values of both.
        candidates = list(filter(_has_extension_dtype, entries)) or entries[:1]
        pandas_types = {entry["pandas_type"] for entry in entries}
        numpy_types = {entry["numpy_type"] for entry in candidates}
        if len(pandas_types) == 1 and len(numpy_types) == 1:
            kept[name] = candidates[0]
    index = _list_index_columns(documents[0])
    if any(_list_index_columns(document) != index for document in documents) or not kept.keys() >= set(index):
        index = []
    with_columns = [document for document in documents if document["columns"]] or documents
    shared = {
        name: value
        for name, value in with_columns[0].items()
        if name == "pandas_version" or all(document.get(name) == value for document in with_columns)
    }
    if len({str(_list_label_levels(document)) for document in with_columns}) == 1:
        shared["column_indexes"] = with_columns[0].get("column_indexes", [])
    return shared | {"columns": list(kept.values()), "index_columns": index}
