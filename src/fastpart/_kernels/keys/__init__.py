"""Describes key columns to the kernels, and loads their rows from any physical layout."""
