"""Cuts JSON Lines into blocks, and has pyarrow parse each so that no value changes."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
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
    to_schema,
)

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 256 << 20
_SAMPLE_BYTES = 2 << 10  # Usually enough to show every field.
_MAX_INFERRED_BYTES = 32 << 10
_MAX_VALUES = 2 << 20  # In one piece, with the nulls for the fields that its objects lack.
_STARTS_WITH_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
_STARTS_WITH_OPEN_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{[ \t\r]*\n")
_LONG_INTEGER = re.compile(rb"[\s:,\[-]\d{16,}[\s,\]}]")


class Block(NamedTuple):
    """Whole lines, and how many bytes of text come before them."""

    text: bytes
    offset: int


class Piece(NamedTuple):
    """A struct for each of some lines that is not blank, and the length of their text."""

    rows: pa.StructArray
    text_bytes: int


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


def parse_lines(text: bytes, known_fields: pa.StructType) -> Iterator[Piece]:
    """Yield the text's rows: in one piece if they have the ``known_fields``, and otherwise in several.

    Text is halved until the lines that do not fit are in a short piece. pyarrow infers types only there, since that
    takes a second parse if there are dates, and memory for every field in every row before they can be counted.
    """
    # pyarrow takes an object that spans lines, but only if no block ends within it. So that a pretty-printed file
    # is refused whatever its size, its first line is checked here.
    if _STARTS_WITH_OPEN_OBJECT.match(text):
        raise ValueError("an object spans lines")
    fields = known_fields
    if not fields.num_fields and (sample_end := text.find(b"\n", _SAMPLE_BYTES) + 1):
        with suppress(ValueError):  # The error is raised again at its own piece.
            fields = _parse_with_inference(text[:sample_end]).type
    pending = [text] if text else []
    while pending:
        text = pending.pop()
        rows = _parse_with_known_fields(text, fields)
        if rows is None:
            middle = len(text) // 2
            cut = text.find(b"\n", middle, -1) + 1 or text.rfind(b"\n", 0, middle) + 1
            if cut and len(text) > _MAX_INFERRED_BYTES:
                pending += text[cut:], text[:cut]
                continue
            rows = _parse_with_inference(text)
            fields = merge_types(fields, rows.type)
        _refuse_rounded_integers(text, rows)
        yield Piece(rows, len(text))


def _parse_with_known_fields(text: bytes, fields: pa.StructType) -> pa.StructArray | None:
    """Return None if the lines do not fit these fields, or would take too much memory with them all."""
    max_objects = np.count_nonzero(np.frombuffer(text, np.uint8) == ord("{"))
    if 0 < max_objects * count_fields(fields) <= _MAX_VALUES:
        with suppress(pa.ArrowInvalid):
            return _parse(text, fields, "error")
    return None


def _parse_with_inference(text: bytes) -> pa.StructArray:
    if has_long_line(text):
        return parse_long_lines(text)
    rows = _parse(text, NO_FIELDS, "infer")
    dates = find_dates(rows.type)  # pyarrow makes timestamps of them unless it is told their fields.
    return rows if dates is None else _parse(text, dates, "infer")


def _parse(text: bytes, fields: pa.StructType, other_fields: Literal["error", "infer"]) -> pa.StructArray:
    table = pa.json.read_json(
        pa.BufferReader(text),
        pa.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pa.json.ParseOptions(explicit_schema=to_schema(fields), unexpected_field_behavior=other_fields),
    )
    if not table.num_columns or not table.num_rows:
        return pa.Array.from_buffers(NO_FIELDS, table.num_rows, [None])
    (batch,) = table.combine_chunks().to_batches()
    return batch.to_struct_array()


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
