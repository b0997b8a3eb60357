"""Joins slices of many batches into one, and puts its rows in order: all columns in one call, without the GIL.

On the way, numbers that were held in fewer bytes get their own width back, and dictionaries of text merge into one
that has only the entries in use.
"""

import os

import numpy as np
import pyarrow as pa

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcmp, memcpy, memset

from fastpart._kernels.core.bits cimport hot, prefetch
from fastpart._kernels.core.hash_table cimport Slot, Table, hash_string, make_room
from fastpart._kernels.core.arrow_c_data cimport ArrowArray, ArrowSchema, is_valid, number_at
from fastpart._kernels.move.slices cimport (
    Rows,
    Slice,
    copy_items,
    held_at,
    items_of,
    join_bits,
    join_offsets_of,
    join_text,
    offset_of,
    place_items,
    place_of,
    widen,
)

cdef enum Form:
    ITEMS  # Of one width.
    BITS
    TEXT  # The width is that of its offsets, as for a list.
    LIST
    STRUCT
    CODES  # 32-bit codes of strings.

FORMS = ITEMS, BITS, TEXT, LIST, STRUCT, CODES

cdef enum:
    ALIGNMENT = 64
    BYTES_PER_NODE = 1024  # For its description, the padding of its buffers and a small dictionary.
    SCRATCH_BYTES = 1 << 16
    ENTRIES_PER_ROW = 16  # With more, hashing each row's text is quicker than clearing a note for each entry.

cdef uint64_t SEED = int.from_bytes(os.urandom(8), "little")


cdef struct Node:
    # A type. Its children follow it, each with its own.
    int64_t form
    int64_t width
    int64_t children
    int64_t size  # The nodes that it has, with itself.


cdef struct Entry:
    const uint8_t *text
    int64_t size


@cython.final
@cython.internal
cdef class Room:
    """Hands out pieces of a few buffers from Arrow's pool, so that the GIL is seldom needed."""

    cdef list buffers
    cdef uint8_t *start
    cdef int64_t used, size, spare

    def __cinit__(self, int64_t size):
        self.buffers, self.spare = [], min(size // 4, SCRATCH_BYTES)
        self.grow(size)

    cdef int grow(self, int64_t size) except -1 with gil:
        self.buffers.append(buffer := pa.allocate_buffer(size))
        self.start, self.used, self.size = <uint8_t *><size_t>buffer.address, 0, size
        return 0

    cdef void *take(self, int64_t size) except NULL nogil:
        size = (size + ALIGNMENT) & -ALIGNMENT
        if size > self.size - self.used:
            self.grow(size + self.spare)
        self.used += size
        return self.start + self.used - size


cdef int refuse_size() except -1 with gil:
    raise OverflowError("one array cannot hold these rows")


cdef void release_child(ArrowArray *array) noexcept nogil:
    array.release = NULL


cdef void release_batch(ArrowArray *array) noexcept with gil:
    array.release = NULL
    Py_DECREF(<object>array.private_data)


cdef hot join_items(Rows rows, uint8_t *out, int64_t width) noexcept nogil:
    cdef const Slice *part
    cdef const int32_t *places = rows.places
    cdef int64_t at
    for at in range(rows.num_slices):
        part = rows.slices + at
        prefetch(items_of(rows.slices + min(at + 2, rows.num_slices - 1)))
        if width == 8:
            widen(items_of(part), part.width, part.rows, places, out, 8)
        elif width == 4:
            widen(items_of(part), part.width, part.rows, places, out, 4)
        elif width == 2:
            widen(items_of(part), part.width, part.rows, places, out, 2)
        elif width == 16:
            copy_items(items_of(part), 16, part.rows, places, out, 16)
        else:
            copy_items(items_of(part), width, part.rows, places, out, width)
        if places:
            places += part.rows
        else:
            out += part.rows * width


cdef hot translate(const uint8_t *codes, int64_t width, int64_t start, int64_t stop, const int32_t *known,
                   uint64_t last, const int32_t *places, int32_t *out) noexcept nogil:
    """Under a null, a code may be anything."""
    cdef int64_t row
    if width == 1 and not places:
        for row in range(start, stop):
            out[row] = known[min(codes[row], last)]
    else:
        for row in range(start, stop):
            out[place_of(places, row)] = known[min(<uint64_t>held_at(codes, width, row), last)]


cdef int64_t join_offsets(Rows rows, uint8_t *out, int64_t width) except -1 nogil:
    """Return the bytes, or the items, that the rows have in all."""
    cdef int64_t at, total = 0
    for at in range(rows.num_slices):
        total += offset_of(rows.slices + at, width, rows.slices[at].rows) - offset_of(rows.slices + at, width, 0)
    if width == 8:
        join_offsets_of(rows, out, 8)
    elif total <= INT32_MAX:
        join_offsets_of(rows, out, 4)
    else:
        refuse_size()
    return total


@cython.final
@cython.internal
cdef class Joining:
    """The work of one call."""

    cdef Room room, scratch
    cdef Table table
    cdef Entry *entries
    cdef int32_t num_entries

    def __dealloc__(self):
        free(self.table.slots)

    cdef ArrowArray *new_array(self, int64_t rows, int64_t buffers, int64_t children) except NULL nogil:
        cdef int64_t size = sizeof(ArrowArray) + (buffers + children) * sizeof(void *)
        cdef ArrowArray *array = <ArrowArray *>memset(self.room.take(size), 0, size)
        array.length, array.n_buffers, array.n_children, array.release = rows, buffers, children, release_child
        array.buffers = <const uint8_t **>(array + 1)
        array.children = <ArrowArray **>(array.buffers + buffers)
        return array

    cdef uint8_t *new_buffer(self, ArrowArray *array, int which, int64_t size) except NULL nogil:
        array.buffers[which] = <uint8_t *>self.room.take(size)
        return <uint8_t *>array.buffers[which]

    cdef ArrowArray *join(self, const Node *node, Rows rows) except NULL nogil:
        cdef int64_t at, total, width = node.width
        cdef bint has_nulls = False
        cdef uint8_t *out
        cdef ArrowArray *array = self.new_array(rows.count, 1 if node.form == STRUCT else 3 if node.form == TEXT else 2,
                                                node.children)
        cdef Rows inner
        for at in range(rows.num_slices):
            has_nulls |= rows.slices[at].array.null_count != 0
        if has_nulls:
            array.null_count = join_bits(rows, 0, self.new_buffer(array, 0, (rows.count + 7) // 8))
        if node.form == BITS:
            join_bits(rows, 1, self.new_buffer(array, 1, (rows.count + 7) // 8))
        elif node.form == ITEMS:
            join_items(rows, self.new_buffer(array, 1, rows.count * width), width)
        elif node.form == CODES:
            array.dictionary = self.join_codes(rows, <int32_t *>self.new_buffer(array, 1, 4 * rows.count))
        elif node.form == STRUCT:
            node += 1
            for at in range(array.n_children):
                self.descend(rows, at, node.width, 0, &inner)
                array.children[at] = self.join(node, inner)
                node += node.size
        else:
            out = self.new_buffer(array, 1, (rows.count + 1) * width)
            total = join_offsets(rows, out, width)
            if node.form == TEXT:
                join_text(rows, out, width, self.new_buffer(array, 2, total))
                return array
            self.descend(rows, 0, node[1].width, width, &inner)
            if rows.places:
                if total > INT32_MAX:
                    refuse_size()
                inner.places = <int32_t *>self.scratch.take(4 * total)
                place_items(rows, out, width, <int32_t *>inner.places)
            array.children[0] = self.join(node + 1, inner)
        return array

    cdef int descend(self, Rows rows, int64_t child, int64_t width, int64_t offset_width, Rows *out) except -1 nogil:
        """Find the rows of a struct's field or, given the width of its offsets, of a list's items."""
        cdef Slice *slices = <Slice *>self.scratch.take(rows.num_slices * sizeof(Slice))
        cdef Slice part
        cdef int64_t at
        out[0] = Rows(slices, 0, 0, rows.places)
        for at in range(rows.num_slices):
            part = rows.slices[at]
            if offset_width:
                part.first, part.rows = offset_of(&part, offset_width, 0), offset_of(&part, offset_width, part.rows)
                part.rows -= part.first
            if part.rows:  # An empty array may lack its buffers.
                part.array = part.array.children[child]
                slices[out.num_slices] = Slice(part.array, part.first + part.array.offset, part.rows, width)
                out.num_slices, out.count = out.num_slices + 1, out.count + part.rows
        return 0

    cdef inline int expect(self, int64_t entries) except -1 nogil:
        if not make_room(&self.table, entries):
            with gil:
                raise MemoryError
        return 0

    cdef int32_t number(self, const ArrowArray *dictionary, int64_t code) except -1 nogil:
        """Return an entry's place in the merged dictionary."""
        if not is_valid(dictionary, code := code + dictionary.offset):
            raise ValueError("a dictionary holds a null")
        cdef int64_t begin = number_at(dictionary.buffers[1], 4, code)
        cdef Entry entry = Entry(dictionary.buffers[2] + begin, number_at(dictionary.buffers[1], 4, code + 1) - begin)
        cdef int64_t end = number_at(dictionary.buffers[1], 4, dictionary.offset + dictionary.length)
        self.expect(self.num_entries + 1)
        cdef uint64_t mark = hash_string(entry.text, entry.size, end - begin, SEED), at = mark >> (64 - self.table.bits)
        cdef const Slot *slot
        while (slot := self.table.slots + at).group:
            if slot.hash == mark and self.entries[slot.group - 1].size == entry.size and (
                entry.size <= 8 or not memcmp(self.entries[slot.group - 1].text, entry.text, entry.size)
            ):
                return slot.group - 1
            at = (at + 1) & ((1ULL << self.table.bits) - 1)
        self.entries[self.num_entries] = entry
        self.num_entries += 1
        self.table.slots[at] = Slot(mark, self.num_entries, 0)
        return self.num_entries - 1

    cdef int recode(self, Slice part, int32_t *known, const int32_t *places, int32_t *out) except -1 nogil:
        """``known`` has each code's new one, or -1 if that is yet to be found; or it is NULL."""
        cdef const uint8_t *codes = items_of(&part)
        cdef uint64_t code, entries = part.array.dictionary.length, unknown = entries
        cdef bint is_dense = not part.array.null_count
        cdef int64_t row
        cdef int32_t number
        for row in range(part.rows):
            if entries and not unknown:
                translate(codes, part.width, row, part.rows, known, entries - 1, places, out)
                break
            number, code = 0, held_at(codes, part.width, row)
            # Under a null struct a code is valid even if there are no entries.
            if entries and (is_dense or is_valid(part.array, part.first + row)):
                if code >= entries:
                    raise ValueError("damaged Arrow array: a code lies outside its dictionary")
                if (number := known[code] if known else -1) < 0:
                    number = self.number(part.array.dictionary, code)
                    if known:
                        known[code], unknown = number, unknown - 1
            out[place_of(places, row)] = number
        return 0

    cdef ArrowArray *join_codes(self, Rows rows, int32_t *out) except NULL nogil:
        """Return the dictionary of the codes that it writes."""
        cdef int64_t at, entries, most = 0, longest = 0
        cdef const int32_t *places = rows.places
        cdef int32_t *known
        cdef Slice part
        for at in range(rows.num_slices):
            entries = rows.slices[at].array.dictionary.length
            most += min(entries, rows.slices[at].rows)
            longest = max(longest, min(entries, ENTRIES_PER_ROW * rows.slices[at].rows))
        cdef int32_t *notes = <int32_t *>self.scratch.take(4 * longest)
        free(self.table.slots)
        self.table, self.entries, self.num_entries = Table(NULL, 0), <Entry *>self.scratch.take(most * sizeof(Entry)), 0
        self.expect(min(most, longest) + 1)
        for at in range(rows.num_slices):
            part = rows.slices[at]
            entries = part.array.dictionary.length
            known = <int32_t *>memset(notes, 0xFF, 4 * entries) if entries <= ENTRIES_PER_ROW * part.rows else NULL
            self.recode(part, known, places, out)
            if places:
                places += part.rows
            else:
                out += part.rows
        return self.merged_entries()

    cdef ArrowArray *merged_entries(self) except NULL nogil:
        cdef ArrowArray *array = self.new_array(self.num_entries, 3, 0)
        cdef int32_t *offsets = <int32_t *>self.new_buffer(array, 1, 4 * (array.length + 1))
        cdef int64_t at, total = 0
        offsets[0] = 0
        for at in range(array.length):
            total += self.entries[at].size
            offsets[at + 1] = <int32_t>total
        if total > INT32_MAX:
            refuse_size()
        cdef uint8_t *text = self.new_buffer(array, 2, total)
        for at in range(array.length):
            if self.entries[at].size:
                memcpy(text + offsets[at], self.entries[at].text, self.entries[at].size)
        return array


cdef int64_t weigh(const Node *node, const ArrowArray *array, int64_t first, int64_t rows) noexcept nogil:
    """Return the bytes that some rows will take, but for their dictionaries."""
    cdef int64_t at, size = rows * node.width + (rows + 7) // 8 * ((array.null_count != 0) + (node.form == BITS))
    cdef const Node *child = node + 1
    first += array.offset
    if rows and (node.form == TEXT or node.form == LIST):
        rows = number_at(array.buffers[1], node.width, first + rows)
        first = number_at(array.buffers[1], node.width, first)
        rows -= first
    for at in range(node.children):
        size, child = size + weigh(child, array.children[at], first, rows), child + child.size
    return size + rows * (node.form == TEXT)


cdef int invert(const int64_t *order, int64_t count, int32_t *places) except -1 nogil:
    cdef int64_t at
    memset(places, 0xFF, 4 * count)
    for at in range(count):
        if <uint64_t>order[at] >= <uint64_t>count or places[order[at]] >= 0:
            raise ValueError("an order must name each row once")
        places[order[at]] = <int32_t>at
    return 0


@cython.final
cdef class Joiner:
    """Batches whose offsets are known to be sound.

    ``nodes`` has a row of form, width, children and size for each type within their columns, and ``firsts`` each
    column's first of those. A batch may hold a column's numbers or codes as narrower signed integers.
    """

    cdef list exported
    cdef const int64_t[:, ::1] nodes
    cdef const int64_t[::1] firsts
    cdef int64_t[:, ::1] widths
    cdef size_t[::1] batches

    def __cinit__(self, list batches not None, nodes, firsts):
        cdef const ArrowSchema *schema
        cdef int64_t at, column
        cdef char letter
        self.exported, self.nodes, self.firsts = [], nodes, firsts
        self.widths, self.batches = np.empty((len(firsts), len(batches)), np.int64), np.empty(len(batches), np.uintp)
        for at, batch in enumerate(batches):
            described, array = batch.__arrow_c_array__()
            self.exported.append(array)
            self.batches[at] = <size_t>PyCapsule_GetPointer(array, "arrow_array")
            schema = <ArrowSchema *>PyCapsule_GetPointer(described, "arrow_schema")
            if schema.n_children != len(firsts):
                raise ValueError("each column needs a layout")
            for column in range(schema.n_children):
                letter = schema.children[column].format[0]
                self.widths[column, at] = (1 if letter == b"c" else 2 if letter == b"s" else 4 if letter == b"i"
                                           else self.node(column).width)

    cdef const Node *node(self, int64_t column) noexcept nogil:
        return <const Node *>&self.nodes[self.firsts[column], 0]

    cdef const ArrowArray *array(self, int64_t batch, int64_t column) noexcept nogil:
        return (<ArrowArray *>self.batches[batch]).children[column]

    def joined(self, schema, const int64_t[::1] columns, const int64_t[:] starts, const int64_t[:] stops,
               const int64_t[::1] order):
        """Return some columns of a range of each batch, as one batch of ``schema``.

        ``order`` is None, or lists those rows. An OverflowError means that one batch cannot hold them.
        """
        cdef int64_t at, column, count = 0, used = 0, size = 0, num_batches = self.batches.shape[0]
        cdef const ArrowArray *array
        if not starts.shape[0] == stops.shape[0] == num_batches or columns.shape[0] != len(schema):
            raise ValueError("each batch needs a range, and each column a type")
        for at in range(num_batches):
            if not 0 <= starts[at] <= stops[at] <= (<ArrowArray *>self.batches[at]).length:
                raise ValueError("a range lies outside its batch")
            count += stops[at] - starts[at]
        for column in columns:
            if not 0 <= column < self.firsts.shape[0]:
                raise ValueError("there is no such column")
            size += BYTES_PER_NODE * self.node(column).size
            for at in range(num_batches):
                size += weigh(self.node(column), self.array(at, column), starts[at], stops[at] - starts[at])
        if order is not None and order.shape[0] != count:
            raise ValueError("an order must name each row once")
        cdef bint has_order = order is not None and count > 0
        if has_order and count > INT32_MAX:
            refuse_size()
        cdef Joining work = Joining()
        work.room = Room(size + BYTES_PER_NODE)
        work.scratch = Room(4 * count * has_order + num_batches * sizeof(Slice) + SCRATCH_BYTES)
        cdef Slice *slices = <Slice *>work.scratch.take(num_batches * sizeof(Slice))
        cdef int32_t *places = <int32_t *>work.scratch.take(4 * count) if has_order else NULL
        cdef ArrowArray *batch = work.new_array(count, 1, columns.shape[0])
        with nogil:
            if has_order:
                invert(&order[0], count, places)
            for column in range(columns.shape[0]):
                used = 0
                for at in range(num_batches):
                    array = self.array(at, columns[column])
                    slices[used] = Slice(array, array.offset + starts[at], stops[at] - starts[at],
                                         self.widths[columns[column], at])
                    used += stops[at] > starts[at]
                batch.children[column] = work.join(self.node(columns[column]), Rows(slices, used, count, places))
        Py_INCREF(work.room)
        batch.private_data, batch.release = <void *>work.room, release_batch
        return pa.RecordBatch._import_from_c(<size_t>batch, schema)
