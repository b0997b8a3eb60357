"""Iceberg's bucket transform: standard MurmurHash3, with every integer and time as a long."""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows
from fastpart._kernels.core.bits cimport hot, murmur_finish, murmur_mix
from fastpart._kernels.keys.blocks cimport Block, load, unplace_nulls
from fastpart._kernels.core.modulus cimport Divisor, divisor_of
from fastpart._kernels.rules.driver cimport Rule
from fastpart._kernels.keys.values cimport decimals_to_bytes, long_at, rescale, widen_ints
from fastpart._kernels.rules.words cimport BYTES, LONGS, Form, murmur_tail, place_block, vector_murmur_mix


cdef Fault drop_nanos(Block *block) noexcept nogil:
    cdef int64_t nanos
    cdef Py_ssize_t row
    for row in range(block.count):
        nanos = long_at(block, row)
        if nanos < 0 and nanos % 1000:  # Iceberg's own implementations round these in different directions.
            return Fault.TOO_FINE
        block.own_values[row] = nanos // 1000
    block.values = block.own_values
    return Fault.OK


cdef inline uint32_t positive_finish(uint32_t state, uint32_t length) noexcept nogil:
    return murmur_finish(state, length) & 0x7FFFFFFFU


cdef hot place_keys(Block *block, Divisor by, uint32_t *ids) noexcept nogil:
    cdef uint64_t digits[2 * BLOCK_ROWS]
    cdef Form form = BYTES if block.kind in (Kind.STRING, Kind.BINARY, Kind.UUID, Kind.DECIMAL) else LONGS
    if block.kind == Kind.DECIMAL:
        decimals_to_bytes(block, digits)
    widen_ints(block)
    place_block(block, form, 0, murmur_mix, vector_murmur_mix, murmur_tail, positive_finish, by, False, ids)


cdef class IcebergBucket(Rule):
    cdef Divisor count
    cdef bint allows_nulls

    def __init__(self, uint32_t count, bint allows_nulls):
        self.count, self.allows_nulls, self.max_columns = divisor_of(count), allows_nulls, 1

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef Fault fault = load(context, key, rows, &block)
        if fault:
            return fault
        if block.kind == Kind.TIMESTAMP and block.array.nanos_per_tick == 1:
            fault = drop_nanos(&block)
        elif block.kind == Kind.TIMESTAMP or block.kind == Kind.TIME:
            fault = rescale(&block, 1000)
        if fault:
            return fault
        if block.kind != Kind.VOID:
            place_keys(&block, self.count, <uint32_t *>out)
        return unplace_nulls(&block, self.allows_nulls, <uint32_t *>out)
