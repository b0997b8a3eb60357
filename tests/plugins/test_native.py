"""The native functions give what the Python route does, for every scheme and type."""

import datetime as dt
import io
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
import fastpart.plugins.polars
from fastpart.partitioners import SCHEMES
from fastpart.plugins import _native
from fastpart.plugins.duckdb import register

NUMBERS = [0, 1, 7, 100, None]
TEXTS = ["", "a", "twelve bytes", "thirteen byté" * 3, None]
TIMES = [
    dt.datetime(1969, 12, 31, 1),
    dt.datetime(2020, 1, 1),
    dt.datetime(1970, 1, 1),
    dt.datetime(1999, 2, 3),
    None,
]
COLUMNS = {
    **{str(kind): pa.array(NUMBERS, kind) for kind in map(pa.from_numpy_dtype, "bhiqBHIQfd")},
    **{
        f"decimal{digits}": pa.array(
            [Decimal("-1.5"), Decimal(0), Decimal("99.9"), 3, None], pa.decimal128(digits, 1)
        )
        for digits in (4, 9, 18, 30)
    },
    **{f"at_{unit}": pa.array(TIMES, pa.timestamp(unit)) for unit in ("ms", "us", "ns")},
    "zoned": pa.array(TIMES, pa.timestamp("us", "UTC")),
    "day": pa.array(TIMES).cast(pa.date32()),
    "clock": pa.array(TIMES).cast(pa.time64("us")),
    "cell": pa.array([0, 1, 7, 100, 3]),
    "flag": pa.array([True, False, True, False, None]),
    "text": pa.array(TEXTS),
    "bytes": pa.array(TEXTS).cast(pa.binary()),
    "coded": pa.array(TEXTS).dictionary_encode(),
    "items": pa.array([[1, None], [], [3], [4, 5], None]),
    "pair": pa.array([{"a": 1, "b": text} for text in TEXTS]),
}
TABLE = pa.table(COLUMNS).take(np.random.default_rng(0).integers(0, 5, 2100))
KEYS = [*([name] for name in COLUMNS), ["int32", "text"], ["cell", "int8"]]
RULES = {
    **{name: build(37) for name, build in SCHEMES.items()},
    "numbers": fp.RangePartitioner([1, 50], order="sql"),
    "texts": fp.RangePartitioner(["b", "tw"], order="sql"),
    "grid": fp.GridPartitioner(200, 200, 7, 7),
    "passthrough": fp.PartitionIdPassthrough(101),
}
SETTINGS = {"autoinstall_known_extensions": False}


def outcome(work):
    try:
        return work()
    except (duckdb.Error, pl.exceptions.ComputeError, TypeError, ValueError) as error:
        # The hosts word their own part differently, and may name a type by another of its forms.
        return re.findall(
            r"cannot take|cannot compare|has no|must lie|needs i|anywhere|columns, but|without loss|$",
            str(error),
        )[0]


@pytest.fixture(scope="module")
def databases():
    with (
        duckdb.connect(config=SETTINGS) as python,
        duckdb.connect(config=SETTINGS | {"allow_unsigned_extensions": True}) as native,
    ):
        for each in (python, native):
            each.from_arrow(TABLE).create("keys")
        yield python, native


@pytest.fixture
def fallbacks(monkeypatch):
    calls, place = [], _native.place
    monkeypatch.setattr(_native, "place", lambda *arguments: calls.append(1) or place(*arguments))
    return calls


def in_duckdb(db, key):
    return outcome(
        lambda: db.execute(f"SELECT place({', '.join(f'keys.{name}' for name in key)}) FROM keys").fetchall()
    )


@pytest.mark.parametrize(
    "rule",
    [*RULES.values(), fp.hashes.spark_hash, partial(fp.hashes.spark_xxhash64, seed=1)],
    ids=[*RULES, "hash", "xxhash64"],
)
def test_duckdb_gives_the_same_by_both_routes(databases, rule):
    for db in databases:
        register(db, "place", rule)
    found = [[in_duckdb(db, key) for key in KEYS] for db in databases]
    assert found[0] == found[1] and any(isinstance(each, list) for each in found[0])


@pytest.mark.parametrize("types", ["int", "bigint", "string", "decimal(12,2)"])
def test_duckdb_casts_alike(databases, types):
    for db in databases:
        register(db, "place", 9, types=types)
    assert [in_duckdb(databases[0], key) for key in KEYS[:-2]] == [
        in_duckdb(databases[1], key) for key in KEYS[:-2]
    ]


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_polars_gives_the_same_by_both_routes(rule, monkeypatch):
    frame = pl.from_arrow(TABLE)
    frame = pl.concat([frame[3:900], frame[900:]], rechunk=False)

    def each_key():
        return [
            outcome(lambda key=key: frame.select(pl.col(key).fastpart.assign(rule)).to_series().to_list())
            for key in KEYS
        ]

    native = each_key()
    monkeypatch.setattr(fastpart.plugins.polars, "can_run", lambda rule: False)
    assert native == each_key() and any(isinstance(each, list) for each in native)


def test_common_keys_never_reach_python(databases, fallbacks):
    register(db := databases[1], "place", 9, types=["bigint", "string"])
    ids = pl.col("int32").fastpart.assign(9, "text", types=["bigint", "string"])
    found = pl.from_arrow(TABLE).lazy().select(ids).collect(engine="streaming").rows()
    assert found == in_duckdb(db, ["int32", "text"]) and not fallbacks
    register(db, "place", 9, types="string")
    assert in_duckdb(db, ["int32"]) and fallbacks  # A cast does, which shows that the native function ran.


@pytest.mark.parametrize(
    "settings", [{}, {"allow_unsigned_extensions": True, "enable_external_access": False}]
)
def test_a_connection_that_does_not_allow_it_loads_nothing(settings):
    with duckdb.connect(config=SETTINGS | settings) as db:
        register(db, "place", 200)
        assert db.execute("SELECT place('Spark')").fetchall() == [(165,)]
        assert not db.execute("FROM duckdb_functions() WHERE function_name = 'fastpart_integer'").fetchall()


def test_a_stray_call_of_the_inner_function_is_an_error(databases):
    register(db := databases[1], "place", 9)
    for call in ("fastpart_integer(999999, 1)", "fastpart_integer(0, [1])", "fastpart_integer(0)"):
        with pytest.raises(duckdb.Error, match=r"register gave it|1 to 32 columns"):
            db.execute(f"SELECT {call}").fetchall()


def test_more_rules_than_are_kept_run_side_by_side():
    frame = pl.DataFrame({"k": np.arange(3000)})

    def is_right(count):
        ids = frame.select(pl.col("k").fastpart.assign(count)).to_series()
        return ids.to_list() == fp.SqlHashPartitioner(count).assign(frame["k"]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [*range(1, 150)] * 2))


def test_a_long_eager_column_and_its_nulls():
    keys = pa.array(np.arange(500_000), mask=np.arange(500_000) % 1000 == 0)
    ids = pl.DataFrame({"k": keys}).select(pl.col("k").fastpart.assign(fp.IcebergPartitioner(7))).to_series()
    assert ids.null_count() == 500 and np.array_equal(
        ids.fill_null(-1), fp.IcebergPartitioner(7, unplaced=-1).assign(keys)
    )


def test_a_plan_runs_in_a_process_that_has_not_imported_fastpart():
    pl.LazyFrame({"k": ["Spark"]}).select(pl.col("k").fastpart.assign(200)).serialize(plan := io.BytesIO())
    code = "import io, sys, polars as pl; print(pl.LazyFrame.deserialize(io.BytesIO(sys.stdin.buffer.read())).collect().item())"
    assert (
        subprocess.run([sys.executable, "-c", code], input=plan.getvalue(), capture_output=True).stdout
        == b"165\n"
    )
