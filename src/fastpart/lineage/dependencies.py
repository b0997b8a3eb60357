"""Which partitions of a parent each partition of its child is made from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Self, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.take import RowIndices
from fastpart._checks import MAX_JAVA_INT, check_count
from fastpart.grouping import Plan
from fastpart.keys import Types
from fastpart.keys.buffers import from_numbers
from fastpart.keys.names import Names, SortBy, resolve_names
from fastpart.lineage.placement import PendingRanges, resolve_partitioner
from fastpart.partitioners import Partitioner, RangePartitioner
from fastpart.shuffle.routing import count_parts

if TYPE_CHECKING:  # These are imported where they are used, so that a look-up starts sooner.
    from fastpart.shuffle.bound_spec import BoundSpec


class Spans(NamedTuple):
    """Child ``i`` reads ``parents[starts[i]:starts[i] + sizes[i]]``. Spans may overlap."""

    starts: RowIndices
    sizes: RowIndices
    parents: RowIndices

    @classmethod
    def one_each(cls, parents: RowIndices) -> "Spans":
        return cls(np.arange(len(parents)), np.ones(len(parents), np.int64), parents)


class Dependency(ABC):
    """The base class of the immutable links that say which parent partitions each partition of a `Dataset` reads.

    Attributes:
        parent: The parent `Dataset`.
    """

    parent: Any

    def __init__(self, parent: Any, **attributes: Any) -> None:
        if not hasattr(type(parent), "num_partitions") and not hasattr(parent, "num_partitions"):
            raise TypeError(f"a dependency's parent must be a Dataset, got {type(parent).__name__}")
        vars(self).update(attributes, parent=parent)

    @overload
    def get_parents(self, partitions: int | np.integer[Any]) -> list[int]: ...
    @overload
    def get_parents(self, partitions: Sequence[int] | NDArray[Any]) -> pa.LargeListViewArray: ...
    def get_parents(self, partitions: Any) -> Any:
        """Return the ids of the parent partitions that one or more partitions read.

        Args:
            partitions: A partition id, or a list or array of ids.

        Returns:
            For one id, a list of ids. For several, a ``pyarrow.LargeListViewArray`` with one list for each. A shuffle's
                lists are all equal, and share their memory.

        Raises:
            ValueError: An id is out of range.

        >>> dependency = fp.RangeDependency(fp.Dataset.from_table(pa.table({"a": [1]}), 2), 0, 3, 2)
        >>> dependency.get_parents(4), dependency.get_parents([2, 3, 4]).to_pylist()
        ([1], [[], [0], [1]])
        """
        if isinstance(partitions, Iterable) and getattr(partitions, "ndim", None) != 0:
            spans = self._find_spans(read_ids(partitions, self._count_children()))
            return pa.LargeListViewArray.from_arrays(*map(from_numbers, spans))
        partition = check_count(partitions, "a partition id", low=-(2**63), high=2**63 - 1)
        (start,), (size,), parents = self._find_spans(read_ids([partition], self._count_children()))
        return parents[start : start + size].tolist()

    def with_parent(self, parent: Any) -> Self:
        """Return the same link to something that stands for the parent."""
        link = copy(self)
        vars(link)["parent"] = parent
        return link

    def list_parent_pairs(self, partitions: RowIndices) -> tuple[RowIndices, RowIndices]:
        """Return, for each parent partition that is read, the position of its reader in ``partitions``, and its id."""
        starts, sizes, parents = self._find_spans(partitions)
        readers = np.repeat(np.arange(len(partitions)), sizes)
        first_pairs = sizes.cumsum() - sizes
        offsets_in_span = np.arange(len(readers)) - first_pairs[readers]
        return readers, parents[starts[readers] + offsets_in_span]

    @abstractmethod
    def _count_children(self) -> int: ...

    @abstractmethod
    def _find_spans(self, partitions: RowIndices) -> Spans: ...

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{self._describe_details()}>"

    def _describe_details(self) -> str:
        return ""


class NarrowDependency(Dependency):
    """A dependency in which each partition reads a few whole parent partitions, so that no shuffle is needed."""


class OneToOneDependency(NarrowDependency):
    """A dependency in which partition ``i`` reads the parent's partition ``i``.

    Args:
        parent: The parent `Dataset`.
    """

    def __init__(self, parent: Any) -> None:
        super().__init__(parent)

    def _count_children(self) -> int:
        return self.parent.num_partitions

    def _find_spans(self, partitions: RowIndices) -> Spans:
        return Spans.one_each(partitions)


class RangeDependency(NarrowDependency):
    """A dependency in which a range of partitions reads a range of the parent's, one to one, as in a union.

    Partitions outside the range read nothing from this parent. Each argument is also an attribute.

    Args:
        parent: The parent `Dataset`.
        in_start: The first partition of the range in the parent.
        out_start: The first partition of the range in the child.
        length: The number of partitions in the range.

    Raises:
        ValueError: The range runs past the parent's last partition.
    """

    in_start: int
    out_start: int
    length: int

    def __init__(self, parent: Any, in_start: int, out_start: int, length: int) -> None:
        given = {"in_start": in_start, "out_start": out_start, "length": length}
        super().__init__(parent, **{name: check_count(value, name, low=0) for name, value in given.items()})
        stop = self.in_start + self.length
        if stop > parent.num_partitions:
            raise ValueError(
                f"the range ends at partition {stop - 1}, but the parent has {parent.num_partitions}"
            )

    def _count_children(self) -> int:
        return MAX_JAVA_INT

    def _find_spans(self, partitions: RowIndices) -> Spans:
        inside = (partitions >= self.out_start) & (partitions < self.out_start + self.length)
        sizes = inside.astype(np.int64)
        return Spans(sizes.cumsum() - sizes, sizes, partitions[inside] + (self.in_start - self.out_start))

    def _describe_details(self) -> str:
        return f": in_start={self.in_start}, out_start={self.out_start}, length={self.length}"


class PruneDependency(NarrowDependency):
    """A dependency that keeps some of the parent's partitions, in ascending order, and renumbers them from 0.

    Args:
        parent: The parent `Dataset`.
        keep: The ids of the partitions to keep, or a function that takes an id and returns whether to keep it. The
            function is called immediately.

    Attributes:
        kept: The ids of the parent partitions that are kept, as a NumPy array.

    Raises:
        ValueError: An id is out of range.
    """

    kept: RowIndices

    def __init__(self, parent: Any, keep: Callable[[int], object] | Iterable[int]) -> None:
        super().__init__(parent)
        count = parent.num_partitions
        if callable(keep):
            keep = [partition for partition in range(count) if keep(partition)]
        elif not isinstance(keep, Iterable):
            raise TypeError(f"keep must be a function of the partition id, or a list of ids; got {keep!r}")
        vars(self)["kept"] = np.unique(read_ids(keep, count))
        self.kept.flags.writeable = False

    def _count_children(self) -> int:
        return len(self.kept)

    def _find_spans(self, partitions: RowIndices) -> Spans:
        return Spans.one_each(self.kept[partitions])

    def _describe_details(self) -> str:
        return f": {len(self.kept)} of {self.parent.num_partitions} partitions"


class CoalesceDependency(NarrowDependency):
    """Partition ``i`` reads group ``i`` of a plan."""

    plan: Plan
    _all_spans: Spans

    def __init__(self, parent: Any, plan: Plan) -> None:
        super().__init__(parent, plan=plan)
        if len(plan.assignment) != parent.num_partitions:
            raise ValueError(
                f"the plan groups {len(plan.assignment)} parents, but there are {parent.num_partitions} partitions"
            )
        missing = np.flatnonzero(plan.assignment < 0)
        if len(missing):
            raise ValueError(
                f"the plan leaves out partition {missing[0]}, whose rows would be lost; "
                "prune the empty partitions first, or plan with fp.balance"
            )
        sizes = np.bincount(plan.assignment, minlength=len(plan))
        members = np.fromiter(chain.from_iterable(plan.groups), np.int64)
        members.flags.writeable = False
        vars(self)["_all_spans"] = Spans(sizes.cumsum() - sizes, sizes, members)

    def _count_children(self) -> int:
        return len(self.plan)

    def _find_spans(self, partitions: RowIndices) -> Spans:
        starts, sizes, members = self._all_spans
        return Spans(starts[partitions], sizes[partitions], members)

    def _describe_details(self) -> str:
        return f": {self.parent.num_partitions} partitions in {len(self.plan)} groups"


class SplitDependency(NarrowDependency):
    """Partition ``i`` reads the parent's partition ``sources[i]``, as some others do too."""

    sources: RowIndices

    def __init__(self, parent: Any, sources: RowIndices) -> None:
        super().__init__(parent, sources=sources)

    def _count_children(self) -> int:
        return len(self.sources)

    def _find_spans(self, partitions: RowIndices) -> Spans:
        return Spans.one_each(self.sources[partitions])

    def _describe_details(self) -> str:
        return f": {self.parent.num_partitions} partitions into {len(self.sources)}"


class ShuffleDependency(Dependency):
    """A dependency in which each partition reads its rows from every parent partition. It ends a stage.

    The arguments before ``sort_by`` are also attributes.

    Args:
        parent: The parent `Dataset`.
        partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
        by: The names of the key columns. With None, rows are distributed round robin, as in `Dataset.repartition`.
        serializer, key_ordering, aggregator, map_side_combine, sort_by, types: As in `Shuffle`.

    Raises:
        ValueError: A column is unknown, or the options contradict each other.
        TypeError: The partitioner does not support the key's type.
    """

    by: tuple[str, ...]
    serializer: Any
    key_ordering: str | None
    aggregator: Any
    map_side_combine: bool
    rule: Partitioner | PendingRanges
    # The settings bound to the parent's schema, with a stand-in for ranges that are yet to be sampled.
    unsampled_spec: "BoundSpec"

    def __init__(
        self,
        parent: Any,
        partitioner: Partitioner | int | PendingRanges,
        by: Names | None,
        serializer: Any = "arrow",
        key_ordering: str | None = None,
        aggregator: Any = None,
        map_side_combine: bool = False,
        *,
        sort_by: SortBy | None = None,
        types: Types = None,
    ) -> None:
        from fastpart.shuffle.bound_spec import BoundSpec
        from fastpart.shuffle.spec import ShuffleSpec

        options = {
            "serializer": serializer,
            "key_ordering": key_ordering,
            "aggregator": aggregator,
            "map_side_combine": map_side_combine,
        }
        super().__init__(parent, **options)
        keys = () if by is None else resolve_names(parent.schema.names, by, as_key=True)
        is_pending = isinstance(partitioner, PendingRanges)
        rule: Any = RangePartitioner([], order="sql") if is_pending else partitioner
        spec = ShuffleSpec(rule, keys, sort_by=sort_by, types=types, **options)
        vars(self).update(
            by=spec.by,
            unsampled_spec=BoundSpec(spec, parent.schema),
            rule=partitioner if is_pending else spec.partitioner,
        )
        if keys:  # Refuses a type that the partitioner cannot take.
            spec.partitioner.assign(pa.Table.from_batches([], parent.schema).select(keys), types=types)

    @property
    def partitioner(self) -> Partitioner:
        return resolve_partitioner(self.rule)

    @property
    def schema(self) -> pa.Schema:
        """The pyarrow schema of the shuffle's output."""
        return self.unsampled_spec.schema

    @property
    def bound_spec(self) -> "BoundSpec":
        """The settings to run with. Asking samples a sort's ranges, if no job has yet."""
        from fastpart.shuffle.bound_spec import BoundSpec

        if self.rule is self.unsampled_spec.spec.partitioner:
            return self.unsampled_spec
        return BoundSpec(replace(self.unsampled_spec.spec, partitioner=self.partitioner), self.parent.schema)

    def _count_children(self) -> int:
        return count_parts(self.partitioner)

    def _find_spans(self, partitions: RowIndices) -> Spans:
        count = self.parent.num_partitions
        return Spans(np.zeros(len(partitions), np.int64), np.full(len(partitions), count), np.arange(count))

    def _describe_details(self) -> str:
        return f": {self.rule!r} by {', '.join(self.by)}" if self.by else ": round robin"


def read_ids(partitions: Iterable[int], count: int) -> RowIndices:
    """Return partition ids as a new array, or raise unless each is in ``0..count - 1``."""
    ids = np.asarray(partitions if hasattr(partitions, "__array__") else list(partitions))
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"partition ids must be a flat list of integers, got {ids.dtype} of shape {ids.shape}"
        )
    wrong = ids[(ids < 0) | (ids >= count)] if ids.size else ids
    if len(wrong):
        there_are = f"the partitions are 0..{count - 1}" if count else "there are no partitions"
        raise ValueError(f"partition id {wrong[0]} is out of range: {there_are}")
    return ids.astype(np.int64)
