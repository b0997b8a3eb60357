"""Iceberg's tables, through PyIceberg, which owns their metadata and commits. Only this package imports it."""
