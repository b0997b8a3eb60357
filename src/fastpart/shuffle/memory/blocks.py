"""Blocks, the tables in which a shuffle holds its rows, and how one partition is gathered from many of them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import as_table, compact_views, estimate_bytes, trim_buffers
from fastpart._arrow.take import RowIndices, take_table
from fastpart._kernels.move.gather import LAYOUTS, Gatherer
from fastpart.io.formats.parquet.passthrough import is_passthrough
from fastpart.keys.types import contains_type
from fastpart.shuffle.routing import Ids, route_rows
from fastpart.shuffle.scatter import OFFSET_WIDTHS

_FIXED_WIDTH, _BOOLEAN, _STRING, _LIST, _STRUCT, _DICTIONARY = LAYOUTS
_LIST_OFFSET_WIDTHS = {pa.ListType: 4, pa.MapType: 4, pa.LargeListType: 8}


class UnroutedBlock(NamedTuple):
    """Rows in the order in which they were written, with the partition of each."""

    table: pa.Table
    ids: Ids


class RoutedBlock(NamedTuple):
    """Rows in the order of their partitions.

    To save memory, a column of ``table`` may be narrowed: held as the narrowest signed integers that fit its values.
    """

    table: pa.Table
    bounds: RowIndices  # Partition i is rows bounds[i] to bounds[i + 1].
    schema: pa.Schema  # The types before narrowing.
    full_bytes: int  # The size before narrowing.

    @classmethod
    def route(cls, table: pa.Table, ids: Ids, num_parts: int) -> "RoutedBlock":
        narrowed = {index for index, field in enumerate(table.schema) if _can_narrow(field)}
        moved, bounds = route_rows(table, ids, num_parts, narrowed)
        return cls(compact_views(moved), bounds, table.schema, estimate_bytes(table))

    def restore_types(self) -> pa.Table:
        """Return all rows, with the types that they had before narrowing."""
        if self.table.schema.types == self.schema.types:
            return pa.Table.from_arrays(self.table.columns, schema=self.schema)
        as_one_partition = self._replace(bounds=self.bounds[[0, -1]])
        return BlockReader([as_one_partition]).read(0)


class _TypeNode(NamedTuple):
    """One type, as the gather kernel reads it. The nodes of its children follow it."""

    layout: int
    width: int  # The bytes of a value, an offset or a dictionary index.
    num_children: int = 0
    num_nodes: int = 1  # Itself and all its descendants.


class _Projection(NamedTuple):
    """How some columns are read: by the gather kernel if it takes their type, and otherwise by pyarrow."""

    schema: pa.Schema
    kernel_schema: pa.Schema
    kernel_columns: RowIndices  # Positions among the kernel's columns.
    pyarrow_columns: list[int]  # Positions in the blocks.
    dictionary_columns: list[int]  # Positions among `pyarrow_columns`.
    output_order: list[int]  # Positions among the kernel's results followed by pyarrow's.


class BlockReader:
    """Gathers a partition from its slice of every routed block.

    It keeps the blocks alive and never changes them, so threads may share it, and a failed read harms no other.
    """

    def __init__(self, blocks: Sequence[RoutedBlock]) -> None:
        self._schema = blocks[0].schema
        self._batches, bounds = [], []
        for block in blocks:
            start = 0
            for batch in block.table.to_batches():
                self._batches.append(batch)
                bounds.append((block.bounds - start).clip(0, len(batch)))
                start += len(batch)
        self._bounds = np.stack(bounds, axis=1)  # By partition, then by batch.

        self._kernel_positions: dict[int, int] = {}  # By the column's position in the blocks.
        nodes: list[_TypeNode] = []
        root_nodes: list[int] = []
        for index, field in enumerate(self._schema):
            field_nodes = _describe_type(field.type, is_passthrough(field))
            if field_nodes is not None:
                self._kernel_positions[index] = len(root_nodes)
                root_nodes.append(len(nodes))
                nodes += field_nodes
        self._gatherer = Gatherer(
            [batch.select(list(self._kernel_positions)) for batch in self._batches],
            np.array(nodes, np.int64).reshape(-1, len(_TypeNode._fields)),
            np.array(root_nodes, np.int64),
        )
        self._projections: dict[tuple[str, ...] | None, _Projection] = {}

    def read(
        self, part: int, names: tuple[str, ...] | None = None, order: RowIndices | None = None
    ) -> pa.Table:
        """Return a partition's rows, with all columns or those in ``names``.

        They come block by block, unless ``order`` gives a permutation of them.
        """
        if names not in self._projections:
            self._projections[names] = self._plan_projection(names)
        projection = self._projections[names]
        starts, stops = self._bounds[part : part + 2]
        table = self._read_with_kernel(projection, starts, stops, order)
        if not projection.pyarrow_columns:
            return table
        columns = table.columns + self._read_with_pyarrow(projection, starts, stops, order).columns
        return pa.Table.from_arrays(
            [columns[index] for index in projection.output_order], schema=projection.schema
        )

    def _read_with_kernel(
        self, projection: _Projection, starts: RowIndices, stops: RowIndices, order: RowIndices | None
    ) -> pa.Table:
        schema, columns = projection.kernel_schema, projection.kernel_columns
        try:
            return as_table(self._gatherer.gather(schema, columns, starts, stops, order))
        except OverflowError:
            # One array cannot hold all the slices. Each came from one array, so gather them one at a time.
            stops_for_each_slice = starts + np.diag(stops - starts)
            table = pa.Table.from_batches(
                [self._gatherer.gather(schema, columns, starts, ends, None) for ends in stops_for_each_slice]
            )
            return table if order is None else take_table(table, order)

    def _read_with_pyarrow(
        self, projection: _Projection, starts: RowIndices, stops: RowIndices, order: RowIndices | None
    ) -> pa.Table:
        slices = []
        for batch, start, stop in zip(self._batches, starts.tolist(), stops.tolist(), strict=True):
            if stop > start:
                # Without trimming, concatenating the slices would merge their whole dictionaries.
                rows = batch.select(projection.pyarrow_columns)[start:stop]
                slices.append(trim_buffers(rows, projection.dictionary_columns))
        if len(slices) > 1:
            with suppress(pa.ArrowException):  # One array may not hold them all.
                slices = [pa.concat_batches(slices)]
        table = pa.Table.from_batches(slices)
        return table if order is None else take_table(table, order)

    def _plan_projection(self, names: tuple[str, ...] | None) -> _Projection:
        schema = self._schema
        wanted = range(len(schema)) if names is None else [schema.names.index(name) for name in names]
        by_kernel = [index for index in wanted if index in self._kernel_positions]
        by_pyarrow = [index for index in wanted if index not in self._kernel_positions]
        result_positions = {index: position for position, index in enumerate(by_kernel + by_pyarrow)}
        return _Projection(
            schema=pa.schema(map(schema.field, wanted), schema.metadata),
            kernel_schema=pa.schema(map(schema.field, by_kernel), schema.metadata),
            kernel_columns=np.array([self._kernel_positions[index] for index in by_kernel], np.int64),
            pyarrow_columns=by_pyarrow,
            dictionary_columns=[
                position
                for position, index in enumerate(by_pyarrow)
                if contains_type(schema.field(index).type, pa.types.is_dictionary)
            ],
            output_order=[result_positions[index] for index in wanted],
        )


def _can_narrow(field: pa.Field) -> bool:
    """Only the gather kernel can widen a column again. The bits of floats seldom fit in fewer bytes."""
    nodes = _describe_type(field.type, is_passthrough(field))
    if nodes is None or pa.types.is_floating(field.type):
        return False
    return nodes[0].layout in (_FIXED_WIDTH, _DICTIONARY)


def _describe_type(data_type: pa.DataType, may_merge_dictionaries: bool) -> list[_TypeNode] | None:
    """Describe a type to the gather kernel, or return None if the kernel does not take it.

    The kernel drops unused dictionary entries. That suits a dictionary that is only passing from a Parquet reader to
    a writer, but a user's own must keep its entries.
    """
    if pa.types.is_dictionary(data_type):
        return [_TypeNode(_DICTIONARY, width=4)] if may_merge_dictionaries else None
    if pa.types.is_boolean(data_type):
        return [_TypeNode(_BOOLEAN, width=0)]
    if data_type.id in OFFSET_WIDTHS:
        return [_TypeNode(_STRING, OFFSET_WIDTHS[data_type.id])]
    is_primitive = pa.types.is_primitive(data_type) and not pa.types.is_null(data_type)
    if is_primitive or isinstance(data_type, pa.FixedSizeBinaryType):
        return [_TypeNode(_FIXED_WIDTH, data_type.byte_width)]
    if type(data_type) is pa.StructType:
        layout, width = _STRUCT, 0
    elif type(data_type) in _LIST_OFFSET_WIDTHS:
        layout, width = _LIST, _LIST_OFFSET_WIDTHS[type(data_type)]
    else:
        return None
    descendants = []
    for index in range(data_type.num_fields):
        child_nodes = _describe_type(data_type.field(index).type, may_merge_dictionaries)
        if child_nodes is None:
            return None
        descendants += child_nodes
    return [_TypeNode(layout, width, data_type.num_fields, 1 + len(descendants)), *descendants]
