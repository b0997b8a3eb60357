"""Makes one Parquet file of column chunks that are already encoded: in other files, or by pyarrow on other threads."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart.io.formats.interface import FileWriter
from fastpart.io.formats.parquet.encoded_chunks import BLOCK_BYTES, EncodedChunk, find_chunks
from fastpart.io.formats.parquet.footer import (
    MAGIC,
    ColumnChunk,
    FileMetaData,
    RowGroup,
    SchemaElement,
    SortingColumn,
    add_trailer,
    read_footer_bytes,
)


@dataclass(frozen=True)
class EncodedColumns:
    """Some or all of the column chunks of one row group.

    Attributes:
        source: A ``with`` block, to be entered once, that gives the file in which the chunks lie.
    """

    source: AbstractContextManager[pa.NativeFile]
    chunks: list[EncodedChunk]
    num_rows: int
    sorting_columns: list[SortingColumn] | None = None

    @property
    def num_bytes(self) -> int:
        return sum(len(chunk.pages) + len(chunk.bloom_filter or ()) for chunk in self.chunks)


# Returns some row groups, each as the parts that lie side by side in it. It may run on any thread.
RowGroupTask = Callable[[], list[Sequence[EncodedColumns]]]


def encode_row_groups(writer: FileWriter, table: pa.Table) -> list[Sequence[EncodedColumns]]:
    """Have pyarrow write a table as a file in memory, and return its row groups."""
    source = pa.BufferReader(_write_to_memory(writer, table))
    # Any unknown field of a chunk is optional, so without it the file is as an earlier pyarrow would write it.
    footer, _ = FileMetaData.decode(read_footer_bytes(source))
    return [
        [
            EncodedColumns(
                nullcontext(source), find_chunks(source, group), group.num_rows, group.sorting_columns
            )
        ]
        for group in footer.row_groups
        if group.num_rows
    ]


def _write_to_memory(writer: FileWriter, table: pa.Table) -> pa.Buffer:
    stream, tables = pa.BufferOutputStream(), [table]
    with writer.open(stream, tables, is_whole_file=True) as write:
        write(tables.pop())
    return stream.getvalue()


@dataclass(frozen=True)
class FileTemplate:
    """The footer that a writer gives a file of no rows. A joined file has its schema and its key-value metadata.

    So readers find the same types in a joined file as in one that the writer has written alone.
    """

    encoded: bytes
    elements: list[SchemaElement]
    leaves: pq.ParquetSchema

    @classmethod
    def of(cls, writer: FileWriter) -> Self:
        """Raise `FooterError` if pyarrow describes these columns with fields that are not known."""
        empty_file = pa.BufferReader(_write_to_memory(writer, pa.Table.from_batches([], writer.schema)))
        encoded = read_footer_bytes(empty_file)
        return cls(encoded, FileMetaData.decode_exactly(encoded).schema, pq.read_metadata(empty_file).schema)


class JoinedFile:
    """A file that is being written, a row group at a time. It holds the footer and the page indexes until `finish`.

    After a failure the file is incomplete, and is left to whoever created the stream.
    """

    def __init__(self, stream: pa.NativeFile, template: FileTemplate) -> None:
        self._stream, self._size = stream, 0
        self._footer = FileMetaData.decode_exactly(template.encoded)
        self._footer.row_groups = []
        self._paths = list(_list_leaf_paths(template.elements))
        self._column_indexes: list[tuple[ColumnChunk, bytes]] = []
        self._offset_indexes: list[tuple[ColumnChunk, bytes]] = []
        # What the end of the file will take, besides the footer's entry for each column chunk.
        self.reserved_bytes = len(template.encoded)
        self._write(MAGIC)

    @property
    def num_rows(self) -> int:
        return self._footer.num_rows

    @property
    def num_chunks(self) -> int:
        return len(self._footer.row_groups) * len(self._paths)

    def add_row_group(self, *parts: EncodedColumns) -> None:
        """Write a row group whose columns are those of ``parts``, side by side. Each can be added only once."""
        num_rows, num_chunks = parts[0].num_rows, sum(len(part.chunks) for part in parts)
        if num_chunks != len(self._paths) or any(part.num_rows != num_rows for part in parts):
            raise ValueError("the column chunks of a row group do not fit its schema or each other")
        group = RowGroup()
        group.num_rows, group.sorting_columns = num_rows, parts[0].sorting_columns
        group.file_offset, group.columns = self._size, []
        bloom_filters = []
        for part in parts:
            with part.source as source:
                for chunk in part.chunks:
                    column = self._copy_chunk(source, chunk)
                    group.columns.append(column)
                    if span := chunk.bloom_filter:
                        bloom_filters.append((column.meta_data, source.read_at(len(span), span.start)))
        for column, path in zip(group.columns, self._paths, strict=True):
            column.meta_data.path_in_schema = path  # Writers differ in what they call a list's items.
        group.total_compressed_size = self._size - group.file_offset
        group.total_byte_size = sum(column.meta_data.total_uncompressed_size for column in group.columns)
        for metadata, data in bloom_filters:
            metadata.bloom_filter_offset, metadata.bloom_filter_length = self._write(data), len(data)
        self._footer.row_groups.append(group)
        self._footer.num_rows += num_rows

    def _copy_chunk(self, source: pa.NativeFile, chunk: EncodedChunk) -> ColumnChunk:
        pages, metadata = chunk.pages, copy.copy(chunk.metadata)
        shift = self._size - pages.start
        for offset in pages[::BLOCK_BYTES]:
            self._write(source.read_at(min(BLOCK_BYTES, pages.stop - offset), offset))
        if self._size != pages.stop + shift:
            raise ValueError("a file ended within one of its column chunks")
        has_dictionary = metadata.dictionary_page_offset == pages.start
        metadata.dictionary_page_offset = pages.start + shift if has_dictionary else None
        metadata.data_page_offset += shift
        metadata.index_page_offset = metadata.bloom_filter_offset = metadata.bloom_filter_length = None
        column = ColumnChunk()
        column.file_offset, column.meta_data = 0, metadata  # The offset is required, but deprecated.
        if chunk.column_index is not None:
            self._column_indexes.append((column, chunk.column_index))
            self.reserved_bytes += len(chunk.column_index)
        if chunk.offset_index is not None:
            for page in chunk.offset_index.page_locations or ():
                page.offset += shift
            encoded = chunk.offset_index.encode()
            self._offset_indexes.append((column, encoded))
            self.reserved_bytes += len(encoded)
        return column

    def finish(self) -> None:
        """Write the page indexes and the footer."""
        ending = bytearray()
        for column, data in self._column_indexes:
            column.column_index_offset, column.column_index_length = self._size + len(ending), len(data)
            ending += data
        for column, data in self._offset_indexes:
            column.offset_index_offset, column.offset_index_length = self._size + len(ending), len(data)
            ending += data
        self._write(bytes(ending) + add_trailer(self._footer.encode()))

    def _write(self, data: bytes) -> int:
        """Return the offset at which the data was written."""
        self._stream.write(data)
        self._size += len(data)
        return self._size - len(data)


def _list_leaf_paths(elements: list[SchemaElement]) -> Iterator[list[bytes]]:
    """The elements are a tree in depth-first order, whose root is no part of a path."""
    root, *rest = elements
    remaining = iter(rest)

    def walk(parent: SchemaElement, path: list[bytes]) -> Iterator[list[bytes]]:
        for _ in range(parent.num_children or 0):
            child = next(remaining)
            if child.num_children:
                yield from walk(child, [*path, child.name])
            else:
                yield [*path, child.name]

    return walk(root, [])
