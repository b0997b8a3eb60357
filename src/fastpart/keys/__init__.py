"""Turns any input into typed key columns."""
