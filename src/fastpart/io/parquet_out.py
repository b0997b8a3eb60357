"""The one set of Parquet options. Each is stated, so that files do not change with pyarrow's defaults."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart import _compute as pc
from fastpart._kernels.carrying import untidy_columns
from fastpart._kernels.encodings import FINDINGS, survey
from fastpart.io.batches import recast, weigh
from fastpart.io.carrying import CARRIED, is_carried, meant_type, with_used_entries
from fastpart.io.footers import UTC_TIME
from fastpart.keys.names import SortColumn
from fastpart.keys.types import holds

SEARCHED_BYTES, _SMALL_GROUP_ROWS = 1 << 20, 8192
_CODES, _STEPS, _MAY_HOLD_NAN, _IDLE_BOUNDS, _MANY_ENTRIES = FINDINGS
_FIXED = {
    "version": "2.6",
    "data_page_version": "1.0",  # As Spark writes. Some readers get version 2 wrong.
    "data_page_size": 1 << 20,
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

    def count_groups(self, table: pa.Table) -> int:
        if not self.small_group_bytes or len(table) <= _SMALL_GROUP_ROWS:
            return 1
        return max(min(weigh(table) // self.small_group_bytes, len(table) // _SMALL_GROUP_ROWS), 1)


class ParquetFiles:
    """What all files of one schema and style share, worked out once: a small file's rows take less time than that."""

    def __init__(self, schema: pa.Schema, codec: str, style: ParquetStyle, row_group_bytes: int) -> None:
        self._style = style
        self._meant = {at: meant_type(each) for at, each in enumerate(schema) if is_carried(each)}
        self._schema = pa.schema(map(_unmarked, schema), schema.metadata)
        self._coded = [at for at, each in enumerate(schema.types) if holds(each, pa.types.is_dictionary)]
        leaves = list(map(_leaves, self._schema))
        self._leaves = [(at, *leaf) for at, own in enumerate(leaves) for leaf in own]
        stores_schema = style.keeps_arrow_types and not self._meant
        self._footer = {**({} if stores_schema else schema.metadata or {}), **style.footer}
        if style.keeps_arrow_types and self._meant:
            # As pyarrow would store it, but with the types that are meant.
            self._footer[b"ARROW:schema"] = base64.b64encode(self._with_meant(self._meant).serialize())
        flat = takewhile(lambda by: not schema.field(by.name).type.num_fields, style.sorted_by)
        sorting = [
            pq.SortingColumn(
                sum(map(len, leaves[: schema.names.index(by.name)])),
                by.descending,
                by.descending == by.flips_nulls,
            )
            for by in flat
        ]
        self._options = _FIXED | {
            "compression": codec,
            # Past it, the rest of a row group is plain. Building one takes several times its size.
            "dictionary_pagesize_limit": max(row_group_bytes // 4, 1 << 20),
            "store_schema": stores_schema,
            "use_deprecated_int96_timestamps": style.as_int96,
            "write_time_adjusted_to_utc": _has_utc_times(schema),
            "write_page_index": style.has_page_index,
            "sorting_columns": sorting or None,
        }

    @contextmanager
    def writer(
        self, stream: pa.NativeFile, ahead: list[pa.Table], is_all: bool
    ) -> Iterator[Callable[[pa.Table], None]]:
        """Yield a function that writes what `tidied` gave. ``ahead`` starts with the first, which may be all."""
        groups = self._style.count_groups(ahead[0])
        findings = self._survey(ahead[0], groups, is_all)
        bulky = {
            at
            for (at, _, _), found in zip(self._leaves, findings, strict=True)
            if found & _MANY_ENTRIES and at in self._meant
        }
        schema = self._with_meant(bulky)
        if bulky:
            ahead[0] = recast(ahead[0], schema)
            findings = self._survey(ahead[0], groups, is_all)

        def write(table: pa.Table) -> None:
            table = recast(table, schema)
            writer.write_table(table, max(-(-len(table) // self._style.count_groups(table)), 1))

        options = self._own_options(findings, len(ahead[0]) // groups)
        with pq.ParquetWriter(stream, schema, **self._options, **options) as writer:
            if self._footer:
                writer.add_key_value_metadata(self._footer)
            yield write

    def tidied(self, table: pa.Table) -> pa.Table:
        """Return a row group whose dictionaries are fit to be stored."""
        if not self._coded:
            return table
        batches, columns = table.to_batches(), None
        for at in untidy_columns(batches[0]) if len(batches) == 1 else self._coded:
            columns = columns or table.columns
            columns[at] = (with_used_entries if at in self._meant else _without_null_entries)(columns[at])
        return pa.Table.from_arrays(columns, schema=table.schema) if columns else table

    def _with_meant(self, places: Iterable[int]) -> pa.Schema:
        """Return the schema with these carried columns in their plain form."""
        schema = self._schema
        for at in places:
            schema = schema.set(at, schema.field(at).with_type(self._meant[at]))
        return schema

    def _survey(self, table: pa.Table, groups: int, is_all: bool) -> bytes:
        if not (batches := table.to_batches()) or not self._leaves:
            return bytes(len(self._leaves))
        findings = survey(batches, groups, is_all, self._style.packs_differences and not self._style.as_int96)
        # Some of Arrow's types, such as run ends, have other leaves in Parquet.
        return (
            findings
            if len(findings) == len(self._leaves)
            else bytes([_CODES | _MAY_HOLD_NAN]) * len(self._leaves)
        )

    def _own_options(self, findings: bytes, group_rows: int) -> dict[str, Any]:
        codes, steps, bounded = [], {}, []
        idle = 0 if self._style.has_all_bounds else _IDLE_BOUNDS
        for (_, path, is_float), found in zip(self._leaves, findings, strict=True):
            if found & _CODES:
                codes.append(path)
            elif found & _STEPS:
                steps[path] = "DELTA_BINARY_PACKED"
            # Spark orders NaN last, and pyarrow leaves it out of a column's bounds, by which Spark would then skip its rows.
            if not found & (idle | _MAY_HOLD_NAN * is_float):
                bounded.append(path)
        options: dict[str, Any] = {
            "use_dictionary": codes,
            "column_encoding": steps or None,
            "write_statistics": len(bounded) == len(findings) or bounded,
        }
        if self._style.bloom_filters:
            options["bloom_filter_options"] = {
                path: {"ndv": max(group_rows, 1), "fpp": 0.01} for path in self._style.bloom_filters
            }
        return options


def _has_utc_times(schema: pa.Schema) -> bool:
    in_utc = {
        UTC_TIME in (each.metadata or {}): each.name for each in schema if holds(each.type, pa.types.is_time)
    }
    if len(in_utc) > 1:
        raise ValueError(
            f"column {in_utc[True]!r} has times of day in UTC and {in_utc[False]!r} local ones, which pyarrow cannot write to one file"
        )
    return True in in_utc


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


def _unmarked(column: pa.Field) -> pa.Field:
    marks = {key: value for key, value in (column.metadata or {}).items() if key not in (UTC_TIME, CARRIED)}
    return column.with_metadata(marks) if column.metadata else column


def _without_null_entries(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Parquet's writer refuses a dictionary that holds a null."""

    def mended(chunk: pa.DictionaryArray) -> pa.Array:
        entries = chunk.dictionary.drop_null()
        codes = pc.index_in(chunk.dictionary, entries).take(chunk.indices).cast(chunk.type.index_type)
        return pa.DictionaryArray.from_arrays(codes, entries, ordered=chunk.type.ordered)

    if pa.types.is_dictionary(column.type) and any(each.dictionary.null_count for each in column.chunks):
        return pa.chunked_array(map(mended, column.chunks), column.type)
    return column
