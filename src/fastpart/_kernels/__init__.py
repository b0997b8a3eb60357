"""Compiled loops over buffers, and the thread pool that hands them row ranges."""
