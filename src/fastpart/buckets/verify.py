"""Checks what Spark takes on trust about a bucketed table."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, as_table
from fastpart._arrow.take import take_table
from fastpart._checks import check_count
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.buckets.explain import Sample, explain
from fastpart.buckets.findings import Kind, Problem, Verification
from fastpart.errors import RecoveryError
from fastpart.io.commit.journal import MANIFEST, Journal
from fastpart.io.commit.locks import is_held_by
from fastpart.io.commit.nesting import OpenCommit
from fastpart.io.commit.recovery import check_recoverable
from fastpart.io.options import ReadOptions
from fastpart.io.partition_paths import folder_values
from fastpart.io.scan.files import Files, open_snapshots
from fastpart.io.scan.fragments import plan_prefetch
from fastpart.io.scan.snapshots import Snapshot, retry_after_commits, take_snapshot
from fastpart.io.storage.location import Location, locate
from fastpart.keys import Types, parse_type, spark_type_name
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import Names, as_names, resolve_names
from fastpart.keys.types import VARCHAR
from fastpart.layouts import SPARK, Layout, is_iceberg, layout_class, layout_of
from fastpart.layouts.row_checks import OrderCheck
from fastpart.partitioners import SCHEMES, Partitioner

_INTERVAL = "interval day to second"
_SAMPLED_FILES = 512
_SAMPLED_ROWS = 64


@dataclass
class _File:
    name: str
    bucket: int | None
    source: Files | None = None
    key_types: list[str] = field(default_factory=list)
    num_rows: int = 0
    problems: list[Problem] = field(default_factory=list)

    def report(self, kind: Kind, message: str, rows: int = 0) -> None:
        self.problems.append(Problem(self.name, kind, message, rows))


def verify_buckets(
    path: Any,
    by: Names | None = None,
    num_buckets: int | None = None,
    sort_by: Names | None = None,
    *,
    scheme: str | None = None,
    types: Types = None,
    memory_limit: int | str | None = None,
    filesystem: Any = None,
    progress: Progress | None = None,
) -> Verification:
    """Check that every row of a Parquet table lies in the bucket, and the order, that its readers expect.

    Only key and sort columns are read. What is not given comes from the manifest, which Spark's own tables lack.

    Args:
        path, filesystem: The table's folder, and the pyarrow or fsspec filesystem that holds it; or a
            PyIceberg table, whose files are checked in all columns, against all that the manifests say of them.
        by, num_buckets, sort_by, scheme: The layout, as the DDL has it.
        types: The key's types in the DDL; by default those of the manifest, or of most files.
        memory_limit: Bounds the batches that are read.
        progress: A function of a step's name and the share of it that is done.

    Raises:
        ValueError: The layout is neither given nor in a manifest, or names a column that no file has.

    >>> _ = fp.write_buckets(pa.table({"id": range(100)}), "hundred", by="id", num_buckets=4)
    >>> fp.verify_buckets("hundred").ok, fp.verify_buckets("hundred", num_buckets=8).explanations
    (True, ['They would be in place with 4 buckets.'])
    """
    if is_iceberg(path):
        from fastpart.buckets.iceberg_verify import verify
        from fastpart.layouts.iceberg.layout import IcebergLayout

        own = IcebergLayout.of(path.metadata)
        own.check_stated(by, num_buckets, sort_by, scheme)
        return verify(path, own, Budget.of(memory_limit), progress)
    folder, budget = locate(path, filesystem), Budget.of(memory_limit)
    return retry_after_commits(
        lambda: _verify_folder(folder, by, num_buckets, sort_by, scheme, types, budget, progress)
    )


def _verify_folder(
    folder: Location,
    by: Names | None,
    num_buckets: int | None,
    sort_by: Names | None,
    scheme: str | None,
    types: Types,
    budget: Budget,
    progress: Progress | None,
) -> Verification:
    snapshot = take_snapshot(folder, allows_damage=True)
    commit_problems = list(filter(None, map(_check_commit, snapshot.open_commits)))
    layout, root, sizes = (
        layout_of(snapshot) if snapshot.is_folder else None,
        snapshot.root,
        snapshot.files,
    )
    if layout is None and (not by or num_buckets is None):
        raise ValueError(f"{folder} has no {MANIFEST}, so give its key columns and its number of buckets")
    keys, sorted_on = as_names(by), as_names(sort_by)
    if layout:
        keys, sorted_on = keys or layout.by, layout.sort_by if sort_by is None else sorted_on
        num_buckets = layout.num_buckets if num_buckets is None else num_buckets
    count = check_count(num_buckets, "the number of buckets")
    kind = layout_class(scheme := scheme or (layout.scheme if layout else SPARK))
    schema = layout.schema if layout else None
    files = [_File(name, kind.bucket_of(name.rpartition("/")[2])) for name in sizes if sizes[name]]
    run_each(
        lambda file: _open(file, root, sizes[file.name], keys, sorted_on), files, waits=root.store.has_latency
    )
    if files and all(file.source is None and file.problems[0].kind == "type" for file in files):
        raise ValueError(files[0].problems[0].message)  # The fault is in the names that were given.
    declared = _declared_types(files, keys, types, layout)
    # Only its spelling tells a varchar, which Hive 1 places unlike a string.
    spelled = [
        own if isinstance(own, str) and VARCHAR.fullmatch(own) else None
        for own in types_in_order(types, keys)
    ]
    meter = ProgressMeter(progress, "Checking", sum(sizes.values()))

    opened = [file for file in files if file.source]
    pieces = [file.source.files[0] for file in opened if file.source]
    columns = list(dict.fromkeys([*keys, *sorted_on]))
    ahead = dict(
        zip((file.name for file in opened), plan_prefetch(pieces, columns, budget.in_transit), strict=True)
    )

    def check(file: _File) -> None:
        _check_name(file, count, layout, kind)
        if schema is not None and file.source and file.key_types == declared:
            _check_columns(file, file.source, schema)
        try:
            if file.source:
                _check_rows(
                    file,
                    file.source,
                    declared,
                    SCHEMES[scheme](count),
                    spelled,
                    sorted_on,
                    ahead[file.name].batches(columns, budget=budget, meter=meter),
                )
        except ValueError as error:
            file.report("unreadable", str(error))

    run_each(check, files)
    problems = commit_problems + [problem for file in files for problem in file.problems]
    suspects = [file for file in files if any(problem.rows for problem in file.problems)][:_SAMPLED_FILES]
    last_bucket = max((file.bucket or 0 for file in files), default=0)
    return Verification(
        keys,
        declared,
        count,
        sorted_on,
        len(files),
        sum(file.num_rows for file in files),
        problems,
        explain(
            [sample for sample in run_each(lambda file: _sample(file, last_bucket), suspects) if sample],
            declared,
            count,
            scheme,
        ),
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


def _check_columns(file: _File, source: Files, schema: pa.Schema) -> None:
    """Refuse what a read of the table would: a column of another type, or a folder's value that is not of its type."""
    piece = replace(source.files[0], name=file.name, typed=frozenset())
    try:
        piece.under(schema)
    except ValueError as error:
        file.report("type", str(error))
    try:
        replace(piece, typed=frozenset(schema.names)).partition_values(schema)
    except ValueError as error:
        file.report("folder", str(error))


def _open(file: _File, root: Location, size: int, keys: list[str], sort_by: list[str]) -> None:
    try:
        source = open_snapshots(
            [Snapshot((place := root / file.name).parent, {place.name: size})], ReadOptions("parquet")
        )
    except ValueError as error:
        file.report("unreadable", str(error))
        return
    try:
        resolve_names(source.schema.names, sort_by)
        source = source.with_keys(keys)
        # An interval hashes and sorts as the count that it is stored as.
        opaque = source.files[0].contents.meaning.opaque
        source = source.with_types(
            {name: source.schema.field(name).type for name in opaque if "interval" in opaque[name]}
        )
        file.key_types = [
            spark_type_name(source.schema.field(key).type).replace(_INTERVAL, "bigint") for key in source.keys
        ]
        file.source = source
    except (ValueError, TypeError) as error:
        file.report("type", str(error))


def _declared_types(files: list[_File], keys: list[str], types: Types, layout: Layout | None) -> list[str]:
    if layout:
        names = list(layout.columns)
        declared = [layout.columns[name] for name in resolve_names(names, keys)]
    else:
        common = Counter(tuple(file.key_types) for file in files if file.source).most_common(1)
        declared = list(common[0][0]) if common else []
    given = zip(types_in_order(types, keys), declared, strict=False)
    # Parquet holds an interval as a plain count, which hashes alike.
    return [
        (spark_type_name(parse_type(kind or own)) if kind or layout else own).replace(_INTERVAL, "bigint")
        for kind, own in given
    ]


def _check_name(file: _File, count: int, layout: Layout | None, kind: type[Layout]) -> None:
    if file.bucket is None:
        file.report(
            "name",
            f"its name gives no bucket (as in {kind.file_name('x', 3, 0, 'none')}), so a bucketed scan fails or misreads it",
        )
    elif file.bucket >= count:
        file.report("bucket", f"there is no bucket {file.bucket} among {count}, so joins skip this file")
    if layout:
        found = [name.lower() for name in folder_values(file.name)]
        if found != [name.lower() for name in layout.partition_by] or file.name.count("/") != len(found):
            wanted = "".join(f"{name}=.../" for name in layout.partition_by) or "the table's own folder"
            file.report("folder", f"Spark looks for files only in {wanted}")


def _check_rows(
    file: _File,
    source: Files,
    declared: list[str],
    partitioner: Partitioner,
    spelled: Types,
    sort_by: list[str],
    batches: Batches,
) -> None:
    keys = source.keys
    types = spelled
    if file.key_types != declared:
        file.report(
            "type",
            f"its key is stored as {', '.join(file.key_types)}, but the table's is {', '.join(declared)}",
        )
        types = list(map(parse_type, declared))
    sort_by = resolve_names(source.schema.names, sort_by)
    misplaced, example, disorder = 0, "", None
    order = OrderCheck(sort_by)
    for batch in batches:
        if file.bucket is not None:
            try:
                ids = partitioner.assign(batch.select(keys), types=types)
            except (ValueError, TypeError):
                if types is spelled:
                    raise
                ids = np.empty(0, np.int32)  # Spark cannot read these values as the table's type either.
            wrong = np.flatnonzero(ids != file.bucket)
            if len(wrong) and not misplaced:
                example = f"row {file.num_rows + wrong[0]} belongs in bucket {ids[wrong[0]]}"
            misplaced += len(wrong)
        if sort_by and disorder is None and (fall := order.first_fall(batch)) is not None:
            disorder = file.num_rows + fall
        file.num_rows += batch.num_rows
    if misplaced:
        file.report(
            "misplaced", f"{misplaced:,} of {file.num_rows:,} rows are misplaced; {example}", misplaced
        )
    if disorder is not None:
        file.report("order", f"row {disorder} breaks the order by {', '.join(sort_by)}")


def _sample(file: _File, last_bucket: int) -> Sample | None:
    """Return rows from all over the first batch, since a sorted file may start with one key."""
    assert file.source and file.bucket is not None
    batch = next(file.source.batches(file.source.keys))
    rows = np.unique(np.linspace(0, batch.num_rows - 1, _SAMPLED_ROWS).astype(np.int64))
    return Sample(
        file.name,
        file.bucket,
        take_table(as_table(batch), rows).combine_chunks().to_batches()[0],
        last_bucket,
    )
