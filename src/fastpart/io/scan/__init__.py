"""Turns paths, tables and streams into sources of rows. `opening` is the place to start."""
