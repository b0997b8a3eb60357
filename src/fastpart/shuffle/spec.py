"""All that decides a shuffle's result."""

from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from fastpart._checks import check_choice
from fastpart.keys import Types
from fastpart.keys.names import DIRECTIONS, Names, SortBy, SortColumn, as_names, parse_sort_by
from fastpart.partitioners import Partitioner, as_partitioner
from fastpart.shuffle.aggregate.combiner import Aggregations
from fastpart.shuffle.serializers import Serializer, as_serializer


@dataclass(frozen=True)
class ShuffleSpec:
    """The options are those of `Shuffle`."""

    partitioner: Partitioner
    by: tuple[str, ...]
    types: Types
    key_ordering: str | None
    sort_by: tuple[SortColumn, ...]
    aggregator: Aggregations | None
    map_side_combine: bool
    serializer: Serializer

    @classmethod
    def of(
        cls,
        partitioner: Partitioner | int,
        by: Names | None = None,
        *,
        types: Types = None,
        key_ordering: str | None = None,
        sort_by: SortBy | None = None,
        aggregator: Aggregations | None = None,
        map_side_combine: bool = False,
        serializer: str | Serializer = "arrow",
    ) -> Self:
        """Check a caller's options, and copy the lists and dicts that it may go on to change."""
        keys, order = tuple(as_names(by)), tuple(parse_sort_by(sort_by))
        check_choice(key_ordering, "key_ordering", (None, *DIRECTIONS))
        if map_side_combine and aggregator is None:
            raise ValueError("map_side_combine needs an aggregator")
        if not keys and (key_ordering or aggregator is not None):
            raise ValueError("key_ordering and aggregator need key columns, as in by=['id']")
        if key_ordering and order:
            raise ValueError("give key_ordering or sort_by, not both")
        types, aggregator = _own(types), _own(aggregator)
        return cls(
            as_partitioner(partitioner),
            keys,
            types,
            key_ordering,
            order,
            aggregator,
            bool(map_side_combine),
            as_serializer(serializer),
        )


def _own(value: Any) -> Any:
    return copy(value) if isinstance(value, list | dict) else value
