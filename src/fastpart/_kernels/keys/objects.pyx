"""The compiled reader of Python objects. It takes plain values of one kind; `keys.objects` takes the rest apart."""

cimport numpy as cnp
from cpython cimport datetime as dt
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE, PyByteArray_Resize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.list cimport PyList_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_CheckExact, PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND, PyUnicode_READ
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from fastpart._kernels.keys.arrays cimport Array, Kind, Layout
from fastpart._kernels.core.bits cimport IS_FREE_THREADED, prefetch, read64
from fastpart._kernels.keys.columns cimport Column, from_numpy
from fastpart._kernels.keys.utf8 cimport put_code_point

import numpy as np

cnp.import_array()
dt.import_datetime()


cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)
    const char *PyUnicode_AsUTF8AndSize(object text, Py_ssize_t *size) except NULL
    PyObject **PySequence_Fast_ITEMS(object items)


cdef enum:
    LOOK_AHEAD = 12  # Objects lie anywhere in memory, so each is fetched this many rows early.

cdef int64_t MICROS_PER_DAY = 86_400_000_000
# What iterating over an array gives.
cdef dict NUMPY_INTEGERS = {np.int8: Kind.INT8, np.int16: Kind.INT16, np.int32: Kind.INT32, np.int64: Kind.INT64}
cdef dict NARROW_DTYPES = {Kind.BOOL: bool, Kind.INT8: np.int8, Kind.INT16: np.int16, Kind.INT32: np.int32}


cdef inline Kind kind_of(object value) except? Kind.UNSUPPORTED:
    if value is None:
        return Kind.VOID
    if isinstance(value, str):
        return Kind.STRING
    if isinstance(value, int):
        return Kind.BOOL if value is True or value is False else Kind.INT64
    if isinstance(value, bytes):
        return Kind.BINARY
    if isinstance(value, float):
        return Kind.FLOAT64
    if dt.PyDate_CheckExact(value):
        return Kind.DATE
    if dt.PyTime_Check(value):
        return Kind.TIME if dt.time_tzinfo(value) is None else Kind.UNSUPPORTED
    if not (dt.PyDate_Check(value) or dt.PyDelta_Check(value)):
        return NUMPY_INTEGERS.get(type(value), Kind.UNSUPPORTED)
    if not (dt.PyDateTime_CheckExact(value) or dt.PyDelta_CheckExact(value)) and hasattr(value, "to_numpy"):
        return Kind.UNSUPPORTED  # pandas' subclasses hold nanoseconds, or nothing, beside these fields.
    return Kind.DURATION if dt.PyDelta_Check(value) else Kind.TIMESTAMP if dt.PyDateTime_Check(value) else Kind.DATE


cdef int64_t epoch_days(object date) noexcept:
    # Years start in March here, which puts the leap day last.
    cdef int64_t month = dt.date_month(date)
    cdef int64_t year = dt.date_year(date) - (month < 3)
    cdef int64_t day_of_year = (153 * ((month + 9) % 12) + 2) // 5 + dt.date_day(date) - 1
    return 365 * year + year // 4 - year // 100 + year // 400 + day_of_year - 719_468


cdef inline int64_t clock_micros(int64_t hour, int64_t minute, int64_t second, int64_t micros) noexcept:
    return ((hour * 60 + minute) * 60 + second) * 1_000_000 + micros


cdef inline int64_t delta_micros(object delta) noexcept:
    cdef int64_t within_day = clock_micros(0, 0, dt.timedelta_seconds(delta), dt.timedelta_microseconds(delta))
    return dt.timedelta_days(delta) * MICROS_PER_DAY + within_day


cdef inline int read_number(object value, Kind kind, int64_t *number) except -1:
    """Store a fixed-width value, and tell whether it fits 64 bits."""
    cdef int overflow = 0
    cdef double real
    if kind == Kind.INT64 or kind <= Kind.INT32:
        number[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
    elif kind == Kind.FLOAT64:
        real = value
        number[0] = read64(&real)
    elif kind == Kind.DATE:
        number[0] = epoch_days(value)
    elif kind == Kind.TIME:
        number[0] = clock_micros(
            dt.time_hour(value), dt.time_minute(value), dt.time_second(value), dt.time_microsecond(value)
        )
    elif kind == Kind.DURATION:
        number[0] = delta_micros(value)
        overflow = (number[0] < 0) != (dt.timedelta_days(value) < 0) or abs(dt.timedelta_days(value)) > 106_751_992
    else:
        number[0] = epoch_days(value) * MICROS_PER_DAY + clock_micros(
            dt.datetime_hour(value), dt.datetime_minute(value), dt.datetime_second(value),
            dt.datetime_microsecond(value),
        )
        if dt.datetime_tzinfo(value) is not None:
            shift = dt.datetime.utcoffset(value)
            if shift is not None:
                number[0] -= delta_micros(shift)
    return not overflow


cdef inline void label(Array *array, Kind kind) noexcept:
    array.kind = kind
    array.nanos_per_tick = MICROS_PER_DAY * 1000 if kind == Kind.DATE else 1000
    if kind == Kind.VOID:
        array.layout = Layout.NOTHING


cdef int read_one(object value, Array *array, int64_t *number) except -1:
    """Describe ``value`` as an array of one row, which may point to ``number``. Tell whether that can be done."""
    cdef Kind kind = kind_of(value)
    cdef Py_ssize_t size
    memset(array, 0, sizeof(Array))
    array.length, array.layout, array.data, array.width, array.stride = 1, Layout.NUMBERS, <uint8_t *>number, 8, 8
    label(array, kind)
    if kind == Kind.BINARY:
        array.layout, array.data = Layout.FIXED_SIZE, <uint8_t *>PyBytes_AS_STRING(value)
        array.width = PyBytes_GET_SIZE(value)
    elif kind == Kind.STRING:
        try:
            array.data = <uint8_t *>PyUnicode_AsUTF8AndSize(value, &size)
        except UnicodeError:
            return False
        array.layout, array.width = Layout.FIXED_SIZE, size
    elif kind != Kind.VOID:
        return kind != Kind.UNSUPPORTED and read_number(value, kind, number)
    return True


cdef struct Slots:
    # Where a list's or an object array's references lie, until any Python code runs.
    char *first
    Py_ssize_t stride
    Py_ssize_t count


cdef inline int find_slots(object items, Py_ssize_t count, Slots *slots) except -1:
    if not isinstance(items, list):
        slots[0] = Slots(<char *>cnp.PyArray_DATA(items), cnp.PyArray_STRIDE(items, 0), count)
    elif PyList_GET_SIZE(items) == count:
        slots[0] = Slots(<char *>PySequence_Fast_ITEMS(items), sizeof(void *), count)
    else:  # A tzinfo, or another thread, can do that.
        raise ValueError("the list of keys changed size while it was read")
    return 0


cdef inline PyObject *borrow(Slots slots, Py_ssize_t row) noexcept:
    cdef char *ahead = <char *>read64(slots.first + min(row + LOOK_AHEAD, slots.count - 1) * slots.stride)
    prefetch(ahead)
    prefetch(ahead + 64)
    return <PyObject *>read64(slots.first + row * slots.stride)


cdef inline object item_at(object items, Py_ssize_t row, Py_ssize_t count):
    cdef Slots slots
    find_slots(items, count, &slots)
    cdef PyObject *item = borrow(slots, row)
    return None if item == NULL else <object>item


cdef inline bint is_missing(object value, tuple nulls, bint nan_is_null) except -1:
    if value is None or (nan_is_null and isinstance(value, float) and <double>value != <double>value):
        return True
    for null in nulls:
        if value is null:
            return True
    return False


cdef inline void copy_text(uint8_t *out, const uint8_t *text, Py_ssize_t length) noexcept:
    """Copy 4 to 32 bytes as overlapping pieces: on mixed lengths, memcpy's own branches are mispredicted."""
    cdef Py_ssize_t piece, at
    if not 4 <= length <= 32:
        memcpy(out, text, length)
        return
    for piece in range(8):
        at = min(4 * piece, length - 4)
        memcpy(out + at, text + at, 4)


cdef inline Py_ssize_t append_text(object value, bytearray data, Py_ssize_t used) except -2:
    """Append a str as UTF-8, or bytes, and return the new size: -1 for a lone surrogate."""
    cdef bint is_text = isinstance(value, str)
    cdef Py_ssize_t at, length = PyUnicode_GET_LENGTH(value) if is_text else PyBytes_GET_SIZE(value)
    cdef const void *source = PyUnicode_DATA(value) if is_text else <void *>PyBytes_AS_STRING(value)
    cdef bint is_ready = not is_text or PyUnicode_IS_COMPACT_ASCII(value)
    cdef Py_ssize_t needed = used + (length if is_ready else 4 * length)
    if needed > len(data):
        PyByteArray_Resize(data, needed + needed // 2)
    cdef uint8_t *start = <uint8_t *>PyByteArray_AS_STRING(data)
    cdef uint8_t *out = start + used
    if is_ready:
        copy_text(out, <const uint8_t *>source, length)
        return needed
    for at in range(length):  # Asking Python for UTF-8 would leave a copy on each of the caller's strings.
        out = put_code_point(out, PyUnicode_READ(PyUnicode_KIND(value), <void *>source, at))
        if out == NULL:
            return -1
    return out - start


cdef Py_ssize_t append_ascii(Slots slots, Py_ssize_t row, bytearray data, int64_t *offsets) noexcept:
    """Append strings from ``row`` on for as long as they are ASCII and fit, and return the first row left."""
    cdef uint8_t *out = <uint8_t *>PyByteArray_AS_STRING(data)
    cdef Py_ssize_t length, used = offsets[row], capacity = PyByteArray_GET_SIZE(data)
    cdef PyObject *item
    while row < slots.count:
        item = borrow(slots, row)
        if item == NULL or not (PyUnicode_CheckExact(<object>item) and PyUnicode_IS_COMPACT_ASCII(<object>item)):
            break
        length = PyUnicode_GET_LENGTH(<object>item)
        if used + length > capacity:
            break
        copy_text(out + used, <const uint8_t *>PyUnicode_DATA(<object>item), length)
        row, used = row + 1, used + length
        offsets[row] = used
    return row


cdef object checked(object items):
    """Without the GIL, another thread could free what is borrowed from the caller's list, so a copy is read."""
    if not (
        isinstance(items, list)
        or cnp.PyArray_Check(items) and cnp.PyArray_NDIM(items) == 1 and cnp.PyArray_TYPE(items) == cnp.NPY_OBJECT
    ):
        raise TypeError("expected a list or a 1-D object array")
    return (list.copy(items) if isinstance(items, list) else items.copy()) if IS_FREE_THREADED else items


def from_objects(items, tuple nulls=(), bint nan_is_null=False):
    """Read a list or object array into a column, or return None unless its values are plain and of one kind.

    None and each of ``nulls`` stand for null.
    """
    items = checked(items)
    cdef cnp.npy_intp row, count = len(items), size = count + 1
    cdef cnp.ndarray numbers = cnp.PyArray_EMPTY(1, &size, cnp.NPY_INT64, 0), mask = None
    cdef int64_t *out = <int64_t *>cnp.PyArray_DATA(numbers)
    cdef Kind kind = Kind.VOID, found
    cdef bytearray data = None
    cdef Py_ssize_t used = 0
    cdef int zones = 0
    cdef Slots slots
    row = -1
    while row + 1 < count:
        row += 1
        out[row] = used  # The offset, if these are strings.
        if kind == Kind.STRING:
            find_slots(items, count, &slots)
            row = append_ascii(slots, row, data, out)
            used = out[row]
            if row == count:
                break
        value = item_at(items, row, count)
        found = kind_of(value)
        if found in (Kind.VOID, Kind.FLOAT64, Kind.UNSUPPORTED) and is_missing(value, nulls, nan_is_null):
            if mask is None:
                mask = cnp.PyArray_ZEROS(1, &count, cnp.NPY_BOOL, 0)
            (<uint8_t *>cnp.PyArray_DATA(mask))[row] = True
            continue
        if found != kind:
            if kind != Kind.VOID or found == Kind.UNSUPPORTED:
                return None
            kind = found
            if kind == Kind.STRING or kind == Kind.BINARY:
                data = bytearray()
                PyByteArray_Resize(data, 24 * (count - row))
        if data is not None:
            used = append_text(value, data, used)
            if used < 0:
                return None
        elif not read_number(value, kind, &out[row]):
            return None
        elif kind == Kind.TIMESTAMP:
            zones |= 1 if dt.datetime_tzinfo(value) is None else 2
    if zones == 3:
        return None
    out[count] = used

    values = numbers if data is not None and mask is None else numbers[:count]  # Only numbers and masks need the cut.
    cdef Column column = from_numpy(values.astype(NARROW_DTYPES[kind]) if kind <= Kind.INT32 else values, mask)
    cdef Array *array = column.chunks
    label(array, kind)
    column.kinds, column.zoned = 1 << kind, zones == 2
    column.length = array.length = count
    if data is not None:
        column.values, column.offsets = data, numbers
        array.layout, array.offsets, array.limit = Layout.OFFSETS, <uint8_t *>out, used
        array.data = <uint8_t *>PyByteArray_AS_STRING(data)
    return column


def group_by_class(items, tuple nulls, bint nan_is_null):
    """Return ``(rows, values)`` for each class of value, leaving out nulls. Datetimes with a zone are a class."""
    items = checked(items)
    cdef Py_ssize_t row, count = len(items)
    cdef dict groups = {}
    for row in range(count):
        value = item_at(items, row, count)
        if not is_missing(value, nulls, nan_is_null):
            key = (type(value), dt.PyDateTime_Check(value) and dt.datetime_tzinfo(value) is not None)
            if key not in groups:
                groups[key] = ([], [])
            rows, values = <tuple>groups[key]
            (<list>rows).append(row)
            (<list>values).append(value)
    return list(groups.values())


def unscaled_bytes(list decimals, int precision, int scale, int width):
    """Return Decimals as Arrow stores them, up to the first one that the precision and scale cannot hold."""
    import decimal

    shift = decimal.Context(precision, traps=[decimal.Inexact], Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX).scaleb
    places, limit = decimal.Decimal(scale), decimal.Decimal(f"1e{precision}")
    cdef bytearray data = bytearray()
    try:
        for value in decimals:
            unscaled = shift(value, places)
            if not unscaled.copy_abs() < limit or int(unscaled) != unscaled:
                break
            data += int(unscaled).to_bytes(width, "little", signed=True)
    except ArithmeticError:
        pass
    return data
