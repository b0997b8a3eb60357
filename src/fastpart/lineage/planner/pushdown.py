"""Pushes projections and filters down to the scan, so that other columns and row groups are never decoded."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

import pyarrow as pa

from fastpart._arrow.metadata import GEO, PANDAS, shared_metadata
from fastpart.io.scan.fragments import select_fields
from fastpart.io.scan.passthrough_schema import choose_passthrough_schema
from fastpart.io.scan.pruning import ExpressionFilter
from fastpart.lineage.operators.expressions import Filter
from fastpart.lineage.operators.file_scans import FileScan
from fastpart.lineage.operators.rows import Select
from fastpart.lineage.plan import Node, PruneColumns, plan_narrow_step

logger = logging.getLogger(__name__)

# A pushdown passes at most this many nodes, so that planning a deep lineage takes linear time.
_MAX_PUSHDOWN_DEPTH = 32


def prune_columns(
    node: Node, names: Iterable[str], *, keeps_order: bool = True, depth: int = _MAX_PUSHDOWN_DEPTH
) -> Node:
    """Return a node of the same rows and partitions that has these columns, and as few others as is cheap.

    Unless it ``keeps_order``, the rows ascend only by those of a table's sort columns that are kept.
    """
    has_duplicate_names = len(set(node.schema.names)) < len(node.schema)
    if not node.inputs or not depth or has_duplicate_names:
        return node
    wanted = set(names)
    if not wanted:  # The rows must still be counted, so the cheapest column stays.
        wanted = {min(node.schema, key=_estimate_bit_width).name}
    if wanted.issuperset(node.schema.names):
        return node
    if isinstance(node.scan, FileScan):
        return project_scan(node, [name for name in node.schema.names if name in wanted], keeps_order)
    if node.replan_with_columns is None:
        return node

    def prune_parent(parent: Node, needed: set[str]) -> Node:
        return prune_columns(parent, needed, keeps_order=keeps_order, depth=depth - 1)

    return node.replan_with_columns(wanted, prune_parent) or node


def _estimate_bit_width(field: pa.Field) -> float:
    return field.type.bit_width if pa.types.is_primitive(field.type) else float("inf")


def project_scan(node: Node, names: list[str], keeps_order: bool = True) -> Node:
    """Return a scan of files that reads only these columns."""
    assert isinstance(node.scan, FileScan)
    schema = pa.schema([node.schema.field(name) for name in names])
    return replace(
        node,
        schema=schema,
        scan=replace(node.scan, columns=names, keeps_order=keeps_order),
        placement=node.placement_within(schema),
        order=node.order_within(names),
    )


def drop_order(node: Node, depth: int = _MAX_PUSHDOWN_DEPTH) -> Node:
    """Return a node of the same rows and partitions, which is in order only if that is no dearer.

    It is for a step whose result cannot show the order of its input. A scan then need not merge a bucket's files.
    """
    if not node.order:
        return node
    if isinstance(node.scan, FileScan):
        scan = node.scan.without_merge()
        if scan is node.scan:
            return node
        logger.debug("The files of a bucket are not merged, since the result cannot show their order")
        return replace(node, scan=scan, order=())
    return _push_through_step(node, lambda parent: drop_order(parent, depth - 1)) if depth else node


def push_down_filter(node: Node, condition: ExpressionFilter) -> Node:
    """Return a node that may lack rows for which the condition is not true."""
    return rewrite_file_scan(node, lambda scan: scan.with_filter(condition))


def rewrite_file_scan(
    node: Node, rewrite: Callable[[FileScan], FileScan], depth: int = _MAX_PUSHDOWN_DEPTH
) -> Node:
    """Replace the scan of files that a node is, or that it only filters and projects. Any other node stays as it is."""
    if isinstance(node.scan, FileScan):
        scan = rewrite(node.scan)
        return node if scan is node.scan else replace(node, scan=scan)
    if not depth:
        return node
    return _push_through_step(node, lambda parent: rewrite_file_scan(parent, rewrite, depth - 1))


def _push_through_step(node: Node, rewrite: Callable[[Node], Node]) -> Node:
    """Plan a filter or a projection again, on its rewritten parent. Any other node stays as it is."""
    if not node.inputs or not isinstance(node.step, Filter | Select):
        return node
    (old_parent,) = node.parents
    parent = rewrite(old_parent)
    if parent is old_parent:
        return node
    if isinstance(node.step, Select):
        return plan_select_step(parent, node.label, node.step)
    return plan_filter_step(parent, node.label, node.step)


def plan_select_step(parent: Node, label: str, step: Select) -> Node:
    """Return a projection that later pushdowns can pass."""

    def replan(wanted: set[str], prune_parent: PruneColumns) -> Node:
        columns = [name for name in step.columns if name in wanted]
        return plan_select_step(prune_parent(parent, wanted), label, Select(columns))

    schema = pa.schema([parent.schema.field(name) for name in step.columns])
    order = parent.order_within(step.columns)
    return plan_narrow_step(parent, label, step, schema, order=order, replan_with_columns=replan)


def plan_filter_step(parent: Node, label: str, step: Filter) -> Node:
    """Return a filter that later pushdowns can pass."""

    def replan(wanted: set[str], prune_parent: PruneColumns) -> Node | None:
        if step.input_columns is None:
            return None
        pruned = prune_parent(parent, wanted.union(step.input_columns))
        return None if pruned is parent else plan_filter_step(pruned, label, step)

    return plan_narrow_step(parent, label, step, order=parent.order, replan_with_columns=replan)


def use_passthrough_types(node: Node) -> Node:
    """Let a scan that goes straight to a Parquet writer keep the stored encodings, such as dictionaries."""
    scan = node.scan
    if not isinstance(scan, FileScan) or node.order:
        return node
    fragments = scan.fragments
    if not fragments:
        return node
    source_schema = fragments[0].schema
    schema = choose_passthrough_schema(
        fragments, source_schema, {field.name: field.type for field in node.schema}
    )
    if schema is source_schema:
        return node
    groups = [
        group._replace(fragments=[replace(fragment, schema=schema) for fragment in group.fragments])
        for group in scan.groups
    ]
    return replace(
        node,
        schema=pa.schema(select_fields(schema, scan.columns), node.schema.metadata),
        scan=replace(scan, groups=groups),
    )


def add_footer_metadata(node: Node) -> Node:
    """Add the pandas and GeoParquet metadata that only a table's files hold, if the plan keeps all its columns."""
    source = node
    while len(source.dependencies) == 1 and source.schema is source.parents[0].schema:
        source = source.parents[0]
    scan = source.scan
    if not isinstance(scan, FileScan) or scan.columns is not None or node.schema.metadata:
        return node
    fragments = scan.fragments
    if (
        not fragments or fragments[0].is_open
    ):  # The schema of files that were opened has their metadata already.
        return node
    metadata = fragments[0].open().metadata.schema.metadata or {}
    if GEO not in metadata and PANDAS not in metadata:
        return node
    schemas = fragments[0].file.run_requests(lambda fragment: fragment.open().metadata.schema, fragments)
    return replace(node, schema=node.schema.with_metadata(shared_metadata(schemas)))
