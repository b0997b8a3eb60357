"""Finds the items of chosen lists."""

from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np

from fastpart._kernels.core.memory import pooled

ctypedef fused offset:
    int32_t
    int64_t

cdef enum:
    SHORT = 8  # So many items are written whatever a list's length, which spares a missed branch for each.


def items_of(const offset[::1] begins, const offset[::1] stops, const int64_t[::1] rows, const uint8_t[::1] valid,
             int64_t num_items):
    """Return the offsets of some rows of a list column, and where their items were, or None if they are too many.

    ``valid`` has a bit for each of ``rows``, or is None. A null has no items.
    """
    ends_array = pooled(rows.shape[0] + 1, f"i{sizeof(offset)}")
    cdef offset[::1] ends = ends_array
    cdef int64_t[::1] firsts = pooled(rows.shape[0], np.int64), items
    cdef int64_t at, row, begin, size, step, total = 0, lists = min(begins.shape[0], stops.shape[0])
    cdef int64_t *target
    cdef bint has_nulls = valid is not None
    if has_nulls and 8 * valid.shape[0] < rows.shape[0]:
        raise ValueError("each row needs a bit")
    ends[0] = 0
    with nogil:
        for at in range(rows.shape[0]):
            row = rows[at]
            if not 0 <= row < lists:
                raise IndexError("a row is out of range")
            begin = firsts[at] = begins[row]
            size = 0 if has_nulls and not valid[at >> 3] >> (at & 7) & 1 else stops[row] - begin
            if size and not (0 <= begin <= num_items and 0 < size <= num_items - begin):
                raise ValueError("damaged Arrow array: its offsets go backwards or point outside its data")
            total += size
            ends[at + 1] = total
    if total != <offset>total:
        return ends_array, None
    items = items_array = pooled(total + SHORT, np.int64)
    with nogil:
        for at in range(rows.shape[0]):
            target, begin = &items[ends[at]], firsts[at]
            for step in range(SHORT):
                target[step] = begin + step
            for step in range(SHORT, ends[at + 1] - ends[at]):
                target[step] = begin + step
    return ends_array, items_array[:total]
