"""Hands a table to a query engine: to Polars as a LazyFrame, and to DuckDB as a pyarrow dataset."""
