"""Packs key columns of small range side by side into one uint64 for each row, which sorts and groups as they do."""

from libc.stdint cimport UINT64_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastpart._kernels.core.bits cimport leading_zeros, read64, swap64

ctypedef fused number:
    int32_t
    int64_t

cdef enum:
    MAX_STRING_BYTES = 7  # The eighth byte is needed for the length.


cdef inline int bits_for(uint64_t span, bint has_nulls) noexcept nogil:
    return 64 if span >> 63 else 64 - leading_zeros((span + has_nulls) | 1)


def pack_column(uint64_t[::1] packed, int used, const number[::1] values, const uint8_t[::1] nulls):
    """Shift the ``used`` bits up and put the values below them, null lowest.

    Return the bits now used, or 65 if they are too many.
    """
    cdef int64_t row, rows = packed.shape[0]
    cdef uint64_t keep_mask = UINT64_MAX if used > 0 else 0  # Before the first column, `packed` is uninitialized.
    cdef uint64_t base
    cdef bint has_nulls = nulls is not None
    cdef int bits
    if not rows or values.shape[0] != rows or (has_nulls and nulls.shape[0] != rows):
        raise ValueError("each row needs a value")
    cdef number low = values[0], high = low
    with nogil:
        for row in range(rows):
            low, high = min(low, values[row]), max(high, values[row])
        bits, base = bits_for(<uint64_t>high - <uint64_t>low, has_nulls), <uint64_t>low - has_nulls
        if bits < 64 and used + bits <= 64 and has_nulls:
            for row in range(rows):
                # The mask is 0 for a null and all ones otherwise, which lets the compiler vectorize the loop.
                packed[row] = ((packed[row] & keep_mask) << bits
                               | (<uint64_t>values[row] - base) & (<uint64_t>nulls[row] - 1))
        elif bits < 64 and used + bits <= 64:
            for row in range(rows):
                packed[row] = (packed[row] & keep_mask) << bits | <uint64_t>values[row] - base
    return used + bits if bits < 64 and used + bits <= 64 else 65


def strings_to_integers(const int32_t[::1] offsets, const uint8_t[::1] text, int64_t[::1] words):
    """Fill ``words`` from strings, each as its bytes and then its length. Return False if one does not fit."""
    cdef int64_t row, begin, size, rows = words.shape[0]
    cdef uint32_t longest = 0, shortest = MAX_STRING_BYTES
    cdef int32_t signs = 0
    cdef uint64_t word, length_mask
    cdef int length_bits
    if offsets.shape[0] != rows + 1:
        raise ValueError("each row needs a string and a word")
    if offsets[0] < 0 or offsets[rows] > min(text.shape[0], offsets[0] + MAX_STRING_BYTES * rows):
        return False
    with nogil:
        for row in range(rows):
            longest = max(longest, <uint32_t>offsets[row + 1] - <uint32_t>offsets[row])
            shortest = min(shortest, <uint32_t>offsets[row + 1] - <uint32_t>offsets[row])
            signs |= offsets[row + 1]
    if not 0 < longest <= MAX_STRING_BYTES or signs < 0:
        return False
    length_bits = 0 if shortest == longest else 3
    length_mask = (1 << length_bits) - 1
    with nogil:
        for row in range(rows):
            begin, size, word = offsets[row], offsets[row + 1] - offsets[row], 0
            if begin + 8 <= text.shape[0]:
                word = read64(&text[begin])
            elif size:
                memcpy(&word, &text[begin], size)
            word = (swap64(word) & ~(UINT64_MAX >> 8 * size)) >> (64 - 8 * longest)
            words[row] = word << length_bits | size & length_mask
    return True
