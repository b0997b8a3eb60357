"""UTF-8: one code point there and back, and quick checks for ASCII."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from fastpart._kernels.core.bits cimport read32, read64
from fastpart._kernels.keys.blocks cimport Block

ctypedef bint (*Test)(const uint8_t *text, int64_t length) noexcept nogil


cdef inline uint8_t *put_code_point(uint8_t *out, uint32_t point) noexcept nogil:
    """Write up to 4 bytes and return their end, or NULL for a surrogate or a number past U+10FFFF."""
    if point < 0x80:
        out[0] = point
        return out + 1
    if point < 0x800:
        out[0], out[1] = 0xC0 | point >> 6, 0x80 | point & 63
        return out + 2
    if point < 0x10000:
        if 0xD800 <= point <= 0xDFFF:
            return NULL
        out[0], out[1], out[2] = 0xE0 | point >> 12, 0x80 | point >> 6 & 63, 0x80 | point & 63
        return out + 3
    if point > 0x10FFFF:
        return NULL
    out[0], out[1] = 0xF0 | point >> 18, 0x80 | point >> 12 & 63
    out[2], out[3] = 0x80 | point >> 6 & 63, 0x80 | point & 63
    return out + 4


cdef inline int32_t take_code_point(const uint8_t **cursor, const uint8_t *end) noexcept nogil:
    """Read one code point from before ``end`` and step past it, or return -1 for invalid UTF-8."""
    cdef const uint8_t *at = cursor[0]
    cdef int32_t point = at[0]
    if point < 0x80:
        cursor[0] = at + 1
        return point
    if point < 0xC2 or end - at < 2 or at[1] & 0xC0 != 0x80:
        return -1
    if point < 0xE0:
        cursor[0] = at + 2
        return (point & 31) << 6 | at[1] & 63
    if end - at < 3 or at[2] & 0xC0 != 0x80:
        return -1
    if point < 0xF0:
        cursor[0] = at + 3
        point = (point & 15) << 12 | (at[1] & 63) << 6 | at[2] & 63
        return -1 if point < 0x800 or 0xD800 <= point <= 0xDFFF else point
    if end - at < 4 or at[3] & 0xC0 != 0x80:
        return -1
    cursor[0] = at + 4
    point = (point & 15) << 18 | (at[1] & 63) << 12 | (at[2] & 63) << 6 | at[3] & 63
    return point if 0x10000 <= point <= 0x10FFFF else -1


cdef inline bint is_ascii(const uint8_t *text, int64_t length) noexcept nogil:
    cdef uint64_t seen = 0
    cdef int64_t at
    if length >= 8:
        for at in range(length >> 3):
            seen |= read64(text + 8 * at)
        seen |= read64(text + length - 8)
    elif length >= 4:
        seen = read32(text) | read32(text + length - 4)
    elif length:
        seen = text[0] | text[length >> 1] | text[length - 1]
    return not seen & 0x8080808080808080ULL


cdef inline bint all_texts(const Block *block, Test test) noexcept nogil:
    """Test a block's strings, those that lie end to end as one."""
    cdef const uint8_t **texts = <const uint8_t **>block.values
    cdef const uint8_t *start = NULL
    cdef const uint8_t *stop = NULL
    cdef Py_ssize_t row
    for row in range(block.count):
        if texts[row] != stop:
            if not test(start, stop - start):
                return False
            start = texts[row]
        stop = texts[row] + block.lengths[row]
    return test(start, stop - start)
