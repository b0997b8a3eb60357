"""Loops over locations: parent ``p`` is on the hosts ``hosts[starts[p]:starts[p + 1]]``, numbered from 0."""

import numpy as np

from libc.stdint cimport int8_t, int32_t, int64_t


def drop_negative(const int64_t[::1] starts, const int32_t[::1] hosts):
    """Return ``starts`` and ``hosts`` without the negative hosts."""
    cdef int64_t[::1] new_starts = np.zeros(starts.shape[0], np.int64)
    cdef int32_t[::1] new_hosts = np.empty(hosts.shape[0], np.int32)
    cdef Py_ssize_t parent, at, filled = 0
    with nogil:
        for parent in range(starts.shape[0] - 1):
            for at in range(starts[parent], starts[parent + 1]):
                new_hosts[filled] = hosts[at]
                filled += hosts[at] >= 0
            new_starts[parent + 1] = filled
    return new_starts.base, new_hosts.base[:filled]


def find_local(
    const int64_t[::1] starts, const int32_t[::1] hosts, const int32_t[::1] group_of,
    const int32_t[::1] host_of,
):
    """Return, for each parent, 1 if its group is on one of its hosts, 0 if not, and -1 if it has none."""
    cdef int8_t[::1] local = np.empty(group_of.shape[0], np.int8)
    cdef Py_ssize_t parent, at
    cdef int32_t host
    cdef int8_t found
    with nogil:
        for parent in range(group_of.shape[0]):
            host, found = host_of[group_of[parent]], 0
            for at in range(starts[parent], starts[parent + 1]):
                found |= hosts[at] == host
            local[parent] = found if starts[parent] < starts[parent + 1] else -1
    return local.base


def take_parents(
    const int64_t[::1] starts, const int32_t[::1] hosts, Py_ssize_t num_hosts, const int64_t[::1] parents
):
    """Return ``starts`` and ``hosts`` for some distinct parents, with each host once a parent."""
    cdef int64_t[::1] new_starts = np.zeros(parents.shape[0] + 1, np.int64)
    cdef int32_t[::1] new_hosts = np.empty(hosts.shape[0], np.int32)
    cdef int64_t[::1] last_seen = np.full(num_hosts, -1, np.int64)
    cdef Py_ssize_t taken, at, filled = 0
    with nogil:
        for taken in range(parents.shape[0]):
            for at in range(starts[parents[taken]], starts[parents[taken] + 1]):
                if last_seen[hosts[at]] != taken:
                    last_seen[hosts[at]] = taken
                    new_hosts[filled] = hosts[at]
                    filled += 1
            new_starts[taken + 1] = filled
    return new_starts.base, new_hosts.base[:filled]


def sort_by_label(const int32_t[::1] labels, Py_ssize_t num_labels):
    """Return the positions of each label in turn, ascending, and where each label starts among them."""
    cdef int32_t[::1] positions = np.empty(labels.shape[0], np.int32)
    cdef int64_t[::1] cuts = np.zeros(num_labels + 2, np.int64)
    cdef Py_ssize_t at
    with nogil:
        for at in range(labels.shape[0]):
            cuts[labels[at] + 2] += 1
        for at in range(2, num_labels + 2):
            cuts[at] += cuts[at - 1]
        for at in range(labels.shape[0]):
            positions[cuts[labels[at] + 1]] = <int32_t>at
            cuts[labels[at] + 1] += 1
    return positions.base, cuts.base[:num_labels + 1]


def choose_hosts(
    const int64_t[::1] starts, const int32_t[::1] hosts, Py_ssize_t num_hosts, const double[::1] sizes,
    const int64_t[::1] cuts,
):
    """Return the host that holds the most of each run of parents, or -1. Ties go to the least used host."""
    cdef int32_t[::1] host_of = np.empty(cuts.shape[0] - 1, np.int32), uses = np.zeros(num_hosts, np.int32)
    cdef double[::1] held = np.zeros(num_hosts)
    cdef Py_ssize_t group, parent, at
    cdef int32_t host, best
    with nogil:
        for group in range(host_of.shape[0]):
            for parent in range(cuts[group], cuts[group + 1]):
                for at in range(starts[parent], starts[parent + 1]):
                    held[hosts[at]] += sizes[parent]
            best = -1
            for at in range(starts[cuts[group]], starts[cuts[group + 1]]):
                host = hosts[at]
                if best < 0 or held[host] > held[best] or (
                    held[host] == held[best] and uses[host] < uses[best]
                ):
                    best = host
            for at in range(starts[cuts[group]], starts[cuts[group + 1]]):
                held[hosts[at]] = 0
            host_of[group] = best
            if best >= 0:
                uses[best] += 1
    return host_of.base
