"""A table as a pyarrow dataset, which is the form in which DuckDB passes down its columns and filters."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow import fs

from fastpart._arrow.batches import Batches, as_table
from fastpart._arrow.expressions import evaluate, without_large_nulls
from fastpart._checks import check_count
from fastpart._runtime.budget import Budget
from fastpart.buckets.querying import nan_filters
from fastpart.buckets.querying.scans import Condition, plan_table_scan
from fastpart.io.scan.source import Source, Stream
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.lineage import actions
from fastpart.lineage.jobs import Job
from fastpart.lineage.operators.expressions import list_columns_in
from fastpart.lineage.plan import Node

_NO_NATIVE_SCAN = "pyarrow cannot scan a fastpart table by itself; pass it dataset.scanner().to_reader() or dataset.to_table()"

Columns = list[str] | dict[str, ds.Expression] | None


class TableScanner:
    """One scan of a table, with the methods of ``pyarrow.dataset.Scanner``. Each call reads the rows anew.

    ``Scanner.from_batches`` will not do. It reads ahead of a slow consumer without bound, and it aborts the process
    if it is still reading when Python exits, as it is after a query with a LIMIT.
    """

    def __init__(
        self, table: BucketedFiles, columns: Columns, filter: ds.Expression | None, **options: Any
    ) -> None:
        self._table, self.dataset_schema = table, table.files.schema
        self._condition = Condition(filter, self.dataset_schema)
        if isinstance(columns, dict):
            columns = {name: without_large_nulls(expression) for name, expression in columns.items()}
        elif unknown := [name for name in columns or () if name not in self.dataset_schema.names]:
            raise ValueError(
                f"the table has no column {unknown[0]!r}; for a struct's field, pass a dict of expressions"
            )
        self._columns = columns
        # pyarrow checks the options. Of those, only the batch size bears on how fastpart reads.
        ds.InMemoryDataset([], pa.schema([])).scanner(**options)
        self.projected_schema = _project_schema(self.dataset_schema, columns)
        batch_size = options.get("batch_size")
        self._max_batch_rows = None if batch_size is None else check_count(batch_size, "batch_size")

    def __fastpart_source__(self, budget: Budget | None = None) -> Source:
        return Stream(schema=self.projected_schema, start=self.to_batches)

    def to_reader(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self.projected_schema, self.to_batches())

    def to_batches(self) -> Batches:
        with closing(actions.stream_rows(self._plan(), Job.of(), progress=None)) as batches:  # type: ignore[type-var]
            for batch in batches:
                yield from self._project(as_table(batch)).to_batches(self._max_batch_rows)

    def to_table(self) -> pa.Table:
        return self._project(Job.of().collect(self._plan()))

    def head(self, num_rows: int) -> pa.Table:
        num_rows = check_count(num_rows, "num_rows", low=0, high=2**63 - 1)
        return self._project(actions.read_head(self._plan(stops_early=True), num_rows, Job.of()))

    def take(self, indices: Any) -> pa.Table:
        return self.to_table().take(indices)

    def count_rows(self) -> int:
        return actions.count_rows(self._plan(), Job.of())

    def scan_batches(self) -> NoReturn:
        raise NotImplementedError(
            "a fastpart table has no pyarrow fragments to tag batches with; use to_batches"
        )

    def _plan(self, stops_early: bool = False) -> Node:
        columns = self._condition.add_columns_to(self._list_input_columns())
        scan = plan_table_scan(self._table, columns, self._condition.for_skipping, stops_early=stops_early)
        return self._condition.apply(scan)

    def _list_input_columns(self) -> list[str] | None:
        if self._columns is None:
            return None
        names = []
        for expression in self._list_expressions():
            named = list_columns_in(expression, self.dataset_schema)
            if named is None:
                return None
            names += named
        return names

    def _list_expressions(self) -> list[ds.Expression]:
        assert self._columns is not None
        if isinstance(self._columns, dict):
            return list(self._columns.values())
        return [ds.field(name) for name in self._columns]

    def _project(self, rows: pa.Table) -> pa.Table:
        if isinstance(self._columns, dict) and self._columns:
            return pa.Table.from_arrays(
                evaluate(self._list_expressions(), rows), schema=self.projected_schema
            )
        return rows.select(self.projected_schema.names)


class TableDataset(ds.UnionDataset):
    """One committed state of a table, with the methods of ``pyarrow.dataset.Dataset``.

    Arrow's C++ code cannot call these methods, and would crash on a dataset that had no C++ object. So that object
    holds one file that cannot exist, and the error for it says what to do.
    """

    def __init__(self, table: BucketedFiles, condition: ds.Expression | None = None) -> None:
        schema, file_format = table.files.schema, ds.IpcFileFormat()
        no_file = file_format.make_fragment(f"{os.devnull}/{_NO_NATIVE_SCAN}", fs.LocalFileSystem())
        super().__init__(schema, [ds.FileSystemDataset([no_file], schema, file_format)])
        self._table, self._condition = table, condition

    def __reduce__(self) -> tuple[Any, ...]:
        return TableDataset, (self._table, self._condition)

    def scanner(
        self,
        columns: Columns = None,
        filter: ds.Expression | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> TableScanner:
        if filter is not None and nan_filters.is_duckdb_1_loaded():  # This is the method that DuckDB calls.
            nan_filters.refuse_filter_on_nan(self._table, filter, nan_filters.DUCKDB_REMEDY)
        return self._make_scanner(columns, filter, batch_size, **options)

    def _make_scanner(
        self,
        columns: Columns = None,
        filter: ds.Expression | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> TableScanner:
        if batch_size is not None:
            options["batch_size"] = batch_size
        return TableScanner(self._table, columns, self._add_condition(filter), **options)

    def to_batches(self, *args: Any, **options: Any) -> Iterator[pa.RecordBatch]:
        # This is the method that Polars calls. Nothing but the caller's name tells its filter from a user's own.
        is_from_polars = sys._getframe(1).f_globals.get("__name__", "").startswith("polars.")
        if is_from_polars and options.get("filter") is not None:
            nan_filters.refuse_filter_on_nan(self._table, options["filter"], nan_filters.POLARS_REMEDY)
        return self._make_scanner(*args, **options).to_batches()

    def to_table(self, *args: Any, **options: Any) -> pa.Table:
        return self._make_scanner(*args, **options).to_table()

    def head(self, num_rows: int, *args: Any, **options: Any) -> pa.Table:
        return self._make_scanner(*args, **options).head(num_rows)

    def take(self, indices: Any, *args: Any, **options: Any) -> pa.Table:
        return self._make_scanner(*args, **options).take(indices)

    def count_rows(self, filter: ds.Expression | None = None, *args: Any, **options: Any) -> int:
        return self._make_scanner([], filter, *args, **options).count_rows()

    def filter(self, expression: ds.Expression) -> "TableDataset":
        Condition(expression, self.schema)  # Refuses a bad expression now, and not at the scan.
        return TableDataset(self._table, self._add_condition(expression))

    def sort_by(self, *args: Any, **options: Any) -> ds.Dataset:
        return _load(self).sort_by(*args, **options)

    def join(self, right_dataset: ds.Dataset, *args: Any, **options: Any) -> ds.Dataset:
        return _load(self).join(_load(right_dataset), *args, **options)

    def join_asof(self, right_dataset: ds.Dataset, *args: Any, **options: Any) -> ds.Dataset:
        return _load(self).join_asof(_load(right_dataset), *args, **options)

    def get_fragments(self, filter: ds.Expression | None = None) -> NoReturn:
        raise NotImplementedError(_NO_NATIVE_SCAN)

    def replace_schema(self, schema: pa.Schema) -> NoReturn:
        raise NotImplementedError(
            "a fastpart table keeps its schema; select or cast its columns with columns="
        )

    @property
    def children(self) -> NoReturn:
        raise AttributeError("a fastpart table is not a union of pyarrow datasets")

    def _add_condition(self, expression: ds.Expression | None) -> ds.Expression | None:
        if expression is None or self._condition is None:
            return self._condition if expression is None else expression
        return self._condition & expression


def _project_schema(schema: pa.Schema, columns: Columns) -> pa.Schema:
    """pyarrow is asked only about expressions, since it refuses a column with a name of its own, such as ``__filename``."""
    if isinstance(columns, dict):
        return ds.InMemoryDataset([], schema).scanner(columns).projected_schema
    return schema if columns is None else pa.schema(map(schema.field, columns), schema.metadata)


def _load(dataset: ds.Dataset) -> ds.Dataset:
    """Return a dataset that Arrow's C++ code can scan. A table's rows are read into memory for that."""
    return ds.InMemoryDataset(dataset.to_table()) if isinstance(dataset, TableDataset) else dataset
