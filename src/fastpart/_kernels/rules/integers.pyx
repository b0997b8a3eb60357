"""Rules that do arithmetic on integer keys: ready ids, remainders and MLlib's grid."""

from libc.stdint cimport uint32_t, uint64_t

from fastpart._kernels.keys.arrays cimport Array, Context, Fault, Kind, Rows, holds_int32, holds_int64
from fastpart._kernels.core.bits cimport hot
from fastpart._kernels.keys.blocks cimport Block, fill_nulls, load
from fastpart._kernels.core.modulus cimport Divisor, divisor_of, floored_mod, quotient, wide_floored_mod, wide_remainder
from fastpart._kernels.rules.driver cimport Rule
from fastpart._kernels.keys.values cimport widen_ints


cdef inline uint32_t index_at(const uint32_t *words, Py_ssize_t row, bint is_long) noexcept nogil:
    """Narrow an integer to 32 bits, such that one which is negative or too great is at least 2^31."""
    return words[2 * row] | -<uint32_t>(words[2 * row + 1] != 0) if is_long else words[row]


cdef hot copy_ids(const Block *block, uint32_t *ids, uint32_t *greatest) noexcept nogil:
    cdef const uint32_t *words = <const uint32_t *>block.values
    cdef bint is_long = holds_int64(block.kind)
    cdef Py_ssize_t row, count = block.count
    cdef uint32_t found = 0
    if block.kind != Kind.VOID:
        for row in range(count):
            ids[row] = index_at(words, row, is_long)
    fill_nulls(block, ids, 0)
    for row in range(count):
        found = max(found, ids[row])
    greatest[0] = found


cdef Fault read_ids(const Block *block, uint32_t count, uint32_t *ids) noexcept nogil:
    cdef uint32_t greatest
    copy_ids(block, ids, &greatest)
    return Fault.OK if greatest < count else Fault.OUT_OF_RANGE


cdef class Passthrough(Rule):
    cdef uint32_t count

    def __init__(self, uint32_t count):
        self.count, self.max_columns = count, 1

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef Fault fault = load(context, key, rows, &block)
        return fault if fault else read_ids(&block, self.count, <uint32_t *>out)


cdef struct Axis:
    uint32_t size
    Divisor per_part


cdef inline bint place_cells(
    const uint32_t *rows, const uint32_t *cols, bint is_long, Py_ssize_t count, Axis down, Axis across, uint32_t step,
    uint32_t *ids,
) noexcept nogil:
    cdef uint32_t i, j, last_i = 0, last_j = 0
    cdef Py_ssize_t row
    for row in range(count):
        i, j = index_at(rows, row, is_long), index_at(cols, row, is_long)
        last_i, last_j = max(last_i, i), max(last_j, j)
        ids[row] = quotient(i, down.per_part) + quotient(j, across.per_part) * step
    return last_i < down.size and last_j < across.size


cdef hot find_cells(Block *axes, Axis down, Axis across, uint32_t step, uint32_t *ids, bint *inside) noexcept nogil:
    cdef bint is_long = holds_int64(axes[0].kind) or holds_int64(axes[1].kind)
    if is_long:
        widen_ints(&axes[0])
        widen_ints(&axes[1])
    cdef const uint32_t *rows = <const uint32_t *>axes[0].values
    cdef const uint32_t *cols = <const uint32_t *>axes[1].values
    if is_long:
        inside[0] = place_cells(rows, cols, True, axes.count, down, across, step, ids)
    else:
        inside[0] = place_cells(rows, cols, False, axes.count, down, across, step, ids)


cdef class Grid(Rule):
    """Blocks numbered down each column of blocks."""

    cdef Axis down
    cdef Axis across
    cdef uint32_t row_parts
    cdef uint32_t count

    def __init__(self, uint32_t rows, uint32_t cols, uint32_t rows_per_part, uint32_t cols_per_part):
        self.down.size, self.across.size, self.max_columns = rows, cols, 3
        self.down.per_part = divisor_of(rows_per_part)
        self.across.per_part = divisor_of(cols_per_part)
        self.row_parts = quotient(rows - 1, self.down.per_part) + 1
        self.count = self.row_parts * (quotient(cols - 1, self.across.per_part) + 1)

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef Block axes[2]
        cdef Fault fault = load(context, key, rows, &block)
        cdef bint inside
        cdef int axis
        if fault or block.valid != NULL:
            return fault if fault else Fault.NULL_KEY
        if block.kind != Kind.STRUCT:
            return read_ids(&block, self.count, <uint32_t *>out)
        if not 2 <= block.array.num_children <= 3:
            return Fault.BAD_SHAPE
        for axis in range(2):  # A third element is ignored.
            fault = load(context, &block.array.children[axis], &block.fields, &axes[axis])
            if fault or axes[axis].valid != NULL:
                return fault if fault else Fault.NULL_KEY
            if axes[axis].kind == Kind.STRUCT:
                return Fault.BAD_SHAPE
        find_cells(axes, self.down, self.across, self.row_parts, <uint32_t *>out, &inside)
        if not inside and index_at(<const uint32_t *>axes.values, 0, holds_int64(axes.kind)) >= self.down.size:
            context.key_number = 1
        return Fault.OK if inside else Fault.OUT_OF_RANGE


cdef hot reduce(const Block *block, Divisor by, uint32_t *out) noexcept nogil:
    cdef Py_ssize_t row
    if holds_int32(block.kind):
        floored_mod(<const uint32_t *>block.values, block.count, by, out)
    elif block.kind == Kind.UINT64:
        for row in range(block.count):
            out[row] = wide_remainder((<const uint64_t *>block.values)[row], by)
    else:
        for row in range(block.count):
            out[row] = wide_floored_mod((<const uint64_t *>block.values)[row], by)


cdef class Modulo(Rule):
    cdef Divisor count

    def __init__(self, uint32_t count):
        self.count, self.max_columns = divisor_of(count), 1

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef Fault fault = load(context, key, rows, &block)
        if fault or block.valid != NULL:
            return fault if fault else Fault.NULL_KEY
        reduce(&block, self.count, <uint32_t *>out)
        return Fault.OK
