"""Finds the child items of chosen rows of a list column, so that they can be taken."""

from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np

from fastpart._kernels.core.memory import pooled

ctypedef fused offset:
    int32_t
    int64_t

cdef enum:
    SHORT_LIST_ITEMS = 8  # This many items are written whatever a list's length, which saves a mispredicted branch.


def items_of(const offset[::1] begins, const offset[::1] stops, const int64_t[::1] rows, const uint8_t[::1] valid,
             int64_t num_items):
    """Return the offsets of some rows of a list column, and the indices of their items.

    ``valid`` has a bit for each of ``rows``, or is None. A null has no items.
    The indices are None if the offsets overflow.
    """
    ends_array = pooled(rows.shape[0] + 1, f"i{sizeof(offset)}")
    cdef offset[::1] ends = ends_array
    cdef int64_t[::1] first_items = pooled(rows.shape[0], np.int64), items
    cdef int64_t index, row, begin, size, step, total = 0, num_lists = min(begins.shape[0], stops.shape[0])
    cdef int64_t *target
    cdef bint has_nulls = valid is not None
    if has_nulls and 8 * valid.shape[0] < rows.shape[0]:
        raise ValueError("each row needs a bit")
    ends[0] = 0
    with nogil:
        for index in range(rows.shape[0]):
            row = rows[index]
            if not 0 <= row < num_lists:
                raise IndexError("a row is out of range")
            begin = first_items[index] = begins[row]
            size = 0 if has_nulls and not valid[index >> 3] >> (index & 7) & 1 else stops[row] - begin
            if size and not (0 <= begin <= num_items and 0 < size <= num_items - begin):
                raise ValueError("damaged Arrow array: its offsets go backwards or point outside its data")
            total += size
            ends[index + 1] = total
    if total != <offset>total:
        return ends_array, None
    items = items_array = pooled(total + SHORT_LIST_ITEMS, np.int64)
    with nogil:
        for index in range(rows.shape[0]):
            target, begin = &items[ends[index]], first_items[index]
            for step in range(SHORT_LIST_ITEMS):
                target[step] = begin + step
            for step in range(SHORT_LIST_ITEMS, ends[index + 1] - ends[index]):
                target[step] = begin + step
    return ends_array, items_array[:total]
