"""Parquet as a `FileFormat`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart._arrow.metadata import PANDAS
from fastpart.io.formats.interface import (
    FileFormat,
    FileMetadata,
    FileWriteOptions,
    FileWriter,
    MetadataRequest,
    ReadRequest,
    SmallFileReader,
    StatisticsReader,
)
from fastpart.io.formats.job_cache import JobCache
from fastpart.io.formats.logical_types import LogicalTypes
from fastpart.io.formats.parquet.column_chunks import (
    estimate_row_group_sizes,
    find_column_ranges,
    find_repetitive_leaves,
    measure_row_group_sizes,
)
from fastpart.io.formats.parquet.logical_types import read_logical_types
from fastpart.io.formats.parquet.reader import SmallParquetReader, identify_schema, open_parquet, read_parquet
from fastpart.io.formats.parquet.statistics import make_statistics_reader
from fastpart.io.formats.parquet.writer import ParquetWriter

_FIRST_READ_BYTES = 64 << 10  # What pyarrow reads from the end of a file before it knows the footer's size.
_TRAILER_BYTES = 8  # The footer's length and the magic number, which follow it.


class _ParsedSchema(NamedTuple):
    schema: pa.Schema
    logical_types: LogicalTypes
    stored_names: tuple[str, ...]


class ParquetFormat(FileFormat):
    name = "parquet"
    title = "Parquet"
    suffixes = ("parquet", "parq", "pq")
    magic_numbers = (b"PAR1",)
    codecs = ("snappy", "zstd", "gzip", "none")
    has_logical_types = True
    has_row_groups = True
    takes_passthrough = True

    def read_metadata(self, stream: pa.NativeFile, request: MetadataRequest) -> FileMetadata:
        parquet = open_parquet(stream)
        footer, is_remote = parquet.metadata, request.file.store.has_latency
        if request.keeps_footer:  # The file is about to be read, so no plan depends on the exact sizes.
            row_groups = estimate_row_group_sizes(footer, stream.size())
        else:
            if not is_remote:  # On a store, the check would cost a request for each file.
                from fastpart.io.formats.parquet.footer_checks import check_footer

                check_footer(stream, footer.schema)
            row_groups = measure_row_group_sizes(footer)
        parsed = _parse_schema(parquet, request.cache)
        metadata = FileMetadata(
            parsed.schema,
            request.stamp,
            logical_types=parsed.logical_types,
            stored_names=parsed.stored_names,
            row_groups=row_groups,
            footer=footer if request.keeps_footer else None,
        )
        if not is_remote or not footer.num_columns:
            return metadata
        footer_bytes = max(footer.serialized_size + _TRAILER_BYTES, _FIRST_READ_BYTES)
        footer_range = max(stream.size() - footer_bytes, 0), stream.size()
        return replace(metadata, column_ranges=find_column_ranges(parquet), footer_range=footer_range)

    def read_batches(self, stream: pa.NativeFile, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        return read_parquet(stream, request)

    def make_writer(self, schema: pa.Schema, options: FileWriteOptions) -> FileWriter:
        return ParquetWriter(schema, options.compression, options.parquet, options.row_group_bytes)

    def make_small_file_reader(self, example: FileMetadata, columns: Sequence[int]) -> SmallFileReader | None:
        if PANDAS in (example.footer.metadata or {}):  # Its index differs from file to file.
            return None
        return SmallParquetReader(example.footer, columns)

    def make_statistics_reader(
        self, example: FileMetadata, columns: Mapping[int, pa.Field]
    ) -> StatisticsReader:
        return make_statistics_reader(example, columns)

    def find_repetitive_text(self, metadata: FileMetadata) -> Mapping[str, Sequence[bool]]:
        parquet = open_parquet(pa.BufferReader(b""), footer=metadata.footer)  # Only its footer is used.
        names = metadata.stored_names or metadata.schema.names
        return dict(zip(names, find_repetitive_leaves(parquet), strict=False))


def _parse_schema(parquet: pq.ParquetFile, cache: JobCache[_ParsedSchema]) -> _ParsedSchema:
    """A table's files nearly all have the same schema, and parsing it takes longer than reading a small file."""
    key_values = parquet.metadata.metadata or {}
    key = identify_schema(parquet.metadata)
    parsed = cache.get(key)
    if parsed is None:
        schema, logical_types = read_logical_types(parquet)
        parsed = _ParsedSchema(schema, logical_types, tuple(parquet.schema_arrow.names))
        if PANDAS not in key_values:  # pandas' index also depends on the number of rows.
            cache.add(key, parsed)
    return parsed


FORMAT = ParquetFormat()
