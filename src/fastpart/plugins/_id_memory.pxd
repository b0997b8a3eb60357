"""Memory for the ids that Polars gets, laid out so that the system can back it with huge pages.

Faulting in new 4 KiB pages takes about as long as placing the keys. A long column gets huge pages of its own. The
batches of the streaming engine are each smaller than a huge page, so each thread cuts them from a slab of that size.
A slab is unmapped once its thread has moved on or ended, and Polars has released every batch in it.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from posix.mman cimport MAP_ANON, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap


cdef extern from *:
    """
    #include <pthread.h>
    #include <sys/mman.h>
    #ifndef MADV_HUGEPAGE
    #define MADV_HUGEPAGE MADV_NORMAL
    #endif
    #define add_atomically(count, step) __atomic_add_fetch(count, step, __ATOMIC_ACQ_REL)
    """
    ctypedef unsigned long pthread_key_t
    int pthread_key_create(pthread_key_t *, void (*)(void *) noexcept nogil) nogil
    void *pthread_getspecific(pthread_key_t) nogil
    int pthread_setspecific(pthread_key_t, const void *) nogil
    int madvise(void *, size_t, int) nogil
    int MADV_HUGEPAGE
    int64_t add_atomically(int64_t *, int64_t) nogil

cdef enum:
    HUGE_PAGE_BYTES = 2 << 20
    LARGEST_PAGE_BYTES = 1 << 16  # madvise needs an address that is a multiple of the system's page size.
    ALIGNMENT = 64  # As Arrow recommends. It is also the room for a `Slab` or a `Header`.
    MIN_BYTES_IN_SLAB = 1 << 16  # malloc reuses smaller blocks well, and a small result should not pin a slab.
    MAX_BYTES_IN_SLAB = HUGE_PAGE_BYTES // 2  # A larger block would leave too much of a slab unused.

cdef struct Slab:
    # It lies at the start of its own huge page.
    void *mapping
    int64_t users  # The blocks that are not yet released, plus 1 while a thread still cuts blocks from it.
    size_t used_bytes  # Only that thread reads or changes this.

cdef struct Header:
    # It precedes each block.
    Slab *slab  # NULL if the block came from malloc.


cdef inline size_t round_up(size_t number, size_t step) noexcept nogil:
    return (number + step - 1) // step * step


cdef inline void release_slab(void *slab) noexcept nogil:
    if add_atomically(&(<Slab *>slab).users, -1) == 0:
        munmap((<Slab *>slab).mapping, 2 * HUGE_PAGE_BYTES)


cdef inline Slab *create_slab() noexcept nogil:
    # Twice the size is sure to contain an aligned huge page. The rest is never touched, so it takes no memory.
    cdef void *mapping = mmap(NULL, 2 * HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0)
    if mapping == MAP_FAILED:
        return NULL
    madvise(mapping, 2 * HUGE_PAGE_BYTES, MADV_HUGEPAGE)
    cdef Slab *slab = <Slab *>round_up(<size_t>mapping, HUGE_PAGE_BYTES)
    slab[0] = Slab(mapping=mapping, users=1, used_bytes=ALIGNMENT)
    return slab


cdef inline Slab *find_slab(pthread_key_t slab_key, size_t size) noexcept nogil:
    """Return this thread's slab, or a new one if that has no room for ``size`` bytes. Return NULL on failure."""
    cdef Slab *slab = <Slab *>pthread_getspecific(slab_key)
    if slab != NULL:
        if add_atomically(&slab.users, 0) == 1:  # Every block has been released, so start again.
            slab.used_bytes = ALIGNMENT
        if slab.used_bytes + size <= HUGE_PAGE_BYTES:
            return slab
    cdef Slab *new_slab = create_slab()
    if new_slab == NULL:
        return NULL
    if pthread_setspecific(slab_key, new_slab) != 0:
        release_slab(new_slab)
        return NULL
    if slab != NULL:
        release_slab(slab)
    return new_slab


cdef inline void *allocate_block(pthread_key_t slab_key, size_t size) noexcept nogil:
    """Return ``size`` bytes, or NULL. ``slab_key`` must have been created with `release_slab` as its destructor."""
    cdef Slab *slab = NULL
    cdef Header *header
    cdef size_t first_page
    size = round_up(ALIGNMENT + size, ALIGNMENT)
    if MIN_BYTES_IN_SLAB <= size <= MAX_BYTES_IN_SLAB:
        slab = find_slab(slab_key, size)
    if slab != NULL:
        header = <Header *>(<char *>slab + slab.used_bytes)
        slab.used_bytes += size
        add_atomically(&slab.users, 1)
    else:
        header = <Header *>malloc(size)
        if header == NULL:
            return NULL
        if size >= HUGE_PAGE_BYTES:
            first_page = round_up(<size_t>header, LARGEST_PAGE_BYTES)
            madvise(<void *>first_page, size - LARGEST_PAGE_BYTES, MADV_HUGEPAGE)
    header.slab = slab
    return <char *>header + ALIGNMENT


cdef inline void release_block(void *block) noexcept nogil:
    """Free a block from `allocate_block`, on any thread. NULL is ignored."""
    if block == NULL:
        return
    cdef Header *header = <Header *>(<char *>block - ALIGNMENT)
    if header.slab == NULL:
        free(header)
    else:
        release_slab(header.slab)
