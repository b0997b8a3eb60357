"""Kafka's producers, which hash the bytes that Java's stock serializers make of a key."""

from libc.stdint cimport int32_t, uint32_t

from fastpart._kernels.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows
from fastpart._kernels.bits cimport hot
from fastpart._kernels.blocks cimport Block, fill, fill_nulls, load, unplace_nulls
from fastpart._kernels.modulus cimport Divisor, divisor_of, masked_mod, unsigned_remainder
from fastpart._kernels.rules cimport Rule
from fastpart._kernels.values cimport unify_floats
from fastpart._kernels.words cimport BYTE, BYTES, Form, choose, hash_block, to_big_endian

cdef enum Algorithm:
    MURMUR2
    CRC32
    FNV1A

# Entry [k][b] is the CRC of byte b followed by k zero bytes.
cdef uint32_t CRC_TABLE[4][256]


cdef void fill_crc_table() noexcept:
    cdef uint32_t byte, zeros, crc
    for byte in range(256):
        crc = byte
        for zeros in range(4):
            for _ in range(8):
                crc = crc >> 1 ^ (0xEDB88320U if crc & 1 else 0)
            CRC_TABLE[zeros][byte] = crc


fill_crc_table()


cdef inline uint32_t murmur2_step(uint32_t state, uint32_t word) noexcept nogil:
    word *= 0x5BD1E995U
    return state * 0x5BD1E995U ^ (word ^ word >> 24) * 0x5BD1E995U


cdef inline uint32_t murmur2_end(uint32_t state, uint32_t tail, uint32_t length) noexcept nogil:
    state = choose(length & 3, (state ^ tail) * 0x5BD1E995U, state)
    state = (state ^ state >> 13) * 0x5BD1E995U
    return state ^ state >> 15


cdef inline uint32_t crc_step(uint32_t state, uint32_t word) noexcept nogil:
    state ^= word
    return (
        CRC_TABLE[3][state & 255] ^ CRC_TABLE[2][state >> 8 & 255]
        ^ CRC_TABLE[1][state >> 16 & 255] ^ CRC_TABLE[0][state >> 24]
    )


cdef inline uint32_t crc_end(uint32_t state, uint32_t tail, uint32_t length) noexcept nogil:
    # Leading zero bytes add nothing, so the tail goes through as the end of a whole word.
    cdef uint32_t bits = 8 * (length & 3)
    state ^= tail
    return ~(state >> bits ^ crc_step(0, state << 8 << (24 - bits)))


cdef inline uint32_t fnv_byte(uint32_t state, uint32_t word, int which) noexcept nogil:
    return (state ^ (word >> 8 * which & 255)) * 0x01000193U


cdef inline uint32_t fnv_step(uint32_t state, uint32_t word) noexcept nogil:
    return fnv_byte(fnv_byte(fnv_byte(fnv_byte(state, word, 0), word, 1), word, 2), word, 3)


cdef inline uint32_t fnv_end(uint32_t state, uint32_t tail, uint32_t length) noexcept nogil:
    state = choose(length & 3 > 0, fnv_byte(state, tail, 0), state)
    state = choose(length & 3 > 1, fnv_byte(state, tail, 1), state)
    state = choose(length & 3 > 2, fnv_byte(state, tail, 2), state)
    return choose(<int32_t>state < 0, -state, state)  # librdkafka takes the absolute value.


cdef hot place_keys(Block *block, Algorithm algorithm, Divisor by, uint32_t *ids) noexcept nogil:
    cdef uint32_t states[BLOCK_ROWS]
    cdef Py_ssize_t row, count = block.count
    cdef Form form = BYTE if block.kind == Kind.BOOL else BYTES
    if block.kind == Kind.FLOAT64:  # Java's FloatSerializer, unlike this one, keeps a NaN's payload.
        unify_floats(block, False)
    if block.kind == Kind.VOID:
        form = BYTE
        fill(<uint32_t *>block.own_values, count, 0)
    elif block.kind not in (Kind.BOOL, Kind.STRING, Kind.BINARY):
        form = to_big_endian(block)
    if algorithm == MURMUR2:
        for row in range(count):
            states[row] = 0x9747B28CU ^ (<uint32_t>block.lengths[row] if form == BYTES else <uint32_t>form)
        hash_block(block, form, states, murmur2_step, murmur2_end)
        masked_mod(states, count, by, ids)
        return
    # Both of librdkafka's take a null as the empty key.
    if algorithm == CRC32:
        fill(&states[0], count, 0xFFFFFFFFU)
        hash_block(block, form, states, crc_step, crc_end)
        fill_nulls(block, &states[0], 0)
    else:
        fill(&states[0], count, 0x811C9DC5U)
        hash_block(block, form, states, fnv_step, fnv_end)
        fill_nulls(block, &states[0], fnv_end(0x811C9DC5U, 0, 0))
    for row in range(count):
        ids[row] = unsigned_remainder(states[row], by)


cdef class KafkaHash(Rule):
    cdef Divisor count
    cdef Algorithm algorithm
    cdef bint allows_nulls

    def __init__(self, uint32_t count, str algorithm, bint allows_nulls):
        self.count, self.allows_nulls, self.max_columns = divisor_of(count), allows_nulls, 1
        self.algorithm = {"murmur2": MURMUR2, "crc32": CRC32, "fnv1a": FNV1A}[algorithm]

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef Fault fault = load(context, key, rows, &block)
        if fault:
            return fault
        place_keys(&block, self.algorithm, self.count, <uint32_t *>out)
        return unplace_nulls(&block, self.allows_nulls, <uint32_t *>out) if self.algorithm == MURMUR2 else Fault.OK
