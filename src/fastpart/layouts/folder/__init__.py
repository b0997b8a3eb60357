"""Tables that are a folder of files whose names give their buckets: Spark's layout and Hive's.

`table` implements the table interface for all of them, and a `Layout` subclass holds what differs between the systems.
"""
