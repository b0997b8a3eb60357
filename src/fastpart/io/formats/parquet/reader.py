"""Reads Parquet files through pyarrow."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, islice, pairwise, starmap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.take import dictionaries_in
from fastpart._runtime.budget import Budget
from fastpart._runtime.spill_files import SpillFolder
from fastpart._runtime.threads import spare_threads

# The columns that are read as dictionaries, each nested one with a flag for each of its leaves.
Coded = Mapping[str, Sequence[bool] | None]

_FEW_ROWS, _CAREFUL_ROWS, _MAX_BATCH_ROWS = 512, 32, 1 << 18
_LEAST_BUFFER_BYTES = 16 << 10
_PAGE_BYTES, _COPIES_OF_PAGE, _FEW_BANDS = 1 << 20, 3, 2
_SHARED_BYTES = 2 << 20  # Less is decoded sooner than another thread wakes.
_SHORT_DICTIONARY, _SAMPLED_GROUPS = 128, 4
_CODED_BYTES = 2  # For each row, with its share of the dictionary.
_SURPRISE = 4  # A batch may be this many times its planned size.
_WIDTHS = {"INT64": 8, "DOUBLE": 8, "INT96": 8, "BOOLEAN": 0, "FIXED_LEN_BYTE_ARRAY": 16}


def open_parquet(
    stream: pa.NativeFile,
    buffer_bytes: int = 0,
    footer: pq.FileMetaData | None = None,
    coded: Sequence[int | str] = (),
) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        metadata=footer,
        read_dictionary=coded or None,
        pre_buffer=False,  # Else all that has been read stays in memory.
        buffer_size=max(buffer_bytes, _LEAST_BUFFER_BYTES),
        coerce_int96_timestamp_unit="us",  # Nanoseconds wrap round outside the years 1677 to 2262.
        page_checksum_verification=True,
    )


def group_sizes(about: pq.FileMetaData, file_bytes: int | None) -> tuple[tuple[int, int], ...]:
    """Return each row group's rows and stored bytes: exactly, or far sooner as its share of ``file_bytes``."""
    groups = list(map(about.row_group, range(about.num_row_groups)))
    if file_bytes is not None:
        return tuple(
            (group.num_rows, file_bytes * group.num_rows // max(about.num_rows, 1)) for group in groups
        )
    return tuple(
        (group.num_rows, sum(group.column(at).total_compressed_size for at in range(group.num_columns)))
        for group in groups
    )


def repeating_leaves(about: pq.FileMetaData) -> list[list[bool]]:
    """Tell for each leaf of each column whether it is text that is little but codes, in a few row groups all over."""
    count = about.num_row_groups
    groups = map(
        about.row_group, {count * at // _SAMPLED_GROUPS for at in range(_SAMPLED_GROUPS * bool(count))}
    )
    if not (large := [group for group in groups if group.num_rows >= _FEW_ROWS]):
        return []
    flags = (
        all(
            chunk.physical_type == "BYTE_ARRAY"
            and chunk.has_dictionary_page
            and chunk.total_uncompressed_size < _CODED_BYTES * chunk.num_values
            for chunk in (group.column(at) for group in large)
        )
        for at in range(about.num_columns)
    )
    return [
        list(islice(flags, len(leaves)))
        for leaves in _leaves_by_column(open_parquet(pa.BufferReader(b""), footer=about))
    ]


def _leaves_by_column(parquet: pq.ParquetFile) -> list[range]:
    paths = parquet.reader.column_paths
    firsts = [at for at, path in enumerate(paths) if not at or len(path) == 1 or path[0] != paths[at - 1][0]]
    return list(starmap(range, pairwise([*firsts, len(paths)])))


def first_entries(
    stream: pa.NativeFile, about: pq.FileMetaData, group: int, leaves: list[int]
) -> list[pa.Array]:
    """Return the dictionaries that some leaves have in a row group."""
    reader = pq.ParquetFile(
        stream, metadata=about, read_dictionary=leaves, pre_buffer=False, buffer_size=_LEAST_BUFFER_BYTES
    ).reader

    first = next(reader.iter_batches(1, [group], leaves, use_threads=False))
    return [found for column in first.columns for found in dictionaries_in(column)]


def read_parquet(
    stream: pa.NativeFile,
    footer: pq.FileMetaData | None,
    columns: Sequence[int],
    row_groups: Sequence[int] | None,
    budget: Budget,
    buffer_bytes: int,
    coded: Coded,
) -> Iterator[pa.RecordBatch]:
    as_codes: list[int | str] = [name for name, leaves in coded.items() if leaves is None]
    if len(as_codes) < len(coded):
        parquet = open_parquet(stream, footer=footer)
        footer, paths = parquet.metadata, parquet.reader.column_paths
        for own in _leaves_by_column(parquet):
            as_codes += compress(own, coded.get(paths[own[0]][0]) or ())
    parquet = open_parquet(stream, buffer_bytes // len(columns), footer, as_codes)
    schema, about, paths = parquet.schema_arrow, parquet.metadata, parquet.reader.column_paths
    names = schema.names
    stored = sorted(set(columns))
    wanted = {names[at] for at in stored}
    if len(set(names)) < len(names):
        stored, wanted = list(range(len(names))), set(names)
    # By leaf, because pyarrow takes a dot in a name for a path into a struct.
    leaves = [at for at, path in enumerate(paths) if path[0] in wanted]
    order = [stored.index(at) for at in columns]
    is_ordered = order == list(range(len(stored)))
    kinds = dict(zip(names, schema.types, strict=True)) if len(set(names)) == len(names) else {}
    widths = {at: _width(kinds.get(paths[at][0])) for at in leaves}
    row_bytes = None if None in widths.values() else sum(filter(None, widths.values()))
    for run, missing in _runs(
        about, range(about.num_row_groups) if row_groups is None else row_groups, row_bytes, budget
    ):
        rows = missing
        for batch in _read_in_bands(stream, parquet, run, widths, budget):
            missing -= batch.num_rows
            yield batch if is_ordered else batch.select(order)
        if missing:
            raise ValueError(
                f"row group {run[0]}{' and on' * (len(run) > 1)} holds {rows - missing} of its {rows} rows"
            )


def _width(kind: pa.DataType | None) -> int | None:
    """Return the bytes that each row of a column is read into, if they are all the same."""
    if kind is not None and (
        pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or pa.types.is_dictionary(kind)
    ):
        return 0 if kind == pa.null() else kind.bit_width // 8
    return None


def _runs(
    about: pq.FileMetaData, groups: Sequence[int], row_bytes: int | None, budget: Budget
) -> Iterator[tuple[list[int], int]]:
    """Yield row groups, small ones several at a time, with their number of rows."""
    run: list[int] = []
    rows, size, most = 0, 0, budget.batch
    for at in groups:
        group = about.row_group(at)
        weight = group.total_byte_size if row_bytes is None else row_bytes * group.num_rows
        if run and (rows + group.num_rows > _MAX_BATCH_ROWS or size + weight > most):
            yield run, rows
            run, rows, size = [], 0, 0
        if group.num_rows:
            run.append(at)
            rows, size = rows + group.num_rows, size + weight
    if run:
        yield run, rows


def _read_in_bands(
    stream: pa.NativeFile,
    parquet: pq.ParquetFile,
    run: list[int],
    widths: dict[int, int | None],
    budget: Budget,
) -> Iterator[pa.RecordBatch]:
    """Each open column holds a page and a dictionary. If all together are too many, bands of them go through a file."""
    about, paths = parquet.metadata.row_group(run[0]), parquet.reader.column_paths
    bands: list[list[int]] = [[]]
    held = 0
    for at in widths if about.total_byte_size * _COPIES_OF_PAGE > budget.decoders else ():
        size = _COPIES_OF_PAGE * min(about.column(at).total_uncompressed_size, _PAGE_BYTES)
        if bands[-1] and held + size > budget.decoders and paths[at][0] != paths[bands[-1][-1]][0]:
            bands.append([])
            held = 0
        bands[-1].append(at)
        held += size
    if len(bands) <= _FEW_BANDS:
        yield from _read_run(stream, parquet, run, widths, budget.batch, budget.at_worst)
        return
    with SpillFolder(budget.spill_dir) as folder:
        file = folder.create_file()
        readers: list[Iterator[pa.RecordBatch]] = []
        for band in bands:
            batches = _read_run(
                stream,
                parquet,
                run,
                {at: widths[at] for at in band},
                budget.batch * len(band) // len(widths),
                0,
            )
            extents = [file.write_table(batch) for batch in batches]
            readers.append(batch for extent in extents for batch in file.read_table(extent).to_batches())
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


def _read_run(
    stream: pa.NativeFile,
    parquet: pq.ParquetFile,
    run: list[int],
    widths: dict[int, int | None],
    batch_bytes: int,
    worst_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Size each batch by what has come so far, and by what the footer says may be yet to come."""
    reader, leaves = parquet.reader, list(widths)
    uneven = [at for at, width in widths.items() if width is None]
    most, alarm, fixed = _MAX_BATCH_ROWS, _SURPRISE * batch_bytes, sum(filter(None, widths.values()))
    rows_left = bytes_left = 0
    is_probed = False
    for group in run:
        about = parquet.metadata.row_group(group)
        chunks = {at: about.column(at) for at in uneven}
        rows_left += about.num_rows
        bytes_left += fixed * about.num_rows + sum(
            max(chunk.total_uncompressed_size, chunk.num_values * _WIDTHS.get(chunk.physical_type, 4))
            for chunk in chunks.values()
        )
        # A dictionary's long entry may be repeated in every row of a batch, however small the chunk is.
        texts = {
            at: chunk
            for at, chunk in chunks.items()
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
        }
        if coded := [
            at
            for at, chunk in texts.items()
            if chunk.total_uncompressed_size * chunk.num_values * len(run)
            > max(alarm, worst_bytes * _has_varied_codes(chunk))
            and _may_repeat_much(chunk)
        ]:
            entries = first_entries(stream, parquet.metadata, group, coded)
            longest = sum(
                pc.max(pc.binary_length(each.cast(pa.large_binary()))).as_py() or 0 for each in entries
            )
            repeats = max(chunk.num_values for chunk in texts.values()) / about.num_rows
            most, is_probed = min(most, int(alarm / max(longest * repeats, 1)) + 1), True
    is_even = not uneven
    rows = min(
        most,
        most // _SURPRISE + 1 if is_probed else most,
        _round(batch_bytes * rows_left // max(bytes_left, 1)),
    )
    rows = rows_left if is_even and bytes_left <= batch_bytes else rows
    rows = rows if is_even or bytes_left < alarm else min(rows, _CAREFUL_ROWS)
    threads = bytes_left > _SHARED_BYTES and min(rows_left, most) > _FEW_ROWS and spare_threads() > 1
    # pyarrow cannot make one batch of a nested column from several row groups' dictionaries.
    is_nested = len(run) > 1 and any(len(path) > 1 for path in map(reader.column_paths.__getitem__, uneven))
    parts = [[group] for group in run] if is_nested else [run]
    for batch in (
        batch for part in parts for batch in reader.iter_batches(rows, part, leaves, use_threads=threads)
    ):
        size, count = batch.get_total_buffer_size(), max(batch.num_rows, 1)
        bytes_left, rows_left = bytes_left - size, rows_left - count
        rows = min(most, _round(batch_bytes * count // max(size, 1)))
        # If the rows to come outweigh those seen by much, the weight may lie in just a few of them.
        is_uneven = bytes_left - 2 * rows_left * size / count > alarm
        reader.set_batch_size(min(rows, _CAREFUL_ROWS) if is_uneven and not is_even else rows)
        yield batch


def _has_varied_codes(chunk: pq.ColumnChunkMetaData) -> bool:
    """Codes that take over a byte a row, even packed and compressed, are hardly the same few over and over."""
    entries = chunk.data_page_offset - (chunk.dictionary_page_offset or 0)
    return 0 < entries < chunk.total_compressed_size - chunk.num_values


def _may_repeat_much(chunk: pq.ColumnChunkMetaData) -> bool:
    """It cannot if its dictionary is too small for a long entry, even under Snappy; and will not if it soon gave that up."""
    stored = chunk.data_page_offset - (chunk.dictionary_page_offset or 0)
    is_short = chunk.compression in ("SNAPPY", "UNCOMPRESSED") and 0 < stored <= _SHORT_DICTIONARY
    is_plain = (
        0 < 2 * stored < chunk.total_compressed_size and chunk.total_uncompressed_size > 16 * chunk.num_values
    )
    return not (is_short or is_plain)


def _round(rows: int) -> int:
    """Return a power of two, so that bands and row groups tend to end where batches do."""
    return 1 << max((rows * 5 // 4).bit_length() - 1, 0)


def column_spans(parquet: pq.ParquetFile) -> NDArray[np.int64]:
    """Return where each column starts and stops in the file, by row group."""
    about, paths = parquet.metadata, parquet.reader.column_paths
    firsts = [own[0] for own in _leaves_by_column(parquet)]
    spans = np.zeros((about.num_row_groups, len(paths), 2), np.int64)
    for group in range(about.num_row_groups):
        for at, chunk in enumerate(map(about.row_group(group).column, range(len(paths)))):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
            spans[group, at] = start, start + chunk.total_compressed_size
    return np.stack(
        [np.minimum.reduceat(spans[..., 0], firsts, 1), np.maximum.reduceat(spans[..., 1], firsts, 1)], 2
    )
