"""Reads CSV and lines of text. Every value is read as the text it is."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, reduce
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.csv

from fastpart import _compute as pc
from fastpart.io.options import CsvOptions
from fastpart.io.text_types import empty_as_null

Reopen = Callable[[], AbstractContextManager[pa.NativeFile]]

LINE_COLUMN = "value"  # As in Spark's text source.
HEADER_HINT = (
    "If a title stands above the header, give skip_rows=N; if there is no header, header=False; "
    "for another separator, give delimiter="
)
_ESCAPE_HINT = (
    "a backslash stands before a quote. If it escapes the quote, as Spark writes it, give escape='\\\\'; "
    "if it is part of the value, give escape='\"'"
)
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
    escape = None if options.escape == '"' else options.escape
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
        bare = _quoted(escape).sub("q", first).partition('"')[0].rstrip("\r\n")
        # Of separators that are as frequent, the first is taken. Values, unlike names, often hold the others.
        delimiter = delimiter or (
            "," if "," in bare and not options.header else max(_SEPARATORS, key=bare.count)
        )
        rows = csv.reader(_escaping(chain([first], text), escape), delimiter=delimiter, escapechar=escape)
        try:
            names = next(rows)
        except csv.Error as error:
            raise ValueError(f"its first row is not CSV: {error}") from error
        if not options.header:
            return Header([f"_c{at}" for at in range(len(names))], delimiter, above)
        below = next((line for line in text if not _is_blank(line)), first).rstrip("\r\n")
    spare = 0
    while len(names) > 1 and all(line.endswith(delimiter * (spare + 1)) for line in (bare, below)):
        names, spare = names[:-1], spare + 1
    is_spaced = all(line.count(f"{delimiter} ") >= len(names) - 1 > 0 for line in (bare, below))
    if is_spaced:
        names = [name.lstrip(" ") for name in names]
    return Header(names, delimiter, above + rows.line_num, spare, is_spaced)


@cache
def _quoted(escape: str | None) -> re.Pattern[str]:
    mark = re.escape(escape or "")
    return re.compile(f'"(?:[^"{mark}]++|{mark}.)*+"' if escape else '"[^"]*"', re.DOTALL)


def _escaping(blocks: Iterable[str], escape: str | None) -> Iterator[str]:
    """Double each escape that escapes nothing. Spark's counts only within quotes, where the parsers' counts anywhere."""
    if escape is None:
        yield from blocks
        return
    marks, is_open = re.compile(f'"|{re.escape(escape)}["{re.escape(escape)}]?'), False

    def mended(mark: re.Match[str]) -> str:
        nonlocal is_open
        found = mark[0]
        if is_open and len(found) == 2:
            return found
        is_open ^= found.endswith('"')
        return found.replace(escape, 2 * escape)

    for block in blocks:
        if escape in block:
            block = marks.sub(mended, block)
        else:
            is_open ^= bool(block.count('"') % 2)
        yield block


class _Encoded(io.RawIOBase):
    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Return the next block, whatever its size: pyarrow's parser takes any."""
        return next(self._blocks, "").encode()


def read_csv(
    stream: pa.NativeFile, reopen: Reopen, header: Header, options: CsvOptions, columns: Sequence[int]
) -> Iterator[pa.RecordBatch]:
    """Yield the columns at these positions as text. A row of empty fields is skipped.

    A field that is not quoted is null if it is the ``null_value``, which by default is the empty field.
    """
    escape, encoding = None if options.escape == '"' else options.escape, options.encoding
    positions = [str(at) for at in range(len(header.names) + header.spare)]  # Real names may repeat.
    last_field, odd_rows = "", []
    null_value = options.null_value or ""

    def blocks(source: pa.NativeFile) -> Iterator[str]:
        with _open_text(source, options.encoding) as text:
            yield from iter(lambda: text.read(_BLOCK_BYTES // 8) + text.readline(), "")

    @cache
    def refuse_backslashes() -> None:
        if options.escape is None:
            with reopen() as again:
                if any('\\"' in block for block in blocks(again)):
                    raise ValueError(_ESCAPE_HINT)

    def skip_blank(row: Any) -> str:
        odd_rows.extend([row] * (not _is_blank(row.text)))
        return "error" if odd_rows else "skip"

    if any("\\" in name for name in header.names):
        refuse_backslashes()
    if escape:
        stream, encoding = pa.PythonFile(_Encoded(_escaping(blocks(stream), escape)), "r"), "utf-8"
    try:
        for batch in pa.csv.open_csv(
            stream,
            # Without threads, errors give the row's number.
            pa.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=header.lines,
                column_names=positions,
                encoding=encoding,
            ),
            pa.csv.ParseOptions(
                delimiter=header.delimiter,
                escape_char=escape or False,
                newlines_in_values=True,
                invalid_row_handler=skip_blank,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(positions, pa.binary()),
                null_values=[null_value, f" {null_value}"]
                if header.is_spaced and null_value
                else [null_value],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        ):
            if any(
                b"\\" in column.buffers()[2].to_pybytes()
                for column in batch.columns
                if options.escape is None
            ):
                refuse_backslashes()
            batch = _tidied(_decoded(batch), header, is_empty_null=not null_value)
            if batch.num_rows:
                last_field = batch.columns[-1][-1].as_py() or ""
                yield batch.select(columns)
    except pa.ArrowInvalid as error:
        refuse_backslashes()
        if odd_rows:
            row = odd_rows[0]
            raise ValueError(
                f"row {row.number} has {row.actual_columns} columns, not {row.expected_columns}: {row.text[:80]!r}. {HEADER_HINT}"
            ) from None
        if _has_rows(reopen, options, header):  # pyarrow also refuses a header that stands alone.
            raise ValueError(f"a quote is never closed, or a row is over {_BLOCK_BYTES >> 20} MiB") from error
    # pyarrow ends an open quote at the end of the file, which would fold all later rows into one field.
    if "\n" in last_field or "\r" in last_field:
        with reopen() as again:
            unescaped = (
                re.sub(f"{re.escape(escape)}.", "", block) if escape else block
                for block in _escaping(blocks(again), escape)
            )
            if sum(block.count('"') for block in unescaped) % 2:
                raise ValueError(f"the quote before {last_field[:40]!r} is never closed")


def _decoded(batch: pa.RecordBatch) -> pa.RecordBatch:
    try:
        return pa.RecordBatch.from_arrays(
            [column.cast(pa.string()) for column in batch.columns], batch.schema.names
        )
    except pa.ArrowInvalid as error:
        raise UnicodeError from error


def _tidied(batch: pa.RecordBatch, header: Header, is_empty_null: bool) -> pa.RecordBatch:
    """Drop what only lays the file out: spare fields, spaces after separators, and blank rows."""
    columns = batch.columns[: len(header.names)]
    for spare in batch.columns[len(columns) :]:
        if len(values := empty_as_null(spare).drop_null()):
            raise ValueError(
                f"the value {values[0].as_py()!r} stands in a column that the header does not name"
            )
    if header.is_spaced:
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
