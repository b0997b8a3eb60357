"""Plans a look-up: a scan of the buckets that some keys fall in, and a filter for those keys."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.take import take_table
from fastpart._runtime.threads import get_num_threads
from fastpart._sizes import format_count
from fastpart.io.scan.fragments import select_fields
from fastpart.io.scan.pruning import KeyFilter
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.lineage.operators.file_scans import FileGroup, FileScan
from fastpart.lineage.operators.key_filters import KeepKeys, KeySet
from fastpart.lineage.plan import Node, plan_narrow_step

logger = logging.getLogger(__name__)

_MIN_TASKS_PER_THREAD = 3  # Several, so that the threads finish together; few, since each has a fixed cost.


def plan_lookup(table: BucketedFiles, keys: pa.Table, columns: list[str] | None) -> Node:
    """Return the rows that have any of ``keys``, with each partition reading some files of one bucket.

    ``keys`` has the table's key columns in their plain types, and ``columns`` must include those. The partitions
    come bucket by bucket. A bucket's files are not merged, so that threads can share them and their order is not checked.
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
    return plan_narrow_step(scan, f"lookup({format_count(len(keys), 'key')})", KeepKeys(key_sets))


def split_keys_by_bucket(table: BucketedFiles, keys: pa.Table) -> dict[int, pa.Table]:
    """Return the keys that each of the table's buckets may hold, in the order of the buckets."""
    spec, keys = table.bucket_spec, _add_opposite_zeros(keys)
    if spec is None:  # The files are not all in one layout, so any of them may hold any key.
        return dict.fromkeys(range(len(table.buckets)), keys) if keys.num_rows else {}
    # A key that has no bucket gets -1, and its rows lie in the last group.
    ids = spec.partitioner.assign(keys, types=spec.types) % len(table.buckets)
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
