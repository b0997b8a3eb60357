"""Stores each system's answers as one small Parquet file, with the version that gave them."""

from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FOLDER = Path(__file__).parent / "answers"


def save(system, answers, source):
    names = sorted(answers)
    values = pa.array([answers[name] for name in names], pa.list_(pa.int64()))
    pq.write_table(
        pa.table({"question": names, "answer": values}, metadata={"source": source}),
        FOLDER / f"{system}.parquet",
        compression="zstd",
        compression_level=19,
        use_dictionary=False,
    )


@cache
def load(system):
    return dict(zip(*pq.ParquetFile(FOLDER / f"{system}.parquet").read().to_pydict().values(), strict=True))
