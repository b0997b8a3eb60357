"""A bucketed table that is open for reading: look-ups, a dataset that knows its buckets, and scans for Polars and DuckDB."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fastpart._checks import require
from fastpart._runtime.budget import Budget
from fastpart.buckets.lookup import lookup_rows
from fastpart.io.scan.snapshots import retry_after_commits
from fastpart.io.scan.source import Source
from fastpart.io.storage.uri import without_secrets
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.description import StatedLayout, TableLayout
from fastpart.layouts.resolve import is_table_object, resolve_table
from fastpart.layouts.table import OpenedTable, TableHandle
from fastpart.partitioners import Partitioner

if TYPE_CHECKING:
    import polars as pl
    import pyarrow.compute as pc
    import pyarrow.dataset as ds

    from fastpart.buckets.describe import TableDescription
    from fastpart.lineage.dataset import Dataset


@dataclass(frozen=True)
class Table:
    """A snapshot of a bucketed table, as `open_table` returns it.

    It holds the files that the table had when it was opened. If a later write removes one of them, reading that file
    raises `OSError`.

    You can pass a `Table` wherever a source of rows or a table's path is expected. As a source, it gives the snapshot's
    rows. As a path, it stands for the folder or the PyIceberg table that it was opened from. A write then applies to
    the newest state of the table, and this object does not change.

    Attributes:
        layout: The table's columns and bucketing, with the attributes of `Layout`.
        location: The folder's URI as Spark writes it.
    """

    layout: TableLayout
    location: str
    _files: BucketedFiles = field(repr=False)
    _handle: TableHandle | None = field(repr=False, compare=False)

    def __fastpart_table__(self) -> OpenedTable:
        return OpenedTable(self.layout, self.location, self._files, self._handle)

    def __fastpart_source__(self, budget: Budget | None = None) -> Source:
        return self.dataset().__fastpart_source__(budget)

    @property
    def schema(self) -> pa.Schema:
        """The table's pyarrow schema, including its partition columns."""
        return self._files.files.schema

    @property
    def partitioner(self) -> Partitioner | None:
        """The `Partitioner` that assigns keys to buckets, or None if an Iceberg table's files do not share one."""
        spec = self._files.bucket_spec
        return spec.partitioner if spec else None

    def ddl(
        self, name: str | Sequence[str], *, location: str | None = None, dialect: str | None = None
    ) -> list[str]:
        """Return the SQL statements that register the table in a catalog.

        Args:
            name, location, dialect: As in `BucketedTable.ddl`.

        Returns:
            A list of statements, to be run in order.

        Raises:
            ValueError: The name is empty, or the engine does not accept a name or the location.
        """
        files = (file.name for file in self._files.files.files)
        return self.layout.ddl(name, without_secrets(location or self.location), dialect=dialect, files=files)

    def dataset(self) -> "Dataset":
        """Return the table as a `Dataset` with one partition for each bucket, in the table's sort order.

        Joins and aggregations on the bucket key then need no shuffle. An action raises `BrokenTableError` if it reads a
        key that is in the wrong bucket or out of order.
        """
        from fastpart.lineage.dataset import to_dataset
        from fastpart.lineage.plan import plan_bucket_scan

        return to_dataset(plan_bucket_scan(self._files))

    def describe(self, target_size: int | str = "128MB") -> "TableDescription":
        """Count the table's rows, files and bytes, and report whether `compact` would help.

        It reads each file's footer, and none of its rows.

        Args:
            target_size: The file size that the compaction would aim for.

        Returns:
            A `TableDescription`, which prints as a short report.
        """
        from fastpart.buckets.describe import describe_table

        return describe_table(self.layout, self._files, target_size)

    def lookup(
        self, keys: Any, columns: Names | None = None, where: "pc.Expression | None" = None
    ) -> pa.Table:
        """Find the rows that have any of the given keys, reading only those keys' buckets.

        Args:
            keys: A list or a column of values of the bucket key. For a key of several columns, pass a list of tuples or
                a table. A None among the values finds the rows whose key is null.
            columns: The columns to return. By default all are returned.
            where: A pyarrow expression that the rows must also satisfy. It may use any column. Partition folders and
                row groups that cannot match it are skipped.

        Returns:
            A pyarrow table of the matching rows, ordered by bucket.

        Raises:
            RefusedKeyError: A key cannot be cast to the table's key type without loss.
            TypeError: The keys' type cannot be cast to the table's, or ``where`` is not a boolean expression.
            ValueError: ``columns`` or ``where`` names a column that the table lacks.
            BrokenTableError: A row that was read belongs in another bucket.

        >>> import pyarrow.compute as pc
        >>> _ = fp.write_buckets({"id": [1, 1, 2], "cents": [5, 70, 90]}, "payments", "id", 4)
        >>> fp.open_table("payments").lookup([1], where=pc.field("cents") > 10).to_pylist()
        [{'id': 1, 'cents': 70}]
        """
        return lookup_rows(self._files, self.layout.by, keys, columns, where)

    def to_polars(self) -> "pl.LazyFrame":
        """Return a Polars LazyFrame that streams the table's rows, file by file and not in the table's sort order.

        A query reads only the columns that it needs, and skips the buckets, partition folders and row groups that
        its filter rules out. Polars itself tests the rows that are read.

        Raises:
            ImportError: Polars is not installed.

        >>> import polars as pl
        >>> _ = fp.write_buckets({"id": [1, 2, 3], "name": ["a", "b", "c"]}, "for_polars", "id", 4)
        >>> fp.open_table("for_polars").to_polars().filter(pl.col("id") == 2).collect().rows()
        [(2, 'b')]
        """
        require("polars", "polars")
        from fastpart.buckets.querying.polars_frame import make_lazy_frame

        return make_lazy_frame(self._files)

    def to_arrow_dataset(self) -> "ds.Dataset":
        """Return a pyarrow dataset that streams the table's rows, and that DuckDB can query any number of times.

        A scan reads only the columns that it needs, and skips the buckets, partition folders and row groups that
        its filter rules out. A filter means what it means in pyarrow. The rows come file by file, and not in the
        table's sort order. For Polars, use `to_polars`.

        >>> import duckdb
        >>> _ = fp.write_buckets({"id": [1, 2, 3], "name": ["a", "b", "c"]}, "for_sql", "id", 4)
        >>> names = fp.open_table("for_sql").to_arrow_dataset()
        >>> duckdb.sql("SELECT name FROM names WHERE id = 2").fetchall()
        [('b',)]
        """
        from fastpart.buckets.querying.arrow_dataset import TableDataset

        return TableDataset(self._files)


def open_table(
    path: Any,
    by: Names | None = None,
    num_buckets: int | None = None,
    sort_by: SortBy | None = None,
    *,
    scheme: str | None = None,
    types: Types = None,
    filesystem: Any = None,
) -> Table:
    """Open a bucketed table for lookups, queries and joins.

    A table that fastpart wrote has a manifest (``_fastpart.json``) and needs only ``path``. Its data files are not
    opened until their rows are read. For a table without a manifest, state the layout as its DDL has it.

    Args:
        path: The table's folder or one of its partition folders; a PyIceberg table, which is read at its current
            snapshot; or a `Table`, which is opened again at its newest state.
        by: The names of the bucket key's columns.
        num_buckets: The number of buckets.
        sort_by: The columns by which each file is sorted.
        scheme: "spark-sql", "hive-v1" or "hive-v2".
        types: The column types in the DDL. Give those of the partition columns, and any that differ from the files'.
        filesystem: The pyarrow or fsspec filesystem that holds ``path``. A local path or a URI needs none.

    Returns:
        A `Table` that holds the files as they are now.

    Raises:
        FileNotFoundError: There is no table at ``path``.
        ValueError: The layout is neither stated nor in a manifest, or the stated layout differs from the manifest's.
        BrokenTableError: A file's name does not identify one of the buckets.

    >>> _ = fp.write_buckets(pa.table({"id": [1, 2, 3], "name": ["a", "b", "c"]}), "names", "id", 4)
    >>> fp.open_table("names").lookup([2]).to_pylist()
    [{'id': 2, 'name': 'b'}]
    """
    stated = StatedLayout(by=by, num_buckets=num_buckets, sort_by=sort_by, scheme=scheme, types=types)
    table = resolve_table(path, filesystem)
    opened = retry_after_commits(lambda: table.open(stated))
    return Table(opened.layout, opened.location, opened.files, opened.handle)


def as_source(source: Any) -> Any:
    """Return a table object as a Dataset, whose plan shows which files it reads; and any other source as it is."""
    if isinstance(source, list | tuple):
        return list(map(as_source, source))
    if is_table_object(source):
        source = open_table(source)
    return source.dataset() if isinstance(source, Table) else source
