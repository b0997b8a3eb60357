"""Spark SQL's hash() and xxhash64(). Each column's hash is the seed of the next, and a null changes nothing."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows, holds_int32, holds_int64
from fastpart._kernels.core.bits cimport hot, murmur_finish, murmur_mix, read32, read64, rotl64
from fastpart._kernels.keys.blocks cimport Block, Elements, fill, fill_nulls, keep_valid, load, next_elements, word
from fastpart._kernels.core.modulus cimport Divisor, divisor_of, floored_mod, scalar_mod
from fastpart._kernels.rules.driver cimport Rule
from fastpart._kernels.keys.values cimport Interval, decimals_to_bytes, interval_at, rescale, unify_floats
from fastpart._kernels.rules.words cimport (
    BYTES,
    INTS,
    LONGS,
    Form,
    finish_block,
    mix_block,
    place_block,
    signed_byte,
    vector_murmur_mix,
)

cdef extern from *:
    const uint64_t PRIME_1 "0x9E3779B185EBCA87ULL"
    const uint64_t PRIME_2 "0xC2B2AE3D27D4EB4FULL"
    const uint64_t PRIME_3 "0x165667B19E3779F9ULL"
    const uint64_t PRIME_4 "0x85EBCA77C2B2AE63ULL"
    const uint64_t PRIME_5 "0x27D4EB2F165667C5ULL"


cdef inline uint32_t spark_tail(uint32_t state, const uint8_t *text, int64_t count) noexcept nogil:
    # Murmur3_x86_32.hashUnsafeBytes gives each leftover byte a whole round, sign-extended.
    # Standard MurmurHash3 packs them into one, so it agrees only when the length is a multiple of 4.
    cdef int64_t at
    for at in range(count):
        state = murmur_mix(state, signed_byte(text, at))
    return state


cdef hot murmur(const Block *block, Form form, uint32_t *states) noexcept nogil:
    mix_block(block, form, states, murmur_mix, vector_murmur_mix, spark_tail)
    finish_block(block, form, states, murmur_finish)


cdef hot place_values(const Block *block, Form form, uint32_t seed, Divisor by, uint32_t *ids) noexcept nogil:
    place_block(block, form, seed, murmur_mix, vector_murmur_mix, spark_tail, murmur_finish, by, False, ids)


cdef inline uint64_t xx_round(uint64_t state, uint64_t lane) noexcept nogil:
    return rotl64(state + lane * PRIME_2, 31) * PRIME_1


cdef inline uint64_t xxh64(const uint8_t *text, int64_t length, uint64_t seed) noexcept nogil:
    cdef uint64_t lanes[4]
    cdef uint64_t state = seed + PRIME_5
    cdef int64_t at = 0
    cdef int lane
    if length >= 32:
        lanes[0], lanes[1], lanes[2], lanes[3] = seed + PRIME_1 + PRIME_2, seed + PRIME_2, seed, seed - PRIME_1
        while at + 32 <= length:
            for lane in range(4):
                lanes[lane] = xx_round(lanes[lane], read64(text + at + 8 * lane))
            at += 32
        state = rotl64(lanes[0], 1) + rotl64(lanes[1], 7) + rotl64(lanes[2], 12) + rotl64(lanes[3], 18)
        for lane in range(4):
            state = (state ^ xx_round(0, lanes[lane])) * PRIME_1 + PRIME_4
    state += length
    while at + 8 <= length:
        state = rotl64(state ^ xx_round(0, read64(text + at)), 27) * PRIME_1 + PRIME_4
        at += 8
    if at + 4 <= length:
        state = rotl64(state ^ read32(text + at) * PRIME_1, 23) * PRIME_2 + PRIME_3
        at += 4
    for at in range(at, length):
        state = rotl64(state ^ text[at] * PRIME_5, 11) * PRIME_1
    state = (state ^ state >> 33) * PRIME_2
    state = (state ^ state >> 29) * PRIME_3
    return state ^ state >> 32


cdef hot xxhash(const Block *block, Form form, uint64_t *states) noexcept nogil:
    cdef const uint8_t *values = <const uint8_t *>block.values
    cdef Py_ssize_t row
    if form == INTS:
        for row in range(block.count):
            states[row] = xxh64(values + 4 * row, 4, states[row])
    elif form == LONGS:
        for row in range(block.count):
            states[row] = xxh64(values + 8 * row, 8, states[row])
    else:
        for row in range(block.count):
            states[row] = xxh64((<const uint8_t **>values)[row], block.lengths[row], states[row])


cdef void mix(const Block *block, Form form, word *states) noexcept nogil:
    cdef word spare[BLOCK_ROWS]
    cdef word *mixed = states
    if block.valid != NULL:
        mixed = <word *>memcpy(spare, states, block.count * sizeof(word))
    if word is uint32_t:
        murmur(block, form, mixed)
    else:
        xxhash(block, form, mixed)
    if block.valid != NULL:
        keep_valid(block, mixed, states)


cdef Fault mix_intervals(Block *block, word *states) noexcept nogil:
    cdef int64_t micros[BLOCK_ROWS]
    cdef uint32_t days[BLOCK_ROWS]
    cdef uint32_t months[BLOCK_ROWS]
    cdef Interval interval
    cdef Py_ssize_t row
    for row in range(block.count):
        interval = interval_at(block, row)
        if interval.nanos % 1000:
            return Fault.TOO_FINE
        micros[row], days[row], months[row] = interval.nanos // 1000, interval.days, interval.months
    block.values = micros
    mix(block, LONGS, states)
    block.values = days
    mix(block, INTS, states)
    block.values = months
    mix(block, INTS, states)
    return Fault.OK


cdef Fault to_spark_form(Block *block, uint64_t *digits, Form *form) noexcept nogil:
    """Turn values into those that Spark holds. Decimals need ``digits``, with room for two words a row."""
    cdef Kind kind = block.kind
    cdef Py_ssize_t row
    form[0] = INTS if holds_int32(kind) else LONGS if holds_int64(kind) else BYTES
    if kind == Kind.FLOAT32 or kind == Kind.FLOAT64:
        unify_floats(block, True)
    elif kind == Kind.TIMESTAMP or kind == Kind.TIME:
        return rescale(block, 1 if kind == Kind.TIME else 1000)
    elif kind == Kind.DECIMAL and block.array.precision <= 18:  # The declared precision decides, not the value.
        for row in range(block.count):
            digits[row] = (<const uint64_t *>block.values)[2 * row]
        block.values, form[0] = digits, LONGS
    elif kind == Kind.DECIMAL or kind == Kind.UINT64:
        decimals_to_bytes(block, digits)
        form[0] = BYTES
    return Fault.OK


cdef Fault mix_values(Block *block, word *states) noexcept nogil:
    cdef uint64_t digits[2 * BLOCK_ROWS]
    cdef Form form
    if block.kind == Kind.INTERVAL:
        return mix_intervals(block, states)
    cdef Fault fault = to_spark_form(block, digits, &form)
    mix(block, form, states)
    return fault


cdef Fault mix_lists(Context *context, const Block *lists, word *states) noexcept nogil:
    cdef word picked[BLOCK_ROWS]
    cdef Elements elements
    cdef Fault fault = Fault.OK
    cdef Py_ssize_t at
    elements.depth = -1
    while not fault and next_elements(lists, &elements):
        for at in range(elements.rows.count):
            picked[at] = states[elements.owners[at]]
        fault = mix_key(context, lists.array.children, &elements.rows, &picked[0])
        for at in range(elements.rows.count):
            states[elements.owners[at]] = picked[at]
    return fault


cdef Fault mix_key(Context *context, const Array *key, const Rows *rows, word *states) noexcept nogil:
    cdef Block block
    cdef Fault fault = load(context, key, rows, &block)
    cdef int field
    if fault or block.kind == Kind.VOID:
        return fault
    if block.kind == Kind.LIST:
        return mix_lists(context, &block, states)
    if block.kind != Kind.STRUCT:
        return mix_values(&block, states)
    for field in range(block.array.num_children):
        fault = mix_key(context, &block.array.children[field], &block.fields, states)
        if fault:
            break
    return fault


cdef hot reduce(const uint32_t *hashes, Py_ssize_t count, Divisor by, uint32_t *out) noexcept nogil:
    floored_mod(hashes, count, by, out)


cdef class SparkHash(Rule):
    """hash(), reduced to ``count`` partitions unless that is 0."""

    cdef Divisor count
    cdef uint32_t seed

    def __init__(self, uint32_t count, int seed):
        self.count, self.seed = divisor_of(count), seed

    cdef Fault place_column(self, Context *context, const Array *key, const Rows *rows, uint32_t *ids) noexcept nogil:
        """A key of one column has no chain of seeds, so it can be hashed and reduced in one go."""
        cdef Block block
        cdef uint64_t digits[2 * BLOCK_ROWS]
        cdef Form form
        cdef Fault fault = load(context, key, rows, &block)
        if not fault and block.kind != Kind.VOID:
            fault = to_spark_form(&block, digits, &form)
            place_values(&block, form, self.seed, self.count, ids)
        if not fault:
            fill_nulls(&block, ids, scalar_mod(self.seed, False, self.count))
        return fault

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef uint32_t states[BLOCK_ROWS]
        if key.kind <= Kind.BINARY:
            return self.place_column(context, key, rows, <uint32_t *>out)
        fill(&states[0], rows.count, self.seed)
        cdef Fault fault = mix_key(context, key, rows, &states[0])
        reduce(states, rows.count, self.count, <uint32_t *>out)
        return fault


cdef class SparkXxHash(Rule):
    """xxhash64()."""

    cdef uint64_t seed

    def __init__(self, int64_t seed):
        self.seed, self.is_wide = seed, True

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        fill(<uint64_t *>out, rows.count, self.seed)
        return mix_key(context, key, rows, <uint64_t *>out)
