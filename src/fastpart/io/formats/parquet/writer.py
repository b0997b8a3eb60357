"""The one set of Parquet options. Each is stated, so that files do not change with pyarrow's defaults."""

import base64
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart import _compute as pc
from fastpart._arrow.batches import cast_rows, estimate_bytes
from fastpart._arrow.metadata import ARROW_SCHEMA, UTC_TIME
from fastpart._kernels.parquet.encodings import FINDINGS, survey
from fastpart._kernels.parquet.passthrough import untidy_columns
from fastpart.io.formats.parquet.passthrough import CARRIED, is_passthrough, meant_type, with_used_entries
from fastpart.keys.names import SortColumn
from fastpart.keys.nested import has_required_fields, leaf_arrays, with_exact_fields
from fastpart.keys.types import contains_type

SEARCHED_BYTES, _SMALL_GROUP_ROWS = 1 << 20, 8192
_USE_DICTIONARY, _USE_DELTA, _MAY_HOLD_NAN, _MANY_ENTRIES = FINDINGS
_FIXED = {
    "version": "2.6",
    "data_page_version": "1.0",  # As Spark writes. Some readers get version 2 wrong.
    "data_page_size": 1 << 20,
    "use_compliant_nested_type": True,
    "use_byte_stream_split": False,
    "write_page_checksum": True,
    "write_batch_size": 16384,
}


@dataclass(frozen=True)
class ParquetOptions:
    sorted_by: tuple[SortColumn, ...] = ()  # What the footer declares.
    keeps_arrow_types: bool = True  # Or else every reader sees the types that Spark sees.
    small_group_bytes: int | None = (
        None  # For a table that is searched, since a look-up decodes a row group whole.
    )
    delta_encoding: bool = False  # Several readers fail on DELTA_BINARY_PACKED.
    decimals_as_integers: bool = (
        True  # Up to 18 digits, as Spark stores them. Hive's reader takes only byte arrays.
    )
    # What a compaction keeps of its inputs.
    as_int96: bool = False
    has_page_index: bool = False
    bloom_filters: frozenset[str] = frozenset()
    footer: Mapping[bytes, bytes] = field(default_factory=dict)
    # Fields for the footer's Arrow schema, where pyarrow reads a column as another type than that declares.
    arrow_fields: Mapping[str, pa.Field] = field(default_factory=dict)

    def count_groups(self, table: pa.Table) -> int:
        if not self.small_group_bytes or len(table) <= _SMALL_GROUP_ROWS:
            return 1
        return max(min(estimate_bytes(table) // self.small_group_bytes, len(table) // _SMALL_GROUP_ROWS), 1)


class _Leaf(NamedTuple):
    """One of Parquet's columns."""

    column: int  # The position of the Arrow column that it belongs to,
    position: int  # and its own among that column's leaves.
    path: str
    is_float: bool
    is_decimal: bool


class ParquetFiles:
    """What all files of one schema and style share, worked out once: a small file's rows take less time than that."""

    def __init__(self, schema: pa.Schema, codec: str, style: ParquetOptions, row_group_bytes: int) -> None:
        self._style = style
        self._meant = {at: meant_type(each) for at, each in enumerate(schema) if is_passthrough(each)}
        self._schema = pa.schema(map(_unmarked, schema), schema.metadata)
        self._coded = [
            at for at, each in enumerate(schema.types) if contains_type(each, pa.types.is_dictionary)
        ]
        self._with_required = [at for at, kind in enumerate(schema.types) if has_required_fields(kind)]
        leaves = [_list_leaves(at, column) for at, column in enumerate(self._schema)]
        self._leaves = [leaf for own in leaves for leaf in own]
        self._float_leaves = [at for at, leaf in enumerate(self._leaves) if leaf.is_float]
        # pyarrow's options go by path, and a column "a.b" has the same one as the field b of a struct a.
        self._shared_paths = {
            path for path, count in Counter(leaf.path for leaf in self._leaves).items() if count > 1
        }
        stores_schema = style.keeps_arrow_types and not self._meant and not style.arrow_fields
        self._footer = {**({} if stores_schema else schema.metadata or {}), **style.footer}
        if style.keeps_arrow_types and not stores_schema:
            # As pyarrow would store it, but with the types that are meant.
            fields = [style.arrow_fields.get(each.name, each) for each in self._with_meant(self._meant)]
            self._footer[ARROW_SCHEMA] = base64.b64encode(pa.schema(fields, schema.metadata).serialize())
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
            "store_decimal_as_integer": style.decimals_as_integers,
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
            leaf.column
            for leaf, found in zip(self._leaves, findings, strict=True)
            if found & _MANY_ENTRIES and leaf.column in self._meant
        }
        schema = self._with_meant(bulky)
        if bulky:
            ahead[0] = cast_rows(ahead[0], schema)
            findings = self._survey(ahead[0], groups, is_all)
        options = self._choose_encodings(findings, len(ahead[0]) // groups)
        # Spark orders NaN last, and pyarrow leaves it out of the statistics, by which Spark would then skip its rows.
        checked_leaves, num_groups = self._float_leaves, 0
        chunks_with_nan: list[tuple[int, int]] = []
        if is_all:
            checked_leaves = [at for at in checked_leaves if findings[at] & _MAY_HOLD_NAN]
        if is_all and groups == 1 and checked_leaves and not self._shared_paths:
            with_nan = self._find_leaves_with_nan(ahead[0], checked_leaves)
            options["write_statistics"] = [
                leaf.path for at, leaf in enumerate(self._leaves) if at not in with_nan
            ]
            checked_leaves = []

        def write(table: pa.Table) -> None:
            nonlocal num_groups
            table = cast_rows(table, schema)
            group_rows = max(-(-len(table) // self._style.count_groups(table)), 1)
            writer.write_table(self._without_hidden_nulls(table), group_rows)
            for start in range(0, len(table), group_rows) if checked_leaves else ():
                found = self._find_leaves_with_nan(table.slice(start, group_rows), checked_leaves)
                chunks_with_nan.extend((num_groups, leaf) for leaf in found)
                num_groups += 1

        footers: list[pq.FileMetaData] = []
        options["metadata_collector"] = footers if checked_leaves else None
        with pq.ParquetWriter(stream, schema, **self._options, **options) as writer:
            if self._footer:
                writer.add_key_value_metadata(self._footer)
            yield write
        if chunks_with_nan:
            from fastpart.io.formats.parquet.footer import footer_without_statistics

            # pyarrow's footer cannot be taken back from a stream. Readers go by the one at the end of the file.
            stream.write(footer_without_statistics(footers[0], chunks_with_nan))

    def _find_leaves_with_nan(self, rows: pa.Table, leaves: list[int]) -> list[int]:
        def holds_nan(leaf: _Leaf) -> bool:
            values = (leaf_arrays(chunk)[leaf.position] for chunk in rows.column(leaf.column).chunks)
            return any(pc.is_nan(each).true_count for each in values)

        findings = self._survey(rows, 1, False, only_nan=True)
        return [at for at in leaves if findings[at] & _MAY_HOLD_NAN and holds_nan(self._leaves[at])]

    def _without_hidden_nulls(self, table: pa.Table) -> pa.Table:
        for at in self._with_required:
            column = table.field(at)
            chunks = [with_exact_fields(chunk, column.type, column.name) for chunk in table.column(at).chunks]
            table = table.set_column(at, column, pa.chunked_array(chunks, column.type))
        return table

    def tidied(self, table: pa.Table) -> pa.Table:
        """Return a row group whose dictionaries are fit to be stored."""
        if not self._coded:
            return table
        batches, columns = table.to_batches(), None
        for at in untidy_columns(batches[0]) if len(batches) == 1 else self._coded:
            columns = columns or table.columns
            columns[at] = (with_used_entries if at in self._meant else _with_one_dictionary)(columns[at])
        return pa.Table.from_arrays(columns, schema=table.schema) if columns else table

    def _with_meant(self, places: Iterable[int]) -> pa.Schema:
        """Return the schema with these carried columns in their plain form."""
        schema = self._schema
        for at in places:
            schema = schema.set(at, schema.field(at).with_type(self._meant[at]))
        return schema

    def _survey(self, table: pa.Table, groups: int, is_all: bool, *, only_nan: bool = False) -> bytes:
        if not (batches := table.to_batches()) or not self._leaves:
            return bytes(len(self._leaves))
        findings = survey(
            batches, groups, is_all, self._style.delta_encoding and not self._style.as_int96, only_nan
        )
        if len(findings) != len(
            self._leaves
        ):  # Some of Arrow's types, such as run ends, have other leaves in Parquet.
            return bytes([_USE_DICTIONARY | _MAY_HOLD_NAN]) * len(self._leaves)
        return findings

    def _choose_encodings(self, findings: bytes, group_rows: int) -> dict[str, Any]:
        dictionary_paths, encodings = [], {}
        for leaf, found in zip(self._leaves, findings, strict=True):
            is_integer = self._style.decimals_as_integers or not leaf.is_decimal
            if found & _USE_DICTIONARY:
                dictionary_paths.append(leaf.path)
            elif found & _USE_DELTA and is_integer and leaf.path not in self._shared_paths:
                encodings[leaf.path] = "DELTA_BINARY_PACKED"
        options: dict[str, Any] = {"use_dictionary": dictionary_paths, "column_encoding": encodings or None}
        if self._style.bloom_filters:
            options["bloom_filter_options"] = {
                path: {"ndv": max(group_rows, 1), "fpp": 0.01} for path in self._style.bloom_filters
            }
        return options


def _has_utc_times(schema: pa.Schema) -> bool:
    in_utc = {
        UTC_TIME in (each.metadata or {}): each.name
        for each in schema
        if contains_type(each.type, pa.types.is_time)
    }
    if len(in_utc) > 1:
        raise ValueError(
            f"column {in_utc[True]!r} has times of day in UTC and {in_utc[False]!r} local ones, which pyarrow cannot write to one file"
        )
    return True in in_utc


def _list_leaves(position: int, column: pa.Field) -> list[_Leaf]:
    kind = column.type
    if not contains_type(kind, lambda each: pa.types.is_nested(each) or pa.types.is_interval(each)):
        return [
            _Leaf(
                position,
                0,
                column.name,
                contains_type(kind, pa.types.is_floating),
                contains_type(kind, pa.types.is_decimal),
            )
        ]
    empty = pa.BufferOutputStream()
    try:
        pq.ParquetWriter(empty, pa.schema([column]), use_compliant_nested_type=True).close()
    except pa.ArrowException:
        raise TypeError(
            f"Parquet cannot hold column {column.name!r} of type {kind}; write Arrow, or give it another type"
        ) from None
    leaves = pq.read_metadata(pa.BufferReader(empty.getvalue())).schema
    return [
        _Leaf(
            position,
            at,
            leaf.path,
            is_float=leaf.physical_type in ("FLOAT", "DOUBLE") or leaf.logical_type.type == "FLOAT16",
            is_decimal=leaf.logical_type.type == "DECIMAL",
        )
        for at, leaf in enumerate(leaves)
    ]


def _unmarked(column: pa.Field) -> pa.Field:
    marks = {key: value for key, value in (column.metadata or {}).items() if key not in (UTC_TIME, CARRIED)}
    return column.with_metadata(marks) if column.metadata else column


def _with_one_dictionary(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Parquet's writer refuses a dictionary that holds a null, and drops the unused categories of all but the first."""

    def mended(chunk: pa.DictionaryArray) -> pa.Array:
        entries = chunk.dictionary.drop_null()
        codes = pc.index_in(chunk.dictionary, entries).take(chunk.indices).cast(chunk.type.index_type)
        return pa.DictionaryArray.from_arrays(codes, entries, ordered=chunk.type.ordered)

    if not pa.types.is_dictionary(column.type):
        return column
    if any(each.dictionary.null_count for each in column.chunks):
        column = pa.chunked_array(map(mended, column.chunks), column.type)
    with suppress(
        pa.ArrowInvalid, pa.ArrowNotImplementedError
    ):  # All of them together may not fit its codes.
        return column.unify_dictionaries()
    return column
