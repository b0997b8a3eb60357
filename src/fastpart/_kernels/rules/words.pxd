"""Runs a hash that takes 4 bytes at a time over a block of strings or numbers.

A hash is three inline functions: ``step`` mixes in one little-endian word, ``tail`` the 0 to 3 bytes left over, and
``finish`` the length. Call the functions here from a `hot` one, which inlines all three.
"""

from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Kind, holds_int64
from fastpart._kernels.core.bits cimport IS_ARM, murmur_scramble, opaque_zero, prefetch, read32, swap32, swap64
from fastpart._kernels.keys.blocks cimport Block, fill, spare_values
from fastpart._kernels.core.modulus cimport Divisor, floored_mod, scalar_mod, unsigned_mod

ctypedef uint32_t (*Step)(uint32_t state, uint32_t word) noexcept nogil
ctypedef uint32_t (*Tail)(uint32_t state, const uint8_t *text, int64_t count) noexcept nogil
ctypedef uint32_t (*Finish)(uint32_t state, uint32_t length) noexcept nogil

cdef enum Form:
    # What a block's values are hashed as. A fixed-width form is its own length.
    BYTES = 0
    BYTE = 1  # The low byte of each int.
    SHORTS = 2  # The low two.
    INTS = 4
    LONGS = 8

cdef enum:
    LONG_STRING = 256  # Strings of this many bytes or more share one group.
    MIN_GROUPED_ROWS = 128
    NO_ROW = 0xFFFF
    STRIP_ROWS = 8
    LAG_ROWS = 64


cdef struct Groups:
    # Chains of rows whose strings are equally long.
    int count
    uint16_t firsts[LONG_STRING + 1]
    uint16_t nexts[BLOCK_ROWS]


cdef inline void group_rows(const Block *block, Groups *groups) noexcept nogil:
    """Taken in row order, strings of mixed lengths cost mispredicted branches each; taken in groups, hardly any."""
    cdef int64_t group, seen = 0
    cdef Py_ssize_t row, count = block.count
    for row in range(count):
        seen |= block.lengths[row]
    groups.count = min(seen, <int64_t>LONG_STRING) + 1
    memset(groups.firsts, 0xFF, 2 * groups.count)
    for row in range(count):
        group = block.lengths[row] if seen < LONG_STRING else min(block.lengths[row], <int64_t>LONG_STRING)
        groups.nexts[row] = groups.firsts[group]
        groups.firsts[group] = row


cdef inline uint32_t step_rest(
    uint32_t state, const uint8_t *text, int64_t start, int64_t length, Step step, Tail tail
) noexcept nogil:
    while start + 4 <= length:
        state = step(state, read32(text + start))
        start += 4
    return tail(state, text + start, length & 3)


cdef inline void step_four(
    const Block *block, Py_ssize_t a, Py_ssize_t b, Py_ssize_t c, Py_ssize_t d, int64_t size, int64_t leftover,
    uint32_t *states, Step step, Tail tail,
) noexcept nogil:
    """Take ``size`` bytes in words and then a tail, of four strings side by side: each step waits for the last."""
    cdef const uint8_t **texts = <const uint8_t **>block.values
    cdef const uint8_t *text_a = texts[a]
    cdef const uint8_t *text_b = texts[b]
    cdef const uint8_t *text_c = texts[c]
    cdef const uint8_t *text_d = texts[d]
    cdef uint32_t state_a = states[a], state_b = states[b], state_c = states[c], state_d = states[d]
    cdef int64_t at = 0
    while at != size:
        state_a = step(state_a, read32(text_a + at))
        state_b = step(state_b, read32(text_b + at))
        state_c = step(state_c, read32(text_c + at))
        state_d = step(state_d, read32(text_d + at))
        at += 4
    states[a], states[b] = tail(state_a, text_a + at, leftover), tail(state_b, text_b + at, leftover)
    states[c], states[d] = tail(state_c, text_c + at, leftover), tail(state_d, text_d + at, leftover)


cdef inline Py_ssize_t step_group(
    const Block *block, const uint16_t *nexts, Py_ssize_t a, int64_t size, int64_t leftover, const uint8_t **ahead,
    uint32_t *states, Step step, Tail tail,
) noexcept nogil:
    """Hash a chain of equally long strings, four at a time. Return the first of those that are left."""
    cdef Py_ssize_t b, c, d
    cdef const uint8_t *line = ahead[0]
    cdef int64_t at
    while a != NO_ROW:
        b = nexts[a]
        if b == NO_ROW:
            break
        c = nexts[b]
        if c == NO_ROW:
            break
        d = nexts[c]
        if d == NO_ROW:
            break
        # The hardware cannot foresee reads in this order, so fetch the next block at the pace of this one.
        prefetch(line)
        prefetch(line + 64)
        at = 128
        while at < 4 * size:
            prefetch(line + at)
            at += 64
        line += 4 * (size + leftover)
        step_four(block, a, b, c, d, size, leftover, states, step, tail)
        a = nexts[d]
    ahead[0] = line
    return a


cdef inline void step_long_strings(
    const Block *block, const uint16_t *nexts, Py_ssize_t a, uint32_t *states, Step step, Tail tail
) noexcept nogil:
    cdef const uint8_t **texts = <const uint8_t **>block.values
    cdef Py_ssize_t b, c, d
    cdef int64_t shared
    while a != NO_ROW:
        b = nexts[a]
        c = b if b == NO_ROW else nexts[b]
        d = c if c == NO_ROW else nexts[c]
        shared = 0
        if d != NO_ROW:
            shared = min(block.lengths[a], block.lengths[b], block.lengths[c], block.lengths[d]) & ~3
            step_four(block, a, b, c, d, shared, 0, states, step, tail)
        for _ in range(1 if d == NO_ROW else 4):
            states[a] = step_rest(states[a], texts[a], shared, block.lengths[a], step, tail)
            a = nexts[a]


cdef inline void mix_bytes(const Block *block, uint32_t *states, Step step, Tail tail) noexcept nogil:
    cdef const uint8_t **texts = <const uint8_t **>block.values
    cdef const uint8_t *ahead = block.ahead
    cdef Groups groups
    cdef Py_ssize_t row, count = block.count
    cdef int64_t length, size
    if count < MIN_GROUPED_ROWS:
        for row in range(count):
            states[row] = step_rest(states[row], texts[row], 0, block.lengths[row], step, tail)
    else:
        group_rows(block, &groups)
        for length in range(1, min(groups.count, <int>LONG_STRING)):
            row, size = groups.firsts[length], length & ~3
            # With the leftover a constant, each tail is straight code.
            if length & 3 == 0:
                row = step_group(block, groups.nexts, row, size, 0, &ahead, states, step, tail)
            elif length & 3 == 1:
                row = step_group(block, groups.nexts, row, size, 1, &ahead, states, step, tail)
            elif length & 3 == 2:
                row = step_group(block, groups.nexts, row, size, 2, &ahead, states, step, tail)
            else:
                row = step_group(block, groups.nexts, row, size, 3, &ahead, states, step, tail)
            while row != NO_ROW:
                states[row] = step_rest(states[row], texts[row], 0, length, step, tail)
                row, ahead = groups.nexts[row], ahead + length
        if groups.count > LONG_STRING:
            step_long_strings(block, groups.nexts, groups.firsts[<int>LONG_STRING], states, step, tail)


cdef inline uint32_t step_number(
    uint32_t state, const uint32_t *words, Py_ssize_t row, Form form, Step step
) noexcept nogil:
    return step(state, words[row]) if form == INTS else step(step(state, words[2 * row]), words[2 * row + 1])


cdef inline void mix_block(
    const Block *block, Form form, uint32_t *states, Step step, Step vector_step, Tail tail
) noexcept nogil:
    """Mix each row's value into its state. ``vector_step`` is ``step`` as it best vectorises."""
    cdef const uint32_t *words = <const uint32_t *>block.values
    cdef Py_ssize_t row, count = block.count
    if form == BYTES:
        mix_bytes(block, states, step, tail)
    elif form == INTS:
        for row in range(count):
            states[row] = step_number(states[row], words, row, INTS, vector_step)
    elif form == LONGS:
        for row in range(count):
            states[row] = step_number(states[row], words, row, LONGS, vector_step)
    else:
        for row in range(count):
            states[row] = tail(states[row], <const uint8_t *>&words[row], form)


cdef inline void finish_block(const Block *block, Form form, uint32_t *states, Finish finish) noexcept nogil:
    cdef Py_ssize_t row, count = block.count
    for row in range(count):
        states[row] = finish(states[row], <uint32_t>block.lengths[row] if form == BYTES else <uint32_t>form)


cdef inline uint32_t vector_stage(
    const Block *block, const uint32_t *words, const uint32_t *states, Py_ssize_t row, Form form, uint32_t seed,
    Step step, Finish finish,
) noexcept nogil:
    if form == BYTES:
        return finish(states[row], <uint32_t>block.lengths[row])
    return step_number(seed, words, row, form, step)


cdef inline uint32_t scalar_stage(
    uint32_t state, Form form, Finish finish, Divisor by, bint is_unsigned
) noexcept nogil:
    return scalar_mod(state if form == BYTES else finish(state, form), is_unsigned, by)


cdef inline void place_in_strips(
    const Block *block, const uint32_t *mixed, Form form, uint32_t seed, Step step, Finish finish, Divisor by,
    bint is_unsigned, uint32_t *ids,
) noexcept nogil:
    """Place a full block of numbers, or of strings whose bytes are already ``mixed``.

    Arm's vector units are narrow, so they work on one strip of rows while its integer units finish an earlier one.
    """
    cdef const uint32_t *words = <const uint32_t *>block.values
    cdef uint32_t states[BLOCK_ROWS]
    cdef const uint8_t *ahead = block.ahead
    cdef Py_ssize_t row, strip = LAG_ROWS, half_strip = block.ahead_stride * STRIP_ROWS // 2
    for row in range(LAG_ROWS):
        states[row] = vector_stage(block, words, mixed, row, form, seed, step, finish)
    while strip < BLOCK_ROWS:
        if form != BYTES:
            prefetch(ahead)
            prefetch(ahead + half_strip)
            ahead += 2 * half_strip
        for row in range(STRIP_ROWS):
            states[strip + row] = vector_stage(block, words, mixed, strip + row, form, seed, step, finish)
        for row in range(STRIP_ROWS):
            ids[strip + row - LAG_ROWS] = scalar_stage(states[strip + row - LAG_ROWS], form, finish, by, is_unsigned)
        strip += STRIP_ROWS
    for row in range(BLOCK_ROWS - LAG_ROWS, BLOCK_ROWS):
        ids[row] = scalar_stage(states[row], form, finish, by, is_unsigned)


cdef inline void place_block(
    const Block *block, Form form, uint32_t seed, Step step, Step vector_step, Tail tail, Finish finish, Divisor by,
    bint is_unsigned, uint32_t *ids,
) noexcept nogil:
    """Hash each value from one seed, and reduce the hash, which is signed unless ``is_unsigned``."""
    cdef uint32_t states[BLOCK_ROWS]
    cdef bint in_strips = IS_ARM and block.count == BLOCK_ROWS and form not in (BYTE, SHORTS)
    if in_strips and form == INTS:
        place_in_strips(block, NULL, INTS, seed, vector_step, finish, by, is_unsigned, ids)
        return
    if in_strips and form == LONGS:
        place_in_strips(block, NULL, LONGS, seed, vector_step, finish, by, is_unsigned, ids)
        return
    fill(&states[0], block.count, seed)
    mix_block(block, form, states, step, vector_step, tail)
    if in_strips:
        place_in_strips(block, states, BYTES, seed, vector_step, finish, by, is_unsigned, ids)
        return
    finish_block(block, form, states, finish)
    if is_unsigned:
        unsigned_mod(states, block.count, by, ids)
    else:
        floored_mod(states, block.count, by, ids)


cdef inline uint32_t vector_murmur_mix(uint32_t state, uint32_t word) noexcept nogil:
    """`murmur_mix`, in fewer vector instructions on Arm.

    Given a constant rotation or a factor of 5, compilers split them into three and two. With a zero that they cannot
    see through, they use shift-and-add and multiply-and-add.
    """
    cdef uint32_t zero = opaque_zero if IS_ARM else 0
    word *= 0xCC9E2D51U
    state ^= ((word << (15 + zero)) + (word >> 17)) * 0x1B873593U
    return ((state << (13 + zero)) + (state >> 19)) * (5U + zero) + 0xE6546B64U


cdef inline uint32_t packed(const uint8_t *text, int64_t count) noexcept nogil:
    """Return 0 to 3 bytes as a little-endian number."""
    return (text[0] if count > 0 else 0) | (text[1] << 8 if count > 1 else 0) | (text[2] << 16 if count > 2 else 0)


cdef inline uint32_t signed_byte(const uint8_t *text, int64_t at) noexcept nogil:
    return <int32_t>(<const int8_t *>text)[at]


cdef inline uint32_t murmur_tail(uint32_t state, const uint8_t *text, int64_t count) noexcept nogil:
    """Standard MurmurHash3's."""
    return state ^ murmur_scramble(packed(text, count))


cdef inline uint32_t poly_step(uint32_t state, uint32_t word) noexcept nogil:
    """Four rounds of ``31 * state + byte``, on signed bytes."""
    # With 128 added to each byte, both pairs of rounds fit their halves of one word.
    word ^= 0x80808080U
    cdef uint32_t pairs = (word & 0x00FF00FFU) * 31U + (word >> 8 & 0x00FF00FFU)
    return state * 923521U + (pairs & 0xFFFFU) * 961U + (pairs >> 16) - 128U * 32U * 962U


cdef inline uint32_t poly_tail(uint32_t state, const uint8_t *text, int64_t count) noexcept nogil:
    cdef int64_t at
    for at in range(count):
        state = state * 31U + signed_byte(text, at)
    return state


cdef inline Form to_big_endian(Block *block) noexcept nogil:
    """Reverse the bytes of each number, as Java writes them."""
    cdef const uint32_t *ints = <const uint32_t *>block.values
    cdef const uint64_t *longs = <const uint64_t *>block.values
    cdef int64_t *out = spare_values(block)
    cdef Form form = LONGS if holds_int64(block.kind) else SHORTS if block.kind == Kind.INT16 else INTS
    cdef Py_ssize_t row, count = block.count
    if form == LONGS:
        for row in range(count):
            out[row] = swap64(longs[row])
    else:
        for row in range(count):
            (<uint32_t *>out)[row] = swap32(ints[row]) >> (16 if form == SHORTS else 0)
    block.values = out
    return form
