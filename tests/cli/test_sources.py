"""Several sources, and ``-`` for standard input."""

import gzip
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli

ROWS = pa.table({"id": ["a", "b", "c"], "note": ["x", "y", "z"]})


def encode(write):
    sink = pa.BufferOutputStream()
    write(ROWS, sink)
    return sink.getvalue().to_pybytes()


def write_ipc(new_writer):
    def write(rows, sink):
        with new_writer(sink, rows.schema) as writer:
            writer.write(rows)

    return write


def compress(data, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(data)
    return sink.getvalue().to_pybytes()


CSV = encode(pa.csv.write_csv)
JSON = "".join(json.dumps(row) + "\n" for row in ROWS.to_pylist()).encode()
INPUTS = {
    "json": JSON,
    "json.gz": gzip.compress(JSON),
    "csv": CSV,
    "parquet": encode(pq.write_table),
    "arrow file": encode(write_ipc(pa.ipc.new_file)),
    "arrow stream": encode(write_ipc(pa.ipc.new_stream)),
    "parquet.gz": gzip.compress(encode(pq.write_table)),
    "two gzip members": gzip.compress(CSV[:15]) + gzip.compress(CSV[15:]),
    **{codec: compress(CSV, codec) for codec in ("gzip", "bz2", "zstd", "lz4")},
}


@pytest.fixture
def pipe(folder, monkeypatch):
    os.mkdir("scratch")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("scratch"))

    def pipe(data, command, status=0):
        result = CliRunner().invoke(cli, shlex.split(command), input=data, catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert not os.listdir("scratch") and "fastpart-input" not in result.output
        return result

    return pipe


def read(table):
    return fp.Dataset.read(table).collect().sort_by("id")


@pytest.mark.parametrize("form", INPUTS)
def test_every_command_reads_every_format(pipe, form):
    data = INPUTS[form]
    Path("a.csv").write_bytes(CSV)
    for command in ("assign {} --by id -n 4", "assign {} --by id -n 2 --scheme range"):
        assert pipe(data, command.format("-")).stdout == pipe(b"", command.format("a.csv")).stdout
    assert "3 rows" in pipe(data, "skew - --by id -n 4").stdout
    pipe(data, "bucket - t --by id -n 2 -v")
    assert read("t") == ROWS
    pipe(data, "upsert - t --on id --delete-where note=y")
    assert read("t") == ROWS.take([0, 2])
    pipe(data, "delete t --keys-from -")
    assert not len(read("t"))


@pytest.mark.parametrize(
    "keys", [b"a\n\nb\n", b"id\na\n\nb\n", b'{"id": "a"}\n{}\n{"id": "b"}', b"note;ID\nc;a\nc;b\n"]
)
def test_keys_may_be_lines_or_a_column(pipe, keys):
    fp.write_buckets(ROWS, "t", "id", 2)
    pipe(keys, "delete t --keys-from -")
    assert read("t") == ROWS.slice(2)


def test_sources_are_read_in_order_and_matched_by_name(pipe):
    Path("z.csv").write_text("id,note\nd,1\n")
    Path("a.csv").write_text("note;id\n2;e\n")
    lines = pipe(CSV, "assign z.csv - a.csv --by id -n 1").stdout.split()
    assert lines == ["id,note,partition", "d,1,0", "a,x,0", "b,y,0", "c,z,0", "e,2,0"]
    assert "5 rows" in pipe(CSV, "skew z.csv - a.csv --by id -n 2").stdout
    pipe(CSV, "bucket z.csv - a.csv t --by id -n 2")
    assert read("t")["note"].to_pylist() == ["x", "y", "z", "1", "2"]


@pytest.mark.parametrize(
    ("data", "sources", "message"),
    [
        (b"", "-", "standard input is empty"),
        (gzip.compress(b""), "-", "standard input is empty"),
        (INPUTS["parquet"][:-20], "-", "standard input is cut short"),
        (INPUTS["arrow file"][:-20], "-", "standard input is cut short"),
        (INPUTS["arrow stream"][:-8], "-", "standard input is cut short"),
        *[
            (INPUTS[codec][:-3], "-", "cannot decompress standard input")
            for codec in ("gzip", "bz2", "zstd", "lz4")
        ],
        (b"\xfd7zXZ\x00", "-", "compressed as xz"),
        (CSV + b"1,2,3\n", "-", "cannot read standard input as CSV"),
        (JSON[:-5], "-", "cannot read standard input as JSON Lines"),
        (CSV, "- --format parquet", "cannot read standard input as Parquet"),
        (CSV, "- --spill-dir missing", "is not a folder"),
        (INPUTS["parquet"], "- orders.csv", "have different formats"),
        (CSV, "- -", "given twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_explained_and_changes_nothing(pipe, data, sources, message):
    fp.write_buckets(ROWS, "t", "id", 2)
    before = sorted(Path().rglob("*"))
    status = 2 if sources == "- -" else 1
    assert message in pipe(data, f"bucket {sources} t --mode overwrite", status).stderr
    assert sorted(Path().rglob("*")) == before


COMMAND = [sys.executable, "-m", "fastpart", *shlex.split("bucket - t --by id -n 2 --spill-dir scratch")]


def test_a_terminal_is_refused(pipe):
    ours, theirs = pty.openpty()
    done = subprocess.run(COMMAND, stdin=theirs, capture_output=True, text=True, timeout=60)
    os.close(ours)
    os.close(theirs)
    assert done.returncode == 1 and "standard input is a terminal" in done.stderr


def test_the_copy_is_private_and_a_signal_removes_it(pipe):
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdin.write(CSV * 100_000)  # More than a pipe holds, so the copy has begun.
        process.stdin.flush()
        (folder,) = Path("scratch").iterdir()
        assert folder.stat().st_mode & 0o077 == 0
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130 and not os.listdir("scratch") and not Path("t").exists()
