"""How the kernels see a column: the logical kind of its values, apart from the layout of its bytes."""

from libc.stdint cimport int64_t, uint8_t


cdef enum:
    BLOCK_ROWS = 1024  # A block and its hashes stay in the L1 cache.
    MAX_DEPTH = 32  # Each level of nesting keeps a block on the stack.


cdef enum Kind:
    # In a block, these are int32 values ...
    BOOL
    INT8
    INT16
    INT32
    UINT8
    UINT16
    DATE
    FLOAT32
    # ... these int64 values ...
    INT64
    UINT32
    UINT64
    FLOAT64
    TIMESTAMP
    TIME
    DURATION
    OTHER_DURATION  # Not in microseconds.
    # ... this an int128 ...
    DECIMAL
    # ... and these a pointer and a length.
    STRING
    BINARY
    UUID
    INTERVAL
    WIDE_DECIMAL  # Over 38 digits.
    LIST
    STRUCT
    VOID  # All null.
    UNSUPPORTED


cdef enum Layout:
    NOTHING
    NUMBERS
    BITS
    FIXED_SIZE  # Bytes or list elements, as are the next two.
    OFFSETS
    OFFSETS_AND_SIZES
    VIEWS
    POINTERS  # DuckDB's views, which hold a long string's address.
    PADDED_BYTES
    PADDED_UCS4
    NUMPY_STRINGS
    FIELDS
    DICTIONARY
    RUN_ENDS


cdef enum Sentinel:
    NO_SENTINEL
    NAN_IS_NULL
    NAT_IS_NULL


cdef enum Fault:
    OK
    BAD_TYPE
    BAD_SHAPE
    DAMAGED
    NO_MEMORY
    LOSSY
    TOO_FINE
    TOO_FAR
    PART_OF_DAY
    BAD_TEXT
    NAN_KEY
    NULL_KEY
    OUT_OF_RANGE


cdef struct Array:
    # One chunk of a column. Row i lies at position offset + i of each buffer.
    Kind kind
    Layout layout
    int64_t length
    int64_t offset
    const uint8_t *validity  # Arrow's bitmap.
    const uint8_t *mask  # NumPy's bytes, true for null.
    int64_t mask_stride
    Sentinel sentinel
    const uint8_t *data
    int64_t stride
    int64_t width  # Of one number, offset or fixed-size value.
    bint is_unsigned
    bint is_swapped
    int precision
    int scale
    int64_t nanos_per_tick
    const uint8_t *offsets
    const uint8_t *sizes
    int64_t limit  # The greatest valid offset, or the number of view buffers.
    const uint8_t **view_buffers
    void *string_dtype
    int num_children
    Array *children  # Fields, list elements, a dictionary's entries, or run ends and then values.
    int key_number  # From 1, on each of several key columns.


cdef struct Rows:
    # Up to BLOCK_ROWS rows of an array: those in picks, or else those from start on.
    int count
    int64_t start
    const int64_t *picks
    const uint8_t *valid  # 0 under a null parent; NULL if there is none.


cdef struct Context:
    # What one thread keeps while it walks its rows.
    int key_number  # The key column read last, which a fault is then about.
    uint8_t *text  # Strings that had to be copied or transcoded.
    int64_t text_capacity


cdef inline bint is_integer(Kind kind) noexcept nogil:
    return kind in (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)


cdef inline bint holds_int32(Kind kind) noexcept nogil:
    return kind <= FLOAT32


cdef inline bint holds_int64(Kind kind) noexcept nogil:
    return INT64 <= kind <= OTHER_DURATION
