"""The two generators behind Spark's seeded choices: java.util.Random and Spark's XORShiftRandom.

They differ only in their step, so the ``next_*`` functions take a pointer to either.
"""

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from fastpart._kernels.core.bits cimport murmur_finish, murmur_mix, swap32


cdef struct JavaRandom:
    uint64_t state

cdef struct XorShiftRandom:
    uint64_t state

ctypedef fused Random:
    JavaRandom
    XorShiftRandom


cdef inline int32_t byteswap32(uint32_t value) noexcept nogil:
    """scala.util.hashing.byteswap32. The result is signed, so it sign-extends when used as a seed."""
    return <int32_t>(swap32(value * 0x9E3775CDU) * 0x9E3775CDU)


cdef inline JavaRandom java_random(int64_t seed) noexcept nogil:
    cdef JavaRandom random
    random.state = (<uint64_t>seed ^ 0x5DEECE66DULL) & 0xFFFFFFFFFFFFULL
    return random


cdef inline XorShiftRandom xorshift_random(int64_t seed) noexcept nogil:
    # Spark spreads the seed by running MurmurHash3 twice over its big-endian bytes.
    cdef uint32_t first = swap32(<uint32_t>(<uint64_t>seed >> 32)), second = swap32(<uint32_t>seed)
    cdef uint32_t low = murmur_finish(murmur_mix(murmur_mix(0x3C074A61U, first), second), 8)
    cdef uint32_t high = murmur_finish(murmur_mix(murmur_mix(low, first), second), 8)
    cdef XorShiftRandom random
    random.state = <uint64_t>high << 32 | low
    return random


cdef inline uint32_t next_bits(Random *random, int bits) noexcept nogil:
    cdef uint64_t state = random.state
    if Random is JavaRandom:
        state = (state * 0x5DEECE66DULL + 11U) & 0xFFFFFFFFFFFFULL
        random.state = state
        return <uint32_t>(state >> (48 - bits))
    else:
        state ^= state << 21
        state ^= state >> 35
        state ^= state << 4
        random.state = state
        return <uint32_t>(state & ((1ULL << bits) - 1U))


cdef inline int32_t next_int(Random *random, uint32_t bound) noexcept nogil:
    """Draw from ``0..bound - 1``; ``bound`` is in ``1..2^31 - 1``."""
    cdef uint32_t bits = next_bits(random, 31)
    if (bound & (bound - 1U)) == 0:
        return <int32_t>(<uint64_t>bound * bits >> 31)
    while bits - bits % bound + (bound - 1U) >= 0x80000000U:
        bits = next_bits(random, 31)
    return <int32_t>(bits % bound)


cdef inline int64_t next_long(Random *random) noexcept nogil:
    cdef uint64_t high = next_bits(random, 32)
    return <int64_t>((high << 32) + <uint64_t><int64_t><int32_t>next_bits(random, 32))


cdef inline double next_double(Random *random) noexcept nogil:
    cdef uint64_t high = next_bits(random, 26)
    return <double>((high << 27) + next_bits(random, 27)) / 9007199254740992.0
