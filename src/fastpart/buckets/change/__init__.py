"""Deletes and upserts, for every kind of table: find the rows that go, write their files again, and commit once."""
