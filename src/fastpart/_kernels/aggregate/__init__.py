"""Groups rows by key, and sums them exactly."""
