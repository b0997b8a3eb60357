"""A cache of the kernels that Polars and DuckDB have used lately, which their threads read without the GIL.

A binding is a kernel that has been checked against the types of some key columns.
"""

from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcmp

from fastpart._kernels.keys.arrays cimport Array
from fastpart._kernels.keys.columns cimport Column
from fastpart._kernels.rules.driver cimport Rule

cdef enum:
    SLOTS = 64

cdef Binding table[SLOTS]
cdef int64_t clock = 0
# A thread that holds this lock never waits for the GIL, so the two cannot deadlock.
cdef PyThread_type_lock lock = PyThread_allocate_lock()


cdef Binding *find(const uint8_t *spec, size_t spec_size, const char *types, size_t types_size) noexcept nogil:
    """Return the cached binding, or NULL. It is not evicted until the caller passes it to `let_go`."""
    global clock
    cdef Binding *found = NULL
    cdef int slot
    PyThread_acquire_lock(lock, WAIT_LOCK)
    for slot in range(SLOTS):
        if (
            table[slot].key_size == spec_size + types_size
            and table[slot].owner != NULL
            and not memcmp(table[slot].key, types, types_size)
            and not memcmp(table[slot].key + types_size, spec, spec_size)
        ):
            found, clock = &table[slot], clock + 1
            found.users, found.last_use = found.users + 1, clock
            break
    PyThread_release_lock(lock)
    return found


cdef Binding *learn(bytes spec, bytes types, tuple bound) except? NULL:
    """Cache the result of `plugins._native.bind`, evicting the least recently used one. Return it as `find` does."""
    global clock
    rule, columns, has_unplaced = bound
    cdef bytes key = types + spec
    cdef bytearray blanks = bytearray(sizeof(void *) * (len(columns) + 1))
    cdef tuple owner = (key, blanks, rule, columns)
    cdef Binding new = Binding(key, len(key), <void *>owner, NULL, <const Array **><char *>blanks, has_unplaced, 1, 0)
    cdef Binding *chosen = NULL
    cdef void *old = NULL
    cdef int slot
    if rule is not None:
        new.rule = <void *><Rule?>rule
    for slot in range(len(columns)):
        new.blanks[slot] = (<Column?>columns[slot]).chunks
    Py_INCREF(owner)
    with nogil:
        PyThread_acquire_lock(lock, WAIT_LOCK)
        for slot in range(SLOTS):
            if not table[slot].users and (chosen == NULL or table[slot].last_use < chosen.last_use):
                chosen = &table[slot]
        if chosen == NULL:
            old = new.owner
        else:
            old, chosen[0], clock = chosen.owner, new, clock + 1
            chosen.last_use = clock
        PyThread_release_lock(lock)
    if old != NULL:
        Py_DECREF(<object>old)
    return chosen


cdef void let_go(Binding *binding) noexcept nogil:
    if binding != NULL:
        PyThread_acquire_lock(lock, WAIT_LOCK)
        binding.users -= 1
        PyThread_release_lock(lock)
