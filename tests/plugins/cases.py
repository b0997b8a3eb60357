"""Keys that every plug-in must place as the direct call does."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa

import fastpart as fp

# Each column starts with two nulls, which hosts that work in batches get as a batch of their own.
TABLE = pa.table(
    {
        name: pa.array([None, None, *values], type_)
        for name, type_, values in [
            ("flag", pa.bool_(), [True, False, None, True]),
            ("tiny", pa.int8(), [-128, 127, None, 1]),
            ("small", pa.int16(), [-1, 300, None, 1]),
            ("int", pa.int32(), [-(2**31), -1, None, 1]),
            ("big", pa.int64(), [2**63 - 1, -(2**53) - 1, None, 1]),
            ("real", pa.float32(), [0.1, -0.0, None, 1.0]),
            ("double", pa.float64(), [0.1, float("inf"), None, 1.0]),
            ("price", pa.decimal128(10, 2), [Decimal("-1.28"), Decimal("1.50"), None, Decimal(0)]),
            ("wide", pa.decimal128(25, 2), [Decimal("-1.28"), Decimal(10**22), None, Decimal(0)]),
            ("text", pa.string(), ["", "😀é", None, "f79c3e09-677c-4bbd-a479-3f349cb785e7"]),
            ("bytes", pa.binary(), [b"", b"\xff\x00", None, b"1"]),
            ("day", pa.date32(), [dt.date(1969, 12, 31), dt.date(2024, 2, 29), None, dt.date(1970, 1, 1)]),
            ("instant", pa.timestamp("us", "UTC"), [-1, 1_709_164_800_123_456, None, 0]),
            ("clock", pa.timestamp("us"), [-1, 1_709_164_800_123_456, None, 0]),
            ("list", pa.list_(pa.int32()), [[], [1, None, 2], None, [3]]),
            (
                "struct",
                pa.struct({"a": pa.int16(), "b": pa.string()}),
                [(1, "x"), (None, ""), None, (2, None)],
            ),
        ]
    }
)

N = 997
# A partitioner, the same with a place for nulls where it needs one, and keys that it takes.
_SCHEMES = [
    (fp.SqlHashPartitioner(N), None, [*TABLE.column_names, "int text big"]),
    (fp.HashPartitioner(N), None, ["flag", "int", "big", "double", "text", "big text"]),
    (fp.PySparkPartitioner(N), None, ["big", "text"]),
    (fp.HivePartitioner(N, 2), None, ["tiny", "small", "text day"]),
    (fp.KafkaPartitioner(N), fp.KafkaPartitioner(N, unplaced=-1), ["flag", "small", "int", "text", "bytes"]),
    (fp.KafkaPartitioner(N, "crc32"), None, ["text"]),
    (fp.IcebergPartitioner(N), fp.IcebergPartitioner(N, unplaced=-1), ["int", "price", "day", "instant"]),
    (fp.FlinkPartitioner(N), fp.FlinkPartitioner(N, unplaced=-1), ["big", "text"]),
    (fp.RangePartitioner([0, 1], order="sql"), None, ["big"]),
]


def nullable(ids):
    return [None if id < 0 else id for id in ids.tolist()]


# Each case is a partitioner, key columns, and their ids.
CASES = [
    (partitioner, key.split(), nullable((lenient or partitioner).assign(TABLE.select(key.split()))))
    for partitioner, lenient, keys in _SCHEMES
    for key in keys
]
IDS = [f"{partitioner!r:.20}-{'+'.join(key)}" for partitioner, key, _ in CASES]

SPARK = fp.SqlHashPartitioner(200)
