"""Iceberg tables. PyIceberg owns their metadata, and `table` implements the table interface."""
