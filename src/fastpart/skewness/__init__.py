"""Shows how evenly a partitioner spreads some rows, why, and what would do better."""
