"""The one way out: batches become Parquet, Arrow IPC, CSV or text files, of bounded size if need be."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from types import SimpleNamespace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastpart._checks import check_choice
from fastpart._kernels.threads import work_and_fetch
from fastpart._sizes import format_size
from fastpart.io import delimited
from fastpart.io.batches import as_table, cut, gather, recast, weigh
from fastpart.io.budget import ROW_GROUP_BYTES
from fastpart.io.formats import COMPRESSIONS, format_from_name, suffix_of
from fastpart.io.options import EXTENSIONS, FORMATS
from fastpart.io.paths import Location
from fastpart.io.single import whole_file
from fastpart.io.stores import MOST_OBJECT_BYTES
from fastpart.keys.names import SortColumn
from fastpart.keys.types import decoded_form, map_type

Write = Callable[[pa.Table], object]

# Each format's default comes first.
CODECS = {
    "parquet": ("snappy", "zstd", "gzip", "none"),
    "arrow": ("none", "zstd", "lz4"),
    **dict.fromkeys(["csv", "text"], ("none", *COMPRESSIONS.values())),
}
_ROW_GROUP_ROWS = 1 << 20
_FEW_ROWS, _SAMPLE_ROWS = 32, 4096
_SHARED_BYTES = 1 << 18  # Less is written sooner than another thread wakes.
# Under a cap, a row group is this share of it, so that files end close to it.
_GROUPS_PER_CAP = 4
_FOOTER_BYTES_PER_CHUNK = 400
# Spark trusts this copy of a schema over the real one, so a stale one would hide columns from it.
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


@dataclass(frozen=True)
class Sink:
    """How files are written. It pickles, and holds nothing open."""

    format: str = "parquet"
    compression: str = "snappy"
    row_group_bytes: int = ROW_GROUP_BYTES
    max_file_bytes: int | None = None
    sorted_by: tuple[SortColumn, ...] = ()  # What the footer declares.
    keeps_arrow_types: bool = True  # Or else every reader sees the types that Spark sees.
    as_int96: bool = False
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
        cap = min(self.max_file_bytes or MOST_OBJECT_BYTES, MOST_OBJECT_BYTES)
        return replace(self, max_file_bytes=cap) if target.is_on_store else self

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
        schema = self._written_schema(schema)
        rest = self._units(schema, batches)
        held = list(islice(rest, 1)) or [pa.Table.from_batches([], schema)]
        written: list[tuple[int, int]] = []
        while held:
            with create(len(written)) as stream:
                rows = footer = 0
                with self._encoder(stream, schema, held[0].slice(0, _SAMPLE_ROWS)) as write:
                    while held:
                        size = weigh(held[0])
                        footer += _FOOTER_BYTES_PER_CHUNK * len(schema)
                        if (
                            rows
                            and self.max_file_bytes
                            and stream.tell() + size + footer > self.max_file_bytes
                        ):
                            break
                        rows += held[0].num_rows
                        if size > _SHARED_BYTES:
                            work_and_fetch(write, held, rest)
                        else:
                            write(held.pop())
                            held.extend(islice(rest, 1))
                written.append((rows, stream.tell()))
        return written

    def _written_schema(self, schema: pa.Schema) -> pa.Schema:
        def writable(kind: pa.DataType) -> pa.DataType:
            # An IPC file allows one dictionary a column, and each slice of a view would write the text of all.
            return kind if self.format == "parquet" and pa.types.is_dictionary(kind) else decoded_form(kind)

        if self.format in ("csv", "text"):
            return schema
        metadata = {key: value for key, value in (schema.metadata or {}).items() if key != _SPARK_SCHEMA}
        return pa.schema([field.with_type(map_type(field.type, writable)) for field in schema], metadata)

    def _units(self, schema: pa.Schema, batches: Iterable[Any]) -> Iterator[pa.Table]:
        """Yield what is written in one go: for Parquet, row groups."""
        size = min(self.row_group_bytes, (self.max_file_bytes or 1 << 62) // _GROUPS_PER_CAP)
        parts = (part for batch in batches if len(batch) for part, _ in cut(recast(batch, schema), size))
        return (
            gather(parts, size, max_rows=_ROW_GROUP_ROWS)
            if self.format == "parquet"
            else map(as_table, parts)
        )

    @contextmanager
    def _encoder(self, stream: pa.NativeFile, schema: pa.Schema, sample: pa.Table) -> Iterator[Write]:
        codec = None if self.compression == "none" else self.compression
        with ExitStack() as stack:
            if self.format == "parquet":
                options = self._parquet_options(schema, sample)
                del sample
                writer = stack.enter_context(pq.ParquetWriter(stream, schema, **options))
                yield lambda table: writer.write_table(_without_null_entries(table))
            elif self.format == "arrow":
                ipc = pa.ipc.IpcWriteOptions(compression=codec)
                yield stack.enter_context(pa.ipc.new_file(stream, schema, options=ipc)).write_table
            else:
                if codec:
                    stream = stack.enter_context(pa.CompressedOutputStream(borrowed(stream), codec))
                yield delimited.text_writer(stream, schema, self.delimiter if self.format == "csv" else None)

    def _parquet_options(self, schema: pa.Schema, sample: pa.Table) -> dict[str, Any]:
        flat = takewhile(lambda by: not schema.field(by.name).type.num_fields, self.sorted_by)
        leaves = [(by, pq.SortingColumn.from_ordering(schema, [by.name])[0].column_index) for by in flat]
        is_nested = any(field.type.num_fields for field in schema)
        return {
            "compression": self.compression,
            # Dictionaries are slow to build, so only columns that repeat get one.
            "use_dictionary": is_nested
            or [name for name, column in zip(schema.names, sample.columns, strict=True) if _repeats(column)],
            "write_page_checksum": True,
            "store_schema": self.keeps_arrow_types,
            "store_decimal_as_integer": True,
            "use_deprecated_int96_timestamps": self.as_int96,
            "sorting_columns": [
                pq.SortingColumn(at, by.descending, by.descending == by.flips_nulls) for by, at in leaves
            ]
            or None,
        }


def borrowed(stream: Any) -> pa.NativeFile:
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
                f"{file} would pass {format_size(MOST_OBJECT_BYTES)}, the most for one file on a store"
            )
        return stack.enter_context(whole_file(file))

    with ExitStack() as stack:
        sink.fitting(file).write(lambda number: nullcontext(create(number)), schema, batches)


def _without_null_entries(table: pa.Table) -> pa.Table:
    """Parquet's writer refuses a dictionary that holds a null."""

    def mended(chunk: pa.DictionaryArray) -> pa.Array:
        entries = chunk.dictionary.drop_null()
        codes = pc.index_in(chunk.dictionary, entries).take(chunk.indices).cast(chunk.type.index_type)
        return pa.DictionaryArray.from_arrays(codes, entries, ordered=chunk.type.ordered)

    for at, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type) and any(
            each.dictionary.null_count for each in table[at].chunks
        ):
            table = table.set_column(at, field, pa.chunked_array(map(mended, table[at].chunks), field.type))
    return table


def _repeats(column: pa.ChunkedArray) -> bool:
    try:
        return len(column) > _FEW_ROWS and len(pc.unique(column)) < 0.9 * (len(column) - column.null_count)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return True
