"""Parses and prints Spark's type names, and gives the kernels' number (the "kind") for a type."""

import re
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from fastpart._kernels.keys.columns import KINDS, MAX_NESTING
from fastpart.keys.types.forms import (
    MAX_PRECISION,
    contains_type,
    is_list,
    logical_type,
    plain_type,
)

KeyType: TypeAlias = str | pa.DataType
MAX_TYPE_NAME = 10_000  # The characters in a type name, which may come from an untrusted file.
_NO_KIND = len(KINDS)  # No column has this kind.

# Spark hashes a nanosecond timestamp in two rounds, exactly as it would this struct.
NANO_TIMESTAMP = pa.struct([("epoch_micros", pa.int64()), ("nanos_in_micro", pa.int32())])


class _SimpleType(NamedTuple):
    """A type without parameters."""

    kernel_kind: str | None  # Its name in `KINDS`, or None if the Arrow type alone does not settle that.
    names: list[str]  # Spark's own name is the first.


_TYPES: dict[pa.DataType, _SimpleType] = {
    pa.null(): _SimpleType(None, ["void"]),
    pa.bool_(): _SimpleType("boolean", ["boolean", "bool"]),
    pa.int8(): _SimpleType("tinyint", ["tinyint", "byte"]),
    pa.int16(): _SimpleType("smallint", ["smallint", "short", "int16"]),
    # Spark keeps a year-month interval as an int of months.
    pa.int32(): _SimpleType("int", ["int", "integer", "int32", "interval year to month", "interval month"]),
    pa.int64(): _SimpleType("bigint", ["bigint", "long", "int64"]),
    pa.uint8(): _SimpleType("uint8", ["uint8"]),
    pa.uint16(): _SimpleType("uint16", ["uint16"]),
    pa.uint32(): _SimpleType("uint32", ["uint32"]),
    pa.uint64(): _SimpleType("uint64", ["uint64"]),
    pa.float32(): _SimpleType("float", ["float", "real", "float32"]),
    pa.float64(): _SimpleType("double", ["double", "float64"]),
    pa.string(): _SimpleType("string", ["string", "varchar"]),
    pa.binary(): _SimpleType("binary", ["binary"]),
    pa.date32(): _SimpleType("date", ["date"]),
    pa.timestamp("us", "UTC"): _SimpleType(None, ["timestamp", "timestamp_ltz"]),
    pa.timestamp("us"): _SimpleType(None, ["timestamp_ntz"]),
    NANO_TIMESTAMP: _SimpleType(None, ["timestamp_ntz(9)"]),
    pa.time64("us"): _SimpleType(None, ["time(6)", "time", *(f"time({digits})" for digits in range(6))]),
    pa.time64("ns"): _SimpleType(None, ["time(9)", "time(8)", "time(7)"]),
    pa.duration("us"): _SimpleType(
        "duration",
        ["interval day to second", "interval day", "interval hour", "interval minute", "interval second"],
    ),
    pa.month_day_nano_interval(): _SimpleType("interval", ["interval"]),
}
_BY_NAME = {name: type_ for type_, entry in _TYPES.items() for name in entry.names} | {"uuid": pa.uuid()}

VARCHAR = re.compile(r"(?i)\bvarchar\s*\(\s*[0-9]+\s*\)")
_TOKEN = re.compile(r"`(?:[^`]|``)*`|\w+|\S")
_KEY_TYPE_NAMES = (
    "boolean, tinyint, smallint, int, bigint, float, double, decimal(p,s), string, binary, date, timestamp, "
    "timestamp_ntz, time, interval day to second, uuid, array<type> and struct<name:type,...>"
)


def kind_mask(names: str) -> int:
    """Return the kernels' bit for each of some comma-separated kinds."""
    return sum(1 << KINDS[name] for name in names.split(", "))


def kind_names(mask: int) -> list[str]:
    """Return the kinds whose bits are set in a `kind_mask`."""
    return [name for name, kind in KINDS.items() if mask & (1 << kind)]


@lru_cache(maxsize=256)
def plain_kind(key_type: KeyType) -> int:
    """Return the kernels' number for a type, or `_NO_KIND` if the type has parameters that the number would lose."""
    type_ = plain_type(parse_type(key_type))
    if isinstance(type_, pa.BaseExtensionType) or type_ not in _TYPES:
        return _NO_KIND
    kind = _TYPES[type_].kernel_kind
    return _NO_KIND if kind is None else KINDS[kind]


def type_name(type_: pa.DataType) -> str:
    """Return the name that `parse_type` reads as this plain type, or else pyarrow's."""
    if isinstance(type_, pa.BaseExtensionType):
        return "uuid" if type_ == pa.uuid() else str(type_)
    if pa.types.is_decimal(type_):
        return f"decimal({type_.precision},{type_.scale})"
    if is_list(type_):
        return f"array<{type_name(type_.value_type)}>"
    if pa.types.is_struct(type_) and type_ != NANO_TIMESTAMP:
        fields = [f"{_quote_name(field.name)}:{type_name(field.type)}" for field in type_]
        return f"struct<{','.join(fields)}>"
    return _TYPES[type_].names[0] if type_ in _TYPES else str(type_)


def spark_type_name(type_: pa.DataType) -> str:
    """Return Spark's name for the type that it holds such a column as.

    >>> spark_type_name(pa.large_list(pa.uint64()))
    'array<decimal(20,0)>'
    """
    return type_name(logical_type(type_))


def _quote_name(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) else f"`{name.replace('`', '``')}`"


def parse_type(key_type: KeyType, *, with_maps: bool = False) -> pa.DataType:
    """Return the Arrow type for one of Spark's type names, in any letter case. A pyarrow type passes through.

    >>> parse_type("DECIMAL(10, 2)")
    Decimal128Type(decimal128(10, 2))
    """
    if isinstance(key_type, pa.DataType):
        return key_type
    if not isinstance(key_type, str):
        raise TypeError(
            f"a key type is a Spark type name such as 'bigint' or a pyarrow type, got {key_type!r}"
        )
    if len(key_type) > MAX_TYPE_NAME and not with_maps:  # A manifest has a limit of its own.
        raise ValueError(f"a type name may have at most {MAX_TYPE_NAME} characters")
    if key_type in _BY_NAME:
        return _BY_NAME[key_type]
    tokens = ["", *reversed(_TOKEN.findall(key_type))]
    try:
        parsed = _pop_type(tokens, 0)
        _expect(tokens, "")
        if not with_maps and contains_type(parsed, pa.types.is_map):
            raise ValueError(f"the types are {_KEY_TYPE_NAMES}")
    except ValueError as error:
        raise ValueError(f"{key_type!r} is not a key type: {error}") from None
    return parsed


def _expect(tokens: list[str], token: str) -> None:
    if tokens[-1] != token:
        expected, found = token or "the end", tokens[-1] or "the end"
        raise ValueError(f"expected {expected!r} but found {found!r}")
    tokens.pop()


def _pop_type(tokens: list[str], depth: int) -> pa.DataType:
    """Pop one type off a stack of tokens. The empty token at the bottom marks the end of the text."""
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    name = tokens[-1].lower()
    if name == "array":
        tokens.pop()
        _expect(tokens, "<")
        element = _pop_type(tokens, depth + 1)
        _expect(tokens, ">")
        return pa.list_(element)
    if name == "map":
        tokens.pop()
        _expect(tokens, "<")
        key = _pop_type(tokens, depth + 1)
        _expect(tokens, ",")
        item = _pop_type(tokens, depth + 1)
        _expect(tokens, ">")
        return pa.map_(key, item)
    if name == "struct":
        tokens.pop()
        return _pop_struct(tokens, depth)
    words, in_brackets = [], False
    while tokens[-1] and (in_brackets or tokens[-1] not in ",<>"):
        words.append(tokens.pop().lower())
        if words[-1] in ("(", ")"):
            in_brackets = words[-1] == "("
    return _parse_simple_type(re.sub(r" ?([(,)]) ?", r"\1", " ".join(words)))


def _pop_struct(tokens: list[str], depth: int) -> pa.DataType:
    _expect(tokens, "<")
    fields: list[tuple[str, pa.DataType]] = []
    while tokens[-1] != ">":
        if fields:
            _expect(tokens, ",")
        if not re.fullmatch(r"`.*`|\w+", tokens[-1], re.DOTALL):
            raise ValueError("expected the name of a field")
        name = tokens.pop()
        if name.startswith("`"):
            name = name[1:-1].replace("``", "`")
        if tokens[-1] == ":":
            tokens.pop()
        fields.append((name, _pop_type(tokens, depth + 1)))
    tokens.pop()
    return pa.struct(fields)


def _parse_simple_type(name: str) -> pa.DataType:
    if name in _BY_NAME:
        return _BY_NAME[name]
    if VARCHAR.fullmatch(name):
        return pa.string()
    if decimal := re.fullmatch(r"(?:decimal|dec|numeric)(?:\(([0-9]{1,9})(?:,([0-9]{1,9}))?\))?", name):
        precision, scale = int(decimal[1] or 10), int(decimal[2] or 0)
        if not (1 <= precision <= MAX_PRECISION and scale <= precision):
            raise ValueError(f"a decimal has 1 to {MAX_PRECISION} digits, and a scale of at most that many")
        return pa.decimal128(precision, scale)
    if name.startswith("char("):
        raise ValueError("Spark pads a char with spaces; pad the keys likewise and call them string")
    raise ValueError(f"the types are {_KEY_TYPE_NAMES}")
