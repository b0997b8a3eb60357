from fastpart._kernels.keys.arrays cimport Array, Context, Fault, Rows
from fastpart._kernels.keys.blocks cimport Block


cdef Fault load_spans(Context *context, const Array *array, const Rows *rows, Block *block) noexcept nogil
