"""Packs narrow key columns side by side into one uint64 a row, which orders and groups as they do."""

from libc.stdint cimport INT64_MIN, UINT64_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from fastpart._kernels.bits cimport leading_zeros, read64, swap64

cdef enum:
    MOST_BYTES = 7


def number_words(const uint8_t[::1] items, int width, uint64_t[::1] words):
    """Fill ``words`` from signed integers of 4 or 8 bytes."""
    cdef int64_t row
    cdef int32_t narrow
    if width not in (4, 8) or items.shape[0] != width * words.shape[0]:
        raise ValueError("each row needs a number and a word")
    with nogil:
        for row in range(words.shape[0] if width == 8 else 0):
            words[row] = read64(&items[8 * row]) ^ <uint64_t>INT64_MIN
        for row in range(words.shape[0] if width == 4 else 0):
            memcpy(&narrow, &items[4 * row], 4)
            words[row] = <uint64_t><int64_t>narrow ^ <uint64_t>INT64_MIN


def text_words(const int32_t[::1] offsets, const uint8_t[::1] text, uint64_t[::1] words):
    """Fill ``words`` from strings, each as its bytes and then its length. Return False if one does not fit."""
    cdef int64_t row, size, begin, longest = 0, shortest = MOST_BYTES
    cdef uint64_t word
    cdef int length_bits
    if offsets.shape[0] != words.shape[0] + 1:
        raise ValueError("each row needs a string and a word")
    if offsets[0] < 0 or offsets[words.shape[0]] > min(text.shape[0], offsets[0] + MOST_BYTES * words.shape[0]):
        return False
    for row in range(words.shape[0]):
        size = <int64_t>offsets[row + 1] - offsets[row]
        longest, shortest = max(longest, size), min(shortest, size)
    if not 0 < longest <= MOST_BYTES or shortest < 0:
        return False
    length_bits = 3 * (shortest != longest)
    with nogil:
        for row in range(words.shape[0]):
            begin, size, word = offsets[row], offsets[row + 1] - offsets[row], 0
            if begin + 8 <= text.shape[0]:
                word = read64(&text[begin])
            elif size:
                memcpy(&word, &text[begin], size)
            word = (swap64(word) & ~(UINT64_MAX >> 8 * size)) >> (64 - 8 * longest)
            words[row] = word << length_bits | (size if length_bits else 0)
    return True


def append_words(uint64_t[::1] packed, int used, const uint64_t[::1] words, const uint8_t[::1] nulls):
    """Shift the ``used`` bits up to make room for the words, with null first. Return the bits now used, or 65."""
    cdef int64_t row, rows = packed.shape[0]
    cdef uint64_t low = UINT64_MAX, high = 0, kept = -<uint64_t>(used > 0)
    cdef bint has_nulls = nulls is not None
    cdef int bits
    if words.shape[0] != rows or (has_nulls and nulls.shape[0] != rows):
        raise ValueError("each row needs a word")
    with nogil:
        for row in range(rows):
            low, high = min(low, words[row]), max(high, words[row])
        bits = 64 if high - low >> 63 else 64 - leading_zeros(high - low + has_nulls | 1)
        if bits < 64 and used + bits <= 64 and has_nulls:
            for row in range(rows):
                packed[row] = (packed[row] & kept) << bits | (words[row] - low + 1) & (<uint64_t>nulls[row] - 1)
        elif bits < 64 and used + bits <= 64:
            for row in range(rows):
                packed[row] = (packed[row] & kept) << bits | words[row] - low
    return used + bits if bits < 64 and used + bits <= 64 else 65
