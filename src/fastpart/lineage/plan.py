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
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.lineage.dependencies import Dependency, OneToOneDependency, ShuffleDependency
from fastpart.lineage.operators.base import Step
from fastpart.lineage.operators.file_scans import FileGroup, FileScan
from fastpart.lineage.operators.scans import Scan, StreamScan
from fastpart.lineage.placement import PendingRanges, Placement, resolve_partitioner

Hosts = tuple[tuple[Host, ...], ...]
# Returns a node that has the named columns of the given one, and as few others as it can.
PruneColumns = Callable[["Node", set[str]], "Node"]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation of a plan: either a scan, or a step on the partitions of its dependencies."""

    schema: pa.Schema
    label: str
    partition_count: int | PendingRanges  # After a sort, the sampled ranges decide it.
    dependencies: tuple[Dependency, ...] = ()
    step: Step | None = None  # None passes on the parents' rows, end to end.
    scan: Scan | None = None
    placement: Placement | None = None
    inferred_types: InferredTypes = field(default_factory=dict)
    inputs: tuple[Files, ...] = ()  # All the files that it or its ancestors read.
    hosts: Hosts | None = None
    sizes: NDArray[Any] | None = None
    order: tuple[str, ...] = ()  # The columns by which each partition ascends.
    # Plans this node again, given the columns that are needed of it and a function that prunes its parents.
    # It returns None if nothing can be left out.
    replan_with_columns: Callable[[set[str], PruneColumns], "Node | None"] | None = None
    # Whether its batches may lie in the user's memory, which could be overwritten once the next batch is asked for.
    has_batches_from_user: bool = field(init=False)

    def __post_init__(self) -> None:
        if self.sizes is not None:
            self.sizes.flags.writeable = False
        if self.step is not None and self.step.calls_user_function:
            from_user = True
        elif self.scan is not None:
            from_user = isinstance(self.scan, StreamScan)
        else:
            from_user = any(parent.has_batches_from_user for parent in self.narrow_parents)
        object.__setattr__(self, "has_batches_from_user", from_user)

    @property
    def num_partitions(self) -> int:
        count = self.partition_count
        return count if isinstance(count, int) else resolve_partitioner(count).num_partitions

    @property
    def max_partitions(self) -> int:
        """As `num_partitions`, but it takes no sample, and is the same before and after one."""
        count = self.partition_count
        return count if isinstance(count, int) else count.max_partitions

    @property
    def parents(self) -> list["Node"]:
        return [dependency.parent for dependency in self.dependencies]

    @property
    def narrow_parents(self) -> list["Node"]:
        """The parents that run in the same stage."""
        return [link.parent for link in self.dependencies if not isinstance(link, ShuffleDependency)]

    def describe_count(self, noun: str) -> str:
        """Say how many partitions there are, without sampling to find out."""
        if isinstance(self.partition_count, PendingRanges) and self.partition_count.partitioner is None:
            return f"up to {self.max_partitions:,} {noun}s"
        return format_count(self.num_partitions, noun)

    def order_within(self, names: Collection[str]) -> tuple[str, ...]:
        """Return the leading sort columns that are among ``names``."""
        return tuple(takewhile(lambda name: name in names, self.order))

    def placement_within(self, schema: pa.Schema) -> Placement | None:
        """Return the placement, if ``schema`` still has its key columns."""
        return self.placement if self.placement and self.placement.holds_in(schema) else None


def plan_scan(label: str, source: Source, scan: Scan, hosts: Any = None, sizes: Any = None) -> Node:
    """Return a node with no parents. ``hosts`` and ``sizes`` are the user's, with one entry a partition."""
    scan_sizes = scan.sizes
    count = len(scan_sizes)
    sizes = scan_sizes if sizes is None else read_sizes(sizes)
    if len(sizes) != count:
        raise ValueError(f"sizes has {len(sizes)} entries, but there are {count} partitions")
    return Node(
        source.schema,
        label,
        count,
        scan=scan,
        inferred_types=source.inferred_types,
        inputs=(source,) if isinstance(source, Files) else (),
        hosts=_read_hosts(hosts, count),
        sizes=sizes,
    )


def plan_bucket_scan(table: BucketedFiles) -> Node:
    """Return a scan with one partition a bucket, which knows the buckets' keys and sort order."""
    spec = table.bucket_spec
    groups = [FileGroup(fragments, bucket) for bucket, fragments in enumerate(table.buckets)]
    scan = FileScan(groups, bucket_spec=spec)
    if spec is None:
        return plan_scan(f"read({format_count(len(groups), 'file')})", table.files, scan)
    label = f"read({format_count(len(table.files.files), 'file')} in {format_count(len(groups), 'bucket')})"
    placement = Placement.of(spec.partitioner, table.files.schema, spec.keys, spec.types)
    node = plan_scan(label, table.files, scan)
    return replace(node, placement=replace(placement, is_bucketed=True), order=spec.order)


def plan_child(
    label: str,
    dependencies: Sequence[Dependency],
    schema: pa.Schema,
    partition_count: int | PendingRanges,
    **fields: Any,
) -> Node:
    """Return a node with these other ``fields``. By default its columns keep the first parent's inferred types."""
    inputs = {id(files): files for dependency in dependencies for files in dependency.parent.inputs}
    inherited = dependencies[0].parent.inferred_types
    if inherited and "inferred_types" not in fields:
        fields["inferred_types"] = {name: inherited[name] for name in schema.names if name in inherited}
    return Node(schema, label, partition_count, tuple(dependencies), inputs=tuple(inputs.values()), **fields)


def plan_narrow_step(
    parent: Node, label: str, step: Step | None, schema: pa.Schema | None = None, **fields: Any
) -> Node:
    """Return a step on each partition. By default it keeps the placement for as long as it has the key columns."""
    if schema is None:
        schema = parent.schema
    fields.setdefault("placement", parent.placement_within(schema))
    dependencies = [OneToOneDependency(parent)]
    return plan_aligned_child(label, dependencies, schema, parent.partition_count, step=step, **fields)


def plan_aligned_child(
    label: str,
    dependencies: Sequence[Dependency],
    schema: pa.Schema,
    partition_count: int | PendingRanges,
    **fields: Any,
) -> Node:
    """Return a node whose partition ``i`` reads partition ``i`` of each dependency, and so shares their hosts."""
    parents = [link.parent for link in dependencies if isinstance(link, OneToOneDependency)]
    sizes = None
    if len(parents) == len(dependencies) and all(parent.sizes is not None for parent in parents):
        sizes = sum((parent.sizes for parent in parents[1:]), parents[0].sizes)
    hosts = _merge_hosts([parent.hosts for parent in parents if parent.hosts])
    return plan_child(label, dependencies, schema, partition_count, hosts=hosts, sizes=sizes, **fields)


def _merge_hosts(hosts_by_parent: list[Hosts]) -> Hosts | None:
    """Give each partition the hosts that it has in any parent, once each."""
    if not hosts_by_parent:
        return None
    if len(hosts_by_parent) == 1:
        return hosts_by_parent[0]
    return tuple(tuple(dict.fromkeys(chain(*hosts))) for hosts in zip(*hosts_by_parent, strict=True))


def _read_hosts(hosts: Any, count: int) -> Hosts | None:
    """Read each partition's hosts, in any form that `coalesce` takes."""
    if hosts is None:
        return None
    starts, numbers, names = read_locations(hosts)
    if len(starts) - 1 != count:
        raise ValueError(f"hosts has {len(starts) - 1} entries, but there are {count} partitions")
    named = [names[number] for number in numbers.tolist()]
    return tuple(tuple(named[start:stop]) for start, stop in pairwise(starts.tolist()))
