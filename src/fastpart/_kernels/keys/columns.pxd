from libc.stdint cimport int64_t, uint32_t

from fastpart._kernels.keys.arrays cimport Array, Kind
from fastpart._kernels.core.arrow_c_data cimport ArrowArray


cdef class Column:
    cdef Array *chunks
    cdef Py_ssize_t num_chunks
    cdef Array only_chunk
    cdef list owners
    cdef readonly int64_t length
    cdef readonly uint32_t kinds
    cdef readonly object values
    cdef readonly object mask
    cdef readonly object offsets
    cdef readonly bint nan_is_null
    cdef readonly bint zoned
    cdef public object name

    cdef void *allocate(self, size_t size) except NULL


cpdef Column from_numpy(object values, object mask=*, bint nan_is_null=*)
cdef bint retype(Array *array, Kind kind) noexcept
cdef size_t count_nodes(const Array *array) noexcept nogil
cdef int describe_buffers(const Array *blank, const ArrowArray *source, Array *array, Array **spare) noexcept nogil
