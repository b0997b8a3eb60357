"""JSON Lines as a `FileFormat`. Any line may add a field or widen a type, so a file is read through for its schema."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, NoReturn

import pyarrow as pa

from fastpart._runtime.limiter import Reservation
from fastpart._runtime.pipeline import run_ahead
from fastpart._runtime.threads import spare_threads
from fastpart.io.formats.compression import TEXT_CODECS, decompress
from fastpart.io.formats.interface import FileFormat, FileMetadata, MetadataRequest, OpenedFile, ReadRequest
from fastpart.io.formats.json_lines.bad_lines import PARSE_ERRORS, explain_bad_block
from fastpart.io.formats.json_lines.parsing import Block, Piece, parse_lines, read_blocks
from fastpart.io.formats.json_lines.schemas import (
    NO_FIELDS,
    add_fields,
    arrange_as_spark,
    conform,
    count_fields,
    to_schema,
    with_strings_for_nulls,
)
from fastpart.io.formats.kept_rows import KeptRows

# An array is recognised too, so that it gets its own message and is not read as CSV.
_FIRST_BYTES = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*["}]')
_MAX_BYTES_AHEAD = 16 << 20  # The rows of a block take more only if most of their fields are missing.
_BYTES_PER_THREAD = 48 << 20  # A block's text, the parser's buffers, and the rows.
_MAX_SMALL_FILE_BYTES = 512 << 10  # Even if compressed, such a file is seldom more than one block.


class _Contents(NamedTuple):
    """What reading a file through has shown."""

    fields: pa.StructType
    num_rows: int
    blocks: KeptRows


class JsonLinesFormat(FileFormat):
    name = "json"
    title = "JSON Lines"
    suffixes = ("json", "jsonl", "ndjson")
    codecs = TEXT_CODECS
    is_text = True
    is_writable = False
    is_read_for_schema = True

    def recognises(self, first_bytes: bytes) -> bool:
        return bool(_FIRST_BYTES.match(first_bytes))

    def read_metadata(self, stream: pa.NativeFile, request: MetadataRequest) -> FileMetadata:
        fields, num_rows, parsed = NO_FIELDS, 0, KeptRows(request.kept_rows)
        with closing(_parse_file(stream, request)) as blocks:
            for rows, fields in blocks:  # noqa: B007
                num_rows += len(rows)
                parsed.add(rows)
        return FileMetadata(to_schema(fields), request.stamp, header=_Contents(fields, num_rows, parsed))

    def share_schema(self, files: list[OpenedFile]) -> list[OpenedFile]:
        """Spark infers one schema from the lines of all the files, as if they were one."""
        fields = NO_FIELDS
        for file in files:
            try:
                merged = add_fields(fields, file.metadata.header.fields)
                if merged != fields:
                    arrange_as_spark(merged)
            except ValueError as error:
                others = " with the files before it" if fields.num_fields else ""
                raise ValueError(f"cannot read {file.location} as {self.title}{others}: {error}") from None
            fields = merged
        schema = to_schema(arrange_as_spark(fields) or NO_FIELDS)
        shared = []
        for file in files:
            if file.metadata.header.num_rows:
                if not schema:
                    raise ValueError(
                        f"cannot read {file.location} as {self.title}: its objects are all empty"
                    )
                file = file._replace(metadata=replace(file.metadata, schema=schema))
            shared.append(file)
        return shared

    def choose_default_types(self, schema: pa.Schema) -> dict[str, pa.DataType]:
        """Spark makes a string of a field that is always null."""
        types = {field.name: with_strings_for_nulls(field.type) for field in schema}
        return {field.name: types[field.name] for field in schema if types[field.name] != field.type}

    def read_batches(self, stream: pa.NativeFile, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        wanted = pa.struct([request.metadata.schema.field(position) for position in request.columns])
        blocks = request.metadata.header.blocks
        if not blocks.is_complete:
            blocks = (rows for rows, _ in _parse_file(stream, request))
        # A field that the lines lack takes no text, but 8 bytes in each row of a batch.
        max_rows = max(request.budget.batch_bytes // (8 * count_fields(wanted)), 1)
        for rows in blocks:
            for start in range(0, len(rows), max_rows):
                part = rows if len(rows) <= max_rows else pa.concat_arrays([rows.slice(start, max_rows)])
                yield pa.RecordBatch.from_struct_array(conform(part, wanted))


def _parse_file(
    stream: pa.NativeFile, request: MetadataRequest | ReadRequest
) -> Generator[tuple[pa.StructArray, pa.StructType], None, None]:
    """Yield the rows piece by piece, with the fields of all the pieces so far."""
    fields = NO_FIELDS
    # Each task is given the fields that are known by the time it is made.
    tasks = (partial(_parse_ahead, block, fields) for block in read_blocks(_open_text(stream, request)))
    threads = spare_threads() if stream.size() > _MAX_SMALL_FILE_BYTES else 1
    with Reservation() as memory, closing(run_ahead(tasks, threads)) as parsed:
        memory.reserve((threads - 1) * _BYTES_PER_THREAD)  # The task's own thread is counted already.
        for block, first_pieces in parsed:
            rest = block.text[sum(piece.text_bytes for piece in first_pieces) :]
            start = 0
            try:
                for rows, text_bytes in chain(first_pieces, parse_lines(rest, fields)):
                    fields = add_fields(fields, rows.type)
                    start += text_bytes
                    yield rows, fields
            except PARSE_ERRORS:
                _refuse(Block(block.text[start:], block.offset + start), fields, request)


def _open_text(stream: pa.NativeFile, request: MetadataRequest | ReadRequest) -> pa.NativeFile:
    return pa.transcoding_input_stream(decompress(request.file, stream, 0), request.csv.encoding, "utf-8")


def _parse_ahead(block: Block, known_fields: pa.StructType) -> tuple[Block, list[Piece]]:
    """Parse a block up to its first error or `_MAX_BYTES_AHEAD`. The caller parses any rest, and meets the error."""
    pieces, num_bytes = [], 0
    with suppress(*PARSE_ERRORS):
        for piece in parse_lines(block.text, known_fields):
            pieces.append(piece)
            num_bytes += piece.rows.get_total_buffer_size()
            if num_bytes > _MAX_BYTES_AHEAD:
                break
    return block, pieces


def _refuse(block: Block, earlier_fields: pa.StructType, request: MetadataRequest | ReadRequest) -> NoReturn:
    """Lines are counted only now, by reading the file again, so that a good file does not pay for it."""
    lines_before = 0
    with request.file.open() as stream:
        for earlier in read_blocks(_open_text(stream, request)):
            if earlier.offset >= block.offset:
                break
            lines_before += earlier.text.count(b"\n", 0, block.offset - earlier.offset)
    raise ValueError(explain_bad_block(block.text, earlier_fields, lines_before)) from None


FORMAT = JsonLinesFormat()
