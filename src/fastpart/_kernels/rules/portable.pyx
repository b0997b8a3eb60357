"""PySpark's portable_hash: 64-bit CPython's own hash under PYTHONHASHSEED=0, but for None and tuples."""

from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows
from fastpart._kernels.core.bits cimport hot, int128, prefetch, read32, read64, rotl64, uint128
from fastpart._kernels.keys.blocks cimport Block, fill, fill_nulls, load
from fastpart._kernels.core.modulus cimport Divisor, divisor_of, wide_floored_mod, wide_remainder
from fastpart._kernels.rules.driver cimport Rule
from fastpart._kernels.keys.utf8 cimport all_texts, is_ascii, take_code_point
from fastpart._kernels.keys.values cimport CalendarDate, calendar_date, decimal_at, long_at, widen_ints
from fastpart._kernels.rules.words cimport NO_ROW, Groups, group_rows


cdef extern from *:
    const uint64_t PRIME "0x1FFFFFFFFFFFFFFFULL"  # Numbers hash to their value modulo 2^61 - 1.
    const uint64_t ONE_TENTH "2075258708292324556ULL"  # Modulo that prime.


cdef inline uint64_t checked(uint64_t code) noexcept nogil:
    """CPython keeps -1 for errors."""
    return code - (code == ~0ULL)


cdef inline uint64_t number_hash(uint64_t size, bint is_negative) noexcept nogil:
    size = (size & PRIME) + (size >> 61)
    size = min(size, size - PRIME)
    return -(size + (size == 1)) if is_negative else size  # As `checked` would make it.


cdef inline uint64_t integer_hash(int64_t value, bint is_signed) noexcept nogil:
    cdef bint is_negative = is_signed & (value < 0)
    return number_hash(-<uint64_t>value if is_negative else <uint64_t>value, is_negative)


cdef hot hash_integers(Block *block, uint64_t *codes) noexcept nogil:
    widen_ints(block)
    cdef const int64_t *values = <const int64_t *>block.values
    cdef bint is_signed = block.kind != Kind.UINT64
    cdef Py_ssize_t row, count = block.count
    for row in range(count):
        codes[row] = integer_hash(values[row], is_signed)


cdef hot place_longs(const Block *block, Divisor by, uint32_t *ids) noexcept nogil:
    cdef const int64_t *values = <const int64_t *>block.values
    cdef const uint8_t *ahead = block.ahead
    cdef uint64_t lifted[BLOCK_ROWS]
    cdef uint64_t lift = (PRIME // by.value + 1) * by.value  # Adding it leaves no hash negative.
    cdef Py_ssize_t row, count = block.count
    for row in range(count):
        lifted[row] = integer_hash(values[row], True) + lift
    for row in range(count):
        prefetch(ahead + 8 * row)
        ids[row] = wide_remainder(lifted[row], by)
    fill_nulls(block, ids, 0)


cdef Fault hash_floats(const Block *block, uint64_t *codes) noexcept nogil:
    cdef double real
    cdef uint64_t bits, digits, exponent, turn
    cdef Py_ssize_t row
    for row in range(block.count):
        real = (<const float *>block.values)[row] if block.kind == Kind.FLOAT32 else (<const double *>block.values)[row]
        bits = read64(&real)
        digits, exponent = bits & 0xFFFFFFFFFFFFFULL, bits >> 52 & 0x7FF
        if exponent == 0x7FF:
            if digits and (block.valid == NULL or block.valid[row]):
                return Fault.NAN_KEY
            codes[row] = number_hash(314159, bits >> 63)
            continue
        # The value is digits * 2^(exponent - 1075), and doubling modulo 2^61 - 1 rotates 61 bits.
        digits |= <uint64_t>(exponent != 0) << 52
        turn = (max(exponent, 1U) + 18 * 61 - 1075) % 61
        codes[row] = number_hash((digits << turn & PRIME) | digits >> (61 - turn), bits >> 63)
    return Fault.OK


cdef inline uint64_t modulo_prime(uint128 number) noexcept nogil:
    return number_hash(<uint64_t>(number & PRIME) + <uint64_t>(number >> 61 & PRIME) + <uint64_t>(number >> 122), False)


cdef void hash_decimals(const Block *block, uint64_t *codes) noexcept nogil:
    cdef const uint8_t *wide
    cdef uint64_t size, sign, unit = 1
    cdef int128 value
    cdef Py_ssize_t row
    cdef int limb
    for _ in range(block.array.scale):
        unit = modulo_prime(<uint128>unit * ONE_TENTH)
    for row in range(block.count):
        if block.kind == Kind.DECIMAL:
            value = decimal_at(block, row)
            sign = <uint64_t>(value >> 127)
            size = modulo_prime(<uint128>(value ^ value >> 127))
        elif block.lengths[row]:
            wide = (<const uint8_t **>block.values)[row]
            size, sign = 0, <int64_t>read64(wide + 24) >> 63
            for limb in reversed(range(4)):
                size = modulo_prime(<uint128>size << 64 | (read64(wide + 8 * limb) ^ sign))
        else:
            size = sign = 0
        codes[row] = number_hash(modulo_prime(<uint128>(size - sign) * unit), sign != 0)  # -x is ~x + 1.


cdef struct Sip:
    uint64_t a
    uint64_t b
    uint64_t c
    uint64_t d


cdef inline Sip sip_start() noexcept nogil:
    return Sip(0x736F6D6570736575ULL, 0x646F72616E646F6DULL, 0x6C7967656E657261ULL, 0x7465646279746573ULL)


cdef inline void sip_round(Sip *sip) noexcept nogil:
    sip.a += sip.b
    sip.c += sip.d
    sip.b, sip.d = rotl64(sip.b, 13) ^ sip.a, rotl64(sip.d, 16) ^ sip.c
    sip.a = rotl64(sip.a, 32) + sip.d
    sip.c += sip.b
    sip.b, sip.d = rotl64(sip.b, 17) ^ sip.c, rotl64(sip.d, 21) ^ sip.a
    sip.c = rotl64(sip.c, 32)


cdef inline void sip_add(Sip *sip, uint64_t word, bint is_sip24) noexcept nogil:
    sip.d ^= word
    sip_round(sip)
    if is_sip24:
        sip_round(sip)
    sip.a ^= word


cdef inline uint64_t sip_end(Sip *sip, uint64_t tail, uint64_t length, bint is_sip24) noexcept nogil:
    sip_add(sip, tail | length << 56, is_sip24)
    sip.c ^= 0xFF
    sip_round(sip)
    sip_round(sip)
    sip_round(sip)
    if is_sip24:
        sip_round(sip)
    return checked(sip.a ^ sip.b ^ sip.c ^ sip.d) if length else 0


cdef inline uint64_t bytes_hash(const uint8_t *text, int64_t length, bint is_sip24) noexcept nogil:
    cdef Sip sip = sip_start()
    cdef uint64_t tail = 0
    cdef int64_t at
    for at in range(length >> 3):
        sip_add(&sip, read64(text + 8 * at), is_sip24)
    if length >= 8:
        tail = read64(text + length - 8) >> 8 >> (56 - 8 * (length & 7))
    elif length >= 4:
        tail = read32(text) | <uint64_t>read32(text + length - 4) << (8 * length - 32)
    else:
        for at in range(length):
            tail |= <uint64_t>text[at] << (8 * at)
    return sip_end(&sip, tail, length, is_sip24)


cdef bint hash_wide_text(const uint8_t *text, int64_t length, bint is_sip24, uint64_t *code) noexcept nogil:
    """Hash a str as CPython stores it: every code point as wide as its widest. Tell whether it was UTF-8."""
    cdef const uint8_t *end = text + length
    cdef Sip sip = sip_start()
    cdef uint64_t word = 0, size = 0
    cdef uint8_t greatest = 0
    cdef int32_t point
    cdef int64_t at
    for at in range(length):
        greatest = max(greatest, text[at])
    cdef uint64_t width = 4 if greatest >= 0xF0 else 2 if greatest >= 0xC4 else 1
    while text < end:
        point = take_code_point(&text, end)
        if point < 0:
            return False
        word |= <uint64_t>point << (8 * (size & 7))
        size += width
        if size & 7 == 0:
            sip_add(&sip, word, is_sip24)
            word = 0
    code[0] = sip_end(&sip, word, size, is_sip24)
    return True


cdef Fault hash_texts(const Block *block, bint is_sip24, uint64_t *codes) noexcept nogil:
    cdef const uint8_t **texts = <const uint8_t **>block.values
    cdef bint is_narrow = block.kind == Kind.BINARY or all_texts(block, is_ascii)
    cdef Groups groups
    cdef Py_ssize_t group, row
    group_rows(block, &groups)
    for group in range(groups.count):
        row = groups.firsts[group]
        while row != NO_ROW:
            if is_narrow or is_ascii(texts[row], block.lengths[row]):
                codes[row] = bytes_hash(texts[row], block.lengths[row], is_sip24)
            elif not hash_wide_text(texts[row], block.lengths[row], is_sip24, &codes[row]):
                return Fault.BAD_TEXT
            row = groups.nexts[row]
    return Fault.OK


cdef Fault hash_dates(Block *block, bint is_sip24, uint64_t *codes) noexcept nogil:
    """A date hashes as the four bytes that hold it."""
    cdef CalendarDate date
    cdef uint8_t state[4]
    cdef Py_ssize_t row
    widen_ints(block)
    for row in range(block.count):
        date = calendar_date(long_at(block, row))
        if not 1 <= date.year <= 9999:
            return Fault.TOO_FAR
        state[0], state[1], state[2], state[3] = date.year >> 8, date.year & 255, date.month, date.day
        codes[row] = bytes_hash(state, 4, is_sip24)
    return Fault.OK


cdef class PortableHash(Rule):
    """portable_hash, reduced to ``count`` partitions unless that is 0."""

    cdef Divisor count
    cdef bint is_sip24  # Python 3.10 has SipHash-2-4, and later ones SipHash-1-3.

    def __init__(self, uint32_t count, bint is_sip24):
        self.count, self.is_sip24 = divisor_of(count), is_sip24
        self.is_wide, self.one_tuple_differs = count == 0, True

    cdef Fault hash_tuples(self, Context *context, const Block *block, uint64_t *states) noexcept nogil:
        cdef uint64_t codes[BLOCK_ROWS]
        cdef int field, size = block.array.num_children
        cdef Fault fault
        cdef Py_ssize_t row
        fill(states, block.count, 0x345678)
        for field in range(size):
            fault = self.hash_key(context, &block.array.children[field], &block.fields, codes)
            if fault:
                return fault
            for row in range(block.count):
                states[row] = (states[row] ^ codes[row]) * 1000003U & INT64_MAX
        for row in range(block.count):
            states[row] ^= size
        return Fault.OK

    cdef Fault hash_key(self, Context *context, const Array *key, const Rows *rows, uint64_t *codes) noexcept nogil:
        cdef Block block
        cdef Fault fault = load(context, key, rows, &block)
        if fault:
            return fault
        if block.kind == Kind.STRUCT:
            fault = self.hash_tuples(context, &block, codes)
        elif block.kind == Kind.STRING or block.kind == Kind.BINARY:
            fault = hash_texts(&block, self.is_sip24, codes)
        elif block.kind == Kind.FLOAT32 or block.kind == Kind.FLOAT64:
            fault = hash_floats(&block, codes)
        elif block.kind == Kind.DECIMAL or block.kind == Kind.WIDE_DECIMAL:
            hash_decimals(&block, codes)
        elif block.kind == Kind.DATE:
            fault = hash_dates(&block, self.is_sip24, codes)
        elif block.kind != Kind.VOID:
            hash_integers(&block, codes)
        fill_nulls(&block, codes, 0)
        return fault

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef uint64_t codes[BLOCK_ROWS]
        cdef Block block
        cdef Py_ssize_t row
        if self.is_wide:
            return self.hash_key(context, key, rows, <uint64_t *>out)
        cdef bint is_long = key.kind == Kind.INT64  # The commonest key has a narrower hash, which is quicker to reduce.
        cdef Fault fault = load(context, key, rows, &block) if is_long else self.hash_key(context, key, rows, codes)
        if fault:
            return fault
        if not is_long:
            for row in range(rows.count):
                (<uint32_t *>out)[row] = wide_floored_mod(codes[row], self.count)
        elif block.kind == Kind.VOID:
            fill(<uint32_t *>out, rows.count, 0)
        else:
            place_longs(&block, self.count, <uint32_t *>out)
        return Fault.OK
