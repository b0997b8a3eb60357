"""Drives the real systems, and holds the answers recorded from them."""
