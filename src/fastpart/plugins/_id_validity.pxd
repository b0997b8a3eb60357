"""Builds the validity bitmap of the ids that Polars gets, in which an id of -1 becomes null."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memset, strcmp

from fastpart._kernels.core.arrow_c_data cimport ArrowArray, ArrowSchema
from fastpart._kernels.core.bits cimport read64

cdef enum:
    MASK_ROWS = 1024  # `mark_nulls` takes this many rows at a time. It is a multiple of 8.


cdef inline bint has_nulls_outside_bitmap(const ArrowSchema *schema) noexcept nogil:
    """The Null type has no bitmap, and an Object column's bitmap need not mark the objects that stand for null."""
    return not strcmp(schema.format, "n") or not strcmp(schema.format, "w:8")


cdef inline bint may_hold_nulls(const ArrowSchema *schema, const ArrowArray *array) noexcept nogil:
    """Tell whether a chunk may have a null at any depth."""
    cdef int64_t child
    if array.null_count != 0 or has_nulls_outside_bitmap(schema):
        return True
    for child in range(array.n_children):
        if may_hold_nulls(schema.children[child], array.children[child]):
            return True
    return array.dictionary != NULL and may_hold_nulls(schema.dictionary, array.dictionary)


cdef inline void copy_null_bit(const uint8_t *source, int64_t source_row, uint8_t *target, int64_t row) noexcept nogil:
    if not source[source_row // 8] & (1 << source_row % 8):
        target[row // 8] &= ~(1 << row % 8)


cdef inline void copy_null_bits(const ArrowArray *chunk, uint8_t *target, int64_t first_row) noexcept nogil:
    """Copy a chunk's bitmap into one that is all ones from ``first_row`` on. Neither need start at a whole byte."""
    cdef const uint8_t *source = <const uint8_t *>chunk.buffers[0]
    cdef int64_t row, byte
    cdef int64_t head_rows = min(chunk.length, (8 - first_row % 8) % 8)
    # Each byte is made of two source bytes, so the last whole one is left to the tail, to stay within the source.
    cdef int64_t num_bytes = max((chunk.length - head_rows) // 8 - 1, 0)
    cdef const uint8_t *source_bytes = source + (chunk.offset + head_rows) // 8
    cdef uint8_t *target_bytes = target + (first_row + head_rows) // 8
    cdef int shift = (chunk.offset + head_rows) % 8
    for row in range(head_rows):
        copy_null_bit(source, chunk.offset + row, target, first_row + row)
    for byte in range(num_bytes):
        target_bytes[byte] = (source_bytes[byte] | source_bytes[byte + 1] << 8) >> shift
    for row in range(head_rows + 8 * num_bytes, chunk.length):
        copy_null_bit(source, chunk.offset + row, target, first_row + row)


cdef inline int64_t copy_validity(
    const ArrowSchema *schema, ArrowArray **chunks, size_t num_chunks, int64_t length, uint8_t *validity
) noexcept nogil:
    """Copy a key column's own bitmap, which is far quicker than `mark_nulls`, and return its number of nulls.

    Return 0 if that bitmap might not show every null, as in a nested or dictionary-encoded column.
    """
    cdef int64_t first_row = 0, num_nulls = 0
    cdef size_t chunk
    if schema.n_children or schema.dictionary != NULL or has_nulls_outside_bitmap(schema):
        return 0
    memset(validity, 0xFF, length // 8 + 1)
    for chunk in range(num_chunks):
        if chunks[chunk].null_count < 0:  # Arrow's way to say that it is unknown.
            return 0
        if chunks[chunk].null_count > 0:
            copy_null_bits(chunks[chunk], validity, first_row)
        num_nulls += chunks[chunk].null_count
        first_row += chunks[chunk].length
    return num_nulls


cdef inline int64_t find_first_null(const uint8_t *validity) noexcept nogil:
    """Return the first null's row in a bitmap that has one."""
    cdef int64_t row = 0
    while validity[row // 8] == 0xFF:
        row += 8
    while validity[row // 8] & (1 << row % 8):
        row += 1
    return row


cdef inline int64_t mark_nulls(const int32_t *ids, int64_t length, uint8_t *validity) noexcept nogil:
    """Fill the validity bitmap, in which a negative id is null, and return the number of nulls."""
    cdef uint8_t is_valid[MASK_ROWS]
    cdef int64_t start = 0, num_valid = 0, count, row, byte
    cdef uint64_t flags
    while start < length:
        count = min(<int64_t>MASK_ROWS, length - start)
        if count < MASK_ROWS:
            memset(is_valid, 0, MASK_ROWS)
        for row in range(count):  # A byte for each row first, because this loop vectorises.
            is_valid[row] = ids[start + row] >= 0
        for byte in range((count + 7) // 8):
            # One multiply gathers the low bits of eight bytes in the top byte, and the other adds them up there.
            flags = read64(<char *>is_valid + 8 * byte)
            validity[start // 8 + byte] = (flags * 0x0102040810204080ULL) >> 56
            num_valid += (flags * 0x0101010101010101ULL) >> 56
        start += count
    return length - num_valid
