"""Writes rows as CSV or lines of text that read back as they were."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.io.text_types import times_as_text
from fastpart.keys import cast_key
from fastpart.keys.casts import decode

# A name that is not quoted must not look like a separator, a space after one, or a line for Excel.
_PLAIN_NAME = re.compile(r'(?!sep=|[ \ufeff])[^,;\t|"\r\n]+')


def text_writer(
    stream: pa.NativeFile, schema: pa.Schema, delimiter: str | None
) -> Callable[[pa.Table], None]:
    """Return a function that writes tables as CSV or, without a ``delimiter``, as lines."""
    if delimiter is None and len(schema) != 1:
        raise ValueError(f"lines of text hold one column, not {len(schema)}; write CSV or Parquet")
    unwritten = [] if delimiter is None else [_csv_header(schema, delimiter)]

    def write(table: pa.Table) -> None:
        # The header waits for the first rows, so that an early refusal leaves none.
        unwritten.extend(
            _text_lines(batch) if delimiter is None else _csv_rows(batch, delimiter)
            for batch in table.to_batches()
        )
        while unwritten:
            stream.write(unwritten.pop(0))

    return write


def _csv_header(schema: pa.Schema, delimiter: str) -> bytes:
    for field in schema:
        if pa.types.is_nested(field.type) and not pa.types.is_run_end_encoded(field.type):
            raise TypeError(
                f"CSV cannot hold column {field.name!r} of type {field.type}; write Parquet or Arrow"
            )
    names = (
        name if _PLAIN_NAME.fullmatch(name) else '"' + name.replace('"', '""') + '"' for name in schema.names
    )
    return delimiter.join(names).encode() + b"\n"


def _csv_rows(batch: pa.RecordBatch, delimiter: str) -> pa.Buffer:
    """Return rows as CSV, with quotes only where they are needed: pyarrow's writer quotes all text."""
    fields = [
        _quoted(_as_text(column, name), delimiter)
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    ]
    if all(field.null_count for field in fields):  # A row of nulls must not read back as a blank one.
        fields[0] = pc.if_else(reduce(pc.or_, map(pc.is_valid, fields)), fields[0], _text('""'))
    fields[-1] = _joined(fields[-1], _text(""), between="\n")
    return _characters(_joined(*fields, between=delimiter))


def _text_lines(batch: pa.RecordBatch) -> pa.Buffer:
    """Return one column as lines. A null is an empty line, as in Spark."""
    lines = _as_text(batch.column(0), batch.schema.names[0])
    if _holds_any(lines, "\r\n"):
        raise ValueError(f"a value of {batch.schema.names[0]!r} holds a line break; write CSV or Parquet")
    return _characters(_joined(lines, _text(""), between="\n"))


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())


def _joined(*parts: Any, between: str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, _text(between), null_handling="replace")


def _as_text(column: pa.Array, name: str) -> pa.Array:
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


def _characters(text: pa.Array) -> pa.Buffer:
    _, offsets, data = text.buffers()
    if data is None or not len(text):
        return pa.py_buffer(b"")
    ends = memoryview(offsets)[: 8 * (text.offset + len(text) + 1)].cast("q")
    return data[ends[text.offset] : ends[-1]]


def _holds_any(text: pa.Array, marks: str) -> bool:
    characters = _characters(text).to_pybytes()
    return any(mark in characters for mark in marks.encode())


def _quoted(text: pa.Array, delimiter: str) -> pa.Array:
    """Quote values that hold a mark of CSV, and empty ones, which would read back as null."""
    marks = f'"\r\n{delimiter}'
    if not _holds_any(text, marks) and pc.min(pc.binary_length(text)).as_py() != 0:
        return text
    quoted = _joined(_text('"'), pc.replace_substring(text, '"', '""'), _text('"'), between="")
    return pc.if_else(pc.match_substring_regex(text, f"^$|[{marks}]"), quoted, text)
