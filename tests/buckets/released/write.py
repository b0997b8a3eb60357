"""Wrote the tables beside it, when run with fastpart at commit be8fc91 (table and manifest format 1)."""

import pyarrow as pa

import fastpart as fp

ROWS = pa.table(
    {
        "id": range(12),
        "tags": pa.array([[("a", at)] for at in range(12)], pa.map_(pa.string(), pa.int64())),
        "took": pa.array(range(12), pa.duration("us")),
        "at": pa.array([0, 3_600_000_000] * 6, pa.timestamp("us", "UTC")),
    }
)

if __name__ == "__main__":
    fp.write_buckets(ROWS, "hourly", "id", 2, "id", partition_by="at")
