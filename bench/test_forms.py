"""Column forms and small calls

The SQL hash into 200 partitions. Each form of ten million keys is timed beside the plain Arrow column of the same
keys, and a dictionary beside int64.
"""

import os
import subprocess
import sys
import tracemalloc
from functools import partial

import mmh3
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart.bench.keys import PARTITIONS, ROWS, int64_keys, string_keys

SQL = fp.SqlHashPartitioner(PARTITIONS)
both_sides = pytest.mark.parametrize("ours", [True, False], ids=["fastpart", "peer"])


def longs(rows):
    return pa.array(int64_keys(rows) >> 12)  # Small enough to be microseconds.


def gaps(rows):
    return np.random.default_rng(1).random(rows) < 0.1


def with_nulls(plain):
    validity = pa.array(~gaps(len(plain))).buffers()[1]
    return pa.Array.from_buffers(plain.type, len(plain), [validity, *plain.buffers()[1:]])


def in_chunks(plain):
    size = len(plain) // 2000
    return pa.chunked_array([plain[start : start + size] for start in range(0, len(plain), size)])


def dictionary(plain):
    entries = string_keys(len(plain))[:10_000].unique()
    return pa.DictionaryArray.from_arrays((plain.to_numpy() % len(entries)).astype(np.int32), entries)


# Each form's plain column, how to make the form of it, and how to make the plain column that has its ids.
FORMS = {
    "int64 with nulls": (longs, with_nulls, lambda plain: pa.array(plain.to_numpy(), mask=gaps(len(plain)))),
    "int64 in 2,000 chunks": (longs, in_chunks, None),
    "int64 with a stride of 2": (longs, lambda plain: np.repeat(plain.to_numpy(), 2)[::2], None),
    "nanosecond timestamps": (longs, lambda plain: pa.array((plain.to_numpy() * 1000).view("M8[ns]")), None),
    "pandas Int64 with gaps": (
        longs,
        lambda plain: pd.Series(pd.arrays.IntegerArray(plain.to_numpy(), gaps(len(plain)))),
        with_nulls,
    ),
    "a dictionary of 10,000 strings": (
        longs,
        dictionary,
        lambda plain: dictionary(plain).dictionary_decode(),
    ),
    "strings with nulls": (string_keys, with_nulls, lambda plain: with_nulls(plain).cast(pa.string_view())),
    "strings in 2,000 chunks": (string_keys, in_chunks, None),
    "pandas strings": (string_keys, lambda plain: pd.Series(plain, dtype="string[pyarrow]"), None),
    "Polars strings": (string_keys, pl.Series, None),
}


@both_sides
@pytest.mark.parametrize("name", FORMS)
def test_form(race, scaled, name, ours):
    make_plain, make_form, make_equal = FORMS[name]
    plain = make_plain(scaled(ROWS))
    if ours:
        ids = race(name, "fastpart", partial(SQL.assign, make_form(plain)), rounds=15)
        np.testing.assert_array_equal(ids, SQL.assign(make_equal(plain) if make_equal else plain))
    else:
        ids = race(name, f"plain {plain.type}", partial(SQL.assign, plain), goal=0.5, rounds=15)
        assert ids[-100:].tolist() == list(map(SQL.get_partition, plain[-100:].to_pylist()))


@both_sides
@pytest.mark.parametrize("rows", [100, 1_000_000])
@pytest.mark.parametrize("kind", ["strings", "ints"])
def test_list(race, scaled, kind, rows, ours):
    column = (string_keys if kind == "strings" else longs)(scaled(rows))
    keys, calls = column.to_pylist(), max(10_000 // rows, 1)

    def loop():
        if kind == "strings":
            return [mmh3.hash(key, 42) % PARTITIONS for key in keys]
        return [mmh3.hash(key.to_bytes(8, "little", signed=True), 42) % PARTITIONS for key in keys]

    case = f"a list of {rows:,} {kind}"
    if ours:
        ids = race(case, "fastpart", partial(SQL.assign, keys), calls=calls, rounds=9)
    else:
        ids = race(case, "an mmh3 loop", loop, goal=3, calls=calls, rounds=9)
    # Standard MurmurHash3 is Spark's only on whole words.
    whole = [kind == "ints" or len(key) % 4 == 0 for key in keys]
    np.testing.assert_array_equal(np.asarray(ids)[whole], SQL.assign(column)[whole])


@both_sides
def test_a_hundred_keys(race, ours):
    keys, case = int64_keys(100), "hashCode of 100 NumPy keys"
    call = partial(fp.HashPartitioner(PARTITIONS).assign, keys)

    def expression():
        return (keys ^ (keys >> 32)).astype(np.int32) % PARTITIONS

    if ours:
        ids = race(case, "fastpart", call, calls=2000)
    else:
        ids = race(case, "NumPy expression", expression, goal=1, calls=2000)
    np.testing.assert_array_equal(ids, expression() if ours else call())


@both_sides
@pytest.mark.parametrize("key", [12345, (12345, 678)], ids=["int", "tuple"])
def test_one_key(race, monkeypatch, key, ours):
    from pyspark.rdd import portable_hash

    monkeypatch.setenv("PYTHONHASHSEED", "0")  # It insists on this, though numbers do not depend on it.
    partitioner, case = fp.PySparkPartitioner(PARTITIONS), f"get_partition({key})"
    if ours:
        found = race(case, "fastpart", partial(partitioner.get_partition, key), calls=5000)
    else:
        found = race(case, "PySpark's portable_hash", partial(portable_hash, key), goal=0.5, calls=5000)
    assert found % PARTITIONS == portable_hash(key) % PARTITIONS == partitioner.get_partition(key)


@both_sides
def test_start(race, tmp_path, ours):
    work = "import fastpart; print(fastpart.SqlHashPartitioner(200).get_partition('Spark'))"
    program = f"import sys; {work if ours else 'import numpy, pyarrow'}; print({{'pandas', 'numba'}} & {{*sys.modules}})"
    # Both sides start from compiled bytecode, as an installed package does.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(tmp_path), "PYTHONDONTWRITEBYTECODE": ""}
    start = partial(subprocess.check_output, [sys.executable, "-c", program], text=True, env=environment)
    contender = "fastpart" if ours else "importing NumPy and pyarrow"
    printed = race(
        "starting Python and assigning one key", contender, start, goal=None if ours else 1 / 1.4, rounds=9
    )
    assert printed.split() == ["165", "set()"][not ours :]


@both_sides
@pytest.mark.parametrize("kind", ["int64", "strings"])
def test_growth(race, quick, kind, ours):
    tenth = (longs if kind == "int64" else string_keys)(1000 if quick else ROWS)
    keys = pa.concat_arrays([tenth] * 10) if ours else tenth
    case = f"100 million {kind}"
    if ours:
        tracemalloc.start()
        before = pa.total_allocated_bytes()
        ids = SQL.assign(keys)
        extra = tracemalloc.get_traced_memory()[1] - ids.nbytes + pa.total_allocated_bytes() - before
        tracemalloc.stop()
        race.note(f"{extra / 1024:.0f} KiB allocated beside the output")
        ids = race(case, "fastpart", partial(SQL.assign, keys), rounds=3)
    else:
        ids = race(case, "a tenth of the rows", partial(SQL.assign, keys), goal=1 / 12, rounds=3)
    assert ids[-100:].tolist() == list(map(SQL.get_partition, tenth[-100:].to_pylist()))
