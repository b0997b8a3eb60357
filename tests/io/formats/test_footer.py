"""The Thrift structures of Parquet: they are kept byte for byte or refused, and damage gets a clear error."""

import random
import sys
import tracemalloc

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastpart.errors import FooterError
from fastpart.io.formats.parquet.encoded_chunks import find_chunks, verify_checksums
from fastpart.io.formats.parquet.footer import (
    BloomFilterHeader,
    FileMetaData,
    OffsetIndex,
    PageHeader,
    read_footer_bytes,
)

ROWS = pa.table({"k": range(60), "s": ["a", None, "c"] * 20, "l": [[1.5], [], None] * 20})


@pytest.fixture(autouse=True, params=["accelerated", "pure Python"])
def protocol(request, monkeypatch):
    if request.param == "pure Python":
        monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)


def make_file():
    stream = pa.BufferOutputStream()
    options = {"write_page_index": True, "write_page_checksum": True}
    pq.write_table(ROWS, stream, row_group_size=30, bloom_filter_options={"k": {"ndv": 30}}, **options)
    return stream.getvalue().to_pybytes()


def damage(data, generator, start=0):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 8])):
        at = generator.randrange(start, len(data))
        data[at : at + generator.choice([0, 1, 1, 1, 5])] = generator.choice(
            [generator.randbytes(1), generator.randbytes(1), b"\xff\xff\xff\xff\x07", b"\x19\xfc", b"\0"]
        )
    return bytes(data)


@pytest.mark.parametrize("writer", ["pyarrow", "Polars", "DuckDB"])
def test_a_footer_is_written_back_as_it_was(writer, tmp_path):
    path = tmp_path / "a.parquet"
    if writer == "pyarrow":
        path.write_bytes(make_file())
    elif writer == "Polars":
        pl.from_arrow(ROWS).write_parquet(path)
    else:
        duckdb.from_arrow(ROWS).write_parquet(str(path))
    with pa.OSFile(str(path)) as stream:
        encoded = read_footer_bytes(stream)
    footer = FileMetaData.decode_exactly(encoded)
    assert footer.num_rows == 60 and footer.schema[1].name == b"k" and footer.encode() == encoded


def test_an_unknown_field_is_not_lost_in_silence():
    encoded = read_footer_bytes(pa.BufferReader(make_file()))
    with pytest.raises(FooterError, match="fields that fastpart does not know"):
        FileMetaData.decode_exactly(encoded[:-1] + b"\xf6\x02\0")  # One more i64, before the struct's end.


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x29\xfc\xff\xff\xff\xff\x07",
        b"\x68\xff\xff\xff\xff\x07",
        b"\xfc" * 5000,
        b"\xf9" + b"\x19" * 5000,
        b"\xfb\xff\xff\xff\xff\x07\x11",
        b"\x15" + b"\xff" * 5000,
    ],
    ids=["empty", "long list", "long string", "deep structs", "deep lists", "long map", "endless number"],
)
def test_claimed_sizes_are_not_believed(data):
    FileMetaData().encode()  # Whatever Thrift imports is not counted.
    tracemalloc.start()
    try:
        with pytest.raises(FooterError, match="its FileMetaData is damaged"):
            FileMetaData.decode_exactly(data)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_damaged_file_is_refused_or_its_chunks_lie_within_it():
    whole, generator, refused = make_file(), random.Random(0), 0
    footer_start = len(whole) - len(read_footer_bytes(pa.BufferReader(whole))) - 8
    for attempt in range(600):
        data = damage(whole, generator, start=footer_start if attempt % 2 else 0)
        stream = pa.BufferReader(data[: generator.randrange(len(data))] if attempt % 50 == 0 else data)
        try:
            for group in FileMetaData.decode_exactly(read_footer_bytes(stream)).row_groups or ():
                chunks = find_chunks(stream, group)
                assert all(4 <= chunk.pages.start < chunk.pages.stop <= len(data) for chunk in chunks)
                verify_checksums(stream, chunks)
        except FooterError as error:
            assert "damaged" in str(error) or "checksum" in str(error)
            refused += 1
    assert 400 < refused < 600


@pytest.mark.parametrize("struct", [FileMetaData, OffsetIndex, PageHeader, BloomFilterHeader])
def test_random_bytes_raise_nothing_but_the_footers_error(struct):
    generator = random.Random(1)
    for _ in range(1000):
        data = generator.randbytes(generator.randrange(40))
        try:
            assert struct.decode_exactly(data).encode() == data
        except FooterError as error:
            assert struct.__name__ in str(error)
