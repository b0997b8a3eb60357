"""Which folders and row groups can hold the rows that are wanted, by what their names and footers say."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby, pairwise
from operator import and_
from typing import Any, NamedTuple, Protocol, Self

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.io.pieces import Piece
from fastpart.keys.types import plain_type

_TICKS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_MOST_VALUES = 256  # Proving that a filter passes no others takes time that grows with their square.


class Bounds(NamedTuple):
    """A column's least and greatest value in one row group, as `_comparable` gives them; None if all are null."""

    least: Any
    greatest: Any
    has_nulls: bool


Known = dict[str, Bounds]


class Wanted(Protocol):
    @property
    def schema(self) -> pa.Schema:
        """The columns that decide, in their plain types."""

    def may_be_in(self, groups: list[Known]) -> list[bool]: ...


def _has_bounds(kind: pa.DataType) -> bool:
    """A float's leave out NaN."""
    is_exact = pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_timestamp(kind)
    return is_exact or kind in (pa.string(), pa.binary(), pa.date32(), pa.bool_())


def _comparable(kind: pa.DataType) -> pa.DataType:
    """Return the type whose Python values order as this one's do, and which any stored value fits."""
    if pa.types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    return pa.binary() if kind == pa.string() else kind


@dataclass(frozen=True)
class Keys:
    """Rows that have one of some keys."""

    schema: pa.Schema
    values: dict[str, tuple[list[Any], bool]]  # Each column's, in order, and whether null is one.

    @classmethod
    def of(cls, keys: pa.Table) -> Self:
        fields = [each for each in keys.schema if _has_bounds(each.type)]
        values = {}
        for each in fields:
            own = {
                value
                for part in keys[each.name].chunks
                for value in part.view(_comparable(each.type)).to_pylist()
            }
            values[each.name] = sorted(own - {None}), None in own
        return cls(pa.schema(fields), values)

    def may_be_in(self, groups: list[Known]) -> list[bool]:
        def fits(name: str, bounds: Bounds) -> bool:
            values, has_null = self.values[name]
            at = len(values) if bounds.least is None else bisect_left(values, bounds.least)
            return (has_null and bounds.has_nulls) or (at < len(values) and values[at] <= bounds.greatest)

        return [all(fits(*pair) for pair in known.items()) for known in groups]


@dataclass(frozen=True)
class Condition:
    """Rows for which an expression is true. pyarrow's dataset layer tells where it cannot be."""

    expression: pc.Expression
    schema: pa.Schema

    def may_be_in(self, groups: list[Known]) -> list[bool]:
        def fact(name: str, bounds: Bounds) -> pc.Expression:
            column, kind = pc.field(name), self.schema.field(name).type
            if bounds.least is None:
                return column.is_null()
            least, greatest = pa.array(bounds[:2], _comparable(kind)).view(kind)
            ends = [column >= least, column <= greatest]
            return reduce(and_, [end | column.is_null() for end in ends] if bounds.has_nulls else ends)

        return self._may_hold([[fact(*pair) for pair in known.items()] for known in groups])

    def may_be_under(self, pieces: Sequence[Piece]) -> list[bool]:
        """Tell which pieces' folders it can be true in."""
        examples = {piece.name.rpartition("/")[0]: piece for piece in pieces}
        facts = [
            [
                pc.field(name) == value if value.is_valid else pc.field(name).is_null()
                for name, value in piece.in_folders(self.schema).items()
            ]
            for piece in examples.values()
        ]
        verdicts = dict(zip(examples, self._may_hold(facts), strict=True))
        return [verdicts[piece.name.rpartition("/")[0]] for piece in pieces]

    def values_of(self, name: str) -> pa.Array | None:
        """Return all the values of a column for which it can be true, if they are few."""
        if name not in self.schema.names or not _has_bounds(kind := self.schema.field(name).type):
            return None
        # Its constants are only guesses. What counts is that nothing between them passes.
        guesses = [pa.nulls(0, kind)]
        with suppress(pa.ArrowException):
            for each in pa.ipc.open_file(self.expression.__reduce__()[1][0]).get_batch(0).columns:
                with suppress(pa.ArrowException, KeyError, AttributeError):
                    guesses.append(
                        (each.field("value_set").flatten() if each.type.num_fields else each).cast(kind)
                    )
        values, column = pc.unique(pa.concat_arrays(guesses)).drop_null().sort(), pc.field(name)
        if not 0 < len(values) <= _MOST_VALUES:
            return None
        gaps = [[column > low, column < high] for low, high in pairwise(values)]
        has_null, *others = self._may_hold(
            [[column.is_null()], [column < values[0]], [column > values[-1]], *gaps]
        )
        if any(others):
            return None
        passing = values.filter(pa.array(self._may_hold([[column == value] for value in values])))
        return pa.concat_arrays([passing, pa.nulls(int(has_null), kind)])

    def _may_hold(self, facts: list[list[pc.Expression]]) -> list[bool]:
        kept = {at for at, own in enumerate(facts) if not own}
        if asked := [at for at, own in enumerate(facts) if own]:
            from pyarrow import dataset, fs

            try:  # No file of these names is opened.
                fragments = dataset.FileSystemDataset.from_paths(
                    list(map(str, asked)),
                    self.schema,
                    dataset.IpcFileFormat(),
                    fs.LocalFileSystem(),
                    [reduce(and_, facts[at]) for at in asked],
                )
                kept |= {int(each.path) for each in fragments.get_fragments(self.expression)}
            except pa.ArrowException:  # If the fault is real, it shows when the rows are filtered.
                kept.update(asked)
        return [at in kept for at in range(len(facts))]


def narrowed(piece: Piece, wanted: Sequence[Wanted]) -> list[Piece]:
    """Open a piece, and return its runs of row groups that can hold rows of all that is ``wanted``."""
    if not wanted or piece.format != "parquet":
        return [piece.opened()]
    if (
        piece := piece.opened(keeps_footer=True)
    ).format != "parquet":  # Its table has another way to read it.
        return [piece]
    groups = list(piece.row_groups or range(len(piece.contents.row_groups or ())))
    for each in wanted:
        verdicts = each.may_be_in(_bounds(piece, each.schema, groups))
        groups = [group for group, is_kept in zip(groups, verdicts, strict=True) if is_kept]
    sizes = piece.contents.row_groups or ()
    runs = (
        [group for _, group in run] for _, run in groupby(enumerate(groups), lambda pair: pair[1] - pair[0])
    )
    return [
        replace(piece, row_groups=range(run[0], run[-1] + 1), size=sum(sizes[at][1] for at in run))
        for run in runs
    ]


def _bounds(piece: Piece, schema: pa.Schema, groups: list[int]) -> list[Known]:
    """Return the bounds of the columns that are read just as they are stored."""
    about, known = piece.contents, [Known() for _ in groups]
    assert about.footer is not None
    doubtful = {*about.meaning.opaque, *about.meaning.old_dates, *about.meaning.int96}
    leaves = [leaf.path for leaf in about.footer.schema]
    for name, at in piece.own_columns(schema.names).items():
        own, kind = about.schema.field(at), schema.field(name).type
        is_same = plain_type(own.type) == kind or all(map(pa.types.is_integer, (own.type, kind)))
        if not is_same or not _has_bounds(kind) or own.name in doubtful or leaves.count(own.name) != 1:
            continue
        leaf, is_raw = leaves.index(own.name), _comparable(kind) != kind
        if (
            pa.types.is_temporal(kind)
            and _TICKS.get(getattr(kind, "unit", ""), "Date")
            not in about.footer.schema.column(leaf).logical_type.to_json()
        ):
            continue  # It is stored in another unit than it is read in.
        for group, found in zip(map(about.footer.row_group, groups), known, strict=True):
            if (stats := group.column(leaf).statistics) is None:
                continue
            if stats.has_min_max:
                ends = (stats.min_raw, stats.max_raw) if is_raw else (stats.min, stats.max)
                found[name] = Bounds(*ends, not stats.has_null_count or stats.null_count > 0)
            elif stats.has_null_count and stats.null_count == group.num_rows:
                found[name] = Bounds(None, None, True)
    return known
