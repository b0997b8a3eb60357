from libc.stdint cimport int64_t, uint32_t

from fastpart._kernels.keys.arrays cimport Array, Context, Fault, Rows


cdef class Rule:
    cdef public uint32_t accepted  # One bit for each kind of value.
    cdef Py_ssize_t max_columns
    cdef bint is_wide  # It gives int64, not int32.
    cdef bint one_tuple_differs  # From its only element.
    cdef bint keeps_output  # It gathers its own results, so it must see each row once and in order.

    cdef Fault place(self, Context *context, const Array *key, const Rows *rows, void *out) noexcept nogil


cdef Fault place_chunks(Rule rule, const Array **columns, int num_fields, char *out, int64_t length) noexcept nogil
