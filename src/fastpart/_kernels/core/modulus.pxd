"""Remainders by a fixed count, as multiplies and shifts, which vectorise where a division does not."""

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from fastpart._kernels.core.bits cimport leading_zeros, uint128


cdef struct Divisor:
    uint32_t value  # 0 stands for none: the hash is left as it is.
    uint32_t multiplier
    uint32_t shift
    uint64_t wide_multiplier  # (2^64 - 1) / value.
    uint64_t lift  # What `scalar_mod` adds, so that no number is negative.
    uint64_t scale  # The value; or for none 2^32, by which `scalar_mod` changes nothing.


cdef inline Divisor divisor_of(uint32_t value) noexcept nogil:
    """Prepare a count below 2^31. The multiplier is 2^(31 + shift) / value, rounded up."""
    if value == 0:
        return Divisor(0, 0, 0, 0xFFFFFFFFULL, 0, 1ULL << 32)
    cdef uint32_t shift = 0 if value == 1 else 64 - leading_zeros(value - 1)
    cdef uint64_t wide = ~0ULL // value
    cdef uint64_t lift = ((1ULL << 31) // value + 1) * value * (wide + 1)
    return Divisor(value, <uint32_t>((1ULL << (31 + shift)) // value + 1), shift, wide, lift, value)


cdef inline uint32_t quotient(uint32_t number, Divisor by) noexcept nogil:
    """Divide a number below 2^31."""
    return <uint32_t>(<uint64_t>(number + number) * by.multiplier >> 32) >> by.shift


cdef inline uint32_t remainder(uint32_t number, Divisor by) noexcept nogil:
    """Reduce a number below 2^31."""
    return number - quotient(number, by) * by.value


cdef inline uint32_t scalar_mod(uint32_t number, bint is_unsigned, Divisor by) noexcept nogil:
    """Reduce in two multiplies, which do not vectorise: take the fraction of number / value, and scale it back."""
    cdef uint64_t wide = <uint64_t>number if is_unsigned else <uint64_t><int64_t><int32_t>number
    return <uint32_t>(<uint128>(wide * (by.wide_multiplier + 1) + by.lift) * by.scale >> 64)


cdef inline void unsigned_mod(const uint32_t *hashes, Py_ssize_t count, Divisor by, uint32_t *out) noexcept nogil:
    cdef uint32_t twice
    cdef Py_ssize_t row
    for row in range(count):
        twice = 2 * remainder(hashes[row] >> 1, by) + (hashes[row] & 1)
        out[row] = min(twice, twice - by.value)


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
    """Drop the sign bit and reduce, as Hive does."""
    cdef Py_ssize_t row
    for row in range(count):
        out[row] = remainder(hashes[row] & 0x7FFFFFFFU, by)


cdef inline uint32_t wide_remainder(uint64_t number, Divisor by) noexcept nogil:
    # The estimated quotient is short by at most one.
    cdef uint64_t rest = number - <uint64_t>(<uint128>number * by.wide_multiplier >> 64) * by.value
    return <uint32_t>min(rest, rest - by.value)


cdef inline uint32_t wide_floored_mod(uint64_t number, Divisor by) noexcept nogil:
    cdef uint64_t sign = <int64_t>number >> 63
    return <uint32_t>((wide_remainder(number ^ sign, by) ^ sign) + (by.value & sign))
