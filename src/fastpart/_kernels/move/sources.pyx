"""One buffer of a column, as the scatter kernel reads it. Each buffer's size is checked here, once."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from fastpart._kernels.core.bits cimport read32, read64

cdef enum:
    SCAN_ROWS = 1024  # The search for the narrowest width can stop after each so many rows.


cdef const uint8_t *address_of(object buffer, int64_t needed, int64_t *size=NULL) except? NULL:
    """Return where a pyarrow buffer starts. The address lasts as long as the buffer's array."""
    cdef Py_buffer view
    view.buf, view.len = NULL, 0
    if buffer is not None:
        PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE)
        PyBuffer_Release(&view)
    if view.len < needed:
        raise ValueError("damaged Arrow array: a buffer is too short for its rows")
    if size:
        size[0] = view.len
    return <const uint8_t *>view.buf


cdef class ColumnChunks:
    """One buffer of a column, over all of its chunks. It keeps their arrays alive, and never changes once built."""

    def __cinit__(self, list owners not None, int64_t width):
        if width < 0:
            raise ValueError("the width is negative")
        self.owners, self.width = tuple(owners), width
        self.chunks = <Chunk *>calloc(len(owners) + 1, sizeof(Chunk))
        if not self.chunks:
            raise MemoryError

    def __dealloc__(self):
        free(self.chunks)

    cdef Chunk *add(self, int64_t rows) noexcept:
        cdef Chunk *chunk = self.chunks + self.count
        self.count += 1
        chunk.first_row, chunk.stop_row = self.num_rows, self.num_rows + rows
        chunk.stride = self.width
        self.num_rows += rows
        return chunk

    cdef const Chunk *find(self, int64_t row, int64_t rows) except NULL:
        """Return the chunk that holds the first of ``rows`` rows."""
        cdef Py_ssize_t low = 0, high = self.count, middle
        if row < 0 or row > self.num_rows - rows:
            raise ValueError("there are more ids than rows")
        while low < high:
            middle = (low + high) // 2
            if self.chunks[middle].stop_row <= row:
                low = middle + 1
            else:
                high = middle
        return self.chunks + low


def numpy_source(array):
    """Read a one-dimensional NumPy array of any stride."""
    cdef Py_buffer view
    cdef Chunk *chunk
    cdef ColumnChunks source
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    try:
        if view.ndim != 1:
            raise ValueError("the array must have one dimension")
        source = ColumnChunks([array], view.itemsize)
        chunk = source.add(view.shape[0])
        chunk.items, chunk.stride = <const uint8_t *>view.buf, view.strides[0]
        return source
    finally:
        PyBuffer_Release(&view)


def row_numbers(int64_t rows):
    """Read 0, 1, 2 and so on as 64-bit numbers."""
    cdef ColumnChunks source = ColumnChunks([], 8)
    source.item = ROW_NUMBER
    source.add(rows)
    return source


def value_source(list arrays not None, int64_t width, bint narrow=False):
    """Read pyarrow arrays of a fixed width in bytes; with ``narrow``, only the low bytes that signed integers need."""
    cdef ColumnChunks source = arrow_source(arrays, width, VALUE)
    if narrow and (width == 4 or width == 8):
        with nogil:
            source.width = find_narrowest_width(source.chunks, source.count, width)
    return source


cdef inline uint64_t merge_magnitudes(const uint8_t *items, int64_t rows, int64_t width) noexcept nogil:
    """Return all the values ORed together, with negative ones inverted, so that the top bit set is the widest's."""
    cdef int64_t row
    cdef uint64_t bits64 = 0
    cdef uint32_t bits32 = 0
    for row in range(rows):
        if width == 8:
            bits64 |= read64(items + 8 * row) ^ <uint64_t>(<int64_t>read64(items + 8 * row) >> 63)
        else:
            bits32 |= read32(items + 4 * row) ^ <uint32_t>(<int32_t>read32(items + 4 * row) >> 31)
    return bits64 | bits32


cdef int64_t find_narrowest_width(const Chunk *chunks, int64_t count, int64_t width) noexcept nogil:
    cdef int64_t index, row, rows, chunk_rows
    cdef uint64_t seen = 0
    for index in range(count):
        row, chunk_rows = 0, chunks[index].stop_row - chunks[index].first_row
        while row < chunk_rows:
            rows = min(chunk_rows - row, SCAN_ROWS)
            seen |= (merge_magnitudes(chunks[index].items + 8 * row, rows, 8) if width == 8
                     else merge_magnitudes(chunks[index].items + 4 * row, rows, 4))
            if seen >> (4 * width - 1):
                return width
            row += rows
    if seen >> 15:
        return 4
    return 2 if seen >> 7 else 1


def view_source(list arrays not None):
    """Read the views of pyarrow arrays, as they would be if all their data buffers were in one list."""
    return arrow_source(arrays, VIEW_WIDTH, VIEW)


def text_source(list arrays not None, bint large):
    """Read pyarrow arrays of strings or binaries, whose offsets have 64 bits if ``large``."""
    return arrow_source(arrays, 8 if large else 4, TEXT)


cdef ColumnChunks arrow_source(list arrays, int64_t width, ItemKind item):
    cdef ColumnChunks source = ColumnChunks(arrays, width)
    cdef bint text = item == TEXT
    cdef Chunk *chunk
    cdef int64_t rows, offset
    cdef uint32_t buffers_before = 0
    cdef list buffers
    source.item = item
    for array in source.owners:
        buffers, rows, offset = array.buffers(), len(array), array.offset
        if rows:
            chunk = source.add(rows)
            chunk.items = address_of(buffers[1], (offset + rows + text) * width) + offset * width
            chunk.buffers_before = buffers_before
            if text:
                chunk.text = address_of(buffers[2], 0, &chunk.text_size)
        buffers_before += len(buffers) - 2
    return source


def bit_source(list arrays not None, Py_ssize_t buffer_index):
    """Read a bitmap of pyarrow arrays: buffer 0 for validity, or 1 for booleans."""
    cdef ColumnChunks source = ColumnChunks(arrays, 1)
    cdef Chunk *chunk
    cdef int64_t rows
    source.item = BIT
    for array in source.owners:
        rows = len(array)
        if rows:
            chunk = source.add(rows)
            chunk.first_bit = array.offset
            bitmap = array.buffers()[buffer_index]
            if bitmap is not None:
                chunk.items = address_of(bitmap, (chunk.first_bit + rows + 7) // 8)
    return source
