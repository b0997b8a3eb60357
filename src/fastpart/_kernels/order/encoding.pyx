"""Turns keys into values whose plain order is Spark's: a uint64 for a number, and a byte string for anything.

In a byte string each value is a 0 for null, or else a 1 and then: a number, big-endian; a string with each 0 as 0, 255
and then 0, 0; a struct's fields; or a list's elements, each after a 1, and then a 0. No value is thus the start of
another, and comparing bytes compares column by column.

The SQL order merges -0.0 with 0.0 and compares UTF-8 bytes. The JVM's keeps the zeros apart, compares UTF-16 code units
and has no place for null.
"""

from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t, uint8_t, uint16_t, uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memchr, memcpy

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows, holds_int32
from fastpart._kernels.core.bits cimport hot, swap64
from fastpart._kernels.keys.blocks cimport Block, Elements, fill_nulls, load, next_elements
from fastpart._kernels.rules.driver cimport Rule
from fastpart._kernels.keys.utf8 cimport all_texts, is_ascii
from fastpart._kernels.keys.values cimport rescale, unify_floats


cdef hot make_codes(Block *block, bint is_jvm, uint64_t *codes) noexcept nogil:
    if block.kind == Kind.FLOAT32 or block.kind == Kind.FLOAT64:
        unify_floats(block, not is_jvm)
    cdef const int32_t *ints = <const int32_t *>block.values
    cdef const int64_t *longs = <const int64_t *>block.values
    cdef uint64_t sign = 0 if block.kind == Kind.UINT64 else INT64_MIN
    cdef Py_ssize_t row, count = block.count
    # A negative float grows as its other bits shrink.
    if block.kind == Kind.FLOAT32:
        for row in range(count):
            codes[row] = <int64_t>(ints[row] ^ (ints[row] >> 31 & 0x7FFFFFFF)) ^ sign
    elif block.kind == Kind.FLOAT64:
        for row in range(count):
            codes[row] = longs[row] ^ (longs[row] >> 63 & INT64_MAX) ^ sign
    elif block.kind == Kind.DECIMAL:
        for row in range(count):
            codes[row] = longs[2 * row] ^ sign
    elif holds_int32(block.kind):
        for row in range(count):
            codes[row] = <int64_t>ints[row] ^ sign
    else:
        for row in range(count):
            codes[row] = longs[row] ^ sign


cdef Fault order_codes(Block *block, Order order, uint64_t *codes) noexcept nogil:
    """Give each number its code, and each null 0. Signed integers of any width share their codes."""
    cdef Fault fault = Fault.OK
    if order.is_jvm and block.valid != NULL:
        return Fault.NULL_KEY
    if not (has_code(block.kind) or block.kind == Kind.DECIMAL or block.kind == Kind.VOID):
        return Fault.BAD_TYPE
    if block.kind in (Kind.TIMESTAMP, Kind.TIME, Kind.OTHER_DURATION) and not order.keeps_units:
        fault = rescale(block, 1 if block.kind == Kind.TIME else 1000)
    if block.kind != Kind.VOID:
        make_codes(block, order.is_jvm, codes)
    fill_nulls(block, codes, 0)
    return fault


cdef struct Writer:
    # Encoding takes two walks: the first, without data, only moves the cursors, which gives each row's size.
    Context *context
    uint8_t *data
    int64_t capacity
    Order order


cdef inline bint put(const Writer *writer, int64_t *cursor, const void *source, int64_t size) noexcept nogil:
    """Append to a row. Its size may differ from the first walk's if another thread is changing the keys."""
    if writer.data != NULL:
        if cursor[0] + size > writer.capacity:
            return False
        if size:
            memcpy(writer.data + cursor[0], source, size)
    cursor[0] += size
    return True


cdef inline bint put_byte(const Writer *writer, int64_t *cursor, uint8_t byte) noexcept nogil:
    return put(writer, cursor, &byte, 1)


cdef inline bint put_code(const Writer *writer, int64_t *cursor, uint64_t code) noexcept nogil:
    code = swap64(code)
    return put(writer, cursor, &code, 8)


cdef inline bint lacks_zero(const uint8_t *text, int64_t length) noexcept nogil:
    return length == 0 or memchr(text, 0, length) == NULL


cdef inline bint put_escaped(const Writer *writer, int64_t *cursor, const uint8_t *text, int64_t length) noexcept nogil:
    cdef int64_t position
    for position in range(length):
        if not put_byte(writer, cursor, text[position]) or (text[position] == 0 and not put_byte(writer, cursor, 255)):
            return False
    return True


cdef inline bint put_values(
    const Writer *writer, const Block *block, const uint64_t *codes, int64_t *cursors
) noexcept nogil:
    cdef const uint64_t *halves = <const uint64_t *>block.values
    cdef const uint8_t **texts = <const uint8_t **>block.values
    cdef const uint8_t *valid = block.valid
    cdef Kind kind = block.kind
    cdef bint is_text = kind > Kind.DECIMAL and kind != Kind.VOID
    cdef bint is_plain = is_text and all_texts(block, lacks_zero)
    cdef bint as_utf16 = writer.order.is_jvm and kind == Kind.STRING and writer.data != NULL
    cdef bint fitted = True
    cdef uint16_t end = 0
    cdef int64_t position, cursor
    cdef Py_ssize_t row
    as_utf16 = as_utf16 and not all_texts(block, is_ascii)
    for row in range(block.count):
        if valid != NULL and not valid[row]:
            continue
        cursor = cursors[row]
        if is_text:
            if is_plain:
                fitted &= put(writer, &cursor, texts[row], block.lengths[row])
            else:
                fitted &= put_escaped(writer, &cursor, texts[row], block.lengths[row])
            if as_utf16:
                for position in range(cursors[row], cursor):
                    writer.data[position] = utf16_rank(writer.data[position])
            fitted &= put(writer, &cursor, &end, 2)
        elif kind == Kind.DECIMAL:
            fitted &= put_code(writer, &cursor, halves[2 * row + 1] ^ <uint64_t>INT64_MIN)
            fitted &= put_code(writer, &cursor, halves[2 * row])
        else:
            fitted &= put_code(writer, &cursor, codes[row])
        cursors[row] = cursor
    return fitted


cdef hot put_block(Writer writer, Block *block, const uint8_t *present, int64_t *cursors, Fault *fault) noexcept nogil:
    """Append a tag to each row that is present, and then its value unless that is nested."""
    cdef uint64_t codes[BLOCK_ROWS]
    cdef const uint8_t *valid = block.valid
    cdef bint fitted = True
    cdef Py_ssize_t row, count = block.count
    if writer.data == NULL and valid == NULL:
        for row in range(count):
            cursors[row] += 9 if has_code(block.kind) else 1
        if has_code(block.kind):
            return
    else:
        for row in range(count):
            if present == NULL or present[row]:
                fitted &= put_byte(&writer, &cursors[row], valid == NULL or valid[row])
    if has_code(block.kind):
        fault[0] = order_codes(block, writer.order, codes)
    if not fault[0] and block.kind != Kind.LIST and block.kind != Kind.STRUCT:
        fitted &= put_values(&writer, block, codes, cursors)
    if not fitted:
        fault[0] = Fault.DAMAGED


cdef Fault put_lists(const Writer *writer, const Block *lists, int64_t *cursors) noexcept nogil:
    cdef int64_t picked[BLOCK_ROWS]
    cdef Elements elements
    cdef Fault fault
    cdef Py_ssize_t row
    elements.depth = -1
    while next_elements(lists, &elements):
        for row in range(elements.rows.count):
            picked[row] = cursors[elements.owners[row]]
            if not put_byte(writer, &picked[row], 1):
                return Fault.DAMAGED
        fault = put_key(writer, lists.array.children, &elements.rows, picked)
        if fault:
            return fault
        for row in range(elements.rows.count):
            cursors[elements.owners[row]] = picked[row]
    for row in range(lists.count):
        if (lists.valid == NULL or lists.valid[row]) and not put_byte(writer, &cursors[row], 0):
            return Fault.DAMAGED
    return Fault.OK


cdef Fault put_key(const Writer *writer, const Array *key, const Rows *rows, int64_t *cursors) noexcept nogil:
    cdef Block block
    cdef Fault fault = load(writer.context, key, rows, &block)
    cdef int field
    if fault:
        return fault
    if writer.order.is_jvm and block.valid != NULL:
        return Fault.NULL_KEY
    put_block(writer[0], &block, rows.valid, cursors, &fault)
    if not fault and block.kind == Kind.LIST:
        return put_lists(writer, &block, cursors)
    if fault or block.kind != Kind.STRUCT:
        return fault
    for field in range(block.array.num_children):
        fault = put_key(writer, &block.array.children[field], &block.fields, cursors)
        if fault:
            break
    return fault


cdef Fault encode(Context *context, const Array *key, const Rows *rows, Order order, Encoded *out) noexcept nogil:
    """Write the rows from ``out.offsets[0]`` on, growing ``out.data`` as needed."""
    cdef Writer writer
    writer.context, writer.data, writer.order = context, NULL, order
    cdef int64_t cursors[BLOCK_ROWS]
    cdef int64_t size
    cdef void *grown
    cdef Py_ssize_t row
    for row in range(rows.count):
        cursors[row] = 0
    cdef Fault fault = put_key(&writer, key, rows, cursors)
    if fault:
        return fault
    for row in range(rows.count):
        out.offsets[row + 1], cursors[row] = out.offsets[row] + cursors[row], out.offsets[row]
    size = out.offsets[rows.count]
    if size >= out.capacity:
        grown = realloc(out.data, size + size // 2 + 8)
        if grown == NULL:
            return Fault.NO_MEMORY
        out.data, out.capacity = <uint8_t *>grown, size + size // 2 + 8
    writer.data, writer.capacity = out.data, size
    return put_key(&writer, key, rows, cursors)


cdef class OrderCodes(Rule):
    """The uint64 of each number in one column."""

    cdef Order order

    def __init__(self, bint is_jvm, bint keeps_units):
        self.order = Order(is_jvm, keeps_units)
        self.is_wide, self.max_columns = True, 1

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef Fault fault = load(context, key, rows, &block)
        if fault or block.valid != NULL:
            return fault if fault else Fault.NULL_KEY
        return order_codes(&block, self.order, <uint64_t *>out)


cdef class OrderBytes(Rule):
    """Gathers the byte string of each row, in a buffer that it exposes. Its result for a row is where that ends."""

    cdef Order order
    cdef Encoded encoded

    def __init__(self, bint is_jvm, bint keeps_units):
        self.order = Order(is_jvm, keeps_units)
        self.is_wide = self.keeps_output = True

    def __dealloc__(self):
        free(self.encoded.data)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.encoded.data, self.encoded.offsets[0], True, flags)

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Fault fault = encode(context, key, rows, self.order, &self.encoded)
        if not fault:
            memcpy(out, &self.encoded.offsets[1], 8 * rows.count)
            self.encoded.offsets[0] = self.encoded.offsets[rows.count]
        return fault
