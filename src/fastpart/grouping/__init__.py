"""Plans that group parent partitions: Spark's own, and ones that go by the parents' sizes."""

from fastpart.grouping.balanced import balance
from fastpart.grouping.plan import Plan
from fastpart.grouping.spark import coalesce, coalesce_adaptive, round_robin

__all__ = ["Plan", "balance", "coalesce", "coalesce_adaptive", "round_robin"]
