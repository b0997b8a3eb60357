"""A table as a Polars LazyFrame."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import polars as pl
from polars.io.plugins import register_io_source

from fastpart.buckets.querying.polars_filters import translate_for_skipping
from fastpart.buckets.querying.scans import Condition, plan_table_scan
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.lineage.actions import stream_rows
from fastpart.lineage.jobs import Job


def make_lazy_frame(table: BucketedFiles) -> pl.LazyFrame:
    schema = pl.DataFrame(table.files.schema.empty_table()).schema
    return register_io_source(partial(_read_frames, table, schema), schema=schema)


def _read_frames(
    table: BucketedFiles,
    schema: pl.Schema,
    columns: list[str] | None,
    predicate: pl.Expr | None,
    limit: int | None,
    batch_size: int | None,
) -> Iterator[pl.DataFrame]:
    """Yield the rows that Polars asks a source for. ``columns`` include the predicate's, and ``batch_size`` is a hint."""
    expression = None
    # The limit counts the rows before they are filtered, so no file may be skipped under one.
    if predicate is not None and limit is None:
        expression = translate_for_skipping(predicate, table.files, schema)
    condition = Condition(expression, table.files.schema)
    scan = plan_table_scan(table, columns, condition.for_skipping, stops_early=limit is not None)
    with closing(stream_rows(scan, Job.of(), progress=None)) as batches:  # type: ignore[type-var]
        for batch in batches:
            frame = pl.DataFrame(batch if columns is None else batch.select(columns))
            if limit is not None:
                frame = frame.head(limit)
                limit -= frame.height
            yield frame if predicate is None else frame.filter(predicate)
            if limit == 0:
                return
