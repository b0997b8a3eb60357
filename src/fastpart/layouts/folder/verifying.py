"""Lists a bucketed folder's files for `verify_buckets`, and finds the problems that their names and footers show."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart.errors import RecoveryError
from fastpart.io.commit.journal import MANIFEST, Journal
from fastpart.io.commit.locks import is_held_by
from fastpart.io.commit.nesting import OpenCommit
from fastpart.io.commit.recovery import check_recoverable
from fastpart.io.options import ReadOptions
from fastpart.io.scan.column_mapping import ScanCache
from fastpart.io.scan.files import open_snapshots
from fastpart.io.scan.snapshots import Snapshot, take_snapshot
from fastpart.io.storage.location import Location
from fastpart.keys import Types, parse_type, spark_type_name
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import SortColumn, as_names, resolve_names
from fastpart.keys.types import VARCHAR
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.registry import SPARK, find_layout, get_layout_class
from fastpart.layouts.row_checks import InBucket, OrderClaim, RowChecker
from fastpart.layouts.verifying import FileToVerify, Problem, TableToVerify
from fastpart.partitioners import SCHEMES


@dataclass(frozen=True)
class _Expected:
    """The layout that is checked: what the caller states, and the rest from the manifest."""

    by: list[str]
    num_buckets: int
    sort_by: list[str]
    scheme: str
    types: Types


def list_files_to_verify(folder: Location, stated: StatedLayout) -> TableToVerify:
    snapshot = take_snapshot(folder, allows_damage=True)
    commit_problems = [problem for problem in map(_check_commit, snapshot.open_commits) if problem]
    layout = find_layout(snapshot) if snapshot.is_folder else None
    expected = _resolve_expected(stated, layout, folder)
    parse_bucket = get_layout_class(expected.scheme).parse_bucket
    files = [
        FileToVerify(name, parse_bucket(name.rpartition("/")[2]))
        for name, size in snapshot.files.items()
        if size
    ]

    cache = ScanCache()
    stored_key_types = snapshot.root.store.run_tasks(
        lambda file: _open_file(file, snapshot, expected, cache), files
    )
    if files and all(file.fragment is None and file.problems[0].kind == "type" for file in files):
        raise ValueError(files[0].problems[0].message)  # The fault is in the names that were given.
    key_types = _choose_key_types(stored_key_types, expected, layout)

    schema = layout.schema if layout else None
    for file, stored in zip(files, stored_key_types, strict=True):
        _check_name(file, expected, layout)
        if stored is None:
            continue
        if stored != key_types:
            file.report(
                "type", f"its key is stored as {', '.join(stored)}, but the table's is {', '.join(key_types)}"
            )
        elif schema is not None:
            _check_columns(file, schema)
        file.checker = _make_checker(file, expected, key_types, needs_cast=stored != key_types)
    return TableToVerify(
        by=expected.by,
        key_types=key_types,
        num_buckets=expected.num_buckets,
        sort_by=expected.sort_by,
        scheme=expected.scheme,
        files=files,
        columns=list(dict.fromkeys([*expected.by, *expected.sort_by])),
        problems=commit_problems,
        is_layout_certain=False,
    )


def _resolve_expected(stated: StatedLayout, layout: Layout | None, folder: Location) -> _Expected:
    by, num_buckets, sort_by, scheme = as_names(stated.by), stated.num_buckets, stated.sort_by, stated.scheme
    if layout:
        by = by or layout.by
        num_buckets = layout.num_buckets if num_buckets is None else num_buckets
        sort_by = layout.sort_by if sort_by is None else sort_by
        scheme = scheme or layout.scheme
    elif not by or num_buckets is None:
        raise ValueError(f"{folder} has no {MANIFEST}, so give its key columns and its number of buckets")
    return _Expected(
        by,
        check_count(num_buckets, "the number of buckets"),
        as_names(sort_by),
        scheme or SPARK,
        stated.types,
    )


def _check_commit(commit: OpenCommit) -> Problem | None:
    """A commit whose writer is at work is healthy, and so is one that has ended since."""
    table, journal = commit.table, commit.journal
    if is_held_by(table, journal.writer):
        return None
    message = "a write was cut short, so Spark may see part of it; the next write clears it away"
    try:
        check_recoverable(table, journal)
    except RecoveryError as error:
        message = str(error)
    return Problem(".", "commit", message) if Journal.read(table) == journal else None


def _open_file(
    file: FileToVerify, snapshot: Snapshot, expected: _Expected, cache: ScanCache
) -> list[str] | None:
    """Give the file its fragment, and return the types that its key is stored in; or report why that cannot be done."""
    location = snapshot.root / file.name
    try:
        source = open_snapshots(
            [Snapshot(location.parent, {location.name: snapshot.files[file.name]})],
            ReadOptions("parquet"),
            cache=cache,
        )
    except ValueError as error:
        file.report("unreadable", str(error))
        return None
    try:
        resolve_names(source.schema.names, expected.sort_by)
        source = source.with_keys(expected.by)
        # Stating an interval's type lets it be read as the count that it is stored as.
        opaque = source.files[0].metadata.logical_types.unsupported
        source = source.with_types(
            {name: source.schema.field(name).type for name in opaque if "interval" in opaque[name]}
        )
        key_types = [_name_key_type(source.schema.field(key).type) for key in source.keys]
    except (ValueError, TypeError) as error:
        file.report("type", str(error))
        return None
    file.fragment = source.files[0]
    return key_types


def _name_key_type(data_type: pa.DataType) -> str:
    """Parquet holds an interval as a plain count, which hashes and sorts alike."""
    return spark_type_name(data_type).replace("interval day to second", "bigint")


def _choose_key_types(
    stored_key_types: list[list[str] | None], expected: _Expected, layout: Layout | None
) -> list[str]:
    """Return the key's types in the table: as stated, or else as the manifest has them, or else as most files do."""
    if layout:
        names = resolve_names(list(layout.columns), expected.by)
        defaults = [_name_key_type(parse_type(layout.columns[name])) for name in names]
    else:
        counts = Counter(tuple(types) for types in stored_key_types if types is not None)
        defaults = list(max(counts, key=counts.__getitem__, default=()))
    stated = types_in_order(expected.types, expected.by)
    return [
        _name_key_type(parse_type(given)) if given else default
        for given, default in zip(stated, defaults, strict=False)
    ]


def _check_name(file: FileToVerify, expected: _Expected, layout: Layout | None) -> None:
    if file.bucket is None:
        example = get_layout_class(expected.scheme).make_file_name("x", bucket=3, number=0, codec="none")
        file.report(
            "name", f"its name gives no bucket (as in {example}), so a bucketed scan fails or misreads it"
        )
    elif file.bucket >= expected.num_buckets:
        file.report(
            "bucket",
            f"there is no bucket {file.bucket} among {expected.num_buckets}, so joins skip this file",
        )
    if layout and not layout.is_in_partition_folder(file.name):
        folders = "".join(f"{name}=.../" for name in layout.partition_by) or "the table's own folder"
        file.report("folder", f"Spark looks for files only in {folders}")


def _check_columns(file: FileToVerify, schema: pa.Schema) -> None:
    """Report what a read of the table would refuse: a column of another type, or a folder's value that is not of its type."""
    assert file.fragment is not None
    fragment = replace(file.fragment, name=file.name, typed_columns=frozenset())
    try:
        fragment.with_table_schema(schema)
    except ValueError as error:
        file.report("type", str(error))
    try:
        replace(fragment, typed_columns=frozenset(schema.names)).partition_values(schema)
    except ValueError as error:
        file.report("folder", str(error))


def _make_checker(
    file: FileToVerify, expected: _Expected, key_types: list[str], *, needs_cast: bool
) -> RowChecker:
    assert file.fragment is not None
    names = file.fragment.schema.names
    order = OrderClaim([SortColumn(name) for name in resolve_names(names, expected.sort_by)])
    if file.bucket is None:
        return RowChecker(None, order)
    partitioner, keys = SCHEMES[expected.scheme](expected.num_buckets), resolve_names(names, expected.by)
    if needs_cast:
        return RowChecker(
            _InBucketAfterCast(partitioner, keys, list(map(parse_type, key_types)), file.bucket), order
        )
    # Only its spelling tells a varchar, which Hive 1 places unlike a string.
    stated = types_in_order(expected.types, expected.by)
    varchars = [given if isinstance(given, str) and VARCHAR.fullmatch(given) else None for given in stated]
    return RowChecker(InBucket(partitioner, keys, varchars, file.bucket), order)


class _InBucketAfterCast(InBucket):
    """The claim about a file whose key is stored in another type than the table's. That has been reported already."""

    def mark_misplaced(self, batch: pa.RecordBatch) -> NDArray[np.bool_]:
        try:
            return super().mark_misplaced(batch)
        except (ValueError, TypeError):  # Spark cannot read these values as the table's type either.
            return np.zeros(batch.num_rows, np.bool_)
