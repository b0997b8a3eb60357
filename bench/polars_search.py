"""Times Polars' search_sorted in a process of its own, because Polars fixes its thread count at import.

Each line of input is a number of bounds and for how many seconds to repeat. The reply is the best time,
and the ids go to a file.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from fastpart.bench.timing import best_within

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    keys = pl.Series(np.fromfile(folder / "keys", np.int64))
    for count, duration in map(str.split, sys.stdin):
        bounds = pl.Series(np.fromfile(folder / f"bounds-{count}", np.int64)).set_sorted()
        ids, seconds = best_within(float(duration), partial(bounds.search_sorted, keys, side="left"))
        ids.to_numpy().astype(np.int32).tofile(folder / "ids")
        print(seconds, flush=True)
