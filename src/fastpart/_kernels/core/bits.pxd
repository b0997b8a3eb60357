"""Compiler attributes, and the bit steps that several kernels share."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy


cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
    #define FASTPART_HOT __attribute__((target_clones("avx2", "default"), flatten))
    #else
    #define FASTPART_HOT __attribute__((noinline, flatten))
    #endif
    #ifdef __aarch64__
    #define FASTPART_IS_ARM 1
    #else
    #define FASTPART_IS_ARM 0
    #endif
    __attribute__((used)) static unsigned fastpart_opaque_zero;
    """
    # The return type of a module's own hot loop. All that it calls is inlined, and GCC clones it for AVX2,
    # since SSE2 has no packed 32-bit multiply.
    ctypedef void hot "FASTPART_HOT void"

    const bint IS_ARM "FASTPART_IS_ARM"
    const uint32_t opaque_zero "fastpart_opaque_zero"  # The compiler must assume that it can be anything.

    ctypedef unsigned long long uint128 "unsigned __int128"
    ctypedef long long int128 "__int128"

    void prefetch "__builtin_prefetch"(const void *address) noexcept nogil
    uint32_t swap32 "__builtin_bswap32"(uint32_t value) noexcept nogil
    uint64_t swap64 "__builtin_bswap64"(uint64_t value) noexcept nogil
    int leading_zeros "__builtin_clzll"(uint64_t nonzero) noexcept nogil
    int trailing_zeros "__builtin_ctzll"(uint64_t nonzero) noexcept nogil


cdef inline uint32_t read32(const void *address) noexcept nogil:
    cdef uint32_t value
    memcpy(&value, address, 4)
    return value


cdef inline uint64_t read64(const void *address) noexcept nogil:
    cdef uint64_t value
    memcpy(&value, address, 8)
    return value


cdef inline uint32_t rotl32(uint32_t value, int by) noexcept nogil:
    return (value << by) | (value >> (32 - by))


cdef inline uint64_t rotl64(uint64_t value, int by) noexcept nogil:
    return (value << by) | (value >> (64 - by))


cdef inline uint32_t murmur_scramble(uint32_t word) noexcept nogil:
    return rotl32(word * 0xCC9E2D51U, 15) * 0x1B873593U


cdef inline uint32_t murmur_mix(uint32_t state, uint32_t word) noexcept nogil:
    """One round of 32-bit MurmurHash3."""
    return rotl32(state ^ murmur_scramble(word), 13) * 5U + 0xE6546B64U


cdef inline uint32_t murmur_finish(uint32_t state, uint32_t length) noexcept nogil:
    state ^= length
    state = (state ^ (state >> 16)) * 0x85EBCA6BU
    state = (state ^ (state >> 13)) * 0xC2B2AE35U
    return state ^ (state >> 16)


cdef extern from *:
    const bint IS_FREE_THREADED "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"
