"""Infers the types of text in CSV files and folder names, and refuses keys whose type is ambiguous."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.errors import AmbiguousKeyError
from fastpart.keys import cast_key
from fastpart.keys.types import plain_type


class _Interpretation(NamedTuple):
    """Something other than text that a value may stand for."""

    description: str
    pattern: str
    spark_types: list[str]


_SAMPLE_VALUES = 10_000  # How many of a key's values are looked at.
# So much of the sample must match, so that a stray "Total" or "unknown" does not turn a column of numbers into one of names.
_MIN_TYPED_SHARE = 0.9
# Values that say nothing of a column's type.
_MISSING_VALUE = r"(?i)^\s*(|na|n/a|#n/a|nan|null|none|nil|\\N|-|\?)\s*$"
_NULL_MARKER = r"(?i)\\N|null|na|n/a|#n/a|nan|none|nil"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    rf"|\d\d?[-. ]+{_MONTH}[- ,]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{2,4}})"
)
_TIME = r"[T ,]+\d\d?:\d\d[\d:.,]*\s*([ap]m)?\s*(z|utc|[+-][\d:]+)?"
_INTEGER = r"[+-]?\d+"
_NUMBER = r"[+-]?((\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+|\d+)([.,]\d*)?|\.\d+)(e[+-]?\d+)?"
# From narrow to wide, since the first is taken on a tie.
_INTERPRETATIONS = [
    _Interpretation("whole numbers", _INTEGER, ["bigint", "int"]),
    _Interpretation("numbers", _NUMBER, ["double", "decimal(18,2)"]),
    _Interpretation("dates", _DATE, ["date"]),
    _Interpretation("times", f"{_DATE}({_TIME})?", ["timestamp", "timestamp_ntz"]),
    _Interpretation("true or false", "true|false", ["boolean"]),
]
# Only spellings that lose nothing: "007" and "+1" stay text.
_EXACT_INTEGER = r"0|-?[1-9]\d{0,17}"
_ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
_SORTS_AS_TEXT = rf"\d{{4}}-\d\d-\d\d|{_ISO_TIME}Z?|true|false"
_PATTERNS_BY_TYPE = {
    pa.int64(): _EXACT_INTEGER,
    pa.float64(): r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[+-]?\d\d?)?",
    pa.bool_(): "true|false",
    pa.date32(): r"\d{4}-\d\d-\d\d",
    pa.timestamp("us"): _ISO_TIME,
    pa.timestamp("us", "UTC"): rf"{_ISO_TIME}(Z|[+-]\d\d(:?\d\d)?)",
}


def _matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, f"(?i)^({pattern})$")


def check_plain_text(key: str, column: str, chunks: Iterable[pa.Array], is_key: bool) -> None:
    """Raise `AmbiguousKeyError` unless a key's first values, however far down they start, are plainly text."""
    sample, count = [], 0
    for chunk in chunks:
        chunk = chunk.drop_null()
        sample.append(chunk.filter(pc.invert(pc.match_substring_regex(chunk, _MISSING_VALUE))))
        count += len(sample[-1])
        if count >= _SAMPLE_VALUES:
            break
    if not count:
        return
    values = pc.utf8_trim_whitespace(pa.concat_arrays(sample)[:_SAMPLE_VALUES])
    best = max(_INTERPRETATIONS, key=lambda candidate: _matches(values, candidate.pattern).true_count)
    typed, choices = values.filter(_matches(values, best.pattern)), best.spark_types
    if len(typed) < _MIN_TYPED_SHARE * len(values):
        return
    finding = f"{key!r} is stored as text that reads as {best.description} (such as {typed[0].as_py()!r})"
    if best.description == "times":
        choices = [choice for choice in choices if _can_be_read_as(typed, choice)] or choices
    if is_key:
        raise AmbiguousKeyError(
            f"key {finding}, and each type lands in different partitions", column, [*choices, "string"]
        )
    if not pc.all(_matches(typed, _SORTS_AS_TEXT)).as_py():
        raise AmbiguousKeyError(
            f"column {finding}, and text has another order", column, [*choices, "string"], False
        )


def _can_be_read_as(text: pa.Array, data_type: str | pa.DataType) -> bool:
    try:
        cast_key(text, data_type)
    except ValueError:
        return False
    return True


def advise_null_value(refused_text: str | None) -> str:
    """Return what to add to the error about a CSV field, if that is how some programs write null."""
    if refused_text is None or not re.fullmatch(_NULL_MARKER, refused_text.strip()):
        return ""
    return f". If it stands for null, give null_value={refused_text.strip()!r}"


def with_nulls_for(text: pa.Array, data_type: pa.DataType, null_value: str | None) -> pa.Array:
    """Make null the empty fields and the ``null_value`` even in quotes, where a column of this type cannot mean them."""
    if plain_type(data_type) == pa.binary():
        return text
    if null_value and plain_type(data_type) != pa.string():
        text = pc.if_else(pc.equal(text, null_value), None, text)
    return empty_as_null(text)


def empty_as_null(text: pa.Array) -> pa.Array:
    if pc.min(pc.binary_length(text)).as_py() != 0:
        return text
    return pc.if_else(pc.equal(text, ""), None, text)


def infer_types(batches: Iterable[pa.RecordBatch], names: list[str]) -> dict[str, pa.DataType]:
    """Return the types of those text columns whose every value is plainly of one type."""
    candidates: dict[str, list[pa.DataType]] = {}
    for batch in batches:
        for name, column in zip(names, batch.columns, strict=True):
            values = empty_as_null(column).drop_null()
            if len(values):
                so_far = candidates.get(name, _PATTERNS_BY_TYPE)
                candidates[name] = [data_type for data_type in so_far if _are_all_of_type(values, data_type)]
    return {name: types[0] for name, types in candidates.items() if types}


def _are_all_of_type(values: pa.Array, data_type: pa.DataType) -> bool:
    if not pc.all(_matches(values, _PATTERNS_BY_TYPE[data_type])).as_py():
        return False
    try:
        values.cast(data_type)
    except pa.ArrowInvalid:  # Such as 30 February.
        return False
    return True


def folder_type(values: pa.Array, in_files: pa.DataType | None = None) -> pa.DataType:
    """Return the type of a partition folder's values: int, bigint or date as in Spark, else that of the
    files' own copy of the column, or string.
    """
    values = values.drop_null()
    if _are_all_of_type(values, pa.int64()):
        fits_int32 = all(-(2**31) <= int(value) < 2**31 for value in values.to_pylist())
        return pa.int32() if fits_int32 else pa.int64()
    if _are_all_of_type(values, pa.date32()):
        return pa.date32()
    if in_files is not None:
        with suppress(ValueError, TypeError):
            return cast_key(values, in_files).type
    return pa.string()


def find_respelled(texts: pa.Array, data_type: pa.DataType) -> str | None:
    """Return the first text that would not be the same after a cast to a type that `folder_type` gives, and back."""
    distinct = pc.unique(empty_as_null(texts).drop_null()).cast(pa.string())

    def survives_round_trip(values: pa.Array) -> bool:
        return _can_be_read_as(values, data_type) and cast_key(values, data_type).cast(pa.string()).equals(
            values
        )

    if data_type != pa.string() and not survives_round_trip(distinct):
        for index in range(len(distinct)):
            if not survives_round_trip(distinct.slice(index, 1)):
                return distinct[index].as_py()
    return None


def times_as_text(column: pa.Array, name: str) -> pa.Array:
    """Return dates or times as text that reads back as the same values, or raise."""
    candidates = [column.type]
    if getattr(column.type, "tz", None):
        # An old time zone's offset may have seconds, which the text drops. UTC has none.
        candidates.append(pa.timestamp(column.type.unit, "UTC"))
    for data_type in candidates:
        with suppress(pa.ArrowInvalid):
            text = column.cast(data_type).cast(pa.string())
            if text.cast(column.type).equals(column):
                return text
    raise ValueError(f"column {name!r} holds a date outside the years 0 to 9999, which has no ISO text")
