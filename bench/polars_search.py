"""Times Polars' search_sorted in a process of its own, because Polars fixes its thread count at import.

Each line of input is a number of bounds. The reply is the seconds taken, and the ids go to a file.
"""

import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import polars as pl

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    keys = pl.Series(np.fromfile(folder / "keys", np.int64))
    for line in sys.stdin:
        bounds = pl.Series(np.fromfile(folder / f"bounds-{int(line)}", np.int64)).set_sorted()
        began = perf_counter()
        ids = bounds.search_sorted(keys, side="left")
        seconds = perf_counter() - began
        ids.to_numpy().astype(np.int32).tofile(folder / "ids")
        print(seconds, flush=True)
