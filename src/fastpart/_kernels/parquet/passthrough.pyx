"""Loops for passthrough columns: compacting dictionaries, and narrowing decimals to 64 bits."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport strcmp

from fastpart._kernels.core.bits cimport read32, read64
from fastpart._kernels.core.arrow_c_data cimport ArrowArray, ArrowSchema, is_valid, number_at, offset_width

import numpy as np

from fastpart._kernels.core.memory import pooled


cdef int64_t mark_used(const ArrowArray *indices, uint8_t *used) noexcept nogil:
    """Mark the entries that an array of int32 indices uses, and return how many. It stops once all are."""
    cdef int64_t position, count = 0, num_entries = indices.dictionary.length
    cdef uint32_t index
    for position in range(indices.offset, indices.offset + indices.length):
        index = read32(indices.buffers[1] + 4 * position)
        if index < num_entries and not used[index] and is_valid(indices, position):
            used[index], count = 1, count + 1
            if count == num_entries:
                break
    return count


cdef bint has_compact_dictionaries(const ArrowSchema *schema, const ArrowArray *array, bint is_whole) noexcept nogil:
    """Tell whether each dictionary within an array has only entries that are used, and no null.

    ``is_whole`` says that all of the array belongs to the batch's rows.
    """
    cdef int64_t position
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
    for position in range(schema.n_children):
        # A slice's children still have the items of the rows that were cut off.
        if not has_compact_dictionaries(schema.children[position], array.children[position],
                                        is_whole and first == 0 and stop == array.children[position].length):
            return False
    return True


def find_columns_to_compact(batch):
    """Return the columns that may hold a dictionary with a null, or with an entry that no row uses."""
    exported = batch.__arrow_c_array__()
    cdef const ArrowSchema *schema = <ArrowSchema *>PyCapsule_GetPointer(exported[0], "arrow_schema")
    cdef const ArrowArray *array = <ArrowArray *>PyCapsule_GetPointer(exported[1], "arrow_array")
    cdef int64_t position
    return [position for position in range(schema.n_children)
            if not has_compact_dictionaries(schema.children[position], array.children[position], True)]


def renumber_indices(column):
    """Return the entries that a dictionary array with int32 indices uses, and, unless all are, each row's new index."""
    exported = column.__arrow_c_array__()
    cdef const ArrowSchema *schema = <ArrowSchema *>PyCapsule_GetPointer(exported[0], "arrow_schema")
    cdef const ArrowArray *indices = <ArrowArray *>PyCapsule_GetPointer(exported[1], "arrow_array")
    if not schema.dictionary or strcmp(schema.format, b"i"):
        raise TypeError("expected a dictionary with int32 indices")
    cdef int64_t position, count = 0, num_entries = indices.dictionary.length
    flags, renumbered = np.zeros(num_entries + 1, np.uint8), pooled(indices.length, np.int32)
    cdef uint8_t[::1] used = flags
    cdef int32_t[::1] new_indices = np.zeros(num_entries + 1, np.int32), out = renumbered
    with nogil:
        if mark_used(indices, &used[0]) < num_entries:
            for position in range(num_entries):
                if used[position]:
                    new_indices[position] = count
                    count += 1
            for position in range(indices.length):
                out[position] = new_indices[min(read32(indices.buffers[1] + 4 * (indices.offset + position)),
                                                <uint32_t>num_entries)]
    return flags.nonzero()[0], renumbered


def narrow_to_int64(const uint8_t[::1] items):
    """Return integers of 16 bytes in 8, or None if one does not fit."""
    narrowed = pooled(items.shape[0] // 16, np.int64)
    cdef int64_t[::1] out = narrowed
    cdef int64_t row, low, lost_bits = 0
    with nogil:
        for row in range(out.shape[0]):
            out[row] = low = read64(&items[16 * row])
            lost_bits |= <int64_t>read64(&items[16 * row + 8]) ^ low >> 63
    return None if lost_bits else narrowed
