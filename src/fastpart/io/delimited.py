"""CSV and lines of text. Every value is read as the text it is, and written back as that text."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastpart.io.options import CsvOptions
from fastpart.io.text_types import empty_as_null
from fastpart.keys import cast_key
from fastpart.keys.casts import decode

Reopen = Callable[[], AbstractContextManager[pa.NativeFile]]

LINE_COLUMN = "value"  # As in Spark's text source.
HEADER_HINT = "If a title stands above the header, give skip_rows=N; for another separator, give delimiter="
_SEPARATORS = ",;\t|"
# Also the longest row. pyarrow reads up to 32 blocks ahead.
_BLOCK_BYTES = 2 << 20


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    lines: int  # Up to and including the header.
    spare: int = 0  # Fields after the last named one, which separators at the ends of the lines make.
    is_spaced: bool = False  # Whether a space follows each separator, as in "a, b".


def _open_text(stream: pa.NativeFile, encoding: str) -> io.TextIOWrapper:
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return io.TextIOWrapper(stream, codec, newline="")


def _is_blank(line: str) -> bool:
    return not line.strip(_SEPARATORS + " \r\n")


def read_header(stream: pa.NativeFile, options: CsvOptions) -> Header:
    """Read the first row that is not blank. A file without one has no names."""
    with _open_text(stream, options.encoding) as text:
        lines = islice(enumerate(text), options.skip_rows, None)
        above, first = next(((at, line) for at, line in lines if not _is_blank(line)), (0, ""))
        if not first:
            return Header([], ",", 0)
        if "\0" in first:
            raise UnicodeError("the header holds zero bytes")
        delimiter = options.delimiter
        if named := re.fullmatch(r"sep=([\t -~])[\r\n]+", first):  # A line that is meant for Excel.
            delimiter, above, first = delimiter or named[1], above + 1, next(text, "")
        try:
            delimiter = delimiter or csv.Sniffer().sniff(first[:4096], _SEPARATORS).delimiter
        except csv.Error:  # One column has no separator.
            delimiter = ","
        rows = csv.reader(chain([first], text), delimiter=delimiter)
        try:
            names = next(rows)
        except csv.Error as error:
            raise ValueError(f"its header is not CSV: {error}") from error
        below = next((line for line in text if not _is_blank(line)), first).rstrip("\r\n")
    spare = 0
    while len(names) > 1 and not names[-1] and below.endswith(delimiter * (spare + 1)):
        names, spare = names[:-1], spare + 1
    is_spaced = (
        all(name.startswith(" ") for name in names[1:]) and below.count(f"{delimiter} ") >= len(names) - 1 > 0
    )
    if is_spaced:
        names = [name.lstrip(" ") for name in names]
    return Header(names, delimiter, above + rows.line_num, spare, is_spaced)


def read_csv(
    stream: pa.NativeFile, reopen: Reopen, header: Header, options: CsvOptions, columns: Sequence[int]
) -> Iterator[pa.RecordBatch]:
    """Yield the columns at these positions as text. An empty field is null, and a row of nothing else is skipped."""
    if not header.names:
        return
    positions = [str(at) for at in range(len(header.names) + header.spare)]  # Real names may repeat.
    last_field = ""
    with stream:
        try:
            for batch in pa.csv.open_csv(
                stream,
                pa.csv.ReadOptions(
                    use_threads=False,  # Errors then give the row's number.
                    block_size=_BLOCK_BYTES,
                    skip_rows=header.lines,
                    column_names=positions,
                    encoding=options.encoding,
                ),
                pa.csv.ParseOptions(
                    delimiter=header.delimiter, newlines_in_values=True, invalid_row_handler=_skip_blank
                ),
                pa.csv.ConvertOptions(
                    column_types=dict.fromkeys(positions, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            ):
                batch = _tidied(batch, header)
                if batch.num_rows:
                    last_field = batch.columns[-1][-1].as_py() or ""
                    yield batch.select(columns)
        except pa.ArrowInvalid as error:
            if "invalid UTF8" in str(error):
                raise UnicodeError(str(error)) from error
            if "straddl" in str(error):
                raise ValueError(
                    f"a quote is never closed, or a row is over {_BLOCK_BYTES >> 20} MiB"
                ) from error
            if not _has_rows(reopen, options, header):  # pyarrow refuses a header that stands alone.
                return
            raise ValueError(f"{error}. {HEADER_HINT}") from error
    # pyarrow ends an open quote at the end of the file, which would fold all later rows into one field.
    if "\n" in last_field or "\r" in last_field:
        with reopen() as again, _open_text(again, options.encoding) as text:
            if sum(line.count('"') for line in text) % 2:
                raise ValueError(f"the quote before {last_field[:40]!r} is never closed")


def _tidied(batch: pa.RecordBatch, header: Header) -> pa.RecordBatch:
    """Drop what only lays the file out: spare fields, spaces after separators, and blank rows."""
    columns = batch.columns[: len(header.names)]
    for spare in batch.columns[len(columns) :]:
        if len(values := empty_as_null(spare).drop_null()):
            raise ValueError(
                f"the value {values[0].as_py()!r} stands in a column that the header does not name"
            )
    if header.is_spaced:
        columns[1:] = [empty_as_null(pc.ascii_ltrim(column, " ")) for column in columns[1:]]
        if any(pc.any(pc.starts_with(column, ' "')).as_py() for column in batch.columns):
            raise ValueError(
                "a space stands before a quote; save the file without spaces after its separators"
            )
    batch = pa.RecordBatch.from_arrays(columns, batch.schema.names[: len(columns)])
    if all(column.null_count for column in columns):
        return batch.filter(reduce(pc.or_, map(pc.is_valid, columns)))
    return batch


def _skip_blank(row: Any) -> str:
    return "skip" if _is_blank(row.text) else "error"


def _has_rows(reopen: Reopen, options: CsvOptions, header: Header) -> bool:
    with reopen() as stream, _open_text(stream, options.encoding) as text:
        return not all(map(_is_blank, islice(text, header.lines, None)))


def read_lines(stream: pa.NativeFile, options: CsvOptions) -> Iterator[pa.RecordBatch]:
    """Yield each line, empty ones too, without its line end."""
    with _open_text(stream, options.encoding) as text:
        for _ in islice(text, options.skip_rows):
            pass
        while lines := text.readlines(_BLOCK_BYTES):
            yield pa.record_batch({LINE_COLUMN: pc.utf8_rtrim(pa.array(lines, pa.string()), "\r\n")})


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
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(schema.names)
    return line.getvalue().removesuffix("\r\n").encode() + b"\n"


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
