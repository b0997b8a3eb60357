"""Reads Parquet files through pyarrow."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fastpart._kernels.threads import get_num_threads
from fastpart.keys.types import map_type

_MAX_BATCH_ROWS = 1 << 18
_PROBED_ROWS = 512
_READ_BUFFER_BYTES = 1 << 18


def open_parquet(stream: pa.NativeFile, buffer_bytes: int = 0) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        pre_buffer=False,  # Else all that has been read stays in memory.
        buffer_size=max(buffer_bytes, _READ_BUFFER_BYTES),
        coerce_int96_timestamp_unit="us",  # Nanoseconds wrap round outside the years 1677 to 2262.
        page_checksum_verification=True,
    )


def parquet_schema(parquet: pq.ParquetFile) -> pa.Schema:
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


def read_parquet(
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


def column_spans(parquet: pq.ParquetFile) -> NDArray[np.int64]:
    """Return where each column starts and stops in the file, by row group."""
    about, paths = parquet.metadata, parquet.reader.column_paths
    firsts = [at for at, path in enumerate(paths) if not at or len(path) == 1 or path[0] != paths[at - 1][0]]
    spans = np.zeros((about.num_row_groups, len(paths), 2), np.int64)
    for group in range(about.num_row_groups):
        for at, chunk in enumerate(map(about.row_group(group).column, range(len(paths)))):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
            spans[group, at] = start, start + chunk.total_compressed_size
    return np.stack(
        [np.minimum.reduceat(spans[..., 0], firsts, 1), np.maximum.reduceat(spans[..., 1], firsts, 1)], 2
    )
