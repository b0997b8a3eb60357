"""The library that Polars loads for `.fastpart.assign`. It takes the GIL only where `plugins._native` must help."""

from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset, strcmp, strlen

from fastpart._kernels.keys.arrays cimport Array, Fault
from fastpart._kernels.rules.bindings cimport Binding, find, learn, let_go
from fastpart._kernels.core.bits cimport read64
from fastpart._kernels.keys.columns cimport count_nodes, describe_buffers
from fastpart._kernels.core.arrow_c_data cimport ArrowArray, ArrowSchema
from fastpart._kernels.rules.driver cimport Rule, place_chunks
from fastpart.plugins._id_memory cimport allocate_block, pthread_key_create, pthread_key_t, release_block, release_slab
from fastpart.plugins._id_validity cimport copy_validity, find_first_null, mark_nulls, may_hold_nulls


cdef extern from *:
    """
    static _Thread_local char last_error[2048];
    static int is_imported;
    /* A plan from another process opens this library without importing it. */
    static int import_self(void) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_XDECREF(PyImport_ImportModule("fastpart.plugins._in_polars"));
        PyErr_Clear();
        PyGILState_Release(state);
        if (!is_imported) strcpy(last_error, "this plan was made with another installation of fastpart");
        return is_imported;
    }
    """
    char last_error[2048]
    bint is_imported
    bint import_self() nogil
    int PyBUF_WRITE

cdef enum:
    MOST_TYPE_BYTES = 1024
    # Polars runs an eager query's column as one call on one thread, so a long one goes to the threaded `assign`.
    THREADED_ROWS = 400_000
    NULLABLE = 2

cdef struct Series:
    ArrowSchema *schema
    ArrowArray **chunks
    size_t num_chunks
    void (*release)(Series *) noexcept nogil
    void *private_data

cdef struct Result:
    # Polars copies the array out, and releases this at once.
    ArrowSchema schema
    ArrowArray array
    ArrowArray *chunk

cdef struct Ids:
    const uint8_t *buffers[2]
    int64_t padding[6]  # The ids follow, and after them their validity.

cdef pthread_key_t slab_key  # Finds each thread's slab; see `_id_memory.pxd`.
if pthread_key_create(&slab_key, release_slab) != 0:
    raise MemoryError("the process has no thread-local keys left")

is_imported = True


cdef public uint32_t _polars_plugin_get_version() noexcept nogil:
    return 1


cdef public char *_polars_plugin_get_last_error_message() noexcept nogil:
    return last_error


cdef void fail(const char *text) noexcept nogil:
    cdef size_t size = min(strlen(text), sizeof(last_error) - 1)
    while size and text[size] & 0xC0 == 0x80:  # Polars needs whole characters.
        size -= 1
    memcpy(last_error, text, size)
    last_error[size] = 0


cdef void release_schema(ArrowSchema *schema) noexcept nogil:
    free(schema.private_data)
    schema.release = NULL


cdef void describe_ids(ArrowSchema *schema, const char *name) noexcept nogil:
    memset(schema, 0, sizeof(ArrowSchema))
    schema.format, schema.name, schema.flags, schema.release = "i", "", NULLABLE, release_schema
    schema.private_data = NULL if name == NULL else malloc(strlen(name) + 1)
    if schema.private_data != NULL:
        schema.name = <char *>memcpy(schema.private_data, name, strlen(name) + 1)


cdef public void _polars_plugin_field_place(
    ArrowSchema *fields, size_t count, ArrowSchema *out, const uint8_t *spec, size_t spec_size
) noexcept nogil:
    describe_ids(out, fields.name if count else NULL)


cdef void release_array(ArrowArray *array) noexcept nogil:
    release_block(array.private_data)
    array.release = NULL


cdef void release_result(Series *series) noexcept nogil:
    release_schema(series.schema)
    free(series.private_data)
    series.release = NULL


cdef bint spell(const ArrowSchema *schema, char *text, size_t *size) noexcept nogil:
    """Append a type, with the names that ``types=`` may go by. Tell whether it fits, and is no extension type."""
    cdef const char *name = <const char *>b"" if schema.name == NULL else schema.name
    cdef size_t format_size = strlen(schema.format) + 1, name_size = strlen(name) + 1
    cdef int64_t child
    if size[0] + format_size + name_size + 2 > MOST_TYPE_BYTES or schema.n_children > 127 or is_extension(schema):
        return False
    memcpy(text + size[0], schema.format, format_size)
    memcpy(text + size[0] + format_size, name, name_size)
    size[0] += format_size + name_size + 2
    text[size[0] - 2], text[size[0] - 1] = schema.n_children, 1 + (schema.dictionary != NULL)
    for child in range(schema.n_children):
        if not spell(schema.children[child], text, size):
            return False
    return schema.dictionary == NULL or spell(schema.dictionary, text, size)


cdef bint is_extension(const ArrowSchema *schema) noexcept nogil:
    """Of Polars' own metadata, only a categorical's leaves the values as they are. Objects come as bare addresses."""
    return (schema.metadata != NULL and schema.dictionary == NULL) or not strcmp(schema.format, "w:8")


cdef int64_t length_of(const Series *series) noexcept nogil:
    cdef int64_t length = 0
    cdef size_t chunk
    for chunk in range(series.num_chunks):
        length += series.chunks[chunk].length
    return length


cdef bint place_natively(
    const Binding *binding, const Series *inputs, size_t count, int32_t *ids, int64_t length
) noexcept nogil:
    cdef size_t at, chunk, nodes = 0
    for at in range(count):
        nodes += inputs[at].num_chunks * count_nodes(binding.blanks[at])
    cdef Array *arrays = <Array *>malloc(nodes * sizeof(Array) + count * sizeof(void *))
    if arrays == NULL:
        return False
    cdef const Array **columns = <const Array **>(arrays + nodes)
    cdef Array *spare = arrays
    cdef Array *own
    for at in range(count):
        columns[at] = own = spare
        spare += inputs[at].num_chunks
        for chunk in range(inputs[at].num_chunks):
            describe_buffers(binding.blanks[at], inputs[at].chunks[chunk], own + chunk, &spare)
    cdef Fault fault = place_chunks(<Rule>binding.rule, columns, count, <char *>ids, length)
    free(arrays)
    return fault == Fault.OK


cdef void keep_schema(ArrowSchema *schema) noexcept nogil:
    schema.release = NULL


cdef list fields_of(Series *inputs, size_t count):
    import pyarrow as pa

    cdef ArrowSchema lent
    cdef size_t at
    fields = []
    for at in range(count):
        lent = inputs[at].schema[0]
        lent.release = keep_schema
        fields.append(pa.Field._import_from_c(<size_t>&lent))
    return fields


cdef list objects_at(addresses):
    cdef bytes address
    return [None if address is None else <object><void *>read64(<char *>address) for address in addresses.to_pylist()]


cdef Binding *bind(
    Series *inputs, size_t count, const uint8_t *spec, size_t spec_size, const char *types, size_t size
) noexcept with gil:
    try:
        from fastpart.plugins import _native

        return learn(spec[:spec_size], types[:size], _native.bind(spec[:spec_size], fields_of(inputs, count)))
    except Exception:  # `place_in_python` raises the same error, and reports it.
        return NULL


cdef int place_in_python(
    Series *inputs, size_t count, const uint8_t *spec, size_t spec_size, int32_t *ids, int64_t length
) noexcept with gil:
    """Return whether -1 stands for null; or -1, with the error set."""
    cdef size_t at, chunk
    try:
        import pyarrow as pa

        from fastpart.plugins import _native

        fields, columns = fields_of(inputs, count), []
        for at in range(count):
            chunks = []
            for chunk in range(inputs[at].num_chunks):
                chunks.append(pa.Array._import_from_c(<size_t>inputs[at].chunks[chunk], fields[at].type))
            column = pa.chunked_array(chunks, fields[at].type)
            columns.append(objects_at(column) if _native.holds_objects(fields[at]) else column)
        room = PyMemoryView_FromMemory(<char *>ids, 4 * length, PyBUF_WRITE)
        return _native.place(spec[:spec_size], fields, columns, room)
    except BaseException as error:
        text = (str(error) or repr(error)).encode(errors="replace")
        fail(text)
        return -1


cdef bint may_have_null_keys(const Series *inputs, size_t count) noexcept nogil:
    cdef size_t column, chunk
    for column in range(count):
        for chunk in range(inputs[column].num_chunks):
            if may_hold_nulls(inputs[column].schema, inputs[column].chunks[chunk]):
                return True
    return False


cdef void place(Series *inputs, size_t count, const uint8_t *spec, size_t spec_size, Series *out) noexcept nogil:
    cdef char types[MOST_TYPE_BYTES]
    cdef size_t at, size = 0
    cdef int64_t length = 1
    cdef bint is_native = count > 0
    for at in range(count):  # A literal arrives as one row.
        length = length_of(inputs + at) if length == 1 else length
    for at in range(count):
        is_native = is_native and length_of(inputs + at) == length and spell(inputs[at].schema, types, &size)
    # Only a null key gets a null id. Look now, because `place_in_python` takes the arrays over.
    cdef bint has_null_keys = may_have_null_keys(inputs, count)
    cdef Ids *memory = <Ids *>allocate_block(slab_key, sizeof(Ids) + 4 * length + length // 8 + 1)
    cdef Result *result = <Result *>calloc(1, sizeof(Result))
    cdef int32_t *ids = <int32_t *>(memory + 1)
    cdef uint8_t *validity = <uint8_t *>(ids + length)
    cdef int64_t num_copied_nulls = 0
    cdef Binding *binding = NULL
    cdef int has_unplaced = -1
    if memory == NULL or result == NULL:
        fail("there is no memory for the ids")
    else:
        if has_null_keys and count == 1:
            num_copied_nulls = copy_validity(inputs.schema, inputs.chunks, inputs.num_chunks, length, validity)
        if is_native and length < THREADED_ROWS:
            binding = find(spec, spec_size, types, size)
            binding = binding if binding != NULL else bind(inputs, count, spec, spec_size, types, size)
        if binding != NULL and binding.rule != NULL and place_natively(binding, inputs, count, ids, length):
            has_unplaced = binding.has_unplaced
        else:  # Python also writes the message for a refused key.
            has_unplaced = place_in_python(inputs, count, spec, spec_size, ids, length)
        let_go(binding)
    if has_unplaced < 0:
        release_block(memory)
        free(result)
        return
    cdef int64_t nulls = 0
    if has_unplaced and num_copied_nulls:
        # A rule treats all nulls alike, so one tells whether they have a partition, as they do under Kafka's CRC32.
        if ids[find_first_null(validity)] < 0:
            nulls = num_copied_nulls
    elif has_unplaced and has_null_keys:
        nulls = mark_nulls(ids, length, validity)
    memory.buffers[0], memory.buffers[1] = validity if nulls else NULL, <uint8_t *>ids
    result.array = ArrowArray(length, nulls, 0, 2, 0, &memory.buffers[0], NULL, NULL, release_array, memory)
    result.chunk = &result.array
    describe_ids(&result.schema, inputs.schema.name if count else NULL)
    out[0] = Series(&result.schema, &result.chunk, 1, release_result, result)


cdef public void _polars_plugin_place(
    Series *inputs, size_t count, const uint8_t *spec, size_t spec_size, Series *out, void *context
) noexcept nogil:
    cdef size_t at, chunk
    if is_imported or import_self():
        place(inputs, count, spec, spec_size, out)
    for at in range(count):  # They are ours, but for any that pyarrow has taken over.
        for chunk in range(inputs[at].num_chunks):
            if inputs[at].chunks[chunk].release != NULL:
                inputs[at].chunks[chunk].release(inputs[at].chunks[chunk])
        inputs[at].release(inputs + at)
