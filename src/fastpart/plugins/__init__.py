"""Partitioners inside other tools. Import the one that you use, such as ``fastpart.plugins.polars``."""
