"""Spark SQL's hash in plain Python. It shares no code with the kernels, so it can check them on a sample of keys."""

import math
import struct
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any

import pyarrow as pa

_SEED = 42
_MASK = 0xFFFFFFFF
_MAX_LONG_DIGITS = 18  # Spark hashes a wider decimal as the bytes of a BigInteger.


def place_keys(keys: pa.Table, count: int) -> list[int] | None:
    """Return each row's partition, or None if a column has a type that is not covered here, such as a struct."""
    hashes = [_SEED] * len(keys)
    for column in keys.columns:
        encoded = _encode_column(column)
        if encoded is None:
            return None
        hashes = [
            seed if data is None else _murmur3(data, seed) for data, seed in zip(encoded, hashes, strict=True)
        ]
    return [(value - (value >> 31 << 32)) % count for value in hashes]  # The hash is a signed int.


def _encode_column(column: pa.ChunkedArray) -> list[bytes | None] | None:
    """Return the bytes that Spark hashes for each value."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if pa.types.is_date32(kind):
        column, kind = column.cast(kind).cast(pa.int32()), pa.int32()
    elif pa.types.is_timestamp(kind) and kind.unit != "ns":
        column, kind = column.cast(pa.timestamp("us", kind.tz)).cast(pa.int64()), pa.int64()

    encode: Any
    if kind in (pa.bool_(), pa.int8(), pa.int16(), pa.int32()):
        encode = struct.Struct("<i").pack
    elif kind == pa.int64():
        encode = struct.Struct("<q").pack
    elif kind in (pa.float32(), pa.float64()):
        encode = partial(_encode_float, "<f" if kind == pa.float32() else "<d")
    elif pa.types.is_decimal(kind):
        encode = partial(_encode_decimal, kind)
    elif kind in (pa.string(), pa.large_string(), pa.string_view()):
        encode = str.encode
    elif kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        encode = bytes
    else:
        return None
    return [None if value is None else encode(value) for value in column.to_pylist()]


def _encode_float(layout: str, value: float) -> bytes:
    # Spark has one NaN and one zero. Adding 0.0 turns -0.0 into 0.0.
    return struct.pack(layout, math.nan if math.isnan(value) else value + 0.0)


def _encode_decimal(kind: pa.DataType, value: Decimal) -> bytes:
    unscaled = int(Fraction(value) * Fraction(10) ** kind.scale)
    if kind.precision <= _MAX_LONG_DIGITS:
        return struct.pack("<q", unscaled)
    return unscaled.to_bytes(max(unscaled, ~unscaled).bit_length() // 8 + 1, "big", signed=True)


def _murmur3(data: bytes, seed: int) -> int:
    """Unlike standard MurmurHash3, Spark mixes each trailing byte as a whole sign-extended word."""
    state = seed
    for word in struct.unpack(f"<{len(data) // 4}I{len(data) % 4}b", data):
        state ^= _rotate(word * 0xCC9E2D51 & _MASK, 15) * 0x1B873593 & _MASK
        state = (_rotate(state, 13) * 5 + 0xE6546B64) & _MASK
    state ^= len(data)
    state = (state ^ state >> 16) * 0x85EBCA6B & _MASK
    state = (state ^ state >> 13) * 0xC2B2AE35 & _MASK
    return state ^ state >> 16


def _rotate(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _MASK
