"""Finds the line at which a block of JSON cannot be read, and says why. pyarrow gives neither reliably."""

import json
import math
import re
from bisect import bisect_left
from codecs import BOM_UTF8
from functools import reduce

import pyarrow as pa

from fastpart.io.formats.json_lines.parsing import iter_values, parse_lines
from fastpart.io.formats.json_lines.schemas import (
    FieldPath,
    add_fields,
    describe_duplicate_key,
    describe_field,
    describe_inexact_integer,
    describe_mixed_field,
)

# Objects that are nested hundreds deep raise the last of these.
PARSE_ERRORS = (ValueError, pa.ArrowNotImplementedError, RecursionError)

_MIXED_FIELD = re.compile(r"Column\(/(.*)\) changed from (\w+) to (\w+)")
_REPEATED_FIELD = re.compile(r"Column\(/(.*)\) was specified twice")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SHOWN_CHARACTERS = 60


def explain_bad_block(text: bytes, earlier_fields: pa.StructType, lines_before: int) -> str:
    """Describe the first line that cannot be parsed, or whose types do not fit those of the lines before it."""

    def find_error(last_line: int) -> Exception | None:
        try:
            pieces = parse_lines(b"\n".join([*lines[: last_line + 1], b""]), earlier_fields)
            reduce(add_fields, (piece.rows.type for piece in pieces), earlier_fields)
        except PARSE_ERRORS as error:
            return error
        return None

    lines = text.split(b"\n")
    index = 0
    if not find_error(0):  # The search could pass over this line, if it starts an object that spans lines.
        index = bisect_left(range(len(lines) - 1), True, key=lambda last: bool(find_error(last)))
    if lines_before + index and lines[index].startswith(BOM_UTF8):
        cause = "it starts with a byte-order mark, as when files are joined; pass them as separate sources"
    else:
        cause = _explain_line(lines[index]) or _reword(find_error(index))
    return f"line {lines_before + index + 1}: {cause}"


def _explain_line(line: bytes) -> str | None:
    """Return what is wrong with a line by itself, if Python's parser can tell."""
    try:
        text = line.decode("utf-8-sig").rstrip()
        row = json.loads(text)
        values = list(iter_values(row))
    except UnicodeError:
        return "it is not UTF-8 text. Give the file's encoding=, such as cp1252 or utf-16"
    except RecursionError:
        return "its values are nested too deeply"
    except json.JSONDecodeError as error:
        start = max(error.pos - _SHOWN_CHARACTERS // 2, 0)
        place = f"at column {error.colno}, in {text[start : start + _SHOWN_CHARACTERS]!r}"
        if error.pos < len(text):
            return f"{error.msg.removesuffix(' at')} {place}"
        return (
            f"the object is not closed {place}. Each line must hold a whole object; if the file is "
            "pretty-printed, `jq -c .` converts it"
        )
    except ValueError:  # Python refuses to parse an integer of thousands of digits.
        return "an integer does not fit 64 bits"
    if not isinstance(row, dict):
        return f"{text[:_SHOWN_CHARACTERS]!r} is not a JSON object"
    for path, value in values:
        if isinstance(value, float) and not math.isfinite(value):
            return f"{describe_field(path)} is NaN, infinite or too large for a double"
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return describe_inexact_integer(path, value)
        if isinstance(value, str) and _SURROGATE.search(value):
            return f"{describe_field(path)} holds half of a surrogate pair, which UTF-8 cannot store"
    return None


def _reword(error: Exception | None) -> str:
    if isinstance(error, RecursionError):
        return "its values are nested too deeply"
    if mixed := _MIXED_FIELD.search(str(error)):
        return describe_mixed_field(_parse_path(mixed[1]), mixed[2], mixed[3])
    if repeated := _REPEATED_FIELD.search(str(error)):
        return describe_duplicate_key(_parse_path(repeated[1]))
    return str(error)


def _parse_path(text: str) -> FieldPath:
    """pyarrow writes "a/[]/b" for the field b of the objects in the array a."""
    return tuple(text.replace("/[]", "").split("/"))
