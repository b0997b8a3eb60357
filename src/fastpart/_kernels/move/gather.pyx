"""Gathers slices of many batches into one batch, optionally reordered: all columns in one call, without the GIL.

On the way, narrowed integers are widened to their own type again, and string dictionaries merge into one that has only
the entries in use. The result reaches pyarrow through the Arrow C data interface.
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
    copy_values,
    read_integer,
    values_of,
    gather_bits,
    gather_offsets_of_width,
    gather_strings,
    offset_of,
    find_item_targets,
    target_of,
    widen,
)

cdef enum Layout:
    FIXED_WIDTH
    BOOLEAN
    STRING  # Or binary. Its node's width is that of an offset, as for a list.
    LIST
    STRUCT
    DICTIONARY  # Of strings, with 32-bit indices.

LAYOUTS = FIXED_WIDTH, BOOLEAN, STRING, LIST, STRUCT, DICTIONARY

cdef enum:
    ALIGNMENT = 64
    BYTES_PER_NODE = 1024  # For its ArrowArray, the padding of its buffers and a small dictionary.
    SCRATCH_BYTES = 1 << 16
    MAX_ENTRIES_PER_ROW = 16  # With more dictionary entries, hashing each row beats clearing a remapping table.

cdef uint64_t SEED = int.from_bytes(os.urandom(8), "little")


cdef struct Node:
    # One data type. The nodes of its children follow it, depth first.
    int64_t layout
    int64_t width
    int64_t children
    int64_t size  # The number of nodes in its subtree, itself included.


cdef struct DictionaryEntry:
    const uint8_t *text
    int64_t size


@cython.final
@cython.internal
cdef class Arena:
    """A bump allocator over a few buffers from Arrow's pool, so that the GIL is seldom needed. It frees them all."""

    cdef list buffers
    cdef uint8_t *start
    cdef int64_t used, size, spare

    def __cinit__(self, int64_t size):
        self.buffers, self.spare = [], min(size // 4, SCRATCH_BYTES)
        self.grow(size)

    cdef int grow(self, int64_t size) except -1 with gil:
        buffer = pa.allocate_buffer(size)
        self.buffers.append(buffer)
        self.start, self.used, self.size = <uint8_t *><size_t>buffer.address, 0, size
        return 0

    cdef void *allocate(self, int64_t size) except NULL nogil:
        size = (size + ALIGNMENT) & -ALIGNMENT
        if size > self.size - self.used:
            self.grow(size + self.spare)
        self.used += size
        return self.start + self.used - size


cdef int raise_overflow() except -1 with gil:
    raise OverflowError("one array cannot hold these rows")


cdef void release_child(ArrowArray *array) noexcept nogil:
    array.release = NULL


cdef void release_batch(ArrowArray *array) noexcept with gil:
    array.release = NULL
    Py_DECREF(<object>array.private_data)


cdef hot gather_values(Rows rows, uint8_t *out, int64_t width) noexcept nogil:
    cdef const Slice *source
    cdef const int32_t *targets = rows.targets
    cdef int64_t index
    for index in range(rows.num_slices):
        source = rows.slices + index
        prefetch(values_of(rows.slices + min(index + 2, rows.num_slices - 1)))
        if width == 8:
            widen(values_of(source), source.width, source.rows, targets, out, 8)
        elif width == 4:
            widen(values_of(source), source.width, source.rows, targets, out, 4)
        elif width == 2:
            widen(values_of(source), source.width, source.rows, targets, out, 2)
        elif width == 16:
            copy_values(values_of(source), 16, source.rows, targets, out, 16)
        else:
            copy_values(values_of(source), width, source.rows, targets, out, width)
        if targets:
            targets += source.rows
        else:
            out += source.rows * width


cdef hot remap_indices(const uint8_t *codes, int64_t width, int64_t start, int64_t stop, const int32_t *remap,
                       uint64_t last, const int32_t *targets, int32_t *out) noexcept nogil:
    """Map dictionary indices through ``remap``. An index under a null may be anything, so each is clamped."""
    cdef int64_t row
    if width == 1 and not targets:
        for row in range(start, stop):
            out[row] = remap[min(codes[row], last)]
    else:
        for row in range(start, stop):
            out[target_of(targets, row)] = remap[min(<uint64_t>read_integer(codes, width, row), last)]


cdef int64_t gather_offsets(Rows rows, uint8_t *out, int64_t width) except -1 nogil:
    """Return the bytes, or the items, that the rows have in all."""
    cdef int64_t index, total = 0
    for index in range(rows.num_slices):
        total += offset_of(rows.slices + index, width, rows.slices[index].rows)
        total -= offset_of(rows.slices + index, width, 0)
    if width == 8:
        gather_offsets_of_width(rows, out, 8)
    elif total <= INT32_MAX:
        gather_offsets_of_width(rows, out, 4)
    else:
        raise_overflow()
    return total


@cython.final
@cython.internal
cdef class GatherCall:
    """The memory of one `Gatherer.gather` call: the result's, scratch space and a hash table. A failure frees all."""

    cdef Arena arena, scratch
    cdef Table table
    cdef DictionaryEntry *entries
    cdef int32_t num_entries

    def __dealloc__(self):
        free(self.table.slots)

    cdef ArrowArray *new_array(self, int64_t rows, int64_t buffers, int64_t children) except NULL nogil:
        cdef int64_t size = sizeof(ArrowArray) + (buffers + children) * sizeof(void *)
        cdef ArrowArray *array = <ArrowArray *>memset(self.arena.allocate(size), 0, size)
        array.length, array.n_buffers, array.n_children, array.release = rows, buffers, children, release_child
        array.buffers = <const uint8_t **>(array + 1)
        array.children = <ArrowArray **>(array.buffers + buffers)
        return array

    cdef uint8_t *new_buffer(self, ArrowArray *array, int buffer_index, int64_t size) except NULL nogil:
        array.buffers[buffer_index] = <uint8_t *>self.arena.allocate(size)
        return <uint8_t *>array.buffers[buffer_index]

    cdef ArrowArray *gather_array(self, const Node *node, Rows rows) except NULL nogil:
        cdef int64_t index, total, width = node.width
        cdef bint has_nulls = False
        cdef uint8_t *out
        cdef int64_t num_buffers = 2
        if node.layout == STRUCT:
            num_buffers = 1
        elif node.layout == STRING:
            num_buffers = 3
        cdef ArrowArray *array = self.new_array(rows.count, num_buffers, node.children)
        cdef Rows child_rows
        for index in range(rows.num_slices):
            has_nulls |= rows.slices[index].array.null_count != 0
        if has_nulls:
            array.null_count = gather_bits(rows, 0, self.new_buffer(array, 0, (rows.count + 7) // 8))
        if node.layout == BOOLEAN:
            gather_bits(rows, 1, self.new_buffer(array, 1, (rows.count + 7) // 8))
        elif node.layout == FIXED_WIDTH:
            gather_values(rows, self.new_buffer(array, 1, rows.count * width), width)
        elif node.layout == DICTIONARY:
            array.dictionary = self.gather_dictionary(rows, <int32_t *>self.new_buffer(array, 1, 4 * rows.count))
        elif node.layout == STRUCT:
            node += 1
            for index in range(array.n_children):
                self.find_child_rows(rows, index, node.width, 0, &child_rows)
                array.children[index] = self.gather_array(node, child_rows)
                node += node.size
        else:
            out = self.new_buffer(array, 1, (rows.count + 1) * width)
            total = gather_offsets(rows, out, width)
            if node.layout == STRING:
                gather_strings(rows, out, width, self.new_buffer(array, 2, total))
                return array
            self.find_child_rows(rows, 0, node[1].width, width, &child_rows)
            if rows.targets:
                if total > INT32_MAX:
                    raise_overflow()
                child_rows.targets = <int32_t *>self.scratch.allocate(4 * total)
                find_item_targets(rows, out, width, <int32_t *>child_rows.targets)
            array.children[0] = self.gather_array(node + 1, child_rows)
        return array

    cdef int find_child_rows(self, Rows rows, int64_t child, int64_t width, int64_t offset_width,
                             Rows *out) except -1 nogil:
        """Find the rows of a struct's field or, given the width of its offsets, of a list's items."""
        cdef Slice *slices = <Slice *>self.scratch.allocate(rows.num_slices * sizeof(Slice))
        cdef Slice source
        cdef int64_t index
        out[0] = Rows(slices, 0, 0, rows.targets)
        for index in range(rows.num_slices):
            source = rows.slices[index]
            if offset_width:
                source.first, source.rows = (offset_of(&source, offset_width, 0),
                                             offset_of(&source, offset_width, source.rows))
                source.rows -= source.first
            if source.rows:  # An empty array may lack its buffers.
                source.array = source.array.children[child]
                slices[out.num_slices] = Slice(source.array, source.first + source.array.offset, source.rows, width)
                out.num_slices, out.count = out.num_slices + 1, out.count + source.rows
        return 0

    cdef inline int reserve_entries(self, int64_t entries) except -1 nogil:
        if not make_room(&self.table, entries):
            with gil:
                raise MemoryError
        return 0

    cdef int32_t find_merged_index(self, const ArrowArray *dictionary, int64_t code) except -1 nogil:
        """Return an entry's index in the merged dictionary, adding it if it is new."""
        code += dictionary.offset
        if not is_valid(dictionary, code):
            raise ValueError("a dictionary holds a null")
        cdef int64_t begin = number_at(dictionary.buffers[1], 4, code)
        cdef DictionaryEntry entry = DictionaryEntry(dictionary.buffers[2] + begin,
                                                     number_at(dictionary.buffers[1], 4, code + 1) - begin)
        cdef int64_t end = number_at(dictionary.buffers[1], 4, dictionary.offset + dictionary.length)
        self.reserve_entries(self.num_entries + 1)
        cdef uint64_t entry_hash = hash_string(entry.text, entry.size, end - begin, SEED)
        cdef uint64_t index = entry_hash >> (64 - self.table.bits)
        cdef const Slot *slot = self.table.slots + index
        while slot.group:
            if slot.hash == entry_hash and self.entries[slot.group - 1].size == entry.size and (
                entry.size <= 8 or not memcmp(self.entries[slot.group - 1].text, entry.text, entry.size)
            ):
                return slot.group - 1
            index = (index + 1) & ((1ULL << self.table.bits) - 1)
            slot = self.table.slots + index
        self.entries[self.num_entries] = entry
        self.num_entries += 1
        self.table.slots[index] = Slot(entry_hash, self.num_entries, 0)
        return self.num_entries - 1

    cdef int remap_slice(self, Slice source, int32_t *remap, const int32_t *targets, int32_t *out) except -1 nogil:
        """Write a slice's merged indices. ``remap`` is NULL, or caches each old index's new one, with -1 for unseen."""
        cdef const uint8_t *codes = values_of(&source)
        cdef uint64_t code, entries = source.array.dictionary.length, num_unseen = entries
        cdef bint has_no_nulls = not source.array.null_count
        cdef int64_t row
        cdef int32_t new_index
        for row in range(source.rows):
            if entries and not num_unseen:
                remap_indices(codes, source.width, row, source.rows, remap, entries - 1, targets, out)
                break
            new_index, code = 0, read_integer(codes, source.width, row)
            # Under a null struct an index is valid even if there are no entries.
            if entries and (has_no_nulls or is_valid(source.array, source.first + row)):
                if code >= entries:
                    raise ValueError("damaged Arrow array: a code lies outside its dictionary")
                new_index = remap[code] if remap else -1
                if new_index < 0:
                    new_index = self.find_merged_index(source.array.dictionary, code)
                    if remap:
                        remap[code], num_unseen = new_index, num_unseen - 1
            out[target_of(targets, row)] = new_index
        return 0

    cdef ArrowArray *gather_dictionary(self, Rows rows, int32_t *out) except NULL nogil:
        """Write the rows' dictionary indices to ``out``, and return the merged dictionary that they refer to."""
        cdef int64_t index, entries, max_entries = 0, max_remap_entries = 0
        cdef const int32_t *targets = rows.targets
        cdef int32_t *remap
        cdef Slice source
        for index in range(rows.num_slices):
            entries = rows.slices[index].array.dictionary.length
            max_entries += min(entries, rows.slices[index].rows)
            max_remap_entries = max(max_remap_entries, min(entries, MAX_ENTRIES_PER_ROW * rows.slices[index].rows))
        cdef int32_t *remap_buffer = <int32_t *>self.scratch.allocate(4 * max_remap_entries)
        free(self.table.slots)
        self.entries = <DictionaryEntry *>self.scratch.allocate(max_entries * sizeof(DictionaryEntry))
        self.table, self.num_entries = Table(NULL, 0), 0
        self.reserve_entries(min(max_entries, max_remap_entries) + 1)
        for index in range(rows.num_slices):
            source = rows.slices[index]
            entries = source.array.dictionary.length
            remap = NULL
            if entries <= MAX_ENTRIES_PER_ROW * source.rows:
                remap = <int32_t *>memset(remap_buffer, 0xFF, 4 * entries)
            self.remap_slice(source, remap, targets, out)
            if targets:
                targets += source.rows
            else:
                out += source.rows
        return self.build_merged_dictionary()

    cdef ArrowArray *build_merged_dictionary(self) except NULL nogil:
        cdef ArrowArray *array = self.new_array(self.num_entries, 3, 0)
        cdef int32_t *offsets = <int32_t *>self.new_buffer(array, 1, 4 * (array.length + 1))
        cdef int64_t index, total = 0
        offsets[0] = 0
        for index in range(array.length):
            total += self.entries[index].size
            offsets[index + 1] = <int32_t>total
        if total > INT32_MAX:
            raise_overflow()
        cdef uint8_t *text = self.new_buffer(array, 2, total)
        for index in range(array.length):
            if self.entries[index].size:
                memcpy(text + offsets[index], self.entries[index].text, self.entries[index].size)
        return array


cdef int64_t count_bytes(const Node *node, const ArrowArray *array, int64_t first, int64_t rows) noexcept nogil:
    """Return the bytes that some rows will take, apart from their dictionaries."""
    cdef int64_t index, size = rows * node.width, bitmap_bytes = (rows + 7) // 8
    cdef const Node *child = node + 1
    if array.null_count:
        size += bitmap_bytes
    if node.layout == BOOLEAN:
        size += bitmap_bytes
    first += array.offset
    if rows and (node.layout == STRING or node.layout == LIST):
        rows = number_at(array.buffers[1], node.width, first + rows)
        first = number_at(array.buffers[1], node.width, first)
        rows -= first
    for index in range(node.children):
        size += count_bytes(child, array.children[index], first, rows)
        child += child.size
    if node.layout == STRING:
        size += rows  # By now this counts the strings' bytes.
    return size


cdef int invert_order(const int64_t *order, int64_t count, int32_t *targets) except -1 nogil:
    cdef int64_t index
    memset(targets, 0xFF, 4 * count)
    for index in range(count):
        if <uint64_t>order[index] >= <uint64_t>count or targets[order[index]] >= 0:
            raise ValueError("an order must name each row once")
        targets[order[index]] = <int32_t>index
    return 0


@cython.final
cdef class Gatherer:
    """Holds batches, whose offsets must be valid, and gathers ranges of them. Threads may share it.

    ``nodes`` has a row for each `Node` of their columns' types, and ``root_nodes`` gives each column's first row there.
    A batch may hold a column's integers or dictionary indices as narrower signed integers.
    """

    cdef list exported
    cdef const int64_t[:, ::1] nodes
    cdef const int64_t[::1] root_nodes
    cdef int64_t[:, ::1] widths
    cdef size_t[::1] batches

    def __cinit__(self, list batches not None, nodes, root_nodes):
        cdef const ArrowSchema *schema
        cdef int64_t index, column
        cdef char letter
        self.exported, self.nodes, self.root_nodes = [], nodes, root_nodes
        self.widths = np.empty((len(root_nodes), len(batches)), np.int64)
        self.batches = np.empty(len(batches), np.uintp)
        for index, batch in enumerate(batches):
            schema_capsule, array = batch.__arrow_c_array__()
            self.exported.append(array)
            self.batches[index] = <size_t>PyCapsule_GetPointer(array, "arrow_array")
            schema = <ArrowSchema *>PyCapsule_GetPointer(schema_capsule, "arrow_schema")
            if schema.n_children != len(root_nodes):
                raise ValueError("each column needs a layout")
            for column in range(schema.n_children):
                letter = schema.children[column].format[0]
                if letter == b"c":  # The C data interface's formats for int8, int16 and int32.
                    self.widths[column, index] = 1
                elif letter == b"s":
                    self.widths[column, index] = 2
                elif letter == b"i":
                    self.widths[column, index] = 4
                else:
                    self.widths[column, index] = self.node(column).width

    cdef const Node *node(self, int64_t column) noexcept nogil:
        return <const Node *>&self.nodes[self.root_nodes[column], 0]

    cdef const ArrowArray *array(self, int64_t batch, int64_t column) noexcept nogil:
        return (<ArrowArray *>self.batches[batch]).children[column]

    def gather(self, schema, const int64_t[::1] columns, const int64_t[:] starts, const int64_t[:] stops,
               const int64_t[::1] order):
        """Return some columns of a range of each batch, as one batch of ``schema``.

        ``order`` is None, or a permutation of those rows. An OverflowError means that one batch cannot hold them.
        """
        cdef int64_t index, column, count = 0, used = 0, size = 0, num_batches = self.batches.shape[0]
        cdef const ArrowArray *array
        if not starts.shape[0] == stops.shape[0] == num_batches or columns.shape[0] != len(schema):
            raise ValueError("each batch needs a range, and each column a type")
        for index in range(num_batches):
            if not 0 <= starts[index] <= stops[index] <= (<ArrowArray *>self.batches[index]).length:
                raise ValueError("a range lies outside its batch")
            count += stops[index] - starts[index]
        for column in columns:
            if not 0 <= column < self.root_nodes.shape[0]:
                raise ValueError("there is no such column")
            size += BYTES_PER_NODE * self.node(column).size
            for index in range(num_batches):
                size += count_bytes(self.node(column), self.array(index, column), starts[index],
                                    stops[index] - starts[index])
        if order is not None and order.shape[0] != count:
            raise ValueError("an order must name each row once")
        cdef bint has_order = order is not None and count > 0
        if has_order and count > INT32_MAX:
            raise_overflow()
        cdef GatherCall call = GatherCall()
        call.arena = Arena(size + BYTES_PER_NODE)
        cdef int64_t order_bytes = 4 * count if has_order else 0
        call.scratch = Arena(order_bytes + num_batches * sizeof(Slice) + SCRATCH_BYTES)
        cdef Slice *slices = <Slice *>call.scratch.allocate(num_batches * sizeof(Slice))
        cdef int32_t *targets = <int32_t *>call.scratch.allocate(order_bytes) if has_order else NULL
        cdef ArrowArray *batch = call.new_array(count, 1, columns.shape[0])
        with nogil:
            if has_order:
                invert_order(&order[0], count, targets)
            for column in range(columns.shape[0]):
                used = 0
                for index in range(num_batches):
                    array = self.array(index, columns[column])
                    slices[used] = Slice(array, array.offset + starts[index], stops[index] - starts[index],
                                         self.widths[columns[column], index])
                    if stops[index] > starts[index]:
                        used += 1
                batch.children[column] = call.gather_array(self.node(columns[column]),
                                                           Rows(slices, used, count, targets))
        Py_INCREF(call.arena)
        batch.private_data, batch.release = <void *>call.arena, release_batch
        return pa.RecordBatch._import_from_c(<size_t>batch, schema)
