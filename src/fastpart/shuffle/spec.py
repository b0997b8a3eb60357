"""All that decides a shuffle's result."""

from copy import copy
from dataclasses import dataclass
from typing import Any

from fastpart._checks import check_choice
from fastpart.keys import Types
from fastpart.keys.names import DIRECTIONS, as_names, parse_sort_by
from fastpart.partitioners import as_partitioner
from fastpart.shuffle.aggregate.combiner import Aggregations
from fastpart.shuffle.serializers import as_serializer


@dataclass(frozen=True)
class ShuffleSpec:
    """The options of `Shuffle`, checked and normalized. It is immutable, and knows no schema (see `BoundSpec`)."""

    partitioner: Any  # A count becomes a partitioner.
    by: Any = ()
    types: Types = None
    key_ordering: str | None = None
    sort_by: Any = ()
    aggregator: Aggregations | None = None
    map_side_combine: bool = False
    serializer: Any = "arrow"

    def __post_init__(self) -> None:
        fields = vars(self)  # A frozen dataclass refuses ordinary assignment.
        for name, value in fields.items():
            if isinstance(value, list | dict):  # The caller may go on to change it.
                fields[name] = copy(value)
        fields["partitioner"] = as_partitioner(self.partitioner)
        fields["serializer"] = as_serializer(self.serializer)
        fields["by"] = tuple(as_names(self.by))
        fields["sort_by"] = tuple(parse_sort_by(self.sort_by))
        check_choice(self.key_ordering, "key_ordering", (None, *DIRECTIONS))
        if self.map_side_combine and self.aggregator is None:
            raise ValueError("map_side_combine needs an aggregator")
        if not self.by and (self.key_ordering or self.aggregator is not None):
            raise ValueError("key_ordering and aggregator need key columns, as in by=['id']")
        if self.key_ordering and self.sort_by:
            raise ValueError("give key_ordering or sort_by, not both")
