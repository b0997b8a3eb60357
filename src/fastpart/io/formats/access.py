"""Detects a file's format, and reads the file through that format with errors that name it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import pyarrow as pa

from fastpart._runtime.budget import Budget
from fastpart.errors import FileChangedError
from fastpart.io.formats.compression import CODECS_BY_SUFFIX
from fastpart.io.formats.csv.options import CsvOptions
from fastpart.io.formats.interface import DictionaryColumns, FileMetadata, MetadataRequest, ReadRequest
from fastpart.io.formats.job_cache import JobCache
from fastpart.io.formats.kept_rows import RowStore
from fastpart.io.formats.registry import DEFAULT_FORMAT, FALLBACK_FORMAT, get_format, iter_formats
from fastpart.io.formats.unsupported import detect_unsupported_format, refuse_unsupported_format
from fastpart.io.storage.fetch import open_unchanged, stamp_open_file
from fastpart.io.storage.location import Location

# The names of the files that a Dataset writes. The middle part keeps an append from replacing those that are there.
DATASET_FILE = re.compile(r"part-[0-9]{5,}-[0-9a-f]{12}(x[0-9]+)?(\.[a-z0-9]+)+")
# The metadata of a file that has not been opened yet.
UNOPENED = FileMetadata(pa.schema([]), None)

# Such files are refused rather than read in the fallback format, unless a registered format has the suffix.
_UNSUPPORTED_SUFFIXES = {"ods", "xls", "xlsx"}
_UNSUPPORTED_COMPRESSIONS = {"xz", "zip"}
_MAX_MAGIC_BYTES = 256  # JSON may start with blank lines.
READ_ERRORS = (ValueError, OSError, pa.ArrowException)


def suffix_of(name: str) -> str:
    """Return the extension that names the format: "csv" for "a.CSV.gz"."""
    suffixes = [part for part in name.lower().split(".")[1:] if part not in CODECS_BY_SUFFIX]
    return suffixes[-1] if suffixes else ""


def format_from_name(name: str) -> str | None:
    """Return the name of the format that a file's name indicates, if any."""
    suffix = suffix_of(name)
    for file_format in iter_formats():
        if suffix in file_format.suffixes:
            return file_format.name
    return None


def detect_format(file: Location) -> str:
    """Return the name of a file's format, going by its name, or else by its first bytes."""
    if named := format_from_name(file.name):
        return named
    refuse_unsupported_format(suffix_of(file.name), file)
    if suffix_of(file.name) in _UNSUPPORTED_COMPRESSIONS:
        codecs = ", ".join(f".{suffix}" for suffix in CODECS_BY_SUFFIX)
        raise ValueError(
            f"cannot read {file}: decompress it first. The compressions that are read are {codecs}"
        )
    if suffix_of(file.name) in _UNSUPPORTED_SUFFIXES:
        *others, last = (file_format.title for file_format in iter_formats())
        raise ValueError(f"cannot read {file}: the formats are {', '.join(others)} and {last}")
    with file.open() as stream:
        first_bytes = stream.read(_MAX_MAGIC_BYTES)
        refuse_unsupported_format(detect_unsupported_format(first_bytes, stream), file)
    for file_format in iter_formats():
        if file_format.recognises(first_bytes):
            return file_format.name
    return FALLBACK_FORMAT


@contextmanager
def translate_read_errors(file: Location, format: str, csv: CsvOptions) -> Iterator[None]:
    """Turn an error about a file's contents into a ValueError that names it, or `FileChangedError` if it has gone."""
    try:
        yield
    except READ_ERRORS as error:
        _raise_translated(error, file, format, csv)


def _raise_translated(error: Exception, file: Location, format: str, csv: CsvOptions) -> NoReturn:
    if isinstance(error, MemoryError | FileChangedError):
        raise error
    if isinstance(error, FileNotFoundError) or (isinstance(error, OSError) and not file.is_file()):
        raise make_changed_error(file) from None
    if getattr(error, "errno", None):  # The operating system failed, which says nothing of the contents.
        raise error
    file_format = get_format(format)
    if isinstance(error, UnicodeError) and file_format.is_text:
        cause = f"it is not {csv.encoding} text. Give its encoding=, such as cp1252 or utf-16"
    else:
        cause = str(error).strip()
    raise ValueError(f"cannot read {file} as {file_format.title}: {cause}") from error


def make_changed_error(file: Location) -> FileChangedError:
    return FileChangedError(f"{file} has changed or gone since it was listed; open its table again")


def inspect_file(
    file: Location,
    format: str,
    csv: CsvOptions,
    keeps_footer: bool = False,
    cache: JobCache[Any] | None = None,
    kept_rows: RowStore | None = None,
) -> FileMetadata:
    """Read a file's metadata. Give one ``cache`` for all of a job's files, so that a shared schema is parsed once."""
    file_format = get_format(format)
    with translate_read_errors(file, format, csv), file.open() as stream:
        stamp = stamp_open_file(file, stream)
        if not file_format.is_text and not stream.size():
            raise ValueError("it is empty")
        request = MetadataRequest(file, stamp, csv, keeps_footer, cache or JobCache(), kept_rows)
        return file_format.read_metadata(stream, request)


@contextmanager
def hold_file(file: Location, format: str, csv: CsvOptions, cache: JobCache[Any]) -> Iterator[FileMetadata]:
    """Open a local file that has row groups, and give metadata with which `read_file` need not open it again.

    Raises:
        FileChangedError: It has gone, or it was rewritten in place before the end of the block.
    """
    try:
        stream = file.open()
    except READ_ERRORS as error:
        _raise_translated(error, file, format, csv)
    with stream:
        stamp = stamp_open_file(file, stream)
        try:
            try:
                if not stamp.size:
                    raise ValueError("it is empty")
                request = MetadataRequest(file, stamp, csv, keeps_footer=True, cache=cache)
                metadata = get_format(format).read_metadata(stream, request)
            except READ_ERRORS as error:
                _raise_translated(error, file, format, csv)
            yield replace(metadata, stream=stream)
        except (ValueError, OSError):  # If the file has changed, that explains the failure better.
            if stamp_open_file(file, stream) == stamp:
                raise
            raise make_changed_error(file) from None
        if stamp_open_file(file, stream) != stamp:
            raise make_changed_error(file)


def read_file(
    file: Location,
    metadata: FileMetadata,
    format: str,
    csv: CsvOptions,
    columns: Sequence[int],
    row_groups: Sequence[int] | None,
    budget: Budget,
    prefetched: pa.NativeFile | None = None,
    dictionary_columns: DictionaryColumns | None = None,
) -> Iterator[pa.RecordBatch]:
    """Yield a file's batches, from the ``prefetched`` bytes if there are any. `ReadRequest` describes the arguments."""
    budget = budget.for_columns(len(columns))
    buffer_bytes = 0 if prefetched else file.store.read_buffer_bytes(budget.batch_bytes)
    request = ReadRequest(
        file, metadata, csv, columns, row_groups, budget, buffer_bytes, dictionary_columns or {}
    )
    read_batches = get_format(format).read_batches
    try:
        if metadata.stream is not None:
            yield from read_batches(metadata.stream, request)
            return
        with prefetched or open_unchanged(file, metadata.stamp) as stream:
            yield from read_batches(stream, request)
    except READ_ERRORS as error:
        _raise_translated(error, file, format, csv)


def read_first_dictionary(
    file: Location, metadata: FileMetadata, name: str, format: str = DEFAULT_FORMAT
) -> pa.Array | None:
    """Return the dictionary with which a column starts, or None if the file has no rows."""
    position = (metadata.stored_names or metadata.schema.names).index(name)
    batches = read_file(file, metadata, format, CsvOptions(), [position], None, Budget(1, 1))
    with closing(batches):  # type: ignore[type-var]
        return next((batch.column(0).dictionary for batch in batches), None)
