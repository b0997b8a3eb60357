"""Holds the public API to the answers of the real systems, exactly."""
