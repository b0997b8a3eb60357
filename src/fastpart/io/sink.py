"""Writes batches as files of any format, of bounded size if need be. Every data file is written through here."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pyarrow as pa

from fastpart._arrow.batches import as_table, cast_rows, estimate_bytes, merge_small_tables, slice_by_bytes
from fastpart._checks import check_choice
from fastpart._runtime.budget import ROW_GROUP_BYTES
from fastpart._runtime.limiter import Reservation
from fastpart._runtime.pipeline import run_ahead
from fastpart._runtime.threads import work_and_fetch
from fastpart._sizes import format_size
from fastpart.errors import FooterError
from fastpart.io.formats.access import format_from_name, suffix_of
from fastpart.io.formats.compression import CODECS_BY_SUFFIX
from fastpart.io.formats.interface import FileFormat, FileWriteOptions, FileWriter, WriteTable
from fastpart.io.formats.job_cache import JobCache
from fastpart.io.formats.parquet.writer import ParquetOptions, ParquetWriter
from fastpart.io.formats.registry import DEFAULT_FORMAT, FORMATS, get_format
from fastpart.io.storage.location import Location

if TYPE_CHECKING:  # It brings Thrift, which most writes do not need, so it is imported where it is used.
    from fastpart.io.formats.parquet.joining import EncodedColumns, FileTemplate, JoinedFile, RowGroupTask

logger = logging.getLogger(__name__)

_MAX_ROW_GROUP_ROWS = 1 << 20
_MIN_OVERLAPPED_BYTES = 1 << 18  # Writing less takes less time than waking a thread to prepare the next rows.
_MIN_ROW_GROUPS_PER_FILE = 4  # Under a limit on the size of files, so that they end close to it.
_FOOTER_BYTES_PER_COLUMN_CHUNK = 400  # An estimate, for keeping to that limit.


class FileSize(NamedTuple):
    num_rows: int
    num_bytes: int


@dataclass(frozen=True)
class PartlyEncodedRows:
    """Batches, with row groups among them that are already encoded. `Sink.write` takes this in place of batches."""

    template: "FileTemplate"
    items: Iterable["pa.RecordBatch | RowGroupTask"]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


@dataclass(frozen=True)
class Sink:
    """How one job's files are written.

    It holds no open file, only the writer that it has prepared for the job's schema, which is dropped on pickling.
    Threads may share it. A failed write leaves it usable, and leaves the unfinished file to whoever created it.

    Attributes:
        threads: How many row groups of one Parquet file are encoded at once. Each takes `row_group_bytes`.
    """

    format: str = DEFAULT_FORMAT
    compression: str = "snappy"
    row_group_bytes: int = ROW_GROUP_BYTES
    max_file_bytes: int | None = None
    parquet: ParquetOptions = ParquetOptions()  # noqa: RUF009
    delimiter: str = ","
    threads: int = 1
    # Copies that are made by `replace` share it.
    _writers: JobCache[FileWriter] = field(default_factory=JobCache, repr=False, compare=False, kw_only=True)

    @classmethod
    def of(cls, format: str, compression: str | None, **settings: Any) -> Self:
        """Check a caller's options."""
        check_choice(format, "format", FORMATS)
        if not get_format(format).is_writable:
            raise ValueError(
                f"{get_format(format).title} is read but not written. End the output's name in .parquet, .arrow "
                "or .csv. Dataset.write also takes format='parquet', which writes Parquet under any name"
            )
        codecs = get_format(format).codecs
        if compression is None:
            compression = codecs[0]
        check_choice(compression, f"the compression of {format} files", codecs)
        return cls(format, compression, **settings)

    @classmethod
    def for_file(cls, file: Location, compression: str | None, **settings: Any) -> Self:
        """Return the sink for one file, in the format that its name gives."""
        format = format_from_name(file.name)
        if format is None:
            raise ValueError(
                f"cannot tell a format from the name {file.name!r}; end it in .parquet, .arrow or .csv"
            )
        if get_format(format).is_text:
            named_codec = CODECS_BY_SUFFIX.get(file.name.rpartition(".")[2], "none")
            if compression not in (None, named_codec):
                raise ValueError(
                    f"a {format} file's name gives its compression, and {file.name!r} does not say {compression}"
                )
            compression = named_codec
        delimiter = "\t" if suffix_of(file.name) == "tsv" else ","
        return cls.of(format, compression, delimiter=delimiter, **settings).limit_to_store(file)

    @property
    def file_format(self) -> FileFormat:
        return get_format(self.format)

    @property
    def extension(self) -> str:
        """The end of the files' names, such as ".parquet" or ".csv.gz"."""
        extension = f".{self.file_format.suffixes[0]}"
        if self.file_format.is_text:
            for suffix, codec in CODECS_BY_SUFFIX.items():
                if codec == self.compression:
                    return f"{extension}.{suffix}"
        return extension

    def limit_to_store(self, target: Location) -> Self:
        """Return a sink whose files are no larger than the target's store can copy."""
        limit = target.store.max_file_bytes
        if limit is None:
            return self
        return replace(self, max_file_bytes=min(self.max_file_bytes or limit, limit))

    def write(
        self, create: Callable[[int], AbstractContextManager[Any]], schema: pa.Schema, batches: Iterable[Any]
    ) -> list[FileSize]:
        """Write at least one file, each to the stream that ``create(number)`` opens."""
        writer = self.prepare_writer(schema)
        with Reservation() as memory:
            if isinstance(batches, PartlyEncodedRows):
                memory.reserve(self.threads * self._max_table_bytes)
                return self._join_row_groups(create, batches.template, self._list_tasks(batches, writer))
            return self._encode(create, schema, writer, self._reserve_buffers(batches, memory))

    def _reserve_buffers(self, batches: Iterable[Any], memory: Reservation) -> Iterator[Any]:
        """Yield the batches, and reserve memory for the row groups that are being encoded and the one that is filled."""
        num_bytes, max_bytes = 0, (self.threads + 1) * self._max_table_bytes
        for batch in batches:
            if num_bytes < max_bytes:
                num_bytes += 2 * estimate_bytes(batch)  # As Arrow's arrays, and as encoded pages.
                memory.reserve(min(num_bytes, max_bytes))
            yield batch

    def _encode(
        self,
        create: Callable[[int], AbstractContextManager[Any]],
        schema: pa.Schema,
        writer: FileWriter,
        batches: Iterable[Any],
    ) -> list[FileSize]:
        has_row_groups = self.file_format.has_row_groups
        inputs = _PeekableIterator(cast_rows(batch, writer.schema) for batch in batches if len(batch))
        tables = self._make_row_groups(inputs, writer) if has_row_groups else self._slice_batches(inputs)
        # The next tables to write. Nothing else refers to them, so each is freed as soon as it is written.
        pending = list(islice(tables, 1)) or [pa.Table.from_batches([], writer.schema)]
        sizes: list[FileSize] = []
        while pending:
            # A writer has more choice of encodings if it knows that it has seen all of the file's rows.
            is_whole_file = False
            if has_row_groups and not inputs.peek(1):
                pending.extend(islice(tables, 2 - len(pending)))
                is_whole_file = len(pending) == 1
            if (
                self.threads > 1
                and not is_whole_file
                and not sizes
                and (template := self.make_template(schema))
            ):
                row_groups = chain((pending.pop(0) for _ in range(len(pending))), tables)
                return self._join_row_groups(create, template, _encode_each(writer, row_groups))
            with create(len(sizes)) as stream:
                with self._compress(stream) as output, writer.open(output, pending, is_whole_file) as write:
                    num_rows = self._fill_file(stream, write, pending, tables, is_whole_file)
                sizes.append(FileSize(num_rows, stream.tell()))
        return sizes

    def write_file(self, file: Location, schema: pa.Schema, batches: Iterable[Any]) -> None:
        """Write one file. It appears whole or not at all."""
        from fastpart.io.commit.single_file import replace_atomically

        def create(number: int) -> AbstractContextManager[pa.NativeFile]:

            if number > 0:
                raise ValueError(
                    f"{file} would pass {format_size(file.store.max_file_bytes or 0)}, the most for one file on a store"
                )
            # The file is published only when the stack exits, once it is known that no second file is needed.
            return nullcontext(stack.enter_context(replace_atomically(file)))

        with ExitStack() as stack:
            self.write(create, schema, batches)

    def make_template(self, schema: pa.Schema) -> "FileTemplate | None":
        """Return what a file of these columns is joined from, or None if it cannot be made of encoded column chunks."""
        writer = self.prepare_writer(schema)
        if not isinstance(writer, ParquetWriter) or not schema:
            return None
        from fastpart.io.formats.parquet.joining import FileTemplate

        try:
            return FileTemplate.of(writer)
        except FooterError as error:
            logger.debug("column chunks cannot be joined: in the footer that pyarrow writes, %s", error)
            return None

    def _list_tasks(self, rows: PartlyEncodedRows, writer: FileWriter) -> Iterator["RowGroupTask"]:
        """Yield the encoded row groups as they are, and make row groups of the batches between them."""
        for are_encoded, items in groupby(rows, callable):
            if are_encoded:
                yield from items
            else:
                inputs = _PeekableIterator(cast_rows(batch, writer.schema) for batch in items if len(batch))
                yield from _encode_each(writer, self._make_row_groups(inputs, writer))

    def _join_row_groups(
        self,
        create: Callable[[int], AbstractContextManager[Any]],
        template: "FileTemplate",
        tasks: Iterable["RowGroupTask"],
    ) -> list[FileSize]:
        """Run the tasks on `threads` threads, and write their row groups in order."""
        from fastpart.io.formats.parquet.joining import JoinedFile

        logger.debug("joining row groups that are encoded or copied, %d at a time", self.threads)
        sizes: list[FileSize] = []
        with closing(run_ahead(tasks, self.threads)) as results:
            row_groups = chain.from_iterable(results)
            parts = next(row_groups, None)
            while parts or not sizes:
                with create(len(sizes)) as stream:
                    file = JoinedFile(stream, template)
                    while parts and (not file.num_rows or self._has_room(stream, file, parts)):
                        file.add_row_group(*parts)
                        parts = None  # So that its bytes are freed before the next row group is read.
                        parts = next(row_groups, None)
                    file.finish()
                    sizes.append(FileSize(file.num_rows, stream.tell()))
        return sizes

    def _has_room(self, stream: pa.NativeFile, file: "JoinedFile", parts: Sequence["EncodedColumns"]) -> bool:
        if not self.max_file_bytes:
            return True
        num_chunks = file.num_chunks + sum(len(part.chunks) for part in parts)
        added_bytes = sum(part.num_bytes for part in parts) + num_chunks * _FOOTER_BYTES_PER_COLUMN_CHUNK
        return stream.tell() + added_bytes + file.reserved_bytes <= self.max_file_bytes

    def prepare_writer(self, schema: pa.Schema) -> FileWriter:
        """Return the writer for a schema. All of a job's files have the same one, so it is made once."""
        options = FileWriteOptions(self.compression, self.row_group_bytes, self.delimiter, self.parquet)
        key = id(schema), self.format, options
        writer = self._writers.get(key)
        if writer is None:
            logger.debug(
                "writing %s files with compression %s, in parts of up to %d bytes",
                self.format,
                self.compression,
                self._max_table_bytes,
            )
            writer = self.file_format.make_writer(schema, options)
            self._writers.add(key, writer, keep_alive=schema)
        return writer

    @property
    def _max_table_bytes(self) -> int:
        """The most that is written at once."""
        if not self.max_file_bytes:
            return self.row_group_bytes
        return min(self.row_group_bytes, self.max_file_bytes // _MIN_ROW_GROUPS_PER_FILE)

    def _slice_batches(self, inputs: "_PeekableIterator") -> Iterator[pa.Table]:
        for batch in inputs:
            for part, _ in slice_by_bytes(batch, self._max_table_bytes):
                yield as_table(part)

    def _make_row_groups(self, inputs: "_PeekableIterator", writer: FileWriter) -> Iterator[pa.Table]:
        max_bytes = self._max_table_bytes

        def fits_one_group(batch: Any) -> bool:
            return len(batch) <= _MAX_ROW_GROUP_ROWS and batch.get_total_buffer_size() <= max_bytes

        row_groups: Iterable[pa.Table]
        # Most files are one small batch, whose size need not be estimated closely.
        if all(map(fits_one_group, inputs.peek(1))) and len(inputs.peek(2)) == 1:
            row_groups = map(as_table, inputs)
        else:
            row_groups = merge_small_tables(inputs, max_bytes, max_rows=_MAX_ROW_GROUP_ROWS, split_large=True)
        return map(writer.prepare_row_group, row_groups)

    def _compress(self, stream: pa.NativeFile) -> AbstractContextManager[pa.NativeFile]:
        """Text files are compressed as a whole. Other formats compress within the file."""
        if self.compression != "none" and self.file_format.is_text:
            return pa.CompressedOutputStream(wrap_without_closing(stream), self.compression)
        return nullcontext(stream)

    def _fill_file(
        self,
        stream: pa.NativeFile,
        write: WriteTable,
        pending: list[pa.Table],
        tables: Iterator[pa.Table],
        is_whole_file: bool,
    ) -> int:
        """Write the pending tables and then the others, until the file is full or all are written. Return its rows."""
        num_rows = footer_bytes = 0
        while pending:
            table_bytes = 0 if is_whole_file else estimate_bytes(pending[0])
            footer_bytes += _FOOTER_BYTES_PER_COLUMN_CHUNK * pending[0].num_columns
            if (
                num_rows
                and self.max_file_bytes
                and stream.tell() + table_bytes + footer_bytes > self.max_file_bytes
            ):
                break
            num_rows += pending[0].num_rows
            if table_bytes > _MIN_OVERLAPPED_BYTES and len(pending) == 1:
                work_and_fetch(write, pending, tables, is_serial=True)
            else:
                write(pending.pop(0))
                if not pending:
                    pending.extend(islice(tables, 1))
        return num_rows


def _encode_each(writer: FileWriter, tables: Iterable[pa.Table]) -> Iterator["RowGroupTask"]:
    from fastpart.io.formats.parquet.joining import encode_row_groups

    return map(lambda table: partial(encode_row_groups, writer, table), tables)  # noqa: C417


class _PeekableIterator:
    """Holds the items of an iterator that have been looked at but not yet taken."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._peeked: list[Any] = []

    def peek(self, count: int) -> list[Any]:
        """Return the next items, or as many as there are, without taking them."""
        self._peeked += islice(self._items, max(count - len(self._peeked), 0))
        return self._peeked[:count]

    def __iter__(self) -> Iterator[Any]:
        while self.peek(1):
            yield self._peeked.pop(0)


def wrap_without_closing(stream: Any) -> pa.NativeFile:
    """Wrap a stream so that it counts what is written, and stays open when the wrapper is closed."""
    return pa.PythonFile(
        SimpleNamespace(write=stream.write, flush=stream.flush, close=lambda: None, closed=False), "w"
    )


def write_file(
    file: Location, schema: pa.Schema, batches: Iterable[Any], compression: str | None = None, **settings: Any
) -> None:
    """Write one file in the format that its name gives. It appears whole or not at all."""
    Sink.for_file(file, compression, **settings).write_file(file, schema, batches)
