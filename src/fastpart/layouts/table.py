"""The interface behind which every kind of table stands.

`buckets/` opens, looks up, writes, verifies and compacts a table through `TableHandle` alone. There are two
implementations: `folder.table.FolderTable` for Spark's and Hive's layouts, and `iceberg.table.IcebergTable`.
`resolve.resolve_table` chooses between them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import Files
from fastpart.io.scan.fragments import Fragment
from fastpart.io.storage.location import Location
from fastpart.keys import Types
from fastpart.layouts.compacting import CompactionOptions, FileMerger
from fastpart.layouts.description import StatedLayout, TableLayout
from fastpart.layouts.row_checks import BucketSpec
from fastpart.layouts.verifying import TableToVerify
from fastpart.layouts.writing import PreparedWrite, WriteOptions


@dataclass(frozen=True)
class BucketedFiles:
    """The data files of one committed state of a table, by bucket.

    Attributes:
        bucket_spec: What the table claims of each file. It is None if the files do not all follow one layout, and
            then each file is a group of its own in ``buckets``.
    """

    files: Files
    bucket_spec: BucketSpec | None
    buckets: list[list[Fragment]]


class OpenedTable(NamedTuple):
    layout: TableLayout
    location: str  # The table's folder, as Spark names it.
    files: BucketedFiles


class TableHandle(ABC):
    """Names a table, which need not exist yet. It holds nothing open, and each method sees one committed state."""

    # Whether an engine learns of the table from DDL statements, and not from a catalog that a write updates.
    needs_ddl: ClassVar[bool]

    @abstractmethod
    def open(self, stated: StatedLayout) -> OpenedTable:
        """List the table's files by bucket, or raise if the table contradicts what the caller has stated."""

    @abstractmethod
    def open_as_source(
        self, reading: ReadOptions, types: Types, *, keeps_buckets: bool
    ) -> BucketedFiles | Files:
        """Open the table for `Dataset.read`. Return plain files if it has no buckets, or none that can be kept."""

    @abstractmethod
    def prepare_write(self, source: Any, options: WriteOptions) -> PreparedWrite:
        """Open a source under the table's column names and types, and make the writer for its rows.

        It changes nothing, and refuses whatever can be refused before the rows are read.
        """

    @abstractmethod
    def list_files_to_verify(self, stated: StatedLayout) -> TableToVerify:
        """List the data files, each with what the table claims of its rows and the problems that its metadata shows."""

    @abstractmethod
    def prepare_compaction(self, options: CompactionOptions) -> FileMerger[Any]:
        """Find the sets of files that may merge, and make what merges and commits them. It changes nothing."""

    @abstractmethod
    def would_read(self, file: Location) -> bool:
        """Tell whether readers might take a file at this location for part of the table."""
