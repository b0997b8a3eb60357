"""What combining by key needs beyond pyarrow: each row's group, wide sums, and float sums that ignore order."""

import os

import numpy as np

from libc.math cimport INFINITY, NAN, ldexp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy, memset

from fastpart._kernels.core.bits cimport leading_zeros, prefetch, read64
from fastpart._kernels.core.hash_table cimport Slot, Table, hash_string, make_room, scramble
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


cdef extern from *:
    ctypedef long long int128 "__int128"
    ctypedef unsigned long long uint128 "unsigned __int128"

cdef enum:
    HASH_BATCH_ROWS = 64  # Rows that are hashed, and their slots fetched, before any is looked up.
    # Numbers are grouped by direct indexing if they span less than this many values for each row. A bucket has only a
    # part of a table's ids, so they lie further apart than in the table.
    DENSE_SPAN_PER_ROW = 4
    MAX_SPARSE_SPAN = 1 << 20  # Past this, the index must be no longer than the rows, or it would miss the cache more.
    # Flags in `Sum.specials`.
    NOT_A_NUMBER = 1
    PLUS_INFINITY = 2
    MINUS_INFINITY = 4

# No result depends on the hash, and a secret seed keeps chosen keys from colliding.
cdef uint64_t SEED = int.from_bytes(os.urandom(8), "little")


cdef inline bint same_string(const Keys *keys, int64_t row, int64_t other) noexcept nogil:
    cdef int64_t size, other_size
    cdef int64_t begin = string_at(keys, row, &size), other_begin = string_at(keys, other, &other_size)
    if size != other_size or begin < 0 or other_begin < 0:
        return False
    return not size or not memcmp(keys.text + begin, keys.text + other_begin, size)


cdef inline Outcome group_part(const Keys *keys, bint strings, int64_t start, int64_t stop, Table *table,
                               int32_t *groups, int64_t *first_rows, int64_t *num_groups) noexcept nogil:
    cdef uint64_t[HASH_BATCH_ROWS] hashes
    cdef int32_t[HASH_BATCH_ROWS] sizes
    cdef uint64_t index, mask
    cdef int64_t row, step, begin, size, count = num_groups[0]
    cdef Slot *slots
    cdef int shift
    while start < stop:
        step = min(HASH_BATCH_ROWS, stop - start)
        if not make_room(table, count - num_groups[0] + step):
            return NO_MEMORY
        slots, shift, mask = table.slots, 64 - table.bits, (1ULL << table.bits) - 1
        for row in range(step):
            if strings:
                begin = string_at(keys, start + row, &size)
                if begin < 0:
                    return DAMAGED
                hashes[row] = hash_string(keys.text + begin, size, keys.text_size - begin, SEED)
                sizes[row] = min(size, 9)  # Up to 8 bytes, an equal hash and size prove strings equal.
            else:
                hashes[row] = scramble(read64(keys.items + 8 * (start + row)) ^ SEED)
            prefetch(slots + (hashes[row] >> shift))
        for row in range(step):
            index = hashes[row] >> shift
            while slots[index].group and not (
                slots[index].hash == hashes[row]
                and (not strings or slots[index].size == sizes[row] and (
                    sizes[row] <= 8 or same_string(keys, start + row, first_rows[slots[index].group - 1])
                ))
            ):
                index = (index + 1) & mask
            if not slots[index].group:
                first_rows[count] = start + row
                count += 1
                slots[index] = Slot(hashes[row], count, sizes[row] if strings else 8)
            groups[start + row] = slots[index].group - 1
        start += step
    num_groups[0] = count
    return DONE


cdef bint group_dense_integers(const Keys *keys, int64_t start, int64_t stop, int32_t *groups, int64_t *first_rows,
                               int64_t *num_groups) noexcept nogil:
    """Group numbers that lie close together, as ids and dates often do, by direct indexing; or return False."""
    cdef const uint8_t *items = keys.items
    cdef uint64_t low = read64(items + 8 * start), high = low, index
    cdef int64_t row, count = num_groups[0]
    cdef uint64_t max_span = max(stop - start, min(DENSE_SPAN_PER_ROW * (stop - start), <int64_t>MAX_SPARSE_SPAN))
    for row in range(start, stop):
        low, high = min(low, read64(items + 8 * row)), max(high, read64(items + 8 * row))
        if high - low >= max_span:
            return False
    cdef int32_t *group_by_value = <int32_t *>calloc(high - low + 1, sizeof(int32_t))
    if not group_by_value:
        return False
    for row in range(start, stop):
        index = min(read64(items + 8 * row) - low, high - low)
        if not group_by_value[index]:
            first_rows[count] = row
            count += 1
            group_by_value[index] = count
        groups[row] = group_by_value[index] - 1
    free(group_by_value)
    num_groups[0] = count
    return True


def group_rows(keys, bounds, int64_t expected=0):
    """Number each part's keys as they appear. Return each row's group and each group's first row.

    The hash table starts large enough for the number of keys that is ``expected`` in a part.
    """
    cdef const int64_t[::1] part_bounds = np.array(bounds, np.int64)
    cdef Keys view = read_keys(keys)
    cdef int64_t part, start, stop, num_groups = 0
    longest_part(part_bounds, view.rows)
    if (not part_bounds.shape[0] or part_bounds[0] or part_bounds[part_bounds.shape[0] - 1] != view.rows
            or view.rows >= 1LL << 31):
        raise ValueError("the parts must cover the rows, which must be fewer than 2**31")
    group_array, first_array = pooled(view.rows, np.int32), pooled(view.rows, np.int64)
    cdef int32_t[::1] groups = group_array
    cdef int64_t[::1] first_rows = first_array
    cdef Table table = Table(NULL, 0)
    cdef Outcome outcome = DONE
    with nogil:
        for part in range(part_bounds.shape[0] - 1):
            start, stop = part_bounds[part], part_bounds[part + 1]
            if start == stop or outcome != DONE:
                continue
            if view.text_size < 0 and group_dense_integers(&view, start, stop, &groups[0], &first_rows[0], &num_groups):
                continue
            if 1LL << table.bits > 16 * (stop - start):  # Clearing it would cost more than this part's rows.
                free(table.slots)
                table = Table(NULL, 0)
            elif table.slots:
                memset(table.slots, 0, sizeof(Slot) << table.bits)
            if expected > 0 and not make_room(&table, min(expected, stop - start)):
                outcome = NO_MEMORY
            elif view.text_size < 0:
                outcome = group_part(&view, False, start, stop, &table, &groups[0], &first_rows[0], &num_groups)
            else:
                outcome = group_part(&view, True, start, stop, &table, &groups[0], &first_rows[0], &num_groups)
    free(table.slots)
    check_outcome(outcome)
    return group_array, first_array[:num_groups]


def sum_integers(const uint8_t[::1] items, bint are_wide, const uint8_t[::1] valid, const int32_t[::1] groups,
                 uint8_t[::1] out):
    """Fill ``out`` with each group's 128-bit sum of 64-bit values, or of 128-bit ones if they ``are_wide``.

    ``valid`` has a byte for each row, or is None.
    """
    cdef int64_t row, rows = groups.shape[0], count = out.shape[0] // sizeof(uint128)
    cdef bint all_valid = valid is None
    cdef uint128 value
    if items.shape[0] != rows * (16 if are_wide else 8) or not (all_valid or valid.shape[0] == rows):
        raise ValueError("each row needs a value and a group")
    if not rows and not count:
        return
    if not count or <size_t>&out[0] % 16:
        raise ValueError("the output must have space for the sums, aligned to 16 bytes")
    cdef uint128 *sums = <uint128 *>&out[0]
    with nogil:
        memset(sums, 0, count * sizeof(uint128))
        for row in range(rows):
            if <uint32_t>groups[row] >= count:
                raise ValueError("a group is out of range")
            if all_valid or valid[row]:
                if are_wide:
                    memcpy(&value, &items[16 * row], 16)
                else:
                    value = <uint128><int128><int64_t>read64(&items[8 * row])
                sums[groups[row]] += value


def narrow_sums(const uint8_t[::1] sums, int64_t[::1] out):
    """Tell whether every 128-bit sum fits in an int64, and copy the low halves to ``out`` unless that is None."""
    cdef int64_t index, low, misfits = 0, count = sums.shape[0] // sizeof(uint128)
    cdef bint copies = out is not None
    if copies and out.shape[0] != count:
        raise ValueError("the output must have space for each sum")
    with nogil:
        for index in range(count):
            low = read64(&sums[16 * index])
            misfits |= <int64_t>read64(&sums[16 * index + 8]) ^ (low >> 63)
            if copies:
                out[index] = low
    return not misfits


# The bits of all floats lie on one line, from 2**-1074 up, which is cut into bins of 64. A sum adds up each
# of its three highest bins as an integer. No bin carries into another before the end, so what a value adds,
# and what is too small to keep, is the same in any order and grouping.
cdef struct Sum:
    int128[3] bins
    int64_t count
    int32_t top  # The number of the highest bin.
    uint32_t specials

SUM_BYTES = sizeof(Sum)


cdef inline void raise_top_bin(Sum *total, int32_t top) noexcept nogil:
    cdef int index
    cdef int64_t shift = <int64_t>top - total.top
    for index in range(3):
        total.bins[index] = total.bins[index + shift] if index + shift < 3 else 0
    total.top = top


cdef inline void add_float(Sum *total, uint64_t bits) noexcept nogil:
    cdef int32_t exponent = (bits >> 52) & 0x7FF, lowest_bit = max(exponent - 1, 0), top = (lowest_bit >> 6) + 1, index
    cdef uint64_t fraction = bits & ((1ULL << 52) - 1)
    cdef int128 sign = <int64_t>bits >> 63
    total.count += 1
    if exponent == 0x7FF:
        if fraction:
            total.specials |= NOT_A_NUMBER
        else:
            total.specials |= MINUS_INFINITY if sign else PLUS_INFINITY
        return
    fraction |= <uint64_t>(exponent != 0) << 52
    if top > total.top:
        raise_top_bin(total, top)
    index = 2 - (total.top - top)
    if index >= 0:
        total.bins[index] += (<int128>(fraction >> 1 >> (63 - (lowest_bit & 63))) ^ sign) - sign
    if index >= 1:
        total.bins[index - 1] += (<int128>(fraction << (lowest_bit & 63)) ^ sign) - sign


cdef inline void add_sum(Sum *total, Sum other) noexcept nogil:
    cdef int index
    if other.top > total.top:
        raise_top_bin(total, other.top)
    elif other.top < total.top:
        raise_top_bin(&other, total.top)
    for index in range(3):
        total.bins[index] += other.bins[index]
    total.count += other.count
    total.specials |= other.specials


cdef double round_sum(Sum total) noexcept nogil:
    if total.specials == PLUS_INFINITY:
        return INFINITY
    if total.specials == MINUS_INFINITY:
        return -INFINITY
    if total.specials:
        return NAN
    cdef bint negative = total.bins[2] + ((total.bins[1] + (total.bins[0] >> 64)) >> 64) < 0
    cdef uint64_t[5] words  # The magnitude, lowest first, above a word of zeros.
    cdef int128 carry = 0
    cdef int index
    for index in range(3):
        carry += -total.bins[index] if negative else total.bins[index]
        words[index + 1] = <uint64_t>carry
        carry >>= 64
    words[0], words[4], index = 0, <uint64_t>carry, 4
    while index and not words[index]:
        index -= 1
    if not index:
        return 0.0
    cdef int zeros = leading_zeros(words[index])
    cdef uint128 head = (<uint128>words[index] << 64 | words[index - 1]) << zeros
    # Whatever lies below the leading 64 bits only breaks a tie, so one bit stands for it.
    cdef bint rest = <uint64_t>head != 0 or (index > 2 and words[1] != 0) or (index > 3 and words[2] != 0)
    cdef int exponent = 64 * (total.top + index - 3) - zeros - 1074
    cdef double size = ldexp(<double>(<uint64_t>(head >> 64) | rest), exponent)
    return -size if negative else size


def sum_floats(const uint8_t[::1] items, bint are_sums, const uint8_t[::1] valid, const int32_t[::1] groups,
               uint8_t[::1] out):
    """Fill ``out`` with each group's sum of float64 values, or of earlier sums. ``valid`` may be None."""
    cdef int64_t row, rows = groups.shape[0], count = out.shape[0] // sizeof(Sum)
    cdef int64_t width = sizeof(Sum) if are_sums else 8
    cdef bint all_valid = valid is None
    cdef Sum other
    if items.shape[0] != rows * width or not (all_valid or valid.shape[0] == rows):
        raise ValueError("each row needs a value and a group")
    if not rows and not count:
        return
    if not count or <size_t>&out[0] % 16:
        raise ValueError("the output must have space for the sums, aligned to 16 bytes")
    cdef Sum *sums = <Sum *>&out[0]
    with nogil:
        memset(sums, 0, count * sizeof(Sum))
        for row in range(rows):
            if <uint32_t>groups[row] >= count:
                raise ValueError("a group is out of range")
            if row + 16 < rows:
                prefetch(sums + groups[row + 16])
            if are_sums:
                memcpy(&other, &items[row * sizeof(Sum)], sizeof(Sum))
                add_sum(sums + groups[row], other)
            elif all_valid or valid[row]:
                add_float(sums + groups[row], read64(&items[8 * row]))


def round_sums(const uint8_t[::1] sums):
    """Return each sum as the nearest float, and how many values it holds."""
    cdef int64_t index, count = sums.shape[0] // sizeof(Sum)
    total_array, count_array = np.empty(count), np.empty(count, np.int64)
    cdef double[::1] totals = total_array
    cdef int64_t[::1] counts = count_array
    cdef Sum total
    with nogil:
        for index in range(count):
            memcpy(&total, &sums[index * sizeof(Sum)], sizeof(Sum))
            totals[index], counts[index] = round_sum(total), total.count
    return total_array, count_array


def group_runs(keys):
    """Return each row's group and each group's first row, given that equal keys are adjacent."""
    cdef Keys view = read_keys(keys)
    if view.rows >= 1LL << 31:
        raise ValueError("too many rows to group at once")
    groups_array, firsts_array = pooled(view.rows, np.int32), pooled(view.rows + 1, np.int64)
    groups_array[:1] = firsts_array[0] = 0
    cdef int32_t[::1] groups = groups_array
    cdef int64_t[::1] first_rows = firsts_array
    cdef int64_t row, count = view.rows > 0
    with nogil:
        for row in range(1, view.rows):
            first_rows[count] = row  # It stays only if the row starts a run.
            if view.text_size < 0:
                count += read64(view.items + 8 * row) != read64(view.items + 8 * row - 8)
            else:
                count += not same_string(&view, row, row - 1)
            groups[row] = count - 1
    return groups_array, firsts_array[:count]
