"""A shuffle's rows once they pass the memory limit: when they spill, the runs on disk, and how those are read."""
