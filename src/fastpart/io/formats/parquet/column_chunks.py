"""What a Parquet footer tells of the sizes, places and dictionaries of its column chunks.

A leaf is one of Parquet's columns. A nested Arrow column has several, and a column chunk is one leaf of one row group.
"""

from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fastpart.io.formats.interface import RowGroupSize

_SAMPLED_ROW_GROUPS = 4
_MIN_SAMPLED_ROWS = 512  # A smaller row group says little of how often values repeat.
_MAX_REPETITIVE_BYTES_PER_VALUE = 2  # For its dictionary index and its share of the dictionary.
_SHORT_DICTIONARY_BYTES = 128  # Too few to hold a long entry, even under Snappy.
_MIN_PLAIN_BYTES_PER_VALUE = 16  # Far more than a dictionary index takes.


def measure_row_group_sizes(footer: pq.FileMetaData) -> tuple[RowGroupSize, ...]:
    sizes = []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        stored_bytes = sum(group.column(leaf).total_compressed_size for leaf in range(group.num_columns))
        sizes.append(RowGroupSize(group.num_rows, stored_bytes))
    return tuple(sizes)


def estimate_row_group_sizes(footer: pq.FileMetaData, file_bytes: int) -> tuple[RowGroupSize, ...]:
    """Share out the file's bytes by rows, which is much faster than visiting every column chunk."""
    total_rows = max(footer.num_rows, 1)
    counts = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
    return tuple(RowGroupSize(num_rows, file_bytes * num_rows // total_rows) for num_rows in counts)


def list_leaves_by_column(parquet: pq.ParquetFile) -> list[range]:
    """Return the positions of each Arrow column's leaves."""
    paths = parquet.reader.column_paths
    starts = []
    for leaf, path in enumerate(paths):
        continues_column = leaf > 0 and len(path) > 1 and path[0] == paths[leaf - 1][0]
        if not continues_column:
            starts.append(leaf)
    return [range(start, stop) for start, stop in pairwise([*starts, len(paths)])]


def find_column_ranges(parquet: pq.ParquetFile) -> NDArray[np.int64]:
    """Return where Arrow columns lie in the file: an array of (start, stop) by row group and column."""
    footer = parquet.metadata
    starts, stops = np.zeros((2, footer.num_row_groups, footer.num_columns), np.int64)
    for group in range(footer.num_row_groups):
        for leaf, chunk in enumerate(map(footer.row_group(group).column, range(footer.num_columns))):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
            starts[group, leaf] = start
            stops[group, leaf] = start + chunk.total_compressed_size
    first_leaves = [leaves.start for leaves in list_leaves_by_column(parquet)]
    column_starts = np.minimum.reduceat(starts, first_leaves, axis=1)
    column_stops = np.maximum.reduceat(stops, first_leaves, axis=1)
    return np.stack([column_starts, column_stops], axis=2)


def find_repetitive_leaves(parquet: pq.ParquetFile) -> list[list[bool]]:
    """Tell for each leaf of each column whether it is text with a small dictionary, in row groups all over the file.

    Return an empty list if the row groups are too small to tell.
    """
    footer = parquet.metadata
    if not footer.num_row_groups:
        return []
    sampled = {footer.num_row_groups * step // _SAMPLED_ROW_GROUPS for step in range(_SAMPLED_ROW_GROUPS)}
    groups = [group for group in map(footer.row_group, sampled) if group.num_rows >= _MIN_SAMPLED_ROWS]
    if not groups:
        return []

    def is_repetitive(leaf: int) -> bool:
        return all(_is_repetitive_text(group.column(leaf)) for group in groups)

    return [list(map(is_repetitive, leaves)) for leaves in list_leaves_by_column(parquet)]


def is_dictionary_text(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page


def has_varied_indices(chunk: pq.ColumnChunkMetaData) -> bool:
    """Dictionary indices that take over a byte a row, even packed and compressed, are hardly the same few repeated."""
    return 0 < _dictionary_page_bytes(chunk) < chunk.total_compressed_size - chunk.num_values


def may_repeat_long_entries(chunk: pq.ColumnChunkMetaData) -> bool:
    """Tell whether a chunk could be far larger when decoded than its size in the footer suggests."""
    dictionary_bytes = _dictionary_page_bytes(chunk)
    if dictionary_bytes <= 0:  # The writer did not record where the dictionary is.
        return True
    is_short = chunk.compression in ("SNAPPY", "UNCOMPRESSED") and dictionary_bytes <= _SHORT_DICTIONARY_BYTES
    fell_back_to_plain = (
        2 * dictionary_bytes < chunk.total_compressed_size
        and chunk.total_uncompressed_size > _MIN_PLAIN_BYTES_PER_VALUE * chunk.num_values
    )
    return not (is_short or fell_back_to_plain)


def _is_repetitive_text(chunk: pq.ColumnChunkMetaData) -> bool:
    return (
        is_dictionary_text(chunk)
        and chunk.total_uncompressed_size < _MAX_REPETITIVE_BYTES_PER_VALUE * chunk.num_values
    )


def _dictionary_page_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return chunk.data_page_offset - (chunk.dictionary_page_offset or 0)
