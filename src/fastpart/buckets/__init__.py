"""Writes, verifies and compacts bucketed tables that Spark joins without a shuffle."""
