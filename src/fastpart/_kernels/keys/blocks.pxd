from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows
from fastpart._kernels.core.bits cimport read32, read64


cdef struct Block:
    # Some rows in the one form that the kernels read, whatever the layout that they came from.
    Kind kind
    int count
    const Array *array  # The values' own array, past any dictionary.
    const uint8_t *valid  # NULL when no row is null. Numbers under a null are arbitrary; lengths are 0.
    const void *values  # Numbers, pointers to bytes, or the first element of each list.
    const uint8_t *ahead  # Where the next block's data probably starts; only ever prefetched.
    int64_t ahead_stride  # From one of its numbers to the next.
    int64_t lengths[BLOCK_ROWS]
    Rows fields  # Where a struct's rows lie in its children.
    int64_t own_values[2 * BLOCK_ROWS]
    int64_t own_picks[BLOCK_ROWS]
    uint8_t own_valid[BLOCK_ROWS + 8]


cdef struct Elements:
    # Element number `depth` of each list that is that long.
    int64_t depth
    Rows rows
    uint16_t owners[BLOCK_ROWS]
    int64_t picks[BLOCK_ROWS]


cdef Fault load(Context *context, const Array *array, const Rows *rows, Block *block) noexcept nogil
cdef bint next_elements(const Block *lists, Elements *elements) noexcept nogil


ctypedef fused word:
    uint32_t
    uint64_t

ctypedef const uint8_t *Bytes


cdef inline int64_t position(const Array *array, const Rows *rows, Py_ssize_t row) noexcept nogil:
    return array.offset + (rows.start + row if rows.picks == NULL else rows.picks[row])


cdef inline bint is_null(const Block *block, Py_ssize_t row) noexcept nogil:
    return block.valid != NULL and not block.valid[row]


cdef inline int64_t read_signed(Bytes numbers, int64_t width, int64_t at) noexcept nogil:
    cdef int16_t short_number
    if width == 2:
        memcpy(&short_number, numbers + 2 * at, 2)
        return short_number
    return <int32_t>read32(numbers + 4 * at) if width == 4 else <int64_t>read64(numbers + 8 * at)


cdef inline void keep_valid(const Block *block, const word *computed, word *results) noexcept nogil:
    """Copy what was computed for the rows that are not null."""
    cdef const uint8_t *valid = block.valid
    cdef word keep
    cdef Py_ssize_t row
    for row in range(block.count):
        keep = -<word>valid[row]
        results[row] = (computed[row] & keep) | (results[row] & ~keep)


cdef inline void fill_nulls(const Block *block, word *results, word value) noexcept nogil:
    cdef const uint8_t *valid = block.valid
    cdef Py_ssize_t row
    if valid != NULL:
        for row in range(block.count):
            results[row] = results[row] if valid[row] else value


cdef inline void fill(word *results, Py_ssize_t count, word value) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        results[row] = value


cdef inline int64_t *spare_values(Block *block) noexcept nogil:
    """Return room for one number a row, clear of the block's numbers."""
    return &block.lengths[0] if block.values == block.own_values else &block.own_values[0]


cdef inline Fault unplace_nulls(const Block *block, bint allowed, uint32_t *ids) noexcept nogil:
    """For systems in which a null has no fixed place: give it -1, or refuse it."""
    fill_nulls(block, ids, <uint32_t>-1)
    return Fault.OK if allowed or block.valid == NULL else Fault.NULL_KEY
