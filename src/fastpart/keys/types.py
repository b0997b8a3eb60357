"""The one table of key types, their names in Spark, and their plain Arrow forms."""

import re
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias, TypeVar

import pyarrow as pa

from fastpart._kernels.keys.columns import KINDS, MAX_NESTING
from fastpart.keys.names import match_names

KeyType: TypeAlias = str | pa.DataType
TypeChange: TypeAlias = Callable[[pa.DataType], pa.DataType]
Result = TypeVar("Result")

MAX_PRECISION = 38
WIDEST_DECIMAL = 76  # Digits in Arrow's widest, which holds a value on its way to its real type.
MAX_TYPE_NAME = 10_000  # Characters.

# Spark hashes a nanosecond timestamp in two rounds, exactly as it would this struct.
NANO_TIMESTAMP = pa.struct([("epoch_micros", pa.int64()), ("nanos_in_micro", pa.int32())])

# Each type without parameters: its kind in the kernels (if its Arrow type settles that), and its names, Spark's first.
_TYPES: dict[pa.DataType, tuple[str | None, list[str]]] = {
    pa.null(): (None, ["void"]),
    pa.bool_(): ("boolean", ["boolean", "bool"]),
    pa.int8(): ("tinyint", ["tinyint", "byte"]),
    pa.int16(): ("smallint", ["smallint", "short", "int16"]),
    # Spark keeps a year-month interval as an int of months.
    pa.int32(): ("int", ["int", "integer", "int32", "interval year to month", "interval month"]),
    pa.int64(): ("bigint", ["bigint", "long", "int64"]),
    pa.uint8(): ("uint8", ["uint8"]),
    pa.uint16(): ("uint16", ["uint16"]),
    pa.uint32(): ("uint32", ["uint32"]),
    pa.uint64(): ("uint64", ["uint64"]),
    pa.float32(): ("float", ["float", "real", "float32"]),
    pa.float64(): ("double", ["double", "float64"]),
    pa.string(): ("string", ["string", "varchar"]),
    pa.binary(): ("binary", ["binary"]),
    pa.date32(): ("date", ["date"]),
    pa.timestamp("us", "UTC"): (None, ["timestamp", "timestamp_ltz"]),
    pa.timestamp("us"): (None, ["timestamp_ntz"]),
    NANO_TIMESTAMP: (None, ["timestamp_ntz(9)"]),
    pa.time64("us"): (None, ["time(6)", "time", *(f"time({digits})" for digits in range(6))]),
    pa.time64("ns"): (None, ["time(9)", "time(8)", "time(7)"]),
    pa.duration("us"): (
        "duration",
        ["interval day to second", "interval day", "interval hour", "interval minute", "interval second"],
    ),
    pa.month_day_nano_interval(): ("interval", ["interval"]),
}
_BY_NAME = {name: type_ for type_, (_, names) in _TYPES.items() for name in names} | {"uuid": pa.uuid()}

# What Spark reads from Parquet.
_SIGNED = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
}

_UNVIEWED = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_PLAIN_FORMS = {
    **dict.fromkeys([pa.large_string().id, pa.string_view().id], pa.string()),
    **dict.fromkeys([pa.large_binary().id, pa.binary_view().id, pa.binary(1).id], pa.binary()),
    pa.date64().id: pa.date32(),
}
_LISTS = {
    pa.ListType: pa.list_,
    pa.FixedSizeListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}

VARCHAR = re.compile(r"(?i)\bvarchar\s*\(\s*[0-9]+\s*\)")
_TOKEN = re.compile(r"`(?:[^`]|``)*`|\w+|\S")
_CHOICES = (
    "boolean, tinyint, smallint, int, bigint, float, double, decimal(p,s), string, binary, date, timestamp, "
    "timestamp_ntz, time, interval day to second, uuid, array<type> and struct<name:type,...>"
)


def kind_mask(names: str) -> int:
    """Return the kernels' bit for each of some comma-separated kinds."""
    return sum(1 << KINDS[name] for name in names.split(", "))


def kind_names(mask: int) -> list[str]:
    return [name for name, kind in KINDS.items() if mask >> kind & 1]


@lru_cache(maxsize=256)
def plain_kind(key_type: KeyType) -> int:
    """Return the kernels' kind if that alone says all about the type, and otherwise one that no column has."""
    type_ = plain_type(parse_type(key_type))
    kind = None if isinstance(type_, pa.BaseExtensionType) else _TYPES.get(type_, (None,))[0]
    return KINDS[kind] if kind else len(KINDS)


def is_list(type_: pa.DataType) -> bool:
    return type(type_) in _LISTS


def is_view(type_: pa.DataType) -> bool:
    return type_.id in _UNVIEWED


def is_list_view(type_: pa.DataType) -> bool:
    return pa.types.is_list_view(type_) or pa.types.is_large_list_view(type_)


def is_number(type_: pa.DataType) -> bool:
    return pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_)


def is_same_nesting(type_: pa.DataType, other: pa.DataType) -> bool:
    """Tell whether two types are both structs, both lists or both maps."""
    return any(test(type_) and test(other) for test in (pa.types.is_struct, is_list, pa.types.is_map))


def child_fields(type_: pa.DataType) -> list[pa.Field]:
    """Return a struct's fields, a list's item, or a map's key and value."""
    if pa.types.is_map(type_):
        return [type_.key_field, type_.item_field]
    return list(map(type_.field, range(type_.num_fields)))


def with_child_fields(type_: pa.DataType, fields: list[pa.Field]) -> pa.DataType:
    """Return a struct, a plain list or a map that has these in place of its `child_fields`."""
    if pa.types.is_struct(type_):
        return pa.struct(fields)
    return pa.map_(*fields) if pa.types.is_map(type_) else pa.list_(fields[0])


def pair_child_fields(own: pa.DataType, wanted: pa.DataType) -> list[tuple[pa.Field | None, pa.Field | None]]:
    """Pair the `child_fields` of two types of the same nesting, a struct's by name. ``wanted`` gives the order.

    A field that only one of them has is paired with None, and those of ``own`` come last.
    """
    ours, theirs = child_fields(own), child_fields(wanted)
    if not pa.types.is_struct(own):
        return list(zip(ours, theirs, strict=True))
    positions = match_names(own.names, wanted.names)
    pairs = [(None if at is None else ours[at], field) for at, field in zip(positions, theirs, strict=True)]
    return pairs + [(field, None) for at, field in enumerate(ours) if at not in positions]


def with_new_fields(type_: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Add to a plain type the struct fields, at any depth, that only ``other`` has."""
    other = decoded_form(other)
    if not is_same_nesting(type_, other):
        return type_
    fields = []
    for theirs, ours in pair_child_fields(other, type_):
        if ours is None or theirs is None:
            fields.append(theirs if ours is None else ours)
        else:
            fields.append(ours.with_type(with_new_fields(ours.type, theirs.type)))
    return with_child_fields(type_, fields)


def list_unmatched_fields(type_: pa.DataType, other: pa.DataType, name: str) -> list[str]:
    """Return the dotted paths of the struct fields that a column of this name has, and that ``other`` lacks."""
    type_, other = decoded_form(type_), decoded_form(other)
    paths = []
    for ours, theirs in pair_child_fields(type_, other) if is_same_nesting(type_, other) else ():
        if ours is not None:
            path = f"{name}.{ours.name}" if pa.types.is_struct(type_) else name
            paths += [path] if theirs is None else list_unmatched_fields(ours.type, theirs.type, path)
    return paths


def with_field_names_of(type_: pa.DataType, own: pa.DataType) -> pa.DataType:
    """Name a type's struct fields as ``own`` names those at the same positions, so that a cast goes by position."""
    own = decoded_form(own)
    if not is_same_nesting(type_, own) or type_.num_fields != own.num_fields:
        return type_
    pairs = zip(child_fields(type_), child_fields(own), strict=True)
    return with_child_fields(
        type_, [ours.with_type(with_field_names_of(theirs.type, ours.type)) for theirs, ours in pairs]
    )


def map_type(type_: pa.DataType, change: TypeChange) -> pa.DataType:
    """Apply ``change`` to each type within this one, innermost first, and then to the result."""

    def mapped(field: pa.Field) -> pa.Field:
        return field.with_type(map_type(field.type, change))

    if isinstance(type_, pa.DictionaryType):
        type_ = pa.dictionary(type_.index_type, map_type(type_.value_type, change), type_.ordered)
    elif isinstance(type_, pa.RunEndEncodedType):
        type_ = pa.run_end_encoded(type_.run_end_type, map_type(type_.value_type, change))
    elif isinstance(type_, pa.MapType):
        type_ = pa.map_(mapped(type_.key_field), mapped(type_.item_field), type_.keys_sorted)
    elif isinstance(type_, pa.StructType):
        type_ = pa.struct(map(mapped, type_))
    elif isinstance(type_, pa.FixedSizeListType):
        type_ = pa.list_(mapped(type_.value_field), type_.list_size)
    elif build := _LISTS.get(type(type_)):
        type_ = build(mapped(type_.value_field))
    return change(type_)


def contains_type(type_: pa.DataType, test: Callable[[pa.DataType], bool]) -> bool:
    """Tell whether a type, or any type within it, passes ``test``."""
    if isinstance(type_, pa.BaseExtensionType):
        return contains_type(type_.storage_type, test)
    if isinstance(type_, pa.DictionaryType):
        return test(type_) or contains_type(type_.value_type, test)
    if not type_.num_fields:
        return test(type_)
    return test(type_) or any(contains_type(type_.field(at).type, test) for at in range(type_.num_fields))


def cache_by_schema(describe: Callable[[pa.Schema], Result]) -> Callable[[pa.Schema], Result]:
    """Keep a function's last few answers. Comparing schemas is far quicker than hashing one, or than walking it."""
    known: deque[tuple[pa.Schema, Result]] = deque(maxlen=8)

    def remembered(schema: pa.Schema) -> Result:
        for old, answer in tuple(known):
            if old.equals(schema):
                return answer
        known.appendleft((schema, answer := describe(schema)))
        return answer

    return remembered


def plain_type(type_: pa.DataType, then: TypeChange | None = None) -> pa.DataType:
    """Return a type without its physical form: no dictionary, run ends, view or large offsets, at any depth.

    ``then`` may change each plain type further.
    """
    return map_type(type_, _plain if then is None else lambda each: then(_plain(each)))


def is_alike(type_: pa.DataType, other: pa.DataType) -> bool:
    """Tell whether two types differ in no more than their physical form."""
    return type_ == other or plain_type(type_) == plain_type(other)


def is_alike_by_name(type_: pa.DataType, other: pa.DataType) -> bool:
    """Do as `is_alike`, but let struct fields differ in their order and letter case too."""
    type_, other = plain_type(type_), plain_type(other)
    if not is_same_nesting(type_, other):
        return type_ == other
    return all(
        ours is not None and theirs is not None and is_alike_by_name(ours.type, theirs.type)
        for ours, theirs in pair_child_fields(type_, other)
    )


def _plain(type_: pa.DataType) -> pa.DataType:
    if isinstance(type_, pa.DictionaryType | pa.RunEndEncodedType):
        return type_.value_type
    if type_.id in _PLAIN_FORMS:
        return _PLAIN_FORMS[type_.id]
    if isinstance(type_, pa.JsonType):
        return pa.string()
    if pa.types.is_decimal(type_) and type_.precision <= MAX_PRECISION:
        return pa.decimal128(type_.precision, type_.scale)
    if isinstance(type_, pa.MapType):
        return pa.map_(type_.key_type, type_.item_type)
    if is_list(type_):
        return pa.list_(type_.value_type)
    if pa.types.is_struct(type_):
        return pa.struct([(field.name, field.type) for field in type_])
    return type_


def decoded_form(type_: pa.DataType) -> pa.DataType:
    """Undo the outermost dictionary, run ends or view, but keep offsets that can hold any amount of text."""
    if isinstance(type_, pa.DictionaryType | pa.RunEndEncodedType):
        return decoded_form(type_.value_type)
    return _UNVIEWED.get(type_.id, type_)


def to_spark_type(type_: pa.DataType) -> pa.DataType:
    """Return what Spark makes of one plain type, whatever lies within it."""
    if pa.types.is_timestamp(type_):
        return pa.timestamp("us", type_.tz and "UTC")
    if pa.types.is_time32(type_):
        return pa.time64("us")
    return _SIGNED[type_] if pa.types.is_unsigned_integer(type_) else type_


def widen_types(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """Return the plain type that holds every value of both, if there is one. A struct's fields match by name, and it may gain some."""
    types, kinds = pa.types, [plain_type(one), plain_type(other)]
    if kinds[0] == kinds[1] or pa.null() in kinds:
        return kinds[kinds[0] == pa.null()]
    if is_same_nesting(*kinds):
        fields = []
        for theirs, ours in pair_child_fields(kinds[1], kinds[0]):
            both = [field for field in (ours, theirs) if field is not None]
            if (kind := widen_types(both[0].type, both[-1].type)) is None:
                return None
            fields.append(both[0].with_type(kind))
        return with_child_fields(kinds[0], fields)
    # A float cannot hold every integer or decimal.
    if types.is_floating(kinds[0]) != types.is_floating(kinds[1]):
        return None
    if all(types.is_timestamp(kind) and kind.tz for kind in kinds):
        kinds[1] = pa.timestamp(kinds[1].unit, kinds[0].tz)
    if any(map(types.is_decimal, kinds)) or (
        pa.uint64() in kinds and any(map(types.is_signed_integer, kinds))
    ):
        kinds = [
            pa.decimal128(len(str(2**kind.bit_width))) if types.is_integer(kind) else kind for kind in kinds
        ]
    try:
        return pa.unify_schemas(
            [pa.schema({"": kind}) for kind in kinds], promote_options="permissive"
        ).types[0]
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None


def logical_type(type_: pa.DataType) -> pa.DataType:
    """Return the plain Arrow type of what Spark holds: times in microseconds, and integers signed.

    >>> logical_type(pa.dictionary(pa.int8(), pa.uint32()))
    DataType(int64)
    """
    return plain_type(type_, to_spark_type)


def type_name(type_: pa.DataType) -> str:
    """Return the name that `parse_type` reads as this plain type, or else pyarrow's."""
    if isinstance(type_, pa.BaseExtensionType):
        return "uuid" if type_ == pa.uuid() else str(type_)
    if pa.types.is_decimal(type_):
        return f"decimal({type_.precision},{type_.scale})"
    if is_list(type_):
        return f"array<{type_name(type_.value_type)}>"
    if pa.types.is_struct(type_) and type_ != NANO_TIMESTAMP:
        return f"struct<{','.join(f'{_quoted(field.name)}:{type_name(field.type)}' for field in type_)}>"
    return _TYPES[type_][1][0] if type_ in _TYPES else str(type_)


def spark_type_name(type_: pa.DataType) -> str:
    """Return Spark's name for the type that it holds such a column as.

    >>> spark_type_name(pa.large_list(pa.uint64()))
    'array<decimal(20,0)>'
    """
    return type_name(logical_type(type_))


def find_twin_names(names: Sequence[str], types: Sequence[pa.DataType]) -> str | None:
    """Return a name that two columns, or two fields of a struct within one, share if letter case is ignored."""
    for name, count in Counter(map(str.lower, names)).items():
        if count > 1:
            return name
    for type_ in types:
        fields = child_fields(decoded_form(type_))
        if twin := find_twin_names([field.name for field in fields], [field.type for field in fields]):
            return twin
    return None


def _quoted(name: str) -> str:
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
        parsed = _take_type(tokens, 0)
        _expect(tokens, "")
        if not with_maps and contains_type(parsed, pa.types.is_map):
            raise ValueError(f"the types are {_CHOICES}")
    except ValueError as error:
        raise ValueError(f"{key_type!r} is not a key type: {error}") from None
    return parsed


def _expect(tokens: list[str], token: str) -> None:
    if tokens[-1] != token:
        raise ValueError(f"expected {token or 'the end'!r} but found {tokens[-1] or 'the end'!r}")
    tokens.pop()


def _take_type(tokens: list[str], depth: int) -> pa.DataType:
    """Parse one type from a stack of tokens, at whose bottom is an empty one."""
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    name = tokens[-1].lower()
    if name == "array":
        tokens.pop()
        _expect(tokens, "<")
        element = _take_type(tokens, depth + 1)
        _expect(tokens, ">")
        return pa.list_(element)
    if name == "map":
        tokens.pop()
        _expect(tokens, "<")
        key = _take_type(tokens, depth + 1)
        _expect(tokens, ",")
        item = _take_type(tokens, depth + 1)
        _expect(tokens, ">")
        return pa.map_(key, item)
    if name == "struct":
        tokens.pop()
        return _take_fields(tokens, depth)
    words, in_brackets = [], False
    while tokens[-1] and (in_brackets or tokens[-1] not in ",<>"):
        words.append(tokens.pop().lower())
        in_brackets = words[-1] == "(" or (in_brackets and words[-1] != ")")
    return _simple_type(re.sub(r" ?([(,)]) ?", r"\1", " ".join(words)))


def _take_fields(tokens: list[str], depth: int) -> pa.DataType:
    _expect(tokens, "<")
    fields: list[tuple[str, pa.DataType]] = []
    while tokens[-1] != ">":
        if fields:
            _expect(tokens, ",")
        if not re.fullmatch(r"`.*`|\w+", tokens[-1], re.DOTALL):
            raise ValueError("expected the name of a field")
        name = tokens.pop()
        if tokens[-1] == ":":
            tokens.pop()
        fields.append(
            (name[1:-1].replace("``", "`") if name[0] == "`" else name, _take_type(tokens, depth + 1))
        )
    tokens.pop()
    return pa.struct(fields)


def _simple_type(name: str) -> pa.DataType:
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
    raise ValueError(f"the types are {_CHOICES}")
