import importlib
import sys

import pytest


@pytest.mark.parametrize("host", ["pandas", "polars", "duckdb", "dask", "pyspark"])
def test_a_missing_host_gives_the_install_command(host, monkeypatch):
    for name in [host, *(name for name in sys.modules if name.startswith(f"{host}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"fastpart.plugins.{host}", raising=False)
    with pytest.raises(ImportError, match=f"pip install {host}"):
        importlib.import_module(f"fastpart.plugins.{host}")
