"""Counts the bounds that lie below each key.

A table indexed by a code's top bits leaves a few bounds to search, and that search has no branches. Longer keys are
searched by 8 bytes of theirs, and compared in full only with the bounds that share those.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcmp

from fastpart._kernels.arrays cimport BLOCK_ROWS, Array, Context, Fault, Rows
from fastpart._kernels.bits cimport hot, leading_zeros, read64, swap64
from fastpart._kernels.blocks cimport Block, fill_nulls, load
from fastpart._kernels.order cimport Encoded, Order, encode, order_codes
from fastpart._kernels.rules cimport Rule

import numpy as np

cnp.import_array()

cdef enum:
    MAX_SLOT_BITS = 18


cdef struct Index:
    const uint64_t *codes  # Ascending, and then padded with the greatest code.
    const uint32_t *below  # For each slot, how many codes lie before it.
    uint64_t lowest
    uint64_t last_slot
    int shift
    uint32_t first_step  # Twice this, less one, covers the fullest slot.


cdef hot search(Index index, const uint64_t *keys, Py_ssize_t count, uint32_t *found) noexcept nogil:
    cdef const uint64_t *probes
    cdef uint32_t step = index.first_step
    cdef Py_ssize_t row
    for row in range(count):
        found[row] = index.below[min((max(keys[row], index.lowest) - index.lowest) >> index.shift, index.last_slot)]
    while step:  # One step for all rows at a time, so that no load waits for another.
        probes = index.codes + step - 1
        for row in range(count):
            found[row] += step & -<uint32_t>(probes[found[row]] < keys[row])
        step >>= 1


cdef class Ranges(Rule):
    cdef Index index
    cdef object memory
    cdef uint32_t num_bounds
    cdef Order order
    cdef bint is_descending

    cdef build_index(self, codes):
        cdef Py_ssize_t count = len(codes)
        cdef uint64_t lowest = codes[0] if count else 0
        cdef uint64_t span = int(codes[count - 1]) - lowest if count else 0
        cdef int slot_bits = min(int(count).bit_length() + 2, MAX_SLOT_BITS)
        self.index.lowest, self.index.shift = lowest, max(64 - leading_zeros(span | 1) - slot_bits, 0)
        self.index.last_slot = span >> self.index.shift
        slots = ((codes - np.uint64(lowest)) >> np.uint64(self.index.shift)).astype(np.intp)
        sizes = np.bincount(slots, minlength=1)
        below = (np.cumsum(sizes) - sizes).astype(np.uint32)
        self.index.first_step = 2 ** int(sizes.max()).bit_length() // 2
        padded = np.concatenate([codes, np.full(2 * self.index.first_step + 1, 2**64 - 1, np.uint64)])
        self.memory = (padded, below)
        self.index.codes, self.index.below = <uint64_t *>cnp.PyArray_DATA(padded), <uint32_t *>cnp.PyArray_DATA(below)

    cdef void turn(self, uint32_t *ids, Py_ssize_t count) noexcept nogil:
        cdef uint32_t last = self.num_bounds
        cdef Py_ssize_t row
        if self.is_descending:
            for row in range(count):
                ids[row] = last - ids[row]


cdef class NumberRanges(Ranges):
    """For one column of numbers. ``codes`` are the bounds' codes, after ``num_lower`` bounds below every number."""

    cdef uint32_t num_lower

    def __init__(self, codes, uint32_t num_lower, bint is_jvm, bint is_descending):
        self.num_bounds, self.num_lower, self.max_columns = len(codes) + num_lower, num_lower, 1
        self.order, self.is_descending = Order(is_jvm, False), is_descending
        self.build_index(codes)

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef uint64_t codes[BLOCK_ROWS]
        cdef uint32_t *ids = <uint32_t *>out
        cdef Py_ssize_t row
        cdef Fault fault = load(context, key, rows, &block)
        if not fault:
            fault = order_codes(&block, self.order, codes)
        if fault:
            return fault
        search(self.index, codes, rows.count, ids)
        if self.num_lower:
            for row in range(rows.count):
                ids[row] += self.num_lower
            fill_nulls(&block, ids, 0)
        self.turn(ids, rows.count)
        return Fault.OK


cdef inline int compare(const uint8_t *left, int64_t left_size, const uint8_t *right, int64_t right_size) noexcept nogil:
    cdef int order = memcmp(left, right, min(left_size, right_size))
    return order if order else (left_size > right_size) - (left_size < right_size)


cdef inline uint64_t head(const uint8_t *text, int64_t size, int64_t skipped) noexcept nogil:
    """Return up to 8 bytes from ``skipped`` on as a number. There must be 8 readable bytes after the text."""
    cdef int64_t left = size - skipped
    if left <= 0:
        return 0
    cdef uint64_t bytes8 = swap64(read64(text + skipped))
    return bytes8 if left >= 8 else bytes8 & ~(~0ULL >> 8 * left)


cdef class EncodedRanges(Ranges):
    """For any key. The bounds come as their byte strings: bound i is ``data[offsets[i]:offsets[i + 1]]``."""

    cdef bytes data
    cdef object arrays
    cdef const uint8_t *bytes
    cdef const int64_t *offsets
    cdef const uint32_t *run_ends  # For each bound, the first one after it with another head.
    cdef int64_t shared  # How many bytes all bounds start with.

    def __init__(self, data, offsets, bint is_jvm, bint is_descending):
        cdef Py_ssize_t bound, count = len(offsets) - 1
        offsets = np.ascontiguousarray(offsets, np.int64)
        self.num_bounds, self.order, self.is_descending = count, Order(is_jvm, False), is_descending
        self.data = bytes(data) + bytes(8)
        self.bytes, self.offsets = self.data, <int64_t *>cnp.PyArray_DATA(offsets)
        if count:
            while (
                self.shared < min(self.size(0), self.size(count - 1))
                and self.text(0)[self.shared] == self.text(count - 1)[self.shared]
            ):
                self.shared += 1
        heads = np.empty(count, np.uint64)
        for bound in range(count):
            (<uint64_t *>cnp.PyArray_DATA(heads))[bound] = head(self.text(bound), self.size(bound), self.shared)
        self.build_index(heads)
        run_ends = np.searchsorted(heads, heads, side="right").astype(np.uint32)
        self.arrays, self.run_ends = (offsets, run_ends), <uint32_t *>cnp.PyArray_DATA(run_ends)

    cdef inline const uint8_t *text(self, Py_ssize_t bound) noexcept nogil:
        return self.bytes + self.offsets[bound]

    cdef inline int64_t size(self, Py_ssize_t bound) noexcept nogil:
        return self.offsets[bound + 1] - self.offsets[bound]

    cdef inline uint32_t settle(self, const uint8_t *text, int64_t size, uint64_t code, uint32_t low) noexcept nogil:
        """Turn the count of bounds with a lower head into the count of lower bounds."""
        cdef uint32_t middle, high
        cdef int order
        if self.shared > 1 or size == 0 or text[0] != self.bytes[0]:
            order = compare(text, min(size, self.shared), self.bytes, self.shared)
            if order:
                return 0 if order < 0 else self.num_bounds
        if low == self.num_bounds or self.index.codes[low] != code:
            return low
        high = self.run_ends[low]
        while low < high:
            middle = (low + high) >> 1
            if compare(self.text(middle), self.size(middle), text, size) < 0:
                low = middle + 1
            else:
                high = middle
        return low

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Encoded keys
        cdef uint64_t heads[BLOCK_ROWS]
        cdef uint32_t *ids = <uint32_t *>out
        cdef const int64_t *offsets = keys.offsets
        cdef Py_ssize_t row
        keys.data, keys.capacity, keys.offsets[0] = NULL, 0, 0
        cdef Fault fault = encode(context, key, rows, self.order, &keys)
        if not fault:
            for row in range(rows.count):
                heads[row] = head(keys.data + offsets[row], offsets[row + 1] - offsets[row], self.shared)
            search(self.index, heads, rows.count, ids)
            for row in range(rows.count):
                ids[row] = self.settle(keys.data + offsets[row], offsets[row + 1] - offsets[row], heads[row], ids[row])
            self.turn(ids, rows.count)
        free(keys.data)
        return fault
