"""A new format is one module and one entry in the registry. This module is such a format: JSON, a row a line."""

import json
import pickle
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fastpart as fp
from fastpart.io.formats.interface import FileFormat, FileMetadata, FileWriter
from fastpart.io.formats.registry import FORMATS, FormatName, get_format
from fastpart.io.sink import Sink

ROWS = pa.table({"id": range(100), "name": [f"name {number % 7}" for number in range(100)]})
MAGIC = b"TOY1\n"


class ToyWriter(FileWriter):
    def __init__(self, schema):
        self.schema = schema

    @contextmanager
    def open(self, stream, first_tables, is_whole_file):
        def write_line(value):
            stream.write(json.dumps(value).encode() + b"\n")

        stream.write(MAGIC)
        write_line({field.name: str(field.type) for field in self.schema})
        yield lambda table: [write_line(row) for row in table.to_pylist()]


class ToyFormat(FileFormat):
    name = "toy"
    title = "Toy"
    suffixes = ("toy",)
    magic_numbers = (MAGIC,)

    def read_metadata(self, stream, request):
        _, header, *_ = stream.read().splitlines()
        return FileMetadata(pa.schema(json.loads(header).items()), request.stamp)

    def read_batches(self, stream, request):
        _, _, *lines = stream.read().splitlines()
        rows = [json.loads(line) for line in lines]
        yield pa.RecordBatch.from_pylist(rows, request.metadata.schema).select(request.columns)

    def make_writer(self, schema, options):
        return ToyWriter(schema)


FORMAT = ToyFormat()


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(FORMATS, "toy", __name__)


def test_a_registered_format_is_written_and_read(toy):
    fp.Dataset.from_table(ROWS, 3).write("out", format="toy")
    assert [path.suffix for path in Path("out").glob("part-*")] == [".toy"] * 3
    assert fp.Dataset.read("out").collect() == ROWS
    few = fp.Dataset.read("out").filter(pc.field("id") < 2).select(["name"]).collect()
    assert few.to_pydict() == {"name": ["name 0", "name 1"]}
    fp.Dataset.from_table(ROWS, 1).write("out", format="toy", mode="append")
    assert fp.write_buckets("out", "table", "id", 4).num_rows == 2 * len(ROWS)


def test_a_registered_format_is_detected_by_its_first_bytes(toy):
    Path("nameless").write_bytes(MAGIC + b'{"id": "int32"}\n{"id": 7}\n')
    assert fp.Dataset.read("nameless").collect() == pa.table({"id": pa.array([7], pa.int32())})


def test_a_registered_format_gets_the_usual_errors(toy):
    Path("broken.toy").write_bytes(MAGIC + b"{\n")
    with pytest.raises(ValueError, match=r"cannot read .*broken.toy as Toy"):
        fp.Dataset.read("broken.toy")
    with pytest.raises(ValueError, match="the compression of toy files must be one of 'none'"):
        fp.Dataset.from_table(ROWS).write("out", format="toy", compression="zstd")


def test_a_sink_prepares_one_writer_and_does_not_pickle_it(toy, monkeypatch):
    prepared = []
    monkeypatch.setattr(FORMAT, "make_writer", lambda schema, _: prepared.append(schema) or ToyWriter(schema))
    sink, schema = Sink.of("toy", None), ROWS.schema
    unused = pickle.dumps(sink)
    for _ in range(3):
        sink.write(lambda _: pa.BufferOutputStream(), schema, [ROWS])
    assert len(prepared) == 1
    assert pickle.dumps(sink) == unused


def test_the_type_of_names_lists_every_format():
    assert list(get_args(FormatName)) == list(FORMATS) == [get_format(name).name for name in FORMATS]
