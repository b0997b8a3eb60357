"""Reads a schema's metadata through Arrow's C data interface, since pyarrow's dict drops the keys that repeat."""

from cpython.pycapsule cimport PyCapsule_GetPointer

from fastpart._kernels.core.bits cimport read32
from fastpart._kernels.core.arrow_c_data cimport ArrowSchema


def metadata_pairs(schema):
    """Return every key of a schema's metadata with its value, in order."""
    capsule = schema.__arrow_c_schema__()
    cdef const char *position = (<ArrowSchema *>PyCapsule_GetPointer(capsule, "arrow_schema")).metadata
    cdef Py_ssize_t size
    if position == NULL:
        return []
    # The number of pairs comes first, and then each key and each value after its size.
    num_pairs = read32(position)
    position += 4
    texts = []
    for _ in range(2 * num_pairs):
        size = read32(position)
        texts.append(position[4 : 4 + size])
        position += 4 + size
    return list(zip(texts[::2], texts[1::2]))
