"""Brings a block's numbers to the form in which a system holds them."""

from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastpart._kernels.keys.arrays cimport Fault, Kind, holds_int32
from fastpart._kernels.core.bits cimport int128, leading_zeros, swap64, uint128
from fastpart._kernels.keys.blocks cimport Block, spare_values


cdef inline uint32_t fold_long(uint64_t value) noexcept nogil:
    """Java's Long.hashCode."""
    return <uint32_t>value ^ <uint32_t>(value >> 32)


cdef inline int64_t floor_divide(int64_t value, int64_t by) noexcept nogil:
    return value // by - (value % by < 0)


cdef inline void unify_floats(Block *block, bint merge_zeros) noexcept nogil:
    """Give every NaN the bits of Java's, and with ``merge_zeros`` turn -0.0 into 0.0.

    This works on the bits: a library that has switched the CPU to flush tiny numbers to zero must not move a key.
    """
    cdef const uint32_t *floats = <const uint32_t *>block.values
    cdef const uint64_t *doubles = <const uint64_t *>block.values
    cdef uint32_t single, lost_single = 0x80000000U if merge_zeros else 0
    cdef uint64_t bits, lost = <uint64_t>lost_single << 32
    cdef Py_ssize_t row
    if block.kind == Kind.FLOAT32:
        for row in range(block.count):
            single = 0 if floats[row] == lost_single else floats[row]
            (<uint32_t *>block.own_values)[row] = 0x7FC00000U if single & 0x7FFFFFFFU > 0x7F800000U else single
    else:
        for row in range(block.count):
            bits = 0 if doubles[row] == lost else doubles[row]
            block.own_values[row] = 0x7FF8000000000000ULL if bits & INT64_MAX > 0x7FF0000000000000ULL else bits
    block.values = block.own_values


cdef inline void widen_ints(Block *block) noexcept nogil:
    cdef const int32_t *ints = <const int32_t *>block.values
    cdef int64_t *longs = spare_values(block)
    cdef Py_ssize_t row
    if holds_int32(block.kind):
        for row in range(block.count):
            longs[row] = ints[row]
        block.values = longs


cdef inline int64_t long_at(const Block *block, Py_ssize_t row) noexcept nogil:
    """Return a 64-bit value, or 0 in place of whatever lies under a null."""
    cdef int64_t value = (<const int64_t *>block.values)[row]
    return value if block.valid == NULL else value & -<int64_t>block.valid[row]


cdef inline bint divide_exactly(const int64_t *nanos, Py_ssize_t count, int64_t *micros) noexcept nogil:
    """Divide by 1000, and tell whether all were multiples of it within 285 years of 1970. Else the results are junk."""
    # Multiplying by the inverse of 125 divides a multiple of 125, and makes any other number huge.
    cdef uint64_t lifted, seen = 0
    cdef Py_ssize_t four, row
    for four in range(count // 4):
        for row in range(4):
            lifted = <uint64_t>nanos[4 * four + row] * 0x1CAC083126E978D5ULL + (1ULL << 56)
            micros[4 * four + row] = (lifted >> 3) - (1ULL << 53)
            seen |= lifted
    return count % 4 == 0 and not seen & ~((1ULL << 57) - 8)


cdef inline Fault rescale(Block *block, int64_t nanos_per_tick) noexcept nogil:
    """Count times in microseconds (1000) or nanoseconds (1), without loss."""
    cdef int64_t value, factor = block.array.nanos_per_tick // nanos_per_tick
    cdef int64_t *out = spare_values(block)
    cdef uint64_t most, bad = 0
    cdef Py_ssize_t row
    if factor == 1:
        return Fault.OK
    if factor:
        most = INT64_MAX // factor
        for row in range(block.count):
            value = long_at(block, row)
            out[row] = value * factor
            bad |= value + most > 2 * most
    elif not divide_exactly(<const int64_t *>block.values, block.count, out):
        for row in range(block.count):
            value = long_at(block, row)
            out[row] = value // 1000
            bad |= value % 1000
    block.values = out
    return Fault.OK if not bad else Fault.TOO_FAR if factor else Fault.TOO_FINE


cdef inline int64_t split_seconds(const Block *block, Py_ssize_t row, int64_t *nanos) noexcept nogil:
    """Return a timestamp's whole seconds, rounded down, and store the rest."""
    cdef int64_t tick = block.array.nanos_per_tick, value = long_at(block, row)
    cdef int64_t seconds
    if tick == 1000:  # A constant divisor becomes a multiply.
        seconds = floor_divide(value, 1_000_000)
    elif tick == 1:
        seconds = floor_divide(value, 1_000_000_000)
    elif tick == 1_000_000:
        seconds = floor_divide(value, 1000)
    else:
        seconds = value * (tick // 1_000_000_000)
    nanos[0] = value * tick - seconds * 1_000_000_000  # Both products may wrap; their difference does not.
    return seconds


cdef struct CalendarDate:
    int64_t year
    int64_t month
    int64_t day


cdef inline CalendarDate calendar_date(int64_t epoch_days) noexcept nogil:
    # Count from 1 March of year 0: the leap day then ends a year, a century and a 400-year era.
    cdef int64_t quarter_days = 4 * (epoch_days + 719_468) + 3
    cdef int64_t century = floor_divide(quarter_days, 146_097)
    quarter_days = (quarter_days - century * 146_097) | 3
    cdef int64_t day_of_year = quarter_days % 1461 // 4
    cdef int64_t month = (5 * day_of_year + 2) // 153
    return CalendarDate(
        100 * century + quarter_days // 1461 + (month >= 10),
        (month + 2) % 12 + 1,
        day_of_year - (153 * month + 2) // 5 + 1,
    )


cdef inline int128 decimal_at(const Block *block, Py_ssize_t row) noexcept nogil:
    """Return an unscaled decimal. Spark reads a uint64 as one."""
    cdef const uint64_t *halves = <const uint64_t *>block.values
    if block.kind == Kind.UINT64:
        return halves[row]
    return <int128>(<uint128>halves[2 * row + 1] << 64 | halves[2 * row])


cdef inline void decimals_to_bytes(Block *block, uint64_t *storage) noexcept nogil:
    """Turn decimals into Java's BigInteger.toByteArray, the shortest big-endian two's complement."""
    cdef int128 value
    cdef uint64_t high, low, sign
    cdef Py_ssize_t row
    for row in range(block.count):
        value = decimal_at(block, row)
        storage[2 * row], storage[2 * row + 1] = swap64(<uint64_t>(value >> 64)), swap64(<uint64_t>value)
    for row in range(block.count):
        high, low = swap64(storage[2 * row]), swap64(storage[2 * row + 1])
        sign = <int64_t>high >> 63
        high, low = high ^ sign, low ^ sign
        block.lengths[row] = ((128 - leading_zeros(high) if high else 64 - leading_zeros(low | 1)) >> 3) + 1
        (<uint8_t **>block.own_values)[row] = <uint8_t *>(storage + 2 * row + 2) - block.lengths[row]
    block.values = block.own_values


cdef inline uint32_t big_decimal_hash(int128 unscaled, int scale) noexcept nogil:
    """java.math.BigDecimal.hashCode."""
    cdef uint128 size = -<uint128>unscaled if unscaled < 0 else <uint128>unscaled
    cdef uint32_t code = <uint32_t>(size >> 96) * 31U + <uint32_t>(size >> 64)
    code = (code * 31U + <uint32_t>(size >> 32)) * 31U + <uint32_t>size
    return (-code if unscaled < 0 else code) * 31U + scale


cdef struct Interval:
    int32_t months
    int32_t days
    int64_t nanos


cdef inline Interval interval_at(const Block *block, Py_ssize_t row) noexcept nogil:
    cdef Interval interval = Interval(0, 0, 0)
    if block.lengths[row]:
        memcpy(&interval, (<const uint8_t **>block.values)[row], sizeof(Interval))
    return interval
