"""Copies rows: to their partitions (scatter), and from many batches into one (gather)."""
