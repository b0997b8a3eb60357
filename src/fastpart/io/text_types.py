"""What type text stands for: the rule for keys in CSV files and folder names, and inference on request."""

import re
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.errors import AmbiguousKeyError
from fastpart.keys import cast_key
from fastpart.keys.types import plain_type

_SAMPLE_VALUES = 10_000
# A stray "Total" or "unknown" does not turn a column of numbers into one of names.
_TYPED_SHARE = 0.9
_GAP = r"(?i)^\s*(|na|n/a|#n/a|nan|null|none|nil|\\N|-|\?)\s*$"
_NULL_MARKER = r"(?i)\\N|null|na|n/a|#n/a|nan|none|nil"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    rf"|\d\d?[-. ]+{_MONTH}[- ,]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{2,4}})"
)
_TIME = r"[T ,]+\d\d?:\d\d[\d:.,]*\s*([ap]m)?\s*(z|utc|[+-][\d:]+)?"
_INTEGER = r"[+-]?\d+"
_NUMBER = r"[+-]?((\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+|\d+)([.,]\d*)?|\.\d+)(e[+-]?\d+)?"
# From narrow to wide: what the text reads as, its pattern, and the types that it may have in Spark.
_READINGS = [
    ("whole numbers", _INTEGER, ["bigint", "int"]),
    ("numbers", _NUMBER, ["double", "decimal(18,2)"]),
    ("dates", _DATE, ["date"]),
    ("times", f"{_DATE}({_TIME})?", ["timestamp", "timestamp_ntz"]),
    ("true or false", "true|false", ["boolean"]),
]
# Only spellings that lose nothing: "007" and "+1" stay text.
_EXACT_INTEGER = r"0|-?[1-9]\d{0,17}"
_ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
_SORTS_AS_TEXT = rf"\d{{4}}-\d\d-\d\d|{_ISO_TIME}Z?|true|false"
_INFERRED = {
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
        sample.append(chunk.filter(pc.invert(pc.match_substring_regex(chunk, _GAP))))
        if (count := count + len(sample[-1])) >= _SAMPLE_VALUES:
            break
    if not count:
        return
    values = pc.utf8_trim_whitespace(pa.concat_arrays(sample)[:_SAMPLE_VALUES])
    found = [(values.filter(_matches(values, pattern)), name, kinds) for name, pattern, kinds in _READINGS]
    typed, reading, choices = max(found, key=lambda one: len(one[0]))
    if len(typed) < _TYPED_SHARE * len(values):
        return
    finding = f"{key!r} is stored as text that reads as {reading} (such as {typed[0].as_py()!r})"
    if reading == "times":
        choices = [choice for choice in choices if _can_be_read_as(typed, choice)] or choices
    if is_key:
        raise AmbiguousKeyError(
            f"key {finding}, and each type lands in different partitions", column, [*choices, "string"]
        )
    if not pc.all(_matches(typed, _SORTS_AS_TEXT)).as_py():
        raise AmbiguousKeyError(
            f"column {finding}, and text has another order", column, [*choices, "string"], False
        )


def _can_be_read_as(text: pa.Array, kind: str | pa.DataType) -> bool:
    try:
        cast_key(text, kind)
    except ValueError:
        return False
    return True


def advise_null_value(refused_text: str | None) -> str:
    """Return what to add to the error about a CSV field, if that is how some programs write null."""
    if refused_text is None or not re.fullmatch(_NULL_MARKER, refused_text.strip()):
        return ""
    return f". If it stands for null, give null_value={refused_text.strip()!r}"


def with_nulls_for(text: pa.Array, kind: pa.DataType, null_value: str | None) -> pa.Array:
    """Make null those CSV fields that are so even in quotes, since no value of this type is written that way."""
    if plain_type(kind) == pa.binary():
        return text
    if null_value and plain_type(kind) != pa.string():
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
            if len(values := empty_as_null(column).drop_null()):
                candidates[name] = [kind for kind in candidates.get(name, _INFERRED) if _fits(values, kind)]
    return {name: kinds[0] for name, kinds in candidates.items() if kinds}


def _fits(values: pa.Array, kind: pa.DataType) -> bool:
    if not pc.all(_matches(values, _INFERRED[kind])).as_py():
        return False
    try:
        values.cast(kind)
    except pa.ArrowInvalid:  # Such as 30 February.
        return False
    return True


def folder_type(values: pa.Array, in_files: pa.DataType | None = None) -> pa.DataType:
    """Return the type of a partition folder's values: int, bigint or date as in Spark, else that of the
    files' own copy of the column, or string.
    """
    values = values.drop_null()
    if _fits(values, pa.int64()):
        return (
            pa.int32() if all(-(2**31) <= int(value) < 2**31 for value in values.to_pylist()) else pa.int64()
        )
    if _fits(values, pa.date32()):
        return pa.date32()
    with suppress(ValueError, TypeError):
        return pa.string() if in_files is None else cast_key(values, in_files).type
    return pa.string()


def find_respelled(texts: pa.Array, kind: pa.DataType) -> str | None:
    """Return the first text that would not be the same after a cast to a type that `folder_type` gives, and back."""
    distinct = pc.unique(empty_as_null(texts).drop_null()).cast(pa.string())

    def is_kept(values: pa.Array) -> bool:
        return _can_be_read_as(values, kind) and cast_key(values, kind).cast(pa.string()).equals(values)

    if kind != pa.string() and not is_kept(distinct):
        return next(distinct[at].as_py() for at in range(len(distinct)) if not is_kept(distinct[at : at + 1]))
    return None


def times_as_text(column: pa.Array, name: str) -> pa.Array:
    """Return dates or times as text that reads back as the same values, or raise."""
    for kind in (
        [column.type, pa.timestamp(column.type.unit, "UTC")]
        if getattr(column.type, "tz", None)
        else [column.type]
    ):
        with suppress(pa.ArrowInvalid):  # An old time zone's offset may have seconds, which the text drops.
            text = column.cast(kind).cast(pa.string())
            if text.cast(column.type).equals(column):
                return text
    raise ValueError(f"column {name!r} holds a date outside the years 0 to 9999, which has no ISO text")
