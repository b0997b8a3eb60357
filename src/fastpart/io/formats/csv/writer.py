"""Writes rows as CSV that reads back as they were."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.io.formats.interface import FileWriter, WriteTable
from fastpart.io.text_types import times_as_text
from fastpart.keys import cast_key
from fastpart.keys.casts import decode

# A name that is not quoted must not look like a separator, a space after one, or a line for Excel.
_PLAIN_NAME = re.compile(r'(?!sep=|[ \ufeff])[^,;\t|"\r\n]+')


class CsvWriter(FileWriter):
    def __init__(self, schema: pa.Schema, delimiter: str) -> None:
        self.schema = schema
        self._delimiter = delimiter
        self._header = _encode_header(schema, delimiter)

    @contextmanager
    def open(
        self, stream: pa.NativeFile, first_tables: list[pa.Table], is_whole_file: bool
    ) -> Iterator[WriteTable]:
        # The header waits for the first rows, so that nothing reaches standard output if those are refused.
        unwritten = [self._header]

        def write(table: pa.Table) -> None:
            unwritten.extend(_encode_rows(batch, self._delimiter) for batch in table.to_batches())
            while unwritten:
                stream.write(unwritten.pop(0))

        yield write


def _encode_header(schema: pa.Schema, delimiter: str) -> bytes:
    for field in schema:
        if pa.types.is_nested(field.type) and not pa.types.is_run_end_encoded(field.type):
            raise TypeError(
                f"CSV cannot hold column {field.name!r} of type {field.type}; write Parquet or Arrow"
            )
    return delimiter.join(map(_quote_name, schema.names)).encode() + b"\n"


def _quote_name(name: str) -> str:
    if _PLAIN_NAME.fullmatch(name):
        return name
    return '"' + name.replace('"', '""') + '"'


def _encode_rows(batch: pa.RecordBatch, delimiter: str) -> pa.Buffer:
    """Return rows as CSV, with quotes only where they are needed: pyarrow's writer quotes all text."""
    fields = [
        _quote_values(format_values(column, name), delimiter)
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    ]
    if all(field.null_count for field in fields):  # A row of nulls must not read back as a blank one.
        fields[0] = pc.if_else(reduce(pc.or_, map(pc.is_valid, fields)), fields[0], _text_scalar('""'))
    fields[-1] = _join_values(fields[-1], _text_scalar(""), between="\n")
    return _value_bytes(_join_values(*fields, between=delimiter))


def join_lines(lines: pa.Array) -> pa.Buffer:
    """Return text values as lines. A null becomes an empty line."""
    return _value_bytes(_join_values(lines, _text_scalar(""), between="\n"))


def _text_scalar(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())


def _join_values(*parts: Any, between: str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, _text_scalar(between), null_handling="replace")


def format_values(column: pa.Array, name: str) -> pa.Array:
    """Return a column as text that reads back as the same values."""
    column = decode(column)
    if column.type == pa.uuid():
        column = cast_key(column, "string", name)
    elif pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
        column = times_as_text(column, name)
    elif pa.types.is_duration(column.type):
        raise TypeError(
            f"column {name!r} of type {column.type} would lose its unit as text; write Parquet or Arrow"
        )
    try:
        return column.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise TypeError(
            f"column {name!r} of type {column.type} is not text; write Parquet or Arrow"
        ) from error


def _value_bytes(text: pa.Array) -> pa.Buffer:
    """Return the bytes of all the values of a large_string array, without copying them."""
    _, offsets, data = text.buffers()
    if data is None or not len(text):
        return pa.py_buffer(b"")
    ends = memoryview(offsets)[: 8 * (text.offset + len(text) + 1)].cast("q")
    return data[ends[text.offset] : ends[-1]]


def contains_any(text: pa.Array, wanted: str) -> bool:
    characters = _value_bytes(text).to_pybytes()
    return any(byte in characters for byte in wanted.encode())


def _quote_values(text: pa.Array, delimiter: str) -> pa.Array:
    """Quote values that hold a quote, a line end or the delimiter, and empty ones, which would read back as null."""
    special = f'"\r\n{delimiter}'
    if not contains_any(text, special) and pc.min(pc.binary_length(text)).as_py() != 0:
        return text
    quoted = _join_values(
        _text_scalar('"'), pc.replace_substring(text, '"', '""'), _text_scalar('"'), between=""
    )
    return pc.if_else(pc.match_substring_regex(text, f"^$|[{special}]"), quoted, text)
