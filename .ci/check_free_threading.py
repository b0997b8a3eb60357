"""On a free-threaded Python: the GIL stays off, and lists may change while they are read."""

import importlib
import pkgutil
import sys
import tempfile
import threading

import pyarrow as pa
import pyarrow.parquet as pq

import fastpart as fp
import fastpart._kernels
from fastpart.cli import cli

for module in pkgutil.walk_packages(fastpart._kernels.__path__, "fastpart._kernels."):
    importlib.import_module(module.name)
assert not sys._is_gil_enabled()

# Copying column chunks uses Thrift, whose accelerator may turn the GIL on.
with tempfile.TemporaryDirectory() as folder:
    source, output = f"{folder}/in.parquet", f"{folder}/out.parquet"
    pq.write_table(pa.table({"k": ["Spark"] * 5000}), source, row_group_size=1000, write_page_index=True)
    cli(["assign", source, "--by", "k", "-n", "200", "-o", output], standalone_mode=False)
    file = pq.ParquetFile(output)
    assert file.num_row_groups == 5 and file.read()["partition"].to_pylist() == [165] * 5000
assert not sys._is_gil_enabled()

rule, done = fp.SqlHashPartitioner(200), threading.Event()
keys, hosts = ["Spark"] * 5000, [["a", "b"] for _ in range(500)]


def churn():
    while not done.is_set():
        for at in range(len(keys)):
            keys[at] = "".join(["Spa", "rk"])  # A new object, so that the old one is freed.
            hosts[at % 500][:] = [f"host {at % 7}"] * (1 + at % 9)


threading.Thread(target=churn, daemon=True).start()
for _ in range(2000):
    assert (rule.assign(keys) == 165).all()
    assert len(fp.coalesce(hosts, 5)) == 5
done.set()
