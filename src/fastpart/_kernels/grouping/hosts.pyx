"""Numbers host names by their bytes. A dict alone, or Arrow's encoding, takes several times the planning."""

import numpy as np

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from fastpart._kernels.core.bits cimport IS_FREE_THREADED, prefetch, read32, read64, rotl64


cdef extern from "Python.h":
    # Borrowed references, to spare each name two writes to its reference count.
    bint PyUnicode_CheckExact(PyObject *value)
    bint PyUnicode_IS_COMPACT_ASCII(PyObject *text)
    const uint8_t *PyUnicode_1BYTE_DATA(PyObject *text)
    Py_ssize_t PyUnicode_GET_LENGTH(PyObject *text)
    Py_ssize_t PySequence_Fast_GET_SIZE(object items)
    PyObject *PySequence_Fast_GET_ITEM(object items, Py_ssize_t at)

cdef enum:
    SLOT_BITS = 14
    SLOTS = 1 << SLOT_BITS
    MAX_KNOWN = SLOTS // 2
    BYTES_AHEAD = 2048

ctypedef fused Offset:
    int32_t
    int64_t

cdef struct Name:
    uint64_t mark
    const uint8_t *text
    Py_ssize_t length
    int32_t number


cdef inline uint64_t fingerprint(const uint8_t *text, Py_ssize_t length) noexcept nogil:
    """Mix all the bytes. Two texts of one length, up to 8 bytes, never share a fingerprint."""
    cdef uint64_t mixed = 0
    cdef Py_ssize_t at = 0
    if length >= 8:
        while at < length - 8:
            mixed = rotl64((mixed ^ read64(text + at)) * 0x9E3779B97F4A7C15ULL, 29)
            at += 8
        mixed ^= read64(text + length - 8)
    elif length >= 4:
        mixed = <uint64_t>read32(text) << 32 | read32(text + length - 4)
    elif length:
        mixed = text[0] | text[length >> 1] << 8 | text[length - 1] << 16
    return (mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15ULL


cdef inline bint same_bytes(const uint8_t *left, const uint8_t *right, Py_ssize_t length) noexcept nogil:
    """Compare texts of over 8 bytes."""
    cdef uint64_t differences = read64(left + length - 8) ^ read64(right + length - 8)
    cdef Py_ssize_t at = 0
    while at < length - 8:
        differences |= read64(left + at) ^ read64(right + at)
        at += 8
    return not differences


@cython.final
@cython.internal
cdef class Numbering:
    """Numbers values from 0, with a table of the first few thousand texts in front of the dict."""

    cdef dict numbers
    cdef list owners  # Keeps the known texts alive.
    cdef Name *slots[SLOTS]
    cdef Name known[MAX_KNOWN]

    def __init__(self):
        self.numbers, self.owners = {}, []

    cdef inline int32_t find(self, const uint8_t *text, Py_ssize_t length) noexcept nogil:
        """Return a known text's number, or -1."""
        cdef uint64_t mark = fingerprint(text, length)
        cdef Py_ssize_t slot = mark >> (64 - SLOT_BITS)
        cdef const Name *name = self.slots[slot]
        while name:
            if name.mark == mark and name.length == length and (
                length <= 8 or same_bytes(name.text, text, length)
            ):
                return name.number
            slot = (slot + 1) & (SLOTS - 1)
            name = self.slots[slot]
        return -1

    cdef int32_t number(self, value) except -1:
        number = self.numbers.get(value)
        if number is None:
            number = self.numbers[value] = len(self.numbers)
        return number

    cdef int32_t learn(self, str value) except -1:
        """Number a text that `find` does not know."""
        cdef int32_t number = self.number(value)
        if len(self.owners) == MAX_KNOWN:
            return number
        cdef bytes owner = value.encode()
        cdef const uint8_t *text = owner
        cdef Name *name = &self.known[len(self.owners)]
        self.owners.append(owner)
        name[0] = Name(fingerprint(text, len(owner)), text, len(owner), number)
        cdef Py_ssize_t slot = name.mark >> (64 - SLOT_BITS)
        while self.slots[slot]:
            slot = (slot + 1) & (SLOTS - 1)
        self.slots[slot] = name
        return number


def number_lists(list parents, as_list):
    """Return where each parent's hosts start, their numbers, and the distinct values behind the numbers.

    ``as_list(value, parent)`` converts or refuses whatever is not a list or a tuple.
    """
    if IS_FREE_THREADED:  # Another thread could free what is borrowed from the caller's lists.
        parents = parents.copy()
    cdef int64_t[::1] starts = np.zeros(len(parents) + 1, np.int64)
    cdef int32_t[::1] hosts = np.empty(3 * len(parents) + 1, np.int32)
    cdef Numbering numbering = Numbering()
    cdef Py_ssize_t parent, at, filled = 0
    cdef PyObject *name
    cdef int32_t number
    for parent in range(starts.shape[0] - 1):
        names = parents[parent]
        if type(names) is not list and type(names) is not tuple:
            names = as_list(names, parent)
        if IS_FREE_THREADED:
            names = tuple(names)
        at = 0
        while at < PySequence_Fast_GET_SIZE(names):
            name = PySequence_Fast_GET_ITEM(names, at)
            # Objects that were allocated together are close in memory.
            prefetch(<char *>name + BYTES_AHEAD)
            if PyUnicode_CheckExact(name) and PyUnicode_IS_COMPACT_ASCII(name):
                number = numbering.find(PyUnicode_1BYTE_DATA(name), PyUnicode_GET_LENGTH(name))
                if number < 0:
                    number = numbering.learn(<str>name)
            else:
                value = <object>name
                try:
                    number = numbering.number(value)
                except TypeError:
                    raise TypeError(
                        f"a host must be a name or a number, but parent {parent} has {value!r}"
                    ) from None
            if filled == hosts.shape[0]:
                hosts = np.resize(hosts.base, 2 * filled)
            hosts[filled] = number
            filled += 1
            at += 1
        starts[parent + 1] = filled
    return starts.base, hosts.base[:filled], list(numbering.numbers)


def number_texts(const Offset[::1] offsets, const uint8_t[::1] data):
    """Return a number for each Arrow string, and the distinct strings behind the numbers."""
    cdef int32_t[::1] numbers = np.empty(offsets.shape[0] - 1, np.int32)
    cdef Numbering numbering = Numbering()
    cdef const uint8_t *text = &data[0] if data.shape[0] else <const uint8_t *>b""
    cdef Py_ssize_t at, start, stop
    cdef int32_t number
    for at in range(numbers.shape[0]):
        start, stop = offsets[at], offsets[at + 1]
        if not 0 <= start <= stop <= data.shape[0]:
            raise ValueError("the column of locations is damaged: its string offsets are out of range")
        number = numbering.find(text + start, stop - start)
        numbers[at] = number if number >= 0 else numbering.learn((<const char *>text)[start:stop].decode())
    return numbers.base, list(numbering.numbers)
