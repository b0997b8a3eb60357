"""`skew`: opens the source, runs one pass over it, and builds a report for each partitioner."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import ProgressMeter, ProgressOption, open_progress
from fastpart._sizes import parse_size
from fastpart.io.options import CsvKeywords, CsvOptions, ReadOptions
from fastpart.io.scan.inferred_types import check_keys
from fastpart.io.scan.opening import is_path, iter_key_tables, open_source
from fastpart.io.scan.source import Source
from fastpart.keys import Types
from fastpart.keys.names import Names, as_names
from fastpart.keys.types import plain_type
from fastpart.layouts.folder.spark import SparkLayout
from fastpart.partitioners import SCHEMES, IcebergPartitioner, Partitioner, as_partitioner
from fastpart.skewness import advice, bucket_count
from fastpart.skewness.bucket_count import BucketSizer
from fastpart.skewness.counter import SkewCounter, Totals
from fastpart.skewness.identical_rows import IdenticalRows
from fastpart.skewness.report import BucketAdvice, HotKey, SkewReport
from fastpart.skewness.salted_join import SaltedJoin
from fastpart.skewness.sample import RowSample

MAX_PARTITIONS = 1 << 24


def skew(
    source: Any,
    partitioner: Partitioner | int | str | Sequence[Partitioner | int] | None = None,
    by: Names | None = None,
    *,
    target_size: int | str | None = None,
    types: Types = None,
    format: str | None = None,
    filesystem: Any = None,
    csv: CsvOptions | None = None,
    infer_types: bool = False,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    progress: ProgressOption = None,
    **csv_options: Unpack[CsvKeywords],
) -> Any:
    """Report how evenly a partitioner spreads some rows, what causes any skew, and what would cure it.

    Args:
        source: Paths, a Dataset, or whatever `Dataset.from_table` takes. It is read once, in bounded memory.
        partitioner: A partitioner, a count for a `SqlHashPartitioner`, or a list of those to compare. With
            ``target_size`` it may instead be left out, or be the name of a scheme such as "hive-v2". The report is
            then about the recommended count.
        by: The key columns. Without it, the source is the key itself: a column, or a table of key columns.
        target_size: The size that a bucket should not exceed as Parquet, in bytes or as text such as "128MB". The
            report's ``buckets`` then recommends a bucket count.
        types: Types to cast columns to first, either by name or one for each key.
        format: The format of the files, if their names and first bytes do not tell it.
        filesystem: The pyarrow or fsspec filesystem that holds the files.
        csv: How to read CSV files.
        infer_types: Whether to infer the types of the other CSV columns, which else stay text. With ``target_size``,
            give the value that you will give to `write_buckets`.
        memory_limit: The memory that reading, and a Dataset's shuffles, may use.
        spill_dir: The folder for a Dataset's spill files, and for the sample that ``target_size`` writes.
        progress: True for a progress bar, or a function that takes a step's name and the share of it that is done.
        **csv_options: Single members of `CsvOptions`, such as ``delimiter``.

    Returns:
        A `SkewReport`, or a list of them in the same order if ``partitioner`` is a list.

    Raises:
        AmbiguousKeyError: The source does not say what type a key has, as with numbers in a CSV file.
        RefusedKeyError: A key has no certain partition, such as a null under Kafka's partitioner.
        TypeError: A partitioner cannot take the key's type, or with ``target_size``, a table cannot store a column.
        ValueError: There are over 2^24 partitions, or ``target_size`` is under 16 KiB or comes with a partitioner
            that no bucketed table uses.

    >>> report = fp.skew([7] * 90 + list(range(10, 20)), fp.SqlHashPartitioner(4))
    >>> report.cause, report.hot_keys[0].key, report.hot_keys[0].share
    ('hot key', 7, 0.9)
    >>> old, new = fp.skew(np.arange(1200), [fp.HashPartitioner(4), fp.HashPartitioner(8)])
    >>> new.moved
    0.5
    """
    target_bytes = None
    if target_size is not None:
        target_bytes = parse_size(target_size, "target_size", low=bucket_count.MIN_TARGET_BYTES)
    chooses_count = target_bytes is not None and (partitioner is None or isinstance(partitioner, str))
    rules = [_build_scheme(partitioner)] if chooses_count else _list_partitioners(partitioner)
    budget = Budget.of(memory_limit, spill_dir)
    if is_path(source) and by is None and not isinstance(source, list | tuple):
        raise TypeError("by must name the key columns")
    if hasattr(source, "__fastpart_source__"):
        source = source.__fastpart_source__(budget)
    reading = replace(
        ReadOptions.of(format, csv, csv_options, infer_types, filesystem), types_by_position=True
    )
    rows = _open_rows(source, by, types, reading, rules)
    measures = [_Measure.of(rule, rows, types, with_slots=target_bytes is not None) for rule in rules]
    sample = None
    if target_bytes is not None:
        SparkLayout.to_stored_schema(rows.schema)  # It refuses a column that no table can store.
        sample = RowSample(rows.schema, rows.keys, bucket_count.SAMPLE_BYTES)

    counter = SkewCounter([totals for each in measures for totals in each.list_totals()], _plain_keys(rows))
    identical = IdenticalRows()
    with open_progress(progress) as callback, budget.new_task_group().ensure_task():
        meter = ProgressMeter(callback, "Counting", rows.size)
        batches = identical.add_each(rows.batches(budget=replace(budget, threads=1), meter=meter))
        counter.count_batches(sample.add_each(batches) if sample else batches)
        meter.finish()

    sizer = (
        BucketSizer(sample.collect(), list(rows.keys), target_bytes, budget)
        if sample and target_bytes
        else None
    )
    reports = []
    for measure in measures:
        buckets = _recommend_buckets(measure, counter, sizer) if sizer else None
        if buckets and chooses_count:
            measure = measure.with_count(buckets.num_buckets)
        reports.append(_build_report(measure, counter, identical, buckets))
    return reports if isinstance(partitioner, list | tuple) else reports[0]


def _build_scheme(name: Any) -> Partitioner:
    """Return a scheme's partitioner, with a count that stands in until one is recommended."""
    name = "spark-sql" if name is None else name
    bucket_count.check_bucket_scheme(name)
    if name == "iceberg":  # Its tables keep null keys in a bucket of their own.
        return IcebergPartitioner(1, unplaced=-1)
    return SCHEMES[name](1)


def _list_partitioners(given: Any) -> list[Partitioner]:
    if given is None:
        raise TypeError("skew needs a partitioner, a number of partitions, or target_size=")
    rules = list(map(as_partitioner, given if isinstance(given, list | tuple) else [given]))
    if not rules:
        raise ValueError("give at least one partitioner")
    total = sum(rule.num_partitions for rule in rules)
    if total > MAX_PARTITIONS:
        raise ValueError(f"skew lists at most {MAX_PARTITIONS:,} partitions, got {total:,}")
    return rules


def _open_rows(
    source: Any, by: Names | None, types: Types, reading: ReadOptions, rules: list[Partitioner]
) -> Source:
    """Open the source under the stated types. Hive's version 1 reads a varchar as binary, which it can do later."""
    reader = next((rule for rule in rules if rule.translate_types(types) == types), rules[0])
    types = reader.translate_types(types)
    if by is None:
        rows = open_source(iter_key_tables(source, None, types))
        return rows.with_keys(rows.schema.names)
    if not as_names(by):
        raise ValueError("by must name at least one key column")
    return open_source(source, by, types, reading, partitioner=reader, only_measured=True)


def _plain_keys(rows: Source) -> pa.Schema:
    return pa.schema((key, plain_type(rows.schema.field(key).type)) for key in rows.keys)


class _Measure(NamedTuple):
    """All that the pass counts for one of the caller's partitioners."""

    totals: Totals
    alternatives: list[Totals]  # Under the other counts that the advice may name.
    slots: Totals | None  # Under the fine count from which a bucket count is chosen.

    @classmethod
    def of(cls, rule: Partitioner, rows: Source, types: Types, *, with_slots: bool) -> "_Measure":
        """Refuse a key that this partitioner cannot take, before any row is read."""
        if rule.translate_types(types) != types:
            rows = rows.with_types(rule.translate_types(types), by_position=True)
        check_keys(rows, rows.keys, None, rule)
        keys, slots = _plain_keys(rows), None
        if with_slots:
            bucket_count.check_bucket_rule(rule)
            slots = Totals(_with_count(rule, bucket_count.NUM_SLOTS), keys)
        alternatives = [Totals(other, keys, counts_bytes=False) for other in advice.list_alternatives(rule)]
        return cls(Totals(rule, keys), alternatives, slots)

    def list_totals(self) -> list[Totals]:
        return [each for each in (self.totals, *self.alternatives, self.slots) if each is not None]

    def with_count(self, count: int) -> "_Measure":
        """Return the totals under a count that divides the number of slots."""
        assert self.slots is not None
        totals = Totals(_with_count(self.totals.partitioner, count), self.totals.key_schema)
        totals.sizes = bucket_count.fold_slots(self.slots.sizes, count)
        totals.bytes = bucket_count.fold_slots(self.slots.bytes, count)
        return _Measure(totals, [], self.slots)


def _with_count(rule: Partitioner, count: int) -> Partitioner:
    return advice.copy_with_counts(rule, [count])[0]


def _recommend_buckets(measure: _Measure, counter: SkewCounter, sizer: BucketSizer) -> BucketAdvice:
    slots, frequent = measure.slots, counter.frequent
    assert slots is not None
    estimate = sizer.estimate(
        slots.partitioner, slots.bytes, slots.assign(sizer.sample.rows.select(sizer.by))
    )
    num_buckets = len(estimate.bucket_bytes)
    # A key is to blame for an oversized slot if it has most of that slot's rows.
    key_slots = slots.assign(frequent.keys)
    is_to_blame = np.isin(key_slots, estimate.oversized_slots) & (
        2 * frequent.counts > slots.sizes[key_slots]
    )
    return BucketAdvice(
        num_buckets=num_buckets,
        target_size=sizer.target_bytes,
        stored_size=round(estimate.bucket_bytes.sum()),
        largest_size=round(estimate.bucket_bytes.max()),
        oversized_keys=_describe_keys(
            counter, advice.rank_keys(frequent, is_to_blame), key_slots % num_buckets
        ),
    )


def _build_report(
    measure: _Measure, counter: SkewCounter, identical: IdenticalRows, buckets: BucketAdvice | None
) -> SkewReport:
    partitioner, sizes, num_rows = measure.totals.partitioner, measure.totals.sizes, counter.num_rows
    frequent = copy(counter.frequent)
    frequent.keys = measure.totals.cast_keys(frequent.keys)
    ids = partitioner.assign(frequent.keys)
    cause = advice.find_cause(frequent, ids, sizes)
    change = None
    if cause is not None:
        alternative_sizes = [other.sizes for other in measure.alternatives]
        change = advice.advise(partitioner, cause, frequent, ids, sizes, alternative_sizes)
    if change is not None:
        partition_counts = sorted({len(sizes), change.num_partitions})
        join = SaltedJoin(counter.frequent, num_rows, partition_counts, identical.estimate_match_chance())
        change = replace(change, _join=join)
    return SkewReport(
        by=tuple(frequent.keys.schema.names),
        sizes=sizes,
        bytes=measure.totals.bytes,
        unplaced=num_rows - int(sizes.sum()),
        distinct_keys=min(frequent.num_distinct, num_rows),
        is_exact=frequent.is_exact,
        hot_keys=_describe_keys(counter, advice.find_hot_keys(frequent, sizes), ids),
        cause=cause,
        advice=change,
        partitioner=partitioner,
        moved=measure.totals.moved_rows / max(num_rows, 1),
        buckets=buckets,
    )


def _describe_keys(counter: SkewCounter, positions: NDArray[np.intp], ids: NDArray[np.int32]) -> list[HotKey]:
    """Describe the frequent keys at these positions. ``ids`` holds the partition of every frequent key."""
    columns = [column.to_pylist() for column in counter.frequent.keys.take(positions).columns]
    keys = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
    counts, partitions = counter.frequent.counts[positions].tolist(), ids[positions].tolist()
    return [
        HotKey(key=key, rows=rows, share=rows / counter.num_rows, partition=partition)
        for key, rows, partition in zip(keys, counts, partitions, strict=True)
    ]
