"""The keys put to every real system: edge values of each type, then seeded random ones and nulls.

Recorded answers hold no keys, so any change here means recording again.
"""

import random
import struct
import uuid
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from zlib import crc32

import numpy as np
import pyarrow as pa

RECORDED_ROWS = 96
LIVE_ROWS = 1100
DAY_MICROS = 86_400_000_000
COUNTS = [1, 7, 64, 129, 200, 65537, 2**31 - 1]

INTEGERS = [
    *[0, 1, -1, 2, -2, 34],
    *[sign * 2**bits + step for bits in (7, 15, 31, 32, 63) for sign in (1, -1) for step in (-1, 0, 1)],
    *[255, 65535, 2**53 + 1, 2**61 - 1, 2**61, -(2**61), 2**63 - 2, 2**64 - 1],
    -2089875627,  # Flink mixes this to -2**31, which has no absolute value.
]
FLOATS = [
    *[0.0, -0.0, 1.0, -1.0, -2.0, 0.5, 0.1, 1.5, float("inf"), float("-inf"), 1e30, 1e-45, 5e-324],
    *[
        sign * 2.0**bits + step
        for bits in (24, 31, 32, 53, 61, 63, 64)
        for sign in (1, -1)
        for step in (0, -1)
    ],
]
NAN_BITS = {
    32: [0x7FC00000, 0xFFC00000, 0x7FC00001, 0x7F800001, 0xFFFFFFFF],
    64: [0x7FF8 << 48, 0xFFF8 << 48, (0x7FF8 << 48) + 1, (0x7FF0 << 48) + 1, 2**64 - 1],
}
TEXTS = [
    *[
        "",
        "a",
        "ab",
        "abc",
        "abcd",
        "abcde",
        "Spark",
        " ",
        "a ",
        "\0",
        "a\0",
        "a\0b",
        "\x7f",
        "\x80",
        "ÿ",
        "Ā",
    ],
    *[
        "é",
        "aé",
        "abé",
        "abcé",
        "中",
        "中文键",
        "\ud7ff",
        "\ue000",
        "～",
        "\uffff",
        "\U00010000",
        "\U0010ffff",
    ],
    *["😀", "a😀", "😀é中", "abcdefg😀", "abcdefg～", "abcdefgh😀", "abcdefgh～", "abcdefgh", "abcdefgh\0"],
    *["x" * length for length in (15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 1031)],
    "é😀" * 70,
    "ltilalwn",  # Its FNV-1a hash is -2**31.
]
ALPHABETS = ["abcxyz019-_/", "abcxyz019-_/", "abéÿñ", "a中文～é", "a😀𝒳中é"]
BYTES = [b"", b"\0", b"\0\0", b"\x80", b"\xff", *[b"\xff\x80\x7f\xfe\x81\x01\xf0"[:n] for n in range(2, 8)]]


@dataclass(frozen=True, eq=False)
class Case:
    """One key. ``types`` is what fastpart must be told, and ``sql`` makes Spark's value from the stored one."""

    columns: tuple
    types: str | None = None
    sql: str = "{}"

    def take(self, rows):
        rows = pa.array(rows, pa.int64())
        return Case(tuple(column.take(rows) for column in self.columns), self.types, self.sql)

    def __len__(self):
        return len(self.columns[0])


class Maker:
    """Makes columns of one length from a seed, which gives the same values on every Python."""

    def __init__(self, rows, seed, null_share=0.1):
        self.rows, self.null_share, self.random = rows, null_share, random.Random(seed)

    def below(self, limit):
        return self.random.getrandbits(limit.bit_length() + 32) % limit

    def pick(self, values):
        return values[self.below(len(values))]

    def fill(self, edges, draw):
        values = [*edges, *([None] if self.null_share else [])]
        while len(values) < self.rows:
            values.append(None if self.random.random() < self.null_share else draw())
        return sorted(values, key=lambda _: self.random.random())[: self.rows]

    def numbers(self, low, high, edges=INTEGERS):
        def draw():
            value = low + self.below(high - low + 1)
            return value >> self.below(high.bit_length()) if self.below(2) else value

        return self.fill([low, high, *[edge for edge in edges if low < edge < high]], draw)

    def integers(self, type):
        limits = np.iinfo(str(type))
        return pa.array(self.numbers(limits.min, limits.max), type)

    def floats(self, width):
        def bits(value):
            return int.from_bytes(struct.pack("<f" if width == 32 else "<d", value), "little")

        def draw():
            any_bits, whole = self.below(2**width), self.below(2**40) - 2**39
            return self.pick([any_bits, bits(whole), bits(whole % 999 / 8), bits(whole / 1000)])

        values = self.fill([*NAN_BITS[width], *map(bits, FLOATS)], draw)
        return pa.array(values, f"uint{width}").view(f"float{width}")

    def decimals(self, precision, scale):
        # Java's shortest two's complement grows at each byte, and its hashCode at each word.
        steps = [2**bits + step for bits in (7, 8, 15, 31, 32, 63, 64, 96, 119) for step in (-1, 0, 1)]
        sizes = [0, 1, 150, 1420, 10**scale, 10 ** (scale + 2), 10**18, *steps]
        values = self.numbers(1 - 10**precision, 10**precision - 1, [*sizes, *[-size for size in sizes]])
        exact = [None if value is None else Decimal(f"{value}e-{scale}") for value in values]
        return pa.array(exact, pa.decimal128(precision, scale))

    def micros(self, type, low, high):
        """Many values are whole seconds or milliseconds, so that coarser units can hold them."""

        def draw():
            value = low + self.below(high - low + 1)
            return max(low, value - value % self.pick([1, 1000, 10**6]))

        edges = [0, 1, -1, 999, -999, 1000, -1000, 10**6, -(10**6), -(10**6) - 1, 1709164800123456, low, high]
        return pa.array(self.fill([edge for edge in edges if low <= edge <= high], draw), type)

    def text(self, length, alphabet):
        return "".join(self.pick(alphabet) for _ in range(length))

    def strings(self):
        return pa.array(
            self.fill(TEXTS, lambda: self.text(self.below(41), self.pick(ALPHABETS))), pa.string()
        )

    def blob(self, length):
        return self.random.getrandbits(8 * length).to_bytes(length, "little")

    def mask(self):
        return pa.array([self.random.random() < self.null_share for _ in range(self.rows)])

    def structs(self, *fields):
        """The fields keep their values under a null struct."""
        return pa.StructArray.from_arrays(fields, [f"f{i}" for i in range(len(fields))], mask=self.mask())

    def lists(self, items, size=None):
        """A null list keeps the items that its offsets span."""
        lengths = [self.below(5) if size is None else size for _ in range(self.rows)]
        values = items.take([self.below(len(items)) for _ in range(sum(lengths))])
        if size is not None:
            return pa.FixedSizeListArray.from_arrays(values, size, mask=self.mask())
        offsets = pa.array(np.cumsum([0, *lengths]), pa.int32())
        return pa.ListArray.from_arrays(offsets, values, mask=self.mask())


NANOS_RANGE_MICROS = (2**63 - 1) // 1000
YEAR_1, YEAR_9999 = -719162, 2932896  # In days from 1970.


def _integers(name):
    return lambda m: m.integers(pa.type_for_alias(name))


def _decimals(precision, scale):
    return lambda m: m.decimals(precision, scale)


def _calendar_intervals(m):
    def draw():
        return m.below(2000) - 1000, m.below(2000) - 1000, (m.below(2**40) - 2**39) * 1000

    return pa.array(
        m.fill([(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1000)], draw), pa.month_day_nano_interval()
    )


COLUMNS = {
    "bool": lambda m: pa.array(m.fill([True, False], lambda: m.below(2) == 1)),
    **{f"{sign}int{bits}": _integers(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float32": lambda m: m.floats(32),
    "float64": lambda m: m.floats(64),
    **{
        f"decimal_{p}_{s}": _decimals(p, s)
        for p, s in [(9, 2), (18, 2), (19, 2), (38, 0), (38, 18), (38, 38)]
    },
    "string": lambda m: m.strings(),
    "ascii": lambda m: pa.array(m.fill([""], lambda: m.text(m.below(40), ALPHABETS[0]))),
    "equal_lengths": lambda m: pa.array([m.text(5, "abcxyz") + m.pick(["é", "ab"]) for _ in range(m.rows)]),
    "binary": lambda m: pa.array(m.fill(BYTES, lambda: m.blob(m.below(70))), pa.binary()),
    "fixed_binary": lambda m: pa.array(m.fill([bytes(7)], lambda: m.blob(7)), pa.binary(7)),
    "uuid": lambda m: pa.array(m.fill([bytes(16), b"\xff" * 16], lambda: m.blob(16)), pa.uuid()),
    "date": lambda m: pa.array(m.numbers(YEAR_1, YEAR_9999, [0, 1, -1, 19782, 11016, -25508]), pa.date32()),
    "timestamp": lambda m: m.micros(pa.timestamp("us", "UTC"), -NANOS_RANGE_MICROS, NANOS_RANGE_MICROS),
    "timestamp_far": lambda m: m.micros(
        pa.timestamp("us", "UTC"), YEAR_1 * DAY_MICROS, YEAR_9999 * DAY_MICROS
    ),
    "timestamp_ntz": lambda m: m.micros(pa.timestamp("us"), -NANOS_RANGE_MICROS, NANOS_RANGE_MICROS),
    "time": lambda m: m.micros(pa.time64("us"), 0, DAY_MICROS - 1),
    "time_nanos": lambda m: pa.array(m.numbers(0, DAY_MICROS * 1000 - 1), pa.time64("ns")),
    "duration": lambda m: m.micros(pa.duration("us"), -NANOS_RANGE_MICROS, NANOS_RANGE_MICROS),
    "calendar_interval": _calendar_intervals,
    "null": lambda m: pa.nulls(m.rows),
}
SEVERAL_COLUMNS = [
    "int32 int32",
    "int64 string",
    "string string",
    "float64 float32",
    "null int64",
    "bool int8 int16 int64 string",
    "uint8 uint32",
    "decimal_18_2 decimal_38_18",
    "date timestamp",
    "uuid int32",
    "binary date string",
]


def _nested(m):
    def new(name):
        return COLUMNS[name](m)

    return {
        "struct": m.structs(new("int32"), new("string")),
        "struct_of_one": m.structs(new("int64")),
        "struct_of_struct": m.structs(m.structs(new("int64"), new("float64")), new("string")),
        "struct_of_list": m.structs(new("int64"), m.lists(new("string"))),
        "list": m.lists(new("int32")),
        "list_of_doubles": m.lists(new("float64")),
        "list_of_lists": m.lists(m.lists(new("string"))),
        "list_of_structs": m.lists(m.structs(new("decimal_19_2"), new("timestamp"))),
        "fixed_list": m.lists(new("int64"), size=3),
    }


@cache
def cases(rows):
    found = {name: Case((make(Maker(rows, name)),)) for name, make in COLUMNS.items()}
    found |= {name: Case((column,)) for name, column in _nested(Maker(rows, "nested")).items()}
    for names in SEVERAL_COLUMNS:
        m = Maker(rows, names, null_share=0.25)
        found[names.replace(" ", "+")] = Case(tuple(COLUMNS[name](m) for name in names.split()))
    m = Maker(rows, "widest Scala tuple")
    found["22+columns"] = Case(tuple(COLUMNS[name](m) for name in ["int64", "bool"] * 11))
    found["int64+struct"] = Case(found["int64"].columns + found["struct"].columns)
    found["string+list"] = Case(found["string"].columns + found["list"].columns)

    m = Maker(rows, "declared")
    micro = "INTERVAL '0.000001' SECOND"
    millis = pa.array(m.numbers(-(2**50), 2**50), pa.duration("ms"))
    nanos = pa.array(m.numbers(1 - 2**63, 2**63 - 1), pa.timestamp("ns"))
    calendar = "make_interval(0, {0}.months, 0, {0}.days, 0, 0, CAST({0}.nanos AS DECIMAL(20, 0)) * 1e-9BD)"
    return found | {
        "duration": Case(found["duration"].columns, sql=micro + " * {}"),
        "calendar_interval": Case(found["calendar_interval"].columns, sql=calendar),
        "millis_as_interval": Case((millis,), "interval day to second", micro + " * ({} * 1000)"),
        "millis_as_bigint": Case((millis,), "bigint"),
        "months": Case(found["int32"].columns, "interval year to month", "INTERVAL '1' MONTH * {}"),
        "timestamp_nanos": Case((nanos,)),
        "uuid_as_text": Case(found["uuid"].columns, "string"),
        "nanos_as_ntz9": Case((nanos,), "timestamp_ntz(9)"),
        "int32_as_bigint": Case(found["int32"].columns, "bigint", "CAST({} AS BIGINT)"),
        "int32_as_decimal": Case(found["int32"].columns, "decimal(20,3)", "CAST({} AS DECIMAL(20, 3))"),
        "float32_as_double": Case(found["float32"].columns, "double", "CAST({} AS DOUBLE)"),
        "decimal_widened": Case(found["decimal_18_2"].columns, "decimal(22,4)", "CAST({} AS DECIMAL(22, 4))"),
    }


@cache
def extremes(rows):
    """Return keys that Python objects or some of the systems cannot hold, each with the systems that can."""
    m = Maker(rows, "extremes")
    days = pa.array(m.numbers(-(2**31), 2**31 - 1), pa.date32())
    micros = pa.array(m.numbers(-(2**63), 2**63 - 1), pa.timestamp("us", "UTC"))
    empty = pa.array([{}] * rows, pa.struct([]))
    return {
        "any_date": (Case((days,)), "spark-sql spark-core hive iceberg"),
        "any_timestamp": (Case((micros,)), "spark-sql spark-core hive iceberg"),
        "not_utf8": (Case((COLUMNS["binary"](m).view(pa.string()),)), "spark-sql"),
        "empty_tuple": (Case((empty,)), "pyspark flink"),
        "empty_tuple_inside": (Case((empty, COLUMNS["int32"](m))), "pyspark flink"),
        "25_columns": (Case(tuple(COLUMNS["int32"](m) for _ in range(25))), "spark-sql pyspark hive flink"),
    }


def cases_for(system, rows):
    """Return the cases with the extremes that a system can hold, or with all of them for None."""
    return cases(rows) | {
        name: case for name, (case, systems) in extremes(rows).items() if system in [None, *systems.split()]
    }


def python_values(column):
    """Return a column's values as a PySpark job holds them, where a struct is a tuple."""
    if column.type == pa.uuid():
        return [value and uuid.UUID(bytes=value) for value in column.storage.to_pylist()]
    if pa.types.is_struct(column.type):
        fields = [python_values(field) for field in column.flatten()]
        rows = [tuple(field[row] for field in fields) for row in range(len(column))]
        return [
            row if valid else None for row, valid in zip(rows, column.is_valid().to_pylist(), strict=True)
        ]
    return column.to_pylist()


def as_one_column(case):
    """Several columns are a tuple."""
    if len(case.columns) == 1:
        return case.columns[0]
    return pa.StructArray.from_arrays(case.columns, [f"f{i}" for i in range(len(case.columns))])


def kinds(type):
    """Return the families of all the types within a type, such as {"struct", "int32", "decimal128"}."""
    if type == pa.uuid():
        return {"uuid"}
    family = str(type).replace("<", "[").replace("(", "[").partition("[")[0]
    return {family}.union(*(kinds(type.field(i).type) for i in range(type.num_fields)))


def only(cases, allowed):
    """Return the cases, without declared types, that are made of the allowed families alone."""
    allowed = set(allowed.split())
    return {
        name: case
        for name, case in cases.items()
        if case.types is None and kinds(as_one_column(case).type) <= allowed
    }


def counts_for(name, counts=COUNTS):
    """Every count for two keys; for the rest the largest, which shows nearly the whole hash, and one other."""
    if name in ("int64", "string"):
        return counts
    return [counts[1 + crc32(name.encode()) % (len(counts) - 2)], counts[-1]]
