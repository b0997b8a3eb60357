"""The plan behind a dataset: a graph of frozen nodes, and what a new node inherits from its parents."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise, takewhile
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from fastpart._sizes import format_count
from fastpart.grouping.inputs import read_sizes
from fastpart.grouping.locations import Host, read_locations
from fastpart.io.scan.files import Files
from fastpart.io.scan.inferred_types import InferredTypes
from fastpart.io.scan.source import Source
from fastpart.layouts.stored import StoredTable
from fastpart.lineage.dependencies import Dependency, OneToOneDependency, ShuffleDependency
from fastpart.lineage.operators.rows import Step
from fastpart.lineage.operators.scans import FileScan, Scan
from fastpart.lineage.placement import PendingRanges, Placement, settled

Hosts = tuple[tuple[Host, ...], ...]
Only = Callable[["Node", set[str]], "Node"]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    schema: pa.Schema
    label: str
    count: int | PendingRanges
    dependencies: tuple[Dependency, ...] = ()
    step: Step | None = None  # None passes on the parents' rows, end to end.
    scan: Scan | None = None  # In place of parents.
    placement: Placement | None = None
    inferred_types: InferredTypes = field(default_factory=dict)
    inputs: tuple[Files, ...] = ()  # All the files that it reads, however far up.
    hosts: Hosts | None = None
    sizes: NDArray[Any] | None = None
    order: tuple[str, ...] = ()  # The columns by which each partition ascends.
    # Given the columns that are needed, and `only` for its parents, it makes itself again from fewer, if it can.
    narrowed: Callable[[set[str], Only], "Node | None"] | None = None

    def __post_init__(self) -> None:
        if self.sizes is not None:
            self.sizes.flags.writeable = False

    @property
    def num_partitions(self) -> int:
        return self.count if isinstance(self.count, int) else settled(self.count).num_partitions

    @property
    def most_partitions(self) -> int:
        """As `num_partitions`, but it takes no sample, and is the same before and after one."""
        return self.count if isinstance(self.count, int) else self.count.n

    @property
    def narrow_parents(self) -> list["Node"]:
        return [each.parent for each in self.dependencies if not isinstance(each, ShuffleDependency)]

    def counted(self, noun: str) -> str:
        """Say how many partitions there are, without sampling to find out."""
        if isinstance(self.count, PendingRanges) and self.count.found is None:
            return f"up to {self.count.n:,} {noun}s"
        return format_count(self.num_partitions, noun)


def order_in(node: Node, names: Collection[str]) -> tuple[str, ...]:
    """Return as much of a node's order as these columns show."""
    return tuple(takewhile(lambda name: name in names, node.order))


def plan_bucket_scan(table: StoredTable) -> Node:
    """Return a scan of one partition a bucket, which knows their keys and their order."""
    scan = FileScan(table.buckets, claim=table.claim)
    if (claim := table.claim) is None:
        return scanned(f"read({format_count(len(table.buckets), 'file')})", table.files, scan)
    label = f"read({format_count(len(table.files.files), 'file')} in {format_count(len(table.buckets), 'bucket')})"
    placement = replace(
        Placement.of(claim.partitioner, table.files.schema, claim.keys, claim.types), is_stored=True
    )
    return replace(scanned(label, table.files, scan), placement=placement, order=claim.order)


def scanned(label: str, source: Source, scan: Scan, hosts: Any = None, sizes: Any = None) -> Node:
    count, inputs = len(scan.sizes), (source,) if isinstance(source, Files) else ()
    if sizes is not None and len(sizes := read_sizes(sizes)) != count:
        raise ValueError(f"sizes has {len(sizes)} entries, but there are {count} partitions")
    known: dict[str, Any] = {
        "hosts": _read_hosts(hosts, count),
        "sizes": scan.sizes if sizes is None else sizes,
    }
    return Node(
        source.schema, label, count, scan=scan, inferred_types=source.inferred_types, inputs=inputs, **known
    )


def child(
    label: str,
    dependencies: Sequence[Dependency],
    schema: pa.Schema,
    count: int | PendingRanges,
    **known: Any,
) -> Node:
    """Return a node whose columns, unless ``inferred_types`` says otherwise, are its first parent's of the same name."""
    inputs = {id(files): files for each in dependencies for files in each.parent.inputs}
    inferred_types = dependencies[0].parent.inferred_types
    known.setdefault(
        "inferred_types",
        {name: inferred_types[name] for name in schema.names if name in inferred_types}
        if inferred_types
        else {},
    )
    return Node(schema, label, count, tuple(dependencies), inputs=tuple(inputs.values()), **known)


def plan_narrow_step(
    parent: Node, label: str, step: Step | None, schema: pa.Schema | None = None, **known: Any
) -> Node:
    """Return a step on each partition. It stays placed for as long as it has the key columns."""
    schema = parent.schema if schema is None else schema
    known.setdefault(
        "placement", parent.placement if parent.placement and parent.placement.holds_in(schema) else None
    )
    return aligned(label, [OneToOneDependency(parent)], schema, parent.count, step=step, **known)


def aligned(
    label: str,
    dependencies: Sequence[Dependency],
    schema: pa.Schema,
    count: int | PendingRanges,
    **known: Any,
) -> Node:
    """Return a node whose partition ``i`` reads partition ``i`` of each dependency, and so shares their hosts."""
    parents = [each.parent for each in dependencies if isinstance(each, OneToOneDependency)]
    located = [parent.hosts for parent in parents if parent.hosts]
    if len(located) > 1:
        located = [tuple(tuple(dict.fromkeys(chain(*hosts))) for hosts in zip(*located, strict=True))]
    is_sized = len(parents) == len(dependencies) and all(parent.sizes is not None for parent in parents)
    sizes = sum((parent.sizes for parent in parents[1:]), parents[0].sizes) if is_sized else None
    return child(
        label, dependencies, schema, count, hosts=located[0] if located else None, sizes=sizes, **known
    )


def _read_hosts(hosts: Any, count: int) -> Hosts | None:
    """Read each partition's hosts, in any form that `coalesce` takes."""
    if hosts is None:
        return None
    starts, numbers, names = read_locations(hosts)
    if len(starts) - 1 != count:
        raise ValueError(f"hosts has {len(starts) - 1} entries, but there are {count} partitions")
    named = [names[number] for number in numbers.tolist()]
    return tuple(tuple(named[start:stop]) for start, stop in pairwise(starts.tolist()))
