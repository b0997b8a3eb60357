"""Loops for the forms in which columns travel to a Parquet writer."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport strcmp

from fastpart._kernels.core.bits cimport read32, read64
from fastpart._kernels.core.arrow_c_data cimport ArrowArray, ArrowSchema, is_valid, number_at, offset_width

import numpy as np

from fastpart._kernels.core.memory import pooled


cdef int64_t mark_used(const ArrowArray *codes, uint8_t *used) noexcept nogil:
    """Mark the entries that an array of int32 codes uses, and return how many. It stops once all are."""
    cdef int64_t at, count = 0, entries = codes.dictionary.length
    cdef uint32_t code
    for at in range(codes.offset, codes.offset + codes.length):
        code = read32(codes.buffers[1] + 4 * at)
        if code < entries and not used[code] and is_valid(codes, at):
            used[code], count = 1, count + 1
            if count == entries:
                break
    return count


cdef bint is_tidy(const ArrowSchema *schema, const ArrowArray *array, bint is_whole) noexcept nogil:
    cdef int64_t at
    cdef uint8_t *used
    if schema.dictionary:
        if not is_whole or array.dictionary.null_count or strcmp(schema.format, b"i"):
            return False
        used = <uint8_t *>calloc(array.dictionary.length + 1, 1)
        is_whole = used != NULL and mark_used(array, used) == array.dictionary.length
        free(used)
        return is_whole
    cdef int64_t first = array.offset, stop = first + array.length, width = offset_width(schema)
    if width and array.length:
        first, stop = number_at(array.buffers[1], width, first), number_at(array.buffers[1], width, stop)
    elif schema.n_children and schema.format[1] != b"s":
        is_whole = False
    for at in range(schema.n_children):
        # A slice's children still have the items of the rows that were cut off.
        if not is_tidy(schema.children[at], array.children[at],
                       is_whole and first == 0 and stop == array.children[at].length):
            return False
    return True


def untidy_columns(batch):
    """Return the columns that may hold a dictionary with a null, or with an entry that no row uses."""
    exported = batch.__arrow_c_array__()
    cdef const ArrowSchema *schema = <ArrowSchema *>PyCapsule_GetPointer(exported[0], "arrow_schema")
    cdef const ArrowArray *array = <ArrowArray *>PyCapsule_GetPointer(exported[1], "arrow_array")
    cdef int64_t at
    return [at for at in range(schema.n_children) if not is_tidy(schema.children[at], array.children[at], True)]


def renumber(column):
    """Return the entries that a dictionary array with int32 codes uses, and, unless all are, each row's new code."""
    exported = column.__arrow_c_array__()
    cdef const ArrowSchema *schema = <ArrowSchema *>PyCapsule_GetPointer(exported[0], "arrow_schema")
    cdef const ArrowArray *codes = <ArrowArray *>PyCapsule_GetPointer(exported[1], "arrow_array")
    if not schema.dictionary or strcmp(schema.format, b"i"):
        raise TypeError("expected a dictionary with int32 codes")
    cdef int64_t at, count = 0, entries = codes.dictionary.length
    flags, renumbered = np.zeros(entries + 1, np.uint8), pooled(codes.length, np.int32)
    cdef uint8_t[::1] used = flags
    cdef int32_t[::1] places = np.zeros(entries + 1, np.int32), out = renumbered
    with nogil:
        if mark_used(codes, &used[0]) < entries:
            for at in range(entries):
                places[at] = count * used[at]
                count += used[at]
            for at in range(codes.length):
                out[at] = places[min(read32(codes.buffers[1] + 4 * (codes.offset + at)), <uint32_t>entries)]
    return flags.nonzero()[0], renumbered


def low_halves(const uint8_t[::1] items):
    """Return integers of 16 bytes in 8, or None if one does not fit."""
    halves = pooled(items.shape[0] // 16, np.int64)
    cdef int64_t[::1] out = halves
    cdef int64_t row, low, lost = 0
    with nogil:
        for row in range(out.shape[0]):
            out[row] = low = read64(&items[16 * row])
            lost |= <int64_t>read64(&items[16 * row + 8]) ^ low >> 63
    return None if lost else halves
