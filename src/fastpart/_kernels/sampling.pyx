"""Choosing range bounds: which rows Spark samples and which of those become bounds, and counting rows."""

from libc.math cimport log, log1p
from libc.stdint cimport int32_t, int64_t, uint32_t

from fastpart._kernels.random cimport (
    JavaRandom,
    XorShiftRandom,
    byteswap32,
    java_random,
    next_double,
    next_long,
    xorshift_random,
)

import numpy as np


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
