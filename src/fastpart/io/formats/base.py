"""Tells a file's format, and reads its schema and its batches."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import slice_by_bytes
from fastpart._arrow.metadata import PANDAS
from fastpart._runtime.budget import Budget
from fastpart.errors import FileChangedError
from fastpart.io.formats.csv import reader as delimited
from fastpart.io.formats.parquet.logical_types import Meaning, read_meaning
from fastpart.io.formats.parquet.reader import Coded, column_spans, group_sizes, open_parquet, read_parquet
from fastpart.io.options import CsvOptions
from fastpart.io.storage.fetch import Span, open_unchanged, stamp_of
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp

_SUFFIXES = {
    **dict.fromkeys(["parquet", "parq", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "arrows", "feather", "ipc"], "arrow"),
    **dict.fromkeys(["csv", "tsv"], "csv"),
    **dict.fromkeys(["txt", "text", "log"], "text"),
}
COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_IPC_FILE_MAGIC = b"ARROW1"
_MAGIC = {b"PAR1": "parquet", _IPC_FILE_MAGIC: "arrow", b"\xff\xff\xff\xff": "arrow"}
_UNREAD_SUFFIXES = {"avro", "json", "jsonl", "ndjson", "ods", "orc", "xls", "xlsx", "xz", "zip"}

_LOCAL_BUFFER_BYTES = 2 << 20  # For all columns together.
# The middle part keeps an append from replacing the files that are there.
DATASET_FILE = re.compile(r"part-[0-9]{5,}-[0-9a-f]{12}(x[0-9]+)?(\.[a-z0-9]+)+")
_PLAIN = Meaning()
_described_lately: deque[tuple[Any, str, Any]] = deque(maxlen=4)
_TAIL_BYTES = 64 << 10  # What pyarrow first reads of a Parquet file.


@dataclass(frozen=True)
class FileMetadata:
    """What a file says of itself without being read through."""

    schema: pa.Schema
    stamp: Stamp | None
    header: delimited.Header | None = None
    meaning: Meaning = _PLAIN
    stored: tuple[str, ...] | None = (
        None  # The columns as they lie in the file, where those are not the schema's.
    )
    row_groups: tuple[tuple[int, int], ...] | None = None  # Rows and stored bytes of each; Parquet only.
    # For fetching a remote Parquet file: its `column_spans`, and where its footer lies.
    spans: NDArray[np.int64] | None = None
    tail: Span = (0, 0)
    footer: Any = None  # Kept only for a file that is about to be read, since it can be large.


UNOPENED = FileMetadata(pa.schema([]), None)


def suffix_of(name: str) -> str:
    """Return the extension that names the format: "csv" for "a.CSV.gz"."""
    suffixes = [part for part in name.lower().split(".")[1:] if part not in COMPRESSIONS]
    return suffixes[-1] if suffixes else ""


def format_from_name(name: str) -> str | None:
    """Return the format that a file name promises, if any."""
    return _SUFFIXES.get(suffix_of(name))


def detect_format(file: Location) -> str:
    """Go by the name, else by the first bytes. What is neither Parquet nor Arrow is taken as CSV."""
    if named := format_from_name(file.name):
        return named
    if suffix_of(file.name) in _UNREAD_SUFFIXES:
        raise ValueError(f"cannot read {file}: the formats are Parquet, Arrow IPC, CSV and lines of text")
    with file.open() as stream:
        start = stream.read(8)
    return next((format for magic, format in _MAGIC.items() if start.startswith(magic)), "csv")


@contextmanager
def translate_read_errors(file: Location, format: str, csv: CsvOptions) -> Iterator[None]:
    """Give whatever goes wrong with a file's contents one shape, which names the file."""
    try:
        yield
    except (ValueError, OSError, pa.ArrowException) as error:
        if isinstance(error, MemoryError | FileChangedError):
            raise
        if isinstance(error, FileNotFoundError) or (isinstance(error, OSError) and not file.is_file()):
            raise FileChangedError(
                f"{file} has changed or gone since it was listed; open its table again"
            ) from None
        if getattr(error, "errno", None):
            raise
        if isinstance(error, UnicodeError) and format in ("csv", "text"):
            cause = f"it is not {csv.encoding} text. Give its encoding=, such as cp1252 or utf-16"
        else:
            cause = str(error).strip()
        shown = {"parquet": "Parquet", "arrow": "Arrow IPC", "csv": "CSV"}.get(format, format)
        raise ValueError(f"cannot read {file} as {shown}: {cause}") from error


def inspect_file(file: Location, format: str, csv: CsvOptions, keeps_footer: bool = False) -> FileMetadata:
    with translate_read_errors(file, format, csv), file.open() as stream:
        stamp = stamp_of(file, stream)
        if not stream.size() and format in ("parquet", "arrow"):
            raise ValueError("it is empty")
        if format == "text":
            return FileMetadata(pa.schema({delimited.LINE_COLUMN: pa.string()}), stamp)
        if format == "csv":
            header = delimited.read_header(_decompressed(file, stream, _TAIL_BYTES), _dialect(file, csv))
            return FileMetadata(pa.schema((name, pa.string()) for name in header.names), stamp, header)
        if format == "arrow":
            return FileMetadata(_open_ipc(stream).schema, stamp)
        parquet = open_parquet(stream)
        sizes = group_sizes(parquet.metadata, stream.size() if keeps_footer else None)
        schema, meaning, stored = _described(parquet)
        footer = parquet.metadata if keeps_footer else None
        contents = FileMetadata(
            schema,
            stamp,
            None,
            meaning,
            stored,
            sizes,
            footer=footer,
        )
        if not file.store.has_latency or not parquet.metadata.num_columns:
            return contents
        tail = max(stream.size() - max(parquet.metadata.serialized_size + 8, _TAIL_BYTES), 0), stream.size()
        return replace(contents, spans=column_spans(parquet), tail=tail)


def _described(parquet: Any) -> tuple[pa.Schema, Meaning, tuple[str, ...]]:
    """A table's files nearly all say the same, so the last few answers are kept. pandas' index depends on the rows too."""
    notes = parquet.metadata.metadata or {}
    text = repr(parquet.schema).partition("\n")[2]  # Unlike equality, it shows the fields' ids.
    for old_notes, old_text, found in list(_described_lately):
        if text == old_text and notes == old_notes:
            return found
    found = (*read_meaning(parquet), tuple(parquet.schema_arrow.names))
    if PANDAS not in notes:
        _described_lately.appendleft((notes, text, found))
    return found


def read_file(
    file: Location,
    contents: FileMetadata,
    format: str,
    csv: CsvOptions,
    columns: Sequence[int],
    row_groups: Sequence[int] | None,
    budget: Budget,
    fetched: pa.NativeFile | None,
    coded: Coded | None = None,
) -> Iterator[pa.RecordBatch]:
    """Yield the columns at these positions, in this order, in batches of the budget's size. ``coded`` ones are dictionaries."""
    budget = budget.for_columns(len(columns))
    buffer_bytes = (
        budget.batch if file.store.has_latency and not fetched else 0
    )  # Each read of a store is a request.

    @contextmanager
    def reopen() -> Iterator[pa.NativeFile]:
        with open_unchanged(file, contents.stamp) as stream:
            yield _decompressed(file, stream, buffer_bytes)

    with translate_read_errors(file, format, csv), fetched or open_unchanged(file, contents.stamp) as stream:
        if contents.header:
            yield from delimited.read_csv(
                _decompressed(file, stream, buffer_bytes),
                reopen,
                contents.header,
                _dialect(file, csv),
                columns,
            )
        elif format == "text":
            yield from (
                batch.select(columns)
                for batch in delimited.read_lines(_decompressed(file, stream, buffer_bytes), csv)
            )
        elif format == "arrow":
            yield from _read_ipc(stream, columns, budget.batch)
        else:
            yield from read_parquet(
                stream,
                contents.footer,
                columns,
                row_groups,
                budget,
                4 * buffer_bytes or _LOCAL_BUFFER_BYTES,
                coded or {},
            )


def _dialect(file: Location, csv: CsvOptions) -> CsvOptions:
    """A Dataset's own files are known to double their quotes."""
    return replace(csv, escape='"') if csv.escape is None and DATASET_FILE.fullmatch(file.name) else csv


def _decompressed(file: Location, stream: pa.NativeFile, buffer_bytes: int) -> pa.NativeFile:
    return pa.input_stream(stream, COMPRESSIONS.get(file.name.rpartition(".")[2].lower()), buffer_bytes)


def _open_ipc(stream: pa.NativeFile, options: Any = None) -> Any:
    is_file = stream.read_at(len(_IPC_FILE_MAGIC), 0) == _IPC_FILE_MAGIC
    stream.seek(0)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream, options=options)


def _read_ipc(stream: pa.NativeFile, columns: Sequence[int], batch_bytes: int) -> Iterator[pa.RecordBatch]:
    stored = sorted(set(columns)) or [0]
    reader = _open_ipc(stream, pa.ipc.IpcReadOptions(included_fields=stored))
    is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch.validate(
            full=True
        )  # The reader trusts offsets and dictionary indices, and so does all that follows.
        yield from (
            part
            for part, _ in slice_by_bytes(batch.select([stored.index(at) for at in columns]), batch_bytes)
        )


def read_first_dictionary(file: Location, contents: FileMetadata, name: str) -> pa.Array | None:
    """Return the dictionary with which a column starts."""
    position = (contents.stored or contents.schema.names).index(name)
    format = "arrow" if contents.row_groups is None else "parquet"
    with closing(
        read_file(file, contents, format, CsvOptions(), [position], None, Budget(1, 1), None)
    ) as batches:  # type: ignore[type-var]
        return next((batch.column(0).dictionary for batch in batches), None)
