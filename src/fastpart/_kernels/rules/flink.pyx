"""Flink's DataStream keyBy: hashCode, then MurmurHash3, then a key group, then that group's subtask."""

from libc.stdint cimport int32_t, uint32_t

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows
from fastpart._kernels.core.bits cimport hot, murmur_finish
from fastpart._kernels.keys.blocks cimport Block, fill, load, unplace_nulls
from fastpart._kernels.rules.java cimport hash_codes
from fastpart._kernels.core.modulus cimport Divisor, divisor_of, quotient, remainder
from fastpart._kernels.rules.driver cimport Rule
from fastpart._kernels.rules.words cimport vector_murmur_mix

cdef enum:
    MAX_TUPLE = 25


cdef Fault hash_keys(Context *context, Block *block, uint32_t *states) noexcept nogil:
    cdef Block field_block
    cdef uint32_t codes[BLOCK_ROWS]
    cdef Fault fault
    cdef Py_ssize_t row
    cdef int field
    if block.kind != Kind.STRUCT:
        return hash_codes(block, states)
    if block.array.num_children > MAX_TUPLE:
        return Fault.BAD_SHAPE
    fill(states, block.count, 0)
    for field in range(block.array.num_children):
        fault = load(context, &block.array.children[field], &block.fields, &field_block)
        if not fault:
            fault = hash_keys(context, &field_block, codes)
        if fault:
            return fault
        for row in range(block.count):
            states[row] = states[row] * 31U + codes[row]
    return Fault.OK


cdef hot find_subtasks(
    uint32_t *codes, Py_ssize_t count, uint32_t parallelism, Divisor groups, uint32_t *out
) noexcept nogil:
    cdef int32_t mixed
    cdef Py_ssize_t row
    for row in range(count):
        mixed = murmur_finish(vector_murmur_mix(0, codes[row]), 4)
        codes[row] = (-mixed if mixed < 0 else mixed) & 0x7FFFFFFF  # -2^31 becomes 0.
    for row in range(count):
        out[row] = quotient(remainder(codes[row], groups) * parallelism, groups)


cdef class FlinkSubtask(Rule):
    """Both counts are at most 2^15."""

    cdef Divisor groups
    cdef uint32_t parallelism
    cdef bint allows_nulls

    def __init__(self, uint32_t parallelism, uint32_t max_parallelism, bint allows_nulls):
        self.parallelism, self.groups = parallelism, divisor_of(max_parallelism)
        self.allows_nulls, self.max_columns, self.one_tuple_differs = allows_nulls, MAX_TUPLE, True

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef uint32_t codes[BLOCK_ROWS]
        cdef Fault fault = load(context, key, rows, &block)
        if not fault:
            fault = hash_keys(context, &block, codes)
        if fault:
            return fault
        find_subtasks(codes, rows.count, self.parallelism, self.groups, <uint32_t *>out)
        return unplace_nulls(&block, self.allows_nulls, <uint32_t *>out)
