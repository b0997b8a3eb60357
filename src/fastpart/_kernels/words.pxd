"""Runs a hash that takes 4 bytes at a time over a block of strings or numbers.

A hash is two inline functions. ``step`` mixes in one little-endian word. ``end`` gets the 0 to 3 bytes left over, packed
the same way, and the length; it must not branch, so that it vectorises. Call these from a `hot` function, which
inlines both.
"""

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from fastpart._kernels.arrays cimport BLOCK_ROWS, Kind, holds_int64
from fastpart._kernels.bits cimport murmur_finish, murmur_scramble, prefetch, read32, swap32, swap64
from fastpart._kernels.blocks cimport Block, spare_values

ctypedef uint32_t (*Step)(uint32_t state, uint32_t word) noexcept nogil
ctypedef uint32_t (*End)(uint32_t state, uint32_t tail, uint32_t length) noexcept nogil

cdef enum Form:
    # What a block's values are hashed as. A fixed-width form is its own length.
    BYTES = 0
    BYTE = 1  # The low byte of each int.
    SHORTS = 2  # The low two.
    INTS = 4
    LONGS = 8

cdef enum:
    LONG_WORDS = 64  # Strings of this many words or more share one group.
    NO_ROW = 0xFFFF


cdef struct Groups:
    # Chains of rows whose strings have the same number of words.
    int count
    uint16_t firsts[LONG_WORDS + 1]
    uint16_t nexts[BLOCK_ROWS]


cdef inline void group_rows(const Block *block, int word_shift, Groups *groups) noexcept nogil:
    """Taken in row order, strings of mixed lengths cost a mispredicted branch each; taken in groups, hardly any."""
    cdef int64_t group, last = 0
    cdef Py_ssize_t row
    memset(groups.firsts, 0xFF, sizeof(groups.firsts))
    for row in range(block.count):
        group = min(block.lengths[row] >> word_shift, <int64_t>LONG_WORDS)
        last |= group
        groups.nexts[row] = groups.firsts[group]
        groups.firsts[group] = row
    groups.count = min(last, <int64_t>LONG_WORDS) + 1


cdef inline uint32_t choose(bint first, uint32_t this, uint32_t that) noexcept nogil:
    """A conditional whose sides are both computed."""
    return this if first else that


cdef inline void hash_ints(const Block *block, uint32_t *states, Step step, End end) noexcept nogil:
    cdef const uint32_t *words = <const uint32_t *>block.values
    cdef Py_ssize_t row, count = block.count
    for row in range(count):
        states[row] = end(step(states[row], words[row]), 0, 4)


cdef inline void hash_longs(const Block *block, uint32_t *states, Step step, End end) noexcept nogil:
    # Two short loops overlap their iterations better than one long one.
    cdef const uint32_t *words = <const uint32_t *>block.values
    cdef Py_ssize_t row, count = block.count
    for row in range(count):
        states[row] = step(step(states[row], words[2 * row]), words[2 * row + 1])
    for row in range(count):
        states[row] = end(states[row], 0, 8)


cdef inline uint32_t step_words(
    uint32_t state, const uint8_t *text, int64_t start, int64_t stop, Step step
) noexcept nogil:
    cdef int64_t at
    for at in range(start, stop):
        state = step(state, read32(text + 4 * at))
    return state


cdef inline void hash_four(
    const Block *block, Py_ssize_t a, Py_ssize_t b, Py_ssize_t c, Py_ssize_t d, int64_t num_words,
    uint32_t *states, Step step,
) noexcept nogil:
    """Step through four strings side by side, since each step waits for the one before it."""
    cdef const uint8_t **texts = <const uint8_t **>block.values
    cdef const uint8_t *text_a = texts[a]
    cdef const uint8_t *text_b = texts[b]
    cdef const uint8_t *text_c = texts[c]
    cdef const uint8_t *text_d = texts[d]
    cdef uint32_t state_a = states[a], state_b = states[b], state_c = states[c], state_d = states[d]
    cdef int64_t at
    for at in range(num_words):
        state_a = step(state_a, read32(text_a + 4 * at))
        state_b = step(state_b, read32(text_b + 4 * at))
        state_c = step(state_c, read32(text_c + 4 * at))
        state_d = step(state_d, read32(text_d + 4 * at))
    states[a], states[b], states[c], states[d] = state_a, state_b, state_c, state_d


cdef inline uint32_t last_bytes(const uint8_t *text, int64_t length) noexcept nogil:
    """Return the last four bytes, or all of a shorter string, at the top of a word."""
    if length >= 4:
        return read32(text + length - 4)
    if length == 0:
        return 0
    cdef uint32_t packed = text[0] | text[length >> 1] << (8 * (length >> 1)) | text[length - 1] << (8 * length - 8)
    return packed << (32 - 8 * length)


cdef inline void hash_bytes(const Block *block, uint32_t *states, Step step, End end) noexcept nogil:
    cdef const uint8_t **texts = <const uint8_t **>block.values
    cdef const int64_t *lengths = &block.lengths[0]
    cdef Groups groups
    cdef const uint16_t *nexts = groups.nexts
    cdef uint32_t tails[BLOCK_ROWS]
    cdef Py_ssize_t row, a, b, c, d, count = block.count
    cdef int64_t group, shared
    cdef uint32_t length
    for row in range(count):
        tails[row] = last_bytes(texts[row], lengths[row])
    group_rows(block, 2, &groups)
    for group in range(1, groups.count):
        a = groups.firsts[group]
        while a != NO_ROW:
            b = nexts[a]
            c = b if b == NO_ROW else nexts[b]
            d = c if c == NO_ROW else nexts[c]
            if d == NO_ROW:
                states[a] = step_words(states[a], texts[a], 0, lengths[a] >> 2, step)
                a = b
                continue
            if group < LONG_WORDS:
                hash_four(block, a, b, c, d, group, states, step)
            else:
                shared = min(lengths[a], lengths[b], lengths[c], lengths[d]) >> 2
                hash_four(block, a, b, c, d, shared, states, step)
                for _ in range(4):
                    states[a] = step_words(states[a], texts[a], shared, lengths[a] >> 2, step)
                    a = nexts[a]
            a = nexts[d]
    for row in range(count):
        length = <uint32_t>lengths[row]
        states[row] = end(states[row], tails[row] >> 8 >> (24 - 8 * (length & 3)), length)


cdef inline void hash_block(const Block *block, Form form, uint32_t *states, Step step, End end) noexcept nogil:
    """Replace each row's seed with the hash of its value."""
    cdef Py_ssize_t row
    if form == INTS:
        hash_ints(block, states, step, end)
    elif form == LONGS:
        hash_longs(block, states, step, end)
    elif form == BYTES:
        hash_bytes(block, states, step, end)
    else:
        for row in range(block.count):
            states[row] = end(states[row], (<const uint32_t *>block.values)[row] & 0xFFFF, form)


cdef inline uint32_t murmur_end(uint32_t state, uint32_t tail, uint32_t length) noexcept nogil:
    """Standard MurmurHash3. An empty tail scrambles to 0."""
    return murmur_finish(state ^ murmur_scramble(tail), length)


cdef inline uint32_t signed_byte(uint32_t word, int which) noexcept nogil:
    return <int>(word << (24 - 8 * which)) >> 24


cdef inline uint32_t poly_step(uint32_t state, uint32_t word) noexcept nogil:
    """Four rounds of ``31 * state + byte``, on signed bytes."""
    cdef uint32_t first = signed_byte(word, 0) * 31U + signed_byte(word, 1)
    return state * 923521U + first * 961U + signed_byte(word, 2) * 31U + signed_byte(word, 3)


cdef inline uint32_t poly_end(uint32_t state, uint32_t tail, uint32_t length) noexcept nogil:
    state = choose(length & 3 > 0, state * 31U + signed_byte(tail, 0), state)
    state = choose(length & 3 > 1, state * 31U + signed_byte(tail, 1), state)
    return choose(length & 3 > 2, state * 31U + signed_byte(tail, 2), state)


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
