"""Merges the types that pyarrow finds in blocks of JSON as Spark would, and gives each block the merged ones.

An object is a struct here, and so is a whole line. A ``path`` is the names of the fields that lead to a value.
"""

from collections.abc import Iterator

import pyarrow as pa

from fastpart import _compute as pc

FieldPath = tuple[str, ...]

NO_FIELDS = pa.struct([])
# Objects whose keys are data, such as ids, would take memory that grows with the square of their number.
MAX_FIELDS = 5000
MAX_EXACT_INTEGER = 2**53  # A double holds every integer up to this.


def describe_field(path: FieldPath) -> str:
    return f"field {'.'.join(path)!r}"


def to_schema(fields: pa.StructType) -> pa.Schema:
    """``pa.schema(fields)`` would cut each name at a NUL character, and so lose that field's values."""
    return pa.schema(list(fields))


def merge_types(ours: pa.DataType, theirs: pa.DataType, path: FieldPath = ()) -> pa.DataType:
    """Return the type that holds the values of both, or raise."""
    if ours == theirs or theirs == pa.null():
        return ours
    if ours == pa.null():
        return theirs
    if {ours, theirs} == {pa.int64(), pa.float64()}:
        return pa.float64()
    if pa.types.is_list(ours) and pa.types.is_list(theirs):
        return pa.list_(merge_types(ours.value_type, theirs.value_type, path))
    if pa.types.is_struct(ours) and pa.types.is_struct(theirs):
        types = {field.name: field.type for field in ours}
        for field in theirs:
            types[field.name] = merge_types(types.get(field.name, pa.null()), field.type, (*path, field.name))
        return pa.struct(types)
    raise ValueError(describe_mixed_field(path, _name_json_type(ours), _name_json_type(theirs)))


def add_fields(fields: pa.StructType, others: pa.StructType) -> pa.StructType:
    """Merge the fields of more lines with those so far, and raise if they conflict or become too many."""
    merged = merge_types(fields, others)
    if merged is not fields:
        count_fields(merged)
    return merged


def describe_mixed_field(path: FieldPath, earlier: str, later: str) -> str:
    return f"{describe_field(path)} changes from {earlier} to {later}, and a column has only one type"


def describe_duplicate_key(path: FieldPath) -> str:
    return f"{describe_field(path)} is a duplicate key: it appears twice in one object"


def _name_json_type(data_type: pa.DataType) -> str:
    if pa.types.is_nested(data_type):
        return "array" if pa.types.is_list(data_type) else "object"
    return {pa.string(): "string", pa.bool_(): "boolean"}.get(data_type, "number")


def count_fields(data_type: pa.DataType) -> int:
    """Count the fields at every depth, and raise if they are too many."""
    if pa.types.is_list(data_type):
        return count_fields(data_type.value_type)
    count = sum(1 + count_fields(field.type) for field in data_type) if data_type.num_fields else 0
    check_field_count(count)
    return count


def check_field_count(count: int) -> None:
    if count > MAX_FIELDS:
        raise ValueError(
            f"there are over {MAX_FIELDS:,} different fields, as when the keys of an object are data"
        )


def find_dates(data_type: pa.DataType) -> pa.DataType | None:
    """Return only the parts of a type that pyarrow took for timestamps, as strings; or None if there are none."""
    if pa.types.is_list(data_type):
        item = find_dates(data_type.value_type)
        return None if item is None else pa.list_(item)
    if pa.types.is_struct(data_type):
        found = [(field.name, dates) for field in data_type if (dates := find_dates(field.type)) is not None]
        return pa.struct(found) if found else None
    return pa.string() if pa.types.is_timestamp(data_type) else None


def arrange_as_spark(data_type: pa.DataType, path: FieldPath = ()) -> pa.DataType | None:
    """Sort fields by name, which decides a struct's hash, and drop those with no name and objects that are always empty."""
    if pa.types.is_list(data_type):
        item = arrange_as_spark(data_type.value_type, path)
        return None if item is None else pa.list_(item)
    if not pa.types.is_struct(data_type):
        return data_type
    fields = []
    spellings: dict[str, str] = {}
    for field in sorted(data_type, key=lambda field: field.name.encode("utf-16-be")):  # Java's order.
        other = spellings.setdefault(field.name.lower(), field.name)
        if other != field.name:
            raise ValueError(
                f"{describe_field((*path, other))} and {describe_field((*path, field.name))} differ only in letter "
                "case, which Spark refuses too"
            )
        if field.name and (arranged := arrange_as_spark(field.type, (*path, field.name))) is not None:
            fields.append((field.name, arranged))
    return pa.struct(fields) if fields else None


def with_strings_for_nulls(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_list(data_type):
        return pa.list_(with_strings_for_nulls(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, with_strings_for_nulls(field.type)) for field in data_type])
    return pa.string() if data_type == pa.null() else data_type


def iter_leaves(values: pa.Array, path: FieldPath = ()) -> Iterator[tuple[FieldPath, pa.Array]]:
    if pa.types.is_list(values.type):
        yield from iter_leaves(values.values, path)
    elif pa.types.is_struct(values.type):
        for position, field in enumerate(values.type):
            yield from iter_leaves(values.field(position), (*path, field.name))
    else:
        yield path, values


def conform(values: pa.Array, wanted: pa.DataType, path: FieldPath = ()) -> pa.Array:
    """Give a block's values, which must not be a slice, a type that theirs was merged into."""
    if values.type == wanted:
        return values
    if values.type == pa.null():
        return pa.nulls(len(values), wanted)
    is_null = pc.is_null(values) if values.null_count else None
    if pa.types.is_list(wanted):
        items = conform(values.values, wanted.value_type, path)
        return pa.ListArray.from_arrays(values.offsets, items, wanted, mask=is_null)
    if pa.types.is_struct(wanted):
        children = []
        for field in wanted:
            position = values.type.get_field_index(field.name)
            child = values.field(position) if position >= 0 else pa.nulls(len(values))
            children.append(conform(child, field.type, (*path, field.name)))
        return pa.StructArray.from_arrays(children, fields=list(wanted), mask=is_null)
    try:
        return values.cast(wanted)
    except pa.ArrowInvalid:
        extreme = max(pc.min(values).as_py(), pc.max(values).as_py(), key=abs)
        raise ValueError(describe_inexact_integer(path, extreme)) from None


def describe_inexact_integer(path: FieldPath, value: int) -> str:
    reason = "is too long for a double, which its other values need"
    if not -(2**63) <= value < 2**63:
        reason = "does not fit 64 bits"
    return f"{describe_field(path)} holds the integer {value}, which {reason}. Write its values in quotes"
