"""Chooses each Parquet column's encoding by what it costs, and carries a file's dictionaries from reader to writer."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpart._kernels.encodings import survey, widest_step
from fastpart._kernels.sampling import count_ids
from fastpart.io.take import one_array, take_array
from fastpart.keys.buffers import from_numbers, to_numbers

DICTIONARY, DELTA, PLAIN = "RLE_DICTIONARY", "DELTA_BINARY_PACKED", "PLAIN"
_FEW_ROWS, _SAMPLE_ROWS, _SAMPLED_RUNS = 32, 2048, 8
_MOST_DELTA_BITS = 28  # Wider differences save little, and fastparquet misreads them.
_LEAST_REPEATS, _MANY_ROWS = 8, 50_000


def encodings_for(column: pa.ChunkedArray, num_leaves: int, group_rows: int, is_all: bool) -> list[str]:
    """Return an encoding for each of the Parquet columns that one becomes."""

    def leaves(array: pa.Array) -> list[pa.Array]:
        if pa.types.is_struct(array.type):
            return [leaf for part in array.flatten() for leaf in leaves(part)]
        return (
            leaves(array.flatten())
            if isinstance(array, pa.ListArray | pa.LargeListArray) and not pa.types.is_map(array.type)
            else [array]
        )

    if not column.type.num_fields:
        return [encoding_for(column, group_rows, is_all)] * num_leaves
    found = leaves(column.chunk(0).slice(0, _MANY_ROWS)) if column.num_chunks else []
    return (
        [encoding_for(pa.chunked_array([leaf]), group_rows, False) for leaf in found]
        if len(found) == num_leaves
        else [DICTIONARY] * num_leaves
    )


def encoding_for(column: pa.ChunkedArray, group_rows: int, is_all: bool) -> str:
    """Return the encoding that makes row groups of such values small and quick to write."""
    kind, types = column.type, pa.types
    if kind.num_fields or types.is_dictionary(kind):
        return DICTIONARY
    if len(column) - column.null_count <= _FEW_ROWS:
        return PLAIN
    is_float = kind in (
        pa.float32(),
        pa.float64(),
    )  # Its bits show its repeats, but have no useful differences.
    is_counted = types.is_signed_integer(kind) or types.is_date32(kind) or types.is_timestamp(kind)
    if (
        is_float or is_counted or (types.is_decimal128(kind) and kind.precision <= 18)
    ) and kind.byte_width >= 4:
        present = one_array(column.drop_null() if column.null_count else column)
        return _for_integers(present, group_rows, is_all and not is_float)
    sample = _sampled_runs(column)
    sample = (
        sample[0]
        if len(sample) == 1
        else pa.chunked_array([chunk for run in sample for chunk in run.chunks], kind)
    )
    try:
        return DICTIONARY if len(pc.unique(sample)) < 0.95 * (len(sample) - sample.null_count) else PLAIN
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return DICTIONARY


def _for_integers(values: pa.Array, group_rows: int, is_all: bool) -> str:
    width = values.type.byte_width
    items = to_numbers(values, f"V{width}").view(np.uint8)
    seen, changes, distinct, step_bits = survey(items, width)
    other, code_bits = PLAIN, math.inf
    if distinct < 0.9 * changes + 1:
        entries = _entries(distinct, changes, group_rows)
        other, code_bits = (
            DICTIONARY,
            math.log2(entries + 1) * min(2 * changes / seen, 1) + 32 * entries / group_rows,
        )
    # Every difference in the file must be known. Parquet stores seconds as milliseconds.
    may_step = is_all and step_bits < code_bits and getattr(values.type, "unit", "") != "s"
    return DELTA if may_step and widest_step(items, width) <= _MOST_DELTA_BITS else other


def _sampled_runs(column: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    step, run = len(column) // _SAMPLED_RUNS, _SAMPLE_ROWS // _SAMPLED_RUNS
    return [column] if step <= run else [column.slice(at * step, run) for at in range(_SAMPLED_RUNS)]


def has_idle_bounds(column: pa.ChunkedArray) -> bool:
    """Tell whether a long column of text is in no order at all, so that its costly bounds could never skip a row."""
    if column.type not in (pa.string(), pa.large_string()) or len(column) < _MANY_ROWS or column.null_count:
        return False
    ends = [pc.min_max(run.cast(pa.large_binary())).as_py() for run in _sampled_runs(column)]
    return max(each["min"][:1] for each in ends) < min(each["max"][:1] for each in ends)


def _entries(distinct: int, drawn: int, group_rows: int) -> float:
    """Guess a dictionary's size from a sample: ``n`` even draws from ``d`` values repeat about n² / 2d times."""
    return min(max(distinct, distinct * drawn / (2 * (drawn - distinct) + 1)), group_rows)


def is_worth_carrying(column: pa.ChunkedArray, group_rows: int) -> bool:
    """Each row group stores a dictionary whole."""
    return all(len(chunk.dictionary) * _LEAST_REPEATS <= group_rows for chunk in column.chunks)


def with_used_entries(column: pa.ChunkedArray) -> pa.DictionaryArray:
    """Return one array, whose dictionary has no value of other files' rows."""
    array = one_array(column)
    codes = array.indices.drop_null() if array.null_count else array.indices
    is_used = count_ids(to_numbers(codes), len(array.dictionary)) > 0
    if is_used.all():
        return array
    codes = from_numbers(is_used.cumsum(dtype=np.int32) - np.int32(1)).take(array.indices)
    return pa.DictionaryArray.from_arrays(
        codes, take_array(array.dictionary, is_used.nonzero()[0]), safe=False
    )
