from libc.stdint cimport uint32_t

from fastpart._kernels.arrays cimport Fault
from fastpart._kernels.blocks cimport Block


cdef Fault hash_codes(Block *block, uint32_t *codes) noexcept nogil
