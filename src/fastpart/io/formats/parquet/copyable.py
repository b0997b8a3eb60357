"""Decides whether a file's column chunks can stand in for those that a writer would encode from its rows."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart.errors import NotCopyableError
from fastpart.io.formats.parquet.encoded_chunks import EncodedChunk, find_chunks
from fastpart.io.formats.parquet.footer import (
    FileMetaData,
    RowGroup,
    SchemaElement,
    read_footer_bytes,
)
from fastpart.io.formats.parquet.footer_checks import check_row_groups
from fastpart.io.formats.parquet.joining import FileTemplate
from fastpart.io.formats.parquet.statistics import is_known_to_be_wrong
from fastpart.io.formats.parquet.writer import ParquetOptions

# Their numbers in parquet.thrift. Hadoop's LZ4 and LZO are missing, since pyarrow does not write them.
_CODECS = {"none": 0, "snappy": 1, "gzip": 2, "brotli": 4, "zstd": 6, "lz4": 7}
_COMMON_ENCODINGS = frozenset({0, 2, 3, 4, 8})  # PLAIN, PLAIN_DICTIONARY, RLE, BIT_PACKED and RLE_DICTIONARY.
_DELTA_BINARY_PACKED = 5
_MAX_INTEGER_DIGITS = 18  # A decimal of up to so many digits fits an INT64.
# Readers work around the faults of these writers' pages when they find their names, which a joined file lacks.
_FAULTY_WRITERS = re.compile(
    r"$|parquet-mr(?! version (1\.([89]|[0-9]{2})|[2-9]))|parquet-cpp version|fastparquet"
)


class CopyableRowGroup(NamedTuple):
    number: int
    metadata: RowGroup
    chunks: list[EncodedChunk]


def read_codec(footer: pq.FileMetaData) -> str | None:
    """Return the codec of a file's first column chunk, or Snappy if that cannot be written. None if it has no rows."""
    for group in map(footer.row_group, range(footer.num_row_groups)):
        if group.num_rows and group.num_columns:
            name = group.column(0).compression.lower().removesuffix("_raw").replace("uncompressed", "none")
            return name if name in _CODECS else "snappy"
    return None


def has_decimals_as_bytes(footer: pq.FileMetaData) -> bool:
    """Tell whether a decimal that an integer could hold is stored as bytes."""
    return any(
        "BYTE_ARRAY" in leaf.physical_type and 0 < leaf.precision <= _MAX_INTEGER_DIGITS
        for leaf in footer.schema
    )


def describe_leaf_type(leaf: pq.ColumnSchema) -> str:
    """Return a Parquet column's logical type, without what makes no difference to a reader."""
    logical = {
        key: value for key, value in json.loads(leaf.logical_type.to_json()).items() if "converted" not in key
    }
    if logical["Type"] == "Decimal":
        return str(logical)
    is_plain = logical["Type"] == "Int" and logical["isSigned"] and logical["bitWidth"] >= 32
    return f"{leaf.physical_type} {None if is_plain or logical['Type'] == 'None' else logical}"


class CopyableFile:
    """The footer of a file whose columns are stored as the first columns of a template are. It holds nothing open."""

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, template: FileTemplate) -> None:
        """Raise `NotCopyableError` or `FooterError` for any other file. ``schema`` is what it is read as."""
        parsed = pq.read_metadata(stream)
        if _FAULTY_WRITERS.match(parsed.created_by or ""):
            raise NotCopyableError(f"readers make allowances for its writer, {parsed.created_by!r}")
        self._footer = footer = FileMetaData.decode_exactly(read_footer_bytes(stream))
        check_row_groups(footer, parsed.schema)
        self._leaves = leaves = list(parsed.schema)
        nesting = _describe_nesting(footer.schema)
        if nesting != _describe_nesting(template.elements)[: len(nesting)]:
            raise NotCopyableError("its columns are nested, or allow nulls, in another way than is written")
        for leaf, wanted in zip(leaves, template.leaves, strict=False):
            if _describe_storage(leaf) != _describe_storage(wanted):
                raise NotCopyableError(f"column {leaf.path!r} is stored as another type than is written")
        self._untrusted_leaves = _find_untrusted_statistics(footer, parsed, schema)

    def find_row_groups(
        self, stream: pa.NativeFile, indexes: Sequence[int], codec: str, options: ParquetOptions
    ) -> list[CopyableRowGroup]:
        """Return those that have rows, less any statistics that cannot be trusted. Raise unless all suit the options."""
        found = []
        for index in indexes:
            group = self._footer.row_groups[index]
            if not group.num_rows:
                continue
            chunks = find_chunks(stream, group)
            for position, (chunk, leaf) in enumerate(zip(chunks, self._leaves, strict=True)):
                _check_written_as_asked(chunk, leaf, codec, options)
                if position in self._untrusted_leaves or _has_only_deprecated_statistics(chunk):
                    chunk.drop_statistics()
            found.append(CopyableRowGroup(index, group, chunks))
        return found


def _describe_nesting(elements: list[SchemaElement]) -> list[tuple[int, int]]:
    return [(element.repetition_type, element.num_children or 0) for element in elements[1:]]


def _describe_storage(leaf: pq.ColumnSchema) -> tuple[Any, ...]:
    length = leaf.length if leaf.physical_type == "FIXED_LEN_BYTE_ARRAY" else None
    return leaf.physical_type, length, describe_leaf_type(leaf)


def _check_written_as_asked(
    chunk: EncodedChunk, leaf: pq.ColumnSchema, codec: str, options: ParquetOptions
) -> None:
    if chunk.metadata.codec != _CODECS[codec]:
        raise NotCopyableError(f"column {leaf.path!r} has another compression than {codec}")
    other_encodings = set(chunk.metadata.encodings) - _COMMON_ENCODINGS
    if other_encodings and not (options.delta_encoding and other_encodings == {_DELTA_BINARY_PACKED}):
        raise NotCopyableError(f"column {leaf.path!r} has an encoding that some readers fail on")
    if options.has_page_index and chunk.offset_index is None:
        raise NotCopyableError(f"column {leaf.path!r} lacks a page index")
    if options.bloom_filters and leaf.path in options.bloom_filters and chunk.bloom_filter is None:
        raise NotCopyableError(f"column {leaf.path!r} lacks a Bloom filter")


def list_leaf_types(data_type: pa.DataType) -> list[pa.DataType]:
    """Return the Arrow type of each of the Parquet columns that a column is stored as."""
    if isinstance(data_type, pa.BaseExtensionType):
        return list_leaf_types(data_type.storage_type)
    children = [data_type.field(index).type for index in range(data_type.num_fields)]
    return [leaf for child in children for leaf in list_leaf_types(child)] or [data_type]


def _find_untrusted_statistics(footer: FileMetaData, parsed: pq.FileMetaData, schema: pa.Schema) -> set[int]:
    """Return the leaves whose statistics follow another order than that of their type, or may be wrong."""
    leaves, orders = list(parsed.schema), footer.column_orders or []
    types = [data_type for column in schema for data_type in list_leaf_types(column.type)]
    if len(types) != len(leaves):
        raise NotCopyableError("its Arrow columns cannot be matched with its Parquet columns")
    if len(orders) != len(leaves):
        return set(range(len(leaves)))
    return {
        position
        for position, (leaf, data_type, order) in enumerate(zip(leaves, types, orders, strict=True))
        if order.type_order is None or is_known_to_be_wrong(parsed.created_by, leaf, data_type)
    }


def _has_only_deprecated_statistics(chunk: EncodedChunk) -> bool:
    """Those compare bytes as signed numbers, and readers go by the writer's name in whether to use them."""
    statistics = chunk.metadata.statistics
    return statistics is not None and statistics.min is not None and statistics.min_value is None
