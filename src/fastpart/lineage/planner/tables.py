"""Plans the scan of a table in memory."""

from typing import Any

from fastpart._checks import check_count
from fastpart.io.scan.source import InMemory
from fastpart.lineage.arithmetic import divide_rounding_up
from fastpart.lineage.operators.scans import TableScan
from fastpart.lineage.plan import Node, plan_scan
from fastpart.shuffle.routing import MAX_PARTS

_DEFAULT_ROWS_PER_PARTITION = 250_000  # Enough that a task's own cost is small beside that of its rows.
_MAX_DEFAULT_PARTITIONS = 200  # Spark SQL's default number of shuffle partitions.


def plan_table_scan(source: InMemory, num_partitions: int | None, hosts: Any, sizes: Any) -> Node:
    if num_partitions is None:
        by_rows = divide_rounding_up(source.size, _DEFAULT_ROWS_PER_PARTITION)
        num_partitions = min(max(by_rows, 1), _MAX_DEFAULT_PARTITIONS)
    scan = TableScan(source.table, check_count(num_partitions, "num_partitions", high=MAX_PARTS))
    return plan_scan("from_table", source, scan, hosts, sizes)
