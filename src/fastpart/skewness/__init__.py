"""Shows how evenly a partitioner spreads some rows, why, and what would do better."""

from fastpart.skewness.measure import skew
from fastpart.skewness.report import Advice, HotKey, SkewReport

__all__ = ["Advice", "HotKey", "SkewReport", "skew"]
