"""Where a shuffle keeps its rows: in memory while they fit, and then in runs on disk."""
