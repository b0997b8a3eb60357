"""Hive's bucketing, versions 1 and 2. Both chain columns as ``31 * hash + next``, a null counting 0."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows
from fastpart._kernels.core.bits cimport hot, int128, murmur_finish, murmur_mix, murmur_scramble
from fastpart._kernels.keys.blocks cimport Block, Elements, fill, fill_nulls, load, next_elements
from fastpart._kernels.rules.java cimport hash_codes
from fastpart._kernels.core.modulus cimport Divisor, divisor_of, masked_mod
from fastpart._kernels.rules.driver cimport Rule
from fastpart._kernels.keys.values cimport big_decimal_hash, decimal_at, fold_long, split_seconds, unify_floats
from fastpart._kernels.rules.words cimport (
    BYTES,
    Form,
    finish_block,
    mix_block,
    mix_bytes,
    poly_step,
    poly_tail,
    signed_byte,
    to_big_endian,
    vector_murmur_mix,
)


cdef inline uint32_t trimmed_decimal_hash(int128 unscaled, int scale) noexcept nogil:
    while scale and unscaled != <int64_t>unscaled and unscaled % 10 == 0:
        unscaled, scale = unscaled // 10, scale - 1
    cdef int64_t small = <int64_t>unscaled  # Far quicker to divide.
    if small != unscaled:
        return big_decimal_hash(unscaled, scale)
    while scale and small % 10 == 0:
        small, scale = small // 10, scale - 1
    return big_decimal_hash(small, scale)


cdef hot hash_version_1(Block *block, uint32_t *codes) noexcept nogil:
    cdef int64_t seconds, nanos
    cdef Py_ssize_t row
    if block.kind == Kind.STRING or block.kind == Kind.BINARY:
        fill(codes, block.count, block.kind == Kind.BINARY)
        mix_bytes(block, codes, poly_step, poly_tail)
    elif block.kind == Kind.DECIMAL:
        for row in range(block.count):
            codes[row] = trimmed_decimal_hash(decimal_at(block, row), block.array.scale)
    elif block.kind == Kind.TIMESTAMP:
        for row in range(block.count):
            seconds = split_seconds(block, row, &nanos)
            codes[row] = fold_long(seconds * (1 << 30) | nanos)
    else:
        hash_codes(block, codes)


cdef inline uint32_t hive_tail(uint32_t state, const uint8_t *text, int64_t count) noexcept nogil:
    """Hive's Murmur3 sign-extends each leftover byte before it packs them."""
    cdef uint32_t word = 0
    cdef int64_t at
    for at in range(count):
        word ^= signed_byte(text, at) << 8 * at
    return state ^ murmur_scramble(word)


cdef hot hash_version_2(Block *block, uint32_t *codes) noexcept nogil:
    cdef Py_ssize_t row
    # Hive passes a float's bits, as a number, to a call that takes a float.
    if block.kind == Kind.FLOAT32:
        unify_floats(block, False)
        for row in range(block.count):
            (<float *>block.own_values)[row] = <float>(<int32_t *>block.own_values)[row]
    elif block.kind == Kind.FLOAT64:
        unify_floats(block, False)
        for row in range(block.count):
            (<double *>block.own_values)[row] = <double>block.own_values[row]
    cdef Form form = BYTES if block.kind == Kind.STRING else to_big_endian(block)
    fill(codes, block.count, 104729)
    mix_block(block, form, codes, murmur_mix, vector_murmur_mix, hive_tail)
    finish_block(block, form, codes, murmur_finish)


cdef hot reduce(const uint32_t *codes, Py_ssize_t count, Divisor by, uint32_t *out) noexcept nogil:
    masked_mod(codes, count, by, out)


cdef class HiveBucket(Rule):
    cdef Divisor count
    cdef int version

    def __init__(self, uint32_t count, int version):
        self.count, self.version = divisor_of(count), version

    cdef Fault hash_parts(self, Context *context, const Block *block, uint32_t *states) noexcept nogil:
        """Chain a struct's fields or a list's elements."""
        cdef uint32_t codes[BLOCK_ROWS]
        cdef Elements elements
        cdef Fault fault = Fault.OK
        cdef Py_ssize_t row
        cdef int field
        fill(states, block.count, 0)
        if block.kind == Kind.LIST:
            elements.depth = -1
            while not fault and next_elements(block, &elements):
                fault = self.hash_key(context, block.array.children, &elements.rows, codes)
                for row in range(elements.rows.count):
                    states[elements.owners[row]] = states[elements.owners[row]] * 31U + codes[row]
            return fault
        for field in range(block.array.num_children):
            fault = self.hash_key(context, &block.array.children[field], &block.fields, codes)
            if fault:
                break
            for row in range(block.count):
                states[row] = states[row] * 31U + codes[row]
        return fault

    cdef Fault hash_key(self, Context *context, const Array *key, const Rows *rows, uint32_t *codes) noexcept nogil:
        cdef Block block
        cdef Fault fault = load(context, key, rows, &block)
        cdef Py_ssize_t row
        if fault:
            return fault
        if block.kind == Kind.STRUCT or block.kind == Kind.LIST:
            fault = self.hash_parts(context, &block, codes)
        elif block.kind == Kind.BOOL or block.kind == Kind.INT8:
            for row in range(block.count):
                codes[row] = (<const uint32_t *>block.values)[row]
        elif self.version == 1 or block.kind == Kind.VOID:
            hash_version_1(&block, codes)
        else:
            hash_version_2(&block, codes)
        fill_nulls(&block, codes, 0)
        return fault

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef uint32_t codes[BLOCK_ROWS]
        cdef Fault fault = self.hash_key(context, key, rows, codes)
        if not fault:
            reduce(codes, rows.count, self.count, <uint32_t *>out)
        return fault
