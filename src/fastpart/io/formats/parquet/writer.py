"""Writes Parquet files through pyarrow. Every option is stated, so that files do not change with its defaults."""

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart import _compute as pc
from fastpart._arrow.batches import cast_rows, estimate_bytes
from fastpart._arrow.metadata import ARROW_SCHEMA, UTC_TIME, drop_stale_metadata
from fastpart._kernels.parquet.encodings import FLAGS, analyze_leaves
from fastpart._kernels.parquet.passthrough import find_columns_to_compact
from fastpart.io.formats.interface import FileWriter, WriteTable
from fastpart.io.formats.parquet.passthrough import (
    ORIGINAL_TYPE_KEY,
    drop_unused_entries,
    is_passthrough,
    original_type,
)
from fastpart.keys.names import SortColumn
from fastpart.keys.nested import has_required_fields, leaf_arrays, with_exact_fields
from fastpart.keys.types import contains_type, map_type, strip_encoding

# The size of a row group in a table that is made for look-ups, since a look-up decodes a row group whole.
LOOKUP_ROW_GROUP_BYTES = 1 << 20
_MIN_ROW_GROUP_ROWS = 8192  # In such a table. Smaller row groups compress badly and swell the footer.
_PAGE_BYTES = 1 << 20
_BLOOM_FILTER_FALSE_POSITIVE_RATE = 0.01
_USE_DICTIONARY, _USE_DELTA, _MAY_HOLD_NAN, _HAS_LARGE_DICTIONARY = FLAGS
_FIXED_OPTIONS = {
    "version": "2.6",
    "data_page_version": "1.0",  # As Spark writes. Some readers get version 2 wrong.
    "data_page_size": _PAGE_BYTES,
    "use_compliant_nested_type": True,
    "use_byte_stream_split": False,
    "write_page_checksum": True,
    "write_batch_size": 16384,
}


@dataclass(frozen=True)
class ParquetOptions:
    """The choices that differ from one job to another.

    Attributes:
        sorted_by: The order that the footer declares.
        keeps_arrow_types: Whether to store the Arrow schema. Without it, every reader sees the types that Spark sees.
        small_group_bytes: If given, row groups are cut down to about this size.
        delta_encoding: Whether DELTA_BINARY_PACKED may be used. Several readers fail on it.
        decimals_as_integers: Whether decimals of up to 18 digits are stored as integers, as Spark stores them.
            Hive's reader takes only byte arrays.
        as_int96: Whether timestamps are stored as INT96. With this and the next three, a compaction keeps what its
            inputs have.
        has_page_index: Whether to write a page index.
        bloom_filters: The paths of the leaves that get a Bloom filter.
        footer: Entries for the footer's key-value metadata.
        arrow_fields: Fields for the stored Arrow schema, where pyarrow reads a column as another type than that declares.
    """

    sorted_by: tuple[SortColumn, ...] = ()
    keeps_arrow_types: bool = True
    small_group_bytes: int | None = None
    delta_encoding: bool = False
    decimals_as_integers: bool = True
    as_int96: bool = False
    has_page_index: bool = False
    bloom_filters: frozenset[str] = frozenset()
    footer: Mapping[bytes, bytes] = field(default_factory=dict)
    arrow_fields: Mapping[str, pa.Field] = field(default_factory=dict)

    def count_row_groups(self, table: pa.Table) -> int:
        """Return the number of row groups that a table is written as."""
        if not self.small_group_bytes or len(table) <= _MIN_ROW_GROUP_ROWS:
            return 1
        return max(min(estimate_bytes(table) // self.small_group_bytes, len(table) // _MIN_ROW_GROUP_ROWS), 1)


class _Leaf(NamedTuple):
    """One of Parquet's columns. A nested Arrow column has several."""

    column: int  # The position of the Arrow column that it belongs to.
    position: int  # Its own position among that column's leaves.
    path: str
    is_float: bool
    is_decimal: bool


class ParquetWriter(FileWriter):
    """Holds the leaves, footer entries and options that a job's files share, and chooses each file's encodings.

    Working those out takes longer than writing a small file. Nothing changes after construction.
    """

    def __init__(self, schema: pa.Schema, codec: str, options: ParquetOptions, row_group_bytes: int) -> None:
        self.schema = schema = _make_writable(schema)
        self._options = options
        self._file_schema = pa.schema(map(_drop_internal_metadata, schema), schema.metadata)
        self._original_types = {
            position: original_type(column)
            for position, column in enumerate(schema)
            if is_passthrough(column)
        }
        types = list(enumerate(schema.types))
        self._dictionary_columns = [
            position for position, data_type in types if contains_type(data_type, pa.types.is_dictionary)
        ]
        self._columns_with_required_fields = [
            position for position, data_type in types if has_required_fields(data_type)
        ]
        self._leaves: list[_Leaf] = []
        for position, column in enumerate(self._file_schema):
            self._leaves += _list_leaves(position, column)
        self._float_leaves = [index for index, leaf in enumerate(self._leaves) if leaf.is_float]
        # pyarrow's options go by path, and a column "a.b" has the same path as the field b of a struct a.
        path_counts = Counter(leaf.path for leaf in self._leaves)
        self._ambiguous_paths = {path for path, count in path_counts.items() if count > 1}

        pyarrow_stores_schema = (
            options.keeps_arrow_types and not self._original_types and not options.arrow_fields
        )
        self._key_values = dict(options.footer) if pyarrow_stores_schema else self._describe_schema()
        self._pyarrow_options = _FIXED_OPTIONS | {
            "compression": codec,
            # Past it, the rest of a row group is plain. Building a dictionary takes several times its size.
            "dictionary_pagesize_limit": max(row_group_bytes // 4, _PAGE_BYTES),
            "store_schema": pyarrow_stores_schema,
            "store_decimal_as_integer": options.decimals_as_integers,
            "use_deprecated_int96_timestamps": options.as_int96,
            "write_time_adjusted_to_utc": _has_utc_times(schema),
            "write_page_index": options.has_page_index,
            "sorting_columns": self._list_sorting_columns() or None,
        }

    def _describe_schema(self) -> dict[bytes, bytes]:
        """Return the footer's entries as pyarrow would store them, but with passthrough columns in their original types."""
        key_values = {**(self.schema.metadata or {}), **self._options.footer}
        if self._options.keeps_arrow_types:
            original = self._restore_types(self._original_types)
            fields = [self._options.arrow_fields.get(column.name, column) for column in original]
            key_values[ARROW_SCHEMA] = base64.b64encode(pa.schema(fields, self.schema.metadata).serialize())
        return key_values

    def _list_sorting_columns(self) -> list[pq.SortingColumn]:
        """Parquet declares an order by leaves, so the list stops before the first nested column."""
        sorting_columns = []
        for key in self._options.sorted_by:
            if self.schema.field(key.name).type.num_fields:
                break
            position = self.schema.names.index(key.name)
            leaves_before = sum(leaf.column < position for leaf in self._leaves)
            nulls_first = key.descending == key.flips_nulls
            sorting_columns.append(pq.SortingColumn(leaves_before, key.descending, nulls_first))
        return sorting_columns

    def prepare_row_group(self, table: pa.Table) -> pa.Table:
        """Return a row group whose dictionaries are fit to be stored."""
        if not self._dictionary_columns:
            return table
        positions = self._dictionary_columns
        batches = table.select(positions).to_batches()
        if len(batches) == 1:
            positions = [positions[index] for index in find_columns_to_compact(batches[0])]
        if not positions:
            return table
        columns = table.columns
        for position in positions:
            if position in self._original_types:
                columns[position] = drop_unused_entries(columns[position])
            else:
                columns[position] = _unify_dictionaries(columns[position])
        return pa.Table.from_arrays(columns, schema=table.schema)

    @contextmanager
    def open(
        self, stream: pa.NativeFile, first_tables: list[pa.Table], is_whole_file: bool
    ) -> Iterator[WriteTable]:
        """Start a file, with encodings that suit its first table.

        Spark orders NaN last, but pyarrow leaves it out of the statistics, by which Spark would then skip its rows.
        So a column chunk with a NaN gets no statistics. pyarrow can omit them only for a whole file, so for a file
        of several row groups they are removed from the footer afterwards.
        """
        num_groups = self._options.count_row_groups(first_tables[0])
        flags = self._analyze(first_tables[0], num_groups, is_whole_file)
        columns_to_decode = self._find_large_dictionaries(flags)
        schema = self._restore_types(columns_to_decode)
        if columns_to_decode:
            first_tables[0] = cast_rows(first_tables[0], schema)
            flags = self._analyze(first_tables[0], num_groups, is_whole_file)
        file_options = self._choose_encodings(flags, len(first_tables[0]) // num_groups)

        leaves_to_check = self._float_leaves
        if is_whole_file:
            leaves_to_check = [index for index in leaves_to_check if flags[index] & _MAY_HOLD_NAN]
        if leaves_to_check and is_whole_file and num_groups == 1 and not self._ambiguous_paths:
            with_nan = self._find_leaves_with_nan(first_tables[0], leaves_to_check)
            file_options["write_statistics"] = [
                leaf.path for index, leaf in enumerate(self._leaves) if index not in with_nan
            ]
            leaves_to_check = []
        nan_leaves_by_row_group: list[list[int]] = []

        def write(table: pa.Table) -> None:
            table = cast_rows(table, schema)
            count = self._options.count_row_groups(table)
            group_rows = max((len(table) + count - 1) // count, 1)
            writer.write_table(self._clear_hidden_nulls(table), group_rows)
            if leaves_to_check:
                for start in range(0, len(table), group_rows):
                    row_group = table.slice(start, group_rows)
                    nan_leaves_by_row_group.append(self._find_leaves_with_nan(row_group, leaves_to_check))

        footers: list[pq.FileMetaData] = []
        file_options["metadata_collector"] = footers if leaves_to_check else None
        with pq.ParquetWriter(stream, schema, **self._pyarrow_options, **file_options) as writer:
            if self._key_values:
                writer.add_key_value_metadata(self._key_values)
            yield write
        if any(nan_leaves_by_row_group):
            _append_footer_without_statistics(stream, footers[0], nan_leaves_by_row_group)

    def _find_large_dictionaries(self, flags: bytes) -> set[int]:
        """Return the passthrough columns whose dictionaries are too large to be worth storing."""
        return {
            leaf.column
            for leaf, leaf_flags in zip(self._leaves, flags, strict=True)
            if leaf_flags & _HAS_LARGE_DICTIONARY and leaf.column in self._original_types
        }

    def _find_leaves_with_nan(self, rows: pa.Table, candidates: list[int]) -> list[int]:
        def holds_nan(leaf: _Leaf) -> bool:
            arrays = (leaf_arrays(chunk)[leaf.position] for chunk in rows.column(leaf.column).chunks)
            return any(pc.is_nan(array).true_count for array in arrays)

        flags = self._analyze(rows, num_groups=1, is_whole_file=False, only_nan=True)
        return [
            index for index in candidates if flags[index] & _MAY_HOLD_NAN and holds_nan(self._leaves[index])
        ]

    def _clear_hidden_nulls(self, table: pa.Table) -> pa.Table:
        """pyarrow refuses a null in a required field, even where a null parent hides it."""
        for position in self._columns_with_required_fields:
            column = table.field(position)
            chunks = [
                with_exact_fields(chunk, column.type, column.name) for chunk in table.column(position).chunks
            ]
            table = table.set_column(position, column, pa.chunked_array(chunks, column.type))
        return table

    def _restore_types(self, positions: Iterable[int]) -> pa.Schema:
        """Return the file's schema with these passthrough columns in their original types."""
        schema = self._file_schema
        for position in positions:
            schema = schema.set(position, schema.field(position).with_type(self._original_types[position]))
        return schema

    def _analyze(
        self, table: pa.Table, num_groups: int, is_whole_file: bool, *, only_nan: bool = False
    ) -> bytes:
        """Return a byte of `FLAGS` for each leaf."""
        batches = table.to_batches()
        if not batches or not self._leaves:
            return bytes(len(self._leaves))
        may_use_delta = self._options.delta_encoding and not self._options.as_int96
        flags = analyze_leaves(batches, num_groups, is_whole_file, may_use_delta, only_nan)
        if len(flags) != len(self._leaves):
            # Some of Arrow's types, such as run ends, have other leaves in Parquet.
            return bytes([_USE_DICTIONARY | _MAY_HOLD_NAN]) * len(self._leaves)
        return flags

    def _choose_encodings(self, flags: bytes, group_rows: int) -> dict[str, Any]:
        """Return those of pyarrow's options that depend on a file's rows."""
        dictionary_paths, encodings = [], {}
        for leaf, leaf_flags in zip(self._leaves, flags, strict=True):
            is_byte_array = leaf.is_decimal and not self._options.decimals_as_integers
            if leaf_flags & _USE_DICTIONARY:
                dictionary_paths.append(leaf.path)
            elif leaf_flags & _USE_DELTA and not is_byte_array and leaf.path not in self._ambiguous_paths:
                encodings[leaf.path] = "DELTA_BINARY_PACKED"
        options: dict[str, Any] = {"use_dictionary": dictionary_paths, "column_encoding": encodings or None}
        if self._options.bloom_filters:
            options["bloom_filter_options"] = {
                path: {"ndv": max(group_rows, 1), "fpp": _BLOOM_FILTER_FALSE_POSITIVE_RATE}
                for path in self._options.bloom_filters
            }
        return options


def _append_footer_without_statistics(
    stream: pa.NativeFile, footer: pq.FileMetaData, leaves_by_row_group: list[list[int]]
) -> None:
    """pyarrow's footer cannot be taken back from a stream, but readers go by the one at the end of the file."""
    from fastpart.io.formats.parquet.footer import footer_without_statistics

    chunks = [(row_group, leaf) for row_group, leaves in enumerate(leaves_by_row_group) for leaf in leaves]
    stream.write(footer_without_statistics(footer, chunks))


def _make_writable(schema: pa.Schema) -> pa.Schema:
    """Return a schema with its dictionaries kept, and views and other encodings in their plain forms."""

    def keep_indices(data_type: pa.DataType) -> pa.DataType:
        return data_type if pa.types.is_dictionary(data_type) else strip_encoding(data_type)

    def widen_indices(data_type: pa.DataType) -> pa.DataType:
        """Batches may each bring their own dictionary, with more entries in all than narrow indices can number."""
        if pa.types.is_dictionary(data_type) and data_type.index_type.bit_width < 32:
            return pa.dictionary(pa.int32(), data_type.value_type, data_type.ordered)
        return keep_indices(data_type)

    fields = []
    for column in schema:
        # Polars' metadata lists an Enum's members, and goes with the width of its indices.
        convert = keep_indices if _has_polars_metadata(column) else widen_indices
        fields.append(column.with_type(map_type(column.type, convert)))
    return drop_stale_metadata(pa.schema(fields, schema.metadata))


def _has_polars_metadata(column: pa.Field) -> bool:
    if any(key.startswith(b"_PL_") for key in column.metadata or ()):
        return True
    return any(_has_polars_metadata(column.type.field(index)) for index in range(column.type.num_fields))


def _has_utc_times(schema: pa.Schema) -> bool:
    """Tell whether times of day are in UTC, which pyarrow sets for a whole file."""
    utc_column = local_column = None
    for column in schema:
        if not contains_type(column.type, pa.types.is_time):
            continue
        if UTC_TIME in (column.metadata or {}):
            utc_column = column.name
        else:
            local_column = column.name
    if utc_column is not None and local_column is not None:
        raise ValueError(
            f"column {utc_column!r} has times of day in UTC and {local_column!r} local ones, which pyarrow cannot write to one file"
        )
    return utc_column is not None


def _list_leaves(position: int, column: pa.Field) -> list[_Leaf]:
    """Return a column's leaves. Those of a nested type are found by having pyarrow write an empty file."""
    if not contains_type(column.type, lambda child: pa.types.is_nested(child) or pa.types.is_interval(child)):
        is_float = contains_type(column.type, pa.types.is_floating)
        is_decimal = contains_type(column.type, pa.types.is_decimal)
        return [
            _Leaf(column=position, position=0, path=column.name, is_float=is_float, is_decimal=is_decimal)
        ]
    empty_file = pa.BufferOutputStream()
    try:
        pq.ParquetWriter(empty_file, pa.schema([column]), use_compliant_nested_type=True).close()
    except pa.ArrowException:
        raise TypeError(
            f"Parquet cannot hold column {column.name!r} of type {column.type}; write Arrow, or give it another type"
        ) from None
    leaves = pq.read_metadata(pa.BufferReader(empty_file.getvalue())).schema
    return [
        _Leaf(
            column=position,
            position=index,
            path=leaf.path,
            is_float=leaf.physical_type in ("FLOAT", "DOUBLE") or leaf.logical_type.type == "FLOAT16",
            is_decimal=leaf.logical_type.type == "DECIMAL",
        )
        for index, leaf in enumerate(leaves)
    ]


def _drop_internal_metadata(column: pa.Field) -> pa.Field:
    if not column.metadata:
        return column
    internal_keys = (UTC_TIME, ORIGINAL_TYPE_KEY)
    return column.with_metadata(
        {key: value for key, value in column.metadata.items() if key not in internal_keys}
    )


def _unify_dictionaries(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """pyarrow refuses a dictionary that holds a null, and drops the unused categories of all chunks but the first."""

    def move_nulls_to_indices(chunk: pa.DictionaryArray) -> pa.Array:
        entries = chunk.dictionary.drop_null()
        indices = pc.index_in(chunk.dictionary, entries).take(chunk.indices).cast(chunk.type.index_type)
        return pa.DictionaryArray.from_arrays(indices, entries, ordered=chunk.type.ordered)

    if not pa.types.is_dictionary(column.type):
        return column
    if any(chunk.dictionary.null_count for chunk in column.chunks):
        column = pa.chunked_array(map(move_nulls_to_indices, column.chunks), column.type)
    # All the entries together may be too many for the type of the indices.
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return column.unify_dictionaries()
    return column
