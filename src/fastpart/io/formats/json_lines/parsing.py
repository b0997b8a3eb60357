"""Cuts JSON Lines into blocks, and has pyarrow parse each so that no value changes."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.json

from fastpart import _compute as pc
from fastpart.io.formats.json_lines.long_lines import has_long_line, parse_long_lines
from fastpart.io.formats.json_lines.schemas import (
    MAX_EXACT_INTEGER,
    NO_FIELDS,
    FieldPath,
    count_fields,
    describe_inexact_integer,
    find_dates,
    iter_leaves,
    merge_types,
)

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 256 << 20
_SAMPLE_SHARE = 128  # One part in so many of a block is parsed first, to find its dates.
_STARTS_WITH_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
_STARTS_WITH_OPEN_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{[ \t\r]*\n")
_LONG_INTEGER = re.compile(rb"[\s:,\[-]\d{16,}[\s,\]}]")


class Block(NamedTuple):
    """Whole lines, and how many bytes of text come before them."""

    text: bytes
    offset: int


def read_blocks(stream: pa.NativeFile) -> Iterator[Block]:
    """Yield blocks of about `BLOCK_BYTES`, or longer where a line is."""
    offset = 0
    unfinished: list[bytes | memoryview] = []
    while chunk := stream.read(BLOCK_BYTES):
        if not offset and not unfinished and _STARTS_WITH_ARRAY.match(chunk):
            raise ValueError(
                "it holds a JSON array, and not one object on each line. `jq -c '.[]'` converts such a file"
            )
        end = chunk.rfind(b"\n") + 1
        if end:
            text = b"".join([*unfinished, memoryview(chunk)[:end]])
            yield Block(text, offset)
            offset += len(text)
            unfinished.clear()
        unfinished.append(chunk[end:])
        if sum(map(len, unfinished)) > MAX_LINE_BYTES:
            raise ValueError(f"a line is over {MAX_LINE_BYTES >> 20} MiB")
    if text := b"".join(unfinished):
        yield Block(text, offset)


def parse_lines(text: bytes) -> pa.StructArray:
    """Return a struct for each line that is not blank, with the types that these lines alone have."""
    # pyarrow takes an object that spans lines, but only if no block ends within it. So that a pretty-printed file
    # is refused whatever its size, its first line is checked here.
    if _STARTS_WITH_OPEN_OBJECT.match(text):
        raise ValueError("an object spans lines")
    try:
        dates = _find_first_dates(text)
        rows = _parse(text, dates)
    except pa.ArrowInvalid:
        if has_long_line(text):
            return parse_long_lines(text)
        raise
    if (later_dates := find_dates(rows.type)) is not None:
        rows = _parse(text, merge_types(dates, later_dates))
    _refuse_rounded_integers(text, rows)
    return rows


def _parse(text: bytes, known_fields: pa.StructType = NO_FIELDS) -> pa.StructArray:
    table = pa.json.read_json(
        pa.BufferReader(text),
        pa.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pa.json.ParseOptions(explicit_schema=pa.schema(known_fields)),
    )
    if not table.num_columns or not table.num_rows:
        return pa.Array.from_buffers(NO_FIELDS, table.num_rows, [None])
    (batch,) = table.combine_chunks().to_batches()
    return batch.to_struct_array()


def _find_first_dates(text: bytes) -> pa.StructType:
    """pyarrow makes timestamps of dates unless it is told their fields, and a sample saves parsing all twice for that."""
    length = len(text) // _SAMPLE_SHARE
    while True:
        length = text.find(b"\n", length) + 1
        if not 0 < length < len(text):
            return NO_FIELDS
        sample = _parse(text[:length])
        if count_fields(sample.type) * len(sample) <= length:
            return find_dates(sample.type) or NO_FIELDS
        length *= 2  # The rows share few fields, so there may be too many to parse the whole block.


def _refuse_rounded_integers(text: bytes, rows: pa.StructArray) -> None:
    """pyarrow rounds an integer that is past 64 bits or among fractions. Only the text tells one from a large double."""
    suspects = {
        path
        for path, values in iter_leaves(rows)
        if values.type == pa.float64() and (pc.max(pc.abs(values)).as_py() or 0) >= MAX_EXACT_INTEGER
    }
    if not suspects:
        return
    for line in filter(_LONG_INTEGER.search, text.splitlines()):
        for path, value in iter_values(json.loads(line)):
            if path in suspects and isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER:
                raise ValueError(describe_inexact_integer(path, value))


def iter_values(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the numbers, strings, booleans and nulls within what `json.loads` gave."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from iter_values(child, (*path, name))
    elif isinstance(value, list):
        for item in value:
            yield from iter_values(item, path)
    else:
        yield path, value
