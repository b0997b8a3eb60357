"""Hands what later steps need up to the scan, so that other columns and row groups are never decoded."""

from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from fastpart._arrow.metadata import GEO, PANDAS, shared_metadata
from fastpart.io.scan.fragments import choose_passthrough_schema, select_fields
from fastpart.io.scan.pruning import ExpressionFilter
from fastpart.lineage.operators.expressions import Filter
from fastpart.lineage.operators.rows import Select
from fastpart.lineage.operators.scans import FileScan
from fastpart.lineage.plan import Node, Only, order_in, plan_narrow_step

_MOST_STEPS = 32  # Each new step looks this far up, so a deep plan still takes linear time.


def only(node: Node, names: Iterable[str], *, keeps_order: bool = True, steps: int = _MOST_STEPS) -> Node:
    """Return a node of the same rows and partitions that has these columns, and as few others as is cheap.

    Unless it ``keeps_order``, the rows ascend only by those of a table's sort columns that are kept.
    """
    wanted = set(names)
    if not node.inputs or not steps or len(set(node.schema.names)) < len(node.schema):
        return node
    if not wanted:  # Rows must still be counted.
        wanted = {
            min(
                node.schema, key=lambda each: each.type.bit_width if pa.types.is_primitive(each.type) else 999
            ).name
        }
    if wanted.issuperset(node.schema.names):
        return node
    if isinstance(node.scan, FileScan):
        return scanning(node, [name for name in node.schema.names if name in wanted], keeps_order)

    def only_of_parent(parent: Node, own: set[str]) -> Node:
        return only(parent, own, keeps_order=keeps_order, steps=steps - 1)

    return (node.narrowed and node.narrowed(wanted, only_of_parent)) or node


def scanning(node: Node, names: list[str], keeps_order: bool = True) -> Node:
    """Return a scan of files that reads only these columns."""
    assert isinstance(node.scan, FileScan)
    schema = pa.schema([node.schema.field(name) for name in names])
    placement = node.placement if node.placement and node.placement.holds_in(schema) else None
    return replace(
        node,
        schema=schema,
        scan=replace(node.scan, columns=names, keeps_order=keeps_order),
        placement=placement,
        order=order_in(node, names),
    )


def skipping(node: Node, condition: ExpressionFilter, steps: int = _MOST_STEPS) -> Node:
    """Return a node that may lack rows for which the condition is not true."""
    if isinstance(node.scan, FileScan):
        return replace(node, scan=node.scan.skipping(condition))
    if not node.inputs or not steps or not isinstance(node.step, Filter | Select):
        return node
    parent = skipping(old := node.dependencies[0].parent, condition, steps - 1)
    if parent is old:
        return node
    return filtering(parent, node.label, node.step)


def filtering(parent: Node, label: str, step: Filter | Select) -> Node:
    """Return a step that keeps some rows or some columns, and that steps after it can see through."""
    if isinstance(step, Select):
        schema = pa.schema([parent.schema.field(name) for name in step.columns])

        def fewer(wanted: set[str], only: Only) -> Node:
            return filtering(
                only(parent, wanted), label, Select([name for name in step.columns if name in wanted])
            )

        return plan_narrow_step(
            parent, label, step, schema, order=order_in(parent, step.columns), narrowed=fewer
        )

    def narrowed(wanted: set[str], only: Only) -> Node | None:
        source = parent if step.needed is None else only(parent, wanted.union(step.needed))
        return None if source is parent else filtering(source, label, step)

    return plan_narrow_step(parent, label, step, order=parent.order, narrowed=narrowed)


def carried(node: Node) -> Node:
    """Let a scan that goes straight to a Parquet writer give it the forms that it writes quickest."""
    if (
        not isinstance(scan := node.scan, FileScan)
        or node.order
        or not (pieces := [piece for group in scan.groups for piece in group])
    ):
        return node
    whole = choose_passthrough_schema(
        pieces, pieces[0].schema, {each.name: each.type for each in node.schema}
    )
    if whole is pieces[0].schema:
        return node
    groups = [[replace(piece, schema=whole) for piece in group] for group in scan.groups]
    return replace(
        node,
        schema=pa.schema(select_fields(whole, scan.columns), node.schema.metadata),
        scan=replace(scan, groups=groups),
    )


def with_footers(node: Node) -> Node:
    """Give a table's rows, if they still have its very columns, the metadata that only its files hold."""
    first = node
    while len(first.dependencies) == 1 and first.schema is first.dependencies[0].parent.schema:
        first = first.dependencies[0].parent
    if not isinstance(scan := first.scan, FileScan) or scan.columns is not None or node.schema.metadata:
        return node
    pieces = [piece for group in scan.groups for piece in group]
    if (
        not pieces
        or pieces[0].is_open
        or not (pieces[0].opened().contents.schema.metadata or {}).keys() & {GEO, PANDAS}
    ):
        return node
    schemas = pieces[0].file.each(lambda piece: piece.opened().contents.schema, pieces)
    return replace(node, schema=node.schema.with_metadata(shared_metadata(schemas)))
