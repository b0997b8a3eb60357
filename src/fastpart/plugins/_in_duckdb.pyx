"""DuckDB's scalar functions, on version 1 of its C API. They take the GIL only where `plugins._native` must help."""

from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t

from fastpart._kernels.keys.arrays cimport Array, Fault, Kind, Layout
from fastpart._kernels.rules.bindings cimport Binding, find, learn, let_go
from fastpart._kernels.core.bits cimport read32, read64
from fastpart._kernels.rules.driver cimport Rule, place_chunks


cdef extern from *:
    """
    /* DuckDB loads a copy of this library, whose module is never set up, so the copy hands over to the real one. */
    __attribute__((visibility("default"))) _Bool fastpart_init_c_api(void *info, void *access) {
        PyGILState_STATE state = PyGILState_Ensure();
        PyObject *module = PyImport_ImportModule("fastpart.plugins._in_duckdb");
        PyObject *done = module ? PyObject_CallMethod(module, "start", "KK", (uint64_t)info, (uint64_t)access) : NULL;
        int is_done = done == Py_True;
        Py_XDECREF(done);
        Py_XDECREF(module);
        PyErr_Clear();
        PyGILState_Release(state);
        return is_done;
    }
    """
    int PyBUF_WRITE

# Indices into DuckDB's table of functions.
cdef enum:
    CONNECT = 3
    DISCONNECT = 6
    CREATE_TYPE = 156
    TYPE_ID = 166
    DECIMAL_PRECISION = 167
    DECIMAL_SCALE = 168
    DESTROY_TYPE = 184
    CHUNK_COLUMNS = 189
    CHUNK_VECTOR = 190
    CHUNK_SIZE = 191
    VECTOR_TYPE = 193
    VECTOR_DATA = 194
    VECTOR_VALIDITY = 195
    MAKE_VALIDITY = 196
    CREATE_FUNCTION = 209
    DESTROY_FUNCTION = 210
    SET_NAME = 211
    SET_VARARGS = 212
    SEE_NULLS = 213
    ADD_PARAMETER = 215
    SET_RETURN_TYPE = 216
    SET_FUNCTION = 218
    REGISTER = 219
    SET_ERROR = 221

cdef enum:
    BOOLEAN = 1
    INTEGER = 4
    BIGINT = 5
    VARCHAR = 17
    BLOB = 18
    DECIMAL = 19
    ANY = 34
    MOST_KEYS = 32

cdef struct Access:
    void (*set_error)(void *, const char *) noexcept nogil
    void **(*get_database)(void *) noexcept nogil
    void **(*get_api)(void *, const char *) noexcept nogil

ctypedef void *(*Make)() noexcept nogil
ctypedef void *(*MakeType)(int) noexcept nogil
ctypedef void *(*Get)(void *) noexcept nogil
ctypedef void *(*GetAt)(void *, uint64_t) noexcept nogil
ctypedef uint64_t (*Count)(void *) noexcept nogil
ctypedef uint8_t (*Small)(void *) noexcept nogil
ctypedef int (*Code)(void *) noexcept nogil
ctypedef int (*Try)(void *, void *) noexcept nogil
ctypedef void (*Do)(void *) noexcept nogil
ctypedef void (*Set)(void *, const void *) noexcept nogil

# A table lives only as long as its database's loading, but the functions in it are those of the process.
cdef void *api[SET_ERROR + 1]


def start(uint64_t info, uint64_t access):
    """Register the functions with the database that is loading the extension. It is for `fastpart_init_c_api`."""
    cdef void **table = (<Access *>access).get_api(<void *>info, "v1.2.0")
    cdef void *connection = NULL
    cdef int slot
    if table == NULL:
        return False
    for slot in range(SET_ERROR + 1):
        api[slot] = table[slot]
    if (<Try>api[CONNECT])((<Access *>access).get_database(<void *>info)[0], &connection):
        return False
    cdef bint is_done = add(connection, "fastpart_integer", INTEGER) and add(connection, "fastpart_bigint", BIGINT)
    (<Do>api[DISCONNECT])(&connection)
    return is_done


cdef void set_type(void *function, int slot, int type_id) noexcept nogil:
    cdef void *kind = (<MakeType>api[CREATE_TYPE])(type_id)
    (<Set>api[slot])(function, kind)
    (<Do>api[DESTROY_TYPE])(&kind)


cdef bint add(void *connection, const char *name, int returns) noexcept nogil:
    cdef void *function = (<Make>api[CREATE_FUNCTION])()
    (<Set>api[SET_NAME])(function, name)
    set_type(function, ADD_PARAMETER, INTEGER)
    set_type(function, SET_VARARGS, ANY)
    set_type(function, SET_RETURN_TYPE, returns)
    (<Do>api[SEE_NULLS])(function)
    (<Set>api[SET_FUNCTION])(function, <void *>place_narrow if returns == INTEGER else <void *>place_wide)
    cdef bint has_failed = (<Try>api[REGISTER])(connection, function)
    (<Do>api[DESTROY_FUNCTION])(&function)
    return not has_failed


cdef void place_narrow(void *info, void *chunk, void *out) noexcept nogil:
    place(info, chunk, out, False)


cdef void place_wide(void *info, void *chunk, void *out) noexcept nogil:
    place(info, chunk, out, True)


cdef struct Call:
    uint8_t spec[5]  # The rule's number, and whether its results are wide.
    uint8_t types[3 * MOST_KEYS]  # Each key's type id, precision and scale.
    const uint8_t *data[MOST_KEYS]
    const uint8_t *validity[MOST_KEYS]
    int count
    uint64_t rows


cdef void place(void *info, void *chunk, void *out, bint is_wide) noexcept nogil:
    cdef Call call
    cdef void *vector = (<GetAt>api[CHUNK_VECTOR])(chunk, 0)
    cdef const uint8_t *numbers = <uint8_t *>(<Get>api[VECTOR_DATA])(vector)
    cdef void *kind
    cdef int at
    call.count, call.rows = (<Count>api[CHUNK_COLUMNS])(chunk) - 1, (<Count>api[CHUNK_SIZE])(chunk)
    if not 0 < call.count <= MOST_KEYS:
        (<Set>api[SET_ERROR])(info, <char *>"a key has 1 to 32 columns")
    if not call.rows or not 0 < call.count <= MOST_KEYS:
        return
    for at in range(5):
        call.spec[at] = numbers[at] if at < 4 else is_wide
    for at in range(call.count):
        vector = (<GetAt>api[CHUNK_VECTOR])(chunk, at + 1)
        kind = (<Get>api[VECTOR_TYPE])(vector)
        call.types[3 * at], call.types[3 * at + 1], call.types[3 * at + 2] = (<Code>api[TYPE_ID])(kind), 0, 0
        if call.types[3 * at] == DECIMAL:
            call.types[3 * at + 1] = (<Small>api[DECIMAL_PRECISION])(kind)
            call.types[3 * at + 2] = (<Small>api[DECIMAL_SCALE])(kind)
        (<Do>api[DESTROY_TYPE])(&kind)
        call.data[at] = <uint8_t *>(<Get>api[VECTOR_DATA])(vector)
        call.validity[at] = <uint8_t *>(<Get>api[VECTOR_VALIDITY])(vector)
    cdef char *ids = <char *>(<Get>api[VECTOR_DATA])(out)
    cdef Binding *binding = find(call.spec, 5, <char *>call.types, 3 * call.count)
    cdef int has_unplaced
    binding = binding if binding != NULL else bind(&call)
    if binding != NULL and binding.rule != NULL and place_natively(binding, &call, ids):
        has_unplaced = binding.has_unplaced
    else:  # Python also writes the message for a refused key.
        has_unplaced = place_in_python(info, &call, ids)
    let_go(binding)
    if has_unplaced > 0:
        mark_nulls(out, <int32_t *>ids, call.rows)


cdef bint place_natively(const Binding *binding, const Call *call, char *ids) noexcept nogil:
    cdef Array arrays[MOST_KEYS]
    cdef const Array *columns[MOST_KEYS]
    cdef int at
    for at in range(call.count):
        arrays[at], columns[at] = binding.blanks[at][0], &arrays[at]
        arrays[at].length, arrays[at].data, arrays[at].validity = call.rows, call.data[at], call.validity[at]
        if arrays[at].kind == Kind.BOOL:
            arrays[at].layout, arrays[at].width, arrays[at].stride = Layout.NUMBERS, 1, 1
        elif arrays[at].layout == Layout.OFFSETS:
            arrays[at].layout = Layout.POINTERS
    return place_chunks(<Rule>binding.rule, columns, call.count, ids, call.rows) == Fault.OK


cdef void mark_nulls(void *out, const int32_t *ids, uint64_t rows) noexcept nogil:
    cdef uint8_t *validity = NULL
    cdef uint64_t row
    for row in range(rows):
        if ids[row] < 0:
            if validity == NULL:
                (<Do>api[MAKE_VALIDITY])(out)
                validity = <uint8_t *>(<Get>api[VECTOR_VALIDITY])(out)
            validity[row >> 3] &= ~(1 << (row & 7))


cdef Binding *bind(const Call *call) noexcept with gil:
    cdef bytes spec = call.spec[:5], types = call.types[:3 * call.count]
    try:
        from fastpart.plugins import _native

        return learn(spec, types, _native.bind(spec, _native.duckdb_fields(types)))
    except Exception:  # `place_in_python` raises the same error, and reports it.
        return NULL


cdef int place_in_python(void *info, const Call *call, char *ids) noexcept with gil:
    """Return whether -1 stands for null; or -1, with the error set."""
    cdef int at
    try:
        from fastpart.plugins import _native

        fields, columns = _native.duckdb_fields(call.types[:3 * call.count]), []
        for at in range(call.count):
            columns.append(copy_column(call, at, fields[at].type))
        room = PyMemoryView_FromMemory(ids, call.rows * (8 if call.spec[4] else 4), PyBUF_WRITE)
        return _native.place(call.spec[:5], fields, columns, room)
    except BaseException as error:
        text = f"{type(error).__name__}: {error}".encode(errors="replace")
        (<Set>api[SET_ERROR])(info, <char *>text)
        return -1


cdef object copy_column(const Call *call, int at, object kind):
    import pyarrow as pa

    cdef const uint8_t *valid = call.validity[at]
    cdef const uint8_t *view
    cdef uint64_t row
    cdef uint32_t size
    if call.types[3 * at] in (VARCHAR, BLOB):
        texts = []
        for row in range(call.rows):
            view = call.data[at] + 16 * row
            if valid != NULL and not valid[row >> 3] >> (row & 7) & 1:
                texts.append(None)
            else:
                size = read32(view)
                texts.append((view + 4 if size <= 12 else <const uint8_t *>read64(view + 8))[:size])
        return pa.array(texts, pa.binary()).view(kind)
    stored = pa.uint8() if call.types[3 * at] == BOOLEAN else kind
    validity = None if valid == NULL else pa.py_buffer(valid[:(call.rows + 7) // 8])
    data = pa.py_buffer(call.data[at][:call.rows * <uint64_t>stored.byte_width])
    return pa.Array.from_buffers(stored, call.rows, [validity, data]).cast(kind)
