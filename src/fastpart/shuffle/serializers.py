"""Turns batches that leave memory into bytes, and back."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import pyarrow as pa

from fastpart._arrow.batches import trim_buffers
from fastpart._checks import check_choice

CODECS = {"arrow": None, "lz4": "lz4", "zstd": "zstd"}
_ALIGNMENT_BYTES = 16


@runtime_checkable
class Serializer(Protocol):
    """The protocol for a custom serializer of shuffled batches. Its methods must be thread-safe."""

    def dumps(self, batch: pa.RecordBatch) -> Any:
        """Serialize a batch, and return bytes or any other object that supports the buffer protocol.

        Args:
            batch: The ``pyarrow.RecordBatch`` to serialize.
        """

    def loads(self, data: Any, schema: pa.Schema) -> pa.RecordBatch:
        """Return the ``pyarrow.RecordBatch`` that `dumps` serialized.

        Args:
            data: A buffer with the bytes that `dumps` returned.
            schema: The batch's pyarrow schema.
        """


@dataclass(frozen=True)
class ArrowSerializer:
    """One Arrow IPC stream for each batch."""

    compression: str | None = None

    def dumps(self, batch: pa.RecordBatch) -> pa.Buffer:
        batch = trim_buffers(batch).replace_schema_metadata()
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression=self.compression, use_threads=False)
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        return sink.getvalue()

    def loads(self, data: Any, schema: pa.Schema) -> pa.RecordBatch:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        batch = pa.ipc.open_stream(pa.py_buffer(data), options=options).read_next_batch()
        if batch.schema.equals(schema):
            return batch.replace_schema_metadata(schema.metadata)
        # An extension type that is not registered comes back as its storage.
        columns = [
            column.view(data_type) for column, data_type in zip(batch.columns, schema.types, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=schema)


def as_serializer(serializer: str | Serializer) -> Serializer:
    if isinstance(serializer, str):
        check_choice(serializer, "serializer", CODECS)
        return ArrowSerializer(CODECS[serializer])
    if not isinstance(serializer, Serializer):
        raise TypeError(
            f"serializer must be one of {', '.join(map(repr, CODECS))}, or have the methods dumps(batch) and "
            f"loads(data, schema); got {serializer!r}"
        )
    return serializer


def align_buffer(data: Any) -> pa.Buffer:
    """Return received bytes as a buffer that is aligned as Arrow's functions need, copying them only if necessary."""
    buffer = pa.py_buffer(data)
    if buffer.address % _ALIGNMENT_BYTES == 0:
        return buffer
    aligned = pa.allocate_buffer(buffer.size)
    memoryview(aligned).cast("B")[:] = memoryview(buffer).cast("B")
    return aligned
