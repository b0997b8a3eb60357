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
    """A table's files at the moment of `open_table`. If a later write removes one, reading it raises.

    It is taken wherever a source or a table's path is. As a source it is those files. As a path it stands for the
    folder or the PyIceberg table that it was opened from, so a write changes the newest state, and not this object.

    Attributes:
        layout: Its columns, key, count and order.
        location: Its folder as Spark names it.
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
        return self._files.files.schema

    @property
    def partitioner(self) -> Partitioner | None:
        """What gives a key its bucket; None for an Iceberg table that has files under another spec."""
        spec = self._files.bucket_spec
        return spec.partitioner if spec else None

    def ddl(
        self, name: str | Sequence[str], *, location: str | None = None, dialect: str | None = None
    ) -> list[str]:
        """As `BucketedTable.ddl`."""
        files = (file.name for file in self._files.files.files)
        return self.layout.ddl(name, without_secrets(location or self.location), dialect=dialect, files=files)

    def dataset(self) -> "Dataset":
        """Return one partition a bucket, in the table's order. Steps on the key then need no shuffle."""
        from fastpart.lineage.dataset import to_dataset
        from fastpart.lineage.plan import plan_bucket_scan

        return to_dataset(plan_bucket_scan(self._files))

    def describe(self, target_size: int | str = "128MB") -> "TableDescription":
        """Count the rows, files and bytes, and tell whether `compact` with this ``target_size`` would help.

        It reads each file's footer, and none of its rows.
        """
        from fastpart.buckets.describe import describe_table

        return describe_table(self.layout, self._files, target_size)

    def lookup(
        self, keys: Any, columns: Names | None = None, where: "pc.Expression | None" = None
    ) -> pa.Table:
        """Return the rows that have any of ``keys``, bucket by bucket. None finds the rows whose key is null.

        Args:
            keys: A list or a column of values; for a key of several columns, a list of tuples or a table.
            columns: The columns to return; by default all.
            where: A pyarrow expression that the rows must also pass. It may name any column. Partition folders
                and row groups in which it cannot be true are skipped.

        Raises:
            RefusedKeyError, TypeError: A key cannot be cast to the table's type without loss.
            TypeError, ValueError: ``where`` is not a condition on the table's columns.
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
    """Open a bucketed table. With a manifest, no data file is opened until its rows are wanted.

    Args:
        path, filesystem: The table's folder or one of its partition folders, and the filesystem that holds it; or a
            PyIceberg table, which is read at the snapshot that it is at; or a `Table`, which is opened again.
        by, num_buckets, sort_by, scheme: What the DDL says of a table that has no manifest.
        types: Its types in the DDL, for partition columns and wherever the files' differ.

    Raises:
        ValueError: The layout is neither given nor in a manifest, or the two differ.
        BrokenTableError: A file is not named for one of the buckets.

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
