"""Moves rows to their partitions: all at once with `split`, or from a stream with `Shuffle`."""
