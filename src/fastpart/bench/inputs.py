"""The files that one run works on: made-up tables, or the first rows of the user's source."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastpart.bench import nightly
from fastpart.bench.keys import PARTITIONS, int64_keys, string_keys

DEFAULT_BUCKETS = 64
MAX_SAMPLE_BYTES = 256 << 20
_ROW_GROUP_ROWS = 1 << 17  # Small enough that every library can read the file on several threads.
_MIN_USERS = 10


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a worker process needs to know to run the cases.

    Attributes:
        folder: The temporary folder that holds every input and output.
        by: The key columns of the rows in `source`.
        types: The Spark types that the user gave to key columns.
        is_made_up: Whether the rows are generated. Only then is there a nightly table.
        is_partial: Whether the user's source has more rows than these.
    """

    folder: Path
    num_rows: int
    by: list[str]
    types: dict[str, str] = field(default_factory=dict)
    num_partitions: int = PARTITIONS
    num_buckets: int = DEFAULT_BUCKETS
    is_made_up: bool = False
    is_partial: bool = False

    @property
    def source(self) -> str:
        return str(self.folder / "rows.parquet")

    @property
    def num_users(self) -> int:
        """The small nightly table has as many events for each user, and for each file, as the full one."""
        return max(self.num_rows * nightly.USERS // nightly.EVENTS, _MIN_USERS)

    @property
    def num_days(self) -> int:
        return max(self.num_rows * nightly.DAYS // nightly.EVENTS, 1)

    def read_rows(self) -> pa.Table:
        return pq.ParquetFile(self.source).read()

    def make_events(self) -> pa.Table:
        return nightly.make_events(self.num_rows, self.num_users, self.num_days)


def write_made_up(folder: Path, num_rows: int) -> Inputs:
    """Write a table with an int64 key, two numbers and a string, and a nightly table of as many rows."""
    inputs = Inputs(folder=folder, num_rows=num_rows, by=["key"], is_made_up=True)
    columns = {
        "key": int64_keys(num_rows),
        "row": np.arange(num_rows),
        "amount": np.random.default_rng(1).random(num_rows),
        "text": string_keys(num_rows),
    }
    pq.write_table(pa.table(columns), inputs.source, _ROW_GROUP_ROWS, use_dictionary=False)
    nightly.write_nightly(folder / "events", num_rows, inputs.num_users, inputs.num_days)
    nightly.write_users(folder / "users", inputs.num_users)
    return inputs


def write_sample(
    folder: Path,
    batches: Iterable[pa.RecordBatch],
    by: list[str],
    types: dict[str, str],
    max_rows: int,
    max_bytes: int,
) -> Inputs:
    """Save the first rows as Parquet, so that every library reads the same values. The rest is never read."""
    kept, num_rows, num_bytes, is_partial = [], 0, 0, False
    for batch in filter(len, batches):
        if num_rows >= max_rows or num_bytes >= max_bytes:
            is_partial = True
            break
        kept.append(batch.slice(0, max_rows - num_rows))
        is_partial = len(kept[-1]) < len(batch)
        num_rows += len(kept[-1])
        num_bytes += kept[-1].nbytes
    if not kept:
        raise ValueError("the source has no rows to time")
    inputs = Inputs(folder=folder, num_rows=num_rows, by=by, types=types, is_partial=is_partial)
    pq.write_table(pa.Table.from_batches(kept), inputs.source, _ROW_GROUP_ROWS)
    return inputs
