"""Refuses a filter that would silently lose rows with NaN.

In Polars and DuckDB, NaN is greater than every number. In pyarrow, ``x > 5`` is false for NaN. DuckDB 1 and
``pl.scan_pyarrow_dataset`` pass such a filter to a dataset all the same, and do not apply it again.
"""

import sys
from contextlib import closing

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.buckets.querying.scans import Condition, plan_table_scan
from fastpart.keys.nested import leaf_arrays
from fastpart.keys.types import contains_type
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.lineage import actions
from fastpart.lineage.jobs import Job

POLARS_REMEDY = "use table.to_polars() in place of pl.scan_pyarrow_dataset"
DUCKDB_REMEDY = "upgrade to DuckDB 2, or first run SET disabled_optimizers = 'filter_pushdown'"


def is_duckdb_1_loaded() -> bool:
    return getattr(sys.modules.get("duckdb"), "__version__", "").startswith("1.")


def refuse_filter_on_nan(table: BucketedFiles, expression: "pc.Expression", remedy: str) -> None:
    """Raise if a column that the filter reads holds NaN, in the files that the query would read."""
    schema = table.files.schema
    condition = Condition(expression, schema)
    columns = [
        name
        for name in condition.add_columns_to([]) or schema.names
        if contains_type(schema.field(name).type, pa.types.is_floating)
    ]
    if not columns:
        return
    scan = plan_table_scan(table, columns, condition.for_skipping)
    with closing(actions.stream_rows(scan, Job.of(), progress=None)) as batches:  # type: ignore[type-var]
        for batch in batches:
            for name in columns:
                if _holds_nan(batch[name]):
                    raise ValueError(
                        f"column {name!r} holds NaN, which this engine's filter would lose in a pyarrow dataset; {remedy}"
                    )


def _holds_nan(column: pa.Array) -> bool:
    return any(pa.types.is_floating(leaf.type) and pc.is_nan(leaf).true_count for leaf in leaf_arrays(column))
