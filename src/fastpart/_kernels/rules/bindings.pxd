from libc.stdint cimport int64_t, uint8_t

from fastpart._kernels.keys.arrays cimport Array


cdef struct Binding:
    # A rule, made ready for keys of certain types.
    char *key
    size_t key_size
    void *owner  # A tuple that keeps the rule and the blanks alive.
    void *rule  # NULL if only Python can place such keys.
    const Array **blanks  # Each key column's type.
    bint has_unplaced
    int users
    int64_t last_use


cdef Binding *find(const uint8_t *spec, size_t spec_size, const char *types, size_t types_size) noexcept nogil
cdef Binding *learn(bytes spec, bytes types, tuple bound) except? NULL
cdef void let_go(Binding *binding) noexcept nogil
