"""On a free-threaded Python: the GIL stays off, and lists may change while they are read."""

import importlib
import pkgutil
import sys
import threading

import fastpart as fp
import fastpart._kernels

for module in pkgutil.walk_packages(fastpart._kernels.__path__, "fastpart._kernels."):
    importlib.import_module(module.name)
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
