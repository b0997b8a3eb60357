"""A table that numbers keys as they appear."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from fastpart._kernels.core.bits cimport leading_zeros, read64

cdef enum:
    SPARSE_BITS = 15  # Up to this size a table is kept nearly empty, since each collision is a missed branch.


cdef struct Slot:
    uint64_t hash  # Among keys of one size up to 8 bytes it is one to one, so it stands for the key.
    int32_t group  # Counted from 1; 0 is an empty slot.
    int32_t size  # Any size above 8 is 9.


cdef struct Table:
    Slot *slots
    int bits


cdef inline uint64_t scramble(uint64_t word) noexcept nogil:
    word *= 0x9E3779B97F4A7C15ULL
    return (word ^ (word >> 32)) * 0xD6E8FEB86659FD93ULL


cdef inline uint64_t hash_string(const uint8_t *text, int64_t size, int64_t readable, uint64_t seed) noexcept nogil:
    cdef uint64_t state = seed + size, word = 0
    cdef int64_t at = 0
    while at + 8 <= size:
        state = scramble(state ^ read64(text + at))
        state ^= state >> 29
        at += 8
    if at + 8 <= readable:
        word = read64(text + at) & ~(<uint64_t>-1 << 8 * (size - at))
    elif at < size:
        memcpy(&word, text + at, size - at)
    return scramble(state ^ word)


cdef inline bint make_room(Table *table, int64_t groups) noexcept nogil:
    cdef int bits = 64 - leading_zeros(groups)
    bits = max(bits + 1, min(bits + 3, SPARSE_BITS))
    if bits <= table.bits:
        return True
    cdef uint64_t old, at, mask = (1ULL << bits) - 1
    cdef Slot *slots = <Slot *>calloc(mask + 1, sizeof(Slot))
    if not slots:
        return False
    for old in range(1ULL << table.bits if table.slots else 0):
        if table.slots[old].group:
            at = table.slots[old].hash >> (64 - bits)
            while slots[at].group:
                at = (at + 1) & mask
            slots[at] = table.slots[old]
    free(table.slots)
    table.slots, table.bits = slots, bits
    return True
