"""Chooses a Parquet encoding for every leaf of a row group in one call: plain, dictionary or delta.

It samples short runs of neighbouring values from all over each leaf, estimates from them the bits that a value would
take under each encoding after Snappy, and picks the smallest. It also tells which leaves may hold a NaN.
"""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY, expm1, log2, sqrt
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset, strchr, strcmp, strncmp

from fastpart._kernels.core.bits cimport leading_zeros, murmur_finish, read32, read64
from fastpart._kernels.core.hash_table cimport scramble
from fastpart._kernels.core.arrow_c_data cimport ArrowArray, ArrowSchema, is_valid, number_at, offset_width

cdef enum:
    # At most one of the first two; with neither, values are stored plain.
    USE_DICTIONARY = 1
    USE_DELTA = 2
    MAY_HOLD_NAN = 4
    HAS_LARGE_DICTIONARY = 8  # It comes with a dictionary, which is too large to be worth storing.

FLAGS = USE_DICTIONARY, USE_DELTA, MAY_HOLD_NAN, HAS_LARGE_DICTIONARY

cdef enum:
    RUN_LENGTH = 32  # Parquet packs this many deltas at one width.
    MIN_RUNS = 16
    MAX_RUNS = 64
    MAX_RESAMPLED_RUNS = 512  # For the second, larger sample of a leaf with many distinct values.
    MAX_DELTA_BITS = 28  # Wider deltas save little, and fastparquet misreads them.
    SNAPPY_BITS = 20  # About what a compressed plain value takes beyond the bits that vary.
    # A large dictionary must pay for itself within so many rows, or it outgrows the cache too far.
    MAX_PAYBACK_ROWS = 1 << 17
    MAX_CACHED_ENTRIES = 1 << 14  # A larger dictionary no longer fits the processor's cache.
    SMALL_GROUP_ROWS = 4096  # A dictionary of up to half this many entries is always worth storing.
    MAX_HASHED_BYTES = 256  # Of a longer value, only these and its last 8 are hashed.

cdef enum Layout:
    OTHER
    INTEGER  # Of 4, 8 or 16 bytes, of which the first 8 hold the value.
    DICTIONARY  # A dictionary's indices, of 4 bytes.
    SECONDS  # Parquet stores them as milliseconds, so their deltas are not these.
    FLOAT
    BYTES  # Of one width.
    TEXT  # The width is that of its offsets.


cdef struct Chunk:
    # One batch's rows of a leaf.
    const ArrowArray *array
    int64_t first
    int64_t rows


cdef struct Leaf:
    Layout layout
    int64_t width
    bint is_nested
    Chunk *chunks
    int64_t num_chunks


cdef struct Sample:
    double rows  # Without nulls.
    double valid_share
    double changes  # Rows that differ from the one before.
    double distinct
    double once  # Values that are in just one run.
    double twice
    double sampled_bits  # Of a packed delta, on average; or of a value, for text and bytes.


cdef inline uint64_t hash_bytes(const uint8_t *text, int64_t size) noexcept nogil:
    cdef uint64_t state = size
    cdef int64_t index
    if size < 8:
        for index in range(size):
            state = state << 8 | text[index]
        return state
    for index in range(min(size, MAX_HASHED_BYTES) // 8):
        state = (state ^ state >> 29 ^ read64(text + 8 * index)) * 0xD6E8FEB86659FD93ULL
    return state ^ state >> 29 ^ read64(text + size - 8)


cdef inline uint32_t count_earlier_runs(uint32_t *seen, int bits, uint64_t value, uint32_t run) noexcept nogil:
    """Return in how many earlier runs a value was; or 3 if in more, or in this one too.

    A slot has some of the value's hash, its last run, and that count in 2 bits.
    """
    value = scramble(value)
    cdef uint32_t low = 4 * MAX_RESAMPLED_RUNS - 1, fingerprint = <uint32_t>(value >> 16) & ~low
    cdef uint32_t index = value >> (64 - bits), earlier_runs
    # Whether a value is new cannot be foreseen, so there is no branch on it.
    while min(seen[index], (seen[index] ^ fingerprint) & ~low):
        index = (index + 1) & ((1U << bits) - 1)
    earlier_runs = seen[index] & 3
    cdef uint32_t is_again = (earlier_runs != 0) & (seen[index] & low & ~3U == 4 * run)
    seen[index] = fingerprint | 4 * run | min(earlier_runs + 1 - is_again, 3U)
    return earlier_runs | 3 * is_again


cdef Sample take_sample(const Leaf *leaf, int64_t rows, int64_t runs, uint32_t *seen) noexcept nogil:
    """Look at runs of values all over a leaf. ``seen`` has room for four times the largest sample."""
    cdef int64_t run, index, stop, count, value, previous = 0, delta, low, high, begin, size, width = leaf.width
    cdef int64_t rows_before = 0, taken = 0, nulls = 0, sampled_bits = 0, spacing = rows // runs
    cdef int64_t earlier_runs, changes = 0, distinct = 0, repeated = 0, thrice = 0
    cdef int bits = 64 - leading_zeros(4 * RUN_LENGTH * runs - 1)
    cdef const Chunk *chunk = leaf.chunks
    cdef const uint8_t *items
    memset(seen, 0, 4 << bits)
    for run in range(runs):
        # Evenly spaced runs could all fall on the same phase of a repeating pattern.
        index = spacing * run + murmur_finish(run, 0) % (spacing - RUN_LENGTH + 1)
        while index >= rows_before + chunk.rows:
            rows_before, chunk = rows_before + chunk.rows, chunk + 1
        index, items = chunk.first + index - rows_before, chunk.array.buffers[1]
        stop = min(chunk.first + min(spacing * (run + 1) - rows_before, chunk.rows), index + 64 * RUN_LENGTH)
        count, low, high = 0, INT64_MAX, -INT64_MAX
        while index < stop and count < RUN_LENGTH:
            index += 1
            if not is_valid(chunk.array, index - 1):
                nulls += 1
                continue
            if leaf.layout == TEXT:
                begin = number_at(items, width, index - 1)
                size = max(number_at(items, width, index) - begin, 0)
                value, sampled_bits = hash_bytes(chunk.array.buffers[2] + begin, size), sampled_bits + 8 * size
            elif leaf.layout == BYTES:
                value, sampled_bits = hash_bytes(items + width * (index - 1), width), sampled_bits + 8 * width
            else:
                value = number_at(items, width, index - 1)
            if count:
                delta = <uint64_t>value - <uint64_t>previous
                low, high = min(low, delta), max(high, delta)
            earlier_runs = count_earlier_runs(seen, bits, value, run)
            distinct += earlier_runs == 0
            repeated += earlier_runs == 1
            thrice += earlier_runs == 2
            changes += (count == 0) | (value != previous)
            previous, count = value, count + 1
        if count > 1 and leaf.layout != TEXT and leaf.layout != BYTES:
            sampled_bits += count * (64 - leading_zeros(<uint64_t>high - <uint64_t>low | 1))
        taken += count
    return Sample(taken, <double>taken / max(taken + nulls, 1), changes, distinct, distinct - repeated,
                  repeated - thrice, <double>sampled_bits / max(taken, 1))


cdef double estimate_distinct(Sample sample, double values) noexcept nogil:
    """Estimate the number of distinct values from those that were in one run or in two (the Chao1 estimator)."""
    cdef double unseen = sample.once * sample.once / (2 * sample.twice + 1) + 1
    cdef double further = max(values / max(sample.rows, 1.0) - 1, 0.0)
    return min(sample.distinct - unseen * expm1(-further * sample.once / unseen), values)


cdef inline uint64_t combine_deltas(const uint8_t *items, int64_t width, int64_t rows) noexcept nogil:
    cdef int64_t row, delta
    cdef uint64_t delta_mask = 0
    for row in range(1, rows):
        delta = <uint64_t>number_at(items, width, row) - <uint64_t>number_at(items, width, row - 1)
        delta_mask |= delta ^ delta >> 63
    return delta_mask


cdef int count_delta_bits(const Leaf *leaf) noexcept nogil:
    """Return the bits that the deltas between neighbours need, with nulls left out."""
    cdef int64_t index, row, delta, value, previous = 0, width = leaf.width
    cdef uint64_t delta_mask = 0
    cdef bint has_previous = False, has_no_nulls
    cdef const uint8_t *items
    cdef const Chunk *chunk
    for index in range(leaf.num_chunks):
        chunk = leaf.chunks + index
        items, has_no_nulls = chunk.array.buffers[1] + width * chunk.first, not chunk.array.null_count
        for row in range(min(chunk.rows, 1) if has_no_nulls else chunk.rows):
            if is_valid(chunk.array, chunk.first + row):
                value = number_at(items, width, row)
                delta = <uint64_t>value - <uint64_t>previous if has_previous else 0
                delta_mask |= delta ^ delta >> 63
                previous, has_previous = value, True
        if has_no_nulls and chunk.rows:  # The constants make the compiler write a loop for each width.
            if width == 4:
                delta_mask |= combine_deltas(items, 4, chunk.rows)
            elif width == 8:
                delta_mask |= combine_deltas(items, 8, chunk.rows)
            else:
                delta_mask |= combine_deltas(items, 16, chunk.rows)
            previous = number_at(items, width, chunk.rows - 1)
    return 65 - leading_zeros(delta_mask | 1)


cdef inline bint is_nan(const uint8_t *items, int64_t width, int64_t index) noexcept nogil:
    if width == 4:
        return read32(items + 4 * index) & 0x7FFFFFFFU > 0x7F800000U
    return read64(items + 8 * index) & INT64_MAX > 0x7FF0000000000000ULL


cdef inline int64_t count_nan(const uint8_t *items, int64_t width, int64_t first, int64_t rows) noexcept nogil:
    cdef int64_t row, count = 0
    for row in range(first, first + rows):
        count += is_nan(items, width, row)
    return count


cdef bint holds_nan(const Leaf *leaf) noexcept nogil:
    cdef int64_t index, row, count
    cdef const Chunk *chunk
    cdef const uint8_t *items
    for index in range(leaf.num_chunks):
        chunk = leaf.chunks + index
        items = chunk.array.buffers[1]
        count = (count_nan(items, 4, chunk.first, chunk.rows) if leaf.width == 4
                 else count_nan(items, 8, chunk.first, chunk.rows))
        if not count:
            continue
        for row in range(chunk.first, chunk.first + chunk.rows):  # They may all lie under nulls.
            if is_nan(items, leaf.width, row) and is_valid(chunk.array, row):
                return True
    return False


cdef int check_for_nan(const Leaf *leaf) noexcept nogil:
    """Only plain floats are looked at, so a leaf of any other layout may hold one."""
    return 0 if leaf.layout == FLOAT and not holds_nan(leaf) else MAY_HOLD_NAN


cdef int choose_encoding(const Leaf *leaf, double num_groups, bint is_whole_file, bint may_use_delta,
                         uint32_t *seen) noexcept nogil:
    cdef int64_t index, rows = 0
    cdef double group_rows
    cdef int flags = 0
    cdef const ArrowArray *dictionary = leaf.chunks.array.dictionary
    for index in range(leaf.num_chunks):
        rows += leaf.chunks[index].rows
    group_rows = max(rows / num_groups, 1.0)
    # Each row group stores the whole dictionary.
    cdef double max_entries = group_rows / 8 if num_groups > 1 else max(group_rows, SMALL_GROUP_ROWS) / 2
    if dictionary and dictionary.length > max_entries:
        flags |= HAS_LARGE_DICTIONARY
    if leaf.layout == OTHER or leaf.layout == DICTIONARY:
        return flags | USE_DICTIONARY
    if rows <= RUN_LENGTH:
        return flags
    cdef int64_t resampled_runs, runs = min(max(rows // (16 * RUN_LENGTH), MIN_RUNS), MAX_RUNS, rows // RUN_LENGTH)
    cdef Sample sample = take_sample(leaf, rows, runs, seen)
    if not sample.rows:
        return flags
    cdef bint is_text = leaf.layout == TEXT or leaf.layout == BYTES
    # Every delta in the file must be known.
    may_use_delta &= is_whole_file and leaf.layout == INTEGER and not leaf.is_nested
    cdef double values = max(group_rows * sample.valid_share, 1.0), change_rate = sample.changes / sample.rows
    cdef double entries = estimate_distinct(sample, values)
    if entries > MAX_CACHED_ENTRIES and not (may_use_delta and sample.sampled_bits <= SNAPPY_BITS):
        # A small sample cannot tell twenty thousand values from a million.
        values = min(values, <double>MAX_PAYBACK_ROWS)
        resampled_runs = min(<int64_t>sqrt(rows) // 2, MAX_RESAMPLED_RUNS)
        if resampled_runs >= 2 * runs:
            entries = estimate_distinct(take_sample(leaf, rows, resampled_runs, seen), values)
        else:
            entries = estimate_distinct(sample, values)
    cdef double value_bits = sample.sampled_bits if is_text else 8 * min(leaf.width, 8)
    cdef double entry_bits = min(sample.sampled_bits + SNAPPY_BITS, INFINITY if is_text else value_bits)
    # Snappy spends 3 bytes on a repeat, and on each 64 bytes of it.
    cdef double plain_bits = min(entry_bits, change_rate * (entry_bits + 24) + value_bits * 3 / 64)
    # Only long runs of one index are stored once.
    cdef double dictionary_bits = log2(entries + 1) * min(4 * change_rate, 1.0) + entry_bits * entries / values
    # A dictionary is quick to write and to read; but one that is large, or often added to, must save more.
    dictionary_bits += plain_bits / 5 * (1 if entries > MAX_CACHED_ENTRIES else min(2 * entries / values, 1.0)) - 1
    if may_use_delta and sample.sampled_bits < dictionary_bits and count_delta_bits(leaf) <= MAX_DELTA_BITS:
        return flags | USE_DELTA
    if dictionary_bits < plain_bits:
        return flags | USE_DICTIONARY
    return flags


cdef set_layout(const ArrowSchema *schema, Leaf *leaf):
    """Set a leaf's layout and width from its format in Arrow's C data interface."""
    cdef const char *name = schema.format
    cdef int precision, bits
    leaf.layout, leaf.width = OTHER, 0
    if schema.dictionary:
        if name[0] == b"i" and strchr(b"uUzZ", schema.dictionary.format[0]):
            leaf.layout, leaf.width = DICTIONARY, 4
        return
    if not name[1]:
        if strchr(b"il", name[0]):
            leaf.layout, leaf.width = INTEGER, 4 if name[0] == b"i" else 8
        elif strchr(b"fg", name[0]):
            leaf.layout, leaf.width = FLOAT, 4 if name[0] == b"f" else 8
        elif strchr(b"uzUZ", name[0]):
            leaf.layout, leaf.width = TEXT, 4 if strchr(b"uz", name[0]) else 8
        elif strchr(b"IL", name[0]):  # Unsigned integers.
            leaf.layout, leaf.width = BYTES, 4 if name[0] == b"I" else 8
        elif strchr(b"cCsSe", name[0]):  # Integers of 1 or 2 bytes, and half floats.
            leaf.layout, leaf.width = BYTES, 1 if strchr(b"cC", name[0]) else 2
    elif name[0] == b"d":
        precision, _, bits = [*map(int, (<bytes>name)[2:].split(b",")), 128][:3]
        leaf.layout, leaf.width = INTEGER if precision <= 18 and bits <= 128 else BYTES, bits // 8
    elif name[0] == b"w":
        leaf.layout, leaf.width = BYTES, int((<bytes>name)[2:])
    elif not strncmp(name, b"ts", 2):
        leaf.layout, leaf.width = SECONDS if name[2] == b"s" else INTEGER, 8
    elif not strcmp(name, b"tdD"):
        leaf.layout, leaf.width = INTEGER, 4
    elif name[0] == b"t" and name[1] != b"i":
        leaf.layout, leaf.width = BYTES, 4 if not strcmp(name, b"tts") or not strcmp(name, b"ttm") else 8


cdef int64_t count_leaves(const ArrowSchema *schema) noexcept:
    cdef int64_t index, count = not schema.n_children
    for index in range(schema.n_children):
        count += count_leaves(schema.children[index])
    return count


cdef Leaf *find_leaves(const ArrowSchema *schema, const ArrowArray *array, int64_t first, int64_t rows, int depth,
                       Leaf *leaf) except NULL:
    """Add one batch's rows to each leaf within a column. Return the leaf after those."""
    cdef const char *name = schema.format
    cdef int64_t index, width
    first += array.offset
    if not schema.n_children:
        if not leaf.num_chunks:
            set_layout(schema, leaf)
        leaf.chunks[leaf.num_chunks] = Chunk(array, first, rows)
        leaf.num_chunks, leaf.is_nested = leaf.num_chunks + 1, depth > 1
        return leaf + 1
    if rows and (width := offset_width(schema)):
        first, rows = number_at(array.buffers[1], width, first), number_at(array.buffers[1], width, first + rows)
        rows -= first
    elif name[1] != b"s":
        first, rows = 0, array.children[0].length if rows > 0 else 0
    for index in range(schema.n_children):
        first = min(max(first, 0), array.children[index].length)
        leaf = find_leaves(schema.children[index], array.children[index], first,
                           min(max(rows, 0), array.children[index].length - first), depth + 1, leaf)
    return leaf


def analyze_leaves(list batches not None, int64_t num_groups, bint is_whole_file, bint may_use_delta,
                   bint only_nan=False):
    """Return a byte of `FLAGS` for each leaf of some batches, which will be written as ``num_groups`` row groups.

    With ``only_nan``, no encoding is chosen.
    """
    exported = [batch.__arrow_c_array__() for batch in batches]
    cdef const ArrowSchema *schema = <ArrowSchema *>PyCapsule_GetPointer(exported[0][0], "arrow_schema")
    cdef const ArrowArray *array
    cdef int64_t index, count = count_leaves(schema), num_chunks = len(exported)
    flags = bytearray(count)
    cdef char *leaf_flags = flags
    cdef Leaf *leaves = <Leaf *>calloc(count, sizeof(Leaf) + num_chunks * sizeof(Chunk))
    cdef uint32_t *seen = <uint32_t *>malloc(4 * RUN_LENGTH * MAX_RESAMPLED_RUNS * sizeof(uint32_t))
    try:
        if not leaves or not seen:
            raise MemoryError
        for index in range(count):
            leaves[index].chunks = <Chunk *>(leaves + count) + index * num_chunks
        for _, capsule in exported:
            array = <ArrowArray *>PyCapsule_GetPointer(capsule, "arrow_array")
            find_leaves(schema, array, 0, array.length, 0, leaves)
        with nogil:
            for index in range(count):
                leaf_flags[index] = check_for_nan(leaves + index)
                if not only_nan:
                    leaf_flags[index] |= choose_encoding(leaves + index, max(num_groups, 1), is_whole_file,
                                                         may_use_delta, seen)
    finally:
        free(leaves)
        free(seen)
    return bytes(flags)
