"""Prepares columns for pyarrow's Parquet writer. Nothing here encodes or decodes Parquet."""
