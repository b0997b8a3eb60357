"""Pairs the rows of two windows of ascending keys, a bounded number of pairs at a time."""

from libc.stdint cimport INT64_MIN, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp

from fastpart._kernels.core.bits cimport read64
from fastpart._kernels.order.order_keys cimport Keys, read_keys, string_at

import numpy as np

from fastpart._kernels.core.memory import pooled


cdef enum:
    NONE = -1  # In place of a row: the result has nulls for that side.
    IS_DAMAGED = 2  # From `compare`, which otherwise gives -1, 0 or 1.

NO_ROW = NONE


cdef struct Sides:
    Keys left
    Keys right
    const uint8_t *left_is_null  # NULL if no key of the left has a null.
    uint64_t flip  # The sign bit if the numbers are signed, which makes their order that of unsigned ones.
    bint is_left_at_end
    bint is_right_at_end


cdef struct Output:
    int64_t *left
    int64_t *right
    int64_t count
    int64_t capacity


cdef inline int compare(const Sides *sides, int64_t left_row, int64_t right_row) noexcept nogil:
    cdef uint64_t left, right
    cdef int64_t left_begin, left_size, right_begin, right_size
    cdef int order = 0
    if sides.left.text_size < 0:
        left = read64(sides.left.items + 8 * left_row) ^ sides.flip
        right = read64(sides.right.items + 8 * right_row) ^ sides.flip
        return (left > right) - (left < right)
    left_begin = string_at(&sides.left, left_row, &left_size)
    right_begin = string_at(&sides.right, right_row, &right_size)
    if left_begin < 0 or right_begin < 0:
        return IS_DAMAGED
    if left_size and right_size:
        order = memcmp(sides.left.text + left_begin, sides.right.text + right_begin, min(left_size, right_size))
    if order:
        return (order > 0) - (order < 0)
    return (left_size > right_size) - (left_size < right_size)


cdef inline void emit(Output *out, int64_t left_row, int64_t right_row) noexcept nogil:
    out.left[out.count], out.right[out.count] = left_row, right_row
    out.count += 1


cdef inline void follow_foreign_keys(
    const Sides *sides, int64_t *left_row, int64_t *right_row, Output *out
) noexcept nogil:
    """Pair numbers for as long as each left key's only match is the last one's match, or the row after that.

    The general loop mispredicts a branch at each new key. This one has no branch that depends on where keys change.
    """
    cdef const uint8_t *left = sides.left.items
    cdef const uint8_t *right = sides.right.items
    cdef int64_t *out_left = out.left
    cdef int64_t *out_right = out.right
    cdef int64_t row = left_row[0], match = right_row[0], count = out.count, guess
    cdef int64_t stop = min(sides.left.rows, row + out.capacity - count), last_guess = sides.right.rows - 2
    cdef uint64_t key, previous = read64(right + 8 * match)
    while row < stop:
        key = read64(left + 8 * row)
        guess = match + (key != previous)
        if guess > last_guess or read64(right + 8 * guess) != key or read64(right + 8 * guess + 8) == key:
            break
        out_left[count], out_right[count] = row, guess
        match, previous = guess, key
        row += 1
        count += 1
    left_row[0], right_row[0], out.count = row, match, count


cdef class MergeJoin:
    """A position in each side's window. Every row is passed once, and a key's matches are searched for once.

    Pairs come in key order, then in the left's order, then in the right's. Of equal keys that hold a null, and so do
    not match, the left's come first.
    """

    cdef bint keeps_matched, keeps_unmatched_left, keeps_unmatched_right, only_filters
    cdef readonly int64_t left_row  # The first row of the left that is not finished.
    cdef readonly int64_t right_row  # The first row of the right that is not finished.
    cdef int64_t matches_stop  # The right's rows from `right_row` up to here have one key, which has been matched.
    cdef int64_t matches_done  # How many of them `left_row` has been paired with.
    # These describe the last call of `next_pairs`.
    cdef readonly bint needs_left, needs_right
    cdef readonly bint is_left_a_slice  # Whether the left's rows are consecutive, each once.
    cdef readonly bint lacks_left_rows, lacks_right_rows  # Whether `NO_ROW` is among that side's rows.

    def __init__(self, *, bint keeps_unmatched_left, bint keeps_unmatched_right, bint only_filters):
        """A join that ``only_filters`` gives a left row at most once: if it is unmatched and kept, or matched."""
        self.keeps_unmatched_left, self.keeps_unmatched_right = keeps_unmatched_left, keeps_unmatched_right
        self.only_filters = only_filters
        self.keeps_matched = not (only_filters and keeps_unmatched_left)

    def restart_left(self):
        """Go on with a new window of the left, once it `needs_left`."""
        self.left_row = 0

    def restart_right(self):
        """Go on with a new window of the right that starts with the old one's `right_row`, once it `needs_right`."""
        self.right_row = self.matches_stop = 0

    def next_pairs(self, left_keys, right_keys, const uint8_t[::1] left_is_null, int64_t max_pairs, *,
                   bint is_left_at_end, bint is_right_at_end):
        """Return the rows of the left and of the right in the next pairs.

        The keys of both sides are int64, or uint64, or byte strings. With fewer than ``max_pairs``, the join either
        needs a new window or has ended.
        """
        cdef Sides sides
        sides.flip = 0
        if getattr(left_keys, "dtype", None) == np.int64:
            left_keys, right_keys, sides.flip = left_keys.view(np.uint64), right_keys.view(np.uint64), INT64_MIN
        sides.left, sides.right = read_keys(left_keys), read_keys(right_keys)
        sides.is_left_at_end, sides.is_right_at_end = is_left_at_end, is_right_at_end
        if (sides.left.text_size < 0) != (sides.right.text_size < 0):
            raise TypeError("the keys of both sides must have the same form")
        if self.left_row > sides.left.rows or self.matches_stop > sides.right.rows or max_pairs < 1:
            raise ValueError("the position lies outside the keys, or there is no room for a pair")
        sides.left_is_null = NULL
        if left_is_null is not None and sides.left.rows:
            if left_is_null.shape[0] != sides.left.rows or sides.left.text_size < 0:
                raise ValueError("only byte strings can hold a null, and each needs a flag")
            sides.left_is_null = &left_is_null[0]
        pairs = pooled(2 * max_pairs, np.int64)
        cdef int64_t[::1] rows = pairs
        cdef Output out = Output(&rows[0], &rows[max_pairs], 0, max_pairs)
        cdef bint is_intact
        self.needs_left = self.needs_right = self.lacks_left_rows = self.lacks_right_rows = False
        self.is_left_a_slice = True
        with nogil:
            is_intact = self.advance(&sides, &out)
        if not is_intact:
            raise ValueError("damaged keys: an offset lies outside them")
        return pairs[:out.count], pairs[max_pairs:max_pairs + out.count]

    cdef bint advance(self, const Sides *sides, Output *out) noexcept nogil:
        cdef int order
        while out.count < out.capacity:
            if self.left_row == sides.left.rows and not sides.is_left_at_end:
                self.needs_left = True
                break
            if self.right_row == sides.right.rows:
                self.needs_right = not sides.is_right_at_end
                if self.needs_right or self.left_row == sides.left.rows:
                    break
                order = -1
            elif self.left_row == sides.left.rows:
                order = 1
            else:
                order = compare(sides, self.left_row, self.right_row)
            if order == IS_DAMAGED:
                return False
            if order > 0:
                self.pass_right(out)
            elif order < 0 or (sides.left_is_null != NULL and sides.left_is_null[self.left_row]):
                self.pass_unmatched_left(out)
            elif self.matches_stop > self.right_row or self.find_matches(sides):
                self.pair_matches(sides, out)
            else:
                self.needs_right = True
                break
        return True

    cdef inline void pass_right(self, Output *out) noexcept nogil:
        if self.matches_stop == self.right_row:  # The row has no match.
            self.matches_stop += 1
            if self.keeps_unmatched_right:
                emit(out, NONE, self.right_row)
                self.is_left_a_slice, self.lacks_left_rows = False, True
        self.right_row = self.matches_stop

    cdef inline void pass_unmatched_left(self, Output *out) noexcept nogil:
        if self.keeps_unmatched_left:
            emit(out, self.left_row, NONE)
            self.lacks_right_rows = True
        else:
            self.is_left_a_slice = False
        self.left_row += 1

    cdef inline bint find_matches(self, const Sides *sides) noexcept nogil:
        """Find where the matches of `left_row` end, or return False if the right's next window may have more."""
        cdef int64_t stop = self.right_row + 1
        if not self.only_filters:  # A filter needs just one match.
            while stop < sides.right.rows and compare(sides, self.left_row, stop) == 0:
                stop += 1
            if stop == sides.right.rows and not sides.is_right_at_end:
                return False
        self.matches_stop = stop
        return True

    cdef inline void pair_matches(self, const Sides *sides, Output *out) noexcept nogil:
        cdef int64_t num_matches = self.matches_stop - self.right_row, first = self.right_row + self.matches_done
        cdef int64_t row, count = min(self.matches_stop - first, out.capacity - out.count)
        if self.keeps_matched:
            for row in range(first, first + count):
                emit(out, self.left_row, row)
        self.matches_done += count
        if self.matches_done == num_matches:
            self.left_row += 1
            self.matches_done = 0
        if num_matches > 1 or not self.keeps_matched:
            self.is_left_a_slice = False
        elif sides.left.text_size < 0:
            follow_foreign_keys(sides, &self.left_row, &self.right_row, out)
            self.matches_stop = self.right_row + 1
