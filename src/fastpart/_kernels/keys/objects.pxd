from libc.stdint cimport int64_t

from fastpart._kernels.keys.arrays cimport Array


cdef int read_one(object value, Array *array, int64_t *number) except -1
