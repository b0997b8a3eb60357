"""The structs of Arrow's C data interface, and how to read them."""

from libc.stdint cimport int32_t, int64_t, uint8_t

from fastpart._kernels.core.bits cimport read32, read64


cdef struct ArrowSchema:
    const char *format
    const char *name
    const char *metadata
    int64_t flags
    int64_t n_children
    ArrowSchema **children
    ArrowSchema *dictionary
    void (*release)(ArrowSchema *) noexcept nogil
    void *private_data


cdef struct ArrowArray:
    int64_t length
    int64_t null_count
    int64_t offset
    int64_t n_buffers
    int64_t n_children
    const uint8_t **buffers
    ArrowArray **children
    ArrowArray *dictionary
    void (*release)(ArrowArray *) noexcept nogil
    void *private_data


cdef inline bint is_valid(const ArrowArray *array, int64_t at) noexcept nogil:
    return not array.null_count or not array.buffers[0] or array.buffers[0][at >> 3] >> (at & 7) & 1


cdef inline int64_t number_at(const uint8_t *items, int64_t width, int64_t at) noexcept nogil:
    return <int32_t>read32(items + 4 * at) if width == 4 else <int64_t>read64(items + width * at)


cdef inline int offset_width(const ArrowSchema *schema) noexcept nogil:
    """Return the bytes of a list's or a map's offsets, or 0 for any other type."""
    cdef char letter = schema.format[1] if schema.format[0] == b"+" else 0
    return 8 if letter == b"L" else 4 if letter == b"l" or letter == b"m" else 0
