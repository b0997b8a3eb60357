"""Casts a key column to the type that it has in the other system: without loss, or not at all."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._kernels.core.memory import pooled
from fastpart._kernels.keys.views import spell_out
from fastpart.errors import NonKeyColumn, RefusedKeyError, UnsupportedCastError, describe_column
from fastpart.keys.buffers import (
    dtype_of,
    from_numbers,
    from_parts,
    lists_of,
    null_mask,
    structs_of,
    to_numbers,
)
from fastpart.keys.nested import (
    align_fields,
    child_arrays,
    has_required_fields,
    make_fields_nullable,
    with_children,
    with_exact_fields,
)
from fastpart.keys.row_numbers import map_with_row_offsets
from fastpart.keys.text import parse_booleans, parse_timestamps
from fastpart.keys.types import (
    NANO_TIMESTAMP,
    WIDEST_DECIMAL,
    KeyType,
    contains_type,
    is_alike,
    is_list,
    is_list_view,
    is_number,
    is_view,
    parse_type,
    plain_type,
    type_name,
)

_UUID_TEXT = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
_DECIMAL_TEXT = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?$"
_MAX_SHOWN_CHARACTERS = 80  # How much of a refused value an error message shows.
_MIN_VIEWS_FOR_KERNEL = 2048  # For fewer string views, pyarrow's cast is as quick as our kernel.
# What an error adds when text cannot be parsed as such a type.
_FORMAT_HINTS = [
    (
        pa.types.is_timestamp,
        "a timestamp is ISO text with a UTC offset or a time zone, and a timestamp_ntz one without",
    ),
    (pa.types.is_date, "a date is ISO text, as in 2024-03-01"),
    (is_number, "a number must fit its type, with a point as its decimal mark and no thousands separator"),
]


def cast_key(values: Any, key_type: KeyType, name: str | int | None = None) -> Any:
    """Cast an Arrow array or chunked array, or raise naming the first value that would change.

    Struct fields go by position, as in a key. `cast_exactly` matches them by name.

    >>> cast_key(pa.array([" 7", "+8.0"]), "int").to_pylist()
    [7, 8]
    """
    target = plain_type(parse_type(key_type))
    if values.type == target:
        return values
    is_chunked = isinstance(values, pa.ChunkedArray)
    chunks = _list_chunks(values) if is_chunked else [values]
    cast = list(map_with_row_offsets(lambda chunk: _cast_chunk(chunk, target, name), chunks))
    with suppress(pa.ArrowInvalid):  # Over 2 GiB of strings keep their large offsets.
        cast = [chunk if chunk.type == target else chunk.cast(target) for chunk in cast]
    return pa.chunked_array(cast) if is_chunked else cast[0]


def _list_chunks(column: pa.ChunkedArray) -> list[pa.Array]:
    """Return at least one chunk, so that the type of an empty column is checked too."""
    return column.chunks or [pa.nulls(0, column.type)]


def cast_exactly(column: Any, target: pa.DataType, name: str) -> Any:
    """Cast a column to exactly ``target``, or raise if a value would change. Struct fields match by name."""
    if isinstance(column, pa.ChunkedArray):
        chunks = _list_chunks(column)
        return pa.chunked_array(
            map_with_row_offsets(lambda chunk: cast_exactly(chunk, target, name), chunks), target
        )
    if is_view(column.type) and is_alike(column.type, target):
        return cast_physical_form(column, target, name)
    aligned = align_fields(column, target, name)
    return cast_physical_form(cast_key(aligned, target, NonKeyColumn(name)), target, name)


def cast_physical_form(array: Any, target: pa.DataType, name: str) -> Any:
    """Cast as pyarrow does, but also from the forms that it cannot cast, and from list views, which it gets wrong.

    Struct fields match by name, in any letter case.
    """
    if target.num_fields and isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([cast_physical_form(chunk, target, name) for chunk in array.chunks], target)
    if has_required_fields(target):
        return with_exact_fields(cast_physical_form(array, make_fields_nullable(target), name), target, name)
    array = align_fields(array, target, name)
    if isinstance(array, pa.StringViewArray):
        text = _convert_views(array, target)
        if text is not None:
            return text
    try:
        if contains_type(target, is_list_view) or not contains_type(array.type, is_list_view):
            with suppress(pa.ArrowNotImplementedError):
                return array.cast(target)
        return cast_key(array, array.type, NonKeyColumn(name)).cast(target)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        error_class = ValueError if isinstance(error, pa.ArrowInvalid) else TypeError
        raise error_class(f"column {name!r} of type {array.type} cannot become {target}: {error}") from None


def _convert_views(views: pa.Array, target: pa.DataType) -> pa.Array | None:
    """Convert string views to plain strings with our kernel, or return None to leave them to pyarrow."""
    if target not in (pa.string(), pa.large_string()) or len(views) < _MIN_VIEWS_FOR_KERNEL:
        return None
    offsets = pooled(len(views) + 1, np.int32 if target == pa.string() else np.int64)
    text = spell_out(views, offsets)
    return None if text is None else from_parts(target, len(views), null_mask(views), offsets, text)


def check_intact(values: Any, name: str | int | None, *, full: bool) -> None:
    """Refuse damaged Arrow data. pyarrow's own kernels, unlike ours, need the full check."""
    try:
        if full and values.type in (pa.string(), pa.large_string()):  # Only the offsets matter, not the text.
            values.validate()
            values = values.cast(pa.binary() if values.type == pa.string() else pa.large_binary())
        values.validate(full=full)
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        raise ValueError(f"{describe_column(name)} is damaged: {error}") from None


def _cast_chunk(chunk: pa.Array, target: pa.DataType, name: str | int | None) -> pa.Array:
    if not pa.types.is_primitive(chunk.type):
        check_intact(chunk, name, full=True)
    try:
        return _convert(chunk, target)
    except (UnsupportedCastError, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        raise TypeError(
            f"{describe_column(name)} has type {type_name(plain_type(chunk.type))}, which cannot be read as "
            f"{type_name(target)}; convert it first"
        ) from None
    except pa.ArrowInvalid:
        pass
    row = _find_first_lossy_row(chunk, target)
    problem = f"{_format_value(chunk, row)} cannot be read as {type_name(target)} without loss"
    if plain_type(chunk.type) == pa.string():
        for is_type, hint in _FORMAT_HINTS:
            if is_type(target):
                problem += f" ({hint})"
    raise RefusedKeyError(name, row, problem)


def _find_first_lossy_row(chunk: pa.Array, target: pa.DataType) -> int:
    """Bisect a chunk whose cast has failed, since pyarrow does not say at which row."""
    row, count = 0, len(chunk)
    while count > 1:
        half = count // 2
        try:
            _convert(chunk.slice(row, half), target)
        except pa.ArrowInvalid:
            count = half
        else:
            row, count = row + half, count - half
    return row


def _format_value(chunk: pa.Array, row: int) -> str:
    try:
        value = chunk[row].as_py()
    except (ValueError, OverflowError):
        return "the value"
    text = repr(value) if isinstance(value, str | bytes) else str(value)
    return text[:_MAX_SHOWN_CHARACTERS]


def _require(condition: Any) -> None:
    if not condition:
        raise pa.ArrowInvalid("a value would change")


def decode(array: pa.Array) -> pa.Array:
    """Undo the dictionary, run-end and view forms of the outermost level."""
    if pa.types.is_dictionary(array.type):
        return decode(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        runs = pa.RunEndEncodedArray.from_arrays(array.run_ends, from_numbers(np.arange(len(array.values))))
        return decode(array.values).take(pc.run_end_decode(runs.slice(array.offset, len(array))))
    if isinstance(array.type, pa.BaseExtensionType):
        return array if array.type == pa.uuid() else decode(array.storage)
    if plain_type(array.type) in (pa.string(), pa.binary()):
        return array.cast(pa.large_string() if plain_type(array.type) == pa.string() else pa.large_binary())
    return array


def _convert(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Cast, or raise ArrowInvalid. Strings and lists come out with large offsets."""
    array = decode(array)
    source, types = plain_type(array.type), pa.types
    is_all_null = len(array) > 0 and array.null_count == len(array)
    if is_all_null or types.is_null(source):
        return pa.nulls(len(array), target)
    if is_list(source) and is_list(target):
        return _convert_lists(array, target)
    if types.is_map(source) and types.is_map(target):
        keys, items = map(_convert, child_arrays(array), (target.key_type, target.item_type))
        return with_children(array, pa.map_(keys.type, items.type), [keys, items])
    if types.is_struct(source) and types.is_struct(target) and len(source) == len(target):
        fields = [_convert(child, field.type) for child, field in zip(array.flatten(), target, strict=True)]
        return structs_of(target.names, len(array), null_mask(array), fields)
    if source == target:
        return array if source in (pa.string(), pa.binary()) else array.cast(target)
    if target in (pa.string(), pa.binary()):
        return _to_text(array, source, target)
    if source == pa.string():
        return _parse_text(array, target)
    if source == pa.binary() and target == pa.uuid():
        return pa.ExtensionArray.from_storage(target, array.cast(pa.binary(16)))
    if is_number(source) and is_number(target):
        return _convert_number(array, target)
    if types.is_temporal(source) and not types.is_interval(source):
        return _convert_time(array, target)
    if (types.is_boolean(source) and types.is_integer(target)) or (
        types.is_integer(source) and types.is_boolean(target)
    ):
        return _cast_with_round_trip_check(array, target)
    raise UnsupportedCastError


def _convert_lists(lists: pa.Array, target: pa.DataType) -> pa.Array:
    lengths, mask = to_numbers(pc.list_value_length(lists)), null_mask(lists)
    elements = _convert(lists.flatten(), target.value_type)
    return lists_of(lengths if mask is None else np.where(mask, 0, lengths), mask, elements)


def _cast_with_round_trip_check(array: pa.Array, target: pa.DataType) -> pa.Array:
    cast = array.cast(target)
    _require(cast.cast(array.type).equals(array))
    return cast


def _to_text(array: pa.Array, source: pa.DataType, target: pa.DataType) -> pa.Array:
    large = pa.large_string() if target == pa.string() else pa.large_binary()
    if source == pa.uuid() and target == pa.string():
        return _format_uuids(array).cast(large)
    if source == pa.uuid():
        return array.storage.cast(large)
    # Systems print floats, decimals and times each in their own way, so those are refused.
    has_standard_text = pa.types.is_integer(source) or source in (pa.bool_(), pa.date32())
    if source in (pa.string(), pa.binary()) or (has_standard_text and target == pa.string()):
        return array.cast(source if has_standard_text else large).cast(large)
    raise UnsupportedCastError


def _format_uuids(uuids: pa.Array) -> pa.Array:
    """Return each UUID's 32 hexadecimal digits and 4 dashes, as large binary."""
    data = uuids.storage.buffers()[1][16 * uuids.offset : 16 * (uuids.offset + len(uuids))]
    digits = np.frombuffer(data.to_pybytes().hex().encode(), np.uint8).reshape(-1, 32)
    text = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1).reshape(-1).view("V36")
    return from_numbers(text, null_mask(uuids), pa.binary(36)).cast(pa.large_binary())


def _require_match(text: pa.Array, pattern: str) -> None:
    _require(pc.all(pc.match_substring_regex(text, pattern), min_count=0).as_py())


def _parse_text(text: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_integer(target) and pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))).as_py():
        return text.cast(target)
    text = pc.ascii_trim_whitespace(text)
    if pa.types.is_integer(target):
        _require_match(text, r"^[-+]?[0-9]+(\.0*)?$")  # pyarrow alone would take hexadecimal.
        return pc.replace_substring_regex(text, r"^\+|\.0*$", "").cast(target)
    if pa.types.is_decimal(target):
        return _parse_decimals(text, target)
    if target == pa.uuid():
        return _parse_uuids(text)
    if target == NANO_TIMESTAMP:
        return _convert_time(parse_timestamps(text, pa.timestamp("ns")), target)
    if pa.types.is_time(target):
        clock = pc.utf8_replace_slice(text, 0, 0, "1970-01-01T").cast(pa.timestamp("ns"))
        return clock.view(pa.time64("ns")).cast(target)
    if pa.types.is_floating(target):
        cast = text.cast(target)
        _require_match(text.filter(pc.is_inf(cast)), "(?i)inf")  # Otherwise it overflowed.
        return cast
    if pa.types.is_timestamp(target):
        return parse_timestamps(text, target)
    if target == pa.bool_():
        return parse_booleans(text)
    if target == pa.date32():
        return text.cast(target)
    raise UnsupportedCastError


def _parse_decimals(text: pa.Array, target: pa.DataType) -> pa.Array:
    _require_match(text, _DECIMAL_TEXT)
    # pyarrow overflows silently past its widest decimal, so check the magnitudes and lengths first.
    magnitudes = np.abs(_get_valid_numbers(text.cast(pa.float64())))
    _require(np.all(magnitudes < 10.0 ** (target.precision - target.scale + 1)))
    lengths = _get_valid_numbers(pc.binary_length(pc.ascii_ltrim(text, "+-0")))
    _require(np.all(lengths <= WIDEST_DECIMAL))
    return text.cast(pa.decimal256(WIDEST_DECIMAL, target.scale)).cast(target)


def _parse_uuids(text: pa.Array) -> pa.Array:
    _require_match(text, _UUID_TEXT)
    _, _, digit_buffer = pc.replace_substring(text.drop_null(), "-", "").buffers()
    digits = digit_buffer.to_pybytes()[: 32 * (len(text) - text.null_count)]
    mask, data = null_mask(text), np.zeros(len(text), "V16")
    valid_rows = slice(None) if mask is None else ~mask
    data[valid_rows] = np.frombuffer(bytes.fromhex(digits.decode()), "V16")
    return pa.ExtensionArray.from_storage(pa.uuid(), from_numbers(data, mask, pa.binary(16)))


def _get_valid_numbers(array: pa.Array) -> Any:
    return to_numbers(array.drop_null())


def _convert_number(array: pa.Array, target: pa.DataType) -> pa.Array:
    source, types = array.type, pa.types
    if types.is_floating(source) and types.is_decimal(target):  # By its shortest digits, as Spark does.
        return _parse_text(array.cast(pa.large_string()), target)
    if types.is_decimal(source) and types.is_floating(target):
        cast = array.cast(pa.large_string()).cast(target)
        _require(_convert_number(cast, source).equals(array))
        return cast
    if types.is_decimal(source) or types.is_decimal(target):
        scale = max(getattr(source, "scale", 0), getattr(target, "scale", 0))
        return array.cast(pa.decimal256(WIDEST_DECIMAL, scale)).cast(target)
    if types.is_integer(source) and types.is_integer(target):
        return array.cast(target)
    # pyarrow refuses exact integers past 2^53, lets floats narrow, and on Arm takes 2.0^63 for 2^63 - 1.
    before, mask = to_numbers(array), null_mask(array)
    with np.errstate(invalid="ignore", over="ignore"):
        after = before.astype(dtype_of(target))
        is_unchanged = (after.astype(before.dtype) == before) | (np.isnan(before) & np.isnan(after))
        for integers, floats in ((before, after), (after, before)):
            if integers.dtype.kind in "iu":
                limits = np.iinfo(integers.dtype)
                is_unchanged &= (floats >= np.float64(limits.min)) & (floats < np.float64(limits.max + 1))
    _require(np.all(is_unchanged if mask is None else is_unchanged | mask))
    return from_numbers(after, mask)


def _convert_time(array: pa.Array, target: pa.DataType) -> pa.Array:
    source, types = array.type, pa.types
    if types.is_date(source):
        array, source = _cast_with_round_trip_check(array, pa.date32()), pa.date32()
    if types.is_integer(target):  # The raw count, which is what Spark reads of a duration in Parquet.
        return array.view(pa.int32() if source.bit_width == 32 else pa.int64()).cast(target)
    if types.is_timestamp(source) and target == NANO_TIMESTAMP:
        if source.unit == "ns":
            micros, nanos = np.divmod(to_numbers(array, np.int64), 1000)
        else:
            micros = to_numbers(array.cast(pa.timestamp("us", source.tz)), np.int64)
            nanos = np.zeros_like(micros)
        fields = [from_numbers(micros), from_numbers(nanos.astype(np.int32))]
        return structs_of(target.names, len(array), null_mask(array), fields)
    # Which instant a date is depends on a time zone, so only wall-clock times become dates and back.
    has_date = types.is_date(source) or types.is_date(target)
    if has_date and any(types.is_timestamp(type_) and type_.tz is None for type_ in (source, target)):
        return _cast_with_round_trip_check(array, target)
    if any(test(source) and test(target) for test in (types.is_timestamp, types.is_time, types.is_duration)):
        return array.cast(target)
    raise UnsupportedCastError
