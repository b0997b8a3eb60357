"""Rules that do arithmetic on integer keys: ready ids, remainders and MLlib's grid."""

from libc.stdint cimport uint32_t, uint64_t

from fastpart._kernels.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows, holds_int32
from fastpart._kernels.bits cimport hot
from fastpart._kernels.blocks cimport Block, fill_nulls, load
from fastpart._kernels.modulus cimport Divisor, divisor_of, floored_mod, quotient, wide_floored_mod, wide_remainder
from fastpart._kernels.rules cimport Rule


cdef hot clamp(const Block *block, uint32_t *indices) noexcept nogil:
    """Narrow integers to 32 bits, such that one which is negative or too great is at least 2^31."""
    cdef const uint32_t *words = <const uint32_t *>block.values
    cdef Py_ssize_t row, count = block.count
    if holds_int32(block.kind):
        for row in range(count):
            indices[row] = words[row]
    else:
        for row in range(count):
            indices[row] = words[2 * row] | -<uint32_t>(words[2 * row + 1] != 0)


cdef hot find_greatest(const uint32_t *indices, Py_ssize_t count, uint32_t *greatest) noexcept nogil:
    cdef uint32_t found = 0
    cdef Py_ssize_t row
    for row in range(count):
        found = max(found, indices[row])
    greatest[0] = found


cdef Fault read_indices(const Block *block, uint32_t limit, bint null_is_zero, uint32_t *indices) noexcept nogil:
    cdef uint32_t greatest
    if block.valid != NULL and not null_is_zero:
        return Fault.NULL_KEY
    if block.kind == Kind.STRUCT:
        return Fault.BAD_SHAPE
    if block.kind != Kind.VOID:
        clamp(block, indices)
    fill_nulls(block, indices, 0)
    find_greatest(indices, block.count, &greatest)
    return Fault.OK if greatest < limit else Fault.OUT_OF_RANGE


cdef class Passthrough(Rule):
    cdef uint32_t count

    def __init__(self, uint32_t count):
        self.count, self.max_columns = count, 1

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef Fault fault = load(context, key, rows, &block)
        return fault if fault else read_indices(&block, self.count, True, <uint32_t *>out)


cdef hot find_cells(
    const uint32_t *i, const uint32_t *j, Py_ssize_t count, Divisor height, Divisor width, uint32_t step, uint32_t *out
) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        out[row] = quotient(i[row], height) + quotient(j[row], width) * step


cdef class Grid(Rule):
    """Blocks numbered down each column of blocks."""

    cdef uint32_t limits[2]
    cdef Divisor height
    cdef Divisor width
    cdef uint32_t row_parts
    cdef uint32_t count

    def __init__(self, uint32_t rows, uint32_t cols, uint32_t rows_per_part, uint32_t cols_per_part):
        self.limits[0], self.limits[1], self.max_columns = rows, cols, 3
        self.height, self.width = divisor_of(rows_per_part), divisor_of(cols_per_part)
        self.row_parts = quotient(rows - 1, self.height) + 1
        self.count = self.row_parts * (quotient(cols - 1, self.width) + 1)

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block, axis_block
        cdef uint32_t indices[2][BLOCK_ROWS]
        cdef Fault fault = load(context, key, rows, &block)
        cdef int axis
        if fault:
            return fault
        if block.kind != Kind.STRUCT:
            return read_indices(&block, self.count, False, <uint32_t *>out)
        if not 2 <= block.array.num_children <= 3:
            return Fault.BAD_SHAPE
        for axis in range(2):  # A third element is ignored.
            fault = load(context, &block.array.children[axis], &block.fields, &axis_block)
            if not fault:
                fault = read_indices(&axis_block, self.limits[axis], False, indices[axis])
            if fault:
                return fault
        find_cells(indices[0], indices[1], rows.count, self.height, self.width, self.row_parts, <uint32_t *>out)
        return Fault.OK


cdef hot reduce(const Block *block, Divisor by, uint32_t *out) noexcept nogil:
    cdef Py_ssize_t row
    if holds_int32(block.kind):
        floored_mod(<const uint32_t *>block.values, block.count, by, out)
    elif block.kind == Kind.UINT64:
        for row in range(block.count):
            out[row] = wide_remainder((<const uint64_t *>block.values)[row], by)
    else:
        wide_floored_mod(<const uint64_t *>block.values, block.count, by, out)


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
