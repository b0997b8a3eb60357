"""Runs the cases for fastpart and each installed peer, one process after another.

A process for each library means that a crash loses only that library's times, that no library inherits another's
threads or heap, and that after Ctrl-C nothing is still writing while the temporary folder is removed.
"""

import json
import os
import pickle
import subprocess
import sys
from typing import Any

import pyarrow.parquet as pq

import fastpart as fp
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart.bench.cases import FASTPART, choose_cases
from fastpart.bench.inputs import Inputs
from fastpart.bench.peers import find_installed
from fastpart.bench.reference_hash import place_keys

_THREAD_VARIABLES = ("FASTPART_NUM_THREADS", "POLARS_MAX_THREADS", "TOKIO_WORKER_THREADS")


def run_cases(inputs: Inputs, progress: Progress | None = None) -> dict[str, Any]:
    """Return the report that ``--json`` prints. A contender that fails has an ``error`` in place of ``seconds``."""
    versions = {FASTPART: fp.__version__} | find_installed()
    contenders = [name for name in versions if choose_cases(inputs, name)]
    meter = ProgressMeter(progress, "Timing", len(contenders))
    outcomes = {}
    for contender in contenders:
        outcomes[contender] = _run_worker(inputs, contender)
        meter.add(1)
    results = [
        {"case": case.name, "contender": name, "own_hash": case.places_keys and name != FASTPART}
        | outcomes[name][case.name]
        for case in choose_cases(inputs, FASTPART)
        for name in contenders
        if case.name in outcomes[name]
    ]
    no_keys = pq.read_schema(inputs.source).empty_table().select(inputs.by)
    return {
        "rows": inputs.num_rows,
        "is_partial": inputs.is_partial,
        "key": inputs.by,
        "is_hash_checked": place_keys(no_keys, 1) is not None,
        "partitions": inputs.num_partitions,
        "buckets": inputs.num_buckets,
        "threads": fp.get_num_threads(),
        "versions": {name: versions[name] for name in contenders},
        "results": results,
    }


def _run_worker(inputs: Inputs, contender: str) -> dict[str, dict[str, Any]]:
    inputs_file, results_file = inputs.folder / "inputs.pickle", inputs.folder / "results.json"
    inputs_file.write_bytes(pickle.dumps(inputs))
    results_file.write_text("{}")
    environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(fp.get_num_threads()))
    environment["TMPDIR"] = str(inputs.folder)  # So that spill files are removed with the rest.
    command = [
        sys.executable,
        "-P",
        "-m",
        "fastpart.bench.worker",
        str(inputs_file),
        contender,
        str(results_file),
    ]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as worker:
        try:
            _, errors = worker.communicate()
        finally:
            worker.kill()
            worker.wait()
    last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
    crash = {"error": f"its process ended with status {worker.returncode}. {last_line}".strip()}
    finished = json.loads(results_file.read_text(encoding="utf-8") or "{}")
    return {case.name: finished.get(case.name, crash) for case in choose_cases(inputs, contender)}
