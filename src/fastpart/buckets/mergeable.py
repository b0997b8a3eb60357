"""Decides which Parquet files can become one, so that every reader sees the rows and types that it saw before."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart import _compute as pc
from fastpart._arrow.metadata import PANDAS, PandasView
from fastpart._arrow.schemas import merge_schemas
from fastpart._runtime.threads import run_each
from fastpart.buckets.merging import StoredFile, style_of
from fastpart.io.formats.base import read_first_dictionary, translate_read_errors
from fastpart.io.formats.parquet.writer import ParquetOptions
from fastpart.io.scan.snapshots import Snapshot
from fastpart.io.sink import Sink, wrap_without_closing
from fastpart.io.storage.fetch import open_unchanged
from fastpart.keys import logical_type
from fastpart.keys.names import has_column, match_names
from fastpart.keys.nested import leaf_arrays
from fastpart.keys.types import is_number, is_same_nesting, pair_child_fields, plain_type

_FIELD_ID = b"PARQUET:field_id"
_PROBE_ROWS = 1 << 16


@dataclass(frozen=True)
class Inspected:
    file: StoredFile
    is_rewritable: bool
    ordered_categories: Hashable


def inspect_files(snapshot: Snapshot) -> list[Inspected]:
    keeps_types: dict[Hashable, bool] = {}  # Nearly all files have one schema, which need be tried only once.

    def inspect(name: str) -> Inspected:
        file, footer = StoredFile.open(snapshot.root / name, name, snapshot.files[name])
        meaning, leaves = file.piece.contents.meaning, _describe_leaves(footer)
        # A type that Arrow lacks would be lost, and so would a named index that pandas kept in the footer alone.
        if meaning.opaque or meaning.counted or _has_fastparquet_types(footer):
            return Inspected(file, False, ())
        key = leaves, tuple(map(str, file.piece.contents.schema.types))
        if key not in keeps_types:
            keeps_types[key] = _describe_rewritten_leaves(file) == leaves
        return Inspected(
            file, keeps_types[key] and not _has_int96_nanoseconds(file), _read_ordered_categories(file)
        )

    names = [name for name, size in snapshot.files.items() if size]
    return run_each(inspect, names, waits=snapshot.root.store.has_latency)


def _has_fastparquet_types(footer: pq.FileMetaData) -> bool:
    """pyarrow does not see fastparquet's categories, and writes its durations as times of day."""
    pandas_metadata = (footer.metadata or {}).get(PANDAS, b"")
    return "fastparquet" in (footer.created_by or "") and (
        b'"categorical"' in pandas_metadata or b'"timedelta64' in pandas_metadata
    )


def _describe_leaves(footer: pq.FileMetaData) -> tuple[str, ...]:
    """Return each Parquet column's type, without what makes no difference to a reader."""

    def describe(leaf: Any) -> str:
        logical = {
            key: value
            for key, value in json.loads(leaf.logical_type.to_json()).items()
            if "converted" not in key
        }
        if logical["Type"] == "Decimal":
            return str(logical)
        is_plain = logical["Type"] == "Int" and logical["isSigned"] and logical["bitWidth"] >= 32
        return f"{leaf.physical_type} {None if is_plain or logical['Type'] == 'None' else logical}"

    return tuple(map(describe, footer.schema))


def _describe_rewritten_leaves(file: StoredFile) -> tuple[str, ...] | None:
    """Write the file's columns with no rows. pyarrow cannot write ENUM, say, nor INT96 beside INT64 timestamps."""
    stream, schema = pa.BufferOutputStream(), file.piece.contents.schema
    try:
        Sink(parquet=style_of([file], schema, ParquetOptions())).write(
            lambda _: wrap_without_closing(stream), schema, []
        )
    except (ValueError, TypeError, pa.ArrowException):
        return None
    return _describe_leaves(pq.read_metadata(pa.BufferReader(stream.getvalue())))


def _has_int96_nanoseconds(file: StoredFile) -> bool:
    """INT96 is read in microseconds, which is all that Spark writes. Other writers may have stored more."""
    piece, names = file.piece, sorted(file.piece.contents.meaning.int96)
    if not names or file.settings.spark_schema:
        return False
    with (
        translate_read_errors(piece.file, "parquet", piece.csv),
        open_unchanged(piece.file, piece.contents.stamp) as stream,
    ):
        in_micros, in_nanos = (
            pq.ParquetFile(stream, coerce_int96_timestamp_unit=unit).iter_batches(_PROBE_ROWS, columns=names)
            for unit in ("us", "ns")
        )
        for micros, nanos in zip(map(_list_times, in_micros), map(_list_times, in_nanos), strict=True):
            # Far dates wrap round in nanoseconds, and so does this product.
            if any(
                not pc.multiply(coarse, 1000).equals(fine) for coarse, fine in zip(micros, nanos, strict=True)
            ):
                return True
    return False


def _list_times(batch: pa.RecordBatch) -> list[pa.Array]:
    leaves = (leaf for column in batch.columns for leaf in leaf_arrays(column))
    return [leaf.view(pa.int64()) for leaf in leaves if pa.types.is_timestamp(leaf.type)]


def _read_ordered_categories(file: StoredFile) -> Hashable:
    contents = file.piece.contents
    names = [
        field.name for field in contents.schema if pa.types.is_dictionary(field.type) and field.type.ordered
    ]
    found = {name: read_first_dictionary(file.piece.file, contents, name) for name in names}
    return tuple((name, tuple(members.to_pylist())) for name, members in found.items() if members is not None)


def group_mergeable(
    files: list[Inspected], bucket_of: Callable[[str], int | None] | None, keys: Collection[str] | None
) -> list[list[StoredFile]]:
    """Sort files into sets within which any may merge. ``keys`` are the bucket columns, if a manifest names them."""
    neighbours: dict[Hashable, list[StoredFile]] = defaultdict(list)
    alone = []
    for each in files:
        file, meaning = each.file, each.file.piece.contents.meaning
        if not each.is_rewritable:
            alone.append([file])
            continue
        folder, _, name = file.name.rpartition("/")
        # Readers take INT96 for another type than INT64, unless a manifest says what the column is.
        has_int96 = bool(meaning.int96 and (keys is None or meaning.calendar))
        neighbours[
            folder, bucket_of and bucket_of(name), str(meaning.calendar), has_int96, each.ordered_categories
        ].append(file)

    def may_be_key(name: str) -> bool:
        return bucket_of is not None and (keys is None or has_column(list(keys), name))

    return [group for own in neighbours.values() for group in _group_by_schema(own, may_be_key)] + alone


@dataclass
class _Group:
    files: list[StoredFile]
    schema: pa.Schema | None  # That of all its files together; None until one has rows.


def _group_by_schema(files: list[StoredFile], may_be_key: Callable[[str], bool]) -> list[list[StoredFile]]:
    groups = [_Group([], None)]
    for file in files:
        own = file.piece.contents.schema
        for group in groups:
            if not file.piece.num_rows:
                break
            if (
                merged := own if group.schema is None else _merge_without_loss(group, file, may_be_key)
            ) is not None:
                group.schema = merged
                break
        else:
            groups.append(group := _Group([], own))
        group.files.append(file)
    return [group.files for group in groups]


def _merge_without_loss(
    group: _Group, file: StoredFile, may_be_key: Callable[[str], bool]
) -> pa.Schema | None:
    ours, theirs = group.schema, file.piece.contents.schema
    assert ours is not None
    if ours.equals(theirs, check_metadata=True):
        return ours
    try:
        merged = merge_schemas([(group.files[0].piece.file, ours), (file.piece.file, theirs)])[0]
    except ValueError:
        if _are_unrelated(ours, theirs):
            raise
        return None
    view = PandasView.of(merged)
    for own in ours, theirs:
        own_view = PandasView.of(own)
        if (
            own_view.index_columns != view.index_columns
            or own_view.label_levels != view.label_levels
            or not own_view.dtypes.items() <= view.dtypes.items()
        ):
            return None
        for field, at in zip(merged, match_names(own.names, merged.names), strict=True):
            if at is None or (old := own.field(at)).type == pa.null():
                continue
            # A key's type decides its bucket.
            if not _keeps_meaning(old, field) or (
                may_be_key(field.name) and logical_type(old.type) != logical_type(field.type)
            ):
                return None
    return merged


def _keeps_meaning(old: pa.Field, new: pa.Field) -> bool:
    """Tell whether a column has at most been widened. Nanoseconds would narrow its range of dates."""
    kind, other = old.type, new.type
    if kind == pa.null():
        return True
    marks = [
        {key: value for key, value in (each.metadata or {}).items() if key != _FIELD_ID}
        for each in (old, new)
    ]
    if marks[0] != marks[1] or pa.types.is_dictionary(kind) != pa.types.is_dictionary(other):
        return False
    if pa.types.is_decimal(kind) != pa.types.is_decimal(other):
        return False
    if is_same_nesting(kind, other):
        pairs = pair_child_fields(kind, other)
        return all(
            ours is None or (theirs is not None and _keeps_meaning(ours, theirs)) for ours, theirs in pairs
        )
    if pa.types.is_temporal(kind):
        return all(
            getattr(kind, part, None) == getattr(other, part, None) or (part == "unit" and other.unit != "ns")
            for part in ("tz", "unit")
        )
    return kind == other or not (
        isinstance(kind, pa.BaseExtensionType) or isinstance(other, pa.BaseExtensionType)
    )


def _are_unrelated(ours: pa.Schema, theirs: pa.Schema) -> bool:
    """Tell whether two files cannot be parts of one table: they share no column, or one is text there and numbers here."""

    def family_of(kind: pa.DataType) -> str:
        kind = plain_type(kind)
        if is_number(kind) or pa.types.is_boolean(kind):
            return "number"
        return "time" if pa.types.is_temporal(kind) else "nested" if kind.num_fields else "text"

    with suppress(ValueError):
        positions = match_names(ours.names, theirs.names)
        pairs = [
            (ours.field(at).type, field.type)
            for at, field in zip(positions, theirs, strict=True)
            if at is not None
        ]
        return not pairs or any(
            family_of(one) != family_of(other) for one, other in pairs if pa.null() not in (one, other)
        )
    return False
