"""The one set of Parquet options. Each is stated, so that files do not change with pyarrow's defaults."""

import base64
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastpart.io.batches import weigh
from fastpart.io.encodings import (
    DELTA,
    DICTIONARY,
    PLAIN,
    encodings_for,
    has_idle_bounds,
    is_worth_carrying,
    with_used_entries,
)
from fastpart.io.footers import CODED, UTC_TIME
from fastpart.keys.names import SortColumn
from fastpart.keys.types import holds

SEARCHED_BYTES, _SMALL_GROUP_ROWS = 1 << 20, 8192
_FIXED = {
    "version": "2.6",
    "data_page_version": "1.0",  # As Spark writes. Some readers get version 2 wrong.
    "data_page_size": 1 << 20,
    "dictionary_pagesize_limit": 1 << 20,
    "use_compliant_nested_type": True,
    "use_byte_stream_split": False,
    "store_decimal_as_integer": True,
    "write_page_checksum": True,
    "write_batch_size": 16384,
}


@dataclass(frozen=True)
class ParquetStyle:
    sorted_by: tuple[SortColumn, ...] = ()  # What the footer declares.
    keeps_arrow_types: bool = True  # Or else every reader sees the types that Spark sees.
    small_group_bytes: int | None = (
        None  # For a table that is searched, since a look-up decodes a row group whole.
    )
    has_all_bounds: bool = False  # Even those that could skip nothing.
    packs_differences: bool = True  # Iceberg's reader for Spark long lacked that encoding.
    # What a compaction keeps of its inputs.
    as_int96: bool = False
    has_page_index: bool = False
    bloom_filters: frozenset[str] = frozenset()
    footer: Mapping[bytes, bytes] = field(default_factory=dict)

    def rows_per_group(self, table: pa.Table) -> int:
        if not self.small_group_bytes or len(table) <= _SMALL_GROUP_ROWS:
            return len(table)
        return -(
            -len(table)
            // max(min(weigh(table) // self.small_group_bytes, len(table) // _SMALL_GROUP_ROWS), 1)
        )


@contextmanager
def parquet_writer(
    stream: pa.NativeFile,
    schema: pa.Schema,
    codec: str,
    style: ParquetStyle,
    ahead: list[pa.Table],
    is_all: bool,
) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that writes a row group. ``ahead`` starts with the first, which may be all that there is."""
    first = ahead[0]
    group_rows = max(style.rows_per_group(first), 1)
    carried = [at for at, each in enumerate(schema) if CODED in (each.metadata or {})]
    declared = written = pa.schema(map(_unmarked, schema), schema.metadata)
    for at in carried:
        declared = declared.set(
            at, declared.field(at).with_type(pa.type_for_alias(schema.field(at).metadata[CODED].decode()))
        )
        if not is_worth_carrying(first.column(at), group_rows):
            written = written.set(at, declared.field(at))

    def write(table: pa.Table) -> None:
        for at in carried:
            column, own = table.column(at), written.field(at)
            is_kept = own.type == column.type
            table = table.set_column(at, own, with_used_entries(column) if is_kept else column.cast(own.type))
        writer.write_table(_without_null_entries(table), max(style.rows_per_group(table), 1))

    options = _options(schema, style, first, is_all, group_rows)
    del first  # Or else this frame would hold that row group until the file ends.
    stores_schema = style.keeps_arrow_types and not carried
    with pq.ParquetWriter(
        stream, written, compression=codec, store_schema=stores_schema, **_FIXED, **options
    ) as writer:
        footer = {**({} if stores_schema else schema.metadata or {}), **style.footer}
        if (
            style.keeps_arrow_types and carried
        ):  # As pyarrow would store it, but with the types that are meant.
            footer[b"ARROW:schema"] = base64.b64encode(declared.serialize())
        if footer:
            writer.add_key_value_metadata(footer)
        yield write


def _options(
    schema: pa.Schema, style: ParquetStyle, first: pa.Table, is_all: bool, group_rows: int
) -> dict[str, Any]:
    leaves = list(map(_leaves, schema))
    # Spark orders NaN last, and pyarrow leaves it out of a column's bounds, by which Spark would then skip its rows.
    unbounded = {
        path
        for own, column in zip(leaves, first.columns, strict=True)
        for path, is_float in own
        if is_float and not (is_all and _lacks_nan(column))
    }
    in_utc = {
        UTC_TIME in (each.metadata or {}): each.name for each in schema if holds(each.type, pa.types.is_time)
    }
    if len(in_utc) > 1:
        raise ValueError(
            f"column {in_utc[True]!r} has times of day in UTC and {in_utc[False]!r} local ones, which pyarrow cannot write to one file"
        )
    flat = takewhile(lambda by: not schema.field(by.name).type.num_fields, style.sorted_by)
    sorting = [
        pq.SortingColumn(
            sum(map(len, leaves[: schema.names.index(by.name)])),
            by.descending,
            by.descending == by.flips_nulls,
        )
        for by in flat
    ]
    may_step = is_all and style.packs_differences and not style.as_int96
    encodings = {
        path: encoding
        for own, column in zip(leaves, first.columns, strict=True)
        for (path, _), encoding in zip(
            own, encodings_for(column, len(own), group_rows, may_step), strict=True
        )
    }
    if not style.has_all_bounds:
        unbounded.update(
            name
            for name, column in zip(schema.names, first.columns, strict=True)
            if encodings.get(name) == PLAIN and has_idle_bounds(column)
        )
    options: dict[str, Any] = {
        "use_dictionary": [path for path, each in encodings.items() if each == DICTIONARY],
        "column_encoding": {path: each for path, each in encodings.items() if each == DELTA} or None,
        "write_statistics": [path for own in leaves for path, _ in own if path not in unbounded]
        if unbounded
        else True,
        "use_deprecated_int96_timestamps": style.as_int96,
        "write_time_adjusted_to_utc": True in in_utc,
        "write_page_index": style.has_page_index,
        "sorting_columns": sorting or None,
    }
    if style.bloom_filters:
        options["bloom_filter_options"] = {
            path: {"ndv": group_rows, "fpp": 0.01} for path in style.bloom_filters
        }
    return options


def _leaves(column: pa.Field) -> list[tuple[str, bool]]:
    """Return the path of each Parquet column that a field becomes, and whether it holds floats."""
    kind = column.type
    if not holds(kind, lambda each: pa.types.is_nested(each) or pa.types.is_interval(each)):
        return [(column.name, holds(kind, pa.types.is_floating))]
    empty = pa.BufferOutputStream()
    try:
        pq.ParquetWriter(empty, pa.schema([column]), use_compliant_nested_type=True).close()
    except pa.ArrowException:
        raise TypeError(
            f"Parquet cannot hold column {column.name!r} of type {kind}; write Arrow, or give it another type"
        ) from None
    leaves = pq.read_metadata(pa.BufferReader(empty.getvalue())).schema
    return [
        (leaf.path, leaf.physical_type in ("FLOAT", "DOUBLE") or leaf.logical_type.type == "FLOAT16")
        for leaf in leaves
    ]


def _lacks_nan(column: pa.ChunkedArray) -> bool:
    return column.type in (pa.float32(), pa.float64()) and not pc.any(pc.is_nan(column)).as_py()


def _unmarked(column: pa.Field) -> pa.Field:
    marks = {key: value for key, value in (column.metadata or {}).items() if key not in (UTC_TIME, CODED)}
    return column.with_metadata(marks) if column.metadata else column


def _without_null_entries(table: pa.Table) -> pa.Table:
    """Parquet's writer refuses a dictionary that holds a null."""

    def mended(chunk: pa.DictionaryArray) -> pa.Array:
        entries = chunk.dictionary.drop_null()
        codes = pc.index_in(chunk.dictionary, entries).take(chunk.indices).cast(chunk.type.index_type)
        return pa.DictionaryArray.from_arrays(codes, entries, ordered=chunk.type.ordered)

    for at, column in enumerate(table.schema):
        if pa.types.is_dictionary(column.type) and any(
            each.dictionary.null_count for each in table[at].chunks
        ):
            table = table.set_column(at, column, pa.chunked_array(map(mended, table[at].chunks), column.type))
    return table
