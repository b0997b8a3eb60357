"""Loops that copy one buffer of several slices into one, each row to its place."""

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from fastpart._kernels.core.bits cimport trailing_zeros
from fastpart._kernels.core.arrow_c_data cimport ArrowArray, number_at


cdef struct Slice:
    const ArrowArray *array
    int64_t first  # With the array's offset.
    int64_t rows
    int64_t width  # In which its items or codes are held.


cdef struct Rows:
    const Slice *slices
    int64_t num_slices
    int64_t count
    const int32_t *places  # Where each goes; NULL if they keep their order.


cdef inline int64_t place_of(const int32_t *places, int64_t at) noexcept nogil:
    return places[at] if places else at


cdef inline int64_t held_at(const uint8_t *items, int64_t width, int64_t at) noexcept nogil:
    if width <= 2:
        return (<const int8_t *>items)[at] if width == 1 else (<const int16_t *>items)[at]
    return number_at(items, width, at)


cdef inline void put_number(uint8_t *out, int64_t width, int64_t at, int64_t value) noexcept nogil:
    if width == 8:
        (<int64_t *>out)[at] = value
    elif width == 4:
        (<int32_t *>out)[at] = <int32_t>value
    else:
        (<int16_t *>out)[at] = <int16_t>value


cdef inline void copy_items(const uint8_t *items, int64_t held, int64_t rows, const int32_t *places, uint8_t *out,
                            int64_t width) noexcept nogil:
    cdef int64_t row
    if held == width and not places:
        memcpy(out, items, rows * width)
    elif held == width:
        for row in range(rows):
            memcpy(out + places[row] * width, items + row * width, width)
    elif places:
        for row in range(rows):
            put_number(out, width, places[row], held_at(items, held, row))
    else:
        for row in range(rows):
            put_number(out, width, row, held_at(items, held, row))


cdef inline void widen(const uint8_t *items, int64_t held, int64_t rows, const int32_t *places, uint8_t *out,
                       int64_t width) noexcept nogil:
    """The constants make the compiler write a loop for each pair of widths."""
    if held == width:
        copy_items(items, width, rows, places, out, width)
    elif held == 1:
        copy_items(items, 1, rows, places, out, width)
    elif held == 2:
        copy_items(items, 2, rows, places, out, width)
    else:
        copy_items(items, 4, rows, places, out, width)


cdef inline const uint8_t *items_of(const Slice *part) noexcept nogil:
    return part.array.buffers[1] + part.first * part.width


cdef inline int64_t join_bits(Rows rows, int which, uint8_t *out) noexcept nogil:
    """Join the bitmaps that are buffer ``which``. Return how many bits are clear."""
    cdef const uint8_t *bits
    cdef int64_t at, byte, first, stop, place, passed = 0, count = 0
    cdef uint32_t clear
    memset(out, 0xFF, (rows.count + 7) // 8)
    for at in range(rows.num_slices):
        bits, first = rows.slices[at].array.buffers[which], rows.slices[at].first
        stop = first + rows.slices[at].rows
        for byte in range(first // 8, (stop + 7) // 8 if bits else 0):
            clear = ~bits[byte] & 0xFF << max(first - 8 * byte, 0) & 0xFF >> max(8 * byte + 8 - stop, 0)
            while clear:
                place = place_of(rows.places, passed + 8 * byte + trailing_zeros(clear) - first)
                out[place >> 3] &= ~(1 << (place & 7))
                clear, count = clear & clear - 1, count + 1
        passed += stop - first
    return count


cdef inline int64_t offset_of(const Slice *part, int64_t width, int64_t row) noexcept nogil:
    return number_at(part.array.buffers[1], width, part.first + row)


cdef inline void join_offsets_of(Rows rows, uint8_t *out, int64_t width) noexcept nogil:
    cdef Slice part
    cdef int64_t at, row, shift, passed = 0, total = 0
    put_number(out, width, 0, 0)
    for at in range(rows.num_slices):
        part = rows.slices[at]
        if rows.places:
            for row in range(part.rows):
                put_number(out, width, rows.places[passed + row] + 1,
                           offset_of(&part, width, row + 1) - offset_of(&part, width, row))
        else:
            shift = number_at(out, width, passed) - offset_of(&part, width, 0)
            for row in range(1, part.rows + 1):
                put_number(out, width, passed + row, offset_of(&part, width, row) + shift)
        passed += part.rows
    for row in range(1, passed + 1 if rows.places else 0):
        total += number_at(out, width, row)
        put_number(out, width, row, total)


cdef inline void join_text(Rows rows, const uint8_t *offsets, int64_t width, uint8_t *out) noexcept nogil:
    cdef Slice part
    cdef int64_t at, row, step, begin, size, passed = 0
    for at in range(rows.num_slices):
        part, row = rows.slices[at], 0
        step = 1 if rows.places else part.rows
        while row < part.rows:
            begin = offset_of(&part, width, row)
            if size := offset_of(&part, width, row + step) - begin:
                memcpy(out + number_at(offsets, width, place_of(rows.places, passed + row)),
                       part.array.buffers[2] + begin, size)
            row += step
        passed += part.rows


cdef inline void place_items(Rows rows, const uint8_t *offsets, int64_t width, int32_t *out) noexcept nogil:
    """Work out where each item of lists goes, from where the lists do."""
    cdef int64_t row, item
    for row in range(rows.count):
        for item in range(number_at(offsets, width, rows.places[row]), number_at(offsets, width, rows.places[row] + 1)):
            out[0] = <int32_t>item
            out += 1
