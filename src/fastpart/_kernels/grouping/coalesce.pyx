"""Spark's rules for merging partitions.

Locations are two arrays: parent ``p`` is on the hosts ``hosts[starts[p]:starts[p + 1]]``, numbered from 0.
"""

import numpy as np

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint32_t
from libc.string cimport memcpy

from fastpart._kernels.core.random cimport (
    JavaRandom,
    XorShiftRandom,
    byteswap32,
    java_random,
    next_int,
    xorshift_random,
)

cdef enum:
    COALESCER_SEED = 7919
    LISTED_REPLICAS = 3
    CACHED_IDS = 8192


def round_robin_start(int32_t source, int32_t num_partitions, bint xorshift):
    """Return the draw from which RDD.coalesce(shuffle = true) counts for one input partition."""
    cdef XorShiftRandom current = xorshift_random(source)
    cdef JavaRandom older = java_random(byteswap32(<uint32_t>source))
    return next_int(&current, num_partitions) if xorshift else next_int(&older, num_partitions)


def deal_rows(int32_t[::1] ids, int64_t first_id, int64_t num_partitions, int64_t batch, int64_t first_row):
    """Fill ``ids`` for rows dealt in batches from ``first_id`` on, leaving out the first ``first_row``."""
    cdef int64_t lap = min(num_partitions * batch, ids.shape[0]), filled, step
    cdef int64_t current = (first_id + first_row // batch) % num_partitions, dealt = first_row % batch
    with nogil:
        for filled in range(lap):
            ids[filled] = <int32_t>current
            dealt += 1
            if dealt == batch:
                dealt, current = 0, current + 1 if current + 1 < num_partitions else 0
        # The rest repeats. Copy whole cycles, doubling only while the source stays in cache.
        filled = lap
        while filled < ids.shape[0]:
            step = min(lap, ids.shape[0] - filled)
            memcpy(&ids[filled], &ids[0], step * sizeof(int32_t))
            filled += step
            lap = filled if filled < CACHED_IDS else lap


cdef struct Bins:
    int32_t *group_of  # By parent; -1 until it is placed.
    int32_t *rank_of  # By parent: how many joined its group before it.
    int32_t *size  # By group.
    int32_t *host_of  # By group.


cdef inline void offer(Bins *bins, Py_ssize_t parent, Py_ssize_t group) noexcept nogil:
    if bins.group_of[parent] < 0:
        bins.group_of[parent] = <int32_t>group
        bins.rank_of[parent] = bins.size[group]
        bins.size[group] += 1


cdef void set_up_groups(
    Bins *bins, const int64_t[::1] starts, const int32_t[::1] hosts, Py_ssize_t num_hosts,
    Py_ssize_t num_groups, Py_ssize_t coupons, JavaRandom *random,
):
    """Give each group a host and a first parent, as DefaultPartitionCoalescer.setupGroups does."""
    cdef Py_ssize_t num_parents = starts.shape[0] - 1, listed = 0, made = 0, at, parent, replica, group
    # The list has every parent's first host, then the second ones, then the third.
    cdef int32_t[::1] parent_at = np.empty(LISTED_REPLICAS * num_parents, np.int32)
    cdef Py_ssize_t ends[LISTED_REPLICAS]
    cdef int32_t host
    cdef char[::1] has_group = np.zeros(num_hosts, np.int8)
    with nogil:
        for replica in range(LISTED_REPLICAS):
            for parent in range(num_parents):
                parent_at[listed] = <int32_t>parent
                listed += starts[parent] + replica < starts[parent + 1]
            ends[replica] = listed

        for at in range(min(coupons, listed)):
            host = hosts[starts[parent_at[at]] + (at >= ends[0]) + (at >= ends[1])]
            if made < num_groups and not has_group[host]:
                has_group[host] = True
                bins.host_of[made] = host
                offer(bins, parent_at[at], made)
                made += 1
        for group in range(made, num_groups):
            at = next_int(random, <uint32_t>listed)
            bins.host_of[group] = hosts[starts[parent_at[at]] + (at >= ends[0]) + (at >= ends[1])]
            offer(bins, parent_at[at], group)

        # Once the list has run out, the parents still unplaced are those with no location.
        at = 0
        for group in range(num_groups):
            while not bins.size[group]:
                offer(bins, parent_at[at] if at < listed else at - listed, group)
                at += 1


cdef struct Smallest:
    # A host's oldest group of the least size. Those before it in the host's circular list are larger.
    int32_t size
    int32_t group


cdef inline void find_smallest(
    Smallest *smallest, const int32_t *size, const int32_t *younger
) noexcept nogil:
    # Sizes only grow, so one pass over a host's circular list of groups serves one parent for each group: the
    # cost is amortised O(1). Spark scans all of a host's groups for each parent.
    while size[smallest.group] > smallest.size:
        smallest.size += younger[smallest.group] <= smallest.group
        smallest.group = younger[smallest.group]


cdef void throw_balls(
    Bins *bins, const int64_t[::1] starts, const int32_t[::1] hosts, Py_ssize_t num_hosts,
    Py_ssize_t num_groups, int64_t slack, JavaRandom random,
):
    """Place the other parents, as DefaultPartitionCoalescer.pickBin does."""
    cdef int32_t[:, ::1] by_host = np.full((num_hosts, 2), INT32_MAX, np.int32)
    cdef Smallest *smallest = <Smallest *>&by_host[0, 0]
    cdef int32_t[::1] younger = np.empty(num_groups, np.int32)
    cdef Smallest *ring
    cdef Smallest local
    cdef Py_ssize_t parent, at, host
    cdef int32_t group, first, second
    with nogil:
        # Link each host's groups by age; the youngest points back at the oldest.
        for group in range(num_groups):
            ring = &smallest[bins.host_of[group]]
            if ring.size:
                younger[group] = group
            else:
                younger[group] = younger[ring.group]
                younger[ring.group] = group
            ring.size, ring.group = 0, group
        for host in range(num_hosts):
            if not smallest[host].size:
                smallest[host].group = younger[smallest[host].group]
                find_smallest(&smallest[host], bins.size, &younger[0])

        for parent in range(starts.shape[0] - 1):
            if bins.group_of[parent] >= 0:
                continue
            first = next_int(&random, <uint32_t>num_groups)
            second = next_int(&random, <uint32_t>num_groups)
            group = first if bins.size[first] < bins.size[second] else second
            local.size = INT32_MAX
            for at in range(starts[parent], starts[parent + 1]):
                local = smallest[hosts[at]] if smallest[hosts[at]].size < local.size else local
            if local.size != INT32_MAX and bins.size[group] + slack > local.size:
                group = local.group
            offer(bins, parent, group)
            find_smallest(&smallest[bins.host_of[group]], bins.size, &younger[0])


def pick_bins(
    const int64_t[::1] starts, const int32_t[::1] hosts, Py_ssize_t num_hosts, Py_ssize_t num_groups,
    Py_ssize_t coupons, int64_t slack,
):
    """Return the parents group by group, the cuts between groups, each parent's group and each group's host.

    Some parent has a location, and there are no more groups than parents.
    """
    cdef Py_ssize_t num_parents = starts.shape[0] - 1, parent, group
    cdef int32_t[::1] group_of = np.full(num_parents, -1, np.int32), rank_of = np.empty(num_parents, np.int32)
    cdef int32_t[::1] size = np.zeros(num_groups, np.int32), host_of = np.empty(num_groups, np.int32)
    cdef int32_t[::1] members = np.empty(num_parents, np.int32)
    cdef int64_t[::1] cuts = np.zeros(num_groups + 1, np.int64)
    cdef Bins bins = Bins(&group_of[0], &rank_of[0], &size[0], &host_of[0])
    cdef JavaRandom random = java_random(COALESCER_SEED)
    set_up_groups(&bins, starts, hosts, num_hosts, num_groups, coupons, &random)
    throw_balls(&bins, starts, hosts, num_hosts, num_groups, slack, random)
    with nogil:
        for group in range(num_groups):
            cuts[group + 1] = cuts[group] + size[group]
        for parent in range(num_parents):
            members[cuts[group_of[parent]] + rank_of[parent]] = <int32_t>parent
    return members.base, cuts.base, group_of.base, host_of.base


def merge_small_runs(const int64_t[::1] sizes, int64_t target_size, int64_t min_size):
    """Return a ``(start, stop)`` row for each run that ShufflePartitionsUtil.coalescePartitions makes."""
    cdef int64_t[:, ::1] runs = np.empty((sizes.shape[0], 2), np.int64)
    cdef Py_ssize_t made = 0, start = 0, at
    cdef int64_t current = 0, previous = 0
    with nogil:
        for at in range(sizes.shape[0]):
            if at > start and current + sizes[at] > target_size:
                if current >= min_size:
                    if current:
                        runs[made, 0], runs[made, 1] = start, at
                        made += 1
                    start, previous, current = at, current, 0
                elif 0 < previous < sizes[at]:
                    runs[made - 1, 1] = at
                    start, previous, current = at, previous + current, 0
            current += sizes[at]
        if current < min_size and previous:
            runs[made - 1, 1] = sizes.shape[0]
        elif current or not made:
            runs[made, 0], runs[made, 1] = start, sizes.shape[0]
            made += 1
    return runs.base[:made]
