"""Writes a folder's files. `preparing` is the place to start for a bucketed table, and `plain_writer` for a Dataset."""
