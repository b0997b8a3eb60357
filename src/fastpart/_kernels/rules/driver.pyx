"""The driver that every scheme shares: it walks key columns block by block, on one thread or on many.

Several key columns reach a rule as the fields of one struct. Each system hashes those two alike.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memset

from fastpart._kernels.keys.arrays cimport BLOCK_ROWS, Array, Context, Fault, Kind, Layout, Rows
from fastpart._kernels.keys.blocks cimport Block, load, word
from fastpart._kernels.keys.columns cimport Column, from_numpy, retype
from fastpart._kernels.keys.objects cimport read_one

from fastpart._kernels.keys.objects import from_objects
from fastpart._runtime.threads import run_ranges
from fastpart.errors import KernelRefusalError

cnp.import_array()

cdef enum:
    MIN_ROWS_PER_THREAD = 25_000  # Below this, waking a thread costs more than it saves.
    MIN_NUMBERS_PER_THREAD = 100_000  # The same limit for one column of numbers, which is quicker to place.
    MIN_ROWS_WITHOUT_GIL = 2000  # Getting the GIL back can take milliseconds in a busy process.
    MAX_QUICK_FIELDS = 8

cdef dict FAULT_NAMES = {
    Fault.BAD_TYPE: "type", Fault.BAD_SHAPE: "shape", Fault.DAMAGED: "damaged", Fault.LOSSY: "lossy",
    Fault.TOO_FINE: "too fine", Fault.TOO_FAR: "too far", Fault.PART_OF_DAY: "part of day",
    Fault.BAD_TEXT: "bad text", Fault.NAN_KEY: "nan", Fault.NULL_KEY: "null", Fault.OUT_OF_RANGE: "out of range",
}


cdef struct Cursor:
    const Array *chunk
    int64_t row


cdef struct Memo:
    # The results for each entry of a dictionary, and then for null.
    const Array *entries
    int64_t rows_seen
    void *results
    bint failed
    bint has_null


cdef inline Array struct_of(Array *fields, int num_fields, int64_t length) noexcept nogil:
    cdef Array key
    memset(&key, 0, sizeof(Array))
    key.kind, key.layout, key.length = Kind.STRUCT, Layout.FIELDS, length
    key.children, key.num_children = fields, num_fields
    return key


cdef bint look_up(const Block *indices, const Memo *memo, word *out) noexcept nogil:
    cdef const uint64_t *entries = <const uint64_t *>indices.values
    cdef const word *results = <const word *>memo.results
    cdef const uint8_t *valid = indices.valid
    cdef uint64_t entry, size = memo.entries.length
    cdef Py_ssize_t row
    if valid != NULL and not memo.has_null:
        return False
    for row in range(indices.count):
        entry = entries[row] if valid == NULL else entries[row] & -<uint64_t>valid[row]
        if entry >= size:
            return False
        out[row] = results[entry if valid == NULL else entry | (size & (<uint64_t>valid[row] - 1))]
    return True


cdef void meet_dictionary(Rule rule, Context *context, Memo *memo, const Array *entries, int64_t count) noexcept nogil:
    """Place each entry once, as soon as enough rows have used the dictionary to pay for that."""
    cdef size_t width = 8 if rule.is_wide else 4
    cdef Rows rows = Rows(0, 0, NULL, NULL)
    cdef Array null
    if memo.entries == NULL or memcmp(memo.entries, entries, sizeof(Array)):
        free(memo.results)
        memo[0] = Memo(entries, 0, NULL, False, False)
    memo.rows_seen += count
    if memo.results != NULL or memo.failed or memo.rows_seen < entries.length + entries.length // 2 + 2:
        return
    memo.results = malloc((entries.length + 1) * width)
    memo.failed = memo.results == NULL
    while rows.start < entries.length and not memo.failed:  # A refused entry matters only if a row uses it.
        rows.count = min(<int64_t>BLOCK_ROWS, entries.length - rows.start)
        memo.failed = rule.place(context, entries, &rows, <char *>memo.results + rows.start * width) != Fault.OK
        rows.start += rows.count
    if not memo.failed:
        null, rows = struct_of(NULL, 0, 0), Rows(1, 0, NULL, NULL)
        memo.has_null = rule.place(context, &null, &rows, <char *>memo.results + entries.length * width) == Fault.OK


cdef bint recall(Rule rule, Context *context, const Memo *memo, Array key, const Rows *rows, void *out) noexcept nogil:
    cdef Block indices
    key.kind, key.layout = Kind.INT64, Layout.NUMBERS
    if load(context, &key, rows, &indices):
        return False
    return look_up(&indices, memo, <uint64_t *>out) if rule.is_wide else look_up(&indices, memo, <uint32_t *>out)


cdef Fault place_rows(
    Rule rule, Context *context, Memo *memo, const Array *key, char *out, int64_t *done
) noexcept nogil:
    """Place all of ``key``, adding to ``done`` the rows before any fault."""
    cdef size_t width = 8 if rule.is_wide else 4
    cdef Rows rows = Rows(0, 0, NULL, NULL)
    cdef int64_t step = BLOCK_ROWS
    cdef bint remembered = False
    cdef Fault fault = Fault.OK, found
    cdef char *results
    if key.layout == Layout.DICTIONARY and not rule.keeps_output:
        meet_dictionary(rule, context, memo, key.children, key.length)
        remembered = memo.results != NULL and not memo.failed
    while rows.start < key.length:
        rows.count = min(step, key.length - rows.start)
        results = out + done[0] * width
        if not (remembered and recall(rule, context, memo, key[0], &rows, results)):
            found = rule.place(context, key, &rows, results)
            if found:
                if step == 1:
                    return found
                # Kernels only say that a block is bad, which lets them vectorise. Find the row one by one.
                fault, step = found, 1
                continue
        rows.start += rows.count
        done[0] += rows.count
    return fault


cdef Fault walk(
    Rule rule, Context *context, Cursor *cursors, Array *fields, int num_fields, char *out, int64_t *done, int64_t stop
) noexcept nogil:
    """Place rows from ``done`` to ``stop``, in runs within which no column changes chunk."""
    cdef Memo memo = Memo(NULL, 0, NULL, False, False)
    cdef Fault fault = Fault.OK
    cdef Cursor *cursor
    cdef Array key
    cdef int64_t count
    cdef int field
    while done[0] < stop and not fault:
        count = stop - done[0]
        for field in range(num_fields):
            cursor = &cursors[field]
            while cursor.row >= cursor.chunk.length:
                cursor.row -= cursor.chunk.length
                cursor.chunk += 1
            count = min(count, cursor.chunk.length - cursor.row)
        for field in range(num_fields):
            fields[field] = cursors[field].chunk[0]
            fields[field].offset += cursors[field].row
            fields[field].length, fields[field].key_number = count, field + 1
            cursors[field].row += count
        key = fields[0] if num_fields == 1 else struct_of(fields, num_fields, count)
        fault = place_rows(rule, context, &memo, &key, out, done)
    free(memo.results)
    return fault


cdef Fault place_chunks(Rule rule, const Array **columns, int num_fields, char *out, int64_t length) noexcept nogil:
    """Place columns of chunks, whose types have passed `Rule.check`, on a thread of Polars or DuckDB."""
    cdef Context context = Context(1, NULL, 0)
    cdef Array *fields = <Array *>calloc(num_fields, sizeof(Array) + sizeof(Cursor))
    cdef int64_t done = 0
    cdef int field
    if fields == NULL:
        return Fault.NO_MEMORY
    cdef Cursor *cursors = <Cursor *>(fields + num_fields)
    for field in range(num_fields):
        cursors[field].chunk = columns[field]
    cdef Fault fault = walk(rule, &context, cursors, fields, num_fields, out, &done, length)
    free(fields)
    free(context.text)
    return fault


cdef int run(Rule rule, list columns, char *out, int64_t start, int64_t stop) except -1:
    cdef int field, num_fields = len(columns)
    cdef Context context = Context(1, NULL, 0)
    cdef Array *fields = <Array *>calloc(num_fields, sizeof(Array) + sizeof(Cursor))
    cdef Fault fault
    if fields == NULL:
        raise MemoryError
    cdef Cursor *cursors = <Cursor *>(fields + num_fields)
    for field in range(num_fields):
        cursors[field] = Cursor((<Column>columns[field]).chunks, start)
    if stop - start < MIN_ROWS_WITHOUT_GIL:
        fault = walk(rule, &context, cursors, fields, num_fields, out, &start, stop)
    else:
        with nogil:
            fault = walk(rule, &context, cursors, fields, num_fields, out, &start, stop)
    free(fields)
    free(context.text)
    if fault == Fault.NO_MEMORY:
        raise MemoryError
    if fault:
        raise KernelRefusalError(FAULT_NAMES[fault], context.key_number - 1, start)
    return 0


cdef int run_threaded(Rule rule, list columns, object out, int64_t length, int64_t min_rows) except -1:
    def run_range(start, stop):
        run(rule, columns, <char *>cnp.PyArray_DATA(out), start, stop)

    run_ranges(run_range, length, min_rows)
    return 0


cdef bint overlaps(const Array *array, const uint8_t *start, const uint8_t *stop) noexcept:
    cdef const uint8_t *first
    cdef const uint8_t *last
    cdef int child
    if array.length and array.data != NULL and array.layout not in (Layout.OFFSETS, Layout.BITS):
        first = array.data + array.offset * array.stride
        last = first + (array.length - 1) * array.stride
        if min(first, last) < stop and start < max(first, last) + array.width:
            return True
    for child in range(array.num_children):
        if overlaps(&array.children[child], start, stop):
            return True
    return False


cdef int check_out(object out, int type_number, list columns, int64_t length) except -1:
    cdef Column column
    cdef Py_ssize_t chunk
    dtype = cnp.PyArray_DescrFromType(type_number)
    if not cnp.PyArray_Check(out) or out.dtype != dtype:
        raise TypeError(f"out must be a NumPy array of {dtype}, got {getattr(out, 'dtype', type(out).__name__)}")
    if out.shape != (length,):
        raise ValueError(f"out must have shape ({length},), one slot for each row, got {out.shape}")
    if not cnp.PyArray_ISCARRAY(out):
        raise ValueError("out must be writable, contiguous and aligned")
    cdef const uint8_t *start = <uint8_t *>cnp.PyArray_DATA(out)
    for column in columns:
        for chunk in range(column.num_chunks):
            if overlaps(&column.chunks[chunk], start, start + cnp.PyArray_NBYTES(out)):
                raise ValueError("out must not share memory with the keys")
    return 0


cdef class Rule:
    """Turns each key into one number. A scheme's kernel is a subclass that overrides ``place``."""

    def __cinit__(self):
        self.max_columns = 2**31 - 1

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil:
        return Fault.BAD_TYPE

    def check(self, list columns):
        """Return the number of rows, or raise `KernelRefusalError` if the columns as such do not suit the rule."""
        cdef Py_ssize_t at
        cdef Column column
        if not 1 <= len(columns) <= self.max_columns:
            raise KernelRefusalError("shape", 0, 0)
        for at in range(len(columns)):
            column = <Column?>columns[at]
            if column.kinds & ~self.accepted:
                raise KernelRefusalError("type", at, 0)
            if column.length != (<Column>columns[0]).length:
                raise KernelRefusalError("length", at, 0)
        return column.length

    def apply(self, list columns, out=None):
        """Return one number for each row of the columns, or raise `KernelRefusalError`."""
        cdef cnp.npy_intp length = self.check(columns)
        cdef int type_number = cnp.NPY_INT64 if self.is_wide else cnp.NPY_INT32
        if out is None:
            out = cnp.PyArray_EMPTY(1, &length, type_number, 0)
        else:
            check_out(out, type_number, columns, length)
        cdef bint is_numbers = len(columns) == 1 and (<Column>columns[0]).chunks.kind < Kind.DECIMAL
        cdef int64_t min_rows = <int64_t>MIN_NUMBERS_PER_THREAD if is_numbers else <int64_t>MIN_ROWS_PER_THREAD
        if length < 2 * min_rows or self.keeps_output:
            run(self, columns, <char *>cnp.PyArray_DATA(out), 0, length)
        else:
            run_threaded(self, columns, out, length, min_rows)
        return out

    def apply_to_range(self, list columns, int64_t start, int64_t stop, out):
        """Do as `apply` for some rows only, on this thread. ``out`` has a slot for every row."""
        cdef int64_t length = self.check(columns)
        if not 0 <= start <= stop <= length:
            raise ValueError(f"rows {start} to {stop} are not among {length}")
        check_out(out, cnp.NPY_INT64 if self.is_wide else cnp.NPY_INT32, columns, length)
        run(self, columns, <char *>cnp.PyArray_DATA(out), start, stop)

    def apply_to_one(self, key, tuple kinds=None):
        """Return the number for a plain value or a short tuple of them, read as ``kinds`` if those are given.

        Return None for anything else, and on any fault: `apply` knows those cases, and what to say about them.
        """
        cdef Array fields[MAX_QUICK_FIELDS]
        cdef int64_t numbers[MAX_QUICK_FIELDS]
        cdef bint is_tuple = isinstance(key, tuple)
        cdef Py_ssize_t field, count = len(<tuple>key) if is_tuple else 1
        if not 1 <= count <= min(<Py_ssize_t>MAX_QUICK_FIELDS, self.max_columns):
            return None
        if kinds is not None and len(kinds) != count:
            return None
        for field in range(count):
            if not read_one((<tuple>key)[field] if is_tuple else key, &fields[field], &numbers[field]):
                return None
            if kinds is not None and not retype(&fields[field], kinds[field]):
                return None
            if not self.accepted >> fields[field].kind & 1:
                return None
        cdef Array whole = fields[0]
        if count > 1 or (is_tuple and self.one_tuple_differs):
            whole = struct_of(fields, count, 1)
        cdef Context context = Context(1, NULL, 0)
        cdef Rows rows = Rows(1, 0, NULL, NULL)
        cdef int64_t result = 0
        cdef Fault fault = self.place(&context, &whole, &rows, &result)
        free(context.text)
        return None if fault else result if self.is_wide else <int>result

    @property
    def hashes_one_tuple(self):
        return self.one_tuple_differs

    @property
    def gives_int64(self):
        return self.is_wide


def read_plain(tuple sources):
    """Describe plain NumPy arrays and lists at the least cost, or return None if there is anything else."""
    cdef list columns = []
    for source in sources:
        if cnp.PyArray_CheckExact(source) and cnp.PyArray_NDIM(source) == 1:
            column = from_numpy(source)
        elif type(source) is list:
            column = from_objects(source)
        else:
            return None
        if column is None or (<Column>column).chunks.kind == Kind.UNSUPPORTED:
            return None
        columns.append(column)
    return columns


def check_output(out, list columns):
    """Raise unless ``out`` can take an int32 for each row of the columns."""
    check_out(out, cnp.NPY_INT32, columns, (<Column?>columns[0]).length)
