"""Moves rows to their partitions: all at once with `split`, or from a stream with `Shuffle`."""

from fastpart.shuffle.aggregator import Aggregator
from fastpart.shuffle.parts import Parts, split
from fastpart.shuffle.serializers import Serializer
from fastpart.shuffle.shuffler import Shuffle
from fastpart.shuffle.store import Stats

__all__ = ["Aggregator", "Parts", "Serializer", "Shuffle", "Stats", "split"]
