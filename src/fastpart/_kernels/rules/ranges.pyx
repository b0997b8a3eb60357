"""Counts the bounds that lie below each key.

A table indexed by a code's top bits settles most keys, and leaves the others a short search without branches.
Longer keys are searched by 8 bytes of theirs, and compared in full only with the bounds that share those.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcmp

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows
from fastpart._kernels.core.bits cimport hot, leading_zeros, prefetch, read32, read64, swap64
from fastpart._kernels.keys.blocks cimport Block, fill_nulls, load
from fastpart._kernels.order.encoding cimport Encoded, Order, encode, order_codes
from fastpart._kernels.rules.driver cimport Rule

import numpy as np

cnp.import_array()

cdef enum:
    MAX_SLOT_BITS = 18


cdef struct Index:
    const uint64_t *codes  # Ascending, and then padded with the greatest code.
    const uint32_t *slots  # Twice the number of codes before each slot, plus 1 if it has any of its own.
    uint64_t lowest
    uint64_t highest
    int shift
    bint is_logarithmic  # For bounds that crowd together at the low end, as counts and prices do.
    uint32_t first_step  # Twice this, less one, covers the fullest slot.


cdef inline uint64_t slot_of(uint64_t distance, bint is_logarithmic, int shift) noexcept nogil:
    """Turn a code's distance from the lowest into its slot. A double's bits grow with its logarithm."""
    cdef double real = <double><int64_t>(distance + 1)
    return (read64(&real) - 0x3FF0000000000000ULL if is_logarithmic else distance) >> shift


cdef hot search(
    Index index, const uint64_t *keys, uint64_t flip, Py_ssize_t count, const uint8_t *ahead, uint32_t *found
) noexcept nogil:
    """Count the codes below each ``key ^ flip``, while fetching as many keys from ``ahead``."""
    cdef uint16_t open_rows[BLOCK_ROWS]
    cdef uint64_t open_keys[BLOCK_ROWS]
    cdef uint32_t open_found[BLOCK_ROWS]
    cdef const uint64_t *probes
    cdef uint64_t key
    cdef uint32_t slot, step = index.first_step
    cdef Py_ssize_t at, row, num_open = 0
    for row in range(count):
        prefetch(ahead + 8 * row)
        key = min(max(keys[row] ^ flip, index.lowest), index.highest)
        slot = index.slots[slot_of(key - index.lowest, index.is_logarithmic, index.shift)]
        found[row], open_rows[num_open] = slot >> 1, row
        num_open += slot & 1
    for at in range(num_open):
        open_keys[at], open_found[at] = keys[open_rows[at]] ^ flip, found[open_rows[at]]
    while step:  # One step for all rows at a time, so that no load waits for another.
        probes = index.codes + step - 1
        for at in range(num_open):
            open_found[at] += step & -<uint32_t>(probes[open_found[at]] < open_keys[at])
        step >>= 1
    for at in range(num_open):
        found[open_rows[at]] = open_found[at]


cdef class Ranges(Rule):
    cdef Index index
    cdef object memory
    cdef uint32_t num_bounds
    cdef uint32_t num_lower  # Bounds below every key but null, which the index leaves out.
    cdef Order order
    cdef bint is_descending
    cdef uint32_t bounds_at_null  # How many bounds a null key counts.

    cdef build_index(self, cnp.ndarray codes):
        cdef Py_ssize_t count = len(codes)
        self.index.lowest = codes[0] if count else 0
        self.index.highest = codes[count - 1] if count else 0
        sizes = self.fill_slots(codes, False)
        if sizes.max() > 4 and self.index.highest - self.index.lowest < 1ULL << 62:
            crowding = sizes @ sizes
            sizes = self.fill_slots(codes, True)
            if 2 * (sizes @ sizes) > crowding:
                sizes = self.fill_slots(codes, False)
        table = (2 * (np.cumsum(sizes) - sizes) + (sizes > 0)).astype(np.uint32)
        if self.index.shift == 0 and not self.index.is_logarithmic:
            table[: len(table) - 1] &= ~np.uint32(1)  # A key in such a slot equals its bound.
        self.index.first_step = 2 ** int(sizes.max()).bit_length() // 2
        padded = np.concatenate([codes, np.full(2 * self.index.first_step + 1, 2**64 - 1, np.uint64)])
        self.memory = (padded, table)
        self.index.codes, self.index.slots = <uint64_t *>cnp.PyArray_DATA(padded), <uint32_t *>cnp.PyArray_DATA(table)

    cdef fill_slots(self, cnp.ndarray codes, bint is_logarithmic):
        """Choose the slots' width, and return how many of the ascending codes each one gets."""
        cdef Py_ssize_t at, count = len(codes)
        cdef uint64_t span = slot_of(self.index.highest - self.index.lowest, is_logarithmic, 0)
        cdef int shift = max(64 - leading_zeros(span | 1) - min(int(count).bit_length() + 6, MAX_SLOT_BITS), 0)
        cdef uint64_t distance
        self.index.is_logarithmic, self.index.shift = is_logarithmic, shift
        sizes = np.zeros((span >> shift) + 1, np.int64)
        for at in range(count):
            distance = (<uint64_t *>cnp.PyArray_GETPTR1(codes, at))[0] - self.index.lowest
            (<int64_t *>cnp.PyArray_DATA(sizes))[min(slot_of(distance, is_logarithmic, 0), span) >> shift] += 1
        return sizes

    cdef Fault number_parts(self, const Block *block, uint32_t *ids) noexcept nogil:
        """Turn counts of indexed bounds into ids."""
        cdef uint32_t first = self.num_lower, last = self.num_lower + self.num_bounds
        cdef Py_ssize_t row, count = block.count
        if first:
            for row in range(count):
                ids[row] += first
        fill_nulls(block, ids, self.bounds_at_null)
        if self.is_descending:
            for row in range(count):
                ids[row] = last - ids[row]
        return Fault.NULL_KEY if self.order.is_jvm and block.valid != NULL else Fault.OK


cdef class NumberRanges(Ranges):
    """For one column of numbers. ``codes`` are the bounds' codes, after ``num_lower`` bounds below every number."""

    def __init__(self, codes, uint32_t num_lower, uint32_t bounds_at_null, bint is_jvm, bint is_descending):
        self.bounds_at_null = bounds_at_null
        self.num_bounds, self.num_lower, self.max_columns = len(codes), num_lower, 1
        self.order, self.is_descending = Order(is_jvm, False), is_descending
        self.build_index(codes)

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef uint64_t codes[BLOCK_ROWS]
        cdef uint32_t *ids = <uint32_t *>out
        cdef Fault fault = load(context, key, rows, &block)
        if fault:
            return fault
        cdef const uint64_t *values = <const uint64_t *>block.values
        if block.kind == Kind.INT64 and block.valid == NULL:  # Its code is one flipped bit away.
            search(self.index, values, 1ULL << 63, rows.count, block.ahead, ids)
        else:
            fault = order_codes(&block, self.order, codes)
            if fault:
                return fault
            search(self.index, codes, 0, rows.count, block.ahead, ids)
        return self.number_parts(&block, ids)


cdef inline int compare(
    const uint8_t *left, int64_t left_size, const uint8_t *right, int64_t right_size
) noexcept nogil:
    cdef int order = memcmp(left, right, min(left_size, right_size)) if left_size and right_size else 0
    return order if order else (left_size > right_size) - (left_size < right_size)


cdef inline uint64_t head(const uint8_t *text, int64_t size, int64_t skipped) noexcept nogil:
    """Return up to 8 bytes from ``skipped`` on as a number."""
    cdef int64_t left = size - skipped
    if left <= 0:
        return 0
    if size >= 8:
        return swap64(read64(text + min(skipped, size - 8))) << 8 * max(8 - left, 0)
    text += skipped
    if left >= 4:
        return swap64(read32(text) | <uint64_t>read32(text + left - 4) << 8 * (left - 4))
    return swap64(text[0] | text[left >> 1] << 8 * (left >> 1) | text[left - 1] << 8 * (left - 1))


cdef class EncodedRanges(Ranges):
    """For any key. Bound i is ``data[offsets[i]:offsets[i + 1]]``: its order key, or with ``is_raw`` its own bytes.

    With ``counts_equal``, a key also counts the bound that it equals.
    """

    cdef bytes data
    cdef object arrays
    cdef const uint8_t *bytes
    cdef const int64_t *offsets
    cdef const uint32_t *run_ends  # For each bound, the first one after it with another head.
    cdef bint is_raw
    cdef bint counts_equal
    cdef int64_t shared  # How many bytes all bounds start with.

    def __init__(self, data, offsets, bint is_raw, bint counts_equal, uint32_t num_lower, uint32_t bounds_at_null,
                 bint is_jvm, bint is_descending):
        cdef Py_ssize_t bound, count = len(offsets) - 1
        offsets = np.ascontiguousarray(offsets, np.int64)
        self.num_bounds, self.order, self.is_descending = count, Order(is_jvm, False), is_descending
        self.data, self.is_raw, self.counts_equal = data, is_raw, counts_equal
        self.num_lower, self.bounds_at_null = num_lower, bounds_at_null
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
        cdef int64_t last = self.shared - 1
        if last >= 0 and not (last < 2 <= size and text[0] == self.bytes[0] and text[last] == self.bytes[last]):
            order = compare(text, min(size, self.shared), self.bytes, self.shared)
            if order:
                return 0 if order < 0 else self.num_bounds
        if low == self.num_bounds or self.index.codes[low] != code:
            return low
        high = self.run_ends[low]
        while low < high:
            middle = (low + high) >> 1
            if compare(self.text(middle), self.size(middle), text, size) < (1 if self.counts_equal else 0):
                low = middle + 1
            else:
                high = middle
        return low

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Encoded keys
        cdef Block block
        cdef uint64_t heads[BLOCK_ROWS]
        cdef uint32_t *ids = <uint32_t *>out
        cdef Py_ssize_t row
        keys.data, keys.capacity, keys.offsets[0] = NULL, 0, 0
        cdef Fault fault = (
            load(context, key, rows, &block) if self.is_raw else encode(context, key, rows, self.order, &keys)
        )
        if not fault and not self.is_raw:
            block.kind, block.count, block.valid, block.values = Kind.BINARY, rows.count, NULL, &block.own_values[0]
            for row in range(rows.count):
                block.own_values[row] = <size_t>(keys.data + keys.offsets[row])
                block.lengths[row] = keys.offsets[row + 1] - keys.offsets[row]
        cdef const uint8_t **texts = <const uint8_t **>block.values
        if not fault and block.kind != Kind.VOID:
            for row in range(rows.count):
                heads[row] = head(texts[row], block.lengths[row], self.shared)
            search(self.index, heads, 0, rows.count, <const uint8_t *>heads, ids)
            for row in range(rows.count):
                ids[row] = self.settle(texts[row], block.lengths[row], heads[row], ids[row])
        free(keys.data)
        return fault if fault else self.number_parts(&block, ids)
