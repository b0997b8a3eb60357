"""Tells a file's format, and reads its schema and its batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart._kernels.threads import get_num_threads
from fastpart.io import delimited
from fastpart.io.batches import cut
from fastpart.io.options import CsvOptions
from fastpart.io.paths import Location
from fastpart.keys.types import map_type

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

_MAX_BATCH_ROWS = 1 << 18
_PROBED_ROWS = 512
_READ_BUFFER_BYTES = 1 << 18


@dataclass(frozen=True)
class Contents:
    """What a file says of itself without being read through."""

    schema: pa.Schema
    row_groups: tuple[tuple[int, int], ...] | None = None  # Rows and stored bytes of each; Parquet only.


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
    with file.filesystem.open_input_file(file.path) as stream:
        start = stream.read(8)
    return next((format for magic, format in _MAGIC.items() if start.startswith(magic)), "csv")


@contextmanager
def reading(file: Location, format: str, csv: CsvOptions) -> Iterator[None]:
    """Give whatever goes wrong with a file's contents one shape, which names the file."""
    try:
        yield
    except (ValueError, OSError, pa.ArrowException) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        if isinstance(error, UnicodeError) and format in ("csv", "text"):
            cause = f"it is not {csv.encoding} text. Give its encoding=, such as cp1252 or utf-16"
        else:
            cause = str(error).strip()
        shown = {"parquet": "Parquet", "arrow": "Arrow IPC", "csv": "CSV"}.get(format, format)
        raise ValueError(f"cannot read {file} as {shown}: {cause}") from error


def inspect_file(file: Location, format: str, csv: CsvOptions) -> Contents:
    with reading(file, format, csv):
        if format == "text":
            return Contents(pa.schema({delimited.LINE_COLUMN: pa.string()}))
        if format == "csv":
            return Contents(pa.schema((name, pa.string()) for name in delimited.read_header(file, csv).names))
        with file.filesystem.open_input_file(file.path) as stream:
            if format == "arrow":
                return Contents(_open_ipc(stream).schema)
            parquet = _open_parquet(stream)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            sizes = tuple(
                (
                    group.num_rows,
                    sum(group.column(at).total_compressed_size for at in range(group.num_columns)),
                )
                for group in groups
            )
            return Contents(_parquet_schema(parquet), sizes)


def read_file(
    file: Location,
    format: str,
    csv: CsvOptions,
    columns: Sequence[int],
    row_groups: Sequence[int] | None,
    batch_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Yield the columns at these positions, in this order, in batches of roughly ``batch_bytes``."""
    with reading(file, format, csv):
        if format == "csv":
            yield from delimited.read_csv(file, csv, columns)
        elif format == "text":
            yield from (batch.select(columns) for batch in delimited.read_lines(file, csv))
        else:
            with file.filesystem.open_input_file(file.path) as stream:
                if format == "arrow":
                    yield from _read_ipc(stream, columns, batch_bytes)
                else:
                    yield from _read_parquet(_open_parquet(stream), columns, row_groups, batch_bytes)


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
        yield from (part for part, _ in cut(batch.select([stored.index(at) for at in columns]), batch_bytes))


def _open_parquet(stream: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        pre_buffer=False,  # Else all that has been read stays in memory.
        buffer_size=_READ_BUFFER_BYTES,
        coerce_int96_timestamp_unit="us",  # Nanoseconds wrap round outside the years 1677 to 2262.
        page_checksum_verification=True,
    )


def _parquet_schema(parquet: pq.ParquetFile) -> pa.Schema:
    """Return the schema with INT96 columns as the instants that Spark means by them."""
    is_int96 = [column.physical_type == "INT96" for column in parquet.schema]
    schema = parquet.schema_arrow
    if not any(is_int96):
        return schema
    leaves = iter(is_int96)

    def zoned(kind: pa.DataType) -> pa.DataType:
        is_leaf = not kind.num_fields and not pa.types.is_dictionary(kind)
        return pa.timestamp("us", "UTC") if is_leaf and next(leaves, False) else kind

    return pa.schema([field.with_type(map_type(field.type, zoned)) for field in schema], schema.metadata)


def _read_parquet(
    parquet: pq.ParquetFile, columns: Sequence[int], row_groups: Sequence[int] | None, batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    names = parquet.schema_arrow.names
    stored = sorted(set(columns))
    wanted = {names[at] for at in stored}
    if len(set(names)) < len(names):
        stored, wanted = list(range(len(names))), set(names)
    # By leaf, because pyarrow takes a dot in a name for a path into a struct.
    leaves = [at for at, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]
    order = [stored.index(at) for at in columns]

    def read(group: int, rows: int) -> Iterator[pa.RecordBatch]:
        is_large = min(rows, parquet.metadata.row_group(group).num_rows) > _PROBED_ROWS
        return parquet.reader.iter_batches(
            rows, [group], leaves, use_threads=is_large and get_num_threads() > 1
        )

    decoded_row_bytes = 0.0
    for group in range(parquet.num_row_groups) if row_groups is None else row_groups:
        about = parquet.metadata.row_group(group)
        if not about.num_rows:
            continue
        if (
            not decoded_row_bytes and about.num_rows > _PROBED_ROWS
        ):  # Stored sizes say little of long values that repeat.
            first = next(read(group, _PROBED_ROWS), None)
            decoded_row_bytes = first.nbytes / first.num_rows if first else 0
        row_bytes = sum(about.column(at).total_uncompressed_size for at in leaves) / about.num_rows
        rows = int(min(max(batch_bytes / max(row_bytes, decoded_row_bytes, 1), 1), _MAX_BATCH_ROWS))
        missing = about.num_rows
        for batch in read(group, rows):
            missing -= batch.num_rows
            decoded_row_bytes = batch.get_total_buffer_size() / max(batch.num_rows, 1)
            yield batch.select(order)
        if missing:
            raise ValueError(
                f"row group {group} holds {about.num_rows - missing} of its {about.num_rows} rows"
            )
