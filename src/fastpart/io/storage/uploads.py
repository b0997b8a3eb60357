"""Keeps a small file in memory, so that its upload can run in the background once it is whole."""

from collections.abc import Callable
from typing import Any

from pyarrow import NativeFile


class BufferedUpload:
    """A file-like object that makes no request until it has outgrown its buffer or `send` is called.

    It holds the bytes that were written, up to ``max_bytes``. After a failure the file is incomplete, and is dropped.
    """

    closed = False

    def __init__(self, create: Callable[[], NativeFile], max_bytes: int) -> None:
        self._create, self._max_bytes = create, max_bytes
        self.buffered_bytes = 0
        self._chunks: list[bytes] = []
        self._stream: NativeFile | None = None

    def write(self, data: Any) -> None:
        if self._stream is None and self.buffered_bytes + len(data) <= self._max_bytes:
            self._chunks.append(bytes(data))
            self.buffered_bytes += len(data)
        else:
            self._start_upload().write(data)

    def send(self) -> None:
        self._start_upload().close()

    def flush(self) -> None:
        """Do nothing: a part of a file is of no use to the store."""

    def close(self) -> None:
        """Do nothing: `send` ends the upload."""

    def _start_upload(self) -> NativeFile:
        if self._stream is None:
            self._stream = self._create()
            while self._chunks:
                self._stream.write(self._chunks.pop(0))
        return self._stream
