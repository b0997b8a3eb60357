"""The debug log says whether a plug-in runs natively or calls Python."""

import logging

import duckdb
import polars as pl
import pytest

import fastpart as fp
import fastpart.plugins.polars
from fastpart.plugins.duckdb import register


@pytest.fixture(autouse=True)
def _capture_debug(caplog):
    caplog.set_level(logging.DEBUG, "fastpart")


@pytest.mark.parametrize(
    ("types", "message"),
    [
        (None, "runs natively on keys of type int64"),
        ("string", "falls back to Python for keys of type int64"),
    ],
)
def test_polars_logs_the_route_once_for_each_key_type(caplog, types, message):
    ids = pl.col("logged").fastpart.assign(fp.SqlHashPartitioner(77), types=types)
    for _ in range(2):
        pl.DataFrame({"logged": [1, 2]}).select(ids)
    assert "runs as a native Polars plug-in" in caplog.text
    assert caplog.text.count(message) == 1


def test_polars_logs_that_a_custom_function_needs_python(caplog):
    pl.col("key").fastpart.assign(fp.CustomPartitioner(2, abs, jit=False))
    assert "Polars calls Python for each batch" in caplog.text


@pytest.mark.parametrize(
    ("is_allowed", "message"), [(True, "place runs natively"), (False, "need allow_unsigned_extensions")]
)
def test_duckdb_logs_whether_the_extension_is_used(caplog, is_allowed, message):
    with duckdb.connect(config={"allow_unsigned_extensions": is_allowed}) as connection:
        register(connection, "place", 8)
    assert message in caplog.text
