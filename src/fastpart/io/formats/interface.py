"""What a file format must do, and the records that pass between it and the code that scans and writes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._runtime.budget import Budget
from fastpart.io.formats.csv.options import CsvOptions
from fastpart.io.formats.job_cache import JobCache
from fastpart.io.formats.kept_rows import RowStore
from fastpart.io.formats.logical_types import LogicalTypes
from fastpart.io.storage.fetch import Span
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp

WriteTable = Callable[[pa.Table], object]
# The columns to read as dictionaries, by name: None for a flat one, or else a flag for each of its leaves.
DictionaryColumns = Mapping[str, Sequence[bool] | None]


class RowGroupSize(NamedTuple):
    num_rows: int
    stored_bytes: int


class ColumnStatistics(NamedTuple):
    """A column's least and greatest value in one row group, of its `comparable_type`; None if all are null."""

    least: Any
    greatest: Any
    has_nulls: bool


RowGroupStatistics = dict[str, ColumnStatistics]  # By column. Nothing is known of one that is missing.
# Takes a file's footer and some of its row groups.
StatisticsReader = Callable[[Any, Sequence[int]], list[RowGroupStatistics]]
# Takes a file's footer and its number of row groups, and returns those to read.
ChooseRowGroups = Callable[[Any, int], Sequence[int]]


@dataclass(frozen=True)
class FileMetadata:
    """What is known of a file without reading its rows. A format need only give the first two members.

    Attributes:
        schema: Its columns, as their writer meant them.
        stamp: What shows whether it has changed since; None if it has not been opened.
        header: Whatever the format needs again to read the rows, such as a CSV file's delimiter. It must pickle.
        logical_types: What the schema cannot say of the columns' types.
        stored_names: The names of the columns as they lie in the file, where those may not be the schema's.
        row_groups: The size of each, if the format has row groups.
        column_ranges: For a remote file, where each column starts and stops, by row group and column.
        footer_range: For a remote file, the bytes that must be fetched along with any of those.
        footer: The parsed footer. It can be large, so it is kept only for a file that is about to be read.
        stream: The file itself, within a `hold_file` block. Its rows are then read from that.
    """

    schema: pa.Schema
    stamp: Stamp | None
    header: Any = None
    logical_types: LogicalTypes = LogicalTypes()  # noqa: RUF009
    stored_names: tuple[str, ...] | None = None
    row_groups: tuple[RowGroupSize, ...] | None = None
    column_ranges: NDArray[np.int64] | None = None
    footer_range: Span = (0, 0)
    footer: Any = None
    stream: pa.NativeFile | None = None


class OpenedFile(NamedTuple):
    location: Location
    metadata: FileMetadata


class MetadataRequest(NamedTuple):
    """What to learn of one file.

    Attributes:
        file: The file.
        stamp: Its stamp, which goes into the result.
        csv: The caller's options for text.
        keeps_footer: Whether the rows or the statistics will be read next, so that the footer is worth keeping.
        cache: Where the format may keep what it has worked out, for the job's other files.
        kept_rows: Where a format that `is_read_for_schema` may keep the rows; None if it must not.
    """

    file: Location
    stamp: Stamp
    csv: CsvOptions
    keeps_footer: bool
    cache: JobCache[Any]
    kept_rows: RowStore | None = None


class ReadRequest(NamedTuple):
    """What to read of one file.

    Attributes:
        file: The file.
        metadata: What `FileFormat.read_metadata` returned for it.
        csv: The caller's options for text.
        columns: The positions of the wanted columns as they lie in the file, in the wanted order; one at least.
        row_groups: The wanted row groups, or None for all.
        budget: Its ``batch_bytes`` is the size in bytes that a batch should have.
        buffer_bytes: How much to read at once if each read is a request to a store, or else 0.
        dictionary_columns: Those that are cheapest to read as dictionaries. A format may ignore this.
    """

    file: Location
    metadata: FileMetadata
    csv: CsvOptions
    columns: Sequence[int]
    row_groups: Sequence[int] | None
    budget: Budget
    buffer_bytes: int
    dictionary_columns: DictionaryColumns


class SmallFileReader(ABC):
    """Reads the same columns of any number of files that are like one example, each in a single call.

    It holds no open file and never changes, so threads may share it.
    """

    @abstractmethod
    def read(
        self, stream: pa.NativeFile, footer: Any, choose: ChooseRowGroups, budget: Budget
    ) -> pa.Table | None:
        """Return what `FileFormat.read_batches` would yield. ``footer`` is the file's own if it has been read, or None.

        Return None if the file is unlike the example, or if its chosen rows may not fit one batch.
        """


@dataclass(frozen=True)
class FileWriteOptions:
    """How a job's files are written. Each format uses the members that apply to it."""

    compression: str
    row_group_bytes: int
    delimiter: str
    parquet: Any = field(repr=False)  # A `ParquetOptions`.


class FileWriter(ABC):
    """Writes any number of files of one schema, with what they have in common worked out once.

    It holds no open file and never changes, so threads may share it, and a failed file does not affect the next.

    Attributes:
        schema: What rows must be cast to before they are written.
    """

    schema: pa.Schema

    @abstractmethod
    def open(
        self, stream: pa.NativeFile, first_tables: list[pa.Table], is_whole_file: bool
    ) -> AbstractContextManager[WriteTable]:
        """Start a file, and give a function that writes one table to it. On exit, end the file but not the stream.

        Args:
            stream: Where the file goes.
            first_tables: The tables that will be written first. The writer may choose its encodings by them, and
                may replace them in the list by the same rows in a form that it writes faster.
            is_whole_file: Whether the first table is known to be the only one.
        """

    def prepare_row_group(self, table: pa.Table) -> pa.Table:
        """Do any work on a row group that can be done while the one before it is being written."""
        return table


class FileFormat(ABC):
    """One file format: how to recognise, read and write its files. It holds no state.

    A subclass names itself, sets whichever abilities differ from the defaults below, and implements the two
    abstract methods and `make_writer`. It raises ValueError for a bad file, and need not name the file.
    """

    name: str  # As in ``format=``.
    title: str  # As in messages.
    suffixes: tuple[str, ...]  # Without the dot. Files are written with the first.
    magic_numbers: tuple[bytes, ...] = ()  # What a file may start with.
    codecs: tuple[str, ...] = ("none",)  # The default comes first.

    # Whether a file is plain text. It then has a character encoding, may have no bytes at all, and is compressed as a
    # whole, as its name says. The sink compresses it, and the format reads it through `decompress`.
    is_text = False
    # Whether the file settles its columns' types. If not, they are read as text, and are then cast or inferred.
    stores_types = True
    stores_column_names = True
    is_writable = True
    # Whether `read_metadata` parses the whole file. It then runs as a task, within the caller's memory limit.
    is_read_for_schema = False
    # Whether `FileMetadata.logical_types` can say anything, and a column may be read in another form than the schema's.
    has_logical_types = False
    # Whether a file records its rows in groups that can be counted, read and skipped one by one.
    has_row_groups = False
    # Whether it reads and writes the forms of `parquet.passthrough`.
    takes_passthrough = False
    # What to add to an error about a column that is not found.
    missing_column_hint = ""

    @abstractmethod
    def read_metadata(self, stream: pa.NativeFile, request: MetadataRequest) -> FileMetadata:
        """Read a file's header or footer."""

    @abstractmethod
    def read_batches(self, stream: pa.NativeFile, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        """Yield the wanted columns, in the order of the file's rows."""

    def make_writer(self, schema: pa.Schema, options: FileWriteOptions) -> FileWriter:
        """Prepare to write a job's files. It is called only if the format `is_writable`."""
        raise NotImplementedError

    def recognises(self, first_bytes: bytes) -> bool:
        """Tell whether a file that starts so is in this format."""
        return first_bytes.startswith(self.magic_numbers)

    def share_schema(self, files: list[OpenedFile]) -> list[OpenedFile]:
        """Return a source's files with one schema, if the format has its own rules for merging theirs."""
        return files

    def choose_default_types(self, schema: pa.Schema) -> dict[str, pa.DataType]:
        """Return types for the columns that the files leave open. The caller's types, or a table's, replace them."""
        return {}

    def make_small_file_reader(self, example: FileMetadata, columns: Sequence[int]) -> SmallFileReader | None:
        """Prepare to read these columns, given as in `ReadRequest`; or return None if only `read_batches` can."""
        return None

    def make_statistics_reader(
        self, example: FileMetadata, columns: Mapping[int, pa.Field]
    ) -> StatisticsReader:
        """Prepare to read the statistics that can be trusted for pruning, from files that share the example's schema object.

        ``columns`` gives, for positions in the file's schema, the name and type under which each is read.
        """
        return lambda footer, row_groups: [{} for _ in row_groups]

    def find_repetitive_text(self, metadata: FileMetadata) -> Mapping[str, Sequence[bool]]:
        """Tell for each leaf of each column whether it is text that is cheapest to read as a dictionary."""
        return {}

    def choose_for_keys(self, keys: Sequence[str]) -> str:
        """Return the name of the format to read a file in, if it was detected as this one and must have these keys."""
        return self.name

    def check_schemas(self, files: Sequence[tuple[Location, pa.Schema]]) -> None:  # noqa: B027
        """Raise if files with these schemas should not be read as one table, though the schemas could be merged."""
