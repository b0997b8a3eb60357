"""Loads rows of any physical layout into a block, so that no kernel needs to know about layouts.

Every index is checked here before anything follows it, and every offset in `spans`.
"""

from libc.stdint cimport (
    INT64_MIN,
    int8_t,
    int16_t,
    int32_t,
    int64_t,
    uint8_t,
    uint16_t,
    uint32_t,
    uint64_t,
    uintptr_t,
)
from libc.string cimport memchr, memcpy, memset

from fastpart._kernels.keys.arrays cimport Array, Context, Fault, Kind, Layout, Rows, Sentinel, holds_int32
from fastpart._kernels.core.bits cimport hot, swap32, swap64
from fastpart._kernels.keys.spans cimport load_spans

ctypedef fused stored:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t


cdef void unpack_bits(const Array *array, Bytes bitmap, const Rows *rows, uint8_t *out) noexcept nogil:
    cdef Py_ssize_t row = 0, count = rows.count
    cdef int64_t at = array.offset + rows.start
    cdef uint64_t eight
    if rows.picks == NULL:
        while row + 16 <= count:
            eight = (bitmap[at >> 3] | bitmap[(at >> 3) + 1] << 8) >> (at & 7) & 0xFF
            # Copy the byte to all 8 lanes, keep one bit in each, and carry that bit to the top of its lane.
            eight = (eight * 0x0101010101010101ULL & 0x8040201008040201ULL) + 0x7F7F7F7F7F7F7F7FULL
            eight = eight >> 7 & 0x0101010101010101ULL
            memcpy(out + row, &eight, 8)
            row += 8
            at += 8
    for row in range(row, count):
        at = position(array, rows, row)
        out[row] = bitmap[at >> 3] >> (at & 7) & 1


cdef hot add_nulls(Block *block, const uint8_t *present) noexcept nogil:
    cdef const uint8_t *valid = block.valid
    cdef Py_ssize_t row, count = block.count
    if memchr(present, 0, count) == NULL:
        return
    if valid == NULL:
        memcpy(block.own_valid, present, count)
    else:
        for row in range(count):
            block.own_valid[row] = valid[row] & present[row]
    block.valid = block.own_valid


cdef hot find_nulls(const Array *array, const Rows *rows, Block *block) noexcept nogil:
    cdef uint8_t present[BLOCK_ROWS]
    cdef Py_ssize_t row
    cdef Bytes mask
    if array.validity != NULL:
        unpack_bits(array, array.validity, rows, present)
    elif array.mask_stride == 1 and rows.picks == NULL:
        mask = array.mask + array.offset + rows.start
        for row in range(rows.count):
            present[row] = mask[row] == 0
    else:
        for row in range(rows.count):
            present[row] = array.mask[position(array, rows, row) * array.mask_stride] == 0
    add_nulls(block, present)


cdef hot find_sentinels(const Array *array, const void *numbers, Block *block) noexcept nogil:
    cdef uint8_t present[BLOCK_ROWS]
    cdef Py_ssize_t row
    if array.sentinel == Sentinel.NAT_IS_NULL:
        for row in range(block.count):
            present[row] = (<const int64_t *>numbers)[row] != INT64_MIN
    elif array.width == 8:
        for row in range(block.count):
            present[row] = (<const double *>numbers)[row] == (<const double *>numbers)[row]
    else:
        for row in range(block.count):
            present[row] = (<const float *>numbers)[row] == (<const float *>numbers)[row]
    add_nulls(block, present)


cdef inline void gather(const Array *array, const Rows *rows, uint8_t *out, size_t size) noexcept nogil:
    cdef int64_t stride = array.stride
    cdef Bytes first = array.data + array.offset * stride
    cdef const int64_t *picks = rows.picks
    cdef Py_ssize_t row
    if picks == NULL:
        first += rows.start * stride
        for row in range(rows.count):
            memcpy(out + row * size, first + row * stride, size)
    else:
        for row in range(rows.count):
            memcpy(out + row * size, first + picks[row] * stride, size)


cdef const void *plain_numbers(const Array *array, const Rows *rows, void *spare) noexcept nogil:
    """Return the rows' numbers side by side, aligned and in native byte order: in place if they are so already."""
    cdef int64_t width = array.width
    cdef Bytes first = array.data + (array.offset + rows.start) * array.stride
    cdef Py_ssize_t row
    if rows.picks == NULL and array.stride == width and not (array.is_swapped or <uintptr_t>first & (width - 1)):
        return first
    # A constant size turns each memcpy into one load.
    if width == 8:
        gather(array, rows, <uint8_t *>spare, 8)
    elif width == 4:
        gather(array, rows, <uint8_t *>spare, 4)
    elif width == 2:
        gather(array, rows, <uint8_t *>spare, 2)
    else:
        gather(array, rows, <uint8_t *>spare, 1)
    if array.is_swapped:
        for row in range(rows.count):
            if width == 8:
                (<uint64_t *>spare)[row] = swap64((<uint64_t *>spare)[row])
            elif width == 4:
                (<uint32_t *>spare)[row] = swap32((<uint32_t *>spare)[row])
            elif width == 2:
                (<uint16_t *>spare)[row] = swap32((<uint16_t *>spare)[row]) >> 16
    return spare


cdef inline void convert(const stored *numbers, Py_ssize_t count, void *out, bint to_int32) noexcept nogil:
    cdef Py_ssize_t row
    if to_int32:
        for row in range(count):
            (<int32_t *>out)[row] = <int32_t>numbers[row]
    else:
        for row in range(count):
            (<int64_t *>out)[row] = numbers[row]


cdef const void *resized(
    const Array *array, const void *numbers, Py_ssize_t count, void *out, bint to_int32
) noexcept nogil:
    """Return integers of the array's width as int32 or int64."""
    if array.width == (4 if to_int32 else 8):
        return numbers
    if array.width == 8:
        convert(<const int64_t *>numbers, count, out, True)
    elif array.width == 4 and array.is_unsigned:
        convert(<const uint32_t *>numbers, count, out, False)
    elif array.width == 4:
        convert(<const int32_t *>numbers, count, out, False)
    elif array.width == 2 and array.is_unsigned:
        convert(<const uint16_t *>numbers, count, out, to_int32)
    elif array.width == 2:
        convert(<const int16_t *>numbers, count, out, to_int32)
    elif array.is_unsigned:
        convert(<const uint8_t *>numbers, count, out, to_int32)
    else:
        convert(<const int8_t *>numbers, count, out, to_int32)
    return out


cdef bint fits(const Array *array, const void *numbers, Block *block, int64_t width) noexcept nogil:
    """Tell whether each integer fits a signed one of ``width`` bytes."""
    cdef const int64_t *longs = <const int64_t *>resized(array, numbers, block.count, block.own_values, False)
    cdef uint64_t half = 1ULL << (8 * width - 1)
    cdef uint64_t bias = 0 if array.is_unsigned else half
    cdef uint64_t seen = 0
    cdef Py_ssize_t row
    if block.valid == NULL:
        for row in range(block.count):
            seen |= longs[row] + bias
    else:
        for row in range(block.count):
            seen |= (longs[row] + bias) & -<uint64_t>block.valid[row]
    return seen < half + bias


cdef Fault load_days(const Array *array, const int64_t *ticks, Block *block) noexcept nogil:
    cdef int64_t days, per_day = 86_400_000_000_000LL // array.nanos_per_tick
    cdef Py_ssize_t row
    for row in range(block.count):
        days = 0 if is_null(block, row) else ticks[row]
        if per_day != 1:
            if days % per_day:
                return Fault.PART_OF_DAY
            days //= per_day
        if days != <int32_t>days:
            return Fault.TOO_FAR
        (<int32_t *>block.own_values)[row] = <int32_t>days
    return Fault.OK


cdef void load_decimals(const Array *array, const Rows *rows, Block *block) noexcept nogil:
    cdef const int64_t *longs
    cdef Py_ssize_t row
    if array.width >= 16:
        gather(array, rows, <uint8_t *>block.own_values, 16)  # At most 38 digits: the rest only repeats the sign.
        return
    longs = <const int64_t *>resized(
        array, plain_numbers(array, rows, block.own_values), rows.count, block.lengths, False
    )
    for row in reversed(range(rows.count)):
        block.own_values[2 * row], block.own_values[2 * row + 1] = longs[row], longs[row] >> 63


cdef Fault load_numbers(const Array *array, const Rows *rows, Block *block) noexcept nogil:
    cdef Kind kind = array.kind
    cdef const void *numbers = plain_numbers(array, rows, block.lengths)
    cdef Py_ssize_t row
    if array.sentinel != Sentinel.NO_SENTINEL:
        find_sentinels(array, numbers, block)
    if kind == Kind.BOOL:
        for row in range(rows.count):
            (<int32_t *>block.own_values)[row] = (<Bytes>numbers)[row] != 0
        return Fault.OK
    if kind == Kind.DATE and array.width == 8:
        return load_days(array, <const int64_t *>numbers, block)
    # `types=` may have named a narrower integer than the one that is stored.
    cdef int64_t width = 1 if kind == Kind.INT8 else 2 if kind == Kind.INT16 else 4 if kind == Kind.INT32 else 8
    if kind in (Kind.INT8, Kind.INT16, Kind.INT32, Kind.INT64) and array.width + array.is_unsigned > width:
        if not fits(array, numbers, block, width):
            return Fault.LOSSY
    block.values = resized(array, numbers, rows.count, block.own_values, holds_int32(kind))
    return Fault.OK


cdef Fault pick_entries(const Array *array, const Rows *rows, Block *block) noexcept nogil:
    cdef const int64_t *entries = <const int64_t *>resized(
        array, plain_numbers(array, rows, block.lengths), rows.count, block.own_values, False
    )
    cdef Py_ssize_t row
    for row in range(rows.count):
        if is_null(block, row):
            block.own_picks[row] = 0
        else:
            block.own_picks[row] = entries[row]
            if <uint64_t>block.own_picks[row] >= <uint64_t>array.children.length:
                return Fault.DAMAGED
    return Fault.OK


cdef Fault pick_runs(const Array *array, const Rows *rows, Block *block) noexcept nogil:
    cdef const Array *ends = array.children
    cdef Bytes numbers = ends.data + ends.offset * ends.width
    cdef int64_t at, high, middle, run = -1, start = 0, stop = 0
    cdef Py_ssize_t row
    for row in range(rows.count):
        at = position(array, rows, row)
        if not start <= at < stop:
            run = run + 1 if at == stop else 0  # Rows in order need no search.
            high = min(run + 1, ends.length) if at == stop else ends.length
            while run < high:
                middle = (run + high) >> 1
                if read_signed(numbers, ends.width, middle) <= at:
                    run = middle + 1
                else:
                    high = middle
            if run >= min(ends.length, array.children[1].length):
                return Fault.DAMAGED
            start, stop = at, read_signed(numbers, ends.width, run)
        block.own_picks[row] = run
    return Fault.OK


cdef Fault load(Context *context, const Array *array, const Rows *wanted, Block *block) noexcept nogil:
    """Fill ``block`` with the wanted rows. Its strings last until the next load in this context."""
    cdef Rows rows = wanted[0]
    cdef Fault fault
    cdef Py_ssize_t row
    if array.key_number:
        context.key_number = array.key_number
    block.count, block.valid, block.values = rows.count, rows.valid, block.own_values
    block.ahead, block.ahead_stride = <Bytes>block, 0
    while True:
        block.kind, block.array = array.kind, array
        if array.length == 0 or array.layout == Layout.NOTHING:  # Only nulls can refer to an empty array.
            memset(block.own_valid, 0, rows.count)
            block.kind, block.valid = Kind.VOID, block.own_valid
            return Fault.OK
        if array.validity != NULL or array.mask != NULL:
            find_nulls(array, &rows, block)
        if array.layout == Layout.DICTIONARY:
            fault = pick_entries(array, &rows, block)
        elif array.layout == Layout.RUN_ENDS:
            fault = pick_runs(array, &rows, block)
        else:
            break
        if fault:
            return fault
        array, rows.picks = &array.children[array.num_children - 1], block.own_picks

    if array.layout == Layout.NUMBERS and rows.picks == NULL:
        block.ahead = array.data + (array.offset + rows.start + rows.count) * array.stride
        block.ahead_stride = array.stride
    if array.kind == Kind.DECIMAL:
        load_decimals(array, &rows, block)
    elif array.layout == Layout.NUMBERS:
        return load_numbers(array, &rows, block)
    elif array.layout == Layout.BITS:
        unpack_bits(array, array.data, &rows, <uint8_t *>block.lengths)
        convert(<const uint8_t *>block.lengths, rows.count, block.own_values, True)
    elif array.layout == Layout.FIELDS:
        block.fields = Rows(rows.count, array.offset + rows.start, NULL, block.valid)
        if rows.picks != NULL:
            for row in range(rows.count):
                block.own_picks[row] = position(array, &rows, row)
            block.fields.picks = block.own_picks
    else:
        return load_spans(context, array, &rows, block)
    return Fault.OK


cdef bint next_elements(const Block *lists, Elements *elements) noexcept nogil:
    """Step to the next element of each list, starting from a depth of -1. Tell whether any list has one."""
    cdef int64_t depth = elements.depth + 1
    cdef Py_ssize_t at, owner
    cdef int count = 0
    for at in range(elements.rows.count if depth else lists.count):
        owner = elements.owners[at] if depth else at
        elements.owners[count] = owner
        elements.picks[count] = (<const int64_t *>lists.values)[owner] + depth
        count += lists.lengths[owner] > depth
    elements.depth, elements.rows = depth, Rows(count, 0, &elements.picks[0], NULL)
    return count > 0
