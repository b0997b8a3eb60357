"""Metadata that describes columns: what of it holds for several sources together, and for a file that is written."""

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
            about = json.loads((schema.metadata or {})[PANDAS])
            return cls(
                _stored_index(about),
                {
                    _stored_name(own): own["numpy_type"]
                    for own in about["columns"]
                    if _has_extension_dtype(own)
                },
                _label_levels(about),
            )
        return cls([], {}, [])


def shared_metadata(schemas: Sequence[pa.Schema]) -> Metadata:
    """Return what is true of the rows of all these schemas together."""
    each = [schema.metadata or {} for schema in schemas]
    shared = {key: value for key, value in each[0].items() if all(own.get(key) == value for own in each)}
    for key, merge in ((GEO, _merged_geo), (PANDAS, _merged_pandas)):
        texts = list(dict.fromkeys(own.get(key) for own in each))
        if len(texts) > 1:
            absent = _NO_PANDAS_METADATA if key == PANDAS else None
            shared |= _rewritten(key, list(filter(None, [text or absent for text in texts])), merge)
    return shared


def drop_stale_metadata(
    schema: pa.Schema, retyped: Collection[str] = (), *, keeps_index: bool = True
) -> pa.Schema:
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
        columns = [own for own in abouts[0]["columns"] if _stored_name(own) in names]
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
    with suppress(*_MALFORMED):  # Then nothing of it is known.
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


def _stored_name(column: dict[str, Any]) -> str:
    return column.get("field_name", column["name"])


def _stored_index(about: dict[str, Any]) -> list[str]:
    """A RangeIndex is listed as a dict, and has no column."""
    return [name for name in about["index_columns"] if isinstance(name, str)]


def _label_levels(about: dict[str, Any]) -> list[Any]:
    levels = [(level["name"], level["pandas_type"]) for level in about.get("column_indexes", [])]
    return [] if levels == [(None, "unicode")] else levels


def _has_extension_dtype(column: dict[str, Any]) -> bool:
    return not _DEFAULT_DTYPE.fullmatch(column["numpy_type"])


def _merged_pandas(abouts: list[Any]) -> Any:
    columns: dict[str, list[Any]] = {}
    for own in (own for about in abouts for own in about["columns"]):
        columns.setdefault(_stored_name(own), []).append(own)
    kept = {}
    for name, entries in columns.items():
        # Of int64 and Int64, only the extension dtype holds the values of both.
        candidates = list(filter(_has_extension_dtype, entries)) or entries[:1]
        if (
            len({own["pandas_type"] for own in entries})
            == len({own["numpy_type"] for own in candidates})
            == 1
        ):
            kept[name] = candidates[0]
    index = _stored_index(abouts[0])
    if any(_stored_index(about) != index for about in abouts) or not kept.keys() >= set(index):
        index = []
    described = [about for about in abouts if about["columns"]] or abouts
    shared = {
        name: value
        for name, value in described[0].items()
        if name == "pandas_version" or all(about.get(name) == value for about in described)
    }
    if len({str(_label_levels(about)) for about in described}) == 1:
        shared["column_indexes"] = described[0].get("column_indexes", [])
    return shared | {"columns": list(kept.values()), "index_columns": index}
