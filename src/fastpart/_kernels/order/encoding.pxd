from libc.stdint cimport int64_t, uint8_t, uint64_t

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows
from fastpart._kernels.keys.blocks cimport Block


cdef struct Order:
    bint is_jvm
    bint keeps_units  # Times stay in their own unit: they then compare only with others of their column's type.


cdef struct Encoded:
    # A block's rows as byte strings, end to end. Row i is data[offsets[i]:offsets[i + 1]].
    uint8_t *data
    int64_t capacity
    int64_t offsets[BLOCK_ROWS + 1]


cdef inline bint has_code(Kind kind) noexcept nogil:
    """Tell whether a value of this kind fits one uint64. So does a decimal of up to 18 digits."""
    return kind <= Kind.OTHER_DURATION


cdef inline uint8_t utf16_rank(uint8_t byte) noexcept nogil:
    """Move the bytes that start U+E000 to U+FFFF above those that start a surrogate pair."""
    return byte + 15 if byte | 1 == 0xEF else byte


cdef Fault order_codes(Block *block, Order order, uint64_t *codes) noexcept nogil
cdef Fault encode(Context *context, const Array *key, const Rows *rows, Order order, Encoded *out) noexcept nogil
