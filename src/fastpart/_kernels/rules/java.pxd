from libc.stdint cimport uint32_t

from fastpart._kernels.keys.arrays cimport Fault
from fastpart._kernels.keys.blocks cimport Block


cdef Fault hash_codes(Block *block, uint32_t *codes) noexcept nogil
