"""Loops that move rows to their parts.

Writing each row straight to its part touches another page for every row, and with thousands of parts that
takes many times as long as a copy. So the rows are scattered a block at a time. The block's order by part is
worked out once; then each column's block is brought into the cache and read in that order, which gives every
part a run of rows.
"""

import pyarrow as pa

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from fastpart._kernels.core.bits cimport hot, read32, read64
from fastpart._kernels.move.sources cimport BIT, ROW_NUMBER, TEXT, VIEW, VIEW_WIDTH, Chunk, ItemKind, ColumnChunks


cdef extern from *:
    void prefetch_into "__builtin_prefetch"(const void *address, int write, int level) noexcept nogil

cdef enum:
    CACHE_LINE_BYTES = 64
    PARTS_AHEAD = 4  # How far ahead the output is prefetched.
    SHORT_STRING_BYTES = 48  # Up to this many bytes are copied in one step of fixed size.
    MAX_INLINE_VIEW_BYTES = 12  # A longer string's view holds the number of a buffer.


cdef struct Text:
    const uint8_t *start
    int64_t size  # Inverted where the buffer ends within SHORT_STRING_BYTES.


cdef struct RowOrder:
    # One block of rows: its row numbers in order of part, and how many each part has.
    int64_t rows
    int64_t parts
    const uint32_t *order
    const uint32_t *counts


cdef inline uint32_t part_of(int32_t id, uint32_t last) noexcept nogil:
    return min(<uint32_t>id, last)


cdef hot order_block(const int32_t *ids, uint32_t rows, uint32_t last, uint32_t *counts, uint32_t *starts,
                     uint32_t *ranks, uint32_t *order, int32_t *extremes) noexcept nogil:
    """A counting sort. No store's address waits for the store before it, as it would with moving cursors."""
    cdef size_t row, part
    cdef uint32_t start = 0
    cdef int32_t low = extremes[0], high = extremes[1]
    for row in range(rows):
        low, high = min(low, ids[row]), max(high, ids[row])
    extremes[0], extremes[1] = low, high
    memset(counts, 0, 4 * (<size_t>last + 1))
    for row in range(rows):
        part = part_of(ids[row], last)
        ranks[row] = counts[part]
        counts[part] = ranks[row] + 1
    for part in range(<size_t>last + 1):
        starts[part] = start
        start += counts[part]
    for row in range(rows):
        ranks[row] += starts[part_of(ids[row], last)]
    # The two guards matter only if another thread is changing the ids.
    memset(order, 0, 4 * <size_t>rows)
    for row in range(rows):
        order[min(ranks[row], rows - 1)] = row


cdef inline bint has_own_loop(int64_t width) noexcept nogil:
    return width == 1 or width == 2 or width == 4 or width == 8 or width == 16


cdef inline void copy_strided(const uint8_t *items, int64_t stride, int64_t rows, uint8_t *out,
                              int64_t width) noexcept nogil:
    cdef int64_t row
    for row in range(rows):
        memcpy(out + row * width, items + row * stride, width)


cdef inline void copy_low_bytes(const uint8_t *items, int64_t stride, int64_t rows, uint8_t *out,
                                int64_t width) noexcept nogil:
    """The constants let the compiler move several rows at a time."""
    if width == 1:
        copy_strided(items, stride, rows, out, 1)
    elif width == 2:
        copy_strided(items, stride, rows, out, 2)
    else:
        copy_strided(items, stride, rows, out, 4)


cdef hot load_items(const Chunk *chunk, int64_t start, int64_t rows, ItemKind item, int64_t width,
                    uint8_t *out) noexcept nogil:
    """Copy rows of one chunk to the cache, side by side. Of a wide item, only the address is copied."""
    cdef const uint8_t *items = chunk.items
    cdef int64_t row, stride = chunk.stride, bit = chunk.first_bit + start
    cdef uint32_t number, buffers_before = chunk.buffers_before
    if item == ROW_NUMBER:
        for row in range(rows):
            (<int64_t *>out)[row] = start + row
    elif item == BIT and not items:
        memset(out, 1, rows)
    elif item == BIT:
        unpack_bits(items, bit, rows, out)
    elif not has_own_loop(width):
        for row in range(rows):
            (<const uint8_t **>out)[row] = items + (start + row) * stride
    elif stride == width:
        memcpy(out, items + start * stride, rows * width)
    elif stride == 8 and width < 8:
        copy_low_bytes(items + 8 * start, 8, rows, out, width)
    elif stride == 4 and width < 4:
        copy_low_bytes(items + 4 * start, 4, rows, out, width)
    elif width == 8:
        copy_strided(items + start * stride, stride, rows, out, 8)
    elif width == 4:
        copy_strided(items + start * stride, stride, rows, out, 4)
    else:
        copy_strided(items + start * stride, stride, rows, out, width)
    if item == VIEW and buffers_before:
        for _ in range(rows):
            # A product, since a branch on each string's length would often be mispredicted.
            number = read32(out + 8) + buffers_before * (read32(out) > MAX_INLINE_VIEW_BYTES)
            memcpy(out + 8, &number, 4)
            out += VIEW_WIDTH


cdef inline void unpack_bits(const uint8_t *bits, int64_t first, int64_t rows, uint8_t *out) noexcept nogil:
    cdef int64_t row = 0
    cdef uint64_t eight
    while row < rows:
        if (first + row) & 7 or rows - row < 8:
            out[row] = (bits[(first + row) >> 3] >> ((first + row) & 7)) & 1
            row += 1
        else:  # Byte i keeps bit i, which the addition carries to its top.
            eight = (bits[(first + row) >> 3] * 0x0101010101010101ULL) & 0x8040201008040201ULL
            eight = ((eight + 0x7F7F7F7F7F7F7F7FULL) >> 7) & 0x0101010101010101ULL
            memcpy(out + row, &eight, 8)
            row += 8


cdef inline void prefetch_run(const uint8_t *target, int64_t size) noexcept nogil:
    cdef int64_t index = 0
    while index < min(size + CACHE_LINE_BYTES, 8 * CACHE_LINE_BYTES):
        prefetch_into(target + index, 1, 3)
        index += CACHE_LINE_BYTES


cdef inline void scatter_block(RowOrder block, const uint8_t *cached, int64_t *positions, uint8_t *out, int64_t width,
                               bint by_address) noexcept nogil:
    cdef int64_t part, index, count
    cdef const uint32_t *order = block.order
    cdef uint8_t *target
    for part in range(block.parts):
        if part + PARTS_AHEAD < block.parts:
            prefetch_run(out + positions[part + PARTS_AHEAD] * width, block.counts[part + PARTS_AHEAD] * width)
        target, count = out + positions[part] * width, block.counts[part]
        positions[part] += count
        index = 0
        while not by_address and index + 4 <= count:
            copy_four(cached, order + index, target + index * width, width)
            index += 4
        while index < count:
            if by_address:
                memcpy(target + index * width, (<const uint8_t **>cached)[order[index]], width)
            else:
                memcpy(target + index * width, cached + order[index] * width, width)
            index += 1
        order += count


cdef inline void copy_four(const uint8_t *cached, const uint32_t *order, uint8_t *target,
                           int64_t width) noexcept nogil:
    cdef uint8_t[64] four
    cdef int index
    for index in range(4):
        memcpy(&four[index * width], cached + order[index] * width, width)
    memcpy(target, four, 4 * width)


cdef hot scatter_items(RowOrder block, const uint8_t *cached, int64_t *positions, uint8_t *out,
                       int64_t width) noexcept nogil:
    """The constants make the compiler write a loop for each width."""
    if width == 1:
        scatter_block(block, cached, positions, out, 1, False)
    elif width == 2:
        scatter_block(block, cached, positions, out, 2, False)
    elif width == 4:
        scatter_block(block, cached, positions, out, 4, False)
    elif width == 8:
        scatter_block(block, cached, positions, out, 8, False)
    elif width == 16:
        scatter_block(block, cached, positions, out, 16, False)
    else:
        scatter_block(block, cached, positions, out, width, True)


cdef inline int64_t offset_at(const uint8_t *offsets, int64_t row, int64_t width) noexcept nogil:
    return <int64_t>read64(offsets + 8 * row) if width == 8 else <int32_t>read32(offsets + 4 * row)


cdef inline bint count_text_bytes(const Chunk *chunk, int64_t start, int64_t rows, const int32_t *ids, uint32_t last,
                                  int64_t *sizes, int64_t width) noexcept nogil:
    cdef const uint8_t *offsets = chunk.items + start * width
    cdef int64_t row, begin = offset_at(offsets, 0, width), end, signs = begin
    for row in range(rows):
        end = offset_at(offsets, row + 1, width)
        sizes[part_of(ids[row], last)] += end - begin
        signs |= end | (end - begin)
        begin = end
    return signs >= 0 and begin <= chunk.text_size


cdef inline bint load_text(const Chunk *chunk, int64_t start, int64_t rows, Text *out,
                           int64_t width) noexcept nogil:
    cdef const uint8_t *offsets = chunk.items + start * width
    cdef const uint8_t *text = chunk.text
    cdef int64_t row, begin = offset_at(offsets, 0, width), end, signs = begin, text_size = chunk.text_size
    for row in range(rows):
        end = offset_at(offsets, row + 1, width)
        out[row] = Text(text + begin, end - begin if begin + SHORT_STRING_BYTES <= text_size else ~(end - begin))
        prefetch_into(text + begin + 1024, 0, 2)
        signs |= end | (end - begin)
        begin = end
    return signs >= 0 and begin <= text_size


cdef inline bint scatter_text(RowOrder block, const Text *cached, int64_t *positions, uint8_t *offsets, int64_t width,
                              int64_t *next_bytes, const int64_t *stop_bytes, uint8_t *out) noexcept nogil:
    cdef int64_t part, index, count, byte, stop_byte, size
    cdef const uint32_t *order = block.order
    cdef uint8_t *target
    cdef Text text
    cdef int32_t offset32
    for part in range(block.parts):
        if part + PARTS_AHEAD < block.parts:
            count = block.counts[part + PARTS_AHEAD]
            prefetch_run(offsets + positions[part + PARTS_AHEAD] * width, count * width)
            prefetch_run(out + next_bytes[part + PARTS_AHEAD], count * SHORT_STRING_BYTES)
        target, count = offsets + positions[part] * width, block.counts[part]
        byte, stop_byte = next_bytes[part], stop_bytes[part]
        for index in range(count):
            text = cached[order[index]]
            if width == 8:
                memcpy(target + 8 * index, &byte, 8)
            else:
                offset32 = <int32_t>byte
                memcpy(target + 4 * index, &offset32, 4)
            size = text.size
            if <uint64_t>size <= SHORT_STRING_BYTES and byte + SHORT_STRING_BYTES <= stop_byte:
                memcpy(out + byte, text.start, SHORT_STRING_BYTES)  # The next string overwrites the excess.
            else:
                size = max(size, ~size)
                if size > stop_byte - byte:
                    return False
                if size:
                    memcpy(out + byte, text.start, size)
            byte += size
        positions[part] += count
        next_bytes[part] = byte
        order += count
    return True


@cython.internal
cdef class Scratch:
    """Scratch space from Arrow's pool, which reuses freed pages; malloc has the system clear new ones."""

    cdef object buffer
    cdef uint8_t *start

    def __cinit__(self, int64_t size):
        self.buffer = pa.allocate_buffer(size + 1)
        self.start = <uint8_t *><size_t>self.buffer.address


cdef check_text(bint is_valid):
    if not is_valid:
        raise ValueError("damaged Arrow array: its offsets go backwards or point outside its data")


cdef class Scatterer:
    """Scatters the rows from ``first_row`` on by their ids, and writes each part's row count to ``sizes``.

    An id that is out of range, as -1 is, means the last part; ``lowest`` and ``highest`` show it. It holds the
    ids and each block's order. A call that fails leaves its output incomplete, and changes nothing else.
    """

    cdef const int32_t[::1] ids
    cdef int64_t first_row, rows, parts, block_rows
    cdef Scratch order, counts, totals
    cdef readonly int32_t lowest, highest

    def __cinit__(self, const int32_t[::1] ids not None, int64_t first_row, int64_t block_rows,
                  int64_t[::1] sizes not None):
        cdef int64_t rows = ids.shape[0], parts = sizes.shape[0], start = 0, part
        if not 0 < parts < 1LL << 31 or not 0 < block_rows < 1LL << 31:
            raise ValueError("the number of parts, or of rows in a block, is out of range")
        block_rows = max(min(block_rows, rows), 1)
        self.ids, self.first_row = ids, first_row
        self.rows, self.parts, self.block_rows = rows, parts, block_rows
        self.order = Scratch(4 * rows)
        self.counts = Scratch(4 * parts * ((rows + block_rows - 1) // block_rows))
        self.totals = Scratch(8 * parts)
        cdef Scratch scratch = Scratch(4 * (parts + block_rows))
        cdef uint32_t *starts = <uint32_t *>scratch.start
        cdef int64_t *totals = <int64_t *>self.totals.start
        cdef int32_t[2] extremes = [0, 0]
        cdef RowOrder block
        with nogil:
            memset(totals, 0, 8 * parts)
            while start < rows:
                block = self.block(start)
                order_block(&ids[start], block.rows, parts - 1, <uint32_t *>block.counts, starts,
                            starts + parts, <uint32_t *>block.order, extremes)
                for part in range(parts):
                    totals[part] += block.counts[part]
                start += block.rows
            memcpy(&sizes[0], totals, 8 * parts)
        self.lowest, self.highest = extremes[0], extremes[1]

    cdef RowOrder block(self, int64_t start) noexcept nogil:
        return RowOrder(
            min(self.block_rows, self.rows - start),
            self.parts,
            <uint32_t *>self.order.start + start,
            <uint32_t *>self.counts.start + start // self.block_rows * self.parts,
        )

    cdef Scratch copy_starts(self, const int64_t[::1] starts_by_part, const int64_t *sizes, int64_t capacity):
        """Return a copy of where each part starts, having checked that all of them fit."""
        cdef int64_t part
        if starts_by_part.shape[0] != self.parts:
            raise ValueError("each part needs a place")
        cdef Scratch copy = Scratch(8 * self.parts)
        for part in range(self.parts):
            if not 0 <= starts_by_part[part] <= capacity - (sizes[part] if sizes else 0):
                raise ValueError("a part lies outside the output")
            (<int64_t *>copy.start)[part] = starts_by_part[part]
        return copy

    def move_items(self, ColumnChunks source not None, const int64_t[::1] starts_by_part, uint8_t[::1] out):
        """Move items of one width to ``out``, where each part's items start at position ``starts_by_part[part]``."""
        cdef int64_t width = source.width, start = 0, row, stop, step
        cdef const Chunk *chunk = source.find(self.first_row, self.rows)
        cdef RowOrder block
        if source.item == TEXT:
            raise ValueError("expected items of one width")
        if not width or not self.rows:
            return
        cdef int64_t cached_width = width if has_own_loop(width) else sizeof(void *)
        cdef Scratch positions = self.copy_starts(starts_by_part, <int64_t *>self.totals.start, out.shape[0] // width)
        cdef Scratch cached = Scratch(self.block_rows * cached_width)
        with nogil:
            while start < self.rows:
                block, row = self.block(start), self.first_row + start
                stop = row + block.rows
                while row < stop:
                    if row == chunk.stop_row:
                        chunk += 1
                    step = min(stop, chunk.stop_row) - row
                    load_items(chunk, row - chunk.first_row, step, source.item, width,
                               cached.start + (row - self.first_row - start) * cached_width)
                    row += step
                scatter_items(block, cached.start, <int64_t *>positions.start, &out[0], width)
                start += block.rows

    def count_text(self, ColumnChunks source not None, int64_t[::1] sizes):
        """Add the bytes of each part's strings to ``sizes``."""
        cdef int64_t done = 0, start, step
        cdef const Chunk *chunk = source.find(self.first_row, self.rows)
        cdef bint is_valid = True
        if source.item != TEXT or sizes.shape[0] != self.parts:
            raise ValueError("expected strings, and a size for each part")
        with nogil:
            while done < self.rows and is_valid:
                start = self.first_row + done - chunk.first_row
                step = min(self.rows - done, chunk.stop_row - chunk.first_row - start)
                if source.width == 8:
                    is_valid = count_text_bytes(chunk, start, step, &self.ids[done], self.parts - 1, &sizes[0], 8)
                else:
                    is_valid = count_text_bytes(chunk, start, step, &self.ids[done], self.parts - 1, &sizes[0], 4)
                done += step
                chunk += 1
        check_text(is_valid)

    def move_text(self, ColumnChunks source not None, const int64_t[::1] starts_by_part, uint8_t[::1] offsets,
                  const int64_t[::1] first_bytes, const int64_t[::1] stop_bytes, uint8_t[::1] out):
        """Move strings: each one's bytes to ``out``, and where they start to ``offsets``."""
        cdef int64_t width = source.width, start = 0, row, stop, step
        cdef const Chunk *chunk = source.find(self.first_row, self.rows)
        if source.item != TEXT:
            raise ValueError("expected strings")
        cdef Scratch positions = self.copy_starts(starts_by_part, <int64_t *>self.totals.start,
                                                  offsets.shape[0] // width)
        cdef Scratch next_bytes = self.copy_starts(first_bytes, NULL, out.shape[0])
        cdef Scratch ends = self.copy_starts(stop_bytes, NULL, out.shape[0])
        cdef Scratch cached = Scratch(self.block_rows * sizeof(Text))
        cdef uint8_t *text = &out[0] if out.shape[0] else NULL
        cdef Text *target
        cdef RowOrder block
        cdef bint is_valid = True
        with nogil:
            while start < self.rows and is_valid:
                block, row, target = self.block(start), self.first_row + start, <Text *>cached.start
                stop = row + block.rows
                while row < stop and is_valid:
                    if row == chunk.stop_row:
                        chunk += 1
                    step = min(stop, chunk.stop_row) - row
                    if width == 8:
                        is_valid = load_text(chunk, row - chunk.first_row, step, target, 8)
                    else:
                        is_valid = load_text(chunk, row - chunk.first_row, step, target, 4)
                    row += step
                    target += step
                if is_valid and width == 8:
                    is_valid = scatter_text(block, <Text *>cached.start, <int64_t *>positions.start, &offsets[0], 8,
                                            <int64_t *>next_bytes.start, <int64_t *>ends.start, text)
                elif is_valid:
                    is_valid = scatter_text(block, <Text *>cached.start, <int64_t *>positions.start, &offsets[0], 4,
                                            <int64_t *>next_bytes.start, <int64_t *>ends.start, text)
                start += block.rows
        check_text(is_valid)
