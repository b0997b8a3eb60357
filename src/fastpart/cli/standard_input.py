"""``-`` as a source. Standard input is saved to a private temporary file, since a source is read more than once."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from fastpart.io.storage.local import LOCAL
from fastpart.io.storage.location import Location

NAME = "standard input"

_HEAD_BYTES = 16
_COPY_BYTES = 1 << 20
# A pipe has no suffix, so its first bytes must tell how it is compressed.
_CODEC_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
}
_UNSUPPORTED_MAGIC = {"xz": b"\xfd7zXZ\x00", "zip": b"PK\x03\x04"}
# The first and the last bytes of whole data. pyarrow would read a stream that is cut between two batches as complete.
_ENDINGS = {
    "Parquet file": (b"PAR1", b"PAR1"),
    "Arrow file": (b"ARROW1", b"ARROW1"),
    "Arrow stream": (b"\xff\xff\xff\xff", b"\xff\xff\xff\xff\x00\x00\x00\x00"),
}
_UPSTREAM_FAILED = "the program that wrote it may have failed"


class _SavedInput(Location):
    """The temporary file or its folder. Messages name it as the user knows it."""

    def __str__(self) -> str:
        return NAME

    def with_path(self, path: str) -> Location:
        return _SavedInput(self.store, path)


@contextmanager
def save_standard_input(spill_dir: str | None, *, may_be_binary: bool = True) -> Iterator[Location]:
    """Yield a file that holds all of standard input, decompressed, and remove it afterwards.

    Raises:
        ValueError: It is a terminal, is empty, or is seen to be cut short.
    """
    if sys.stdin is None or sys.stdin.isatty():
        raise ValueError(f"{NAME} is a terminal or is closed; pipe rows into -, or name a file")
    if spill_dir is not None and not os.path.isdir(spill_dir):
        raise ValueError(f"--spill-dir {spill_dir!r} is not a folder")
    with suppress(OSError):  # A non-blocking pipe would seem to end at its writer's first pause.
        os.set_blocking(sys.stdin.fileno(), True)
    # The folder is hidden, so that readers skip it if it lies in a source's folder or in a table.
    with _explain_errors(spill_dir):
        temporary = tempfile.TemporaryDirectory(prefix=".fastpart-input-", dir=spill_dir)
    with temporary as folder:
        file = Path(folder, NAME).absolute()
        with _explain_errors(spill_dir):
            _copy(sys.stdin.buffer, file)
            _decompress(file)
        if not file.stat().st_size:
            raise ValueError(f"{NAME} is empty; {_UPSTREAM_FAILED}")
        if may_be_binary:
            _check_ending(file)
        yield _SavedInput(LOCAL, str(file))


@contextmanager
def _explain_errors(spill_dir: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = spill_dir or tempfile.gettempdir()
        raise OSError(
            f"cannot save {NAME} in {place}: {error.strerror}; choose another --spill-dir"
        ) from error


def _copy(stream: BinaryIO, file: Path) -> None:
    with file.open("wb") as saved:
        shutil.copyfileobj(stream, saved, _COPY_BYTES)


def _decompress(file: Path) -> None:
    """Replace a compressed file by its contents."""
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    for name, magic in _UNSUPPORTED_MAGIC.items():
        if head.startswith(magic):
            raise ValueError(f"{NAME} is compressed as {name}, which is not read; decompress it in the pipe")
    codec = next((codec for codec, magic in _CODEC_MAGIC.items() if re.match(magic, head)), None)
    if codec is None:
        return
    contents = file.with_name("contents")
    try:
        with file.open("rb") as stream:
            _copy(pa.input_stream(stream, codec), contents)
    except OSError as error:
        if error.errno:  # The disk failed, which says nothing of the data.
            raise
        raise ValueError(f"cannot decompress {NAME} as {codec}: {error}; {_UPSTREAM_FAILED}") from error
    contents.replace(file)


def _check_ending(file: Path) -> None:
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
        stream.seek(max(file.stat().st_size - _HEAD_BYTES, 0))
        tail = stream.read()
    for title, (first, last) in _ENDINGS.items():
        if head.startswith(first) and not tail.endswith(last):
            raise ValueError(f"{NAME} is cut short: its {title} has no end; {_UPSTREAM_FAILED}")
