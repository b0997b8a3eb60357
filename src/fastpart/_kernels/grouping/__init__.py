"""Groups parent partitions, for coalesce and balance."""
