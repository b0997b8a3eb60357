"""Times one contender's cases in a process of its own, and saves each result as soon as it is known.

The arguments are the file of the pickled `Inputs`, the contender's name, and the file for the results.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa

import fastpart as fp
from fastpart.bench.cases import Case, choose_cases
from fastpart.bench.inputs import Inputs
from fastpart.bench.timing import best_within, wake_cores

_MIN_ROUNDS, _MAX_ROUNDS = 2, 15
_SECONDS_A_CASE = 0.5


def measure(case: Case, inputs: Inputs, contender: str) -> float:
    """Return the best time of several rounds, after checking the last answer."""
    trial = case.prepare(inputs, contender)
    times: list[float] = []
    while len(times) < _MIN_ROUNDS or (len(times) < _MAX_ROUNDS and sum(times) < _SECONDS_A_CASE):
        answer = None  # Free the last round's memory first.
        trial.setup()
        answer, seconds = best_within(0, trial.work)
        times.append(seconds)
    trial.check(answer)
    return min(times)


def _set_up_threads(inputs: Inputs, contender: str) -> None:
    """Polars and delta-rs take their thread counts from the environment, which the runner has set."""
    threads = fp.get_num_threads()
    pa.set_cpu_count(threads)
    if contender == "DuckDB":
        import duckdb

        duckdb.execute("SET threads = ?", [threads])
        duckdb.execute("SET temp_directory = ?", [str(inputs.folder / "duckdb")])
        duckdb.execute("SET autoinstall_known_extensions = false")
    if threads > 1:
        wake_cores()


def main(inputs_file: str, contender: str, results_file: str) -> None:
    inputs = pickle.loads(Path(inputs_file).read_bytes())
    _set_up_threads(inputs, contender)
    results: dict[str, dict[str, Any]] = {}
    for case in choose_cases(inputs, contender):
        try:
            results[case.name] = {"seconds": measure(case, inputs, contender)}
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            first_line = str(error).strip().partition("\n")[0]
            results[case.name] = {"error": f"{type(error).__name__}: {first_line}"}
        Path(results_file).write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
