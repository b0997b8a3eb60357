"""Parses lines of about a megabyte or more, which pyarrow refuses whatever its block size."""

import json
import math
from itertools import accumulate, chain
from typing import Any

import pyarrow as pa

from fastpart.io.formats.json_lines.schemas import (
    MAX_EXACT_INTEGER,
    NO_FIELDS,
    FieldPath,
    check_field_count,
    describe_duplicate_key,
    describe_inexact_integer,
    merge_types,
)

_LONG_LINE_BYTES = 900_000  # pyarrow's limit is 1,000,000, with what it reads around the line.
_TYPES = {
    type(None): pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    list: pa.list_(pa.null()),
    dict: NO_FIELDS,
}


def has_long_line(text: bytes) -> bool:
    return len(text) > _LONG_LINE_BYTES and any(len(line) > _LONG_LINE_BYTES for line in text.splitlines())


def parse_long_lines(text: bytes) -> pa.StructArray:
    """Give the rows that pyarrow would, and refuse the same values."""
    lines = filter(bytes.strip, text.splitlines())
    rows = [json.loads(line.decode("utf-8-sig"), object_pairs_hook=_make_object) for line in lines]
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError("it is not a JSON object")
    return _make_array(rows, ())


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(describe_duplicate_key((name,)))
        members[name] = value
    return members


def _make_array(values: list[Any], path: FieldPath) -> pa.Array:
    """`pa.array` alone would make 1.0 of ``true``, and name no field in its errors."""
    data_type = pa.null()
    for kind in dict.fromkeys(map(type, values)):
        data_type = merge_types(data_type, _TYPES[kind], path)
    is_null = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_struct(data_type):
        objects = [value or {} for value in values]
        names = list(dict.fromkeys(chain.from_iterable(objects)))
        check_field_count(len(names))
        if not names:
            return pa.array(values, NO_FIELDS)
        children = [_make_array([members.get(name) for members in objects], (*path, name)) for name in names]
        return pa.StructArray.from_arrays(children, names, mask=is_null)
    if pa.types.is_list(data_type):
        lists = [value or [] for value in values]
        offsets = pa.array(accumulate(map(len, lists), initial=0), pa.int32())
        return pa.ListArray.from_arrays(offsets, _make_array([*chain(*lists)], path), mask=is_null)
    for value in values:
        if type(value) is float and not math.isfinite(value):
            raise ValueError("a number is not finite")
        if type(value) is int:
            fits = -(2**63) <= value < 2**63 if data_type == pa.int64() else abs(value) <= MAX_EXACT_INTEGER
            if not fits:
                raise ValueError(describe_inexact_integer(path, value))
    return pa.array(values, data_type)
