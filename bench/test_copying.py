"""Copying column chunks

Parquet files to Parquet files with Snappy, on TPC-H at scale 1 and nycflights13 (by Hadley Wickham). fastpart copies the
column chunks that a job leaves as they are, and syncs and commits its files; the peers decode and encode every column, and
do not sync. In the Zstandard case fastpart too encodes every column. Whole processes start with their bytecode compiled.
"""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from bench.real_tables import table_file
from fastpart.io.copying import ChunkCopier

KEYS = {"lineitem": "l_orderkey", "partsupp": "ps_partkey"}
CONTENDERS = pytest.mark.parametrize("contender", ["fastpart", "Polars", "DuckDB"])
PEER_SCRIPTS = {
    "Polars": "import sys, polars as pl; key, out, path = sys.argv[1:]; pl.scan_parquet(path).with_columns("
    "partition=(pl.col(key).hash() % 200).cast(pl.Int32)).sink_parquet(out, compression='snappy')",
    "DuckDB": "import sys, duckdb; key, out, path = sys.argv[1:]; duckdb.execute(f'COPY (SELECT *, (hash({key}) % 200)::int "
    "AS partition FROM read_parquet($2)) TO $1 (FORMAT parquet)', [out, path])",
}


@pytest.fixture(scope="module")
def file(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("copying")
    yield lambda name: table_file(name, folder, quick)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def environment(tmp_path_factory, quick):
    """That of a process whose packages have their bytecode, as after ``pip install``, once it has run once."""
    if quick:
        return None
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return kept | {"PYTHONPYCACHEPREFIX": str(tmp_path_factory.mktemp("bytecode"))}


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


@cache
def digest(pattern, columns="*"):
    """Return what only the same rows, in any order, give."""
    query = f"SELECT count(*), sum(hash(t)) FROM (SELECT {columns} FROM read_parquet(?)) t"
    return duckdb.execute(query, [str(pattern)]).fetchall()


def write_with(contender, path, out, codec):
    if contender == "fastpart":
        fp.Dataset.read(path, num_partitions=1).write(out, compression=codec)
        return
    Path(out).mkdir()
    if contender == "Polars":
        level = 1 if codec == "zstd" else None  # pyarrow's default.
        pl.scan_parquet(path).sink_parquet(out / "all.parquet", compression=codec, compression_level=level)
    else:
        options = "COMPRESSION zstd, COMPRESSION_LEVEL 1" if codec == "zstd" else "COMPRESSION snappy"
        duckdb.execute(f"COPY (FROM read_parquet($2)) TO $1 ({options})", [str(out / "all.parquet"), path])


@CONTENDERS
@pytest.mark.parametrize(("name", "goal"), [("lineitem", 2), ("partsupp", 1.2)])
def test_assign(race, file, environment, out, name, goal, contender):
    path, key, out = file(name), KEYS[name], out.with_suffix(".parquet")
    if contender == "fastpart":
        arguments = ["-m", "fastpart", "assign", "--by", key, "-n", "200", "-o", out, path]
    else:
        arguments = ["-c", PEER_SCRIPTS[contender], key, out, path]
    race(
        f"`fastpart assign`, {name} to Parquet, whole process",
        contender,
        lambda: subprocess.run(
            [sys.executable, *arguments], check=True, capture_output=True, env=environment
        ),
        goal=None if contender == "fastpart" else goal,
        rounds=3,
        setup=lambda: out.unlink(missing_ok=True),
    )
    assert digest(out, "* EXCLUDE partition") == digest(path)
    rows = pq.read_table(out, columns=[key, "partition"])
    assert contender != "fastpart" or np.array_equal(fp.SqlHashPartitioner(200).assign(rows[0]), rows[1])


@CONTENDERS
@pytest.mark.parametrize("name", ["lineitem", "flights"])
def test_copy(race, file, out, name, contender):
    path = file(name)
    race(
        f"read and write {name}",
        contender,
        lambda: write_with(contender, path, out, "snappy"),
        goal=None if contender == "fastpart" else 1,
        rounds=3,
        warmup=0,
        setup=lambda: shutil.rmtree(out, ignore_errors=True),
    )
    assert len(list(out.glob("*.parquet"))) == 1 and digest(out / "*.parquet") == digest(path)


@pytest.mark.parametrize("contender", ["fastpart", "fastpart, one row group at a time", "Polars"])
def test_encode_one_file(race, file, out, monkeypatch, contender):
    path = file("lineitem")
    if contender == "fastpart, one row group at a time":
        monkeypatch.setattr("fastpart.io.sink.Sink.make_template", lambda *_: None)
    race(
        "read lineitem, and write one file with Zstandard",
        contender,
        lambda: write_with(contender.partition(",")[0], path, out, "zstd"),
        goal=1.1 if contender == "fastpart, one row group at a time" else None,
        rounds=2,
        warmup=0,
        setup=lambda: shutil.rmtree(out, ignore_errors=True),
    )
    assert digest(out / "*.parquet") == digest(path)


@pytest.mark.parametrize("contender", ["fastpart", "fastpart, decoding"])
def test_compact(race, file, out, monkeypatch, contender):
    path, parts = file("partsupp"), out.with_name("parts")
    fp.Dataset.read(path, num_partitions=8).write(parts)
    if contender != "fastpart":
        monkeypatch.setattr(ChunkCopier, "find_copies", lambda _, fragments: [[] for _ in fragments])
    race(
        "compact partsupp from 8 unsorted files",
        contender,
        lambda: fp.compact(parts, out, target_size="1GB"),
        goal=None if contender == "fastpart" else 1.1,
        rounds=3,
        warmup=0,
        setup=lambda: shutil.rmtree(out, ignore_errors=True),
    )
    assert len(list(out.glob("*.parquet"))) == 1 and digest(out / "*.parquet") == digest(path)
