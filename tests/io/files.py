"""Short ways to read and write files in tests."""

import pyarrow as pa

from fastpart.io import sink
from fastpart.io.options import ReadOptions
from fastpart.io.scan.opening import open_source
from fastpart.io.storage.location import locate


def opened(path, keys=(), types=None, *, format=None, csv=None, infer_types=False, filesystem=None):
    return open_source(path, keys, types, ReadOptions.of(format, csv, {}, infer_types, filesystem))


def read_all(files, columns=None):
    schema = files.schema if columns is None else pa.schema(map(files.schema.field, columns))
    return pa.Table.from_batches(files.batches(columns), schema)


def count_rows(files):
    return sum(file.num_rows for file in files.files)


def write_file(path, schema, batches, filesystem=None):
    sink.write_file(locate(path, filesystem), schema, batches)
