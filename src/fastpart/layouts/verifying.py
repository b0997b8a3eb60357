"""The part of the table interface that verifies: what a table claims of each file, so that its rows can be checked."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import pyarrow as pa

from fastpart.io.scan.fragments import Fragment
from fastpart.layouts.row_checks import RowChecker

ProblemKind = Literal[
    "misplaced", "name", "bucket", "type", "order", "folder", "statistics", "unreadable", "commit"
]


@dataclass(frozen=True)
class Problem:
    """One fault that `verify_buckets` found in one file.

    Attributes:
        file: The file's path, relative to the table's folder.
        kind: "misplaced" (rows belong in another bucket), "name" (the file's name has no bucket number), "bucket" (that
            number is too high), "type" (the key is missing or has the wrong type), "order" (the rows are not sorted),
            "folder" (the file is outside the partition folders), "statistics" (an Iceberg manifest has wrong
            statistics), "unreadable" (the file is damaged) or "commit" (a write was interrupted).
        message: A description of the fault.
        rows: The number of misplaced rows.
    """

    file: str  # The path under the table's folder.
    kind: ProblemKind
    message: str
    rows: int = 0  # How many are misplaced.


class StatisticsCheck(Protocol):
    """Compares the counts and bounds that a table lists for a file with the file's rows."""

    def add(self, batch: pa.RecordBatch) -> None: ...

    def list_faults(self, num_rows: int) -> list[str]: ...


@dataclass
class FileToVerify:
    """One data file, and the problems found in it so far. A file that cannot be read only gains a problem.

    Attributes:
        name: Its path under the table's folder.
        bucket: The bucket that its name gives, if names give buckets.
        fragment: Reads all its rows, deleted ones too. It is None if the file cannot be read as part of the table.
        checker, statistics: What its rows must be given to.
    """

    name: str
    bucket: int | None = None
    fragment: Fragment | None = None
    checker: RowChecker = field(default_factory=RowChecker)
    statistics: StatisticsCheck | None = None
    num_deleted_rows: int = 0
    problems: list[Problem] = field(default_factory=list)

    def report(self, kind: ProblemKind, message: str, rows: int = 0) -> None:
        self.problems.append(Problem(self.name, kind, message, rows))


@dataclass(frozen=True, kw_only=True)
class TableToVerify:
    """A table's files, and the layout that they are checked against.

    Attributes:
        columns: Those that the checks need, or None for all.
        problems: Those of the table as a whole.
        is_layout_certain: Whether the files were surely written for this layout. If not, misplaced rows may show
            that the layout was stated wrongly, and `verify_buckets` looks for one that fits.
    """

    by: list[str]
    key_types: list[str]
    num_buckets: int
    sort_by: list[str]
    scheme: str
    files: list[FileToVerify]
    columns: list[str] | None
    problems: list[Problem]
    is_layout_certain: bool
