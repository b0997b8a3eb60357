"""Reads Parquet files through pyarrow."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fastpart._kernels.threads import get_num_threads
from fastpart.io.budget import Budget

_FEW_ROWS, _CAREFUL_ROWS, _MAX_BATCH_ROWS = 512, 32, 1 << 18
_LEAST_BUFFER_BYTES = 16 << 10
_PAGE_BYTES, _COPIES_OF_PAGE, _FEW_BANDS = 1 << 20, 3, 2
_SURPRISE = 4  # A batch may be this many times its planned size.
_WIDTHS = {"INT64": 8, "DOUBLE": 8, "INT96": 8, "BOOLEAN": 0, "FIXED_LEN_BYTE_ARRAY": 16}


def open_parquet(
    stream: pa.NativeFile, buffer_bytes: int = 0, footer: pq.FileMetaData | None = None
) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        metadata=footer,
        pre_buffer=False,  # Else all that has been read stays in memory.
        buffer_size=max(buffer_bytes, _LEAST_BUFFER_BYTES),
        coerce_int96_timestamp_unit="us",  # Nanoseconds wrap round outside the years 1677 to 2262.
        page_checksum_verification=True,
    )


def first_entries(
    stream: pa.NativeFile, about: pq.FileMetaData, group: int, leaves: list[int]
) -> list[pa.Array]:
    """Return the dictionaries that some leaves have in a row group."""
    reader = pq.ParquetFile(
        stream, metadata=about, read_dictionary=leaves, pre_buffer=False, buffer_size=_LEAST_BUFFER_BYTES
    ).reader

    def within(column: pa.Array) -> Iterator[pa.Array]:
        if pa.types.is_dictionary(column.type):
            yield column.dictionary
        elif isinstance(column.type, pa.BaseExtensionType):
            yield from within(column.storage)
        elif column.type.num_fields:
            yield from (
                found
                for part in (column.flatten() if pa.types.is_struct(column.type) else [column.values])
                for found in within(part)
            )

    first = next(reader.iter_batches(1, [group], leaves, use_threads=False))
    return [found for column in first.columns for found in within(column)]


def read_parquet(
    stream: pa.NativeFile,
    footer: pq.FileMetaData | None,
    columns: Sequence[int],
    row_groups: Sequence[int] | None,
    budget: Budget,
    buffer_bytes: int,
) -> Iterator[pa.RecordBatch]:
    parquet = open_parquet(stream, buffer_bytes // len(columns), footer)
    names, about = parquet.schema_arrow.names, parquet.metadata
    stored = sorted(set(columns))
    wanted = {names[at] for at in stored}
    if len(set(names)) < len(names):
        stored, wanted = list(range(len(names))), set(names)
    # By leaf, because pyarrow takes a dot in a name for a path into a struct.
    leaves = [at for at, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]
    order = [stored.index(at) for at in columns]
    is_ordered = order == list(range(len(stored)))
    for group in range(about.num_row_groups) if row_groups is None else row_groups:
        if missing := about.row_group(group).num_rows:
            for batch in _read_in_bands(stream, parquet, group, leaves, budget):
                missing -= batch.num_rows
                yield batch if is_ordered else batch.select(order)
            if missing:
                rows = about.row_group(group).num_rows
                raise ValueError(f"row group {group} holds {rows - missing} of its {rows} rows")


def _read_in_bands(
    stream: pa.NativeFile, parquet: pq.ParquetFile, group: int, leaves: list[int], budget: Budget
) -> Iterator[pa.RecordBatch]:
    """Each open column holds a page and a dictionary. If all together are too many, bands of them go through a file."""
    about, paths = parquet.metadata.row_group(group), parquet.reader.column_paths
    bands: list[list[int]] = [[]]
    held = 0
    for at in leaves if about.total_byte_size * _COPIES_OF_PAGE > budget.decoders else ():
        size = _COPIES_OF_PAGE * min(about.column(at).total_uncompressed_size, _PAGE_BYTES)
        if bands[-1] and held + size > budget.decoders and paths[at][0] != paths[bands[-1][-1]][0]:
            bands.append([])
            held = 0
        bands[-1].append(at)
        held += size
    if len(bands) <= _FEW_BANDS:
        yield from _read_group(stream, parquet, group, leaves, budget.batch)
        return
    with ExitStack() as files:
        readers = []
        for band in bands:
            file = files.enter_context(tempfile.TemporaryFile(dir=budget.spill_dir))
            batches = _read_group(stream, parquet, group, band, budget.batch * len(band) // len(leaves))
            first = next(batches)
            with pa.ipc.new_stream(file, first.schema) as writer:
                for batch in chain([first], batches):
                    writer.write_batch(batch)
            file.seek(0)
            readers.append(iter(pa.ipc.open_stream(file)))
        yield from _side_by_side(readers)


def _side_by_side(readers: list[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Join streams of the same rows' columns, whose batches may end at different rows."""
    parts = [next(reader) for reader in readers]
    schema, rows = pa.schema([field for part in parts for field in part.schema]), min(map(len, parts))
    while True:
        yield pa.RecordBatch.from_arrays(
            [column for part in parts for column in part.slice(0, rows).columns], schema=schema
        )
        parts = [part.slice(rows) for part in parts]
        for at, reader in enumerate(readers):
            if not len(parts[at]):
                if (more := next(reader, None)) is None:
                    return
                parts[at] = more
        rows = min(map(len, parts))


def _read_group(
    stream: pa.NativeFile, parquet: pq.ParquetFile, group: int, leaves: list[int], batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Size each batch by what has come so far, and by what the footer says may be yet to come."""
    about, reader = parquet.metadata.row_group(group), parquet.reader
    chunks, rows_left = list(map(about.column, leaves)), about.num_rows
    texts = [
        (at, chunk) for at, chunk in zip(leaves, chunks, strict=True) if chunk.physical_type == "BYTE_ARRAY"
    ]
    bytes_left = sum(
        max(chunk.total_uncompressed_size, chunk.num_values * _WIDTHS.get(chunk.physical_type, 4))
        for chunk in chunks
    )
    most, alarm = _MAX_BATCH_ROWS, _SURPRISE * batch_bytes
    # A dictionary's long entry may be repeated in every row of a batch, however small the chunk is.
    if coded := [
        at
        for at, chunk in texts
        if chunk.has_dictionary_page and chunk.total_uncompressed_size * chunk.num_values > alarm
    ]:
        entries = first_entries(stream, parquet.metadata, group, coded)
        longest = sum(pc.max(pc.binary_length(each.cast(pa.large_binary()))).as_py() or 0 for each in entries)
        repeats = max(chunk.num_values for _, chunk in texts) / rows_left
        most = min(most, int(alarm / max(longest * repeats, 1)) + 1)
    is_even = not texts and all(chunk.num_values == rows_left for chunk in chunks)
    rows = min(
        most, most // _SURPRISE + 1 if coded else most, _round(batch_bytes * rows_left // max(bytes_left, 1))
    )
    rows = rows if is_even or bytes_left < alarm else min(rows, _CAREFUL_ROWS)
    threads = min(rows_left, most) > _FEW_ROWS and get_num_threads() > 1
    for batch in reader.iter_batches(rows, [group], leaves, use_threads=threads):
        size, count = batch.get_total_buffer_size(), max(batch.num_rows, 1)
        bytes_left, rows_left = bytes_left - size, rows_left - count
        rows = min(most, _round(batch_bytes * count // max(size, 1)))
        # If the rows to come outweigh those seen by much, the weight may lie in just a few of them.
        is_uneven = bytes_left - 2 * rows_left * size / count > alarm
        reader.set_batch_size(min(rows, _CAREFUL_ROWS) if is_uneven and not is_even else rows)
        yield batch


def _round(rows: int) -> int:
    """Return a power of two, so that bands and row groups tend to end where batches do."""
    return 1 << max((rows * 5 // 4).bit_length() - 1, 0)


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
