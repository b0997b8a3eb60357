"""Merges a folder's Parquet files so that every reader sees the same rows and types as before."""
