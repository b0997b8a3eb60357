"""Measures a column, to tell which of Parquet's encodings suits it."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from fastpart._kernels.bits cimport leading_zeros, read64

cdef enum:
    RUN = 32  # Parquet packs this many differences at one width.
    RUNS = 64
    SLOT_BITS = 13


cdef inline int64_t value_at(const uint8_t *items, int width, int64_t row) noexcept nogil:
    cdef int32_t narrow
    if width == 4:
        memcpy(&narrow, items + 4 * row, 4)
        return narrow
    return read64(items + width * row)


cdef inline uint64_t spread_of(const uint8_t *items, int width, int64_t rows) noexcept nogil:
    """Return all the bits that any difference has, without its sign."""
    cdef int64_t row, step
    cdef uint64_t spread = 0
    for row in range(1, rows):
        step = <uint64_t>value_at(items, width, row) - <uint64_t>value_at(items, width, row - 1)
        spread |= step ^ step >> 63
    return spread


cdef int64_t count_items(const uint8_t[::1] items, int width) except -1:
    if width not in (4, 8, 16):
        raise ValueError("an integer has 4, 8 or 16 bytes")
    return items.shape[0] // width


def survey(const uint8_t[::1] items, int width):
    """Look at runs of rows all over a column of integers of 4 or 8 bytes, or at the low halves of those of 16.

    Return how many rows that was, how many differ from the row before, how many values are distinct, and the mean bits
    of a packed difference.
    """
    cdef int64_t rows = count_items(items, width), runs = min(rows // RUN, RUNS)
    if not runs:
        return 0, 0, 0, 0.0
    cdef int64_t[1 << SLOT_BITS] slots
    cdef uint8_t[1 << SLOT_BITS] used
    cdef int64_t run, row, first, value, before, step, low, high, changes = 0, distinct = 0, bits = 0
    cdef uint64_t at
    cdef const uint8_t *data = &items[0]
    with nogil:
        memset(used, 0, sizeof(used))
        for run in range(runs):
            first = rows // runs * run
            before = value_at(data, width, first)
            low = high = <uint64_t>value_at(data, width, first + 1) - <uint64_t>before
            for row in range(first, first + RUN):
                value = value_at(data, width, row)
                if row > first:
                    step = <uint64_t>value - <uint64_t>before
                    low, high = min(low, step), max(high, step)
                changes += row == first or value != before
                before = value
                at = <uint64_t>value * 0x9E3779B97F4A7C15ULL >> (64 - SLOT_BITS)
                while used[at] and slots[at] != value:
                    at = (at + 1) & ((1 << SLOT_BITS) - 1)
                distinct += not used[at]
                used[at], slots[at] = 1, value
            bits += 64 - leading_zeros(<uint64_t>high - <uint64_t>low | 1)
    return runs * RUN, changes, distinct, <double>bits / runs


def widest_step(const uint8_t[::1] items, int width):
    """Return the bits that the differences between such a column's neighbours span."""
    cdef int64_t rows = count_items(items, width)
    cdef uint64_t spread
    if rows < 2:
        return 0
    with nogil:
        if width == 4:
            spread = spread_of(&items[0], 4, rows)
        else:
            spread = spread_of(&items[0], 8, rows) if width == 8 else spread_of(&items[0], 16, rows)
    return 65 - leading_zeros(spread | 1)
