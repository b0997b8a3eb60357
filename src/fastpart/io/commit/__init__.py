"""Adds files to a table and removes others, all together or not at all. `protocol` is the place to start."""
