"""A stable radix sort of order keys: unsigned 64-bit numbers, or strings compared as unsigned bytes."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy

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

ctypedef fused number:
    int32_t
    int64_t

cdef enum:
    FEW = 24  # Insertion sorts this many rows faster than another radix pass would.
    CACHED_ROWS = 1 << 16
    CACHED_BITS = 16
    UNCACHED_BITS = 9
    # A string is sorted by one word at a time: seven of its bytes, then how many are left, up to MORE.
    WORD_BYTES = 7
    MORE = 8
    LOOK_AHEAD = 16


cdef struct Entry:
    uint64_t word
    int64_t row


cdef struct Tie:
    int64_t start
    int64_t stop
    int64_t depth


cdef inline void insertion_sort(const Entry *entries, Entry *out, int64_t count) noexcept nogil:
    """Sort into ``out``, which may be the input."""
    cdef int64_t at, place
    cdef Entry entry
    for at in range(count):
        entry, place = entries[at], at
        while place and out[place - 1].word > entry.word:
            out[place] = out[place - 1]
            place -= 1
        out[place] = entry


cdef Outcome radix_sort(Entry *entries, Entry *spare, int64_t count) noexcept nogil:
    """Deal the entries into about as many buckets as there are rows, over the range that they really span."""
    cdef uint64_t low = entries[0].word, high = low, word, bucket, buckets
    cdef int64_t at, start = 0, size, largest = 0
    cdef bint falls = False
    cdef int bits, shift
    if count <= FEW:
        insertion_sort(entries, entries, count)
        return DONE
    for at in range(count):
        word = entries[at].word
        falls |= word < high
        low, high = min(low, word), max(high, word)
    if not falls:
        return DONE
    bits = min(65 - leading_zeros(count), CACHED_BITS) if count <= 2 * CACHED_ROWS else UNCACHED_BITS
    shift = max(64 - leading_zeros(high - low) - bits, 0)
    buckets = ((high - low) >> shift) + 1
    cdef int64_t *places = <int64_t *>calloc(buckets, sizeof(int64_t))
    if not places:
        return NO_MEMORY
    for at in range(count):
        places[(entries[at].word - low) >> shift] += 1
    for bucket in range(buckets):
        size = places[bucket]
        places[bucket] = start
        start += size
        largest = max(largest, size)
    for at in range(count):
        bucket = (entries[at].word - low) >> shift
        spare[places[bucket]] = entries[at]
        prefetch(spare + places[bucket] + 4)
        places[bucket] += 1
    cdef Outcome outcome = DONE
    if shift and largest > FEW:
        start = 0
        for bucket in range(buckets):
            if places[bucket] - start > FEW and outcome == DONE:
                outcome = radix_sort(spare + start, entries + start, places[bucket] - start)
            start = places[bucket]
    free(places)
    if outcome == DONE:
        insertion_sort(spare, entries, count)  # No entry is more than FEW places from home.
    return outcome


cdef inline Outcome load_words(const Keys *keys, uint64_t flip, Entry *entries, int64_t count,
                               int64_t depth) noexcept nogil:
    cdef int64_t at, begin, size, left
    cdef uint64_t word
    for at in range(count):
        if at + LOOK_AHEAD < count:
            prefetch(keys.items + 8 * entries[at + LOOK_AHEAD].row)
        begin = string_at(keys, entries[at].row, &size)
        if begin < 0 or size < depth:
            return DAMAGED
        begin += depth
        left, word = min(size - depth, MORE), 0
        if begin + 8 <= keys.text_size:
            word = read64(keys.text + begin)
        elif left:
            memcpy(&word, keys.text + begin, left)
        word = swap64(word) & ~(<uint64_t>-1 >> 8 * min(left, WORD_BYTES))
        entries[at].word = (word | left) ^ flip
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
            if stop - start > 1 and <uint8_t>(entries[start].word ^ flip) == MORE:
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


cdef Outcome sort_part(const Keys *keys, uint64_t flip, int64_t *rows, int64_t count,
                       Entry *entries) noexcept nogil:
    cdef int64_t at, row
    cdef Outcome outcome
    for at in range(count):
        row = entries[at].row = rows[at]
        if <uint64_t>row >= <uint64_t>keys.rows:
            return DAMAGED
        if keys.text_size < 0:
            entries[at].word = read64(keys.items + 8 * row) ^ flip
    if keys.text_size < 0:
        outcome = radix_sort(entries, entries + count, count)
    else:
        outcome = sort_strings(keys, flip, entries, entries + count, count)
    for at in range(count):
        rows[at] = entries[at].row
    return outcome


def sort_parts(keys, int64_t[::1] rows, bounds, bint descending=False):
    """Reorder each ``rows[bounds[i]:bounds[i + 1]]`` by the keys of those rows; ties keep their order."""
    cdef const int64_t[::1] cuts = np.array(bounds, np.int64)
    cdef Keys view = read_keys(keys)
    cdef uint64_t flip = -<uint64_t>descending
    cdef int64_t part, count, longest = longest_part(cuts, rows.shape[0])
    cdef int64_t[::1] scratch = np.empty(4 * longest, np.int64)
    cdef Outcome outcome = DONE
    with nogil:
        for part in range(cuts.shape[0] - 1):
            count = cuts[part + 1] - cuts[part]
            if count > 1 and outcome == DONE:
                outcome = sort_part(&view, flip, &rows[cuts[part]], count, <Entry *>&scratch[0])
    check_outcome(outcome)


def argsort(keys, bint descending=False):
    """Return the row numbers in the order of their keys; ties keep their order."""
    rows = np.arange(len(keys), dtype=np.int64)
    sort_parts(keys, rows, [0, len(keys)], descending)
    return rows


def match_sorted(const int64_t[::1] ours, const int64_t[::1] theirs):
    """Both ascend. Return, for each of ours, how many of theirs are lower and how many equal, and if always 1."""
    lower_array, equal_array = pooled(2 * ours.shape[0], np.int64).reshape(2, -1)
    cdef int64_t[::1] lower = lower_array, equal = equal_array
    cdef int64_t row, start = 0, stop = 0, others = 0
    with nogil:
        for row in range(ours.shape[0]):
            if not row or ours[row] != ours[row - 1]:
                start = stop
                while start < theirs.shape[0] and theirs[start] < ours[row]:
                    start += 1
                stop = start
                while stop < theirs.shape[0] and theirs[stop] == ours[row]:
                    stop += 1
                others |= stop - start - 1
            lower[row], equal[row] = start, stop - start
    return lower_array, equal_array, not others


def run_heads(const number[::1] values):
    """Return the values without those that repeat the one before."""
    heads_array = pooled(values.shape[0] + 1, f"i{sizeof(number)}")
    cdef number[::1] heads = heads_array
    cdef int64_t row, count = values.shape[0] > 0
    with nogil:
        heads[0] = values[0] if count else 0
        for row in range(1, values.shape[0]):
            heads[count] = values[row]
            count += values[row] != values[row - 1]
    return heads_array[:count]
