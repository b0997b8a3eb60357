"""Drives the real systems, and holds the answers recorded from them.

Each ``ask`` function returns ``{"rule/case/count": [one integer a row]}``, with None for a row that the system gives
no fixed place. ``python -m tests.oracle.record --help`` tells how to record them again.
"""
