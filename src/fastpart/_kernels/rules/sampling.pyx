"""Choosing range bounds: which rows Spark samples and which of those become bounds, and counting rows."""

from libc.math cimport log, log1p
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint32_t

from fastpart._kernels.core.random cimport (
    JavaRandom,
    XorShiftRandom,
    byteswap32,
    java_random,
    next_double,
    next_long,
    xorshift_random,
)

import numpy as np

from fastpart._kernels.core.memory import pooled


def reservoir(int64_t num_rows, int64_t size, uint32_t partition, uint32_t rdd_id):
    """Return the rows in each slot of a partition's reservoir."""
    slots = np.arange(min(num_rows, size), dtype=np.int64)
    cdef int64_t[::1] rows = slots
    cdef XorShiftRandom random = xorshift_random(byteswap32(partition ^ rdd_id << 16))
    cdef int64_t row, slot
    with nogil:
        for row in range(size, num_rows):
            slot = <int64_t>(next_double(&random) * (row + 1))
            if slot < size:
                rows[slot] = row
    return slots


def resample(list partition_sizes, double fraction, uint32_t rdd_id):
    """Return the rows that RDD.sample keeps of each of the oversized partitions."""
    cdef JavaRandom seeds = java_random(byteswap32(~rdd_id))
    return [bernoulli(num_rows, fraction, next_long(&seeds)) for num_rows in partition_sizes]


cdef bernoulli(int64_t num_rows, double fraction, int64_t seed):
    cdef XorShiftRandom random = xorshift_random(seed)
    cdef int64_t row = 0
    cdef list rows = []
    while row < num_rows:
        if fraction <= 0.4:  # Spark then draws the gaps between rows.
            row += <int64_t>(log(max(next_double(&random), 5e-11)) / log1p(-fraction))
        if row < num_rows and (fraction <= 0.4 or next_double(&random) <= fraction):
            rows.append(row)
        row += 1
    return np.array(rows, np.int64)


def choose_bounds(const double[::1] totals, const int64_t[::1] ranks, Py_ssize_t num_partitions):
    """Return which sorted candidates become bounds, given their running weight and their rank among distinct keys."""
    cdef Py_ssize_t at, count = min(num_partitions, totals.shape[0])
    cdef double step = totals[totals.shape[0] - 1] / count if count else 0
    cdef double target = step
    cdef int64_t last_rank = -1
    cdef list chosen = []
    for at in range(totals.shape[0]):
        if len(chosen) < count - 1 and totals[at] >= target and ranks[at] > last_rank:
            chosen.append(at)
            target, last_rank = target + step, ranks[at]
    return np.array(chosen, np.int64)


def count_ids(const int32_t[::1] ids, Py_ssize_t num_partitions):
    """Do as np.bincount, without its copy to int64. Ids outside ``0..num_partitions - 1`` are not counted."""
    result = np.zeros(num_partitions, np.int64)
    cdef int64_t[::1] counts = result
    cdef Py_ssize_t row
    with nogil:
        for row in range(ids.shape[0]):
            if 0 <= ids[row] < num_partitions:
                counts[ids[row]] += 1
    return result


def jitter(int64_t[::1] hashes, int64_t first_row, int64_t stride):
    """Turn the hash of each stratum of ``stride`` rows, from ``first_row`` on, into a row within that stratum."""
    cdef int64_t at, rest
    if stride < 1:
        raise ValueError("the stride must be positive")
    with nogil:
        for at in range(hashes.shape[0]):
            rest = hashes[at] % stride
            hashes[at] = first_row + at * stride + rest + (stride & rest >> 63)


def low_draws(uint32_t first, int64_t rows, uint32_t factor, uint32_t highest):
    """Row ``i`` draws ``(first + i) * factor`` in 32 bits. Return the rows that draw at most ``highest``."""
    found_array = pooled(rows + 1, np.int64)
    cdef int64_t[::1] found = found_array
    cdef int64_t row, count = 0
    cdef uint32_t drawn = first * factor
    with nogil:
        for row in range(rows):
            found[count] = row
            count += drawn <= highest
            drawn += factor
    return found_array[:count].copy()


def running_totals(const int64_t[::1] counts, int64_t most=INT64_MAX):
    """Return 0 and then the sums so far, as floats. No count adds more than ``most``."""
    totals_array = pooled(counts.shape[0] + 1, np.float64)
    cdef double[::1] totals = totals_array
    cdef int64_t at, total = 0
    totals[0] = 0
    with nogil:
        for at in range(counts.shape[0]):
            total += min(counts[at], most)
            totals[at + 1] = total
    return totals_array


def ascends(const int64_t[::1] values):
    """Tell whether no value is below the one before. It stops soon after the first that is."""
    cdef int64_t start = 1, row, falls = 0
    with nogil:
        while start < values.shape[0] and not falls:
            for row in range(start, min(start + 2048, values.shape[0])):
                falls |= -<int64_t>(values[row] < values[row - 1])
            start += 2048
    return not falls


def tally_ascending(const int64_t[::1] values, const int64_t[::1] rows):
    """For each distinct value at ``rows``, return where its run ends and its count in ``rows``. Both inputs ascend."""
    ends_array, counts_array = pooled(2 * rows.shape[0], np.int64).reshape(2, -1)
    cdef int64_t[::1] ends = ends_array, counts = counts_array
    cdef int64_t at, row, end = 0, found = 0
    with nogil:
        for at in range(rows.shape[0]):
            row = rows[at]
            if not 0 <= row < values.shape[0]:
                raise IndexError("a row is out of range")
            if row >= end:
                end = row + 1
                while end < values.shape[0] and values[end] == values[row]:
                    end += 1
                ends[found], counts[found], found = end, 0, found + 1
            counts[found - 1] += 1
    return ends_array[:found], counts_array[:found]
