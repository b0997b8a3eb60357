"""Arrow IPC. Both the file and the stream layout are read, and the file layout is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from fastpart._arrow.batches import slice_by_bytes
from fastpart._arrow.metadata import drop_stale_metadata
from fastpart.io.formats.interface import (
    FileFormat,
    FileMetadata,
    FileWriteOptions,
    FileWriter,
    MetadataRequest,
    ReadRequest,
    WriteTable,
)
from fastpart.keys.types import map_type, strip_encoding

_FILE_MAGIC = b"ARROW1"
_STREAM_MAGIC = b"\xff\xff\xff\xff"


class IpcFormat(FileFormat):
    name = "arrow"
    title = "Arrow IPC"
    suffixes = ("arrow", "arrows", "feather", "ipc")
    magic_numbers = (_FILE_MAGIC, _STREAM_MAGIC)
    codecs = ("none", "zstd", "lz4")

    def read_metadata(self, stream: pa.NativeFile, request: MetadataRequest) -> FileMetadata:
        return FileMetadata(_open_reader(stream).schema, request.stamp)

    def read_batches(self, stream: pa.NativeFile, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        included = sorted(set(request.columns)) or [0]
        wanted_order = [included.index(position) for position in request.columns]
        reader = _open_reader(stream, pa.ipc.IpcReadOptions(included_fields=included))
        is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        for batch in batches:
            # The reader trusts offsets and dictionary indices, and so does all the code that follows.
            batch.validate(full=True)
            for part, _ in slice_by_bytes(batch.select(wanted_order), request.budget.batch_bytes):
                yield part

    def make_writer(self, schema: pa.Schema, options: FileWriteOptions) -> FileWriter:
        return _IpcWriter(schema, options.compression)


class _IpcWriter(FileWriter):
    def __init__(self, schema: pa.Schema, compression: str) -> None:
        # An IPC file allows one dictionary a column, and each slice of a view would write the text of all rows.
        fields = [field.with_type(map_type(field.type, strip_encoding)) for field in schema]
        self.schema = drop_stale_metadata(pa.schema(fields, schema.metadata))
        self._codec = None if compression == "none" else compression

    @contextmanager
    def open(
        self, stream: pa.NativeFile, first_tables: list[pa.Table], is_whole_file: bool
    ) -> Iterator[WriteTable]:
        options = pa.ipc.IpcWriteOptions(compression=self._codec)
        with pa.ipc.new_file(stream, self.schema, options=options) as writer:
            yield writer.write_table


def _open_reader(stream: pa.NativeFile, options: Any = None) -> Any:
    is_file = stream.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC
    stream.seek(0)
    if is_file:
        return pa.ipc.open_file(stream, options=options)
    return pa.ipc.open_stream(stream, options=options)


FORMAT = IpcFormat()
