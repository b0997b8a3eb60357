"""Every physical form that a column can take. None of them may change an id."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as is_

from tests.oracle.keys import python_values

TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def every_row(array):
    return np.ones(len(array), bool)


def valid(array):
    return array.is_valid().to_numpy(zero_copy_only=False)


def not_nan(array):
    return (
        ~pc.is_nan(array).fill_null(False).to_numpy(False)
        if is_.is_floating(array.type)
        else every_row(array)
    )


def exact_in_python(array):
    """A float32 NaN's payload may not survive a Python float."""
    return not_nan(array) if array.type == pa.float32() else every_row(array)


def fits_numpy_text(array):
    """NumPy's fixed-width text has no nulls, and drops trailing zeros."""
    return ~pc.ends_with(array, "\0").fill_null(True).to_numpy(False)


@dataclass(frozen=True)
class Form:
    """``make`` converts the rows that ``keeps`` picks, of the types that ``takes`` accepts."""

    takes: Callable
    make: Callable
    keeps: Callable = every_row
    needs_types: bool = False


def anything(type):
    return True


def flat(type):
    return not is_.is_nested(type) and not is_.is_null(type) and type != pa.uuid()


def text(type):
    return type in (pa.string(), pa.binary())


def string(type):
    return type == pa.string()


def number(type):
    return is_.is_integer(type) or is_.is_floating(type) or is_.is_boolean(type)


def numpy_native(type):
    return number(type) or is_.is_date(type) or is_.is_duration(type) or type == pa.timestamp("us")


def python_native(type):
    """A list of these needs no ``types=``."""
    moments = (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"))
    return text(type) or type in (pa.bool_(), pa.int64(), pa.float64(), pa.uuid(), *moments)


def python_scalar(type):
    """Python's times and durations are all in microseconds."""
    return not is_.is_nested(type) and getattr(type, "unit", "us") == "us" and not is_.is_interval(type)


def in_polars(type):
    """Polars has neither calendar intervals nor UUIDs."""
    if is_.is_nested(type):
        return all(in_polars(type.field(i).type) for i in range(type.num_fields))
    return not is_.is_interval(type) and type != pa.uuid()


class ArrayCapsule:
    def __init__(self, array):
        self.__arrow_c_array__ = array.__arrow_c_array__


class StreamCapsule:
    def __init__(self, chunks):
        self.__arrow_c_stream__ = chunks.__arrow_c_stream__


def backwards(array):
    return array.take(pa.array(np.arange(len(array))[::-1]))


def sliced(array):
    """Start in the middle of a byte of the validity bitmap."""
    padding = backwards(array)[:13]
    return pa.concat_arrays([padding, array, padding]).slice(len(padding), len(array))


def chunked(array, each=lambda chunk: chunk):
    """The cuts depend on the type, so that several columns' chunks do not line up."""
    step = 5 + array.type.id
    return pa.chunked_array(
        [each(part) for part in [array[:0], array[:1], array[1:step], array[:0], array[step:]]]
    )


def dictionary(array, index_type=np.int16):
    """Nulls are in the indices, and the entries run backwards, with repeats."""
    indices = pa.array(np.arange(len(array), dtype=index_type)[::-1], mask=~valid(array))
    return pa.DictionaryArray.from_arrays(indices, backwards(array))


def dictionary_holding_nulls(array):
    indices = pa.array(np.arange(len(array), dtype=np.uint64))
    return pa.DictionaryArray.from_arrays(sliced(indices), sliced(array) if flat(array.type) else array)


def run_ends(array):
    """Slice through the first run and the last."""
    ends = np.arange(4, len(array) + 4, dtype=np.int32)
    ends[-1:] += 2
    return pa.RunEndEncodedArray.from_arrays(pa.array(ends), array).slice(3 * bool(len(array)), len(array))


def filled(array):
    present = valid(array)
    return array.take(np.where(present, np.arange(len(array)), present.argmax()))


def stale(array):
    """Leave real values under the nulls."""
    return pa.Array.from_buffers(
        array.type, len(array), [array.is_valid().buffers()[1], *filled(array).buffers()[1:]]
    )


def unaligned(array):
    moved = [buffer and pa.py_buffer(b"\0" + buffer.to_pybytes()).slice(1) for buffer in array.buffers()]
    return pa.Array.from_buffers(array.type, len(array), moved, offset=array.offset)


def large(array):
    return array.cast(pa.large_string() if string(array.type) else pa.large_binary())


def view(array):
    return array.cast(pa.string_view() if string(array.type) else pa.binary_view())


def list_view(kind):
    def make(array):
        """Lay the lists out backwards."""
        source = backwards(array)
        offsets = source.offsets.to_numpy()
        starts, sizes = offsets[:-1][::-1].copy(), np.diff(offsets)[::-1].copy()
        return kind.from_arrays(starts, sizes, source.values, mask=array.is_null())

    return make


def inside(form):
    """Apply a form to the fields and items of a nested column, at every depth."""

    def make(array):
        if is_.is_struct(array.type):
            fields = [make(array.field(i)) for i in range(array.type.num_fields)]
            array = pa.StructArray.from_arrays(fields, array.type.names, mask=array.is_null())
        elif is_.is_list(array.type):
            array = pa.ListArray.from_arrays(array.offsets, make(array.values), mask=array.is_null())
        elif is_.is_fixed_size_list(array.type):
            array = pa.FixedSizeListArray.from_arrays(
                make(array.values), array.type.list_size, mask=array.is_null()
            )
        return form.make(array) if form.takes(array.type) else array

    return Form(is_.is_nested, make)


def decimal_width(kind, digits):
    return Form(
        lambda type: is_.is_decimal(type) and type.precision <= digits,
        lambda array: array.cast(kind(array.type.precision, array.type.scale)),
    )


def time_unit(unit):
    def make(array):
        if is_.is_timestamp(array.type):
            return array.cast(pa.timestamp(unit, array.type.tz and "Asia/Kathmandu"))
        return array.cast(pa.time32(unit) if unit in ("s", "ms") else pa.time64(unit))

    def keeps(array):
        micros = array.cast(pa.int64()).fill_null(0).to_numpy()
        return abs(micros) < 2**63 // 1000 if unit == "ns" else micros % (10**6 // TICKS_A_SECOND[unit]) == 0

    return Form(lambda type: (is_.is_timestamp(type) or is_.is_time(type)) and type.unit == "us", make, keeps)


def numpy(array):
    return array.to_numpy(zero_copy_only=False)


def masked(array):
    return np.ma.masked_array(numpy(filled(array)), ~valid(array))


def record_field(array):
    """A field of packed records is both strided and unaligned."""
    values = numpy(array)
    records = np.zeros(len(values), [("flag", "u1"), ("key", values.dtype)])
    records["key"] = values
    return records["key"]


def big_endian(values):
    return values.byteswap().view(values.dtype.newbyteorder())


def fixed_text(array):
    return np.array(array.to_pylist(), "U" if string(array.type) else "S")


def objects(array):
    return np.fromiter(python_values(array), object)


def pandas_nullable(array):
    name = str(array.type).replace("double", "float64").replace("uint", "UInt").replace("int", "Int")
    dtype = {"bool": "boolean", "float": "Float32", "float64": "Float64"}.get(name, name)
    return pd.Series(array.to_pylist(), dtype=dtype)


ARROW_FORMS = {
    "sliced": Form(anything, sliced),
    "dictionary": Form(anything, dictionary),
    "dictionary holding nulls": Form(anything, dictionary_holding_nulls),
    "run ends": Form(flat, run_ends),
    "stale values": Form(flat, stale),
    "large": Form(text, large),
    "view": Form(text, view),
    "large list": Form(is_.is_list, lambda array: array.cast(pa.large_list(array.type.value_type))),
}
FORMS = {
    "plain": Form(anything, lambda array: array),
    **ARROW_FORMS,
    **{f"{name} inside": inside(form) for name, form in ARROW_FORMS.items()},
    "unaligned": Form(flat, unaligned),
    "chunked": Form(anything, chunked),
    "chunked dictionaries": Form(anything, lambda array: chunked(array, dictionary)),
    "sliced dictionary": Form(anything, lambda array: dictionary(pa.concat_arrays([array[:3], array]))[3:]),
    "dictionary of views": Form(
        text, lambda array: pa.DictionaryArray.from_arrays(range(len(array)), view(array))
    ),
    "sliced view": Form(text, lambda array: view(pa.concat_arrays([array[:3], array]))[3:]),
    "list view": Form(is_.is_list, list_view(pa.ListViewArray)),
    "large list view": Form(is_.is_list, list_view(pa.LargeListViewArray)),
    "array capsule": Form(lambda type: not is_.is_struct(type), lambda array: ArrayCapsule(sliced(array))),
    "stream capsule": Form(lambda type: not is_.is_struct(type), lambda array: StreamCapsule(chunked(array))),
    "decimal32": decimal_width(pa.decimal32, 9),
    "decimal64": decimal_width(pa.decimal64, 18),
    "decimal256": decimal_width(pa.decimal256, 38),
    "date64": Form(is_.is_date, lambda array: array.cast(pa.date64())),
    **{f"in {unit}": time_unit(unit) for unit in TICKS_A_SECOND},
    "numpy": Form(numpy_native, numpy, valid),
    "numpy with NaT": Form(lambda type: numpy_native(type) and not number(type), numpy),
    "numpy strided": Form(numpy_native, lambda array: np.repeat(numpy(array), 3)[::3], valid),
    "numpy backwards": Form(numpy_native, lambda array: numpy(backwards(array))[::-1], valid),
    "numpy big-endian": Form(numpy_native, lambda array: big_endian(numpy(array)), valid),
    "numpy record field": Form(numpy_native, record_field, valid),
    "numpy masked": Form(numpy_native, masked),
    "numpy U and S": Form(text, fixed_text, fits_numpy_text),
    "numpy U big-endian": Form(
        string, lambda array: big_endian(fixed_text(backwards(array)))[::-1], fits_numpy_text
    ),
    "numpy StringDType": Form(
        string, lambda a: np.array(a.to_pylist(), np.dtypes.StringDType(na_object=None))
    ),
    "numpy object": Form(python_native, objects),
    "list": Form(python_native, python_values),
    "list with types": Form(python_scalar, python_values, exact_in_python, needs_types=True),
    "list of NumPy scalars": Form(number, lambda array: list(numpy(array)), valid),
    "pandas": Form(
        lambda type: flat(type) and python_scalar(type) and not is_.is_decimal(type),
        lambda array: array.to_pandas().set_axis(range(len(array), 0, -1)),
        lambda array: (
            valid(array) if number(array.type) and not is_.is_floating(array.type) else not_nan(array)
        ),
    ),
    "pandas nullable": Form(number, pandas_nullable, not_nan),
    "pandas object": Form(python_native, lambda array: pd.Series(objects(array), dtype=object), not_nan),
    "pandas string": Form(string, lambda array: pd.Series(array.to_pylist(), dtype="string[python]")),
    "pandas Arrow": Form(anything, lambda array: pd.Series(pd.arrays.ArrowExtensionArray(array)), not_nan),
    "pandas categorical": Form(
        lambda type: string(type) or type in (pa.int32(), pa.int64()),
        lambda array: array.dictionary_encode().to_pandas(),
    ),
    "polars": Form(in_polars, lambda array: pl.Series(array)),
    "polars categorical": Form(string, lambda array: pl.Series(array).cast(pl.Categorical)),
}


def in_form(case, form, rows):
    """Return those of the rows that a form can hold, their columns in that form, and their ``types=``.

    Columns of a type that the form does not take stay as they are. If it takes none, the result is None.
    """
    taken = [form.takes(column.type) for column in case.columns]
    if not any(taken):
        return None
    for column, converts in zip(case.columns, taken, strict=True):
        rows = rows[form.keeps(column)[rows]] if converts else rows
    plain = case.take(rows).columns
    columns = [
        form.make(column) if converts else column for column, converts in zip(plain, taken, strict=True)
    ]
    return rows, columns, case.types or ([column.type for column in plain] if form.needs_types else None)
