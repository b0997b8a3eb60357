"""One kernel for each partitioning rule, and the driver that runs them over key columns."""
