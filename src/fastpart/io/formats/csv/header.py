"""Reads a CSV file's header, and detects its delimiter and layout from the first lines."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice

import pyarrow as pa

from fastpart.io.formats.csv.options import CsvOptions

HEADER_HINT = (
    "If a title stands above the header, give skip_rows=N; if there is no header, header=False; "
    "for another separator, give delimiter="
)
_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER_LINE = re.compile(r"sep=([\t -~])[\r\n]+")


@dataclass(frozen=True)
class Header:
    """What the first lines say of a file.

    Attributes:
        names: The names of the columns.
        delimiter: What separates the fields.
        num_lines: The lines before the first row of values.
        num_trailing_fields: The empty fields after the last named one, where each line ends in delimiters.
        has_spaces: Whether a space follows each delimiter, as in "a, b".
    """

    names: list[str]
    delimiter: str
    num_lines: int
    num_trailing_fields: int = 0
    has_spaces: bool = False


def open_text(stream: pa.NativeFile, encoding: str) -> io.TextIOWrapper:
    """Decode a stream, skipping any UTF-8 byte order mark and leaving line ends as they are."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return io.TextIOWrapper(stream, codec, newline="")


def is_blank(line: str) -> bool:
    return not line.strip(_DELIMITERS + " \r\n")


def escape_character(options: CsvOptions) -> str | None:
    """Return the escape to give a parser. Doubled quotes need none."""
    return None if options.escape == '"' else options.escape


def read_header(stream: pa.NativeFile, options: CsvOptions) -> Header:
    """Read the first row that is not blank. A file without one has no names."""
    escape = escape_character(options)
    with open_text(stream, options.encoding) as text:
        lines = islice(enumerate(text), options.skip_rows, None)
        filled_lines = ((index, line) for index, line in lines if not is_blank(line))
        lines_above, first_line = next(filled_lines, (0, ""))
        if not first_line:
            return Header(names=[], delimiter=",", num_lines=0)
        if "\0" in first_line:
            raise UnicodeError("the header holds zero bytes")
        delimiter = options.delimiter
        if declared := _EXCEL_DELIMITER_LINE.fullmatch(first_line):
            delimiter = delimiter or declared[1]
            lines_above += 1
            first_line = next(text, "")
        unquoted_line = _mask_quoted_fields(first_line, escape)
        delimiter = delimiter or _detect_delimiter(unquoted_line, is_header=options.header)
        escaped_lines = double_stray_escapes(chain([first_line], text), escape)
        rows = csv.reader(escaped_lines, delimiter=delimiter, escapechar=escape)
        try:
            names = next(rows)
        except csv.Error as error:
            raise ValueError(f"its first row is not CSV: {error}") from error
        if not options.header:
            return Header([f"_c{index}" for index in range(len(names))], delimiter, lines_above)
        next_line = next((line for line in text if not is_blank(line)), first_line).rstrip("\r\n")
    return _detect_padding(names, delimiter, lines_above + rows.line_num, (unquoted_line, next_line))


def _mask_quoted_fields(line: str, escape: str | None) -> str:
    """Replace each quoted field by one letter, so that delimiters within it are not counted."""
    return _quoted_field_pattern(escape).sub("q", line).partition('"')[0].rstrip("\r\n")


@cache
def _quoted_field_pattern(escape: str | None) -> re.Pattern[str]:
    if not escape:
        return re.compile('"[^"]*"')
    escaped = re.escape(escape)
    return re.compile(f'"(?:[^"{escaped}]++|{escaped}.)*+"', re.DOTALL)


def _detect_delimiter(line: str, is_header: bool) -> str:
    if not is_header and "," in line:  # Values, unlike names, often hold the other delimiters.
        return ","
    return max(_DELIMITERS, key=line.count)  # On a tie, the first is taken.


def _detect_padding(names: list[str], delimiter: str, num_lines: int, samples: tuple[str, str]) -> Header:
    """Return the header, given the delimiters at the end and the spaces after delimiters that both samples have."""
    num_trailing = 0
    while len(names) > 1 and all(line.endswith(delimiter * (num_trailing + 1)) for line in samples):
        names = names[:-1]
        num_trailing += 1
    has_spaces = len(names) > 1 and all(line.count(f"{delimiter} ") >= len(names) - 1 for line in samples)
    if has_spaces:
        names = [name.lstrip(" ") for name in names]
    return Header(names, delimiter, num_lines, num_trailing, has_spaces)


def double_stray_escapes(blocks: Iterable[str], escape: str | None) -> Iterator[str]:
    """Double each escape that escapes nothing. Spark's counts only within quotes, but the parsers' counts anywhere."""
    if escape is None:
        yield from blocks
        return
    quote_or_escape = re.compile(f'"|{re.escape(escape)}["{re.escape(escape)}]?')
    is_in_quotes = False

    def rewrite(match: re.Match[str]) -> str:
        nonlocal is_in_quotes
        token = match[0]
        if is_in_quotes and len(token) == 2:  # A real escape, with the character that it escapes.
            return token
        if token.endswith('"'):
            is_in_quotes = not is_in_quotes
        return token.replace(escape, 2 * escape)

    for block in blocks:
        if escape in block:
            block = quote_or_escape.sub(rewrite, block)
        elif block.count('"') % 2:
            is_in_quotes = not is_in_quotes
        yield block
