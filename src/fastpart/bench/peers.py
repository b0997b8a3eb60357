"""How the other libraries assign, split, write and upsert. Each library is imported only when it is used.

They place rows by their own hash functions, so Spark could not use their output as buckets.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastpart.layouts.folder.sql_text import quote_ansi_name

# Each peer's name, and the package that provides it.
PACKAGES = {"Polars": "polars", "DuckDB": "duckdb", "pandas": "pandas", "delta-rs": "deltalake"}
_PARTITION = "__partition"  # A column name that the user's data is unlikely to have.


def find_installed() -> dict[str, str]:
    """Return the version of each peer that is installed, without importing any."""
    versions = {}
    for peer, package in PACKAGES.items():
        with suppress(PackageNotFoundError):
            versions[peer] = version(package)
    return versions


def _polars_partition(by: Sequence[str], count: int) -> Any:
    import polars as pl

    key = pl.col(by[0]) if len(by) == 1 else pl.struct(by)
    return (key.hash() % count).alias(_PARTITION)


def assign_with_polars(frame: Any, by: Sequence[str], count: int) -> Any:
    # Only the streaming engine spreads one expression over all threads.
    return frame.lazy().select(_polars_partition(by, count)).collect(engine="streaming")


def split_with_polars(frame: Any, by: Sequence[str], count: int, sort_by: str | None = None) -> list[Any]:
    import polars as pl

    parts = frame.with_columns(_polars_partition(by, count)).partition_by(_PARTITION, include_key=False)
    if sort_by is None:
        return parts
    return pl.collect_all([part.lazy().sort(sort_by, maintain_order=True) for part in parts])


def write_with_polars(
    source: str,
    out: str | Path,
    by: Sequence[str],
    count: int,
    sort_by: str | None = None,
    scan: Callable[[str], Any] | None = None,
) -> None:
    import polars as pl

    rows = (scan or pl.scan_parquet)(source).with_columns(_polars_partition(by, count))
    if sort_by is not None:
        rows = rows.sort(sort_by)
    folders = pl.PartitionBy(out, key=_PARTITION, include_key=False)
    rows.sink_parquet(folders, compression="snappy", mkdir=True)


def _duckdb_partition(by: Sequence[str], count: int) -> str:
    return f"hash({', '.join(map(quote_ansi_name, by))}) % {count} AS {_PARTITION}"


def load_into_duckdb(table: pa.Table) -> Any:
    """Return a relation over a copy in DuckDB's own storage, which it scans faster than Arrow data."""
    import duckdb

    duckdb.execute("DROP TABLE IF EXISTS bench_rows")
    duckdb.from_arrow(table).create("bench_rows")
    return duckdb.table("bench_rows")


def assign_with_duckdb(relation: Any, by: Sequence[str], count: int) -> pa.Table:
    return relation.select(_duckdb_partition(by, count)).to_arrow_table()


def write_with_duckdb(
    source: str,
    out: str | Path,
    by: Sequence[str],
    count: int,
    sort_by: str | None = None,
    scan: str = "read_parquet",
) -> None:
    import duckdb

    order = "" if sort_by is None else f"ORDER BY {quote_ansi_name(sort_by)}"
    duckdb.execute(
        f"COPY (SELECT *, {_duckdb_partition(by, count)} FROM {scan}($source) {order}) "
        f"TO $out (FORMAT parquet, PARTITION_BY {_PARTITION})",
        {"source": source, "out": str(out)},
    )


def assign_with_pandas(frame: Any, by: Sequence[str], count: int) -> Any:
    import pandas as pd

    key = frame[by[0]] if len(by) == 1 else frame[list(by)]
    return pd.util.hash_pandas_object(key, index=False).to_numpy() % count


def split_with_pandas(frame: Any, by: Sequence[str], count: int) -> list[Any]:
    return [part for _, part in frame.groupby(assign_with_pandas(frame, by, count), sort=False)]


def upsert_with_delta_rs(feed: pa.Table, table: Path, on: Sequence[str]) -> None:
    from deltalake import DeltaTable

    condition = " AND ".join(f"old.{name} = new.{name}" for name in map(quote_ansi_name, on))
    merger = DeltaTable(table).merge(feed, condition, source_alias="new", target_alias="old")
    merger.when_matched_update_all().when_not_matched_insert_all().execute()
