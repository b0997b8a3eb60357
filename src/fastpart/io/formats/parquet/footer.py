"""Changes a Parquet footer that pyarrow has written. It is the only module that uses Thrift.

A footer is read as a tree of numbered fields, with no schema, so the fields that it does not name are kept as they are.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

_MAGIC = b"PAR1"
# The numbers of fields in parquet.thrift, each after the name of its struct.
_FILE_ROW_GROUPS = 4
_ROW_GROUP_COLUMNS = 1
_CHUNK_METADATA, _CHUNK_COLUMN_INDEX_OFFSET, _CHUNK_COLUMN_INDEX_LENGTH = 3, 6, 7
_METADATA_STATISTICS = 12
# The ending of the protocol's read and write methods for each simple type.
_METHODS = {
    TType.BOOL: "Bool",
    TType.BYTE: "Byte",
    TType.I16: "I16",
    TType.I32: "I32",
    TType.I64: "I64",
    TType.DOUBLE: "Double",
    TType.STRING: "Binary",
}


class _Value(NamedTuple):
    """A struct's ``content`` is a dict of values by field number, and a list's is a `_List`."""

    type: int
    content: Any


class _List(NamedTuple):
    item_type: int
    items: list[Any]


def footer_without_statistics(footer: pq.FileMetaData, chunks: Iterable[tuple[int, int]]) -> bytes:
    """Return the bytes that end a file, with no statistics or column index for these (row group, column) pairs."""
    stream = pa.BufferOutputStream()
    footer.write_metadata_file(stream)
    encoded = stream.getvalue().to_pybytes().removeprefix(_MAGIC)
    tree = _read(TCompactProtocol(TMemoryBuffer(encoded)), TType.STRUCT)
    for row_group, column in chunks:
        chunk = tree[_FILE_ROW_GROUPS].content.items[row_group][_ROW_GROUP_COLUMNS].content.items[column]
        chunk[_CHUNK_METADATA].content.pop(_METADATA_STATISTICS, None)
        chunk.pop(_CHUNK_COLUMN_INDEX_OFFSET, None)
        chunk.pop(_CHUNK_COLUMN_INDEX_LENGTH, None)
    _write(TCompactProtocol(buffer := TMemoryBuffer()), TType.STRUCT, tree)
    encoded = buffer.getvalue()
    return encoded + len(encoded).to_bytes(4, "little") + _MAGIC


def _read(protocol: TCompactProtocol, value_type: int) -> Any:
    if value_type == TType.STRUCT:
        protocol.readStructBegin()
        fields = {}
        while True:
            _, field_type, number = protocol.readFieldBegin()
            if field_type == TType.STOP:
                break
            fields[number] = _Value(field_type, _read(protocol, field_type))
            protocol.readFieldEnd()
        protocol.readStructEnd()
        return fields
    if value_type == TType.LIST:
        item_type, size = protocol.readListBegin()
        items = [_read(protocol, item_type) for _ in range(size)]
        protocol.readListEnd()
        return _List(item_type, items)
    return getattr(protocol, f"read{_METHODS[value_type]}")()


def _write(protocol: TCompactProtocol, value_type: int, content: Any) -> None:
    if value_type == TType.STRUCT:
        protocol.writeStructBegin("")
        for number, value in content.items():
            protocol.writeFieldBegin("", value.type, number)
            _write(protocol, value.type, value.content)
            protocol.writeFieldEnd()
        protocol.writeFieldStop()
        protocol.writeStructEnd()
    elif value_type == TType.LIST:
        protocol.writeListBegin(content.item_type, len(content.items))
        for item in content.items:
            _write(protocol, content.item_type, item)
        protocol.writeListEnd()
    else:
        getattr(protocol, f"write{_METHODS[value_type]}")(content)
