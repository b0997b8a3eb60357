"""Keeps the rows that were parsed for a source's schema in a spill file, so that they need not be parsed again."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart._runtime.budget import Budget
from fastpart._runtime.spill_files import Extent, SpillFile, create_spill_file

logger = logging.getLogger(__name__)

_MIN_SOURCE_BYTES = 1 << 20  # Less is parsed again in a few milliseconds, and is not worth an open file.
_FREE_SPACE_SHARE = 4  # The job's other spill files need most of the disk.


class RowStore(NamedTuple):
    """One spill file for all the files of a source, which is freed with the source. Threads may share it."""

    file: SpillFile
    max_bytes: int


def open_row_store(budget: Budget, source_bytes: int) -> RowStore | None:
    """Return None if the source is too small to gain from one, or the spill folder cannot take a file."""
    if source_bytes < _MIN_SOURCE_BYTES:
        return None
    try:
        free_bytes = shutil.disk_usage(budget.spill_dir or tempfile.gettempdir()).free
        return RowStore(create_spill_file(budget.spill_dir), free_bytes // _FREE_SPACE_SHARE)
    except OSError as error:
        logger.debug("the files will be parsed twice, since %s", error)
        return None


class KeptRows:
    """All the rows of one file, or none. It has none when unpickled, so another process parses the file itself."""

    def __init__(self, store: RowStore | None = None) -> None:
        self._store = store
        self._extents: list[Extent] = []

    @property
    def is_complete(self) -> bool:
        return self._store is not None

    def add(self, rows: pa.StructArray) -> None:
        if self._store is None:
            return
        try:
            if self._store.file.size >= self._store.max_bytes:
                raise OSError("the rows have taken their share of the spill folder")
            self._extents.append(self._store.file.write_table(pa.record_batch([rows], ["rows"])))
        except (OSError, pa.ArrowInvalid) as error:  # Arrow IPC refuses values that are nested 64 deep.
            logger.debug("a file will be parsed twice, since %s", error)
            self._store, self._extents = None, []

    def __iter__(self) -> Iterator[pa.StructArray]:
        assert self._store is not None
        for extent in self._extents:
            yield from self._store.file.read_table(extent).column(0).chunks

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptRows, ()
