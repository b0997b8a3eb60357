from fastpart._kernels.arrays cimport Array, Context, Fault, Rows
from fastpart._kernels.blocks cimport Block


cdef Fault load_spans(Context *context, const Array *array, const Rows *rows, Block *block) noexcept nogil
