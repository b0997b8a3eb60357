"""Moves rows to their partitions: all at once with `split`, or from a stream with `Shuffle`."""

from fastpart.shuffle.parts import Parts, split

__all__ = ["Parts", "split"]
