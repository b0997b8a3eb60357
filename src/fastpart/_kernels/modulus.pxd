"""Remainders by a fixed count, as multiplies and shifts, which vectorise where a division does not."""

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from fastpart._kernels.bits cimport leading_zeros, uint128


cdef struct Divisor:
    uint32_t value  # 0 stands for none: the hash is left as it is.
    uint32_t multiplier
    uint32_t shift
    uint64_t wide_multiplier


cdef inline Divisor divisor_of(uint32_t value) noexcept nogil:
    """Prepare a count below 2^31. The multiplier is 2^(31 + shift) / value, rounded up."""
    if value == 0:
        return Divisor(0, 0, 0, 0)
    cdef uint32_t shift = 0 if value == 1 else 64 - leading_zeros(value - 1)
    return Divisor(value, <uint32_t>((1ULL << (31 + shift)) // value + 1), shift, ~0ULL // value)


cdef inline uint32_t quotient(uint32_t number, Divisor by) noexcept nogil:
    """Divide a number below 2^31."""
    return <uint32_t>(<uint64_t>(number + number) * by.multiplier >> 32) >> by.shift


cdef inline uint32_t remainder(uint32_t number, Divisor by) noexcept nogil:
    """Reduce a number below 2^31."""
    return number - quotient(number, by) * by.value


cdef inline uint32_t unsigned_remainder(uint32_t number, Divisor by) noexcept nogil:
    cdef uint32_t twice = 2 * remainder(number >> 1, by) + (number & 1)
    return min(twice, twice - by.value)


cdef inline void floored_mod(const uint32_t *hashes, Py_ssize_t count, Divisor by, uint32_t *out) noexcept nogil:
    """Spark's nonNegativeMod. A negative h is reduced as ~h, and the result mirrored."""
    cdef uint32_t sign
    cdef Py_ssize_t row
    if by.value == 0:
        for row in range(count):
            out[row] = hashes[row]
        return
    for row in range(count):
        sign = <int32_t>hashes[row] >> 31
        out[row] = (remainder(hashes[row] ^ sign, by) ^ sign) + (by.value & sign)


cdef inline void masked_mod(const uint32_t *hashes, Py_ssize_t count, Divisor by, uint32_t *out) noexcept nogil:
    """Drop the sign bit and reduce, as Hive, Iceberg and Kafka do."""
    cdef Py_ssize_t row
    for row in range(count):
        out[row] = remainder(hashes[row] & 0x7FFFFFFFU, by)


cdef inline uint32_t wide_remainder(uint64_t number, Divisor by) noexcept nogil:
    # The estimated quotient is short by at most one.
    cdef uint64_t rest = number - <uint64_t>(<uint128>number * by.wide_multiplier >> 64) * by.value
    return <uint32_t>min(rest, rest - by.value)


cdef inline void wide_floored_mod(const uint64_t *hashes, Py_ssize_t count, Divisor by, uint32_t *out) noexcept nogil:
    cdef uint64_t sign
    cdef Py_ssize_t row
    for row in range(count):
        sign = <int64_t>hashes[row] >> 63
        out[row] = <uint32_t>((wide_remainder(hashes[row] ^ sign, by) ^ sign) + (by.value & sign))
