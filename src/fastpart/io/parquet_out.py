"""The one set of Parquet options. Each is stated, so that files do not change with pyarrow's defaults."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastpart.io.footers import UTC_TIME
from fastpart.keys.names import SortColumn
from fastpart.keys.types import holds

_FEW_ROWS, _SAMPLE_ROWS = 32, 4096
_FIXED = {
    "version": "2.6",
    "data_page_version": "1.0",  # As Spark writes. Some readers get version 2 wrong.
    "data_page_size": 1 << 20,
    "dictionary_pagesize_limit": 1 << 20,
    "use_compliant_nested_type": True,
    "use_byte_stream_split": False,
    "store_decimal_as_integer": True,
    "write_page_checksum": True,
}


@dataclass(frozen=True)
class ParquetStyle:
    sorted_by: tuple[SortColumn, ...] = ()  # What the footer declares.
    keeps_arrow_types: bool = True  # Or else every reader sees the types that Spark sees.
    # What a compaction keeps of its inputs.
    as_int96: bool = False
    has_page_index: bool = False
    bloom_filters: frozenset[str] = frozenset()
    footer: Mapping[bytes, bytes] = field(default_factory=dict)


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
    written = pa.schema(map(_unmarked, schema), schema.metadata)
    with pq.ParquetWriter(
        stream, written, compression=codec, **_FIXED, **_options(schema, style, ahead[0], is_all)
    ) as writer:
        if footer := {**({} if style.keeps_arrow_types else schema.metadata or {}), **style.footer}:
            writer.add_key_value_metadata(footer)
        yield lambda table: writer.write_table(_without_null_entries(table))


def _options(schema: pa.Schema, style: ParquetStyle, first: pa.Table, is_all: bool) -> dict[str, Any]:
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
    sample = first.slice(0, _SAMPLE_ROWS)
    options: dict[str, Any] = {
        "use_dictionary": [
            path
            for own, column in zip(leaves, sample.columns, strict=True)
            if _repeats(column)
            for path, _ in own
        ],
        "write_statistics": [path for own in leaves for path, _ in own if path not in unbounded]
        if unbounded
        else True,
        "store_schema": style.keeps_arrow_types,
        "use_deprecated_int96_timestamps": style.as_int96,
        "write_time_adjusted_to_utc": True in in_utc,
        "write_page_index": style.has_page_index,
        "sorting_columns": sorting or None,
    }
    if style.bloom_filters:
        options["bloom_filter_options"] = {
            path: {"ndv": max(len(first), 1), "fpp": 0.01} for path in style.bloom_filters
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
    marks = {key: value for key, value in (column.metadata or {}).items() if key != UTC_TIME}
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


def _repeats(column: pa.ChunkedArray) -> bool:
    """Dictionaries are slow to build, so only columns that repeat get one."""
    if column.type.num_fields or pa.types.is_dictionary(column.type):
        return True
    try:
        return len(column) > _FEW_ROWS and len(pc.unique(column)) < 0.9 * (len(column) - column.null_count)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return True
