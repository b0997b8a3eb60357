"""Combines rows by key, with named functions or the user's own."""
