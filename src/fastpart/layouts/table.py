"""The interface behind which every kind of table stands.

`buckets/` opens, looks up, writes, changes, verifies and compacts a table through `TableHandle`. There are two
implementations: `folder.table.FolderTable` for Spark's and Hive's layouts, and `iceberg.table.IcebergTable`.
`resolve.resolve_table` chooses between them.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import Files
from fastpart.io.storage.location import Location
from fastpart.keys import Types
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.description import StatedLayout, TableLayout

if TYPE_CHECKING:  # These are imported where they are used, so that a look-up starts sooner.
    from fastpart.layouts.changing import TableEditor
    from fastpart.layouts.compacting import CompactionOptions, FileMerger
    from fastpart.layouts.verifying import TableToVerify
    from fastpart.layouts.writing import PreparedWrite, WriteOptions


class OpenedTable(NamedTuple):
    layout: TableLayout
    location: str  # The table's folder, as Spark names it.
    files: BucketedFiles
    handle: "TableHandle | None"  # For later calls on the same table. It is None if pickling left it out.


class TableHandle(ABC):
    """Names a table, which need not exist yet. It holds nothing open, and each method sees one committed state."""

    # Whether an engine learns of the table from DDL statements, and not from a catalog that a write updates.
    needs_ddl: ClassVar[bool]
    filesystem: Any  # As the caller gave it.

    @abstractmethod
    def open(self, stated: StatedLayout) -> OpenedTable:
        """List the table's files by bucket, or raise if the table contradicts what the caller has stated."""

    @abstractmethod
    def open_as_source(
        self, reading: ReadOptions, types: Types, *, keeps_buckets: bool
    ) -> BucketedFiles | Files:
        """Open the table for `Dataset.read`. Return plain files if it has no buckets, or none that can be kept."""

    @abstractmethod
    def prepare_write(self, source: Any, options: "WriteOptions") -> "PreparedWrite":
        """Open a source under the table's column names and types, and make the writer for its rows.

        It changes nothing, and refuses whatever can be refused before the rows are read.
        """

    @abstractmethod
    def prepare_change(self, source: Any, options: "WriteOptions") -> "TableEditor":
        """List the table's newest state for an upsert from ``source``, or for a delete if that is None. It changes nothing."""

    @abstractmethod
    def list_files_to_verify(self, stated: StatedLayout) -> "TableToVerify":
        """List the data files, each with what the table claims of its rows and the problems that its metadata shows."""

    @abstractmethod
    def prepare_compaction(self, options: "CompactionOptions") -> "FileMerger[Any]":
        """Find the sets of files that may merge, and make what merges and commits them. It changes nothing."""

    @abstractmethod
    def would_read(self, file: Location) -> bool:
        """Tell whether readers might take a file at this location for part of the table."""
