"""Finds where each string or list of a block starts and how long it is, checking every offset and view."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport realloc
from libc.string cimport memcpy

from fastpart._kernels.keys.arrays cimport Array, Context, Fault, Layout, Rows
from fastpart._kernels.core.bits cimport prefetch, read32, read64, swap32
from fastpart._kernels.keys.blocks cimport Block, Bytes, is_null, position, read_signed
from fastpart._kernels.keys.utf8 cimport put_code_point


cdef extern from "numpy/arrayobject.h" nogil:
    ctypedef struct npy_string_allocator
    ctypedef struct npy_packed_static_string
    ctypedef struct npy_static_string:
        size_t size
        const char *buf
    ctypedef struct PyArray_StringDTypeObject:
        void *na_object
        char has_string_na
        npy_static_string default_string

    int PyArray_ImportNumPyAPI() except -1
    npy_string_allocator *NpyString_acquire_allocator(const PyArray_StringDTypeObject *dtype)
    void NpyString_release_allocator(npy_string_allocator *allocator)
    int NpyString_load(npy_string_allocator *, const npy_packed_static_string *, npy_static_string *)


PyArray_ImportNumPyAPI()


cdef inline bint span_run(const Array *array, const Rows *rows, Block *block, int64_t width) noexcept nogil:
    """The common case of `load_offsets`, without branches. Tell whether all offsets were in order."""
    cdef Bytes offsets = array.offsets + (array.offset + rows.start) * width
    cdef int64_t base = <uintptr_t>array.data, limit = array.limit
    cdef int64_t start, stop = 0, signs = 0
    cdef Py_ssize_t row
    for row in range(rows.count * width // 64):
        prefetch(offsets + rows.count * width + 64 * row)
    for row in range(rows.count):
        start, stop = read_signed(offsets, width, row), read_signed(offsets, width, row + 1)
        block.own_values[row] = base + start
        block.lengths[row] = stop - start
        signs |= start | (stop - start)
    block.ahead = <Bytes>(base + stop)
    return signs >= 0 and 0 <= read_signed(offsets, width, rows.count) <= limit


cdef Fault load_offsets(const Array *array, const Rows *rows, Block *block) noexcept nogil:
    """Find where each string or list starts, and its length. A list has no data, so its start is an index."""
    cdef int64_t at, start, length
    cdef Py_ssize_t row
    if array.layout == Layout.OFFSETS and rows.picks == NULL:
        if span_run(array, rows, block, 4) if array.width == 4 else span_run(array, rows, block, 8):
            if block.valid != NULL:
                for row in range(rows.count):
                    block.lengths[row] &= -<int64_t>block.valid[row]
            return Fault.OK
    for row in range(rows.count):
        at = position(array, rows, row)
        if is_null(block, row):
            start = length = 0
        elif array.layout == Layout.FIXED_SIZE:
            start, length = at * array.stride, array.width
        else:
            start = read_signed(array.offsets, array.width, at)
            if array.layout == Layout.OFFSETS:
                length = read_signed(array.offsets, array.width, at + 1) - start
            else:
                length = read_signed(array.sizes, array.width, at)
            if (start | length) < 0 or length > array.limit - start:
                return Fault.DAMAGED
        block.own_values[row] = <uintptr_t>array.data + start
        block.lengths[row] = length
    return Fault.OK


cdef Fault load_views(const Array *array, const Rows *given, Block *block) noexcept nogil:
    # Short strings lie in the view and long ones elsewhere, at random, so nothing here branches on that.
    cdef Array views = array[0]
    cdef Rows rows = given[0]
    cdef const uint8_t *valid = block.valid
    cdef uint64_t length, buffer, start, outside, ahead = 0, damaged = 0
    cdef Bytes view
    cdef Py_ssize_t row
    for row in range(rows.count):
        view = views.data + 16 * position(&views, &rows, row)
        length = read32(view)
        if valid != NULL:
            length &= -<uint64_t>valid[row]
        outside = -<uint64_t>(length > 12)
        block.lengths[row] = length
        block.own_values[row] = <uintptr_t>view + 4
        if views.limit == 0:
            damaged |= outside
            continue
        buffer, start = read32(view + 8) & outside, read32(view + 12)
        if buffer >= <uint64_t>views.limit:
            return Fault.DAMAGED
        damaged |= (read64(views.sizes + 8 * buffer) - start - length) & outside
        start += <uintptr_t>views.view_buffers[buffer]
        block.own_values[row] = (start & outside) | ((<uintptr_t>view + 4) & ~outside)
        ahead = max(ahead, start & outside)
    block.ahead = <Bytes>ahead
    return Fault.DAMAGED if <int64_t>damaged < 0 else Fault.OK


cdef Fault load_pointers(const Array *array, const Rows *given, Block *block) noexcept nogil:
    cdef Array views = array[0]
    cdef Rows rows = given[0]
    cdef const uint8_t *valid = block.valid
    cdef uint64_t length, outside, ahead = 0
    cdef Bytes view
    cdef Py_ssize_t row
    for row in range(rows.count):
        view = views.data + 16 * position(&views, &rows, row)
        length = read32(view) if valid == NULL else read32(view) & -<uint64_t>valid[row]
        outside = -<uint64_t>(length > 12)
        block.lengths[row] = length
        block.own_values[row] = (read64(view + 8) & outside) | ((<uintptr_t>view + 4) & ~outside)
        ahead = max(ahead, read64(view + 8) & outside)
    block.ahead = <Bytes>ahead
    return Fault.OK


cdef bint reserve_text(Context *context, int64_t size) noexcept nogil:
    cdef void *grown
    if size >= context.text_capacity:
        grown = realloc(context.text, 2 * size + 1)
        if grown == NULL:
            return False
        context.text, context.text_capacity = <uint8_t *>grown, 2 * size + 1
    return True


cdef inline int64_t unpadded(Bytes text, int64_t length) noexcept nogil:
    while length >= 8 and read64(text + length - 8) == 0:
        length -= 8
    while length and text[length - 1] == 0:
        length -= 1
    return length


cdef Fault load_padded(Context *context, const Array *array, const Rows *rows, Block *block) noexcept nogil:
    """Read NumPy's ``S`` and ``U`` strings, which trailing zeros pad to one width."""
    cdef Bytes *starts = <Bytes *>block.own_values
    cdef Bytes text
    cdef uint8_t *out
    cdef uint32_t point, seen
    cdef int64_t at, length
    cdef Py_ssize_t row
    if array.layout == Layout.PADDED_UCS4 and not reserve_text(context, rows.count * array.width):
        return Fault.NO_MEMORY
    out = context.text
    for row in range(rows.count):
        text = array.data + position(array, rows, row) * array.stride
        length = 0 if is_null(block, row) else unpadded(text, array.width)
        if array.layout == Layout.PADDED_BYTES:
            starts[row], block.lengths[row] = text, length
            continue
        starts[row], length, seen = out, (length + 3) // 4, 0
        for at in range(length):  # Right if all is ASCII, and it vectorises.
            point = read32(text + 4 * at)
            out[at] = <uint8_t>point
            seen |= point
        if seen < 0x80:
            out += length
        else:
            for at in range(length):
                point = read32(text + 4 * at)
                out = put_code_point(out, swap32(point) if array.is_swapped else point)
                if out == NULL:
                    return Fault.BAD_TEXT
        block.lengths[row] = out - starts[row]
    return Fault.OK


cdef Fault load_numpy_strings(Context *context, const Array *array, const Rows *rows, Block *block) noexcept nogil:
    """Copy ``StringDType`` values, which may move once their allocator's lock is let go."""
    cdef const PyArray_StringDTypeObject *dtype = <PyArray_StringDTypeObject *>array.string_dtype
    cdef npy_string_allocator *allocator = NpyString_acquire_allocator(dtype)
    cdef npy_static_string text
    cdef uint8_t *present = block.own_valid
    cdef bint has_nulls = False
    cdef int64_t used = 0
    cdef Fault fault = Fault.OK
    cdef Py_ssize_t row
    cdef int missing
    for row in range(rows.count):
        missing = NpyString_load(
            allocator, <npy_packed_static_string *>(array.data + position(array, rows, row) * array.stride), &text
        )
        if missing == 1 and (dtype.na_object == NULL or dtype.has_string_na):
            text, missing = dtype.default_string, 0
        if missing == 0 and is_null(block, row):
            missing = 1
        if missing:
            text.size, has_nulls = 0, True
        if missing < 0 or not reserve_text(context, used + text.size):
            fault = Fault.DAMAGED if missing < 0 else Fault.NO_MEMORY
            break
        if text.size:
            memcpy(context.text + used, text.buf, text.size)
        present[row], block.own_values[row], block.lengths[row] = not missing, used, text.size
        used += text.size
    NpyString_release_allocator(allocator)
    if fault == Fault.OK:
        for row in range(rows.count):
            block.own_values[row] += <uintptr_t>context.text
        block.valid = present if has_nulls else NULL
    return fault


cdef Fault load_spans(Context *context, const Array *array, const Rows *rows, Block *block) noexcept nogil:
    if array.layout == Layout.POINTERS:
        return load_pointers(array, rows, block)
    if array.layout == Layout.VIEWS:
        return load_views(array, rows, block)
    if array.layout == Layout.PADDED_BYTES or array.layout == Layout.PADDED_UCS4:
        return load_padded(context, array, rows, block)
    if array.layout == Layout.NUMPY_STRINGS:
        return load_numpy_strings(context, array, rows, block)
    return load_offsets(array, rows, block)
