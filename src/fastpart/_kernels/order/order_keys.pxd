"""Reads what ``make_sort_keys`` returns: uint64 numbers, or strings with 64-bit offsets."""

from libc.stdint cimport int64_t, uint8_t, uint64_t

from fastpart._kernels.core.bits cimport read64


cdef enum Outcome:
    DONE
    NO_MEMORY
    DAMAGED


cdef struct Keys:
    int64_t rows
    const uint8_t *items  # The numbers, or the strings' offsets.
    const uint8_t *text
    int64_t text_size  # -1 for numbers.


cdef inline Keys read_keys(keys) except *:
    """The result is valid for as long as ``keys`` lives."""
    cdef Keys view = Keys(len(keys), NULL, NULL, -1)
    cdef const uint64_t[::1] numbers
    if hasattr(keys, "dtype"):
        try:
            numbers = keys
        except ValueError:
            raise TypeError("numeric keys must be one contiguous array of uint64") from None
        if view.rows:
            view.items = <const uint8_t *>&numbers[0]
        return view
    _, offsets, text = keys.buffers()
    if view.rows and offsets.size < 8 * (keys.offset + view.rows + 1):
        raise ValueError("damaged keys: their offsets are too few")
    view.items = <const uint8_t *><size_t>(offsets.address + 8 * keys.offset if view.rows else 0)
    view.text = <const uint8_t *><size_t>(text.address if text else 0)
    view.text_size = text.size if text else 0
    return view


cdef inline int64_t string_at(const Keys *keys, int64_t row, int64_t *size) noexcept nogil:
    """Return where a row's string starts, or -1 if it is not within the text."""
    cdef int64_t begin = read64(keys.items + 8 * row), end = read64(keys.items + 8 * row + 8)
    size[0] = end - begin
    return begin if 0 <= begin <= end <= keys.text_size else -1


cdef inline int64_t longest_part(const int64_t[::1] bounds, int64_t rows) except -1:
    cdef int64_t part, longest = 0
    for part in range(bounds.shape[0] - 1):
        if not 0 <= bounds[part] <= bounds[part + 1] <= rows:
            raise ValueError("a part lies outside the rows")
        longest = max(longest, bounds[part + 1] - bounds[part])
    return longest


cdef inline check_outcome(Outcome outcome):
    if outcome == NO_MEMORY:
        raise MemoryError
    if outcome == DAMAGED:
        raise ValueError("damaged keys: a row or an offset lies outside them")
