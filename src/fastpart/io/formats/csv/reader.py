"""Reads the rows of a CSV file. Every value is read as text."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from itertools import islice
from typing import Any, Literal

import pyarrow as pa
import pyarrow.csv

from fastpart import _compute as pc
from fastpart.io.formats.csv.header import (
    HEADER_HINT,
    Header,
    double_stray_escapes,
    escape_character,
    is_blank,
    open_text,
)
from fastpart.io.formats.csv.options import CsvOptions
from fastpart.io.text_types import empty_as_null

Reopen = Callable[[], AbstractContextManager[pa.NativeFile]]

_ESCAPE_HINT = (
    "a backslash stands before a quote. If it escapes the quote, as Spark writes it, give escape='\\\\'; "
    "if it is part of the value, give escape='\"'"
)
# What pyarrow parses at once, and so also the longest row. It reads up to 32 blocks ahead.
_BLOCK_BYTES = 2 << 20
# What Python decodes at once. It must fit one of those blocks after escapes are doubled and it is encoded as UTF-8.
_BLOCK_CHARACTERS = _BLOCK_BYTES // 8


class CsvReader:
    """Reads one file once, and refuses what pyarrow would misread without an error.

    It holds the first row that had the wrong number of fields, and whether the file has been searched for
    backslashes. The searches read the file a second time, through ``reopen``. After a failure it is of no further use.
    """

    def __init__(self, header: Header, options: CsvOptions, reopen: Reopen) -> None:
        self._header = header
        self._options = options
        self._reopen = reopen
        self._escape = escape_character(options)
        self._invalid_row: Any = None
        self._may_have_unknown_escapes = options.escape is None

    def read(self, stream: pa.NativeFile, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield the columns at these positions as text. A row of empty fields is skipped.

        A field that is not quoted is null if it is the ``null_value``, which by default is the empty field.
        """
        if any("\\" in name for name in self._header.names):
            self._refuse_unknown_escapes()
        last_field = ""
        try:
            for batch in self._parse(stream):
                if self._may_have_unknown_escapes and _contains_backslash(batch):
                    self._refuse_unknown_escapes()
                batch = _remove_padding(
                    _decode_utf8(batch), self._header, is_empty_null=not self._options.null_value
                )
                if batch.num_rows:
                    last_field = batch.columns[-1][-1].as_py() or ""
                    yield batch.select(columns)
        except pa.ArrowInvalid as error:
            self._explain_parse_error(error)
        # pyarrow ends an open quote at the end of the file, which would fold all later rows into one field.
        if ("\n" in last_field or "\r" in last_field) and self._count_quotes() % 2:
            raise ValueError(f"the quote before {last_field[:40]!r} is never closed")

    def _parse(self, stream: pa.NativeFile) -> Iterator[pa.RecordBatch]:
        """Return pyarrow's reader, which gives each field as bytes."""
        header, encoding = self._header, self._options.encoding
        if self._escape:
            blocks = double_stray_escapes(self._read_blocks(stream), self._escape)
            stream, encoding = pa.PythonFile(_Utf8Stream(blocks), "r"), "utf-8"
        # Columns are named by their positions, since the real names may repeat.
        names = [str(position) for position in range(len(header.names) + header.num_trailing_fields)]
        null_values = [self._options.null_value or ""]
        if header.has_spaces and self._options.null_value:
            null_values.append(f" {self._options.null_value}")
        return pa.csv.open_csv(
            stream,
            pa.csv.ReadOptions(
                use_threads=False,  # Without threads, errors give the row's number.
                block_size=_BLOCK_BYTES,
                skip_rows=header.num_lines,
                column_names=names,
                encoding=encoding,
            ),
            pa.csv.ParseOptions(
                delimiter=header.delimiter,
                escape_char=self._escape or False,
                newlines_in_values=True,
                invalid_row_handler=self._handle_invalid_row,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.binary()),
                null_values=null_values,
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )

    def _handle_invalid_row(self, row: Any) -> Literal["skip", "error"]:
        if self._invalid_row is None and not is_blank(row.text):
            self._invalid_row = row
        return "skip" if self._invalid_row is None else "error"

    def _explain_parse_error(self, error: pa.ArrowInvalid) -> None:
        """Raise an error that names the cause, unless pyarrow has only refused a header with no rows under it."""
        self._refuse_unknown_escapes()
        if (row := self._invalid_row) is not None:
            raise ValueError(
                f"row {row.number} has {row.actual_columns} columns, not {row.expected_columns}: {row.text[:80]!r}. {HEADER_HINT}"
            ) from None
        if self._has_rows():
            raise ValueError(f"a quote is never closed, or a row is over {_BLOCK_BYTES >> 20} MiB") from error

    def _refuse_unknown_escapes(self) -> None:
        """A backslash before a quote can be read in two ways, so the caller must say which."""
        if not self._may_have_unknown_escapes:
            return
        with self._reopen() as stream:
            if any('\\"' in block for block in self._read_blocks(stream)):
                raise ValueError(_ESCAPE_HINT)
        self._may_have_unknown_escapes = False

    def _count_quotes(self) -> int:
        """Count the file's quotes, without those that are escaped."""
        count = 0
        with self._reopen() as stream:
            for block in double_stray_escapes(self._read_blocks(stream), self._escape):
                if self._escape:
                    block = re.sub(f"{re.escape(self._escape)}.", "", block)
                count += block.count('"')
        return count

    def _has_rows(self) -> bool:
        with self._reopen() as stream, open_text(stream, self._options.encoding) as text:
            return not all(map(is_blank, islice(text, self._header.num_lines, None)))

    def _read_blocks(self, stream: pa.NativeFile) -> Iterator[str]:
        """Yield the text in blocks of whole lines."""
        with open_text(stream, self._options.encoding) as text:
            while block := text.read(_BLOCK_CHARACTERS) + text.readline():
                yield block


class _Utf8Stream(io.RawIOBase):
    """Presents blocks of text to pyarrow as a file."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Return the next block, whatever its size: pyarrow's parser takes any."""
        return next(self._blocks, "").encode()


def _contains_backslash(batch: pa.RecordBatch) -> bool:
    for column in batch.columns:
        _, _, characters = column.buffers()
        if b"\\" in characters.to_pybytes():
            return True
    return False


def _decode_utf8(batch: pa.RecordBatch) -> pa.RecordBatch:
    try:
        columns = [column.cast(pa.string()) for column in batch.columns]
    except pa.ArrowInvalid as error:
        raise UnicodeError from error
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)


def _remove_padding(batch: pa.RecordBatch, header: Header, is_empty_null: bool) -> pa.RecordBatch:
    """Drop what only lays the file out: trailing fields, spaces after delimiters, and blank rows."""
    columns = batch.columns[: len(header.names)]
    for trailing in batch.columns[len(columns) :]:
        values = empty_as_null(trailing).drop_null()
        if len(values):
            raise ValueError(
                f"the value {values[0].as_py()!r} stands in a column that the header does not name"
            )
    if header.has_spaces:
        trimmed = [pc.ascii_ltrim(column, " ") for column in columns[1:]]
        columns[1:] = map(empty_as_null, trimmed) if is_empty_null else trimmed
        if any(pc.any(pc.starts_with(column, ' "')).as_py() for column in batch.columns):
            raise ValueError(
                "a space stands before a quote; save the file without spaces after its separators"
            )
    batch = pa.RecordBatch.from_arrays(columns, batch.schema.names[: len(columns)])
    if not is_empty_null:
        has_content = [pc.or_kleene(column.is_null(), pc.not_equal(column, "")) for column in columns]
        return batch.filter(reduce(pc.or_, has_content))
    if all(column.null_count for column in columns):
        return batch.filter(reduce(pc.or_, map(pc.is_valid, columns)))
    return batch
