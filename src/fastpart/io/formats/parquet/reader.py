"""Reads Parquet files through pyarrow, in batches of a bounded number of bytes.

pyarrow sizes its batches in rows, and a row may have any size. So the number of rows is first estimated from the
footer, and then corrected after each batch.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart import _compute as pc
from fastpart._arrow.take import dictionaries_in
from fastpart._runtime.budget import Budget
from fastpart._runtime.limiter import Reservation
from fastpart._runtime.spill_files import SpillFolder
from fastpart._runtime.threads import get_max_threads, spare_threads
from fastpart.io.formats.interface import ChooseRowGroups, DictionaryColumns, ReadRequest, SmallFileReader
from fastpart.io.formats.parquet.column_chunks import (
    has_varied_indices,
    is_dictionary_text,
    list_leaves_by_column,
    may_repeat_long_entries,
)

logger = logging.getLogger(__name__)

# For each leaf that is read, by its position: the bytes that a row of it decodes to, or None if that varies.
LeafWidths = dict[int, int | None]

_MAX_BATCH_ROWS = 1 << 18
_MAX_OVERSHOOT = 4  # A batch may be this many times its planned size.
_PROBE_ROWS = 32  # The size of a batch while a few rows to come may be very large.
# Decoding fewer bytes, or batches of fewer rows, takes less time than waking another thread.
_MIN_THREADED_BYTES = 2 << 20
_MIN_THREADED_ROWS = 512
_LOCAL_BUFFER_BYTES = 2 << 20  # For all columns together.
_REMOTE_BUFFER_FACTOR = 4  # The columns share the buffer, and each refill is a request.
_MIN_COLUMN_BUFFER_BYTES = 16 << 10
# A leaf that is being read holds about three pages: one compressed, one decompressed, and its dictionary.
_PAGES_PER_OPEN_LEAF = 3
_PAGE_BYTES = 1 << 20  # Most writers' default.
_MAX_UNSPILLED_COLUMN_SETS = 2  # Exceeding the decoders' budget by this factor costs less than a spill.
# The least that a value of each physical type decodes to. The others take 4 bytes, for a number or an offset.
_DECODED_BYTES = {"INT64": 8, "DOUBLE": 8, "INT96": 8, "BOOLEAN": 0, "FIXED_LEN_BYTE_ARRAY": 16}
_OPEN_OPTIONS = {
    "pre_buffer": False,  # Otherwise all that has been read stays in memory.
    "coerce_int96_timestamp_unit": "us",  # Nanoseconds wrap round outside the years 1677 to 2262.
    "page_checksum_verification": True,
}


class _RowGroupRun(NamedTuple):
    """Row groups that are small enough to be decoded together, or one larger one."""

    row_groups: list[int]
    num_rows: int


class _DecodedSize(NamedTuple):
    """What the footer says of some leaves of a run.

    Attributes:
        num_rows: Its rows.
        num_bytes: An estimate of their decoded size.
        safe_batch_rows: If a dictionary has been read, how many rows of its longest entry a batch can hold.
    """

    num_rows: int
    num_bytes: int
    safe_batch_rows: int | None


def open_parquet(
    stream: pa.NativeFile,
    buffer_bytes: int = 0,
    footer: pq.FileMetaData | None = None,
    coded: Sequence[int | str] = (),
) -> pq.ParquetFile:
    """Open a file with a buffer for each column. The ``coded`` columns or leaves are read as dictionaries."""
    return pq.ParquetFile(
        stream,
        metadata=footer,
        read_dictionary=coded or None,
        buffer_size=max(buffer_bytes, _MIN_COLUMN_BUFFER_BYTES),
        **_OPEN_OPTIONS,
    )


def identify_schema(footer: pq.FileMetaData) -> object:
    """Return a value that is equal for files that have the same columns, key-value metadata and writer."""
    # Unlike equality, the text covers the field ids. Its first line is only the object's address.
    schema_text = repr(pq.ParquetSchema(footer)).partition("\n")[2]
    return schema_text, footer.metadata, footer.created_by


class SmallParquetReader(SmallFileReader):
    """For a few thousand rows, `read_parquet` spends longer on sizing its batches than pyarrow does on decoding them."""

    def __init__(self, example: pq.FileMetaData, columns: Sequence[int]) -> None:
        self._schema_id = identify_schema(example)
        parquet = open_parquet(pa.BufferReader(b""), footer=example)  # Only its footer is used.
        self._widths, self._wanted_order = _choose_leaves(parquet, columns)
        self._leaves = list(self._widths)

    def read(
        self, stream: pa.NativeFile, footer: Any, choose: ChooseRowGroups, budget: Budget
    ) -> pa.Table | None:
        reader = pq.ParquetReader()
        reader.open(stream, metadata=footer, arrow_extensions_enabled=True, **_OPEN_OPTIONS)
        footer = reader.metadata
        if identify_schema(footer) != self._schema_id:
            return None
        row_groups = choose(footer, footer.num_row_groups)
        if footer.num_rows > _MAX_BATCH_ROWS and _count_rows(footer, row_groups) > _MAX_BATCH_ROWS:
            return None  # Spare the estimate, which may read dictionaries.
        max_bytes = budget.batch_bytes
        size = _estimate_decoded_size(
            stream,
            footer,
            row_groups,
            self._widths,
            _MAX_OVERSHOOT * max_bytes,
            budget.worst_case_batch_bytes,
        )
        if not size.num_rows:
            return pa.table({})
        if size.num_bytes > max_bytes or size.num_rows > (size.safe_batch_rows or _MAX_BATCH_ROWS):
            return None
        rows = reader.read_row_groups(row_groups, self._leaves, _is_worth_threads(size))
        if rows.num_rows != size.num_rows:
            raise ValueError(f"its row groups hold {rows.num_rows} of their {size.num_rows} rows")
        return rows if self._wanted_order is None else rows.select(self._wanted_order)


def read_parquet(stream: pa.NativeFile, request: ReadRequest) -> Iterator[pa.RecordBatch]:
    """Yield the wanted columns. Raise if a row group has fewer rows than the footer says."""
    buffer_bytes = _REMOTE_BUFFER_FACTOR * request.buffer_bytes or _LOCAL_BUFFER_BYTES
    parquet = _open_with_dictionaries(
        stream, buffer_bytes // len(request.columns), request.metadata.footer, request.dictionary_columns
    )
    widths, wanted_order = _choose_leaves(parquet, request.columns)
    footer = parquet.metadata
    row_groups = range(footer.num_row_groups) if request.row_groups is None else request.row_groups
    for run in _combine_small_row_groups(footer, row_groups, widths, request.budget.batch_bytes):
        rows_read = 0
        for batch in _read_run(stream, parquet, run.row_groups, widths, request.budget):
            rows_read += batch.num_rows
            yield batch if wanted_order is None else batch.select(wanted_order)
        if rows_read != run.num_rows:
            others = " and on" if len(run.row_groups) > 1 else ""
            raise ValueError(
                f"row group {run.row_groups[0]}{others} holds {rows_read} of its {run.num_rows} rows"
            )


def _open_with_dictionaries(
    stream: pa.NativeFile, buffer_bytes: int, footer: pq.FileMetaData | None, columns: DictionaryColumns
) -> pq.ParquetFile:
    as_dictionaries: list[int | str] = [name for name, leaf_flags in columns.items() if leaf_flags is None]
    if len(as_dictionaries) < len(
        columns
    ):  # The others go by their leaves' positions, which the footer gives.
        parquet = open_parquet(stream, footer=footer)
        footer, paths = parquet.metadata, parquet.reader.column_paths
        for leaves in list_leaves_by_column(parquet):
            column_name, *_ = paths[leaves.start]
            as_dictionaries += compress(leaves, columns.get(column_name) or ())
    return open_parquet(stream, buffer_bytes, footer, as_dictionaries)


def _choose_leaves(parquet: pq.ParquetFile, columns: Sequence[int]) -> tuple[LeafWidths, list[int] | None]:
    """Return the leaves to decode, and where each column then lies in a batch; None if they come as they are wanted.

    Columns are asked for by leaf, because pyarrow takes a dot in a name for a path into a struct.
    """
    schema, paths = parquet.schema_arrow, parquet.reader.column_paths
    names = schema.names
    if len(set(names)) < len(names):  # A path does not tell which column it belongs to, so all are decoded.
        return dict.fromkeys(range(len(paths))), list(columns)
    positions, types = sorted(set(columns)), schema.types
    widths_by_name = {names[position]: _fixed_width(types[position]) for position in positions}
    widths = {leaf: widths_by_name[path[0]] for leaf, path in enumerate(paths) if path[0] in widths_by_name}
    return widths, None if positions == list(columns) else list(map(positions.index, columns))


def _fixed_width(data_type: pa.DataType) -> int | None:
    """Return the bytes that each row of a column decodes to, if they are all the same."""
    if (
        pa.types.is_primitive(data_type)
        or pa.types.is_decimal(data_type)
        or pa.types.is_dictionary(data_type)
    ):
        return 0 if data_type == pa.null() else data_type.bit_width // 8
    return None


def _sum_fixed_widths(widths: LeafWidths) -> int:
    return sum(filter(None, widths.values()))


def _combine_small_row_groups(
    footer: pq.FileMetaData, row_groups: Sequence[int], widths: LeafWidths, max_bytes: int
) -> Iterator[_RowGroupRun]:
    """Yield the row groups that have rows, small ones several at a time."""
    row_bytes = None if None in widths.values() else _sum_fixed_widths(widths)
    run: list[int] = []
    run_rows = run_bytes = 0
    for index in row_groups:
        group = footer.row_group(index)
        group_bytes = group.total_byte_size if row_bytes is None else row_bytes * group.num_rows
        if run and (run_rows + group.num_rows > _MAX_BATCH_ROWS or run_bytes + group_bytes > max_bytes):
            yield _RowGroupRun(run, run_rows)
            run, run_rows, run_bytes = [], 0, 0
        if group.num_rows:
            run.append(index)
            run_rows += group.num_rows
            run_bytes += group_bytes
    if run:
        yield _RowGroupRun(run, run_rows)


def _read_run(
    stream: pa.NativeFile, parquet: pq.ParquetFile, row_groups: list[int], widths: LeafWidths, budget: Budget
) -> Iterator[pa.RecordBatch]:
    """Read some row groups. If the decoders of all the columns do not fit in memory, spill a set of columns at a time."""
    column_sets = _split_columns(parquet, row_groups[0], widths, budget.decoder_bytes)
    if len(column_sets) <= _MAX_UNSPILLED_COLUMN_SETS:
        yield from _decode(
            stream, parquet, row_groups, widths, budget.batch_bytes, budget.worst_case_batch_bytes
        )
        return
    logger.debug(
        "spilling row group %d in %d sets of columns, since %d columns cannot be decoded at once in %d bytes",
        row_groups[0],
        len(column_sets),
        len(widths),
        budget.decoder_bytes,
    )
    with SpillFolder(budget.spill_dir) as folder:
        file = folder.create_file()
        readers: list[Iterator[pa.RecordBatch]] = []
        for leaves in column_sets:
            set_widths = {leaf: widths[leaf] for leaf in leaves}
            batch_bytes = budget.batch_bytes * len(leaves) // len(widths)
            batches = _decode(stream, parquet, row_groups, set_widths, batch_bytes, worst_case_bytes=0)
            extents = [file.write_table(batch) for batch in batches]
            readers.append(batch for extent in extents for batch in file.read_table(extent).to_batches())
        yield from _zip_columns(readers)


def _split_columns(
    parquet: pq.ParquetFile, row_group: int, widths: LeafWidths, max_bytes: int
) -> list[list[int]]:
    """Cut the leaves into sets whose decoders fit ``max_bytes``. The leaves of one column stay together."""
    group = parquet.metadata.row_group(row_group)
    if group.total_byte_size * _PAGES_PER_OPEN_LEAF <= max_bytes:
        return [list(widths)]
    column_names = [path[0] for path in parquet.reader.column_paths]
    column_sets: list[list[int]] = []
    leaves: list[int] = []
    set_bytes = 0
    for leaf in widths:
        leaf_bytes = _PAGES_PER_OPEN_LEAF * min(group.column(leaf).total_uncompressed_size, _PAGE_BYTES)
        if leaves and set_bytes + leaf_bytes > max_bytes and column_names[leaf] != column_names[leaves[-1]]:
            column_sets.append(leaves)
            leaves, set_bytes = [], 0
        leaves.append(leaf)
        set_bytes += leaf_bytes
    return [*column_sets, leaves]


def _zip_columns(readers: list[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Join streams that have different columns of the same rows. Their batches may end at different rows."""
    parts = [next(reader) for reader in readers]
    schema = pa.schema([field for part in parts for field in part.schema])
    while True:
        num_rows = min(map(len, parts))
        columns = [column for part in parts for column in part.slice(0, num_rows).columns]
        yield pa.RecordBatch.from_arrays(columns, schema=schema)
        del columns  # Or else the used batches would stay in memory while the next are read.
        parts = [part.slice(num_rows) for part in parts]
        for index, reader in enumerate(readers):
            if not len(parts[index]):
                parts[index] = next(reader, None)
                if parts[index] is None:
                    return


def _decode(
    stream: pa.NativeFile,
    parquet: pq.ParquetFile,
    row_groups: list[int],
    widths: LeafWidths,
    batch_bytes: int,
    worst_case_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Yield batches, each sized by the rows that have come so far and by what the footer says may be yet to come."""
    reader = parquet.reader
    variable_leaves = [leaf for leaf, width in widths.items() if width is None]
    max_bytes = _MAX_OVERSHOOT * batch_bytes
    size = _estimate_decoded_size(stream, parquet.metadata, row_groups, widths, max_bytes, worst_case_bytes)
    max_rows = size.safe_batch_rows or _MAX_BATCH_ROWS
    first_rows = _choose_first_batch_rows(size, batch_bytes, has_fixed_width=not variable_leaves)
    use_threads = _is_worth_threads(size)
    reads = [row_groups]
    if len(row_groups) > 1:
        paths = reader.column_paths
        if any(len(paths[leaf]) > 1 for leaf in variable_leaves):
            # pyarrow cannot make one batch of a nested column from several row groups' dictionaries.
            reads = [[group] for group in row_groups]

    rows_left, bytes_left, next_rows = size.num_rows, size.num_bytes, first_rows
    batches = chain.from_iterable(
        reader.iter_batches(next_rows, groups, list(widths), use_threads=use_threads) for groups in reads
    )
    with Reservation() as memory:
        # Few columns fill all their pages, so half of that is counted.
        page_bytes = _PAGES_PER_OPEN_LEAF * min(size.num_bytes, len(widths) * _PAGE_BYTES) // 2
        memory.reserve(page_bytes + min(size.num_bytes, batch_bytes))
        for batch in batches:
            last_bytes, last_rows = batch.get_total_buffer_size(), max(batch.num_rows, 1)
            bytes_left -= last_bytes
            rows_left -= last_rows
            next_rows = min(max_rows, _round_to_power_of_two(batch_bytes * last_rows // max(last_bytes, 1)))
            # If the rows to come are much larger than those just seen, the bytes may lie in only a few of them.
            unexplained_bytes = bytes_left - 2 * rows_left * last_bytes / last_rows
            if variable_leaves and unexplained_bytes > max_bytes:
                reader.set_batch_size(min(next_rows, _PROBE_ROWS))
            else:
                reader.set_batch_size(next_rows)
            yield batch


def _count_rows(footer: pq.FileMetaData, row_groups: Sequence[int]) -> int:
    return sum(footer.row_group(index).num_rows for index in row_groups)


def _is_worth_threads(size: _DecodedSize) -> bool:
    return (
        size.num_bytes > _MIN_THREADED_BYTES
        and min(size.num_rows, size.safe_batch_rows or _MAX_BATCH_ROWS) > _MIN_THREADED_ROWS
        and spare_threads() > 1
        and pa.cpu_count() <= get_max_threads()  # pyarrow would use all of its pool.
    )


def _choose_first_batch_rows(size: _DecodedSize, batch_bytes: int, has_fixed_width: bool) -> int:
    if has_fixed_width and size.num_bytes <= batch_bytes:
        return size.num_rows
    num_rows = min(
        _round_to_power_of_two(batch_bytes * size.num_rows // max(size.num_bytes, 1)), _MAX_BATCH_ROWS
    )
    if size.safe_batch_rows is not None:
        num_rows = min(num_rows, size.safe_batch_rows // _MAX_OVERSHOOT + 1)
    if not has_fixed_width and size.num_bytes >= _MAX_OVERSHOOT * batch_bytes:
        return min(num_rows, _PROBE_ROWS)
    return num_rows


def _estimate_decoded_size(
    stream: pa.NativeFile,
    footer: pq.FileMetaData,
    row_groups: Sequence[int],
    widths: LeafWidths,
    max_bytes: int,
    worst_case_bytes: int,
) -> _DecodedSize:
    """Estimate a run's size from the footer, and from those dictionaries that could make a batch pass ``max_bytes``.

    A dictionary's longest entry may be repeated in every row, however small its chunk is. Where that is unlikely,
    the dictionary is read only if a batch could also pass ``worst_case_bytes``.
    """
    fixed_row_bytes = _sum_fixed_widths(widths)
    num_rows = num_bytes = 0
    safe_batch_rows = None
    for index in row_groups:
        group = footer.row_group(index)
        num_rows += group.num_rows
        num_bytes += fixed_row_bytes * group.num_rows
        risky_leaves, max_values = [], 0
        for leaf, width in widths.items():
            if width is not None:
                continue
            chunk = group.column(leaf)
            chunk_bytes, num_values = chunk.total_uncompressed_size, chunk.num_values
            num_bytes += max(chunk_bytes, num_values * _DECODED_BYTES.get(chunk.physical_type, 4))
            if is_dictionary_text(chunk):
                max_values = max(max_values, num_values)
                limit = max(max_bytes, worst_case_bytes) if has_varied_indices(chunk) else max_bytes
                if chunk_bytes * num_values * len(row_groups) > limit and may_repeat_long_entries(chunk):
                    risky_leaves.append(leaf)
        if risky_leaves and group.num_rows:
            values_per_row = max_values / group.num_rows
            worst_row_bytes = _sum_longest_entries(stream, footer, index, risky_leaves) * values_per_row
            fitting_rows = int(max_bytes / max(worst_row_bytes, 1)) + 1
            safe_batch_rows = min(safe_batch_rows or _MAX_BATCH_ROWS, fitting_rows)
    return _DecodedSize(num_rows, num_bytes, safe_batch_rows)


def _sum_longest_entries(
    stream: pa.NativeFile, footer: pq.FileMetaData, row_group: int, leaves: list[int]
) -> int:
    """Read some leaves' dictionaries in a row group, and add up the bytes of each one's longest entry."""
    reader = pq.ParquetFile(
        stream,
        metadata=footer,
        read_dictionary=leaves,
        pre_buffer=False,
        buffer_size=_MIN_COLUMN_BUFFER_BYTES,
    ).reader
    first_row = next(reader.iter_batches(1, [row_group], leaves, use_threads=False))
    total = 0
    for column in first_row.columns:
        for dictionary in dictionaries_in(column):
            total += pc.max(pc.binary_length(dictionary.cast(pa.large_binary()))).as_py() or 0
    return total


def _round_to_power_of_two(num_rows: int) -> int:
    """Round down, or up by at most a quarter. Row groups and sets of columns then tend to end where batches do."""
    return 1 << max((num_rows * 5 // 4).bit_length() - 1, 0)
