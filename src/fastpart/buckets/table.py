"""A bucketed table that is open for reading: look-ups, and a dataset that knows its buckets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fastpart import _compute as pc
from fastpart._kernels.threads import run_each
from fastpart.io.batches import recast
from fastpart.io.commit.journal import MANIFEST
from fastpart.io.pieces import Piece, carried_schema, select
from fastpart.io.pruning import Keys, prune_row_groups
from fastpart.io.snapshots import retry_after_commits, take_snapshot
from fastpart.io.storage.location import Location, locate
from fastpart.io.storage.uri import without_secrets
from fastpart.io.take import kept_rows, take_table
from fastpart.keys import Types, order_keys
from fastpart.keys.buffers import one_array
from fastpart.keys.casts import decode
from fastpart.keys.columns import read_column
from fastpart.keys.names import Names, SortBy, as_names, resolve_names
from fastpart.keys.types import plain_type
from fastpart.layouts import SPARK, Layout, is_iceberg, layout_class, layout_of
from fastpart.layouts.stored import StoredTable, described
from fastpart.partitioners import Partitioner

if TYPE_CHECKING:
    from fastpart.layouts.iceberg.layout import IcebergLayout
    from fastpart.lineage.dataset import Dataset

_FEW_FILES, _FEW_KEYS = 2, 4


@dataclass(frozen=True)
class Table:
    """A table's files at the moment of `open_table`. If a later write removes one, reading it raises.

    Attributes:
        layout: Its columns, key, count and order.
        location: Its folder as Spark names it.
    """

    layout: "Layout | IcebergLayout"
    location: str
    _stored: StoredTable = field(repr=False)

    @property
    def schema(self) -> pa.Schema:
        return self._stored.files.schema

    @property
    def partitioner(self) -> Partitioner | None:
        """What gives a key its bucket; None for an Iceberg table that has files under another spec."""
        return self._stored.claim.partitioner if self._stored.claim else None

    def ddl(
        self, name: str | Sequence[str], *, location: str | None = None, dialect: str | None = None
    ) -> list[str]:
        """As `BucketedTable.ddl`."""
        files = (file.name for file in self._stored.files.files)
        return self.layout.ddl(name, without_secrets(location or self.location), dialect=dialect, files=files)

    def dataset(self) -> "Dataset":
        """Return one partition a bucket, in the table's order. Steps on the key then need no shuffle."""
        from fastpart.lineage.dataset import dataset_of
        from fastpart.lineage.plan import bucketed

        return dataset_of(bucketed(self._stored))

    def lookup(self, keys: Any, columns: Names | None = None) -> pa.Table:
        """Return the rows that have any of ``keys``, bucket by bucket. None finds the rows whose key is null.

        Args:
            keys: A list or a column of values; for a key of several columns, a list of tuples or a table.
            columns: The columns to return; by default all.

        Raises:
            RefusedKeyError, TypeError: A key cannot be cast to the table's type without loss.
            BrokenTableError: A row that was read belongs in another bucket.
        """
        stored, names = self._stored, self.layout.by
        if not names:
            raise ValueError("the table has no bucket key to look up; filter its dataset instead")
        wanted = _typed_keys(
            keys, pa.schema([(name, plain_type(self.schema.field(name).type)) for name in names])
        )
        wanted = _with_both_zeros(wanted)
        shown = None if columns is None else resolve_names(self.schema.names, columns, as_key=True)
        read = shown and list(dict.fromkeys(shown + names))
        schema = select(self.schema, read)
        others = {each.name: each.type for each in schema if each.name not in names}
        claim, visits = stored.claim and replace(stored.claim, order=()), []
        ids = claim.partitioner.assign(wanted, types=claim.types) % len(stored.buckets) if claim else None
        for bucket in (
            range(len(stored.buckets) * bool(len(wanted))) if ids is None else sorted(set(ids.tolist()))
        ):
            own = wanted if ids is None else take_table(wanted, (ids == bucket).nonzero()[0])
            bounded, matches = Keys.of(own), _matcher(own)
            visits += [(piece, bucket, bounded, matches) for piece in stored.buckets[bucket]]

        carried: list[pa.Schema] = []

        def visit(
            piece: Piece, bucket: int, own: Keys, matches: Callable[[pa.RecordBatch], pa.Array]
        ) -> list[pa.RecordBatch]:
            parts = prune_row_groups(piece, [own])
            # Few rows are kept, so text that repeats is spelled out only for those. The first file tells which does.
            if parts and len(visits) > _FEW_FILES:
                if not carried:
                    carried.append(carried_schema(parts[:1], piece.schema, others, narrows=False))
                parts = [replace(part, schema=carried[0]) for part in parts]
            batches = (batch for part in parts for batch in part.batches(read))
            kept = [
                rows
                for batch in (claim.checked(batches, piece.file, bucket) if claim else batches)
                for rows in kept_rows(batch, matches(batch))
                if len(rows)
            ]
            return recast(pa.Table.from_batches(kept), schema).to_batches() if kept else []

        found = run_each(
            lambda each: visit(*each), visits, waits=bool(visits) and visits[0][0].file.store.has_latency
        )
        rows = pa.Table.from_batches([batch for own in found for batch in own], schema)
        return rows if shown is None else rows.select(shown)


def _typed_keys(keys: Any, schema: pa.Schema) -> pa.Table:
    if isinstance(keys, str | bytes) or not (
        hasattr(keys, "__iter__") or hasattr(keys, "__arrow_c_stream__") or hasattr(keys, "column_names")
    ):
        keys = [keys]
    if hasattr(keys, "columns") or isinstance(keys, dict):
        named = {
            str(name): name for name in getattr(keys, "column_names", None) or getattr(keys, "columns", keys)
        }
        parts = [keys[named[name]] for name in resolve_names(list(named), schema.names)]
    elif len(schema) == 1:
        parts = [keys if hasattr(keys, "dtype") or hasattr(keys, "type") else list(keys)]
    else:
        rows = list(keys)
        if odd := [row for row in rows if not isinstance(row, tuple | list) or len(row) != len(schema)]:
            raise ValueError(f"each key is a tuple of {', '.join(schema.names)}, in a list; got {odd[0]!r}")
        parts = [[row[at] for row in rows] for at in range(len(schema))]
    return pa.Table.from_arrays(
        [read_column(part, each.type, each.name) for part, each in zip(parts, schema, strict=True)],
        schema.names,
    )


def _with_both_zeros(keys: pa.Table) -> pa.Table:
    """0.0 and -0.0 are equal keys, but Hive's hash may put them in different buckets."""
    for at, column in enumerate(keys.schema):
        if pa.types.is_floating(column.type):
            zeros = keys.filter(pc.equal(keys.column(at), 0.0))
            keys = pa.concat_tables([keys, zeros.set_column(at, column, pc.negate(zeros.column(at)))])
    return keys


def _matcher(keys: pa.Table) -> Callable[[pa.RecordBatch], pa.Array]:
    """Return what tells the rows that have one of these keys, by Spark's equality."""
    kind, names = keys.schema.types[0], keys.schema.names
    if len(names) == 1 and (pa.types.is_integer(kind) or kind in (pa.string(), pa.date32())):
        values = one_array(keys.column(0))
        if len(values) <= _FEW_KEYS and not values.null_count:
            return lambda batch: reduce(
                pc.or_, map(partial(pc.equal, decode(batch.column(names[0]))), values)
            )
        return lambda batch: pc.is_in(decode(batch.column(names[0])), values)
    coded = order_keys(keys, binary=True)
    return lambda batch: pc.is_in(order_keys(batch.select(names), binary=True), coded)


def open_table(
    path: Any,
    by: Names | None = None,
    num_buckets: int | None = None,
    sort_by: SortBy | None = None,
    *,
    scheme: str | None = None,
    types: Types = None,
    filesystem: Any = None,
) -> Table:
    """Open a bucketed table. With a manifest, no data file is opened until its rows are wanted.

    Args:
        path, filesystem: The table's folder or one of its partition folders, and the filesystem that holds it; or a
            PyIceberg table, which is read at the snapshot that it is at.
        by, num_buckets, sort_by, scheme: What the DDL says of a table that has no manifest.
        types: Its types in the DDL, for partition columns and wherever the files' differ.

    Raises:
        ValueError: The layout is neither given nor in a manifest, or the two differ.
        BrokenTableError: A file is not named for one of the buckets.

    >>> _ = fp.write_buckets(pa.table({"id": [1, 2, 3], "name": ["a", "b", "c"]}), "names", "id", 4)
    >>> fp.open_table("names").lookup([2]).to_pylist()
    [{'id': 2, 'name': 'b'}]
    """
    if is_iceberg(path):
        from fastpart.layouts.iceberg.reading import stored_table

        own, stored = stored_table(path)
        own.check_stated(by, num_buckets, sort_by, scheme)
        return Table(own, path.location(), stored)
    folder = locate(path, filesystem)
    return retry_after_commits(lambda: _open_folder(folder, by, num_buckets, sort_by, scheme, types))


def _open_folder(
    folder: Location,
    by: Names | None,
    num_buckets: int | None,
    sort_by: SortBy | None,
    scheme: str | None,
    types: Types,
) -> Table:
    snapshot = take_snapshot(folder)
    if not snapshot.is_folder:
        raise ValueError(f"{folder} is not a folder; name the table's, or one of its partition folders")
    if layout := layout_of(snapshot):
        if differences := layout.differences(layout.restated(by, num_buckets, sort_by, None, scheme, types)):
            raise ValueError(f"the manifest of {folder} says otherwise: {'; '.join(differences)}")
        stored = StoredTable.listed(layout, snapshot)
    elif not as_names(by) or num_buckets is None:
        raise ValueError(f"{folder} has no {MANIFEST}, so give by= and num_buckets= as its DDL has them")
    else:
        layout, files = described(
            layout_class(scheme or SPARK),
            snapshot,
            as_names(by),
            num_buckets,
            sort_by,
            scheme or SPARK,
            types,
        )
        stored = StoredTable.of(layout, files)
    return Table(layout, folder.for_spark, stored)
