"""Looks at all the columns of a row group in one call, to tell how Parquet should store each."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY, expm1, log2, sqrt
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset, strchr, strcmp, strncmp

from fastpart._kernels.core.bits cimport leading_zeros, murmur_finish, read32, read64
from fastpart._kernels.core.hash_table cimport scramble
from fastpart._kernels.core.arrow_c_data cimport ArrowArray, ArrowSchema, is_valid, number_at, offset_width

from fastpart._kernels.core.memory import pooled

cdef enum:
    # At most one of the first two; with neither, values are stored plain.
    CODES = 1
    STEPS = 2
    MAY_HOLD_NAN = 4
    MANY_ENTRIES = 8  # It comes with a dictionary, which is too large to be worth storing.

FINDINGS = CODES, STEPS, MAY_HOLD_NAN, MANY_ENTRIES

cdef enum:
    RUN = 32  # Parquet packs this many differences at one width.
    FEWEST_RUNS = 16
    MOST_RUNS = 64
    CLOSER_RUNS = 512  # The most in a closer look.
    MOST_DELTA_BITS = 28  # Wider differences save little, and fastparquet misreads them.
    SNAPPY_BITS = 20  # About what a compressed plain value takes beyond the bits that vary.
    PAYING_ROWS = 1 << 17  # A large dictionary must pay within so many, or it outgrows the cache too far.
    CACHED_ENTRIES = 1 << 14
    FEW_ROWS = 4096
    HASHED_BYTES = 256

cdef enum Shape:
    OPAQUE
    INTEGER  # Of 4, 8 or 16 bytes, of which the first 8 hold the value.
    CODED  # A dictionary's codes, of 4 bytes.
    SECONDS  # Parquet stores them as milliseconds, so their differences are not these.
    FLOAT
    BYTES  # Of one width.
    TEXT  # The width is that of its offsets.


cdef struct Span:
    # One batch's rows of a leaf.
    const ArrowArray *array
    int64_t first
    int64_t rows


cdef struct Leaf:
    Shape shape
    int64_t width
    bint is_nested
    Span *spans
    int64_t num_spans


cdef struct Sample:
    double rows  # Without nulls.
    double valid_share
    double changes  # Rows that differ from the one before.
    double distinct
    double once  # Values that are in just one run.
    double twice
    double step_bits  # Of a packed difference, on average; or of a value, for text and bytes.


cdef inline uint64_t hash_bytes(const uint8_t *text, int64_t size) noexcept nogil:
    cdef uint64_t state = size
    cdef int64_t at
    if size < 8:
        for at in range(size):
            state = state << 8 | text[at]
        return state
    for at in range(min(size, HASHED_BYTES) // 8):
        state = (state ^ state >> 29 ^ read64(text + 8 * at)) * 0xD6E8FEB86659FD93ULL
    return state ^ state >> 29 ^ read64(text + size - 8)


cdef inline uint32_t count_again(uint32_t *seen, int bits, uint64_t value, uint32_t run) noexcept nogil:
    """Return in how many earlier runs a value was; or 3 if in more, or in this one too.

    A slot has some of the value's hash, its last run, and that count in 2 bits.
    """
    value = scramble(value)
    cdef uint32_t low = 4 * CLOSER_RUNS - 1, mark = <uint32_t>(value >> 16) & ~low, at = value >> (64 - bits), times
    # Whether a value is new cannot be foreseen, so no branch asks.
    while min(seen[at], (seen[at] ^ mark) & ~low):
        at = (at + 1) & ((1U << bits) - 1)
    times = seen[at] & 3
    cdef uint32_t is_again = (times != 0) & (seen[at] & low & ~3U == 4 * run)
    seen[at] = mark | 4 * run | min(times + 1 - is_again, 3U)
    return times | 3 * is_again


cdef Sample take_sample(const Leaf *leaf, int64_t rows, int64_t runs, uint32_t *seen) noexcept nogil:
    """Look at runs of values all over a leaf. ``seen`` has room for four times the most."""
    cdef int64_t run, at, stop, count, value, before = 0, step, low, high, begin, size, width = leaf.width
    cdef int64_t passed = 0, taken = 0, nulls = 0, step_bits = 0, spacing = rows // runs
    cdef int64_t times, changes = 0, distinct = 0, repeated = 0, thrice = 0
    cdef int bits = 64 - leading_zeros(4 * RUN * runs - 1)
    cdef const Span *span = leaf.spans
    cdef const uint8_t *items
    memset(seen, 0, 4 << bits)
    for run in range(runs):
        # Even steps would keep in time with any cycle.
        at = spacing * run + murmur_finish(run, 0) % (spacing - RUN + 1)
        while at >= passed + span.rows:
            passed, span = passed + span.rows, span + 1
        at, items = span.first + at - passed, span.array.buffers[1]
        stop = min(span.first + min(spacing * (run + 1) - passed, span.rows), at + 64 * RUN)
        count, low, high = 0, INT64_MAX, -INT64_MAX
        while at < stop and count < RUN:
            at += 1
            if not is_valid(span.array, at - 1):
                nulls += 1
                continue
            if leaf.shape == TEXT:
                begin = number_at(items, width, at - 1)
                size = max(number_at(items, width, at) - begin, 0)
                value, step_bits = hash_bytes(span.array.buffers[2] + begin, size), step_bits + 8 * size
            elif leaf.shape == BYTES:
                value, step_bits = hash_bytes(items + width * (at - 1), width), step_bits + 8 * width
            else:
                value = number_at(items, width, at - 1)
            if count:
                step = <uint64_t>value - <uint64_t>before
                low, high = min(low, step), max(high, step)
            times = count_again(seen, bits, value, run)
            distinct, repeated, thrice = distinct + (times == 0), repeated + (times == 1), thrice + (times == 2)
            changes += (count == 0) | (value != before)
            before, count = value, count + 1
        if count > 1 and leaf.shape != TEXT and leaf.shape != BYTES:
            step_bits += count * (64 - leading_zeros(<uint64_t>high - <uint64_t>low | 1))
        taken += count
    return Sample(taken, <double>taken / max(taken + nulls, 1), changes, distinct, distinct - repeated,
                  repeated - thrice, <double>step_bits / max(taken, 1))


cdef double count_entries(Sample sample, double values) noexcept nogil:
    """Estimate how many of so many values are distinct, from those that were in one run or in two (Chao's way)."""
    cdef double unseen = sample.once * sample.once / (2 * sample.twice + 1) + 1
    cdef double further = max(values / max(sample.rows, 1.0) - 1, 0.0)
    return min(sample.distinct - unseen * expm1(-further * sample.once / unseen), values)


cdef inline uint64_t spread_of(const uint8_t *items, int64_t width, int64_t rows) noexcept nogil:
    cdef int64_t row, step
    cdef uint64_t spread = 0
    for row in range(1, rows):
        step = <uint64_t>number_at(items, width, row) - <uint64_t>number_at(items, width, row - 1)
        spread |= step ^ step >> 63
    return spread


cdef int widest_step(const Leaf *leaf) noexcept nogil:
    """Return the bits that the differences between neighbours span, with nulls left out."""
    cdef int64_t at, row, step, value, before = 0, width = leaf.width
    cdef uint64_t spread = 0
    cdef bint has_begun = False, is_dense
    cdef const uint8_t *items
    cdef const Span *span
    for at in range(leaf.num_spans):
        span = leaf.spans + at
        items, is_dense = span.array.buffers[1] + width * span.first, not span.array.null_count
        for row in range(min(span.rows, 1) if is_dense else span.rows):
            if is_valid(span.array, span.first + row):
                value = number_at(items, width, row)
                step = <uint64_t>value - <uint64_t>before if has_begun else 0
                spread |= step ^ step >> 63
                before, has_begun = value, True
        if is_dense and span.rows:  # The constants make the compiler write a loop for each width.
            spread |= (spread_of(items, 4, span.rows) if width == 4 else spread_of(items, 8, span.rows) if width == 8
                       else spread_of(items, 16, span.rows))
            before = number_at(items, width, span.rows - 1)
    return 65 - leading_zeros(spread | 1)


cdef inline bint is_nan(const uint8_t *items, int64_t width, int64_t at) noexcept nogil:
    if width == 4:
        return read32(items + 4 * at) & 0x7FFFFFFFU > 0x7F800000U
    return read64(items + 8 * at) & INT64_MAX > 0x7FF0000000000000ULL


cdef inline int64_t count_nan(const uint8_t *items, int64_t width, int64_t first, int64_t rows) noexcept nogil:
    cdef int64_t row, count = 0
    for row in range(first, first + rows):
        count += is_nan(items, width, row)
    return count


cdef bint holds_nan(const Leaf *leaf) noexcept nogil:
    cdef int64_t at, row, count
    cdef const Span *span
    cdef const uint8_t *items
    for at in range(leaf.num_spans):
        span = leaf.spans + at
        items = span.array.buffers[1]
        count = (count_nan(items, 4, span.first, span.rows) if leaf.width == 4
                 else count_nan(items, 8, span.first, span.rows))
        for row in range(span.first, span.first + span.rows * (count > 0)):  # They may all lie under nulls.
            if is_nan(items, leaf.width, row) and is_valid(span.array, row):
                return True
    return False


cdef int check_for_nan(const Leaf *leaf) noexcept nogil:
    """Only plain floats are looked at, so a leaf of any other shape may hold one."""
    return 0 if leaf.shape == FLOAT and not holds_nan(leaf) else MAY_HOLD_NAN


cdef int choose_encoding(const Leaf *leaf, double groups, bint is_all, bint may_step, uint32_t *seen) noexcept nogil:
    cdef int64_t at, rows = 0
    cdef double group_rows
    cdef int found = 0
    cdef const ArrowArray *own = leaf.spans.array.dictionary
    for at in range(leaf.num_spans):
        rows += leaf.spans[at].rows
    group_rows = max(rows / groups, 1.0)
    # Each row group stores it whole.
    if own and (own.length * 8 > group_rows if groups > 1 else own.length * 2 > max(group_rows, FEW_ROWS)):
        found |= MANY_ENTRIES
    if leaf.shape == OPAQUE or leaf.shape == CODED:
        return found | CODES
    if rows <= RUN:
        return found
    cdef int64_t closer, runs = min(max(rows // (16 * RUN), FEWEST_RUNS), MOST_RUNS, rows // RUN)
    cdef Sample sample = take_sample(leaf, rows, runs, seen)
    if not sample.rows:
        return found
    cdef bint is_text = leaf.shape == TEXT or leaf.shape == BYTES
    # Every difference in the file must be known.
    may_step &= is_all and leaf.shape == INTEGER and not leaf.is_nested
    cdef double values = max(group_rows * sample.valid_share, 1.0), changing = sample.changes / sample.rows
    cdef double entries = count_entries(sample, values)
    if entries > CACHED_ENTRIES and not (may_step and sample.step_bits <= SNAPPY_BITS):
        # A small sample cannot tell twenty thousand values from a million.
        values = min(values, <double>PAYING_ROWS)
        closer = min(<int64_t>sqrt(rows) // 2, CLOSER_RUNS)
        entries = count_entries(take_sample(leaf, rows, closer, seen) if closer >= 2 * runs else sample, values)
    cdef double value_bits = sample.step_bits if is_text else 8 * min(leaf.width, 8)
    cdef double entry_bits = min(sample.step_bits + SNAPPY_BITS, INFINITY if is_text else value_bits)
    # Snappy spends 3 bytes on a repeat, and on each 64 bytes of it.
    cdef double plain_bits = min(entry_bits, changing * (entry_bits + 24) + value_bits * 3 / 64)
    # Only long runs of one code are stored once.
    cdef double coded_bits = log2(entries + 1) * min(4 * changing, 1.0) + entry_bits * entries / values
    # A dictionary is quick to write and to read; but one that is large, or often added to, must save more.
    coded_bits += plain_bits / 5 * (1 if entries > CACHED_ENTRIES else min(2 * entries / values, 1.0)) - 1
    if may_step and sample.step_bits < coded_bits and widest_step(leaf) <= MOST_DELTA_BITS:
        return found | STEPS
    if coded_bits < plain_bits:
        return found | CODES
    return found


cdef describe(const ArrowSchema *schema, Leaf *leaf):
    """Set a leaf's shape and width from its format in Arrow's C data interface."""
    cdef const char *name = schema.format
    cdef int precision, bits
    leaf.shape, leaf.width = OPAQUE, 0
    if schema.dictionary:
        if name[0] == b"i" and strchr(b"uUzZ", schema.dictionary.format[0]):
            leaf.shape, leaf.width = CODED, 4
        return
    if not name[1] and strchr(b"ilfguzUZcCsSeIL", name[0]):
        leaf.width = 8 if strchr(b"lgUZL", name[0]) else 4 if strchr(b"ifuzI", name[0]) else 2 - (name[0] | 32 == b"c")
        leaf.shape = (INTEGER if strchr(b"il", name[0]) else FLOAT if strchr(b"fg", name[0])
                      else TEXT if strchr(b"uzUZ", name[0]) else BYTES)
    elif name[0] == b"d":
        precision, _, bits = [*map(int, (<bytes>name)[2:].split(b",")), 128][:3]
        leaf.shape, leaf.width = INTEGER if precision <= 18 and bits <= 128 else BYTES, bits // 8
    elif name[0] == b"w":
        leaf.shape, leaf.width = BYTES, int((<bytes>name)[2:])
    elif not strncmp(name, b"ts", 2):
        leaf.shape, leaf.width = SECONDS if name[2] == b"s" else INTEGER, 8
    elif not strcmp(name, b"tdD"):
        leaf.shape, leaf.width = INTEGER, 4
    elif name[0] == b"t" and name[1] != b"i":
        leaf.shape, leaf.width = BYTES, 4 if not strcmp(name, b"tts") or not strcmp(name, b"ttm") else 8


cdef int64_t count_leaves(const ArrowSchema *schema) noexcept:
    cdef int64_t at, count = not schema.n_children
    for at in range(schema.n_children):
        count += count_leaves(schema.children[at])
    return count


cdef Leaf *find_leaves(const ArrowSchema *schema, const ArrowArray *array, int64_t first, int64_t rows, int depth,
                       Leaf *leaf) except NULL:
    """Add one batch's rows to each leaf within a column. Return the leaf after those."""
    cdef const char *name = schema.format
    cdef int64_t at, width
    first += array.offset
    if not schema.n_children:
        if not leaf.num_spans:
            describe(schema, leaf)
        leaf.spans[leaf.num_spans] = Span(array, first, rows)
        leaf.num_spans, leaf.is_nested = leaf.num_spans + 1, depth > 1
        return leaf + 1
    if rows and (width := offset_width(schema)):
        first, rows = number_at(array.buffers[1], width, first), number_at(array.buffers[1], width, first + rows)
        rows -= first
    elif name[1] != b"s":
        first, rows = 0, array.children[0].length * (rows > 0)
    for at in range(schema.n_children):
        first = min(max(first, 0), array.children[at].length)
        leaf = find_leaves(schema.children[at], array.children[at], first,
                           min(max(rows, 0), array.children[at].length - first), depth + 1, leaf)
    return leaf


def survey(list batches not None, int64_t groups, bint is_all, bint may_step, bint only_nan=False):
    """Return the findings for each leaf of some batches, which become so many row groups and may be all of a file.

    With ``only_nan``, no encoding is chosen.
    """
    exported = [batch.__arrow_c_array__() for batch in batches]
    cdef const ArrowSchema *schema = <ArrowSchema *>PyCapsule_GetPointer(exported[0][0], "arrow_schema")
    cdef const ArrowArray *array
    cdef int64_t at, count = count_leaves(schema), num_spans = len(exported)
    found = bytearray(count)
    cdef uint32_t[::1] seen = pooled(4 * RUN * CLOSER_RUNS, "u4")
    cdef char *findings = found
    cdef Leaf *leaves = <Leaf *>calloc(count, sizeof(Leaf) + num_spans * sizeof(Span))
    if not leaves:
        raise MemoryError
    try:
        for at in range(count):
            leaves[at].spans = <Span *>(leaves + count) + at * num_spans
        for _, capsule in exported:
            array = <ArrowArray *>PyCapsule_GetPointer(capsule, "arrow_array")
            find_leaves(schema, array, 0, array.length, 0, leaves)
        with nogil:
            for at in range(count):
                findings[at] = check_for_nan(leaves + at)
                if not only_nan:
                    findings[at] |= choose_encoding(leaves + at, max(groups, 1), is_all, may_step, &seen[0])
    finally:
        free(leaves)
    return bytes(found)
