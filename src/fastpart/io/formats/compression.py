"""Text files that are compressed as a whole, with a last suffix such as ``.gz`` that says how."""

import pyarrow as pa

from fastpart.io.storage.location import Location

CODECS_BY_SUFFIX = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
TEXT_CODECS = ("none", *CODECS_BY_SUFFIX.values())


def decompress(file: Location, stream: pa.NativeFile, buffer_bytes: int) -> pa.NativeFile:
    """Wrap a file's stream so that it gives the text, whether or not that is compressed."""
    last_suffix = file.name.rpartition(".")[2].lower()
    return pa.input_stream(stream, CODECS_BY_SUFFIX.get(last_suffix), buffer_bytes)
