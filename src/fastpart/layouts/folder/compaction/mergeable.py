"""Decides which Parquet files can become one, so that every reader sees the rows and types that it saw before."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart import _compute as pc
from fastpart._arrow.metadata import PANDAS, PandasView
from fastpart._arrow.schemas import merge_schemas
from fastpart.io.formats.access import read_first_dictionary, translate_read_errors
from fastpart.io.formats.parquet.copyable import describe_leaf_type
from fastpart.io.formats.parquet.writer import ParquetOptions
from fastpart.io.scan.column_mapping import ScanCache
from fastpart.io.scan.snapshots import Snapshot
from fastpart.io.sink import Sink, wrap_without_closing
from fastpart.io.storage.fetch import open_unchanged
from fastpart.keys import logical_type
from fastpart.keys.names import has_column, match_names
from fastpart.keys.nested import leaf_arrays
from fastpart.keys.types import is_number, is_same_nesting, pair_child_fields, plain_type
from fastpart.layouts.folder.compaction.stored_file import StoredFile
from fastpart.layouts.folder.compaction.writer_settings import choose_parquet_options

_FIELD_ID = b"PARQUET:field_id"
_PROBE_ROWS = 1 << 16


@dataclass(frozen=True)
class InspectedFile:
    """A file, whether pyarrow can write it again without loss, and the members of its ordered dictionaries."""

    file: StoredFile
    is_rewritable: bool
    ordered_categories: Hashable


class RewriteCheck:
    """Tells whether pyarrow can write a file again without loss. It keeps its answer for each schema that it has tried."""

    def __init__(self) -> None:
        self._keeps_types: dict[Hashable, bool] = {}

    def can_rewrite(self, file: StoredFile, footer: pq.FileMetaData) -> bool:
        meaning = file.fragment.metadata.logical_types
        # A type that Arrow lacks would be lost, and so would a named index that pandas kept in the footer alone.
        if meaning.unsupported or meaning.range_indexes or _has_fastparquet_types(footer):
            return False
        leaves = _describe_leaves(footer)
        key = leaves, tuple(map(str, file.schema.types))
        if key not in self._keeps_types:
            self._keeps_types[key] = _describe_rewritten_leaves(file) == leaves
        return self._keeps_types[key] and not _has_int96_nanoseconds(file)


def inspect_files(snapshot: Snapshot) -> list[InspectedFile]:
    check = RewriteCheck()

    cache = ScanCache()

    def inspect(name: str) -> InspectedFile:
        file, footer = StoredFile.open(snapshot.root / name, name, snapshot.files[name], cache)
        if not check.can_rewrite(file, footer):
            return InspectedFile(file, is_rewritable=False, ordered_categories=())
        return InspectedFile(file, is_rewritable=True, ordered_categories=_read_ordered_categories(file))

    names = [name for name, size in snapshot.files.items() if size]
    return snapshot.root.store.run_tasks(inspect, names)


def _has_fastparquet_types(footer: pq.FileMetaData) -> bool:
    """pyarrow does not see fastparquet's categories, and writes its durations as times of day."""
    pandas_metadata = (footer.metadata or {}).get(PANDAS, b"")
    return "fastparquet" in (footer.created_by or "") and (
        b'"categorical"' in pandas_metadata or b'"timedelta64' in pandas_metadata
    )


def _describe_leaves(footer: pq.FileMetaData) -> tuple[str, ...]:
    return tuple(map(describe_leaf_type, footer.schema))


def _describe_rewritten_leaves(file: StoredFile) -> tuple[str, ...] | None:
    """Write the file's columns with no rows. pyarrow cannot write ENUM, say, nor INT96 beside INT64 timestamps."""
    stream, schema = pa.BufferOutputStream(), file.schema
    try:
        Sink(parquet=choose_parquet_options([file], schema, ParquetOptions())).write(
            lambda _: wrap_without_closing(stream), schema, []
        )
    except (ValueError, TypeError, pa.ArrowException):
        return None
    return _describe_leaves(pq.read_metadata(pa.BufferReader(stream.getvalue())))


def _has_int96_nanoseconds(file: StoredFile) -> bool:
    """INT96 is read in microseconds, which is all that Spark writes. Other writers may have stored more."""
    fragment, names = file.fragment, sorted(file.fragment.metadata.logical_types.int96)
    if not names or file.settings.spark_schema:
        return False
    with (
        translate_read_errors(fragment.file, "parquet", fragment.csv),
        open_unchanged(fragment.file, fragment.metadata.stamp) as stream,
    ):
        in_micros, in_nanos = (
            pq.ParquetFile(stream, coerce_int96_timestamp_unit=unit).iter_batches(_PROBE_ROWS, columns=names)
            for unit in ("us", "ns")
        )
        for micros, nanos in zip(map(_list_times, in_micros), map(_list_times, in_nanos), strict=True):
            # Distant dates overflow in nanoseconds, and so does this product.
            if any(
                not pc.multiply(coarse, 1000).equals(fine) for coarse, fine in zip(micros, nanos, strict=True)
            ):
                return True
    return False


def _list_times(batch: pa.RecordBatch) -> list[pa.Array]:
    leaves = (leaf for column in batch.columns for leaf in leaf_arrays(column))
    return [leaf.view(pa.int64()) for leaf in leaves if pa.types.is_timestamp(leaf.type)]


def _read_ordered_categories(file: StoredFile) -> Hashable:
    contents = file.fragment.metadata
    names = [
        field.name for field in contents.schema if pa.types.is_dictionary(field.type) and field.type.ordered
    ]
    dictionaries = {name: read_first_dictionary(file.fragment.file, contents, name) for name in names}
    return tuple(
        (name, tuple(members.to_pylist())) for name, members in dictionaries.items() if members is not None
    )


class _MergeKey(NamedTuple):
    """What two files must share to merge at all."""

    folder: str
    bucket: int | None
    calendar: str
    has_int96: bool
    ordered_categories: Hashable


def group_mergeable(
    files: list[InspectedFile], parse_bucket: Callable[[str], int | None] | None, keys: Collection[str] | None
) -> list[list[StoredFile]]:
    """Sort files into sets within which any may merge. ``keys`` are the bucket columns, if a manifest names them."""
    candidates: dict[_MergeKey, list[StoredFile]] = defaultdict(list)
    unmergeable = []
    for inspected in files:
        file = inspected.file
        if not inspected.is_rewritable:
            unmergeable.append([file])
            continue
        folder, _, name = file.name.rpartition("/")
        meaning = file.fragment.metadata.logical_types
        key = _MergeKey(
            folder=folder,
            bucket=parse_bucket(name) if parse_bucket else None,
            calendar=str(meaning.calendar),
            # Readers take INT96 for another type than INT64, unless a manifest says what the column is.
            has_int96=bool(meaning.int96 and (keys is None or meaning.calendar)),
            ordered_categories=inspected.ordered_categories,
        )
        candidates[key].append(file)

    def may_be_key(name: str) -> bool:
        return parse_bucket is not None and (keys is None or has_column(list(keys), name))

    return [
        group for same_key in candidates.values() for group in _group_by_schema(same_key, may_be_key)
    ] + unmergeable


@dataclass
class _Group:
    files: list[StoredFile]
    schema: pa.Schema | None  # That of all its files together; None until one has rows.

    def try_add(self, file: StoredFile, may_be_key: Callable[[str], bool]) -> bool:
        """Add the file, unless that would change what a reader sees of it or of the others."""
        if file.fragment.num_rows:
            merged = file.schema if self.schema is None else _merge_without_loss(self, file, may_be_key)
            if merged is None:
                return False
            self.schema = merged
        self.files.append(file)
        return True


def _group_by_schema(files: list[StoredFile], may_be_key: Callable[[str], bool]) -> list[list[StoredFile]]:
    groups = [_Group([], None)]
    for file in files:
        if not any(group.try_add(file, may_be_key) for group in groups):
            groups.append(_Group([file], file.schema))
    return [group.files for group in groups]


def _merge_without_loss(
    group: _Group, file: StoredFile, may_be_key: Callable[[str], bool]
) -> pa.Schema | None:
    assert group.schema is not None
    if group.schema.equals(file.schema, check_metadata=True):
        return group.schema
    try:
        merged, _ = merge_schemas(
            [(group.files[0].fragment.file, group.schema), (file.fragment.file, file.schema)]
        )
    except ValueError:
        if _are_unrelated(group.schema, file.schema):
            raise
        return None
    return (
        merged
        if all(_reads_the_same(old, merged, may_be_key) for old in (group.schema, file.schema))
        else None
    )


def _reads_the_same(old: pa.Schema, merged: pa.Schema, may_be_key: Callable[[str], bool]) -> bool:
    old_view, new_view = PandasView.of(old), PandasView.of(merged)
    if (
        old_view.index_columns != new_view.index_columns
        or old_view.label_levels != new_view.label_levels
        or not old_view.dtypes.items() <= new_view.dtypes.items()
    ):
        return False
    for new_field, position in zip(merged, match_names(old.names, merged.names), strict=True):
        if position is None or old.field(position).type == pa.null():
            continue
        old_field = old.field(position)
        if not _keeps_meaning(old_field, new_field):
            return False
        if may_be_key(new_field.name) and logical_type(old_field.type) != logical_type(new_field.type):
            return False  # A key's type decides its bucket.
    return True


def _keeps_meaning(old: pa.Field, new: pa.Field) -> bool:
    """Tell whether a column has at most been widened."""
    if old.type == pa.null():
        return True
    if _without_field_id(old) != _without_field_id(new):
        return False
    if any(
        is_of_class(old.type) != is_of_class(new.type)
        for is_of_class in (pa.types.is_dictionary, pa.types.is_decimal)
    ):
        return False
    if is_same_nesting(old.type, new.type):
        return all(
            old_child is None or (new_child is not None and _keeps_meaning(old_child, new_child))
            for old_child, new_child in pair_child_fields(old.type, new.type)
        )
    if pa.types.is_temporal(old.type):
        has_same_zone = getattr(old.type, "tz", None) == getattr(new.type, "tz", None)
        old_unit, new_unit = getattr(old.type, "unit", None), getattr(new.type, "unit", None)
        return has_same_zone and (
            old_unit == new_unit or new_unit != "ns"
        )  # Nanoseconds would narrow its range of dates.
    is_extension = isinstance(old.type, pa.BaseExtensionType) or isinstance(new.type, pa.BaseExtensionType)
    return old.type == new.type or not is_extension


def _without_field_id(field: pa.Field) -> dict[bytes, bytes]:
    return {key: value for key, value in (field.metadata or {}).items() if key != _FIELD_ID}


def _are_unrelated(first: pa.Schema, second: pa.Schema) -> bool:
    """Tell whether two files cannot be parts of one table: they share no column, or one is text there and numbers here."""
    try:
        positions = match_names(first.names, second.names)
    except ValueError:
        return False
    shared = [
        (first.field(position).type, field.type)
        for position, field in zip(positions, second, strict=True)
        if position is not None
    ]
    return not shared or any(
        _classify(one) != _classify(other) for one, other in shared if pa.null() not in (one, other)
    )


def _classify(data_type: pa.DataType) -> Literal["number", "time", "nested", "text"]:
    data_type = plain_type(data_type)
    if is_number(data_type) or pa.types.is_boolean(data_type):
        return "number"
    if pa.types.is_temporal(data_type):
        return "time"
    return "nested" if data_type.num_fields else "text"
