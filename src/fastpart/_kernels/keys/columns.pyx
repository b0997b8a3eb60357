"""Describes NumPy and Arrow memory to the kernels, without copying it."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from fastpart._kernels.keys.arrays cimport MAX_DEPTH, Array, Kind, Layout, Sentinel, is_integer
from fastpart._kernels.core.bits cimport read32, read64
from fastpart._kernels.core.arrow_c_data cimport ArrowArray, ArrowSchema

import numpy as np

cnp.import_array()

MAX_NESTING = MAX_DEPTH
KINDS = {
    "boolean": Kind.BOOL, "tinyint": Kind.INT8, "smallint": Kind.INT16, "int": Kind.INT32, "bigint": Kind.INT64,
    "uint8": Kind.UINT8, "uint16": Kind.UINT16, "uint32": Kind.UINT32, "uint64": Kind.UINT64,
    "float": Kind.FLOAT32, "double": Kind.FLOAT64, "decimal": Kind.DECIMAL, "wide decimal": Kind.WIDE_DECIMAL,
    "date": Kind.DATE, "timestamp": Kind.TIMESTAMP, "time": Kind.TIME, "duration": Kind.DURATION,
    "other duration": Kind.OTHER_DURATION, "interval": Kind.INTERVAL, "string": Kind.STRING,
    "binary": Kind.BINARY, "uuid": Kind.UUID, "array": Kind.LIST, "struct": Kind.STRUCT, "void": Kind.VOID,
    "unsupported": Kind.UNSUPPORTED,
}


# Arrow's C stream interface.
cdef struct ArrowArrayStream:
    int (*get_schema)(ArrowArrayStream *, ArrowSchema *) noexcept nogil
    int (*get_next)(ArrowArrayStream *, ArrowArray *) noexcept nogil
    const char *(*get_last_error)(ArrowArrayStream *) noexcept nogil
    void (*release)(ArrowArrayStream *) noexcept nogil
    void *private_data


cdef dict NANOS_PER_TICK = {
    "D": 86_400 * 10**9, "h": 3600 * 10**9, "m": 60 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1
}
# An Arrow format, up to its colon: kind, layout, width, nanoseconds in a tick.
cdef dict FORMATS = {
    b"n": (Kind.VOID, Layout.NOTHING, 0, 0),
    b"b": (Kind.BOOL, Layout.BITS, 0, 0),
    b"c": (Kind.INT8, Layout.NUMBERS, 1, 0),
    b"s": (Kind.INT16, Layout.NUMBERS, 2, 0),
    b"i": (Kind.INT32, Layout.NUMBERS, 4, 0),
    b"l": (Kind.INT64, Layout.NUMBERS, 8, 0),
    b"C": (Kind.UINT8, Layout.NUMBERS, 1, 0),
    b"S": (Kind.UINT16, Layout.NUMBERS, 2, 0),
    b"I": (Kind.UINT32, Layout.NUMBERS, 4, 0),
    b"L": (Kind.UINT64, Layout.NUMBERS, 8, 0),
    b"f": (Kind.FLOAT32, Layout.NUMBERS, 4, 0),
    b"g": (Kind.FLOAT64, Layout.NUMBERS, 8, 0),
    b"d": (Kind.DECIMAL, Layout.NUMBERS, 16, 0),
    b"u": (Kind.STRING, Layout.OFFSETS, 4, 0),
    b"U": (Kind.STRING, Layout.OFFSETS, 8, 0),
    b"vu": (Kind.STRING, Layout.VIEWS, 16, 0),
    b"z": (Kind.BINARY, Layout.OFFSETS, 4, 0),
    b"Z": (Kind.BINARY, Layout.OFFSETS, 8, 0),
    b"vz": (Kind.BINARY, Layout.VIEWS, 16, 0),
    b"w": (Kind.BINARY, Layout.FIXED_SIZE, 0, 0),
    b"tdD": (Kind.DATE, Layout.NUMBERS, 4, 0),
    b"tdm": (Kind.DATE, Layout.NUMBERS, 8, 10**6),
    b"tts": (Kind.TIME, Layout.NUMBERS, 4, 10**9),
    b"ttm": (Kind.TIME, Layout.NUMBERS, 4, 10**6),
    b"ttu": (Kind.TIME, Layout.NUMBERS, 8, 1000),
    b"ttn": (Kind.TIME, Layout.NUMBERS, 8, 1),
    b"tss": (Kind.TIMESTAMP, Layout.NUMBERS, 8, 10**9),
    b"tsm": (Kind.TIMESTAMP, Layout.NUMBERS, 8, 10**6),
    b"tsu": (Kind.TIMESTAMP, Layout.NUMBERS, 8, 1000),
    b"tsn": (Kind.TIMESTAMP, Layout.NUMBERS, 8, 1),
    b"tDs": (Kind.OTHER_DURATION, Layout.NUMBERS, 8, 10**9),
    b"tDm": (Kind.OTHER_DURATION, Layout.NUMBERS, 8, 10**6),
    b"tDu": (Kind.DURATION, Layout.NUMBERS, 8, 1000),
    b"tDn": (Kind.OTHER_DURATION, Layout.NUMBERS, 8, 1),
    b"tiM": (Kind.INT32, Layout.NUMBERS, 4, 0),  # Spark keeps a year-month interval as an int of months.
    b"tin": (Kind.INTERVAL, Layout.FIXED_SIZE, 16, 0),
    b"+l": (Kind.LIST, Layout.OFFSETS, 4, 0),
    b"+L": (Kind.LIST, Layout.OFFSETS, 8, 0),
    b"+vl": (Kind.LIST, Layout.OFFSETS_AND_SIZES, 4, 0),
    b"+vL": (Kind.LIST, Layout.OFFSETS_AND_SIZES, 8, 0),
    b"+w": (Kind.LIST, Layout.FIXED_SIZE, 0, 0),
    b"+s": (Kind.STRUCT, Layout.FIELDS, 0, 0),
    b"+r": (Kind.VOID, Layout.RUN_ENDS, 0, 0),
}
cdef tuple NO_FORMAT = (Kind.UNSUPPORTED, Layout.NOTHING, 0, 0)


cdef class Column:
    """A key column as the kernels see it. It keeps its memory alive.

    ``values`` is the Arrow or NumPy array that it describes, and ``kinds`` has one bit for each kind of value in it.
    """

    cdef void *allocate(self, size_t size) except NULL:
        memory = bytearray(size + 1)
        self.owners.append(memory)
        return <char *>memory

    @property
    def kind(self):
        return self.chunks.kind

    def retype(self, Kind kind):
        """Read the values as ``kind`` from now on, if that takes no copy. Tell whether it does."""
        cdef Py_ssize_t chunk
        for chunk in range(self.num_chunks):
            if not retype(&self.chunks[chunk], kind):
                return False
        self.kinds = 1 << self.chunks.kind
        return True


cdef bint retype(Array *array, Kind kind) noexcept:
    if is_integer(array.kind) and kind in (Kind.INT8, Kind.INT16, Kind.INT32, Kind.INT64):
        array.kind = kind  # Loading checks that each value fits.
        if array.layout == Layout.DICTIONARY or array.layout == Layout.RUN_ENDS:
            return retype(&array.children[array.num_children - 1], kind)
    return array.kind == kind or array.kind == Kind.VOID


cdef Kind integer_kind(int64_t width, bint is_unsigned) noexcept:
    if is_unsigned:
        return Kind.UINT8 if width == 1 else Kind.UINT16 if width == 2 else Kind.UINT32 if width == 4 else Kind.UINT64
    return Kind.INT8 if width == 1 else Kind.INT16 if width == 2 else Kind.INT32 if width == 4 else Kind.INT64


cpdef Column from_numpy(object values, object mask=None, bint nan_is_null=False):
    """Describe a 1-D array of anything but objects. ``mask`` is true where a row is null."""
    cdef cnp.ndarray source = <cnp.ndarray?>values
    if cnp.PyArray_NDIM(source) != 1:
        raise ValueError(f"a key column has one dimension, not {cnp.PyArray_NDIM(source)}")
    cdef Column column = Column.__new__(Column)
    cdef Array *array = &column.only_chunk
    cdef cnp.dtype dtype = source.descr
    cdef char letter = dtype.kind
    column.values, column.mask, column.nan_is_null = values, mask, nan_is_null
    column.chunks, column.num_chunks = array, 1
    column.length = array.length = cnp.PyArray_DIM(source, 0)
    array.data, array.stride = <uint8_t *>cnp.PyArray_DATA(source), cnp.PyArray_STRIDE(source, 0)
    array.width, array.is_swapped = cnp.PyArray_ITEMSIZE(source), cnp.PyArray_ISBYTESWAPPED(source)
    array.kind, array.layout = Kind.UNSUPPORTED, Layout.NUMBERS
    if letter == b"i" or letter == b"u":
        array.is_unsigned = letter == b"u"
        array.kind = integer_kind(array.width, array.is_unsigned)
    elif letter == b"f" and (array.width == 4 or array.width == 8):
        array.kind = Kind.FLOAT32 if array.width == 4 else Kind.FLOAT64
        array.sentinel = Sentinel.NAN_IS_NULL if nan_is_null else Sentinel.NO_SENTINEL
    elif letter == b"b":
        array.kind = Kind.BOOL
    elif letter == b"M" or letter == b"m":
        unit, multiple = np.datetime_data(dtype)
        if multiple == 1 and unit in NANOS_PER_TICK:
            array.sentinel, array.nanos_per_tick = Sentinel.NAT_IS_NULL, NANOS_PER_TICK[unit]
            if letter == b"M":
                array.kind = Kind.DATE if unit == "D" else Kind.TIMESTAMP
            else:
                array.kind = Kind.DURATION if unit == "us" else Kind.OTHER_DURATION
    elif letter == b"U":
        array.kind, array.layout = Kind.STRING, Layout.PADDED_UCS4
    elif letter == b"T":
        array.kind, array.layout, array.string_dtype = Kind.STRING, Layout.NUMPY_STRINGS, <void *>dtype
    elif letter == b"S":
        array.kind, array.layout = Kind.BINARY, Layout.PADDED_BYTES
    elif letter == b"V" and dtype.type is np.void and dtype.names is None:
        array.kind, array.layout = Kind.BINARY, Layout.FIXED_SIZE
    if mask is not None:
        if (<cnp.ndarray?>mask).dtype != bool or mask.shape != values.shape:
            raise ValueError("a mask must have one boolean for each row")
        array.mask, array.mask_stride = <uint8_t *>cnp.PyArray_DATA(mask), cnp.PyArray_STRIDE(mask, 0)
    column.kinds = 1 << array.kind
    return column


cdef bytes extension_name(const char *metadata):
    """Find the extension's name in a count and then that many keys and values, each after its length."""
    cdef const char *at = metadata + 4
    cdef int32_t length
    cdef list texts = []
    for _ in range(2 * <int32_t>read32(metadata)):
        length = read32(at)
        texts.append(at[4:4 + length])
        at += 4 + length
    return dict(zip(texts[::2], texts[1::2])).get(b"ARROW:extension:name")


cdef int describe_type(Column column, const ArrowSchema *schema, Array *array, int depth) except -1:
    if depth > MAX_DEPTH:
        raise ValueError(f"a key may be nested at most {MAX_DEPTH} levels deep")
    cdef const ArrowSchema *inner
    cdef int child
    head, _, parameters = (<bytes>schema.format).partition(b":")
    array.kind, array.layout, array.width, array.nanos_per_tick = <tuple>FORMATS.get(head, NO_FORMAT)
    array.is_unsigned = array.kind in (Kind.UINT8, Kind.UINT16, Kind.UINT32, Kind.UINT64)
    if array.kind == Kind.DECIMAL:
        array.precision, array.scale, bits = [*map(int, parameters.split(b",")), 128][:3]
        array.width = bits // 8
        if not 0 <= array.scale <= array.precision:
            array.kind = Kind.UNSUPPORTED
        elif array.precision > 38:
            array.kind, array.layout = Kind.WIDE_DECIMAL, Layout.FIXED_SIZE
    elif array.layout == Layout.FIXED_SIZE and parameters:
        array.width = int(parameters)
    array.stride = array.width

    extension = None if schema.metadata == NULL else extension_name(schema.metadata)
    if extension == b"arrow.uuid" and array.kind == Kind.BINARY and array.width == array.stride == 16:
        array.kind = Kind.UUID if array.layout == Layout.FIXED_SIZE else Kind.UNSUPPORTED
    elif extension is not None and extension != b"arrow.json":
        array.kind = Kind.UNSUPPORTED  # What its storage means is not known.
    if array.kind == Kind.UNSUPPORTED:
        array.layout = Layout.NOTHING
    elif schema.dictionary != NULL:
        array.layout, array.num_children = Layout.DICTIONARY, 1
    else:
        array.num_children = schema.n_children

    if array.num_children:
        array.children = <Array *>column.allocate(array.num_children * sizeof(Array))
    for child in range(array.num_children):
        inner = schema.dictionary if array.layout == Layout.DICTIONARY else schema.children[child]
        describe_type(column, inner, &array.children[child], depth + 1)
    if array.layout == Layout.DICTIONARY or array.layout == Layout.RUN_ENDS:
        array.kind = array.children[array.num_children - 1].kind
    return 0


cdef uint32_t kinds_in(const Array *array) noexcept:
    cdef uint32_t kinds = 1 << array.kind
    cdef int child
    for child in range(array.layout == Layout.RUN_ENDS, array.num_children):
        kinds |= kinds_in(&array.children[child])
    return kinds


cdef size_t count_nodes(const Array *array) noexcept nogil:
    cdef size_t nodes = 1
    cdef int child
    for child in range(array.num_children):
        nodes += count_nodes(&array.children[child])
    return nodes


cdef int describe_buffers(const Array *blank, const ArrowArray *source, Array *array, Array **spare) noexcept nogil:
    """Make ``array`` a copy of ``blank``, which has only a type, that points to the buffers of ``source``.

    Its children are taken from ``spare``, which needs room for all but one of `count_nodes`.
    """
    cdef Layout layout = blank.layout
    cdef const uint8_t *last
    cdef int child
    array[0] = blank[0]
    array.length, array.offset = source.length, source.offset
    if layout == Layout.NOTHING:
        return 0
    if array.num_children:
        array.children = spare[0]
        spare[0] += array.num_children
    for child in range(array.num_children):
        describe_buffers(
            &blank.children[child],
            source.dictionary if layout == Layout.DICTIONARY else source.children[child],
            &array.children[child],
            spare,
        )
    if layout == Layout.RUN_ENDS or source.length == 0:
        return 0
    if source.null_count:
        array.validity = source.buffers[0]
    if array.kind == Kind.LIST and layout != Layout.DICTIONARY:
        array.limit = array.children.length
        if layout != Layout.FIXED_SIZE:
            array.offsets, array.sizes = source.buffers[1], source.buffers[source.n_buffers - 1]
    elif layout == Layout.OFFSETS:
        array.offsets, array.data = source.buffers[1], source.buffers[2]
        last = array.offsets + (array.offset + array.length) * array.width
        array.limit = <int32_t>read32(last) if array.width == 4 else <int64_t>read64(last)
    elif layout != Layout.FIELDS:
        array.data = source.buffers[1]
        if layout == Layout.VIEWS:
            array.view_buffers, array.limit = source.buffers + 2, source.n_buffers - 3
            array.sizes = source.buffers[source.n_buffers - 1]
    return 0


@cython.internal
cdef class Chunks:
    """Holds what a stream has handed over."""

    cdef ArrowSchema schema
    cdef ArrowArray *arrays
    cdef Py_ssize_t count

    def __dealloc__(self):
        for chunk in range(self.count):
            self.arrays[chunk].release(&self.arrays[chunk])
        free(self.arrays)
        if self.schema.release != NULL:
            self.schema.release(&self.schema)


cdef Chunks read_chunks(object values, Py_ssize_t count):
    capsule = values.__arrow_c_stream__()
    cdef ArrowArrayStream *stream = <ArrowArrayStream *>PyCapsule_GetPointer(capsule, "arrow_array_stream")
    cdef Chunks chunks = Chunks.__new__(Chunks)
    chunks.arrays = <ArrowArray *>calloc(count + 1, sizeof(ArrowArray))
    if chunks.arrays == NULL:
        raise MemoryError
    cdef int failed = stream.get_schema(stream, &chunks.schema)
    while not failed and chunks.count < count:
        failed = stream.get_next(stream, &chunks.arrays[chunks.count])
        if failed or chunks.arrays[chunks.count].release == NULL:
            break
        chunks.count += 1
    if failed or chunks.count < count:
        raise ValueError("pyarrow could not export the column")
    return chunks


def from_arrow(values, bint is_chunked):
    """Describe a pyarrow array or chunked array whose ``validate`` has passed.

    That covers the sizes of its buffers, which the C data interface does not carry.
    """
    cdef Column column = Column.__new__(Column)
    cdef const ArrowSchema *schema
    cdef const ArrowArray *arrays
    cdef Chunks chunks
    cdef Py_ssize_t chunk, count = 1
    cdef Array blank
    column.values, column.chunks = values, &column.only_chunk
    if is_chunked:
        owner = chunks = read_chunks(values, values.num_chunks)
        schema, arrays, count = &chunks.schema, chunks.arrays, chunks.count
    else:
        owner = values.__arrow_c_array__()
        schema = <ArrowSchema *>PyCapsule_GetPointer(owner[0], "arrow_schema")
        arrays = <ArrowArray *>PyCapsule_GetPointer(owner[1], "arrow_array")
    column.owners = [owner]
    memset(&blank, 0, sizeof(Array))
    describe_type(column, schema, &blank, 0)
    column.kinds, column.only_chunk, column.num_chunks = kinds_in(&blank), blank, max(count, 1)
    if count > 1:
        column.chunks = <Array *>column.allocate(count * sizeof(Array))
    cdef Array *spare = NULL
    if blank.num_children:
        spare = <Array *>column.allocate(count * count_nodes(&blank) * sizeof(Array))
    for chunk in range(count):
        describe_buffers(&blank, &arrays[chunk], &column.chunks[chunk], &spare)
        column.length += arrays[chunk].length
    return column
