"""Lines of text, as one column of strings. It is Spark's text source."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.io.formats.compression import TEXT_CODECS, decompress
from fastpart.io.formats.csv.header import open_text
from fastpart.io.formats.csv.writer import contains_any, format_values, join_lines
from fastpart.io.formats.interface import (
    FileFormat,
    FileMetadata,
    FileWriteOptions,
    FileWriter,
    MetadataRequest,
    ReadRequest,
    WriteTable,
)
from fastpart.keys.names import has_column

_COLUMN = "value"  # As in Spark.
_BATCH_CHARACTERS = 2 << 20


class TextFormat(FileFormat):
    name = "text"
    title = "lines of text"
    suffixes = ("txt", "text", "log")
    codecs = TEXT_CODECS
    is_text = True
    stores_column_names = False

    def read_metadata(self, stream: pa.NativeFile, request: MetadataRequest) -> FileMetadata:
        return FileMetadata(pa.schema({_COLUMN: pa.string()}), request.stamp)

    def read_batches(self, stream: pa.NativeFile, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        """Yield each line, empty ones too, without its line end."""
        with open_text(decompress(request.file, stream, request.buffer_bytes), request.csv.encoding) as text:
            for _ in islice(text, request.csv.skip_rows):
                pass
            while lines := text.readlines(_BATCH_CHARACTERS):
                values = pc.utf8_rtrim(pa.array(lines, pa.string()), "\r\n")
                yield pa.record_batch({_COLUMN: values}).select(request.columns)

    def make_writer(self, schema: pa.Schema, options: FileWriteOptions) -> FileWriter:
        return _LineWriter(schema)

    def choose_for_keys(self, keys: Sequence[str]) -> str:
        """Spreadsheets save tab-separated tables as .txt, so a file that must have other columns is read as CSV."""
        return self.name if all(has_column([_COLUMN], key) for key in keys) else "csv"


class _LineWriter(FileWriter):
    """Writes a null as an empty line, as Spark does."""

    def __init__(self, schema: pa.Schema) -> None:
        if len(schema) != 1:
            raise ValueError(f"lines of text hold one column, not {len(schema)}; write CSV or Parquet")
        self.schema = schema

    @contextmanager
    def open(
        self, stream: pa.NativeFile, first_tables: list[pa.Table], is_whole_file: bool
    ) -> Iterator[WriteTable]:
        def write(table: pa.Table) -> None:
            for lines in [self._encode(batch) for batch in table.to_batches()]:
                stream.write(lines)

        yield write

    def _encode(self, batch: pa.RecordBatch) -> pa.Buffer:
        (name,) = self.schema.names
        lines = format_values(batch.column(0), name)
        if contains_any(lines, "\r\n"):
            raise ValueError(f"a value of {name!r} holds a line break; write CSV or Parquet")
        return join_lines(lines)


FORMAT = TextFormat()
