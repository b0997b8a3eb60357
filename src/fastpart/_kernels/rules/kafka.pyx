"""Kafka's producers, which hash the bytes that Java's stock serializers make of a key."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows
from fastpart._kernels.core.bits cimport hot
from fastpart._kernels.keys.blocks cimport Block, fill_nulls, load, unplace_nulls
from fastpart._kernels.core.modulus cimport Divisor, divisor_of, masked_mod, scalar_mod
from fastpart._kernels.rules.driver cimport Rule
from fastpart._kernels.keys.values cimport unify_floats
from fastpart._kernels.rules.words cimport (
    BYTE, BYTES, Form, finish_block, mix_bytes, packed, place_block, to_big_endian,
)

cdef enum Algorithm:
    MURMUR2
    CRC32
    FNV1A

cdef uint32_t MURMUR2_SEED = 0x9747B28CU
cdef uint32_t FNV_SEED = 0x811C9DC5U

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


cdef inline uint32_t murmur2_tail(uint32_t state, const uint8_t *text, int64_t count) noexcept nogil:
    return (state ^ packed(text, count)) * 0x5BD1E995U if count else state


cdef inline uint32_t murmur2_finish(uint32_t state, uint32_t length) noexcept nogil:
    state = (state ^ state >> 13) * 0x5BD1E995U
    return (state ^ state >> 15) & 0x7FFFFFFFU


cdef inline uint32_t crc_step(uint32_t state, uint32_t word) noexcept nogil:
    state ^= word
    return (
        CRC_TABLE[3][state & 255] ^ CRC_TABLE[2][state >> 8 & 255]
        ^ CRC_TABLE[1][state >> 16 & 255] ^ CRC_TABLE[0][state >> 24]
    )


cdef inline uint32_t crc_tail(uint32_t state, const uint8_t *text, int64_t count) noexcept nogil:
    cdef int64_t at
    for at in range(count):
        state = state >> 8 ^ CRC_TABLE[0][(state ^ text[at]) & 255]
    return state


cdef inline uint32_t crc_finish(uint32_t state, uint32_t length) noexcept nogil:
    return ~state


cdef inline uint32_t fnv_step(uint32_t state, uint32_t word) noexcept nogil:
    cdef int at
    for at in range(4):
        state = (state ^ (word >> 8 * at & 255)) * 0x01000193U
    return state


cdef inline uint32_t fnv_tail(uint32_t state, const uint8_t *text, int64_t count) noexcept nogil:
    cdef int64_t at
    for at in range(count):
        state = (state ^ text[at]) * 0x01000193U
    return state


cdef inline uint32_t fnv_finish(uint32_t state, uint32_t length) noexcept nogil:
    return -state if <int32_t>state < 0 else state  # librdkafka takes the absolute value.


cdef hot serialize(Block *block, Form *form) noexcept nogil:
    if block.kind == Kind.FLOAT64:  # Java's FloatSerializer, unlike this one, keeps a NaN's payload.
        unify_floats(block, False)
    if block.kind == Kind.STRING or block.kind == Kind.BINARY:
        form[0] = BYTES
    else:
        form[0] = BYTE if block.kind == Kind.BOOL else to_big_endian(block)


cdef hot place_by_murmur2(const Block *block, Form form, Divisor by, uint32_t *ids) noexcept nogil:
    cdef uint32_t states[BLOCK_ROWS]
    cdef Py_ssize_t row, count = block.count
    if form != BYTES:
        place_block(
            block, form, MURMUR2_SEED ^ form, murmur2_step, murmur2_step, murmur2_tail, murmur2_finish, by, False, ids
        )
        return
    for row in range(count):
        states[row] = MURMUR2_SEED ^ <uint32_t>block.lengths[row]
    mix_bytes(block, states, murmur2_step, murmur2_tail)
    finish_block(block, BYTES, states, murmur2_finish)
    masked_mod(states, count, by, ids)


# Both of librdkafka's take a null as the empty key.
cdef hot place_by_crc(const Block *block, Form form, Divisor by, uint32_t *ids) noexcept nogil:
    if block.kind != Kind.VOID:
        place_block(block, form, 0xFFFFFFFFU, crc_step, crc_step, crc_tail, crc_finish, by, True, ids)
    fill_nulls(block, ids, 0)


cdef hot place_by_fnv(const Block *block, Form form, Divisor by, uint32_t *ids) noexcept nogil:
    if block.kind != Kind.VOID:
        place_block(block, form, FNV_SEED, fnv_step, fnv_step, fnv_tail, fnv_finish, by, True, ids)
    fill_nulls(block, ids, scalar_mod(fnv_finish(FNV_SEED, 0), True, by))


cdef class KafkaHash(Rule):
    cdef Divisor count
    cdef Algorithm algorithm
    cdef bint allows_nulls

    def __init__(self, uint32_t count, str algorithm, bint allows_nulls):
        self.count, self.allows_nulls, self.max_columns = divisor_of(count), allows_nulls, 1
        self.algorithm = {"murmur2": MURMUR2, "crc32": CRC32, "fnv1a": FNV1A}[algorithm]

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef Block block
        cdef Form form = BYTES
        cdef Fault fault = load(context, key, rows, &block)
        if fault:
            return fault
        if block.kind != Kind.VOID:
            serialize(&block, &form)
        if self.algorithm == CRC32:
            place_by_crc(&block, form, self.count, <uint32_t *>out)
        elif self.algorithm == FNV1A:
            place_by_fnv(&block, form, self.count, <uint32_t *>out)
        else:
            if block.kind != Kind.VOID:
                place_by_murmur2(&block, form, self.count, <uint32_t *>out)
            return unplace_nulls(&block, self.allows_nulls, <uint32_t *>out)
        return Fault.OK
