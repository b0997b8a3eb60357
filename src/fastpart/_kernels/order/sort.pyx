"""A stable radix sort of order keys: unsigned 64-bit numbers, or strings compared as unsigned bytes."""

import numpy as np

from libc.stdint cimport UINT32_MAX, UINT64_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset

from fastpart._kernels.core.bits cimport leading_zeros, prefetch, read64, swap64
from fastpart._kernels.order.order_keys cimport (
    DAMAGED,
    DONE,
    NO_MEMORY,
    Keys,
    Outcome,
    check_outcome,
    longest_part,
    read_keys,
    string_at,
)

from fastpart._kernels.core.memory import pooled

cdef enum:
    INSERTION_SORT_ROWS = 24  # Insertion sorts this many rows faster than another radix pass would.
    # A pass over rows that fit the CPU cache can use more bits, and so more buckets, than one over more rows.
    CACHED_ROWS = 1 << 16
    CACHED_BITS = 16
    UNCACHED_BITS = 9
    # Numbers in a narrow range are sorted from their lowest digit up, in at most this many passes of this many bits.
    MAX_DIGITS = 3
    DIGIT_BITS = 11
    MIN_DIGIT_SORT_ROWS = 1 << 12  # With fewer, clearing and adding up each digit's counts costs too much.
    # More rows than this miss the CPU cache in every pass, and gain only if they need at most two smaller digits.
    MAX_CACHED_DIGIT_ROWS = 1 << 18
    MAX_UNCACHED_SPAN = (1 << 19) - 1
    # A string is sorted by one word at a time: seven of its bytes, then how many are left, up to HAS_MORE_BYTES.
    WORD_BYTES = 7
    HAS_MORE_BYTES = 8
    LOOK_AHEAD = 16  # How many rows ahead the offsets are prefetched.


cdef struct Entry:
    uint64_t word
    int64_t row


cdef struct Tie:
    # A range of entries whose strings are equal in their first `depth` bytes.
    int64_t start
    int64_t stop
    int64_t depth


cdef inline void insertion_sort(const Entry *entries, Entry *out, int64_t count) noexcept nogil:
    """Sort into ``out``, which may be the input."""
    cdef int64_t index, position
    cdef Entry entry
    for index in range(count):
        entry, position = entries[index], index
        while position and out[position - 1].word > entry.word:
            out[position] = out[position - 1]
            position -= 1
        out[position] = entry


cdef Outcome radix_sort(Entry *entries, Entry *spare, int64_t count) noexcept nogil:
    """Distribute the entries over about one bucket for each row, across the range of their values, and recurse."""
    cdef uint64_t low = entries[0].word, high = low, word, bucket, buckets
    cdef int64_t index, start = 0, size, largest = 0
    cdef bint is_unsorted = False
    cdef int bits, shift
    if count <= INSERTION_SORT_ROWS:
        insertion_sort(entries, entries, count)
        return DONE
    for index in range(count):
        word = entries[index].word
        is_unsorted |= word < high
        low, high = min(low, word), max(high, word)
    if not is_unsorted:
        return DONE
    bits = min(65 - leading_zeros(count), CACHED_BITS) if count <= 2 * CACHED_ROWS else UNCACHED_BITS
    shift = max(64 - leading_zeros(high - low) - bits, 0)
    buckets = ((high - low) >> shift) + 1
    cdef int64_t *positions = <int64_t *>calloc(buckets, sizeof(int64_t))
    if not positions:
        return NO_MEMORY
    for index in range(count):
        positions[(entries[index].word - low) >> shift] += 1
    for bucket in range(buckets):
        size = positions[bucket]
        positions[bucket] = start
        start += size
        largest = max(largest, size)
    for index in range(count):
        bucket = (entries[index].word - low) >> shift
        spare[positions[bucket]] = entries[index]
        prefetch(spare + positions[bucket] + 4)
        positions[bucket] += 1
    cdef Outcome outcome = DONE
    if shift and largest > INSERTION_SORT_ROWS:
        start = 0
        for bucket in range(buckets):
            if positions[bucket] - start > INSERTION_SORT_ROWS and outcome == DONE:
                outcome = radix_sort(spare + start, entries + start, positions[bucket] - start)
            start = positions[bucket]
    free(positions)
    if outcome == DONE:
        insertion_sort(spare, entries, count)  # No entry is more than INSERTION_SORT_ROWS from its sorted position.
    return outcome


cdef inline Outcome load_words(const Keys *keys, uint64_t flip, Entry *entries, int64_t count,
                               int64_t depth) noexcept nogil:
    cdef int64_t index, begin, size, left
    cdef uint64_t word
    for index in range(count):
        if index + LOOK_AHEAD < count:
            prefetch(keys.items + 8 * entries[index + LOOK_AHEAD].row)
        begin = string_at(keys, entries[index].row, &size)
        if begin < 0 or size < depth:
            return DAMAGED
        begin += depth
        left, word = min(size - depth, HAS_MORE_BYTES), 0
        if begin + 8 <= keys.text_size:
            word = read64(keys.text + begin)
        elif left:
            memcpy(&word, keys.text + begin, left)
        word = swap64(word) & ~(<uint64_t>-1 >> 8 * min(left, WORD_BYTES))
        entries[index].word = (word | left) ^ flip
    return DONE


cdef Outcome sort_strings(const Keys *keys, uint64_t flip, Entry *entries, Entry *spare,
                          int64_t count) noexcept nogil:
    """Sort by the first word, then each run of ties by its next. Recursion would overflow on long strings."""
    cdef int64_t pending = 0, capacity = 0, start, stop
    cdef Tie tie = Tie(0, count, 0)
    cdef Tie *ties = NULL
    cdef Tie *grown
    cdef Outcome outcome
    while True:
        outcome = load_words(keys, flip, entries + tie.start, tie.stop - tie.start, tie.depth)
        if outcome == DONE:
            outcome = radix_sort(entries + tie.start, spare, tie.stop - tie.start)
        start = tie.start
        while start < tie.stop and outcome == DONE:
            stop = start + 1
            while stop < tie.stop and entries[stop].word == entries[start].word:
                stop += 1
            if stop - start > 1 and <uint8_t>(entries[start].word ^ flip) == HAS_MORE_BYTES:
                if pending == capacity:
                    capacity = 2 * capacity + 64
                    grown = <Tie *>realloc(ties, capacity * sizeof(Tie))
                    if not grown:
                        outcome = NO_MEMORY
                        break
                    ties = grown
                ties[pending] = Tie(start, stop, tie.depth + WORD_BYTES)
                pending += 1
            start = stop
        if outcome != DONE or not pending:
            free(ties)
            return outcome
        pending -= 1
        tie = ties[pending]


cdef bint sort_narrow_numbers(const Keys *keys, uint64_t flip, int64_t *rows, int64_t count,
                              uint64_t *words) noexcept nogil:
    """Sort numbers whose span has few digits, or return False. ``words`` has room for twice ``count``.

    Such a number shares one word with its row, so each pass moves half the bytes that one of `radix_sort` does.
    """
    cdef uint32_t[MAX_DIGITS << DIGIT_BITS] counts
    cdef uint32_t *positions
    cdef uint64_t *spare = words + count
    cdef uint64_t low = UINT64_MAX, high = 0, word
    cdef int64_t index
    cdef uint32_t start, size
    cdef bint is_unsorted = False
    cdef int digit, shift
    cdef uint64_t max_span = UINT32_MAX if count <= MAX_CACHED_DIGIT_ROWS else MAX_UNCACHED_SPAN
    if max(keys.rows, count) > UINT32_MAX:
        return False
    for index in range(count):
        if <uint64_t>rows[index] >= <uint64_t>keys.rows:
            return False
        word = words[index] = read64(keys.items + 8 * rows[index]) ^ flip
        is_unsorted |= word < high
        low, high = min(low, word), max(high, word)
        if high - low > max_span:
            return False
    if not is_unsorted:
        return True
    cdef int bits = 64 - leading_zeros(high - low)
    cdef int num_digits = (bits + DIGIT_BITS - 1) // DIGIT_BITS, digit_bits = (bits + num_digits - 1) // num_digits
    cdef uint64_t mask = (1ULL << digit_bits) - 1
    memset(counts, 0, sizeof(uint32_t) * num_digits << digit_bits)
    for index in range(count):
        word = words[index] - low
        words[index] = word << 32 | <uint32_t>rows[index]
        counts[word & mask] += 1
        if num_digits > 1:
            counts[(1 << digit_bits) + (word >> digit_bits & mask)] += 1
        if num_digits > 2:
            counts[(2 << digit_bits) + (word >> 2 * digit_bits)] += 1
    for digit in range(num_digits):
        positions, shift, start = &counts[digit << digit_bits], 32 + digit * digit_bits, 0
        for index in range(1 << digit_bits):
            size = positions[index]
            positions[index] = start
            start += size
        if digit == num_digits - 1:
            scatter_by_digit(words, <uint64_t *>rows, count, positions, shift, mask, UINT32_MAX)
        else:
            scatter_by_digit(words, spare, count, positions, shift, mask, UINT64_MAX)
            words, spare = spare, words
    return True


cdef inline void scatter_by_digit(const uint64_t *words, uint64_t *out, int64_t count, uint32_t *positions, int shift,
                                  uint64_t mask, uint64_t kept_bits) noexcept nogil:
    cdef int64_t index
    cdef uint64_t word
    cdef uint32_t position
    for index in range(count):
        word = words[index]
        position = positions[word >> shift & mask]
        positions[word >> shift & mask] = position + 1
        out[position] = word & kept_bits
        prefetch(out + position + 8)


cdef Outcome sort_part(const Keys *keys, uint64_t flip, int64_t *rows, int64_t count,
                       Entry *entries) noexcept nogil:
    cdef int64_t index, row
    cdef Outcome outcome
    if keys.text_size < 0 and count >= MIN_DIGIT_SORT_ROWS:
        if sort_narrow_numbers(keys, flip, rows, count, <uint64_t *>entries):
            return DONE
    for index in range(count):
        row = entries[index].row = rows[index]
        if <uint64_t>row >= <uint64_t>keys.rows:
            return DAMAGED
        if keys.text_size < 0:
            entries[index].word = read64(keys.items + 8 * row) ^ flip
    if keys.text_size < 0:
        outcome = radix_sort(entries, entries + count, count)
    else:
        outcome = sort_strings(keys, flip, entries, entries + count, count)
    for index in range(count):
        rows[index] = entries[index].row
    return outcome


def sort_parts(keys, int64_t[::1] rows, bounds, bint descending=False):
    """Reorder each ``rows[bounds[i]:bounds[i + 1]]`` by the keys of those rows; ties keep their order."""
    cdef const int64_t[::1] part_bounds = np.array(bounds, np.int64)
    cdef Keys view = read_keys(keys)
    cdef uint64_t flip = UINT64_MAX if descending else 0  # Inverting every bit reverses the order.
    cdef int64_t part, count, longest = longest_part(part_bounds, rows.shape[0])
    cdef int64_t[::1] scratch = pooled(4 * longest, np.int64)
    cdef Outcome outcome = DONE
    with nogil:
        for part in range(part_bounds.shape[0] - 1):
            count = part_bounds[part + 1] - part_bounds[part]
            if count > 1 and outcome == DONE:
                outcome = sort_part(&view, flip, &rows[part_bounds[part]], count, <Entry *>&scratch[0])
    check_outcome(outcome)


def argsort(keys, bint descending=False):
    """Return the row numbers in the order of their keys; ties keep their order."""
    rows = np.arange(len(keys), dtype=np.int64)
    sort_parts(keys, rows, [0, len(keys)], descending)
    return rows
