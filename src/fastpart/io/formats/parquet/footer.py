"""Reads and writes the Thrift structures of a Parquet file. It is the only module that uses Thrift.

The classes are those of parquet.thrift, with its names. Thrift skips a field that a class lacks, and such a field may
hold an offset, so `decode_exactly` refuses a structure that would not be written back byte for byte. The fields for
encryption and for chunks in other files are left out on purpose, so that such files are refused too.
"""

import sys
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq
from thrift.protocol.TBase import TBase
from thrift.protocol.TCompactProtocol import TCompactProtocol, TCompactProtocolAccelerated
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

from fastpart.errors import FooterError

MAGIC = b"PAR1"
_TRAILER_BYTES = 8  # The footer's length and the magic number.
_BOOL, _BYTE, _I16, _I32, _I64 = TType.BOOL, TType.BYTE, TType.I16, TType.I32, TType.I64
_BINARY = TType.STRING


class _Field(NamedTuple):
    number: int
    type: Any  # One of Thrift's simple types, a subclass of `_Struct`, or a list that holds either.


def _field(number: int, field_type: Any) -> Any:
    return _Field(number, field_type)


def _describe_type(field_type: Any) -> tuple[int, Any]:
    """Return a type and its arguments, as they stand in the code that Thrift's compiler generates."""
    if isinstance(field_type, list):
        return TType.LIST, (*_describe_type(field_type[0]), False)
    if isinstance(field_type, type) and issubclass(field_type, _Struct):
        return TType.STRUCT, [field_type, field_type.thrift_spec]
    return field_type, "BINARY" if field_type == _BINARY else None


def _open_protocol(buffer: TMemoryBuffer, max_length: int | None = None) -> TCompactProtocol:
    # Before Thrift 0.25, importing the accelerator turns the GIL on.
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    protocol_class = TCompactProtocolAccelerated if has_gil else TCompactProtocol
    return protocol_class(buffer, string_length_limit=max_length, container_length_limit=max_length)


class _Struct:
    """A Thrift struct or union. A field that is not set is None."""

    thrift_spec: ClassVar[tuple[Any, ...]]
    read, write = TBase.read, TBase.write

    def __init_subclass__(cls) -> None:
        specs = {}
        for name, field in list(vars(cls).items()):
            if isinstance(field, _Field):
                field_type, arguments = _describe_type(field.type)
                specs[field.number] = field.number, field_type, name, arguments, None
                setattr(cls, name, None)
        cls.thrift_spec = tuple(specs.get(number) for number in range(max(specs, default=0) + 1))

    @classmethod
    def decode(cls, data: bytes) -> tuple[Self, int]:
        """Return the structure that ``data`` starts with, less any unknown fields, and the bytes that it takes."""
        value, buffer = cls(), TMemoryBuffer(data)
        try:
            # No list or string can be longer than the data, whatever length it claims.
            value.read(_open_protocol(buffer, max_length=len(data)))
        except Exception as error:  # Thrift raises a dozen kinds of error for bad bytes.
            raise FooterError(f"its {cls.__name__} is damaged ({error!r})") from None
        return value, buffer.cstringio_buf.tell()

    @classmethod
    def decode_exactly(cls, data: bytes) -> Self:
        value, _ = cls.decode(data)
        try:
            is_exact = value.encode() == data
        except Exception as error:  # Thrift reads numbers that are too large for their type, but writes none.
            raise FooterError(f"its {cls.__name__} is damaged ({error!r})") from None
        if not is_exact:
            raise FooterError(f"its {cls.__name__} is damaged, or has fields that fastpart does not know")
        return value

    def encode(self) -> bytes:
        buffer = TMemoryBuffer()
        self.write(_open_protocol(buffer))
        return buffer.getvalue()


class _Empty(_Struct):
    pass


class _TimeUnit(_Struct):
    millis, micros, nanos = (_field(number, _Empty) for number in (1, 2, 3))


class _TimeType(_Struct):
    is_adjusted_to_utc = _field(1, _BOOL)
    unit = _field(2, _TimeUnit)


class _DecimalType(_Struct):
    scale = _field(1, _I32)
    precision = _field(2, _I32)


class _IntType(_Struct):
    bit_width = _field(1, _BYTE)
    is_signed = _field(2, _BOOL)


class _LogicalType(_Struct):
    string, map, list, enum = (_field(number, _Empty) for number in (1, 2, 3, 4))
    decimal = _field(5, _DecimalType)
    date = _field(6, _Empty)
    time = _field(7, _TimeType)
    timestamp = _field(8, _TimeType)
    integer = _field(10, _IntType)
    unknown, json, bson, uuid, float16 = (_field(number, _Empty) for number in (11, 12, 13, 14, 15))


class SchemaElement(_Struct):
    type: int | None = _field(1, _I32)
    type_length = _field(2, _I32)
    repetition_type: int = _field(3, _I32)
    name = _field(4, _BINARY)
    num_children: int | None = _field(5, _I32)
    converted_type = _field(6, _I32)
    scale = _field(7, _I32)
    precision = _field(8, _I32)
    field_id = _field(9, _I32)
    logical_type = _field(10, _LogicalType)


class _KeyValue(_Struct):
    key = _field(1, _BINARY)
    value = _field(2, _BINARY)


class Statistics(_Struct):
    max: bytes | None = _field(1, _BINARY)
    min: bytes | None = _field(2, _BINARY)
    null_count = _field(3, _I64)
    distinct_count = _field(4, _I64)
    max_value: bytes | None = _field(5, _BINARY)
    min_value: bytes | None = _field(6, _BINARY)
    is_max_value_exact = _field(7, _BOOL)
    is_min_value_exact = _field(8, _BOOL)
    nan_count = _field(9, _I64)


class _PageEncodingStats(_Struct):
    page_type, encoding, count = (_field(number, _I32) for number in (1, 2, 3))


class _SizeStatistics(_Struct):
    unencoded_byte_array_data_bytes = _field(1, _I64)
    repetition_level_histogram = _field(2, [_I64])
    definition_level_histogram = _field(3, [_I64])


class ColumnMetaData(_Struct):
    type: int = _field(1, _I32)
    encodings: list[int] = _field(2, [_I32])
    path_in_schema: list[bytes] = _field(3, [_BINARY])
    codec: int = _field(4, _I32)
    num_values: int = _field(5, _I64)
    total_uncompressed_size: int = _field(6, _I64)
    total_compressed_size: int = _field(7, _I64)
    key_value_metadata = _field(8, [_KeyValue])
    data_page_offset: int = _field(9, _I64)
    index_page_offset: int | None = _field(10, _I64)
    dictionary_page_offset: int | None = _field(11, _I64)
    statistics: Statistics | None = _field(12, Statistics)
    encoding_stats = _field(13, [_PageEncodingStats])
    bloom_filter_offset: int | None = _field(14, _I64)
    bloom_filter_length: int | None = _field(15, _I32)
    size_statistics = _field(16, _SizeStatistics)


class ColumnChunk(_Struct):
    file_offset: int = _field(2, _I64)
    meta_data: ColumnMetaData = _field(3, ColumnMetaData)
    offset_index_offset: int | None = _field(4, _I64)
    offset_index_length: int | None = _field(5, _I32)
    column_index_offset: int | None = _field(6, _I64)
    column_index_length: int | None = _field(7, _I32)


class SortingColumn(_Struct):
    column_idx = _field(1, _I32)
    descending = _field(2, _BOOL)
    nulls_first = _field(3, _BOOL)


class RowGroup(_Struct):
    columns: list[ColumnChunk] = _field(1, [ColumnChunk])
    total_byte_size: int = _field(2, _I64)
    num_rows: int = _field(3, _I64)
    sorting_columns: list[SortingColumn] | None = _field(4, [SortingColumn])
    file_offset: int | None = _field(5, _I64)
    total_compressed_size: int | None = _field(6, _I64)
    ordinal = _field(7, _I16)


class ColumnOrder(_Struct):
    type_order, ieee_754_total_order, int96_timestamp_order = (_field(number, _Empty) for number in (1, 2, 3))


class FileMetaData(_Struct):
    version = _field(1, _I32)
    schema: list[SchemaElement] = _field(2, [SchemaElement])
    num_rows: int = _field(3, _I64)
    row_groups: list[RowGroup] = _field(4, [RowGroup])
    key_value_metadata = _field(5, [_KeyValue])
    created_by = _field(6, _BINARY)
    column_orders: list[ColumnOrder] | None = _field(7, [ColumnOrder])


class _PageLocation(_Struct):
    offset: int = _field(1, _I64)
    compressed_page_size: int = _field(2, _I32)
    first_row_index = _field(3, _I64)


class OffsetIndex(_Struct):
    page_locations: list[_PageLocation] = _field(1, [_PageLocation])
    unencoded_byte_array_data_bytes = _field(2, [_I64])


class PageHeader(_Struct):
    """Only what it takes to verify a page's checksum. It is never written."""

    compressed_page_size: int | None = _field(3, _I32)
    crc: int | None = _field(4, _I32)


class BloomFilterHeader(_Struct):
    """Only what it takes to find a Bloom filter's end. It is never written."""

    num_bytes: int | None = _field(1, _I32)


def read_footer_bytes(stream: pa.NativeFile) -> bytes:
    """Return the encoded `FileMetaData` of a file."""
    size = stream.size()
    trailer = stream.read_at(_TRAILER_BYTES, max(size - _TRAILER_BYTES, 0))
    length = int.from_bytes(trailer[:4], "little")
    if trailer[4:] != MAGIC or len(MAGIC) + length + _TRAILER_BYTES > size:
        raise FooterError("it does not end in a Parquet footer, so it is damaged or encrypted")
    return stream.read_at(length, size - _TRAILER_BYTES - length)


def add_trailer(encoded_footer: bytes) -> bytes:
    return encoded_footer + len(encoded_footer).to_bytes(4, "little") + MAGIC


# Removing statistics moves nothing, and must not fail whatever fields a later pyarrow writes. So for that, a footer
# is read with no schema, as a tree of numbered fields. These are their numbers, each after the name of its struct.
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
    encoded = stream.getvalue().to_pybytes().removeprefix(MAGIC)
    tree = _read(TCompactProtocol(TMemoryBuffer(encoded)), TType.STRUCT)
    for row_group, column in chunks:
        chunk = tree[_FILE_ROW_GROUPS].content.items[row_group][_ROW_GROUP_COLUMNS].content.items[column]
        chunk[_CHUNK_METADATA].content.pop(_METADATA_STATISTICS, None)
        chunk.pop(_CHUNK_COLUMN_INDEX_OFFSET, None)
        chunk.pop(_CHUNK_COLUMN_INDEX_LENGTH, None)
    _write(TCompactProtocol(buffer := TMemoryBuffer()), TType.STRUCT, tree)
    return add_trailer(buffer.getvalue())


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
