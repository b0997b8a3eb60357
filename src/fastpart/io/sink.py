"""The one way out: batches become Parquet, Arrow IPC, CSV or text files, of bounded size if need be."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from types import SimpleNamespace
from typing import Any, Self

import pyarrow as pa

from fastpart._arrow.batches import as_table, cast_rows, estimate_bytes, merge_small_tables, slice_by_bytes
from fastpart._arrow.metadata import drop_stale_metadata
from fastpart._checks import check_choice
from fastpart._runtime.budget import ROW_GROUP_BYTES
from fastpart._runtime.threads import work_and_fetch
from fastpart._sizes import format_size
from fastpart.io.commit.single_file import whole_file
from fastpart.io.formats.base import COMPRESSIONS, format_from_name, suffix_of
from fastpart.io.formats.csv.writer import text_writer
from fastpart.io.formats.parquet.writer import ParquetFiles, ParquetOptions
from fastpart.io.options import EXTENSIONS, FORMATS
from fastpart.io.storage.location import Location
from fastpart.keys.types import decoded_form, map_type

Write = Callable[[pa.Table], object]

# Each format's default comes first.
CODECS = {
    "parquet": ("snappy", "zstd", "gzip", "none"),
    "arrow": ("none", "zstd", "lz4"),
    **dict.fromkeys(["csv", "text"], ("none", *COMPRESSIONS.values())),
}
_ROW_GROUP_ROWS = 1 << 20
_SHARED_BYTES = 1 << 18  # Less is written sooner than another thread wakes.
# Under a cap, a row group is this share of it, so that files end close to it.
_GROUPS_PER_CAP = 4
_FOOTER_BYTES_PER_CHUNK = 400
_last_job: tuple[pa.Schema, "Sink", pa.Schema, ParquetFiles | None] | None = None


@dataclass(frozen=True)
class Sink:
    """How files are written. It pickles, and holds nothing open."""

    format: str = "parquet"
    compression: str = "snappy"
    row_group_bytes: int = ROW_GROUP_BYTES
    max_file_bytes: int | None = None
    parquet: ParquetOptions = ParquetOptions()  # noqa: RUF009
    delimiter: str = ","

    @classmethod
    def of(cls, format: str, compression: str | None, **settings: Any) -> Self:
        """Check a caller's options."""
        check_choice(format, "format", FORMATS)
        compression = CODECS[format][0] if compression is None else compression
        check_choice(compression, f"the compression of {format} files", CODECS[format])
        return cls(format, compression, **settings)

    def fitting(self, target: Location) -> Self:
        """Keep files to what the target's store can copy."""
        if (limit := target.store.max_file_bytes) is None:
            return self
        return replace(self, max_file_bytes=min(self.max_file_bytes or limit, limit))

    @property
    def extension(self) -> str:
        endings = {
            codec: f".{ending}" for ending, codec in COMPRESSIONS.items() if self.format in ("csv", "text")
        }
        return EXTENSIONS[self.format] + endings.get(self.compression, "")

    def write(
        self, create: Callable[[int], AbstractContextManager[Any]], schema: pa.Schema, batches: Iterable[Any]
    ) -> list[tuple[int, int]]:
        """Write at least one file, to the stream that ``create(number)`` opens. Return each one's rows and bytes."""
        schema, parquet = self._prepared(schema)
        parts = _Ahead(cast_rows(batch, schema) for batch in batches if len(batch))
        rest = self._units(parts, parquet)
        held = list(islice(rest, 1)) or [pa.Table.from_batches([], schema)]
        written: list[tuple[int, int]] = []
        while held:
            # Parquet's options depend on whether the first rows are all.
            if is_all := parquet is not None and not parts.peek(1):
                held.extend(islice(rest, 2 - len(held)))
                is_all = len(held) == 1
            with create(len(written)) as stream:
                rows = footer = 0
                with (
                    parquet.writer(stream, held, is_all)
                    if parquet
                    else self._encoder(stream, schema) as write
                ):
                    while held:
                        size = estimate_bytes(held[0]) if self.max_file_bytes or not is_all else 0
                        footer += _FOOTER_BYTES_PER_CHUNK * len(schema)
                        if (
                            rows
                            and self.max_file_bytes
                            and stream.tell() + size + footer > self.max_file_bytes
                        ):
                            break
                        rows += held[0].num_rows
                        if size > _SHARED_BYTES and len(held) == 1:
                            work_and_fetch(write, held, rest, is_serial=True)
                        else:
                            write(held.pop(0))
                            held.extend(islice(rest, 1 - len(held)))
                written.append((rows, stream.tell()))
        return written

    def _prepared(self, schema: pa.Schema) -> tuple[pa.Schema, ParquetFiles | None]:
        """Return the schema that is written. A job's files all have one, so the last answer is kept."""
        global _last_job
        last = _last_job
        if last is None or last[0] is not schema or last[1] != self:
            written = self._writable(schema)
            parquet = (
                ParquetFiles(written, self.compression, self.parquet, self.row_group_bytes)
                if self.format == "parquet"
                else None
            )
            last = _last_job = schema, self, written, parquet
        return last[2:]

    def _writable(self, schema: pa.Schema) -> pa.Schema:
        def writable(kind: pa.DataType) -> pa.DataType:
            # An IPC file allows one dictionary a column, and each slice of a view would write the text of all.
            return kind if self.format == "parquet" and pa.types.is_dictionary(kind) else decoded_form(kind)

        def roomy(kind: pa.DataType) -> pa.DataType:
            """Batches may each bring their own members, more in all than narrow codes can tell apart."""
            is_narrow = pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32
            return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if is_narrow else writable(kind)

        if self.format in ("csv", "text"):
            return schema
        # Polars' metadata lists an Enum's members, and goes with the width of its codes.
        fields = [
            each.with_type(
                map_type(
                    each.type, writable if _has_polars_metadata(each) or self.format != "parquet" else roomy
                )
            )
            for each in schema
        ]
        return drop_stale_metadata(pa.schema(fields, schema.metadata))

    def _units(self, parts: "_Ahead", parquet: ParquetFiles | None) -> Iterator[pa.Table]:
        """Yield what is written in one go: for Parquet, row groups."""
        size = min(self.row_group_bytes, (self.max_file_bytes or 1 << 62) // _GROUPS_PER_CAP)
        if not parquet:
            yield from (as_table(piece) for part in parts for piece, _ in slice_by_bytes(part, size))
            return
        # Most files are one small batch, which need not be weighed.
        is_small = any(
            len(first) <= _ROW_GROUP_ROWS and first.get_total_buffer_size() <= size for first in parts.peek(1)
        )
        is_one = is_small and len(parts.peek(2)) == 1
        groups = (
            map(as_table, parts)
            if is_one
            else merge_small_tables(parts, size, max_rows=_ROW_GROUP_ROWS, cuts=True)
        )
        yield from map(parquet.tidied, groups)

    @contextmanager
    def _encoder(self, stream: pa.NativeFile, schema: pa.Schema) -> Iterator[Write]:
        codec = None if self.compression == "none" else self.compression
        with ExitStack() as stack:
            if self.format == "arrow":
                ipc = pa.ipc.IpcWriteOptions(compression=codec)
                yield stack.enter_context(pa.ipc.new_file(stream, schema, options=ipc)).write_table
            else:
                if codec:
                    stream = stack.enter_context(
                        pa.CompressedOutputStream(wrap_without_closing(stream), codec)
                    )
                yield text_writer(stream, schema, self.delimiter if self.format == "csv" else None)


def _has_polars_metadata(field: pa.Field) -> bool:
    return any(key.startswith(b"_PL_") for key in field.metadata or ()) or any(
        _has_polars_metadata(field.type.field(at)) for at in range(field.type.num_fields)
    )


class _Ahead:
    """An iterator that can show what is to come."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items, self._next = items, list[Any]()

    def peek(self, count: int) -> list[Any]:
        self._next += islice(self._items, max(count - len(self._next), 0))
        return self._next[:count]

    def __iter__(self) -> Iterator[Any]:
        while self.peek(1):
            yield self._next.pop(0)


def wrap_without_closing(stream: Any) -> pa.NativeFile:
    """Wrap a stream so that it counts what is written, and stays open when the wrapper is closed."""
    return pa.PythonFile(
        SimpleNamespace(write=stream.write, flush=stream.flush, close=lambda: None, closed=False), "w"
    )


def write_file(
    file: Location, schema: pa.Schema, batches: Iterable[Any], compression: str | None = None, **settings: Any
) -> None:
    """Write one file in the format that its name gives. It appears whole or not at all."""
    if (format := format_from_name(file.name)) is None:
        raise ValueError(
            f"cannot tell a format from the name {file.name!r}; end it in .parquet, .arrow or .csv"
        )
    if format in ("csv", "text"):
        named = COMPRESSIONS.get(file.name.rpartition(".")[2], "none")
        if compression not in (None, named):
            raise ValueError(
                f"a {format} file's name gives its compression, and {file.name!r} does not say {compression}"
            )
        compression = named
    sink = Sink.of(format, compression, delimiter="\t" if suffix_of(file.name) == "tsv" else ",", **settings)

    def create(number: int) -> pa.NativeFile:
        if number:
            raise ValueError(
                f"{file} would pass {format_size(file.store.max_file_bytes or 0)}, the most for one file on a store"
            )
        return stack.enter_context(whole_file(file))

    with ExitStack() as stack:
        sink.fitting(file).write(lambda number: nullcontext(create(number)), schema, batches)
