"""Finds the column chunks of a Parquet file, with their page indexes and Bloom filters, without decoding a value."""

import zlib
from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa

from fastpart.errors import FooterError
from fastpart.io.formats.parquet.footer import (
    MAGIC,
    BloomFilterHeader,
    ColumnChunk,
    ColumnMetaData,
    OffsetIndex,
    PageHeader,
    RowGroup,
)

BLOCK_BYTES = 256 << 10  # What is read at once. It stays in the processor's cache until it is written.
# A page header is mostly some dozens of bytes, but may hold long statistics. pyarrow gives up at the same size.
_HEADER_BYTES = (1 << 10, 64 << 10, 16 << 20)


@dataclass
class EncodedChunk:
    """One column chunk. Its offsets are those of the file that it lies in, until a `JoinedFile` takes it."""

    metadata: ColumnMetaData
    pages: range  # Where its pages lie.
    offset_index: OffsetIndex | None
    column_index: bytes | None  # It holds no offsets, so it need not be parsed.
    bloom_filter: range | None

    def drop_statistics(self) -> None:
        self.metadata.statistics = self.column_index = None


def find_chunks(stream: pa.NativeFile, row_group: RowGroup) -> list[EncodedChunk]:
    """Return a row group's chunks. Raise `FooterError` if they, or their indexes, cannot lie where the footer says."""
    file = range(len(MAGIC), stream.size())
    chunks = [_find_chunk(stream, file, column) for column in row_group.columns or ()]
    spans = sorted((chunk.pages.start, chunk.pages.stop) for chunk in chunks)
    if not spans or any(stop > start for (_, stop), (start, _) in pairwise(spans)):
        raise FooterError("its footer is damaged: a row group's column chunks are missing or overlap")
    return chunks


def _find_chunk(stream: pa.NativeFile, file: range, column: ColumnChunk) -> EncodedChunk:
    metadata = column.meta_data
    if metadata is None or metadata.data_page_offset is None:
        raise FooterError("its footer is damaged: a column chunk has no pages")
    # Some writers give an offset of 0 for "no dictionary".
    start = min(metadata.data_page_offset, metadata.dictionary_page_offset or metadata.data_page_offset)
    pages = _check_within(file, start, metadata.total_compressed_size, "a column chunk")
    _check_within(pages, metadata.data_page_offset, 1, "a data page")

    def read_index(offset: int, length: int | None) -> bytes:
        return stream.read_at(len(_check_within(file, offset, length, "a page index")), offset)

    offset_index = column_index = bloom_filter = None
    if column.offset_index_offset:
        offset_index = OffsetIndex.decode_exactly(
            read_index(column.offset_index_offset, column.offset_index_length)
        )
        for page in offset_index.page_locations or ():
            _check_within(pages, page.offset, page.compressed_page_size, "an indexed page")
        if column.column_index_offset:
            column_index = read_index(column.column_index_offset, column.column_index_length)
    if metadata.bloom_filter_offset:
        bloom_filter = _find_bloom_filter(stream, file, metadata.bloom_filter_offset)
    return EncodedChunk(metadata, pages, offset_index, column_index, bloom_filter)


def _find_bloom_filter(stream: pa.NativeFile, file: range, offset: int) -> range:
    """Older writers leave its length out of the footer, so it is taken from its own header."""
    _check_within(file, offset, 1, "a Bloom filter")
    header, header_bytes = BloomFilterHeader.decode(stream.read_at(_HEADER_BYTES[0], offset))
    bits = _check_within(file, offset + header_bytes, header.num_bytes, "a Bloom filter")
    return range(offset, bits.stop)


def _check_within(outer: range, start: int | None, length: int | None, what: str) -> range:
    if start is None or length is None or not outer.start <= start < start + length <= outer.stop:
        raise FooterError(f"its footer is damaged: {what} is said to have {length} bytes at offset {start}")
    return range(start, start + length)


def verify_checksums(stream: pa.NativeFile, chunks: list[EncodedChunk]) -> None:
    """Raise for a page that fails its checksum, as decoding it would. A writer gives all pages one, or none."""
    if _read_page_header(stream, chunks[0].pages.start)[0].crc is None:
        return
    for chunk in chunks:
        offset = chunk.pages.start
        while offset < chunk.pages.stop:
            header, header_bytes = _read_page_header(stream, offset)
            start = offset + header_bytes
            offset = start + (header.compressed_page_size or 0)
            if not start <= offset <= chunk.pages.stop:
                raise FooterError(f"the page at offset {start} is damaged: it ends outside its column chunk")
            if header.crc is not None and _compute_crc(stream, start, offset) != header.crc % (1 << 32):
                raise FooterError(f"CRC checksum verification failed for the page at offset {start}")


def _compute_crc(stream: pa.NativeFile, start: int, stop: int) -> int:
    crc = 0
    for offset in range(start, stop, BLOCK_BYTES):
        crc = zlib.crc32(stream.read_at(min(BLOCK_BYTES, stop - offset), offset), crc)
    return crc


def _read_page_header(stream: pa.NativeFile, offset: int) -> tuple[PageHeader, int]:
    """A header's length is known only when it has been read, so longer and longer reads are tried."""
    for size in _HEADER_BYTES[:-1]:
        try:
            return PageHeader.decode(stream.read_at(size, offset))
        except FooterError:
            continue
    return PageHeader.decode(stream.read_at(_HEADER_BYTES[-1], offset))
