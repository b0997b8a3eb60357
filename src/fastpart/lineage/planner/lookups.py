"""Plans a look-up: a scan of the buckets that some keys fall in, and a filter for those keys.

A join of a table with a few rows in memory reads the table in the same way.
"""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.take import take_table, to_mask
from fastpart._runtime.threads import get_num_threads
from fastpart._sizes import format_count
from fastpart.io.scan.fragments import select_fields
from fastpart.io.scan.pruning import ExpressionFilter, KeyFilter
from fastpart.keys.casts import cast_exactly
from fastpart.keys.types import plain_type
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.row_checks import BucketSpec
from fastpart.lineage.operators.expressions import Filter
from fastpart.lineage.operators.file_scans import FileGroup, FileScan
from fastpart.lineage.operators.key_filters import KeepKeys, KeySet
from fastpart.lineage.operators.rows import Select
from fastpart.lineage.operators.scans import TableScan
from fastpart.lineage.plan import Node, plan_narrow_step
from fastpart.lineage.planner.pushdown import push_down_filter, rewrite_file_scan

logger = logging.getLogger(__name__)

_MIN_TASKS_PER_THREAD = 3  # Several, so that the threads finish together; few, since each has a fixed cost.
_MAX_JOIN_KEYS = 10_000  # More rows than this take long to plan for, and leave little of a table to skip.


def plan_lookup(
    table: BucketedFiles, keys: pa.Table, columns: list[str] | None, condition: ExpressionFilter | None = None
) -> Node:
    """Return the rows that have any of ``keys``, with each partition reading some files of one bucket.

    ``keys`` has the table's key columns in their plain types, and ``columns`` must include those. The partitions
    come bucket by bucket. A bucket's files are not merged, so that threads can share them and their order is not checked.
    Files and row groups in which ``condition`` cannot be true are skipped, but the other rows are not tested.
    """
    groups: list[FileGroup] = []
    key_sets: list[KeySet] = []
    keys_by_bucket = split_keys_by_bucket(table, keys)
    num_read = sum(len(table.buckets[bucket]) for bucket in keys_by_bucket)
    files_per_task = num_read // (_MIN_TASKS_PER_THREAD * get_num_threads()) + 1
    for bucket, bucket_keys in keys_by_bucket.items():
        filters, key_set = (KeyFilter.of(bucket_keys),), KeySet(bucket_keys)
        files = table.buckets[bucket]
        for start in range(0, len(files), files_per_task):
            groups.append(FileGroup(files[start : start + files_per_task], bucket, filters))
            key_sets.append(key_set)
    num_files = len(table.files.files)
    logger.debug("The look-up of %d keys skips %d of %d files", len(keys), num_files - num_read, num_files)
    bucket_spec = None if table.bucket_spec is None else replace(table.bucket_spec, order=())
    scan = Node(
        select_fields(table.files.schema, columns),
        f"read({format_count(num_read, 'file')})",
        len(groups),
        scan=FileScan(groups, columns, bucket_spec),
        inferred_types=table.files.inferred_types,
        inputs=(table.files,),
    )
    if condition is not None:
        scan = push_down_filter(scan, condition)
    return plan_narrow_step(scan, f"lookup({format_count(len(keys), 'key')})", KeepKeys(key_sets))


def push_down_join_keys(node: Node, keys: tuple[str, ...], other: Node, other_keys: tuple[str, ...]) -> Node:
    """Return a node with the same partitions and order, which may lack rows that match none of ``other``.

    Rows are left out if ``node`` reads a table whose bucket key is among ``keys``, and ``other`` is a few rows in memory.
    """
    rows = _find_rows_in_memory(other) if node.inputs else None
    if rows is None or rows.num_rows > _MAX_JOIN_KEYS:
        return node
    columns = dict(zip(keys, rows.select(other_keys).columns, strict=True))

    def rewrite(scan: FileScan) -> FileScan:
        spec = scan.bucket_spec
        if spec is None or not set(spec.keys).issubset(keys):
            return scan
        fields = [pa.field(name, plain_type(node.schema.field(name).type)) for name in spec.keys]
        if any(field.type.num_fields for field in fields):  # Equal nested keys may lie in several buckets.
            return scan
        try:
            keys_by_bucket = _split_keys(spec, len(scan.groups), _cast_join_keys(columns, fields))
        except (TypeError, ValueError, pa.ArrowException) as error:
            # If the join cannot take these keys either, it says so itself.
            logger.debug("The join cannot look its keys up, since that raised %s", type(error).__name__)
            return scan
        logger.debug("The join reads %d of %d buckets", len(keys_by_bucket), len(scan.groups))
        groups = [_restrict_group(group, keys_by_bucket.get(group.bucket)) for group in scan.groups]
        return replace(scan, groups=groups)

    return rewrite_file_scan(node, rewrite)


def _find_rows_in_memory(node: Node) -> pa.Table | None:
    """Return a table that has at least the node's rows and columns, if one is at hand without running anything."""
    while isinstance(node.step, Filter | Select):
        (node,) = node.parents
    return node.scan.table if isinstance(node.scan, TableScan) else None


def _cast_join_keys(columns: dict[str, pa.ChunkedArray], fields: list[pa.Field]) -> pa.Table:
    """Return the keys in the types of a table's key ``fields``, without those that have a null and so match nothing."""
    arrays = []
    for field in fields:
        column = columns[field.name]
        column = cast_exactly(column, plain_type(column.type), field.name)
        if pa.types.is_integer(column.type) and pa.types.is_integer(field.type):
            # A value that does not fit wraps around. At worst a bucket is then read in vain.
            column = column.cast(field.type, safe=False)
        arrays.append(cast_exactly(column, field.type, field.name))
    is_valid = np.logical_and.reduce([to_mask(array.is_valid()) for array in arrays])
    return take_table(pa.Table.from_arrays(arrays, schema=pa.schema(fields)), np.flatnonzero(is_valid))


def _restrict_group(group: FileGroup, keys: pa.Table | None) -> FileGroup:
    """Return a bucket's group that reads only the rows with these keys. None stands for no keys."""
    if keys is None:
        return FileGroup([], group.bucket)
    return group._replace(filters=(*group.filters, KeyFilter.of(keys)), keys=KeySet(keys))


def split_keys_by_bucket(table: BucketedFiles, keys: pa.Table) -> dict[int, pa.Table]:
    """Return the keys that each of the table's buckets may hold, in the order of the buckets."""
    return _split_keys(table.bucket_spec, len(table.buckets), keys)


def _split_keys(spec: BucketSpec | None, num_groups: int, keys: pa.Table) -> dict[int, pa.Table]:
    keys = _add_opposite_zeros(keys)
    if spec is None:  # The files are not all in one layout, so any of them may hold any key.
        return dict.fromkeys(range(num_groups), keys) if keys.num_rows else {}
    # A key that has no bucket gets -1, and its rows lie in the last group.
    ids = spec.partitioner.assign(keys, types=spec.types) % num_groups
    buckets = sorted(set(ids.tolist()))
    if len(buckets) == 1:
        return dict.fromkeys(buckets, keys)
    return {bucket: take_table(keys, np.flatnonzero(ids == bucket)) for bucket in buckets}


def _add_opposite_zeros(keys: pa.Table) -> pa.Table:
    """0.0 and -0.0 are equal keys, but Hive's hash may put them in different buckets, so both are looked for."""
    for position, field in enumerate(keys.schema):
        if pa.types.is_floating(field.type):
            zeros = keys.filter(pc.equal(keys.column(position), 0.0))
            opposite_zeros = zeros.set_column(position, field, pc.negate(zeros.column(position)))
            keys = pa.concat_tables([keys, opposite_zeros])
    return keys
