"""Spells out string views, in a third of the time that pyarrow's cast takes."""

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t
from libc.string cimport memcpy

from fastpart._kernels.bits cimport read32

import numpy as np

from fastpart._kernels.memory import pooled

ctypedef fused offset:
    int32_t
    int64_t

cdef enum:
    INLINE = 12  # A longer string's view holds the number of a buffer, and a place in it.
    SHORT = 48  # Up to this many bytes are copied in one step of fixed size.


def spell_out(const uint8_t[::1] views, const uint8_t[::1] nulls, const int64_t[::1] addresses,
              const int64_t[::1] sizes, offset[::1] offsets):
    """Fill ``offsets`` and return the text; or None if it is too long for them, or a view points outside its buffer."""
    cdef int64_t row, total = 0, rows = offsets.shape[0] - 1, buffers = min(addresses.shape[0], sizes.shape[0])
    cdef int64_t size, number, begin, room, is_long
    cdef const uint8_t *view
    cdef const uint8_t *text
    cdef uint8_t *target
    cdef bint has_nulls = nulls is not None, is_sound = True
    if rows < 1 or not buffers or views.shape[0] != 16 * rows or (has_nulls and nulls.shape[0] != rows):
        raise ValueError("each row needs a view and an offset")
    offsets[0] = 0
    with nogil:
        for row in range(rows):
            total += 0 if has_nulls and nulls[row] else read32(&views[16 * row])
            offsets[row + 1] = total
    if total > INT32_MAX:
        return None
    out_array = pooled(total + SHORT, np.uint8)
    cdef uint8_t[::1] out = out_array
    with nogil:
        for row in range(rows):
            view, target, size = &views[16 * row], &out[offsets[row]], offsets[row + 1] - offsets[row]
            is_long = -<int64_t>(size > INLINE)  # Masks, since a branch would often be missed.
            number, begin = read32(view + 8) & is_long, read32(view + 12)
            is_sound &= number < buffers
            number = min(number, buffers - 1)
            text = <const uint8_t *>((addresses[number] + begin) & is_long | <int64_t>(view + 4) & ~is_long)
            room = (sizes[number] - begin) & is_long | (16 * (rows - row) - 4) & ~is_long
            if size <= SHORT <= room:
                memcpy(target, text, SHORT)  # The next string overwrites the excess.
            elif size <= room:
                memcpy(target, text, size)
            else:
                is_sound = False
    return out_array[:total] if is_sound else None
