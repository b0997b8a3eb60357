"""Turns each step of a dataset into plan nodes, and decides which steps need a shuffle or a sort."""
