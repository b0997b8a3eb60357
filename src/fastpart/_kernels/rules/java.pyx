"""Java's hashCode and Scala's tuples, and the two Spark partitioners built on them."""

from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Rows, holds_int32
from fastpart._kernels.core.bits cimport hot, murmur_finish, murmur_mix, read32, read64, swap64
from fastpart._kernels.keys.blocks cimport Block, fill, fill_nulls, load
from fastpart._kernels.core.modulus cimport Divisor, divisor_of, floored_mod
from fastpart._kernels.rules.driver cimport Rule
from fastpart._kernels.keys.utf8 cimport all_texts, is_ascii, take_code_point
from fastpart._kernels.keys.values cimport (
    CalendarDate,
    big_decimal_hash,
    calendar_date,
    decimal_at,
    fold_long,
    split_seconds,
    unify_floats,
)
from fastpart._kernels.rules.words cimport mix_bytes, poly_step, poly_tail

cdef enum:
    MAX_TUPLE = 22


cdef hot hash_ascii(const Block *block, uint32_t *codes) noexcept nogil:
    fill(codes, block.count, 0)
    mix_bytes(block, codes, poly_step, poly_tail)


cdef Fault hash_strings(const Block *block, uint32_t *codes) noexcept nogil:
    """String.hashCode, which runs over UTF-16 code units."""
    cdef const uint8_t *at
    cdef const uint8_t *end
    cdef uint32_t code
    cdef int32_t point
    cdef Py_ssize_t row
    hash_ascii(block, codes)
    if all_texts(block, is_ascii):
        return Fault.OK
    for row in range(block.count):
        at = (<const uint8_t **>block.values)[row]
        if is_ascii(at, block.lengths[row]):
            continue
        end, code = at + block.lengths[row], 0
        while at < end:
            point = take_code_point(&at, end)
            if point < 0:
                return Fault.BAD_TEXT
            if point > 0xFFFF:
                code = code * 31U + 0xD7C0U + (point >> 10)
                point = 0xDC00 | point & 0x3FF
            code = code * 31U + point
        codes[row] = code
    return Fault.OK


cdef hot hash_numbers(Block *block, uint32_t *codes) noexcept nogil:
    if block.kind == Kind.FLOAT32 or block.kind == Kind.FLOAT64:
        unify_floats(block, False)
    cdef const uint32_t *words = <const uint32_t *>block.values
    cdef Py_ssize_t row, count = block.count
    if block.kind == Kind.BOOL:
        for row in range(count):
            codes[row] = 1231 if words[row] else 1237
    elif holds_int32(block.kind):
        for row in range(count):
            codes[row] = words[row]
    else:
        for row in range(count):
            codes[row] = words[2 * row] ^ words[2 * row + 1]


cdef Fault hash_codes(Block *block, uint32_t *codes) noexcept nogil:
    """The hashCode of a boxed primitive, String, UUID or java.math.BigDecimal; 0 for null."""
    cdef const uint8_t *uuid
    cdef Fault fault = Fault.OK
    cdef Py_ssize_t row
    if block.kind == Kind.STRING:
        fault = hash_strings(block, codes)
    elif block.kind == Kind.DECIMAL:
        for row in range(block.count):
            codes[row] = big_decimal_hash(decimal_at(block, row), block.array.scale)
    elif block.kind == Kind.UUID:
        for row in range(block.count):
            uuid = (<const uint8_t **>block.values)[row]
            codes[row] = fold_long(swap64(read64(uuid) ^ read64(uuid + 8))) if block.lengths[row] else 0
    elif block.kind == Kind.VOID:
        fill(codes, block.count, 0)
    else:
        hash_numbers(block, codes)
    fill_nulls(block, codes, 0)
    return fault


cdef void hash_times(const Block *block, bint is_java_sql, uint32_t *codes) noexcept nogil:
    """The hashCode of a LocalDate, and of an Instant or a java.sql.Timestamp."""
    cdef CalendarDate date
    cdef int64_t seconds, nanos
    cdef Py_ssize_t row
    for row in range(block.count):
        if block.kind == Kind.DATE:
            date = calendar_date((<const int32_t *>block.values)[row])
            codes[row] = <uint32_t>((date.year & 0xFFFFF800LL) ^ (date.year * 2048 + date.month * 64 + date.day))
        else:
            seconds = split_seconds(block, row, &nanos)
            if is_java_sql:
                codes[row] = fold_long(seconds * 1000 + nanos // 1_000_000)
            else:
                codes[row] = fold_long(seconds) + 51U * <uint32_t>nanos


cdef inline uint32_t long_element_hash(int64_t value) noexcept nogil:
    return <uint32_t>value if value == <int32_t>value else fold_long(value)


cdef hot hash_number_elements(Block *block, uint32_t *codes) noexcept nogil:
    """Scala's ``##``, which gives equal numbers one hash whatever their type."""
    cdef double real
    cdef float single
    cdef int64_t whole
    cdef Py_ssize_t row
    if block.kind == Kind.INT64:
        for row in range(block.count):
            codes[row] = long_element_hash((<const int64_t *>block.values)[row])
        return
    hash_numbers(block, codes)
    for row in range(block.count):
        real = (<const float *>block.values)[row] if block.kind == Kind.FLOAT32 else (<const double *>block.values)[row]
        single = <float>real
        if -9223372036854775808.0 <= real <= 9223372036854775808.0:
            whole = INT64_MAX if real == 9223372036854775808.0 else <int64_t>real
            if <double>whole == real:
                # A Float is tried as an Int first, and the greatest Int rounds to 2^31.
                codes[row] = long_element_hash(whole - (block.kind == Kind.FLOAT32 and whole == 1LL << 31))
                continue
        if single == real:
            codes[row] = read32(&single)


cdef hot mix_elements(uint32_t *states, const uint32_t *codes, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        states[row] = murmur_mix(states[row], codes[row])


cdef hot finish_tuples(uint32_t *states, Py_ssize_t count, uint32_t size) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        states[row] = murmur_finish(states[row], size)


cdef hot reduce(const uint32_t *codes, Py_ssize_t count, Divisor by, uint32_t *out) noexcept nogil:
    floored_mod(codes, count, by, out)


cdef inline uint32_t tuple_name_hash(int size) noexcept nogil:
    cdef const char *name = "Tuple"
    cdef uint32_t code = poly_step(0, read32(name)) * 31U + name[4]
    if size >= 10:
        code = code * 31U + ord("0") + size // 10
    return code * 31U + ord("0") + size % 10


cdef class JavaHash(Rule):
    """hashCode, reduced to ``count`` partitions unless that is 0."""

    cdef Divisor count
    cdef bint names_tuples  # Scala 2.13 mixes in the class name, and 2.12 does not.
    cdef bint is_java_sql
    cdef bint cuts_longs  # PythonPartitioner takes a bare Long's low 32 bits.

    def __init__(self, uint32_t count, bint names_tuples=True, bint is_java_sql=False, bint cuts_longs=False):
        self.count, self.names_tuples = divisor_of(count), names_tuples
        self.is_java_sql, self.cuts_longs = is_java_sql, cuts_longs
        self.max_columns, self.one_tuple_differs = MAX_TUPLE, True

    cdef Fault hash_tuples(self, Context *context, const Block *block, uint32_t *states) noexcept nogil:
        cdef uint32_t codes[BLOCK_ROWS]
        cdef int field, size = block.array.num_children
        cdef Fault fault
        if not 1 <= size <= MAX_TUPLE:
            return Fault.BAD_SHAPE
        cdef uint32_t seed = murmur_mix(0xCAFEBABEU, tuple_name_hash(size)) if self.names_tuples else 0xCAFEBABEU
        fill(states, block.count, seed)
        for field in range(size):
            fault = self.hash_key(context, &block.array.children[field], &block.fields, True, codes)
            if fault:
                return fault
            mix_elements(states, codes, block.count)
        finish_tuples(states, block.count, size)
        return Fault.OK

    cdef Fault hash_key(
        self, Context *context, const Array *key, const Rows *rows, bint in_tuple, uint32_t *codes
    ) noexcept nogil:
        cdef Block block
        cdef Fault fault = load(context, key, rows, &block)
        cdef Py_ssize_t row
        if fault:
            return fault
        if block.kind == Kind.STRUCT:
            fault = self.hash_tuples(context, &block, codes)
        elif block.kind == Kind.DATE or block.kind == Kind.TIMESTAMP:
            hash_times(&block, self.is_java_sql, codes)
        elif in_tuple and block.kind in (Kind.INT64, Kind.FLOAT32, Kind.FLOAT64):
            hash_number_elements(&block, codes)
        elif self.cuts_longs and block.kind == Kind.INT64:
            for row in range(block.count):
                codes[row] = <uint32_t>(<const uint64_t *>block.values)[row]
        else:
            return hash_codes(&block, codes)
        fill_nulls(&block, codes, 0)
        return fault

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        cdef uint32_t codes[BLOCK_ROWS]
        cdef Fault fault = self.hash_key(context, key, rows, False, codes)
        if not fault:
            reduce(codes, rows.count, self.count, <uint32_t *>out)
        return fault
