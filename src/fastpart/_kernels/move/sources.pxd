from libc.stdint cimport int64_t, uint8_t, uint32_t


cdef enum:
    VIEW_WIDTH = 16


cdef enum ItemKind:
    VALUE  # Copied as it is.
    VIEW  # A string view, renumbered to follow the buffers of the chunks before it.
    BIT  # Written as a byte.
    ROW_NUMBER
    TEXT


cdef struct Chunk:
    int64_t first_row
    int64_t stop_row
    const uint8_t *items  # Null in a bitmap that is all ones.
    int64_t stride
    int64_t first_bit
    const uint8_t *text
    int64_t text_size
    uint32_t buffers_before


cdef class ColumnChunks:
    cdef Chunk *chunks
    cdef Py_ssize_t count
    cdef object owners
    cdef ItemKind item
    cdef int64_t num_rows
    cdef readonly int64_t width

    cdef Chunk *add(self, int64_t rows) noexcept
    cdef const Chunk *find(self, int64_t row, int64_t rows) except NULL
