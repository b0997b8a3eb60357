"""CSV as a `FileFormat`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from fastpart.io.formats.access import DATASET_FILE
from fastpart.io.formats.compression import TEXT_CODECS, decompress
from fastpart.io.formats.csv.header import HEADER_HINT, read_header
from fastpart.io.formats.csv.options import CsvOptions
from fastpart.io.formats.csv.reader import CsvReader
from fastpart.io.formats.csv.writer import CsvWriter
from fastpart.io.formats.interface import (
    FileFormat,
    FileMetadata,
    FileWriteOptions,
    FileWriter,
    MetadataRequest,
    ReadRequest,
)
from fastpart.io.storage.fetch import open_unchanged
from fastpart.io.storage.location import Location
from fastpart.keys.names import has_column

_HEADER_BUFFER_BYTES = 64 << 10  # So that one request to a store nearly always gets the whole header.


class CsvFormat(FileFormat):
    name = "csv"
    title = "CSV"
    suffixes = ("csv", "tsv")
    codecs = TEXT_CODECS
    is_text = True
    stores_types = False
    missing_column_hint = HEADER_HINT

    def read_metadata(self, stream: pa.NativeFile, request: MetadataRequest) -> FileMetadata:
        text = decompress(request.file, stream, _HEADER_BUFFER_BYTES)
        header = read_header(text, _options_for(request.file, request.csv))
        schema = pa.schema((name, pa.string()) for name in header.names)
        return FileMetadata(schema, request.stamp, header=header)

    def read_batches(self, stream: pa.NativeFile, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        file = request.file

        @contextmanager
        def reopen() -> Iterator[pa.NativeFile]:
            with open_unchanged(file, request.metadata.stamp) as second_stream:
                yield decompress(file, second_stream, request.buffer_bytes)

        reader = CsvReader(request.metadata.header, _options_for(file, request.csv), reopen)
        return reader.read(decompress(file, stream, request.buffer_bytes), request.columns)

    def make_writer(self, schema: pa.Schema, options: FileWriteOptions) -> FileWriter:
        return CsvWriter(schema, options.delimiter)

    def check_schemas(self, files: Sequence[tuple[Location, pa.Schema]]) -> None:
        """One file must have all the columns. Otherwise a first row that was taken for a header would add some."""
        widest_file, widest_schema = max(files, key=lambda file_and_schema: len(file_and_schema[1]))
        for file, schema in files:
            if extra := [name for name in schema.names if not has_column(widest_schema.names, name)]:
                raise ValueError(
                    f"{widest_file} and {file} have unlike columns: {extra} are not in both. {HEADER_HINT}"
                )


def _options_for(file: Location, csv: CsvOptions) -> CsvOptions:
    """The files that a Dataset has written are known to double their quotes."""
    if csv.escape is None and DATASET_FILE.fullmatch(file.name):
        return replace(csv, escape='"')
    return csv


FORMAT = CsvFormat()
