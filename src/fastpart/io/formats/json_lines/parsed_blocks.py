"""Keeps the rows that were parsed for a source's schema in a temporary file, so that they need not be parsed again."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from fastpart._runtime.spill_files import Extent, SpillFile, SpillFolder

logger = logging.getLogger(__name__)

_MIN_SOURCE_BYTES = 1 << 20  # Less is parsed again in a few milliseconds, and is not worth an open file.
_FREE_SPACE_SHARE = 4  # The job's own spill files need most of the disk.


class BlockFile:
    """One nameless file for all the files of a source, made on first use and freed with the source.

    Threads may share it. It takes no more blocks once it has its share of the disk, or a write has failed.
    """

    def __init__(self) -> None:
        self._file: SpillFile | None = None
        self._source_bytes = 0
        self._max_bytes = 0
        self._lock = threading.Lock()

    def start_file(self, size: int) -> "ParsedBlocks":
        """Return what keeps the blocks of one more of the source's files, which has this many bytes."""
        with self._lock:
            self._source_bytes += size
            if self._file is None and self._source_bytes >= _MIN_SOURCE_BYTES:
                try:
                    self._max_bytes = shutil.disk_usage(tempfile.gettempdir()).free // _FREE_SPACE_SHARE
                    self._file = SpillFile(SpillFolder(None), tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
                except OSError as error:
                    logger.debug("JSON will be parsed twice, since %s", error)
            return ParsedBlocks(self._file, self._max_bytes)


class ParsedBlocks:
    """All the blocks of one file, or none. It has none when unpickled, so another process parses the file itself."""

    def __init__(self, file: SpillFile | None = None, max_bytes: int = 0) -> None:
        self._file, self._max_bytes = file, max_bytes
        self._extents: list[Extent] = []

    @property
    def is_complete(self) -> bool:
        return self._file is not None

    def add(self, rows: pa.StructArray) -> None:
        if self._file is None:
            return
        try:
            if self._file.size >= self._max_bytes:
                raise OSError("its rows have taken their share of the temporary folder")
            self._extents.append(self._file.write_table(pa.record_batch([rows], ["rows"])))
        except (OSError, pa.ArrowInvalid) as error:  # Arrow IPC refuses values that are nested 64 deep.
            logger.debug("JSON will be parsed twice, since %s", error)
            self._file, self._extents = None, []

    def __iter__(self) -> Iterator[pa.StructArray]:
        assert self._file is not None
        for extent in self._extents:
            yield from self._file.read_table(extent).column(0).chunks

    def __reduce__(self) -> tuple[Any, ...]:
        return ParsedBlocks, ()
