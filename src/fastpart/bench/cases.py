"""The cases of ``fastpart bench``. Each prepares one contender's work, and the check of its answer."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import fastpart as fp
from fastpart.bench import checks, nightly, peers
from fastpart.bench.inputs import Inputs
from fastpart.bench.nightly_jobs import JOBS, Tables

FASTPART = "fastpart"
_UPSERT_ROWS = 100


class Trial(NamedTuple):
    """Only ``work`` is timed. ``setup`` runs before each round, and ``check`` gets the last round's answer."""

    work: Callable[[], Any]
    check: Callable[[Any], None]
    setup: Callable[[], None] = lambda: None


class Case(NamedTuple):
    """``places_keys`` is true if the peers do the job with a hash that is not Spark's."""

    name: str
    peers: tuple[str, ...]
    prepare: Callable[[Inputs, str], Trial]
    places_keys: bool = False


def _convert(rows: pa.Table, peer: str) -> Any:
    """Give a peer the rows in its own form, outside the timed work."""
    if peer == "Polars":
        import polars as pl

        return pl.from_arrow(rows)
    return peers.load_into_duckdb(rows) if peer == "DuckDB" else rows.to_pandas()


def _assign(inputs: Inputs, rows: pa.Table, count: int) -> Any:
    return fp.SqlHashPartitioner(count).assign(rows.select(inputs.by), types=inputs.types or None)


def prepare_assign(inputs: Inputs, contender: str) -> Trial:
    keys, count = inputs.read_rows().select(inputs.by), inputs.num_partitions
    if contender == FASTPART:
        return Trial(partial(_assign, inputs, keys, count), lambda ids: checks.check_ids(keys, ids, count))
    assign: Callable[..., Any] = {
        "Polars": peers.assign_with_polars,
        "DuckDB": peers.assign_with_duckdb,
        "pandas": peers.assign_with_pandas,
    }[contender]
    return Trial(
        partial(assign, _convert(keys, contender), inputs.by, count),
        lambda ids: checks.check_row_count(len(ids), len(keys)),
    )


def prepare_split(inputs: Inputs, contender: str) -> Trial:
    rows, by, count = inputs.read_rows(), inputs.by, inputs.num_partitions
    if contender == FASTPART:
        return Trial(
            lambda: dict(enumerate(fp.split(rows, count, by, types=inputs.types or None))),
            lambda parts: checks.check_parts(parts, rows, by, _assign(inputs, rows, count), count),
        )
    split = peers.split_with_polars if contender == "Polars" else peers.split_with_pandas
    return Trial(
        partial(split, _convert(rows, contender), by, count),
        lambda parts: checks.check_row_count(sum(map(len, parts)), inputs.num_rows),
    )


def prepare_write(inputs: Inputs, contender: str) -> Trial:
    out, by, count = inputs.folder / "out", inputs.by, inputs.num_buckets
    clear = partial(shutil.rmtree, out, ignore_errors=True)

    def check_buckets(written: fp.BucketedTable) -> None:
        files: dict[Any, list[pa.Table]] = {}
        for file in written.files:
            files.setdefault(file.bucket, []).append(pq.ParquetFile(out / file.name).read())
        buckets = {bucket: pa.concat_tables(tables) for bucket, tables in files.items()}
        rows = inputs.read_rows()
        checks.check_parts(buckets, rows, by, _assign(inputs, rows, count), count)

    def check_footers(_: None) -> None:
        found = sum(pq.read_metadata(file).num_rows for file in out.rglob("*.parquet"))
        checks.check_row_count(found, inputs.num_rows)

    if contender == FASTPART:
        work = partial(fp.write_buckets, inputs.source, out, by, count, types=inputs.types or None)
        return Trial(work, check_buckets, clear)
    write = peers.write_with_polars if contender == "Polars" else peers.write_with_duckdb
    return Trial(partial(write, inputs.source, out, by, count), check_footers, clear)


def prepare_query(job: str, inputs: Inputs, contender: str) -> Trial:
    events = inputs.make_events()
    keys = events["user"][:1].to_pylist() * 3
    tables = Tables(str(inputs.folder / "events"), str(inputs.folder / "users"), keys)
    if job == "sum by the key":
        sums = events.group_by("user").aggregate([("cents", "sum")])
        expected = sums.rename_columns({"cents_sum": "cents"})
    elif job == "join with the users":
        expected = events.select(["user", "cents"]).join(nightly.make_users(inputs.num_users), "user")
    else:
        expected = events.filter(pc.field("user") == keys[0])
    order = ["id"] if "id" in expected.column_names else ["user", "cents"]
    return Trial(
        JOBS[contender](tables)[job], lambda found: checks.check_same_rows(pa.table(found), expected, order)
    )


def restore(original: Path, copy: Path) -> None:
    """Make a fresh copy of a table. No writer changes a finished file, so hard links are as good as copies."""
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(original, copy, copy_function=os.link)


def prepare_upsert(inputs: Inputs, contender: str) -> Trial:
    """Correct the amounts of events that are spread evenly over all days."""
    events, out, on = inputs.make_events(), inputs.folder / "out", ["user", "id"]
    cents = events["cents"].to_numpy().copy()
    changed = np.unique(np.linspace(0, len(events) - 1, _UPSERT_ROWS, dtype=int))
    cents[changed] = -1
    corrected = events.set_column(events.schema.get_field_index("cents"), "cents", [cents])
    feed, expected = corrected.take(changed), corrected.select([*on, "cents"])

    def check_files(files: list[Any]) -> None:
        found = pa.concat_tables(pq.ParquetFile(file).read(expected.column_names) for file in files)
        checks.check_same_rows(found, expected, ["id"])

    if contender == FASTPART:
        return Trial(
            partial(fp.upsert, feed, out, on),
            lambda _: check_files(list(out.glob("day=*/*.parquet"))),
            partial(restore, inputs.folder / "events", out),
        )
    from deltalake import DeltaTable, write_deltalake

    original = inputs.folder / "delta"
    write_deltalake(original, events, partition_by="day", mode="overwrite")
    return Trial(
        partial(peers.upsert_with_delta_rs, feed, out, on),
        lambda _: check_files(DeltaTable(out).file_uris()),
        partial(restore, original, out),
    )


KEY_CASES = [
    Case("assign", ("Polars", "DuckDB", "pandas"), prepare_assign, places_keys=True),
    Case("split", ("Polars", "pandas"), prepare_split, places_keys=True),
    Case("write buckets", ("Polars", "DuckDB"), prepare_write, places_keys=True),
]
NIGHTLY_CASES = [
    *(
        Case(f"nightly: {job}", ("Polars", "DuckDB"), partial(prepare_query, job))
        for job in ("sum by the key", "join with the users", "look up 1 key")
    ),
    Case(f"nightly: upsert {_UPSERT_ROWS} rows", ("delta-rs",), prepare_upsert),
]


def choose_cases(inputs: Inputs, contender: str) -> list[Case]:
    cases = KEY_CASES + NIGHTLY_CASES if inputs.is_made_up else KEY_CASES
    return [case for case in cases if contender in (FASTPART, *case.peers)]
