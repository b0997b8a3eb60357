"""Loops that the gather kernel uses to copy one Arrow buffer of several slices into one, each row to its target."""

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from fastpart._kernels.core.bits cimport trailing_zeros
from fastpart._kernels.core.arrow_c_data cimport ArrowArray, number_at


cdef struct Slice:
    const ArrowArray *array
    int64_t first  # The first row, with the array's offset added.
    int64_t rows
    int64_t width  # The bytes in which each value or dictionary index is stored, which may be fewer than its type has.


cdef struct Rows:
    const Slice *slices
    int64_t num_slices
    int64_t count
    const int32_t *targets  # Each row's position in the output; NULL if they keep their order.


cdef inline int64_t target_of(const int32_t *targets, int64_t index) noexcept nogil:
    return targets[index] if targets else index


cdef inline int64_t read_integer(const uint8_t *items, int64_t width, int64_t index) noexcept nogil:
    if width <= 2:
        return (<const int8_t *>items)[index] if width == 1 else (<const int16_t *>items)[index]
    return number_at(items, width, index)


cdef inline void write_integer(uint8_t *out, int64_t width, int64_t index, int64_t value) noexcept nogil:
    if width == 8:
        (<int64_t *>out)[index] = value
    elif width == 4:
        (<int32_t *>out)[index] = <int32_t>value
    else:
        (<int16_t *>out)[index] = <int16_t>value


cdef inline void copy_values(const uint8_t *items, int64_t stored_width, int64_t rows, const int32_t *targets,
                             uint8_t *out, int64_t width) noexcept nogil:
    cdef int64_t row
    if stored_width == width and not targets:
        memcpy(out, items, rows * width)
    elif stored_width == width:
        for row in range(rows):
            memcpy(out + targets[row] * width, items + row * width, width)
    elif targets:
        for row in range(rows):
            write_integer(out, width, targets[row], read_integer(items, stored_width, row))
    else:
        for row in range(rows):
            write_integer(out, width, row, read_integer(items, stored_width, row))


cdef inline void widen(const uint8_t *items, int64_t stored_width, int64_t rows, const int32_t *targets, uint8_t *out,
                       int64_t width) noexcept nogil:
    """The constants make the compiler write a loop for each pair of widths."""
    if stored_width == width:
        copy_values(items, width, rows, targets, out, width)
    elif stored_width == 1:
        copy_values(items, 1, rows, targets, out, width)
    elif stored_width == 2:
        copy_values(items, 2, rows, targets, out, width)
    else:
        copy_values(items, 4, rows, targets, out, width)


cdef inline const uint8_t *values_of(const Slice *source) noexcept nogil:
    return source.array.buffers[1] + source.first * source.width


cdef inline int64_t gather_bits(Rows rows, int buffer_index, uint8_t *out) noexcept nogil:
    """Gather the bitmaps at ``buffer_index``. Return how many bits are clear."""
    cdef const uint8_t *bits
    cdef int64_t index, byte, first, stop, target, rows_before = 0, count = 0
    cdef uint32_t clear
    memset(out, 0xFF, (rows.count + 7) // 8)
    for index in range(rows.num_slices):
        bits, first = rows.slices[index].array.buffers[buffer_index], rows.slices[index].first
        stop = first + rows.slices[index].rows
        for byte in range(first // 8, (stop + 7) // 8 if bits else 0):  # A missing bitmap is all ones.
            # The byte's clear bits, without those that lie before or after the slice.
            clear = ~bits[byte] & (0xFF << max(first - 8 * byte, 0)) & (0xFF >> max(8 * byte + 8 - stop, 0))
            while clear:
                target = target_of(rows.targets, rows_before + 8 * byte + trailing_zeros(clear) - first)
                out[target >> 3] &= ~(1 << (target & 7))
                clear &= clear - 1
                count += 1
        rows_before += stop - first
    return count


cdef inline int64_t offset_of(const Slice *source, int64_t width, int64_t row) noexcept nogil:
    return number_at(source.array.buffers[1], width, source.first + row)


cdef inline void gather_offsets_of_width(Rows rows, uint8_t *out, int64_t width) noexcept nogil:
    cdef Slice source
    cdef int64_t index, row, shift, rows_before = 0, total = 0
    write_integer(out, width, 0, 0)
    for index in range(rows.num_slices):
        source = rows.slices[index]
        if rows.targets:
            for row in range(source.rows):
                write_integer(out, width, rows.targets[rows_before + row] + 1,
                              offset_of(&source, width, row + 1) - offset_of(&source, width, row))
        else:
            shift = number_at(out, width, rows_before) - offset_of(&source, width, 0)
            for row in range(1, source.rows + 1):
                write_integer(out, width, rows_before + row, offset_of(&source, width, row) + shift)
        rows_before += source.rows
    if rows.targets:  # So far these are lengths.
        for row in range(1, rows_before + 1):
            total += number_at(out, width, row)
            write_integer(out, width, row, total)


cdef inline void gather_strings(Rows rows, const uint8_t *offsets, int64_t width, uint8_t *out) noexcept nogil:
    cdef Slice source
    cdef int64_t index, row, step, begin, size, rows_before = 0
    for index in range(rows.num_slices):
        source, row = rows.slices[index], 0
        step = 1 if rows.targets else source.rows
        while row < source.rows:
            begin = offset_of(&source, width, row)
            size = offset_of(&source, width, row + step) - begin
            if size:
                memcpy(out + number_at(offsets, width, target_of(rows.targets, rows_before + row)),
                       source.array.buffers[2] + begin, size)
            row += step
        rows_before += source.rows


cdef inline void find_item_targets(Rows rows, const uint8_t *offsets, int64_t width, int32_t *out) noexcept nogil:
    """Work out the target of each list item, from the targets of the lists."""
    cdef int64_t row, item
    for row in range(rows.count):
        for item in range(number_at(offsets, width, rows.targets[row]),
                          number_at(offsets, width, rows.targets[row] + 1)):
            out[0] = <int32_t>item
            out += 1
