"""Where a lineage starts: slices of a table, or pieces of files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart.grouping import balance
from fastpart.grouping.inputs import read_sizes
from fastpart.grouping.locations import Host, read_locations
from fastpart.io import Piece, Source
from fastpart.keys.columns import types_in_order
from fastpart.keys.types import plain_type
from fastpart.lineage.exchange import Batches, realigned
from fastpart.shuffle.frames import is_kind
from fastpart.shuffle.inputs import check_pandas_keys, doubtful_columns
from fastpart.shuffle.serializers import ArrowSerializer

if TYPE_CHECKING:
    from fastpart.lineage.dataset import Dataset
    from fastpart.partitioners import Partitioner

Hosts = tuple[tuple[Host, ...], ...]

_BATCH_ROWS = 1 << 20
# A large Parquet file is cut by its size alone, so that the partitions are the same on every machine.
_LEAST_CUT_BYTES, _MOST_CUT_BYTES, _CUTS = 16 << 20, 128 << 20, 8


class Part(Protocol):
    """One partition of a source. It pickles without the others."""

    def batches(self) -> Batches: ...


class Parts(Protocol):
    def __getitem__(self, partition: int, /) -> Part: ...


@dataclass(frozen=True)
class Slice:
    """Rows in memory, on their way to a worker or back."""

    rows: pa.Table

    def batches(self) -> Batches:
        return iter(self.rows.to_batches(_BATCH_ROWS))

    def __sizeof__(self) -> int:  # Dask spills by this.
        return self.rows.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        # A slice by itself would pickle the whole table's buffers.
        return _load_slice, (self.rows.schema, list(map(ArrowSerializer().dumps, self.batches())))


def _load_slice(schema: pa.Schema, data: list[Any]) -> Slice:
    batches = [ArrowSerializer().loads(realigned(each), schema) for each in data]
    return Slice(pa.Table.from_batches(batches, schema))


class TableParts:
    """A table cut as ``parallelize`` cuts a list."""

    def __init__(self, table: pa.Table, count: int) -> None:
        self._table, self._bounds = table, np.arange(count + 1) * table.num_rows // count
        self.sizes = np.diff(self._bounds) * -(-table.nbytes // max(table.num_rows, 1))

    def __getitem__(self, partition: int) -> Slice:
        start, stop = self._bounds[partition : partition + 2].tolist()
        return Slice(self._table.slice(start, stop - start))


@dataclass(frozen=True)
class Pieces:
    pieces: list[Piece]
    columns: list[str] | None

    def batches(self) -> Batches:
        return (batch for piece in self.pieces for batch in piece.batches(self.columns))


@dataclass(frozen=True)
class FileParts:
    groups: list[list[Piece]]
    columns: list[str] | None = None

    @classmethod
    def of(cls, source: Source, count: int | None, whole_files: bool) -> "FileParts":
        if count is not None:
            pieces = list(source.files) if whole_files else source.pieces()
            plan = balance(
                [piece.size for piece in pieces], check_count(count, "num_partitions"), keep_order=True
            )
            return cls([[pieces[at] for at in group] for group in plan.groups])
        cut = min(max(source.size // _CUTS, _LEAST_CUT_BYTES), _MOST_CUT_BYTES)
        return cls([[piece] for piece in (source.files if whole_files else source.pieces(cut))])

    @property
    def sizes(self) -> NDArray[Any]:
        return np.array([sum(piece.size for piece in group) for group in self.groups], np.int64)

    def __getitem__(self, partition: int) -> Pieces:
        return Pieces(self.groups[partition], self.columns)


def with_null_for_empty(source: Source) -> Source:
    """Any column may become a key, and an empty CSV key is null. Spark reads every empty field so."""
    names = tuple(source.schema.names)
    return replace(source, files=tuple(replace(file, keys=names) for file in source.files))


def read_hosts(hosts: Any, count: int) -> Hosts | None:
    """Read each partition's hosts, in any form that `coalesce` takes."""
    if hosts is None:
        return None
    starts, numbers, names = read_locations(hosts)
    if len(starts) - 1 != count:
        raise ValueError(f"hosts has {len(starts) - 1} entries, but there are {count} partitions")
    named = [names[number] for number in numbers.tolist()]
    return tuple(tuple(named[start:stop]) for start, stop in pairwise(starts.tolist()))


def stated_sizes(sizes: Any, measured: NDArray[Any]) -> NDArray[Any]:
    if sizes is not None and len(sizes := read_sizes(sizes)) != len(measured):
        raise ValueError(f"sizes has {len(sizes)} entries, but there are {len(measured)} partitions")
    return measured if sizes is None else sizes


# What a dataset came from, if that can show a column's type to be a guess: files, or columns of a pandas frame,
# each with the type that it was given.
Origin = Source | Mapping[str, tuple[pa.DataType, Any]]


def frame_origins(items: Iterable[Any], schema: pa.Schema) -> list[Origin]:
    kinds = dict(zip(schema.names, schema.types, strict=True))
    return [
        {
            name: (kinds[name], column)
            for name, column in doubtful_columns(item).items()
            if name in kinds and plain_type(kinds[name]) != pa.string()
        }
        for item in items
        if is_kind(item, "pandas", "DataFrame")
    ]


def check_keys_are_typed(
    origins: Iterable[Origin],
    schema: pa.Schema,
    keys: Sequence[str],
    types: Any,
    partitioner: "Partitioner | None" = None,
) -> None:
    """Refuse keys whose type is a guess, as CSV, folder names and pandas can make it."""
    stored, given = pa.schema(map(schema.field, keys)), types_in_order(types, keys)
    unstated = {field.name: field.type for field, kind in zip(stored, given, strict=True) if kind is None}
    for origin in origins:
        # A column that a step has given another type is no longer the source's.
        if isinstance(origin, Source):
            for field in origin.schema:
                # An inferred type groups and sorts its values rightly, and can only get a partitioner's ids wrong.
                if unstated.get(field.name) == field.type and (partitioner or field.type == pa.string()):
                    origin.check_text_key(field.name)
        else:
            originals = {
                name: column for name, (kind, column) in origin.items() if unstated.get(name) == kind
            }
            check_pandas_keys(stored, originals, given, partitioner)


def input_sources(dataset: "Dataset") -> list[Source]:
    """Return the files that a dataset reads."""
    return [origin for origin in dataset._origins if isinstance(origin, Source)]
