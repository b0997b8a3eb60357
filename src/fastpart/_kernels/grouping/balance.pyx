"""Packs parents into groups of even size.

``sizes`` are positive and descend, ``totals`` are running sums from 0, and groups never outnumber parents.
Parent ``p`` is on the distinct hosts ``hosts[starts[p]:starts[p + 1]]``, numbered from 0.
"""

import numpy as np

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, int64_t

from fastpart._kernels.grouping.locations import sort_by_label


# A min-heap that is updated lazily: code that raises an item's key does not touch it, and `least` restores its order.
cdef struct Entry:
    double key
    int64_t item


cdef Entry[::1] new_heap(items):
    """Return a heap of ascending items, whose keys are all yet to be read."""
    heap = np.empty(len(items), [("key", np.float64), ("item", np.int64)])
    heap["key"], heap["item"] = -INFINITY, items
    return heap


cdef inline bint before(Entry left, Entry right) noexcept nogil:
    return (left.key < right.key) | ((left.key == right.key) & (left.item < right.item))


cdef inline Py_ssize_t least(Entry *heap, Py_ssize_t count, const double *keys) noexcept nogil:
    cdef Entry sinking
    cdef Py_ssize_t at, child
    while heap[0].key < keys[heap[0].item]:
        sinking = Entry(keys[heap[0].item], heap[0].item)
        at, child = 0, 1
        while child < count:
            if child + 1 < count:
                child += before(heap[child + 1], heap[child])
            if before(sinking, heap[child]):
                break
            heap[at] = heap[child]
            at, child = child, 2 * child + 1
        heap[at] = sinking
    return heap[0].item


def deal(const double[::1] sizes, Py_ssize_t num_groups, double limit):
    """Return each parent's group: the lightest so far, or a new one where that would pass ``limit``."""
    cdef Py_ssize_t room = num_groups if limit == INFINITY else sizes.shape[0], parent, group, at
    cdef int32_t[::1] group_of = np.empty(sizes.shape[0], np.int32)
    cdef double[::1] loads = np.zeros(room)
    cdef Entry[::1] heap = new_heap(np.arange(room))
    with nogil:
        for parent in range(sizes.shape[0]):
            group = least(&heap[0], num_groups, &loads[0])
            if loads[group] and loads[group] + sizes[parent] > limit:
                group = at = num_groups
                num_groups += 1
                while at:
                    heap[at] = heap[(at - 1) // 2]
                    at = (at - 1) // 2
                heap[0] = Entry(0, group)
            loads[group] += sizes[parent]
            group_of[parent] = <int32_t>group
    return group_of.base


def trade(
    const double[::1] sizes, int32_t[::1] group_of, const double[::1] loads, const int64_t[::1] givers,
    const int64_t[::1] takers,
):
    """In each pair of groups, make the one move or swap that evens them most. Return how many were made."""
    cdef const int32_t[::1] members
    cdef const int64_t[::1] cuts
    members, cuts = sort_by_label(group_of, loads.shape[0])
    cdef Py_ssize_t pair, giver, taker, give, take, given, taken, trades = 0
    cdef double ideal, miss, least_miss
    with nogil:
        for pair in range(givers.shape[0]):
            giver, taker = givers[pair], takers[pair]
            ideal = (loads[giver] - loads[taker]) / 2
            # A trade that only swaps the two loads, give or take rounding, is no gain.
            least_miss, given, taken = ideal - loads[giver] * 1e-12, -1, -1
            give, take = cuts[giver], cuts[taker]
            # Both lists descend. Past the taker's last parent, the size counts as 0, which makes the swap a move.
            while give < cuts[giver + 1]:
                miss = sizes[members[give]] - (sizes[members[take]] if take < cuts[taker + 1] else 0) - ideal
                if fabs(miss) < least_miss:
                    least_miss, given, taken = fabs(miss), give, take
                if miss > 0:
                    give += 1
                elif take < cuts[taker + 1]:
                    take += 1
                else:
                    break
            if given >= 0:
                trades += 1
                group_of[members[given]] = <int32_t>taker
                if taken < cuts[taker + 1]:
                    group_of[members[taken]] = <int32_t>giver
    return trades


def count_seats(
    const double[::1] sizes, const int64_t[::1] starts, const int32_t[::1] hosts, Py_ssize_t num_hosts,
    Py_ssize_t num_groups, double mean,
):
    """Return how many groups (``seats``) each host gets. One more entry counts the groups that no host needs.

    Each group goes to the host with the most bytes that no group covers yet, and covers ``mean`` bytes of its parents.
    """
    owners = np.repeat(np.arange(sizes.shape[0], dtype=np.int32), np.diff(starts))
    entries, host_cuts = sort_by_label(hosts, num_hosts)
    cdef const int32_t[::1] parents = owners[entries]
    cdef const int64_t[::1] cuts = host_cuts
    cdef int64_t[::1] cursor = host_cuts.copy(), seats = np.zeros(num_hosts + 1, np.int64)
    cdef double[::1] surplus = -np.bincount(hosts, np.asarray(sizes)[owners], num_hosts)
    cdef double[::1] credit = np.zeros(num_hosts)
    cdef char[::1] claimed = np.zeros(sizes.shape[0], np.int8)
    cdef Entry[::1] heap = new_heap(np.arange(num_hosts))
    cdef Py_ssize_t host, parent, at
    with nogil:
        while num_groups:
            host = least(&heap[0], num_hosts, &surplus[0])
            if surplus[host] >= -mean * 1e-9:
                break
            num_groups -= 1
            seats[host] += 1
            surplus[host] += mean
            credit[host] += mean
            while credit[host] > 0 and cursor[host] < cuts[host + 1]:
                parent = parents[cursor[host]]
                cursor[host] += 1
                if not claimed[parent]:
                    claimed[parent] = True
                    credit[host] -= sizes[parent]
                    for at in range(starts[parent], starts[parent + 1]):
                        if hosts[at] != host:
                            surplus[hosts[at]] += sizes[parent]
    seats[num_hosts] = num_groups
    return seats.base


def deal_locally(
    const double[::1] sizes, const int64_t[::1] starts, const int32_t[::1] hosts, const int64_t[::1] seats,
    double limit, Py_ssize_t rehearsals,
):
    """Return each parent's group: one on a host of its own if it fits under ``limit`` there.

    ``rehearsals`` trial passes only move parents to the least loaded of their hosts. They let the real pass, which
    has to place large parents first, leave room for the small ones that have no other host.
    """
    cdef const int64_t[::1] first = np.concatenate([[0], np.cumsum(seats)])
    cdef const int64_t[::1] host_of = np.repeat(np.arange(seats.shape[0]), seats)
    cdef Py_ssize_t num_parents = sizes.shape[0], num_groups = first[seats.shape[0]], empty = num_groups
    cdef const double[::1] share = 1 / np.maximum(seats, 1)
    cdef double[::1] crowding = np.zeros(seats.shape[0]), loads = np.zeros(num_groups)
    cdef int32_t[::1] home = np.full(num_parents, -1, np.int32), group_of = np.empty(num_parents, np.int32)
    cdef Entry[::1] seated = new_heap(np.flatnonzero(seats))
    cdef Entry[::1] by_host = new_heap(np.arange(num_groups)), everywhere = new_heap(np.arange(num_groups))
    cdef Py_ssize_t rehearsals_left, parent, at, host, best, group
    cdef double size, cost, least_cost
    with nogil:
        for rehearsals_left in range(rehearsals, -1, -1):
            for parent in range(num_parents):
                size, best, least_cost = sizes[parent], -1, INFINITY
                if home[parent] >= 0:
                    crowding[home[parent]] -= size * share[home[parent]]
                for at in range(starts[parent], starts[parent + 1]):
                    host = hosts[at]
                    cost = crowding[host] + size / 2 * share[host]
                    if seats[host] and cost < least_cost and (
                        rehearsals_left
                        or loads[least(&by_host[first[host]], seats[host], &loads[0])] + size <= limit
                    ):
                        best, least_cost = host, cost
                if not rehearsals_left:
                    if best < 0:
                        best = least(&seated[0], seated.shape[0], &crowding[0])
                    group = least(&by_host[first[best]], seats[best], &loads[0])
                    # The last parents go to the groups that would otherwise stay empty.
                    if loads[group] + size > limit or empty == num_parents - parent:
                        group = least(&everywhere[0], num_groups, &loads[0])
                        best = host_of[group]
                    empty -= loads[group] == 0
                    loads[group] += size
                    group_of[parent] = <int32_t>group
                home[parent] = <int32_t>best
                if best >= 0:
                    crowding[best] += size * share[best]
    return group_of.base


cdef struct Runs:
    Py_ssize_t count
    double largest  # Among the runs of several parents.
    double least_refused  # The lowest limit under which some run would have been longer.


cdef Runs fill_runs(const double[::1] totals, double limit) noexcept nogil:
    cdef Runs runs = Runs(0, 0, INFINITY)
    cdef Py_ssize_t last = totals.shape[0] - 1, start = 0, stop, step
    while start < last:
        stop, step = start + 1, 1
        while stop + step <= last and totals[stop + step] - totals[start] <= limit:
            stop, step = stop + step, 2 * step
        while step > 1:
            step //= 2
            if stop + step <= last and totals[stop + step] - totals[start] <= limit:
                stop += step
        runs.count += 1
        if stop > start + 1:
            runs.largest = max(runs.largest, totals[stop] - totals[start])
        if stop < last:
            runs.least_refused = min(runs.least_refused, totals[stop + 1] - totals[start])
        start = stop
    return runs


def count_runs(const double[::1] totals, double limit):
    """Return the fewest runs that each fit ``limit`` or hold one parent."""
    return fill_runs(totals, limit).count


def least_limit(const double[::1] totals, Py_ssize_t num_groups, double low, double high):
    """Return the least limit in ``low..high`` that needs at most ``num_groups`` runs, as ``high`` does."""
    cdef Runs runs
    cdef double middle
    with nogil:
        while low < high:
            middle = low + (high - low) / 2
            middle = middle if middle < high else low
            runs = fill_runs(totals, middle)
            if runs.count <= num_groups:
                high = max(low, runs.largest)
            else:
                low = runs.least_refused
    return high


def cut_runs(const double[::1] totals, const double[::1] shares, Py_ssize_t num_groups, double limit):
    """Return the cuts of exactly ``num_groups`` runs that fit as in `count_runs`.

    Where there is a choice, a run takes an even part of what is left of ``shares``, another running sum.
    """
    cdef Py_ssize_t last = totals.shape[0] - 1, group, start, stop
    cdef int64_t[::1] cuts = np.zeros(num_groups + 1, np.int64)
    cdef double aim
    with nogil:
        # First the earliest cuts that the later runs allow, then move each one forward.
        cuts[num_groups] = last
        for group in range(num_groups - 1, 0, -1):
            stop = cuts[group + 1]
            start = stop - 1
            while start > group and totals[stop] - totals[start - 1] <= limit:
                start -= 1
            cuts[group] = start
        for group in range(1, num_groups):
            start = cuts[group - 1]
            stop = max(cuts[group], start + 1)
            aim = shares[start] + (shares[last] - shares[start]) / (num_groups - group + 1)
            while (
                last - stop > num_groups - group
                and totals[stop + 1] - totals[start] <= limit
                and shares[stop + 1] - aim <= aim - shares[stop]
            ):
                stop += 1
            cuts[group] = stop
    return cuts.base
